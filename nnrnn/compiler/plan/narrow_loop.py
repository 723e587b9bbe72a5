"""The plan of the narrow layout: one kernel for each sweep, with the loop over time inside it.

The state stays in registers. The forward sweep saves nothing but that state, and the backward sweep
computes each step again from it. Inputs and outputs pass, a chunk of steps at a time, through
*tiles*, in which the rows of a block lie side by side.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...trace import Sweep, TracedStep
from ...trace.graph import Node
from ...trace.unbatched import totals_in
from ..layout import LINE, round_up, stored_as
from ..lower.scalars import BOOL, Scalar, Scalars, is_smooth
from .narrow_order import sections_of

_TILE_BYTES = 24_000  # all tiles of a chunk should stay in the fastest cache

Lines: TypeAlias = tuple[int, ...]  # positions in `NarrowLoop.lines`, one for each element of a row


class Tiled(NamedTuple):
    """An array whose rows the kernel reads or writes.

    Attributes:
        role: "stream", "carried" and "context" are read. "emitted", "final" and "row_sum" are
            written, from the values in `lines`.
        number: Its place among the arrays of that role.
        position: Its place in the call's table of arrays, or None for the mask.
    """

    role: str
    number: int
    size: int
    dtype: str
    lines: Lines = ()
    position: int | None = None

    @property
    def is_stepwise(self) -> bool:
        return self.role in ("stream", "emitted")


class NarrowLoop(NamedTuple):
    """All that shapes the code of a narrow kernel."""

    real: str
    lanes: int
    is_backward: bool
    stops_itself: bool
    lines: tuple[Scalar, ...]
    arrays: tuple[Tiled, ...]
    totals_position: int  # of the array for each part's totals. The constants follow it
    constants: int
    totals: Lines
    saves: Lines  # what the forward sweep saves at each step
    saved_types: tuple[str, ...]
    steps_in_a_vector: int  # this and the next two are explained in narrow_order.py
    sections: tuple[int, ...]
    passed: Lines

    def itemsize(self, dtype: str) -> int:
        return stored_as(np.dtype(dtype), np.dtype(self.real)).itemsize

    @property
    def span(self) -> int:
        """The steps in a chunk."""
        size = sum(a.size * self.itemsize(a.dtype) for a in self.arrays if a.is_stepwise)
        size += sum(self.itemsize(self.lines[line].dtype) for line in self.passed)
        return min(256, max(16, _TILE_BYTES // (1 + size * self.lanes) // 16 * 16))

    def tile_offsets(self) -> list[int]:
        """Where the tiles of the arrays and of the passed lines start, and where they end."""
        span = self.span
        tiles = [(a.size * (span if a.is_stepwise else 1), a.dtype) for a in self.arrays]
        tiles += [(span, self.lines[line].dtype) for line in self.passed]
        sizes = [round_up(n, self.lanes) * self.lanes * self.itemsize(dtype) for n, dtype in tiles]
        return [0, *itertools.accumulate(round_up(size, LINE) for size in sizes)]

    def saved_offsets(self) -> list[int]:
        """The same for the saved values of one step of one block."""
        sizes = [self.lanes * self.itemsize(dtype) for dtype in self.saved_types]
        return np.cumsum([0, *sizes]).tolist()  # type: ignore[no-any-return]


class NarrowPlan:
    """The kernels of a trace. With `masked`, each sweep reads the mask as stream number -1."""

    def __init__(self, trace: TracedStep, lanes: int, masked: bool, most_lanes: int) -> None:
        self._real, self._lanes, self._most_lanes = trace.graph.dtype, lanes, most_lanes
        self._weight_count = len(trace.weights)
        forward, backward = trace.forward, trace.backward
        self.scalars = Scalars(is_smooth([*forward.updated, *forward.emitted]))
        streams = (backward or forward).streams
        for op, nodes in (
            ("stream", streams),
            ("context", forward.context),
            ("carried", forward.carried),
        ):
            for number, node in enumerate(nodes):
                self.scalars.declare(node, op, number)
        for number, node in enumerate(backward.carried if backward else ()):
            self.scalars.declare(node, "carried", len(forward.carried) + number)
            self.scalars.late.update(self.scalars.unroll(node) if lanes < most_lanes else ())
        self._mask = self.scalars.line("stream", BOOL, source=(-1, 0)) if masked else None

        unrolled = [self._unroll(sweep) for sweep in (forward, backward) if sweep]
        old_state = [line for node in forward.carried for line in self.scalars.unroll(node)]
        read_back = self._needed(*unrolled[1]) if backward else {}
        self._saved = {line: k for k, line in enumerate(filter(read_back.__contains__, old_state))}
        self.loops = [self._loop(forward, *unrolled[0], first_carried=0)]
        if backward:
            self.loops.append(
                self._loop(backward, *unrolled[1], len(forward.carried), is_backward=True)
            )

    def _unroll(self, sweep: Sweep) -> tuple[list[Tiled], list[int]]:
        """The arrays that a sweep writes, and its terms of the totals."""
        scalars = self.scalars

        def unless_masked(lines: list[int], dtype: np.dtype, old: Node | None = None) -> list[int]:
            if self._mask is None:
                return lines
            others = scalars.unroll(old) if old else [scalars.number(0, dtype)] * len(lines)
            return [
                scalars.apply("where", dtype, self._mask, *pair)
                for pair in zip(lines, others, strict=True)
            ]

        written = []
        for role, nodes in (
            ("emitted", sweep.emitted),
            ("final", sweep.updated),
            ("row_sum", sweep.row_sums),
        ):
            for number, node in enumerate(nodes):
                old = sweep.carried[number] if role == "final" else None
                lines = unless_masked(scalars.unroll(node), node.dtype, old)
                written.append(Tiled(role, number, node.size, node.dtype.name, tuple(lines)))
        terms = [
            line for leaf in totals_in(sweep.totals) for line in scalars.unroll_total(leaf.total)
        ]
        return written, unless_masked(terms, self._real)

    def _needed(self, written: Sequence[Tiled], more: Sequence[int]) -> dict[int, int]:
        """The lines that these need, each with its position among them."""
        needed = {*more, *(line for array in written for line in array.lines)}
        for position in range(max(needed, default=-1), -1, -1):
            if position in needed:
                needed.update(self.scalars.lines[position].args)
        return {position: new for new, position in enumerate(sorted(needed))}

    def _loop(
        self,
        sweep: Sweep,
        written: list[Tiled],
        totals: list[int],
        first_carried: int,
        is_backward: bool = False,
    ) -> NarrowLoop:
        saves = [] if is_backward else list(self._saved)
        positions, lines = self._needed(written, totals + saves), []

        def moved(old: Sequence[int]) -> Lines:
            return tuple(positions[line] for line in old)

        for position in positions:
            line = self.scalars.lines[position]
            if line.op == "carried" and line.source[0] < first_carried:
                line = line._replace(op="saved", source=(self._saved[position],))
            elif line.op == "carried":
                line = line._replace(source=(line.source[0] - first_carried, line.source[1]))
            lines.append(line._replace(args=moved(line.args)))

        used = {(line.op, line.source[0]) for line in lines if line.source}
        read = [Tiled("stream", -1, 1, "bool")] if ("stream", -1) in used else []
        table = itertools.count()
        inputs = {"stream": sweep.streams, "carried": sweep.carried, "context": sweep.context}
        for role, nodes in inputs.items():
            for number, (node, place) in enumerate(zip(nodes, table, strict=False)):
                if role == "carried" or (role, number) in used:
                    read.append(Tiled(role, number, node.size, node.dtype.name, position=place))
        table = itertools.count(next(table) + self._weight_count)
        arrays = (*read, *(a._replace(lines=moved(a.lines), position=next(table)) for a in written))
        state = [line for array in arrays if array.role == "final" for line in array.lines]
        steps = 1 if sweep.stops_itself else max(1, self._most_lanes // self._lanes)
        return NarrowLoop(
            self._real.name,
            self._lanes,
            is_backward,
            sweep.stops_itself,
            tuple(lines),
            arrays,
            next(table),
            len(self.scalars.constants),
            moved(totals),
            moved(saves),
            tuple(self.scalars.lines[line].dtype for line in self._saved),
            steps,
            *sections_of(lines, [*state, *moved(saves)], steps),
        )
