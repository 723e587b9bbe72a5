"""`Recurrent`: a cell run over whole sequences, as one node on the tape."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from .. import arguments
from ..autograd import Array, Tensor, broadcast_to
from ..loop.run import Options, run_loop
from ..loop.step import Engine
from ..nn import Parameter
from .cell import Cell, as_loop, starting_state
from .cell_step import CellStep
from .layer import Layer, Steps
from .state import State, part_shape

#: Set by `record`: gives an engine that watches the layer, or None if it is not being recorded.
watcher: ContextVar[Callable[["Recurrent", CellStep], Engine | None] | None] = ContextVar(
    "watcher", default=None
)


class Recurrent(Layer):
    """Run a cell over each sequence, from the first step to the last.

    Args:
        cell: The cell.
        outputs: The names of any parts of the state, or of values in the step's `Saved`. The
            output is then a tuple of those. By default it is the first part of the state.
        learn_initial_state: Train the state that each sequence starts from.
        recompute: Save memory on long sequences. Keep only the state at every so many steps,
            and recompute each such segment during the backward pass.

    Example:
        ```python
        layer = nnrnn.Recurrent(nnrnn.LSTMCell(3, 8), outputs=("h", "f"))
        (h, forget_gate), state = layer(np.ones((2, 5, 3)))
        ```
    """

    outputs: tuple[str, ...] | None = None

    def __init__(
        self,
        cell: Cell,
        *,
        outputs: Sequence[str] | None = None,
        learn_initial_state: bool = False,
        recompute: int | None = None,
    ) -> None:
        if not isinstance(cell, Cell):
            raise TypeError(f"Recurrent needs a Cell, but got {type(cell).__name__}")
        if not hasattr(cell, "state_sizes"):
            raise TypeError(
                f"{type(cell).__name__}.__init__ must call "
                'super().__init__(input_size, {"h": hidden_size})'
            )
        self.cell = cell
        self.recompute = None if recompute is None else arguments.size("recompute", recompute)
        self.learn_initial_state = arguments.flag("learn_initial_state", learn_initial_state)
        if outputs is not None:
            names = isinstance(outputs, tuple | list) and all(isinstance(n, str) for n in outputs)
            if not (names and outputs):
                raise TypeError(
                    f'outputs must be a tuple of names, such as ("h", "c"), but got {outputs!r}'
                )
            self.outputs = tuple(outputs)
        self.initial_state: dict[str, Parameter] = {}
        if learn_initial_state:
            parts = starting_state(cell, cell, None, 1, cell.dtype)
            for name, part in zip(cell.state_sizes, parts, strict=True):
                self.initial_state[name] = Parameter(part[0], dtype=part.dtype)

    def expected_shapes(self) -> dict[str, Any]:
        sizes = self.cell.state_sizes if self.initial_state else {}
        return {"initial_state": {name: part_shape(size) for name, size in sizes.items()}}

    def init_hidden(self, batch_size: int, device: Any = None) -> State:
        if not self.initial_state:
            return self.cell.init_hidden(batch_size)
        parts = (broadcast_to(p, (batch_size, *p.shape)) for p in self.initial_state.values())
        return State(self.initial_state, parts)

    def final(self, state: Any) -> Tensor:
        if not isinstance(state, tuple | list):
            raise TypeError("final() needs the state that the layer returned: y, state = layer(x)")
        return arguments.as_tensor(state[0])

    def run(self, x: Array, state: Any, steps: Steps) -> tuple[Any, State]:
        cell, shape = self.cell, x.shape
        if len(shape) != 3 or shape[2] != cell.input_size:
            hint = (
                " For one feature, use x[..., None]; for one sequence, x[None]; for token ids, "
                "an Embedding first."
            )
            raise ValueError(
                f"x must be (batch, time, features) with {cell.input_size} features, but has "
                f"shape {shape}.{hint if x.ndim == 2 else ''}"
            )
        context = steps.context or {}
        if context:
            context = {name: context[name] for name in cell.context_names if name in context}
        has_own_start = self.initial_state or type(self).init_hidden is not Recurrent.init_hidden
        starter = self if has_own_start else cell  # whose `init_hidden` gives the first state
        flags = steps.flags(batch=shape[0], length=shape[1])
        names = tuple(dict.fromkeys(self.outputs or [*cell.state_sizes][:1]))  # by default, ("h",)
        step, inputs = as_loop(cell, x, state, flags, starter, names, context)
        watch = watcher.get()
        options = Options(cell.compiled, self.recompute, watch and watch(self, step))

        y, final = run_loop(step.as_step(), inputs, flags, options)

        outputs = tuple([y[names.index(name)] for name in self.outputs]) if self.outputs else y[0]
        return outputs, State(step.parts, final)
