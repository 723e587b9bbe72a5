"""What becomes of the tape's tensors, ops, walks and loops while a function is traced."""

import functools
import operator
from collections.abc import Callable, Sequence
from inspect import unwrap
from typing import Any

import numpy as np

from ..authorship import is_ours
from ..autograd import Array, Backward, Tensor, data_of, op
from ..autograd.gradients import has_nan
from ..autograd.modes import guarding, jit_trace, switched
from ..autograd.operation import run_and_check
from ..autograd.ops.shapes import unmask
from ..autograd.sparse import Sparse, SparseSum
from ..autograd.tape import walk
from ..autograd.transforms.guard import guarded, settled
from ..autograd.trees import leaves, map_leaves
from ..compiler import FoundNaN
from ..loop.step import Engine, Loop
from ..loop.traced.cache import Checked, checked
from ..loop.traced.compiled import CompiledEngine, joined
from ..nn import Module
from ..training.loss_rules import loss, squared_error
from .shortcuts import reshape
from .source import Stale
from .sweeps import Sweeps
from .trace import Trace, Traced, example_of, refuse


class TapeTrace(Trace):
    """A trace that the tape reports to. It is what `jit_trace` holds.

    Attributes:
        is_guarded: Whether backward passes are traced with the guard against `0 * NaN`.
        outside: Each tensor that the function has read from outside, with its tracer, by its id.
        modes: Each module whose mode the function has read, with that mode, by its id.
    """

    def __init__(self, draws: list[Any], is_guarded: bool) -> None:
        super().__init__(draws)
        self.is_guarded = is_guarded
        self.outside: dict[int, tuple[Tensor, Traced]] = {}
        self.modes: dict[int, tuple[Module, bool]] = {}
        self._inside: dict[int, Tensor] = {}  # the tensors that the function has made
        self._whole_ops: dict[Any, Any] = {}
        self._native: set[int] = set()  # the results of launches, which are new arrays
        self._handed_out: set[int] = set()

    def data_of(self, tensor: Tensor, data: Any) -> Any:
        """What the function gets when it reads a tensor's data."""
        if id(tensor) in self._inside or not isinstance(data, np.ndarray):
            return data
        if id(tensor) not in self.outside:
            self.outside[id(tensor)] = tensor, self.new(data)
        return self.outside[id(tensor)][1]

    def new_data(self, tensor: Tensor, data: Any, is_new: bool) -> Any:
        """What to store when the function sets a tensor's data."""
        if not is_new and id(tensor) not in self._inside:
            refuse("writes to a tensor from outside, which a later call would not do again")
        self._inside[id(tensor)] = tensor
        return data.as_array() if isinstance(data, Traced) and data.is_python_number else data

    def on_values(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function of the library that reads values: at every call, if any is traced."""
        if any(isinstance(data_of(value), Traced) for value in leaves((args, kwargs))):
            return self.call_whole(function, args, kwargs, function is not unwrap(joined))
        with self.paused():
            return function(*args, **kwargs)

    def op(self, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op whose rule may need real arrays. The rule of a built-in op is traced."""
        is_traced = original.built_in and original is not unmask
        if original is loss:  # the others have quicker ways on real arrays
            is_traced = kwargs["rule"] is squared_error and kwargs["keep"] is None
        if is_traced or original in self._whole_ops.values():
            return NotImplemented
        if original not in self._whole_ops:
            rule, is_trusted = original.rule, is_ours(original.rule)
            whole = functools.partial(self._whole_rule, rule, is_trusted)
            self._whole_ops[original] = op(functools.wraps(rule)(whole))
        return self._whole_ops[original](*args, **kwargs)

    def _whole_rule(self, rule: Any, is_trusted: bool, /, *args: Any, **kwargs: Any) -> Any:
        """A rule as one call of the log, and its backward pass as another."""
        if any(isinstance(arg, Tensor) for arg in args):  # for a higher derivative
            return rule(*args, **kwargs)
        function = rule if is_trusted else functools.partial(run_and_check, rule)
        result, handle = self.call_whole(function, _as_arrays(args), kwargs, False, not is_trusted)

        def backward(*upstream: Array) -> Any:
            if any(isinstance(grad, Tensor) for grad in upstream):
                return rule(*args, **kwargs)[1](*upstream)
            function = _with_guard if self.is_guarded else operator.call
            given = handle, *_as_arrays([settled(grad) for grad in upstream])
            return self.call_whole(function, given, {}, False, not is_trusted)

        return result, backward

    def walk(self, *path: Any, by_row: Any) -> dict[Tensor, Array]:
        """Walk the tape, and have every later call look for NaN in the gradients."""
        with switched(guarding, self.is_guarded):
            grads = walk(*path, by_row=by_row, sparse_sum=_TracedSum)
        for grad in () if self.is_guarded else grads.values():
            if isinstance(grad, Traced) and self._origin(grad) not in self._native:
                self.call_whole(refuse_nan, (grad,), {})
        return grads

    def _origin(self, value: Traced) -> int:
        """The name of the array that `value` is, or is all of in another shape."""
        recipe = self.made_by.get(value.name.number)
        is_view = recipe and recipe.function is reshape
        return self._origin(recipe.args[0]) if recipe and is_view else value.name.number

    def own(self, value: Any) -> Any:
        """`value` as an array that nobody else holds, which is a copy only if it has to be."""
        origin = self._origin(value)
        recipe = self.made_by.get(origin)
        is_new = origin in self._native or (recipe and recipe.function in _GIVE_NEW_ARRAYS)
        if is_new and isinstance(value.example, np.ndarray) and origin not in self._handed_out:
            self._handed_out.add(origin)
            return value
        return self.call_whole(np.array, (value,), {}, is_kept=False)

    def checked(self, loop: Loop) -> tuple[Loop, Checked]:
        """Check a loop's step on the real arrays of this call."""
        with self.paused(is_watching=True):
            real, found = checked(_on_examples(loop), quiet=False)
        if found.has_guards:
            self.call_whole(_require_fit, (found, loop.inputs.weights), {})
        return loop._replace(step=real.step, results=real.results), found

    def engine(self, loop: Loop, choose: Callable[[Loop], Engine]) -> Engine:
        """The engine that `choose` picks for the real arrays, as one that logs its calls."""
        with self.paused(is_watching=True):
            engine = choose(_on_examples(loop))
        if isinstance(engine, CompiledEngine):
            return lambda loop: engine.native(loop, guarded=self.is_guarded).run(loop, self._launch)
        step, wanted, results = loop.step, loop.wanted, loop.results

        def rule(inputs: Any, flags: Any) -> Any:
            return engine(Loop(step, inputs, flags, wanted, results))

        return lambda loop: self._whole_rule(rule, True, _as_arrays(loop.inputs, True), loop.flags)

    def _launch(self, program: Any, inputs: Any, *sizes: Any) -> tuple[Sequence[Array], Backward]:
        arrays = _as_arrays(inputs, True)
        results, backward = Sweeps(self, program, self.is_guarded, self._native).run(arrays, *sizes)
        return results, lambda inputs: backward(_as_arrays(inputs, True))


_GIVE_NEW_ARRAYS: set[Any] = {
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.matmul,
}
_GIVE_NEW_ARRAYS |= {np.concatenate}


def _as_arrays(tree: Any, numbers_too: bool = False) -> Any:
    """`tree` with a 0-d array for each NumPy scalar, as the tape would give it."""

    def convert(value: Any) -> Any:
        if isinstance(value, Traced) and (numbers_too or not value.is_python_number):
            return value.as_array()
        return np.asarray(value) if isinstance(value, np.generic) else value

    return map_leaves(convert, tree)


def _on_examples(loop: Loop) -> Loop:
    inputs, flags = map_leaves(example_of, (loop.inputs, loop.flags))
    return loop._replace(inputs=inputs.like(map(np.asarray, inputs.flat())), flags=flags)


def _with_guard(backward: Backward, *upstream: Array) -> Any:
    with switched(guarding):
        return guarded(backward, upstream)


def refuse_nan(grad: Array) -> None:
    if has_nan(grad):
        raise FoundNaN


def _require_fit(found: Checked, weights: Any) -> None:
    if not found.fits(weights):
        raise Stale


class _TracedSum(SparseSum):
    """Adds up a tensor's sparse gradients in one call of the log."""

    def __init__(self, like: Array) -> None:
        self.like, self._parts = like, list[Sparse]()

    def add(self, grad: Sparse) -> None:
        self._parts.append(grad)

    def result(self) -> list[Array]:
        like = np.broadcast_to(np.zeros((), self.like.dtype), self.like.shape)
        return [
            jit_trace.get().call_whole(functools.partial(added_up, like), self._parts, {}, False)
        ]


def added_up(like: Array, first: Sparse, *others: Sparse) -> Array:
    total = first.dense(like)
    for part in others:
        part.add_to(total)
    return total
