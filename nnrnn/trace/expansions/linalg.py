"""Linear systems, determinants and Cholesky's method, for a matrix or a batch of them.

A graph cannot raise an error, so a matrix that has no answer gives NaN. As in NumPy, the work is
done in double precision, and only the result is rounded to the dtype of the arguments.
"""

import functools
import operator
from typing import Any

import numpy as np

from ...autograd import Array
from ...autograd.ops.elimination import Round, eliminate, exchange, in_double
from ...autograd.ops.linalg import SlogdetResult


def _square(a: Array) -> Array:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.shape[-1]:
        raise np.linalg.LinAlgError(f"a must hold square matrices, but it has shape {a.shape}")
    return in_double(a)


def _factorised(a: Array) -> tuple[list[Round], Array]:
    """The rounds of the elimination, and whether the matrix is singular."""
    rounds = eliminate(_square(a))
    return rounds, functools.reduce(operator.or_, [step.singular for step in rounds])


def solve(a: Array, b: Array) -> Array:
    (*rounds, last), singular = _factorised(a)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"np.linalg.solve cannot pair a of shape {a.shape} with b of {b.shape}")
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    rows, rest = [], in_double(b)
    for step in rounds:
        row, others = exchange(rest, step.choice)
        rows.append(row)
        rest = others - step.factors * row
    x = rest / np.where(singular, np.nan, last.pivot)
    for step, row in zip(reversed(rounds), reversed(rows), strict=True):
        known = (step.upper.mT * x).sum(axis=-2, keepdims=True)
        x = np.concatenate([(row - known) / step.pivot, x], -2)
    return x.astype(a.dtype)


def inv(a: Array) -> Array:
    return solve(a, np.eye(_square(a).shape[-1], dtype=a.dtype))


def _signed_pivots(a: Array) -> list[Array]:
    """Numbers whose product is the determinant."""
    rounds, singular = _factorised(a)
    pivots = [np.where(step.choice != 0, -step.pivot, step.pivot) for step in rounds[:-1]]
    return [pivot[..., 0, 0] for pivot in (*pivots, np.where(singular, 0, rounds[-1].pivot))]


def _sign_and_logarithm(factors: list[Array]) -> tuple[Array, Array]:
    sign = functools.reduce(operator.mul, map(np.sign, factors))
    return sign, functools.reduce(operator.add, [np.log(abs(factor)) for factor in factors])


def det(a: Array) -> Array:
    pivots = _signed_pivots(a)
    if len(pivots) <= 2:
        return functools.reduce(operator.mul, pivots).astype(a.dtype)
    sign, size = _sign_and_logarithm(pivots)  # a running product could overflow on the way
    return (sign * np.exp(size)).astype(a.dtype)


def slogdet(a: Array) -> Any:
    sign, size = _sign_and_logarithm(_signed_pivots(a))
    return SlogdetResult(sign.astype(a.dtype), size.astype(np.finfo(a.dtype).dtype))


def cholesky(a: Array, upper: bool = False) -> Array:
    """Only one triangle is read, as in NumPy."""
    block, columns = _square(a), []
    if upper:
        return cholesky(a.mT).mT
    for done in range(a.shape[-1]):
        corner = np.real(block[..., :1, :1])
        root = np.sqrt(np.where(corner > 0, corner, np.nan)).astype(block.dtype)
        parts = [np.zeros_like(a[..., :done, :1]), root] if done else [root]
        if block.shape[-1] > 1:
            below = block[..., 1:, :1] / root
            block = block[..., 1:, 1:] - below * np.conj(below.mT)
            parts.append(below)
        columns.append(np.concatenate(parts, -2))
    return np.where(np.isnan(root), np.nan, np.concatenate(columns, -1)).astype(a.dtype)
