"""Creates the tracers for a step's inputs, and converts its results to nodes of the graph."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .batched import Batched, Order, as_unbatched
from .complex_pairs import ComplexPair
from .errors import RowsMixed, broken
from .graph import Check, Graph, Node
from .unbatched import Unbatched, check_linear


class Sweep(NamedTuple):
    """What happens at each step of one pass over time. A complex value takes two nodes."""

    streams: Sequence[Node]  # inputs, read from `(batch, time, size)` arrays
    carried: Sequence[Node]  # inputs, as the step before left them
    context: Sequence[Node]  # inputs that are the same at every step
    updated: Sequence[Node]  # the carried values, as this step leaves them
    emitted: Sequence[Node]  # written to `(batch, time, size)` arrays
    row_sums: Sequence[Node] = ()  # summed over the steps of each row
    totals: Sequence[Unbatched] = ()  # computed from sums over all rows and steps
    stops_itself: bool = False  # whether it ends once the first carried value is false in all rows


class TracedStep(NamedTuple):
    """A traced step. The backward sweep may read any node of the forward one."""

    graph: Graph
    weights: Sequence[Unbatched]
    forward: Sweep
    backward: Sweep | None
    range_checks: Sequence[Check] = ()


class Tracing:
    """Hands out the tracers that a step is traced on, for a made-up batch of `batch` rows."""

    def __init__(self, dtype: np.dtype, batch: int = 3, graph: Graph | None = None) -> None:
        self.graph = graph or Graph(dtype, batch)
        self.guards: list[Unbatched] = []

    def weight(self, example: Any) -> Unbatched:
        """An array with no batch axis, which every call passes afresh.

        An inner loop's weight is a tracer of the outer step already, and stays that.
        """
        return example if isinstance(example, Unbatched) else Unbatched(example, guards=self.guards)

    def rows(
        self, shape: tuple[int, ...], dtype: np.dtype, nodes: Iterator[Node] | None = None
    ) -> Any:
        """A value that has this shape in each row: the next of `nodes`, or else a new input."""
        if dtype.kind == "c":
            return ComplexPair(*(self.rows(shape, np.finfo(dtype).dtype, nodes) for _ in range(2)))
        order = Order.batch_first(self.graph, (self.graph.batch, *shape))
        return order.write(next(nodes) if nodes else self.graph.input(order.size, dtype))

    def read(self, value: Any, like: Any) -> Any:
        """`value`, which may be the same for every row, in the shape and dtype of `like`."""
        if like.dtype.kind == "c":
            real = np.broadcast_to(np.finfo(like.dtype).dtype.type(0), like.shape)
            return ComplexPair(self.read(np.real(value), real), self.read(np.imag(value), real))
        order = Order.batch_first(self.graph, like.shape)
        try:
            return order.write(order.read(np.real(value), like.dtype))
        except RowsMixed as error:
            _rows_are_mixed(error)

    def nodes(self, values: Iterable[Any]) -> list[Node]:
        """The nodes of batch-first values. None is left out."""
        read = (self.read(value, value) for value in values if value is not None)
        parts: list[Batched] = [
            p for v in read for p in (v.parts if isinstance(v, ComplexPair) else [v])
        ]
        return [part.node for part in parts]

    def total(self, grad: Any, weight: Unbatched) -> Unbatched:
        """Check a weight's gradient: it must combine the rows of the batch only by summing them."""
        if isinstance(grad, Batched | ComplexPair):
            _rows_are_mixed("a weight's gradient still has a batch axis")
        if not isinstance(grad, Unbatched):
            grad = as_unbatched(grad)
        if grad.mixing:
            _rows_are_mixed(grad.mixing)
        total: Unbatched = grad.astype(weight.dtype)
        check_linear([total])
        return total


def _rows_are_mixed(reason: Any) -> NoReturn:
    broken(
        "rows are independent",
        f"a row's result depends on the rest of the batch ({reason}). Reduce along a row's own "
        "axes, such as axis=-1, and pass values that differ by row as context.",
    )
