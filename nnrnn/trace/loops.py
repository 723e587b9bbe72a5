"""A loop inside a step, as nodes of the step's graph.

The inner step has a graph of its own, which reads the outer step's weights. Each of its two sweeps
is one node of the outer graph, and each array that a sweep gives is a `result` of that node.

All rows of an inner loop take each step together. For a row that sits the step out, the sweeps
choose the old state, and zero for all else. So whatever the step computed for it is never read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd.trees import map_leaves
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

    def results(self, sweep: Sweep) -> list[tuple[int, np.dtype]]:
        """The size and dtype of each result of a sweep, in one row of the outer graph."""
        streams = [(self.rows * self.length * node.size, node.dtype) for node in sweep.emitted]
        return streams + [(self.rows * n.size, n.dtype) for n in (*sweep.carried, *sweep.row_sums)]


class LoopNodes:
    """Puts a loop's forward sweep into `graph`, and its backward sweep on request.

    Args:
        graph: The outer graph.
        loop: The loop. Unless `running` of its graph is None, that is the first carried value if
            the loop stops itself, and otherwise an input that no sweep lists yet.
        inputs: Outer nodes for the streams, the first carried values and the context.
        mask: An outer node for that input.

    Attributes:
        results: Outer nodes for the emitted streams and the last carried values.
    """

    def __init__(
        self, graph: Graph, loop: InnerLoop, inputs: Sequence[Node], mask: Node | None
    ) -> None:
        trace, self._graph, self._mask = loop.trace, graph, [mask] if mask else []
        inner, forward = trace.graph, trace.forward
        _check_closed(trace)
        # Each failed check is carried to the end of the loop, and becomes a check of the outer one.
        failed = [inner.input(1, BOOL) for _ in trace.range_checks]
        pairs = zip(failed, trace.range_checks, strict=True)
        updated = [inner.apply("maximum", [old, inner.any(new)], BOOL) for old, (new, _) in pairs]
        split = len(forward.streams) + len(forward.carried)
        inputs = [
            *inputs[:split],
            *[graph.literal(0, BOOL, loop.rows)] * len(failed),
            *inputs[split:],
        ]
        forward = forward._replace(
            carried=[*forward.carried, *failed], updated=[*forward.updated, *updated]
        )
        backward, self._totals = trace.backward, []
        if backward:
            self._totals, self._sums = [*backward.totals], totals_in(backward.totals)
            backward = _skipping(inner, backward._replace(totals=self._sums), bool(mask))
        sweeps = TracedStep(inner, (), _skipping(inner, forward, bool(mask)), backward)
        self._loop = InnerLoop(sweeps, loop.rows, loop.length)

        self._node, results = self._run("forward_loop", sweeps.forward, [*self._mask, *inputs])
        self.results = results[: len(results) - len(failed)]
        messages = [message for _, message in trace.range_checks]
        graph.range_checks += zip(results[len(self.results) :], messages, strict=True)

    def _run(self, op: str, sweep: Sweep, inputs: list[Node]) -> tuple[Node, list[Node]]:
        node = Node(op, tuple(inputs), self._loop.rows, np.dtype(np.int64), value=self._loop)
        kinds = enumerate(self._loop.results(sweep))
        return node, [Node("result", (node,), *kind, value=number) for number, kind in kinds]

    def backward(self, inputs: Sequence[Node]) -> tuple[list[Node], list[Unbatched]]:
        """From outer nodes for the backward sweep's inputs to its results, and to its totals."""
        assert self._loop.trace.backward is not None
        inputs = [self._node, *self._mask, *inputs]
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


def _skipping(graph: Graph, sweep: Sweep, has_mask: bool) -> Sweep:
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
        streams=[running, *sweep.streams] if has_mask else sweep.streams,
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
