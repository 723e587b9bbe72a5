"""Hypothesis strategies for the inputs of sequence layers."""

from typing import NamedTuple

import numpy as np

try:
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import arrays
except ImportError as error:
    raise ImportError(
        "nnrnn.testing.strategies needs Hypothesis: pip install hypothesis"
    ) from error


class Batch(NamedTuple):
    """A padded batch.

    Attributes:
        x: The values, `(batch, time, features)`.
        lengths: The number of real steps in each row.
    """

    x: np.ndarray
    lengths: np.ndarray


def shapes(
    features: int | None = None, max_batch: int = 4, max_steps: int = 6
) -> st.SearchStrategy[tuple[int, int, int]]:
    """`(batch, time, features)`, each at least 1.

    Args:
        features: The number of features. By default, from 1 to 4.
        max_batch: The largest number of rows.
        max_steps: The largest number of steps.
    """
    width = st.integers(1, 4) if features is None else st.just(features)
    return st.tuples(st.integers(1, max_batch), st.integers(1, max_steps), width)


@st.composite
def ragged_batches(
    draw: st.DrawFn,
    features: int | None = None,
    max_batch: int = 4,
    max_steps: int = 6,
    padding: float = np.nan,
) -> Batch:
    """Rows of normal random numbers, of any length from 0 up, with `padding` after them.

    Args:
        features: The number of features. By default, from 1 to 4.
        max_batch: The largest number of rows.
        max_steps: The largest number of steps.
        padding: The value to pad with.
    """
    batch, steps, width = draw(shapes(features, max_batch, max_steps))
    lengths = steps - draw(arrays(np.int64, batch, elements=st.integers(0, steps)))
    x = np.random.default_rng(draw(st.integers(0, 2**32))).normal(size=(batch, steps, width))
    x[np.arange(steps) >= lengths[:, None]] = padding
    return Batch(x, lengths)


def masks(batch: int, steps: int) -> st.SearchStrategy[np.ndarray]:
    """`(batch, steps)` masks, with holes and empty rows. They shrink towards all true.

    Args:
        batch: The number of rows.
        steps: The number of steps.
    """
    return resets(batch, steps).map(np.logical_not)


def resets(batch: int, steps: int) -> st.SearchStrategy[np.ndarray]:
    """`(batch, steps)` reset flags. They shrink towards all false.

    Args:
        batch: The number of rows.
        steps: The number of steps.
    """
    return arrays(np.bool_, (batch, steps), fill=st.nothing())
