"""A traced step, ready to run over batches of sequences in whichever layout is faster."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...autograd.gradients import Vetted, has_nan
from ...trace import Sweep, TracedStep
from ...trace.unbatched import Unbatched, forget_examples, replay, totals_in
from ..emit import target
from ..layout import BATCH, KERNEL, round_up, stored_as
from ..lower import costs
from ..lower.scalars import size_unrolled
from .launch import Arrays, Launch
from .memory import Heap, Lease, Pool, allocator
from .narrow import NarrowProgram
from .threads import function_at, get_threads, shared_kernel
from .wide import WideProgram

_MOST_SIZES = 1024  # of batches, whose launches are kept
_MOST_UNROLLED = 20_000  # instructions in all sweeps; more take LLVM several seconds
_WORTH_A_KERNEL = 30_000  # cycles that a call must gain, for the step to get code of its own
_SMALL_CALL = 3_000_000  # cycles, beside which the Python around a launch still counts
_USUAL_LENGTH = 10_000  # an inner loop's layout suits this many steps in all, whatever its length
_WAITING_ROWS = 16  # in the wide layout, so many rows of a while loop wait for the slowest one


class Narrow(NamedTuple):
    """A choice of the narrow layout."""

    lanes: int
    parts: int


class Batches:
    """The launches for batches of one size. Each is made, and so compiled, when it first runs.

    Attributes:
        saved: Memory for what the forward sweep saves for the backward one, if it saves anything.
        threads: The thread count that this was planned for, or None if no count would change it.
        mask_dtype: What the kernels read the mask as.
    """

    def __init__(
        self, launch: Callable[[int], Launch], saved_size: int, threads: int | None, mask_dtype: Any
    ) -> None:
        self.launch = functools.cache(launch)
        self.saved = Pool(saved_size) if saved_size else None
        self.threads, self.mask_dtype = threads, mask_dtype


#: What the backward sweep needs of the forward one: its `Batches`, mask, saved values and heap.
Call: TypeAlias = tuple[Batches, Any, Lease | None, Any]


class Program:
    """The forward sweep of a step and, if it has one, the backward sweep.

    Args:
        trace: The step.
        may_unroll: Whether the narrow layout may be chosen. Its code serves one set of shapes only.
    """

    def __init__(self, trace: TracedStep, may_unroll: bool = True) -> None:
        # Each check becomes a row sum that counts its failures, at the end of the forward results.
        graph, self.errors = trace.graph, [error for _, error in trace.range_checks]
        counts = [graph.cast(graph.any(node), graph.dtype) for node, _ in trace.range_checks]
        self.trace = trace = trace._replace(forward=trace.forward._replace(row_sums=counts))
        self._sweeps = [sweep for sweep in (trace.forward, trace.backward) if sweep]
        self.weight_shapes = [weight.shape for weight in trace.weights]
        totals = trace.backward.totals if trace.backward else []
        self._finish_totals = _finisher(totals, trace.weights)
        self._is_computed = [not total.total for total in totals]
        last = self._sweeps[-1]
        self.first_sum = len(last.emitted) + len(last.carried) + len(last.row_sums)
        self._may_unroll = may_unroll
        self._batches: dict[tuple[int, int, int, bool], Batches] = {}
        self._wide = WideProgram(trace, _InnerProgram, may_unroll)
        self._narrow = functools.cache(partial(NarrowProgram, trace))
        forget_examples([*trace.weights, *totals, *graph.shared_values()])

    @cached_property
    def _can_unroll(self) -> bool:
        """Whether the narrow layout has every node. Only the wide one calls other kernels."""
        return not self._wide.calls("inner_loop", "eliminate")

    @cached_property
    def _unrolled(self) -> int:
        """About how many instructions the narrow layout has in a step of all sweeps."""
        return sum(map(_size_unrolled, self._sweeps))

    def choose(
        self, batch: int, length: int, records: int, threads: int, gain: int = _WORTH_A_KERNEL
    ) -> Narrow | None:
        """The narrow layout, if it should save `gain` cycles on this batch, or else None."""
        wide = self._wide.cycles(batch, length, records, threads)
        if wide < gain or not self._may_unroll or self._unrolled > _MOST_UNROLLED:
            return None
        native = target.host().vector_bytes // self.trace.graph.dtype.itemsize
        lanes = min(1 << max(batch - 1, 0).bit_length(), native)
        moved = sum(node.size for s in self._sweeps for node in (*s.streams, *s.emitted))
        blocks, step = math.ceil(batch / lanes), costs.narrow_step(self._unrolled, moved, lanes)
        parts = max(
            1, min(threads, blocks, int(blocks * length * step // (2 * costs.CYCLES_FOR_A_THREAD)))
        )
        cycles = math.ceil(blocks / parts) * length * step
        return Narrow(lanes, parts) if cycles + gain < wide else None

    def _plan(self, batch: int, length: int, records: int, masked: bool, gain: int) -> Batches:
        is_small = self._wide.cycles(batch, length, records, 1) < 2 * costs.CYCLES_FOR_A_THREAD
        threads = 1 if is_small else get_threads()
        narrow = self.choose(batch, length, records, threads, gain) if self._can_unroll else None
        if narrow is None:
            launch = partial(
                self._wide.launch,
                batch=batch,
                length=length,
                records=records,
                masked=masked,
                threads=threads,
            )
            saved_size, mask_dtype = records * self._wide.saved_size, np.dtype(bool)
        else:
            program = self._narrow(narrow.lanes, masked)
            launch = partial(program.launch, batch=batch, length=length, parts=narrow.parts)
            saved_size = math.ceil(batch / narrow.lanes) * length * program.saved_size
            mask_dtype = stored_as(np.dtype(bool), self.trace.graph.dtype)
        is_alone = is_small or (narrow and batch == 1)
        return Batches(launch, saved_size, None if is_alone else threads, mask_dtype)

    def fixed(self, batch: int, length: int, masked: bool) -> Batches | None:
        """The launches for all batches of one size, if they can be links of a `Chain`.

        A large call is better planned for its own mask, and a long one must be able to stop.
        """
        records = batch * length
        if not records or (masked and self._wide.cycles(batch, length, records, 1) > _SMALL_CALL):
            return None
        batches = self._plan(batch, length, records, masked, _WORTH_A_KERNEL // 30)
        return None if any(batches.launch(n).is_long for n in range(len(self._sweeps))) else batches

    def forward(
        self, inputs: Arrays, batch: int, length: int, mask: Any = None
    ) -> tuple[list[Any], Call]:
        """Run the forward sweep. No argument may change until the backward one has run.

        Args:
            inputs: The streams as `(batch, time, size)`, and then the first carried values and the
                context as `(batch, size)`, each in the dtype that `stored_as` gives. Last come the
                weights, which must have the `weight_shapes`.
            batch: The number of rows.
            length: The number of steps.
            mask: `(batch, time)` booleans, or None.

        Returns:
            The emitted streams and the last carried values, and what `backward` needs.
        """
        records = batch * length  # the unmasked steps of all rows
        if mask is not None:  # rounded up a little, so that similar batches share their launches
            records = int(np.count_nonzero(mask))
            records = round_up(records, 1 << max(0, records.bit_length() - 4))
        batches = self._batches.get(key := (batch, length, records, mask is not None))
        if batches is None or (batches.threads and batches.threads != get_threads()):
            if len(self._batches) >= _MOST_SIZES:
                self._batches.clear()
            batches = self._batches[key] = self._plan(*key, _WORTH_A_KERNEL)
        if mask is not None:
            mask = np.ascontiguousarray(mask, batches.mask_dtype)
        saved = batches.saved.lease() if batches.saved else None
        heap = self.heap()
        results, _ = batches.launch(0).run(inputs, mask, saved, heap)
        if self.errors:
            self.check([results.pop() for _ in self.errors])
        return results, (batches, mask, saved, heap)

    def heap(self) -> np.ndarray | None:
        """If there are inner loops, an array of one word that owns what they save in one sweep."""
        if not self._wide.inner:
            return None
        heap = Heap()
        heap.release, heap.free = function_at(shared_kernel("release")), allocator()[1]
        return np.frombuffer(memoryview(heap).cast("B"), np.int64)

    def check(self, failures: list[np.ndarray]) -> None:
        """Raise the error of the first check that failed, since it may have caused the others."""
        for counts, error in zip(reversed(failures), self.errors, strict=True):
            if counts.any():
                row = int(np.flatnonzero(counts)[0])
                raise IndexError(error) if isinstance(error, str) else error(row)

    def backward(self, call: Call, inputs: Arrays) -> list[Any]:
        """Run the backward sweep, on inputs in the same order as those of `forward`.

        It returns the gradients of the streams, the first carried values, the context and the
        weights. The list is `Vetted` unless one of them holds NaN.
        """
        batches, mask, saved, _ = call
        results, found_nan = batches.launch(1).run(inputs, mask, saved, self.heap())
        if self._finish_totals:
            weights = inputs[len(inputs) - len(self.weight_shapes) :]
            sums = results[self.first_sum :]
            results[self.first_sum :] = totals = self._finish_totals(*weights, *sums)
            found_nan = found_nan or any(map(_has_nan, compress(totals, self._is_computed)))
        return results if found_nan else Vetted(results)


class _InnerProgram(Program):
    """The sweeps of a loop inside a step. They are called by the kernel `inner_loop`."""

    def row_cycles(self) -> float:
        """Roughly, for one step of one sweep."""
        return self._wide.runners[0].row_cycles

    def setup(self, number: int, rows: int) -> Callable[[Arrays], list[np.ndarray]]:
        """A function from the weights to a sweep's setup (see `layout`), and the arrays it lists.

        Args:
            number: 0 for the forward sweep, and 1 for the backward one.
            rows: The most rows that it will be called with.
        """
        sweep, length = self._sweeps[number], _USUAL_LENGTH
        if self._can_unroll and (narrow := self.choose(rows, length, rows * length, 1)):
            program = self._narrow(narrow.lanes, False)
            launch, saved = program.launch(number, narrow.lanes, length, 1), [program.saved_size, 0]
        else:
            rows = min(rows, _WAITING_ROWS) if self.trace.forward.stops_itself else rows
            launch = self._wide.launch(number, rows, length, rows * length, False, 1)
            saved = [0, self._wide.saved_size]
        words = [0] * BATCH + launch.words
        words += [0] * (KERNEL - len(words))
        words += launch.kernel, *allocator(), sweep.stops_itself, len(self._sweeps) > 1, *saved
        inputs = [0] * (len(sweep.streams) + len(sweep.carried) + len(sweep.context))

        def of(weights: Arrays) -> list[np.ndarray]:
            constants = launch.constants(weights) if launch.constants else []
            table = [*inputs, *map(id, weights), *[0] * len(launch.results), *map(id, constants)]
            return [np.array([*words, len(table), *table], np.int64), *constants]

        return of


def _finisher(totals: Sequence[Unbatched], weights: Sequence[Unbatched]) -> Any:
    """A function from the weights and the kernel's sums to the weights' gradients, `totals`.

    It is None if the sums already are those gradients.
    """
    sums = totals_in(totals)
    if list(map(id, sums)) == list(map(id, totals)):
        return None
    compute, seen, shared = replay(totals, [*weights, *sums]), set(), []
    for position, total in enumerate(totals):
        function = total.recipe.function if total.recipe else None
        is_new = total.total or isinstance(function, np.ufunc) or function is np.concatenate
        if not is_new or id(total) in seen:  # it may be a constant, or a view of another total
            shared.append(position)
        seen.add(id(total))

    def finish(*values: np.ndarray) -> list[Any]:
        results = compute(*values)
        for position in shared:
            results[position] = np.array(results[position], order="C")
        return results

    return finish


def _has_nan(grad: Any) -> bool:
    return bool(math.isnan(grad) if grad.ndim == 0 and grad.dtype.kind == "f" else has_nan(grad))


def _size_unrolled(sweep: Sweep) -> int:
    totals = [leaf.total for leaf in totals_in(sweep.totals) if leaf.total]
    return size_unrolled([*sweep.updated, *sweep.emitted, *sweep.row_sums], totals)
