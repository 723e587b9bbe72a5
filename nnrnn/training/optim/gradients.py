"""Which gradients the next update will apply, and how to clip them.

`zero_grad` is optional, so a parameter may still hold a gradient that an earlier step applied. Two
attributes tell: `spent` is the gradient that the last step applied, and `stamp` is the number of
the backward pass that was the latest when the gradient was written or applied.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ... import arguments
from ...autograd import Array, Tensor
from ...autograd.gradients import read_only, sum_of_squares
from ...autograd.tensor import backward_passes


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
    return clip_unchecked(checked_parameters(parameters), float(max_norm))


def clip_unchecked(parameters: list[Tensor], max_norm: float) -> float:
    """`clip_grad_norm`, for a caller that has checked the arguments."""
    parameters = with_gradients(parameters)
    grads: list[Array] = [parameter.grad for parameter in parameters]
    norm = math.sqrt(sum([float(sum_of_squares(grad).real) for grad in grads]))
    if not 1e-12 < norm < math.inf:  # the squares may have overflowed or underflowed
        peaks = [float(np.max(abs(grad), initial=0)) for grad in grads]
        if not all(map(math.isfinite, peaks)):
            raise FloatingPointError("a gradient holds NaN or infinity")
        parts = zip(grads, peaks, strict=True)
        norm = math.hypot(*(peak * float(np.linalg.norm(g / peak)) for g, peak in parts if peak))
    if norm > max_norm:
        factor: Any = max_norm / norm
        factor = factor if factor > 1e-30 else np.float64(factor)  # too small for float32
        for parameter, grad in zip(parameters, grads, strict=True):
            if parameter.grad is parameter.spent and not np.asarray(grad).flags.writeable:
                scaled = np.asarray(grad * factor, grad.dtype)  # another optimiser has applied it
                parameter.grad = parameter.spent = read_only(scaled)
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
    found = [p for p in parameters if p.grad is not None and p.requires_grad]
    applied = [p for p in found if p.grad is p.spent]
    if not applied:
        return found
    by_hand = {p for p in applied if np.asarray(p.grad).flags.writeable}
    if len(applied) == len(found):  # then any backward pass since has reached none of them
        return [p for p in found if p in by_hand or p.stamp == backward_passes.count]
    latest = max([p.stamp for p in found if p.spent is None], default=0)
    left_over = {p for p in applied if p.stamp < latest}
    if unclear := left_over & by_hand:
        raise RuntimeError(
            f"a parameter of shape {unclear.pop().shape} has a gradient that was set by hand and "
            "already applied, so it may be left over or refilled. Assign it anew for each step, "
            "as in p.grad = values, or call zero_grad() to drop it."
        )
    return [p for p in found if p not in left_over]


def mark_applied(parameters: list[Tensor]) -> None:
    """Note that a step has applied these gradients, so that the next `backward` starts afresh."""
    now = backward_passes.count
    for parameter in parameters:
        # Keep a view. If the user assigns the same array again, `grad is spent` is then false.
        grad: Array = parameter.grad
        grad = grad[...] if type(grad) is np.ndarray else np.array(grad)
        if parameter.spent is None and parameter.stamp:  # it came from a backward pass
            grad.setflags(False)  # read-only, since the next backward pass would drop any change
        parameter.grad = parameter.spent = grad
        parameter.stamp = now
