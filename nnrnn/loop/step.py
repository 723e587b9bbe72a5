"""A step as the loops over time see it: a function of flat tuples, with a backward pass.

The same step runs on arrays (the NumPy engine), on tensors (to take its backward pass from the
tape) and on tracers (to check and to compile it). Only the values that it is given differ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..autograd import Array, data_of
from ..autograd.gradients import or_zeros, unbroadcast, zeros_for
from ..autograd.ops.linear import as_rows
from ..autograd.ops.shapes import unmask
from ..autograd.tensor import wrap
from ..autograd.transforms.derivatives import record_call
from ..autograd.transforms.guard import guarded, guarding, is_concrete
from ..trace import CellRuleError
from ..trace.fingerprint import Described, Fingerprint

Arrays: TypeAlias = tuple[Array, ...]


class Inputs(NamedTuple):
    """All that a loop reads, as flat tuples. Its gradients have this form too, None being zero."""

    x: Arrays  # (batch, time, ...), or (batch, ...) at one step
    state: Arrays  # (batch, ...)
    context: Arrays  # (batch, ...), the same at every step
    start: Arrays  # the state after a reset, or () if there is none
    weights: Arrays  # shared by all rows

    def flat(self) -> list[Array]:
        return [*self.x, *self.state, *self.context, *self.start, *self.weights]

    def like(self, values: Iterable[Any]) -> Inputs:
        """The inverse of `flat`."""
        flat = tuple(values)
        a = len(self.x)
        b = a + len(self.state)
        c = b + len(self.context)
        d = c + len(self.start)
        return tuple.__new__(Inputs, (flat[:a], flat[a:b], flat[b:c], flat[c:d], flat[d:]))

    def blank(self) -> Inputs:
        """The same form with None for every value, so that it keeps no array alive."""
        return self.like([None] * len(self.flat()))


class Flags(NamedTuple):
    """What steers each step. The last three are `(batch, time)` booleans, or None if unused."""

    batch: int
    steps: int
    mask: Array = None  # False: the row sits this step out. It keeps its state and outputs zero
    reset: Array = None  # True: the row begins this step from `start`
    stop: Array = None  # True: no gradient goes from this step to the one before it


class Step(Described):
    """One step of a recurrence. `scan` makes one from a function, and `Recurrent` from a cell.

    Attributes:
        name: What to call it in errors and on the tape.
        fingerprint: What its code reads besides its arguments.
        owner: The copy of the cell that the step runs on, if it is a cell's step.
        key: Equal for steps that compute the same, or None if that cannot be known.
        outputs: Which of the values of `call` to collect over time. None: all but the state.
        has_backward: Whether `call_backward` is defined.
        has_custom_backward: Whether a user wrote it, so that it may be a surrogate gradient.
        has_projection: Whether `project` does anything.
        backward_is_rare: Whether to save nothing, and run again if a backward pass does follow.
    """

    name: str
    fingerprint: Fingerprint
    owner: Any = None
    outputs: tuple[int, ...] | None = None
    has_backward = has_custom_backward = has_projection = backward_is_rare = False
    variants: Any  # what `step_cache` keeps for steps with this key

    def with_weights(self, weights: Arrays) -> Any:
        """The `model` that the other methods get: the step's weights in the form that it reads."""
        raise NotImplementedError

    def project(self, model: Any, x: Array) -> Array:
        """The part of the step that reads only the first input, and so needs no loop."""
        return x

    def call(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, Any]:
        """The new state followed by any other results, and what `call_backward` needs."""
        raise NotImplementedError

    def call_backward(self, model: Any, saved: Any, dstate: Arrays, wanted: Inputs) -> Inputs:
        """The gradients of one step, from those of its new state."""
        raise NotImplementedError

    def form_of(self, saved: Any) -> Any:
        """What the caller needs to know of the second result of `call`, without its arrays."""

    def check_unchanged(self) -> None:
        """Raise an error unless the step would still compute what it did in the forward pass."""
        if self.fingerprint.has_changed(self.owner):
            raise RuntimeError(
                f"a variable that {self.name} reads has changed since the forward pass, which the "
                "backward pass has to repeat. Pass that value in weights."
            )


