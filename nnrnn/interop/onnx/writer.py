"""`to_onnx`: a network or layer as an ONNX graph for inference."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ... import arguments
from ...autograd import no_grad
from ...autograd.trees import leaves, map_leaves, named_leaves
from ...models import LSTMNetwork, Network, StackedLSTM
from ...nn import Embedding, LayerNorm, Linear, RMSNorm
from ...nn.module import mode
from ...recurrent import Bidirectional, Cell, Layer, Recurrent, Residual, Reverse, Stack
from ...recurrent.compose import joined, merged
from ...recurrent.layer import checked_steps
from ..layout import kind_of, refusal
from .graph import Graph
from .loops import LoopWriter, share_a_node
from .values import Value, traced


def to_onnx(
    model: Any,
    path: Any = None,
    *,
    lengths: bool = True,
    state: bool = False,
    example: Any = None,
    context: Mapping[str, Any] | None = None,
) -> Any:
    """Write what a model computes in evaluation mode, for one or more sequences and steps.

    The graph maps `x`, `(batch, time, features)` or int64 token ids, to `y`. RNN, GRU and LSTM
    cells become ONNX's own nodes. The step of any other cell is traced, and becomes a `Scan`.

    Args:
        model: A `Network`, layer or cell.
        path: The file to write, if any.
        lengths: Give the graph a second input, `lengths`: int64, one for each sequence.
        state: Give each recurrent node inputs and outputs for its state, for streaming:
            `lstm_0_h_in`, `lstm_0_h_out` and so on, each `(directions, batch, ...)`.
        example: An input, of which only the dtype and the shape of one step are used. By default,
            the input is what the model's first weights read.
        context: An example of the model's context. Each value becomes an input, `context_name`.

    Returns:
        The `onnx.ModelProto`.

    Raises:
        ValueError: Naming the part that cannot be written.

    Example:
        ```python
        model = nnrnn.LSTMNetwork(3, 8, 2, 1, bidirectional=True)
        nnrnn.to_onnx(model, "model.onnx")
        ```
    """
    if not isinstance(model, Network | Layer | Cell):
        raise TypeError(f"to_onnx takes a Network, layer or cell, but got {type(model).__name__}")
    options = arguments.flag("lengths", lengths), arguments.flag("state", state)
    network = model if isinstance(model, Network) else Network(model, None, "every_step")
    x = _read_by_first_weights(model) if example is None else arguments.numbers("example", example)
    note = f"If a step of its input does not have the shape {x.shape[2:]}, pass example=."
    with refusal("to_onnx cannot write the model", note), mode(network, False), no_grad():
        checked_steps(network.body, x, None, None, None, None, context)
        writer = _Writer(model.dtype, x, *options, context or {})
        writer.network(network)
        proto = writer.add.model(type(model).__name__)
    if path is not None:
        writer.add.onnx.save(proto, path, "protobuf")
    return proto


def _read_by_first_weights(model: Any) -> np.ndarray:
    """An array with the dtype and the shape of one step that the model's first weights read."""
    for _, part in model.named_modules():
        if isinstance(part, Embedding):
            return np.empty((0, 0), np.int64)
        if isinstance(part, Cell | Linear):
            return np.empty((0, 0, part.input_size))
        if isinstance(part, LayerNorm | RMSNorm):
            return np.empty((0, 0, part.size))
    raise ValueError(
        f"to_onnx needs example=, an input, since this {type(model).__name__} has no parameters "
        "that show what it reads"
    )


def _refusal(part: Any) -> ValueError:
    return ValueError(
        f"{type(part).__name__} has code of its own. Any cell or per-step function is written, "
        "in a plain Stack, Reverse, Bidirectional, Residual or Network."
    )


