"""A `Recurrent` layer in ONNX: an RNN, LSTM or GRU node if one fits, and otherwise a `Scan`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...autograd.trees import leaves, unflatten
from ...nn import seeded
from ...recurrent import GRUCell, LSTMCell, PeepholeLSTMCell, RNNCell, VariationalDropout
from ..layout import ONNX_GATES, arrays_of, initial_state, kind_of, reordered
from .graph import Graph
from .step import check_step, take_step
from .values import Value, stored, traced

_CELLS = {RNNCell: "RNN", LSTMCell: "LSTM", PeepholeLSTMCell: "LSTM", GRUCell: "GRU"}


class Operator(NamedTuple):
    """One direction of a recurrent node. Two that are equal can share a bidirectional node."""

    op: str
    attributes: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]


def _inner_cell(layer: Any) -> Any:
    cell = layer.cell
    while kind_of(cell) is VariationalDropout:  # which does nothing in evaluation mode
        cell = cell.cell
    return cell


def operator_for(layer: Any) -> Operator | None:
    """The standard operator that computes a `Recurrent` layer, if there is one."""
    cell = _inner_cell(layer)
    if (op := _CELLS.get(kind_of(cell))) is None or layer.outputs:
        return None
    attributes = {"hidden_size": cell.hidden_size}
    if op == "GRU":
        attributes["linear_before_reset"] = int(cell.reset_after)
    if op == "RNN":
        attributes["activations"] = (cell.nonlinearity.title(),)
    return Operator(op, attributes, {name: p.shape for name, p in cell.named_parameters()})


def _weights(op: str, cell: Any) -> dict[str, np.ndarray]:
    """The cell's parameters as the inputs of its operator."""
    arrays = arrays_of(cell)
    weights = {
        role: np.concatenate([reordered(arrays[n], cell.gates, ONNX_GATES[op]) for n in names])
        for role, *names in [("W", "weight_ih"), ("R", "weight_hh"), ("B", "bias_ih", "bias_hh")]
        if names[0] in arrays
    }
    if "peephole_i" in arrays:
        weights["P"] = np.concatenate([arrays[f"peephole_{gate}"] for gate in "iof"])
    return weights


