"""A cell as a map from one vector of real numbers to the next, and the derivatives of that map."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import arguments
from ..autograd import Array, data_of
from ..autograd.gradients import or_zeros
from ..autograd.modes import grad_mode, switched
from ..autograd.transforms.derivatives import check_size
from ..autograd.transforms.higher_order import gradients, variable
from ..loop.by_row import by_row
from ..loop.run import Options, run_loop
from ..loop.step import Arrays, Flags, Inputs, Result, Step
from ..recurrent import Cell
from ..recurrent.cell import as_loop

#: The most elements in an array of intermediate results. Longer work is done in parts.
PART_SIZE = 2**19


def flatten(parts: Sequence[Any]) -> Any:
    """The parts of a state side by side, as `(batch, n)`. A complex one is real, then imaginary."""
    columns = []
    for part in parts:
        part = part.reshape(len(part), math.prod(part.shape[1:]))
        columns += [part.real, part.imag] if part.dtype.kind == "c" else [part]
    return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)


def unflatten(vectors: Any, layout: Sequence[Result]) -> Arrays:
    """The inverse of `flatten`, given the shape and the dtype of each part."""
    parts, end = [], 0
    for shape, dtype in layout:
        size = math.prod(shape)
        part, end = vectors[:, end : end + size], end + size
        if dtype.kind == "c":
            part, end = part + 1j * vectors[:, end : end + size], end + size
        parts.append(part.reshape(len(vectors), *shape))
    return tuple(parts)


def require_cell(cell: Any) -> None:
    """Refuse anything but a cell."""
    if not isinstance(cell, Cell):
        raise TypeError(
            f"cell must be a Cell, but got a {type(cell).__name__}. For a Recurrent, pass "
            "layer.cell, and for an RNN, LSTM or GRU, layer[0].cell. For a step function, write a "
            "subclass of Cell whose step calls it."
        )


def checked_input(cell: Cell, x: Any, *axes: str) -> Array:
    """`x` as an array with these axes, and then the cell's features."""
    require_cell(cell)
    x = data_of(arguments.numbers("x", x))
    if x.shape[len(axes) :] != (cell.input_size,):
        raise ValueError(
            f"x must be ({', '.join(axes)}, features) with {cell.input_size} features, but has "
            f"shape {x.shape}. For a cell that ignores its input, pass zeros."
        )
    return x


class Linearised(NamedTuple):
    """The result of one step, and its derivatives."""

    state: Array  # (batch, n)
    jacobian: Array  # (batch, n, n)
    by_weight: list[Array]  # (batch, n, *shape) for each weight that was asked for


@dataclass
class System:
    """A cell's step, and the arrays that it reads. The step outputs all parts of its state."""

    step: Step
    inputs: Inputs
    compiled: bool

    @classmethod
    def of(cls, cell: Cell, x: Array, state: Any, context: Mapping[str, Any] | None) -> System:
        """The system that runs `cell` from `state`, on `x` of shape `(batch, time, features)`."""
        flags, names = Flags(*x.shape[:2]), tuple(cell.state_sizes)
        step, inputs = as_loop(cell, x, state, flags, cell, names, context or {})
        system = cls(step.as_step(), inputs.like(map(data_of, inputs.flat())), cell.compiled)
        # A part that starts as real zeros may be complex from the first step on.
        pairs = zip(system.inputs.state, system.during(slice(1)).run()[1], strict=True)
        return system.having(state=tuple(old.astype(new.dtype) for old, new in pairs))

    @property
    def layout(self) -> tuple[Result, ...]:
        """The shape and dtype of each part of the state."""
        return tuple(Result(part.shape[1:], part.dtype) for part in self.inputs.state)

    @property
    def state(self) -> Array:
        """The state, as `(batch, n)`."""
        return flatten(self.inputs.state)

    def having(self, **changes: Any) -> System:
        """The same system with some other inputs."""
        return replace(self, inputs=self.inputs._replace(**changes))

    def at(self, state: Array) -> System:
        """The same system in another `(batch, n)` state."""
        return self.having(state=unflatten(state, self.layout))

    def during(self, times: slice) -> System:
        """The same system on some of the steps of its input."""
        return self.having(x=tuple(part[:, times] for part in self.inputs.x))

    def rows(self, rows: Array) -> System:
        """The system of these rows of the batch."""
        x, state, context = (tuple(a[rows] for a in part) for part in self.inputs[:3])
        return self.having(x=x, state=state, context=context)

    def run(self) -> tuple[Arrays, Arrays]:
        """The parts of the state after every step, and after the last, as tensors."""
        flags = Flags(*self.inputs.x[0].shape[:2])
        return run_loop(self.step, self.inputs, flags, Options(self.compiled))

    def linearised(self, weights: Sequence[int] = ()) -> Linearised:
        """One step, and its derivatives with respect to the state and the weights at these indices.

        Each row of the batch is copied once for each element of the state, and the copies start
        the backward pass from the rows of the identity matrix. So one pass gives all Jacobians,
        and it is the pass that BPTT takes, with the cell's `step_backward` if it has one.
        """
        state = self.state
        batch, n = state.shape
        check_size("the Jacobian", (batch, n, n), state.dtype)
        wanted = [self.inputs.weights[number] for number in weights]
        new = np.empty_like(state)
        results = [np.empty((batch * n, *like.shape), like.dtype) for like in wanted]
        results.insert(0, np.empty((batch * n, n), state.dtype))
        width = n + sum(math.prod(part.shape[1:]) for part in self.inputs.context)
        count = max(1, PART_SIZE // (width + sum(weight.size for weight in wanted)))
        for first in range(0, batch * n, count):
            rows, elements = np.divmod(np.arange(first, min(first + count, batch * n)), n)
            new[rows], grads = self.rows(rows)._gradients(elements, weights)
            for result, grad in zip(results, grads, strict=True):
                result[first : first + count] = grad
        jacobian, *by_weight = (result.reshape(batch, n, *result.shape[1:]) for result in results)
        return Linearised(new, jacobian, by_weight)

    def _gradients(self, elements: Array, numbers: Sequence[int]) -> tuple[Array, list[Array]]:
        """The new state, and the gradients of element `elements[row]` of it, for each row."""
        old = variable(self.state)
        weights = [variable(w) if i in numbers else w for i, w in enumerate(self.inputs.weights)]
        wanted = [weights[number] for number in numbers]
        with grad_mode(True), switched(by_row, bool(wanted)):
            new = flatten(self.at(old).having(weights=tuple(weights)).run()[1])
        seed = np.zeros(new.shape, new.dtype)
        seed[np.arange(len(seed)), elements] = 1
        grads = gradients([(new, seed)], [old, *wanted], record=False, by_row=wanted)
        return new.data, list(map(or_zeros, grads, [old.data, *map(data_of, wanted)]))
