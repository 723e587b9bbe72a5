"""Gaussian elimination with partial pivoting, for a matrix or a batch of them.

Nothing here branches on a value, so it also runs on tracers. Each round works on the whole block
that is left, and each matrix chooses its own pivot with `np.where`.
"""

from typing import NamedTuple

import numpy as np

from ..gradients import Array
from .operands import operand

#: The relative error that a round leaves, in double precision. It inherits some from earlier ones.
ROUNDING = 4 * 2.0**-52


class Round(NamedTuple):
    """One round of elimination. Each field ends in two axes, as a matrix does."""

    choice: Array  # which row of the block holds the pivot: False or 0 for the first
    pivot: Array
    singular: Array  # whether the pivot is zero, or nothing but rounding error
    upper: Array  # the rest of the pivot's row
    factors: Array  # the multiple of that row which is taken from each other row


def in_double(x: Array) -> Array:
    """`x` in double precision, in which NumPy does its linear algebra and more."""
    x = operand(x)
    return x.astype(np.promote_types(x.dtype, np.float64))


def exchange(block: Array, choice: Array) -> tuple[Array, Array]:
    """The chosen row, and the other rows with the first in the place of the chosen one."""
    first, others = block[..., :1, :], block[..., 1:, :]
    if block.shape[-2] == 1:
        return first, others
    if block.shape[-2] == 2:
        return np.where(choice, others, first), np.where(choice, first, others)
    chosen = np.arange(block.shape[-2])[:, None] == choice
    row = np.where(chosen, block, 0).sum(axis=-2, keepdims=True)
    return row, np.where(chosen[..., 1:, :], first, others)


def _largest_row(column: Array) -> Array:
    if column.shape[-2] == 1:
        return False
    if column.shape[-2] == 2:
        return abs(column[..., 1:, :]) > abs(column[..., :1, :])
    return np.argmax(abs(column), axis=-2, keepdims=True)


def eliminate(block: Array) -> list[Round]:
    """The LU factorisation. The last round has only a pivot.

    A singular matrix seldom gives a pivot of exactly zero. So a pivot also counts as zero if it is
    smaller than the rounding error of the subtractions that gave it.
    """
    rounds: list[Round] = []
    subtracted = np.zeros_like(np.real(block))
    while True:
        choice = _largest_row(block[..., :1])
        row, others = exchange(block, choice)
        from_row, from_others = exchange(subtracted, choice)
        pivot, upper = row[..., :1], row[..., 1:]
        singular = (pivot == 0) | (abs(pivot) < len(rounds) * ROUNDING * from_row[..., :1])
        if block.shape[-1] == 1:
            return [*rounds, Round(choice, pivot, singular, None, None)]
        factors = others[..., :1] / np.where(pivot == 0, 1, pivot)  # below a zero, all are zero
        rounds.append(Round(choice, pivot, singular, upper, factors))
        update = factors * upper
        block, subtracted = others[..., 1:] - update, from_others[..., 1:] + abs(update)


def cofactors(a: Array) -> Array:
    """For each element, the signed determinant of the matrix without its row and column.

    Each round of the elimination is undone in turn, from the cofactors and the determinant of the
    block that it left. That takes no division, so it is as accurate for a singular matrix.
    """
    *rounds, last = eliminate(in_double(a))
    result, determinant = np.ones_like(last.pivot), last.pivot
    for choice, pivot, _, upper, factors in reversed(rounds):
        left = -(result * upper).sum(axis=-1, keepdims=True)
        lower = np.concatenate([left, pivot * result], -1)
        top = -(factors * lower).sum(axis=-2, keepdims=True)
        top = np.concatenate([top[..., :1] + determinant, top[..., 1:]], -1)
        result = np.concatenate(exchange(np.concatenate([top, lower], -2), choice), -2)
        result, determinant = (np.where(choice != 0, -x, x) for x in (result, pivot * determinant))
    return result.astype(a.dtype)
