"""Write the LLVM code of one fused loop of the wide layout."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numba.core import cgutils

from ..plan.wide_loop import Line, Walk, WideLoop
from . import target
from .operations import Operations
from .tiles import in_pieces, smaller
from .vector import (
    I32,
    I64,
    find_operand,
    first_lanes,
    offset,
    prefetch,
    read_at,
    read_some,
    size_of,
    write_at,
    write_some,
)

# Each line is computed in the outermost place that it can be:
_ONCE, _EACH_ROW, _EACH_RUN, _EACH_VECTOR = range(4)
_WRITES = "store", "scatter", "fill"


class WideKernel:
    """For each row, for each run of elements along the innermost axis, for each vector of it."""

    def __init__(self, builder: Any, code: WideLoop, args: Any, frame: Any, rows: Any) -> None:
        self.builder, self.code = builder, code
        self.lanes = target.host().vector_bytes // np.dtype(code.real).itemsize
        self.lanes = min(self.lanes, 1 << (code.run - 1).bit_length()) if code.run else self.lanes
        self.ops = Operations(builder, code.real, self.lanes)
        self.values: dict[int, Any] = {}
        self.depths: list[int] = []
        for line in code.lines:
            self.depths.append(self._depth(line))
        self._read_arguments(args, frame)
        self.run_offsets: list[Any] = []  # for each walk, in elements
        self.column, self.count = I64(0), I64(1)  # this vector's first element, and its length
        self.totals: dict[int, Any] = {}  # the registers of the reductions under way, by line
        self._lines_at(_ONCE)
        with cgutils.for_range(builder, rows) as loop:
            self.starts = {
                n: offset(builder, a, loop.index, s) for n, (a, s) in self.places.items()
            }
            self._row()

    def _depth(self, line: Line) -> int:
        if line.op == "literal":
            return _ONCE
        if line.op in ("load", "store"):
            if line.walk is None:
                return _EACH_ROW
            return (
                _EACH_RUN
                if line.op == "load" and self.code.walks[line.walk].inner == 0
                else _EACH_VECTOR
            )
        if line.op in _WRITES:
            return _EACH_VECTOR if line.op == "scatter" and self.code.axes else _EACH_ROW
        return max(
            [_EACH_ROW if line.op == "lookup" else _ONCE, *(self.depths[a] for a in line.args)]
        )

    def _read_arguments(self, args: Any, frame: Any) -> None:
        builder, code = self.builder, self.code

        def word(index: int) -> Any:
            return read_at(builder, I64, offset(builder, args, I64(index), 8))

        self.sizes = [word(axis) for axis in range(code.axes)]
        self.sizes[-1:] = [I64(code.run)] if code.run else self.sizes[-1:]
        self.strides = [
            [word(code.axes * (1 + w) + k) for k in range(code.axes)]
            for w in range(len(code.walks))
        ]
        self.places: dict[int, Any] = {}
        self.fill_sizes: dict[int, Any] = {}
        index = code.axes * (1 + len(code.walks))
        for number, line in enumerate(code.lines):
            if line.op == "literal":
                stored = "float64" if np.dtype(line.dtype).kind == "f" else "int64"
                self.values[number] = self.ops.read_one(
                    offset(builder, args, I64(index), 8), line.dtype, stored
                )
                index += 1
            elif line.op in ("load", "lookup", *_WRITES):
                self.places[number] = find_operand(builder, args, frame, I64(index))
                if line.op == "fill":
                    self.fill_sizes[number] = word(index + 2)
                index += 3 if line.op == "fill" else 2

    def _row(self) -> None:
        builder, code, ops = self.builder, self.code, self.ops
        for number, size in self.fill_sizes.items():
            line = code.lines[number]
            start = ops.before_store(ops.identity(str(line.combine), line.dtype), line.dtype)
            with cgutils.for_range_slice(builder, I64(0), size, I64(self.lanes)) as (j, _):
                address = offset(builder, self.starts[number], j, size_of(start.type))
                write_some(builder, address, builder.sub(size, j), start)
        self._lines_at(_EACH_ROW)
        if not code.axes:
            return
        outer = self.sizes[: -2 if code.by_columns else -1]
        with ExitStack() as loops:
            indices = [
                loops.enter_context(cgutils.for_range(builder, size)).index for size in outer
            ]
            if code.by_columns:
                self._each_vector(lambda: self._column(indices))
            else:
                self._run(indices, lambda: self._each_vector(lambda: self._lines_at(_EACH_VECTOR)))

    def _each_vector(self, body: Callable[[], None]) -> None:
        """Whole vectors come first, with no mask, which would stall a load that follows a store."""
        builder, size = self.builder, self.sizes[-1]
        if self.code.run:
            for start in range(0, self.code.run, self.lanes):
                self.column, self.count = I64(start), I64(min(self.lanes, self.code.run - start))
                body()
            return
        whole = builder.and_(size, I64(-self.lanes))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(self.lanes)) as (self.column, _):
            self.count = I64(self.lanes)
            body()
        with builder.if_then(builder.icmp_signed("<", whole, size)):
            self.column, self.count = whole, builder.sub(size, whole)
            body()

    def _locate(self, indices: list[Any]) -> None:
        """Find where each walk's run begins."""
        self.run_offsets = []
        for walk, strides in zip(self.code.walks, self.strides, strict=True):
            elements = I64(0)
            for moves, index, stride in zip(walk.moves, indices, strides, strict=False):
                elements = offset(self.builder, elements, index, stride) if moves else elements
            self.run_offsets.append(elements)

    def _start_totals(self, is_chosen: Callable[[Walk], bool]) -> dict[int, Any]:
        """A register for each reduction along a chosen walk."""
        totals = {
            number: cgutils.alloca_once_value(
                self.builder, self.ops.identity(line.combine, line.dtype)
            )
            for number, line in enumerate(self.code.lines)
            if line.combine and line.walk is not None and is_chosen(self.code.walks[line.walk])
        }
        self.totals |= totals
        return totals

    def _run(self, indices: list[Any], vectors: Callable[[], None]) -> None:
        self._locate(indices)
        self._lines_at(_EACH_RUN)
        totals = self._start_totals(lambda walk: walk.inner == 0)
        vectors()
        for number in totals:
            line, total = self.code.lines[number], self.builder.load(self.totals.pop(number))
            value = self.ops.across_lanes(str(line.combine), line.dtype, total)
            self._write_one(line, self._run_address(number), value)

    def _column(self, indices: list[Any]) -> None:
        """The same vector of each run in turn."""
        totals = self._start_totals(lambda walk: walk.inner == 1 and not walk.moves[-1])
        with cgutils.for_range(self.builder, self.sizes[-2]) as loop:
            self._run([*indices, loop.index], lambda: self._lines_at(_EACH_VECTOR))
        self._locate([*indices, I64(0)])
        for number in totals:
            self._store(number, self.code.lines[number], self.builder.load(self.totals.pop(number)))

    def _lines_at(self, depth: int) -> None:
        """The stores come last, so that no load has to wait for one."""
        lines = [(n, line) for n, line in enumerate(self.code.lines) if self.depths[n] == depth]
        for number, line in lines:
            args = [self.values[arg] for arg in line.args]
            if line.op == "load":
                self.values[number] = self._load(number, line)
            elif line.op == "lookup":
                self.values[number] = self._lookup(number, line, args[0], depth == _EACH_VECTOR)
            elif line.op not in ("literal", *_WRITES):
                operand_dtype = self.code.lines[line.args[-1]].dtype
                self.values[number] = self.ops.apply(line.op, line.dtype, operand_dtype, *args)
        for number, line in lines:
            if line.op == "store":
                self._store(number, line, self.values[line.args[0]])
            elif line.op == "scatter":
                self._scatter(number, line, *(self.values[arg] for arg in line.args))

    def _itemsize(self, number: int) -> int:
        return size_of(self.ops.stored_type(self.code.lines[number].dtype))

    def _run_address(self, number: int) -> Any:
        walk = self.code.lines[number].walk
        elements = I64(0) if walk is None else self.run_offsets[walk]
        return offset(self.builder, self.starts[number], elements, self._itemsize(number))

    def _vector_address(self, number: int, line: Line) -> Any:
        """The address of a contiguous vector, or a list of the addresses of its elements."""
        assert line.walk is not None
        builder, start, size = self.builder, self._run_address(number), self._itemsize(number)
        if self.code.walks[line.walk].inner == 1:
            address = offset(builder, start, self.column, size)
            if (
                line.is_saved
            ):  # saved values outgrow the caches, and lie too far apart to be foreseen
                prefetch(builder, offset(builder, address, self.places[number][1], 3))
            return address
        step = builder.mul(self.strides[line.walk][-1], I64(size))
        first = offset(builder, start, self.column, step)
        return [offset(builder, first, lane, step) for lane in self._real_lanes()]

    def _real_lanes(self) -> list[Any]:
        """The number of each lane of this vector. Past its end, that of the last one repeats."""
        last = self.builder.sub(self.count, I64(1))
        return [smaller(self.builder, I64(lane), last) for lane in range(self.lanes)]

    def _read(self, address: Any, dtype: str) -> Any:
        """Scattered elements are loaded one by one, since some processors gather very slowly."""
        builder, kind = self.builder, self.ops.stored_type(dtype)
        if isinstance(address, list):
            vector = kind(None)
            for lane, place in enumerate(address):
                number = read_at(builder, kind.element, place)
                vector = builder.insert_element(vector, number, I32(lane))
        else:
            vector = read_some(builder, kind, address, self.count)
        return self.ops.after_load(vector, dtype)

    def _load(self, number: int, line: Line) -> Any:
        if self.depths[number] < _EACH_VECTOR:
            return self.ops.read_one(self._run_address(number), line.dtype)
        return self._read(self._vector_address(number, line), line.dtype)

    def _addresses(self, number: int, start: Any, positions: Any) -> list[Any]:
        builder = self.builder
        picked = [builder.extract_element(positions, lane) for lane in self._real_lanes()]
        return [offset(builder, start, position, self._itemsize(number)) for position in picked]

    def _lookup(self, number: int, line: Line, positions: Any, each_lane: bool) -> Any:
        start = self.starts[number]
        start = read_at(self.builder, I64, start) if line.is_indirect else start
        if each_lane:
            return self._read(self._addresses(number, start, positions), line.dtype)
        position = self.builder.extract_element(positions, I32(0))
        address = offset(self.builder, start, position, self._itemsize(number))
        return self.ops.read_one(address, line.dtype)

    def _write_one(self, line: Line, address: Any, value: Any) -> None:
        """Write the first lane of `value`."""
        builder, ops = self.builder, Operations(self.builder, self.code.real, 1)
        value = builder.bitcast(builder.extract_element(value, I32(0)), ops.type_of(line.dtype))
        if line.adds_to_memory:
            old = ops.read_one(address, line.dtype)
            value = ops.combine(str(line.combine), line.dtype, old, value)
        write_at(builder, address, ops.before_store(value, line.dtype))

    def _store(self, number: int, line: Line, value: Any) -> None:
        builder, ops = self.builder, self.ops
        if line.walk is None:
            self._write_one(line, self.starts[number], value)
        elif number in self.totals:
            total = builder.load(self.totals[number])
            combined = ops.combine(str(line.combine), line.dtype, total, value)
            inside = first_lanes(builder, value.type, self.count)
            builder.store(builder.select(inside, combined, total), self.totals[number])
        elif not isinstance(address := self._vector_address(number, line), list):
            if line.adds_to_memory:
                value = ops.combine(
                    str(line.combine), line.dtype, self._read(address, line.dtype), value
                )
            write_some(builder, address, self.count, ops.before_store(value, line.dtype))
        else:
            self._write_each(line, address, value)

    def _scatter(self, number: int, line: Line, value: Any, positions: Any) -> None:
        self._write_each(line, self._addresses(number, self.starts[number], positions), value)

    def _write_each(self, line: Line, addresses: Any, value: Any) -> None:
        """One lane at a time, since several may have the same address."""
        for lane, piece in enumerate(in_pieces(self.builder, value, 1)):
            with self.builder.if_then(self.builder.icmp_signed("<", I64(lane), self.count)):
                self._write_one(line, addresses[lane], piece)
