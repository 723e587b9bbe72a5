"""`to_onnx`: a network or layer as an ONNX graph for inference."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ... import arguments
from ...autograd import no_grad
from ...autograd.trees import map_leaves, named_leaves
from ...models import LSTMNetwork, Network, StackedLSTM
from ...nn import Embedding, LayerNorm, Linear, RMSNorm
from ...nn.module import mode
from ...recurrent import Bidirectional, Cell, Layer, Recurrent, Residual, Reverse, Stack
from ...recurrent.compose import joined, merged
from ...recurrent.layer import checked_steps
from ..layout import kind_of
from .graph import Graph
from .loops import LoopWriter, operator_for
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
    """Write what a model computes in evaluation mode, for any batch size and length.

    The graph maps `x`, `(batch, time, features)` or int64 token ids, to `y`. RNN, GRU and LSTM
    cells become ONNX's own nodes. The step of any other cell is traced, and becomes a `Scan`.

    Args:
        model: A `Network`, layer or cell.
        path: The file to write, if any.
        lengths: Give the graph a second input, `lengths`: int64, one for each sequence.
        state: Give each recurrent node inputs and outputs for its state, for streaming:
            `lstm_0_h_in`, `lstm_0_h_out` and so on, each `(directions, batch, ...)`.
        example: An input, for a model whose first weights do not show what it reads. Only its
            dtype and the shape of one step are used.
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
        raise TypeError(f"model must be a Network, layer or cell, but got {type(model).__name__}")
    options = arguments.flag("lengths", lengths), arguments.flag("state", state)
    network = model if isinstance(model, Network) else Network(model, None, "every_step")
    if kind_of(network) not in (Network, LSTMNetwork):
        raise _refusal(network)
    inputs = _possible_inputs(model) if example is None else [arguments.numbers("example", example)]
    errors = []
    with mode(network, False), no_grad():
        for x in inputs:
            checked_steps(network.body, x, None, None, None, None, context)
            writer = _Writer(model.dtype, x, *options, context or {})
            try:
                writer.network(network)
                break
            except ValueError as error:
                errors.append(error)
        else:
            raise errors[0]
    proto = writer.add.model(type(model).__name__)
    if path is not None:
        writer.add.onnx.save(proto, path, "protobuf")
    return proto


def _possible_inputs(model: Any) -> list[np.ndarray]:
    """Inputs to try: the width that the first weights read, and then its divisors.

    A `Stack` may pass its first layer several copies of the input, side by side.
    """
    for _, part in model.named_modules():
        if isinstance(part, Embedding):
            return [np.zeros((1, 1), np.int64)]
        if isinstance(part, Cell | Linear | LayerNorm | RMSNorm):
            read = part.input_size if isinstance(part, Cell | Linear) else part.size
            return [np.zeros((1, 1, width)) for width in range(read, 0, -1) if read % width == 0]
    raise ValueError(
        f"this {type(model).__name__} has no parameters that show what it reads. Pass example=."
    )


def _refusal(part: Any) -> ValueError:
    return ValueError(
        f"to_onnx cannot follow the code of {type(part).__name__}. It writes any cell or per-step "
        "function, in a Stack, Reverse, Bidirectional, Residual or Network. nnrnn.save keeps any "
        "model, and state_dict() gives its arrays."
    )


