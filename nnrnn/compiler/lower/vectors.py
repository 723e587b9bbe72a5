"""The wide layout: a row's values as runs of elements, which loops take a vector at a time.

A value is a list of pieces laid side by side, so concatenating costs nothing. Slicing is pushed
down to the things that really lie in memory: `tanh(a + b)[2:4]` becomes `tanh(a[2:4] + b[2:4])`.
Broadcasts and transposes become strided views of memory. What is left is element-wise work on
pieces of equal width, which fuses into single loops.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...trace.graph import LOOPS, Node, in_order
from ...trace.loops import InnerLoop
from ...trace.unbatched import Unbatched
from ..layout import LINE, round_up
from .access import Access, as_product, nest

INPUTS = frozenset({"stream", "carried", "context", "constant"})
#: These combine elements into memory, so only a later loop can read them.
REDUCTIONS = frozenset({"sum", "max", "scatter"})
#: Values that lie in memory. Every other value is computed a vector at a time.
IN_MEMORY = INPUTS | REDUCTIONS | {"product", "row_product", "join", "view", "eliminate"}
IN_MEMORY |= {"result", *LOOPS}
_MOST_PIECES = 8  # each piece needs loops of its own
_SMALLEST_PRODUCT = 8  # of two matrices of one row, along each axis, for the kernel of products
_DEEPEST_SLICE = 40  # operations that a slice is pushed through; each slice repeats them


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One operation of the wide layout. A value of width 1 broadcasts.

    Attributes:
        op: A name in `IN_MEMORY`, `"literal"`, `"lookup"`, or that of an element-wise function.
        accesses: Where a view reads its argument, or where a join or a reduction writes each one.
        payload: A literal's number, an input's number, the array of a constant or of a product,
            how a scatter combines, the form of an elimination or of a row's product, or
            the `value` of a loop or of its result.
        cuts: After how many elements its strided views jump, so that a loop needs an outer axis.
        depth: The longest chain of element-wise operations from memory to it.
    """

    op: str
    args: tuple[Value, ...]
    width: int
    dtype: np.dtype
    accesses: tuple[Access, ...]
    payload: Any
    cuts: frozenset[int]
    depth: int


class Piece(NamedTuple):
    """`width` neighbouring elements. The value has that width, or width 1."""

    value: Value
    width: int


Pieces: TypeAlias = tuple[Piece, ...]


def _whole(value: Value) -> Pieces:
    return (Piece(value, value.width),)


def _width_of(pieces: Pieces) -> int:
    return sum(piece.width for piece in pieces)


def starts_of(pieces: Pieces) -> list[int]:
    return list(itertools.accumulate((piece.width for piece in pieces), initial=0))[:-1]


