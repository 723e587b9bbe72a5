"""The nodes of an ONNX graph at any depth, and the values that are fixed before it runs."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from ..layout import require

#: Maps the name of a constant to its initializer or node, and any other name to that of the
#: run-time value on which it depends.
Scope: TypeAlias = ChainMap[str, Any]

#: These operators read the values of only so many inputs. Of the rest they read a shape or dtype.
_VALUES_READ = {"Shape": 0, "CastLike": 1}
#: Files seldom record how many axes a value has, so a run-time shape is given enough for any.
_MOST_AXES = 6


class NotConstant(Exception):
    """A value depends on the graph's inputs. The argument is the name of one such input."""


def nodes_of(graph: Any, outer: Scope) -> Iterator[tuple[Any, Scope]]:
    """Each node, in the bodies of If, Loop and Scan too, with the names that it sees."""
    scope = outer.new_child({value.name: value.name for value in graph.input})
    scope.update({tensor.name: tensor for tensor in graph.initializer})
    for node in graph.node:
        sources = map(scope.get, node.input[: _VALUES_READ.get(node.op_type)])
        source = next((source for source in sources if isinstance(source, str)), node)
        opaque = node.op_type.startswith("Random") or _bodies(node)
        scope.update({name: name if opaque else source for name in node.output if name})
    for node in graph.node:
        yield node, scope
        for body in _bodies(node):
            yield from nodes_of(body, scope)


def _bodies(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def constant(name: str, scope: Scope, opsets: dict[str, int], size: int | None = None) -> Any:
    """The value of `name`, which exporters often slice and join from other constants.

    With a `size`, every axis whose length is known only at run time has that length.
    """
    onnx = require("onnx")
    known: dict[str, Any] = {}

    def value_of(name: str) -> Any:
        if name not in known:
            source = scope.get(name, name)
            if isinstance(source, str):
                raise NotConstant(source)
            if isinstance(source, onnx.TensorProto):
                known[name] = onnx.numpy_helper.to_array(source)
            else:
                known.update(zip(source.output, run(source), strict=False))
        return known[name]

    def run(node: Any) -> Any:
        try:
            inputs = {name: value_of(name) for name in node.input if name}
        except NotConstant:
            if node.op_type == "CastLike":
                return [value_of(node.input[0])]
            if node.op_type != "Shape" or size is None:
                raise
            inputs = {node.input[0]: np.zeros((size,) * _MOST_AXES)}
        return _evaluate(node, inputs, opsets)

    return np.asarray(value_of(name))


def constant_state(name: str, scope: Scope, opsets: dict[str, int]) -> Any:
    """The stored values behind a state which the graph expands to the size of the batch."""
    one, two = (constant(name, scope, opsets, size) for size in (1, 2))
    if not np.array_equal(np.unique(one), np.unique(two)):
        raise NotConstant(name)  # its values depend on the size of the input
    return one


def _evaluate(node: Any, inputs: dict[str, Any], opsets: dict[str, int]) -> Any:
    from onnx.helper import make_empty_tensor_value_info, make_graph
    from onnx.reference import ReferenceEvaluator

    if node.op_type == "ConstantFill" and inputs:  # PyTorch's zero state before opset 9
        value = next((a.f for a in node.attribute if a.name == "value"), 0)
        return [np.full(inputs[node.input[0]], value)]
    if node.op_type.endswith("uantizeLinear"):  # the evaluator lacks their older versions
        opsets = opsets | {"": max(opsets.get("", 0), 19)}
    ends = [list(map(make_empty_tensor_value_info, names)) for names in (inputs, node.output)]
    try:
        return ReferenceEvaluator(make_graph([node], "", *ends), opsets=opsets).run(None, inputs)
    except Exception as error:  # the evaluator raises all sorts
        raise ValueError(f"cannot evaluate the {node.op_type} of {node.output[0]!r}") from error
