"""How to trace the linear algebra of large real matrices: as one node, which a kernel computes.

The results are those of expansions/linalg.py, which writes out each round of the elimination. That
is faster for a small matrix, but the time to compile it grows with the matrix.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.ops.linalg import SlogdetResult
from ..autograd.ops.operands import floating_alike
from .batched import REAL_CALLS, Batched, Order
from .expansions import expansion_of
from .graph import SPARE_COLUMNS

_LARGEST_WRITTEN_OUT = 8


def _is_large(a: Any) -> bool:
    """Whether `a` holds large square matrices of floats, each of which belongs to one row."""
    if not (isinstance(a, Batched) and a.graph.has_kernels and a.dtype.kind == "f" and a.ndim > 1):
        return False
    is_square = a.shape[-2] == a.shape[-1]
    return is_square and a.shape[-1] > _LARGEST_WRITTEN_OUT and not np.ptp(a.owners, (-2, -1)).any()


def _if_large(function: Any) -> Callable[[Any], Any]:
    """Register how to trace `function` if its first argument is large."""

    def register(trace: Any) -> Any:
        @functools.wraps(trace)
        def choose(a: Any, *args: Any, **kwargs: Any) -> Any:
            chosen: Any = trace if _is_large(a) else expansion_of(function)
            return chosen(a, *args, **kwargs)

        REAL_CALLS[function] = choose
        return trace

    return register


def _eliminated(a: Any, b: Any = None, pivoting: bool = True) -> tuple[Any, Any, Any]:
    """In double precision: the factor `U`, the solution for `b`, and the signed pivots."""
    size = a.shape[-1]
    parts = [a, *([] if b is None else [b]), np.zeros((size, SPARE_COLUMNS))]
    leading = np.broadcast_shapes(*(part.shape[:-2] for part in parts))
    parts = [np.broadcast_to(p.astype(np.float64), (*leading, *p.shape[-2:])) for p in parts]
    block: Any = np.concatenate(parts, -1)
    order = Order(a.graph, block.owners)
    block = order.write(a.graph.eliminate(order.read(block), size, block.shape[-1], pivoting))
    return block[..., :size], block[..., size:-SPARE_COLUMNS], block[..., -1]


@_if_large(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = floating_alike(a, b)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"np.linalg.solve cannot pair a of shape {a.shape} with b of {b.shape}")
    _, x, pivots = _eliminated(a, b[:, None] if b.ndim == 1 else b)
    x = np.where((pivots == 0).any(axis=-1)[..., None, None], np.nan, x).astype(a.dtype)
    return x[..., 0] if b.ndim == 1 else x


@_if_large(np.linalg.inv)
def _inv(a: Any) -> Any:
    return _solve(a, np.eye(a.shape[-1], dtype=a.dtype))


def _sign_and_logarithm(a: Any) -> tuple[Any, Any]:
    pivots = _eliminated(a)[2]
    return np.prod(np.sign(pivots), axis=-1), np.log(abs(pivots)).sum(axis=-1)


@_if_large(np.linalg.det)
def _det(a: Any) -> Any:
    sign, size = _sign_and_logarithm(a)
    return (sign * np.exp(size)).astype(a.dtype)


@_if_large(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    return SlogdetResult(*(part.astype(a.dtype) for part in _sign_and_logarithm(a)))


@_if_large(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    """With no pivoting, `U` is the transposed result times that result's diagonal."""
    if upper:
        return _cholesky(a.mT).mT
    is_lower = np.tri(a.shape[-1], dtype=bool)
    u = _eliminated(np.where(is_lower, a, a.mT), pivoting=False)[0]
    squares = np.diagonal(u, 0, -2, -1)[..., None, :]
    lower = np.where(is_lower, u.mT / np.sqrt(squares), 0)
    return np.where((squares > 0).all(axis=-1, keepdims=True), lower, np.nan).astype(a.dtype)
