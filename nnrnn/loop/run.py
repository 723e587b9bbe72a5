"""A whole loop over time as one op on the tape. `scan` and `Recurrent` both end here."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..autograd import Array, Backward, data_of, needs_grad
from ..autograd.modes import guarding, jit_trace
from ..autograd.operation import attach, snapshot
from ..autograd.transforms.forward import innermost
from ..blas import single_threaded
from . import bptt
from .by_row import by_row, one_row_at_a_time
from .derivatives import Derivatives
from .inner import is_inner, run_inner
from .recompute import in_segments, longest_first
from .step import (
    Arrays,
    Engine,
    Flags,
    Inputs,
    Loop,
    Rule,
    Step,
    gradients_of,
    projected,
    rule_of,
    with_guard,
)
from .traced.cache import Checked, checked, is_complex_step
from .traced.compiled import snapshot_on_threads
from .wrappers import like_rows, steered

#: True while a jitted function runs without its program, for a derivative that must see into it.
always_compiled: ContextVar[bool] = ContextVar("always_compiled", default=False)


class Options(NamedTuple):
    """How to run a loop.

    Attributes:
        compiled: Whether to run it as native code.
        recompute: Keep only the state at every so many steps, and recompute the rest.
        engine: An engine to use whatever the other options say, as `record` does.
    """

    compiled: bool = False
    recompute: int | None = None
    engine: Engine | None = None


def is_compiled(asked: bool) -> bool:
    """Whether a loop runs as native code: if it `asked` to, and always in a jitted function."""
    return bool(asked or jit_trace.get() or always_compiled.get())


def run_loop(
    step: Step, inputs: Inputs, flags: Flags, options: Options, saves: bool = True
) -> tuple[Arrays, Arrays]:
    """Run `step` over time, on tensors or arrays whose floats all have one precision.

    Returns the outputs and the final state, as tensors. If a backward pass is unlikely, pass
    `saves=False`: the loop then saves nothing, and runs again if one does follow.
    """
    if is_inner(inputs, flags):  # a detour, for a loop inside a step that is being traced
        return run_inner(step, inputs, flags)
    values = inputs.flat()
    sources = [value if needs_grad(value) else None for value in values]
    needed = [source is not None for source in sources]
    wanted = inputs.like(needed) if any(needed) else None
    read = data_of if not wanted else snapshot_on_threads if options.compiled else snapshot
    loop = Loop(step, inputs.like(map(read, values)), flags, wanted if saves else None)
    # A new step is tried once on stand-ins, so a debugger's first stop in it shows no numbers.
    loop, known = checked(loop, quiet=not options.compiled)

    dtypes = [result.dtype for result in loop.results[: len(inputs.state)]]
    if dtypes != [part.dtype for part in loop.inputs.state]:  # the step makes it complex, say
        return run_loop(step, inputs.with_state_in(dtypes), flags, options, saves)

    def derivatives(results: Sequence[Array] = ()) -> Derivatives:
        again = partial(run_loop, options=options._replace(engine=None))
        return Derivatives(loop._replace(wanted=wanted), known, again, results)

    if wanted and innermost(values) is not None:  # a detour, for forward mode
        return derivatives().with_tangents(inputs)

    engine = options.engine or _engine_for(loop, known, options)  # by default, `on_numpy`
    results, backward = engine(loop)

    if wanted and not saves:
        backward = derivatives(results).backward
    elif wanted and options.recompute and not (options.compiled or jit_trace.get()):
        backward = derivatives(results).if_unchanged(backward)  # since the step will run again
    tensors = attach(
        step.name,
        sources if wanted else (),
        results,
        backward,
        rule=lambda *values, wanted: derivatives(results).rule(*values, wanted=wanted),
        arrays=loop.inputs.flat(),
    )
    count = len(loop.outputs)
    return tensors[:count], tensors[count:]


def _engine_for(loop: Loop, known: Checked, options: Options) -> Engine:
    if trace := jit_trace.get():
        choose = partial(_engine_for, known=known, options=options._replace(compiled=True))
        return trace.engine(loop, choose)  # type: ignore[no-any-return]
    engine: Engine = on_numpy
    if (options.compiled or always_compiled.get()) and not is_complex_step(loop):
        engine = known.compiled(loop)
        if loop.wanted and by_row.get() and options.recompute is None and not engine.has_loops:
            return partial(engine, by_row=True)
    elif loop.inputs.context and loop.flags.mask is not None:
        engine = longest_first(engine)
    if loop.wanted and options.recompute is not None:
        engine = in_segments(engine, options.recompute)
    return one_row_at_a_time(engine) if loop.wanted and by_row.get() else engine


def on_numpy(loop: Loop, rule: Rule | None = None) -> tuple[Arrays, Backward]:
    """The NumPy engine: set up the arrays that bptt.py fills, and run it on the step's `rule`."""
    inputs, flags, y = loop.inputs, loop.flags, loop.zero_outputs()
    # `step` is the cell's own, wrapped for any mask, reset or truncation. Those are its `streams`.
    step, streams = steered(rule or rule_of(loop), flags)
    step = partial(step, context=inputs.context + inputs.start)
    with single_threaded():
        x, project_backward = projected(loop)  # x @ weight_ih.T needs no loop
        collected = loop.one_per_value(y)
        state, saved = bptt.forward(step, flags.length, (*x, *streams), inputs.state, collected)
    count, results = len(y), _without_padding(y, flags.mask) + tuple(map(np.array, state))

    def backward(*upstream: Array) -> list[Array]:
        dy = loop.one_per_value(_without_padding(upstream[:count], flags.mask))
        dstate, dx = upstream[count:], _zero_gradients(loop, x)
        with single_threaded():
            dstate, shares = bptt.backward(_made_safe(saved, loop.step), dy, dstate, dx)
            grads = gradients_of(inputs, dx, dstate, shares or _zero_shares(inputs))
            return project_backward(grads).flat()

    return results, backward


def _zero_gradients(loop: Loop, x: Arrays) -> Arrays:
    """Arrays to collect the wanted gradients of `x` in. That of a projection is always wanted."""
    assert loop.wanted is not None
    wanted = (True, *loop.wanted.x[1:]) if loop.step.project else loop.wanted.x
    pairs = zip(x, wanted, strict=True)
    return tuple([np.zeros(part.shape, part.dtype) if flag else None for part, flag in pairs])


def _zero_shares(inputs: Inputs) -> Arrays:
    """The sum over no steps."""
    return tuple(map(np.zeros_like, inputs.context + inputs.start + inputs.weights))


def _without_padding(sequences: Arrays, mask: Any) -> Arrays:
    if mask is None:
        return sequences
    return tuple(np.where(like_rows(mask, part), part, False) for part in sequences)


def _made_safe(saved: list[Any], step: Step) -> list[Any]:
    """The steps' backward passes, guarded against underflow and, if need be, against NaN."""
    saved = list(map(with_guard, saved)) if step.has_backward and guarding.get() else saved
    return [partial(_flushing, step_backward) for step_backward in saved]


def _flushing(step_backward: bptt.StepBackward, dvalues: Arrays) -> Any:
    dx, dstate, shares = step_backward(dvalues)
    return dx, tuple(map(_flush, dstate)), shares


def _flush(grad: Array) -> Array:
    """Zero a gradient that has underflowed: arithmetic on subnormal numbers is very slow."""
    underflowed = grad.dtype.kind == "f" and abs(grad) < np.finfo(grad.dtype).tiny
    return np.where(underflowed, 0, grad) if np.count_nonzero(underflowed) else grad