class Result(NamedTuple):
    """The shape of one row of a step's value, and its dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype


class BoundStep:
    """A step on given weights, with a backward pass from `call_backward` or else from the tape.

    Args:
        step: The step.
        results: What each of its values looks like.
        weights: Arrays or tracers.
        wanted: A flag for each input that needs a gradient, or None if no backward pass follows.
    """

    def __init__(
        self, step: Step, results: Sequence[Result], weights: Arrays, wanted: Inputs | None
    ) -> None:
        self.step, self.results, self.weights, self.wanted = step, results, weights, wanted

    @cached_property
    def model(self) -> Any:
        return self.step.with_weights(self.weights)

    def outputs(self, state: Arrays) -> Sequence[int]:
        """Which of the step's values are collected over time."""
        return self.step.outputs or range(len(state), len(self.results))

    def on_tape(
        self, function: Callable[..., Any], inputs: Inputs, wanted: Inputs
    ) -> tuple[Arrays, Callable[..., Inputs]]:
        """Run `function(model, inputs)` on tensors, and return its results and backward pass."""
        values, flags = inputs.flat(), wanted.flat()

        def on_tensors(*leaves: Any) -> Any:
            fresh = iter(leaves)
            tensors = inputs.like(
                map(lambda v, flag: next(fresh) if flag else as_constant(v), values, flags)
            )
            return function(self.step.with_weights(tensors.weights), tensors)

        results, pull_back = record_call(
            on_tensors, [v for v, flag in zip(values, flags, strict=True) if flag]
        )

        def backward(*upstream: Array) -> Inputs:
            grads = iter(pull_back(*upstream))
            return inputs.like([next(grads) if flag else None for flag in flags])

        return results, backward

    def project(self, x: Arrays, mask: Array = None) -> tuple[Arrays, Callable[[Inputs], Inputs]]:
        """`step.project` on all unmasked steps at once, and its backward pass from the tape.

        That pass takes the loop's gradients, and carries them on to the input as it was given.
        """
        if not self.step.has_projection:
            return x, _unchanged
        shape = x[0].shape[:-1]
        rows = as_rows(x[0]) if mask is None else x[0][mask]

        def as_steps(rows: Array) -> Array:
            return rows.reshape(*shape, *rows.shape[1:]) if mask is None else unmask(rows, mask)

        if self.wanted is None:
            return (as_steps(data_of(self.step.project(self.model, rows))), *x[1:]), _unchanged
        (projected,), pull_back = self.on_tape(
            lambda model, inputs: (self.step.project(model, inputs.x[0]),),
            Inputs((rows,), (), (), (), self.weights),
            Inputs(self.wanted.x[:1], (), (), (), self.wanted.weights),
        )

        def backward(grads: Inputs) -> Inputs:
            if (dsteps := grads.x[0]) is None:
                return grads
            more = pull_back(dsteps.reshape(projected.shape) if mask is None else dsteps[mask])
            dx = None if more.x[0] is None else as_steps(more.x[0])
            dweights = tuple(map(add, grads.weights, more.weights))
            return grads._replace(x=(dx, *grads.x[1:]), weights=dweights)

        return (as_steps(projected), *x[1:]), backward

    def zero_outputs(self, state: Arrays, flags: Flags) -> Arrays:
        """Arrays to collect the outputs in."""
        results = (self.results[i] for i in self.outputs(state))
        return tuple(
            np.zeros((flags.batch, flags.steps, *shape), dtype) for shape, dtype in results
        )

    def zero_gradients(self, inputs: Inputs) -> Inputs:
        """Arrays in which to add up the wanted gradients of `x`, `context` and `start`."""
        assert self.wanted is not None
        wanted = self.wanted._replace(x=self.wanted_in_step.x, state=(), weights=())
        inputs = inputs._replace(state=(), weights=())
        pairs = zip(inputs.flat(), wanted.flat(), strict=True)
        return inputs.like([np.zeros(a.shape, a.dtype) if flag else None for a, flag in pairs])

    def no_weight_gradients(self, stepped: bool) -> list[Array]:
        """Where the sum over steps starts. If there is no step to add, the sum is zero."""
        pairs = zip(self.weights, self.wanted_in_step.weights, strict=True)
        return [
            np.zeros_like(weight) if wanted and not stepped else None for weight, wanted in pairs
        ]

    @cached_property
    def wanted_in_step(self) -> Inputs:
        """Which gradients one step must give: the old state's always, as earlier steps need it."""
        assert self.wanted is not None
        x = (True, *self.wanted.x[1:]) if self.step.has_projection else self.wanted.x
        state = tuple(
            result.dtype.kind in "fc" for result in self.results[: len(self.wanted.state)]
        )
        return self.wanted._replace(x=x, state=state, start=())

    def forward(self, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, Any]:
        """The step's values, and what `backward` needs."""
        saved = pull_back = None
        if self.wanted is None or self.step.has_backward:
            values, saved = self.step.call(self.model, x, state, context)
        if self.wanted is not None and not (self.step.has_backward and len(values) == len(state)):
            values, pull_back = self.on_tape(
                lambda model, inputs: self.step.call(model, *inputs[:3])[0],
                Inputs(x, state, context, (), self.weights),
                self.wanted_in_step,
            )
        return tuple(map(_in_dtype, values, self.results)), (saved, pull_back)

    def backward(self, kept: Any, dvalues: Arrays) -> Inputs:
        """The gradients of the step's inputs, from those of its values."""
        (saved, pull_back), count = kept, len(self.wanted_in_step.state)
        dstate = dvalues[:count]
        if not self.step.has_backward:
            grads: Inputs = pull_back(*dvalues)
        else:
            grads = self._by_hand(saved, dstate)
            # A hand-written backward pass knows only the state, so the tape adds any other values.
            if pull_back:
                others = pull_back(*map(zeros_for, dstate), *dvalues[count:])
                grads = grads.like(map(add, grads.flat(), others.flat()))
        dx, dprevious, dcontext, dstart, dweights = grads
        return Inputs(dx, tuple(map(or_zeros, dprevious, dstate)), dcontext, dstart, dweights)

    def _by_hand(self, saved: Any, dstate: Arrays) -> Inputs:
        """The step's own backward pass, with each weight's gradient summed over the batch."""
        step, wanted = self.step, self.wanted_in_step
        if guarding.get():
            grads = guarded(
                lambda *dstate: step.call_backward(self.model, saved, dstate, wanted),
                dstate,
                all(map(is_concrete, self.weights)),
            )
        else:
            grads = step.call_backward(self.model, saved, dstate, wanted)
        dweights = [
            unbroadcast(grad, weight, step.name) if flag and grad is not None else None
            for grad, weight, flag in zip(grads.weights, self.weights, wanted.weights, strict=True)
        ]
        return Inputs(grads.x, grads.state, grads.context, grads.start, tuple(dweights))


