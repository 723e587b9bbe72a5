"""A whole loop over time as one op on the tape. `scan` and `Recurrent` both end here.

On a small layer, checking a call and choosing its engine take longer than the loop itself. But all
of that follows from the kind of call: its shapes, dtypes and modes. So it is done once for each
kind, by `PreparedLoop`, and later calls only `run`.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from .. import compiler
from ..autograd import Array, Backward, Tensor, data_of, needs_grad
from ..autograd.modes import complex_step, grad_enabled
from ..autograd.node import Kind, Node
from ..autograd.operation import results_of, snapshot
from ..autograd.transforms.forward import innermost
from ..blas import single_threaded
from . import bptt
from .by_row import by_row, one_row_at_a_time
from .compiled import CompiledEngine, NativeLoop
from .derivatives import Loop
from .recompute import Engine, Outcome, deferred, in_segments, longest_first
from .step import Arrays, BoundStep, Flags, Inputs, Step
from .step_cache import keep, variant_for

_MOST_KINDS = 1024  # prepared loops for one step; each batch size and length needs its own
_WORTH_THREADS = 1 << 21  # bytes; a compiled loop copies an input this large on all threads


class Options(NamedTuple):
    """How to run a loop.

    Attributes:
        compiled: Whether to run it as native code.
        recompute: Keep only the state at every so many steps, and recompute the rest.
        engine: An engine to use whatever the other options say, as `record` does.
    """

    compiled: bool = False
    recompute: int | None = None
    engine: Engine | None = None


def run_loop(
    step: Step, inputs: Inputs, flags: Flags, options: Options
) -> tuple[Arrays, Arrays, Any]:
    """Run `step` over time, on checked tensors or arrays whose floats all have one precision.

    Returns the outputs and the final state as tensors, and the step's `form_of`.
    """
    values = inputs.flat()
    if (loop := prepared_before(step, values, flags, options)) is None:
        loop = PreparedLoop(step, inputs, flags, options)
        if not loop.variant.keeps_dtypes:  # a real state that the step makes complex, say
            dtypes = loop.variant.state_dtypes
            state, start = (
                tuple(map(np.astype, parts, dtypes)) for parts in (inputs.state, inputs.start)
            )
            return run_loop(step, inputs._replace(state=state, start=start), flags, options)
        if options.engine is None and not loop.variant.may_go_stale:
            keep(
                step.variants.by_call,
                _kind_of_call(step, values, flags, options),
                loop,
                _MOST_KINDS,
            )
    return *loop.run(step, values, flags), loop.variant.form


def prepared_before(
    step: Step, values: Sequence[Any], flags: Flags, options: Options
) -> "PreparedLoop | None":
    """The loop that an earlier call of this kind prepared, or None.

    If there is one, `values` need no checks, since values of the same kinds have passed them.
    """
    try:
        return step.variants.by_call.get(_kind_of_call(step, values, flags, options))  # type: ignore[no-any-return]
    except AttributeError:  # a value that is not even an array yet
        return None


def _kind_of_call(step: Step, values: Sequence[Any], flags: Flags, options: Options) -> Hashable:
    """A cache key, which must hold everything about a call that `PreparedLoop` depends on."""
    kind = types_of(values)
    kind += options, flags.reset is None, flags.stop is None, step.backward_is_rare
    kind += grad_enabled.get(), complex_step.get(), by_row.get()
    return tuple(kind)


def types_of(values: Sequence[Any]) -> list[Any]:
    """The type, shape and dtype of each array, and the flags of each tensor, in one flat list."""
    types: list[Any] = []
    for value in values:
        array = value
        if isinstance(value, Tensor):
            types += value.requires_grad, value.immutable, value.dual is None
            array = value.data
        types += type(array), array.shape, array.dtype
    return types


class PreparedLoop:
    """A step that has passed its checks, and the engine that runs it, for one kind of call.

    It holds none of the call's arrays, and serves every step that has the same key.
    """

    def __init__(self, step: Step, inputs: Inputs, flags: Flags, options: Options) -> None:
        _keep_freed_pages()
        values = inputs.flat()
        needed = list(map(needs_grad, values))
        # In the checker's complex step, complex numbers stand for real ones, on the NumPy engine.
        perturbed = complex_step.get() and any(value.dtype.kind == "c" for value in values)
        compiled = options.compiled and not perturbed
        self._options = Options(compiled, options.recompute)
        self._form = inputs.blank()
        self._wanted = inputs.like(needed) if any(needed) else None
        self._sources = [position if flag else -1 for position, flag in enumerate(needed)]
        self._has_tangents = innermost(values) is not None

        arrays = inputs.like(map(_perturbable if perturbed else data_of, values))
        self.variant = variant_for(step, arrays, self._wanted, flags, compiled, perturbed)
        self._readers = [_reader(value, any(needed), compiled, perturbed) for value in values]
        bound = BoundStep(step, self.variant.results, arrays.weights, self._wanted)
        self._output_count = len(bound.outputs(inputs.state))
        self._native: NativeLoop | None = None
        # A state that changes its dtype, or inputs with tangents, go to another `PreparedLoop`.
        if self.variant.keeps_dtypes and not self._has_tangents:
            self._engine = options.engine or self._chosen_engine(step)
            if isinstance(self._engine, CompiledEngine):
                self._native = self._engine.loop_for(bound, arrays, flags)

    def _chosen_engine(self, step: Step) -> Engine:
        compiled, recompute, _ = self._options
        engine: Engine = self.variant.compiled if compiled else _on_numpy
        if self._wanted is None:
            return engine
        if recompute is not None:
            engine = in_segments(engine, recompute)
        if by_row.get() and compiled and recompute is None:
            engine = partial(self.variant.compiled, by_row=True)
        elif by_row.get():
            engine = one_row_at_a_time(engine)
        return deferred(engine) if step.backward_is_rare else engine

    def run(self, step: Step, values: Sequence[Any], flags: Flags) -> tuple[Arrays, Arrays]:
        """From the flat tensors and arrays of a call to its outputs and its final state."""
        arrays = tuple(map(operator.call, self._readers, values))
        if self._has_tangents:
            inputs = self._form.like(values)
            return self._derivatives(step, flags).with_tangents(inputs, inputs.like(arrays))
        native = self._native
        results, backward = (native.run if native else self._on_engine)(step, arrays, flags)
        node = self._node(step, values, flags, arrays, backward) if self._wanted else None
        tensors = results_of(node, results)
        return tensors[: self._output_count], tensors[self._output_count :]

    def _node(
        self, step: Step, values: Sequence[Any], flags: Flags, arrays: Arrays, backward: Backward
    ) -> Node:
        def rule(*values: Any, wanted: Sequence[bool]) -> Any:
            return self._derivatives(step, flags).rule(*values, wanted=wanted)

        kind = Kind(step.name, rule, fresh=self._native is not None)
        sources = list(map((*values, None).__getitem__, self._sources))
        return Node(kind, sources, (), backward, arrays, {"wanted": ()})

    def _on_engine(self, step: Step, arrays: Arrays, flags: Flags) -> tuple[Any, Backward]:
        """Run the engine as an op's rule: on flat arrays, to flat results and a backward pass."""
        inputs, (compiled, recompute, _) = self._form.like(arrays), self._options
        bound = BoundStep(step, self.variant.results, inputs.weights, self._wanted)
        y, state, pull_back = self._engine(bound, inputs, flags)

        def backward(*upstream: Array) -> list[Array]:
            if recompute is not None and not compiled:
                step.check_unchanged()
            return pull_back(upstream[: self._output_count], upstream[self._output_count :]).flat()

        return y + state, backward

    def _derivatives(self, step: Step, flags: Flags) -> Loop:
        assert self._wanted is not None
        again = partial(run_loop, options=self._options)
        return Loop(step, self.variant.results, flags, self._wanted, again)


