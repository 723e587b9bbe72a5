"""What a model's state is. `save`, resuming, `patience` and the checker all go by this file.

The state is what the model's modules hold in their attributes, or in lists, tuples and dicts there:

- weights;
- plain data: numbers, strings, arrays, sets, deques and random generators;
- the `state_dict()` of a helper, which is an object with `state_dict` and `load_state_dict`.

Any other object is not the model's. Nothing looks inside it, or changes it.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..autograd.trees import CONTAINERS, members
from ..nn import Module, Parameter
from . import holders
from .archive import MAX_DEPTH, PLAIN_KINDS

SCALARS = {np.dtype(code).name: np.dtype(code).type for code in "?bBhHiIqQefdFD"}
PLAIN_TYPES = (bool, int, float, complex, str, np.str_)


def is_weight(value: Any) -> bool:
    """Whether `value` is a parameter, even a frozen one, or a leaf tensor that is trained."""
    # The result of an op is immutable, and so is what a loop gives a step's copy of a module.
    is_trained = isinstance(value, Tensor) and value.requires_grad and not value.immutable
    return is_trained or isinstance(value, Parameter)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` is only numbers, strings, arrays and untrained tensors, in containers."""
    if holders.is_holder(value):
        return depth < MAX_DEPTH and is_plain(holders.state_of(value), depth + 1)
    if isinstance(value, CONTAINERS):
        parts = (part for pair in members(value) for part in pair)
        return depth < MAX_DEPTH and all(is_plain(part, depth + 1) for part in parts)
    if type(value) is Tensor:
        return not is_weight(value)
    if type(value) in (np.ndarray, np.memmap):
        return value.dtype.kind in PLAIN_KINDS
    is_scalar = isinstance(value, np.generic) and value.dtype.name in SCALARS
    return is_scalar or value is None or type(value) in PLAIN_TYPES


def is_helper(value: Any) -> bool:
    """Whether `value` is no module, but hands over its state as plain data and takes it back."""
    has_methods = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return has_methods and not isinstance(value, Module) and is_plain(value.state_dict())


def is_structure(value: Any) -> bool:
    """Whether `value` is a module, a weight, or a container of more than plain data."""
    is_mixed = isinstance(value, CONTAINERS) and not is_plain(value)
    return is_mixed or isinstance(value, Module) or is_weight(value)


def is_left_alone(value: Any) -> bool:
    """Whether `value` is an object that may have a state, which is not part of the model's."""
    if isinstance(value, partial):
        return is_left_alone(value.func)
    if inspect.isroutine(value):  # a method has the state of its object
        owner = getattr(value, "__self__", None)
        return not isinstance(owner, ModuleType | Module | type | None)
    is_state = is_plain(value) or is_helper(value) or is_structure(value)
    return not (is_state or isinstance(value, type | np.ufunc))


def named_members(owner: Any, name: str) -> Iterator[tuple[Any, str, Any]]:
    """The key, dotted name and value of each member of a module or container called `name`."""
    for position, (key, member) in enumerate(members(owner)):
        is_switch = isinstance(owner, Module) and key in ("training", "compiled")
        if not is_switch:
            yield key, f"{name}.{key if isinstance(key, str) else position}", member


def held_by(owner: Any, name: str) -> Iterator[tuple[str, Any]]:
    """All that a module or container holds, by name. Plain data and modules are not entered."""
    for _, place, member in named_members(owner, name):
        yield place, member
        if isinstance(member, CONTAINERS) and not is_plain(member):
            yield from held_by(member, place)


def contents_of(model: Module) -> dict[str, Any]:
    """All that the model's modules hold, by name, whether or not it is state."""
    return {
        place: value
        for name, module in model.named_modules()
        for place, value in held_by(module, name)
    }
