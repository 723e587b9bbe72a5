"""The states that layers carry from one step, or one call, to the next."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import arguments


class State(tuple[Any, ...]):
    """A cell's state: a tuple of `(batch, ...)` tensors that also have names, such as `.h`.

    Args:
        names: The name of each part.
        parts: The tensors or arrays.
    """

    __slots__ = ()
    _fields: tuple[str, ...]

    def __new__(cls, names: Iterable[str], parts: Iterable[Any]) -> State:
        return tuple.__new__(state_type(*names), parts)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this state has the parts {self._fields}, but not {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"a state cannot be changed. Pass a new tuple ({', '.join(self._fields)},) instead."
        )

    def _make(self, parts: Iterable[Any]) -> State:
        return State(self._fields, parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self._fields, tuple(self))

    def __repr__(self) -> str:
        parts = ", ".join(f"{n}={part!r}" for n, part in zip(self._fields, self, strict=True))
        return f"State({parts})"


@functools.cache
def state_type(*names: str) -> type[State]:
    """The subclass of `State` whose parts have these names."""
    parts = {name: property(operator.itemgetter(i)) for i, name in enumerate(names)}
    return type("State", (State,), {**parts, "__slots__": (), "_fields": names})


class StackState(list[Any]):
    """The state of a `Stack`: a list with one entry for each recurrent layer."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{_STACK_LAYOUT}, so it has no {name!r}. {_STACK_HINT}")


class IndexedState(StackState):
    """The state of an `RNN`, `LSTM` or `GRU`, which is indexed and never unpacked.

    PyTorch's `y, (h, c) = lstm(x)` would run with two layers, and `h[-1]` would be the first one's
    `c`. Python unpacks by iterating, so that is refused. `state[:]` is a plain list.
    """

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        raise ValueError(
            f"{_STACK_LAYOUT}, not (h, c), and is not unpacked. To go through its layers, write "
            f"state[:]. {_STACK_HINT}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedState, (self[:],)


_STACK_LAYOUT = "the state of a Stack, RNN, LSTM or GRU is a list with an entry for each layer"
_STACK_HINT = (
    "Write y, state = layer(x), and then state[-1].h for the top layer (state[-1].forward.h if it "
    "is bidirectional), or layer.final(state). nnrnn.detach(state) detaches it, and "
    "nnrnn.state_to_torch(layer, state) gives PyTorch's layout."
)


class BidirectionalState(NamedTuple):
    """The state of a `Bidirectional`.

    Attributes:
        forward: The state of the forward side.
        reverse: The state of the reverse side.
    """

    forward: Any
    reverse: Any

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the state of a Bidirectional is a pair (forward, reverse), so it has no {name!r}. "
            "Write state.forward.h and state.reverse.h, or layer.final(state) for both."
        )


def entries(owner: Any, state: Any, count: int, expected: str) -> Sequence[Any]:
    """Check that `state` is a tuple or list of `count` entries. None gives that many Nones."""
    if state is None:
        return [None] * count
    if isinstance(state, tuple | list) and len(state) == count:
        return state[:]
    got = f"{len(state)} entries" if isinstance(state, tuple | list) else "a bare array"
    raise ValueError(
        f"the state of {type(owner).__name__} must be {expected.format(count)}, but got {got}. "
        "Pass a state that this layer returned, or one from its init_hidden(batch_size). "
        "PyTorch's (h0, c0) has another layout; nnrnn.interop.state_from_torch converts it. "
        "To give lengths or a mask, name the argument."
    )


def part_shape(size: int | tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one row of a state's part, from its entry in `state_sizes`."""
    return size if isinstance(size, tuple) else (size,)


def checked_parts(cell: Any, state: Any, batch: int, dtype: np.dtype) -> list[Any]:
    """The parts of a cell's `state` in the precision of `dtype`, with zeros for None."""
    sizes = cell.state_sizes
    if not isinstance(state, State):
        expected = "" if state is None else f"a tuple ({', '.join(sizes)},)"
        state = entries(cell, state, len(sizes), expected)
    elif state._fields != tuple(sizes):
        raise ValueError(f"the state has the parts {state._fields}, expected {tuple(sizes)}")
    parts = []
    for (name, size), part in zip(sizes.items(), state, strict=True):
        shape = (batch, *part_shape(size))
        if part is None:
            part = np.zeros(shape, dtype)
        else:
            part = arguments.numbers(name, part)
            is_complex = part.dtype.kind == "c"
            part = arguments.cast(
                name, part, np.promote_types(dtype, np.complex64) if is_complex else dtype
            )
        if part.shape != shape:
            raise ValueError(
                f"the state's {name} has shape {part.shape}, but an input with a batch of "
                f"{batch} needs {shape}"
            )
        parts.append(part)
    return parts
