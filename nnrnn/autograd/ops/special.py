"""SciPy's special functions. They are listed by name, so that nnrnn need not import SciPy."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..gradients import Array
from ..operation import ResultAndBackward, op
from .elementwise import sigmoid, softplus
from .operands import floating, floating_alike
from .registry import implements

#: The Bernoulli numbers B2, B4, ..., which the asymptotic series of the gamma function share.
BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _scipy() -> Any:
    return importlib.import_module("scipy.special")


implements("scipy.special.expit")(lambda x: sigmoid(x))
implements("scipy.special.log_expit")(lambda x: -softplus(-floating(x)))


@implements("scipy.special.xlogy")
def _xlogy(x: Array, y: Array) -> Array:
    """`x * log(y)`. Where `x` is zero and the logarithm is not finite, it has no gradient."""
    x, y = floating_alike(x, y)
    return x * np.log(np.where((x == 0) & ((y <= 0) | np.isinf(y)), 1, y))


@op(numpy="scipy.special.logit")
def logit(p: Array) -> ResultAndBackward:
    """`log(p / (1 - p))`, the inverse of `sigmoid`."""
    return _scipy().logit(p), lambda dy: (dy / (p * (1 - p)),)


@op(numpy="scipy.special.erf")
def erf(x: Array) -> ResultAndBackward:
    """The error function."""
    return _scipy().erf(x), lambda dy: (dy * _bell(x),)


@op(numpy="scipy.special.erfc")
def erfc(x: Array) -> ResultAndBackward:
    """`1 - erf(x)`, accurate in the upper tail."""
    return _scipy().erfc(x), lambda dy: (-dy * _bell(x),)


@implements("scipy.special.ndtr")
def ndtr(x: Array) -> Array:
    """The distribution function of the standard normal distribution."""
    return 0.5 * _scipy().erfc(x * -math.sqrt(0.5))


@implements("scipy.special.log_ndtr")
@np.errstate(over="ignore")
def log_ndtr(x: Array) -> Array:
    """`log(ndtr(x))`, accurate in both tails.

    Far below zero, `ndtr(-t)` is the density at `t` over `t + 1 / (t + 2 / (t + 3 / ...))`.
    """
    x = floating(x)
    far = x < -6
    fraction = t = np.where(far, -x, 6)
    for k in range(22, 0, -1):
        fraction = t + k / fraction
    tail = ndtr(np.where(far, 0, np.where(x > 0, -x, x)))
    near = np.where(x > 0, np.log1p(-tail), np.log(np.where(x > 0, 1, tail)))
    return np.where(far, -t / 2 * t - np.log(fraction) - math.log(ROOT_TWO_PI), near)


@op(numpy="scipy.special.ndtri")
def ndtri(p: Array) -> ResultAndBackward:
    """The inverse of `ndtr`."""
    y = _scipy().ndtri(p)
    return y, lambda dy: (dy * (ROOT_TWO_PI * np.exp(y * y / 2)),)


@np.errstate(over="ignore")  # exp(-inf) is the right answer
def _bell(x: Array) -> Array:
    """The derivative of `erf`."""
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


@op(numpy="scipy.special.gammaln")
def gammaln(x: Array) -> ResultAndBackward:
    """The logarithm of the absolute value of the gamma function."""
    return _scipy().gammaln(x), lambda dy: (dy * digamma(x),)


@op(numpy="scipy.special.digamma")
def digamma(x: Array) -> ResultAndBackward:
    """The derivative of `gammaln`."""
    return _scipy().digamma(x), lambda dy: (dy * _trigamma(x),)


@np.errstate(over="ignore")
def _trigamma(x: Array) -> Array:
    """The derivative of `digamma`. It uses only differentiable calls, for higher derivatives.

    It sums the asymptotic series at `x + 12`, where that is accurate, and then steps down to `x` by
    `trigamma(x) = trigamma(x + 1) + x**-2`.
    """
    reflected = x < 0
    z = np.where(reflected, 1 - x, x)
    small = 1 / (z + 12)
    y = small * (small / 2 + polynomial([1, *BERNOULLI], small * small))
    for k in reversed(range(12)):
        y = y + (1 / (z + k)) ** 2
    angle = math.pi * np.where(reflected, x - np.rint(np.real(x)), 0.5)
    return np.where(reflected, (math.pi / np.sin(angle)) ** 2 - y, y)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The sum of `coefficients[k] * x**k`, by Horner's rule."""
    total: Array = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
