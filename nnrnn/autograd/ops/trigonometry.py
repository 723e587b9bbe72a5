"""The circular and hyperbolic functions and their inverses. `tanh` is in elementwise.py."""

import numpy as np

from ..node import Array
from ..numpy_api.norms import hypot
from ..operation import ResultAndBackward, built_in, op
from .complex_parts import is_complex


@built_in(np.sin)
@op
def sin(x: Array) -> ResultAndBackward:
    """The sine.

    Args:
        x: Angles in radians.
    """
    return np.sin(x), lambda dy: (dy * np.cos(x),)


@built_in(np.cos)
@op
def cos(x: Array) -> ResultAndBackward:
    """The cosine.

    Args:
        x: Angles in radians.
    """
    return np.cos(x), lambda dy: (-dy * np.sin(x),)


@built_in(np.tan)
@op
def tan(x: Array) -> ResultAndBackward:
    """The tangent."""
    y = np.tan(x)
    return y, lambda dy: (dy * (1 + y * y),)


@built_in(np.arcsin)
@op
def arcsin(x: Array) -> ResultAndBackward:
    """The inverse sine."""
    return np.arcsin(x), lambda dy: (dy / np.sqrt((1 - x) * (1 + x)),)


@built_in(np.arccos)
@op
def arccos(x: Array) -> ResultAndBackward:
    """The inverse cosine."""
    return np.arccos(x), lambda dy: (-dy / np.sqrt((1 - x) * (1 + x)),)


@built_in(np.arctan)
@op
def arctan(x: Array) -> ResultAndBackward:
    """The inverse tangent."""
    return np.arctan(x), np.errstate(over="ignore")(lambda dy: (dy / (1 + x * x),))


@built_in(np.arctan2)
@op
def arctan2(a: Array, b: Array) -> ResultAndBackward:
    """The angle of the point with `y = a` and `x = b`. Its gradient at the origin is zero."""

    def backward(dy: Array) -> tuple[Array, Array]:
        radius, outward = hypot.rule(a, b)
        up, across = outward(dy)  # the angle grows at right angles to the radius
        radius = np.where(radius == 0, np.inf, radius)
        return across / radius, -up / radius

    return np.arctan2(a, b), backward


@built_in(np.sinh)
@op
def sinh(x: Array) -> ResultAndBackward:
    """The hyperbolic sine."""
    return np.sinh(x), lambda dy: (dy * np.cosh(x),)


@built_in(np.cosh)
@op
def cosh(x: Array) -> ResultAndBackward:
    """The hyperbolic cosine."""
    return np.cosh(x), lambda dy: (dy * np.sinh(x),)


@built_in(np.arcsinh)
@op
def arcsinh(x: Array) -> ResultAndBackward:
    """The inverse hyperbolic sine."""
    return np.arcsinh(x), lambda dy: (dy / (np.sqrt(1 + x * x) if is_complex(x) else hypot(x, 1)),)


@built_in(np.arccosh)
@op
def arccosh(x: Array) -> ResultAndBackward:
    """The inverse hyperbolic cosine."""
    return np.arccosh(x), lambda dy: (dy / (np.sqrt(x - 1) * np.sqrt(x + 1)),)


@built_in(np.arctanh)
@op
def arctanh(x: Array) -> ResultAndBackward:
    """The inverse hyperbolic tangent."""
    return np.arctanh(x), lambda dy: (dy / ((1 - x) * (1 + x)),)
