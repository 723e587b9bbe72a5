"""The compiled engine: runs the traced sweeps of a step as native loops over time."""

import itertools
import math
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import numpy as np

from ... import compiler
from ...arguments import on_values
from ...autograd import Array, Backward, Tensor, data_of
from ...autograd.modes import guarding, switched
from ...autograd.operation import snapshot
from ...trace import CellRuleError, CompileError, TracedStep, Tracing
from ...trace.graph import LOOPS, nodes_of
from ...trace.unbatched import forget_examples
from ..step import Arrays, Flags, Loop, precision_of, projected, rule_of
from .checks import real_rows
from .silence import Silence
from .sweeps import floats_among, trace_sweeps

_WORTH_THREADS = 1 << 19  # elements; an input this large is copied on all threads
_can_compile = cache(compiler.available)


class CompiledEngine:
    """The native loops of one step, for rows of one set of shapes.

    The step's code runs only here, during the call, since it may read something else by the time of
    the backward pass. So the sweep that guards against `0 * NaN` is traced at once, although it is
    compiled only if a gradient ever comes out NaN.
    """

    def __init__(self, loop: Loop, may_unroll: bool) -> None:
        compiler.require()
        self._may_unroll = may_unroll
        self._plain = _traced(loop, guarded=False)
        self._guarded: tuple[TracedStep, list[bool]] | str
        try:
            self._guarded = _traced(loop, guarded=True) if loop.wanted else self._plain
        except (CellRuleError, CompileError) as error:
            self._guarded = f"a gradient came out NaN, and the guard against that failed: {error}"
        forward = self._plain[0].forward
        self.has_loops = any(n.op in LOOPS for n in nodes_of([*forward.updated, *forward.emitted]))
        self._loops: dict[Hashable, NativeLoop] = {}

    def __call__(self, loop: Loop, by_row: bool = False) -> tuple[list[Array], Backward]:
        """Run `loop`. With `by_row`, the weights' gradients are not summed over the rows."""
        results, plain_backward = self.native(loop, by_row).run(loop)

        def backward(*upstream: Array) -> Any:
            if guarding.get():  # the tape has found a NaN, and is walking again
                return self.native(loop, by_row, guarded=True).run(loop)[1](*upstream)
            return plain_backward(*upstream)

        return results, backward

    def native(self, loop: Loop, by_row: bool = False, guarded: bool = False) -> "NativeLoop":
        """The program for one use of the step. It is made when it is first needed."""
        kind = loop.wanted is None, by_row, guarded
        if kind not in self._loops:
            if isinstance(traced := self._guarded if guarded else self._plain, str):
                raise CompileError(traced)
            trace, given = traced if loop.wanted else (traced[0]._replace(backward=None), [])
            make = compiler.ProgramByRow if by_row else compiler.Program
            program = make(trace, self._may_unroll)
            self._loops[kind] = NativeLoop(loop, program, trace.graph.dtype, given)
        return self._loops[kind]


def launched(program: compiler.Program, *arguments: Any) -> tuple[list[Array], Backward]:
    """Run a program's forward sweep, and return its results and its backward sweep."""
    results, call = program.forward(*arguments)
    return results, partial(program.backward, call)


def _traced(loop: Loop, guarded: bool) -> tuple[TracedStep, list[bool]]:
    try:
        with switched(guarding, guarded), np.errstate(all="ignore"):
            trace, given = trace_sweeps(
                loop, Tracing(precision_of(loop.inputs.flat()), loop.step.rows)
            )
    except CellRuleError as error:
        error.args = (f"{loop.step.name} {error}",)
        raise
    except Exception as error:
        cause = error if isinstance(error, CompileError) else f"it cannot be traced: {error!r}"
        raise CompileError(f"{loop.step.name}: {cause}. {_way_out(loop)}") from error
    totals = trace.backward.totals if trace.backward else []
    forget_examples([*trace.weights, *totals, *trace.graph.shared_values()])
    return trace, given


def _way_out(loop: Loop) -> str:
    """Advise the NumPy engine only if that engine can run the step, and differentiate it."""
    try:
        if (rows := real_rows(loop, 4)) is not None:
            one = loop._replace(inputs=rows, flags=Flags(4, 1))
            with Silence(), np.errstate(all="ignore"):
                rule_of(one)(projected(one)[0], rows.state, rows.context)
    except TypeError as error:
        return f"The NumPy engine refuses it too: {error}"
    return "Write the step without that, or pass compile=False (for a layer, call compile(False))."


