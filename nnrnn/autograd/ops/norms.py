"""Vector and matrix norms. Values are rescaled first, so that their squares stay in range."""

from typing import Any

import numpy as np

from ..gradients import Array, is_complex
from ..operation import ResultAndBackward, op
from ..tensor import Tensor, data_of, needs_grad
from .complex_parts import imag, real
from .kinks import through_kink
from .operands import floating, floating_alike, operand
from .piecewise import abs
from .reductions import Axis, axes_of, squeezed
from .registry import implements


def _safe_scale(peak: Array) -> Array:
    """A factor that makes `peak` safe to square. It is a power of two, so it rounds nothing."""
    one, unit = np.ones_like(peak), np.finfo(peak.dtype).maxexp // 16
    large, factor = 2.0 ** (5 * unit), 2.0 ** (11 * unit)
    return np.where(peak > large, one / factor, np.where(peak < 1 / large, one * factor, one))


def _outward(dy: Array, x: Array, length: Array) -> Array:
    """The backward pass of a length: `dy * x / length`, or zero where the length is zero."""
    direction = np.where(np.isinf(x), np.sign(x), x / np.where(length == 0, np.inf, length))
    return through_kink(dy * direction, dy, x, length)


@op(numpy=np.hypot)
def hypot(a: Array, b: Array) -> ResultAndBackward:
    """`sqrt(a * a + b * b)`."""
    a, b = floating_alike(a, b)
    if is_complex(a):
        raise TypeError("np.hypot takes real numbers, but got complex ones. Pass their np.abs.")
    infinite = np.isinf(a) | np.isinf(b)
    scale = _safe_scale(np.maximum(abs(data_of(a)), abs(data_of(b))))
    a, b = a * scale, b * scale
    length = np.where(infinite, np.inf, np.sqrt(a * a + b * b))
    return length / scale, lambda dy: (_outward(dy, a, length), _outward(dy, b, length))


@op(built_in=True)
def euclidean_norm(x: Array, axis: Axis = None, *, keepdims: bool = False) -> ResultAndBackward:
    """`sqrt(sum(x * x))` along `axis`, or of everything, for real `x`."""
    scale = _safe_scale(abs(data_of(x)).max(axis=axis, keepdims=True)) if x.size else 1
    x = x * scale
    length = np.sqrt((x * x).sum(axis=axis, keepdims=True))
    y = squeezed(length / scale, axis, keepdims)
    return y, lambda dy: (_outward(dy.reshape(length.shape), x, length),)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Any:
    """The norm of order `ord` along `axis`, or of everything."""
    x = floating(x)
    if isinstance(ord, str):
        raise ValueError(f"the norm of a vector needs a number for ord, but got {ord!r}")
    if ord == 2 and is_complex(x):  # not by `abs(x)`, which has a kink at each element of zero
        axes = axes_of(x, axis)
        y = euclidean_norm(np.stack([real(x), imag(x)], -1), (*axes, -1), keepdims=True)
        return squeezed(y[..., 0], axes, keepdims)
    if ord == 2:
        return euclidean_norm(x, axis, keepdims=keepdims)
    if (ord := float(ord)) in (0, 1) or x.size == 0:
        return (np.sign(abs(x)) if ord == 0 else abs(x)).sum(axis=axis, keepdims=keepdims)
    # A zero beside other numbers is no kink of the norm, so it must not meet that of `abs`.
    sizes = abs(np.where((x == 0) & np.any(x != 0, axis, keepdims=True), 0, x))
    extreme = (np.max if ord > 0 else np.min)(sizes, axis=axis, keepdims=True)
    if np.isinf(ord):
        return squeezed(extreme, axis, keepdims)
    ordinary = np.isfinite(extreme) & (extreme != 0)
    unit = np.where(ordinary, data_of(extreme), 1)  # the largest power is then 1
    total = (np.where(ordinary, sizes / unit, 1) ** ord).sum(axis=axis, keepdims=True)
    return squeezed(np.where(ordinary, unit * total ** (1 / ord), extreme), axis, keepdims)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    x = operand(x)
    axes = axes_of(x, axis)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError(f"np.linalg.norm works over one axis or two, but got {len(axes)}")
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord in (1, -1, np.inf, -np.inf):
        sums = abs(floating(x)).sum(axis=axes[ord not in (1, -1)], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, axis=axes, keepdims=keepdims)
    if isinstance(x, Tensor) and isinstance(x.data, np.ndarray) and not needs_grad(x):
        return np.linalg.norm(x.data, ord, axis, keepdims)
    raise TypeError(
        f"np.linalg.norm has no derivative for a matrix with {ord=}. "
        "It has one for 'fro', 1, -1, inf and -inf."
    )
