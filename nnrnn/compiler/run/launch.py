"""One call of a sweep's kernel, in either layout, prepared once for each size of batch."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, TypeAlias

import numpy as np

from ...trace import Sweep
from ...trace.unbatched import Unbatched, replay
from ..layout import (
    BATCH,
    CALL_BYTES,
    CANCELLED,
    FOUND_NAN,
    GIVE_WAY,
    OUT_OF_MEMORY,
    PARTNER,
    TUPLE_HEADER,
    stored_as,
)
from .memory import Lease, Pool
from .threads import give_way, run_interruptibly, run_parts, wake

Arrays: TypeAlias = Sequence[np.ndarray]
NO_MEMORY = "a loop inside a step has no memory left to save its steps in"


@dataclass(slots=True)
class Launch:
    """A sweep, for batches of one size.

    Attributes:
        kernel: The address of the kernel that each part of the batch runs.
        words: The 64-bit words of its arguments that never change, from `layout.BATCH` on.
        owner: What must stay alive, because those words point into its memory.
        parts: The number of threads.
        work_size: The bytes of working memory for all parts.
        results: The shape and dtype of each array that the kernel writes.
        constants: Computes from the inputs what the kernel needs of the weights, if anything.
        shared: Those constants as tracers.
        is_long: Whether it runs so long that Ctrl-C must be able to stop it.
        allocate: Makes a result: `np.zeros` where the kernel leaves elements out.
        has_partner: Whether a second thread takes half of each large product.
        prepare: Turns each input into what the kernel can read, if it cannot read every array.
        finish: Turns the arrays that the kernel wrote into the results, if they differ.
    """

    kernel: int
    words: list[int]
    owner: Any
    parts: int
    work_size: int
    results: list[tuple[tuple[int, ...], np.dtype]]
    constants: Callable[[Arrays], list[np.ndarray]] | None
    shared: Sequence[Unbatched]
    is_long: bool
    allocate: Callable[..., np.ndarray] = np.empty
    has_partner: bool = False
    prepare: Callable[[np.ndarray], np.ndarray] | None = None
    finish: Callable[[list[np.ndarray]], list[np.ndarray]] | None = None
    _turn: int = 0
    _pool: Pool = field(init=False)
    _write_call: Callable[..., None] = field(init=False)
    _packed_words: bytes = field(init=False)

    def __post_init__(self) -> None:
        self._pool = Pool(CALL_BYTES + self.work_size)  # the call lies before the working memory
        self._packed_words = struct.pack(f"{len(self.words)}q", *self.words)
        self._write_call = struct.Struct(f"{BATCH}q{len(self._packed_words)}s").pack_into

    def run(
        self, inputs: Arrays, mask: Any, saved: Lease | None, heap: Any
    ) -> tuple[list[np.ndarray], int]:
        """Run the kernel.

        Args:
            inputs: The streams, first carried values, context and weights.
            mask: A contiguous `(batch, time)` array, or None.
            saved: The memory for the saved values, if there are any.
            heap: From `Program.heap`.

        Returns:
            The emitted streams, last carried values, row sums and sums over the batch, and for a
            backward sweep whether any of them holds NaN.
        """
        constants = self.constants(inputs) if self.constants else ()
        results, found_nan = self.call(inputs, constants, mask, saved, heap)
        return self.finish(results) if self.finish else results, found_nan

    def call(
        self, inputs: Arrays, constants: Arrays, mask: Any, saved: Lease | None, heap: Any
    ) -> tuple[list[np.ndarray], int]:
        """The same, without the NumPy calls that come before and after the kernel."""
        results = list(starmap(self.allocate, self.results))
        arrays = (*(map(self.prepare, inputs) if self.prepare else inputs), *results, *constants)
        call, address = block = self._pool.take()
        self._turn = turn = 1 - self._turn
        work, table = address + CALL_BYTES, id(arrays) + TUPLE_HEADER
        flags = 0 if mask is None else id(mask)
        kept, owner = saved.block.address if saved else 0, 0 if heap is None else heap.ctypes.data
        self._write_call(
            call, 0, 0, 0, turn, work, kept, flags, table, address, owner, self._packed_words
        )
        if self.has_partner:
            call[PARTNER], call[GIVE_WAY] = wake(0), give_way()
        if self.is_long:
            run_interruptibly(self.kernel, block, self.parts)
        else:
            run_parts(self.kernel, address, self.parts)
        if call[CANCELLED] == OUT_OF_MEMORY:
            raise MemoryError(NO_MEMORY)
        found_nan = call[FOUND_NAN]
        self._pool.give_back(block)
        return results, found_nan


def result_types(sweep: Sweep, real: np.dtype, batch: int, length: int) -> list[Any]:
    """The shape and dtype of each emitted stream, last carried value and row sum."""
    emitted = [((batch, length, node.size), stored_as(node.dtype, real)) for node in sweep.emitted]
    per_row = (*sweep.carried, *sweep.row_sums)
    return emitted + [((batch, node.size), stored_as(node.dtype, real)) for node in per_row]


def stored_constants(
    constants: Sequence[Unbatched], weights: Sequence[Unbatched], real: np.dtype
) -> Any:
    """A function from a sweep's inputs to the constants as kernels read them, if there are any."""
    if not constants:
        return None
    compute, dtypes = replay(constants, weights), [stored_as(c.dtype, real) for c in constants]

    def of(inputs: Arrays) -> list[np.ndarray]:
        values = inputs[len(inputs) - len(weights) :]
        return list(map(np.ascontiguousarray, compute(*values), dtypes))

    return of
