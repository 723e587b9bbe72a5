"""Sets, deques, bytes and random generators, which the file format calls holders.

They are not plain data, but their whole state can be written as plain data and put back.
"""

import random
from collections import deque
from typing import Any

import numpy as np

from ..seeding import generator

COLLECTIONS = (set, frozenset, deque, bytearray, bytes)
_KINDS = (*COLLECTIONS, random.Random, np.random.RandomState, np.random.Generator)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
KINDS: dict[str, type] = {kind.__name__: kind for kind in _KINDS}


def is_holder(value: Any) -> bool:
    """Whether `value` is a holder. nnrnn's own generator is not, as it has its own entry."""
    return type(value) in _KINDS and value is not generator()


def state_of(holder: Any) -> Any:
    """What `holder` holds, in lists, tuples and dicts."""
    if isinstance(holder, set | frozenset):
        return sorted(holder, key=repr)
    if isinstance(holder, deque):
        return list(holder), holder.maxlen
    if isinstance(holder, bytes | bytearray):
        return holder.hex()
    if isinstance(holder, random.Random):
        return holder.getstate()
    if isinstance(holder, np.random.RandomState):
        return holder.get_state(legacy=False)
    return holder.bit_generator.state


def from_state(kind: Any, state: Any) -> Any:
    """The inverse of `state_of`: a new object of this kind."""
    if kind in (set, frozenset):
        return kind(state)
    if kind is deque:
        return deque(*state)
    if kind in (bytes, bytearray):
        return kind.fromhex(state)
    if kind is random.Random:
        holder = kind()
    else:
        bit_generators = {name: getattr(np.random, name) for name in _BIT_GENERATORS}
        holder = kind(bit_generators[state["bit_generator"]]())
    refill(holder, state)
    return holder


def can_refill(own: Any, like: Any) -> bool:
    """Whether both are random generators of one kind, so that `own` can take the other's state.

    A generator is refilled in place, since a function may draw from it. A collection is replaced,
    as a list is, so that one which the caller also holds is never emptied.
    """
    if type(own) is not type(like) or not is_holder(own) or isinstance(own, COLLECTIONS):
        return False
    is_pythons = isinstance(own, random.Random)
    return is_pythons or state_of(own)["bit_generator"] == state_of(like)["bit_generator"]


def refill(holder: Any, state: Any) -> None:
    """Give a random generator this state, in place."""
    if isinstance(holder, random.Random):
        holder.setstate(state)
    elif isinstance(holder, np.random.RandomState):
        holder.set_state(state)
    else:
        holder.bit_generator.state = state
