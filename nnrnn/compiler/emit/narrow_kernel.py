"""Write the LLVM code of one sweep of the narrow layout."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .. import layout as at
from ..layout import EACH_STEP, START
from ..lower.scalars import Scalar
from ..plan.narrow_loop import NarrowLoop, Tiled
from ..plan.narrow_order import READ_ANYWHERE, side_by_side
from . import target
from .operations import Operations
from .tiles import in_pieces, joined, smaller, transposer
from .vector import I32, I64, first_lanes, offset, read_at, write_at


class NarrowKernel:
    """For each block of rows of this part, for each chunk of steps, for each step."""

    def __init__(self, builder: Any, code: NarrowLoop, call: Any, part: Any) -> None:
        self.builder, self.code, self.call = builder, code, call
        self.ops = Operations(builder, code.real, code.lanes)
        # The section that is being written: its operations, its lines, and the steps in a vector.
        self.wide, self.values, self.steps = self.ops, dict[int, Any](), [I64(0)]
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
        self.saved_offsets = code.saved_offsets()
        self.passed = {line: number for number, line in enumerate(code.passed)}
        self.fixed: dict[int, Any] = {}  # the lines that are the same at every step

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
            self.rows = smaller(builder, builder.sub(self.batch, self.first_row), I64(code.lanes))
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
        self._note_nan(value)

    def _note_nan(self, value: Any) -> None:
        for piece in in_pieces(self.builder, value, self.code.lanes) * self.code.is_backward:
            is_nan = self.builder.fcmp_unordered("uno", piece, piece)  # it writes only gradients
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
            mover = transposer(builder.module, self.code.lanes, itemsize, is_read)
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
        self.values = self.fixed
        self._lines(START)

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
                first, smaller(builder, span, builder.sub(self.length, first)), terms
            )
            for place, total in zip(places, sums, strict=True):
                pieces = in_pieces(builder, builder.load(total), code.lanes)
                pieces.append(self._read(*place, code.real))
                self._write(*place, code.real, reduce(builder.fadd, pieces))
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
        self.first, sums = first, dict[int, Any]()
        for section in sorted({EACH_STEP, *code.sections} - {START}):
            self._section(section, steps, terms, sums)
        for number, _ in self._having("emitted") if code.lanes > 1 else ():
            self._move(number, first, steps)
        for part in self.state.values() if code.is_backward else ():  # as in `Vectors.flushed`
            grad, tiny = builder.load(part), ops.number(np.finfo(code.real).tiny, code.real)
            is_tiny = builder.fcmp_ordered(
                "<", ops.apply("absolute", code.real, code.real, grad), tiny
            )
            builder.store(builder.select(is_tiny, ops.number(0, code.real), grad), part)
        return [sums[line] for line in terms]

    def _section(self, section: int, steps: Any, terms: list[int], sums: dict[int, Any]) -> None:
        """A loop over the steps of a chunk. It adds a register to `sums` for each of its terms."""
        builder, code = self.builder, self.code
        count = 1 if section == EACH_STEP else code.steps_in_a_vector
        ops = self.wide = Operations(builder, code.real, count * code.lanes)
        self.values, zero = {}, ops.number(0, code.real)

        def is_here(line: int) -> bool:
            return (code.sections[line] or EACH_STEP) == section

        own = {line: cgutils.alloca_once_value(builder, zero) for line in terms if is_here(line)}
        sums |= own
        turns = builder.udiv(builder.add(steps, I64(count - 1)), I64(count))
        with cgutils.for_range(builder, turns) as loop:
            index = builder.mul(loop.index, I64(count))
            if code.stops_itself:  # such a sweep is given a single block, and has a single section
                running = builder.bitcast(builder.load(self.state[0, 0]), ir.IntType(code.lanes))
                with builder.if_then(builder.icmp_unsigned("==", running, running.type(0))):
                    taken = builder.add(self.first, index)
                    write_at(builder, builder.add(self.call, I64(8 * at.LENGTH)), taken)
                    loop.do_break()
            # Lanes past the last step get its address. They are written first, and not summed.
            last = builder.sub(steps, I64(1))
            later = [smaller(builder, builder.add(index, I64(k)), last) for k in range(1, count)]
            self.steps = [index, *later] if later else [self._in_order(index, steps)]
            real = builder.mul(builder.sub(steps, index), I64(code.lanes))
            is_real = first_lanes(builder, zero.type, real) if later else ops.number(1, "bool")
            self._lines(section)
            for line in filter(is_here, code.passed):
                value = ops.before_store(self.values[line], code.lines[line].dtype)
                write_at(builder, self._passed_at(line), value)
            for number, array in self._having("emitted"):
                for k, line in enumerate(array.lines):
                    if is_here(line):
                        value = self._value(line)
                        self._write_steps(partial(self._in_tile, number, k), array.dtype, value)
                        if code.is_backward:
                            self._note_nan(builder.select(is_real, value, value.type(None)))
            for line, total in own.items():
                term = builder.select(is_real, self._value(line), zero)
                builder.store(ops.combine("sum", code.real, builder.load(total), term), total)
            if section == EACH_STEP:
                self._carry()

    def _carry(self) -> None:
        """Save the old state, and store the new one."""
        builder, code = self.builder, self.code
        for k, (line, dtype) in enumerate(zip(code.saves, code.saved_types, strict=False)):
            self._write_steps(partial(self._saved_at, k), dtype, self._value(line))
        for _, array in self._having("final"):
            for k, line in enumerate(array.lines):
                builder.store(self._value(line), self.state[array.number, k])

    def _in_tile(self, number: int, element: int, step: Any) -> Any:
        array = self.code.arrays[number]
        index = offset(self.builder, I64(element), step, array.size)
        size = self.code.lanes * self.code.itemsize(array.dtype)
        return offset(self.builder, self.tiles[number], index, size)

    def _saved_at(self, number: int, step: Any) -> Any:
        builder, offsets = self.builder, self.saved_offsets
        record = offset(builder, builder.add(self.first, step), self.block, self.length)
        return offset(builder, builder.add(self.saved, I64(offsets[number])), record, offsets[-1])

    def _passed_at(self, line: int) -> Any:
        """Where a line that passes from one section to another lies. Its steps are neighbours."""
        size = self.code.lanes * self.code.itemsize(self.code.lines[line].dtype)
        start = self.tiles[len(self.code.arrays) + self.passed[line]]
        return offset(self.builder, start, self.steps[0], size)

    def _read_steps(self, address_of: Callable[[Any], Any], dtype: str) -> Any:
        kind = self.ops.stored_type(dtype)
        pieces = [read_at(self.builder, kind, address_of(step)) for step in self.steps]
        return self.wide.after_load(joined(self.builder, pieces), dtype)

    def _write_steps(self, address_of: Callable[[Any], Any], dtype: str, value: Any) -> None:
        pieces = in_pieces(self.builder, self.wide.before_store(value, dtype), self.code.lanes)
        for step, piece in reversed(list(zip(self.steps, pieces, strict=True))):
            write_at(self.builder, address_of(step), piece)

    def _value(self, position: int) -> Any:
        """A line, for the steps that this section is at."""
        if position not in self.values:
            line = self.code.lines[position]
            if line.op in READ_ANYWHERE:
                value = self._line(line)
            elif position in self.passed:
                kind, address = self.wide.stored_type(line.dtype), self._passed_at(position)
                value = self.wide.after_load(read_at(self.builder, kind, address), line.dtype)
            else:
                value = joined(self.builder, [self.fixed[position]] * len(self.steps))
            self.values[position] = value
        return self.values[position]

    def _lines(self, section: int) -> None:
        lines = self.code.lines
        positions = [p for p, own in enumerate(self.code.sections) if own == section]
        positions = [p for p in positions if lines[p].op not in READ_ANYWHERE]
        width = target.host().vector_bytes // self.code.itemsize(self.code.real)
        for group in side_by_side(lines, positions, width // self.wide.lanes):
            if len(group) == 1:
                self.values[group[0]] = self._line(lines[group[0]])
            else:
                self._together(group)

    def _together(self, group: list[int]) -> None:
        """Few rows leave lanes free, so these lines of one function share a vector."""
        builder, lines = self.builder, [self.code.lines[position] for position in group]
        count, op, dtype = 1 << (len(lines) - 1).bit_length(), lines[0].op, lines[0].dtype
        spare = [self.ops.number(1, dtype)] * (count - len(lines))
        columns = zip(*(line.args for line in lines), strict=True)
        args = [joined(builder, [*map(self._value, column), *spare]) for column in columns]
        ops = Operations(builder, self.code.real, count * self.code.lanes)
        pieces = in_pieces(builder, ops.apply(op, dtype, dtype, *args), self.code.lanes)
        self.values.update(zip(group, pieces, strict=False))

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
                return self._read_steps(partial(self._saved_at, index), line.dtype)
            case "stream", (number, k):
                array = self.inputs["stream", number]
                return self._read_steps(partial(self._in_tile, array, k), line.dtype)
            case "context", (number, k):
                return self._read(self.tiles[self.inputs["context", number]], I64(k), line.dtype)
        args = list(map(self._value, line.args))
        return self.wide.apply(line.op, line.dtype, code.lines[line.args[-1]].dtype, *args)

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
