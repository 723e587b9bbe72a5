"""The sequence arguments that steer a loop over time: lengths, masks, resets and truncation."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .. import arguments
from ..autograd import Array, data_of
from ..trace.loops import forbid
from ..trace.tracer import Tracer
from .step import Flags


@dataclass
class Controls:
    """The checked sequence arguments of a call. The flags are `(batch, time)` booleans or None."""

    mask: Array = None
    reset: Array = None
    truncate: int | None = None

    @classmethod
    def of(cls, x: Array, lengths: Any, mask: Any, reset: Any, truncate: Any) -> Self:
        """Check the arguments against `x`. Flags that change nothing become None."""
        if x.ndim < 2:
            raise ValueError(f"x must be (batch, time, features), but has shape {x.shape}")
        if lengths is not None and mask is not None:
            raise ValueError("pass lengths or mask, not both")
        if lengths is not None:
            mask = mask_of(lengths, *x.shape[:2])
        elif mask is not None:
            mask = _flags("mask", mask, x.shape)
        if isinstance(mask, np.ndarray) and np.count_nonzero(mask) == mask.size:
            mask = None
        if reset is not None:
            reset = _flags("reset", reset, x.shape)
            reset = reset if mask is None else reset & mask
            reset = reset if isinstance(reset, Tracer) or reset.any() else None
        return cls(mask, reset, None if truncate is None else arguments.size("truncate", truncate))

    def flags(self, batch: int, length: int) -> Flags:
        """These arguments as the loop reads them. `truncate` counts back from each row's end."""
        cut = None
        if self.truncate is not None and self.truncate < length:
            mask = np.ones((batch, length), bool) if self.mask is None else self.mask
            remaining = np.cumsum(mask[:, ::-1], axis=1)[:, ::-1]  # counting the step itself
            cut = mask & (remaining % self.truncate == 0) & (remaining < remaining[:, :1])
        return Flags(batch, length, self.mask, self.reset, cut)

    def flipped(self) -> Self:
        """The same sequences, read from the other end.

        A reset marks the first step after a boundary. Seen from the other end, the first step
        after that boundary is the unmasked step before it, so a plain flip would be off by one.
        """
        mask, reset = self.mask, None if self.reset is None else _flipped(self.reset, self.mask)
        return replace(self, mask=None if mask is None else mask[:, ::-1], reset=reset)


@arguments.on_values
def _flipped(reset: Array, mask: Array) -> np.ndarray:
    rows, times = np.nonzero(np.ones_like(reset) if mask is None else mask)
    flipped = np.zeros_like(reset)
    flipped[rows[:-1], -1 - times[:-1]] = reset[rows[1:], times[1:]] & (rows[1:] == rows[:-1])
    return flipped


@arguments.on_values
def mask_of(lengths: Any, batch: int, steps: int) -> np.ndarray:
    """The `(batch, steps)` mask that is True for the first `lengths[b]` steps of each row."""
    lengths = data_of(arguments.numbers("lengths", lengths))
    if lengths.shape != (batch,):
        raise ValueError(
            f"lengths has shape {lengths.shape}, but the batch has {batch} sequences. "
            "Sequences are batch-first: (batch, time, features)."
        )
    mask: np.ndarray = np.arange(steps) < lengths[:, None]
    rule = f"lengths must be whole numbers from 0 to {steps}, the number of steps"
    _require(mask.sum(axis=1) == lengths, lengths, rule)
    return mask


@arguments.on_values
def _flags(name: str, flags: Any, shape: tuple[int, ...]) -> np.ndarray:
    flags = data_of(arguments.numbers(name, flags))
    if flags.shape not in (shape[:2], (*shape[:2], 1)):
        raise ValueError(
            f"{name} must be (batch, time) = {shape[:2]} to match x, but has shape {flags.shape}"
        )
    if flags.dtype != bool:
        _require((flags == 0) | (flags == 1), flags, f"{name} must hold booleans, or 0 and 1")
    return flags.astype(bool).reshape(shape[:2])  # type: ignore[no-any-return]


def _require(valid: Array, values: Array, rule: str) -> None:
    """Refuse values that break a rule. Those that a traced step computes are checked as it runs."""
    if isinstance(valid, Tracer):
        forbid(~valid, lambda row: ValueError(f"{rule}, but row {row} breaks that"))
    elif not valid.all():
        raise ValueError(f"{rule}, but got {values[~valid][0]}")
