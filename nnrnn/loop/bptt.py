"""Backpropagation through time.

A recurrence applies one step again and again. Like the rule of an op, a step returns its values
and its backward pass. The values begin with the new state:

    values, step_backward = step(x[t], state)
    dx[t], dstate, shares = step_backward(dvalues)

`dx` means the gradient of the loss with respect to `x`. Two sums are all that set BPTT apart from
backpropagation through any other network:

1. A state is read twice, by the loss at its own step and by the next step, so its gradient is the
   sum of the two.
2. The weights are read at every step, so their gradient is the sum of every step's share.

Inputs, states and values are tuples of arrays, since an LSTM's state is `(h, c)`. In a tuple, None
stands for zero. Padding, resets and truncation are not here: each wraps the step, in wrappers.py.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeAlias

Arrays: TypeAlias = tuple[Any, ...]
#: From the gradient of a step's values to those of its input, its old state and its weights.
StepBackward: TypeAlias = Callable[[Arrays], tuple[Arrays, Arrays, Arrays]]


def forward(
    step: Callable[..., Any], length: int, x: Arrays, state: Arrays, y: Arrays
) -> tuple[Arrays, list[StepBackward]]:
    """Run from the first step to the last, filling `y`. Returns the state and what was saved."""
    saved = []
    for t in range(length):
        values, step_backward = step(at(x, t), state)
        state = values[: len(state)]
        put(y, t, values)
        saved.append(step_backward)  # SAVE: it holds what this step kept for the way back
    return state, saved


def backward(
    saved: list[StepBackward], dy: Arrays, dstate: Arrays, dx: Arrays
) -> tuple[Arrays, Arrays]:
    """Run from the last step to the first, filling `dx`. Returns `dstate` and `dweights`."""
    dweights: Arrays = ()
    for t in reversed(range(len(saved))):
        step_backward = saved[t]  # LOAD
        dvalues = add(dstate, at(dy, t))  # sum 1: from the next step, and from the loss
        dx_now, dstate, shares = step_backward(dvalues)
        put(dx, t, dx_now)
        dweights = add(dweights, shares)  # sum 2: every step's share
    return dstate, dweights


def at(arrays: Arrays, t: int | slice) -> Arrays:
    """Step `t` of each `(batch, time, ...)` array."""
    return tuple([None if array is None else array[:, t] for array in arrays])


def put(arrays: Arrays, t: int | slice, values: Arrays) -> None:
    """Write each value into step `t` of its array."""
    for array, value in zip(arrays, values, strict=False):
        if array is not None and value is not None:
            array[:, t] = value


def add(these: Arrays, those: Arrays) -> Arrays:
    """Add two tuples of gradients, part by part."""
    pairs = zip_longest(these, those)
    return tuple([b if a is None else a if b is None else a + b for a, b in pairs])
