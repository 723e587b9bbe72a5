"""The arithmetic of the losses, each one node on the tape. `losses.py` checks their arguments.

A rule sees only the steps that count. It returns their losses, or with a `divisor` their sum over
that number. Its backward pass takes the gradient of each loss, and whether the target needs a
gradient too. For higher derivatives, both run again on tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..autograd import Array, ResultAndBackward, data_of, log_softmax, op
from ..autograd.gradients import is_complex
from ..autograd.ops.reductions import below_peak
from ..autograd.ops.shapes import unmask
from ..blas import sum_of_squares


@op
def loss(
    x: Array,
    target: Array,
    *,
    rule: Callable[..., ResultAndBackward],
    keep: Array,
    divisor: float | None,
    wanted: Sequence[bool] = (True, False),
) -> ResultAndBackward:
    """Apply `rule` to the steps in `keep`. The others have a loss and a gradient of zero."""
    if keep is not None:
        x, target = x[keep], target[keep]
    value, backward_of_rule = rule(_floating(x, np.float64), target, divisor)

    def backward(dy: Array) -> Sequence[Array]:
        if divisor is not None:
            dy = dy / divisor
        elif keep is not None:
            dy = dy[keep]
        grads: Sequence[Array] = backward_of_rule(dy, wanted[1])
        return grads if keep is None else [g if g is None else unmask(g, keep) for g in grads]

    return unmask(value, keep) if divisor is None and keep is not None else value, backward


def _floating(array: Array, dtype: Any) -> Array:
    return array if array.dtype.kind in "fc" else array.astype(dtype)


def _reduced(losses: Array, divisor: float | None) -> Array:
    # Dividing first keeps a mean finite where the sum would overflow.
    return losses if divisor is None else (losses / divisor).sum()


def squared_error(x: Array, target: Array, divisor: float | None) -> ResultAndBackward:
    """`|x - target|^2`."""
    error = x - target
    conjugate = np.conj(error) if is_complex(error) else error

    def backward(dloss: Array, both: bool) -> tuple[Array, Array]:
        dx = 2 * dloss * conjugate
        return dx, -dx if both else None

    if divisor and type(error) is np.ndarray and error.dtype.kind == "f":
        total = sum_of_squares(error)
        if total < np.inf:  # otherwise the squares overflowed, which their mean need not
            return total / divisor, backward
    losses = (error if divisor is None else error / divisor) * conjugate
    losses = np.real(losses) if is_complex(error) else losses
    return losses if divisor is None else losses.sum(), backward


def label_cross_entropy(logits: Array, labels: Array, divisor: float | None) -> ResultAndBackward:
    """`-log softmax(logits)[label]`."""
    shifted, labels = below_peak(logits, -1)[1], data_of(labels)
    picked: Any = None

    def one_hot() -> Array:
        return labels[..., None] == np.arange(logits.shape[-1])

    if type(shifted) is np.ndarray and type(labels) is np.ndarray:
        picked = (*np.indices(labels.shape, sparse=True), labels)
        score = shifted[picked]
        powers = np.exp(shifted, out=shifted)  # with a large vocabulary, each new array is costly
    else:
        score, powers = np.where(one_hot(), shifted, 0).sum(axis=-1), np.exp(shifted)
    total = powers.sum(axis=-1)

    def backward(dloss: Array, both: bool) -> tuple[Array, None]:
        dlogits = (dloss / total)[..., None] * powers  # softmax(logits) - one_hot(label)
        if picked is None or type(dlogits) is not np.ndarray:
            return dlogits - dloss[..., None] * one_hot(), None
        dlogits[picked] -= dloss
        return dlogits, None

    return _reduced(np.log(total) - score, divisor), backward


def soft_cross_entropy(logits: Array, target: Array, divisor: float | None) -> ResultAndBackward:
    """`-sum(target * log softmax(logits))`."""
    target, log_p = _floating(target, logits.dtype), log_softmax.rule(logits)[0]

    def backward(dloss: Array, both: bool) -> tuple[Array, Array]:
        dloss = dloss[..., None]
        dlogits = dloss * (np.exp(log_p) * target.sum(axis=-1, keepdims=True) - target)
        return dlogits, -dloss * log_p if both else None

    return _reduced(-_times(target, log_p).sum(axis=-1), divisor), backward


def binary_cross_entropy(logits: Array, target: Array, divisor: float | None) -> ResultAndBackward:
    """`-target * log sigmoid(logits) - (1 - target) * log sigmoid(-logits)`."""
    positive = (data_of(logits).real > 0).astype(logits.dtype)
    miss = positive - _floating(target, logits.dtype)
    sign = 2 * positive - 1
    tail = np.exp(-sign * logits)  # exp(-|logits|), which cannot overflow

    def backward(dloss: Array, both: bool) -> tuple[Array, Array]:
        dlogits = dloss * (miss - sign * tail / (1 + tail))  # sigmoid(logits) - target
        return dlogits, -dloss * logits if both else None

    return _reduced(_times(miss, logits) + np.log1p(tail), divisor), backward


def _times(share: Array, value: Array) -> Array:
    """`share * value`, where 0 times infinity is 0, as in the limit of `p log p`."""
    return share * np.where((share == 0) & np.isinf(data_of(value)), 0, value)
