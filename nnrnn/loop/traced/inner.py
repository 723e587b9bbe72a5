"""The two engines of a loop inside a step: one adds it to a graph, and one to a record."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...autograd import Array, Backward
from ...autograd.modes import guarding
from ...trace import CellRuleError, Tracing
from ...trace.batched import Batched, as_unbatched
from ...trace.complex_pairs import split
from ...trace.errors import unsupported
from ...trace.graph import Node
from ...trace.loops import BOOL, InnerLoop, LoopNodes
from ...trace.recording import Recorded, record
from ..bptt import at
from ..step import WHILE, Arrays, Engine, Flags, Inputs, Loop, in_precision, precision_of
from ..wrappers import take
from .cache import run_once
from .checks import results_of_step, try_step
from .sweeps import trace_sweeps, tracers_for


def prepared(loop: Loop, has_tape: bool) -> tuple[Loop, Engine]:
    """`loop` with its `results` filled in, and the engine for its kind of tracer.

    Args:
        loop: A loop on tracers, and perhaps on constants too.
        has_tape: Whether the outer step runs on real tensors, and not on their stand-ins.
    """
    flat, rows = loop.inputs.flat(), None
    if any(isinstance(value, Recorded) for value in (*flat, *loop.flags[2:])):
        precision = precision_of(flat)
        now = loop.inputs.like(record(_first_step, (loop.inputs, loop.flags), {}))
        if not loop.step.vectorized:
            now = Inputs._make([*(take(part, slice(1)) for part in now[:4]), now.weights])
    else:
        rows = _Rows(loop)
        precision = rows.outer.graph.dtype  # as anywhere in a step, no constant may widen it
        weights = tuple(in_precision(as_unbatched(w), precision) for w in loop.inputs.weights)
        per_row = [in_precision(value, precision) for value in flat[: len(flat) - len(weights)]]
        loop = loop._replace(inputs=loop.inputs.like([*per_row, *weights]))
        now = tracers_for(Tracing(precision, loop.step.rows), loop.inputs)
    try:
        values, _ = try_step(loop, now)
    except CellRuleError as error:
        error.args = (f"has a loop whose step, {loop.step.name}, {error}",)
        raise
    loop = loop._replace(results=results_of_step(values, now.state, precision))
    if rows:
        return loop, partial(_traced, rows=rows)
    return loop, partial(_recorded, now=now._replace(start=()), values=values, has_tape=has_tape)


class _Rows:
    """Converts between the inner loop's arrays and the nodes of the outer graph.

    The inner loop may have several rows for each outer one, as the words of a sentence are.
    """

    def __init__(self, loop: Loop) -> None:
        x, state, context, start, weights = loop.inputs
        if any(isinstance(split(weight)[0], Batched) for weight in weights):
            raise CellRuleError(
                "gives a loop a weight that differs by row. Pass that value as context."
            )
        parts = (split(value)[0] for value in (*x, *state, *context, *start, *loop.flags[2:]))
        first = next((part for part in parts if isinstance(part, Batched) and part.size), None)
        if first is None:
            unsupported("a loop inside a step that is the same for all rows (run it beforehand)")
        self.outer = Tracing(first.graph.dtype, graph=first.graph)
        self.count = len(first) // first.graph.batch
        self._order = np.argsort(first.owners.reshape(len(first), -1)[:, 0], kind="stable")
        if len(first) % first.graph.batch:
            unsupported("a loop inside a step whose first axis does not hold the batch")

    def nodes(self, values: Iterable[Any]) -> list[Node]:
        leading = self.outer.graph.batch, self.count
        return self.outer.nodes(a[self._order].reshape(*leading, *a.shape[1:]) for a in values)

    def values(self, nodes: Iterable[Node], kinds: Iterable[Any]) -> list[Any]:
        """The inverse of `nodes`, given the shape and dtype of an inner row of each value."""
        remaining, unsorted, values = iter(nodes), np.argsort(self._order), []
        for shape, dtype in kinds:
            by_outer_row = self.outer.rows((self.count, *shape), dtype, remaining)
            values.append(by_outer_row.reshape(len(unsorted), *shape)[unsorted])
        return values


def _traced(loop: Loop, rows: _Rows) -> tuple[Sequence[Array], Backward]:
    """Trace the step into a graph of its own, and make its sweeps nodes of the outer graph."""
    (x, state, context, start, _), (_, length, mask, *flags) = loop.inputs, loop.flags
    outer, inner, was_guarded = (
        rows.outer.graph,
        Tracing(rows.outer.graph.dtype, loop.step.rows),
        guarding.get(),
    )
    streams = rows.nodes([*x, *(flag for flag in flags if flag is not None)])
    carried, constant = rows.nodes(state), rows.nodes(context + start)

    if mask is None and outer.running:
        mask = np.ones((loop.flags.batch, length), bool)
    if mask is not None:  # a deeper loop needs to know this input while the step is traced
        inner.graph.running = inner.graph.input(1, BOOL)
    trace, given = trace_sweeps(loop, inner)
    inputs = streams + carried + constant
    if mask is WHILE:
        trace = trace._replace(forward=trace.forward._replace(stops_itself=True))
    elif mask is not None:
        inputs = rows.nodes([mask]) + inputs
    nodes = LoopNodes(outer, InnerLoop(trace, rows.count, length), inputs)

    def backward(*upstream: Array) -> list[Array]:
        if guarding.get() and not was_guarded:
            return _traced(loop, rows)[1](*upstream)  # type: ignore[no-any-return]
        pairs = zip(upstream, results, strict=True)
        upstream = tuple(dy.astype(y.dtype) for dy, y in pairs if y.dtype.kind in "fc")
        per_row, totals = nodes.backward(streams + rows.nodes(upstream) + constant)
        pairs = zip([*x, *state, *context, *start], given, strict=False)
        kinds = [(value.shape[1:], value.dtype) for value, flag in pairs if flag]
        grads = iter(rows.values(per_row, kinds) + totals)
        return [next(grads) if flag else None for flag in given]

    results = rows.values(nodes.results, _kinds(loop))
    return results, backward


def _kinds(loop: Loop) -> list[Any]:
    """The shape of a row, and the dtype, of each output and then of each part of the state."""
    outputs = [loop.results[i] for i in loop.outputs]
    sequences = [((loop.flags.length, *shape), dtype) for shape, dtype in outputs]
    return [*sequences, *loop.results[: len(loop.inputs.state)]]


def _recorded(
    loop: Loop, now: Inputs, values: Arrays, has_tape: bool
) -> tuple[Sequence[Array], Backward]:
    """Record the calls of one step, between those that name the loop's inputs and its results.

    A record needs numbers only to learn shapes from, so the `values` of that step serve for all.
    """
    run_once(loop, now, has_tape)
    chosen = [*(values[i][:, None] for i in loop.outputs), *values[: len(now.state)]]
    results = record(_repeated, (chosen, _kinds(loop)), {})
    return results, lambda *upstream: record(_unchanged, (loop.inputs.flat(), upstream), {})


def _first_step(inputs: Inputs, flags: Flags) -> list[Array]:
    return inputs._replace(x=at(inputs.x, 0)).flat()


def _repeated(values: list[Array], kinds: list[Any]) -> list[Array]:
    pairs = zip(values, kinds, strict=True)
    return [np.broadcast_to(a.astype(dtype), (len(a), *shape)) for a, (shape, dtype) in pairs]


def _unchanged(inputs: list[Any], upstream: Arrays) -> list[Array]:
    return inputs
