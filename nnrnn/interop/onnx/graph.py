"""`Graph`: ONNX nodes, collected one call at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..layout import require


class Graph:
    """A graph under construction. Whatever no output needs is left out of it.

    Args:
        outer: For the body of a `Scan`, the graph around it, whose values the body may read.
    """

    def __init__(self, outer: Graph | None = None) -> None:
        self.onnx = require("onnx")
        self.numbers: Iterator[int] = outer.numbers if outer else itertools.count()
        self.constants: dict[str, Any] = outer.constants if outer else {}
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []

    def __call__(
        self, op: str, *inputs: Any, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Add a node and return its first output. An input is a name, or values to store."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        outputs = outputs or [self.new_name(op)]
        self.nodes.append(self.onnx.helper.make_node(op, names, outputs, **attributes))
        return outputs[0]

    def new_name(self, stem: str) -> str:
        """A name that no other value has."""
        return f"{stem}_{next(self.numbers)}"

    def constant(self, values: Any) -> str:
        """Store `values` and return their name."""
        name = self.new_name("constant")
        self.constants[name] = self.onnx.numpy_helper.from_array(np.asarray(values), name)
        return name

    def cast(self, value: Any, dtype: Any) -> str:
        """`value` in a NumPy dtype."""
        return self("Cast", value, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, condition: str, a: Any, b: Any, dtype: np.dtype) -> str:
        """`np.where` for any dtype. ONNX Runtime has the operator for only a few integer types."""
        if dtype.kind == "f":
            return self("Where", condition, a, b)
        a, b = self.cast(a, np.int64), self.cast(b, np.int64)
        return self.cast(self("Where", condition, a, b), dtype)

    def _typed(self, name: str, dtype: Any, shape: Sequence[Any]) -> Any:
        code = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.onnx.helper.make_tensor_value_info(name, code, shape)

    def input(self, name: str, dtype: Any, shape: Sequence[Any]) -> str:
        """Declare an input and return its name."""
        self.inputs.append(self._typed(name, dtype, shape))
        return name

    def output(self, value: str, name: str, dtype: Any, shape: Sequence[Any]) -> None:
        """Declare `value` an output called `name`, after those declared so far."""
        self("Identity", value, outputs=[name])
        self.outputs.append(self._typed(name, dtype, shape))

    def finished(self, name: str) -> Any:
        """The `onnx.GraphProto`, without its constants."""
        needed, kept = {value.name for value in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                if node.op_type != "Scan":  # whose outputs are not optional
                    node.output[:] = [output if output in needed else "" for output in node.output]
                needed.update(_names_read([node]))
                kept.append(node)
        return self.onnx.helper.make_graph(kept[::-1], name, self.inputs, self.outputs)

    def model(self, name: str) -> Any:
        """The `onnx.ModelProto`, which has passed ONNX's own checks of names, types and shapes."""
        onnx, helper, graph = self.onnx, self.onnx.helper, self.finished(name)
        read = set(_names_read(graph.node))
        graph.initializer.extend(tensor for key, tensor in self.constants.items() if key in read)
        opsets = [helper.make_opsetid("", 17)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="nnrnn")
        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(f"its graph would not be valid: {error}") from error
        return model


def _names_read(nodes: Any) -> Iterator[str]:
    for node in nodes:
        yield from filter(None, node.input)
        for attribute in node.attribute:
            yield from _names_read(attribute.g.node)
