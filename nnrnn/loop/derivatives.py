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
from ..autograd.ops.shapes import unmask
from ..autograd.tape import Node
from ..autograd.tensor import wrap
from ..autograd.transforms.forward import Level, innermost
from ..autograd.transforms.higher_order import gradients, variable
from .step import Arrays, Flags, Inputs, Loop, Step, as_leaf, gradients_of
from .traced.cache import Checked, checked
from .wrappers import like_rows


@dataclass
class Derivatives:
    """The derivatives of one call of `run_loop`.

    Attributes:
        loop: The call.
        found: What the checks found out about its step, unless it is inside another step.
        run: `run_loop`, on the engine that the call asked for.
        results: The outputs and the final state that the call gave.
    """

    loop: Loop
    found: Checked | None
    run: Callable[..., tuple[Arrays, Arrays]]
    results: Sequence[Array]

    @property
    def wanted(self) -> Inputs:
        assert self.loop.wanted is not None
        return self.loop.wanted

    @grad_mode(True)
    def check_unchanged(self) -> None:
        """Raise an error unless the step would still compute what it did in the forward pass."""
        loop = self.loop
        if loop.step.key is not None:
            return
        if self.found and self.found.calls is not None:
            is_same = checked(loop, quiet=True)[1].calls == self.found.calls
        else:  # it cannot be recorded, so its results must tell
            leaves = loop.inputs.like(map(as_leaf, loop.inputs.flat(), self.wanted.flat()))
            y, state = self.run(loop.step, leaves, loop.flags)
            pairs = zip(y + state, self.results, strict=True)
            is_same = all(np.allclose(new.data, old, 1e-5, 1e-12, True) for new, old in pairs)
        if not is_same:
            raise RuntimeError(
                f"a variable that {loop.step.name} reads has changed since the forward pass, which "
                "the backward pass has to repeat. Pass that value in weights."
            )

    def if_unchanged(self, backward: Backward) -> Backward:
        """A backward pass that runs the step again, and so must first see that it is the same."""

        def checked_backward(*upstream: Array) -> Any:
            self.check_unchanged()
            return backward(*upstream)

        return checked_backward

    def derived(self, call: Callable[[Inputs], Arrays], *details: Hashable) -> Step:
        """A step whose values `call` computes from the loop's step. `details` tell it apart."""
        # A record shows nothing of how tensors pass through a backward pass by hand.
        step = self.loop.step
        is_recorded = self.found and self.found.calls and not step.has_backward
        is_known = step.key is not None or is_recorded
        return Step(
            step.name,
            bind=lambda weights: weights,
            rule=lambda weights, x, state, context: (
                call(Inputs(x, state, context, (), weights)),
                None,
            ),
            key=(self.found, *details) if is_known else None,
            vectorized=step.vectorized,
            traced=step.traced,
        )

    def values(self, now: Inputs) -> list[Any]:
        """The step's values, the new state first, computed by ops from one step's inputs."""
        step, results = self.loop.step, self.loop.results
        now = now.like([v if isinstance(v, Tensor) else as_leaf(v) for v in now.flat()])
        model = step.bind(now.weights)
        if step.project:
            now = now._replace(x=(step.project(model, now.x[0]), *now.x[1:]))
        # A user's own backward pass may be a surrogate, and then its derivatives must be too.
        is_custom = step.has_backward and step.key is None
        values = list(_as_op(step, now)(*now.flat())) if is_custom else []
        if len(values) < len(results):
            values += step.rule(model, now.x, now.state, now.context)[0][len(values) :]
        pairs = zip(values, results, strict=True)
        return [
            value if value.dtype == dtype else value.astype(dtype) for value, (_, dtype) in pairs
        ]

    def with_tangents(self, inputs: Inputs) -> tuple[Arrays, Arrays]:
        """The outputs and the final state inside `jvp`, from one loop that carries tangents too."""
        level, arrays, flags = innermost(inputs.flat()), self.loop.inputs, self.loop.flags
        assert level is not None
        primals, tangents = map(inputs.like, level.split_all(inputs.flat()))
        # Any part of the state may come to depend on an input that has a tangent.
        tangents = tangents._replace(
            state=tuple(map(_tangent_or_zeros, tangents.state, arrays.state)),
            start=tuple(map(_tangent_or_zeros, tangents.start, arrays.start)),
        )
        cuts = _present([flags.cut])
        if cuts and flags.reset is not None:  # `start` keeps its tangent
            cuts = (flags.cut & ~flags.reset,)
        both = Inputs(
            *[(*own, *_present(more)) for own, more in zip(primals, tangents, strict=True)]
        )
        present = inputs.like([tangent is not None for tangent in tangents.flat()])
        step = self.derived(lambda now: self._tangent_step(now, present), "tangent", present)
        saves = level.expects_gradient or innermost(both.flat()) is not None
        y, state = self.run(step, both._replace(x=both.x + cuts), flags, saves=saves)

        count, size = len(self.loop.outputs), len(inputs.state)
        values, given = (*y[:count], *state[:size]), iter((*y[count:], *state[size:]))
        sources = [value if needs_grad(value) else None for value in inputs.flat()]

        # As any op inside `jvp`, it also goes on the tape, for a gradient that is taken in there.
        self.results = [value.data for value in values]
        name, given_arrays = self.loop.step.name, arrays.flat()
        node = Node(name, sources, self.backward, self.results, self.rule, given_arrays)
        node.options = {"wanted": ()}
        results = [
            wrap(value.data, True, node, index) if _is_inexact(value) else value
            for index, value in enumerate(values)
        ]
        slopes = [next(given) if _is_inexact(value) else None for value in values]
        level.label(results, map(_tensor_or_array, values), map(_tensor_or_array, slopes))
        return tuple(results[:count]), tuple(results[count:])

    def _tangent_step(self, both: Inputs, present: Inputs) -> Arrays:
        """The step together with its tangents. `present` flags the inputs that have one.

        Each kind of input is followed by its tangents, and `x` then by where truncation cuts, if it
        does. The values are the new state and its tangents, then the outputs and theirs.
        """
        present = present._replace(start=())
        primals: list[Any] = []
        tangents: list[Any] = []
        for parts, flags in zip(both, present, strict=True):
            given = iter(parts[len(flags) :])
            primals += parts[: len(flags)]
            tangents += [next(given) if flag else None for flag in flags]
        slopes = present.like(tangents)
        for cut in both.x[len(present.x) + sum(present.x) :]:
            kept = [t if t is None else np.where(like_rows(cut, t), 0, t) for t in slopes.state]
            slopes = slopes._replace(state=tuple(kept))

        with Level() as level:
            now = present.like(map(level.join, primals, map(_tensor_or_array, slopes.flat())))
            with grad_mode(True):
                values = self.values(now)
            values, tangents = level.split_all(values)
        results = []
        for indices in (range(len(present.state)), self.loop.outputs):
            results += [values[i] for i in indices]
            results += _present([_tangent_or_zeros(tangents[i], values[i]) for i in indices])
        return tuple(results)

    def backward(self, *upstream: Array) -> list[Array]:
        """The backward pass of a loop that has saved nothing."""
        _, on_tensors = self.rule(*self.loop.inputs.flat(), wanted=self.wanted.flat())
        return list(map(data_of, on_tensors(*upstream)))

    def rule(self, *values: Any, wanted: Sequence[bool]) -> tuple[None, Backward]:
        """The loop's backward pass, written with ops and loops so that it can be differentiated."""
        self.check_unchanged()
        selected = replace(self, loop=self.loop._replace(wanted=self.wanted.like(wanted)))
        inputs, count = self.wanted.like(values), len(self.loop.outputs)
        return None, lambda *dys: selected._backward(inputs, dys[:count], dys[count:]).flat()

    def _backward(self, inputs: Inputs, dy: Arrays, dfinal: Arrays) -> Inputs:
        """Find each step's old state with one loop, and its gradient with a second, in reverse."""
        batch, length, mask, reset, cut = flags = self.loop.flags
        old_states = self.derived(self._old_state_step, "old state")
        old = self.run(old_states, inputs, flags)[0] if inputs.state else ()
        dnew, dinitial = (), _inexact(dfinal)
        if dinitial:
            stops = _present([reset, cut])
            streams = (*inputs.x, *old, *_inexact(dy), *stops)
            flipped, dinitial = self.run(
                self.derived(lambda now: self._reverse_step(now, len(stops)), "back", len(stops)),
                inputs._replace(x=tuple(map(_flip, streams)), state=dinitial, start=()),
                Flags(batch, length, None if mask is None else _flip(mask)),
            )
            dnew = tuple(map(_flip, flipped))
        grads = self._at_every_step(inputs._replace(state=old), dnew, _inexact(dy))
        remaining = iter(dinitial)
        dstart = [
            dold if dold is None else np.where(like_rows(reset, dold), dold, 0).sum(axis=1)
            for dold in (grads.state if inputs.start else ())
        ]
        dstate = [next(remaining) if _is_inexact(part) else None for part in inputs.state]
        return grads._replace(state=tuple(dstate), start=tuple(dstart))

    def _old_state_step(self, now: Inputs) -> Arrays:
        """The step, with the state that it began from as its output."""
        return *self.values(now)[: len(now.state)], *now.state

    def _reverse_step(self, back: Inputs, stops: int) -> Arrays:
        """One step back, whose state is the gradient of the state. It also outputs that gradient.

        Its `x` is the step's own, the old state, the gradients of the outputs and so many flags
        that stop a gradient.
        """
        first, end = len(self.wanted.x), len(back.x) - stops
        last = first + len(self.wanted.state)
        now = back._replace(x=back.x[:first], state=back.x[first:last])
        wanted = now.like([False] * len(now.flat()))._replace(
            state=tuple(map(_is_inexact, now.state))
        )
        grads = self._pull_back(now, wanted, back.state, back.x[last:end]).state
        pairs = zip(grads, now.state, strict=True)
        dold = [or_zeros(grad, data_of(part)) for grad, part in pairs if _is_inexact(part)]
        for stop in back.x[end:]:
            dold = [np.where(like_rows(stop, grad), 0, grad) for grad in dold]
        return *dold, *back.state

    def _at_every_step(self, inputs: Inputs, dnew: Arrays, dy: Arrays) -> Inputs:
        """The backward pass of all steps at once, from each old state and new state's gradient.

        Rows are independent, so every step of every sequence can be a row of one large batch.
        """
        batch, length, mask = self.loop.flags[:3]
        taken = np.ones((batch, length), bool) if mask is None else mask
        owners = np.nonzero(taken)[0]

        def as_rows(parts: Arrays) -> Arrays:
            if mask is None:
                return tuple(part.reshape(len(owners), *part.shape[2:]) for part in parts)
            return tuple(part[mask] for part in parts)

        def as_steps(parts: Arrays) -> Arrays:
            return tuple(None if part is None else unmask(part, taken) for part in parts)

        if not len(owners):
            return inputs.like([None] * len(inputs.flat()))
        context = tuple(part[owners] for part in inputs.context)
        rows = Inputs(as_rows(inputs.x), as_rows(inputs.state), context, (), inputs.weights)
        restarts = self.wanted.start or (False,) * len(inputs.state)
        wanted = self.wanted._replace(state=restarts, start=())
        grads = self._pull_back(rows, wanted, as_rows(dnew), as_rows(dy))
        dcontext = tuple(g if g is None else g.sum(axis=1) for g in as_steps(grads.context))
        return Inputs(as_steps(grads.x), as_steps(grads.state), dcontext, (), grads.weights)

    def _pull_back(self, now: Inputs, wanted: Inputs, dstate: Arrays, dy: Arrays) -> Inputs:
        """The `wanted` gradients of one step, from those of the floats in its state and outputs."""
        record = any(map(needs_grad, [*now.flat(), *dstate, *dy]))
        flags = wanted.flat()
        given = [variable(v) if flag else v for v, flag in zip(now.flat(), flags, strict=True)]
        with grad_mode(True):
            values = self.values(now.like(given))
        read = _inexact([*values[: len(now.state)], *(values[i] for i in self.loop.outputs)])
        pairs = zip(read, (*dstate, *dy), strict=True)
        seeds = [pair for pair in pairs if isinstance(pair[0], Tensor) and pair[0].requires_grad]
        found = iter(
            gradients(seeds, [v for v, flag in zip(given, flags, strict=True) if flag], record)
        )
        return now.like([next(found) if flag else None for flag in flags])


def _as_op(step: Step, form: Inputs) -> Callable[..., Any]:
    """The new state as one op, so that its derivatives come from the hand-written backward pass."""

    def rule(*values: Array) -> tuple[Arrays, Backward]:
        now = form.like(values)
        results, backward = step.rule(step.bind(now.weights), now.x, now.state, now.context)
        state = results[: len(now.state)]
        return state, lambda *dstate: gradients_of(now, *backward(dstate)).flat()

    rule.__name__ = step.name
    return op(rule)


def _is_inexact(value: Any) -> bool:
    return value.dtype.kind in "fc"


def _inexact(values: Sequence[Any]) -> Arrays:
    return tuple(filter(_is_inexact, values))


def _present(values: Sequence[Any]) -> Arrays:
    """The values that are not None. Arithmetic on a 0-d array gives a scalar, which is undone."""
    return tuple(np.asarray(v) if np.isscalar(v) else v for v in values if v is not None)


def _tangent_or_zeros(tangent: Any, value: Any) -> Any:
    return or_zeros(tangent, data_of(value)) if _is_inexact(value) else None


def _tensor_or_array(value: Any) -> Any:
    return value if needs_grad(value) else data_of(value)


def _flip(steps: Any) -> Any:
    return steps[:, ::-1]
