"""The compiled engine: trace `advance` and `retreat`, and run them as native loops over time."""

import itertools
import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from .. import compiler
from ..autograd import Array, Backward
from ..autograd.modes import switched
from ..autograd.transforms.guard import guarding
from ..trace.errors import unsupported
from .recompute import Outcome
from .step import Arrays, BoundStep, Flags, Inputs, Step
from .tracing import trace_step


class CompiledEngine:
    """The native loops of the steps that share one key and one set of shapes."""

    def __init__(self, may_unroll: bool) -> None:
        compiler.require()
        self.may_unroll = may_unroll
        self._loops: dict[Hashable, NativeLoop] = {}

    def __call__(
        self, step: BoundStep, inputs: Inputs, flags: Flags, by_row: bool = False
    ) -> Outcome:
        """Stands in for `bptt.run`, for the engines that wrap another."""
        loop = self.loop_for(step, inputs, flags, by_row)
        results, backward = loop.run(step.step, tuple(inputs.flat()), flags)
        y, state = results[: loop.output_count], results[loop.output_count :]
        return tuple(y), tuple(state), lambda dy, dstate: inputs.like(backward(*dy, *dstate))

    def loop_for(
        self,
        step: BoundStep,
        inputs: Inputs,
        flags: Flags,
        by_row: bool = False,
        guarded: bool = False,
    ) -> "NativeLoop":
        """The native loop for calls like this one. The first such call traces the step."""
        has_stop = step.wanted is not None and flags.stop is not None
        key = step.wanted, flags.reset is None, has_stop, by_row, guarded
        if (loop := self._loops.get(key)) is None:
            loop = self._loops[key] = NativeLoop(self, step, inputs, flags, by_row, guarded)
        if [weight.shape for weight in inputs.weights] != loop.program.weight_shapes:
            unsupported("weights that change their shape in place")
        return loop


