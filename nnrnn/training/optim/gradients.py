"""Which gradients the next update will apply, and how to clip them.

A parameter keeps the gradient that a step has applied, read-only, until the next backward pass
that reaches it. That pass starts afresh. The tensors know nothing of this: it is all noted here.
"""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ... import arguments
from ...autograd import Array, Tensor, hooks
from ...autograd.gradients import read_only
from ...blas import sum_of_squares


@dataclass(slots=True)
class _Record:
    """What has happened to one parameter's gradient."""

    stamp: int  # the number of backward passes so far, when it was last written or applied
    applied: Array | None = None  # the `grad` that the last step applied


_records: dict[int, _Record] = {}  # by the id of their parameter, for as long as that lives
_passes = SimpleNamespace(count=0)


def record_of(parameter: Tensor) -> _Record:
    """The parameter's record. From the first call on, backward passes keep it up to date."""
    if id(parameter) not in _records:
        _records[id(parameter)] = _Record(_passes.count)
        weakref.finalize(parameter, _records.pop, id(parameter), None)
        if _start_afresh not in hooks.before_accumulating:
            hooks.before_accumulating.append(_start_afresh)
    return _records[id(parameter)]


def _start_afresh(leaves: Iterable[Tensor]) -> None:
    """Drop the applied gradients of the leaves that a backward pass has reached."""
    _passes.count += 1
    for leaf in leaves:
        if record := _records.get(id(leaf)):
            if leaf.grad is record.applied:
                leaf.grad = None
            record.applied, record.stamp = None, _passes.count


def clip_grad_norm(parameters: Iterable[Tensor], max_norm: float) -> float:
    """Scale all gradients by one factor, so that their joint norm is at most `max_norm`.

    Args:
        parameters: The tensors whose gradients to clip. A complex one counts as pairs of reals.
        max_norm: The largest norm. With `math.inf` the norm is only measured.

    Returns:
        The norm before clipping.

    Raises:
        FloatingPointError: If a gradient holds NaN or infinity. Nothing is changed.

    Example:
        ```python
        weight = nnrnn.Parameter([3.0, 4.0])
        (weight * weight).sum().backward()
        norm = nnrnn.clip_grad_norm([weight], 1.0)  # 10.0, and weight.grad is now [0.6, 0.8]
        ```
    """
    if max_norm != math.inf:
        arguments.non_negative("max_norm", max_norm)
    parameters = with_gradients(checked_parameters(parameters))
    grads: list[Array] = [parameter.grad for parameter in parameters]
    norm = math.sqrt(sum([float(sum_of_squares(grad).real) for grad in grads]))
    if not 1e-12 < norm < math.inf:  # the squares may have overflowed or underflowed
        if not all(np.isfinite(grad).all() for grad in grads):
            raise FloatingPointError("a gradient holds NaN or infinity")
        norm = math.hypot(*(np.hypot.reduce(abs(grad), None, float, initial=0) for grad in grads))
    if norm > float(max_norm):
        factor: Any = float(max_norm) / norm
        factor = factor if factor > 1e-30 else np.float64(factor)  # too small for float32
        for parameter, grad in zip(parameters, grads, strict=True):
            record = record_of(parameter)
            if parameter.grad is record.applied:  # by another optimiser
                parameter.grad = record.applied = read_only(np.asarray(grad * factor, grad.dtype))
            else:
                parameter.grad *= factor
    return norm


def checked_parameters(parameters: Iterable[Tensor]) -> list[Tensor]:
    """`parameters` as a list of leaf tensors, each once."""
    # A module, or its `parameters` without the call, gets the message below.
    alone = callable(parameters) or isinstance(parameters, Tensor)
    listed: list[Any] = [parameters] if alone else list(parameters)
    for parameter in listed:
        if not isinstance(parameter, Tensor) or parameter.node is not None:
            raise TypeError(
                f"parameters must be leaf tensors, got a {type(parameter).__name__} that is not "
                "one; pass model.parameters()"
            )
    return list(dict.fromkeys(listed))


def with_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """The parameters to update: those that are not frozen and have a current gradient.

    A gradient that a step has applied stays current until the next backward pass, so that two
    optimisers can share it. After that it is left over, as in a head that the loss did not use.
    """
    found = [(p, record_of(p)) for p in parameters if p.grad is not None and p.requires_grad]
    # The latest pass that wrote one of these gradients or, if none did, the latest pass of all.
    written = [record.stamp for p, record in found if p.grad is not record.applied]
    latest = max(written) if written else _passes.count
    return [p for p, record in found if p.grad is not record.applied or record.stamp >= latest]


def mark_applied(parameters: list[Tensor]) -> None:
    """Note that a step has applied these gradients, so that the next `backward` starts afresh."""
    for parameter in parameters:
        # This makes a view, so an array that the user assigns a second time counts as new.
        record = record_of(parameter)
        parameter.grad = record.applied = read_only(np.asarray(parameter.grad))
        record.stamp = _passes.count
