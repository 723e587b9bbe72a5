"""A step as the loop over time sees it: a rule over flat tuples of arrays.

The same step runs on arrays (the NumPy engine), on tensors (to take its backward pass from the
tape) and on tracers (to check and to compile it). Only the values that it is given differ.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..autograd import Array, Backward, Tensor, data_of
from ..autograd.gradients import or_zeros
from ..autograd.modes import grad_mode
from ..autograd.ops.shapes import unmask
from ..autograd.tape import history, walk
from ..autograd.tensor import wrap
from ..autograd.transforms.guard import guarded, settled
from .bptt import Arrays as Arrays, StepBackward, add

#: From `(x, state, context)` to the step's values, the new state first, and their backward pass.
#: The shares that the backward pass returns are the context's gradients, and then the weights'.
Rule: TypeAlias = Callable[..., tuple[Arrays, Any]]


class Inputs(NamedTuple):
    """All that a loop reads, as flat tuples. Its gradients have this form too, None being zero."""

    x: Arrays  # (batch, time, ...), or (batch, ...) at one step
    state: Arrays  # (batch, ...)
    context: Arrays  # (batch, ...), the same at every step
    start: Arrays  # the state after a reset, or () if there is none
    weights: Arrays  # shared by all rows

    def flat(self) -> list[Any]:
        return [*self.x, *self.state, *self.context, *self.start, *self.weights]

    def like(self, values: Iterable[Any]) -> Inputs:
        """The inverse of `flat`."""
        flat, parts, end = tuple(values), [], 0
        for part in self:
            parts.append(flat[end : (end := end + len(part))])
        return Inputs(*parts)

    def with_state_in(self, dtypes: Sequence[np.dtype]) -> Inputs:
        """The same inputs, with the parts of `state` and `start` cast to these dtypes."""
        state, start = (tuple(map(np.astype, parts, dtypes)) for parts in (self.state, self.start))
        return self._replace(state=state, start=start)


#: In place of a mask: a row takes steps for as long as the first part of its state is true.
WHILE = "while"


class Flags(NamedTuple):
    """What steers each step. The last three are `(batch, time)` booleans, or None if unused."""

    batch: int
    length: int
    mask: Any = None  # False: the row sits this step out. It keeps its state and outputs zero
    reset: Any = None  # True: the row begins this step from `start`
    cut: Any = None  # True: no gradient goes from this step to the one before it


class Step(NamedTuple):
    """One step of a recurrence. `scan` makes one from a function, and `Recurrent` from a cell.

    Attributes:
        name: What to call it in errors and on the tape.
        bind: From the flat weights to the `model` that the other functions get.
        rule: A `Rule`, with the model as a further first argument.
        has_backward: Whether the rule has a backward pass. If not, the tape supplies one.
        project: From the model and the first input to the part of the step that needs no loop.
        outputs: Which of the rule's values to collect over time. None: all but the state.
        check: Takes what `rule` takes and the `wanted` flags, refuses a result of the wrong form,
            and returns the values.
        key: Equal for steps that compute the same. Only the library's own steps can have one.
        vectorized: False if the rule goes through the rows one by one. It is then traced on one.
        traced: False if it may branch on values, and so is never traced or recorded.
        writes: Whether it has been made safe for in-place operators: see in_place.py.
        advice: What to add to an error about its shapes, or about an `if`.
    """

    name: str
    bind: Callable[[Arrays], Any]
    rule: Callable[[Any, Arrays, Arrays, Arrays], tuple[Arrays, Any]]
    has_backward: bool = False
    project: Callable[[Any, Array], Array] | None = None
    outputs: tuple[int, ...] | None = None
    check: Callable[..., Arrays] | None = None
    key: Hashable = None
    vectorized: bool = True
    traced: bool = True
    writes: bool = False
    advice: str = ""

    @property
    def rows(self) -> int:
        """The size of the batch that it is traced on."""
        return 3 if self.vectorized else 1


class Result(NamedTuple):
    """The shape of one row of a step's value, and its dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Loop(NamedTuple):
    """One call of a loop over time, on arrays.

    Attributes:
        step: The step.
        inputs: All that it reads.
        flags: What steers each step.
        wanted: A flag for each input that needs a gradient, or None if no backward pass follows.
        results: What each of the step's values looks like.
    """

    step: Step
    inputs: Inputs
    flags: Flags
    wanted: Inputs | None
    results: Sequence[Result] = ()

    @property
    def outputs(self) -> Sequence[int]:
        """Which of the step's values are collected over time."""
        return self.step.outputs or range(len(self.inputs.state), len(self.results))

    def one_per_value(self, outputs: Iterable[Any]) -> Arrays:
        """One entry for each of the step's values: its output, or None if it is not collected."""
        found = dict(zip(self.outputs, outputs, strict=True))
        return tuple(map(found.get, range(len(self.results))))

    def zero_outputs(self) -> Arrays:
        """Arrays to collect the outputs in."""
        results = [self.results[i] for i in self.outputs]
        return tuple([np.zeros((*self.flags[:2], *shape), dtype) for shape, dtype in results])


