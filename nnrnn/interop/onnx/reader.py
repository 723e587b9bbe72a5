"""`from_onnx`: the recurrent nodes of an ONNX file as layers."""

import re
from collections import ChainMap
from functools import partial
from typing import Any

import numpy as np

from ... import arguments
from ...recurrent import (
    Bidirectional,
    GRUCell,
    Layer,
    LSTMCell,
    PeepholeLSTMCell,
    Recurrent,
    Reverse,
    RNNCell,
)
from ...seeding import seeded
from ..layout import ONNX_GATES, fill, refusal, reordered, require
from .constants import NotConstant, Scope, constant, constant_state, nodes_of
from .files import read_model

_INPUTS: tuple[str, ...] = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_INPUTS += ("W_scale", "W_zero_point", "R_scale", "R_zero_point")  # of a quantised node
_QUANTISED = "com.microsoft", "DynamicQuantizeLSTM"
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# Attributes to ignore: our layers are always batch-first, and their activations take no constants.
_IGNORED = ("layout", "output_sequence", "activation_alpha", "activation_beta")


def from_onnx(path: Any, *, dequantize: bool = False) -> dict[str, Layer]:
    """Each LSTM, GRU and RNN node of a file as a trainable layer, by node name, in file order.

    The layers are batch-first whatever the node's `layout`. The rest of the graph is not read.
    A node with no name takes that of its first output, and a repeated name gets `#2`, `#3`.

    Args:
        path: The file, or a loaded `onnx.ModelProto`.
        dequantize: Accept ONNX Runtime's 8-bit LSTM nodes, as float layers. Those do not round
            their activations as the node does, so their outputs differ a little.

    Raises:
        ValueError: Naming the node, and the attribute or input that our layers do not have.
    """
    dequantize, model = arguments.flag("dequantize", dequantize), read_model(path)
    opsets = {re.sub("^ai.onnx$", "", entry.domain): entry.version for entry in model.opset_import}
    layers: dict[str, Layer] = {}
    for node, scope in nodes_of(model.graph, ChainMap()):
        if not re.search("LSTM|GRU|RNN", node.op_type):
            continue
        name = base = node.name or next(filter(None, node.output), node.op_type)
        repeats = 1
        while name in layers:
            repeats += 1
            name = f"{base}#{repeats}"
        with refusal(f"from_onnx cannot import the {node.op_type} node {name!r}"):
            op = _operator(node, dequantize)
            stored = _stored_inputs(node, scope, opsets)
            if "sequence_lens" in stored:
                _check_full_lengths(stored["sequence_lens"], node, model)
            with seeded(0):  # the initial values are overwritten
                layers[name] = _layer(op, node, stored)
    if not layers:
        where = f"the graph {model.graph.name!r}" if path is model else path
        raise ValueError(f"from_onnx found no LSTM, GRU or RNN node in {where}")
    return layers


def _operator(node: Any, dequantize: bool) -> str:
    if (node.domain, node.op_type) == _QUANTISED:
        if not dequantize:
            raise ValueError(
                "it rounds its activations to 8 bits, which our cells do not. For a float layer "
                "with its weights, pass dequantize=True."
            )
        return "LSTM"
    if node.op_type not in ONNX_GATES or node.domain not in ("", "ai.onnx"):
        raise ValueError(f"it is from {node.domain!r}, and not a standard operator")
    return str(node.op_type)


def _stored_inputs(node: Any, scope: Scope, opsets: dict[str, int]) -> dict[str, np.ndarray]:
    """The node's inputs that the file fixes. Other states and lengths are the caller's to pass."""
    stored = {}
    for role, name in zip(_INPUTS[1:], node.input[1:], strict=False):
        try:
            if name:
                read = constant_state if "initial" in role else constant
                stored[role] = read(name, scope, opsets)
        except NotConstant as cause:
            if role[0] in "WRBP":
                raise ValueError(f"its {role} is not constant: it depends on '{cause}'") from None
    for role in "WR":
        if f"{role}_scale" in stored:  # for each direction, one scale or one for each row
            scale, zero = (stored.get(f"{role}_{part}", 0) for part in ("scale", "zero_point"))
            codes = stored[role].swapaxes(1, 2).astype(np.float32)  # they are stored transposed
            shape = len(codes), -1, 1
            stored[role] = (codes - np.reshape(zero, shape)) * np.reshape(scale, shape)
    return stored


