"""Inspects a NumPy or SciPy call without running it: its signature, and what it writes."""

import inspect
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


def takes(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the signature of `function` admits these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def is_operator_in_place(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is the call that `x += y` makes, `np.add(x, y, out=x)`, or one like it."""
    is_ufunc = isinstance(function, np.ufunc)
    return (
        is_ufunc
        and len(args) == 2
        and "out" in kwargs
        and kwargs["out"][0] is args[0]
        and "where" not in kwargs
    )


def written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The argument that a call writes into, or None."""
    if isinstance(getattr(function, "__self__", None), np.ufunc) and function.__name__ == "at":
        return args[0]
    if function in _WRITERS:
        return args[0] if args else kwargs[_WRITERS[function]]
    return kwargs.get("out")
