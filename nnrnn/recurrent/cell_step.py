"""A cell as a step for the loop over time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..authorship import is_ours
from ..autograd import Array, Tensor, data_of
from ..autograd.gradients import unbroadcast
from ..autograd.trees import Branch, bind, leaves, members, structure, unflatten, walk
from ..loop.in_place import copies
from ..loop.step import Arrays, Inputs, Step
from ..loop.traced.checks import check_new_state, check_output
from ..nn import Parameter
from ..trace import CellRuleError
from ..trace.tracer import Tracer
from .state import State

_PLAIN = {int, float, bool, str, type(None)}


class CellStep:
    """A cell's step, from `x` and the noise to the new state and any saved values to output.

    Args:
        cell: The cell. Later changes to it do not reach the step.
        weights: What `weights_of` gives for it.
        outputs: The names of the parts of the state, and of the saved values, to collect.
        noise: The names of the inputs that follow `x`.
        context: The context, which gives its leaves their names and their form.
    """

    def __init__(
        self,
        cell: Any,
        weights: dict[str, Any],
        outputs: tuple[str, ...],
        noise: Iterable[str],
        context: dict[str, Any],
    ) -> None:
        self.cell, self.weights = bind(cell, weights), weights
        self.noise, self.context = tuple(noise), context
        self.parts = tuple(cell.state_sizes)
        self.extras = tuple([name for name in outputs if name not in self.parts])
        self.outputs = tuple(map((self.parts + self.extras).index, outputs))

    def bind(self, weights: Arrays) -> Any:
        """A copy of the cell that has these arrays, tensors or tracers as its weights."""
        return bind(self.cell, dict(zip(self.weights, weights, strict=True)))

    def rule(self, cell: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, Any]:
        """`cell.step` and `cell.step_backward`, in the form that bptt.py calls."""
        new_state, saved = cell.step(x[0], State(self.parts, state), **self.keywords(x, context))

        def backward(dstate: Arrays) -> tuple[Arrays, Arrays, Arrays]:
            dx, dstate, named = cell.step_backward(saved, State(self.parts, dstate))
            return (dx,), tuple(dstate), self.shares(named)

        return (*new_state, *[getattr(saved, name) for name in self.extras]), backward

    def keywords(self, x: Arrays, context: Arrays) -> dict[str, Any]:
        """This step's noise and the context, by name."""
        noise = dict(zip(self.noise, x[1:], strict=True))
        return noise | unflatten(self.context, context) if context else noise

    def shares(self, named: dict[str, Any]) -> Arrays:
        """The gradients of the context, and then those of the weights, summed over the batch."""
        shares = [*_gradients_like(self.context, named)] if self.context else []
        for name, weight in self.weights.items():
            grad = named.get(name)
            shares.append(grad if grad is None else unbroadcast(grad, data_of(weight), name))
        return tuple(shares)

    def as_step(self) -> Step:
        cell, form = self.cell, (self.extras, self.noise, structure(self.context))
        settings = _settings_of(cell)
        return Step(
            type(cell).__name__,
            self.bind,
            self.rule,
            has_backward=has_own_backward(cell),
            project=lambda cell, x: cell.project(x),
            outputs=self.outputs,
            check=self.check,
            key=settings and (settings, form),
        )

    def check(
        self, cell: Any, x: Arrays, state: Arrays, context: Arrays, wanted: Inputs | None
    ) -> tuple[Arrays, Arrays]:
        """Refuse results of the wrong form. Returns the values, and the gradients if it has any."""
        result = take_step(cell, x[0], state, self.keywords(x, context))
        if not (isinstance(result, tuple) and len(result) == 2 and _is_like(result[0], state)):
            parts = ", ".join(self.parts)
            raise CellRuleError(
                f"must return the state as a tuple and what it saved: ({parts},), Saved()"
            )
        new_state, saved = result
        for name, old, new in zip(self.parts, state, new_state, strict=True):
            check_new_state(name, old, new)
        for name in self.extras:
            if not hasattr(saved, name):
                known = [*self.parts, *getattr(saved, "__dict__", ())]
                raise CellRuleError(
                    f"has no output {name!r}: its state parts and saved values are {known}"
                )
            check_output(name, getattr(saved, name), len(x[0]))
        values = (*new_state, *[getattr(saved, name) for name in self.extras])
        if wanted is None or not has_own_backward(self.cell):
            return values, ()
        result = cell.step_backward(saved, State(self.parts, state))
        return values, self._checked_gradients(result, x, state, wanted)

    def _checked_gradients(self, result: Any, x: Arrays, state: Arrays, wanted: Inputs) -> Arrays:
        is_triple = isinstance(result, tuple) and len(result) == 3
        if not (is_triple and _is_like(result[1], state) and isinstance(result[2], dict)):
            raise CellRuleError(
                "must return (dx, dstate, {name: gradient}) from step_backward, with a tuple dstate"
            )
        dx, dstate, named = result
        for grad, value in zip((dx, *dstate), (x[0], *state), strict=True):
            if np.shape(grad) != value.shape:
                raise CellRuleError(
                    f"returns {'dx' if value is x[0] else 'dstate'} with shape {np.shape(grad)} "
                    f"from step_backward, but the value has shape {value.shape}"
                )
        for name in named.keys() - self.weights.keys() - self.context.keys():
            _check_has(self.cell, name)
        for name, flags in unflatten(self.context, wanted.context).items():
            pairs = zip(leaves(flags), _gradients_like(flags, named.get(name)), strict=True)
            if any(flag and grad is None for flag, grad in pairs):
                raise CellRuleError(
                    f"returns no gradient for the context's {name!r} from step_backward. "
                    "Add it to the dict of gradients, or detach it."
                )
        return dx, *[None] * len(self.noise), *dstate, *self.shares(named)