#: Runs a loop as the rule of an op. Its results are the outputs and then the final state, and its
#: backward pass returns the gradients of the flat inputs.
Engine: TypeAlias = Callable[[Loop], tuple[Sequence[Array], Backward]]


def on_tape(
    function: Callable[[Inputs], Arrays], inputs: Inputs, wanted: Inputs, backward_of: Any = None
) -> tuple[Arrays, Callable[[Arrays], Inputs]]:
    """Run `function` on tensors, and return its results and the backward pass to `inputs`.

    `backward_of` is as for the tape's `walk`.
    """
    tensors = inputs.like(map(as_leaf, inputs.flat(), wanted.flat()))
    with grad_mode(True):
        results = function(tensors)

    def backward(upstream: Arrays) -> Inputs:
        pairs = zip(results, map(settled, upstream), strict=True)
        seeds = [(y, dy) for y, dy in pairs if dy is not None and _is_recorded(y)]
        grads = walk(seeds, *history(y for y, _ in seeds), backward_of)
        return tensors.like([grads.get(t) if _is_recorded(t) else None for t in tensors.flat()])

    return tuple(map(data_of, results)), backward


def rule_of(loop: Loop, tape: Callable[..., Any] = on_tape) -> Rule:
    """The step's rule on the loop's weights, with a backward pass if a gradient is wanted."""
    step, only_state = loop.step, len(loop.results) == len(loop.inputs.state)
    if loop.wanted and step.has_backward and step.key and only_state:
        return partial(step.rule, step.bind(loop.inputs.weights))  # a built-in cell needs no help
    return _completed(loop, tape)


def _completed(loop: Loop, tape: Callable[..., Any]) -> Rule:
    """The rule with the tape's help for any value that its own backward pass does not cover.

    A float64 constant inside a step must not widen the state, so the values are also cast.
    """
    step, weights, wanted = loop.step, loop.inputs.weights, loop.wanted
    parts, dtypes = len(loop.inputs.state), [result.dtype for result in loop.results]
    model = step.bind(weights) if wanted is None or step.has_backward else None
    if wanted is not None:
        # The step before needs the old state's gradient, and `project` needs that of x.
        x = (True, *wanted.x[1:]) if step.project else wanted.x
        state = tuple([part.dtype.kind in "fc" for part in loop.inputs.state])
        wanted = Inputs(x, state, wanted.context, (), wanted.weights)

    def on_tensors(now: Inputs) -> Arrays:
        return step.rule(step.bind(now.weights), now.x, now.state, now.context)[0]

    def rule(x: Arrays, state: Arrays, context: Arrays) -> Any:
        by_hand = by_tape = None
        if model is not None:
            values, by_hand = step.rule(model, x, state, context)
        if wanted is not None and not (step.has_backward and len(values) == parts):
            values, by_tape = tape(on_tensors, Inputs(x, state, context, (), weights), wanted)

        def backward(dvalues: Arrays) -> Any:
            dx, dold, shares = by_hand(dvalues[:parts]) if by_hand else ((), (), ())
            if by_tape:  # a backward pass by hand covers the state, and no other value
                grads = by_tape((None,) * parts + dvalues[parts:] if by_hand else dvalues)
                dx, dold = add(dx, grads.x), add(dold, grads.state)
                shares = add(shares, grads.context + grads.weights)
            return dx, tuple(map(or_zeros, dold, state)), shares

        return tuple(map(_in_dtype, values, dtypes)), backward if wanted else None

    return rule


