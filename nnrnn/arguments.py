"""Checks and conversions for the arguments of public functions. Each error names its argument."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from .autograd import Array, Tensor, data_of
from .autograd.gradients import StandIn
from .autograd.modes import jit_trace
from .autograd.operation import as_array
from .autograd.tensor import wrap

F = TypeVar("F", bound=Callable[..., Any])

#: True while a layer calls a function that must treat each step on its own.
in_per_step_function: ContextVar[bool] = ContextVar("in_per_step_function", default=False)

_READY = np.ndarray, Tensor


def on_values(function: F) -> F:
    """Mark a function that reads the values in its arrays. `jit` repeats it at every call."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = jit_trace.get()
        return trace.on_values(function, args, kwargs) if trace else function(*args, **kwargs)

    return call  # type: ignore[return-value]


def size(name: str, value: Any, least: int = 1) -> int:
    """`value` as a whole number of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, but got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}")
    return int(value)


def shape(name: str, value: Any) -> int | tuple[int, ...]:
    """`value` as one size, or as a tuple of any number of sizes."""
    if isinstance(value, tuple | list):
        return tuple(size(name, length) for length in value)
    return size(name, value)


def probability(name: str, value: Any) -> float:
    """`value` as a number from 0 to 1."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number from 0 to 1, but got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, but got {value}")
    return float(value)


def non_negative(name: str, value: Any, below: float = np.inf) -> float:
    """`value` as a float that is at least 0 and less than `below`."""
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise ValueError(f"{name} must be a number in [0, {below}), but got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """`value` as a boolean. Text is refused, since `"false"` would count as true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but got {value!r}")
    return bool(value)


def numbers(name: str, value: Any) -> Array:
    """`value` as a tensor or an array of numbers."""
    if type(value) in _READY and value.dtype.kind in "fib":
        return value
    if isinstance(value, tuple) and value and isinstance(value[0], Tensor):
        raise TypeError(
            f"{name} is a tuple of tensors. A layer returns (output, state), and a cell returns "
            "its state: pass the output, or state.h."
        )
    try:
        value = as_array(value)
        if not hasattr(value, "__array_function__"):  # which tensors and tracers have too
            value = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array. Pad sequences of different lengths and pass "
            "lengths=, or give the list to fit or predict, which pad it."
        ) from error
    if value.dtype.kind in "biufc":
        return value
    if value.dtype == object and all(isinstance(item, Real | np.bool_) for item in value.flat):
        return value.astype(float)  # a data frame with columns of several types
    raise TypeError(f"{name} must hold numbers, but has dtype {value.dtype}")


def cast(name: str, value: Any, dtype: np.dtype) -> Array:
    """`value` as a tensor or an array of `dtype`. A tensor keeps its history."""
    value = numbers(name, value)
    if value.dtype == dtype:
        return value
    if value.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name} is complex, but the model is {dtype}")
    with np.errstate(over="ignore"):  # padding may hold anything
        return value.astype(dtype)


@on_values
def indices(name: str, value: Any, count: int) -> Array:
    """`value` as whole numbers from 0 to `count - 1`. A negative one never wraps around."""
    value = data_of(numbers(name, value))
    valid = (value >= 0) & (value < count)
    if value.dtype.kind == "f":
        valid = valid & (value == np.floor(value))
    if not isinstance(value, np.ndarray | np.generic):
        # A tracer has no values yet. Send wrong ones past the end, where indexing refuses them.
        return np.where(valid, value.astype(np.intp), count)
    if not valid.all():
        raise ValueError(
            f"{name} must be whole numbers from 0 to {count - 1}, "
            f"but got {np.extract(~valid, value)[0]}. If that is padding, pass lengths= or mask=."
        )
    return value.astype(np.intp, copy=False)


def features(owner: Any, x: Any, expected: int, dtype: np.dtype) -> Array:
    """`x` in `dtype`, with `expected` features on its last axis."""
    x = cast("x", x, dtype)
    if x.shape[-1:] != (expected,):
        raise ValueError(
            f"{type(owner).__name__} expects {expected} features on the last axis, "
            f"but x has shape {x.shape}"
        )
    return x


def as_tensor(value: Any) -> Tensor:
    """`value` itself if it is a tensor, or else a tensor of it. It may be a tracer."""
    if isinstance(value, Tensor):
        return value
    return wrap(value) if isinstance(value, StandIn) else Tensor(value)


def hidden_recurrence(name: str) -> TypeError:
    """The error for a per-step function that runs `name` along the time axis."""
    return TypeError(
        f"a module or function that must treat each step on its own runs {name}, which would get "
        "no lengths, resets or carried state. For x + layer(x), use nnrnn.Residual(layer). For "
        "anything else, such as a loop over the letters of each word, subclass nnrnn.Layer and "
        "call it in run()."
    )
