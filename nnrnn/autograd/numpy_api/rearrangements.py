"""NumPy calls that only move elements, written with indexing, reshaping and joining.

The same code runs on tensors and on tracers. Each function touches only the axes that it has to,
so that a tracer can see that the rows of a batch stay independent.
"""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from ..ops.operands import converted, operand
from ..ops.registry import implements
from ..tensor import NUMPY, data_of
from .keywords import reshape

implements(np.ravel)(lambda a, order="C": reshape(a, -1, order))
NUMPY[np.ndarray.flatten] = lambda a, order="C": np.copy(np.ravel(a, order))
implements(np.fliplr)(lambda m: np.flip(m, 1))
implements(np.flipud)(lambda m: np.flip(m, 0))
implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: np.swapaxes(x, -1, -2))
implements(np.triu)(lambda m, k=0: _only(m, np.triu(np.ones(m.shape[-2:], bool), k)))
implements(np.tril)(lambda m, k=0: _only(m, np.tril(np.ones(m.shape[-2:], bool), k)))


def _only(x: Any, mask: Any) -> Any:
    return np.where(mask, x, x.dtype.type(0))


def _pick(x: Any, positions: Any, axis: int) -> Any:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), positions)]


def _along(x: Any, axis: int | None) -> tuple[Any, int]:
    """The array and the axis to work along. As in NumPy, an axis of None flattens the array."""
    x = operand(x)
    if axis is None or x.ndim == 0:
        return x.reshape(-1), 0
    return x, normalize_axis_index(axis, x.ndim)


@implements(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    order = np.moveaxis(np.empty(range(a.ndim)), source, destination).shape  # axis i has size i
    return a if order == tuple(range(a.ndim)) else a.transpose(order)


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    (a, axis), indices = _along(a, axis), data_of(operand(indices))
    if indices.dtype == bool or indices.size == 0:
        indices = indices.astype(np.intp)
    if mode == "wrap":
        indices = indices % a.shape[axis]
    elif mode == "clip":
        indices = np.clip(indices, 0, a.shape[axis] - 1)
    elif mode != "raise":
        raise ValueError(f"np.take needs mode to be 'raise', 'wrap' or 'clip', but got {mode!r}")
    return _pick(a, indices, axis)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a, axis = _along(a, axis)
    return _pick(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.reshape(-1), shift, 0).reshape(a.shape)
    for by, along in zip(*np.broadcast_arrays(np.atleast_1d(shift), axis), strict=True):
        a = _pick(a, np.roll(np.arange(a.shape[along]), by), along)
    return a


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = np.atleast_1d(reps).tolist()
    x = A[(None,) * (len(counts) - A.ndim)]
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if count != 1:
            x = _pick(x, np.tile(np.arange(x.shape[axis]), count), axis)
    return x


@implements(sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    sliding_window_view(np.broadcast_to(0, x.shape), window_shape, axis)  # NumPy's own checks
    axes = normalize_axis_tuple(
        range(x.ndim) if axis is None else axis, x.ndim, allow_duplicate=True
    )
    for size, along in zip(np.atleast_1d(window_shape), axes, strict=True):
        windows = np.arange(x.shape[along] - size + 1)[:, None] + np.arange(size)
        x = np.moveaxis(_pick(x, windows, along), along + 1, -1)
    return x


@implements(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    rows = np.arange(max(-offset, 0), min(a.shape[-2], a.shape[-1] - offset))
    return a[..., rows, rows + offset]


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag needs a vector or a matrix, but got shape {v.shape}")
    if v.ndim == 2:
        return _diagonal(v, k)
    by_column = _pad(v, (max(k, 0), max(-k, 0)))
    return _only(by_column, np.eye(by_column.size, k=k, dtype=bool))


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TypeError(f"np.pad has no derivative for {mode=}")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    values = np.broadcast_to(converted(operand(constant_values), array.dtype), widths.shape)
    for axis in np.flatnonzero(widths.any(axis=1)).tolist():
        if mode == "constant":
            shape = *array.shape[:axis], 1, *array.shape[axis + 1 :]
            ends = [np.broadcast_to(value, shape) for value in values[axis]]
            before, after = widths[axis].tolist()
            parts = [np.repeat(ends[0], before, axis), array, np.repeat(ends[1], after, axis)]
            array = np.concatenate([part for part in parts if part.shape[axis]], axis)
        else:
            array = _pick(array, np.pad(np.arange(array.shape[axis]), widths[axis], mode), axis)
    return array


def _at_least(ndim: int, x: Any) -> Any:
    """`x` with at least `ndim` axes. As in NumPy, new ones go in front, but a third goes last."""
    x = operand(x)
    if x.ndim >= ndim:
        return x
    return _at_least(2, x)[..., None] if ndim == 3 else x[(None,) * (ndim - x.ndim)]


def _each_at_least(ndim: int, arrays: tuple[Any, ...]) -> Any:
    results = tuple(_at_least(ndim, x) for x in arrays)
    return results[0] if len(results) == 1 else results


implements(np.atleast_1d)(lambda *arys: _each_at_least(1, arys))
implements(np.atleast_2d)(lambda *arys: _each_at_least(2, arys))
implements(np.atleast_3d)(lambda *arys: _each_at_least(3, arys))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = [operand(x) for x in args]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(np.broadcast_to(x, shape) for x in arrays)


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    (arr, along), (values, _) = _along(arr, axis), _along(values, axis)
    return np.concatenate([arr, values], along)


@implements(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [_at_least(1, part) for part in tup]
    return np.concatenate(parts, int(parts[0].ndim > 1), dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Any:
    return np.concatenate([_at_least(2, part) for part in tup], 0, dtype=dtype)


@implements(np.dstack)
def _dstack(tup: Any) -> Any:
    return np.concatenate([_at_least(3, part) for part in tup], 2)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    parts = [_at_least(1, part) for part in tup]
    return np.concatenate([part if part.ndim > 1 else part[:, None] for part in parts], 1)


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    parts = np.array_split(np.arange(ary.shape[axis]), indices_or_sections)
    return [_pick(ary, slice(p[0], p[-1] + 1) if p.size else slice(0), axis) for p in parts]


@implements(np.hsplit)
def _hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, int(ary.ndim > 1))


@implements(np.vsplit)
def _vsplit(ary: Any, indices_or_sections: Any) -> Any:
    if ary.ndim < 2:
        raise ValueError(f"np.vsplit needs two axes or more, but got shape {ary.shape}")
    return np.split(ary, indices_or_sections, 0)
