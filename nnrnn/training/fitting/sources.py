"""Where batches come from: data that is held in memory, or an iterable of batches."""

import inspect
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from ...autograd import Array
from ...autograd.trees import leaves
from ...nn import Module
from ...seeding import generator, seeded
from ..data import TUPLE_HINT, Batch, Ragged, Samples, unclear_outputs
from .calling import Criterion, known_per_step


@dataclass
class Place:
    """How far training has read its data."""

    position: int = 0  # the number of samples, or of an iterable's batches, done in this epoch
    order: Array = None  # the order of the samples in this epoch
    checksums: list[int] = field(default_factory=list)  # one for each epoch of an iterable


class Source:
    """The base of `Stored` and `Stream`. It checks their data against a model and a loss.

    Attributes:
        per_step: Whether the model has an output for each step, or None while that is not known.
        count: The number of batches in an epoch, if that is known.
        end: The `Place.position` at the end of an epoch, if that is known.
        stride: How far a full batch moves `Place.position`.
    """

    count: int | None
    end: int | None
    stride = 1

    def __init__(self, model: Module, loss: Criterion | None, per_step: bool | None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be an nnrnn Module, got {type(model).__name__}")
        self.model, self.loss = model, loss
        self.per_step = known_per_step(model) if per_step is None else per_step
        self._targets_lack_steps = False

    def batches_before(self, place: Place) -> int:
        """How many of this epoch's batches are done at `place`."""
        return math.ceil(place.position / self.stride)

    def _samples(self, x: Any, y: Any, lengths: Any = None, weights: Any = None) -> Samples:
        """The data, ready to be cut into batches for this model and loss."""
        try:
            given = x if isinstance(x, tuple) else (x,)
            filled = inspect.signature(self.model.forward).bind_partial(*given).arguments
        except TypeError:
            raise TypeError(
                f"the model does not take {len(given)} arguments, as many as x holds. {TUPLE_HINT}"
            ) from None
        samples, loss = Samples(x, y, lengths, weights), self.loss
        if loss and samples.labels is None and "label_lengths" in loss.keywords:
            samples.labels = None if isinstance(samples.y, tuple | dict) else samples.y
        elif loss and samples.labels is not None and not loss.takes("label_lengths"):
            raise ValueError(
                f"{samples.misaligned('y', samples.labels)}. Targets of different lengths need an "
                "entry for each step of their input, or a loss that takes label_lengths=, such as "
                "ctc_loss."
            )
        samples.match_outputs(self._per_step_for(samples))
        needs_lengths = samples.per_step or samples.labels is not None
        if "lengths" in filled and needs_lengths and loss and loss.takes("lengths"):
            raise ValueError(
                "the tuple x holds the model's lengths, so the loss would count the padding. Pass "
                "them apart: as lengths=, or in a batch or validation data as (x, y, lengths)."
            )
        return samples

    def _per_step_for(self, samples: Samples) -> bool | None:
        """`per_step` or, where that is not known, what the form of the targets says."""
        if self.per_step is not None:
            return self.per_step
        if samples.labels is not None:  # the loss gets the lengths in any case
            return False
        targets = leaves(samples.y)
        if any(isinstance(target, Ragged) for target in targets):
            self.per_step = True
            return True
        as_long_as_time = [target.shape for target in targets if samples.spans_time(target)]
        # One batch with no such target settles it, whatever the lengths of the later ones.
        self._targets_lack_steps |= not as_long_as_time
        if self._targets_lack_steps:
            return None
        if samples.lengths is not None:
            raise unclear_outputs(f"y has shape {as_long_as_time[0]}")
        return True  # with no padding, that only weighs the batch by its steps


class Stored(Source):
    """Arrays or lists in memory, which are cut into batches of `size` samples."""

    def __init__(
        self,
        model: Module,
        loss: Criterion | None,
        x: Any,
        y: Any = None,
        lengths: Any = None,
        weights: Any = None,
        *,
        size: int = 32,
        shuffle: bool = False,
        per_step: bool | None = None,
    ) -> None:
        super().__init__(model, loss, per_step)
        self.samples = samples = self._samples(x, y, lengths, weights)
        self.stride, self.shuffle = size, shuffle
        self.end, self.count = len(samples), math.ceil(len(samples) / size)

    def checksum(self) -> int | None:
        """A number that changes when the data does."""
        return self.samples.checksum()

    def batches(self) -> Iterator[Batch]:
        """All the data. Sequences of similar length go together, to save padding."""
        lengths = self.samples.real_steps()
        order = np.argsort(lengths, kind="stable")
        starts = set(range(0, len(order), self.stride))
        if self.loss is None and self.per_step is None:
            # Batches of two widths show `predict` which outputs have a time axis.
            starts.add(min(int(np.sum(lengths < lengths.max(initial=0))), self.stride))
        return map(self.samples.batch, np.split(order, sorted(starts)[1:]))

    def rest_of_epoch(self, place: Place, epoch: int) -> Iterator[tuple[Batch, float]]:
        """Each batch after `place`, which advances, and the fraction of the epoch at its middle."""
        size = len(self.samples)
        if place.position == 0:
            place.order = generator().permutation(size) if self.shuffle else np.arange(size)
        while (start := place.position) < size:
            rows = place.order[start : start + self.stride]
            place.position += len(rows)
            yield self.samples.batch(rows), (start + len(rows) / 2) / size

    def contains(self, place: Place) -> bool:
        """Whether `place`, which was read from a file, lies inside an epoch of this data."""
        size = len(self.samples)
        whole_order = place.position == 0 or np.shape(place.order) == (size,)
        return place.position in range(size) and whole_order


class Stream(Source):
    """An iterable of batches, which is read anew for each epoch.

    Attributes:
        tracked: Whether to keep a checksum of each epoch's batches, so that a resumed run can tell
            whether the iterable gives the same ones again.
        caught_up: Whether the batches from before a resume have been read again.
    """

    def __init__(
        self,
        model: Module,
        loss: Criterion | None,
        batches: Any,
        name: str,
        per_step: bool | None,
        epochs: int = 1,
    ) -> None:
        super().__init__(model, loss, per_step)
        if isinstance(batches, Iterator) and epochs > 1:
            raise ValueError(
                f"{name} is a {type(batches).__name__}, which can be read only once, but epochs is "
                f"{epochs}. Pass a list, or an object whose __iter__ starts afresh, or epochs=1."
            )
        if hasattr(batches, "__array__") or isinstance(batches, Mapping | str) or batches is None:
            raise TypeError(f"y must hold the targets, unless {name} is an iterable of batches")
        self.iterable, self.name = batches, name
        self.end = self.count = len(batches) if isinstance(batches, Sized) else None
        self.tracked = self.caught_up = False

    def checksum(self) -> int | None:
        """The checksum of a list of batches. Any other iterable has none, and becomes `tracked`."""
        if not isinstance(self.iterable, list | tuple):
            self.tracked = True
            return None
        return _checksum(self.read())

    def read(self) -> Iterator[Samples]:
        """One pass over the iterable."""
        items, empty = self.iterable, True
        if not isinstance(items, Iterable) and self.count is not None:
            items = map(items.__getitem__, range(self.count))
        for item in items:
            if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                raise TypeError(
                    f"each batch of {self.name} must be (x, y) or (x, y, lengths), but got "
                    f"{item!r:.60}. If those are samples, pass their targets as y, or for "
                    "validation the tuple (x, y)."
                )
            x, y, *lengths = _with_tuples(item)
            if np.isscalar(y):
                raise TypeError(
                    f"a batch of {self.name} needs a target for each of its sequences, but has "
                    f"the one target {y!s}. If these are pairs of a sequence and its target, take "
                    "them apart: x, y = map(list, zip(*pairs))."
                )
            yield self._samples(x, y, *lengths)
            empty = False
        if empty:
            raise ValueError(
                f"{self.name} gave no batches. It must start afresh each time that it is read, as "
                "a list or a DataLoader does."
            )

    def batches(self) -> Iterator[Batch]:
        """One pass, in the iterable's order. The samples are numbered across all batches."""
        start = 0
        for samples in self.read():
            yield samples.batch()._replace(rows=start + np.arange(len(samples)))
            start += len(samples)

    def rest_of_epoch(self, place: Place, epoch: int) -> Iterator[tuple[Batch, float]]:
        """Each batch after `place`, which advances, and the fraction of the epoch at its middle."""
        place.checksums += [0] * (epoch + 1 - len(place.checksums))
        for samples in self.read() if self.caught_up else self._catch_up(place, epoch):
            if self.tracked:
                place.checksums[epoch] = samples.checksum(place.checksums[epoch])
            place.position += 1
            yield samples.batch(), (place.position - 0.5) / (self.count or math.inf)

    def _catch_up(self, place: Place, epoch: int) -> Iterator[Samples]:
        """Read the batches before `place` again, and return the rest of the epoch.

        That brings an iterable with a seeded shuffle to the state in which the run stopped.
        """
        self.caught_up = True
        with seeded(0):  # the run's own generator is already where it should be
            earlier = place.checksums[:epoch] if self.tracked else []
            same = all(_checksum(self.read()) == checksum for checksum in earlier)
            rest = self.read()
            so_far = _checksum(islice(rest, place.position))
        if self.tracked and not (same and so_far == place.checksums[epoch]):
            warnings.warn(
                f"this run may not equal an unbroken one: {self.name} did not give the batches "
                "that the checkpoint was trained on again, as happens if it is shuffled without a "
                "seed. For an exact resume, build it anew with its seed.",
                RuntimeWarning,
                stacklevel=2,
            )
        return rest

    def contains(self, place: Place) -> bool:
        """Whether `place`, which was read from a file, lies inside an epoch of this data."""
        return 0 <= place.position <= (self.count or math.inf)


def _checksum(batches: Iterable[Samples]) -> int:
    total = 0
    for samples in batches:
        total = samples.checksum(total)
    return total


def _with_tuples(batch: Any) -> Any:
    """PyTorch's `DataLoader` turns a sample's tuples into lists of its tensors. Undo that."""
    if isinstance(batch, dict):
        return {name: _with_tuples(part) for name, part in batch.items()}
    if type(batch) is list and any(type(part).__module__ == "torch" for part in leaves(batch)):
        return tuple(map(_with_tuples, batch))
    return batch