class NativeLoop:
    """A compiled program, and the conversion of arrays to and from its rows of real numbers.

    Args:
        engine: Supplies the guarded version of this loop, if a gradient comes out NaN.
        step: The step to trace.
        inputs: Any inputs with rows of the right shapes and dtypes.
        flags: The program handles resets and stops only if these flags have them.
        by_row: Give the weights' gradients for each row of the batch, and not their sum.
        guarded: Trace the backward sweep under the guard against `0 * NaN`.
    """

    def __init__(
        self,
        engine: CompiledEngine,
        step: BoundStep,
        inputs: Inputs,
        flags: Flags,
        by_row: bool,
        guarded: bool,
    ) -> None:
        step.step.check_unchanged()  # a backward pass may be the first to need this program
        with switched(guarding, guarded), np.errstate(all="ignore"):
            trace, given = trace_step(step.step, step.results, inputs, step.wanted, flags)
        kind = compiler.ProgramByRow if by_row else compiler.Program
        self.program = kind(trace, engine.may_unroll)
        self._engine, self._by_row, self._guarded = engine, by_row, guarded
        self._results, self._wanted, self._real = step.results, step.wanted, trace.graph.dtype
        self._form = inputs.blank()
        streams, carried = len(trace.forward.streams), len(trace.forward.carried)
        self._streams, self._constant = slice(streams), slice(streams + carried, None)

        # How many leading axes each array has, and the shape and dtype of a row:
        outputs = [(2, *step.results[i]) for i in step.outputs(inputs.state)]
        rows = [(2, a.shape[2:], a.dtype) for a in inputs.x]
        rows += [(1, a.shape[1:], a.dtype) for a in inputs.state + inputs.context + inputs.start]
        self._result_rows = outputs + [(1, *row) for row in step.results[: len(inputs.state)]]
        self._gradient_rows = [row for row, is_given in zip(rows, given, strict=False) if is_given]
        self.output_count = len(outputs)
        # Most layers' arrays are real vectors already, and need no converting.
        self._is_direct = flags.reset is None and all(
            len(shape) == 1 and dtype == self._real for _, shape, dtype in rows + outputs
        )

        # `_backward` lists the program's gradients, then `upstream`, then None. `_picks` holds the
        # position of each input's gradient in that list.
        positions = itertools.count()
        self._picks = [next(positions) if is_given else -1 for is_given in given]
        for i in range(len(inputs.state)) if given else ():
            if not given[len(inputs.x) + i]:  # an integer state hands its upstream zeros on
                self._picks[len(inputs.x) + i] = sum(given) + len(outputs) + i

    def run(self, step: Step, arrays: Arrays, flags: Flags) -> tuple[list[Array], Backward]:
        """From the flat inputs to the outputs and final state in a list, and the backward pass."""
        batch, length, mask, reset, _ = flags
        inputs = arrays
        if not self._is_direct:
            x, state, context, start, weights = self._form.like(arrays)
            streams = self._flat(x if reset is None else (*x, reset), 2)
            inputs = streams + self._flat(state + context + start) + weights
        results, call = self.program.forward(inputs, batch, length, mask)
        if not self._is_direct:
            results = _restored(results, self._result_rows)
        return results, partial(self._backward, step, arrays, flags, inputs, call)

    def _backward(
        self, step: Step, arrays: Arrays, flags: Flags, inputs: Arrays, call: Any, *upstream: Array
    ) -> list[Array]:
        """The gradient of each of `arrays`, which the program read as `inputs`."""
        if guarding.get() and not self._guarded:  # the tape has found a NaN, and is walking again
            return self._guarded_twin(step, arrays, flags)(*upstream)  # type: ignore[no-any-return]
        given = upstream
        if not self._is_direct or flags.stop is not None:
            dy, dstate = upstream[: self.output_count], upstream[self.output_count :]
            stops = () if flags.stop is None else (flags.stop,)
            given = self._flat(_floats(dy) + stops, 2) + self._flat(_floats(dstate))
        # In place of the first state, the backward sweep reads the gradients that it is given.
        grads = self.program.backward(call, inputs[self._streams] + given + inputs[self._constant])
        if not self._is_direct:
            grads[:] = _restored(grads, self._gradient_rows)
        grads += (*upstream, None)
        return type(grads)(map(grads.__getitem__, self._picks))  # a `Vetted` list stays one

    def _guarded_twin(self, step: Step, arrays: Arrays, flags: Flags) -> Backward:
        """Run forward again, for a backward pass in which `0 * NaN` is 0."""
        inputs = self._form.like(arrays)
        bound = BoundStep(step, self._results, inputs.weights, self._wanted)
        twin = self._engine.loop_for(bound, inputs, flags, self._by_row, guarded=True)
        return twin.run(step, arrays, flags)[1]

    def _flat(self, arrays: Arrays, leading: int = 1) -> Arrays:
        """The arrays with one axis after their `leading` ones, and each complex one as two."""
        parts: list[Array] = []
        for array in arrays:
            array = array.reshape(*array.shape[:leading], math.prod(array.shape[leading:]))
            if array.dtype == self._real:
                parts.append(array)
            elif array.dtype.kind == "c":
                parts += array.real, array.imag
            else:
                parts.append(np.asarray(array, compiler.stored_as(array.dtype, self._real)))
        return tuple(parts)


def _floats(arrays: Arrays) -> Arrays:
    return tuple([array for array in arrays if array.dtype.kind in "fc"])


def _restored(parts: list[Array], kinds: list[Any]) -> list[Array]:
    """The inverse of `NativeLoop._flat`. Any parts beyond `kinds` are handed on as they are."""
    remaining, arrays = iter(parts), []
    for leading, shape, dtype in kinds:
        array = next(remaining).astype(dtype, copy=False)
        if dtype.kind == "c":
            array.imag = next(remaining)
        arrays.append(array.reshape(array.shape[:leading] + shape))
    return [*arrays, *remaining]
