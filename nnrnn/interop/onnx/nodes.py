"""The traced graph of a step as ONNX nodes.

A traced node holds one flat row. In ONNX it has the shape `(time, batch, size)`, or one that
broadcasts to that, and each operator works on the last axis.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...trace.graph import Node, nodes_of
from .graph import Graph


def _expm1(add: Graph, one: Any, x: str) -> str:
    """`tanh(x / 2) * (exp(x) + 1)`, which keeps the digits that `exp(x) - 1` loses near 0."""
    return add("Mul", add("Tanh", add("Div", x, one + one)), add("Add", add("Exp", x), one))


def _log1p(add: Graph, one: Any, x: str) -> str:
    """`log(1 + x)`. Near 0, what the sum rounded away is added back."""
    total = add("Add", x, one)
    log, lost = add("Log", total), add("Sub", x, add("Sub", total, one))
    near_zero = add("Less", add("Abs", x), one / (one + one))
    return add("Where", near_zero, add("Add", log, add("Div", lost, total)), log)


def _copysign(add: Graph, one: Any, x: str, sign: str) -> str:
    negative = add("Less", add("Add", sign, add("Div", one, sign)), one - one)  # true of -0.0 too
    return add("Mul", add("Abs", x), add("Where", negative, -one, one))


#: For each element-wise op, its operator, or a function of the graph, 1 and the arguments.
_NUMERIC: dict[str, str | Callable[..., str]] = {
    **{name: name.title() for name in ("add", "sqrt", "exp", "log", "tanh", "sin", "cos", "floor")},
    **{name: name.title() for name in ("ceil", "less", "greater", "equal", "where")},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "truncated_divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "power": "Pow",
    "rint": "Round",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "not_equal": lambda add, one, a, b: add("Not", add("Equal", a, b)),
    "fmod": lambda add, one, a, b: add("Mod", a, b, fmod=1),
    "trunc": lambda add, one, x: add("Mul", add("Sign", x), add("Floor", add("Abs", x))),
    "invert": lambda add, one, x: add("Sub", -one, x),
    "expm1": _expm1,
    "log1p": _log1p,
    "copysign": _copysign,
}
_LOGICAL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}


class Translation:
    """Adds the ONNX nodes that compute `roots` from `inputs`, a name for each input node."""

    def __init__(self, add: Graph, inputs: Mapping[Node, str], roots: Sequence[Node]) -> None:
        self.add, self.names = add, dict(inputs)
        self.is_full = dict.fromkeys(inputs, True)  # false of a value that has yet to be broadcast
        self.leading_shape = add("Shape", next(iter(inputs.values())), end=2)
        for node in nodes_of(roots):
            if node not in self.names:
                self.names[node], self.is_full[node] = self._translated(node)

    def full(self, node: Node) -> str:
        """The name of the node's value, in the shape `(time, batch, size)`."""
        if self.is_full[node]:
            return self.names[node]
        shape = self.add("Concat", self.leading_shape, [node.size], axis=0)
        return self.add("Expand", self.names[node], shape)

    def checked(self, nodes: Sequence[Node], checks: Sequence[Node], mask: str) -> list[str]:
        """The full values of `nodes`. The graph fails at run time if a check is true in `mask`.

        ONNX has no assertion, but `Gather` refuses an index past the end. So this gathers, from a
        list of one zero, at the number of failed checks, and has each result depend on that zero.
        """
        add, names = self.add, list(map(self.full, nodes))
        if not checks:
            return names
        failed = add("Concat", *map(self.full, checks), axis=-1)
        failed = add.cast(add("And", failed, mask) if mask else failed, np.int64)
        zero = add(
            "Gather", [0], add("ReduceSum", failed, keepdims=0), name=add.new_name("in_range")
        )
        return [add("Reshape", name, add("Add", add("Shape", name), zero)) for name in names]

    def _translated(self, node: Node) -> tuple[str, bool]:
        add, first = self.add, node.args[0] if node.args else node
        if node.op == "literal":
            return add.constant(np.array(node.value, node.dtype)), False
        if node.op == "constant":
            return add.constant(node.value.example), False
        if node.op == "take" and first.op == "constant":
            return add("Gather", self.names[first], node.index[0]), False
        if node.op == "take" and first.size == 1:
            return self.names[first], False
        if node.op == "take":
            return self._take(self.full(first), first.size, node.index[0]), True
        if node.op == "place":
            sources = np.full(node.size, sum(part.size for part in node.args))
            sources[np.concatenate(node.index)] = np.arange(sources[0])
            return self._take_or_zero(node.args, sources), True
        if node.op in ("sum", "max"):
            return self._reduce(node), True
        if node.op == "product":
            return self._product(first, node.value.example), True
        if node.op == "lookup":
            places = add("Add", add.cast(self.full(node.args[1]), np.int64), node.index[0])
            if first.op == "constant":
                return add("Gather", self.names[first], places), True
            return add("GatherElements", self.full(first), places, axis=-1), True
        return self._elementwise(node), any(self.is_full[arg] for arg in node.args)

    def _elementwise(self, node: Node) -> str:
        add, args, dtype = self.add, [self.names[arg] for arg in node.args], node.args[-1].dtype
        if node.op == "cast":
            return add.cast(args[0], node.dtype)
        if dtype.kind == "b" and node.op in _LOGICAL:
            return add(_LOGICAL[node.op], *args)
        if (operator := _NUMERIC.get(node.op)) is None:
            raise ValueError(f"ONNX has no operator for its {node.op} of {dtype} values")
        if on_booleans := dtype.kind == "b":  # few operators take booleans, so count in 0 and 1
            kept, dtype = int(node.op == "where"), np.dtype(np.int32)
            args[kept:] = [add.cast(arg, dtype) for arg in args[kept:]]
        if isinstance(operator, str):
            y = add(operator, *args)
        else:
            y = operator(add, dtype.type(1), *args)
        return add.cast(y, bool) if on_booleans else y

    def _take(self, x: str, size: int, index: np.ndarray) -> str:
        start = int(index[0])
        if not np.array_equal(index, np.arange(start, start + len(index))):
            return self.add("Gather", x, index, axis=-1)
        end = start + len(index)
        return x if len(index) == size else self.add("Slice", x, [start], [end], [-1])

    def _take_or_zero(self, parts: Sequence[Node], index: np.ndarray) -> str:
        """Take from the parts side by side, where the index just past their end gives zero."""
        add, names, size = self.add, list(map(self.full, parts)), sum(part.size for part in parts)
        if index.max() == size:
            shape = add("Concat", self.leading_shape, [1], axis=0)
            names.append(add("Expand", np.zeros((), parts[0].dtype), shape))
            size += 1
        return self._take(add("Concat", *names, axis=-1) if names[1:] else names[0], size, index)

    def _reduce(self, node: Node) -> str:
        """Arrange the elements in a matrix with a row for each result, and reduce those rows."""
        add, (x,), (targets,) = self.add, node.args, node.index
        counts = np.bincount(targets, minlength=node.size)
        used = np.arange(counts.max()) < counts[:, None]
        groups = np.full(used.shape, x.size)
        groups[used] = np.argsort(targets, kind="stable")
        if node.op == "max":  # a short row is filled with its first element, in place of zero
            groups = np.where(used, groups, groups[:, :1])
        matrix = add("Reshape", self._take_or_zero([x], groups.ravel()), [0, 0, *groups.shape])
        if node.dtype.kind == "b":
            counted = add.cast(matrix, np.int32)
            return add.cast(add("ReduceMax", counted, axes=[-1], keepdims=0), bool)
        if node.op == "max":
            return add("ReduceMax", matrix, axes=[-1], keepdims=0)
        return add("ReduceSum", matrix, [-1], keepdims=0)

    def _product(self, x: Node, matrix: np.ndarray) -> str:
        add, (depth, width) = self.add, matrix.shape
        if x.size == depth:
            return add("MatMul", self.full(x), matrix)
        count = x.size // depth
        vectors = add("Reshape", self.full(x), [0, 0, count, depth])
        return add("Reshape", add("MatMul", vectors, matrix), [0, 0, count * width])
