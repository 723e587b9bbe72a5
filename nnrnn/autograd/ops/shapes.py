"""Ops that move elements without changing them. Each backward pass moves them back."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from ..gradients import Array
from ..operation import ResultAndBackward, as_array, attach, op, snapshot
from ..sparse import Sparse
from ..tensor import OPS, Tensor, data_of, needs_grad


@op(built_in=True)
def reshape(x: Array, shape: int | Sequence[int]) -> ResultAndBackward:
    """The same elements in another shape.

    Args:
        x: A tensor or an array.
        shape: The new sizes, one of which may be -1.
    """
    old = x.shape
    return x.reshape(shape), lambda dy: (dy.reshape(old),)


@op(built_in=True)
def transpose(x: Array, axes: Sequence[int] | None = None) -> ResultAndBackward:
    """The axes in the given order, or reversed.

    Args:
        x: A tensor or an array.
        axes: A permutation of the axes, or None.
    """
    back = None if axes is None else tuple(np.argsort([axis % x.ndim for axis in axes]))
    return x.transpose(axes), lambda dy: (dy.transpose(back),)


@op(built_in=True)
def swapaxes(x: Array, axis1: int, axis2: int) -> ResultAndBackward:
    """Two axes exchanged.

    Args:
        x: A tensor or an array.
        axis1: One axis.
        axis2: The other.
    """
    return x.swapaxes(axis1, axis2), lambda dy: (dy.swapaxes(axis1, axis2),)


@op(built_in=True)
def flip(x: Array, axis: int | tuple[int, ...] | None = None) -> ResultAndBackward:
    """The elements along `axis` in reverse order.

    Args:
        x: A tensor or an array.
        axis: One axis, a tuple of them, or None for all.
    """
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    index = tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))
    return x[index], lambda dy: (dy[index],)


@op(built_in=True)
def broadcast_to(x: Array, shape: Sequence[int]) -> ResultAndBackward:
    """`x` repeated to fill `shape`.

    Args:
        x: A tensor or an array.
        shape: A shape that `x` broadcasts to.
    """
    return np.broadcast_to(x, shape), lambda dy: (dy,)


@op(built_in=True)
def _index(x: Array, *, index: Any) -> ResultAndBackward:
    return x[index], lambda dy: (Sparse(index, dy),)


def getitem(x: Any, index: Any) -> Any:
    """`x[index]`. An element that is picked twice receives both gradients."""
    parts = index if isinstance(index, tuple) else (index,)
    index = tuple(part if type(part) is list else as_array(data_of(part)) for part in parts)
    if needs_grad(x) and x.intercept is None and not x.immutable:
        # An op would copy all of `x`, and a loop over `x[:, t]` would do so at every step.
        picked, index = x.data[index], snapshot(index)
        if isinstance(picked, np.ndarray) and np.may_share_memory(picked, x.data):
            picked = snapshot(picked)
        return attach("getitem", [x], (picked,), lambda dy: (Sparse(index, dy),), linear=True)[0]
    return _index(x, index=index)


@op(built_in=True)
def _take_along_axis(x: Array, *, indices: Array, axis: int) -> ResultAndBackward:
    y = np.take_along_axis(x, indices, axis)
    index = list(np.indices(x.shape, sparse=True))
    index[axis] = indices
    return y, lambda dy: (Sparse(tuple(index), dy),)


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Any:
    """From each slice of `x` along `axis`, the elements at the matching slice of `indices`."""
    return _take_along_axis(x, indices=data_of(indices), axis=axis)


@op(built_in=True)
def sort(x: Array, axis: int = -1) -> ResultAndBackward:
    """The elements along `axis` in rising order. Equal ones keep the order that they had."""

    def backward(dy: Array) -> tuple[Array]:
        ranks = np.argsort(np.argsort(data_of(x), axis, kind="stable"), axis)
        return (np.take_along_axis(dy, ranks, axis),)

    return np.sort(x, axis), backward


@op(built_in=True)
def unmask(rows: Array, mask: Array) -> ResultAndBackward:
    """The inverse of `x[mask]`, with zeros where the mask is false."""
    if isinstance(rows, Tensor):
        return unmask(rows, mask), lambda dx: (dx[mask],)
    x = np.zeros(mask.shape + rows.shape[1:], rows.dtype)
    x[mask] = rows
    return x, lambda dx: (dx[mask],)


@op(built_in=True)
def _split(x: Array, *, sections: int | Sequence[int], axis: int) -> ResultAndBackward:
    return np.split(x, sections, axis), lambda *dparts: (np.concatenate(dparts, axis),)


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    """Cut `x` into equal parts, or at the given indices.

    Args:
        x: A tensor or an array.
        indices_or_sections: The number of parts, or the rising indices at which to cut.
        axis: The axis to cut.
    """
    if not isinstance(indices_or_sections, int | np.integer):
        cuts = [slice(cut).indices(x.shape[axis])[1] for cut in indices_or_sections]
        if cuts != sorted(cuts):
            raise ValueError(f"split needs rising indices, but got {list(indices_or_sections)}")
    return list(_split(x, sections=indices_or_sections, axis=axis))


@op(built_in=True)
def _concatenate(*parts: Array, axis: int) -> ResultAndBackward:
    y = np.concatenate(parts, axis)
    before, places, end = (slice(None),) * (axis % y.ndim), [], 0
    for part in parts:
        start, end = end, end + part.shape[axis]
        places.append((*before, slice(start, end)))
    return y, lambda dy: [dy[place] for place in places]


def concatenate(parts: Iterable[Any], axis: int = 0) -> Any:
    """Join along an existing axis.

    Args:
        parts: Tensors or arrays whose shapes differ only along `axis`.
        axis: The axis to join along.
    """
    return _concatenate(*parts, axis=axis)


@op(built_in=True)
def _stack(*parts: Array, axis: int) -> ResultAndBackward:
    return np.stack(parts, axis), lambda dy: tuple(np.moveaxis(dy, axis, 0))


def stack(parts: Iterable[Any], axis: int = 0) -> Any:
    """Join along a new axis.

    Args:
        parts: Tensors or arrays of one shape.
        axis: The place of the new axis in the result.

    Example:
        ```python
        h = nnrnn.Tensor(np.ones((2, 3)))
        steps = nnrnn.stack([h, 2 * h], axis=1)  # (batch, time, features)
        ```
    """
    return _stack(*parts, axis=axis)


@op(built_in=True)
def _astype(x: Array, *, dtype: DTypeLike) -> ResultAndBackward:
    return x.astype(dtype), lambda dy: (dy,)


def astype(x: Tensor, dtype: DTypeLike) -> Any:
    """`x` in another dtype. The tape casts the gradient back."""
    return x if x.dtype == dtype else _astype(x, dtype=dtype)


OPS.update(
    getitem=getitem,
    take_along_axis=take_along_axis,
    split=split,
    concatenate=concatenate,
    stack=stack,
)
