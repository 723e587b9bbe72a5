"""The wide layout's loop over time, which calls the other kernels. `layout` has its tables."""

from .. import layout as at
from ..layout import AHEAD, BEHIND, CHUNK, EACH_STEP, FINISH, FIXED, SAVED, START
from .kernels import array_at, caller_array
from .mailbox import count_up
from .vector import (
    call_kernel,
    helper,
    itemsize,
    lanes,
    load,
    load_one,
    peek,
    peek_byte,
    poke,
    store,
    store_one,
)
from .vector_math import add, nan_lanes


@helper
def _run(program: int, section: int, frame: int, rows: int) -> None:
    """Run a section. An instruction is its length in bytes, its kernel and its arguments."""
    here, end = program + peek(program, section), program + peek(program, section + 1)
    while here < end:
        call_kernel(peek(here, 1), here + 16, frame, rows)
        here += peek(here, 0)


def shard_rows(call: int, order: int, part: int, real: float) -> None:
    """Give the parts the rows of a mask in turn, longest first, so that all get as many steps.

    Writes, from `order` on: this part's rows, their numbers of unmasked steps, the number of steps
    in earlier parts, and the unmasked times of each of its rows.
    """
    batch, length, parts = peek(call, at.BATCH), peek(call, at.LENGTH), peek(call, at.PARTS)
    mask, down, _, across = array_at(peek(call, at.MASK))
    rows = (batch - part + parts - 1) // parts
    times = order + 8 * (2 * rows + 1)
    counts = times + 8 * rows * length
    ranks = counts + 8 * batch  # for each count, the next place in the ranking
    for count in range(length + 1):
        poke(ranks, count, 0)
    for row in range(batch):
        count = 0
        for t in range(length):
            count += peek_byte(mask + row * down + t * across) != 0
        poke(counts, row, count)
        poke(ranks, count, peek(ranks, count) + 1)
    longer = batch
    for count in range(length + 1):
        longer -= peek(ranks, count)
        poke(ranks, count, longer)
    earlier = 0
    for row in range(batch):
        count = peek(counts, row)
        index, owner = divmod(peek(ranks, count), parts)
        poke(ranks, count, peek(ranks, count) + 1)
        earlier += count if owner < part else 0
        if owner == part:
            poke(order, index, row)
            poke(order, rows + index, count)
            k = index * length
            for t in range(length):
                poke(times, k, t)
                k += peek_byte(mask + row * down + t * across) != 0
    poke(order, 2 * rows, earlier)


@helper
def _seek(frame: int, starts: tuple[int, int, int, int], record: int) -> None:
    """Point the tables that have a record for each row and step at `record` of the chunk."""
    poke(frame, 2 * CHUNK, starts[0] + record * peek(frame, 2 * CHUNK + 1))
    poke(frame, 2 * SAVED, starts[1] + record * peek(frame, 2 * SAVED + 1))
    poke(frame, at.ROW_OF, starts[2] + 8 * record)
    poke(frame, at.TIME_OF, starts[3] + 8 * record)


@helper
def _has_stopped(frame: int, running: int, rows: int) -> bool:
    """Whether the carried flag at the offset `running`, if there is one, is false in all rows."""
    start, stride, row = peek(frame, 2 * at.CARRY) + running, peek(frame, 2 * at.CARRY + 1), 0
    while running >= 0 and row < rows and not peek_byte(start + row * stride):
        row += 1
    return running >= 0 and row == rows