def _check_full_lengths(lengths: np.ndarray, node: Any, model: Any) -> None:
    """Refuse stored lengths, unless the file shows that each is the whole length of the input."""
    graph = require("onnx").shape_inference.infer_shapes(model).graph
    shapes = {v.name: v.type.tensor_type.shape.dim for v in (*graph.input, *graph.value_info)}
    axes = shapes.get(node.input[0], ())
    if len(axes) != 3 or (lengths != axes[1 - _batch_axis(node)].dim_value).any():
        raise ValueError(
            f"sequence_lens is fixed to {np.unique(lengths).tolist()}, and the file does not show "
            "that to be the number of steps. Make it an input, and pass the layer lengths=."
        )


def _batch_axis(node: Any) -> int:
    return 0 if any(a.name == "layout" and a.i for a in node.attribute) else 1


def _layer(op: str, node: Any, stored: dict[str, np.ndarray]) -> Layer:
    value_of = require("onnx").helper.get_attribute_value
    given = {a.name: value_of(a) for a in node.attribute if a.name not in _IGNORED}
    direction = given.pop("direction", b"forward").decode()
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction is {direction!r}, expected one of {list(_DIRECTIONS)}")
    count, usual = _DIRECTIONS[direction], _ACTIVATIONS[op]
    activations = [name.decode().lower() for name in given.pop("activations", [])] or usual * count
    read = ["tanh" if op == "RNN" and name == "relu" else name for name in activations]
    if read not in (usual * count, usual * 2):
        raise ValueError(f"activations is {activations}, but ours are {usual}")
    if any(role not in stored or stored[role].ndim != 3 for role in "WR"):
        raise ValueError("it needs W and R, each with three axes")
    width, hidden = stored["W"].shape[2], given.pop("hidden_size", stored["R"].shape[2])
    reset_after = bool(given.pop("linear_before_reset", 0))
    if refused := [f"{k}={v}" for k, v in given.items() if (k, v) != ("input_forget", 0)]:
        raise ValueError(f"our cells have no {', '.join(refused)}")
    rows = len(ONNX_GATES[op]) * hidden
    shapes = {"W": (rows, width), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for role, shape in shapes.items():
        if role in stored and stored[role].shape != (count, *shape):
            raise ValueError(f"{role} has shape {stored[role].shape}, expected {(count, *shape)}")
    starts = _initial_state(node, stored, count, hidden)

    sides = []
    for side in range(count):
        kinds: dict[str, Any] = {
            "LSTM": PeepholeLSTMCell if "P" in stored else LSTMCell,
            "GRU": partial(GRUCell, reset_after=reset_after),
            "RNN": partial(RNNCell, nonlinearity=activations[side]),
        }
        cell = kinds[op](width, hidden, bias="B" in stored)
        arrays = {"weight_ih": stored["W"][side], "weight_hh": stored["R"][side]}
        if "B" in stored:
            arrays["bias_ih"], arrays["bias_hh"] = np.split(stored["B"][side], 2)
        arrays = {name: reordered(a, ONNX_GATES[op], cell.gates) for name, a in arrays.items()}
        if "P" in stored:
            names = ("peephole_i", "peephole_o", "peephole_f")
            arrays.update(zip(names, np.split(stored["P"][side], 3), strict=True))
        fill(cell, arrays)
        sides.append(Recurrent(cell, learn_initial_state=bool(starts)))
        for part, values in starts.items():
            sides[-1].initial_state[part].data[...] = values[side]
    if direction == "bidirectional":
        return Bidirectional(*sides)
    return Reverse(sides[0]) if direction == "reverse" else sides[0]


def _initial_state(node: Any, stored: dict[str, Any], count: int, hidden: int) -> dict[str, Any]:
    """The `(directions, hidden)` values of each part of the state that is stored and not zero."""
    starts = {}
    for role in ("initial_h", "initial_c"):
        if role in stored and stored[role].any():
            rows = np.moveaxis(stored[role], _batch_axis(node), 0)
            if rows.shape[1:] != (count, hidden) or (rows != rows[0]).any():
                raise ValueError(
                    f"{role} is fixed to the states of one batch, of shape {stored[role].shape}. "
                    "Make it an input, or the same for every sequence."
                )
            starts[role[-1]] = rows[0]
    return starts
