"""SciPy's special functions. They are listed by name, so that nnrnn need not import SciPy."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..node import Array
from ..operation import ResultAndBackward, built_in, op
from ..tensor import NUMPY
from .elementwise import sigmoid

#: The Bernoulli numbers B2, B4, ..., which the asymptotic series of the gamma function share.
BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510


def _scipy() -> Any:
    return importlib.import_module("scipy.special")


NUMPY["scipy.special.expit"] = sigmoid


@built_in("scipy.special.logit")
@op
def logit(p: Array) -> ResultAndBackward:
    """`log(p / (1 - p))`, the inverse of `sigmoid`."""
    return _scipy().logit(p), lambda dy: (dy / (p * (1 - p)),)


@built_in("scipy.special.erf")
@op
def erf(x: Array) -> ResultAndBackward:
    """The error function."""
    return _scipy().erf(x), lambda dy: (dy * _bell(x),)


@built_in("scipy.special.erfc")
@op
def erfc(x: Array) -> ResultAndBackward:
    """`1 - erf(x)`, accurate in the upper tail."""
    return _scipy().erfc(x), lambda dy: (-dy * _bell(x),)


def ndtr(x: Array) -> Array:
    """The distribution function of the standard normal distribution."""
    return 0.5 * _scipy().erfc(x * -math.sqrt(0.5))


NUMPY["scipy.special.ndtr"] = ndtr


@np.errstate(over="ignore")  # exp(-inf) is the right answer
def _bell(x: Array) -> Array:
    """The derivative of `erf`."""
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


@built_in("scipy.special.gammaln")
@op
def gammaln(x: Array) -> ResultAndBackward:
    """The logarithm of the absolute value of the gamma function."""
    return _scipy().gammaln(x), lambda dy: (dy * digamma(x),)


@built_in("scipy.special.digamma")
@op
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
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