def sweep(call: int, part: int, _: int, real: float) -> None:
    """Run one part of the batch over time, forward or backward.

    The k-th round takes the k-th unmasked step of each row that has one, so padding costs nothing.
    """
    program, length, parts = peek(call, at.PROGRAM), peek(call, at.LENGTH), peek(call, at.PARTS)
    frame = peek(call, at.WORK) + part * peek(call, at.WORK_SIZE)
    batch = (peek(call, at.BATCH) - part + parts - 1) // parts
    header = program + 8 * (at.SECTIONS + 1)
    backward = peek(header, at.IS_BACKWARD)
    span = max(1, min(length, peek(header, at.CHUNK_RECORDS) // max(batch, 1)))  # steps in a chunk

    free = frame + 8 * at.FRAME
    for space in range(at.SPACES):
        poke(frame, 2 * space, free)
        poke(frame, 2 * space + 1, 0 if space == FIXED else peek(header, space))
        if space != SAVED:
            free += peek(header, space) * (
                1 if space == FIXED else batch * span if space == CHUNK else batch
            )
    chunk, row_of, time_of = peek(frame, 2 * CHUNK), free, free + 8 * batch * span
    firsts = time_of + 8 * batch * span  # the first record of each step of the chunk
    order = firsts + 8 * (span + 1)
    counts, times = order + 8 * batch, 0
    if peek(call, at.MASK):
        call_kernel(peek(call, at.SHARD_ROWS), call, order, part)
        done, times = peek(counts, batch), counts + 8 * (batch + 1)
    else:
        first = part * (peek(call, at.BATCH) // parts) + min(part, peek(call, at.BATCH) % parts)
        done = first * length
        for row in range(batch):
            poke(order, row, first + row)
            poke(counts, row, length)
    total = 0
    for row in range(batch):
        total += peek(counts, row)
    done += total if backward else 0
    poke(frame, at.CALL, call)
    poke(frame, at.NEXT_CHUNK, -span if backward else span)
    poke(frame, at.UPCOMING, 0)
    poke(frame, at.UPCOMING + 1, 0)
    poke(frame, at.UNPACKED, total <= 2)
    for word in range(peek(header, at.SUMS_SIZE) // 8):
        poke(peek(frame, 2 * FIXED), word, 0)

    _seek(frame, (chunk, 0, order, order), 0)
    _run(program, START, frame, batch)

    steps = peek(counts, 0) if batch else 0
    chunks = (steps + span - 1) // span
    for turn in range(chunks):
        if peek(peek(call, at.OUTERMOST), at.CANCELLED):
            return
        if _has_stopped(frame, peek(header, at.RUNNING), batch):
            poke(call, at.LENGTH, turn)  # its chunks are single steps
            break
        first = (chunks - 1 - turn if backward else turn) * span
        rounds, records = min(span, steps - first), 0
        for k in range(first, first + rounds):
            poke(firsts, k - first, records)
            for row in range(batch):
                if peek(counts, row) > k:
                    poke(row_of, records, peek(order, row))
                    poke(time_of, records, peek(times, row * length + k) if times else k)
                    records += 1
        poke(firsts, rounds, records)
        done -= records if backward else 0
        starts = chunk, peek(call, at.KEPT) + done * peek(header, SAVED), row_of, time_of
        done += 0 if backward else records

        for position in range(-1, rounds + 1):  # ahead, each step, behind
            section, record, rows = AHEAD if position < 0 else BEHIND, 0, records
            if 0 <= position < rounds:
                k = rounds - 1 - position if backward else position
                section, record = EACH_STEP, peek(firsts, k)
                rows = peek(firsts, k + 1) - record
            poke(frame, at.BACKWARDS, (first + position + peek(call, at.TURN)) & 1)
            _seek(frame, starts, record)
            if section == EACH_STEP:
                size = rows * peek(header, SAVED)
                upcoming = peek(frame, 2 * SAVED) + (-size if backward else size)
                poke(frame, at.UPCOMING, upcoming)
                poke(frame, at.UPCOMING + 1, upcoming + size)
            _run(program, section, frame, rows)

    _seek(frame, (chunk, 0, order, order), 0)
    _run(program, FINISH, frame, batch)
    if count_up(call + 8 * at.FINISHED) == parts - 1:
        _run(program, at.COLLECT, frame, 0)


def collect(args: int, frame: int, rows: int, real: float) -> None:
    """Add up one sum over the parts, always in the same order, into one of the caller's arrays.

    Arguments: place, array, the sum's height, width and stride, and whether to transpose it.
    """
    call, size = peek(frame, at.CALL), itemsize(real)
    first = peek(call, at.WORK) + 8 * at.FRAME + peek(args, 1), peek(args, 5)
    result, height, width = caller_array(frame, peek(args, 2))[0], peek(args, 3), peek(args, 4)
    nans = 0
    for row in range(height):
        for j in range(0, width, lanes(real)):
            total = load(real, first, row, j, width)
            for part in range(1, peek(call, at.PARTS)):
                other = first[0] + part * peek(call, at.WORK_SIZE), first[1]
                total = add(total, load(real, other, row, j, width))
            nans |= nan_lanes(total)
            store(first if peek(args, 6) else (result, width * size), row, j, width, total)
        for j in range(width if peek(args, 6) else 0):
            value = load_one(real, (first[0] + j * size, first[1]), row)
            store_one((result + row * size, height * size), j, value)
    if nans:
        poke(call, at.FOUND_NAN, 1)