class Vectors:
    """Lowers the nodes of one graph, and never makes the same value twice."""

    def __init__(self, real: np.dtype) -> None:
        self._real = real
        self._values: dict[Hashable, Value] = {}
        self._lowered: dict[Node, Pieces] = {}

    def _value(
        self,
        op: str,
        args: Sequence[Value],
        width: int,
        dtype: np.dtype,
        accesses: Sequence[Access] = (),
        payload: Any = None,
    ) -> Value:
        identity = id(payload) if isinstance(payload, Unbatched | InnerLoop) else repr(payload)
        key = op, tuple(args), width, dtype, tuple(accesses), identity
        if op in IN_MEMORY:
            cuts, depth = accesses[0].cuts if op == "view" else frozenset(), 0
        else:
            cuts = frozenset().union(*(arg.cuts for arg in args))
            depth = 1 + max((arg.depth for arg in args), default=0)
        value = Value(op, key[1], width, dtype, key[4], payload, cuts, depth)
        return self._values.setdefault(key, value)

    def declare(self, node: Node, op: str, number: Any) -> None:
        """Say where an input of the graph comes from."""
        self._lowered[node] = (
            _whole(self._value(op, (), node.size, node.dtype, (), number)) if node.size else ()
        )

    def lower(self, root: Node) -> Pieces:
        for node in in_order([root], lambda n: () if n in self._lowered else n.args):
            if node not in self._lowered:
                self._lowered[node] = (
                    self._lower(node, *[self._lowered[a] for a in node.args]) if node.size else ()
                )
        return self._lowered[root]

    def _lower(self, node: Node, *args: Pieces) -> Pieces:
        match node.op:
            case "literal":
                return (Piece(self.literal(node.value, node.dtype), node.size),)
            case "constant":
                return _whole(self._value("constant", (), node.size, node.dtype, (), node.value))
            case "forward_loop" | "backward_loop" | "result":
                empty = _whole(self.literal(0, node.dtype))  # even that needs an address
                inputs = [self.in_memory(arg or empty) for arg in args]
                return _whole(self._value(node.op, inputs, node.size, node.dtype, (), node.value))
            case "eliminate":
                block, form = self.in_memory(args[0]), node.index[0].tolist()
                return _whole(self._value(node.op, [block], node.size, node.dtype, (), form))
            case "take":
                return self._take(args[0], node.index[0])
            case "place":
                return self._place(args, node.index, node.size)
            case "sum" | "max":
                return self._reduce(node.op, args[0], node.index[0], node.size)
            case "product":
                return self._product(args[0], node.value)
            case "lookup":
                position = self._position(args[1], node.index[0])
                table = self.in_memory(args[0])
                return (
                    Piece(
                        self._value("lookup", [table, position], position.width, node.dtype),
                        node.size,
                    ),
                )
            case "scatter":
                return self._scatter(
                    "sum", args[0], self._position(args[1], node.index[0]), node.size
                )
        return self.elementwise(node.op, args, node.dtype)

    def flushed(self, node: Node) -> Pieces:
        """A carried gradient, with zeros where it has underflowed, since those are very slow."""
        if not (grad := self.lower(node)):
            return grad
        tiny, zero = (
            (Piece(self.literal(number, node.dtype), node.size),)
            for number in (np.finfo(node.dtype).tiny, 0)
        )
        size = self.elementwise("absolute", [grad], node.dtype)
        is_tiny = self.elementwise("less", [size, tiny], np.dtype(bool))
        return self.elementwise("where", [is_tiny, zero, grad], node.dtype)

    def literal(self, number: Any, dtype: np.dtype) -> Value:
        return self._value("literal", (), 1, dtype, (), dtype.type(number).item())

    def elementwise(self, op: str, args: Sequence[Pieces], dtype: np.dtype) -> Pieces:
        """Apply `op` to values of one width."""

        def edges_of(args: Sequence[Pieces]) -> list[int]:
            return sorted(
                {_width_of(args[0]), *(start for arg in args for start in starts_of(arg))}
            )

        has_cuts = any(piece.value.cuts for arg in args for piece in arg)
        if len(edges_of(args)) > (2 if has_cuts else 1 + _MOST_PIECES):
            args = [arg if len(arg) == 1 else _whole(self.in_memory(arg)) for arg in args]
        pieces = []
        for start, stop in itertools.pairwise(edges_of(args)):
            values = self._in_one_nest([self._slice(arg, start, stop)[0] for arg in args])
            pieces.append(Piece(self._apply(op, values, dtype), stop - start))
        return tuple(pieces)

    def _apply(self, op: str, args: Sequence[Value], dtype: np.dtype) -> Value:
        if op == "add" and (zero := self.literal(0, dtype)) in args:
            return args[args[0] is zero]
        return self._value(op, args, max(arg.width for arg in args), dtype)

    def _in_one_nest(
        self, pieces: Sequence[Piece], cuts: frozenset[int] = frozenset()
    ) -> list[Value]:
        """The values, with a copy in place of each that no one loop could take with the others."""
        values = []
        for piece in pieces:
            values.append(piece.value if nest(cuts | piece.value.cuts) else self._join([piece]))
            cuts |= values[-1].cuts
        return values

    def _slice(self, pieces: Pieces, start: int, stop: int) -> Pieces:
        sliced = []
        for value, width in pieces:
            first, last = max(start, 0), min(stop, width)
            if first < last:
                sliced.append(Piece(self._slice_value(value, first, last), last - first))
            start, stop = start - width, stop - width
        return tuple(sliced)

    def _slice_value(self, value: Value, start: int, stop: int) -> Value:
        def is_computed(value: Value) -> bool:
            return value.width > 1 and value.op not in IN_MEMORY and value.op != "lookup"

        if value.width in (1, stop - start):
            return value
        is_costly = value.depth > _DEEPEST_SLICE or (stop - start) * _MOST_PIECES < value.width
        if value.cuts or not is_computed(value) or is_costly:
            return self._view(value, np.arange(start, stop))
        sliced: dict[Value, Value] = {}
        for part in in_order([value], lambda v: v.args if is_computed(v) else ()):
            if is_computed(part):
                sliced[part] = self._apply(part.op, [sliced[arg] for arg in part.args], part.dtype)
            else:
                sliced[part] = self._slice_value(part, start, stop)
        return sliced[value]

    def _take(self, pieces: Pieces, index: np.ndarray) -> Pieces:
        if (index == index[0]).all():
            return (
                Piece(self._slice(pieces, int(index[0]), int(index[0]) + 1)[0].value, len(index)),
            )
        if (np.diff(index) == 1).all():
            return self._slice(pieces, int(index[0]), int(index[-1]) + 1)
        value = pieces[0].value if len(pieces) == 1 else self.in_memory(pieces)
        return (Piece(self._view(value, index), len(index)),)

    def _view(self, value: Value, index: np.ndarray) -> Value:
        """`value[index]`, read from memory."""
        if value.width == 1:
            return value
        if value.op == "view":
            value, index = value.args[0], value.accesses[0].at(index)
        value = self.in_memory(_whole(value))
        index = index[:1] if (index == index[0]).all() else index
        if (access := Access.of(index)) == Access.contiguous(value.width):
            return value
        if access is not None:
            return self._value("view", [value], len(index), value.dtype, [access])
        runs = np.split(index, 1 + np.flatnonzero(np.diff(index) != 1))
        if len(runs) <= 4:  # as in a roll
            return self._join([Piece(self._view(value, run), len(run)) for run in runs])
        return self._value("lookup", [value, self._table(index)], len(index), value.dtype)

    def _table(self, index: np.ndarray) -> Value:
        return self._value("constant", (), len(index), index.dtype, (), Unbatched(index))

    def _position(self, offset: Pieces, base: np.ndarray) -> Value:
        pieces = (
            self.elementwise("add", [offset, _whole(self._table(base))], base.dtype)
            if base.any()
            else offset
        )
        return pieces[0].value if len(pieces) == 1 else self.in_memory(pieces)

    def _place(self, parts: Sequence[Pieces], targets: Sequence[np.ndarray], size: int) -> Pieces:
        dtype = parts[0][0].value.dtype
        pieces = [piece for part in parts for piece in part]
        places = [
            t for part, index in zip(parts, targets, strict=True) for t in _split(index, part)
        ]
        gaps = np.setdiff1d(np.arange(size), np.concatenate(places), assume_unique=True)
        in_runs = all((np.diff(index) == 1).all() for index in places)
        for gap in np.split(gaps, 1 + np.flatnonzero(np.diff(gaps) != 1)) if in_runs else [gaps]:
            if len(gap):
                pieces.append(Piece(self.literal(0, dtype), len(gap)))
                places.append(gap)
        if in_runs and len(pieces) <= _MOST_PIECES:
            return tuple(pieces[k] for k in np.argsort([index[0] for index in places]))
        accesses = [access for index in places if (access := Access.of(index))]
        if len(accesses) == len(places):
            return _whole(self._join(pieces, accesses))
        return self._reduce("sum", tuple(itertools.chain(*parts)), np.concatenate(targets), size)

    def _reduce(self, op: str, pieces: Pieces, targets: np.ndarray, size: int) -> Pieces:
        """Each piece is reduced on its own, and their results are combined."""
        dtype = pieces[0].value.dtype
        total: Pieces = ()
        for piece, index in zip(pieces, _split(targets, pieces), strict=True):
            if (access := Access.of(index)) == Access.contiguous(size):
                part: Pieces = (piece,)
            elif op == "sum" and (product := self._row_product(piece.value, index, size)):
                part = _whole(product)
            elif access is None:
                part = self._scatter(op, (piece,), self._table(index), size)
            else:
                values = self._in_one_nest([piece], access.cuts)
                part = _whole(self._value(op, values, size, dtype, [access]))
            total = (
                self.elementwise("add" if op == "sum" else "maximum", [total, part], dtype)
                if total
                else part
            )
        return total

    def _scatter(self, op: str, values: Pieces, position: Value, size: int) -> Pieces:
        width = _width_of(values)
        piece = values[0] if len(values) == 1 else _whole(self.in_memory(values))[0]
        args = self._in_one_nest([piece, Piece(position, width)])
        return _whole(
            self._value("scatter", args, size, piece.value.dtype, [Access.contiguous(width)], op)
        )

    def _product(self, vectors: Pieces, matrix: Unbatched) -> Pieces:
        """The kernel writes whole SIMD vectors, so each of its results is padded."""
        (depth, width), left = matrix.shape, self.in_memory(vectors)
        count, padded = left.width // depth, round_up(width, LINE // left.dtype.itemsize)
        product = self._value("product", [left], count * padded, left.dtype, (), matrix)
        return _whole(
            self._view(product, np.arange(count * padded).reshape(count, -1)[:, :width].ravel())
        )

    def _row_product(self, terms: Value, targets: np.ndarray, size: int) -> Value | None:
        """The sums of these terms, if they are the product of two large matrices of one row."""
        if terms.op != "multiply" or terms.dtype != self._real:
            return None
        if any(arg.op != "view" or arg.width != len(targets) for arg in terms.args):
            return None
        if not (found := as_product(Access.of(targets), *(a.accesses[0] for a in terms.args))):
            return None
        left, right, result = found
        (height, depth), width = left.shape, right.shape[1]
        if result.size != size or min(height, depth, width) < _SMALLEST_PRODUCT:
            return None
        a, b = (arg.args[0] for arg in terms.args)
        if right[0, 1] - right[0, 0] != 1 == left[1, 0] - left[0, 0]:  # the transpose needs no copy
            a, b, left, right, result, height, width = (
                b,
                a,
                right.T,
                left.T,
                result.T,
                width,
                height,
            )
        b = self.in_memory(_whole(self._view(b, right.ravel())))
        padded = round_up(width, LINE // terms.dtype.itemsize)
        first, down, across = left[0, 0], left[1, 0] - left[0, 0], left[0, 1] - left[0, 0]
        form = list(map(int, (height, depth, width, first, down, across)))
        product = self._value("row_product", [a, b], height * padded, terms.dtype, (), form)
        places = np.arange(height * padded).reshape(height, -1)[:, :width]
        return self._view(product, places.ravel()[np.argsort(result.ravel())])

    def in_memory(self, pieces: Pieces) -> Value:
        """A value that holds all of `pieces` in one stretch of memory."""
        value, width = pieces[0]
        is_strided = value.op == "view" and not value.accesses[0].is_contiguous
        if len(pieces) == 1 and value.op in IN_MEMORY and value.width == width and not is_strided:
            return value
        return self._join(pieces)

    def _join(self, pieces: Sequence[Piece], accesses: Sequence[Access] = ()) -> Value:
        starts = starts_of(tuple(pieces))
        accesses = accesses or [
            Access.contiguous(p.width, s) for p, s in zip(pieces, starts, strict=True)
        ]
        values = [self._in_one_nest([p], a.cuts)[0] for p, a in zip(pieces, accesses, strict=True)]
        return self._value("join", values, _width_of(tuple(pieces)), values[0].dtype, accesses)


def _split(index: np.ndarray, pieces: Pieces) -> list[np.ndarray]:
    return np.split(index, starts_of(pieces)[1:])
