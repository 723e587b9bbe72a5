"""Padding, resets and truncation. Each wraps a step's rule, and the result is a rule again.

A wrapper takes its flags, one for each row, off the end of the step's `x`. The NumPy engine runs
these rules and the compiler traces them, except for `masked`: native code skips a row by itself.
"""

from typing import Any

import numpy as np

from ..autograd import Array
from ..trace.errors import Unfinished
from .step import Arrays, Flags, Rule


def steered(step: Rule, flags: Flags) -> tuple[Rule, Arrays]:
    """`step` inside each wrapper that `flags` calls for, and the flags to add to its `x`."""
    streams: Arrays = ()
    wrappers = (with_resets, flags.reset), (truncated, flags.cut), (masked, flags.mask)
    for wrapper, stream in wrappers:
        if stream is not None:
            step, streams = wrapper(step), (*streams, stream)
    return step, streams


def truncated(step: Rule) -> Rule:
    """Where a row's flag is true, no gradient goes from this step to the one before it."""

    def rule(x: Arrays, state: Arrays, context: Arrays) -> Any:
        values, step_backward = step(x[:-1], state, context)

        def backward(dvalues: Arrays) -> Any:
            dx, dstate, shares = step_backward(dvalues)
            return dx, _zero_where(x[-1], dstate), shares

        return values, backward if step_backward else None

    return rule


def with_resets(step: Rule) -> Rule:
    """Where a row's flag is true, the step begins from `start`, which follows the context."""

    def rule(x: Arrays, state: Arrays, context: Arrays) -> Any:
        reset, count = x[-1], len(context) - len(state)
        context, start = context[:count], context[count:]
        state = tuple(
            np.where(like_rows(reset, old), new, old) for new, old in zip(start, state, strict=True)
        )
        values, step_backward = step(x[:-1], state, context)

        def backward(dvalues: Arrays) -> Any:
            dx, dstate, shares = step_backward(dvalues)
            dstart, dold = _zero_where(~reset, dstate), _zero_where(reset, dstate)
            return dx, dold, (*shares[:count], *dstart, *shares[count:])

        return values, backward if step_backward else None

    return rule


def masked(step: Rule) -> Rule:
    """Only the rows whose flag is true take the step. The others keep their state."""

    def rule(x: Arrays, state: Arrays, context: Arrays) -> Any:
        rows: Any = np.flatnonzero(x[-1])
        batch, parts, count = len(x[-1]), len(state), len(context)
        if len(rows) == batch:
            return step(x[:-1], state, context)
        if not len(rows):
            return state, lambda dvalues: ((), dvalues[:parts], ())
        if rows[-1] < len(rows):  # they are the first rows, and a slice copies nothing
            rows = slice(len(rows))
        try:
            values, step_backward = step(take(x[:-1], rows), take(state, rows), take(context, rows))
        except Unfinished as error:
            raise error.among(np.flatnonzero(x[-1]), batch) from None

        def backward(dvalues: Arrays) -> Any:
            dx, dstate, shares = step_backward(take(dvalues, rows))
            dcontext = _spread(shares[:count], rows, batch)
            dstate = _spread(dstate, rows, batch, others=dvalues[:parts])
            return _spread(dx, rows, batch), dstate, dcontext + shares[count:]

        return _spread(values, rows, batch, others=state), backward if step_backward else None

    return rule


def take(arrays: Arrays, index: Any) -> Arrays:
    """`array[index]` for each array that is not None."""
    return tuple([None if array is None else array[index] for array in arrays])


def _spread(parts: Arrays, rows: Any, batch: int, others: Arrays = ()) -> Arrays:
    """The inverse of `take`. The other rows come from `others`, and after those they are zero."""
    wholes = []
    for i, part in enumerate(parts):
        whole = None
        if part is not None:
            shape = batch, *part.shape[1:]
            whole = np.array(others[i]) if i < len(others) else np.zeros(shape, part.dtype)
            whole[rows] = part
        wholes.append(whole)
    return tuple(wholes)


def like_rows(flags: Array, value: Array) -> Array:
    """Flags for the leading axes of `value`, in a shape that broadcasts over its other axes."""
    return flags.reshape(*flags.shape, *[1] * (value.ndim - flags.ndim))


def _zero_where(flags: Array, grads: Arrays) -> Arrays:
    return tuple(np.where(like_rows(flags, g), False, g) for g in grads)  # False widens no dtype
