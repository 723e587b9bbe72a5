"""Models and plain data as JSON, and back.

A module is saved as the name of its class and its attributes. Rebuilding one runs no constructor,
so loading allocates no more than the file holds. Names are looked up in the library's own tables,
and never imported.
"""

import math
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from ..authorship import is_ours
from ..autograd import OPS, Array, Tensor
from ..autograd.tensor import NUMPY
from ..autograd.trees import members
from ..nn import Module, Parameter
from . import holders
from .archive import MAX_DEPTH, PLAIN_KINDS, TOO_DEEP, CheckpointError
from .state import PLAIN_TYPES, SCALARS, is_helper, is_plain


@dataclass(eq=False)  # hashable, since it may stand for the key of a dict
class Unsaved:
    """Stands for a function or object that is neither the library's nor plain data."""

    name: str
    is_callable: bool
    state: Any = None  # the `state_dict()` of a helper


def label(value: Any) -> str:
    """What the file calls a value that it cannot hold."""
    return type(value).__name__ + (f".{value.name}" if isinstance(value, Enum) else "")


class UsersModule(Module):
    """Holds the attributes of a module whose class is not the library's."""


def in_library(code: Any) -> bool:
    """Whether a class or a method is one of nnrnn's own, and does not stand for a user's."""
    return is_ours(code) and code is not UsersModule


def settable(kind: type, name: str) -> bool:
    """Whether a file may set this attribute: never one that hides a method or a property."""
    if name.startswith("__") or name == "compiled":
        return False
    inherited = None if name == "training" else getattr(kind, name, None)
    return not callable(inherited) and not isinstance(inherited, property)


def attributes_of(module: Module) -> dict[str, Any]:
    """The module's attributes and, for a library one, the options that its class leaves at None."""
    kind = type(module)
    unset = [name for name in dir(kind) if name[0] != "_" and getattr(kind, name) is None]
    return dict.fromkeys(unset if in_library(kind) else ()) | vars(module)


def library_classes(base: type[Module] = Module) -> dict[str, type]:
    """The library's classes below `base`, by name."""
    found: dict[str, type] = {base.__name__: base} if in_library(base) else {}
    for subclass in base.__subclasses__():
        found |= library_classes(subclass)
    return found


def _library_functions() -> dict[str, Any]:
    from_numpy = {
        f"numpy.{function.__name__}": function for function in NUMPY if callable(function)
    }
    return OPS | from_numpy


def function_name(value: Any) -> str | None:
    """The name under which a file holds `value`, if that is one of the library's functions."""
    return next((name for name, f in _library_functions().items() if f is value), None)


