"""The circular and hyperbolic functions and their inverses. `tanh` is in elementwise.py."""

import numpy as np

from ..gradients import Array, is_complex
from ..operation import ResultAndBackward, op
from .norms import hypot


@op(numpy=np.sin)
def sin(x: Array) -> ResultAndBackward:
    """The sine.

    Args:
        x: Angles in radians.
    """
    return np.sin(x), lambda dy: (dy * np.cos(x),)


@op(numpy=np.cos)
def cos(x: Array) -> ResultAndBackward:
    """The cosine.

    Args:
        x: Angles in radians.
    """
    return np.cos(x), lambda dy: (-dy * np.sin(x),)


@op(numpy=np.tan)
def tan(x: Array) -> ResultAndBackward:
    """The tangent."""
    y = np.tan(x)
    return y, lambda dy: (dy * (1 + y * y),)


@op(numpy=np.arcsin)
def arcsin(x: Array) -> ResultAndBackward:
    """The inverse sine."""
    return np.arcsin(x), lambda dy: (dy / np.sqrt((1 - x) * (1 + x)),)


@op(numpy=np.arccos)
def arccos(x: Array) -> ResultAndBackward:
    """The inverse cosine."""
    return np.arccos(x), lambda dy: (-dy / np.sqrt((1 - x) * (1 + x)),)


@op(numpy=np.arctan)
def arctan(x: Array) -> ResultAndBackward:
    """The inverse tangent."""
    return np.arctan(x), np.errstate(over="ignore")(lambda dy: (dy / (1 + x * x),))


@op(numpy=np.arctan2)
def arctan2(a: Array, b: Array) -> ResultAndBackward:
    """The angle of the point with `y = a` and `x = b`. Its gradient at the origin is zero."""

    def backward(dy: Array) -> tuple[Array, Array]:
        radius, outward = hypot.rule(a, b)
        up, across = outward(dy)  # the angle grows at right angles to the radius
        radius = np.where(radius == 0, np.inf, radius)
        return across / radius, -up / radius

    return np.arctan2(a, b), backward


@op(numpy=np.sinh)
def sinh(x: Array) -> ResultAndBackward:
    """The hyperbolic sine."""
    return np.sinh(x), lambda dy: (dy * np.cosh(x),)


@op(numpy=np.cosh)
def cosh(x: Array) -> ResultAndBackward:
    """The hyperbolic cosine."""
    return np.cosh(x), lambda dy: (dy * np.sinh(x),)


@op(numpy=np.arcsinh)
def arcsinh(x: Array) -> ResultAndBackward:
    """The inverse hyperbolic sine."""
    return np.arcsinh(x), lambda dy: (dy / (np.sqrt(1 + x * x) if is_complex(x) else hypot(x, 1)),)


@op(numpy=np.arccosh)
def arccosh(x: Array) -> ResultAndBackward:
    """The inverse hyperbolic cosine."""
    return np.arccosh(x), lambda dy: (dy / (np.sqrt(x - 1) * np.sqrt(x + 1)),)


@op(numpy=np.arctanh)
def arctanh(x: Array) -> ResultAndBackward:
    """The inverse hyperbolic tangent."""
    return np.arctanh(x), lambda dy: (dy / ((1 - x) * (1 + x)),)
