"""Connectionist temporal classification (Graves et al., 2006), as a recurrence over time.

A path gives each step a class. It spells the labels that are left when repeats are merged and
blanks are dropped. The loss is `-log` of the total probability of the paths that spell the labels.
"""

from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, data_of, log_softmax, where
from ..loop.controls import mask_of
from ..loop.scan import scan
from .losses import RowError, divisor_for, reduce

_WIDTH_STEP = 16  # labels are padded to a multiple of this, since each width is traced anew


def ctc_loss(
    logits: Any,
    labels: Any,
    *,
    lengths: Any,
    label_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    sample_weight: Any = None,
    compile: bool = False,
) -> Any:
    """The loss for labels whose places in the sequence are not known, as in speech.

    Args:
        logits: `(batch, time, classes)` scores, or their `log_softmax`.
        labels: `(batch, longest)` classes other than `blank`. Their padding may hold anything.
        lengths: The number of real steps in each row.
        label_lengths: The number of real labels in each row.
        blank: The class that stands for no label.
        reduction: `"none"` for each row's loss, or `"sum"`. As in PyTorch, `"mean"` first divides
            each row's loss by its number of labels.
        sample_weight: A factor on each row's loss.
        compile: Run the loop over time as native code.

    Raises:
        ValueError: If a row has too few steps for its labels.

    Example:
        ```python
        logits = np.random.default_rng(0).normal(size=(2, 6, 4))
        labels, label_lengths = nnrnn.pad([[1, 3, 3], [2]])
        loss = nnrnn.ctc_loss(logits, labels, lengths=[6, 4], label_lengths=label_lengths)
        ```
    """
    logits = arguments.numbers("logits", logits)
    if logits.ndim != 3:
        raise ValueError(f"logits must be (batch, time, classes), but has shape {logits.shape}")
    batch, steps, classes = logits.shape
    divisor = divisor_for(reduction, batch)
    blank = int(arguments.indices("blank", arguments.size("blank", blank, least=0), classes))
    mask = mask_of(lengths, batch, steps)
    labels, counts = _checked_labels(labels, label_lengths, mask.sum(axis=1), classes, blank)

    log_p = log_softmax(where(mask[..., None], logits, 0.0))
    rows = np.arange(batch)
    by_class = log_p.swapaxes(1, 2).reshape(batch * classes, steps)
    emissions = by_class[rows[:, None] * classes + labels].swapaxes(1, 2)
    impossible = np.full(labels.shape, -np.inf, log_p.dtype)
    start = np.where(np.arange(labels.shape[1]) == 0, 0, impossible), impossible
    context = {"repeats": labels == np.roll(labels, -1, axis=1)}
    xs = log_p[..., blank : blank + 1], emissions
    _, (on_blank, on_label) = scan(_step, xs, start, context=context, mask=mask, compile=compile)

    losses = -np.logaddexp(on_blank[rows, counts], on_label[rows, counts])
    losses = losses - np.minimum(data_of(losses), 0)  # rounding can take a probability above 1
    if reduction == "mean":
        losses = losses / np.maximum(counts, 1).astype(losses.dtype)
    return reduce(losses, sample_weight, None, divisor)


def _step(x: tuple[Array, Array], state: tuple[Array, Array], repeats: Array) -> Any:
    """Column `j` of the state is the log probability of the paths that have spelt `j` labels.

    `on_blank` counts the paths that are now on a blank, and `on_label` those still on label `j`.
    """
    (log_p_blank, log_p_label), (on_blank, on_label) = x, state
    on_either = np.logaddexp(on_blank, on_label)
    ready: Array = np.where(repeats, on_blank, on_either)  # a repeat needs a blank first
    entering = np.concatenate([np.full_like(ready[:, :1], -np.inf), ready[:, :-1]], axis=1)
    return None, (on_either + log_p_blank, np.logaddexp(on_label, entering) + log_p_label)


@arguments.on_values
def _checked_labels(
    labels: Any, label_lengths: Any, lengths: Array, classes: int, blank: int
) -> tuple[Array, Array]:
    """The labels, with one blank before them and padded with blanks, and how many each row has."""
    labels = data_of(arguments.numbers("labels", labels))
    if labels.ndim != 2 or len(labels) != len(lengths):
        raise ValueError(
            f"labels must be (batch, longest) with a batch of {len(lengths)}, but has shape "
            f"{labels.shape}. nnrnn.pad makes it from a list of sequences."
        )
    try:
        real = mask_of(label_lengths, *labels.shape)
    except ValueError as error:
        raise ValueError(f"label_{error}") from None
    labels = arguments.indices("labels", np.where(real, labels, blank), classes)
    counts = real.sum(axis=1)
    for row in np.flatnonzero((real & (labels == blank)).any(axis=1)):
        raise RowError(
            row,
            f"has the blank, {blank}, among its labels. Keep that class free, or pass blank=",
        )
    needed = counts + (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(axis=1)
    for row in np.flatnonzero(needed > lengths):
        raise RowError(
            row,
            f"has {lengths[row]} steps, but its {counts[row]} labels need {needed[row]}, with a "
            "blank between repeats. Leave it out, or give the model more steps",
        )
    longest = int(counts.max(initial=0))
    padded = np.full((len(labels), (longest // _WIDTH_STEP + 1) * _WIDTH_STEP), blank)
    padded[:, 1 : longest + 1] = labels[:, :longest]
    return padded, counts
