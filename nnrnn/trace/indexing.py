"""How to trace the NumPy calls that move elements, and the sums that move gradients back."""

import functools
import math
import operator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..autograd.numpy_api.updates import added, is_last
from ..autograd.trees import leaves
from .batched import REAL_CALLS, Batched, Order, as_unbatched, first_batched, numbered, traces
from .elementwise import BOOL, common_type, in_precision
from .errors import RowsMixed, unsupported
from .graph import Node, check_size
from .tracer import Tracer, added_at
from .unbatched import Total, Unbatched

MOVES = np.reshape, np.transpose, np.swapaxes, np.squeeze, np.expand_dims, np.flip, np.split


def _move(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    moved = function(x.positions, *args, **kwargs)
    return list(map(x.at, moved)) if isinstance(moved, list) else x.at(moved)


for _function in MOVES:
    REAL_CALLS[_function] = functools.partial(_move, _function)


@traces(np.broadcast_to)
def _broadcast_to(x: Batched, shape: Any) -> Batched:
    check_size(np.atleast_1d(shape).tolist(), x.graph.batch)
    return x.at(np.broadcast_to(x.positions, shape))


@traces(np.concatenate)
def _concatenate(parts: Any, axis: int | None = 0) -> Any:
    if axis is None:
        parts, axis = [np.ravel(part) for part in parts], 0
    dtype = in_precision(common_type(*parts), *parts)
    np.concatenate([np.broadcast_to(0, np.shape(part)) for part in parts], axis)  # NumPy's checks
    like = next((part for part in parts if isinstance(part, Batched) and part.size), None)
    if like is None:  # all that differs by row is empty, as a delay line of length zero is
        parts = [part.stand_in() if isinstance(part, Batched) else part for part in parts]
        return as_unbatched(np.concatenate(parts, axis)).astype(dtype)
    # A part that is the same for every row takes its rows from the others.
    owners = [
        p.owners
        if isinstance(p, Batched)
        else np.broadcast_to(like.owners.take([0], axis), np.shape(p))
        for p in parts
    ]
    whole = Order(like.graph, np.concatenate(owners, axis))
    edges = np.cumsum([own.shape[axis] for own in owners])[:-1]
    orders = [Order(like.graph, own) for own in owners]
    nodes = [order.read(part, dtype) for order, part in zip(orders, parts, strict=True)]
    targets = list(map(Order.columns, orders, _move(np.split, whole.targets(), edges, axis)))
    return whole.write(like.graph.place(nodes, targets, whole.size))


@traces(np.stack)
def _stack(parts: Any, axis: int = 0) -> Any:
    return _concatenate([np.expand_dims(part, axis) for part in parts], axis)


@traces(np.take_along_axis)
def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Any:
    if np.ndim(indices) != np.ndim(x):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    grid = list(np.indices(np.shape(x), sparse=True))
    grid[axis] = indices
    return (x if isinstance(x, Tracer) else as_unbatched(x))[tuple(grid)]


class _Picks(NamedTuple):
    """The elements that an index picks from a flat table: those at `base + offset`."""

    order: Order
    base: np.ndarray
    offset: Node | None  # the part that is computed from values
    choices: np.ndarray  # every value that the offset can take


def _first_axes(parts: list[Any], ndim: int) -> list[int]:
    """The first axis that each part of an index applies to."""

    def width(part: Any) -> int:
        if part is None or part is ... or isinstance(part, slice):
            return isinstance(part, slice)
        part = part if isinstance(part, Tracer) else np.asarray(part)
        return int(part.ndim) if part.dtype == bool else 1  # a mask covers all of its axes

    spare = ndim - sum(map(width, parts))
    return list(accumulate((spare if part is ... else width(part) for part in parts), initial=0))


def _pick(table: Any, index: Any, like: Batched | None = None) -> _Picks:
    """Resolve `table[index]`. A table that differs by row must have come through `_dense`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    parts = [p.example if isinstance(p, Unbatched) and not p.varies else p for p in parts]
    traced = [k for k, part in enumerate(parts) if isinstance(part, Tracer)]
    if any(parts[k].dtype.kind == "b" for k in traced):
        unsupported("indexing with a mask that is computed from values (use np.where)")
    if any(parts[k].dtype.kind == "f" for k in traced):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    zeroed = [np.zeros(p.shape, np.intp) if k in traced else p for k, p in enumerate(parts)]
    axes, shape = _first_axes(parts, table.ndim), table.shape

    def along(axis: int, size: int, replaced: dict[int, Any]) -> np.ndarray:
        """The coordinate on one axis of each element that is picked."""
        ruler = np.arange(size).reshape(size, *[1] * (len(shape) - axis - 1))
        ruler = np.broadcast_to(ruler, (*shape[:axis], size, *shape[axis + 1 :]))
        return np.asarray(ruler[tuple(replaced.get(k, part) for k, part in enumerate(zeroed))])

    def spread(k: int) -> Any:
        """Part `k` of the index, with an element for each element that is picked."""
        return parts[k].reshape(-1)[along(axes[k], parts[k].size, {k: numbered(parts[k].shape)})]

    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if isinstance(table, Batched):
        start = table.at(table.positions[tuple(zeroed)])
        order = Order(table.graph, start.owners)
        base = order.columns(start)
        for axis in (axes[k] for k in traced):
            if np.ptp(table.owners, axis).any():
                raise RowsMixed("picks a row by a value")
            strides[axis] = int(np.diff(table.positions, axis=axis).max(initial=0))
    else:
        owned = [spread(k) for k in traced if isinstance(parts[k], Batched)] or [like]
        flat = sum(along(axis, size, {}) * strides[axis] for axis, size in enumerate(shape))
        order = Order(owned[0].graph, np.broadcast_to(owned[0].owners, np.shape(flat)))
        rows = order.by_row(np.asarray(flat))
        if (rows != rows[0]).any():
            unsupported("indexing a weight that was broadcast to the batch")
        base = rows[0]

    offset, choices = None, np.zeros(1, np.intp)
    for k in traced:
        size, stride = shape[axes[k]], strides[axes[k]]
        parts[k] = _in_range(parts[k], size, order) * stride
        term = order.read(spread(k))
        offset = term if offset is None else order.graph.apply("add", [offset, term], term.dtype)
        choices = np.add.outer(choices, stride * np.arange(size)).ravel()
    return _Picks(order, base, offset, choices)


def _in_range(index: Any, size: int, order: Order) -> Any:
    """Make `index` non-negative. One out of range reads element 0, and raises after the loop."""
    wrong = (index < -size) | (index >= size)
    among = (
        Order.of(wrong)
        if isinstance(wrong, Batched)
        else Order.batch_first(order.graph, (order.graph.batch, *wrong.shape))
    )
    message = f"an index inside the step is out of bounds for an axis with size {size}"
    order.graph.range_checks.append((among.read(wrong), message))
    index = np.where(wrong, 0, index).astype(np.intp)
    return np.where(index < 0, index + size, index)


def _dense(x: Batched) -> Batched:
    """`x` with a node of its own that lists its elements in order, so that it has strides."""
    order = Order(x.graph, x.owners)
    return order.write(order.read(x))


@traces(operator.getitem)
def _getitem(x: Any, index: Any) -> Any:
    if not any(isinstance(part, Tracer) for part in leaves(index)):
        return x.at(x.positions[index])
    x = _dense(x) if isinstance(x, Batched) else as_unbatched(x)
    order, base, offset, choices = _pick(x, index)
    if isinstance(x, Batched):
        table = x.node
    else:
        table = order.graph.constant(x.astype(in_precision(x.dtype, x)).reshape(-1))
    if offset is None:
        return order.write(order.graph.take(table, base))
    return order.write(order.graph.lookup(table, offset, base, choices))


@traces(added_at)
def _added_at(x: Any, index: Any, values: Any) -> Any:
    """`x` plus `values` at `index`. For a weight's gradient, that is a sum over the batch."""
    table = _dense(x) if isinstance(x, Batched) else x
    like = values if isinstance(values, Batched) else None
    order, base, offset, choices = _pick(table, index, like)
    graph, size = order.graph, table.node.size if isinstance(x, Batched) else x.size
    node = order.read(values, x.dtype if isinstance(x, Batched) else graph.dtype)
    if offset is None:
        node = graph.reduce("sum", node, base, size)
    else:
        node = graph.scatter(node, offset, base, choices, size)
    if isinstance(x, Batched):
        return x + Batched(graph, node, table.positions)
    total = Unbatched(np.zeros(size, graph.dtype), total=Total(graph, node)).reshape(x.shape)
    return total if not (x.varies or x.example.any()) else x + total


def _in_rows(x: Any, *others: Any) -> Batched:
    """`x` as a value that each row has a copy of, since one of the `others` differs by row."""
    if isinstance(x, Batched):
        return x
    order = Order.batch_first(first_batched(others).graph, x.shape)
    return order.write(order.read(x))


@traces(added)
def _added(x: Any, index: Any, values: Any) -> Any:
    return _added_at(_in_rows(x, index, values), index, values)


@traces(is_last)
def _is_last(x: Any, index: Any) -> Any:
    """Two picks are the same element if they have the same base and the same offset."""
    order, base, offset, _ = _pick(_dense(_in_rows(x, index)), index)
    assert offset is not None  # only a traced index brings this call here
    graph, pairs = order.graph, np.nonzero(np.triu(base[:, None] == base, 1))
    same = graph.apply("equal", [graph.take(offset, side) for side in pairs], BOOL)
    return ~order.write(graph.reduce("max", same, pairs[0], order.size))
