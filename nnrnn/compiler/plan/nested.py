"""The instruction that runs one sweep of a loop inside a step."""

from typing import Any

import numpy as np

from ...trace.loops import InnerLoop
from ...trace.unbatched import Unbatched
from ..layout import FIXED, LINE, Place, round_up
from .instructions import Call, Plan, copying


def call_loop(
    plan: Plan,
    loop: InnerLoop,
    is_backward: bool,
    kept: Place,
    inputs: list[Place],
    total: Unbatched | None,
) -> tuple[list[Call], list[Place]]:
    """The instructions, and the places of the sweep's results.

    The kernel's arguments are the array of its setup, the loop's length and rows, `is_backward`,
    `kept`, places for the sums of one call and of all calls, and their size. Then comes a slot for
    each array of the sweep: its place, and the bytes in an inner row, a step and an element.

    Args:
        plan: The outer sweep.
        loop: The inner loop.
        is_backward: Which of its sweeps to run.
        kept: Where the forward sweep notes the address of what it has saved.
        inputs: The places of the sweep's inputs.
        total: The outer sum over the batch that the inner sums go into, if they are needed.
    """
    sweep: Any = loop.trace.backward if is_backward else loop.trace.forward
    results, calls = [plan.allocate(*kind) for kind in loop.results(sweep)], []
    if sweep.stops_itself:  # it is called again and again, and goes on from its own results
        calls = [copying("copy", *pair) for pair in zip(results, inputs, strict=False)]
        inputs = results + inputs[len(results) :]

    slots: list[Any] = []
    nodes = [*sweep.streams, *sweep.carried, *sweep.context]
    nodes += [*sweep.emitted, *sweep.carried, *sweep.row_sums]
    for number, (place, node) in enumerate(zip(inputs + results, nodes, strict=True)):
        is_stream = number < len(sweep.streams) or 0 <= number - len(inputs) < len(sweep.emitted)
        step = node.size * place.buffer.itemsize
        row, step = (step * loop.length, step) if is_stream else (step, 0)
        slots += place, row, step, place.buffer.itemsize
    ends = np.cumsum([0, *(leaf.size for leaf in sweep.totals)]).tolist()
    sums, size = plan.allocate(ends[-1], plan.real, FIXED), plan.real.itemsize
    for start in ends:
        slots += sums.after(start), 0, 0, size

    totals, width = sums, 0
    if total is not None:
        width = total.size
        totals = plan.total(total, (1, width), round_up(width * size, LINE), False)
    plan.loops.append((loop, is_backward, len(plan.constants)))
    setup = plan.contiguous_constant(Unbatched(0))  # each call puts the real one in its place
    arguments = [setup, loop.length, loop.rows, is_backward, kept, sums, totals, width, *slots]
    return [*calls, Call("inner_loop", size, arguments)], results
