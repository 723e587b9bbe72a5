"""Run a trace in the narrow layout, with a row of the batch in each SIMD lane."""

from typing import Any

import numpy as np

from ...trace import TracedStep
from ...trace.unbatched import totals_in
from ..emit import target
from ..layout import LINE, round_up
from ..lower.costs import LONG_CALL
from ..plan.narrow_loop import NarrowPlan
from .cache import address_of
from .launch import Launch, result_types, stored_constants


class NarrowProgram:
    """The sweeps of a trace, for blocks of `lanes` rows. Each is compiled when it first runs."""

    def __init__(self, trace: TracedStep, lanes: int, masked: bool) -> None:
        native = target.host().vector_bytes // trace.graph.dtype.itemsize
        plan = NarrowPlan(trace, lanes, masked, native)
        self.real, self.lanes, self.loops = trace.graph.dtype, lanes, plan.loops
        self.saved_size = plan.loops[0].saved_offsets()[-1]  # for each step of each block
        self._sweeps: Any = trace.forward, trace.backward
        self._shared = plan.scalars.constants
        self._constants = stored_constants(self._shared, trace.weights, self.real)
        self._arguments = np.array(list(map(float, plan.scalars.arguments)))
        self._kernels: dict[int, int] = {}

    def launch(self, number: int, batch: int, length: int, parts: int) -> Launch:
        loop, sweep = self.loops[number], self._sweeps[number]
        if number not in self._kernels:
            self._kernels[number] = address_of(loop, self.real)
        sums = totals_in(sweep.totals)
        ends = np.cumsum([leaf.size for leaf in sums]).tolist()
        places = [(end - leaf.size, end, leaf.shape) for leaf, end in zip(sums, ends, strict=True)]

        def add_up_parts(results: list[np.ndarray]) -> list[np.ndarray]:
            totals = results.pop()
            total = totals[0] if parts == 1 else totals.sum(axis=0)
            return results + [total[start:end].reshape(shape) for start, end, shape in places]

        size = loop.tile_offsets()[-1] + len(loop.totals) * self.lanes * self.real.itemsize
        size = round_up(size + LINE, 2 * LINE)
        return Launch(
            self._kernels[number],
            [batch, length, parts, size, self._arguments.ctypes.data],
            self._arguments,
            parts,
            parts * size,
            [
                *result_types(sweep, self.real, batch, length),
                ((parts, len(loop.totals)), self.real),
            ],
            self._constants,
            self._shared,
            -(-batch // self.lanes) * length * (20 + len(loop.lines)) > LONG_CALL,
            prepare=np.ascontiguousarray,
            finish=add_up_parts,
        )
