"""The instructions of one sweep of the wide layout, and the memory that they use."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...trace import Sweep, TracedStep
from ...trace.graph import SPARE_COLUMNS
from ...trace.loops import InnerLoop
from ...trace.unbatched import Unbatched, totals_in
from ..layout import (
    CARRY,
    COLLECT,
    FINISH,
    FIXED,
    SECTIONS,
    START,
    Buffer,
    Place,
    stored_as,
)
from .wide_loop import LoopBuilder


class Call(NamedTuple):
    """An instruction that calls a function in `kernels`, on elements of `itemsize` bytes."""

    kernel: str
    itemsize: int
    arguments: list[Any]  # numbers, places that stand for two numbers, and names of kernels
    multiplications: int = 0  # for each row


class Plan:
    """The instructions of one sweep.

    Its arrays are numbered in this order: streams, first carried values, context, weights, emitted
    streams, last carried values, row sums, sums over the batch, and the constants that NumPy
    computes from the weights.
    """

    def __init__(self, sweep: Sweep, trace: TracedStep) -> None:
        self.sweep, self.weights, self.real = sweep, trace.weights, trace.graph.dtype
        self.sections: list[list[Call | LoopBuilder]] = [[] for _ in range(SECTIONS)]
        self.sums = totals_in(sweep.totals)
        self.constants: list[Unbatched] = []
        # Each sweep of an inner loop, whether it is backward, and its setup among the constants:
        self.loops: list[tuple[InnerLoop, bool, int]] = []
        self.buffers: list[Buffer] = []
        self.summing: list[Buffer] = []  # those that start at zero
        self.loaded: dict[Any, Place] = {}  # what is read once, before the first step
        self.first_context = len(sweep.streams) + len(sweep.carried)
        self.first_weight = self.first_context + len(sweep.context)
        self.first_emitted = self.first_weight + len(self.weights)
        last = self.first_emitted + len(sweep.emitted)
        self.first_sum = last + len(sweep.carried) + len(sweep.row_sums)
        self.carries = [
            self.allocate(n.size, n.dtype, CARRY) for n in (*sweep.carried, *sweep.row_sums)
        ]
        for number, place in enumerate(self.carries):
            if number < len(sweep.carried):
                self.sections[START].append(copying("gather", place, len(sweep.streams) + number))
            else:
                self.sections[START].append(copying("clear", place, 0))
            self.sections[FINISH].append(copying("scatter", place, last + number))

    def allocate(self, size: int, dtype: np.dtype, space: int | None = None) -> Place:
        self.buffers.append(Buffer(size, stored_as(dtype, self.real).itemsize, space))
        return Place(self.buffers[-1])

    def constant(self, shared: Unbatched) -> int:
        """The number of the array that will hold `shared`, or `~number` for its transpose."""
        if (original := shared.transpose_of()) is not None:
            return ~self.constant(original)
        for number, weight in enumerate(self.weights):
            if weight is shared and weight.dtype == self.real:
                return self.first_weight + number
        return self.contiguous_constant(shared)

    def contiguous_constant(self, shared: Unbatched) -> int:
        self.constants.append(shared)
        return self.first_sum + len(self.sums) + len(self.constants) - 1

    def total(
        self, leaf: Unbatched, shape: tuple[int, int], stride: int, transposed: bool
    ) -> Place:
        """Where a sum over the batch builds up, as a matrix with rows `stride` bytes apart."""
        place = self.allocate(shape[0] * stride // self.real.itemsize, self.real, FIXED)
        self.summing.append(place.buffer)
        array = self.first_sum + [id(other) for other in self.sums].index(id(leaf))
        arguments = [place, array, *shape, stride, transposed]
        self.sections[COLLECT].append(Call("collect", self.real.itemsize, arguments))
        return place


def copying(kernel: str, place: Place, other: Any, width: int | None = None) -> Call:
    return Call(
        kernel, place.buffer.itemsize, [place, other, place.buffer.size if width is None else width]
    )


def elimination(result: Place, source: Place, rows: int, columns: int, pivoting: int) -> list[Call]:
    count = result.buffer.size // (rows * columns)
    arguments = [result, count, rows, columns, columns - SPARE_COLUMNS, pivoting]
    return [
        copying("copy", result, source),
        Call("eliminate", 8, arguments, count * rows**2 * columns),
    ]


def row_product(result: Place, left: Place, right: Place, *form: int) -> list[Call]:
    height, depth, width, first, down, across = form
    arguments = [left.after(first), right, result, height, depth, width, down, across, "tile"]
    return [Call("row_product", result.buffer.itemsize, arguments, height * depth * width)]
