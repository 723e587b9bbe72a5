"""The library's random numbers, drawn at every call and kept until that call has ended."""

import functools
from typing import Any

from ..seeding import generator
from .trace import Trace, refuse


def draw(draws: list[Any], number: int, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """A call's draw with this number. If the call has to start again, it gets the same one."""
    if number == len(draws):
        draws.append(getattr(generator(), method)(*args, **kwargs))
    return draws[number]


class Repeating:
    """Stands in for the generator, and gives what is in `draws` before it draws anything new."""

    def __init__(self, draws: list[Any]) -> None:
        self._draws, self._generator = iter(draws), generator()

    def __getattr__(self, method: str) -> Any:
        earlier = next(self._draws, None)
        return getattr(self._generator, method) if earlier is None else lambda *_, **__: earlier


class Logging:
    """Stands in for the generator while a function is traced.

    Attributes:
        draws: The tracer for the list that keeps a call's draws.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._count, self.draws = trace, 0, trace.new(None)
        self.draws.example = trace.draws

    def __getattr__(self, method: str) -> Any:
        if method in ("shuffle", "spawn", "bit_generator"):
            refuse(f"uses the generator's {method}. Only its draws can be traced")
        return functools.partial(self._draw, method)

    def _draw(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._count += 1
        return self._trace.call_whole(draw, (self.draws, self._count - 1, method, *args), kwargs)
