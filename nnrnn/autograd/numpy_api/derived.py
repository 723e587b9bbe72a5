"""NumPy functions that are composed of other calls, and so need no backward pass of their own.

The same code runs on tensors and on tracers.
"""

import functools
import math
from typing import Any

import numpy as np

from ..gradients import is_complex
from ..ops.complex_parts import conj, imag, real
from ..ops.elimination import in_double
from ..ops.norms import hypot, vector_norm
from ..ops.operands import converted, floating, floating_alike, operand
from ..ops.reductions import Axis, axes_of, logsumexp
from ..ops.registry import DERIVED, implements
from . import series, statistics  # noqa: F401 (they register further calls)
from .keywords import masked

DERIVED[np.hypot] = hypot
implements(np.positive)(lambda x: np.copy(x))
implements(np.fabs)(lambda x: abs(floating(x)))
implements(np.square)(lambda x: x * (x.astype(np.int8) if x.dtype == bool else x))
implements(np.reciprocal)(lambda x: converted(1 / x, x.dtype))
implements(np.float_power)(lambda x, p: in_double(x) ** in_double(p))
implements(np.divmod)(lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)))
implements(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
implements(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))
implements(np.fmax)(lambda a, b: np.maximum(_unless_nan(a, b), _unless_nan(b, a)))
implements(np.fmin)(lambda a, b: np.minimum(_unless_nan(a, b), _unless_nan(b, a)))


def _method_as(method: Any, function: Any) -> None:
    """Implement a ufunc's method by the function that does the same. A method's axis is 0."""

    @implements(method)
    def along(array: Any, axis: Axis = 0, *, keepdims: bool = False) -> Any:
        return function(array, axis, keepdims=True) if keepdims else function(array, axis)


_method_as(np.add.reduce, np.sum)
_method_as(np.multiply.reduce, np.prod)
_method_as(np.maximum.reduce, np.max)
_method_as(np.minimum.reduce, np.min)
_method_as(np.logaddexp.reduce, logsumexp)
_method_as(np.add.accumulate, np.cumsum)
_method_as(np.multiply.accumulate, np.cumprod)


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    return ufunc(operand(a)[(..., *[None] * np.ndim(b))], b)


for _ufunc in (np.add, np.subtract, np.multiply, np.divide):
    implements(_ufunc.outer)(functools.partial(_outer, _ufunc))


@implements(np.heaviside)
def _heaviside(x: Any, at_zero: Any) -> Any:
    x, at_zero = floating_alike(x, at_zero)
    return np.where(x == 0, at_zero, np.maximum(np.sign(x), 0))


def _unless_nan(x: Any, other: Any) -> Any:
    return np.where(np.isnan(x), other, x)


@implements(np.copy)
def _copy(a: Any, order: str = "K", subok: bool = False) -> Any:
    return np.where(True, a, a)  # unlike `a + 0`, this keeps every dtype, and a zero's sign


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if decimals < 0:
        return converted(np.rint(a / 10.0**-decimals) * 10.0**-decimals, a.dtype)
    return np.rint(a * 10.0**decimals) / 10.0**decimals if a.dtype.kind not in "iu" else a


@implements(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(imag(z), real(z))
    return np.rad2deg(angle) if deg else angle


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if not copy:
        raise TypeError("np.nan_to_num does not support copy=False in nnrnn. Use its result.")
    if is_complex(x):
        parts = [_nan_to_num(part, True, nan, posinf, neginf) for part in (real(x), imag(x))]
        return parts[0] + 1j * parts[1]
    if x.dtype.kind not in "fc":
        return x
    largest = np.finfo(x.dtype).max
    y = np.where(x == np.inf, largest if posinf is None else posinf, x)
    y = np.where(x == -np.inf, -largest if neginf is None else neginf, y)
    return np.where(np.isnan(x), nan, y)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions = [operand(condition) for condition in condlist]
    if not conditions or len(conditions) != len(choicelist):
        raise ValueError(
            "np.select needs one choice for each of one or more conditions, "
            f"but got {len(conditions)} conditions and {len(choicelist)} choices"
        )
    if any(condition.dtype != bool for condition in conditions):
        raise TypeError("np.select needs booleans in condlist")
    y = default
    for condition, choice in reversed([*zip(conditions, choicelist, strict=True)]):
        y = np.where(condition, choice, y)
    return y


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = operand(a)
    if n < 0:
        raise ValueError(f"np.diff needs an order n of 0 or more, but got {n}")
    before = (slice(None),) * axes_of(a, axis)[0]
    if n and (prepend is not None or append is not None):
        edge = np.zeros_like(a[(*before, slice(1))], bool)  # to broadcast a number to one slice
        parts = [operand(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([x if x.ndim else np.where(edge, x, x) for x in parts], axis)
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return converted(converted(np.diagonal(a, offset, axis1, axis2), dtype).sum(axis=-1), dtype)


@implements(np.prod)
def _prod(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = masked(converted(a, dtype), where, 1)
    axes = axes_of(a, axis)
    if a.size == 0:
        y = a.sum(axis=axes) + 1
    else:
        a_last = np.moveaxis(a, axes, range(-len(axes), 0))
        y = np.cumprod(a_last.reshape(*a_last.shape[: a.ndim - len(axes)], -1), -1)[..., -1]
    if initial is not None:
        y = y * converted(operand(initial), y.dtype)
    return converted(np.expand_dims(y, axes) if keepdims else y, dtype)


def _spread(is_variance: bool) -> Any:
    """`np.var` or `np.std`, which take the same arguments."""

    def spread(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Any:
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction mean the same; pass only one of them")
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"a variance needs a real floating dtype, but got {dtype=}")
        a = floating(operand(a))
        centred, count = _centred(a if is_complex(a) else converted(a, dtype), axis, where, mean)
        lost = ddof if correction is None else correction
        freedom = max(count - lost, 0) if where is True else np.maximum(count - lost, 0)
        # Dividing first keeps the sum finite whenever the result is.
        if is_variance:
            y = real(centred / freedom * conj(centred)).sum(axis=axis, keepdims=keepdims)
        else:
            y = vector_norm(centred / freedom**0.5, axis=axis, keepdims=keepdims)
        return converted(y if centred.size else y / 0, dtype)

    return spread


def _centred(a: Any, axis: Axis, where: Any, mean: Any) -> tuple[Any, Any]:
    """`a` minus its mean, with zeros for what `where` leaves out, and the number of elements."""
    axes = axes_of(a, axis)
    count: Any = math.prod(a.shape[i] for i in axes)
    if where is not True:
        count = masked(np.ones_like(real(a)), where, 0).sum(axis=axis, keepdims=True)
    if mean is None:
        a = a - (masked(a, where, 0) / count).sum(axis=axis, keepdims=True)
        # A second pass removes the rounding error of the first, so equal elements leave zeros.
        mean = masked(a, where, 0).sum(axis=axis, keepdims=True) / count
    return masked(a - mean, where, 0), count


implements(np.var)(_spread(is_variance=True))
implements(np.std)(_spread(is_variance=False))
