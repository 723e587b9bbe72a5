"""A step that is written for one sequence, as a step for a batch: it is called on each row in turn.

On the NumPy engine those rows hold numbers, so the step may branch on them. To be compiled, it is
traced on a batch of one row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd import Array, data_of, needs_grad
from ..autograd.gradients import is_complex, is_concrete, read_only
from ..autograd.ops.operands import converted, operand
from ..autograd.tape import history, numbers
from ..autograd.transforms.higher_order import age
from ..autograd.trees import Branch, bind, leaves, map_leaves, named_leaves, walk
from ..trace import CellRuleError
from ..trace.batched import Batched
from ..trace.complex_pairs import ComplexPair
from ..trace.errors import Unfinished
from .function import FunctionOfTrees, as_arrays, is_python_number, keywords_in, leaves_like
from .in_place import as_number
from .inner import is_inner
from .row_writes import RowWrites
from .run import Options, is_compiled, run_loop
from .step import Arrays, Flags, Inputs, Result, Step, precision_of
from .traced.checks import reads_outside_tensor
from .wrappers import take

_BRANCHES = (
    "A step for one sequence may branch on values with compile=False, if no vectorised step is "
    "around it."
)


class _Widened(Exception):
    """A value has outgrown its dtype, as a state does that starts as 0 and becomes 0.5."""


class OneSequence(FunctionOfTrees):
    """A function of one row's values.

    Branches may return different things, so the results of every call are checked.
    """

    _outputs: list[Result] | None = None  # what the outputs have looked like so far
    _dtypes: list[np.dtype] | None = None  # those of the arrays that the NumPy engine is filling

    def as_step(self) -> Step:
        return super().as_step()._replace(vectorized=False, advice=_BRANCHES)

    def run(self, inputs: Inputs, flags: Flags, options: Options) -> tuple[Arrays, Arrays]:
        if is_compiled(options.compiled) or is_inner(inputs, flags):
            return super().run(inputs, flags, options)
        advice = "There is no real step to run it on, so it had to be traced."
        step, self._dtypes = self.as_step()._replace(traced=False, advice=advice), []
        while True:  # a dtype can widen only a few times
            try:
                return run_loop(step, inputs, flags, options)
            except _Widened:
                continue
            except CellRuleError as error:  # it may come from any step, and not from the checks
                error.args = (f"{step.name} {str(error).removeprefix(step.name).lstrip()}",)
                raise

    def bind(self, weights: Arrays) -> Any:
        return super().bind(tuple(map(_shared, weights)))

    def check(self, model: Any, x: Arrays, state: Arrays, context: Arrays, _: Any) -> Any:
        return self.rule(model, x, state, context)[0], ()

    def rule(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, None]:
        batch, rows = len((*x, *state, *context)[0]), []
        for row in range(batch):
            try:
                rows.append(self._row(model, *(take(part, row) for part in (x, state, context))))
            except Unfinished as error:
                raise error.among(np.array([row]), batch) from None
        if not rows:
            outputs = [np.zeros((0, *shape), dtype) for shape, dtype in self._outputs or ()]
            return (*state, *outputs), None
        return self._widened([np.stack(column) for column in zip(*rows, strict=True)]), None

    def _row(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> list[Array]:
        """The values of one row's step."""
        weights = {name: value for name, value in walk(model) if name in self.named}
        given = [*x, *state, *context, *weights.values()]
        if not all(is_concrete(data_of(value)) for value in given):
            return self._values(model, x, state, context)

        def values_from(model: Any, x: Arrays, state: Arrays, context: Arrays) -> list[Array]:
            x, state = map_leaves(_own, (x, state))
            return self._values(model, x, state, map_leaves(_shared, context))

        def on_arrays() -> list[Array]:
            arrays, *parts = map_leaves(data_of, (weights, x, state, context))
            return values_from(bind(model, map_leaves(_shared, arrays)), *parts)

        first = next(numbers)
        with RowWrites(first) as writes:
            values = writes.latest(values_from(model, x, state, context))
        made, read = history(filter(needs_grad, values), stop=lambda t: age(t) < first)
        if {tensor for tensor in read if age(tensor) < first} - set(filter(needs_grad, given)):
            reads_outside_tensor()
        # An array is copied, since the step may fill the same one for the next row.
        values = [value if needs_grad(value) else np.array(data_of(value)) for value in values]
        writes.check(values, made, on_arrays)
        return values

    def _values(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> list[Array]:
        """Call the function, and refuse results that have another form than those before."""
        y, new = self.unpack(self.call(model, x, state, context))
        if self._outputs is None:
            self.y = y
            self._outputs = [Result(value.shape, value.dtype) for value in map(operand, leaves(y))]
        try:
            values = list(map(operand, [*new, *leaves_like(self.y, y)]))
        except ValueError as error:
            raise CellRuleError(f"returns y in different forms: {error}") from None
        for i, (old, value) in enumerate(zip([*state, *self._outputs], values, strict=True)):
            if value.shape != old.shape:
                names = [*named_leaves(self.state, "state"), *named_leaves(self.y, "y")]
                raise CellRuleError(
                    f"changes the size of {names[i][0]} from {old.shape} to {value.shape}. "
                    "It must be the same from the start, and in every branch."
                )
        return values

    def _widened(self, values: Sequence[Array]) -> Arrays:
        """Each value in the dtype that holds all that it has been."""
        if self._dtypes is None:
            return tuple(values)
        before = self._dtypes or [value.dtype for value in values]
        self._dtypes = [
            old if old.kind in "fc" and not is_complex(new) else np.promote_types(old, new.dtype)
            for old, new in zip(before, values, strict=True)
        ]
        if self._dtypes != before:
            raise _Widened
        pairs = zip(values, before, strict=True)
        return tuple(converted(v, d) if v.dtype.kind != "c" else v for v, d in pairs)


def _own(value: Any) -> Any:
    """What a step may write into. If it needs no gradient, that is a plain array or a scalar."""
    if needs_grad(value):
        return np.copy(value) if value.ndim else value
    return as_number(np.array(data_of(value)))


def _shared(value: Any) -> Any:
    """The same for what the next step reads too, and no step may write into."""
    is_plain = is_concrete(data_of(value)) and not needs_grad(value)
    return as_number(read_only(data_of(value))) if is_plain else value


def as_batch(weights: Any, context: Any, **trees: Any) -> list[Any]:
    """The weights, the context and the other arguments of one sequence, for a batch of one."""
    weights, context = keywords_in("weights", weights), keywords_in("context", context)
    for name, weight in list(weights.items()):  # inside another step, it may be that step's own
        if any(isinstance(data_of(leaf), Batched | ComplexPair) for leaf in leaves(weight)):
            context[name] = weights.pop(name)
    trees = {"context": context} | trees
    precision = precision_of(
        v for _, v in walk([weights, trees]) if not (isinstance(v, Branch) or is_python_number(v))
    )
    arrays = [as_arrays(name, tree, precision) for name, tree in trees.items()]
    return [weights, *map_leaves(lambda value: value.reshape(1, *value.shape), arrays)]


def only_row(results: Any) -> Any:
    """The inverse, for the results."""
    return map_leaves(lambda value: as_number(value.reshape(value.shape[1:])), results)
