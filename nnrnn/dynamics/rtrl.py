"""Real-time recurrent learning (Williams and Zipser, 1989): the gradient, carried forward in time.

The sensitivity `S = d state / d weights` obeys a recurrence of its own:

    S[t] = J[t] @ S[t - 1] + (the derivative of step t alone with respect to the weights)

where `J[t]` is the step's Jacobian. A loss at step `t` then has the gradient `dstate @ S[t]`.
"""

from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, Tensor, detach, needs_grad
from ..autograd.gradients import or_zeros
from ..autograd.modes import grad_enabled, grad_mode
from ..autograd.operation import attach
from ..autograd.transforms.derivatives import check_size
from ..autograd.transforms.higher_order import gradients
from ..autograd.trees import named_leaves
from ..recurrent import Cell, State
from ..recurrent.cell import starting_state
from ..recurrent.cell_step import weights_of
from .system import System, checked_input, flatten, require_cell, unflatten


class RTRL:
    """Runs a cell one step at a time, and gives the exact gradient without keeping any history.

    On the tape, each state that `step` returns depends directly on the cell's parameters. So
    `backward` on a loss of that state gives the same gradient as BPTT over all earlier steps.

    Args:
        cell: Any cell.
        state: The state to start from, which is a constant. By default, that of `init_hidden`.

    Attributes:
        sensitivities: For each parameter, the derivative of the state with respect to it, as
            `(batch, n, *parameter.shape)`.

    Example:
        ```python
        cell = nnrnn.GRUCell(1, 4)
        online = nnrnn.dynamics.RTRL(cell)
        for x in np.ones((10, 2, 1)):
            state = online.step(x)
            (state.h * state.h).sum().backward()  # adds to each parameter's .grad
        ```
    """

    def __init__(self, cell: Cell, state: Any = None) -> None:
        require_cell(cell)
        self.cell = cell
        self.reset(state)
        self._check_size(1)

    def reset(self, state: Any = None) -> None:
        """Forget the past, and begin new sequences.

        Args:
            state: The state to start from, which is a constant. By default, that of `init_hidden`.
        """
        _refuse_gradients(state=state)
        self._state, self._has_started = detach(state), False
        self.sensitivities: dict[Tensor, Array] = {}

    def step(self, x: Any, *, reset: Any = None, **context: Any) -> State:
        """Take one step, and return the new state.

        Args:
            x: `(batch, features)`.
            reset: `(batch,)`, true for the rows that begin a new sequence with this step.
            **context: Further values for the cell's `step`, by name.
        """
        _refuse_gradients(x=x, context=context)
        x = checked_input(self.cell, x, "batch")
        self._check_size(len(x))
        parameters = self._parameters()
        if self._has_started and not self.sensitivities.keys() >= set(parameters):
            raise RuntimeError(
                "a parameter was replaced or unfrozen in mid-sequence, so its sensitivity is not "
                "known. Call reset() first."
            )
        system = System.of(self.cell, x[:, None], self._state, context)
        before = self.sensitivities
        if not self._has_started:
            before = self._initial(system, self._state)[1]
        if reset is not None:
            system, before = self._restarted(system, before, reset)

        weights = list(weights_of(self.cell).values())
        numbers = [i for i, w in enumerate(weights) if isinstance(w, Tensor) and w.requires_grad]
        state, jacobian, by_weight = system.linearised(numbers)
        after = {}
        for p in parameters:
            old = before[p] if p in before else np.zeros((*state.shape, *p.shape), p.dtype)
            after[p] = (jacobian @ old.reshape(*state.shape, p.size)).reshape(old.shape)
        for number, direct in zip(numbers, by_weight, strict=True):
            after[weights[number]] += direct
        self._state, self.sensitivities = unflatten(state, system.layout), after
        self._has_started = True

        def backward(dstate: Array) -> list[Array]:
            return [np.tensordot(dstate, after[p], 2) for p in parameters]

        (result,) = attach("RTRL", parameters if grad_enabled.get() else (), [state], backward)
        return State(self.cell.state_sizes, unflatten(result, system.layout))

    __call__ = step

    def _parameters(self) -> list[Tensor]:
        return [p for p in self.cell.parameters() if p.requires_grad]

    def _check_size(self, batch: int) -> None:
        n = sum(int(np.prod(size)) for size in self.cell.state_sizes.values())
        count = sum(p.size for p in self._parameters())
        check_size("RTRL's sensitivity", (batch, n, count), self.cell.dtype)

    @grad_mode(True)
    def _initial(self, system: System, given: Any = None) -> tuple[Array, dict[Tensor, Array]]:
        """The starting state, and the sensitivities of any parts that `init_hidden` learns."""
        parts = starting_state(self.cell, self.cell, given, len(system.state), system.state.dtype)
        pairs = zip(parts, system.layout, strict=True)
        state = flatten([arguments.as_tensor(part).astype(like.dtype) for part, like in pairs])
        if not state.requires_grad:
            return state.data, {}
        parameters = self._parameters()
        found = {p: np.zeros((*state.shape, *p.shape), p.dtype) for p in parameters}
        for index in np.ndindex(state.shape):
            grads = gradients([(state[index], np.ones((), state.dtype))], parameters, record=False)
            for p, grad in zip(parameters, grads, strict=True):
                found[p][index] = or_zeros(grad, p.data)
        return state.data, found

    def _restarted(self, system: System, before: Any, reset: Any) -> tuple[System, Any]:
        """The system and the sensitivities, with the rows that are reset back at their start."""
        rows, state = arguments.indices("reset", reset, 2) == 1, system.state.copy()
        if rows.shape != (len(state),):
            raise ValueError(f"reset must be (batch,) = ({len(state)},), but is {rows.shape}")
        if not rows.any():
            return system, before
        start, initial = self._initial(system)
        state[rows], restarted = start[rows], {}
        for p in before.keys() | initial.keys():
            flags = rows.reshape(-1, 1, *[1] * p.ndim)
            restarted[p] = np.where(flags, initial.get(p, 0), before.get(p, 0))
        return system.at(state), restarted


def _refuse_gradients(**values: Any) -> None:
    for argument, tree in values.items():
        for name, value in named_leaves(tree, argument):
            if needs_grad(value):
                raise TypeError(
                    f"{name} needs a gradient, but RTRL gives one to the cell's parameters only. "
                    "Detach it, or move what computes it into the cell."
                )
