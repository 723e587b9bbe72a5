"""The graph of what one step computes for one row of the batch.

Every node holds a flat array of `size` elements of one dtype. Shapes exist only in the tracers, so
a reshape is no node at all, and every slice, transpose and broadcast is a `take`.

| `op`          | Element `i` of the node                                                      |
|---------------|------------------------------------------------------------------------------|
| `input`       | comes from outside the step: an input, the old state, or the context         |
| `literal`     | is the number `value`                                                        |
| `constant`    | is element `i` of `value`, an array that all rows share                      |
| a ufunc's name, `where`, `cast` | is that function of element `i` of each argument           |
| `take`        | is element `index[0][i]` of the argument                                     |
| `place`       | is element `j` of argument `k` if `index[k][j] == i`, and otherwise zero     |
| `sum`, `max`  | combines the elements `j` of the argument that have `index[0][j] == i`       |
| `product`     | belongs to `argument.reshape(-1, len(value)) @ value`, for a shared matrix   |
| `lookup`      | is element `index[0][i] + offset[i]` of a table                              |
| `scatter`     | sums the `values[j]` that have `index[0][j] + offset[j] == i`                |
| `eliminate`   | belongs to a matrix after Gaussian elimination: see `Graph.eliminate`        |
| `result`      | belongs to array number `value` of those that its argument, a loop, gives    |

The second argument of `lookup` and `scatter` is the offset, and `index[1]` lists what it can be.
A `forward_loop` or a `backward_loop` runs a loop inside the step: see loops.py.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .errors import CompileError

T = TypeVar("T")

#: The largest steps that are traced: this many operations, and this many elements in each row.
MOST_NODES, MOST_ELEMENTS = 20_000, 1 << 22
SPARE_COLUMNS = 8  # of a matrix that is eliminated: enough for a SIMD vector to run over into
LOOPS = "forward_loop", "backward_loop"
#: The ops that do not work element by element.
STRUCTURAL = frozenset(
    {"input", "literal", "constant", "take", "place", "sum", "max", "product", "lookup", "scatter"}
) | {"eliminate", "result", *LOOPS}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation, as the table above describes it."""

    op: str
    args: tuple[Node, ...]
    size: int
    dtype: np.dtype
    index: tuple[np.ndarray, ...] = ()
    value: Any = None

    def is_number(self, number: float) -> bool:
        return self.op == "literal" and bool(self.value == number)


#: A boolean node that must be false, and the message of the `IndexError` to raise if it is not. In
#: place of the message, a function may make another error from the number of the row.
Check: TypeAlias = tuple[Node, str | Callable[[int], Exception]]


def in_order(roots: Iterable[T], sources: Callable[[T], Iterable[T]]) -> list[T]:
    """`roots` and everything that they are computed from, each once and after its sources."""
    done: dict[int, T] = {}
    for root in roots:
        pending = [(root, iter(sources(root)))]  # a loop, since a graph can be very deep
        while pending:
            for source in pending[-1][1]:
                if id(source) not in done:
                    pending.append((source, iter(sources(source))))
                    break
            else:
                finished = pending.pop()[0]
                done.setdefault(id(finished), finished)
    return list(done.values())


def nodes_of(roots: Iterable[Node]) -> list[Node]:
    """All nodes that `roots` need, each after its arguments."""
    return in_order(roots, lambda node: node.args)


def check_size(shape: Sequence[int], batch: int) -> None:
    """Refuse a value that is too large, before anything of its size is made."""
    if (size := np.prod(shape, dtype=float) / batch) > MOST_ELEMENTS:
        raise CompileError(
            f"the step is too large to compile: a value of shape {('batch', *shape[1:])} has "
            f"{size:,.0f} elements in each row, and the limit is {MOST_ELEMENTS:,}"
        )


