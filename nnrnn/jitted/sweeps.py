"""Writes the sweeps of a compiled loop into the log."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..autograd import Array, Backward
from ..autograd.gradients import Vetted
from ..autograd.trees import map_leaves
from ..compiler import FoundNaN, Program, get_threads, stored_as
from ..loop.traced.compiled import launched
from ..trace.unbatched import Unbatched, ancestors, totals_in
from .source import Stale
from .trace import Trace


@dataclass(eq=False)
class FixedSweep:
    """One sweep, as a call of the log that native.py makes part of a chain.

    It gives its results, and then its saved values. Of its `heaps`, the last is its own.
    """

    launch: Any
    real: np.dtype
    saved: Any  # the pool for the saved values, if there are any
    refuses_nan: bool

    def __call__(self, inputs: Any, constants: Any, mask: Any, saved: Any, heaps: Any) -> list[Any]:
        saved, heap = saved or (self.saved and self.saved.lease()), heaps[-1] if heaps else None
        constants, mask = map_leaves(_contiguous, (constants, mask))
        results, found_nan = self.launch.call(inputs, constants, mask, saved, heap)
        if found_nan and self.refuses_nan:
            raise FoundNaN
        return [*results, saved]


def _contiguous(array: Any) -> Any:
    return array if array is None else np.asarray(array, order="C")


@dataclass
class Sweeps:
    """One run of a loop's program.

    Attributes:
        native: The names of the arrays that kernels have written, and have searched for NaN.
    """

    trace: Trace
    program: Program
    is_guarded: bool
    native: set[int]

    def run(self, inputs: Any, batch: int, length: int, mask: Any) -> tuple[list[Any], Backward]:
        """As `launched`. If it can, it logs each sweep, and each NumPy call around one, apart."""
        trace, program = self.trace, self.program
        if not (batches := program.fixed(batch, length, mask is not None)):
            results, handle = trace.call_whole(launched, (program, inputs, batch, length, mask), {})
            return self._noted(results), partial(self._whole_backward, handle)
        if batches.threads:
            trace.call_whole(require_threads, (batches.threads,), {})
        step, real, heaps = program.trace, program.trace.graph.dtype, list[Any]()
        weights = inputs[len(inputs) - len(step.weights) :]
        known = dict(zip(map(id, step.weights), weights, strict=True))

        def stored(value: Any) -> Any:
            return trace.call(np.ascontiguousarray, (value, stored_as(value.dtype, real)), {})

        def sweep(number: int, inputs: Any, saved: Any) -> tuple[list[Any], Any]:
            launch = batches.launch(number)
            if program.heap() is None:
                constants = list(map(stored, self._replayed(launch.shared, known)))
            else:
                constants = trace.call_whole(partial(_with_setups, launch), weights, {}, False)
                heaps[1:] = [trace.call_whole(program.heap, (), {}, False)]
            function = FixedSweep(launch, real, batches.saved, number == 1 and not self.is_guarded)
            arguments = inputs, constants, mask, saved, list(heaps)
            *results, saved = trace.call_whole(function, arguments, {}, False)
            return (launch.finish or list)(self._noted(results)), saved

        def backward(inputs: Sequence[Array]) -> list[Array]:
            assert step.backward
            grads, totals, first = (
                sweep(1, inputs, saved)[0],
                step.backward.totals,
                program.first_sum,
            )
            sums = dict(zip(map(id, totals_in(totals)), grads[first:], strict=True))
            return grads[:first] + self._replayed(totals, known | sums)

        mask = None if mask is None else stored(mask)
        results, saved = sweep(0, inputs, None)
        if program.errors:
            trace.call_whole(program.check, ([results.pop() for _ in program.errors],), {})
        return results, backward

    def _noted(self, arrays: Sequence[Any]) -> list[Any]:
        self.native.update(array.name.number for array in arrays)
        return list(arrays)

    def _whole_backward(self, handle: Any, inputs: Sequence[Array]) -> list[Array]:
        function = operator.call if self.is_guarded else _vetted
        return self._noted(self.trace.call_whole(function, (handle, inputs), {}, is_kept=False))

    def _replayed(self, outputs: Sequence[Unbatched], known: dict[int, Any]) -> list[Any]:
        """Log the calls that compute `outputs` from the tracers whose ids are `known`."""
        values = dict(known)

        def logged(value: Any) -> Any:
            return values[id(value)] if isinstance(value, Unbatched) else value

        for value in ancestors(outputs):
            if id(value) not in values and value.recipe:
                args, kwargs = map_leaves(logged, value.recipe[1:])
                # Each call checks the step's own guards, so these shapes need no further check.
                values[id(value)] = self.trace.call(value.recipe.function, args, kwargs, True)
            elif id(value) not in values:
                values[id(value)] = self.trace.new(value.example, is_constant=True)
        return list(map(logged, outputs))


def _with_setups(launch: Any, *weights: Array) -> list[Array]:
    """The constants, and then an array that owns all those whose addresses the setups hold."""
    constants, owner = launch.constants(weights), np.empty(1, object)
    owner[0] = constants, weights
    return [*constants, owner]


def _vetted(backward: Backward, inputs: Sequence[Array]) -> Any:
    if type(grads := backward(inputs)) is not Vetted:
        raise FoundNaN
    return grads


def require_threads(count: int) -> None:
    """Have the function traced again if the thread count has changed."""
    if get_threads() != count:
        raise Stale
