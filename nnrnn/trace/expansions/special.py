"""SciPy's special functions, in terms of elementary ones.

SciPy supplies some coefficients. It is imported late, when a step has already called it.
"""

import functools
import math

import numpy as np

from ...autograd import Array
from ...autograd.ops.special import BERNOULLI, ROOT_TWO_PI, log_ndtr, polynomial
from .elementary import terms

_ERFC_CENTRE = 3.75  # (x - c) / (x + c) maps the positive numbers onto (-1, 1)
_ERFC_ZERO = 28  # from here on, erfc underflows


def logit(p: Array) -> Array:
    near_half = abs(p - 0.5) < 0.25  # where the odds are too near 1 to take their logarithm
    return np.where(near_half, np.log1p((2 * p - 1) / (1 - p)), np.log(p / (1 - p)))


def erf(x: Array) -> Array:
    """A Taylor series near zero, where `1 - erfc(x)` would cancel."""
    series = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(terms(x, 0.05))]
    small = 2 / math.sqrt(math.pi) * x * polynomial(series, x * x)
    return np.where(abs(x) < 0.5, small, np.copysign(1 - _upper_tail(abs(x)), x))


def erfc(x: Array) -> Array:
    tail = _upper_tail(abs(x))
    return np.where(x < 0, 2 - tail, tail)


def _upper_tail(x: Array) -> Array:
    """`erfc(x)` for `x >= 0`, as `exp(-x * x)` times a smooth function."""
    x = np.minimum(x, _ERFC_ZERO)
    t = (x - _ERFC_CENTRE) / (x + _ERFC_CENTRE)
    smooth = polynomial(_erfc_coefficients(terms(x, 0.22)), t) / (1 + 2 * x)
    coarse = np.floor(x * 64) / 64  # its square is exact, and `exp` would magnify any error there
    return np.exp((coarse - x) * (coarse + x)) * smooth * np.exp(-coarse * coarse)


@functools.cache
def _erfc_coefficients(degree: int) -> list[float]:
    """The polynomial in `t` that fits `(1 + 2x) exp(x * x) erfc(x)` at Chebyshev points."""
    from scipy.special import erfcx

    t = np.polynomial.chebyshev.chebpts1(8 * degree)
    x = _ERFC_CENTRE * (1 + t) / (1 - t)
    fitted = np.polynomial.Chebyshev.fit(t, (1 + 2 * x) * erfcx(x), degree, domain=[-1, 1])
    return [float(c) for c in fitted.convert(kind=np.polynomial.Polynomial).coef]


def ndtri(p: Array) -> Array:
    """A rough guess, refined by Halley's method on `log_ndtr`. Near zero, a Taylor series."""
    tail = np.minimum(p, 1 - p)
    w = -np.log(4 * tail * (1 - tail))
    x = -np.sqrt(w * (2 - (2 - math.pi / 2) / (1 + w / 10)))
    for _ in range(2):
        value = log_ndtr(x)
        error, slope = value - np.log(tail), np.exp(-x * x / 2 - value) / ROOT_TWO_PI
        x = x - error / (slope + error * (x + slope) / 2)
    s = ROOT_TWO_PI * (p - 0.5)
    small = s * polynomial([1, 1 / 6, 7 / 120, 127 / 5040, 4369 / 362880], s * s)
    return np.where(abs(s) < 0.04, small, np.copysign(np.where(tail == 0, np.inf, x), s))


def gammaln(x: Array) -> Array:
    """Negative arguments are reflected, by `gamma(x) gamma(-x) = -pi / (x sin(pi x))`."""
    reflected = x < -0.5
    y = _gammaln(np.where(reflected, -x, x))
    sine = np.sin(math.pi * (x - np.rint(x)))
    mirrored = np.where(sine == 0, np.inf, np.log(math.pi / abs(x * sine)) - y)
    return np.where(np.isinf(x), x, np.where(reflected, mirrored, y))


def _gammaln(x: Array) -> Array:
    """Below 8.5, a Taylor series about 2 and `gamma(x + 1) = x gamma(x)`. Above, Stirling's."""
    from scipy.special import zetac

    whole = np.rint(x)
    z = x - whole
    series = [(-1) ** k * float(zetac(k)) / k for k in range(2, terms(x, 0.25))]
    at_two = z * polynomial([1 - np.euler_gamma, *series], z)  # log gamma(2 + z)
    factor = np.where(whole == 0, abs(z) * (1 + z), np.where(whole == 1, x, 1))
    for k in range(2, 8):
        factor = np.where(whole > k, factor * (z + k), factor)
    small = at_two + np.sign(whole - 1.5) * np.log(factor)

    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    large = (x - 0.5) * (np.log(x) - 1) + (math.log(2 * math.pi) - 1) / 2
    return np.where(whole <= 8, small, large + polynomial(series, 1 / (x * x)) / x)


def digamma(x: Array) -> Array:
    """The asymptotic series at `x + 10`, then down to `x` by `f(x) = f(x + 1) - 1 / x`."""
    reflected = x < 0
    z = np.where(reflected, 1 - x, x)
    far = z + 10
    series = [0, *(b / (2 * k) for k, b in enumerate(BERNOULLI, 1))]
    y = np.log(far) - 0.5 / far - polynomial(series, 1 / (far * far))
    y = y - sum(1 / (z + k) for k in reversed(range(1, 10))) - 1 / z
    angle = math.pi * (x - np.rint(x))
    cotangent = np.cos(angle) / np.where(angle == 0, np.nan, np.sin(angle))
    return np.where(reflected, y - math.pi * cotangent, y)