@cache
def _keep_freed_pages() -> None:
    """Spare a loop's arrays their page faults, which can take a quarter of its time.

    glibc hands freed memory back to the system until it has seen one block this large freed. Any
    program that frees a large array has the same effect. No page is touched.
    """
    np.empty(31 << 20, np.uint8)


def _reader(value: Any, recorded: bool, compiled: bool, perturbed: bool) -> Callable[[Any], Array]:
    """The quickest function that takes the array out of a value of this kind.

    If a backward pass may follow, it takes a snapshot, which no later write can change.
    """
    is_tensor, array = isinstance(value, Tensor), data_of(value)
    if perturbed:
        return lambda value: _perturbable(snapshot(value))
    if not recorded or (is_tensor and value.immutable):
        return operator.attrgetter("data") if is_tensor else np.asarray
    if compiled and array.dtype.char in "fd" and array.nbytes >= _WORTH_THREADS:
        return lambda value: compiler.copy(data_of(value))
    return (lambda value: value.data.copy("K")) if is_tensor else operator.methodcaller("copy", "K")


def _perturbable(value: Any) -> Array:
    array = data_of(value)
    return array + 0j if array.dtype.kind == "f" else array


def _on_numpy(step: BoundStep, inputs: Inputs, flags: Flags) -> Outcome:
    engine = longest_first(bptt.run) if inputs.context and flags.mask is not None else bptt.run
    with single_threaded():
        y, state, pull_back = engine(step, inputs, flags)

    def backward(dy: Arrays, dstate: Arrays) -> Inputs:
        with single_threaded():
            return pull_back(dy, dstate)

    return y, tuple(map(np.array, state)), backward  # a copy, as a step may hand on its input