class _Writer:
    """Walks a model as its `run` methods do. Sequences are time-major, as ONNX Runtime needs."""

    def __init__(
        self, dtype: np.dtype, x: Any, lengths: bool, streaming: bool, context: Mapping[str, Any]
    ) -> None:
        self.add = add = Graph()
        self.dtype, self.mask = np.finfo(dtype).dtype, ""
        self.x = self.input("x", x, is_sequence=True)
        self.lengths = add("Expand", add("Shape", "x", start=1, end=2), add("Shape", "x", end=1))
        if lengths:
            self.lengths = add.input("lengths", np.int64, ["batch"])
            times = add("Range", 0, add("Gather", add("Shape", "x"), 1), 1)
            column = add("Unsqueeze", times, [1, 2])
            self.mask = add("Less", column, add("Unsqueeze", "lengths", [1]))
        self.loops = LoopWriter(add, self.dtype, self.mask, streaming)
        for name, value in context.items():
            self.loops.context[name] = self.input(f"context_{name}", arguments.numbers(name, value))

    def input(self, name: str, example: Any, is_sequence: bool = False) -> Value:
        add, axes = self.add, ["batch", "time"] if is_sequence else ["batch"]
        floats = {"f": self.dtype, "c": np.promote_types(self.dtype, np.complex64)}
        dtype = floats.get(example.dtype.kind, example.dtype)
        value = Value(name, example.shape[len(axes) :], dtype, is_sequence)
        add.input(name, value.stored_dtype, [*axes, *value.stored_shape])
        if not is_sequence:
            return replace(value, name=value.flattened(add, add("Unsqueeze", name, [0])))
        return replace(value, name=add("Transpose", value.flattened(add, name), perm=[1, 0, 2]))

    def network(self, model: Network) -> None:
        add = self.add
        if kind_of(model) not in (Network, LSTMNetwork):
            raise _refusal(model)
        y, state = self.layer(model.body, self.x, False)
        if model.readout == "final":
            if not leaves(state):
                raise ValueError('its body has no final summary. Use readout="last_step".')
            y = self.traced(model.body, type(model.body).final, state)
        elif model.readout != "every_step":
            y = map_leaves(lambda value: self.summary(value, model.readout), y)
        if model.head is not None:
            y = self.traced(model, type(model).decode, y)
        for path, value in named_leaves(y):
            if value.is_sequence:
                name, axes = value.unflattened(add, self.batch_first(value)), ["batch", "time"]
            else:
                name, axes = add("Squeeze", value.unflattened(add, value.name), [0]), ["batch"]
            label = "_".join(["y", *re.findall(r"\w+", path)])
            add.output(name, label, value.stored_dtype, [*axes, *value.stored_shape])
        for label, shape, value in self.loops.final_states:
            add.output(value.unflattened(add, value.name), label, value.stored_dtype, shape)

    def traced(self, part: Any, function: Callable[..., Any], *inputs: Any) -> Any:
        """The result of `function(part, *inputs)`."""
        mask = self.mask if leaves(inputs)[0].is_sequence else ""
        return traced(self.add, self.dtype, mask, part, function, *inputs)

    def batch_first(self, y: Value) -> str:
        return self.add("Transpose", self.loops.masked(y), perm=[1, 0, 2])

    def summary(self, y: Value, readout: str) -> Value:
        add, lengths = self.add, self.add("Unsqueeze", self.lengths, [1])
        if readout == "last_step":  # an empty row reads step -1, which is zero
            last = add("GatherND", self.batch_first(y), add("Sub", lengths, 1), batch_dims=1)
            return Value(add("Unsqueeze", last, [0]), y.shape, y.dtype)
        y = self.traced(np.multiply, lambda _, y: 1.0 * y, y)  # a mean of integers is a float
        counts = add.cast(add("Max", lengths, 1), y.stored_dtype)
        mean = add("Div", add("ReduceSum", self.loops.masked(y), [0]), counts)
        return Value(mean, y.shape, y.dtype)

    def layer(self, layer: Any, x: Value, reverse: bool) -> tuple[Any, Any]:
        """The layer's output and its final state."""
        kind = kind_of(layer)
        if kind is Recurrent:
            y, (state,) = self.loops.write([layer], x, "reverse" if reverse else "forward")
            return y, state
        if kind is Reverse:
            return self.layer(layer.layer, x, not reverse)
        if kind is Bidirectional:
            return self.bidirectional(layer, x, reverse)
        if kind is Residual:
            inner = x if layer.norm is None else self.traced(layer.norm, operator.call, x)
            y, state = self.layer(layer.layer, inner, reverse)
            if not isinstance(y, Value) or y.shape != x.shape:
                raise ValueError("the layer inside a Residual must keep the shape of its input")
            return self.traced(np.add, operator.call, y, x), state
        if kind in (Stack, StackedLSTM):
            return self.stack(layer, x, reverse)
        raise _refusal(layer)

    def stack(self, stack: Any, x: Value, reverse: bool) -> tuple[Any, list[Any]]:
        outputs, states = [x], []
        for part, sources in zip(stack.layers, stack.depends, strict=True):
            if not isinstance(outputs[-1], Value):
                raise ValueError("only the last layer of a Stack may have several outputs")
            y = self.traced(Stack, lambda _, ys: joined(ys, 2), [outputs[-n] for n in sources])
            if isinstance(part, Layer):
                y, state = self.layer(part, y, reverse)
                states.append(state)
            else:
                y = self.traced(part, operator.call, y)
            outputs.append(y)
        return outputs[-1], states

    def bidirectional(self, layer: Any, x: Value, reverse: bool) -> tuple[Any, Any]:
        sides = layer.forward_layer, layer.reverse_layer
        if sides == (None, None):
            raise ValueError("a Bidirectional is empty: add() a layer to it first")
        pair = sides[0], sides[1] and sides[1].layer
        if layer.merge == "concat" and not reverse and share_a_node(pair):
            return self.loops.write(pair, x, "bidirectional")
        results = [(None, None) if side is None else self.layer(side, x, reverse) for side in sides]
        ys, states = zip(*results, strict=True)
        return self.traced(layer.merge, lambda merge, a, b: merged(merge, a, b, 2), *ys), states
