"""Whole models: a recurrent body, a readout and a head."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import arguments
from .autograd import Array, Tensor
from .autograd.trees import CONTAINERS, map_leaves
from .nn import Dropout, Linear, Module
from .recurrent import Bidirectional, Cell, Layer, LayerNormLSTMCell, Stack
from .recurrent.compose import as_layer
from .recurrent.layer import Steps, checked_steps, refuse_hidden_state
from .recurrent.stacks import check_dropout_between_layers

__all__ = ["LSTMNetwork", "Network", "StackedLSTM", "create_lstm_model"]

READOUTS = ("final", "last_step", "mean", "every_step")


class Network(Module):
    """A recurrent body, a choice of which of its outputs to read, and a head on those.

    Args:
        body: A layer or a cell.
        head: A module or function, such as `Linear`, or a `Stack` of those. None leaves the
            features as they are.
        readout: `"final"` reads `body.final(state)`, where every direction has seen the whole
            sequence. `"last_step"` reads the output at each row's last unmasked step, where a
            reverse layer has seen one input only. `"mean"` averages the unmasked steps.
            `"every_step"` gives `(batch, time, outputs)`, with zeros at masked steps.

    Example:
        ```python
        model = nnrnn.Network(nnrnn.GRU(2, 8), nnrnn.Linear(8, 3))
        logits = model(np.ones((4, 10, 2)), lengths=[10, 7, 4, 1])  # (4, 3)
        ```
    """

    def __init__(
        self, body: Layer | Cell, head: Callable[..., Any] | None = None, readout: str = "final"
    ) -> None:
        if readout not in READOUTS:
            raise ValueError(f"readout must be one of {READOUTS}, but got {readout!r}")
        parts = head.layers if isinstance(head, Stack) else [] if head is None else [head]
        for part in parts:
            if not callable(part) or isinstance(part, Layer | Cell | type):
                raise TypeError(
                    "head must be a module or function with no state, such as Linear(...), or a "
                    f"Stack of those, but got {type(part).__name__}. Recurrent layers go in the "
                    "body."
                )
        self.body = as_layer(body)
        self.head = head
        self.readout = readout

    def forward(self, x: Any, state: Any = None, **sequence_arguments: Any) -> Any:
        """The prediction.

        Args:
            x: `(batch, time, features)`.
            state: The body's state to start from.
            **sequence_arguments: `lengths`, `mask`, `reset`, `truncate` and `context`, as for
                a layer.
        """
        return self.with_state(x, state, **sequence_arguments)[0]

    def with_state(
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
        """The prediction and the body's final state, for carrying on with the next chunk.

        Args:
            x: `(batch, time, features)`.
            state: The body's state to start from.
            lengths: As for a layer.
            mask: As for a layer.
            reset: As for a layer.
            truncate: As for a layer.
            context: As for a layer.
        """
        x = arguments.numbers("x", x)
        steps = checked_steps(self.body, x, lengths, mask, reset, truncate, context)
        y, state = steps.call(self.body, x, state)
        refuse_hidden_state(self.body, state)
        if self.readout == "final":
            return self.decode(self.body.final(state)), state
        if self.head is not None and isinstance(y, CONTAINERS):
            raise TypeError(
                "the body has several outputs, but the head reads one. Leave the head out, or "
                "subclass nnrnn.Layer to combine them."
            )

        def read(y: Array) -> Any:
            if self.readout == "every_step":
                return steps.each(self.decode, y)
            return self.decode(_summary(y, steps, self.readout))

        return map_leaves(read, y), state

    def decode(self, features: Any) -> Any:
        """Apply the head, which may return a tuple or dict.

        Args:
            features: What the readout gives.
        """
        if not isinstance(self.head, Stack):
            y = features if self.head is None else self.head(features)
            return map_leaves(arguments.as_tensor, y)
        if self.readout == "every_step" and features.ndim > 2:
            return self.head(features)[0]
        return self.head(features[:, None])[0][:, 0]

    def init_hidden(self, batch_size: int, device: Any = None) -> Any:
        """The state that the body starts from when it is given none.

        Args:
            batch_size: The number of sequences.
            device: Accepted for code ported from PyTorch, and not used.
        """
        return self.body.init_hidden(batch_size)


class StackedLSTM(Stack):
    """A stack of `LayerNormLSTMCell` layers, with dropout in all but the last.

    Args:
        input_size: The number of features at each step.
        hidden_size: The width of each cell.
        num_layers: The number of layers.
        dropout: The probability of dropping an element of `h`. It needs two layers or more.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.input_size = arguments.size("input_size", input_size)
        self.hidden_size = arguments.size("hidden_size", hidden_size)
        self.num_layers = arguments.size("num_layers", num_layers)
        dropout = arguments.probability("dropout", dropout)
        check_dropout_between_layers(dropout, self.num_layers)
        for depth in range(num_layers):
            width = hidden_size if depth else input_size
            is_last = depth == num_layers - 1
            self.add(LayerNormLSTMCell(width, hidden_size, 0.0 if is_last else dropout))

    def forward(
        self, x: Any, state: Any = None, *, hidden_states: Any = None, **sequence_arguments: Any
    ) -> tuple[Tensor, Any]:
        """As for any layer. `hidden_states` is another name for `state`.

        Args:
            x: `(batch, time, features)`.
            state: A list with `(h, c)` for each layer.
            hidden_states: In place of `state`.
            **sequence_arguments: As for any layer.
        """
        return super().forward(x, _either(state, hidden_states), **sequence_arguments)


