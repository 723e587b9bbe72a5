"""Running a model over a data set without training it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ... import arguments
from ...autograd import Array, data_of, no_grad
from ...autograd.trees import map_leaves
from ...nn import Module
from ...nn.module import mode
from ..data import Batch, Ragged, is_lazy, spans, unclear_outputs
from .calling import Criterion, blas_threads_for, forward
from .sources import Stored, Stream


def predict(
    model: Module, x: Any, *, lengths: Any = None, per_step: Any = None, batch_size: int = 256
) -> Any:
    """The model's outputs for `x`, in eval mode and without gradients.

    Args:
        model: A `Network`, a layer, or any module that returns a tensor, or a tuple or dict of
            them. Its mode is not changed, so several threads may use it at once.
        x: An array `(samples, time, ...)`, a list of sequences of different lengths, or a tuple or
            dict of those, as for `fit`. Or an iterable of batches, such as a `DataLoader`. A batch
            is an array, a dict, `(x,)`, `(x, y)` or `(x, y, lengths)`. Its `y` may be None.
        lengths: The real length of each row of a padded `x`.
        per_step: Whether the output has an entry for each step, or a tuple or dict with that for
            each output. It is needed only where neither the model's class nor the shapes tell.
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
    source: Stored | Stream
    if isinstance(x, Iterable) and not hasattr(x, "__getitem__") and not hasattr(x, "__array__"):
        if lengths is not None:
            raise ValueError("with an iterable of batches, put lengths in each: (x, None, lengths)")
        source = Stream(model, None, map(_without_target, x), "x", None)
    else:
        source = Stored(model, None, list(x) if is_lazy(x) else x, None, lengths, size=batch_size)
    with _evaluating(model):
        batches, outputs = zip(*_outputs(source), strict=True)
    widths = {None if batch.ragged else batch.steps for batch in batches}
    if isinstance(source, Stored) and None not in widths:
        widths = {source.samples.steps}
    join = partial(_join, batches, widths.pop() if len(widths) == 1 else None)
    if isinstance(per_step, tuple | dict):
        return map_leaves(join, per_step, *outputs)
    per_step = source.per_step if per_step is None else arguments.flag("per_step", per_step)
    return map_leaves(partial(join, per_step), *outputs)


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    with mode(model, training=False), no_grad(), blas_threads_for(model):
        yield


def _outputs(source: Stored | Stream) -> Iterator[tuple[Batch, Any]]:
    """Each batch and the model's output. The inputs are dropped, as they may not fit in memory."""
    for batch in source.batches():
        yield batch._replace(x=None), forward(source.model, batch)


def _without_target(batch: Any) -> Any:
    """A batch as `(x, None, lengths)`."""
    parts = batch if isinstance(batch, tuple | list) else (batch,)
    if len(parts) not in (1, 2, 3):
        raise TypeError(
            "each batch of x must be an array, a dict, (x,), (x, y) or (x, y, lengths), but "
            f"one has {len(parts)} entries. Pass a list of sequences as (sequences,)."
        )
    x, _, lengths = (*parts, None, None)[:3]
    return [x, None, lengths] if isinstance(parts, list) else (x, None, lengths)


def _join(batches: Sequence[Batch], steps: int | None, per_step: bool | None, *outputs: Any) -> Any:
    """One output of all batches, in the data's order.

    If it is per step, it is padded to `steps` or, if that is None, is a list of arrays.
    """
    pairs = [(batch, data_of(output)) for batch, output in zip(batches, outputs, strict=True)]
    as_long_as_time = [spans(part.shape, batch.real_steps(), batch.steps) for batch, part in pairs]
    first, size = pairs[0][1], sum(batch.size for batch in batches)
    if per_step is None:
        per_step = any(part.shape[1:2] != first.shape[1:2] for _, part in pairs)
        is_padded = any((batch.real_steps() < batch.steps).any() for batch in batches)
        if is_padded and all(as_long_as_time) and not per_step:
            raise unclear_outputs(f"an output has shape {first.shape}")
    shape: Any = (size, steps, *first.shape[2:]) if per_step else (size, *first.shape[1:])
    joined: Any = [None] * size if None in shape else np.zeros(shape, first.dtype)
    for (batch, part), has_steps in zip(pairs, as_long_as_time, strict=True):
        if part.shape[:1] != (batch.size,) or (per_step and not has_steps):
            raise ValueError(
                f"the model must return one output for each {'step' if per_step else 'sequence'}, "
                f"batch first, but for {batch.size} sequences of {batch.steps} steps it "
                f"returned {part.shape}"
            )
        if not per_step:
            joined[batch.rows] = part
            continue
        for row, one, length in zip(batch.rows, part, batch.real_steps(), strict=True):
            if steps is None:
                joined[row] = one[:length].copy()
            else:
                joined[row, :length] = one[:length]
    return joined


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
        per_step=batches[-1].per_step,  # the source knew most by then
    )
    return map_leaves(joined, *outputs), whole
