"""Reading state dicts that are nested, have prefixes, or hold the factors of `weight_norm`."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...autograd import data_of


def as_array(value: Any) -> np.ndarray:
    """The values of a PyTorch tensor, on any device, or of anything like an array."""
    if hasattr(value, "cpu"):
        narrow = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16
        value = (value.float() if narrow else value).detach().cpu().numpy()
    return np.asarray(data_of(value))


def selected(state: Any, prefix: str, signs: Collection[str]) -> dict[str, np.ndarray]:
    """The arrays of the one module at or below `prefix`. Any key in `signs` marks a module."""
    readers = _readers(state)
    names = [f".{plain_name(key)}" for key in readers]
    every = {name[1 : -len(s)] for name in names for s in signs if name.endswith(f".{s}")}
    below = f"{prefix}." if prefix else ""
    starts = sorted(start for start in every if start.startswith(below))
    if not starts:
        found = sorted(start[:-1] for start in every)
        raise ValueError(
            f"the state dict has no known module under the prefix {prefix!r}. "
            + (f"Its modules are {found}." if found else f"Its keys are {list(readers)[:20]}.")
        )
    start, keys = min(starts, key=len), [key for key in readers if key.startswith(below)]
    if others := [key for key in keys if not key.startswith(start)]:
        raise ValueError(
            f"the state dict holds more than one module: {others[0]!r} is not part of "
            f"{start[:-1]!r}. Take one at a time, with prefix= one of "
            f"{[start[:-1] for start in starts]}."
        )
    return {key.removeprefix(start): as_array(readers[key]()) for key in keys}


def _readers(state: Any, prefix: str = "") -> dict[str, Callable[[], Any]]:
    """For each dotted name, a function that reads its value: most of a file may not be needed."""
    read = getattr(state, "get_tensor", None) or state.__getitem__  # an open safetensors file
    found: dict[str, Callable[[], Any]] = {}
    for key in state.keys():  # noqa: SIM118  (a safetensors file has keys but no __iter__)
        if isinstance(state, dict) and isinstance(state[key], Mapping):
            found |= _readers(state[key], f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = partial(read, key)
    return found


def plain_name(key: str) -> str:
    """The name of the weight, if `key` is a factor from either version of `weight_norm`."""
    return re.sub(r"parametrizations\.(\w+)\.original[01]$|(weight\w*)_[gv]$", r"\1\2", key)


def folded(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`arrays`, with `g * v / norm(v)` in place of each pair of factors from `weight_norm`."""
    result = dict(arrays)
    for key, g in arrays.items():
        name, other = plain_name(key), key[:-1] + ("v" if key.endswith("g") else "1")
        if name in result or other == key or other not in arrays:
            continue
        v = arrays[other].astype(np.promote_types(g.dtype, np.float32))
        axes = tuple(axis for axis in range(v.ndim) if g.shape[axis : axis + 1] in ((), (1,)))
        norm = np.sqrt(np.square(v).sum(axes, keepdims=g.ndim > 0))
        if norm.shape == g.shape:
            result[name] = v * (g / norm)
            del result[key], result[other]
    return result
