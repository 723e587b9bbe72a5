"""Smooth ops that treat each element on its own.

Each rule returns its result and its backward pass, where `dy` is the loss's gradient with respect
to the result. Rules also run on tracers and, for higher derivatives, on tensors. So they use only
calls that are differentiable themselves, and never assign to an element.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..gradients import Array
from ..operation import ResultAndBackward, op
from .complex_parts import is_perturbed
from .operands import floating, floating_alike
from .piecewise import abs


@op(numpy=np.add)
def add(a: Array, b: Array) -> ResultAndBackward:
    """`a + b`.

    Args:
        a: A tensor or an array.
        b: Another, which broadcasts with `a`.
    """
    return a + b, lambda dy: (dy, dy)


@op(numpy=np.subtract)
def subtract(a: Array, b: Array) -> ResultAndBackward:
    """`a - b`.

    Args:
        a: A tensor or an array.
        b: Another, which broadcasts with `a`.
    """
    return a - b, lambda dy: (dy, -dy)


@op(numpy=np.negative)
def negative(x: Array) -> ResultAndBackward:
    """`-x`.

    Args:
        x: A tensor or an array.
    """
    return -x, lambda dy: (-dy,)


@op(numpy=np.multiply)
def multiply(a: Array, b: Array) -> ResultAndBackward:
    """`a * b`.

    Args:
        a: A tensor or an array.
        b: Another, which broadcasts with `a`.
    """
    return a * b, lambda dy: (dy * b, dy * a)


@op(numpy=np.divide)
def divide(a: Array, b: Array) -> ResultAndBackward:
    """`a / b`.

    Args:
        a: A tensor or an array.
        b: Another, which broadcasts with `a`.
    """
    y = a / b

    def backward(dy: Array) -> tuple[Array, Array]:
        da = dy / b
        return da, -da * y

    return y, backward


@op(numpy=np.power)
def power(x: Array, p: Array, *, wanted: Sequence[bool] = (True, True)) -> ResultAndBackward:
    """`x ** p`.

    Args:
        x: The base.
        p: The exponent, which broadcasts with `x`.
        wanted: Which of the two gradients will be read. The tape supplies it.
    """
    y = x**p

    def backward(dy: Array) -> tuple[Array, Array]:
        dx = dy * _slope_in_base(x, p, y, p_varies=wanted[1]) if wanted[0] else None
        dp = dy * _slope_in_exponent(x, p, y) if wanted[1] else None
        return dx, dp

    return y, backward


def _slope_in_base(x: Array, p: Array, y: Array, p_varies: bool) -> Array:
    """`p * x ** (p - 1)`, without the `0 * inf` that this gives for `0**0` and `0.5**inf`."""
    flat = p == 0
    if p_varies:  # change the exponent only at 0**0, to keep the second derivative in `p` right
        flat = flat & (abs(x) < np.finfo(y.dtype).tiny)
    exponent = p - 1.0 + flat
    if not (np.isscalar(p) and np.isfinite(p)):
        p = np.where(np.isinf(p) & (y == 0), 0, p)
    return p * x**exponent


def _slope_in_exponent(x: Array, p: Array, y: Array) -> Array:
    """`y * log(x)`, without the `0 * inf` that this gives for `0**2`. At `0**0` it is zero."""
    x, _ = floating_alike(x, y)
    return np.where((y == 0) | ((x == 0) & (p == 0)), 0, y * np.log(x))


@op(numpy=np.sqrt)
def sqrt(x: Array) -> ResultAndBackward:
    """The square root.

    Args:
        x: A tensor or an array.
    """
    y = np.sqrt(x)
    return y, lambda dy: (dy / (2 * y),)


@op(numpy=np.cbrt)
def cbrt(x: Array) -> ResultAndBackward:
    """The cube root."""
    y = np.cbrt(x)
    return y, lambda dy: (dy / (3 * y * y),)


@op(numpy=np.exp)
def exp(x: Array) -> ResultAndBackward:
    """`e ** x`.

    Args:
        x: A tensor or an array.
    """
    y = np.exp(x)
    return y, lambda dy: (dy * y,)


@op(numpy=np.exp2)
def exp2(x: Array) -> ResultAndBackward:
    """`2 ** x`."""
    y = np.exp2(x)
    return y, lambda dy: (dy * (math.log(2) * y),)


@op(numpy=np.expm1)
def expm1(x: Array) -> ResultAndBackward:
    """`exp(x) - 1`, accurate near zero."""
    return np.expm1(x), lambda dy: (dy * np.exp(x),)


@op(numpy=np.log)
def log(x: Array) -> ResultAndBackward:
    """The natural logarithm.

    Args:
        x: A tensor or an array.
    """
    return np.log(x), lambda dy: (dy / x,)


@op(numpy=np.log1p)
def log1p(x: Array) -> ResultAndBackward:
    """`log(1 + x)`, accurate near zero.

    Args:
        x: A tensor or an array.
    """
    return np.log1p(x), lambda dy: (dy / (1 + x),)


@op(numpy=np.log2)
def log2(x: Array) -> ResultAndBackward:
    """The logarithm to base 2."""
    return np.log2(x), lambda dy: (dy / math.log(2) / x,)


@op(numpy=np.log10)
def log10(x: Array) -> ResultAndBackward:
    """The logarithm to base 10."""
    return np.log10(x), lambda dy: (dy / math.log(10) / x,)


@op(numpy=np.logaddexp)
@np.errstate(invalid="ignore", over="ignore")
def logaddexp(a: Array, b: Array) -> ResultAndBackward:
    """`log(exp(a) + exp(b))`, without overflow. If both are `-inf`, neither has a gradient."""
    a, b = floating_alike(a, b)
    y = np.maximum(a, b) + softplus(-abs(a - b)) if is_perturbed(a) else np.logaddexp(a, b)
    lead = np.where(np.isinf(a) & (a == b), 0, a - b)

    def backward(dy: Array) -> tuple[Array, Array]:
        dy = np.where(y == -np.inf, 0, dy)
        return dy * sigmoid(lead), dy * sigmoid(-lead)

    return y, backward


@op(built_in=True)
@np.errstate(over="ignore")  # 1 / inf is the right answer
def sigmoid(x: Array) -> ResultAndBackward:
    """`1 / (1 + exp(-x))`.

    Args:
        x: A tensor or an array.
    """
    y = 1 / (1 + np.exp(-1.0 * x))  # not -x, which wraps around for unsigned pixels
    return y, lambda dy: (dy * y * (1 - y),)


@op(numpy=np.tanh)
def tanh(x: Array) -> ResultAndBackward:
    """The hyperbolic tangent.

    Args:
        x: A tensor or an array.
    """
    y = np.tanh(x)
    return y, lambda dy: (dy * (1 - y * y),)


@op(built_in=True)
def softplus(x: Array) -> ResultAndBackward:
    """`log(1 + exp(x))`, without overflow.

    Args:
        x: A tensor or an array.
    """
    x = floating(x)
    y = np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
    return y, lambda dy: (dy * sigmoid(x),)