class LoopWriter:
    """Writes the recurrent nodes of one model.

    Attributes:
        mask: The name of the `(time, batch, 1)` mask, or "" if the graph takes no lengths.
        context: The graph's inputs that are constant over time, by name.
        final_states: The name, shape and value of each output that streaming adds.
        raw: For the output of each loop, its result as `(time, directions, batch, width)`.
    """

    def __init__(self, add: Graph, dtype: np.dtype, mask: str, streaming: bool) -> None:
        self.add, self.dtype, self.mask, self.streaming = add, dtype, mask, streaming
        self.context: dict[str, Value] = {}
        self.final_states: list[tuple[str, list[Any], Value]] = []
        self.raw: dict[str, str] = {}
        self._count = 0

    def write(self, layers: Sequence[Any], x: Value, direction: str) -> tuple[Any, Value]:
        """The output and the final `h` of one layer, or of two that share an operator."""
        for layer in layers:
            if x.shape != (size := layer.cell.input_size,):
                raise ValueError(
                    f"{type(layer.cell).__name__} reads {size} features, not {x.shape}"
                )
        if x.dtype.kind == "c" and all(p.dtype.kind != "c" for p in layers[0].parameters()):
            raise ValueError(f"{type(layers[0].cell).__name__} is real, but its input is complex")
        if x.dtype.kind != "c" and x.dtype != self.dtype:
            x = replace(x, name=self.add.cast(x.name, self.dtype), dtype=self.dtype)
        operator = operator_for(layers[0])
        name = f"{operator.op.lower() if operator else 'scan'}_{self._count}"
        self._count += 1

        each = [initial_state(layer) for layer in layers]
        initial = {part: np.stack([state[part] for state in each]) for part in each[0]}
        starts = {part: self._start(f"{name}_{part}_in", rows) for part, rows in initial.items()}
        if operator:
            zeros = not (self.streaming or any(rows.any() for rows in initial.values()))
            y, ends = self._native(name, operator, layers, x, {} if zeros else starts, direction)
        else:
            y, ends = self._scan(name, layers[0], x, starts, direction)
        finals = [
            replace(start, name=end) for start, end in zip(starts.values(), ends, strict=True)
        ]
        for part, final in zip(starts, finals, strict=True):
            if self.streaming:
                shape = [len(layers), "batch", *final.stored_shape]
                self.final_states.append((f"{name}_{part}_out", shape, final))
        if len(layers) == 1:
            return y, finals[0]
        by_row = self.add("Transpose", ends[0], perm=[1, 0, 2])
        return y, Value(self.add("Reshape", by_row, [1, -1, y.size]), y.shape, y.dtype)

    def _start(self, name: str, rows: np.ndarray) -> Value:
        """A part of the initial state, `(directions, batch, size)`, from each direction's row."""
        add, value = self.add, Value(name, rows.shape[1:], rows.dtype)
        if self.streaming:
            add.input(name, value.stored_dtype, [len(rows), "batch", *value.stored_shape])
            return replace(value, name=value.flattened(add, name))
        batch = add("Concat", add("Shape", "x", end=1), [1], axis=0)
        return replace(value, name=add("Expand", stored(rows).reshape(len(rows), 1, -1), batch))

    def _native(
        self,
        name: str,
        operator: Operator,
        layers: Sequence[Any],
        x: Value,
        starts: dict[str, Value],
        direction: str,
    ) -> tuple[Value, list[str]]:
        add, (op, attributes, _), count = self.add, operator, len(layers)
        if op == "RNN":
            attributes["activations"] *= count
        sides = [_weights(op, _inner_cell(layer)) for layer in layers]
        given: dict[str, Any] = {
            role: np.stack([side[role] for side in sides]) for role in sides[0]
        }
        given |= {part: start.name for part, start in starts.items()}
        given["sequence_lens"] = add.cast("lengths", np.int32) if self.mask else ""
        ends = {part: f"{name}_{part}" for part in layers[0].cell.state_sizes}
        order = ["W", "R", "B", "sequence_lens", *ends] + (["P"] if op == "LSTM" else [])
        inputs, outputs = [given.get(role, "") for role in order], [f"{name}_y", *ends.values()]
        raw = add(
            op, x.name, *inputs, outputs=outputs, name=name, direction=direction, **attributes
        )
        for part in starts if self.mask else ():  # ONNX Runtime zeroes the state of an empty row
            started = add("Greater", add("Unsqueeze", "lengths", [1]), 0)
            ends[part] = add("Where", started, ends[part], given[part])

        width = count * attributes["hidden_size"]
        if count == 1:
            y = add("Squeeze", raw, [1])
        else:
            y = add("Reshape", add("Transpose", raw, perm=[0, 2, 1, 3]), [0, 0, width])
        self.raw[y] = raw
        return replace(x, name=y, shape=(width,)), list(ends.values())

    def _scan(
        self, name: str, layer: Any, x: Value, starts: dict[str, Value], direction: str
    ) -> tuple[Any, list[str]]:
        """The body takes the state and one step of each sequence, all `(1, batch, size)`."""
        add, body, cell = self.add, Graph(self.add), layer.cell
        context = {key: value for key, value in self.context.items() if key in cell.context_names}
        with seeded(0) as rng:
            if cell.noise(rng, 1, 1):
                raise ValueError(f"{type(cell).__name__} draws noise in evaluation mode too")
        rows = replace(x, is_sequence=False)  # `project` takes all steps as rows
        projected = traced(add, self.dtype, self.mask, cell, lambda c, x: c.project(x), rows)

        def body_input(value: Value) -> Value:
            shape = [1, "batch", value.size]
            return replace(value, name=body.input(body.new_name("in"), value.stored_dtype, shape))

        def step(cell: Any, x: Any, state: Any, context: Any) -> Any:
            try:
                return take_step(layer, cell, x, state, context)
            except TypeError as error:
                raise ValueError(f"{error}. If it needs a context, pass context=.") from error

        old, x_now = list(map(body_input, starts.values())), body_input(projected)
        active = body.input(body.new_name("in"), bool, [1, "batch", 1]) if self.mask else ""
        new, outputs = traced(body, self.dtype, active, cell, step, x_now, old, context)
        check_step(layer, x, context)
        if active:  # a row that has ended keeps its state
            pairs = zip(old, new, strict=True)
            new = [
                replace(now, name=body("Where", active, now.name, was.name)) for was, now in pairs
            ]
        for value in leaves((new, outputs)):
            body.output(
                value.name, body.new_name("out"), value.stored_dtype, [1, "batch", value.size]
            )

        sequences = [add("Unsqueeze", s, [1]) for s in (projected.name, self.mask) if s]
        ends = [add.new_name("end") for _ in new]
        collected = [add.new_name("steps") for _ in leaves(outputs)]
        backwards = int(direction == "reverse")
        add(
            "Scan",
            *(start.name for start in starts.values()),
            *sequences,
            outputs=ends + collected,
            name=name,
            body=body.finished(f"{name}_step"),
            num_scan_inputs=len(sequences),
            scan_input_directions=[backwards] * len(sequences),
            scan_output_directions=[backwards] * len(collected),
        )
        ys = (
            replace(value, name=add("Squeeze", steps, [1]), is_sequence=True)
            for value, steps in zip(leaves(outputs), collected, strict=True)
        )
        return unflatten(outputs, ys), ends
