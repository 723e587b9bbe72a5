"""Snapshots of all that training changes in a model, for `patience` and for resuming.

A snapshot is a flat dict from dotted names to values. It holds the parameters, plain data such as a
running mean, and the contents of helpers. A helper is an object of the user's that is not a module,
such as a counter. `save` does not look inside helpers, so `fit` saves their contents separately.
"""

import array
import copy
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterator, Set
from contextlib import contextmanager
from enum import Enum
from functools import partial
from numbers import Number
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..authorship import package_of
from ..autograd import Tensor
from ..autograd.trees import leaves, structure
from ..checkpoint import CheckpointError
from ..checkpoint.holders import is_holder
from ..checkpoint.load_into import LoadInto
from ..checkpoint.state import is_plain, is_weight
from ..nn import Module

_REPR_KEY = "<cannot be restored>"
_OPAQUE = (Enum, Number, np.ndarray, array.array)


class _Slot(NamedTuple):
    """An entry of a dict or list or, for any other `owner`, an attribute."""

    owner: Any
    key: Any
    in_helper: bool = False

    def get(self) -> Any:
        is_entry = isinstance(self.owner, dict | list | deque)
        return self.owner[self.key] if is_entry else getattr(self.owner, self.key)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict | list | deque):
            self.owner[self.key] = value
        else:
            object.__setattr__(self.owner, self.key, value)  # a frozen dataclass's too


class _Unrestorable(NamedTuple):
    """A value that cannot be put back, such as an enum's member.

    A snapshot holds its `repr`. That is enough while the value is unchanged, and shows when not.
    """

    owner: Any
    in_helper: bool = True

    def get(self) -> dict[str, str]:
        parts = sorted(map(repr, self.owner)) if isinstance(self.owner, Set) else self.owner
        return {_REPR_KEY: re.sub(" at 0x[0-9a-fA-F]+", "", repr(parts))}

    def set(self, value: Any) -> None:
        pass


class _Inventory:
    """Where a model and its optimiser keep their state.

    Attributes:
        slots: Where each value is kept, by name.
        owners: The modules, helper objects and dicts, by name. They can take a new entry.
    """

    def __init__(self, model: Module, optimizer: Any = None) -> None:
        self.slots: dict[str, _Slot | _Unrestorable] = {
            name: _Slot(parameter, "data") for name, parameter in model.named_parameters()
        }
        self.owners: dict[str, Any] = {}
        self._entered: list[Any] = []  # kept alive, so that no id in `_seen` is used again
        roots = dict(model.named_modules()) | ({"optimizer": optimizer} if optimizer else {})
        self._seen = {id(root) for root in (*roots.values(), *model.parameters())}
        self._packages = {package_of(type(root)) for root in roots.values()} - {"nnrnn"}
        for name, root in roots.items():
            self._enter(vars(root), name, False)

    def _enter(self, owner: Any, name: str, in_helper: bool) -> None:
        self._seen.add(id(owner))
        self._entered.append(owner)
        if isinstance(owner, list | tuple | deque):
            entries: list[tuple[Any, Any]] = list(enumerate(owner))
        else:
            self.owners[name] = owner
            entries = list((owner if isinstance(owner, dict) else _attributes(owner)).items())
        for position, (key, value) in enumerate(entries):
            place = f"{name}.{key if isinstance(key, str) else position}"
            is_mode = key == "training" and not in_helper
            if is_mode or key == "compiled" or place == "optimizer._packs":  # these are not state
                continue
            if is_plain(value) and not isinstance(owner, tuple):
                self.slots[place] = _Slot(owner, key, in_helper)
            elif is_holder(value) and is_plain(value):
                self.slots[place] = _Slot([value], 0, in_helper)  # it is refilled in place
            elif is_weight(value) and id(value) not in self._seen:  # not in `model.parameters()`
                self.slots[place] = _Slot(value, "data", in_helper)
            else:
                self._look_into(value, place, in_helper)

    def _look_into(self, value: Any, place: str, in_helper: bool) -> None:
        if isinstance(value, partial):
            value = value.func, value.args, value.keywords
        if inspect.isroutine(value):  # such as `self.draw = rng.normal`
            value = getattr(value, "__self__", None)
            if is_holder(value):
                self.slots[place] = _Slot([value], 0, True)
                return
        if isinstance(value, (Set, deque, *_OPAQUE)) and not is_plain(value):
            self.slots[place] = _Unrestorable(value)
        if id(value) in self._seen or isinstance(value, (Tensor, type, *_OPAQUE)):
            return
        if isinstance(value, dict | list | tuple | deque):
            self._enter(value, place, in_helper or isinstance(value, deque))
        elif self._is_helper(value, in_helper):
            self._enter(value, place, True)
        elif isinstance(value, Iterator) and not hasattr(value, "write"):  # a log file is allowed
            raise TypeError(
                f"{place.lstrip('.')} is a {type(value).__name__}, an iterator, whose position "
                "cannot be restored for patience or a checkpoint. Keep a number or a list instead."
            )

    def _is_helper(self, value: Any, in_helper: bool) -> bool:
        """Whether this is an object of the user's, or another library's that holds arrays.

        Other objects, such as a logger or a progress bar, are not part of the model's state.
        """
        if isinstance(value, SimpleNamespace | Module):
            return True
        package = package_of(type(value))
        if package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        installed = package != "__main__" and "-packages" in file
        if package in self._packages or not (installed or package == "nnrnn"):
            return True
        return not in_helper and np.ndarray in map(type, getattr(value, "__dict__", {}).values())

    def find(self, name: str, value: Any) -> _Slot | _Unrestorable | None:
        """The slot that can take `value` under this name. It may be a new attribute or entry."""
        slot = self.slots.get(name)
        if isinstance(slot, _Unrestorable) or _is_repr(value):
            return slot if slot and _is_repr(value) and _equal(value, slot.get()) else None
        owner, _, key = name.rpartition(".")
        if slot is None and owner in self.owners and key.isidentifier():
            return _Slot(self.owners[owner], key)
        return slot


