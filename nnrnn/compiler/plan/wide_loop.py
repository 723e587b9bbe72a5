"""One fused loop of the wide layout: for each row, for each vector of it, load, compute and store.

Sizes, strides, addresses and literals all reach the loop through its table of arguments. So its
code serves a step of any size, unless it has an inner axis so short that it is written out.
"""

from __future__ import annotations

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from ..layout import LINE, SAVED, Place
from ..lower.access import Access
from ..lower.costs import CYCLES_FOR_AN_INSTRUCTION, instructions_in
from ..lower.vectors import Value


class Line(NamedTuple):
    """One operation of a loop: an element-wise function of earlier lines, or one of these.

    | `op`      | Arguments in the table | Does                                               |
    |-----------|------------------------|----------------------------------------------------|
    | `literal` | its bits               | gives a number                                     |
    | `load`    | a place                | reads memory along `walk`                          |
    | `lookup`  | a place                | reads memory at the positions `args[0]`            |
    | `fill`    | a place, a size        | starts a row's reduction, before anything else     |
    | `store`   | a place                | writes `args[0]` along `walk`                      |
    | `scatter` | a place                | combines `args[0]` into the positions `args[1]`    |
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    walk: int | None = None  # a position in `WideLoop.walks`, or None for one number in each row
    combine: str | None = None  # "sum" or "max"
    adds_to_memory: bool = False  # whether a store combines with what is there
    is_saved: bool = False  # whether its place is in the saved values, which are worth prefetching
    is_indirect: bool = False  # whether its place holds the address of the table


class Walk(NamedTuple):
    """What the code needs to know of the strides that some loads and stores share."""

    moves: tuple[bool, ...]  # for each outer axis, whether its stride is not 0
    inner: int | None  # the innermost stride if it is 0 or 1


class WideLoop(NamedTuple):
    """All that shapes the code of a loop. Its table starts with the sizes and the strides."""

    real: str
    axes: int
    walks: tuple[Walk, ...]
    lines: tuple[Line, ...]
    #: Whether the last two loops change places, so that sums down a column can stay in registers.
    by_columns: bool = False
    run: int = 0  # the size of the innermost axis, if it is written out


def bits_of(number: Any, dtype: np.dtype) -> int:
    """A literal as a word of the table: a float64's bits, or the integer itself."""
    form = "d" if dtype.kind == "f" else "Q" if dtype.kind == "u" else "q"
    return int(struct.unpack("q", struct.pack(form, number))[0])


class _Entry(NamedTuple):
    line: Line
    arguments: list[Any]
    access: Access | None = None
    result_size: int = 0  # of a reduction that this store begins


