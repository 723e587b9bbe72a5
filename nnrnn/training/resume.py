"""Whose settings hold when a run is resumed: the file's, or the caller's.

The file holds each setting twice: as the earlier call of `fit` asked for it, and as it was when
saved, since a callback may have changed it. If the caller asks for the same as before, the saved
value holds. Otherwise there are two kinds of setting:

- An adjustable one, such as a learning rate, a dropout rate or a frozen flag, takes the new value.
- A fixed one, such as a readout, would make this a run of another model, and is refused.
"""

import zlib
from typing import Any

import numpy as np

from ..autograd.trees import members
from ..checkpoint.description import Unsaved, attributes_of, function_name, in_library
from ..checkpoint.holders import COLLECTIONS, is_holder, state_of
from ..checkpoint.state import is_plain
from ..nn import Module
from .optim.optimizer import Optimizer

_OTHER = "an array or object"


def adjustable(model: Module, optimizer: Optimizer | None) -> dict[str, tuple[Any, str]]:
    """Where each adjustable setting is, by name: an object and attribute, or a group and key."""
    places: dict[str, tuple[Any, str]] = {
        name: (parameter, "requires_grad") for name, parameter in model.named_parameters()
    }
    for name, module in model.named_modules():
        places[f"{name}.training"] = module, "training"
        for key, value in vars(module).items() if in_library(type(module)) else ():
            if isinstance(value, float) or key == "recompute":
                places[f"{name}.{key}"] = module, key
    if optimizer is not None:
        for key, value in vars(optimizer).items():
            if key == "betas" or (isinstance(value, float | int | str) and key[0] != "_"):
                places[f"optimizer.{key}"] = optimizer, key
                for number, group in enumerate(optimizer.param_groups):
                    places[f"optimizer.group {number}.{key}"] = group, key
    return places


def value_at(owner: Any, key: str) -> Any:
    """The value at one of the places of `adjustable`; None if a group has none of its own."""
    return owner.get(key) if isinstance(owner, dict) else getattr(owner, key)


def set_at(owner: Any, key: str, value: Any) -> None:
    """The inverse of `value_at`."""
    if not isinstance(owner, dict):
        setattr(owner, key, value)
    elif value is None:
        owner.pop(key, None)
    else:
        owner[key] = value


def fixed(model: Module, helpers: dict[str, Any]) -> dict[str, str]:
    """Each fixed setting as text, by name. `helpers` holds the contents of helper objects."""
    found = {f"{name}.dtype": parameter.dtype.name for name, parameter in model.named_parameters()}
    for name, module in model.named_modules():
        for key, value in attributes_of(module).items():
            if key != "compiled":
                found[f"{name}.{key}"] = _described(value)
    found |= {name: _described(v) for name, v in helpers.items() if not isinstance(v, dict)}
    rates = adjustable(model, None)
    return {name: value for name, value in found.items() if name not in rates}


def conflicts(
    model: Module, own: dict[str, str], in_file: dict[str, str], asked: dict[str, str]
) -> list[str]:
    """A line for each fixed setting that the caller has changed.

    Args:
        model: The caller's model.
        own: Its fixed settings.
        in_file: Those of the saved model.
        asked: Those that the earlier call of `fit` started with.
    """
    modules = dict(model.named_modules())
    found = []
    for name, theirs in in_file.items():
        owner, _, key = name.rpartition(".")
        module = modules.get(owner)
        ours = own.get(name, theirs)
        # In a user's module, a number or container that changed during the run is not a setting
        # but state, such as a count of the calls.
        is_users = module is not None and not in_library(type(module))
        value = getattr(module, key, None)
        may_be_state = is_users and not isinstance(value, str) and not callable(value)
        is_state = may_be_state and (name not in asked or asked[name] != theirs)
        if ours != theirs and ours != asked.get(name, theirs) and not is_state:
            found.append(f"{name.lstrip('.')}: the file has {theirs}, but yours has {ours}")
    return found


def _described(value: Any) -> str:
    """Text that differs between two values of a setting, and is the same after saving one."""
    if is_holder(value) and isinstance(value, COLLECTIONS) and is_plain(value):
        value = state_of(value)
    if isinstance(value, list | tuple | dict):
        text = "[" + ", ".join(_described(member) for _, member in members(value)) + "]"
        return text if len(text) < 200 else f"{text[:40]}... (#{zlib.crc32(text.encode()):x})"
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.generic):
        return ascii(value.item() if isinstance(value, np.generic) else value)
    if value.is_callable if isinstance(value, Unsaved) else callable(value):
        return _OTHER if isinstance(value, Module) else function_name(value) or "your own function"
    return _OTHER
