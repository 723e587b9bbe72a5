"""Objects with `forward` and `backward` methods. They are read, and only copies are written to."""

import copy
import inspect
import re
from typing import Any

import numpy as np

from ...autograd.modes import complex_step
from ...autograd.trees import CONTAINERS, members
from .calls import by_name, is_float


def is_layer(value: Any) -> bool:
    """Whether `value` has `forward` and `backward` methods."""
    return all(callable(getattr(value, name, None)) for name in ("forward", "backward"))


def attributes(layer: Any) -> dict[str, Any]:
    """What a layer holds, and the layers in it, by path. A value with several gets the shortest."""
    found: dict[int, tuple[str, Any]] = {id(layer): ("", layer)}
    queue = [("", layer)]
    for prefix, holder in queue:  # the queue grows during the loop
        own = by_name(getattr(holder, "__dict__", {}))
        for name in sorted(own, key=lambda name: len(_parts(name))):
            if id(own[name]) not in found and not np.isscalar(own[name]):
                found[id(own[name])] = prefix + name, own[name]
                queue += [(f"{prefix}{name}.", own[name])] if is_layer(own[name]) else []
    return {name: value for name, value in found.values() if not is_layer(value)}


def _parts(path: str) -> list[str]:
    return re.findall(r"[^.\[\]'\"]+", path)


def follow(value: Any, path: str, new: Any = None) -> Any:
    """The value at a path such as `layers[0].W`, or None. If `new` is given, it is put there."""
    for part in _parts(path):
        holder = value
        keys = {str(key): key for key, _ in members(holder) if isinstance(holder, CONTAINERS)}
        value = holder[keys[part]] if part in keys else getattr(holder, part, None)
    if new is not None and new is not value:
        holder.__setitem__(keys[part], new) if part in keys else setattr(holder, part, new)
    return value


def copy_with(layer: Any, new: dict[str, Any]) -> Any:
    """A deep copy of `layer` with these values at these paths, and in any views of them."""
    old = {path: follow(layer, path) for path in new}
    held = [*attributes(layer).values(), *old.values()]
    # What `deepcopy` finds in its memo, under the id of an original, it takes as the copy.
    memo = {id(value): value for value in held if inspect.ismodule(value)}
    dtype = complex if complex_step.get() else float
    memo |= _widened_together([a for a in held if type(a) is np.ndarray and is_float(a)], dtype)
    for path, value in new.items():
        if id(old[path]) in memo and old[path].shape == value.shape:
            memo[id(old[path])][...] = value
        elif not np.isscalar(old[path]):
            memo[id(old[path])] = value
    twin = copy.deepcopy(layer, memo)
    for path, value in new.items():  # numbers, and the attributes of a class, are not copied
        follow(twin, path, memo.get(id(old[path]), value))
    return twin


def _widened_together(arrays: list[np.ndarray], dtype: Any) -> dict[int, Any]:
    """Copies of the arrays, by id, in at least this dtype. They share memory as the arrays do."""
    copies, buffers = {}, {}
    for array in arrays:
        base = array.base if getattr(array.base, "dtype", None) is array.dtype else array
        wide = np.promote_types(array.dtype, dtype)
        if isinstance(base, np.ndarray) and base.flags.forc:
            if id(base) not in buffers:
                buffers[id(base)] = base.ravel("K").astype(wide)
            ratio = wide.itemsize // array.itemsize
            start = (array.ctypes.data - base.ctypes.data) * ratio
            strides = [stride * ratio for stride in array.strides]
            copies[id(array)] = np.ndarray(array.shape, wide, buffers[id(base)], start, strides)
        else:
            copies[id(array)] = array.astype(wide)
    return copies