def _attributes(helper: Any) -> dict[str, Any]:
    declared = [
        name
        for kind in type(helper).__mro__
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member) and name[:2] != "__" and hasattr(helper, name)
    ]
    return {name: getattr(helper, name) for name in declared} | getattr(helper, "__dict__", {})


def _is_repr(value: Any) -> bool:
    return isinstance(value, dict) and _REPR_KEY in value


def take(model: Module) -> dict[str, Any]:
    """A copy of the model's parameters and plain data, by name."""
    return copy.deepcopy({name: slot.get() for name, slot in _Inventory(model).slots.items()})


def omitted_by_save(model: Module, optimizer: Any) -> dict[str, Any]:
    """The contents of the model's and the optimiser's helpers, which `save` leaves out."""
    return {name: s.get() for name, s in _Inventory(model, optimizer).slots.items() if s.in_helper}


def why_not_restorable(snapshot: dict[str, Any], model: Module, optimizer: Any) -> str | None:
    """A sentence that names what `put` could not restore, if there is anything."""
    inventory = _Inventory(model, optimizer)
    names = [name.lstrip(".") for name, v in snapshot.items() if inventory.find(name, v) is None]
    if not names:
        return None
    return (
        f"the state in {', '.join(names[:10])} cannot be restored. Keep what changes as numbers, "
        "strings and arrays, in containers or in objects that __init__ makes"
    )


def put(snapshot: dict[str, Any], model: Module, optimizer: Any = None) -> None:
    """Give the model the contents of `snapshot`. Its parameters keep their arrays."""
    if problem := why_not_restorable(snapshot, model, optimizer):
        raise CheckpointError(f"the model stays as it is, since {problem}")
    inventory, loader = _Inventory(model, optimizer), LoadInto()
    for name, value in copy.deepcopy(snapshot).items():
        if not isinstance(slot := inventory.find(name, value), _Slot):
            continue
        if name not in inventory.slots:
            slot.set(value)
        elif isinstance(slot.owner, Tensor):
            slot.owner.data[...] = value
        elif not _equal(value, slot.get()):  # an unchanged object stays, as others may share it
            # `match` keeps the user's type of container, such as a defaultdict, which a file loses.
            slot.set(loader.match(value, slot.get(), name))
    loader.apply()


def go_back(snapshot: dict[str, Any], model: Module) -> None:
    """Return to a snapshot from `take`: `put` it, and remove the data that were made after it."""
    put(snapshot, model)
    for name, slot in _Inventory(model).slots.items():
        if name not in snapshot and isinstance(slot, _Slot):
            if isinstance(slot.owner, dict):
                del slot.owner[slot.key]
            elif not isinstance(slot.owner, Tensor | list | deque):
                object.__delattr__(slot.owner, slot.key)


@contextmanager
def holding(snapshot: dict[str, Any], model: Module) -> Iterator[None]:
    """Let the model hold `snapshot` in a `with` block, and then its own objects again."""
    slots = _Inventory(model).slots
    swapped = [(s, s.get(), snapshot[name]) for name, s in slots.items() if name in snapshot]
    try:
        for slot, _, value in swapped:
            slot.set(value)
        yield
    finally:
        for slot, own, _ in swapped:
            slot.set(own)


def _equal(a: Any, b: Any) -> bool:
    return structure(a) == structure(b) and all(
        not any(isinstance(part, Tensor) or is_holder(part) for part in (one, other))
        and np.array_equal(one, other)
        for one, other in zip(leaves(a), leaves(b), strict=True)
    )