def projected(loop: Loop) -> tuple[Arrays, Callable[[Inputs], Inputs]]:
    """The loop's `x` after `step.project`, which runs once, on the real steps of all rows.

    The backward pass takes the loop's gradients, and carries them on to `x` as it was given.
    """
    step, (x, *_, weights), mask = loop.step, loop.inputs, loop.flags.mask
    if (project := step.project) is None:
        return x, lambda grads: grads
    leading = x[0].shape[:-1]

    def as_rows(steps: Array) -> Array:
        shape = int(np.prod(leading)), *steps.shape[len(leading) :]
        return steps.reshape(shape) if mask is None else steps[mask]

    def as_steps(rows: Array) -> Array:
        return rows.reshape(*leading, *rows.shape[1:]) if mask is None else unmask(rows, mask)

    if loop.wanted is None:
        rows = data_of(project(step.bind(weights), as_rows(x[0])))
        return (as_steps(rows), *x[1:]), lambda grads: grads

    def on_tensors(given: Inputs) -> Arrays:
        return (project(step.bind(given.weights), given.x[0]),)

    # `project` has no backward pass by hand, so it runs on a small tape of its own.
    given = Inputs(x=(as_rows(x[0]),), state=(), context=(), start=(), weights=weights)
    wanted = given._replace(x=loop.wanted.x[:1], weights=loop.wanted.weights)
    (rows,), by_tape = on_tape(on_tensors, given, wanted)

    def backward(grads: Inputs) -> Inputs:
        if grads.x[0] is None:
            return grads
        (dx,), *_, dweights = by_tape((as_rows(grads.x[0]),))
        dx = None if dx is None else as_steps(dx)
        return grads._replace(x=(dx, *grads.x[1:]), weights=add(grads.weights, dweights))

    return (as_steps(rows), *x[1:]), backward


def gradients_of(inputs: Inputs, dx: Arrays, dstate: Arrays, shares: Arrays) -> Inputs:
    """What a backward pass returned, in the form of `inputs`. Whatever it left out is None."""
    shared = inputs.context + inputs.start + inputs.weights
    dx, shares = add((None,) * len(inputs.x), dx), add((None,) * len(shared), shares)
    return inputs.like(dx + dstate + shares)


def with_guard(backward: StepBackward, concrete: bool = True) -> StepBackward:
    """A backward pass by hand in which `0 * NaN` is 0, as it is on the tape: see guard.py."""
    return lambda dvalues: guarded(lambda *parts: backward(parts), dvalues, concrete)


def in_precision(value: Array, precision: np.dtype) -> Array:
    """A tensor or an array with its floats, real or complex, in this precision."""
    dtype = value.dtype
    if dtype == precision:
        return value
    kinds = {"f": precision, "c": np.promote_types(precision, np.complex64)}
    target = kinds.get(dtype.kind) or dtype.newbyteorder("=")
    if dtype == target:
        return value
    with np.errstate(over="ignore"):  # padding may hold anything
        return value.astype(target)


def precision_of(values: Iterable[Any]) -> np.dtype:
    """float32 if all floats among `values` fit in it, and otherwise float64."""
    codes = {value.dtype.char for value in values}
    return np.dtype(np.float32 if codes & {*"efF"} and not codes & {*"dgDG"} else np.float64)


def as_leaf(value: Array, requires_grad: bool = False) -> Any:
    """`value` for the tape to read without taking a snapshot, since it will not change."""
    if value.dtype.kind not in "fc":
        return value
    tensor = wrap(value, requires_grad)
    tensor.immutable = True
    return tensor


def _is_recorded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _in_dtype(value: Array, dtype: np.dtype) -> Array:
    value = data_of(value)
    return value if value.dtype == dtype else value.astype(dtype)
