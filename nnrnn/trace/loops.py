"""A loop inside a step, as nodes of the step's graph.

The inner step has a graph of its own, which reads the outer step's weights. Each of its two sweeps
is one node of the outer graph, and each array that a sweep gives is a `result` of that node.

All rows of an inner loop take each step together. For a row that sits the step out, the sweeps
choose the old state, and zero for all else. So whatever the step computed for it is never read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd.trees import map_leaves
from .batched import Batched, Order
from .errors import CellRuleError
from .graph import Graph, Node, nodes_of
from .tracing import Sweep, TracedStep
from .unbatched import Recipe, Total, Unbatched, ancestors, totals_in

BOOL = np.dtype(bool)


@dataclass(frozen=True, eq=False, repr=False)
class InnerLoop:
    """What the nodes of a loop run.

    Attributes:
        trace: Its step.
        rows: How many rows it has for each row of the outer graph. A node lists them in turn.
        length: Its number of steps, or their limit if it stops itself.
    """

    trace: TracedStep
    rows: int
    length: int

    def __repr__(self) -> str:
        return f"InnerLoop(rows={self.rows}, length={self.length})"

    def results(self, sweep: Sweep) -> list[tuple[int, np.dtype]]:
        """The size and dtype of each result of a sweep, in one row of the outer graph."""
        streams = [(self.rows * self.length * node.size, node.dtype) for node in sweep.emitted]
        return streams + [(self.rows * n.size, n.dtype) for n in (*sweep.carried, *sweep.row_sums)]


class LoopNodes:
    """Puts a loop's forward sweep into `graph`, and its backward sweep on request.

    Args:
        graph: The outer graph.
        loop: The loop. If its graph has the input `running`, no sweep lists that yet. It takes the
            place of the first carried value if the loop stops itself, and is otherwise a stream.
        inputs: Outer nodes for that stream, the other streams, the first carried values and the
            context.

    Attributes:
        results: Outer nodes for the emitted streams and the last carried values.
    """

    def __init__(self, graph: Graph, loop: InnerLoop, inputs: Sequence[Node]) -> None:
        inner, _, forward, backward, checks = loop.trace
        self._graph, inputs = graph, list(inputs)
        _check_closed(loop.trace)
        if graph.running:  # a row that sits out the outer step may hold anything, and never stop
            takes_step = graph.take(graph.running, np.zeros(inputs[0].size, int))
            inputs[0] = graph.apply("minimum", [inputs[0], takes_step], BOOL)
        masks = [inner.running] if inner.running and not forward.stops_itself else []
        self._masks = inputs[: len(masks)]
        if inner.running and forward.stops_itself:
            forward = forward._replace(carried=[inner.running, *forward.carried[1:]])

        # Each failed check is carried to the end of the loop, and becomes a check of the outer one.
        failed = [inner.input(1, BOOL) for _ in checks]
        pairs = zip(failed, checks, strict=True)
        updated = [inner.apply("maximum", [old, inner.any(new)], BOOL) for old, (new, _) in pairs]
        first_context = len(inputs) - len(forward.context)
        inputs[first_context:first_context] = [graph.literal(0, BOOL, loop.rows)] * len(checks)
        forward = forward._replace(
            carried=[*forward.carried, *failed], updated=[*forward.updated, *updated]
        )

        self._totals = backward.totals if backward else []
        self._sums = totals_in(self._totals)
        backward = backward and _skipping(inner, backward._replace(totals=self._sums), masks)
        forward = _skipping(inner, forward, masks)
        self._loop = InnerLoop(TracedStep(inner, (), forward, backward), loop.rows, loop.length)
        self._node, results = self._run("forward_loop", forward, inputs)
        self.results = results[: len(results) - len(checks)]
        errors = [error for _, error in checks]
        graph.range_checks += zip(results[len(self.results) :], errors, strict=True)

    def _run(self, op: str, sweep: Sweep, inputs: list[Node]) -> tuple[Node, list[Node]]:
        node = Node(op, tuple(inputs), self._loop.rows, np.dtype(np.int64), value=self._loop)
        kinds = enumerate(self._loop.results(sweep))
        return node, [Node("result", (node,), *kind, value=number) for number, kind in kinds]

    def backward(self, inputs: Sequence[Node]) -> tuple[list[Node], list[Unbatched]]:
        """From outer nodes for the backward sweep's inputs to its results, and to its totals."""
        assert self._loop.trace.backward is not None
        inputs = [self._node, *self._masks, *inputs]
        node, results = self._run("backward_loop", self._loop.trace.backward, inputs)
        # The outer loop adds up the inner one's sums, which lie end to end. What NumPy computes
        # from them is linear, so it can wait for the end of the outermost loop.
        ends = np.cumsum([0, *(leaf.size for leaf in self._sums)]).tolist()
        sums = Unbatched(np.zeros(ends[-1], self._graph.dtype), total=Total(self._graph, node))
        places = zip(self._sums, ends, ends[1:], strict=False)
        outer = {id(leaf): sums[start:end].reshape(leaf.shape) for leaf, start, end in places}

        def moved(value: Any) -> Any:
            return outer.get(id(value), value)

        for value in ancestors(self._totals):
            if value.summed and value.recipe:
                function, *arguments = value.recipe
                recipe = Recipe(function, *map_leaves(moved, arguments))
                outer[id(value)] = Unbatched(value.example, recipe)
        return results, list(map(moved, self._totals))


def forbid(flags: Any, error: Callable[[int], Exception]) -> None:
    """Have the loop around a traced step raise `error(row)`, if any of `flags` is true in a row."""
    if isinstance(flags, Batched):
        flags.graph.range_checks.append((Order.of(flags).read(flags), error))


def _skipping(graph: Graph, sweep: Sweep, masks: Sequence[Node]) -> Sweep:
    """`sweep`, changed so that a step has no effect on a row for which `graph.running` is false."""
    if (running := graph.running) is None:
        return sweep

    def chosen(node: Any, otherwise: Node | None = None) -> Any:
        if node is None or node.op == "backward_loop":  # a deeper loop has skipped the row itself
            return node
        flags = graph.take(running, np.zeros(node.size, int))
        otherwise = otherwise or graph.literal(0, node.dtype, node.size)
        return graph.apply("where", [flags, node, otherwise], node.dtype)

    def chosen_sum(leaf: Any) -> Unbatched:
        total = leaf.total._replace(left=chosen(leaf.total.left), right=chosen(leaf.total.right))
        return Unbatched(leaf.example, total=total)

    return sweep._replace(
        streams=[*masks, *sweep.streams],
        updated=list(map(chosen, sweep.updated, sweep.carried)),
        emitted=list(map(chosen, sweep.emitted)),
        row_sums=list(map(chosen, sweep.row_sums)),
        totals=list(map(chosen_sum, sweep.totals)),
    )


def _check_closed(trace: TracedStep) -> None:
    """Refuse an inner step that has read a row's value of the outer step, through a closure."""
    forward = trace.forward
    own = {*forward.streams, *forward.carried, *forward.context, trace.graph.running}
    read = nodes_of([*forward.updated, *forward.emitted])
    if any(node.op == "input" and node not in own for node in read):
        raise CellRuleError(
            "has a loop whose step reads a value of the step around it. Pass that value to the "
            "inner loop as context."
        )
