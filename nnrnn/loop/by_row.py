"""The gradient of a loop's weights for each row of the batch, where BPTT gives only the sum."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..autograd import Array
from ..autograd.gradients import or_zeros
from ..trace.errors import Unfinished
from .step import Engine, Flags, Inputs, Loop
from .wrappers import take

#: A loop that runs while this is true gives each weight a gradient with a batch axis in front.
#: The tape sums over that axis, as over any broadcast one, unless the walk is given `by_row`.
by_row: ContextVar[bool] = ContextVar("by_row", default=False)


def one_row_at_a_time(engine: Engine) -> Engine:
    """Make any engine keep the rows' gradients apart, by running it on each row alone."""

    def run(loop: Loop) -> Any:
        inputs, flags = loop.inputs, loop.flags
        rows, outcomes = [slice(row, row + 1) for row in range(flags.batch)], []
        for row in rows:
            own = Inputs._make([*(take(part, row) for part in inputs[:4]), inputs.weights])
            own_flags = Flags(1, flags.length, *take(flags[2:], row))
            try:
                outcomes.append(engine(loop._replace(inputs=own, flags=own_flags)))
            except Unfinished as error:
                raise error.among(np.arange(flags.batch)[row], flags.batch) from None

        def backward(*upstream: Array) -> list[Array]:
            each = []
            for row, (_, row_backward) in zip(rows, outcomes, strict=True):
                grads = inputs.like(row_backward(*take(upstream, row)))
                dweights = map(or_zeros, grads.weights, inputs.weights)
                each.append(grads._replace(weights=tuple(g[None] for g in dweights)).flat())
            return _joined(each)

        return _joined([results for results, _ in outcomes]), backward

    return run


def _joined(rows: Sequence[Sequence[Array]]) -> list[Array]:
    columns = zip(*rows, strict=True)
    return [None if parts[0] is None else np.concatenate(parts) for parts in columns]
