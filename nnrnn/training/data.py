"""Data as users hold it, turned into padded batches."""

import array as standard_array
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..arguments import numbers, on_values
from ..autograd import Array, data_of
from ..autograd.trees import leaves, map_leaves, members, named_leaves, rebuild
from ..loop.controls import mask_of

TIME_MAJOR_HINT = (
    "x must be (batch, time, features); if time comes first, pass np.swapaxes(x, 0, 1)."
)
TUPLE_HINT = "A tuple holds several inputs or targets; for a tuple of samples, pass list(...)."
_STORED = (list, tuple, range, deque, memoryview, standard_array.array)


def pad(sequences: Iterable[Any], value: float = 0) -> tuple[Array, Array]:
    """Join sequences of different lengths into one batch.

    Args:
        sequences: Arrays that differ only along their first axis.
        value: The value to pad the shorter ones with.

    Returns:
        The batch, `(batch, longest, ...)`, and the lengths.

    Example:
        ```python
        batch, lengths = nnrnn.pad([[1, 2, 3], [4]])  # [[1, 2, 3], [4, 0, 0]] and [3, 1]
        ```
    """
    ragged = Ragged("sequences", [_array("sequences", one) for one in sequences])
    return ragged.padded(np.arange(len(ragged)), ragged.lengths.max(), value), ragged.lengths


@on_values
def checked_weights(name: str, value: Any, keep: Array = None) -> Array:
    """`value` as finite floats from 0 up. A weight for each step is 0 outside `keep`."""
    weights = np.asarray(numbers(name, value), float)
    if keep is not None and weights.shape == keep.shape:
        weights = np.where(keep, weights, 0)
    if (wrong := ~np.isfinite(weights) | (weights < 0)).any():
        raise ValueError(f"{name} must be finite and not negative, but holds {weights[wrong][0]}")
    return weights


def _array(name: str, value: Any) -> Array:
    try:
        return np.asarray(data_of(numbers(name, value)))
    except TypeError as error:
        raise TypeError(
            f"{error}. Fill in missing values, and turn names into indices, "
            "as np.unique(names, return_inverse=True) does."
        ) from None


class Ragged:
    """Sequences of one dtype that differ only in length. An empty one may have any shape."""

    def __init__(self, name: str, arrays: list[Array]) -> None:
        if not arrays:
            raise ValueError(f"{name} is empty; it needs at least one sequence")
        first = next((array for array in arrays if array.size), arrays[0])
        for index, array in enumerate(arrays):
            if array.ndim == 0 or (len(array) and array.shape[1:] != first.shape[1:]):
                raise ValueError(
                    f"{name}[{index}] has shape {array.shape} and another has {first.shape}, but "
                    "sequences may differ only along their first axis, which is time"
                )
        dtype = np.result_type(*{array.dtype for array in arrays if array.size} | {first.dtype})
        empty = np.zeros((0, *first.shape[1:]), dtype)
        self.arrays = [array.astype(dtype, copy=False) if len(array) else empty for array in arrays]
        self.lengths = np.array([len(array) for array in arrays])
        self.shape = (len(arrays), int(self.lengths.max()), *first.shape[1:])  # once padded

    def __len__(self) -> int:
        return len(self.arrays)

    def padded(self, rows: Array, steps: int, value: float = 0) -> Array:
        """The sequences numbered `rows`, padded to `steps` with `value`."""
        dtype = self.arrays[0].dtype
        if value:  # such as -1 or NaN, which the sequences' own dtype may not hold
            dtype = np.result_type(
                dtype, np.min_scalar_type(value) if type(value) is int else value
            )
        batch = np.full((len(rows), steps, *self.shape[2:]), value, dtype)
        for place, row in zip(batch, rows.tolist(), strict=True):
            place[: len(self.arrays[row])] = self.arrays[row]
        return batch


def is_lazy(data: Any) -> bool:
    """Whether `data` makes its items on request, so that they may differ at each reading."""
    getter = getattr(type(data), "__getitem__", None)
    stored = isinstance(data, Mapping | str | bytes) or hasattr(data, "__array__")
    return not (stored or getter is None or any(getter is kind.__getitem__ for kind in _STORED))


