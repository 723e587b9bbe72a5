"""Losses and accuracy, over the steps that count. `loss_rules.py` has the arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import arguments
from ..arguments import indices, numbers
from ..autograd import Array, ResultAndBackward, data_of, where
from ..autograd.trees import leaves
from ..loop.controls import Controls
from . import loss_rules
from .data import TIME_MAJOR_HINT, checked_weights


class RowError(ValueError):
    """Something is wrong with one row of a batch. `fit` tells which sample that is."""

    def __str__(self) -> str:
        return "row {} {}".format(*self.args)


def mse_loss(
    prediction: Any,
    target: Any,
    *,
    lengths: Any = None,
    mask: Any = None,
    reduction: str = "mean",
    sample_weight: Any = None,
) -> Any:
    """The mean squared error. For complex values, the error's squared magnitude counts.

    Args:
        prediction: Any shape, or `(batch, time, ...)` with `lengths` or `mask`.
        target: The same shape, give or take a last axis of size 1. It is never broadcast.
        lengths: The number of real steps in each row. Whatever lies past them is ignored.
        mask: In place of `lengths`: `(batch, time)`, false at the steps to ignore.
        reduction: `"mean"`, `"sum"`, or `"none"` for each loss, with zeros at ignored steps.
        sample_weight: `(batch,)` or `(batch, time)` factors on the losses. They leave the number
            that a mean divides by as it is.

    Example:
        ```python
        loss = nnrnn.mse_loss([[1.0, 2.0], [3.0, 9.0]], np.zeros((2, 2)), lengths=[2, 1])  # 14 / 3
        ```
    """
    prediction, target = _alike("prediction", prediction, target)
    keep = _kept(target, lengths, mask)
    rule = loss_rules.squared_error
    return _apply(rule, prediction, target, keep, target.shape, reduction, sample_weight)


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    lengths: Any = None,
    mask: Any = None,
    weight: Any = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    sample_weight: Any = None,
) -> Any:
    """The mean of `-log softmax(logits)[label]`, in nats.

    Args:
        logits: Scores with the classes on the last axis, not their softmax.
        target: A label for each row of scores, or probabilities in the shape of `logits`.
        lengths: As for `mse_loss`.
        mask: As for `mse_loss`.
        weight: A factor for each class. As in PyTorch, a mean over labels divides by the sum of
            their factors.
        label_smoothing: The share of each target that is spread evenly over all classes.
        reduction: As for `mse_loss`.
        sample_weight: As for `mse_loss`.

    Example:
        ```python
        loss = nnrnn.cross_entropy([[2.0, 0.0], [0.0, 1.0]], [0, 1], weight=[1, 3])
        ```
    """
    logits, target, soft = _classes(logits, target)
    shape, classes = logits.shape[:-1], logits.shape[-1]
    if classes < 2:
        raise ValueError(
            f"logits has shape {logits.shape}, and with one class the loss is always 0. "
            "Use two outputs, or binary_cross_entropy."
        )
    keep = _kept(data_of(logits)[..., 0], lengths, mask)
    if soft:
        _check_probabilities(target, keep, sums=True)
    else:
        target = indices("labels", target if keep is None else np.where(keep, target, 0), classes)
    if not soft and weight is None and label_smoothing == 0:
        rule: Any = loss_rules.label_cross_entropy
        return _apply(rule, logits, target, keep, shape, reduction, sample_weight)

    dtype, count = np.result_type(logits.dtype, np.float32), None
    labels, smoothing = target, arguments.probability("label_smoothing", label_smoothing)
    target = target if soft else (labels[..., None] == np.arange(classes)).astype(dtype)
    if smoothing:
        target = (1 - smoothing) * target + smoothing / classes
    if weight is not None:
        weight = checked_weights("weight", weight)
        if weight.shape != (classes,):
            raise ValueError(f"weight has shape {weight.shape}, but there are {classes} classes")
        target = target * weight.astype(dtype)
        count = None if soft else _weight_of(labels, weight, keep)
    rule = loss_rules.soft_cross_entropy
    return _apply(rule, logits, target, keep, shape, reduction, sample_weight, count)


def binary_cross_entropy(
    logits: Any,
    target: Any,
    *,
    lengths: Any = None,
    mask: Any = None,
    reduction: str = "mean",
    sample_weight: Any = None,
) -> Any:
    """The mean cross-entropy of `sigmoid(logits)` against the targets.

    Args:
        logits: The scores themselves, not their sigmoid.
        target: Probabilities from 0 to 1, shaped as for `mse_loss`.
        lengths: As for `mse_loss`.
        mask: As for `mse_loss`.
        reduction: As for `mse_loss`.
        sample_weight: As for `mse_loss`.
    """
    logits, target = _alike("logits", logits, target)
    keep = _kept(target, lengths, mask)
    _check_probabilities(target, keep, sums=False)
    rule = loss_rules.binary_cross_entropy
    return _apply(rule, logits, target, keep, target.shape, reduction, sample_weight)


#: The losses that give a value for each element or step, with `reduction="none"`.
BY_ELEMENT = (mse_loss, cross_entropy, binary_cross_entropy)


def accuracy(logits: Any, target: Any, *, lengths: Any = None, mask: Any = None) -> float:
    """The share of right answers.

    Args:
        logits: As for `cross_entropy`, or a list of sequences, as `predict` returns them. A
            single output is read as for `binary_cross_entropy`: above 0 means class 1.
        target: As for `cross_entropy`, or a list of sequences.
        lengths: As for `mse_loss`.
        mask: As for `mse_loss`.
    """
    if isinstance(logits, list) and len({np.shape(one) for one in logits}) > 1:
        if list(map(len, logits)) != list(map(len, target)):
            raise ValueError("logits and target are lists of sequences, but their lengths differ")
        logits, target = np.concatenate(logits), np.concatenate(target)
    logits = data_of(numbers("logits", logits))
    if logits.ndim == 1:
        logits = logits[:, None]
    if logits.shape[-1:] == (1,):
        logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
    logits, target, soft = _classes(logits, data_of(target))
    if (keep := _kept(logits[..., 0], lengths, mask)) is not None:
        logits, target = logits[keep], target[keep]
    if soft:
        _check_probabilities(target, None, sums=True)
    labels = target.argmax(axis=-1) if soft else indices("labels", target, logits.shape[-1])
    right = (logits.argmax(axis=-1) == labels) & ~np.isnan(logits).any(axis=-1)
    return float(right.sum() / max(labels.size, 1))


def _apply(
    rule: Callable[..., ResultAndBackward],
    x: Any,
    target: Any,
    keep: Array,
    shape: tuple[int, ...],  # of the losses
    reduction: str,
    sample_weight: Any,
    count: float | None = None,
) -> Any:
    divisor = divisor_for(reduction, count_of(shape, keep) if count is None else count)
    if sample_weight is None:
        return loss_rules.loss(x, target, rule=rule, keep=keep, divisor=divisor)
    losses = loss_rules.loss(x, target, rule=rule, keep=keep, divisor=None)
    return reduce(losses, sample_weight, keep, divisor)


@arguments.on_values
def _weight_of(labels: Array, weight: Array, keep: Array) -> float:
    return float(weight[labels if keep is None else labels[keep]].sum())


@arguments.on_values
def count_of(shape: tuple[int, ...], keep: Array) -> int:
    """How many elements of an array of `shape` lie at the steps in `keep`."""
    return math.prod(shape) if keep is None else int(keep.sum()) * math.prod(shape[2:])


@arguments.on_values
def divisor_for(reduction: str, count: float) -> float | None:
    """What the sum of the losses is divided by, or None if they are not summed."""
    if reduction == "mean":
        return count or math.inf  # a mean over nothing is 0
    if reduction not in ("sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", but got {reduction!r}')
    return 1 if reduction == "sum" else None


def reduce(losses: Any, sample_weight: Any, keep: Array, divisor: float | None) -> Any:
    """Weigh `losses`, zero those outside `keep`, and return their sum over `divisor`, if any."""
    if keep is not None:
        losses = where(_along(keep, losses), losses, 0)
    if sample_weight is not None:
        weights = checked_weights("sample_weight", sample_weight, keep)
        if weights.shape != losses.shape[: weights.ndim] or not weights.ndim:
            raise ValueError(
                f"sample_weight has shape {weights.shape}, but the losses have {losses.shape}. "
                "It needs a weight for each row, or for each step."
            )
        weights = _along(weights, losses).astype(losses.dtype)
        losses = where(weights == 0, 0, losses) * weights  # so that infinity times 0 is 0
    return losses if divisor is None else (losses / divisor).sum()


def _along(leading: Array, full: Any) -> Array:
    return leading.reshape(leading.shape + (1,) * (full.ndim - leading.ndim))


def _kept(values: Array, lengths: Any, mask: Any) -> Array:
    """The `(batch, time)` mask of the steps that count, or None if all do."""
    if lengths is None and mask is None:
        return None
    if values.ndim < 2:
        raise ValueError("lengths and mask need an output for each step, but there is no time axis")
    return Controls.of(values, lengths, mask, None, None).mask


def _pair(name: str, output: Any, target: Any) -> tuple[Array, Array]:
    if isinstance(output, tuple | dict) or isinstance(target, tuple | dict):
        for which, value in ((name, output), ("target", target)):
            if isinstance(value, tuple | dict) and any(
                hasattr(v, "__len__") for v in leaves(value)
            ):
                raise TypeError(
                    f"{which} is a {type(value).__name__} of arrays, but this loss takes one. Of a "
                    "layer's pair (output, state), pass the first part. For several outputs or "
                    "targets, write a loss that takes them apart."
                )
    return numbers(name, output), numbers("target", target)


def _alike(name: str, output: Any, target: Any) -> tuple[Array, Array]:
    output, target = _pair(name, output, target)
    if target.shape == output.shape:
        return output, target
    if (*target.shape, 1) == output.shape or target.shape == (*output.shape, 1):
        return output, target.reshape(output.shape)
    raise ValueError(
        f"{name} has shape {output.shape}, but target has shape {target.shape}. They must be "
        f"equal, as a target is never broadcast.{_hint(output, target)}"
    )


def _classes(logits: Any, target: Any) -> tuple[Array, Array, bool]:
    """The logits, the target, and whether that holds probabilities and not labels."""
    logits, target = _pair("logits", logits, target)
    rows = logits.shape[:-1]
    if logits.ndim and target.shape in (rows, (*rows, 1)):
        return logits, data_of(target).reshape(rows), False
    if logits.ndim and target.shape == logits.shape:
        return logits, target, True
    raise ValueError(
        f"logits has shape {logits.shape}, with the classes last, so target must be labels of "
        f"shape {rows} or probabilities of shape {logits.shape}, but it has shape {target.shape}."
        + _hint(logits, target)
    )


def _hint(output: Array, target: Array) -> str:
    if output.shape[:1] != target.shape[:1]:
        return f" The batch sizes differ: {TIME_MAJOR_HINT}"
    if output.ndim == 3 and target.ndim < 3 and target.shape[1:2] != output.shape[1:2]:
        return ' For one target a sequence, use Network(..., readout="final").'
    if output.ndim == 2 and target.ndim > 1:
        return ' For one target a step, use Network(..., readout="every_step").'
    return ""


@arguments.on_values
def _check_probabilities(target: Any, keep: Array, sums: bool) -> None:
    """Refuse targets that are no probabilities, with slack for rounding and finite differences."""
    if not isinstance(target := data_of(target), np.ndarray):  # a tracer has no values
        return
    target = target.real if keep is None else target.real[keep]
    if (wrong := (target < -0.01) | (target > 1.01)).any():
        raise ValueError(
            f"target must hold probabilities from 0 to 1, but got {target[wrong][0]}. "
            "If that is padding, pass lengths= or mask=."
        )
    if sums and (wrong := abs(target.sum(axis=-1) - 1) > 0.01).any():
        raise ValueError(
            "target has the shape of the logits, so it must hold probabilities that sum to 1, "
            f"but a row sums to {target[wrong][0].sum()}. If that is padding, pass lengths= or "
            "mask=. For several labels at once, use binary_cross_entropy."
        )
