"""`while_loop`: a recurrence in which each row runs until its own condition fails."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Tensor, data_of
from ..autograd.modes import in_place_of_writing
from ..autograd.trees import leaves, outline, unflatten
from ..trace import CellRuleError
from ..trace.errors import Unfinished
from ..trace.loops import forbid
from .function import FunctionOfTrees, extent_of
from .in_place import allowing_writes
from .inner import is_inner, run_inner
from .one_sequence import OneSequence, as_batch, only_row
from .run import is_compiled
from .scan import scan
from .step import WHILE, Arrays, Flags, Inputs, Step, in_precision, precision_of
from .wrappers import take


def while_loop(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    state: Any,
    *,
    max_steps: int,
    weights: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
    vectorized: bool = True,
    batched: bool = True,
    compile: bool = False,
) -> Any:
    """In each row, run `state = body(state, ...)` for as long as `condition(state, ...)` is true.

    Both functions also get the weights and the context, by name. Any of the values may be a tensor,
    and then gets the gradient of the steps that were taken.

    Args:
        condition: Returns `(batch,)` booleans: true for each row that must take another step.
        body: Returns the new state. It must follow the four rules of `scan`'s step.
        state: The state to start from: a `(batch, ...)` array, or a tuple or dict of them.
        max_steps: The most steps that a row may take. Steps that are not taken cost nothing.
        weights: The values that all rows share, by name: arrays, numbers or modules.
        context: `(batch, ...)` values that are constant over the steps, by name.
        vectorized: False if both functions are written for one row, as for `scan`.
        batched: False if there is only one row, and no argument or result has a batch axis.
        compile: Run the loop as native code. Inside a step, it runs on that step's engine.

    Returns:
        Each row's last state. It holds tensors if any value was one, and otherwise arrays.

    Raises:
        RuntimeError: If the condition is still true in some row after `max_steps` steps.

    Example:
        ```python
        def is_far(root, square):
            return abs(root * root - square) > 1e-12


        def newton(root, square):
            return (root + square / root) / 2


        x = nnrnn.Tensor([2.0, 900.0], requires_grad=True)
        root = nnrnn.while_loop(is_far, newton, np.ones(2), max_steps=50, context={"square": x})
        root.sum().backward()
        ```
    """
    for name, function in ("condition", condition), ("body", body):
        if not callable(function):
            raise TypeError(f"{name} must be a function, but got a {type(function).__name__}")
    if not leaves(state):
        raise ValueError(f"while_loop needs a state that holds an array, but got {outline(state)}")
    max_steps = arguments.size("max_steps", max_steps, least=0)
    batched = arguments.flag("batched", batched)
    vectorized = arguments.flag("vectorized", vectorized) and batched

    def run(state: Any, weights: Any, context: Any) -> Any:
        if vectorized:
            return _While(FunctionOfTrees, condition, body, state, context, weights).run(max_steps)
        weights, context, state = as_batch(weights, context, state=state)
        loop = _While(OneSequence, condition, body, state, context, weights)
        return only_row(loop.run(max_steps))

    if is_inner(FunctionOfTrees(body, None, state, context, weights).inputs(None), Flags(0, 0)):
        needs_scan = batched and not vectorized  # to take the rows apart
    else:
        needs_scan = batched or is_compiled(compile)
    if not needs_scan:
        return run(state, weights, context)

    # The whole loop is the one step of a scan, which checks it and chooses its engine.
    def while_loop(_: None, state: Any, /, **named: Any) -> tuple[None, Any]:
        own = [{name: named[name] for name in given or ()} for given in (weights, context)]
        return None, run(state, *own)

    options: dict[str, Any] = {"vectorized": vectorized, "batched": batched, "compile": compile}
    return scan(while_loop, None, state, steps=1, weights=weights, context=context, **options)[1]


class _While:
    """A loop as a step whose state begins with whether each row must go on."""

    def __init__(
        self,
        kind: type[FunctionOfTrees],
        condition: Any,
        body: Any,
        state: Any,
        context: Any,
        weights: Any,
    ) -> None:
        def test(_: None, state: Any, /, **named: Any) -> tuple[Any, Any]:
            return condition(state, **named), state

        def step(_: None, state: Any, /, **named: Any) -> tuple[None, Any]:
            return None, body(state, **named)

        step.__name__ = test.__name__ = getattr(body, "__name__", type(body).__name__)
        self.condition, self.body = (kind(f, None, state, context, weights) for f in (test, step))
        self.inputs = self.body.inputs(None)

    def holds(self, model: Any, state: Arrays, context: Arrays) -> Any:
        values, _ = self.condition.rule(model, (), state, context)
        flags = data_of(unflatten(self.condition.y, values[len(state) :]))
        if getattr(flags, "shape", None) != state[0].shape[:1] or flags.dtype.kind != "b":
            got = f"{flags.dtype} of shape {flags.shape}" if hasattr(flags, "dtype") else flags
            raise CellRuleError(
                f"needs a condition that gives one boolean for each row, but on {len(state[0])} "
                f"rows it gives {got}. Reduce a row's own axes, as in (error > limit).any(axis=-1)."
            )
        return flags

    def rule(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, None]:
        new = self.body.check(model, x, state[1:], context, None)[0]
        return (self.holds(model, new, context), *new), None

    def run(self, max_steps: int) -> Any:
        """The last state, as a tree."""
        _, state, context, _, weights = self.inputs
        batch, _ = extent_of(self.body, self.inputs, steps=0)
        step = self.body.as_step()._replace(rule=self.rule, check=None)
        running = self.holds(step.bind(weights), state, context)
        inputs = self.inputs._replace(state=(running, *state))
        flags = Flags(batch, min(max_steps, 2**53), WHILE)
        if is_inner(inputs, flags):
            running, *final = run_inner(step, inputs, flags)[1]
            forbid(data_of(running), lambda row: Unfinished(row, max_steps))
        else:
            final = _on_numpy(
                allowing_writes(step) if in_place_of_writing.get() else step, inputs, max_steps
            )
        if not any(isinstance(value, Tensor) for value in self.inputs.flat()):
            final = list(map(data_of, final))
        return unflatten(self.body.state, final)


def _on_numpy(step: Step, inputs: Inputs, max_steps: int) -> list[Any]:
    """Step the rows that are still running. The tape records all of it, as it would any loop."""
    _, state, context, _, weights = inputs
    model, precision, batch = step.bind(weights), precision_of(inputs.flat()), len(state[0])
    rows, finished = np.arange(batch), []
    for taken in range(max_steps + 1):
        running = state[0]
        if not (running.all() and len(rows)):
            finished.append(take((rows, *state[1:]), ~running))
            rows, state, context = rows[running], take(state, running), take(context, running)
        if not len(rows):
            break
        if taken == max_steps:
            raise Unfinished(int(rows[0]), max_steps, batch)
        new = (in_precision(part, precision) for part in step.rule(model, (), state, context)[0])
        state = tuple(map(_no_narrower, new, state))
    order, *final = map(np.concatenate, zip(*finished, strict=True))
    return [part[np.argsort(order)] for part in final]


def _no_narrower(new: Any, old: Any) -> Any:
    """A part of the state stays a float, say, even if a step sets it to whole numbers."""
    return new if new.dtype == old.dtype else new.astype(np.promote_types(new.dtype, old.dtype))
