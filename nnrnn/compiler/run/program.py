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
from ...trace.unbatched import Total, Unbatched, forget_examples, replay, totals_in
from ..emit import target
from ..layout import round_up, stored_as
from ..lower import costs
from ..lower.scalars import size_unrolled
from .launch import Arrays, Launch
from .memory import Lease, Pool
from .narrow import NarrowProgram
from .threads import get_threads
from .wide import WideProgram

_MOST_SIZES = 1024  # of batches, whose launches are kept
_MOST_UNROLLED = 20_000  # instructions in all sweeps; more take LLVM several seconds
_WORTH_A_KERNEL = 30_000  # cycles that a call must gain, for the step to get code of its own


class Narrow(NamedTuple):
    """A choice of the narrow layout."""

    lanes: int
    parts: int


class _Batches:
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


#: What the backward sweep needs of the forward one: its `_Batches`, mask and saved values.
Call: TypeAlias = tuple[_Batches, Any, Lease | None]


class Program:
    """The forward sweep of a step and, if it has one, the backward sweep.

    Args:
        trace: The step.
        may_unroll: Whether the narrow layout may be chosen. Its code serves one set of shapes only.
    """

    def __init__(self, trace: TracedStep, may_unroll: bool = True) -> None:
        # Each range check becomes a sum that counts the indices out of range. `forward` pops those
        # sums off the end of its results, so the messages are kept in reverse.
        graph, self._messages = trace.graph, [message for _, message in trace.range_checks[::-1]]
        wrong = [graph.cast(node, graph.dtype) for node, _ in trace.range_checks]
        counts = [graph.reduce("sum", node, np.zeros(node.size, int), 1) for node in wrong]
        checks = [
            Unbatched(np.zeros(1, graph.dtype), total=Total(graph, count)) for count in counts
        ]
        self._trace = trace = trace._replace(forward=trace.forward._replace(totals=checks))
        self._sweeps = [sweep for sweep in (trace.forward, trace.backward) if sweep]
        self.weight_shapes = [weight.shape for weight in trace.weights]
        totals = trace.backward.totals if trace.backward else []
        self._finish_totals = _finisher(totals, trace.weights)
        self._is_computed = [not total.total for total in totals]
        last = self._sweeps[-1]
        self._first_sum = len(last.emitted) + len(last.carried) + len(last.row_sums)
        self._may_unroll = may_unroll
        self._batches: dict[tuple[int, int, int, bool], _Batches] = {}
        self._wide = WideProgram(trace)
        self._narrow: dict[tuple[int, bool], NarrowProgram] = {}
        forget_examples([*trace.weights, *totals, *graph.shared_values()])

    @cached_property
    def _unrolled(self) -> int:
        """About how many instructions the narrow layout has in a step of all sweeps."""
        return sum(map(_size_unrolled, self._sweeps))

    def choose(self, batch: int, length: int, records: int, threads: int) -> Narrow | None:
        """The narrow layout, if that should be faster for this batch, and otherwise None."""
        wide = self._wide.cycles(batch, length, records, threads)
        if wide < _WORTH_A_KERNEL or not self._may_unroll or self._unrolled > _MOST_UNROLLED:
            return None
        native = target.host().vector_bytes // self._trace.graph.dtype.itemsize
        lanes = min([n for n in (1, 4, native // 2) if batch <= n] + [native])
        moved = sum(node.size for s in self._sweeps for node in (*s.streams, *s.emitted))
        blocks, step = math.ceil(batch / lanes), costs.narrow_step(self._unrolled, moved, lanes)
        parts = max(
            1, min(threads, blocks, int(blocks * length * step // (2 * costs.CYCLES_FOR_A_THREAD)))
        )
        cycles = math.ceil(blocks / parts) * length * step
        return Narrow(lanes, parts) if cycles + _WORTH_A_KERNEL < wide else None

    def _plan(self, batch: int, length: int, records: int, masked: bool) -> _Batches:
        is_small = self._wide.cycles(batch, length, records, 1) < 2 * costs.CYCLES_FOR_A_THREAD
        threads = 1 if is_small else get_threads()
        if (narrow := self.choose(batch, length, records, threads)) is None:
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
            if (key := (narrow.lanes, masked)) not in self._narrow:
                self._narrow[key] = NarrowProgram(self._trace, *key)
            launch = partial(
                self._narrow[key].launch, batch=batch, length=length, parts=narrow.parts
            )
            saved_size = math.ceil(batch / narrow.lanes) * length * self._narrow[key].saved_size
            mask_dtype = stored_as(np.dtype(bool), self._trace.graph.dtype)
        return _Batches(launch, saved_size, None if is_small else threads, mask_dtype)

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
            batches = self._batches[key] = self._plan(*key)
        if mask is not None:
            mask = np.ascontiguousarray(mask, batches.mask_dtype)
        saved = Lease(batches.saved, batches.saved.take()) if batches.saved else None
        results, _ = batches.launch(0).run(inputs, mask, saved.block.address if saved else 0)
        for message in self._messages:
            if results.pop().any():
                raise IndexError(message)
        return results, (batches, mask, saved)

    def backward(self, call: Call, inputs: Arrays) -> list[Any]:
        """Run the backward sweep, on inputs in the same order as those of `forward`.

        It returns the gradients of the streams, the first carried values, the context and the
        weights. The list is `Vetted` unless one of them holds NaN.
        """
        batches, mask, saved = call
        results, found_nan = batches.launch(1).run(
            inputs, mask, saved.block.address if saved else 0
        )
        if self._finish_totals:
            weights = inputs[len(inputs) - len(self.weight_shapes) :]
            sums = results[self._first_sum :]
            results[self._first_sum :] = totals = self._finish_totals(*weights, *sums)
            found_nan = found_nan or any(map(has_nan, compress(totals, self._is_computed)))
        return results if found_nan else Vetted(results)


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


def _size_unrolled(sweep: Sweep) -> int:
    totals = [leaf.total for leaf in totals_in(sweep.totals) if leaf.total]
    return size_unrolled([*sweep.updated, *sweep.emitted, *sweep.row_sums], totals)
