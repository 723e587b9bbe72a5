"""The elementary functions that a graph lacks, in terms of `exp`, `log`, `sqrt` and arithmetic.

Nothing here branches on a value: every case is computed, and `np.where` chooses among them.
"""

import itertools
import math
from typing import Any

import numpy as np

from ...autograd import Array
from ...autograd.numpy_api.series import kept_by
from ...autograd.ops.operands import converted, operand
from ...autograd.ops.special import polynomial

_LOG_2 = math.log(2)
_LARGE = 1e9  # above this, 1 + x * x rounds to x * x


def terms(x: Array, ratio: float) -> int:
    """How many terms a series needs in the precision of `x`, if each is `ratio` times the last."""
    return math.ceil(math.log(np.finfo(x.dtype).eps) / math.log(ratio))


def tan(x: Array) -> Array:
    return np.sin(x) / np.cos(x)


def sinh(x: Array) -> Array:
    size = abs(x)
    grown = np.expm1(size)  # exp(x) - exp(-x) would cancel near zero
    return np.copysign(np.where(size < 20, (grown + grown / (grown + 1)) / 2, cosh(x)), x)


def cosh(x: Array) -> Array:
    root = np.exp(abs(x) / 2)  # exp(x) itself overflows before cosh(x) does
    half = root / 2 * root
    return half + 0.25 / half


def arctan(x: Array) -> Array:
    """A Taylor series, after rotating by 0, 45 or 90 degrees to an angle of at most 22.5."""
    size, limit = abs(x), math.tan(math.pi / 8)
    steep, middle = size > 1 / limit, size > limit
    rise = np.where(steep, -1, np.where(middle, size - 1, size))
    t = rise / np.where(steep, size, np.where(middle, size + 1, 1))
    series = [(-1) ** k / (2 * k + 1) for k in range(terms(x, limit**2))]
    rest = t * polynomial(series, t * t)
    turned = np.where(steep, rest + math.pi / 2, np.where(middle, rest + math.pi / 4, rest))
    return np.copysign(turned, x)


def arctan2(y: Array, x: Array) -> Array:
    rise, run = abs(y), abs(x)
    slope = np.where(rise == run, np.sign(rise), rise / run)  # 0 / 0 is 0, and inf / inf is 1
    angle = arctan(slope)
    return np.copysign(np.where(np.copysign(1, x) < 0, math.pi - angle, angle), y)


def arcsin(x: Array) -> Array:
    return arctan(x / np.sqrt((1 - x) * (1 + x)))


def arccos(x: Array) -> Array:
    return 2 * arctan(np.sqrt((1 - x) / (1 + x)))


def arcsinh(x: Array) -> Array:
    size = abs(x)
    moderate = np.log1p(size + x * x / (1 + np.sqrt(1 + x * x)))
    return np.copysign(np.where(size > _LARGE, np.log(size) + _LOG_2, moderate), x)


def arccosh(x: Array) -> Array:
    moderate = np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))
    return np.where(x > _LARGE, np.log(x) + _LOG_2, moderate)


def arctanh(x: Array) -> Array:
    return (np.log1p(x) - np.log1p(-x)) / 2


def exp2(x: Array) -> Array:
    return 2.0**x


def logarithm(x: Array, base: float) -> Array:
    """A power of the base gives a whole number, so that `np.floor` can count its digits."""
    y = np.log(x) / math.log(base)
    whole = np.rint(y)
    return np.where(abs(y - whole) < 2 * np.finfo(x.dtype).eps * abs(whole), whole, y)


def cbrt(x: Array) -> Array:
    size = abs(x)
    root = size ** (1 / 3)
    refined = root + (size / (root * root) - root) / 3  # Newton's step makes up for rounding 1 / 3
    return np.copysign(np.where(np.isnan(refined), root, refined), x)


def logaddexp(a: Array, b: Array) -> Array:
    gap = np.where(a == b, 0, abs(a - b))  # inf - inf would be NaN
    return np.maximum(a, b) + np.log1p(np.exp(-gap))


def cumprod(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    """A short axis is multiplied in order. A long one takes log2(n) rounds that each double."""
    if axis is None or a.ndim == 0:
        a, axis = a.reshape(-1), 0
    x = np.swapaxes(converted(a, np.cumprod(np.ones(1, a.dtype), dtype=dtype).dtype), axis, -1)
    size = x.shape[-1]
    if 0 < size <= 32:
        products = itertools.accumulate((x[..., i : i + 1] for i in range(size)), np.multiply)
        return np.swapaxes(np.concatenate(list(products), -1), axis, -1)
    reach = 1
    while reach < size:
        x = np.concatenate([x[..., :reach], x[..., reach:] * x[..., :-reach]], -1)
        reach *= 2
    return np.swapaxes(x, axis, -1)


def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    """Each result is a sum over the shorter vector, without the terms that reach past an end."""
    v, a = sorted(np.atleast_1d(operand(a), operand(v)), key=np.size)
    places = np.arange(a.size + v.size - 1)[kept_by(mode, a, v), None] - np.arange(v.size)
    inside = (places >= 0) & (places < a.size)
    products = a[np.where(inside, places, 0)] * v
    return np.where(inside, products, products.dtype.type(0)).sum(axis=-1).astype(products.dtype)
