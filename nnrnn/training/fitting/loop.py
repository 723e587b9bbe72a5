"""`fit`: the training loop."""

import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from ... import arguments
from ...nn import Module
from ...nn.module import mode
from ..optim import Adam, Optimizer
from ..schedules import Schedule
from .calling import Criterion, Measure, blas_threads_for
from .run import History, Run
from .sources import Stored, Stream
from .update import Update


def fit(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: Measure,
    optimizer: Optimizer | None = None,
    epochs: int = 10,
    batch_size: int | None = None,
    lengths: Any = None,
    per_step: bool | None = None,
    sample_weight: Any = None,
    validation: Any = None,
    metric: Measure | None = None,
    clip: float | None = 1.0,
    schedule: Schedule | None = None,
    truncate: int | None = None,
    shuffle: bool | None = None,
    patience: int | None = None,
    callback: Callable[[History], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> History:
    """Train `model` in place.

    Ctrl-C lets the current batch finish and makes `fit` return. A second Ctrl-C raises at once.

    Args:
        model: A `Network`, a layer, or any module that returns a tensor, or a tuple or dict of
            them. It is left in the mode, train or eval, in which it came.
        x: An array `(samples, time, ...)`, or a list of sequences of different lengths. A tuple of
            those is the model's arguments, and a dict is passed as one argument. With no `y`: an
            iterable of batches `(x, y)` or `(x, y, lengths)`, which is read anew each epoch.
        y: A target for each sequence or each step, or a tuple or dict of such targets.
        loss: Called as `loss(output, target)`, with `lengths=` for padded per-step outputs. If it
            takes `label_lengths=`, as `ctc_loss` does, the targets may have lengths of their own.
        optimizer: By default Adam with a learning rate of 0.001.
        epochs: Passes over the data in all, including those that a resumed run has already made.
        batch_size: Sequences in each update; 32 by default.
        lengths: The real length of each row of a padded `x`.
        per_step: Whether the model has an output for each step, so that the loss must leave out the
            padding. It is needed only where neither the model's class nor the shapes tell.
        sample_weight: How much each sequence, or each step, counts in the loss.
        validation: A tuple `(x, y)` or `(x, y, lengths)`, or else an iterable of batches. It is
            measured after each epoch.
        metric: A second measure of the validation data, such as `accuracy`.
        clip: The largest gradient norm, or None for no clipping.
        schedule: Maps the time, in epochs, to a factor on every learning rate.
        truncate: Cut the gradient every so many steps.
        shuffle: Draw a new order for each epoch; true by default.
        patience: Stop after so many epochs without a lower validation loss. The model ends as it
            was in its best epoch.
        callback: Called with the history after each epoch, in eval mode. Return True to stop.
        checkpoint: A file to save to after each epoch and on Ctrl-C. If it exists, the run
            resumes from it.
        progress: Show a bar on standard error or, if that is a file or a pipe, print a line for
            each epoch.

    Returns:
        The losses and the metric of each epoch, and why the run stopped.

    Raises:
        FloatingPointError: If a loss or gradient is not finite. That batch makes no update.

    Example:
        ```python
        x = np.random.default_rng(0).normal(size=(64, 5, 1))
        model = nnrnn.Network(nnrnn.GRU(1, 4), nnrnn.Linear(4, 2))
        history = nnrnn.fit(model, x, x.sum(axis=(1, 2)) > 0, loss=nnrnn.cross_entropy, epochs=2)
        ```
    """
    epochs = arguments.size("epochs", epochs, least=0)
    limit = math.inf if patience is None else arguments.size("patience", patience)
    size = 32 if batch_size is None else arguments.size("batch_size", batch_size)
    criterion = Criterion("loss", loss)
    score = None if metric is None else Criterion("metric", metric)
    per_step = None if per_step is None else arguments.flag("per_step", per_step)
    source: Stored | Stream
    if y is None:
        source = Stream(model, criterion, x, "x", per_step, epochs)
        given = {"batch_size": batch_size, "lengths": lengths, "sample_weight": sample_weight}
        _check_options_for_batches(source, schedule, given | {"shuffle": shuffle or None})
    else:
        shuffle = shuffle is None or arguments.flag("shuffle", shuffle)
        data = x, y, lengths, sample_weight
        source = Stored(model, criterion, *data, size=size, shuffle=shuffle, per_step=per_step)
    if validation is None and (metric is not None or patience is not None):
        raise ValueError("metric and patience need validation data: pass validation=(x, y)")
    held_out = _validation_source(source, validation, score, size, epochs)
    used = Adam(model.parameters()) if optimizer is None else optimizer
    update = Update(model, used, criterion, clip, truncate)
    run = Run(model, used, keep_best=patience is not None)
    if checkpoint is not None:
        run.use_checkpoint(checkpoint, source, own_optimizer=optimizer is not None)
        run.check_best(held_out, criterion)
    run.warn_of_other_objects()
    history, shown = run.history, _Progress(progress, run, source, epochs)

    with closing(shown.bar), _deferred_interrupt() as interrupts:
        while run.epoch < epochs and not (history.stopped or run.waited >= limit):
            with run.training():
                with mode(model, training=True, shared=True), blas_threads_for(model):
                    finished = _train_epoch(run, source, update, schedule, shown, interrupts)
                if finished:
                    run.end_epoch(held_out, criterion, score)
            if finished:
                shown.end_epoch()
                if callback is not None:
                    with mode(model, training=False, shared=True):
                        answer = callback(history)
                    history.stopped = "callback" if answer is True or answer is np.True_ else None
            run.save()
            if interrupts:
                history.stopped = "interrupt"
                saved = "" if checkpoint is None else f" The run is saved in {checkpoint}."
                shown.bar.write(
                    f"Interrupted. The model keeps what it has learnt.{saved}", sys.stderr
                )
        if history.stopped is None and run.waited >= limit:
            history.stopped = "patience"
        if run.best is not None:
            run.best.restore()
    return history


def _train_epoch(
    run: Run,
    source: Stored | Stream,
    update: Update,
    schedule: Schedule | None,
    shown: "_Progress",
    interrupts: list[int],
) -> bool:
    """Train on the rest of this epoch. Returns False if Ctrl-C came before its last batch."""
    for batch, fraction in source.rest_of_epoch(run.place, run.epoch):
        # A schedule may be 0 at the start and the end. Reading it at the middle of the batch keeps
        # the first and the last update from being wasted.
        factor = float(schedule(run.epoch + fraction)) if schedule else 1.0
        try:
            with np.errstate(all="ignore"):  # `update` explains any NaN or infinity itself
                value, weight = update(batch, factor)
        except FloatingPointError as error:
            where = f"epoch {run.epoch + 1}, batch {source.batches_before(run.place)}"
            raise FloatingPointError(f"{where}: {error}") from None
        run.total, run.count = run.total + value * weight, run.count + weight
        shown.bar.update()
        if interrupts and run.place.position != source.end:
            return False
    return True


def _check_options_for_batches(source: Stream, schedule: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} needs x and y; an iterable decides what is in its batches")
    if schedule is not None and source.count is None:
        raise ValueError("a schedule needs the length of an epoch: give the iterable a __len__")


def _validation_source(
    training: Stored | Stream, validation: Any, metric: Criterion | None, size: int, epochs: int
) -> Stored | Stream | None:
    """The validation data, checked now so that a mistake does not cost an epoch."""
    if validation is None:
        return None
    model, loss, per_step = training.model, training.loss, training.per_step
    if isinstance(validation, tuple) and len(validation) in (2, 3) and validation[1] is not None:
        stored = Stored(model, loss, *validation, size=size, per_step=per_step)
        if isinstance(training, Stored):
            training.samples.check_features(stored.samples)
        for measure in filter(None, (loss, metric)):
            measure.keywords_for(None, next(stored.batches()))
        return stored
    is_iterable = hasattr(validation, "__iter__") or hasattr(validation, "__getitem__")
    if isinstance(validation, tuple) or hasattr(validation, "__array__") or not is_iterable:
        raise TypeError(
            "validation must be (x, y), (x, y, lengths) or an iterable of batches, "
            f"got {validation!r:.60}"
        )
    stream = Stream(model, loss, validation, "validation", per_step, epochs)
    if isinstance(validation, list):
        next(stream.read())
    return stream


class _Progress:
    """A bar in a terminal or a notebook. A file or a pipe gets a line for each epoch."""

    def __init__(self, enabled: bool, run: Run, source: Stored | Stream, epochs: int) -> None:
        from tqdm import tqdm

        self.run, self.epochs = run, epochs
        enabled = enabled and sys.stderr is not None
        batches = source.batches_before(run.place)
        if enabled and run.file and (run.epoch or batches):
            place = f"batch {batches} of epoch {run.epoch + 1}" if batches else f"epoch {run.epoch}"
            rest = "" if run.epoch < epochs else " No epochs are left to train."
            print(f"Resuming {run.file.path} after {place}.{rest}", file=sys.stderr)
        redraws = enabled and (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__)
        self.lines = enabled and not redraws
        total = source.count and epochs * source.count
        done = min(run.epoch * (source.count or 0) + batches, total or math.inf)
        title = f"epoch {min(run.epoch + 1, epochs)}/{epochs}"
        self.bar = tqdm(desc=title, total=total, initial=done, unit="batch", disable=not redraws)

    def end_epoch(self) -> None:
        """Show the measures of the epoch that has just finished."""
        epoch, latest = self.run.epoch, {k: v[-1] for k, v in self.run.history.curves().items()}
        if self.lines:
            measures = ", ".join(f"{name}={value:.3g}" for name, value in latest.items())
            print(f"epoch {epoch}/{self.epochs}: {measures}", file=sys.stderr, flush=True)
        self.bar.set_postfix(latest, refresh=False)
        self.bar.set_description(f"epoch {min(epoch + 1, self.epochs)}/{self.epochs}", False)


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Note the first Ctrl-C in a list and carry on, so that no update is left half done."""
    interrupts: list[int] = []

    def note(number: int, frame: Any) -> None:
        interrupts.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    # Only the main thread can set a handler, and a handler of the user's is left alone.
    may_defer = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    try:
        if may_defer:
            signal.signal(signal.SIGINT, note)
        yield interrupts
    finally:
        if may_defer:
            signal.signal(signal.SIGINT, signal.default_int_handler)
