"""Write the LLVM code of one sweep of the narrow layout."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .. import layout as at
from ..lower.scalars import Scalar
from ..plan.narrow_loop import NarrowLoop, Tiled, side_by_side
from . import target
from .gemm import transposed
from .operations import Operations
from .vector import (
    I32,
    I64,
    first_lanes,
    offset,
    prefetch,
    read_at,
    read_some,
    shuffle,
    write_at,
    write_some,
)

_CHANGING = "stream", "carried", "saved"


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


class NarrowKernel:
    """For each block of rows of this part, for each chunk of steps, for each step."""

    def __init__(self, builder: Any, code: NarrowLoop, call: Any, part: Any) -> None:
        self.builder, self.code, self.call = builder, code, call
        self.ops = Operations(builder, code.real, code.lanes)
        words = at.BATCH, at.LENGTH, at.PARTS, at.WORK, at.WORK_SIZE, at.KEPT, at.LITERALS
        self.batch, self.length, parts, work, work_size, self.saved, self.arguments = map(
            self._word, words
        )
        last = range(code.totals_position, code.totals_position + 1 + code.constants)
        self.data = [self._field(array.position, 0) for array in code.arrays]
        self.strides = [read_at(builder, I64, self._field(a.position, 3)) for a in code.arrays]
        self.totals, *self.constants = (self._field(position, 0) for position in last)
        work = offset(builder, work, part, work_size)
        self.tiles = [builder.add(work, I64(start)) for start in code.tile_offsets()]
        self.inputs = {array[:2]: n for n, array in enumerate(code.arrays)}
        self.changes: list[bool] = []  # whether each line may differ from step to step
        for line in code.lines:
            self.changes.append(line.op in _CHANGING or any(self.changes[arg] for arg in line.args))
        self.values: list[Any] = [None] * len(code.lines)

        self.totals = offset(
            builder, self.totals, part, len(code.totals) * code.itemsize(code.real)
        )
        with cgutils.for_range(builder, I64(len(code.totals))) as loop:
            address = offset(builder, self.totals, loop.index, code.itemsize(code.real))
            write_at(builder, address, self.ops.type_of(code.real).element(0))

        self.nans = cgutils.alloca_once_value(builder, self.ops.number(0, "bool"))
        blocks = builder.udiv(builder.add(self.batch, I64(code.lanes - 1)), I64(code.lanes))
        first, end = (
            builder.udiv(builder.mul(blocks, p), parts) for p in (part, builder.add(part, I64(1)))
        )
        with cgutils.for_range_slice(builder, first, end, I64(1)) as (self.block, _):
            self.first_row = builder.mul(self.block, I64(code.lanes))
            self.rows = _smaller(builder, builder.sub(self.batch, self.first_row), I64(code.lanes))
            self._block()
        nans = builder.bitcast(builder.load(self.nans), ir.IntType(code.lanes))
        with builder.if_then(builder.icmp_unsigned("!=", nans, nans.type(0))):
            write_at(builder, builder.add(call, I64(8 * at.FOUND_NAN)), I64(1))

    def _word(self, index: int) -> Any:
        return read_at(self.builder, I64, self.builder.add(self.call, I64(8 * index)))

    def _field(self, position: int | None, number: int) -> Any:
        """A word of one of the call's arrays, or of its mask: 0 is its data, and 3 its strides."""
        builder = self.builder
        if position is None:
            array = self._word(at.MASK)
        else:
            array = read_at(builder, I64, offset(builder, self._word(at.ARRAYS), I64(position), 8))
        return read_at(builder, I64, builder.add(array, I64(at.HEADER + 8 * number)))

    def _having(self, *roles: str) -> list[tuple[int, Tiled]]:
        return [(n, array) for n, array in enumerate(self.code.arrays) if array.role in roles]

    def _read(self, start: Any, element: Any, dtype: str) -> Any:
        """One element of each row, from a tile."""
        address = offset(self.builder, start, element, self.code.lanes * self.code.itemsize(dtype))
        return self.ops.after_load(
            read_at(self.builder, self.ops.stored_type(dtype), address), dtype
        )

    def _write(self, start: Any, element: Any, dtype: str, value: Any) -> None:
        address = offset(self.builder, start, element, self.code.lanes * self.code.itemsize(dtype))
        write_at(self.builder, address, self.ops.before_store(value, dtype))
        if self.code.is_backward:  # which writes nothing but gradients
            is_nan = self.builder.fcmp_unordered("uno", value, value)
            self.builder.store(self.builder.or_(self.builder.load(self.nans), is_nan), self.nans)

    def _move(self, number: int, first_step: Any = None, steps: Any = None) -> None:
        """Copy this block's part of an array into its tile, or out of it."""
        builder, array = self.builder, self.code.arrays[number]
        itemsize = self.code.itemsize(array.dtype)
        stride, columns, start = self.strides[number], I64(array.size), self.data[number]
        if array.is_stepwise:
            start = offset(builder, start, first_step, array.size * itemsize)
            columns = builder.mul(columns, steps)
        start = offset(builder, start, self.first_row, stride)
        if self.code.lanes == 1 and array.is_stepwise:  # a single row is its own tile
            self.tiles[number] = start
        elif array.size:
            is_read = array.role in ("stream", "carried", "context")
            mover = _transposer(builder.module, self.code.lanes, itemsize, is_read)
            ahead = builder.mul(columns, I64(-itemsize if self.code.is_backward else itemsize))
            builder.call(mover, [start, stride, self.rows, columns, self.tiles[number], ahead])

    def _block(self) -> None:
        builder, code, ops = self.builder, self.code, self.ops
        for number, _ in self._having("carried", "context"):
            self._move(number)
        self.state = {
            (array.number, k): cgutils.alloca_once_value(
                builder, self._read(self.tiles[n], I64(k), array.dtype)
            )
            for n, array in self._having("carried")
            for k in range(array.size)
        }
        # A sum builds up in a register for a chunk, and then in memory, to keep its error small.
        terms = [line for _, array in self._having("row_sum") for line in array.lines] + [
            *code.totals
        ]
        places = [
            (self.tiles[n], I64(k))
            for n, array in self._having("row_sum")
            for k in range(array.size)
        ]
        places += [(self.tiles[-1], I64(k)) for k in range(len(code.totals))]
        for place in places:
            self._write(*place, code.real, ops.number(0, code.real))
        self._lines(changing=False)

        span = I64(code.span)
        chunks = builder.udiv(builder.add(self.length, I64(code.span - 1)), span)
        with cgutils.for_range(builder, chunks) as loop:
            cancelled = builder.inttoptr(
                builder.add(self._word(at.OUTERMOST), I64(8 * at.CANCELLED)), I64.as_pointer()
            )
            with builder.if_then(
                builder.icmp_signed("!=", builder.load_atomic(cancelled, "monotonic", 8), I64(0)),
                likely=False,
            ):
                builder.ret_void()
            first = builder.mul(self._in_order(loop.index, chunks), span)
            sums = self._chunk(
                first, _smaller(builder, span, builder.sub(self.length, first)), terms
            )
            for place, total in zip(places, sums, strict=True):
                self._write(
                    *place,
                    code.real,
                    builder.fadd(self._read(*place, code.real), builder.load(total)),
                )
            if code.stops_itself:
                with builder.if_then(builder.icmp_signed("<", self._word(at.LENGTH), self.length)):
                    loop.do_break()

        for number, array in self._having("final"):
            for k in range(array.size):
                self._write(
                    self.tiles[number],
                    I64(k),
                    array.dtype,
                    builder.load(self.state[array.number, k]),
                )
        for number, _ in self._having("final", "row_sum"):
            self._move(number)
        self._collect_totals()

    def _in_order(self, index: Any, count: Any) -> Any:
        """The backward sweep counts down."""
        return (
            self.builder.sub(self.builder.sub(count, I64(1)), index)
            if self.code.is_backward
            else index
        )

    def _chunk(self, first: Any, steps: Any, terms: list[int]) -> list[Any]:
        builder, code, ops = self.builder, self.code, self.ops
        for number, _ in self._having(*(("stream", "emitted") if code.lanes == 1 else ("stream",))):
            self._move(number, first, steps)
        sums = [cgutils.alloca_once_value(builder, ops.number(0, code.real)) for _ in terms]
        saved_offsets = code.saved_offsets()
        with cgutils.for_range(builder, steps) as loop:
            self.step = self._in_order(loop.index, steps)
            if code.stops_itself:  # such a sweep is given a single block
                running = builder.bitcast(builder.load(self.state[0, 0]), ir.IntType(code.lanes))
                with builder.if_then(builder.icmp_unsigned("==", running, running.type(0))):
                    taken = builder.add(first, self.step)
                    write_at(builder, builder.add(self.call, I64(8 * at.LENGTH)), taken)
                    loop.do_break()
            record = offset(builder, builder.add(first, self.step), self.block, self.length)
            record = offset(builder, self.saved, record, saved_offsets[-1])
            self.saved_at = [builder.add(record, I64(start)) for start in saved_offsets]
            self._lines(changing=True)
            for start, line, dtype in zip(
                self.saved_at, code.saves, code.saved_types, strict=False
            ):
                self._write(start, I64(0), dtype, self.values[line])
            for number, array in self._having("emitted"):
                for k, line in enumerate(array.lines):
                    element = offset(builder, I64(k), self.step, array.size)
                    self._write(self.tiles[number], element, array.dtype, self.values[line])
            for _, array in self._having("final"):
                for k, line in enumerate(array.lines):
                    builder.store(self.values[line], self.state[array.number, k])
            for total, line in zip(sums, terms, strict=True):
                builder.store(
                    ops.combine("sum", code.real, builder.load(total), self.values[line]), total
                )
        for number, _ in self._having("emitted") if code.lanes > 1 else ():
            self._move(number, first, steps)
        for part in self.state.values() if code.is_backward else ():  # as in `Vectors.flushed`
            grad, tiny = builder.load(part), ops.number(np.finfo(code.real).tiny, code.real)
            is_tiny = builder.fcmp_ordered(
                "<", ops.apply("absolute", code.real, code.real, grad), tiny
            )
            builder.store(builder.select(is_tiny, ops.number(0, code.real), grad), part)
        return sums

    def _lines(self, changing: bool) -> None:
        lines = self.code.lines
        positions = [p for p in range(len(lines)) if self.changes[p] == changing]
        width = target.host().vector_bytes // self.code.itemsize(self.code.real)
        for group in side_by_side(lines, positions, width if self.code.lanes == 1 else 1):
            if len(group) == 1:
                self.values[group[0]] = self._line(lines[group[0]])
            else:
                self._together(group)

    def _together(self, group: list[int]) -> None:
        """A single row leaves lanes free, so each of these lines of one function takes one."""
        builder, lines = self.builder, [self.code.lines[position] for position in group]
        count, op, dtype = 1 << (len(lines) - 1).bit_length(), lines[0].op, lines[0].dtype
        ops, args = Operations(builder, self.code.real, count), []
        for column in zip(*(line.args for line in lines), strict=True):
            vector = ops.number(1, dtype)
            for lane, arg in enumerate(column):
                number = builder.extract_element(self.values[arg], I32(0))
                vector = builder.insert_element(vector, number, I32(lane))
            args.append(vector)
        result = ops.apply(op, dtype, dtype, *args)
        for lane, position in enumerate(group):
            self.values[position] = shuffle(builder, result, result, [lane])

    def _line(self, line: Scalar) -> Any:
        builder, code, ops = self.builder, self.code, self.ops
        match line.op, line.source:
            case "number", (number,):
                return ops.number(number, line.dtype)
            case "argument", (index,):
                return ops.read_one(
                    builder.add(self.arguments, I64(8 * index)), line.dtype, "float64"
                )
            case "constant", (number, k):
                start = self.constants[number]
                return ops.read_one(
                    builder.add(start, I64(k * code.itemsize(line.dtype))), line.dtype
                )
            case "carried", source:
                return builder.load(self.state[source])
            case "saved", (index,):
                return self._read(self.saved_at[index], I64(0), line.dtype)
            case "stream" | "context", (number, k):
                array = self.inputs[line.op, number]
                element = (
                    I64(k)
                    if line.op == "context"
                    else offset(builder, I64(k), self.step, code.arrays[array].size)
                )
                return self._read(self.tiles[array], element, line.dtype)
        args = [self.values[arg] for arg in line.args]
        return ops.apply(line.op, line.dtype, code.lines[line.args[-1]].dtype, *args)

    def _collect_totals(self) -> None:
        """Add this block's real rows to the part's totals."""
        builder, code, ops = self.builder, self.code, self.ops
        with cgutils.for_range(builder, I64(len(code.totals))) as loop:
            total = self._read(self.tiles[-1], loop.index, code.real)
            total = builder.select(
                first_lanes(builder, total.type, self.rows), total, ops.number(0, code.real)
            )
            address = offset(builder, self.totals, loop.index, code.itemsize(code.real))
            total = builder.fadd(
                ops.across_lanes("sum", code.real, total), ops.read_one(address, code.real)
            )
            write_at(builder, address, builder.extract_element(total, I32(0)))


