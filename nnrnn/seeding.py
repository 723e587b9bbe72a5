"""The one source of random numbers, for initialisation, dropout and shuffling."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

_shared = np.random.default_rng()
_override: ContextVar[np.random.Generator] = ContextVar("generator")


def generator() -> np.random.Generator:
    """The generator of the innermost `seeded` block, or else the process-wide one."""
    return _override.get(_shared)


def manual_seed(seed: int) -> None:
    """Restart the current generator from a seed.

    Args:
        seed: A whole number that is not negative.

    Example:
        ```python
        nnrnn.manual_seed(0)
        layer = nnrnn.Linear(2, 3)  # has the same weights in every run
        ```
    """
    generator().bit_generator.state = np.random.default_rng(seed).bit_generator.state


@contextmanager
def seeded(seed: int) -> Iterator[np.random.Generator]:
    """Draw from a generator of its own inside a `with` block, leaving the outer one as it was.

    Args:
        seed: The seed of that generator.
    """
    with using(np.random.default_rng(seed)):
        yield generator()


@contextmanager
def using(rng: Any) -> Iterator[None]:
    """Draw from `rng` inside a `with` block."""
    token = _override.set(rng)
    try:
        yield
    finally:
        _override.reset(token)


def dropout_mask(rng: np.random.Generator, shape: tuple[int, ...], p: float) -> np.ndarray:
    """True with probability `1 - p`. One seed gives the same mask to a model of any dtype."""
    return rng.random(shape, dtype=np.float32) >= p
