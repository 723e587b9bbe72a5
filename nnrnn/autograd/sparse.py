"""The gradients that indexing gives, which are zero nearly everywhere."""

from typing import Any, NamedTuple

import numpy as np

from .gradients import Array, Vetted, has_nan, is_concrete

_BASIC_INDEX = (int, np.integer, slice, type(...), type(None))


class Sparse(NamedTuple):
    """A gradient that is `values` at the index `at` and zero elsewhere.

    If each `x[t]` returned a dense gradient, a loop over T steps would fill T arrays of T steps.
    """

    at: Any
    values: Array

    def dense(self, like: Array) -> Array:
        """The same gradient as a new array, with the shape and the dtype of `like`."""
        if type(like) is type(self.values) is np.ndarray and self.values.size > 2**15:
            ids = self.at[0] if type(self.at) is tuple and len(self.at) == 1 else self.at
            picks_rows = type(ids) is np.ndarray and ids.dtype.kind == "i" and like.ndim == 2
            if picks_rows and self.values.dtype == like.dtype and like.dtype.char in "fd":
                return _add_rows(ids, self.values, like.shape)
        total = np.zeros(like.shape, like.dtype) if is_concrete(like) else np.zeros_like(like)
        self.add_to(total)
        return total

    def add_to(self, total: Array) -> None:
        """Add to `total` in place, once for every time that an element was picked."""
        parts = self.at if isinstance(self.at, tuple) else (self.at,)
        arrays = [part for part in parts if not isinstance(part, _BASIC_INDEX)]
        kinds = [getattr(part, "dtype", None) for part in arrays]
        if self.values.dtype.kind == "c" and total.dtype.kind != "c":
            Sparse(self.at, np.real(self.values)).add_to(total)
        elif not isinstance(total, np.ndarray):
            np.add.at(total, self.at, self.values)
        elif kinds in ([], [bool]):
            total[self.at] += self.values  # no element is picked twice
        elif kinds == [np.intp] and len(parts) == 1 and total.ndim == 2 and total.flags.carray:
            # As in an embedding. `add.at` is many times faster on a flat array.
            flat = parts[0].reshape(-1, 1) * total.shape[1] + np.arange(total.shape[1])
            np.add.at(total.ravel(), flat.ravel(), np.ravel(self.values))
        else:
            np.add.at(total, self.at, self.values)


class SparseSum:
    """The sum of one tensor's sparse gradients, in a single dense array.

    Args:
        like: The tensor's data.
    """

    def __init__(self, like: Array) -> None:
        self.like = like
        self.total: Any = None
        self.is_vetted = True  # a NaN can only be in a part, so the whole need not be searched

    def add(self, grad: Sparse) -> None:
        """Add one more gradient, in a time that depends on its own size alone."""
        if self.total is None:
            self.total = grad.dense(self.like)
        else:
            grad.add_to(self.total)
        values = grad.values
        if isinstance(values, np.ndarray):  # along an axis that was broadcast, read one element
            values = values[tuple(slice(None if stride else 1) for stride in values.strides)]
        self.is_vetted = self.is_vetted and is_concrete(values) and not has_nan(values)

    def result(self) -> list[Array]:
        """The sum, in the form in which a backward pass with one input would return it."""
        return Vetted([self.total]) if self.is_vetted else [self.total]


def _add_rows(ids: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> Array:
    """The gradient of an embedding's table. A sparse product zeroes and adds in one pass."""
    from scipy.sparse import csc_array

    rows = np.broadcast_to(values, (*ids.shape, shape[1])).reshape(ids.size, shape[1])
    places = ids.ravel().astype(np.intp) % shape[0], np.arange(ids.size + 1)
    return csc_array((np.ones(ids.size, rows.dtype), *places), (shape[0], ids.size)) @ rows