class _Writer:
    """Walks a model as its `run` methods do. Sequences are time-major, as ONNX Runtime needs."""

    def __init__(
        self, dtype: np.dtype, x: Any, lengths: bool, streaming: bool, context: Mapping[str, Any]
    ) -> None:
        self.add = add = Graph()
        self.dtype, self.mask = np.finfo(dtype).dtype, ""
        self.x = self.input("x", x, is_sequence=True)
        if lengths:
            add.input("lengths", np.int64, ["batch"])
            times = add("Range", 0, add("Gather", add("Shape", "x"), 1), 1)
            self.mask = add(
                "Less", add("Unsqueeze", times, [1, 2]), add("Unsqueeze", "lengths", [1])
            )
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
        self.wants_summary = model.readout == "final"
        y, final = self.layer(model.body, self.x, False)
        if self.wants_summary and final is None:
            raise ValueError('this body has no final summary. Use readout="last_step".')
        if model.readout in ("mean", "last_step"):
            y = map_leaves(lambda value: self.summary(value, model.readout), y)
        y = final if self.wants_summary else y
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
        """`function(part, *inputs)`, or None if an input is a summary that does not exist."""
        if any(value is None for value in inputs):
            return None
        mask = self.mask if next(named_leaves(inputs))[1].is_sequence else ""
        return traced(self.add, self.dtype, mask, part, function, *inputs)

    def masked(self, y: Value) -> str:
        if not self.mask or y.name in self.loops.raw:  # a standard node writes zeros at the padding
            return y.name
        return self.add("Where", self.mask, y.name, y.stored_dtype.type(0))

    def batch_first(self, y: Value) -> str:
        if y.name in self.loops.raw:
            by_row = self.add("Transpose", self.loops.raw[y.name], perm=[2, 0, 1, 3])
            return self.add("Reshape", by_row, [0, 0, y.size])
        return self.add("Transpose", self.masked(y), perm=[1, 0, 2])

    def summary(self, y: Value, readout: str) -> Value:
        add = self.add
        if not self.mask and readout == "mean":
            name = add("ReduceMean", y.name, axes=[0])
        elif not self.mask:
            name = add("Gather", y.name, [-1])
        elif readout == "mean":
            counts = add.cast(add("Max", add("Unsqueeze", "lengths", [1]), 1), y.stored_dtype)
            name = add("Div", add("ReduceSum", self.masked(y), [0]), counts)
        else:  # an empty row reads step -1, which is zero
            last = add("Sub", add("Unsqueeze", "lengths", [1]), 1)
            name = add("Unsqueeze", add("GatherND", self.batch_first(y), last, batch_dims=1), [0])
        return replace(y, name=name, is_sequence=False)

    def per_step(self, part: Any, x: Value | None) -> Any:
        if kind_of(part) is not Embedding or x is None or x.dtype.kind != "i" or x.shape:
            return self.traced(part, operator.call, x)
        # A traced lookup would gather each element on its own, and this gathers whole rows.
        add, ids = self.add, self.add.cast(self.masked(x) if x.is_sequence else x.name, np.int64)
        # Gather would count a negative id from the end, but refuses one past the end.
        ids = add("Where", add("Less", ids, 0), part.num_tokens, ids)
        vectors = add("Gather", part.weight.data, add("Squeeze", ids, [2]))
        return Value(vectors, (part.size,), part.weight.dtype, x.is_sequence)

    def layer(self, layer: Any, x: Value, reverse: bool) -> tuple[Any, Any]:
        """The layer's output and, if the readout wants it and it has one, its `final` summary."""
        kind = kind_of(layer)
        if kind is Recurrent:
            return self.recurrent([layer], x, "reverse" if reverse else "forward")
        if kind is Reverse:
            return self.layer(layer.layer, x, not reverse)
        if kind is Bidirectional:
            return self.bidirectional(layer, x, reverse)
        if kind is Residual:
            inner = x if layer.norm is None else self.per_step(layer.norm, x)
            y, final = self.layer(layer.layer, inner, reverse)
            if getattr(y, "shape", None) != x.shape:
                raise ValueError("the layer inside a Residual must keep the shape of its input")
            return self.traced(np.add, operator.call, y, x), final
        if kind not in (Stack, StackedLSTM):
            raise _refusal(layer)
        ys, finals = [x], [None]
        for part, sources in zip(layer.layers, layer.depends, strict=True):
            y, read = (self.joined([values[-back] for back in sources]) for values in (ys, finals))
            if not isinstance(part, Layer):
                y, final = self.per_step(part, y), self.per_step(part, read)
            else:
                y, final = self.layer(part, y, reverse)
                if not any(isinstance(inner, Recurrent) for _, inner in part.named_modules()):
                    final = self.traced(part, lambda part, h: part(h[:, None])[0][:, 0], read)
            ys.append(y)
            finals.append(final)
        return ys[-1], finals[-1]

    def joined(self, values: list[Any]) -> Any:
        if not all(value is None or isinstance(value, Value) for value in values):
            raise ValueError("only the last layer of a Stack may have several outputs")
        if len(values) == 1:
            return values[0]
        leading = 2 if values[0] and values[0].is_sequence else 1
        return self.traced(Stack, lambda _, *parts: joined(parts, leading), *values)

    def bidirectional(self, layer: Any, x: Value, reverse: bool) -> tuple[Any, Any]:
        sides = [side for side in (layer.forward_layer, layer.reverse_layer) if side is not None]
        if not sides:
            raise ValueError("this Bidirectional is empty: add() a layer to it first")
        if len(sides) == 1:
            return self.layer(sides[0], x, reverse)
        pair = [sides[0], sides[1].layer]
        operators = [operator_for(side) if kind_of(side) is Recurrent else None for side in pair]
        same_operator = operators[0] and operators[0] == operators[1]
        if same_operator and layer.merge == "concat" and not reverse:
            return self.recurrent(pair, x, "bidirectional")
        ys, finals = zip(*(self.layer(side, x, reverse) for side in sides), strict=True)
        return (
            self.traced(layer.merge, lambda merge, a, b: merged(merge, a, b, 2), *ys),
            self.traced(layer.merge, lambda merge, a, b: merged(merge, a, b, 1), *finals),
        )

    def recurrent(self, layers: list[Any], x: Value, direction: str) -> tuple[Any, Any]:
        y, final = self.loops.write(layers, x, direction)
        return y, final if self.wants_summary else None
