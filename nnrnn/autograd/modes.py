"""Switches that change what ops do. Each holds for one thread only."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from contextvars import ContextVar
from typing import Any

#: Whether ops are recorded on the tape.
grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)

#: True while complex arrays stand for real numbers with a tiny imaginary perturbation, as they do
#: in the gradient checker. Rules then continue their real formula, and nothing is conjugated.
complex_step: ContextVar[bool] = ContextVar("complex_step", default=False)

#: True while a rule that was written for arrays runs on tensors, to be differentiated again.
replaying: ContextVar[bool] = ContextVar("replaying", default=False)

#: True while the tape is walked a second time, with the guard against `0 * NaN`.
guarding: ContextVar[bool] = ContextVar("guarding", default=False)

#: While `jit` traces a function: its trace, to which walks, loops and checks on values report.
jit_trace: ContextVar[Any] = ContextVar("jit_trace", default=None)

#: Inside a step that writes in place: what `x += y` and `x[i] = y` call, as `(np.add, x, y)` and
#: `(operator.setitem, x, i, y)`, since the tape cannot let them write. See loop/in_place.py.
in_place_of_writing: ContextVar[Callable[..., Any] | None] = ContextVar("writing", default=None)


class grad_mode(ContextDecorator):
    """Turn recording on or off inside a `with` block, or for a decorated function."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __enter__(self) -> None:
        self._token = grad_enabled.set(self.enabled)

    def __exit__(self, *exception: object) -> None:
        grad_enabled.reset(self._token)

    def _recreate_cm(self) -> grad_mode:
        return grad_mode(self.enabled)  # each call of a decorated function needs its own token


def no_grad() -> grad_mode:
    """Record nothing inside a `with` block. Other threads are not affected.

    Example:
        ```python
        w = nnrnn.Tensor(2.0, requires_grad=True)
        with nnrnn.no_grad():
            assert not (w * w).requires_grad
        ```
    """
    return grad_mode(False)


@contextmanager
def switched(mode: ContextVar[Any], value: Any = True) -> Iterator[None]:
    """Set a switch inside a `with` block."""
    token = mode.set(value)
    try:
        yield
    finally:
        mode.reset(token)
