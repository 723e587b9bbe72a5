"""`scan`: any recurrence, written as a function of one step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Tensor, data_of, flip
from ..autograd.trees import unflatten
from .controls import Controls
from .function import FunctionOfTrees, extent_of, is_numbers
from .one_sequence import OneSequence, as_batch, only_row
from .run import Options


def scan(
    step: Callable[..., tuple[Any, Any]],
    xs: Any,
    state: Any,
    *,
    weights: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
    steps: int | None = None,
    lengths: Any = None,
    mask: Any = None,
    reset: Any = None,
    reset_to: Any = None,
    truncate: int | None = None,
    reverse: bool = False,
    recompute: int | None = None,
    vectorized: bool = True,
    batched: bool = True,
    compile: bool = False,
) -> tuple[Any, Any]:
    """Run `y, state = step(x, state, **weights, **context)` at each step of time.

    Any of the values may be a tensor, and then gets its gradient. They may be real, complex,
    integer or boolean, and all floats are computed in the widest precision among them.

    Args:
        step: The function. It must follow four rules: rows are independent, no `if` on a value,
            no in-place writes to shared arrays, no random numbers.
        xs: A `(batch, time, ...)` array, or a tuple or dict of them. None for a closed loop.
        state: The state to start from: a `(batch, ...)` array, or a tuple or dict of them.
        weights: The values that all rows share, by name: arrays, numbers or modules.
        context: `(batch, ...)` values that are constant over time, by name.
        steps: The number of steps, if there are no `xs`.
        lengths: The number of real steps in each row; the rest is padding.
        mask: In place of `lengths`: `(batch, time)`, false at the steps to skip. A skipped step
            outputs zero and keeps the state.
        reset: `(batch, time)`, true where a new sequence starts.
        reset_to: The state that a new sequence starts from, in the form of `state`.
        truncate: Cut the gradient every so many steps, counted back from each row's last.
        reverse: Run from the last step to the first. The outputs are in the data's order.
        recompute: Keep only the state at every so many steps, and recompute the rest for the
            backward pass.
        vectorized: False if `step` is written for one sequence, and so gets no batch axis. Unless
            it is compiled, it may then use `if`, `while`, `max` and `min`.
        batched: False if there is only one sequence. No argument or result then has a batch axis,
            and `step` is written for one sequence.
        compile: Run the loop as native code, which needs Numba.

    Returns:
        Each `y` as `(batch, time, ...)`, and the final state, both in the form that `step` gives
        them. They are tensors if any value was one, and otherwise arrays.

    Example:
        ```python
        def step(x, level, rate):
            level = level + rate * (x - level)
            return level, level


        rate = nnrnn.Tensor(0.3, requires_grad=True)
        levels, last = nnrnn.scan(step, np.ones(50), 0.0, weights={"rate": rate}, batched=False)
        levels.sum().backward()
        ```
    """
    if (reset is None) != (reset_to is None):
        raise ValueError("reset and reset_to go together: reset_to is the state after a reset")
    if not callable(step):
        raise TypeError(f"step must be a function, but got a {type(step).__name__}")
    if isinstance(xs, list) and not is_numbers(xs):
        raise TypeError(
            "xs is a list of arrays. For several inputs, pass a tuple. For the sequences of one "
            "batch, pass np.stack(xs), or nnrnn.pad(xs) and their lengths."
        )
    if xs is not None and arguments.in_per_step_function.get():
        raise arguments.hidden_recurrence("scan")
    if not arguments.flag("batched", batched):
        weights, context, xs, state, reset_to, lengths, mask, reset = as_batch(
            weights,
            context,
            xs=xs,
            state=state,
            reset_to=reset_to,
            lengths=lengths,
            mask=mask,
            reset=reset,
        )
    kind = FunctionOfTrees if arguments.flag("vectorized", vectorized) and batched else OneSequence
    function = kind(step, xs, state, context, weights)
    inputs = function.inputs(reset_to)
    extent = extent_of(function, inputs, steps)
    controls = Controls.of(np.empty((*extent, 0)), lengths, mask, reset, truncate)
    if reverse := arguments.flag("reverse", reverse):
        inputs = inputs._replace(x=tuple(flip(part, 1) for part in inputs.x))
        controls = controls.flipped()
    y, final = function.run(
        inputs._replace(start=()) if inputs.start and controls.reset is None else inputs,
        controls.flags(*extent),
        Options(
            arguments.flag("compile", compile),
            None if recompute is None else arguments.size("recompute", recompute),
        ),
    )
    if reverse:
        y = tuple(flip(part, 1) for part in y)
    if not any(isinstance(value, Tensor) for value in inputs.flat()):
        y, final = tuple(map(data_of, y)), tuple(map(data_of, final))
    results = unflatten(function.y, y), unflatten(function.state, final)
    return results if batched else only_row(results)