def _columns(name: str, data: Any) -> Any:
    """`data` with each input or target as a column: an array or a `Ragged` with a row a sample.

    The tuples and dicts that hold several inputs or targets are kept.
    """
    if isinstance(data, tuple | Mapping):
        data = data if isinstance(data, tuple) else dict(data)
        return rebuild(data, {key: _columns(f"{name}[{key!r}]", v) for key, v in members(data)})
    if data is None:
        return None
    if is_lazy(data):
        raise TypeError(
            f"{name} is a {type(data).__name__}, which makes its items on request, but would be "
            "read only once. To read it anew each epoch, pass an iterable of batches, such as a "
            f"DataLoader: fit(model, batches, loss=...). To read it once, pass list({name})."
        )
    if not isinstance(data, list):
        data = data_of(data)
        values = np.asanyarray(data)
        if values.ndim == 0:
            hint = f" {TUPLE_HINT}" if "[" in name else ""
            raise TypeError(f"{name} must be an array or a list, got {type(data).__name__}.{hint}")
        if values.ndim > 1 or values.dtype != object:
            return _array(name, values)
    orders = {tuple(sample.columns) for sample in data if hasattr(sample, "columns")}
    if len(orders) > len(set(map(frozenset, orders))):
        raise ValueError(
            f"the frames in {name} have the same columns in different orders, but columns are "
            "read by position. Select them in one order, as frame[columns] does."
        )
    arrays = [_array(name, sample) for sample in data]
    return np.array(arrays) if len({a.shape for a in arrays}) <= 1 else Ragged(name, arrays)


def spans(shape: tuple[int, ...], lengths: Array, steps: int) -> bool:
    """Whether the second axis of `shape` is as long as time, with all of its padding or less."""
    return len(shape) > 1 and bool(lengths.max(initial=0) <= shape[1] <= steps)


def unclear_outputs(reason: str) -> TypeError:
    """The error for padded data, where the shapes do not tell whether outputs are per step."""
    return TypeError(
        f"the sequences are padded, and {reason}, so its second axis may be time. Pass "
        "per_step=True if the model has an output for each step, and otherwise per_step=False."
    )


class Batch(NamedTuple):
    """Some samples, padded. `x` and `y` are arrays, or tuples or dicts of them."""

    x: Any
    y: Any = None
    lengths: Array = None  # None if there is no padding
    label_lengths: Array = None  # for targets with lengths of their own, as in CTC
    weights: Array = None
    rows: Array = ()  # the index of each sample in the whole data
    steps: int = 0  # the length of the time axis
    # Whether the model has an output for each step. None: nobody has said, and no target has steps.
    per_step: bool | None = False
    ragged: bool = False  # whether the user gave a list of sequences of different lengths

    @property
    def size(self) -> int:
        """The number of samples."""
        return len(self.rows)

    def real_steps(self) -> Array:
        """The length of each input sequence, whether or not there is padding."""
        return np.full(self.size, self.steps) if self.lengths is None else self.lengths


