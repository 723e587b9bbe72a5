"""Running a model over a data set without training it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ... import arguments
from ...autograd import Array, data_of, no_grad
from ...autograd.trees import leaves, map_leaves, unflatten
from ...loop.controls import mask_of
from ...nn import Module
from ...nn.module import mode
from ..data import Batch, Ragged, Samples, is_lazy
from .calling import Criterion, blas_threads_for, forward
from .sources import Stored, Stream


def predict(model: Module, x: Any, *, lengths: Any = None, batch_size: int = 256) -> Any:
    """The model's outputs for `x`, in eval mode and without gradients.

    Args:
        model: A `Network`, a layer, or any module that returns a tensor, or a tuple or dict of
            them. Its mode is not changed, so several threads may use it at once.
        x: An array `(samples, time, ...)`, a list of sequences of different lengths, or a tuple or
            dict of those, as for `fit`. Or an iterable of batches, such as a `DataLoader`. A batch
            is an array, a dict, `(x,)`, `(x, y)` or `(x, y, lengths)`. Its `y` may be None.
        lengths: The real length of each row of a padded `x`.
        batch_size: How many sequences run at a time.

    Returns:
        For each output, an array with one row a sequence. Per-step outputs are zero past
        `lengths`, and are a list of arrays if the sequences come in different lengths.

    Example:
        ```python
        model = nnrnn.Network(nnrnn.GRU(2, 4), nnrnn.Linear(4, 3))
        scores = nnrnn.predict(model, [np.ones((5, 2)), np.ones((8, 2))])  # (2, 3)
        ```
    """
    batch_size = arguments.size("batch_size", batch_size)
    if isinstance(x, Iterable) and not hasattr(x, "__getitem__") and not hasattr(x, "__array__"):
        if lengths is not None:
            raise ValueError("with an iterable of batches, put lengths in each: (x, None, lengths)")
        return _predict_stream(Stream(model, None, _without_targets(x), "x"))
    source = Stored(model, None, list(x) if is_lazy(x) else x, None, lengths, size=batch_size)
    samples = source.samples
    steps = None if isinstance(samples.first, Ragged) else samples.steps
    with _evaluating(model):
        return _join(_outputs(source), source.per_step, len(samples), steps)


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    with mode(model, training=False), no_grad(), blas_threads_for(model):
        yield


def _outputs(source: Stored | Stream) -> Iterator[tuple[Batch, Any]]:
    """Each batch and the model's output. The inputs are dropped, as they may not fit in memory."""
    for batch in source.batches():
        yield batch._replace(x=None), forward(source.model, batch)


def _predict_stream(source: Stream) -> Any:
    with _evaluating(source.model):
        results = list(_outputs(source))
    size = sum(batch.size for batch, _ in results)
    widths = {None if batch.ragged else batch.steps for batch, _ in results}
    return _join(results, source.per_step, size, widths.pop() if len(widths) == 1 else None)


def _without_targets(batches: Iterable[Any]) -> Iterator[Any]:
    """Each batch as `(x, None, lengths)`. Refuses `(x, lengths)`, which would run on padding."""
    like_lengths: set[bool | None] = set()
    for batch in batches:
        parts = batch if isinstance(batch, tuple | list) else (batch,)
        if len(parts) not in (1, 2, 3):
            raise TypeError(
                "each batch of x must be an array, a dict, (x,), (x, y) or (x, y, lengths), but "
                f"one has {len(parts)} entries. Pass a list of sequences as (sequences,)."
            )
        x, y, lengths = (*parts, None, None)[:3]
        if False not in like_lengths:
            like_lengths.add(len(parts) == 2 and _looks_like_lengths(x, y))
        yield [x, None, lengths] if isinstance(parts, list) else (x, None, lengths)
    if like_lengths - {None} == {True}:
        raise ValueError(
            "the batches of x look like (x, lengths), but the second entry of a batch is its "
            "target. Pass (x, None, lengths) or, if those are targets, (x, y, None)."
        )


