"""Run a trace in the wide layout, with the SIMD lanes along each row."""

from __future__ import annotations

from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from ...trace import TracedStep
from ...trace.loops import InnerLoop
from ..emit import target
from ..layout import (
    AHEAD,
    BEHIND,
    CARRY,
    CHUNK,
    EACH_STEP,
    FIXED,
    FRAME,
    LINE,
    SAVED,
    SECTIONS,
    STEP,
    Place,
    arrange,
)
from ..lower import costs
from ..plan.instructions import Call, Plan
from ..plan.planner import Planner
from ..plan.wide_loop import LoopBuilder
from .cache import address_of
from .launch import Arrays, Launch, result_types, stored_constants
from .threads import shared_kernel

_CYCLES_FOR_A_CALL = 40  # of a kernel, with its wait for the one before it


class WideProgram:
    """The sweeps of a trace. Their machine code is made when each first runs.

    Args:
        trace: The step.
        program_for: Makes the program of a loop inside the step.
        may_unroll: Whether short runs may be written out, in code that serves only their size.
    """

    least_cycles = costs.CYCLES_FOR_A_THREAD  # for each thread

    def __init__(self, trace: TracedStep, program_for: Any, may_unroll: bool = True) -> None:
        plans = Planner(trace).plans
        saved = [buffer for plan in plans for buffer in plan.buffers if buffer.settle() == SAVED]
        self.saved_size = arrange(saved) if saved else 0
        self.runners = [
            _Runner(plan, self.saved_size, plan is not plans[0], may_unroll) for plan in plans
        ]
        # An inner loop is compiled with its backward sweep only if that is run.
        sweeps = [sweep for plan in plans for sweep in plan.loops]
        self.inner: dict[InnerLoop, Any] = {}
        for loop, is_backward, _ in reversed(sweeps):
            if loop not in self.inner:
                backward = loop.trace.backward if is_backward else None
                inner = loop.trace._replace(weights=trace.weights, backward=backward)
                self.inner[loop] = program_for(inner)
        for runner in self.runners:
            for loop, _, _ in runner.plan.loops:
                runner.row_cycles += loop.rows * loop.length * self.inner[loop].row_cycles()

    def calls(self, *kernels: str) -> bool:
        """Whether any of these kernels is among its instructions."""
        sections = (section for runner in self.runners for section in runner.plan.sections)
        return any(isinstance(item, Call) and item.kernel in kernels for item in chain(*sections))

    def _parts(self, records: int, threads: int) -> int:
        return max(1, min(threads, int(records * self.runners[0].row_cycles // self.least_cycles)))

    def cycles(self, batch: int, length: int, records: int, threads: int) -> float:
        """Roughly how long all sweeps take, for `records` unmasked steps."""
        parts = max(1, min(batch, self._parts(records, threads)))
        return sum(length * r.step_cycles + records * r.row_cycles / parts for r in self.runners)

    def launch(
        self, number: int, batch: int, length: int, records: int, masked: bool, threads: int
    ) -> Launch:
        runner, parts = self.runners[number], self._parts(records, threads)
        # Each part of the batch reads all weights at each step, and has its own sums for their
        # gradients. If the weights outgrow a core's cache and the rows are few, it is better to
        # keep the batch whole, and to give half of each product to a partner thread.
        work = self.runners[0].multiplications
        few = batch <= 4 or (self.saved_size > 0 and records < work // 2000)
        has_partner = min(parts, batch + 1) == 2 and few and work > 2**18
        parts = 1 if has_partner else max(1, min(parts, batch))
        rows = -(-batch // parts)
        size = runner.base_size + rows * runner.row_size
        # With a mask, `sweep.shard_rows` needs room for its tables.
        size += ((rows + 1) * length + batch + 8) // 8 * LINE if masked else 0
        shard_rows = shared_kernel("shard_rows") if masked else 0
        return Launch(
            shared_kernel("sweep"),
            [batch, length, parts, size, runner.address, 0, shard_rows, 0, 0],
            runner,
            parts,
            parts * size,
            [*result_types(runner.plan.sweep, runner.plan.real, batch, length), *runner.sums],
            self._constants(runner.plan, rows),
            runner.plan.constants,
            records * runner.row_cycles + length * runner.step_cycles > costs.LONG_CALL,
            allocate=np.zeros if masked else np.empty,
            has_partner=has_partner,
        )

    def _constants(self, plan: Plan, rows: int) -> Any:
        """`stored_constants`, with the setup of each inner loop, and then the arrays they list."""
        compute = stored_constants(plan.constants, plan.weights, plan.real)
        setups = [(at, self.inner[loop].setup(back, rows)) for loop, back, at in plan.loops]

        def with_setups(inputs: Arrays) -> list[np.ndarray]:
            arrays: list[np.ndarray] = compute(inputs)
            for position, setup in setups:
                arrays[position], *listed = setup(inputs[len(inputs) - len(plan.weights) :])
                arrays += listed
            return arrays

        return with_setups if setups else compute


def stateless_launch(trace: TracedStep, batch: int, length: int) -> Launch:
    """The launch of a step that has no state and no inner loop, with a thread for each row."""
    program = WideProgram(trace, None, may_unroll=False)
    program.least_cycles = 1  # the threads are awake, and each has its rows in its own cache
    return program.launch(0, batch, length, batch * length, False, batch)


class _Runner:
    """What is fixed about one sweep."""

    def __init__(self, plan: Plan, saved_size: int, is_backward: bool, may_unroll: bool) -> None:
        self.plan, real, self._may_unroll = plan, plan.real, may_unroll
        self.sums = [(leaf.shape, real) for leaf in plan.sums]

        # The sums go first, so that one loop can clear them all.
        buffers = dict.fromkeys(plan.summing + plan.buffers)
        fixed, carry, step, chunk = sizes = [
            arrange([buffer for buffer in buffers if buffer.space == space])
            for space in (FIXED, CARRY, STEP, CHUNK)
        ]
        work = [item for section in plan.sections[AHEAD : BEHIND + 1] for item in section]
        self.multiplications = sum(
            i.multiplications for i in work if not isinstance(i, LoopBuilder)
        )
        # Records in a chunk: few enough to stay in cache, unless the weights do not anyway. Only
        # products gain from more than the fastest cache holds.
        records = 64 if fixed < 2**20 else 256
        records = records if self.multiplications else min(records, 1 + 20_000 // chunk)
        running = plan.carries[0].buffer.offset if plan.sweep.stops_itself else -1
        cleared = sum(buffer.size for buffer in plan.summing) * real.itemsize
        self._header = [
            *sizes,
            saved_size,
            is_backward,
            records if running < 0 else 1,
            cleared,
            running,
        ]
        # A part's memory, tables included. A chunk has `records` records, or one for each row.
        self.base_size = 8 * FRAME + fixed + records * (chunk + LINE) + 4 * LINE
        self.row_size = carry + step + chunk + LINE

        self.step_cycles = _CYCLES_FOR_A_CALL * len(plan.sections[EACH_STEP])
        self.row_cycles = self.multiplications * real.itemsize / (2 * LINE) + sum(
            item.cycles() if isinstance(item, LoopBuilder) else 8 for item in work
        )

    @cached_property
    def address(self) -> int:
        """The address of the program, as `layout` describes it."""
        real, words = self.plan.real, [0] * (SECTIONS + 1) + self._header
        for number, section in enumerate(self.plan.sections):
            words[number] = 8 * len(words)
            for item in section:
                if isinstance(item, LoopBuilder):
                    code, given = item.finish(
                        target.host().vector_bytes // real.itemsize, self._may_unroll
                    )
                    kernel = address_of(code, real)
                else:
                    kernel, given = (
                        address_of(item.kernel, np.dtype(f"f{item.itemsize}")),
                        item.arguments,
                    )
                arguments: list[Any] = []
                for argument in given:
                    if isinstance(argument, Place):
                        buffer, start = argument
                        arguments += [buffer.space, buffer.offset + start * buffer.itemsize]
                    else:
                        arguments.append(
                            address_of(argument, real) if isinstance(argument, str) else argument
                        )
                words += [8 * (2 + len(arguments)), kernel, *arguments]
        words[SECTIONS] = 8 * len(words)
        return int(vars(self).setdefault("words", np.array(words, np.int64)).ctypes.data)
