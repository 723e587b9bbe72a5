"""Ops that combine the elements along an axis."""

from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..gradients import Array
from ..operation import ResultAndBackward, op
from ..tensor import OPS, data_of
from .operands import floating

Axis: TypeAlias = int | tuple[int, ...] | None


def axes_of(x: Array, axis: Axis) -> tuple[int, ...]:
    """The axes of `x` that `axis` names, counted from the front. None names all of them."""
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def squeezed(kept: Array, axis: Axis, keepdims: bool) -> Array:
    """Drop the reduced axes of a result that was computed with them kept, unless `keepdims`."""
    return kept if keepdims else np.squeeze(kept, axis)


@op(built_in=True)
def sum(x: Array, axis: Axis = None, *, keepdims: bool = False) -> ResultAndBackward:
    """The sum along `axis`, or of everything.

    Args:
        x: A tensor or an array.
        axis: One axis, a tuple of them, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    """
    y, shape = x.sum(axis=axis, keepdims=True), x.shape
    return squeezed(y, axis, keepdims), lambda dy: (np.broadcast_to(dy.reshape(y.shape), shape),)


@op(built_in=True)
def mean(x: Array, axis: Axis = None, *, keepdims: bool = False) -> ResultAndBackward:
    """The mean along `axis`, or of everything.

    Args:
        x: A tensor or an array.
        axis: One axis, a tuple of them, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    """
    x = floating(x)
    narrow = x.dtype.itemsize < 4  # a sum in float16 soon overflows
    total, backward = sum.rule(x.astype(np.float32) if narrow else x, axis, keepdims=keepdims)
    count = x.size // (total.size or 1)
    y = total / count
    return y.astype(x.dtype) if narrow else y, lambda dy: backward(dy / count)


@op(built_in=True)
def _cumsum(x: Array, *, axis: int) -> ResultAndBackward:
    return np.cumsum(x, axis), lambda dy: (np.flip(np.cumsum(np.flip(dy, axis), axis), axis),)


def cumsum(x: Any, axis: int | None = None) -> Any:
    """The running sum along `axis`, or of everything."""
    return _cumsum(x.ravel() if axis is None else x, axis=axis or 0)


@op(built_in=True)
def _cumprod(x: Array) -> ResultAndBackward:
    """The running product along the last axis. The gradient never divides, so `x` may hold zeros.

    `dx[i] = y[i - 1] * total[i]`, where `total[i] = dy[i] + x[i + 1] * total[i + 1]`. The loop
    solves that recurrence in log2(n) rounds: each doubles the number of terms that `total` holds.
    """
    y, size = np.cumprod(x, -1), x.shape[-1]

    def backward(total: Array) -> tuple[Array]:
        if size < 2:
            return (total,)
        reach, between = 1, x[..., 1:]  # between[i] is the product of x[i + 1 : i + 1 + reach]
        while reach < size:
            further = total[..., :-reach] + total[..., reach:] * between
            total = np.concatenate([further, total[..., -reach:]], -1)
            if 2 * reach < size:
                between = between[..., :-reach] * between[..., reach:]
            reach *= 2
        return (np.concatenate([total[..., :1], total[..., 1:] * y[..., :-1]], -1),)

    return y, backward


def cumprod(x: Any, axis: int | None = None) -> Any:
    """The running product along `axis`, or of everything."""
    if axis is None or x.ndim == 0:
        return _cumprod(x.ravel())
    return _cumprod(x.swapaxes(axis, -1)).swapaxes(axis, -1)


def _extreme(x: Array, y: Array, axis: Axis, keepdims: bool) -> ResultAndBackward:
    """The rule of `max` and `min`, given their result `y` with its axes kept."""

    def backward(dy: Array) -> tuple[Array]:
        hit = x == y  # ties share the gradient equally
        count = np.maximum(hit.sum(axis=axis, keepdims=True), 1)  # no hit where y is NaN
        return (np.where(hit, dy.reshape(y.shape) / count.astype(y.dtype), 0),)

    return squeezed(y, axis, keepdims), backward


@op(built_in=True)
def max(x: Array, axis: Axis = None, *, keepdims: bool = False) -> ResultAndBackward:
    """The largest element along `axis`, or of all.

    Args:
        x: A tensor or an array.
        axis: One axis, a tuple of them, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    """
    return _extreme(x, x.max(axis=axis, keepdims=True), axis, keepdims)


@op(built_in=True)
def min(x: Array, axis: Axis = None, *, keepdims: bool = False) -> ResultAndBackward:
    """The smallest element along `axis`, or of all.

    Args:
        x: A tensor or an array.
        axis: One axis, a tuple of them, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    """
    return _extreme(x, x.min(axis=axis, keepdims=True), axis, keepdims)


@np.errstate(over="ignore")  # a difference that overflows to -inf has the right exponential
def below_peak(x: Array, axis: Axis) -> tuple[Array, Array]:
    """The maximum, and `x` minus the maximum, so that `exp` of it cannot overflow."""
    x = floating(x)
    peak = data_of(x).max(axis=axis, keepdims=True)  # no result depends on the shift
    finite = np.isfinite(peak)
    if type(finite) is np.ndarray and finite.all():
        return peak, x - peak
    shifted = x - np.where(finite, peak, 0)
    return peak, np.where(x == np.inf, 0, np.where(peak == np.inf, -np.inf, shifted))


@op(built_in=True)
def softmax(x: Array, axis: Axis = -1) -> ResultAndBackward:
    """`exp(x)`, scaled to sum to one along `axis`.

    Args:
        x: Scores. One of `-inf` gets a probability of zero.
        axis: One axis, a tuple of them, or None for all.

    Example:
        ```python
        probabilities = nnrnn.softmax(np.log([1.0, 3.0]))  # 0.25 and 0.75
        ```
    """
    powers = np.exp(below_peak(x, axis)[1])
    y = powers / powers.sum(axis=axis, keepdims=True)
    return y, lambda dy: ((dy - (dy * y).sum(axis=axis, keepdims=True)) * y,)


@op(built_in=True)
def log_softmax(x: Array, axis: Axis = -1) -> ResultAndBackward:
    """The logarithm of `softmax(x)`, without underflow.

    Args:
        x: Scores. One of `-inf` gets a probability of zero.
        axis: One axis, a tuple of them, or None for all.
    """
    _, shifted = below_peak(x, axis)
    powers = np.exp(shifted)
    total = powers.sum(axis=axis, keepdims=True)
    y = shifted - np.log(total)
    return y, lambda dy: (dy - dy.sum(axis=axis, keepdims=True) / total * powers,)


@op(built_in=True)
def logsumexp(x: Array, axis: Axis = None, *, keepdims: bool = False) -> ResultAndBackward:
    """`log(sum(exp(x)))` along `axis`, or of everything, without overflow.

    An element of `-inf` adds nothing to the sum and has no gradient, even if all are `-inf`.

    Args:
        x: A tensor or an array.
        axis: One axis, a tuple of them, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.

    Example:
        ```python
        total = nnrnn.logsumexp([1000.0, 1000.0])  # 1000 + log(2)
        ```
    """
    peak, shifted = below_peak(x, axis)
    powers = np.exp(shifted)
    total = np.where(peak == -np.inf, 1, powers.sum(axis=axis, keepdims=True))
    y = peak + np.log(total)
    return squeezed(y, axis, keepdims), lambda dy: (dy.reshape(y.shape) / total * powers,)


OPS.update(cumsum=cumsum, cumprod=cumprod)
