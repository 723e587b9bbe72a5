"""The narrow layout: one row's step, unrolled into operations on single numbers.

Each number becomes a SIMD register whose lanes hold different rows of the batch. Slices,
transposes and broadcasts then cost nothing, since they only choose among registers.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...trace.graph import STRUCTURAL, Node, in_order, nodes_of
from ...trace.unbatched import Total, Unbatched
from .costs import instructions_in

BOOL = np.dtype(bool)
_WRITTEN_OUT = 0, 1, -1, 0.5, 2, np.inf, -np.inf  # other floats are arguments of the kernel


class Scalar(NamedTuple):
    """One operation: an element-wise function of earlier scalars, or one of these leaves.

    `stream`, `carried`, `context` and `constant` read element `source[1]` of array `source[0]`.
    `argument` and `saved` read entry `source[0]` of their table, and `number` is `source[0]`.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    source: tuple[Any, ...] = ()


def is_smooth(roots: Iterable[Node]) -> bool:
    """Whether nothing that `roots` need rounds or compares a float."""
    return not any(
        node.op in ("floor", "ceil", "trunc", "rint", "fmod", "copysign")
        or (node.dtype.kind != "f" and node.op not in STRUCTURAL and node.args[0].dtype.kind == "f")
        for node in nodes_of(roots)
    )


