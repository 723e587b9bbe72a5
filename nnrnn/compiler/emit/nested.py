"""The kernel that runs a loop inside a step, by calling that loop's own kernel.

It hands the inner kernel the outer records, a block of rows at a time, dressed as NumPy arrays. How
much a loop will save is not known until it stops, so this is the one kernel that allocates memory.
"""

from typing import Any

from llvmlite import ir

from .. import layout as at
from .kernels import caller_array
from .vector import I64, call_kernel, helper, lanes, load, operand, peek, poke, primitive, store
from .vector_math import add

_FIRST_STEPS = 32  # that a loop which stops itself gets memory for; the number then keeps doubling
_SLACK = 5 * at.LINE  # for alignment, and for products, which read past the end of the last row
_ARRAY = 8  # words for the fields of an array, and its strides


@primitive("integer")
def _reallocate(builder: Any, kind: Any, function: Any, address: Any, size: Any) -> Any:
    pointer = builder.inttoptr(function, ir.FunctionType(I64, [I64, I64]).as_pointer())
    return builder.call(pointer, [address, size])


@primitive("integer")
def _exchange(builder: Any, kind: Any, address: Any, new: Any) -> Any:
    return builder.atomic_rmw("xchg", builder.inttoptr(address, I64.as_pointer()), new, "seq_cst")


@helper
def _resized(setup: int, outermost: int, address: int, size: int) -> int:
    """Memory of a new size. If there is none, the old is kept and the whole call is cancelled."""
    moved = _reallocate(peek(setup, at.REALLOCATE), address, size + _SLACK)
    if not moved:
        poke(outermost, at.CANCELLED, at.OUT_OF_MEMORY)
    return moved if moved else address


@helper
def _dress(slots: int, frame: int, setup: int, table: int, row: int, turn: int) -> None:
    """Write the inner call's table of arrays. Each gap in it gets the next slot, from `row` on."""
    count = peek(setup, at.TABLE_SIZE)
    for number in range(count):
        array = peek(setup, at.TABLE + number)
        if not array:
            (start, stride), fields = (
                operand(slots, frame, 0),
                table + 8 * (count + _ARRAY * number),
            )
            data = start + row * stride + turn * peek(slots, 2)
            for i, word in enumerate((data, 3, 0, fields + 32, stride, peek(slots, 3))):
                poke(fields, i, word)
            poke(fields, 6, peek(slots, 4))
            array, slots = fields - at.HEADER, slots + 40
        poke(table, number, array)


@helper
def _forward(setup: int, call: int, length: int) -> int:
    """Returns memory that holds the next such memory, the number of steps, and the saved values."""
    outermost, memory, taken = peek(call, at.OUTERMOST), 0, 0
    size = peek(setup, at.SAVED_FOR_A_BLOCK) + peek(setup, at.SAVED_FOR_A_ROW) * peek(
        call, at.BATCH
    )
    while True:
        steps = min(length - taken, max(taken, _FIRST_STEPS)) if peek(setup, at.STOPS) else length
        if peek(setup, at.SAVES):
            memory = _resized(setup, outermost, memory, 16 + (taken + steps) * size)
        if peek(outermost, at.CANCELLED):
            break
        poke(call, at.KEPT, memory + 16 + taken * size)
        poke(call, at.LENGTH, steps)
        poke(call, at.FINISHED, 0)
        call_kernel(peek(setup, at.KERNEL), call, 0, 0)
        taken += peek(call, at.LENGTH)
        if taken == length or peek(call, at.LENGTH) < steps:
            break
    if memory:
        memory = _resized(setup, outermost, memory, 16 + taken * size)
        poke(memory, 0, _exchange(peek(outermost, at.HEAP), memory))
        poke(memory, 1, taken)
    return memory


def inner_loop(args: int, frame: int, rows: int, real: float) -> None:
    """Run one sweep of an inner loop. `plan/nested.py` lists the arguments."""
    setup, length, turns = caller_array(frame, peek(args, 0))[0], peek(args, 1), peek(args, 2)
    kept, kept_stride = operand(args, frame, 4)
    sums, totals, width = operand(args, frame, 6), operand(args, frame, 8), peek(args, 10)
    outermost, block = peek(peek(frame, at.CALL), at.OUTERMOST), peek(setup, at.BATCH)
    size = at.CALL_BYTES + peek(setup, at.WORK_SIZE)
    memory = _resized(setup, outermost, 0, size + 8 * (1 + _ARRAY) * peek(setup, at.TABLE_SIZE))
    if not memory:
        return
    call = memory + -memory % at.LINE
    for word in range(at.CALL_BYTES // 8):
        poke(call, word, peek(setup, word))
    poke(call, at.OUTERMOST, outermost)
    poke(call, at.WORK, call + at.CALL_BYTES)
    poke(call, at.ARRAYS, call + size)
    for number in range((rows + block - 1) // block * turns):
        if peek(outermost, at.CANCELLED):
            break
        row, turn = number // turns * block, number % turns
        poke(call, at.BATCH, min(block, rows - row))
        _dress(args + 88, frame, setup, call + size, row, turn)
        if not peek(args, 3):
            poke(kept + row * kept_stride, turn, _forward(setup, call, length))
            continue
        saved = peek(kept + row * kept_stride, turn)
        poke(call, at.KEPT, saved + 16)
        poke(call, at.LENGTH, peek(saved, 1))
        poke(call, at.FINISHED, 0)
        call_kernel(peek(setup, at.KERNEL), call, 0, 0)
        for j in range(0, width, lanes(real)):
            total = add(load(real, totals, 0, j, width), load(real, sums, 0, j, width))
            store(totals, 0, j, width, total)
    call_kernel(peek(setup, at.FREE), memory, 0, 0)


def release(memory: int, free: int, _: int, real: float) -> None:
    """Free a list of what `_forward` has returned."""
    while memory:
        following = peek(memory, 0)
        call_kernel(free, memory, 0, 0)
        memory = following