class NativeLoop:
    """A compiled program, and the conversion of arrays to and from its rows of real numbers.

    Args:
        loop: Any loop with rows of the right shapes and dtypes.
        program: The program.
        real: Its precision.
        given: A flag for each input whose gradient the program gives.
    """

    def __init__(
        self, loop: Loop, program: compiler.Program, real: np.dtype, given: list[bool]
    ) -> None:
        self._program, self._real, inputs = program, real, loop.inputs
        # How many leading axes each array has, and the shape and dtype of a row:
        outputs = [(2, *loop.results[i]) for i in loop.outputs]
        rows = [(2, a.shape[2:], a.dtype) for a in inputs.x]
        rows += [(1, a.shape[1:], a.dtype) for a in inputs.state + inputs.context + inputs.start]
        self._result_rows = outputs + [(1, *row) for row in loop.results[: len(inputs.state)]]
        self._gradient_rows = [row for row, is_given in zip(rows, given, strict=False) if is_given]
        self._output_count = len(outputs)
        # Most layers' arrays are real vectors already, and need no converting.
        self._is_direct = loop.flags.reset is loop.flags.cut is None and all(
            len(shape) == 1 and dtype == real for _, shape, dtype in rows + outputs
        )

        # `_backward` lists the program's gradients, then `upstream`, then None. `_picks` holds the
        # position of each input's gradient in that list.
        positions = itertools.count()
        self._picks = [next(positions) if is_given else -1 for is_given in given]
        for i in range(len(inputs.state)) if given else ():
            if not given[len(inputs.x) + i]:  # an integer state hands its upstream zeros on
                self._picks[len(inputs.x) + i] = sum(given) + len(outputs) + i

    def run(
        self, loop: Loop, launch: Callable[..., Any] = launched
    ) -> tuple[list[Array], Backward]:
        """The outputs and the final state in a list, and the backward pass."""
        (x, state, context, start, weights), (batch, length, mask, *flags) = loop.inputs, loop.flags
        context += start
        if not self._is_direct:
            x = self._flat((*x, *(stream for stream in flags if stream is not None)), 2)
            state, context = self._flat(state), self._flat(context)
        results, sweep = launch(self._program, x + state + context + weights, batch, length, mask)
        if not self._is_direct:
            results = _restored(results, self._result_rows)
        return results, partial(self._backward, sweep, x, context + weights)

    def _backward(self, sweep: Any, x: Arrays, constants: Arrays, *upstream: Array) -> list[Array]:
        given = upstream
        if not self._is_direct:
            dy, dstate = upstream[: self._output_count], upstream[self._output_count :]
            given = self._flat(floats_among(dy), 2) + self._flat(floats_among(dstate))
        # In place of the first state, the backward sweep reads the gradients that it is given.
        grads: list[Array] = sweep(x + given + constants)
        if not self._is_direct:
            grads[:] = _restored(grads, self._gradient_rows)
        grads += (*upstream, None)
        return type(grads)([grads[pick] for pick in self._picks])  # a `Vetted` list stays one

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
                parts.append(array.astype(compiler.stored_as(array.dtype, self._real), copy=False))
        return tuple(parts)


def _restored(parts: list[Array], kinds: list[Any]) -> list[Array]:
    """The inverse of `NativeLoop._flat`. Any parts beyond `kinds` are handed on as they are."""
    remaining, arrays = iter(parts), []
    for leading, shape, dtype in kinds:
        array = next(remaining)
        if dtype.kind == "c":
            array = joined(array, next(remaining))
        array = array.astype(dtype, copy=False)
        arrays.append(array.reshape(array.shape[:leading] + shape))
    return [*arrays, *remaining]


@on_values
def joined(real: Array, imaginary: Array) -> Array:
    array = real.astype(np.promote_types(real.dtype, np.complex64))
    array.imag = imaginary
    return array


def snapshot_on_threads(value: Any) -> Array:
    """`snapshot`, with all threads at work on a large array."""
    array = data_of(value)
    if type(array) is not np.ndarray or (isinstance(value, Tensor) and value.immutable):
        return snapshot(value)
    is_large = array.size >= _WORTH_THREADS and array.dtype.char in "fd"
    return compiler.copy(array) if is_large and _can_compile() else array.copy("K")
