"""Strided access patterns, recovered from the index arrays of the graph."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Access(NamedTuple):
    """The positions `offset + i * strides[0] + j * strides[1] + ...`, with `i` changing fastest."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def contiguous(cls, width: int, offset: int = 0) -> Access:
        return cls(offset, (width,), (1,)) if width > 1 else cls(offset, (), ())

    @classmethod
    def of(cls, index: np.ndarray) -> Access | None:
        """The access with the fewest axes that visits `index`, or None if it is uneven."""
        offset, sizes, strides = int(index[0]), [], []
        while len(index) > 1:
            steps = np.diff(index)
            size = 1 + int(np.argmax(np.append(steps != steps[0], True)))
            if len(index) % size or (np.diff(index.reshape(-1, size)) != steps[0]).any():
                return None
            sizes.append(size)
            strides.append(int(steps[0]))
            index = index[::size]
        return cls(offset, tuple(sizes), tuple(strides))

    @property
    def width(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_contiguous(self) -> bool:
        return self.strides in ((), (1,))

    @property
    def cuts(self) -> frozenset[int]:
        """After how many elements each axis but the first takes a step."""
        return frozenset(itertools.accumulate(self.sizes[:-1], operator.mul))

    def at(self, elements: np.ndarray) -> np.ndarray:
        """The positions of these elements."""
        positions = np.full_like(elements, self.offset)
        for size, stride in zip(self.sizes, self.strides, strict=True):
            elements, coordinate = np.divmod(elements, size)
            positions += coordinate * stride
        return positions


def as_product(sums: Access | None, a: Access, b: Access) -> list[np.ndarray] | None:
    """If `a * b`, added up into `sums`, is a matrix product: the positions in its matrices."""
    cuts = sorted({1, *(sums.cuts if sums else ()), *a.cuts, *b.cuts})
    if sums is None or len(cuts) != 3 or not nest(cuts):
        return None
    terms = np.arange(a.width).reshape(-1, cuts[2] // cuts[1], cuts[1])
    positions = [access.at(terms) for access in (a, b, sums)]
    # Each of the three stands still along one axis: the columns, the rows and the depth.
    still = [[k for k in range(3) if not np.ptp(p, axis=k).any()] for p in positions]
    if sorted(still) != [[0], [1], [2]]:
        return None
    (columns,), (rows,), (depth,) = still
    left, right, result = (p.transpose(rows, depth, columns) for p in positions)
    return [left[:, :, 0], right[0], result[:, 0]]


def nest(cuts: Iterable[int]) -> bool:
    """Whether one nest of loops can step at all of these cuts."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(cuts)))
