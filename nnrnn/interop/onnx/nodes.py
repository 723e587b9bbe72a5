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


def _quotient(add: Graph, one: Any, a: str, b: str) -> str:
    """Integer division toward zero, in which `a // 0` is 0 as in NumPy.

    A processor traps on a divisor of 0, and may on -1. From -1 to 1, the quotient is `a * b`.
    """
    lowest = -one if one.dtype.kind == "i" else one - one
    is_small = add("And", add("GreaterOrEqual", b, lowest), add("LessOrEqual", b, one))
    quotient = add("Div", a, add.where(is_small, one, b, one.dtype))
    return add.where(is_small, add("Mul", a, b), quotient, one.dtype)


def _remainder(add: Graph, one: Any, a: str, b: str) -> str:
    """What `_quotient` leaves over. `Mod` would round large integers to floats."""
    rest = add("Sub", a, add("Mul", _quotient(add, one, a, b), b))
    return add.where(add("Equal", b, one - one), b, rest, one.dtype)


#: For each element-wise op, its operator, or a function of the graph, 1 and the arguments.
Operators = dict[str, str | Callable[..., str]]
_OF_ANY: Operators = {
    **{name: name.title() for name in ("add", "less", "greater", "equal")},
    "subtract": "Sub",
    "multiply": "Mul",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "not_equal": lambda add, one, a, b: add("Not", add("Equal", a, b)),
    "matmul": "MatMul",
}
_OF_FLOATS: Operators = _OF_ANY | {
    **{op: op.title() for op in ("sqrt", "exp", "log", "tanh", "sin", "cos", "floor", "ceil")},
    "divide": "Div",
    "negative": "Neg",
    "power": "Pow",
    "rint": "Round",
    "trunc": lambda add, one, x: add("Mul", add("Sign", x), add("Floor", add("Abs", x))),
    "fmod": lambda add, one, a, b: add("Mod", a, b, fmod=1),
    "expm1": _expm1,
    "log1p": _log1p,
    "copysign": _copysign,
}
_OF_INTEGERS: Operators = _OF_ANY | {
    **dict.fromkeys(("floor", "ceil", "trunc"), "Identity"),
    "negative": lambda add, one, x: add("Sub", one - one, x),
    "invert": lambda add, one, x: add("Sub", ~(one - one), x),
    "truncated_divide": _quotient,
    "fmod": _remainder,
}
_OF_BOOLEANS: Operators = _OF_INTEGERS | {  # which are counted as 0 and 1
    "bitwise_and": "Mul",
    "bitwise_or": "Add",
    "bitwise_xor": "Sub",
    "invert": lambda add, one, x: add("Sub", one, x),
}
_OPERATORS = {"f": _OF_FLOATS, "i": _OF_INTEGERS, "u": _OF_INTEGERS, "b": _OF_BOOLEANS}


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
        if node.op in ("forward_loop", "backward_loop"):
            raise ValueError("a loop inside a step (scan, while_loop or a layer) is not exported")
        if node.op == "literal":
            return add.constant(np.array(node.value, node.dtype)), False
        if node.op == "constant":
            return add.constant(node.value.example), False
        if node.op == "take" and first.size == 1:
            return self.names[first], False
        if node.op == "take" and first.op == "constant":
            return add("Gather", self.names[first], node.index[0]), False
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
        args, is_full = [self.names[a] for a in node.args], any(self.is_full[a] for a in node.args)
        if node.op == "cast":
            return add.cast(args[0], node.dtype), is_full
        if node.op == "where":
            return add.where(args[0], args[1], args[2], node.dtype), is_full
        return self._apply(node.op, args, first.dtype, node.dtype), is_full

    def _apply(self, op: str, args: Sequence[Any], dtype: np.dtype, result: np.dtype) -> str:
        """`op` of values of `dtype`. Few operators take narrow integers, so those are widened.

        The cast back to `result` drops the high bits, so an overflow wraps as it does in NumPy.
        """
        add = self.add
        if (operator := _OPERATORS[dtype.kind].get(op)) is None:
            raise ValueError(f"its {op} of {dtype} values cannot be written")
        wide = dtype if dtype.kind == "f" or dtype == np.uint64 else np.dtype(np.int64)
        args = [arg if wide == dtype else add.cast(arg, wide) for arg in args]
        one = wide.type(1)
        y = add(operator, *args) if isinstance(operator, str) else operator(add, one, *args)
        return y if wide == dtype else add.cast(y, result)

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
        width, dtype = int(counts.max()), node.dtype
        used = np.arange(width) < counts[:, None]
        groups = np.full(used.shape, x.size)
        groups[used] = np.argsort(targets, kind="stable")
        if node.op == "max":  # a short row is filled with its first element, in place of zero
            groups = np.where(used, groups, groups[:, :1])
        matrix = add("Reshape", self._take_or_zero([x], groups.ravel()), [0, 0, *groups.shape])
        if node.op == "sum":
            y = self._apply("matmul", [matrix, np.ones((width, 1), dtype)], dtype, dtype)
            return add("Squeeze", y, [-1])
        while width > 1:  # `ReduceMax` would skip a NaN, so take the `Max` of halves in turn
            half = (width + 1) // 2
            halves = [add("Slice", matrix, [at], [at + half], [-1]) for at in (0, width - half)]
            matrix, width = self._apply("maximum", halves, dtype, dtype), half
        return add("Squeeze", matrix, [-1])

    def _product(self, x: Node, matrix: np.ndarray) -> str:
        add, (depth, width) = self.add, matrix.shape
        vectors = add("Reshape", self.full(x), [0, 0, x.size // depth, depth])
        y = self._apply("matmul", [vectors, matrix], x.dtype, x.dtype)
        return add("Reshape", y, [0, 0, x.size // depth * width])
