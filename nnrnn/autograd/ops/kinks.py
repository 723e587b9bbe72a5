"""Second derivatives through the kink that a length has at zero.

The slope of `norm(x)` is taken to be 0 there, and that gives `norm(x) ** 2` its right slope. But
its curvature is zero times infinity, where the zero is the `dy` that reaches the norm. The chain
rule cannot resolve that, and would say 0 in place of 2. So the answer is made NaN.
"""

import numpy as np

from ..gradients import Array
from ..operation import ResultAndBackward, op
from ..tensor import data_of, needs_grad
from ..transforms.guard import settled


def through_kink(dx: Array, dy: Array, x: Array, length: Array) -> Array:
    """`dx`, the gradient of `x`. If it is being recorded, its own gradient is NaN as above."""
    if not (needs_grad(dy := settled(dy)) and needs_grad(x)):
        return dx
    at_kink = data_of(length) == 0
    return dx + _unknown_slope(dy, x, at=at_kink & (data_of(dy) == 0), at_kink=at_kink)


@op(built_in=True)
def _unknown_slope(dy: Array, x: Array, *, at: Array, at_kink: Array = None) -> ResultAndBackward:
    """Zeros whose slope is NaN where `at` holds.

    Reverse mode sends the NaN to `dy`, so that `np.where` can drop it in a branch not taken. In
    forward mode `dy` stands still at a kink, so there the NaN follows the tangent of `x`.
    """
    slope = np.where(at, np.nan, np.zeros_like(data_of(x)))

    def backward(dz: Array) -> tuple[Array, Array]:
        ddy = dz * slope
        if at_kink is not None and needs_grad(x):  # `ddy` is the length's tangent, for that of `x`
            ddy = ddy + _off_kink(x, moves=at_kink & (data_of(settled(dz)) != 0))
        return ddy, _unknown_slope(dz, data_of(x), at=at)

    return np.zeros_like(slope), backward


@op(built_in=True)
def _off_kink(x: Array, *, moves: Array) -> ResultAndBackward:
    """Zeros. Where `x` moves, their tangent is NaN. So is their gradient, if `dz` is zero."""
    zeros = np.zeros_like(data_of(x))

    def backward(dz: Array) -> tuple[Array]:
        unknown = zeros * np.where(moves & (data_of(dz := settled(dz)) == 0), np.nan, zeros)
        return (unknown + _unknown_slope(dz, zeros, at=moves),)

    return zeros, backward