def _transposer(module: Any, lanes: int, itemsize: int, is_read: bool) -> Any:
    """The function that copies `columns` elements of `rows` rows into a tile, or out of it.

    Lanes past the last row repeat it. They compute the same values, so they may write them too.
    """
    name = f"{'read' if is_read else 'write'}_tile_{itemsize}"
    if name in module.globals:
        return module.globals[name]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 6), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    start, stride, rows, columns, tile, ahead = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    kind = ir.VectorType(ir.FloatType() if itemsize == 4 else ir.DoubleType(), lanes)
    last = builder.sub(rows, I64(1))
    starts = [offset(builder, start, _smaller(builder, I64(i), last), stride) for i in range(lanes)]

    def square(column: Any, count: Any) -> None:
        in_array = [offset(builder, row, column, itemsize) for row in starts]
        in_tile = [
            offset(builder, tile, builder.add(column, I64(i)), lanes * itemsize)
            for i in range(lanes)
        ]
        for address in in_array if lanes * itemsize >= 32 else ():  # for the next chunk
            prefetch(builder, builder.add(address, ahead))
        block = [
            read_some(builder, kind, address, count)
            if is_read and count
            else read_at(builder, kind, address)
            for address in (in_array if is_read else in_tile)
        ]
        for address, vector in zip(
            in_tile if is_read else in_array, transposed(builder, block), strict=True
        ):
            if count and not is_read:
                write_some(builder, address, count, vector)
            else:
                write_at(builder, address, vector)

    whole = builder.and_(columns, I64(-lanes))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(lanes)) as (column, _):
        square(column, None)
    with builder.if_then(builder.icmp_signed("<", whole, columns)):
        square(whole, builder.sub(columns, whole))
    builder.ret_void()
    return function
