"""The tracer for values that differ by row: what a loop over time computes.

The graph holds each row as a flat array. A tracer pairs a node with an array of *positions* in
those rows, which has the tracer's shape. So a call that only moves elements, such as a transpose,
is traced by making the same call on the positions. The positions also say which row each element
belongs to, even after the batch axis has been moved or reshaped.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.numpy_api.names import takes
from ..autograd.ops.registry import KEYWORDS, name_of
from ..autograd.trees import leaves, map_leaves
from .errors import CompileError, RowsMixed, unsupported
from .expansions import expansion_of
from .graph import Graph, Node, check_size
from .tracer import Tracer, stand_in
from .unbatched import Unbatched

#: NumPy function -> a function of the same arguments that traces it, for real and complex values.
REAL_CALLS: dict[Any, Callable[..., Any]] = {}
COMPLEX_CALLS: dict[Any, Callable[..., Any]] = {}


def traces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register how to trace these NumPy functions on real values."""

    def register(trace: Callable[..., Any]) -> Callable[..., Any]:
        REAL_CALLS.update(dict.fromkeys(functions, trace))
        return trace

    return register


def is_complex(value: Any) -> bool:
    is_array = isinstance(value, Tracer | np.ndarray | np.generic)
    return value.dtype.kind == "c" if is_array else isinstance(value, complex)


