"""Small helpers for the arrays that flow along the tape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from .modes import complex_step

#: What a rule computes with: an ndarray, or a `StandIn` for one. A type checker accepts any value
#: for it, and then allows only what an ndarray can do.
Array: TypeAlias = np.ndarray | Any


class StandIn:
    """Takes the place of an array, through NumPy's protocols.

    A tensor is one. So is a tracer, which has a shape but no numbers, and notes what is done to it.
    """

    __slots__ = ()

    #: A subclass may define a method `intercept(op, args, kwargs)`. It runs in place of any op that
    #: has the stand-in among its arguments, unless it returns `NotImplemented`.
    intercept: ClassVar[Callable[..., Any] | None] = None


class Vetted(list[Array]):
    """Gradients that are known to hold no NaN, and to share no memory with any other array.

    The tape need not search them or copy them. Native code returns such a list, since it can look
    for NaN while it writes the gradients.
    """


def unbroadcast(grad: Array, value: Array, source: str) -> Array:
    """Give `grad` the shape and dtype of `value`, summing over whatever was broadcast."""
    grad = grad if hasattr(grad, "shape") else np.asarray(grad)
    if grad.shape != value.shape:
        added = grad.ndim - value.ndim
        sizes = (1,) * added + value.shape  # broadcasting puts the axes that it adds in front
        axes = tuple(i for i, size in enumerate(grad.shape) if i < added or size != sizes[i])
        if added < 0 or any(sizes[i] != 1 for i in axes):
            raise ValueError(
                f"the backward pass of {source} returned a gradient of shape {grad.shape} "
                f"for a value of shape {value.shape}"
            )
        grad = grad.sum(axes).reshape(value.shape)
    if grad.dtype != value.dtype:
        if grad.dtype.kind == "c" and value.dtype.kind != "c":
            grad = np.real(grad)  # a real value can only move along the real axis
        grad = grad.astype(value.dtype)
    return grad


def read_only(array: Array) -> Array:
    """A view of `array` that refuses writes. A NumPy scalar becomes an array with no axes."""
    if isinstance(array, (np.ndarray, np.generic)):
        array = np.asarray(array).view()
        array.setflags(write=False)
    return array


def own(grad: Array) -> Array:
    """A gradient from the tape as an array to keep. A read-only one may be shared, so is copied."""
    return np.asarray(grad, order="C") if grad.flags.writeable else np.array(grad, order="C")


def zeros_for(value: Array) -> Array:
    """The gradient of a value that the loss never read. It is read-only, and takes no memory."""
    if isinstance(value, np.ndarray):
        return np.ndarray(value.shape, value.dtype, bytes(value.itemsize), 0, (0,) * value.ndim)
    return np.zeros_like(value)


def or_zeros(grad: Array | None, value: Array) -> Array:
    """`grad`, with None spelled out as zeros of the shape of `value`."""
    return zeros_for(value) if grad is None else grad


def is_concrete(value: Any) -> bool:
    """Whether this is an array or a number, and not a stand-in for one."""
    return isinstance(value, (np.ndarray, np.generic, int, float, complex))


def has_nan(grad: Array) -> bool:
    """Whether a gradient is known to hold a NaN. A tracer has no values yet."""
    return is_concrete(grad) and bool(np.count_nonzero(np.isnan(grad)))


def is_complex(x: Any) -> bool:
    """Whether `x` holds the user's complex numbers, as opposed to those of the complex step."""
    has_parts = x.dtype.kind == "c" if hasattr(x, "dtype") else isinstance(x, complex)
    return has_parts and not complex_step.get()


def conjugated(grad: Array) -> Array:
    """Convert a complex gradient between the user's convention and the tape's.

    Backward passes use `dx = dy * f'(x)` with no conjugate, so one rule serves real and complex
    numbers. The user sees the conjugate of that, as in PyTorch: `z - rate * z.grad` goes downhill.
    """
    if not is_complex(grad):
        return grad
    return np.asarray(np.conj(grad)) if is_concrete(grad) else np.conj(grad)