def has_own_backward(cell: Any) -> bool:
    """Whether `step_backward` was written for this `step`, and not for one that it overrides."""
    for owner in (cell, *type(cell).__mro__):
        if "step" in vars(owner) or "step_backward" in vars(owner):
            return vars(owner).get("step_backward") is not None
    return False


def take_step(cell: Any, x: Array, parts: Iterable[Array], keywords: dict[str, Any]) -> Any:
    """`cell.step`, on a state whose parts have their names. It may write into its own copies."""
    x, *parts = copies((x, *parts))
    return cell.step(x, State(cell.state_sizes, parts), **keywords)


def weights_of(cell: Any) -> dict[str, Any]:
    """A cell's parameters and fixed float arrays, by their dotted names.

    Inside another cell's step, its parameters have become tracers, or tensors on that step's tape.
    """
    return {name: value for name, value in walk(cell) if _is_weight(value)}


def _is_weight(value: Any) -> bool:
    is_array = isinstance(value, (Parameter, np.ndarray, Tracer))
    return (
        is_array or (isinstance(value, Tensor) and value.immutable)
    ) and value.dtype.kind in "fc"


def _settings_of(value: Any) -> Any:
    """The classes, methods and plain settings of a built-in cell, or None for any other cell."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is Parameter:
        return kind
    if kind in (dict, tuple) or (isinstance(value, Branch) and is_ours(kind)):
        found = {key: _settings_of(member) for key, member in members(value)}
        methods = [filter(callable, vars(base).values()) for base in kind.__mro__[:-3]]
        return None if None in found.values() else (kind, *found.items(), *map(tuple, methods))
    return None


def _gradients_like(form: Any, grads: Any) -> Iterator[Array]:
    """The gradient of each leaf of `form`, with None for any that `grads` leaves out."""
    if not isinstance(form, tuple | list | dict):
        yield from [] if form is None else [grads]
    given = dict(members(grads))
    for key, member in members(form):
        yield from _gradients_like(member, given.get(key))


def _is_like(parts: Any, state: Arrays) -> bool:
    return isinstance(parts, tuple | list) and len(parts) == len(state)


def _check_has(cell: Any, name: str) -> None:
    """Refuse a gradient for a name that `cell` lacks. One for a bias that is plain 0 is fine."""
    for key in name.split("."):
        contents = {str(k): member for k, member in members(cell)}
        if key not in contents:
            raise CellRuleError(f"returns a gradient for {name!r}, but has no such parameter")
        cell = contents[key]
