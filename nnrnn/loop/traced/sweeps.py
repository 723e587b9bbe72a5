"""Trace one step forward, and one step back, into a graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...autograd import data_of
from ...autograd.modes import guarding
from ...trace import Sweep, TracedStep, Tracing
from ...trace.one_row import summing_over_rows
from ..bptt import add
from ..step import Flags, Inputs, Loop, gradients_of, on_tape, projected, rule_of, with_guard
from ..wrappers import steered


def tracers_for(tracing: Tracing, inputs: Inputs) -> Inputs:
    """Stand-ins for what one step reads. Only the shapes and dtypes of the rows are used."""
    x = tuple(tracing.rows(part.shape[2:], part.dtype) for part in inputs.x)
    state, context, start = (
        tuple(tracing.rows(a.shape[1:], a.dtype) for a in part) for part in inputs[1:4]
    )
    return Inputs(x, state, context, start, tuple(map(tracing.weight, inputs.weights)))


def trace_sweeps(loop: Loop, tracing: Tracing) -> tuple[TracedStep, list[bool]]:
    """The graph of what bptt.py does at one step, forward and, if a gradient is wanted, back.

    The forward sweep reads `x` and then the flags of resets and cuts, carries the state, and has
    `context` and `start` as its context. The backward sweep also reads `dy`, and carries `dstate`,
    for the outputs and the parts of the state that are floats.

    Returns the trace, and a flag for each input whose gradient the backward sweep gives.
    """
    now, read, nodes = tracers_for(tracing, loop.inputs), tracing.read, tracing.nodes
    reset, cut = (f if f is None else tracing.rows((), f.dtype) for f in loop.flags[3:])
    one = loop._replace(inputs=now, flags=Flags(tracing.graph.batch, 1, None, reset, cut))
    tape = on_tape if loop.step.vectorized else partial(on_tape, backward_of=summing_over_rows)
    step, flags = steered(rule_of(one, tape), one.flags)
    x, project_backward = projected(one)
    values, step_backward = step(x + flags, now.state, now.context + now.start)
    state, y = values[: len(now.state)], [values[i] for i in loop.outputs]
    streams, context = nodes(now.x + flags), nodes(now.context + now.start)
    forward = Sweep(streams, nodes(now.state), context, nodes(state), nodes(y))
    trace = TracedStep(tracing.graph, now.weights, forward, None, list(tracing.graph.range_checks))
    if loop.wanted is None:
        return trace, []

    def gradient_of(value: Any) -> Any:
        grad = tracing.rows(value.shape[1:], value.dtype)
        return grad if value.dtype.kind in "fc" else np.zeros_like(grad)

    dy, dstate = tuple(map(gradient_of, y)), tuple(map(gradient_of, state))
    if loop.step.has_backward and guarding.get():
        step_backward = with_guard(step_backward, concrete=False)
    grads = gradients_of(now, *step_backward(add(dstate, loop.one_per_value(dy))))
    dx = tuple(g if g is None else read(g, a) for g, a in zip(grads.x, x, strict=True))
    grads = project_backward(grads._replace(x=dx))
    wanted = loop.wanted._replace(state=tuple(part.dtype.kind in "fc" for part in state))
    given = [
        flag and grad is not None for flag, grad in zip(wanted.flat(), grads.flat(), strict=True)
    ]

    def given_of(part: str) -> list[Any]:
        triples = zip(*(getattr(i, part) for i in (grads, now, now.like(given))), strict=True)
        return [(data_of(grad), value) for grad, value, flag in triples if flag]

    emitted, dprevious, dcontext = (
        nodes([read(*pair) for part in parts for pair in given_of(part)])
        for parts in (["x"], ["state"], ["context", "start"])
    )
    totals = [tracing.total(*pair) for pair in given_of("weights")]
    streams, carried = streams + nodes(floats_among(dy)), nodes(floats_among(dstate))
    backward = Sweep(streams, carried, context, dprevious, emitted, dcontext, totals)
    return trace._replace(backward=backward), given


def floats_among(values: Sequence[Any]) -> tuple[Any, ...]:
    """The values that can have a gradient."""
    return tuple([value for value in values if value.dtype.kind in "fc"])
