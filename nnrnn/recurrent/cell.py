"""`Cell`: one step of a recurrence, written once in plain NumPy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, Tensor, data_of
from ..autograd.modes import complex_step, grad_enabled, jit_trace
from ..autograd.trees import leaves, map_leaves, named_leaves, walk
from ..loop.function import as_arrays
from ..loop.run import Options, run_loop
from ..loop.step import Flags, Inputs, in_precision
from ..nn import Module, Parameter
from ..seeding import generator
from .cell_step import CellStep, take_step, weights_of
from .state import State, checked_parts, part_shape


class Saved(SimpleNamespace):
    """What `step` keeps for `step_backward`, for `record` and for `outputs`: anything, by name."""


class Cell(Module):
    """The base of all cells. A subclass needs only its parameters and `step`.

    `step` must follow four rules: rows are independent, no `if` on a value, no in-place
    writes to shared arrays, no random numbers. A layer checks them before it runs the cell.

    Args:
        input_size: The number of features at each step.
        state_sizes: The name of each part of the state, with its width or the shape of one row.
            The first part is the output.

    Example:
        ```python
        class Leaky(nnrnn.Cell):
            def __init__(self, size):
                super().__init__(size, {"h": size})
                self.rate = nnrnn.Parameter(np.zeros(size))

            def step(self, x, state):
                (h,) = state
                return (h + nnrnn.sigmoid(self.rate) * (x - h),), nnrnn.Saved()


        y, state = nnrnn.Recurrent(Leaky(3))(np.ones((2, 5, 3)))
        ```
    """

    #: Names for the equal blocks of the weights' first axis, for reports: `("i", "f", "g", "o")`.
    gates: tuple[str, ...] = ()

    #: Optional: `step_backward(self, saved, dstate) -> (dx, dstate_prev, {name: gradient})`.
    #: Without it, or if a subclass overrides `step` alone, the backward pass comes from the tape.
    step_backward: Any = None

    def __init__(self, input_size: int, state_sizes: Mapping[str, int | tuple[int, ...]]) -> None:
        self.input_size = arguments.size("input_size", input_size)
        if not isinstance(state_sizes, Mapping) or not state_sizes:
            raise ValueError(
                'state_sizes must be a dict of at least one part, such as {"h": hidden_size}, '
                f"but got {state_sizes!r}"
            )
        self.state_sizes: dict[str, Any] = {
            name: arguments.shape(f"the size of {name}", size) for name, size in state_sizes.items()
        }

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the real parameters, also inside `step`, where they are plain arrays."""
        found = [value for _, value in walk(self) if not isinstance(value, Module)]
        return _dtype_of(found, np.dtype(np.float32))

    @property
    def output_size(self) -> int:
        """The width of the first part of the state: the size of its last axis."""
        return (1, *part_shape(next(iter(self.state_sizes.values()))))[-1]

    @property
    def context_names(self) -> tuple[str, ...]:
        """The arguments that `step` has after `x` and `state`, which a layer's context can fill."""
        names: list[str] = []
        for step in (vars(owner)["step"] for owner in type(self).__mro__ if "step" in vars(owner)):
            own, passes_on = _keywords_of(step)
            names += own
            if not passes_on:
                break
        return tuple(dict.fromkeys(names))

    def project(self, x: Array) -> Array:
        """Optional: the input product, which the NumPy engine computes for all steps at once.

        Args:
            x: The inputs of any number of steps, as `(rows, features)`.
        """
        return x

    def step(self, x: Array, state: tuple[Array, ...], *_: Any, **more: Any) -> tuple[Any, Any]:
        """Return `(new state, Saved(...))`, with the state as a tuple.

        Inside a layer, `self` is a copy of the cell that has plain arrays as its parameters.

        Args:
            x: One step's projected input.
            state: The old state's parts, which also have their names, as in `state.h`.
            **more: This step's noise, and the values of the layer's context that `step` names.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(self, x, state)")

    def noise(self, rng: np.random.Generator, steps: int, batch: int) -> dict[str, Array]:
        """Optional: `(steps, batch, ...)` random arrays, whose slices reach `step` by name.

        Args:
            rng: The generator to draw from.
            steps: The number of steps in this call of the layer.
            batch: The number of sequences.
        """
        return {}

    def init_hidden(self, batch_size: int, device: Any = None) -> State:
        """The state that a sequence starts from, also after a reset. By default, zeros.

        Args:
            batch_size: The number of sequences.
            device: Accepted for code ported from PyTorch, and not used.
        """
        return State(
            self.state_sizes, map(Tensor, checked_parts(self, None, batch_size, self.dtype))
        )

    def forward(self, x: Any, state: Any = None, **context: Any) -> State:
        """Take one step, and return the new state.

        The step goes on the tape op by op, so it may break the rules of `step`. Under `no_grad`,
        a compiled cell runs its native code.

        Args:
            x: `(batch, features)`.
            state: The old state. By default, that of `init_hidden`.
            **context: Further values for `step`, by name.
        """
        x = arguments.numbers("x", x)
        if arguments.in_per_step_function.get():
            raise arguments.hidden_recurrence(type(self).__name__)
        is_native = self.compiled and (isinstance(data_of(x), np.ndarray) or jit_trace.get())
        if is_native and not grad_enabled.get() and x.shape[1:] == (self.input_size,):
            flags, first = Flags(len(x), 1), tuple(self.state_sizes)[:1]
            step, inputs = as_loop(self, data_of(x)[:, None], state, flags, self, first, context)
            return State(step.parts, run_loop(step.as_step(), inputs, flags, Options(True))[1])
        trained = bool(self.parameters())  # not so inside the step of another cell
        dtype = self.dtype if trained else np.result_type(x.dtype, np.float32)
        x = arguments.features(self, x, self.input_size, _input_dtype(self, x, dtype))
        if x.ndim != 2:
            raise ValueError(
                f"a cell takes one step, of shape (batch, features), but x has shape {x.shape}. "
                "For whole sequences, use Recurrent(cell)."
            )
        parts = starting_state(self, self, state, len(x), dtype)
        noise = {name: values[:, 0] for name, values in _draw_noise(self, 1, len(x), dtype).items()}
        new_state, _ = take_step(self, self.project(x), parts, noise | context)
        return State(
            self.state_sizes, map(arguments.as_tensor, new_state) if trained else new_state
        )


@functools.lru_cache(maxsize=256)
def _keywords_of(step: Any) -> tuple[list[str], bool]:
    """The arguments that a `step` method names after its first three, and whether it takes more."""
    further = list(inspect.signature(step).parameters.values())[3:]
    names = [p.name for p in further if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return names, any(p.kind == p.VAR_KEYWORD for p in further)


def _input_dtype(cell: Cell, x: Array, dtype: np.dtype) -> np.dtype:
    """The dtype to give `x`. Only a cell with complex parameters takes a complex input."""
    if x.dtype.kind == "c" and (
        complex_step.get() or any(p.dtype.kind == "c" for p in cell.parameters())
    ):
        return np.promote_types(dtype, np.complex64)
    return dtype


def _dtype_of(weights: Iterable[Array], default: np.dtype) -> np.dtype:
    """The dtype of the first real parameter or, failing that, of any other float weight."""
    floats = [(isinstance(w, Parameter), d) for w in weights if (d := w.dtype).kind in "fc"]
    return max(floats, key=lambda f: (f[0], f[1].kind == "f"), default=(False, default))[1]


def starting_state(cell: Cell, starter: Any, state: Any, batch: int, dtype: np.dtype) -> list[Any]:
    """The checked parts of `state`, with those of `starter.init_hidden` for any that are None."""
    if getattr(starter.init_hidden, "__func__", None) is Cell.init_hidden:  # which gives zeros
        return checked_parts(cell, state, batch, dtype)
    if state is None:
        return checked_parts(cell, starter.init_hidden(batch), batch, dtype)
    parts = checked_parts(cell, state, batch, dtype)
    if any(part is None for part in state):
        defaults = starting_state(cell, starter, None, batch, dtype)
        parts = [d if s is None else p for s, p, d in zip(state, parts, defaults, strict=True)]
    return parts


def as_loop(
    cell: Cell,
    x: Array,
    state: Any,
    flags: Flags,
    starter: Any,
    outputs: tuple[str, ...],
    context: Mapping[str, Any],
) -> tuple[CellStep, Inputs]:
    """A cell's step and all that it reads, with its noise, and with all floats in its precision.

    `starter.init_hidden` gives the state that a sequence starts from.
    """
    batch, weights = flags.batch, weights_of(cell)
    dtype = _dtype_of(weights.values(), np.promote_types(x.dtype, np.float32))
    precision = np.finfo(dtype).dtype
    x = arguments.cast("x", x, _input_dtype(cell, x, precision))
    parts = starting_state(cell, starter, state, batch, precision)
    start = () if flags.reset is None else starting_state(cell, starter, None, batch, precision)
    noise = _draw_noise(cell, flags.length, batch, precision)
    context = _checked_context(context, noise, batch, precision) if context else {}
    shared = tuple([in_precision(weight, precision) for weight in weights.values()])
    inputs = Inputs(
        (x, *noise.values()), tuple(parts), tuple(leaves(context)), tuple(start), shared
    )
    return CellStep(cell, weights, outputs, noise, context), inputs


def _checked_context(
    context: Mapping[str, Any], noise: Any, batch: int, precision: np.dtype
) -> Any:
    if both := context.keys() & noise.keys():
        raise ValueError(f"{min(both)!r} is both in the context and in the cell's noise")
    context = as_arrays("context", dict(context))
    for name, value in named_leaves(context, "context"):
        if value.shape[:1] != (batch,):
            raise ValueError(
                f"{name} must be (batch, ...) for a batch of {batch}, but has shape {value.shape}"
            )
    return map_leaves(lambda value: in_precision(value, precision), context)


def _draw_noise(cell: Cell, steps: int, batch: int, dtype: np.dtype) -> dict[str, Array]:
    """The cell's noise for one sequence, batch-first like everything else."""
    noise = {}
    for name, values in (cell.noise(generator(), steps, batch) or {}).items():
        if np.shape(values)[:2] != (steps, batch):
            raise ValueError(
                f"{type(cell).__name__}.noise returned {name} with shape {np.shape(values)}, "
                f"expected (steps, batch, ...) = ({steps}, {batch}, ...)"
            )
        noise[name] = in_precision(values, np.finfo(dtype).dtype).swapaxes(0, 1)
    return noise
