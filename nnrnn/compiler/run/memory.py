"""Working memory that is used again from call to call, since fresh pages cost a fault each."""

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..layout import LINE, round_up

_LARGEST = 1 << 28  # bytes; anything larger goes back to the system
# The blocks that are not in use, by the number of bits in their size:
_idle: list[deque["Block"]] = [deque(maxlen=min(64, _LARGEST >> bits)) for bits in range(128)]


class Block(NamedTuple):
    """Memory that starts on a cache line, as 64-bit words, and its address."""

    words: memoryview
    address: int


class Pool:
    """Hands out blocks of at least `size` bytes. Pools of similar sizes share their blocks."""

    def __init__(self, size: int) -> None:
        self.size = size
        size += 4 * LINE  # products read whole vectors, even past the end of the last row
        self._idle = _idle[size.bit_length()]
        self._size = 1 << size.bit_length() if self._idle.maxlen else round_up(size, LINE)
        self.give_back = self._idle.append

    def take(self) -> Block:
        try:
            return self._idle.pop()
        except IndexError:  # pages that are never touched take no memory
            raw = np.zeros(self._size + LINE, np.uint8)
            aligned = raw[-raw.ctypes.data % LINE :][: self._size]
            return Block(aligned.data.cast("q"), aligned.ctypes.data)

    def lease(self) -> "Lease":
        return Lease(self, self.take())


class Lease:
    """A block that returns to its pool when the last reference to this object goes."""

    __slots__ = ("block", "pool")

    def __init__(self, pool: Pool, block: Block) -> None:
        self.pool, self.block = pool, block

    def __del__(self) -> None:
        self.pool.give_back(self.block)


@functools.cache
def allocator() -> list[int]:
    """The addresses of Python's own `realloc` and `free`, which any thread may call."""
    functions = ctypes.pythonapi.PyMem_RawRealloc, ctypes.pythonapi.PyMem_RawFree
    return [ctypes.c_void_p.from_buffer(function).value or 0 for function in functions]


class Heap(ctypes.c_int64):
    """The start of the list of what inner loops have saved, which it frees with `release`."""

    release: Callable[[int, int, int], None]
    free: int

    def __del__(self) -> None:
        self.release(self.value, self.free, 0)
