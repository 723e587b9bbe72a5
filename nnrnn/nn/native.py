"""An op on rows, run by the compiled engine.

BLAS's threads keep spinning long after a product, and take processors from the compiled layers
around it. So in a compiled model, a `Linear` that is large enough to wake them comes here instead.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd import Array, Op, ResultAndBackward, op
from ..autograd.gradients import unbroadcast
from ..autograd.ops.linear import as_rows
from ..compiler import Program
from ..trace import Sweep, TracedStep, Tracing

_SEQUENCES = 16  # the rows are read as this many sequences, for threads to share


@op
def natively(
    x: Array, *weights: Array, function: Op, wanted: Sequence[bool] = ()
) -> ResultAndBackward:
    """`function(x, *weights)`, for a function that treats each row of `x` on its own."""
    if not all(type(value) is np.ndarray for value in (x, *weights)):  # for a higher derivative
        return function.rule(x, *weights)
    shapes = tuple(weight.shape for weight in weights)
    program = _trace(function.rule, x.dtype, x.shape[-1], shapes, tuple(wanted))
    shape, count = x.shape, len(as_rows(x))
    length = -(-count // _SEQUENCES)
    mask = (np.arange(_SEQUENCES * length) < count).reshape(_SEQUENCES, length)

    def fold(array: Array) -> Array:
        """The last sequences run past the end of the array, but the mask keeps reads inside it."""
        rows = as_rows(np.asarray(array, x.dtype))
        strides = length * rows.strides[0], *rows.strides
        return np.lib.stride_tricks.as_strided(rows, (*mask.shape, rows.shape[1]), strides)

    def unfold(array: Array) -> Array:
        return as_rows(array)[:count].reshape(*shape[:-1], array.shape[-1])

    def backward(dy: Array) -> tuple[Array, ...]:
        if not isinstance(dy, np.ndarray):  # in forward mode, or under the guard against NaN
            return function.rule(x, *weights)[1](dy)  # type: ignore[no-any-return]
        grads = program.backward(call, [fold(x), fold(dy), *arrays])
        return (unfold(grads[0]), *grads[1:]) if wanted[0] else (None, *grads)

    arrays = [np.asarray(weight, x.dtype) for weight in weights]
    (y,), call = program.forward([fold(x), *arrays], _SEQUENCES, length, mask)
    return unfold(y), backward


@functools.lru_cache(maxsize=64)
def _trace(
    rule: Any, dtype: np.dtype, width: int, shapes: tuple[Array, ...], wanted: tuple[bool, ...]
) -> Program:
    tracing = Tracing(dtype)
    x = tracing.rows((width,), dtype)
    weights = [tracing.weight(np.zeros(shape, dtype)) for shape in shapes]
    y, backward = rule(x, *weights)
    dy = tracing.rows(y.shape[1:], dtype)
    dx, *dweights = backward(dy)
    totals: Any = list(map(unbroadcast, dweights, weights, [rule.__name__] * len(weights)))
    there = Sweep(tracing.nodes([x]), [], [], [], tracing.nodes([y]))
    emitted = tracing.nodes([dx] if any(wanted[:1]) else [])
    back = Sweep(tracing.nodes([x, dy]), [], [], [], emitted, [], totals) if any(wanted) else None
    return Program(TracedStep(tracing.graph, weights, there, back), may_unroll=False)