def add(a: Array, b: Array) -> Array:
    """The sum of two gradients, either of which may be None."""
    return b if a is None else a if b is None else a + b


def in_precision(value: Array, precision: np.dtype) -> Array:
    """A tensor or an array with its floats, real or complex, in this precision."""
    dtype = value.dtype
    if dtype is precision:
        return value
    kinds = {"f": precision, "c": np.promote_types(precision, np.complex64)}
    target = kinds.get(dtype.kind) or dtype.newbyteorder("=")
    if dtype == target:
        return value
    with np.errstate(over="ignore"):  # padding may hold anything
        return value.astype(target)


def check_new_state(name: str, old: Array, new: Any) -> None:
    """Refuse a part of the state that a step has given another shape, or turned into floats."""
    if (shape := getattr(new, "shape", type(new).__name__)) != old.shape:
        raise CellRuleError(
            f"changes the shape of {name} from {old.shape} to {shape}, when tried on {len(old)} "
            "rows. The state must start with the shape that it keeps."
        )
    if old.dtype.kind in "biu" and not np.can_cast(new.dtype, old.dtype, "same_kind"):
        raise CellRuleError(
            f"changes the dtype of {name} from {old.dtype} to {new.dtype}. "
            "The state must start with the dtype that it keeps."
        )


def check_output(name: str, value: Any, batch: int) -> None:
    """Refuse an output that does not have a row for each sequence."""
    if getattr(value, "shape", ())[:1] != (batch,):
        raise CellRuleError(
            f"returns {name} with shape {np.shape(value)} when tried on {batch} rows, but an "
            "output must be a (batch, ...) array"
        )


def _unchanged(grads: Inputs) -> Inputs:
    return grads


def as_constant(value: Array) -> Any:
    """`value` for the tape to read without taking a snapshot, since it will not change."""
    if value.dtype.kind not in "fc":
        return value
    tensor = wrap(value)
    tensor.immutable = True
    return tensor


def _in_dtype(value: Array, result: Result) -> Array:
    """A float64 constant inside a step must not widen the state that the next step gets."""
    value = data_of(value)
    return value if value.dtype == result.dtype else value.astype(result.dtype)