class LSTMNetwork(Network):
    """One `StackedLSTM`, or one for each direction, then dropout and a linear head.

    The two directions meet only at the head. In `LSTM`, they meet after every layer.

    Args:
        input_size: The number of features at each step.
        hidden_size: The width of each cell.
        num_layers: The number of layers in each direction.
        output_size: The width of the prediction.
        dropout: The probability of dropout, between layers and before the head.
        bidirectional: Add a stack that reads from the last step to the first.
        readout: As for `Network`.

    Example:
        ```python
        model = nnrnn.LSTMNetwork(2, 16, 2, 1, dropout=0.3, bidirectional=True)
        prediction = model(np.ones((3, 10, 2)))  # (3, 1)
        ```
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        output_size: int,
        dropout: float = 0.0,
        bidirectional: bool = False,
        readout: str = "final",
    ) -> None:
        self.bidirectional = arguments.flag("bidirectional", bidirectional)
        sides: list[Any] = [
            StackedLSTM(input_size, hidden_size, num_layers, dropout if num_layers != 1 else 0)
            for _ in range(1 + self.bidirectional)
        ]
        head = Linear(len(sides) * hidden_size, output_size)
        super().__init__(Bidirectional(*sides) if bidirectional else sides[0], head, readout)
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Any, state: Any = None, *, hidden_states: Any = None, **sequence_arguments: Any
    ) -> Any:
        """As for `Network`. `hidden_states` is another name for `state`.

        Args:
            x: `(batch, time, features)`.
            state: A list with `(h, c)` for each layer. A bidirectional model takes a pair
                `(forward, reverse)` of such lists, or one list for the forward side alone.
            hidden_states: In place of `state`.
            **sequence_arguments: As for any layer.
        """
        state = _either(state, hidden_states)
        if self.bidirectional and isinstance(state, list) and _holds_cell_states(state):
            state = (state, None)
        return super().forward(x, state, **sequence_arguments)

    def decode(self, features: Any) -> Any:
        return super().decode(self.dropout(features))


def _summary(y: Array, steps: Steps, readout: str) -> Array:
    """The mean of each row's unmasked outputs, or the last of them."""
    (batch, length), mask = y.shape[:2], steps.mask
    if readout == "mean" or length == 0:
        counts = np.full(batch, length) if mask is None else mask.sum(axis=1)
        divisor = np.maximum(counts, 1).reshape((batch,) + (1,) * (y.ndim - 2))
        return y.sum(axis=1) / divisor
    if mask is None:
        return y[:, -1]
    return y[np.arange(batch), length - 1 - mask[:, ::-1].argmax(axis=1)]


def _either(state: Any, hidden_states: Any) -> Any:
    if state is not None and hidden_states is not None:
        raise TypeError("pass state or hidden_states, not both")
    return hidden_states if state is None else state


def _holds_cell_states(entries: list[Any]) -> bool:
    return any(isinstance(e, tuple | list) and e and hasattr(e[0], "shape") for e in entries[:])


def create_lstm_model(config: Mapping[str, Any]) -> LSTMNetwork:
    """An `LSTMNetwork` from a dict.

    Args:
        config: The arguments of `LSTMNetwork`. A missing or unknown key is an error.
    """
    known = inspect.signature(LSTMNetwork).parameters
    problems = [
        f"unknown key {key!r}"
        + "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(key, known, 1))
        for key in map(str, config)
        if key not in known
    ]
    required = [name for name, parameter in known.items() if parameter.default is parameter.empty]
    problems += [f"missing key {name!r}" for name in required if name not in config]
    if problems:
        raise ValueError(f"the config has: {'; '.join(problems)}. Its keys are {list(known)}.")
    return LSTMNetwork(**config)
