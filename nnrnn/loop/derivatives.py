"""Forward mode and higher orders through a loop over time, as further loops over time.

Each derivative of a loop is a loop over another step, which is made here from the first. So it
runs on the same engine, and can itself be differentiated in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..autograd import Array, Backward, Tensor, data_of, needs_grad, op
from ..autograd.gradients import or_zeros
from ..autograd.modes import grad_mode
from ..autograd.node import Kind, Node
from ..autograd.ops.shapes import unmask
from ..autograd.tensor import wrap
from ..autograd.transforms.forward import Level, innermost
from ..autograd.transforms.higher_order import gradients, variable
from .step import Arrays, Flags, Inputs, Result, Step, as_constant
from .step_cache import variants_for


@dataclass
class Loop:
    """One call of `run_loop`, for its derivatives to repeat.

    Attributes:
        step: The step.
        results: What each of the step's values looks like.
        flags: What steers each step.
        wanted: A flag for each input that needs a gradient.
        run: `run_loop`, on the engine that the call asked for.
    """

    step: Step
    results: Sequence[Result]
    flags: Flags
    wanted: Inputs
    run: Callable[[Step, Inputs, Flags], tuple[Arrays, Arrays, Any]]

    @property
    def outputs(self) -> Sequence[int]:
        """Which of the step's values are collected over time."""
        return self.step.outputs or range(len(self.wanted.state), len(self.results))

    def values(self, now: Inputs) -> list[Any]:
        """The step's values, the new state first, computed by ops from one step's inputs."""
        step = self.step
        now = now.like([v if isinstance(v, Tensor) else as_constant(v) for v in now.flat()])
        model = step.with_weights(now.weights)
        if step.has_projection:
            now = now._replace(x=(step.project(model, now.x[0]), *now.x[1:]))
        values = list(_as_op(step, now)(*now.flat())) if step.has_custom_backward else []
        if len(values) < len(self.results):
            values += step.call(model, now.x, now.state, now.context)[0][len(values) :]
        pairs = zip(values, self.results, strict=True)
        return [
            value if value.dtype == dtype else value.astype(dtype) for value, (_, dtype) in pairs
        ]

    def with_tangents(self, inputs: Inputs, arrays: Inputs) -> tuple[Arrays, Arrays]:
        """The outputs and the final state inside `jvp`, from one loop that carries tangents too."""
        level = innermost(inputs.flat())
        assert level is not None
        primals, tangents = map(inputs.like, level.split_all(inputs.flat()))
        # Any part of the state may come to depend on an input that has a tangent.
        tangents = tangents._replace(
            state=tuple(map(_tangent_or_zeros, tangents.state, arrays.state)),
            start=tuple(map(_tangent_or_zeros, tangents.start, arrays.start)),
        )
        reset, stop = self.flags.reset, self.flags.stop
        cuts = () if stop is None or stop is reset else (stop if reset is None else stop & ~reset,)
        both = Inputs(
            *[(*own, *_present(more)) for own, more in zip(primals, tangents, strict=True)]
        )
        step = _TangentStep(self, inputs.like([t is not None for t in tangents.flat()]))
        step.backward_is_rare = not level.expects_gradient
        y, state, _ = self.run(step, both._replace(x=both.x + cuts), self.flags)

        count, size = len(self.outputs), len(inputs.state)
        values, given = (*y[:count], *state[:size]), iter((*y[count:], *state[size:]))
        sources = [value if needs_grad(value) else None for value in inputs.flat()]

        def backward(*upstream: Array) -> list[Array]:
            _, on_tensors = self.rule(*arrays.flat(), wanted=self.wanted.flat())
            return list(map(data_of, on_tensors(*upstream)))

        # As any op inside `jvp`, it also goes on the tape, for a gradient that is taken in there.
        kind, data = Kind(self.step.name, self.rule), [value.data for value in values]
        node = Node(kind, sources, data, backward, arrays.flat(), {"wanted": ()})
        results = [
            wrap(value.data, True, node, index) if _is_inexact(value) else value
            for index, value in enumerate(values)
        ]
        slopes = [next(given) if _is_inexact(value) else None for value in values]
        level.label(results, map(_tensor_or_array, values), map(_tensor_or_array, slopes))
        return tuple(results[:count]), tuple(results[count:])

    def rule(self, *values: Any, wanted: Sequence[bool]) -> tuple[None, Backward]:
        """The loop's backward pass, written with ops and loops so that it can be differentiated."""
        self.step.check_unchanged()
        loop, count = replace(self, wanted=self.wanted.like(wanted)), len(self.outputs)
        inputs = self.wanted.like(values)
        return None, lambda *dys: loop._backward(inputs, dys[:count], dys[count:]).flat()

    def _backward(self, inputs: Inputs, dy: Arrays, dfinal: Arrays) -> Inputs:
        """Find each step's old state with one loop, and its gradient with a second, in reverse."""
        batch, steps, mask, reset, stop = self.flags
        old = self.run(_OldStateStep(self), inputs, self.flags)[0] if inputs.state else ()
        dnew, dinitial = (), _inexact(dfinal)
        if dinitial:
            streams = (*inputs.x, *old, *_inexact(dy), *_present([stop]))
            flipped, dinitial, _ = self.run(
                _ReverseStep(self, stop is not None),
                inputs._replace(x=tuple(map(_flip, streams)), state=dinitial, start=()),
                Flags(batch, steps, None if mask is None else _flip(mask)),
            )
            dnew = tuple(map(_flip, flipped))
        grads = self._at_every_step(inputs._replace(state=old), dnew, _inexact(dy))
        remaining = iter(dinitial)
        dstart = [
            dold if dold is None else np.where(_like(reset, dold), dold, 0).sum(axis=1)
            for dold in (grads.state if inputs.start else ())
        ]
        dstate = [next(remaining) if _is_inexact(part) else None for part in inputs.state]
        return grads._replace(state=tuple(dstate), start=tuple(dstart))

    def _at_every_step(self, inputs: Inputs, dnew: Arrays, dy: Arrays) -> Inputs:
        """The backward pass of all steps at once, from each old state and new state's gradient.

        Rows are independent, so every step of every sequence can be a row of one large batch.
        """
        batch, steps, mask = self.flags[:3]
        taken = np.ones((batch, steps), bool) if mask is None else mask
        owners = np.nonzero(taken)[0]

        def as_rows(parts: Arrays) -> Arrays:
            if mask is None:
                return tuple(part.reshape(len(owners), *part.shape[2:]) for part in parts)
            return tuple(part[mask] for part in parts)

        def as_steps(parts: Arrays) -> Arrays:
            return tuple(None if part is None else unmask(part, taken) for part in parts)

        if not len(owners):
            return inputs.blank()
        context = tuple(part[owners] for part in inputs.context)
        rows = Inputs(as_rows(inputs.x), as_rows(inputs.state), context, (), inputs.weights)
        restarts = self.wanted.start or (False,) * len(inputs.state)
        wanted = self.wanted._replace(state=restarts, start=())
        grads = self.pull_back(rows, wanted, as_rows(dnew), as_rows(dy))
        dcontext = tuple(g if g is None else g.sum(axis=1) for g in as_steps(grads.context))
        return Inputs(as_steps(grads.x), as_steps(grads.state), dcontext, (), grads.weights)

    def pull_back(self, now: Inputs, wanted: Inputs, dstate: Arrays, dy: Arrays) -> Inputs:
        """The `wanted` gradients of one step, from those of the floats in its state and outputs."""
        record = any(map(needs_grad, [*now.flat(), *dstate, *dy]))
        flags = wanted.flat()
        given = [variable(v) if flag else v for v, flag in zip(now.flat(), flags, strict=True)]
        with grad_mode(True):
            values = self.values(now.like(given))
        read = _inexact([*values[: len(now.state)], *(values[i] for i in self.outputs)])
        pairs = zip(read, (*dstate, *dy), strict=True)
        seeds = [pair for pair in pairs if isinstance(pair[0], Tensor) and pair[0].requires_grad]
        found = iter(
            gradients(seeds, [v for v, flag in zip(given, flags, strict=True) if flag], record)
        )
        return now.like([next(found) if flag else None for flag in flags])


