"""Engines that wrap another one, and give the same results in less memory."""

from typing import Any

import numpy as np

from ..autograd import Array
from ..trace.errors import Unfinished
from .bptt import add, at, put
from .step import Arrays, Engine, Flags, Inputs, Loop
from .wrappers import take


def in_segments(engine: Engine, length: int) -> Engine:
    """Gradient checkpointing: hold the saved values of only `length` steps at a time.

    The forward pass keeps the state at the start of each segment. The backward pass takes the
    segments last to first, and runs each one forward again, with the same noise, before going back.
    """

    def run(loop: Loop) -> Any:
        inputs, flags, wanted, count = loop.inputs, loop.flags, loop.wanted, len(loop.outputs)
        if wanted is None or flags.length <= length:
            return engine(loop)
        y, state, segments = loop.zero_outputs(), inputs.state, []
        for first in range(0, flags.length, length):
            times = slice(first, min(first + length, flags.length))
            segment = loop._replace(
                inputs=inputs._replace(x=at(inputs.x, times), state=state),
                flags=Flags(flags.batch, times.stop - first, *at(flags[2:], times)),
            )
            segments.append((times, segment))
            results = tuple(engine(segment._replace(wanted=None))[0])
            put(y, times, results[:count])
            state = results[count:]

        def backward(*upstream: Array) -> list[Array]:
            dy, dstate = upstream[:count], upstream[count:]
            pairs = zip(inputs.x, wanted.x, strict=True)
            dx = tuple(np.zeros(x.shape, x.dtype) if flag else None for x, flag in pairs)
            totals: Arrays = ()
            for times, segment in reversed(segments):
                grads = inputs.like(engine(segment)[1](*at(dy, times), *dstate))
                dstate = grads.state
                put(dx, times, grads.x)
                totals = add(totals, grads.context + grads.start + grads.weights)
            return [*dx, *dstate, *totals]

        return y + state, backward

    return run


def longest_first(engine: Engine) -> Engine:
    """Sort the rows by length and close the gaps, so that the rows of a step are the first ones.

    Each step then reads a view of the context, where it would otherwise keep a copy of its own.
    """

    def run(loop: Loop) -> Any:
        flags, count = loop.flags, len(loop.outputs)
        rows = np.argsort(-flags.mask.sum(axis=1), kind="stable")
        times = np.argsort(~flags.mask[rows], axis=1, kind="stable")
        unsorted = np.argsort(rows)
        there = (rows[:, None], times), rows
        back = (unsorted[:, None], np.argsort(times, axis=1)[unsorted]), unsorted

        def move_inputs(inputs: Inputs, steps: Any, rows: Array) -> Inputs:
            state, context, start = (take(part, rows) for part in inputs[1:4])
            return Inputs(take(inputs.x, steps), state, context, start, inputs.weights)

        def move_results(results: Any, steps: Any, rows: Array) -> Arrays:
            return take(results[:count], steps) + take(results[count:], rows)

        in_order = loop._replace(
            inputs=move_inputs(loop.inputs, *there),
            flags=Flags(flags.batch, flags.length, *take(flags[2:], there[0])),
        )
        try:
            results, sorted_backward = engine(in_order)
        except Unfinished as error:
            raise error.among(rows, flags.batch) from None

        def backward(*upstream: Array) -> list[Array]:
            grads = loop.inputs.like(sorted_backward(*move_results(upstream, *there)))
            return move_inputs(grads, *back).flat()

        return move_results(results, *back), backward

    return run
