"""Where things lie in memory: what the planners, the runtime and the kernels agree on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# The wide layout keeps its values in five spaces. A space is a table of equal records, and a value
# has the same offset in each record.
FIXED = 0  # a single record: packed weights, biases and sums over the batch
CARRY = 1  # a record for each row: the state and the context, or their gradients
STEP = 2  # a record for each row: values that do not outlive their step
CHUNK = 3  # one for each row and step of a chunk: values shared with work outside the step
SAVED = 4  # one for each row and step of the sequence: forward values that the backward pass reads
SPACES = 5

# A sweep is one pass over time, forward or backward. It takes time in chunks of steps, so that
# products which read no state can be done AHEAD of a chunk, and those which feed no state BEHIND
# it, for many steps at once. Each thread runs these sections on its own part of the batch, except
# that only the last thread to finish runs COLLECT, which adds up the parts' sums.
START, AHEAD, EACH_STEP, BEHIND, FINISH, COLLECT = range(6)
SECTIONS = 6

# A program is a table of 64-bit words: where each section starts and where the last one ends, a
# header, and the instructions. The header holds the record size of each space, and then these:
IS_BACKWARD, CHUNK_RECORDS, SUMS_SIZE = range(SPACES, SPACES + 3)
RUNNING = SPACES + 3  # if the sweep stops itself, the offset of its first carried value, or else -1

# A call: the table of 64-bit words that all parts of the batch share. Both layouts begin with:
CANCELLED = 0  # set to 1 to make the kernel return early
OUT_OF_MEMORY = 2  # what a kernel sets it to, if an inner loop gets no memory
FOUND_NAN = 1  # a backward sweep sets this to 1 if it writes a NaN into one of its results
TURN = 2  # 0 and 1 in alternate calls, so that `BACKWARDS` alternates between them too
WORK, KEPT = 3, 4  # the addresses of the parts' working memory and of the saved values
MASK = 5  # the address of a NumPy array, or 0
# The address of a table of the caller's NumPy arrays. It lists the streams, first carried values,
# context and weights, then the results, and then the constants computed from the weights.
ARRAYS = 6
OUTERMOST = 7  # the address of the call itself or, for an inner loop, of the one that Python made
HEAP = 8  # the address of the word at which the list of what inner loops have saved begins
BATCH, LENGTH, PARTS = 9, 10, 11  # a sweep that stops itself sets LENGTH to the steps that it took
WORK_SIZE = 12  # the bytes of working memory for each part
# The narrow layout goes on:
LITERALS = 13  # the address of the step's numbers
# The wide layout goes on:
PROGRAM = 13
FINISHED = 14  # how many parts have finished
SHARD_ROWS = 15  # with a mask, the address of `sweep.shard_rows`
PARTNER = 16  # the mailbox of a thread that takes half of each large product, or 0
GIVE_WAY = 17  # the function to call while waiting for it
CALL_BYTES = 192

# The setup of an inner loop's sweep is a call for a whole block of rows, and then these words:
KERNEL, REALLOCATE, FREE = range(24, 27)  # the addresses of functions
STOPS, SAVES = 27, 28  # whether it stops itself, and whether a backward sweep may follow
SAVED_FOR_A_BLOCK, SAVED_FOR_A_ROW = 29, 30  # bytes at each step
TABLE_SIZE, TABLE = 31, 32  # its table of arrays, with 0 for those that lie in the outer records

# A chain makes several launches in one call, in a block of memory that begins with these words:
OUTCOME, CHAIN_TURN, MAILBOXES = range(3)
DONE, HAS_NAN, NOT_CONTIGUOUS = 0, 1, 3  # these and `OUT_OF_MEMORY` are the outcomes
# Its script holds `TURN`, the function to wait with, the type of a NumPy array, where its words go
# in the block, and the numbers of words, patches and launches. Then come all of those. A launch is
# the position of its jobs, their number, and what to look for in its call afterwards:
NO_CALL, TAKES_NAN, REFUSES_NAN = range(3)
# A patch is the position of a word, and what the number in that word stands for:
IN_BLOCK, WORD_OF_BLOCK, ARRAY, DATA_OF_ARRAY = range(4)

# A NumPy array is an object header and then its data pointer, number of axes, shape and strides.
# That order is part of NumPy's binary interface. Reading it natively saves a microsecond an array.
HEADER = object.__basicsize__
# A tuple is a header and then the addresses of its items, so it serves as the table of arrays.
TUPLE_HEADER = tuple.__basicsize__

# A frame is the table of words that one part of the batch hands to each of its kernels. It holds an
# address and a record size for each space, and then these:
CALL = 2 * SPACES  # the address of the call
ROW_OF = CALL + 1  # the address of a table with each record's row in the caller's arrays
TIME_OF = CALL + 2  # and of one with its time step
BACKWARDS = CALL + 3  # 1 at every other step: read the weights from the end that is still in cache
UNPACKED = CALL + 4  # 1 if the call is so short that packing the weights would not pay
JOB = CALL + 5  # four words for the partner's job
# Memory is slow, and a product leaves it idle. So products prefetch the next step's saved values:
UPCOMING = CALL + 9  # the address that they have reached, and after it the address to stop at
NEXT_CHUNK = CALL + 11  # how many steps later the next chunk is: negative in a backward sweep
FRAME = 24

LINE = 64  # bytes in a cache line


def stored_as(dtype: np.dtype, real: np.dtype) -> np.dtype:
    """In memory, a boolean or an integer is at least as wide as a float, and is copied like one."""
    if dtype.kind == "f" or dtype.itemsize >= real.itemsize:
        return dtype
    return np.dtype(f"i{real.itemsize}")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def record_size(size: int) -> int:
    """An odd number of cache lines, so that the rows of a table do not fight for cache sets."""
    return (round_up(size, LINE) // LINE | 1) * LINE


@dataclass(eq=False)
class Buffer:
    """A field of a record. Its space follows from the `(sweep, section)` pairs that use it."""

    size: int  # in elements
    itemsize: int
    space: int | None = None
    users: set[tuple[int, int]] = field(default_factory=set)
    offset: int = 0  # in bytes

    def settle(self) -> int:
        """Choose the space, now that all users are known, and return it."""
        if self.space is None:
            sweeps, sections = map(set, zip(*self.users, strict=True))
            self.space = SAVED if len(sweeps) > 1 else STEP if sections == {EACH_STEP} else CHUNK
        return self.space


class Place(NamedTuple):
    """A position in a buffer, in elements."""

    buffer: Buffer
    start: int = 0

    def after(self, elements: int) -> Place:
        return Place(self.buffer, self.start + elements)


def arrange(buffers: list[Buffer]) -> int:
    """Give each buffer an offset in one record, and return the record's size in bytes."""
    end = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.size == 1):
        buffer.offset = end
        end += 8 if buffer.size == 1 else round_up(buffer.size * buffer.itemsize, LINE)
    return record_size(end)