def trace_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Trace a call, some of whose arguments differ by row."""
    calls = COMPLEX_CALLS if any(map(is_complex, leaves((args, kwargs)))) else REAL_CALLS
    trace = calls.get(function) or expansion_of(function)
    if function in calls and (kwargs or len(args) > 2) and not takes(trace, args, kwargs):
        trace = KEYWORDS.get(function)
        if trace is None:
            unsupported(f"{name_of(function)} with the keywords {list(kwargs)}")
    if trace is None:
        kind = "complex values" if function in REAL_CALLS else "values that differ by row"
        unsupported(f"{name_of(function)} on {kind}")
    try:
        return trace(*args, **kwargs)
    except RowsMixed as error:  # raise only if the value is used, and not if it is just printed
        args, kwargs = map_leaves(stand_in, (args, kwargs))
        name = "np.ndarray's indexing" if function is operator.getitem else name_of(function)
        is_named = str(error).startswith("np.")  # an earlier call was the one that mixed the rows
        mixing = str(error) if is_named else f"{name} {error}"
        return map_leaves(lambda part: Unbatched(part, mixing=mixing), function(*args, **kwargs))
    except CompileError as error:
        if function not in calls and "too large" not in str(error):
            unsupported(f"{name_of(function)} with these arguments")
        raise
    except TypeError as error:
        unsupported(f"{name_of(function)} with these arguments ({error})")


class Batched(Tracer):
    """A real array, each of whose elements belongs to one row of the batch.

    Args:
        graph: The graph of the step.
        node: What one row holds.
        positions: For each element, `row * node.size + column`.
    """

    priority = 1
    factors: tuple[Batched, ...] = ()  # `a` and `b`, if this is `a @ b` and both differ by row

    def __init__(self, graph: Graph, node: Node, positions: Any) -> None:
        self.graph, self.node, self.positions = graph, node, np.asarray(positions)
        self.shape, self.dtype = self.positions.shape, node.dtype

    def at(self, positions: Any) -> Batched:
        """Other elements of the same node."""
        return Batched(self.graph, self.node, positions)

    @property
    def owners(self) -> np.ndarray:
        """The row that each element belongs to."""
        return np.asarray(self.positions // (self.node.size or 1))

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = trace_call(function, args, kwargs)
        if function is np.matmul and all(isinstance(a, Batched) for a in (*args, result)):
            result.factors = args
        return result


class Order:
    """An order in which to list each row's elements of an array, which makes them a flat node.

    Args:
        graph: The graph of the step.
        owners: The row of each element of the array.
        keys: What to sort a row's elements by. By default they keep the array's order.
    """

    def __init__(self, graph: Graph, owners: np.ndarray, keys: np.ndarray | None = None) -> None:
        self.graph, self.shape = graph, owners.shape
        if len(set(np.bincount(owners.ravel(), minlength=graph.batch))) > 1:
            raise RowsMixed("reads some rows and not others")
        ranked = np.argsort(owners if keys is None else keys, axis=None, kind="stable")
        self.size = owners.size // graph.batch
        self._elements = ranked.reshape(graph.batch, self.size)

    @classmethod
    def of(cls, *values: Any) -> Order:
        """The order for values that broadcast together.

        If one of them has the full shape, its node's order is kept, so that it need not be moved.
        """
        shape = np.broadcast_shapes(*map(np.shape, values))
        batched = [value for value in values if isinstance(value, Batched)]
        check_size(shape, batched[0].graph.batch)
        full = (
            value.positions.reshape(shape)
            for value in batched
            if value.size == math.prod(shape)
            and np.bincount(value.positions.ravel()).max(initial=1) == 1
        )
        keys, owners = next(full, None), np.broadcast_to(batched[0].owners, shape)
        if keys is not None and not np.array_equal(
            np.sort(owners, None), owners.flat[np.argsort(keys, None)]
        ):
            raise RowsMixed("combines elements of different rows")
        return cls(batched[0].graph, owners, keys)

    @classmethod
    def batch_first(cls, graph: Graph, shape: tuple[int, ...]) -> Order:
        """The order for an array whose first axis is the batch, or of which one row has all."""
        check_size(shape, graph.batch)
        if graph.batch == 1:
            return cls(graph, np.zeros(shape, np.intp))
        rows = np.arange(graph.batch).reshape(-1, *[1] * (len(shape) - 1))
        return cls(graph, np.broadcast_to(rows, shape))

    def by_row(self, array: np.ndarray) -> np.ndarray:
        """`array`, broadcast and arranged as `(batch, elements)`."""
        return np.broadcast_to(array, self.shape).ravel()[self._elements]

    def columns(self, value: Batched) -> np.ndarray:
        """The columns of its node that `value` reads."""
        starts = value.node.size * np.arange(self.graph.batch)[:, None]
        return same_for_all(self.by_row(value.positions) - starts)

    def read(self, value: Any, dtype: np.dtype | None = None) -> Node:
        """One row's elements of `value`, which may also be a number, an array or a weight."""
        if isinstance(value, Batched):
            node = value.node if dtype is None else self.graph.cast(value.node, dtype)
            return self.graph.take(node, self.columns(value))
        value = as_unbatched(value)
        value = value if dtype is None else value.astype(dtype)
        picks = self.by_row(numbered(value.shape))
        if (picks != picks[0]).any():  # it has a batch axis, as `np.ones(h.shape)` has
            same_for_all(value.example.ravel()[picks])
        used, picks = np.unique(picks[0], return_inverse=True)
        numbers = value.example.ravel()[used]
        if not len(used) or not (
            value.varies or numbers.tobytes() != numbers[:1].tobytes() * len(used)
        ):
            return self.graph.literal(numbers[0] if len(used) else 0, value.dtype, self.size)
        flat = value.reshape(-1)
        return self.graph.take(
            self.graph.constant(flat if len(used) == flat.size else flat[used]), picks
        )

    def write(self, node: Node) -> Batched:
        """The array that has the elements of `node` in each row: the inverse of `read`."""
        positions = np.empty(self._elements.size, np.intp)
        positions[self._elements] = numbered(self._elements.shape)
        return Batched(self.graph, node, positions.reshape(self.shape))

    def targets(self) -> Batched:
        """An array whose positions say where `write` would put each element."""
        return self.write(self.graph.literal(0, bool, self.size))


def same_for_all(rows: np.ndarray) -> np.ndarray:
    """The first of `rows`. Raises `RowsMixed` unless they are all equal."""
    if not np.array_equal(
        rows, np.broadcast_to(rows[0], rows.shape), equal_nan=rows.dtype.kind == "f"
    ):
        raise RowsMixed("treats the rows differently, or combines elements of different rows")
    return np.asarray(rows[0])


def numbered(shape: tuple[int, ...]) -> np.ndarray:
    """An array that counts its elements from 0."""
    return np.arange(math.prod(shape)).reshape(shape)


def first_batched(*values: Any) -> Batched:
    return next(value for value in leaves(values) if isinstance(value, Batched))


def as_unbatched(value: Any) -> Unbatched:
    """A number, an array or a weight, as a value that every row may read."""
    if not isinstance(value, Unbatched):
        if any(isinstance(leaf, Tracer) for leaf in leaves(value)):
            unsupported("a list of traced values in place of an array (use np.stack)")
        return Unbatched(np.array(value))
    if value.mixing:
        raise RowsMixed(value.mixing)
    if value.summed:
        raise RowsMixed("reads a sum over the batch")
    return value
