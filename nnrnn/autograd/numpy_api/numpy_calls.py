"""Registers nnrnn's implementations of NumPy functions, and converts their arguments."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..gradients import Array
from ..operation import as_array
from ..tensor import NUMPY, Tensor
from .names import name_of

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


def operand(value: Any) -> Array:
    """Convert a number or a list to an array. A list of tensors or tracers is stacked."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, list | tuple):
        return np.asarray(value) if np.isscalar(value) else as_array(value)
    if all(map(np.isscalar, value)):
        return np.asarray(value)
    return np.stack([operand(part) for part in value])


def converted(x: Array, dtype: Any) -> Array:
    """`x` in `dtype`, or as it is if that is None."""
    return x if dtype is None or x.dtype == dtype else x.astype(dtype)


def floating(x: Any) -> Array:
    """Integers and booleans as float64, in which they neither wrap around nor round."""
    x = x if hasattr(x, "dtype") else operand(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def floating_alike(*values: Any) -> list[Array]:
    """The values in one floating dtype, as NumPy promotes them: Python's numbers widen nothing."""
    arrays = [operand(value) for value in values]
    dtypes = [
        value if type(value) in (bool, int, float, complex) else array.dtype
        for value, array in zip(values, arrays, strict=True)
    ]
    return [converted(array, np.result_type(1.0, *dtypes)) for array in arrays]
