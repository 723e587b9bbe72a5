"""Several launches as one native call. The arrays between them never become Python objects."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import layout as at
from ..layout import IN_BLOCK, LINE, OUTCOME, TUPLE_HEADER, round_up
from .launch import NO_MEMORY, Launch
from .memory import Pool
from .threads import function_at, give_way, shared_kernel, wake


class FoundNaN(Exception):
    """A gradient holds a NaN, which may be only `0 * NaN`."""


class Operand(NamedTuple):
    """One array of a launch.

    Attributes:
        source: The array itself if it is a constant, and otherwise a key for its memory.
        shape: The shape in which the launch sees that memory, or None to hand it the very array
            that the chain is given, whatever its strides.
        repeats: Whether that memory holds a single row, which all rows read.
    """

    source: Any
    shape: tuple[int, ...] | None = None
    dtype: Any = None
    repeats: bool = False


class Link(NamedTuple):
    """A launch, its table of arrays, whether a NaN ends the chain, and the rest of `Launch.run`."""

    launch: Launch
    operands: Sequence[Operand]
    refuses_nan: bool
    mask: Operand | None = None
    saved: Operand | None = None
    heap: Operand | None = None
    cleared: Sequence[Operand] = ()  # the results of which the kernel leaves elements out


class Chain:
    """Launches that run in order.

    Args:
        links: The launches.
        given: The keys of the arrays that `run` takes. All other memory is the chain's own.
    """

    def __init__(self, links: Sequence[Link], given: Sequence[Hashable]) -> None:
        self._links, self._given = links, {key: number for number, key in enumerate(given)}
        parts = max(link.launch.parts + link.launch.has_partner for link in links)
        self._workers = range(parts - 1)
        # The block begins with what `run` writes, and then come the launches' words.
        first = at.MAILBOXES + len(self._workers)
        self._words, self._patches = [0] * first, list[tuple[int, int]]()
        self._own: dict[Hashable, int] = {}  # the offset of each key's memory, after those words
        self._size = round_up(max(link.launch.work_size for link in links), LINE)
        self._in_memory: list[int] = []  # the words that hold such offsets
        launches = [word for link in links for word in (*self._clear(link), *self._add(link))]
        end = round_up(8 * len(self._words), LINE)
        for word in self._in_memory:
            self._words[word] += end
        words, patches = self._words[first:], [word for pair in self._patches for word in pair]
        header = [0, give_way(), id(np.ndarray), first, len(words), len(self._patches)]
        header.append(len(launches) // 3)
        self._script = np.array([*header, *words, *patches, *launches], np.int64)
        self._address, self._pool = self._script.ctypes.data, Pool(end + self._size)
        self._kernel = function_at(shared_kernel("chain"))

    def _write(self, *words: int | tuple[int, int]) -> int:
        """Add words, or pairs of a kind of patch and its word, and return where they begin."""
        start = len(self._words)
        for word in words:
            if isinstance(word, tuple):
                if word[0] == _OWN:
                    self._in_memory.append(len(self._words))
                self._patches.append((len(self._words), IN_BLOCK if word[0] == _OWN else word[0]))
            self._words.append(word[1] if isinstance(word, tuple) else word)
        return start

    def _data(self, operand: Operand) -> tuple[int, int]:
        if operand.source in self._given:
            return at.DATA_OF_ARRAY, self._given[operand.source]
        if operand.source not in self._own:
            self._own[operand.source] = self._size
            size = math.prod(operand.shape or ()) * operand.dtype.itemsize
            self._size += round_up(size, LINE) + LINE
        return _OWN, self._own[operand.source]

    def _array(self, operand: Operand) -> int | tuple[int, int]:
        """The address of a NumPy array, or of words that a kernel will take for one."""
        source, shape, dtype, repeats = operand
        if isinstance(source, np.ndarray):
            return id(source)
        if shape is None:
            return at.ARRAY, self._given[source]
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        where = IN_BLOCK, 8 * self._write(*([0, *strides[1:]] if repeats else strides))
        return IN_BLOCK, 8 * self._write(self._data(operand), len(shape), 0, where) - at.HEADER

    def _clear(self, link: Link) -> Iterator[int]:
        """The entries in the script that fill a link's results with zeros."""
        for result in link.cleared:
            size = math.prod(result.shape or ()) * result.dtype.itemsize
            yield from (
                self._write(0, shared_kernel("wipe"), self._data(result), size, 0),
                1,
                at.NO_CALL,
            )

    def _add(self, link: Link) -> tuple[int, int, int]:
        """Write a link's call and its jobs, and return its entry in the script."""
        launch, table = link.launch, self._write(*map(self._array, link.operands))
        words: list[Any] = [0] * at.BATCH + launch.words
        words[at.MASK], call = self._array(link.mask) if link.mask else 0, len(self._words)
        words[at.TURN], words[at.WORK] = (at.WORD_OF_BLOCK, at.CHAIN_TURN), (_OWN, 0)
        words[at.KEPT], words[at.HEAP] = (
            self._data(a) if a else 0 for a in (link.saved, link.heap)
        )
        words[at.ARRAYS], words[at.OUTERMOST] = (IN_BLOCK, 8 * table), (IN_BLOCK, 8 * call)
        if launch.has_partner:
            words[at.PARTNER], words[at.GIVE_WAY] = (at.WORD_OF_BLOCK, at.MAILBOXES), give_way()
        self._write(*words)
        jobs = len(self._words)
        for part in range(launch.parts):
            mailbox = (at.WORD_OF_BLOCK, at.MAILBOXES + part - 1) if part else 0
            self._write(mailbox, launch.kernel, (IN_BLOCK, 8 * call), part, 0)
        return jobs, launch.parts, at.REFUSES_NAN if link.refuses_nan else at.TAKES_NAN

    def run(self, *arrays: Any) -> None:
        """Run the launches on these arrays, some of which they write into."""
        words, address = block = self._pool.take()
        for number in self._workers:
            words[at.MAILBOXES + number] = wake(number)
        self._kernel(self._address, id(arrays) + TUPLE_HEADER, address)
        outcome = words[OUTCOME]
        self._pool.give_back(block)
        if outcome == at.HAS_NAN:
            raise FoundNaN
        if outcome == at.OUT_OF_MEMORY:
            raise MemoryError(NO_MEMORY)
        if outcome == at.NOT_CONTIGUOUS:
            self.run(*[np.asarray(array, order="C") for array in arrays])


_OWN = -1  # as `IN_BLOCK`, for an offset that is counted from the end of the words
