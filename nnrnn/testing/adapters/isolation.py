"""What the user's code can read and change, and how to put it back."""

from __future__ import annotations

import dis
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from ...authorship import is_ours, package_of
from ...autograd.trees import CONTAINERS, members

Undo = list[Callable[[], Any]]
LIBRARIES = {"nnrnn", "numpy", "scipy", "torch", "jax", *sys.stdlib_module_names}


def is_module(value: Any) -> bool:
    """Whether `value` is a module of nnrnn or of PyTorch."""
    return hasattr(type(value), "named_parameters")


def _contents(value: Any) -> Any:
    """A container itself, or the attributes of any other object."""
    if inspect.ismodule(value) or isinstance(value, type):
        return ()
    return value if isinstance(value, CONTAINERS) else getattr(value, "__dict__", ())


def reachable(roots: Iterable[tuple[str, Any]], closures: bool = True) -> list[tuple[str, Any]]:
    """The named roots, and what they refer to: members, attributes, closures and globals."""
    queue, found = [(name, value, 6) for name, value in roots], {}
    for name, value, depth in queue:  # the queue grows during the loop
        if id(value) in found or np.isscalar(value):
            continue
        found[id(value)] = name, value
        # A longer container is taken for a data set, which holds no parameters.
        below = [*members(_contents(value))] if len(_contents(value)) <= 1000 else []
        methods = (getattr(type(value), key, None) for key in ("__call__", "forward", "step"))
        below += [("", method) for method in methods if package_of(method) not in LIBRARIES]
        if is_module(value):
            depth = 4
        elif isinstance(value, partial):
            below = [("", value.func), *enumerate(value.args), *value.keywords.items()]
        elif inspect.ismethod(value):
            below = [("", value.__self__), ("", value.__func__)]
        elif inspect.isfunction(value) and closures and not is_ours(value):
            name, below = "", [*_variables_read(value).items()]
            below += [("default", value.__defaults__), ("default", value.__kwdefaults__)]
        if depth:
            queue += [(f"{name}.{key}".strip("."), member, depth - 1) for key, member in below]
    return list(found.values())


def _variables_read(function: Any) -> dict[str, Any]:
    """What a function reads from outside itself, including attributes such as `models.lstm`."""
    found, instructions = {}, list(_instructions(function.__code__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            found[name] = cell.cell_contents
    for name in (step.argval for step in instructions if step.opname == "LOAD_GLOBAL"):
        found.setdefault(name, function.__globals__.get(name))
    attributes = [step.argval for step in instructions if step.opcode in dis.hasname]
    queue = [*found.items()]
    for name, holder in queue:  # the queue grows during the loop
        is_namespace = inspect.ismodule(holder) or inspect.isclass(holder)
        if is_namespace and package_of(holder) not in LIBRARIES:
            for key in attributes:
                member = inspect.getattr_static(holder, key, None)
                if not any(member is known for _, known in queue):
                    queue.append((f"{name}.{key}", member))
    return dict(queue)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def containers(found: Iterable[tuple[str, Any]]) -> list[Any]:
    """The dicts and lists among these values, and the attributes of the others."""
    return [held for _, value in found if isinstance(held := _contents(value), dict | list)]


def save_streams(values: Iterable[Any]) -> Undo:
    """How to rewind the global random streams, and the generators among these values."""
    undo: Undo = []
    for value in (random, np.random, *values):
        if isinstance(value, np.random.Generator):
            undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif value is random or type(value) is random.Random:
            undo.append(partial(value.setstate, value.getstate()))
        elif value is np.random or type(value).__name__ in ("RandomState", "Generator"):
            undo.append(partial(value.set_state, value.get_state()))  # PyTorch's too
    return undo


def save_arrays(found: list[tuple[str, Any]]) -> Undo:
    """How to restore the arrays among these values: their elements, and where they are stored."""

    def put_back(container: Any, before: Any) -> None:
        for key, member in members(before):
            if hasattr(member, "dtype") and key in dict(members(container)):
                container[key] = member

    arrays = [a for _, a in found if isinstance(a, np.ndarray) and a.flags.writeable]
    undo: Undo = [partial(np.copyto, array, array.copy()) for array in arrays]
    return undo + [partial(put_back, each, each.copy()) for each in containers(found)]


def save_members(found: list[tuple[str, Any]]) -> Undo:
    """How to restore the arrays among these values, and every member of the containers."""

    def refill(container: Any, before: Any) -> None:
        container.clear()
        getattr(container, "extend" if isinstance(container, list) else "update")(before)

    return save_arrays(found) + [partial(refill, each, each.copy()) for each in containers(found)]
