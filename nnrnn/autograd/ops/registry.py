"""Registers the functions that replace NumPy's on tensors, and names them for messages."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..tensor import NUMPY

Table: TypeAlias = dict[Any, Callable[..., Any]]
F = TypeVar("F", bound=Callable[..., Any])

#: NumPy function -> an implementation in terms of other NumPy calls, for tensors and tracers alike.
DERIVED: Table = {}
#: NumPy function -> a wrapper around its op that handles the rarer keywords, such as `where=`.
KEYWORDS: Table = {}


def implements(*functions: Any, also_in: Table | None = DERIVED) -> Callable[[F], F]:
    """Register a function as the implementation of these NumPy functions on tensors.

    Its parameters must have NumPy's names. The tracer uses it too, through the table `also_in`;
    pass None if the tracer has its own implementation, or cannot trace the call.
    """

    def register(implementation: F) -> F:
        for function in functions:
            NUMPY[function] = refusing_other_arguments(function, implementation)
            if also_in is not None:
                also_in[function] = NUMPY[function]
        return implementation

    return register


def refusing_other_arguments(function: Any, implementation: F) -> Callable[..., Any]:
    """Wrap `implementation`, so that an unsupported argument raises an error that names it."""
    spec = inspect.getfullargspec(implementation)
    known, most = {*spec.args, *spec.kwonlyargs}, sys.maxsize if spec.varargs else len(spec.args)

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > most:
            raise TypeError(
                f"{name_of(function)} got {len(args)} positional arguments, but in nnrnn it takes "
                f"only {', '.join(spec.args)} by position. Pass any others by name."
            )
        for keyword in kwargs.keys() - known if kwargs else ():
            if kwargs.pop(keyword) is not None:
                raise TypeError(
                    f"{name_of(function)} does not support {keyword}= in nnrnn. Leave it out: "
                    f"the arguments are {', '.join([*spec.args, *spec.kwonlyargs])}."
                )
        return implementation(*args, **kwargs)

    return call


def name_of(function: Any) -> str:
    """The name under which a user calls it: `np.add.reduce`, or `scipy.special.gammaln`."""
    if isinstance(function, str):  # a function that is listed by name, as it may not be installed
        return function
    name = str(function.__name__)
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{name_of(owner)}.{name}"
    if not isinstance(function, np.ufunc):
        return f"{function.__module__}.{name}".replace("numpy.", "np.")
    if getattr(np, name, None) is function:
        return f"np.{name}"
    if getattr(sys.modules.get("scipy.special"), name, None) is function:
        return f"scipy.special.{'digamma' if name == 'psi' else name}"
    return name
