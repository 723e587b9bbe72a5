"""Inspects a NumPy or SciPy call without running it: its name, its signature, what it writes."""

import functools
import inspect
import sys
from typing import Any

import numpy as np

# These write into their first argument, which has this name.
_WRITERS: dict[Any, str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}


@functools.lru_cache(maxsize=1024)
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


def takes(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the signature of `function` admits these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The argument that a call writes into, or None."""
    if isinstance(getattr(function, "__self__", None), np.ufunc) and function.__name__ == "at":
        return args[0]
    if function in _WRITERS:
        return args[0] if args else kwargs[_WRITERS[function]]
    return kwargs.get("out")