class Samples:
    """Checked inputs, targets and sample weights, from which batches are cut.

    Attributes:
        lengths: The length of each input sequence, or None if no batch needs padding.
        steps: The length of the inputs' time axis, padding included.
        labels: `y`, if it holds sequences that have lengths of their own, as in CTC. Or None.
    """

    def __init__(self, x: Any, y: Any = None, lengths: Any = None, weights: Any = None) -> None:
        self.x, self.y = _columns("x", x), _columns("y", y)
        self.weights = _columns("sample_weight", weights)
        inputs = leaves(self.x)
        self._check_sizes(inputs)
        ragged = [column for column in inputs if isinstance(column, Ragged)]
        self.first = (ragged or inputs)[0]  # the input that `lengths` and `steps` describe
        self.steps: int = self.first.shape[1] if len(self.first.shape) > 1 else 0
        self.lengths: Array = None
        if ragged:
            self.lengths = self.first.lengths
            if lengths is not None and not np.array_equal(lengths, self.lengths):
                raise ValueError("lengths differs from the lengths of x's sequences; leave it out")
        elif lengths is not None and len(self):
            self.lengths = mask_of(lengths, len(self), self.steps).sum(axis=1)
        self.labels: Any = None
        for name, column in self._named():
            if isinstance(column, Ragged) and (wrong := self.misaligned(name, column)):
                if column is not self.y:
                    raise ValueError(
                        f"{wrong}. Pad it with nnrnn.pad, and pass its lengths beside it, as one "
                        "more part of the tuple or dict."
                    )
                self.labels = column
        self.per_step: bool | None = None
        self._trims = False

    def _named(self) -> list[tuple[str, Any]]:
        parts = {"x": self.x, "y": self.y, "sample_weight": self.weights}
        return [pair for name, part in parts.items() for pair in named_leaves(part, name)]

    def _check_sizes(self, inputs: list[Any]) -> None:
        if not inputs or (not len(self) and (self.y is not None or len(inputs[0].shape) < 2)):
            raise ValueError("x is empty; it needs at least one sequence")
        if inputs[0] is self.x and len(self.x.shape) < 2:
            raise ValueError(
                f"x must be (batch, time, features), but has shape {self.x.shape}. "
                "For one sequence of one feature, use x[None, :, None]."
            )
        for name, column in self._named():
            if len(column) != len(self):
                hint = f". {TIME_MAJOR_HINT}" if inputs[0].shape[1:2] == (len(column),) else ""
                raise ValueError(
                    f"x has {len(self)} sequences but {name} has {len(column)} "
                    + ("targets" if name[0] == "y" else "entries")
                    + (f". {TUPLE_HINT}" if "[" in name or isinstance(self.x, tuple) else hint)
                )
        if isinstance(self.weights, tuple | dict):
            raise TypeError(
                "sample_weight must be one array or list, with an entry for each sample"
            )

    def misaligned(self, name: str, column: Ragged) -> str:
        """Where the lengths of `column` first differ from the inputs', in words, or else `""`."""
        lengths = self.real_steps()
        for row in np.flatnonzero(column.lengths != lengths)[:1]:
            return f"{name}[{row}] has {column.lengths[row]} steps but x[{row}] has {lengths[row]}"
        return ""

    def real_steps(self) -> Array:
        """The length of each input sequence, whether or not there is padding."""
        return np.full(len(self), self.steps) if self.lengths is None else self.lengths

    def __len__(self) -> int:
        return len(leaves(self.x)[0])

    def check_features(self, validation: "Samples") -> None:
        """Refuse validation data whose sequences have other features than these."""
        ours, theirs = self.first.shape[2:][-1:], validation.first.shape[2:][-1:]
        if ours and ours != theirs:
            raise ValueError(
                f"x has {ours[0]} features, but the validation data has shape "
                f"{validation.first.shape}"
            )

    def match_outputs(self, per_step: bool | None) -> None:
        """Decide how batches are cut, for a model that has an output for each step, or has not."""
        self.per_step = per_step
        targets = self.y if self.labels is None else None
        if not per_step and any(isinstance(column, Ragged) for column in leaves(targets)):
            raise ValueError(
                "y has a target for each step, but the model has one output for each "
                'sequence; use Network(..., readout="every_step")'
            )
        if self.weights is not None:
            self.weights = self._weights_with_mean_1()
        # A batch is trimmed to its longest sequence. But in a tuple or dict, an array whose second
        # axis is as long as time may hold features there, so then no batch is trimmed.
        self._with_steps = {id(self.x), id(self.weights)}
        if per_step and hasattr(targets, "shape") and self.spans_time(targets):
            self._with_steps.add(id(targets))
        self._trims = self.lengths is not None and all(
            id(column) in self._with_steps
            for column in filter(self.spans_time, leaves([self.x, targets if per_step else None]))
        )

    def spans_time(self, column: Any) -> bool:
        """Whether `column` is an array whose second axis is as long as the time axis."""
        return not isinstance(column, Ragged) and spans(column.shape, self.real_steps(), self.steps)

    def _weights_with_mean_1(self) -> Array:
        """Scale over all the data. Scaling each batch would cancel the weight of a batch of one."""
        weights, keep = self.weights, None
        if isinstance(weights, Ragged):
            weights = weights.padded(np.arange(len(self)), self.steps)
        if self.per_step and self.lengths is not None and self.labels is None:
            keep = np.arange(self.steps) < self.lengths[:, None]
        weights = checked_weights("sample_weight", weights, keep)
        if weights.ndim > 2 or (weights.ndim == 2 and weights.shape[1] not in (1, self.steps)):
            raise ValueError(
                f"sample_weight has shape {weights.shape}, but needs a weight for each sample or "
                f"for each step: {(len(self),)} or {(len(self), self.steps)}"
            )
        weights = weights.reshape(-1) if weights.shape[1:] == (1,) else weights
        spread = weights.reshape(len(self), -1)
        mean = spread.mean() if keep is None else (spread * keep).sum() / max(keep.sum(), 1)
        if not mean:
            raise ValueError("sample_weight is zero everywhere, so there is nothing to train on")
        return weights / mean

    def batch(self, rows: Array = None) -> Batch:
        """The samples numbered `rows`, or all, without the steps that are padding in every one."""
        rows = np.arange(len(self)) if rows is None else rows
        lengths = None if self.lengths is None else self.lengths[rows]
        steps = max(int(lengths.max()), 1) if self._trims else self.steps  # type: ignore[union-attr]
        label_lengths: Array = None
        if isinstance(self.labels, Ragged):
            label_lengths = self.labels.lengths[rows]
        elif self.labels is not None:
            label_lengths = np.full(len(rows), (*self.labels.shape, 1)[1])

        def cut(column: Any) -> Array:
            if isinstance(column, Ragged):
                return column.padded(rows, label_lengths.max() if column is self.labels else steps)
            if self._trims and id(column) in self._with_steps and column.ndim > 1:
                return column[rows, :steps]
            return column[rows]

        x, y, weights = (map_leaves(cut, part) for part in (self.x, self.y, self.weights))
        ragged = isinstance(self.first, Ragged)
        return Batch(x, y, lengths, label_lengths, weights, rows, steps, self.per_step, ragged)

    def checksum(self, total: int = 0) -> int:
        """A number that changes when the data does. `total` is the checksum of earlier data."""
        for column in leaves([self.x, self.y, self.lengths, self.weights]):
            for array in column.arrays if isinstance(column, Ragged) else [column]:
                total = zlib.crc32(str(array.shape).encode(), total)
                total = zlib.crc32(np.ascontiguousarray(array).data, total)
        return total
