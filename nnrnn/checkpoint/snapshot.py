"""A copy of a model's state in memory, which can be put back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..autograd import Tensor, data_of
from ..autograd.trees import CONTAINERS, members
from ..nn import Module, Parameter
from . import holders
from .load_into import LoadInto, container_like
from .state import contents_of, is_helper, is_plain, is_weight, named_members


class Snapshot:
    """The state of `model` as it is now. `state.py` says what that includes.

    Attributes:
        values: A copy of each part of the state, by dotted name.
    """

    def __init__(self, model: Module) -> None:
        self.model, contents = model, contents_of(model)
        values = {name: parameter.data for name, parameter in model.named_parameters()}
        for name, value in contents.items():
            if is_helper(value):
                values[name] = value.state_dict()
            elif is_plain(value):
                values[name] = value
            elif is_weight(value) and not isinstance(value, Parameter):
                values[name] = value.data
        self.values: dict[str, Any] = copy.deepcopy(values)
        self._names = set(contents)

    def restore(self) -> list[str]:
        """Give the model this state again, and remove plain data that it has gained since.

        Returns:
            The names of the values for which the model has no place.
        """
        left, loader = copy.deepcopy(self.values), LoadInto()
        for name, parameter in self.model.named_parameters():
            parameter.data[...] = left.pop(name, parameter.data)
        for name, module in self.model.named_modules():
            restored = self._restored_members(module, name, left, loader)
            for key, _, _ in list(named_members(module, name)):
                if key not in restored:
                    del vars(module)[key]
            vars(module).update(restored)
        loader.apply()
        return list(left)

    def _restored_members(
        self, owner: Any, name: str, left: dict[str, Any], loader: LoadInto
    ) -> dict[Any, Any]:
        """What a module or container is to hold, by key. Values are taken out of `left`."""
        restored = {}
        has_keys = isinstance(owner, Module | dict)
        for key, place, member in named_members(owner, name):
            if has_keys and place not in self._names and place not in left and is_plain(member):
                continue
            restored[key] = member
            if place in left and is_helper(member):
                member.load_state_dict(left.pop(place))
            elif place in left and is_weight(member):
                member.data[...] = left.pop(place)
            elif place in left:
                saved = left.pop(place)
                if not equal(saved, member):  # an unchanged object stays, as others may share it
                    restored[key] = loader.match(saved, member, place)
            elif isinstance(member, CONTAINERS):
                own = dict(members(member))
                inner = self._restored_members(member, place, left, loader)
                if inner.keys() != own.keys() or any(inner[k] is not own[k] for k in own):
                    restored[key] = container_like(member, inner)
        for place in list(left) if has_keys else ():  # entries that the model has lost since
            parent, dot, key = place.rpartition(".")
            if dot and parent == name and key.isidentifier():
                restored[key] = left.pop(place)
        return restored

    @contextmanager
    def held(self) -> Iterator[None]:
        """Let the model hold this state in a `with` block, and then its very own objects again."""
        now = Snapshot(self.model)
        attributes = [(vars(m), dict(vars(m))) for _, m in self.model.named_modules()]
        try:
            self.restore()
            yield
        finally:
            now.restore()
            for own, before in attributes:
                own.update(before)


def equal(a: Any, b: Any) -> bool:
    """Whether two pieces of plain data have the same values. NaN equals NaN."""
    a, b = (holders.state_of(part) if holders.is_holder(part) else part for part in (a, b))
    if isinstance(a, CONTAINERS) and isinstance(b, CONTAINERS):
        a, b = dict(members(a)), dict(members(b))
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    if not all(is_plain(part) and not isinstance(part, CONTAINERS) for part in (a, b)):
        return False
    if isinstance(a, Tensor) != isinstance(b, Tensor):
        return False
    a, b = np.asarray(data_of(a)), np.asarray(data_of(b))
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc" and b.dtype.kind in "fc")
