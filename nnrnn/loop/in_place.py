"""`x += y` inside a step.

NumPy writes into `x`. The tape and the tracers cannot, so they compute `x = x + y`. The two agree
if nothing reads the old `x`, or a view of it, afterwards. A `Recording` of the step checks that.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import Array, Tensor
from ..autograd.modes import in_place_of_writing, switched
from ..trace.recording import overwrite
from ..trace.tracer import writes_in_place
from .step import Arrays, Step


def allowing_writes(step: Step) -> Step:
    """`step`, on copies of all that it may write into: its input, its state and their gradients."""
    if step.writes:
        return step

    def rule(model: Any, x: Arrays, state: Arrays, context: Arrays) -> Any:
        values, backward = _call(step.rule, model, copies(x), copies(state), context)
        return values, backward and (lambda dvalues: _call(backward, copies(dvalues)))

    def check(model: Any, x: Arrays, state: Arrays, context: Arrays, wanted: Any) -> Any:
        return _call(step.check, model, copies(x), copies(state), context, wanted)

    return step._replace(
        bind=lambda weights: step.bind(tuple(map(as_number, weights))),
        rule=rule,
        project=step.project and (lambda model, x: _call(step.project, model, *copies((x,)))),
        check=step.check and check,
        writes=True,
    )


def _call(function: Any, *args: Any) -> Any:
    with switched(in_place_of_writing, _replace):
        return function(*args)


def copies(values: Arrays) -> Arrays:
    """Values that a step may write into. A tensor is never written into, and needs no copy."""
    return tuple([v if v is None or isinstance(v, Tensor) else np.copy(v) for v in values])


def _replace(function: Callable[..., Any], target: Array, *others: Any) -> Array:
    if function is operator.setitem:
        writes_in_place()
    result = updated(function, target, *others)
    if not isinstance(target, Tensor):  # the step is recorded on arrays too, which show the views
        overwrite(target)
    return result


def updated(ufunc: Any, target: Array, other: Any) -> Array:
    """The new value of `target += other`. An array keeps its shape and dtype, as in NumPy."""
    result = ufunc(target, other)
    if not target.ndim:
        return result
    if result.shape != target.shape or not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise ValueError(
            f"np.{ufunc.__name__} gives {result.dtype} of shape {result.shape}, which cannot be "
            f"written in place into {target.dtype} of shape {target.shape}"
        )
    return result if np.can_cast(result.dtype, target.dtype) else result.astype(target.dtype)


def as_number(value: Any) -> Any:
    """An array with no axes as a NumPy scalar, which `+=` does not write into."""
    return value[()] if isinstance(value, np.ndarray) else value