class _DerivedStep(Step):
    """A step that is computed from the step of a loop. `details` go into its key too."""

    def __init__(self, loop: Loop, details: Hashable = None) -> None:
        self.loop, self.details = loop, details
        self.name, self.fingerprint = loop.step.name, loop.step.fingerprint
        counts = tuple(map(len, loop.wanted))
        kind: Any = type(self)
        self.key = loop.step.key and (loop.step.key, kind, counts, details)
        self.variants = variants_for(self.key)

    def with_weights(self, weights: Arrays) -> Any:
        return weights

    def check_unchanged(self) -> None:
        self.loop.step.check_unchanged()


class _TangentStep(_DerivedStep):
    """The step together with its tangents. `details` flags the inputs that have one.

    Each kind of input is followed by its tangents, and `x` then by where truncation cuts, if it
    does. The values are the new state and its tangents, then the outputs and theirs.
    """

    details: Inputs

    def call(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, Any]:
        present = self.details._replace(start=())
        primals: list[Any] = []
        tangents: list[Any] = []
        for parts, flags in zip((x, state, context, (), model), present, strict=True):
            given = iter(parts[len(flags) :])
            primals += parts[: len(flags)]
            tangents += [next(given) if flag else None for flag in flags]
        slopes = present.like(tangents)
        for cut in x[len(present.x) + sum(present.x) :]:
            kept = [t if t is None else np.where(_like(cut, t), 0, t) for t in slopes.state]
            slopes = slopes._replace(state=tuple(kept))

        with Level() as level:
            now = present.like(map(level.join, primals, map(_tensor_or_array, slopes.flat())))
            with grad_mode(True):
                values = self.loop.values(now)
            values, tangents = level.split_all(values)
        results = []
        for indices in (range(len(present.state)), self.loop.outputs):
            results += [values[i] for i in indices]
            results += _present([_tangent_or_zeros(tangents[i], values[i]) for i in indices])
        return tuple(results), None


