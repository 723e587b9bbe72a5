"""Element-wise ops with a kink or a jump, where a comparison decides which input gets `dy`."""

import functools
from typing import Any

import numpy as np

from ..gradients import Array, is_complex
from ..operation import ResultAndBackward, op
from ..tensor import NUMPY
from .complex_parts import conj, is_perturbed
from .kinks import through_kink


@op(built_in=True)
def relu(x: Array) -> ResultAndBackward:
    """`max(x, 0)`. The derivative at zero is zero.

    Args:
        x: A tensor or an array.
    """
    return np.maximum(x, 0), lambda dy: (np.where(x > 0, dy, 0),)


@op(numpy=np.abs)
def abs(x: Array) -> ResultAndBackward:
    """The absolute value. The derivative at zero is zero.

    Args:
        x: A tensor or an array.
    """
    y = np.where(x < 0, -x, x) if is_perturbed(x) else np.abs(x)

    def backward(dy: Array) -> tuple[Array]:
        if is_complex(x):
            dx = dy * (conj(x) / np.where(y == 0, 1, y))
        else:
            dx = np.where(x < 0, -dy, np.where((x > 0) | np.isnan(dy), dy, 0))
        return (through_kink(dx, dy, x, y),)

    return y, backward


@op(numpy=np.copysign)
def copysign(a: Array, b: Array) -> ResultAndBackward:
    """The magnitude of `a` with the sign of `b`."""
    y = np.copysign(a, b)
    return y, lambda dy: (np.where(a == 0, 0, np.where(y == a, dy, -dy)), np.zeros_like(dy))


@op(numpy=np.remainder)
def remainder(a: Array, b: Array) -> ResultAndBackward:
    """`a % b`, which has the sign of `b`."""
    return np.remainder(a, b), lambda dy: (dy, -dy * np.floor_divide(a, b))


@op(numpy=np.fmod)
def fmod(a: Array, b: Array) -> ResultAndBackward:
    """The remainder that has the sign of `a`."""
    y = np.fmod(a, b)
    return y, lambda dy: (dy, -dy * np.rint((a - y) / b))


def _share(dy: Array, a_wins: Array, b_wins: Array) -> tuple[Array, Array]:
    """Give the gradient to the input that was chosen, and half to each in a tie."""
    return (
        np.where(a_wins, dy, np.where(b_wins, 0, 0.5 * dy)),
        np.where(b_wins, dy, np.where(a_wins, 0, 0.5 * dy)),
    )


@op(numpy=np.maximum)
def maximum(a: Array, b: Array) -> ResultAndBackward:
    """The larger of `a` and `b`.

    Args:
        a: A tensor or an array.
        b: Another, which broadcasts with `a`.
    """
    return np.maximum(a, b), lambda dy: _share(dy, a > b, b > a)


@op(numpy=np.minimum)
def minimum(a: Array, b: Array) -> ResultAndBackward:
    """The smaller of `a` and `b`.

    Args:
        a: A tensor or an array.
        b: Another, which broadcasts with `a`.
    """
    return np.minimum(a, b), lambda dy: _share(dy, a < b, b < a)


@op(built_in=True)
def clip(x: Array, min: Array = None, max: Array = None) -> ResultAndBackward:
    """`x` held between two bounds. Either may be None.

    Args:
        x: A tensor or an array.
        min: The lower bound, or None.
        max: The upper bound, or None.
    """
    raised = x if min is None else np.maximum(x, min)

    def backward(dy: Array) -> tuple[Array, ...]:
        dmin = dmax = None
        if max is not None:
            dy, dmax = np.where(raised > max, 0, dy), np.where(raised > max, dy, 0)
        if min is not None:
            dy, dmin = np.where(x < min, 0, dy), np.where(x < min, dy, 0)
        return dy, dmin, dmax

    return raised if max is None else np.minimum(raised, max), backward


@op(built_in=True)
def where(condition: Array, a: Array, b: Array) -> ResultAndBackward:
    """`a` where the condition holds and `b` elsewhere.

    Args:
        condition: Booleans. All three arguments broadcast together.
        a: The values where it holds.
        b: The values elsewhere.

    Example:
        ```python
        x = nnrnn.Tensor([-1.0, 4.0], requires_grad=True)
        nnrnn.where(x > 0, x * x, x).sum().backward()  # x.grad is 1 and 8
        ```
    """

    def backward(dy: Array) -> tuple[Any, ...]:
        return None, np.where(condition, dy, 0), np.where(condition, 0, dy)

    return np.where(condition, a, b), backward


@op(built_in=True)
def _staircase(*args: Array, function: Any) -> ResultAndBackward:
    """A piecewise constant function, such as `np.floor`, whose gradient is zero."""
    perturbed = any(map(is_perturbed, args))
    y = function(*map(np.real, args)) + 0j if perturbed else function(*args)
    return y, lambda dy: [np.zeros_like(dy)] * len(args)


def sign(x: Any) -> Any:
    """-1, 0 or 1 or, for a complex number, the point on the unit circle in its direction."""
    if is_complex(x):
        return x / np.where(x == 0, np.inf, abs(x))
    return _staircase(x, function=np.sign)


NUMPY[np.sign] = sign
for _function in (np.floor, np.ceil, np.trunc, np.rint, np.floor_divide):
    NUMPY[_function] = functools.partial(_staircase, function=_function)
