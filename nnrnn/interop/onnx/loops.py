"""A `Recurrent` layer in ONNX: an RNN, LSTM or GRU node if one fits, and otherwise a `Scan`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...autograd import data_of
from ...autograd.trees import bind, leaves, unflatten
from ...nn import seeded
from ...recurrent import GRUCell, LSTMCell, PeepholeLSTMCell, Recurrent, RNNCell, VariationalDropout
from ...recurrent.cell_step import CellStep, weights_of
from ..layout import ONNX_GATES, arrays_of, initial_state, kind_of, reordered
from .graph import Graph
from .values import Value, stored, traced

_CELLS = {RNNCell: "RNN", LSTMCell: "LSTM", PeepholeLSTMCell: "LSTM", GRUCell: "GRU"}


class Operator(NamedTuple):
    """One direction of a recurrent node, with its weights by the names of its inputs."""

    op: str
    attributes: dict[str, Any]
    weights: dict[str, np.ndarray]


def operator_for(layer: Any) -> Operator | None:
    """The standard operator that computes a layer, if there is one."""
    if kind_of(layer) is not Recurrent or layer.outputs:
        return None
    cell = layer.cell
    while kind_of(cell) is VariationalDropout:  # which does nothing in evaluation mode
        cell = cell.cell
    op = _CELLS.get(kind_of(cell))
    if op is None or any(np.isnan(p.data).any() for p in cell.parameters()):  # see `_nan_in`
        return None
    arrays, attributes = arrays_of(cell), {"hidden_size": cell.hidden_size}
    weights = {
        role: np.concatenate([reordered(arrays[n], cell.gates, ONNX_GATES[op]) for n in names])
        for role, *names in [("W", "weight_ih"), ("R", "weight_hh"), ("B", "bias_ih", "bias_hh")]
        if names[0] in arrays
    }
    if op == "GRU":
        attributes["linear_before_reset"] = int(cell.reset_after)
    if op == "RNN":
        attributes["activations"] = [cell.nonlinearity.title()]
    if kind_of(cell) is PeepholeLSTMCell:
        weights["P"] = np.concatenate([arrays[f"peephole_{gate}"] for gate in "iof"])
    return Operator(op, attributes, weights)


def share_a_node(layers: Sequence[Any]) -> bool:
    """Whether two layers differ in the values of their weights alone, and have an operator."""
    a, b = map(operator_for, layers)
    return bool(a and b and a[:2] == b[:2] and a.weights.keys() == b.weights.keys())


def _nan_in(add: Graph, x: str) -> str:
    """NaN where the last axis of `x` holds one, and otherwise zero.

    ONNX Runtime's recurrent nodes clip a NaN to a number, which would hide it. In our cells it
    reaches every unit from that step on, so the writer adds it to the node's results.
    """
    return add("ReduceSum", add("Where", add("IsNaN", x), x, add("CastLike", 0, x)), [-1])


def _take_step(layer: Any, cell: Any, x: Any, state: Sequence[Any], context: dict[str, Any]) -> Any:
    """The parts of the new state, and what `layer` outputs at this step.

    Args:
        layer: A `Recurrent` layer.
        cell: A copy of its cell, whose parameters are tracers.
        x: One step's projected input.
        state: The parts of the old state.
        context: The values that the step names.
    """
    names = layer.outputs or tuple(cell.state_sizes)[:1]
    step = CellStep(layer.cell, weights_of(layer.cell), names, (), context)
    values, _ = step.check(cell, (x,), tuple(state), tuple(leaves(context)), None)
    new = [data_of(value).astype(old.dtype) for value, old in zip(values, state, strict=False)]
    outputs = tuple([*new, *values[len(new) :]][number] for number in step.outputs)
    return new, outputs if layer.outputs else outputs[0]


class LoopWriter:
    """Writes the recurrent nodes of one model.

    Attributes:
        mask: The name of the `(time, batch, 1)` mask, or "" if the graph takes no lengths.
        context: The graph's inputs that are constant over time, by name.
        final_states: The name, shape and value of each output that streaming adds.
    """

    def __init__(self, add: Graph, dtype: np.dtype, mask: str, streaming: bool) -> None:
        self.add, self.dtype, self.mask, self.streaming = add, dtype, mask, streaming
        self.context: dict[str, Value] = {}
        self.final_states: list[tuple[str, list[Any], Value]] = []
        self._count = 0

    def masked(self, x: Value) -> str:
        """A sequence with zeros at its padding."""
        zero = x.stored_dtype.type(0)
        return self.add.where(self.mask, x.name, zero, x.stored_dtype) if self.mask else x.name

    def write(self, layers: Sequence[Any], x: Value, direction: str) -> tuple[Any, list[Any]]:
        """The output and each one's final state, of one layer or of two that share an operator."""
        for layer in layers:
            if x.shape != (size := layer.cell.input_size,):
                raise ValueError(
                    f"{type(layer.cell).__name__} reads {size} features, not {x.shape}"
                )
        if x.dtype.kind == "c" and all(p.dtype.kind != "c" for p in layers[0].parameters()):
            raise ValueError(f"{type(layers[0].cell).__name__} is real, but its input is complex")
        if x.dtype.kind != "c" and x.dtype != self.dtype:
            x = replace(x, name=self.add.cast(x.name, self.dtype), dtype=self.dtype)
        sides = [side for side in map(operator_for, layers) if side]
        name = f"{sides[0].op.lower() if sides else 'scan'}_{self._count}"
        self._count += 1

        each = [initial_state(layer) for layer in layers]
        initial = {part: np.stack([state[part] for state in each]) for part in each[0]}
        starts = {part: self._start(f"{name}_{part}_in", rows) for part, rows in initial.items()}
        if sides:
            y, ends = self._native(name, sides, x, starts, direction)
        else:
            y, ends = self._scan(name, layers[0], x, starts, direction)
        final = [replace(start, name=end) for start, end in zip(starts.values(), ends, strict=True)]
        if self.streaming:
            for part, value in zip(starts, final, strict=True):
                shape = [len(layers), "batch", *value.stored_shape]
                self.final_states.append((f"{name}_{part}_out", shape, value))
        return y, [
            tuple(replace(part, name=self.add("Gather", part.name, [side])) for part in final)
            for side in range(len(layers))
        ]

    def _start(self, name: str, rows: np.ndarray) -> Value:
        """A part of the initial state, `(directions, batch, size)`, from each direction's row."""
        add, value = self.add, Value(name, rows.shape[1:], rows.dtype)
        if self.streaming:
            add.input(name, value.stored_dtype, [len(rows), "batch", *value.stored_shape])
            return replace(value, name=value.flattened(add, name))
        batch = add("Concat", add("Shape", "x", end=1), [1], axis=0)
        return replace(value, name=add("Expand", stored(rows).reshape(len(rows), 1, -1), batch))

    def _native(
        self, name: str, sides: list[Operator], x: Value, starts: dict[str, Value], direction: str
    ) -> tuple[Value, list[str]]:
        add, (op, attributes, roles), count = self.add, sides[0], len(sides)
        if op == "RNN":
            attributes["activations"] *= count
        given: dict[str, Any] = {r: np.stack([side.weights[r] for side in sides]) for r in roles}
        given |= {part: start.name for part, start in starts.items()}
        given["sequence_lens"] = add.cast("lengths", np.int32) if self.mask else ""
        order = ["W", "R", "B", "sequence_lens", *starts] + (["P"] if op == "LSTM" else [])
        inputs, outputs = [given.get(role, "") for role in order], [f"{name}_y"]
        outputs += [f"{name}_{part}" for part in starts]
        add(op, x.name, *inputs, outputs=outputs, name=name, direction=direction, **attributes)

        from_x = add("Unsqueeze", _nan_in(add, self.masked(x)), [1])
        from_start = _nan_in(add, add("Concat", *(given[part] for part in starts), axis=-1))
        reverses = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
        so_far = add("Concat", *(add("CumSum", from_x, 0, reverse=r) for r in reverses), axis=1)
        y = add("Add", outputs[0], add("Add", so_far, from_start))
        at_end = add("Add", add("ReduceSum", from_x, [0], keepdims=0), from_start)
        ends = [add("Add", end, at_end) for end in outputs[1:]]
        if self.mask:  # ONNX Runtime zeroes the state of an empty row
            started = add("Greater", add("Unsqueeze", "lengths", [1]), 0)
            ends = [add("Where", started, e, given[p]) for e, p in zip(ends, starts, strict=True)]

        width = count * attributes["hidden_size"]
        y = add("Reshape", add("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, width])
        return replace(x, name=y, shape=(width,)), ends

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

        old, x_now = list(map(body_input, starts.values())), body_input(projected)
        active = body.input(body.new_name("in"), bool, [1, "batch", 1]) if self.mask else ""
        step = partial(_take_step, layer)
        new, outputs = traced(body, self.dtype, active, cell, step, x_now, old, context)
        # A call on no steps refuses a step that breaks a rule.
        zeros = {key: np.zeros((1, *value.shape), value.dtype) for key, value in context.items()}
        bind(layer, {"cell.compiled": False})(np.zeros((1, 0, *x.shape), x.dtype), context=zeros)
        for i, now in enumerate(new if active else ()):  # a row that has ended keeps its state
            new[i] = replace(now, name=body.where(active, now.name, old[i].name, now.stored_dtype))
        for value in leaves((new, outputs)):
            shape = [1, "batch", value.size]
            body.output(value.name, body.new_name("out"), value.stored_dtype, shape)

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
