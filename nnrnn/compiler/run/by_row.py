"""A program that gives the weights' gradients for each row of the batch, and not their sum.

A weight's gradient is computed from sums over all rows and steps. Here the backward sweep hands
out the terms of those sums, and they are added up over the steps only.
"""

from typing import Any

import numpy as np

from ...trace import TracedStep
from ...trace.unbatched import forget_examples, replay, totals_in
from .launch import Arrays
from .program import Call, Program


class ProgramByRow(Program):
    """Like `Program`, but each total of the backward sweep has a batch axis in front."""

    def __init__(self, trace: TracedStep, may_unroll: bool = True) -> None:
        sweep = trace.backward
        assert sweep is not None
        sums: list[Any] = totals_in(sweep.totals)
        products = [leaf for leaf in sums if leaf.total.right is not None]
        plain = [leaf for leaf in sums if leaf.total.right is None]
        factors = list(dict.fromkeys(node for leaf in products for node in leaf.total[1:3]))
        self._products = [
            (factors.index(leaf.total.left), factors.index(leaf.total.right), leaf.shape)
            for leaf in products
        ]
        self._shapes_of_sums = [leaf.shape for leaf in plain]
        self._from_sums = replay(sweep.totals, [*trace.weights, *products, *plain])
        usual = len(sweep.emitted) + len(sweep.carried) + len(sweep.row_sums)
        self._usual = slice(len(factors), len(factors) + usual)  # the results that `Program` gives
        terms = sweep._replace(
            emitted=[*factors, *sweep.emitted],
            row_sums=[*sweep.row_sums, *(leaf.total.left for leaf in plain)],
            totals=[],
        )
        super().__init__(trace._replace(backward=terms), may_unroll)
        forget_examples(sweep.totals)

    def backward(self, call: Call, inputs: Arrays) -> list[Any]:
        results = super().backward(call, inputs)
        batch = len(results[0])
        sums = [
            results[left].reshape(batch, -1, height).swapaxes(1, 2)
            @ results[right].reshape(batch, -1, width)
            for left, right, (height, width) in self._products
        ]
        row_sums = zip(results[self._usual.stop :], self._shapes_of_sums, strict=True)
        sums += [total.reshape(batch, *shape) for total, shape in row_sums]
        weights = inputs[len(inputs) - len(self.weight_shapes) :]
        rows = [self._from_sums(*weights, *[total[row] for total in sums]) for row in range(batch)]
        return results[self._usual] + [np.stack(totals) for totals in zip(*rows, strict=True)]
