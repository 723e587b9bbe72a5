"""How to trace the NumPy calls that combine elements: reductions and matrix products.

A reduction within a row becomes a node. The only one allowed across rows is a sum, as in a weight's
gradient, and its result is `Unbatched`.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..autograd.ops.reductions import axes_of
from .batched import REAL_CALLS, Batched, Order, as_unbatched, numbered, same_for_all, traces
from .elementwise import common_type, in_precision, operand_type
from .errors import RowsMixed
from .unbatched import Total, Unbatched


def _crosses_rows(x: Batched, axes: Any) -> bool:
    return bool(x.size and np.ptp(x.owners, axes).any())


def _reduce(op: str, x: Batched, axis: Any, keepdims: bool) -> Any:
    axes = axes_of(x, axis)
    kept = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    shape = kept if keepdims else np.broadcast_to(0, kept).squeeze(axes).shape
    if not x.size:  # no row has anything to add
        return Unbatched(getattr(x.stand_in(), op)(axes).reshape(shape))
    graph, order = x.graph, Order.of(x)
    if not _crosses_rows(x, axes):
        result = Order(graph, x.owners.max(axes, keepdims=True))
        node = graph.reduce(op, order.read(x), order.columns(result.targets()), result.size)
        return result.write(node).reshape(shape)
    if op != "sum":
        raise RowsMixed("takes a maximum or minimum over the batch")
    targets = same_for_all(order.by_row(numbered(kept)))
    node = graph.reduce(op, order.read(x, graph.dtype), targets, math.prod(kept))
    return Unbatched(np.zeros(node.size, graph.dtype), total=Total(graph, node)).reshape(shape)


def _summable(x: Any) -> Any:
    """`x` in the dtype that NumPy sums it in: small integers and booleans are widened."""
    return x.astype(np.zeros(1, x.dtype).sum().dtype)


@traces(np.sum)
def _sum(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce("sum", _summable(x), axis, keepdims)


@traces(np.max, np.amax)
def _max(x: Batched, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce("max", x, axis, keepdims)


@traces(np.min, np.amin)
def _min(x: Batched, axis: Any = None, *, keepdims: bool = False) -> Any:
    opposite: Any = np.negative if x.dtype.kind == "f" else np.invert
    return opposite(_reduce("max", opposite(x), axis, keepdims))


@traces(np.mean)
def _mean(x: Batched, axis: Any = None, *, keepdims: bool = False) -> Any:
    if _crosses_rows(x, axis):
        raise RowsMixed("takes a mean over the batch")
    total = _sum(1.0 * x, axis, keepdims=keepdims)
    return total / (x.size // total.size)


def _position(extreme: Any, x: Batched, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """The first position of the extreme value. As in NumPy, a NaN counts as one."""
    if axis is None:
        if _crosses_rows(x, axis):
            raise RowsMixed("searches the whole batch")
        return _position(extreme, x.reshape(-1), 0).reshape((1,) * x.ndim if keepdims else ())
    size = x.shape[axis]
    hit = (x == extreme(x, axis, keepdims=True)) | (x != x)
    places = np.arange(size, dtype=np.int32).reshape(size, *[1] * (x.ndim - 1 - axis % x.ndim))
    return np.where(hit, places, size).min(axis, keepdims=keepdims).astype(np.intp)


REAL_CALLS |= {
    np.argmax: functools.partial(_position, np.max),
    np.argmin: functools.partial(_position, np.min),
    np.any: lambda x, axis=None, *, keepdims=False: (x != 0).max(axis, keepdims=keepdims),
    np.all: lambda x, axis=None, *, keepdims=False: (x != 0).min(axis, keepdims=keepdims),
}


@traces(np.cumsum)
def _cumsum(x: Any, axis: int | None = None) -> Any:
    """A prefix sum in log2(n) rounds: each adds the elements twice as far back as the last."""
    if _crosses_rows(x, axis):
        raise RowsMixed("runs over the batch")
    if axis is None:
        x, axis = x.reshape(-1), 0
    x, before = _summable(x), (slice(None),) * normalize_axis_index(axis, x.ndim)
    for distance in (1 << k for k in range((x.shape[axis] - 1).bit_length())):
        head, tail = np.split(x, [distance], axis)
        x = np.concatenate([head, tail + x[(*before, slice(-distance))]], axis)
    return x


@traces(np.matmul)
def _matmul(a: Any, b: Any) -> Any:
    dtype = in_precision(common_type(a, b), a, b)
    precision = (a if isinstance(a, Batched) else b).graph.dtype
    by_vector = any(np.ndim(side) == 1 for side in (a, b) if not isinstance(side, Batched))
    if precision in map(operand_type, (a, b)) and not by_vector:
        # Matrix products are fast only in the step's precision. One factor has been rounded to
        # that already, so rounding the other adds an error of the same size.
        dtype = precision
    a, b = (
        (side if isinstance(side, Batched) else as_unbatched(side)).astype(dtype) for side in (a, b)
    )
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    y = _product(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    y = y if b.ndim > 1 else y[..., 0]
    return (y if a.ndim > 1 else y.squeeze(-min(2, b.ndim))).astype(dtype)


def _product(a: Any, b: Any) -> Any:
    """`a @ b` for matrices, or stacks of them."""
    if not isinstance(a, Batched):
        return _product(b.mT, a.mT).mT
    across = _crosses_rows(a, -1)
    if across:  # a weight's gradient
        is_thin = min(a.shape[-2], b.shape[-1]) == 1
    else:
        is_thin = isinstance(b, Batched) or min(b.shape[-2:]) <= 1
    if is_thin or a.dtype != a.graph.dtype:  # a matrix product would be no faster here
        return (a[..., None] * b[..., None, :, :]).sum(axis=-2)
    if b.ndim > 2 or (across and a.ndim > 2):  # take the stack apart, as for the heads of a cell
        a, b = (side[(None,) * (max(a.ndim, b.ndim) - side.ndim)] for side in (a, b))
        axis = 0 if across else int(np.argmax(b.shape[:-2]))
        count = b.shape[axis] if a.shape[axis] == 1 else a.shape[axis]
        if not across and b.shape[axis] == 1:
            return _product(a, b.reshape(b.shape[-2:]))
        if _crosses_rows(a, axis) and not across:  # a matrix that was broadcast to the batch
            return (a[..., None] * b[..., None, :, :]).sum(axis=-2)
        before = (slice(None),) * axis
        pairs = ([side[(*before, i % side.shape[axis])] for side in (a, b)] for i in range(count))
        return np.stack([_product(*pair) for pair in pairs], axis)
    if across:
        left, right = (
            _vectors(a.graph, a.owners[0][:, None], side.shape[1]).read(side) for side in (a.T, b)
        )
        total = Total(a.graph, left, right, left.size // len(a))
        return Unbatched(np.zeros((len(a), b.shape[1]), a.dtype), total=total)
    vectors, results = (_vectors(a.graph, a.owners[..., :1], size) for size in b.shape)
    return results.write(a.graph.product(vectors.read(a), b))


def _vectors(graph: Any, owners: np.ndarray, size: int) -> Order:
    """The order that lists vectors of `size` elements one after another."""
    return Order(graph, owners.repeat(size, axis=-1))
