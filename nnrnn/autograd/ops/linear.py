"""The matrix product and layer normalisation."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..gradients import Array
from ..operation import ResultAndBackward, op
from ..tensor import data_of


@op(numpy=np.matmul)
def matmul(a: Array, b: Array, *, wanted: Sequence[bool] = (True, True)) -> ResultAndBackward:
    """`a @ b`, for vectors, matrices and batches of matrices.

    For matrices, `da = dy @ b.T` and `db = a.T @ dy`. The other cases reduce to that one.

    Args:
        a: The left factor.
        b: The right factor.
        wanted: Which of the two gradients will be read. The tape supplies it.
    """
    if hasattr(b, "toarray"):
        raise TypeError("matmul takes no sparse matrices. Keep matrix.toarray() in its place.")
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if a.ndim == b.ndim == 2:
        return a @ b, lambda dy: (dy @ b.T if wanted[0] else None, a.T @ dy if wanted[1] else None)
    return _times_one_matrix(a, b, wanted) if b.ndim <= 2 else _times_a_batch(a, b, wanted)


def _times_one_matrix(a: Array, b: Array, wanted: Sequence[bool]) -> ResultAndBackward:
    """All rows of `a` are folded into one matrix. A vector `b` is a matrix of one column."""
    matrix = b if b.ndim == 2 else b[:, None]
    rows, backward_of_rows = matmul.rule(as_rows(a), matrix, wanted=wanted)

    def backward(dy: Array) -> tuple[Array, Array]:
        da, db = backward_of_rows(dy.reshape(rows.shape))
        da = da.reshape(a.shape) if wanted[0] else None
        return da, db.reshape(b.shape) if wanted[1] else None

    return rows.reshape(a.shape[:-1] + b.shape[1:]), backward


def _times_a_batch(a: Array, b: Array, wanted: Sequence[bool]) -> ResultAndBackward:
    """`b` is a batch of matrices, and a vector `a` is one row. The tape undoes any broadcasting."""
    left = a if a.ndim > 1 else a[None]
    y = left @ b

    def backward(dy: Array) -> tuple[Array, Array]:
        dy = dy.reshape(y.shape)
        da = dy @ b.swapaxes(-1, -2) if wanted[0] else None
        return da, left.swapaxes(-1, -2) @ dy if wanted[1] else None

    return y if a.ndim > 1 else y[..., 0, :], backward


def as_rows(x: Array) -> Array:
    """`x` as a matrix with the same last axis."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@op(built_in=True)
def layer_norm(
    x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> ResultAndBackward:
    """Give the last axis mean 0 and variance 1, then scale by `weight` and shift by `bias`.

    With `n = (x - mean(x)) / sqrt(var(x) + eps)` and `dn = dy * weight`, the gradient is `dn`
    less the two parts of it that normalising undoes, a common shift and a common scale:

        dx = (dn - mean(dn) - n * mean(dn * n)) / sqrt(var(x) + eps)

    Args:
        x: Values with the features on the last axis.
        weight: A factor for each feature, or None.
        bias: A shift for each feature, or None.
        eps: Added to the variance, so that equal values are not divided by zero.

    Example:
        ```python
        y = nnrnn.layer_norm([[1.0, 3.0]])  # close to -1 and 1
        ```
    """
    n, inverse_std = _normalised(x, eps)
    y = n if weight is None else n * weight

    def backward(dy: Array) -> tuple[Array, Array, Array]:
        dn = dy if weight is None else dy * weight
        dx = (dn - _row_mean(dn) - n * _row_mean(dn * n)) * inverse_std
        return dx, dy * n, dy

    return y if bias is None else y + bias, backward


def _normalised(x: Array, eps: float) -> tuple[Array, Array]:
    """`(x - mean) / sqrt(var + eps)`, and `1 / sqrt(var + eps)`."""
    # Halved, no difference overflows. Measured from the first, equal elements give exact zeros.
    half = x / 2 - data_of(x)[..., :1] / 2
    centred = half - _row_mean(half)
    inverse_std = _inverse_std(centred, eps / 4)
    return centred * inverse_std, inverse_std / 2


def _inverse_std(centred: Array, eps: float) -> Array:
    """`1 / sqrt(var + eps)`, which must not come out as 0 when the squares overflow."""
    inverse = (_row_mean(centred * centred) + eps) ** -0.5
    values = data_of(inverse)
    if type(values) is np.ndarray and np.count_nonzero(values) == values.size:
        return inverse
    # Scaled down by this power of two, no finite number has a square that overflows.
    scale = 2.0 ** -(np.finfo(centred.dtype).maxexp * 11 // 16)
    small, overflowed = centred * scale, values == 0
    rescued = scale * np.where(overflowed, _row_mean(small * small), 1) ** -0.5
    return np.where(overflowed, rescued, inverse)


def _row_mean(x: Array) -> Array:
    if type(x) is np.ndarray and x.dtype.kind == "f":  # a product is several times faster
        ones = _averager(x.shape[-1], x.dtype)
        return x.dot(ones) if x.ndim == 2 else x @ ones
    return (x * (1 / max(x.shape[-1], 1))).sum(axis=-1, keepdims=True)  # no sum overflows


@functools.lru_cache(maxsize=64)
def _averager(size: int, dtype: np.dtype) -> np.ndarray:
    return np.ones((size, 1), dtype) / max(size, 1)