class Writer:
    """Turns values into JSON, and collects their arrays.

    Attributes:
        unsaved: The places of the values that could not be written.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.unsaved: list[str] = []
        self._ids: dict[int, int] = {}

    def write(self, value: Any, place: str, depth: int = 0) -> Any:
        """The JSON for `value`. `place` is its dotted name."""
        if depth > MAX_DEPTH:
            raise ValueError(f"{place:.60}... is nested past the limit of {MAX_DEPTH} levels")

        def child(key: Any, member: Any) -> Any:
            return self.write(member, f"{place}.{key}", depth + 1)

        if isinstance(value, np.generic) and value.dtype.name in SCALARS:
            return {"scalar": value.dtype.name, "value": self.write(value.item(), place, depth)}
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return {"float": str(value)}
        if kind is complex:
            return {"complex": [child("real", value.real), child("imag", value.imag)]}
        if value is None or kind in PLAIN_TYPES:
            return value
        if isinstance(value, list | tuple):
            items = [child(*pair) for pair in members(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [[child("key", key), child(key, v)] for key, v in value.items()]}
        if holders.is_holder(value) and is_plain(value):
            return {"holder": kind.__name__, "state": child("state", holders.state_of(value))}
        if kind in (np.ndarray, np.memmap) and value.dtype.kind in PLAIN_KINDS:
            return self._array(value, place)
        if isinstance(value, Tensor | Module):
            if id(value) in self._ids:
                return {"same": self._ids[id(value)]}
            node = {"id": self._ids.setdefault(id(value), len(self._ids))}
            if isinstance(value, Tensor):
                role = "parameter" if isinstance(value, Parameter) else "tensor"
                trained = bool(value.requires_grad and value.node is None)
                return {**node, role: self._array(value.data, place), "requires_grad": trained}
            library = in_library(kind)
            attributes = {
                name: self._unsaved(member, f"{place}.{name}")  # a method that was replaced
                if library and not settable(kind, name)
                else child(name, member)
                for name, member in (vars(value) | {"training": value.training}).items()
                if name != "compiled"
            }
            return {**node, "module": kind.__name__, "library": library, "attributes": attributes}
        if function := function_name(value):
            return {"function": function}
        if is_helper(value):
            return self._unsaved(value, place) | {"state": child("state", value.state_dict())}
        return self._unsaved(value, place)

    def _unsaved(self, value: Any, place: str) -> dict[str, Any]:
        self.unsaved.append(f"{place} (a {label(value)})")
        return {"unsaved": label(value), "callable": callable(value)}

    def _array(self, array: Array, place: str) -> dict[str, Any]:
        name = re.sub(r"[^\w.]", "_", place, flags=re.ASCII)[:1000]
        while name in self.arrays:
            name += f"-{len(self.arrays)}"
        self.arrays[name] = array
        return {"array": name, "shape": list(array.shape), "dtype": array.dtype.name}


class Reader:
    """The inverse of `Writer`.

    Attributes:
        foreign: The names of the classes and functions that were met and are not the library's.
        modules: Each module that was made.
    """

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.foreign: list[str] = []
        self.modules: list[Module] = []
        self._arrays, self._classes = arrays, library_classes()
        self._made: dict[int, Any] = {}

    def read(self, node: Any, depth: int = 0) -> Any:
        """The value that `node` describes."""
        if depth > MAX_DEPTH:
            raise CheckpointError(TOO_DEEP)
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return [self.read(item, depth + 1) for item in node]
            case {"float": str(text)}:
                return float(text)
            case {"complex": [real, imag]}:
                return complex(self.read(real, depth + 1), self.read(imag, depth + 1))
            case {"scalar": str(dtype), "value": value}:
                return _known(SCALARS, dtype)(self.read(value, depth))
            case {"tuple": list(items)}:
                return tuple(self.read(items, depth))
            case {"dict": list(pairs)}:
                return dict(self.read(pair, depth) for pair in pairs)
            case {"holder": str(name), "state": state}:
                return holders.from_state(_known(holders.KINDS, name), self.read(state, depth + 1))
            case {"array": str(name), "shape": list(shape), "dtype": str(dtype)}:
                array = self._arrays.pop(name, None)  # each is used once
                if array is None or (list(array.shape), array.dtype.name) != (shape, dtype):
                    raise CheckpointError(f"it lacks the {dtype} array {name} of shape {shape}")
                return array
            case {"same": int(number)}:
                return self._made[number]
            case {"id": int(number), "parameter": array, "requires_grad": bool(trained)}:
                data = self.read(array, depth)
                return self._made.setdefault(number, Parameter(data, trained, dtype=data.dtype))
            case {"id": int(number), "tensor": array, "requires_grad": bool(trained)}:
                return self._made.setdefault(number, Tensor(self.read(array, depth), trained))
            case {"id": int(number), "module": str(name), "library": bool(library)}:
                if not library:
                    self.foreign.append(name)
                kind = _known(self._classes, name) if library else UsersModule
                module = self._made[number] = object.__new__(kind)
                self.modules.append(module)
                for attribute, member in node["attributes"].items():
                    value = self.read(member, depth + 1)
                    if not library or settable(kind, attribute):
                        vars(module)[attribute] = value
                    elif not isinstance(value, Unsaved):
                        raise CheckpointError(f"it sets {name}.{attribute}, which no file may")
                return module
            case {"function": str(name)}:
                return _known(_library_functions(), name)
            case {"unsaved": str(name), "callable": bool(is_callable)}:
                self.foreign.append(name)
                if is_plain(state := self.read(node.get("state"), depth + 1)):
                    return Unsaved(name, is_callable, state)
        raise CheckpointError(f"its description holds an unknown entry: {node!r:.80}")


def _known(table: dict[str, Any], name: str) -> Any:
    if name not in table:
        raise CheckpointError(f"it names {name!r:.80}, which this release of nnrnn does not have")
    return table[name]
