"""`Layer`: the base of everything that runs over whole sequences, and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .. import arguments
from ..autograd import Array, Tensor, data_of, where
from ..autograd.trees import leaves, map_leaves, members
from ..loop.controls import Controls
from ..nn import Module
from ..trace.tracer import Tracer

#: The `Reverse` layers around the running call, outermost first. `record` reads the direction here.
reversals: ContextVar[tuple[Layer, ...]] = ContextVar("reversals", default=())


@dataclass
class Steps(Controls):
    """The checked sequence arguments and the context, which a layer hands on to its parts.

    Attributes:
        mask: `(batch, time)` booleans, false at the steps to skip, or None if there are none.
        reset: `(batch, time)` booleans, true where a new sequence starts, or None.
        truncate: The number of steps after which the gradient is cut, or None.
        context: The values for each row that are constant over time, by name, or None.
    """

    context: Mapping[str, Any] | None = None

    def call(self, layer: Layer, x: Array, state: Any) -> tuple[Any, Any]:
        """Run `layer` on `x` from `state` with these arguments, and return `(y, state)`."""
        flags, kind = self.reset if self.mask is None else self.mask, type(layer)
        inherits_call = kind.forward is Layer.forward and kind.__call__ is Module.__call__
        if inherits_call and (flags is None or flags.shape == x.shape[:2]):
            return layer.run(x, state, self)  # the arguments need no second check
        keywords = {"mask": self.mask, "reset": self.reset, "truncate": self.truncate}
        if self.context and (names := _context_names(layer, set()) & self.context.keys()):
            keywords["context"] = {name: self.context[name] for name in names}
        return layer(x, state, **keywords)  # type: ignore[no-any-return]

    def flipped(self) -> Self:
        """The same sequences, read from the other end."""
        return self if self.mask is None and self.reset is None else super().flipped()

    def zero_padding(self, x: Any) -> Any:
        """`x`, or each of several outputs, with zeros at the masked steps, whatever was there."""
        if (mask := self.mask) is None:
            return x
        return map_leaves(lambda part: _filled(part, mask, 0), x)

    def each(self, function: Callable[[Array], Any], x: Array) -> Any:
        """Apply a per-step `function` to `x`, and zero the padding of the result.

        In place of the padding, the function gets copies of a real step. Zeros would not do: their
        log would put NaN in its gradient.
        """
        if (mask := self.mask) is not None:
            x = _filled(x, mask, _real_step(data_of(x), mask))
        return self.zero_padding(per_step(function, x))


class Layer(Module):
    """A module that runs over whole sequences and carries a state.

    A subclass defines `run`. `layer(x, ...)` checks the sequence arguments and passes them to it.

    Attributes:
        context_names: The names that a subclass reads from `steps.context` itself.

    Example:
        ```python
        class Gated(nnrnn.Layer):
            def __init__(self, size):
                self.inner, self.gate = nnrnn.GRU(size, size), nnrnn.Linear(size, size)

            def run(self, x, state, steps):
                x = steps.zero_padding(x)
                y, state = steps.call(self.inner, x, state)
                return y * nnrnn.sigmoid(self.gate(x)), state


        y, state = Gated(3)(np.ones((2, 5, 3)), lengths=[5, 2])
        ```
    """

    context_names: Collection[str] = ()

    def forward(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        truncate: int | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> tuple[Any, Any]:
        """Run over a batch of sequences.

        Args:
            x: `(batch, time, features)`.
            state: The state to start from, as an earlier call returned it. By default, that of
                `init_hidden`.
            lengths: The number of real steps in each row; the rest is padding.
            mask: In place of `lengths`: `(batch, time)`, false at the steps to skip. A skipped
                step outputs zero and keeps the state, whatever its input and `reset` flag.
            reset: `(batch, time)`, true where a new sequence starts from the initial state.
            truncate: Cut the gradient every so many steps, counted back from each row's last.
            context: A dict of `(batch, ...)` values that are constant over time. Each reaches,
                by keyword, every cell's `step` that has an argument of its name.

        Returns:
            The output `(batch, time, width)`, in the data's order, and the final state.
        """
        x = arguments.numbers("x", x)
        result = self.run(x, state, checked_steps(self, x, lengths, mask, reset, truncate, context))
        refuse_hidden_state(self, result[1])
        return result

    def run(self, x: Array, state: Any, steps: Steps) -> tuple[Any, Any]:
        """Return `(y, final state)`.

        Args:
            x: `(batch, time, ...)`. Its masked steps may hold anything.
            state: The state to start from, or None for the initial one.
            steps: The checked sequence arguments.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run() or forward()")

    def init_hidden(self, batch_size: int, device: Any = None) -> Any:
        """The state that a call starts from when it is given none.

        Args:
            batch_size: The number of sequences.
            device: Accepted for code ported from PyTorch, and not used.
        """
        raise NotImplementedError(f"{type(self).__name__} must define init_hidden()")

    def final(self, state: Any) -> Tensor:
        """The `(batch, width)` summary of whole sequences.

        Args:
            state: The state in which the sequences ended.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define final() to summarise a sequence by its state. "
            'A Network with readout="last_step" or "mean" does not need it.'
        )


def checked_steps(
    layer: Layer, x: Array, lengths: Any, mask: Any, reset: Any, truncate: Any, context: Any
) -> Steps:
    """Check the arguments of a call of `layer` on `x`."""
    steps = Steps.of(x, lengths, mask, reset, truncate)
    if context is not None:
        if not isinstance(context, Mapping):
            raise TypeError(
                'context must be a dict of (batch, ...) values, such as {"keys": keys}, '
                f"but got a {type(context).__name__}"
            )
        known = _context_names(layer, set())
        if unknown := [name for name in context if name not in known]:
            raise ValueError(
                f"context has {unknown[0]!r}, but no step in this {type(layer).__name__} has an "
                f"argument of that name. The names that its steps take are {sorted(known)}."
            )
        steps.context = context or None
    return steps


def _context_names(part: Any, seen: set[int]) -> set[str]:
    """The names that `part`, and the layers and cells inside it, read from the context."""
    seen.add(id(part))
    names = set(getattr(part, "context_names", ()))
    if isinstance(part, Layer) or not hasattr(part, "context_names"):  # a cell speaks for its parts
        for _, member in members(part):
            if members(member) and id(member) not in seen:
                names |= _context_names(member, seen)
    return names


@arguments.on_values
def _real_step(x: Array, mask: Array) -> Array:
    """The first unmasked step. In a trace, where rows cannot mix, each row has its own."""
    if not (isinstance(x, Tracer) or isinstance(mask, Tracer)):
        return x[tuple(np.argwhere(mask)[0])] if mask.any() else np.zeros_like(x, shape=x.shape[2:])
    is_first = mask & (np.cumsum(mask, axis=1) == 1)
    return _filled(x, is_first, 0).sum(axis=1, keepdims=True).astype(x.dtype)


def _filled(x: Array, mask: Array, padding: Any) -> Array:
    """`x` with `padding` at the steps where `mask` is false."""
    return where(mask.reshape(mask.shape + (1,) * (x.ndim - 2)), x, padding)


def per_step(function: Callable[..., Any], *inputs: Array) -> Any:
    """Call a function that should treat each step on its own, on `(batch, time, ...)` inputs."""
    token = arguments.in_per_step_function.set(True)
    try:
        return function(*inputs)
    finally:
        arguments.in_per_step_function.reset(token)


def refuse_hidden_state(layer: Layer, state: Any) -> None:
    """Refuse a layer with a state inside a per-step function, whichever axis it ran along."""
    if arguments.in_per_step_function.get() and leaves(state):
        raise arguments.hidden_recurrence(type(layer).__name__)