def size_unrolled(roots: Iterable[Node], totals: Sequence[Total] = ()) -> int:
    """About how many machine instructions unrolling would give, without doing it."""
    count = 0
    for node in nodes_of(
        [*roots, *(side for total in totals for side in total if isinstance(side, Node))]
    ):
        if node.op in ("sum", "max"):
            count += node.args[0].size * (1 if node.op == "sum" else 3)
        elif node.op == "product":
            count += node.size * len(node.value)
        elif node.op in ("lookup", "scatter"):
            count += 2 * node.index[0].size * node.index[1].size
        elif node.op == "input":
            count += node.size
        elif node.op not in STRUCTURAL:
            count += node.size * instructions_in(node.op)
    return count + sum(t.left.size * (t.right.size // t.count if t.right else 1) for t in totals)


class Scalars:
    """Unrolls the nodes of one graph, and never makes the same scalar twice.

    Args:
        is_smooth: Whether no result jumps with the last digit of a float, as that of `floor` or of
            a comparison can. A division by a number may then be a multiplication, which is quicker.

    Attributes:
        lines: The scalars. Each is known by its position here.
        constants: The arrays that `constant` leaves read.
        arguments: The position of each number that `argument` leaves read, by its `repr`.
        late: The lines that wait for a carried gradient, if that wait is to be kept short. Their
            other terms are then added up first.
    """

    def __init__(self, is_smooth: bool) -> None:
        self._is_smooth = is_smooth
        self.lines: list[Scalar] = []
        self.constants: list[Unbatched] = []
        self.arguments: dict[str, int] = {}
        self.late: set[int] = set()
        self._positions: dict[Scalar, int] = {}
        self._unrolled: dict[Node, np.ndarray] = {}
        self._shared: dict[int, np.ndarray] = {}

    def line(self, op: str, dtype: np.dtype, args: Sequence[int] = (), source: Any = ()) -> int:
        line = Scalar(op, dtype.name, tuple(map(int, args)), source)
        if line not in self._positions:
            self._positions[line] = len(self.lines)
            self.lines.append(line)
        return self._positions[line]

    def number(self, value: Any, dtype: np.dtype) -> int:
        value = dtype.type(value).item()
        if dtype.kind != "f" or (value in _WRITTEN_OUT and str(value) != "-0.0"):
            return self.line("number", dtype, source=(value,))
        position = self.arguments.setdefault(repr(value), len(self.arguments))
        return self.line("argument", dtype, source=(position,))

    def _known(self, position: int) -> Any:
        line = self.lines[position]
        return line.source[0] if line.op == "number" else None

    def apply(self, op: str, dtype: np.dtype, *args: int) -> int:
        """An element-wise function, or one of its arguments if it changes nothing."""
        known = list(map(self._known, args))
        if op == "where" and (known[0] is not None or args[1] == args[2]):
            return args[1] if known[0] else args[2]
        neutral = {"add": 0, "multiply": 1, "bitwise_or": 0, "subtract": 0, "divide": 1}.get(op)
        if neutral is not None and known[1] == neutral:
            return args[0]
        if neutral is not None and known[0] == neutral and op not in ("subtract", "divide"):
            return args[1]
        late = [arg for arg in args if arg in self.late]
        if len(late) == 1 and op in ("add", "multiply") and self.lines[late[0]].op == op:
            first, second = sorted(self.lines[late[0]].args, key=self.late.__contains__)
            other = args[1] if args[0] == late[0] else args[0]
            is_safe = op == "add" or self._known(other) or self.lines[other].op == "argument"
            if first not in self.late and is_safe:  # two factors of any size could overflow
                return self.apply(op, dtype, second, self.apply(op, dtype, first, other))
        position = self.line(op, dtype, args)
        self.late.update([position] if late else [])
        return position

    def declare(self, node: Node, op: str, number: int) -> None:
        """Say where an input of the graph comes from."""
        lines = [self.line(op, node.dtype, source=(number, k)) for k in range(node.size)]
        self._unrolled[node] = np.array(lines, int)

    def unroll(self, root: Node) -> list[int]:
        for node in in_order([root], lambda n: () if n in self._unrolled else n.args):
            if node not in self._unrolled:
                lines = self._unroll(node, *[self._unrolled[arg] for arg in node.args])
                self._unrolled[node] = np.array(lines, int)
        return self._unrolled[root].tolist()  # type: ignore[no-any-return]

    def unroll_total(self, total: Total) -> list[int]:
        left = np.array(self.unroll(total.left), int)
        if total.right is None:
            return left.tolist()  # type: ignore[no-any-return]
        right = np.reshape(self.unroll(total.right), (total.count, -1))
        return self._product(left.reshape(total.count, -1).T, right, total.left.dtype)

    def _unroll(self, node: Node, *args: np.ndarray) -> Any:
        dtype, zero = node.dtype, self.number(0, node.dtype)
        match node.op:
            case "literal":
                return [self.number(node.value, dtype)] * node.size
            case "constant":
                return self._read(node.value)
            case "take":
                return args[0][node.index[0]]
            case "place":
                lines = np.full(node.size, zero)
                lines[np.concatenate(node.index)] = np.concatenate(args)
                return lines
            case "sum" | "max":
                return self._reduce(node.op, dtype, args[0], node.index[0], node.size)
            case "product":
                matrix = self._read(node.value).reshape(node.value.shape)
                return self._product(args[0].reshape(-1, len(matrix)), matrix, dtype)
            case "lookup":
                base, choices = node.index
                lines = args[0][base + choices[0]]
                for choice in choices[1:]:
                    lines = self._where_equal(args[1], choice, args[0][base + choice], lines, dtype)
                return lines
            case "scatter":
                (base, choices), zeros = node.index, np.full(len(args[0]), zero)
                terms = [self._where_equal(args[1], c, args[0], zeros, dtype) for c in choices]
                targets = np.add.outer(choices, base).ravel()
                return self._reduce("sum", dtype, np.concatenate(terms), targets, node.size)
        divisor = node.args[1].value if node.op == "divide" and node.args[1].op == "literal" else 0
        if self._is_smooth and 1e-30 < abs(divisor) < 1e30:
            factor = self.number(1 / divisor, dtype)
            return [self.apply("multiply", dtype, line, factor) for line in args[0]]
        return [self.apply(node.op, dtype, *operands) for operands in zip(*args, strict=True)]

    def _read(self, shared: Unbatched) -> np.ndarray:
        if id(shared) not in self._shared:
            if (original := shared.transpose_of()) is not None:
                return self._read(original).reshape(original.shape).T.ravel()
            if (original := shared.reshape_of()) is not None:
                return self._read(original)
            if not shared.varies:
                return np.array([self.number(v, shared.dtype) for v in shared.example.ravel()], int)
            sources = [(len(self.constants), k) for k in range(shared.size)]
            self._shared[id(shared)] = np.array(
                [self.line("constant", shared.dtype, (), s) for s in sources]
            )
            self.constants.append(shared)
        return self._shared[id(shared)]

    def _where_equal(
        self, offsets: Any, choice: int, chosen: Any, others: Any, dtype: np.dtype
    ) -> np.ndarray:
        number = self.number(choice, np.dtype(np.intp))
        triples = zip(offsets, chosen, others, strict=True)
        return np.array(
            [
                self.apply("where", dtype, self.apply("equal", BOOL, o, number), a, b)
                for o, a, b in triples
            ]
        )

    def _product(self, left: np.ndarray, right: np.ndarray, dtype: np.dtype) -> list[int]:
        terms = [
            self.apply("multiply", dtype, a, b)
            for row in left
            for column in right.T
            for a, b in zip(row, column, strict=True)
        ]
        size = len(left) * right.shape[1]
        return self._reduce("sum", dtype, terms, np.arange(size).repeat(len(right)), size)

    def _reduce(
        self, op: str, dtype: np.dtype, terms: Any, targets: np.ndarray, size: int
    ) -> list[int]:
        combine = functools.partial(self.apply, "add" if op == "sum" else "maximum", dtype)
        groups: list[list[int]] = [[] for _ in range(size)]
        for term, target in zip(terms, targets, strict=True):
            groups[target].append(term)
        for group in groups:
            # A chain fuses each add with a multiply. With few chains, a tree waits less.
            while size < 4 and len(group) > 2:
                group[:] = [*group[2:], combine(*group[:2])]
        return [functools.reduce(combine, group or [self.number(0, dtype)]) for group in groups]
