"""Where batches come from: data that is held in memory, or an iterable of batches."""

import inspect
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from ...autograd import Array
from ...autograd.trees import leaves, members
from ...checkpoint.description import in_library
from ...nn import Module
from ...seeding import generator, seeded
from ..data import TUPLE_HINT, Batch, Samples
from .calling import Criterion, find_per_step_outputs


@dataclass
class Place:
    """How far training has read its data."""

    position: int = 0  # the number of samples, or of an iterable's batches, done in this epoch
    order: Array = None  # the order of the samples in this epoch
    checksums: list[int] = field(default_factory=list)  # one for each epoch of an iterable


class Source:
    """The base of `Stored` and `Stream`. It checks their data against a model and a loss.

    Attributes:
        per_step: For each of the model's outputs, whether it has an entry for each step. Finding
            that out may take extra forward passes, so it is None until something depends on it.
        count: The number of batches in an epoch, if that is known.
        end: The `Place.position` at the end of an epoch, if that is known.
        stride: How far a full batch moves `Place.position`.
    """

    count: int | None
    end: int | None
    stride = 1

    def __init__(self, model: Module, loss: Criterion | None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be an nnrnn Module, got {type(model).__name__}")
        self.model, self.loss = model, loss
        self.per_step: Any = None
        self._tuples_hold_samples = False

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.model.forward)

    def _accepts(self, count: int) -> bool:
        """Whether the model can be called with `count` positional arguments."""
        parameters = self._signature.parameters
        keywords = {name: None for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
        if "lengths" in list(parameters)[count:]:
            keywords["lengths"] = None
        try:
            self._signature.bind(*[None] * count, **keywords)
        except TypeError:
            return False
        return True

    def batches_before(self, place: Place) -> int:
        """How many of this epoch's batches are done at `place`."""
        return math.ceil(place.position / self.stride)

    def _prepare(self, samples: Samples, may_vary_in_length: bool) -> Samples:
        # With `x = pad(sequences)`, the lengths would reach the model, but not the loss.
        hides_lengths = (
            self.loss is not None
            and self.loss.takes("lengths")
            and isinstance(samples.x, tuple)
            and "lengths" in list(self._signature.parameters)[: len(samples.x)]
        )
        if self.per_step is None and (may_vary_in_length or hides_lengths):
            self.per_step = find_per_step_outputs(self.model, samples)
        if hides_lengths and any(self.per_step):
            raise ValueError(
                "the tuple x holds the model's lengths, so the loss would count the padding. Pass "
                "them apart: as lengths=, or in a batch or validation data as (x, y, lengths)."
            )
        if (loss := self.loss) and samples.labels is None and "label_lengths" in loss.keywords:
            samples.labels = None if isinstance(samples.y, tuple | dict) else samples.y
        elif loss and samples.labels is not None and not loss.takes("label_lengths"):
            raise ValueError(
                f"{samples.misaligned('y', samples.labels)}. Targets of different lengths need an "
                "entry for each step of their input, or a loss that takes label_lengths=, such as "
                "ctc_loss."
            )
        samples.match_outputs(self.per_step or [])
        return samples

    def _read_tuples(self, x: Any, y: Any, strict: bool) -> tuple[Any, Any]:
        """Turn a tuple that can only hold samples, such as `zip(*pairs)` gives, into a list.

        Any other tuple holds several inputs or targets. With `strict`, a tuple that could be read
        both ways is refused.
        """
        # An iterable's last batch may have as few samples as the model has arguments, so it is
        # read as the earlier batches were.
        if isinstance(x, tuple) and (self._tuples_hold_samples or not self._accepts(len(x))):
            # A user's model might take the whole tuple as its one argument.
            may_be_inputs = not in_library(type(self.model)) and _all_have_length(x, len(x))
            is_unclear = not self._accepts(1) or not _could_be_sequences(x) or may_be_inputs
            if is_unclear and not self._tuples_hold_samples:
                raise TypeError(
                    f"x is a tuple of {len(x)}, but the model does not take {len(x)} arguments. "
                    + TUPLE_HINT
                )
            self._tuples_hold_samples = True
            return list(x), list(y) if isinstance(y, tuple) and len(y) == len(x) else y
        is_several = isinstance(x, tuple) and len(x) > 1
        if strict and is_several and self._accepts(1) and _could_be_sequences(x):
            raise TypeError(
                f"x is a tuple of {len(x)} arrays, and the model could take them as its arguments "
                "or as samples. For arguments, give forward() no defaults for them. For samples, "
                "pass list(x)."
            )
        if isinstance(y, tuple) and _all_have_length([_first_input(x)], len(y)):
            if not _all_have_length(y, len(y)):
                return x, list(y)
            if strict and _could_be_sequences(y):
                raise TypeError(
                    f"y is a tuple of {len(y)} arrays, and there are as many samples. For several "
                    "targets, pass a dict. For one target a sample, pass list(y)."
                )
        return x, y


def _first_input(x: Any) -> Any:
    while isinstance(x, tuple | dict) and x:
        x = next(iter(members(x)))[1]
    return x


def _all_have_length(parts: Any, length: int) -> bool:
    return all(
        getattr(part, "ndim", 1) and isinstance(part, Sized) and len(part) == length
        for part in parts
    )


def _could_be_sequences(parts: Any) -> bool:
    """Whether `parts` are arrays whose shapes differ at most along the first axis."""
    try:
        shapes = [np.shape(part) for part in parts]
    except (ValueError, TypeError):  # a part is itself ragged
        return False
    return len({shape[1:] for shape in shapes if shape != (0,)}) == 1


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
    ) -> None:
        super().__init__(model, loss)
        samples = Samples(*self._read_tuples(x, y, strict=True), lengths, weights)
        self.samples = self._prepare(samples, may_vary_in_length=samples.lengths is not None)
        self.stride, self.shuffle = size, shuffle
        self.end, self.count = len(samples), math.ceil(len(samples) / size)

    def checksum(self) -> int | None:
        """A number that changes when the data does."""
        return self.samples.checksum()

    def batches(self) -> Iterator[Batch]:
        """All the data. Sequences of similar length go together, to save padding."""
        order = np.argsort(self.samples.real_steps(), kind="stable")
        for start in range(0, len(order) or 1, self.stride):
            yield self.samples.batch(order[start : start + self.stride])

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

    def __init__(self, model: Module, loss: Criterion | None, batches: Any, name: str) -> None:
        super().__init__(model, loss)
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
                    f"{item!r:.60}. If those are samples, pass their targets as y."
                )
            x, y, *lengths = _with_tuples(item)
            if np.isscalar(y):
                raise TypeError(
                    f"a batch of {self.name} needs a target for each of its sequences, but has "
                    f"the one target {y!s}. If these are pairs of a sequence and its target, take "
                    "them apart: x, y = map(list, zip(*pairs))."
                )
            samples = Samples(*self._read_tuples(x, y, strict=False), *lengths)
            yield self._prepare(samples, may_vary_in_length=True)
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