class LoopBuilder:
    """Collects the lines of a loop over `width` elements of each row."""

    def __init__(self, width: int, real: np.dtype) -> None:
        self.width, self.real = width, real
        self.positions: dict[Value, int] = {}
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def _define(self, value: Value, entry: _Entry) -> None:
        self.positions[value] = len(self._entries)
        self._entries.append(entry)

    def literal(self, value: Value) -> None:
        self._define(
            value, _Entry(Line("literal", value.dtype.name), [bits_of(value.payload, value.dtype)])
        )

    def load(self, value: Value, place: Place, access: Access) -> None:
        self._define(
            value, _Entry(Line("load", value.dtype.name), [place.after(access.offset)], access)
        )

    def lookup(self, value: Value, table: Place, is_indirect: bool) -> None:
        line = Line(
            "lookup", value.dtype.name, (self.positions[value.args[1]],), is_indirect=is_indirect
        )
        self._define(value, _Entry(line, [table]))

    def compute(self, value: Value, op: str | None = None) -> None:
        args = tuple(self.positions[arg] for arg in value.args)
        self._define(value, _Entry(Line(op or value.op, value.dtype.name, args), []))

    def store(
        self, value: Value, place: Place, access: Access, combine: str | None = None, size: int = 0
    ) -> None:
        """Write `value`. With `combine`, reduce it into what is there, or `size` new elements."""
        line = Line("store", value.dtype.name, (self.positions[value],), combine=combine)
        self._entries.append(_Entry(line, [place.after(access.offset)], access, size))

    def scatter(self, value: Value, place: Place, starts_anew: bool) -> None:
        args = tuple(self.positions[arg] for arg in value.args)
        line = Line("scatter", value.dtype.name, args, combine=value.payload)
        self._entries.append(_Entry(line, [place], None, value.width if starts_anew else 0))

    def _axes(self) -> tuple[list[int], dict[Access, tuple[int, ...]]]:
        """The sizes of the loops, outermost first, and each access's strides along them.

        The innermost loop runs along the axis on which the fewest operands need a gather.
        """
        accesses = [entry.access for entry in self._entries if entry.access and entry.access.sizes]
        cuts = sorted({1, *(cut for access in accesses for cut in access.cuts)} - {self.width})
        sizes = [
            outer // inner for inner, outer in zip(cuts, [*cuts[1:], self.width], strict=False)
        ]
        strides = {a: (a.at(np.array(cuts)) - a.offset).tolist() for a in accesses}
        gathers = [
            sum(strides[a][axis] not in (0, 1) for a in accesses) for axis in range(len(cuts))
        ]
        order = sorted(range(len(cuts)), key=lambda axis: (axis == np.argmin(gathers), -axis))
        return [sizes[k] for k in order], {
            a: tuple(s[k] for k in order) for a, s in strides.items()
        }

    def finish(self, lanes: int, may_unroll: bool) -> tuple[WideLoop, list[Any]]:
        """The loop's code, and its arguments: numbers, and places that stand for two numbers."""
        sizes, strides = self._axes()
        walks = list(dict.fromkeys(strides.values()))
        lines, arguments = [], [*sizes, *(stride for walk in walks for stride in walk)]
        fills = []
        for line, own, access, size in self._entries:
            steps = strides.get(access, ()) if access else ()
            is_saved = bool(steps) and own[0].buffer.space == SAVED
            line = line._replace(walk=walks.index(steps) if steps else None, is_saved=is_saved)
            if line.combine:
                # Where the innermost loop alone does the reducing, each result is written once.
                once = (
                    line.op == "store"
                    and steps[-1:] == (0,)
                    and _visits_once(sizes[:-1], steps[:-1], size)
                )
                line = line._replace(adds_to_memory=not once)
                if size and not once:
                    start = own[0].after(-access.offset if access else 0)
                    fills.append((Line("fill", line.dtype, combine=line.combine), [start, size]))
            lines.append(line)
            arguments += own
        for line, own in fills:
            lines.append(line)
            arguments += own
        shown = tuple(
            Walk(tuple(map(bool, w[:-1])), w[-1] if w[-1] in (0, 1) else None) for w in walks
        )
        reduced = [shown[line.walk] for line in lines if line.combine and line.walk is not None]
        down = any(walk.inner == 1 and walk.moves[-1:] == (False,) for walk in reduced)
        along = any(walk.inner == 0 for walk in reduced)  # then a run must be a single vector
        # Otherwise a partial vector is added to in memory, and each load waits for the last store.
        most = lanes if along else 8 * lanes if down and sizes[-1] % lanes else 2 * lanes
        by_columns = down and sizes[-1] <= most
        run = sizes[-1] if may_unroll and len(sizes) > 1 and sizes[-1] <= 3 * lanes else 0
        code = WideLoop(self.real.name, len(sizes), shown, tuple(lines), by_columns, run)
        return code, arguments

    def cycles(self) -> float:
        """Roughly, for each row."""
        *outer, inner = self._axes()[0] or [1]
        vectors = math.ceil(inner * self.real.itemsize / LINE)
        body = sum(instructions_in(entry.line.op) for entry in self._entries)
        reductions = sum(entry.line.combine is not None for entry in self._entries)
        return (
            CYCLES_FOR_AN_INSTRUCTION
            * math.prod(outer)
            * (8 + 10 * reductions + vectors * (4 + body))
        )


def _visits_once(sizes: list[int], strides: tuple[int, ...], total: int) -> bool:
    """Whether these loops reach each of `total` neighbouring elements exactly once."""
    reach = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if stride != reach:
            return False
        reach *= size
    return reach == total