class _OldStateStep(_DerivedStep):
    """The step, with the state that it began from as its output."""

    def call(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, Any]:
        values = self.loop.values(Inputs(x, state, context, (), model))
        return (*values[: len(state)], *state), None


class _ReverseStep(_DerivedStep):
    """One step back, whose state is the gradient of the state. It also outputs what it was given.

    Its `x` is the step's own, the old state, the gradients of the outputs and, if `details` is
    true, the flag that stops a gradient.
    """

    def call(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, Any]:
        form = self.loop.wanted
        first, last = len(form.x), len(form.x) + len(form.state)
        now = Inputs(x[:first], x[first:last], context, (), model)
        dy, stops = (x[last:-1], x[-1:]) if self.details else (x[last:], ())
        wanted = now.like([False] * len(now.flat()))._replace(
            state=tuple(map(_is_inexact, now.state))
        )
        grads = self.loop.pull_back(now, wanted, state, dy).state
        pairs = zip(grads, now.state, strict=True)
        dold = [or_zeros(grad, data_of(part)) for grad, part in pairs if _is_inexact(part)]
        for stop in stops:
            dold = [np.where(_like(stop, grad), 0, grad) for grad in dold]
        return (*dold, *state), None


def _as_op(step: Step, form: Inputs) -> Callable[..., Any]:
    """The new state as one op, so that its derivatives come from the hand-written backward pass."""

    def rule(*values: Array, wanted: Sequence[bool] = ()) -> tuple[Arrays, Backward]:
        now = form.like(values)
        model = step.with_weights(now.weights)
        results, saved = step.call(model, now.x, now.state, now.context)

        def backward(*dstate: Array) -> list[Array]:
            return step.call_backward(model, saved, dstate, form.like(wanted)).flat()

        return results[: len(now.state)], backward

    rule.__name__, rule.__module__ = step.name, None  # type: ignore[assignment]
    return op(rule)


def _is_inexact(value: Any) -> bool:
    return value.dtype.kind in "fc"


def _inexact(values: Sequence[Any]) -> Arrays:
    return tuple(filter(_is_inexact, values))


def _present(values: Sequence[Any]) -> Arrays:
    return tuple(value for value in values if value is not None)


def _tangent_or_zeros(tangent: Any, value: Any) -> Any:
    return or_zeros(tangent, data_of(value)) if _is_inexact(value) else None


def _tensor_or_array(value: Any) -> Any:
    return value if needs_grad(value) else data_of(value)


def _flip(steps: Any) -> Any:
    return steps[:, ::-1]


def _like(flags: Any, value: Any) -> Array:
    """Flags for the leading axes of `value`, in a shape that broadcasts over its other axes."""
    return data_of(flags).reshape(*flags.shape, *[1] * (value.ndim - flags.ndim))