def _looks_like_lengths(x: Any, y: Any) -> bool | None:
    """Whether `y` seems to hold the lengths of the rows of `x`. None if it would pad no row.

    Class labels start at 0, and what follows the step that a label happens to name is not constant.
    """
    try:
        x = Samples(x).first
        real = mask_of(y, len(x), x.shape[1])
    except (IndexError, TypeError, ValueError):  # x has no time axis, or y cannot be lengths
        return False
    if isinstance(x, Ragged):
        return False
    if real.all():
        return None
    has_no_empty_row_or_step = real.any(axis=0).all() and real.any(axis=1).all()
    return bool(has_no_empty_row_or_step) or len(np.unique(x[~real])) == 1


def _join(results: Iterable[tuple[Batch, Any]], per_step: Any, size: int, steps: int | None) -> Any:
    """The outputs of all batches, in the data's order.

    Per-step outputs are padded to `steps` or, if that is None, are a list of arrays.
    """
    joined: list[Any] = []
    for batch, output in results:
        for number, part in enumerate(map(data_of, leaves(output))):
            timed = bool(per_step) and per_step[number % len(per_step)]  # one flag may serve all
            if part.shape[: 1 + timed] != (batch.size, batch.steps)[: 1 + timed]:
                raise ValueError(
                    f"the model must return one output for each {'step' if timed else 'sequence'}, "
                    f"batch first, but for {batch.size} sequences of {batch.steps} steps it "
                    f"returned {part.shape}"
                )
            if number == len(joined):
                shape: Any = (size, steps, *part.shape[2:]) if timed else (size, *part.shape[1:])
                joined.append([None] * size if None in shape else np.zeros(shape, part.dtype))
            if not timed:
                joined[number][batch.rows] = part
                continue
            for row, one, length in zip(batch.rows, part, batch.real_steps(), strict=True):
                if steps is None:
                    joined[number][row] = one[:length].copy()
                else:
                    joined[number][row, :length] = one[:length]
    return unflatten(output, joined)


def evaluate(
    source: Stored | Stream, loss: Criterion, metric: Criterion | None = None
) -> tuple[float, float | None]:
    """The mean loss over `source`, and the metric of all outputs taken together."""
    total, count, results = 0.0, 0, []
    with _evaluating(source.model), np.errstate(all="ignore"):
        for batch, output in _outputs(source):
            value, weight = loss(output, batch)
            total, count = total + float(value) * weight, count + weight
            if metric is not None:
                results.append((batch, map_leaves(data_of, output)))
        if not math.isfinite(total):
            raise FloatingPointError(
                f"the validation loss is {total}. Look for NaN or infinity in the validation "
                "data, pass the lengths of padded data, or lower the learning rate."
            )
        score = None if metric is None else float(metric(*_as_one_batch(results))[0])
    return total / max(count, 1), score


def _as_one_batch(results: list[tuple[Batch, Any]]) -> tuple[Any, Batch]:
    """The outputs and targets of all batches, padded to one length and in the data's order."""
    batches, outputs = zip(*results, strict=True)
    order = np.argsort(np.concatenate([batch.rows for batch in batches]))

    def joined(*parts: Array) -> Array:
        if len({part.shape[1:] for part in parts}) > 1:
            ragged = Ragged("the validation data", [row for part in parts for row in part])
            return ragged.padded(order, ragged.shape[1])
        return np.concatenate(parts)[order]

    steps = max(batch.steps for batch in batches)
    padded = any(batch.lengths is not None or batch.steps < steps for batch in batches)
    whole = batches[0]._replace(
        y=map_leaves(joined, *(batch.y for batch in batches)),
        lengths=joined(*(batch.real_steps() for batch in batches)) if padded else None,
        label_lengths=map_leaves(joined, *(batch.label_lengths for batch in batches)),
        rows=np.arange(len(order)),
        steps=steps,
    )
    return map_leaves(joined, *outputs), whole


def check_first_sample(source: Stored, loss: Criterion, metric: Criterion | None) -> None:
    """Run one sample, so that data of the wrong shape fails now and not after an epoch."""
    with _evaluating(source.model), np.errstate(all="ignore"):
        batch = source.samples.batch(np.arange(1))
        output = forward(source.model, batch)
        loss(output, batch)
        if metric is not None:
            metric.keywords_for(map_leaves(data_of, output), batch)
