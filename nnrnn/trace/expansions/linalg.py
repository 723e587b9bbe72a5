"""Gaussian elimination and Cholesky's method, for a matrix or a batch of them.

Each round works on the whole block that is left, and each matrix chooses its own pivot with
`np.where`. A graph cannot raise an error, so a matrix that has no answer gives NaN.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from ...autograd import Array
from ...autograd.ops.linalg import SlogdetResult


class _Round(NamedTuple):
    """One round of elimination. Each field ends in two axes, as a matrix does."""

    choice: Array  # which row of the block holds the pivot: False or 0 for the first
    pivot: Array  # NaN where the matrix is singular
    singular: Array
    upper: Array  # the rest of the pivot's row
    factors: Array  # the multiple of that row which is taken from each other row


def _require_square(a: Array) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.shape[-1]:
        raise np.linalg.LinAlgError(f"a must hold square matrices, but it has shape {a.shape}")


def _exchange(block: Array, choice: Array) -> tuple[Array, Array]:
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


def _eliminate(a: Array) -> list[_Round]:
    """The LU factorisation with partial pivoting.

    A singular matrix seldom gives a pivot of exactly zero, because of rounding. So a pivot counts
    as zero if it is smaller than an estimate of its own rounding error.
    """
    _require_square(a)
    rounding = a.shape[-1] * float(np.finfo(a.dtype).eps)
    rounds: list[_Round] = []
    block, error = a, None  # the rounding error of each element, in units of `rounding`
    while block.shape[-1]:
        choice = _largest_row(block[..., :1])
        row, others = _exchange(block, choice)
        singular = row[..., :1] == 0
        if error is not None:
            row_error, error = _exchange(error, choice)
            singular = singular | (abs(row[..., :1]) < rounding * row_error[..., :1])
        pivot = np.where(singular, np.nan, row[..., :1])
        if block.shape[-1] == 1:
            return [*rounds, _Round(choice, pivot, singular, None, None)]
        upper, factors = row[..., 1:], others[..., :1] / pivot
        rounds.append(_Round(choice, pivot, singular, upper, factors))
        update = factors * upper
        block = others[..., 1:] - update
        if error is None:
            error = abs(update)
        else:  # the errors so far pass on through the pivot's row, and then through its column
            error = np.maximum(error, abs(factors) * row_error)
            error = np.maximum(error[..., 1:], error[..., :1] * abs(upper / pivot)) + abs(update)
    return rounds


def solve(a: Array, b: Array) -> Array:
    rounds = _eliminate(a)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"np.linalg.solve cannot pair a of shape {a.shape} with b of {b.shape}")
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    rows = []
    for step in rounds[:-1]:
        row, others = _exchange(b, step.choice)
        rows.append(row)
        b = others - step.factors * row
    x = b / rounds[-1].pivot
    for step, row in zip(reversed(rounds[:-1]), reversed(rows), strict=True):
        known = (step.upper.mT * x).sum(axis=-2, keepdims=True)
        x = np.concatenate([(row - known) / step.pivot, x], -2)
    return x


def inv(a: Array) -> Array:
    _require_square(a)
    return solve(a, np.eye(a.shape[-1], dtype=a.dtype))


def _signed_pivots(a: Array) -> tuple[list[Array], Array]:
    """Numbers whose product is the determinant, and whether the matrix is singular."""
    rounds = _eliminate(a)
    pivots = [np.where(step.choice != 0, -step.pivot, step.pivot) for step in rounds[:-1]]
    singular = functools.reduce(operator.or_, [step.singular for step in rounds])
    return [pivot[..., 0, 0] for pivot in (*pivots, rounds[-1].pivot)], singular[..., 0, 0]


def det(a: Array) -> Array:
    pivots, singular = _signed_pivots(a)
    return np.where(singular, 0, functools.reduce(operator.mul, pivots))


def slogdet(a: Array) -> Any:
    pivots, singular = _signed_pivots(a)
    signs = [pivot / abs(pivot) if a.dtype.kind == "c" else np.sign(pivot) for pivot in pivots]
    sign = functools.reduce(operator.mul, signs)
    size = functools.reduce(operator.add, [np.log(abs(pivot)) for pivot in pivots])
    return SlogdetResult(np.where(singular, 0, sign), np.where(singular, -np.inf, size))


def cholesky(a: Array, upper: bool = False) -> Array:
    """Only one triangle is read, as in NumPy."""
    _require_square(a)
    if upper:
        return cholesky(a.mT).mT
    block, columns = a, []
    for done in range(a.shape[-1]):
        corner = np.real(block[..., :1, :1])
        root = np.sqrt(np.where(corner > 0, corner, np.nan)).astype(a.dtype)
        parts = [np.zeros_like(a[..., :done, :1]), root] if done else [root]
        if block.shape[-1] > 1:
            below = block[..., 1:, :1] / root
            block = block[..., 1:, 1:] - below * np.conj(below.mT)
            parts.append(below)
        columns.append(np.concatenate(parts, -2))
    return np.where(np.isnan(root), np.nan, np.concatenate(columns, -1))