class Graph:
    """Builds nodes. It reuses equal ones, and simplifies operations such as `x * 1` away.

    Attributes:
        dtype: The step's precision: float32 or float64.
        batch: The batch size that the step is traced with, which is not that of the data.
        range_checks: What must not happen in any row, such as an index that is out of range.
        has_kernels: Whether it may have `eliminate` nodes, which only the compiler can compute.
        fuses: Whether a product that is then added may be left unrounded.
        running: In the graph of an inner loop whose rows may sit steps out, the input that says
            whether a row takes this one.
    """

    def __init__(self, dtype: np.dtype, batch: int) -> None:
        self.dtype, self.batch = dtype, batch
        self.range_checks: list[Check] = []
        self.has_kernels = self.fuses = True
        self.running: Node | None = None
        self._nodes: dict[Hashable, Node] = {}

    def _node(
        self,
        op: str,
        args: Sequence[Node],
        size: int,
        dtype: Any,
        index: Any = (),
        value: Any = None,
    ) -> Node:
        if not size and op != "literal":
            return self.literal(0, dtype, 0)
        index, dtype = tuple(np.asarray(part, np.intp) for part in index), np.dtype(dtype)
        identity = repr(value) if op == "literal" else id(value)
        key = op, tuple(args), size, dtype, tuple(part.tobytes() for part in index), identity
        if len(self._nodes) > MOST_NODES:
            raise CompileError(
                f"the step is too large to compile: it has more than {MOST_NODES:,} operations. "
                "Replace a Python loop over elements with operations on whole arrays."
            )
        return self._nodes.setdefault(key, Node(op, tuple(args), int(size), dtype, index, value))

    def shared_values(self) -> list[Any]:
        """The arrays that the constants and products read."""
        return [node.value for node in self._nodes.values() if node.op in ("constant", "product")]

    def input(self, size: int, dtype: np.dtype) -> Node:
        return Node("input", (), size, dtype)

    def literal(self, value: Any, dtype: Any, size: int) -> Node:
        return self._node("literal", (), size, dtype, value=np.asarray(value).astype(dtype).item())

    def constant(self, shared: Any) -> Node:
        return self._node("constant", (), shared.size, shared.dtype, value=shared)

    def cast(self, node: Node, dtype: np.dtype) -> Node:
        if node.dtype == dtype:
            return node
        if node.op == "literal":
            return self.literal(node.value, dtype, node.size)
        if node.op == "constant":
            return self.constant(node.value.astype(dtype))
        if node.op == "take" and node.args[0].size < node.size:  # cast before a broadcast
            return self.take(self.cast(node.args[0], dtype), node.index[0])
        return self._node("cast", [node], node.size, dtype)

    def apply(self, op: str, args: Sequence[Node], dtype: np.dtype) -> Node:
        """An element-wise function of nodes of one size."""
        if op in ("add", "multiply") and dtype.kind != "b":
            for this, other in (args, args[::-1]):
                if other.is_number(1 if op == "multiply" else 0):
                    return this
        if op == "add" and args[0].op == args[1].op == "place":  # the gradients of several slices
            targets = args[0].index + args[1].index
            if np.bincount(np.concatenate(targets)).max() == 1:
                return self.place(args[0].args + args[1].args, targets, args[0].size)
        if op == "where" and args[0].op == "literal":
            return args[1] if args[0].value else args[2]
        if op == "where" and (args[1] is args[2] or _is_needless_guard(*args)):
            return args[2]
        is_rounded = op == "multiply" and dtype.kind == "f" and not self.fuses
        return self._node("multiply_unfused" if is_rounded else op, args, args[0].size, dtype)

    def take(self, node: Node, index: np.ndarray) -> Node:
        if node.op == "literal" or not len(index):
            return self.literal(node.value if len(index) else 0, node.dtype, len(index))
        if node.op == "take":
            return self.take(node.args[0], node.index[0][index])
        if np.array_equal(index, np.arange(node.size)):
            return node
        if node.op == "place":
            part, source = np.full((2, node.size), -1)
            for number, targets in enumerate(node.index):
                part[targets], source[targets] = number, np.arange(len(targets))
            if ((first := part[index[0]]) == part[index]).all():
                zeros = self.literal(0, node.dtype, len(index))
                return zeros if first < 0 else self.take(node.args[first], source[index])
        return self._node("take", [node], len(index), node.dtype, [index])

    def place(self, parts: Sequence[Node], targets: Sequence[np.ndarray], size: int) -> Node:
        kept = [k for k, part in enumerate(parts) if part.size and not part.is_number(0)]
        if not kept:
            return self.literal(0, parts[0].dtype, size)
        if parts[kept[0]].size == size:
            return self.take(parts[kept[0]], np.argsort(targets[kept[0]]))
        args, index = [parts[k] for k in kept], [targets[k] for k in kept]
        return self._node("place", args, size, args[0].dtype, index)

    def reduce(self, op: str, node: Node, targets: np.ndarray, size: int) -> Node:
        if np.bincount(targets).max(initial=1) == 1 or node.is_number(0):
            return self.place([node], [targets], size)
        return self._node(op, [node], size, node.dtype, [targets])

    def any(self, flags: Node) -> Node:
        return self.reduce("max", flags, np.zeros(flags.size, int), 1)

    def product(self, node: Node, matrix: Any) -> Node:
        depth, width = matrix.shape
        return self._node("product", [node], node.size // depth * width, node.dtype, value=matrix)

    def eliminate(self, node: Node, rows: int, columns: int, pivoting: bool) -> Node:
        """Gaussian elimination of each matrix `[A, B, spare columns]`, for a square `A`.

        The upper triangle of `A` becomes the factor `U`, and `B` becomes the solution. The last
        column gets each pivot: negated if rows were exchanged, and zero if it is rounding error.
        """
        return self._node("eliminate", [node], node.size, node.dtype, [[rows, columns, pivoting]])

    def lookup(self, table: Node, offset: Node, base: np.ndarray, choices: np.ndarray) -> Node:
        if table.op == "literal":
            return self.literal(table.value, table.dtype, offset.size)
        return self._node("lookup", [table, offset], offset.size, table.dtype, [base, choices])

    def scatter(
        self, values: Node, offset: Node, base: np.ndarray, choices: np.ndarray, size: int
    ) -> Node:
        if not values.size:
            return self.literal(0, values.dtype, size)
        return self._node("scatter", [values, offset], size, values.dtype, [base, choices])


def _is_needless_guard(condition: Node, zero: Node, grad: Node) -> bool:
    """Whether this is `where(dy == 0, 0, grad)`, where `grad` is `dy` times a finite number."""
    if not (condition.op == "equal" and condition.args[1].is_number(0) and zero.is_number(0)):
        return False
    dy = condition.args[0]
    while grad is not dy:
        factors = [arg for arg in grad.args if arg.op != "literal"]
        numbers = [arg.value for arg in grad.args if arg.op == "literal"]
        scales = grad.op in ("multiply", "negative") or (
            grad.op == "divide" and grad.args[1].op == "literal" and numbers != [0]
        )
        if not (scales and len(factors) == 1 and np.isfinite(numbers).all()):
            return False
        grad = factors[0]
    return True
