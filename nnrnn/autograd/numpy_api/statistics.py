"""Weighted means, covariances, and sums that skip NaN. They run on tensors and on tracers."""

from typing import Any

import numpy as np

from ..ops.complex_parts import conj, real
from ..ops.elimination import in_double
from ..ops.operands import converted, floating, operand
from ..ops.reductions import Axis, axes_of
from ..ops.registry import implements
from ..tensor import data_of


@implements(np.nansum)
def _nansum(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = 0,
    where: Any = True,
) -> Any:
    known = ~np.isnan(a) & operand(where)
    return np.sum(a, axis, dtype, keepdims=keepdims, initial=initial, where=known)


@implements(np.nanmean)
def _nanmean(
    a: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    return np.mean(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a) & operand(where))


@implements(np.average)
def _average(
    a: Any,
    axis: Axis = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = floating(a)
    axes = axes_of(a, axis)
    weights = np.ones_like(a) if weights is None else floating(weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(
                f"np.average needs weights of the shape of a, {a.shape}, or of the axes that "
                f"{axis=} names, but got {weights.shape}"
            )
        sizes = [size if i in axes else 1 for i, size in enumerate(a.shape)]
        weights = weights.transpose(np.argsort(axes).tolist()).reshape(sizes)
    total = weights.sum(axis=axes, keepdims=keepdims)
    mean = (a * weights).sum(axis=axes, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape)) if returned else mean


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    parts = [converted(in_double(part), dtype) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in parts):
        raise ValueError(f"np.cov takes vectors and matrices, not {[p.shape for p in parts]}")
    x = np.vstack([part if rowvar else part.T for part in parts])  # a row for each variable
    ones = np.ones(x.shape[1], np.finfo(x.dtype).dtype)
    counts, trust = (ones if w is None else floating(w) for w in (fweights, aweights))
    if not counts.shape == trust.shape == ones.shape:
        raise ValueError(f"np.cov needs fweights and aweights of shape {ones.shape}")
    weights = counts * trust
    centred = x - np.average(x, 1, weights, keepdims=True)
    lost = (int(not bias) if ddof is None else ddof) * np.average(trust, weights=weights)
    freedom = np.maximum(weights.sum() - lost, 0)
    return converted(np.squeeze(centred @ conj(centred * weights).T / freedom), dtype)


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = np.cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0:
        return c / c
    spread = np.sqrt(real(np.diagonal(c)))
    c = c / spread[:, None] / spread
    # Rounding can take a correlation past 1. Its value is put back, and its gradient is kept.
    excess = real(data_of(c)) - np.clip(real(data_of(c)), -1, 1)
    return c - excess
