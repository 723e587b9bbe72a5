"""Making a model that the user built equal to one read from a file."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from ..autograd import Tensor
from ..autograd.trees import members
from ..nn import Module
from ..recurrent import Cell
from . import holders
from .archive import MAX_DEPTH
from .description import Unsaved, UsersModule, attributes_of, in_library, label, settable
from .state import is_helper, is_weight

_ABSENT = object()


class LoadInto:
    """Walks a saved model and the user's side by side. Nothing changes until `apply`.

    Modules and parameters must correspond, and are updated in place. Plain data is replaced.

    Attributes:
        problems: Each place where the two are not built alike.
    """

    def __init__(self) -> None:
        self.problems: list[str] = []
        # From saved to own and from own to saved, so that a tie on one side must be on the other.
        self._partner: dict[int, Any] = {}
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._attributes: list[tuple[Module, str, Any]] = []
        self._refills: list[Callable[[], Any]] = []

    def match(self, saved: Any, own: Any, place: str) -> Any:
        """The value that the user's model is to hold at `place`, where it now holds `own`.

        That is `own` if `apply` will update it in place, or if the file could not hold it.
        Otherwise it is `saved`, in the user's type of container.
        """
        theirs, ours = dict(members(saved)), dict(members(own))
        if len(theirs) == len(ours) and all(map(_stands_for, theirs, ours)):
            theirs = dict(zip(ours, theirs.values(), strict=True))
        if _is_module_or_weight(saved) or _is_module_or_weight(own):
            self._pair(saved, own, place)
        elif isinstance(saved, Unsaved):
            if saved.is_callable and own is not _ABSENT and not callable(own):
                self._mismatch(saved, own, place)
            elif saved.state is not None and is_helper(own):
                self._refills.append(partial(own.load_state_dict, saved.state))
            elif saved.state is not None:
                self.problems.append(f"{place}: the file has a state_dict that yours cannot take")
        elif holders.can_refill(own, saved):
            self._refills.append(partial(holders.refill, own, holders.state_of(saved)))
        elif ours and theirs.keys() == ours.keys():
            matched = {key: self.match(theirs[key], ours[key], f"{place}.{key}") for key in theirs}
            return container_like(own, matched)
        elif _holds_module_or_weight([saved, own]):
            self._mismatch(saved, own, place)
        elif _is_fully_saved(saved):
            are_dicts = isinstance(own, dict) and type(saved) is dict
            return container_like(own, theirs) if are_dicts else saved
        elif isinstance(own, dict) and isinstance(saved, dict):  # only some entries were saved
            keys = filter(_is_fully_saved, theirs)
            new = {k: self.match(theirs[k], ours.get(k, _ABSENT), f"{place}.{k}") for k in keys}
            return container_like(own, ours | {k: v for k, v in new.items() if v is not _ABSENT})
        return own

    def _pair(self, saved: Any, own: Any, place: str) -> None:
        if not _alike(saved, own):
            self._mismatch(saved, own, place)
        elif id(saved) in self._partner or id(own) in self._partner:
            if self._partner.get(id(saved)) is not own:
                self.problems.append(f"{place}: is another one, or tied otherwise, in the file")
        else:
            self._partner |= {id(saved): own, id(own): saved}
            if isinstance(saved, Tensor):
                self._tensors.append((saved, own))
                return
            theirs, ours = attributes_of(saved), attributes_of(own)
            if isinstance(own, Cell) and theirs.get("state_sizes") != ours.get("state_sizes"):
                self.problems.append(f"{place}: its state has other sizes in the file")
            for name in vars(saved) | vars(own):
                pair = theirs.get(name, _ABSENT), ours.get(name, _ABSENT)
                new = self.match(*pair, f"{place}.{name}")
                if new is not _ABSENT and settable(type(own), name):
                    self._attributes.append((own, name, new))

    def _mismatch(self, saved: Any, own: Any, place: str) -> None:
        self.problems.append(
            f"{place}: the file has {_in_words(saved)}, but yours has {_in_words(own)}"
        )

    def counterpart(self, saved: Tensor) -> Any:
        """The tensor that `saved` is loaded into: itself, unless it was matched."""
        return self._partner.get(id(saved), saved)

    def apply(self) -> None:
        """Make the changes. Helpers come first, since only they can refuse."""
        for refill in self._refills:
            refill()
        for saved, own in self._tensors:
            own.data, own.requires_grad, own.grad = saved.data, saved.requires_grad, None
        for module, name, value in self._attributes:
            vars(module)[name] = value


def _is_module_or_weight(value: Any) -> bool:
    return isinstance(value, Module) or is_weight(value)


def _is_fully_saved(saved: Any) -> bool:
    if isinstance(saved, list | tuple | dict):
        return all(
            _is_fully_saved(key) and _is_fully_saved(member) for key, member in members(saved)
        )
    return not isinstance(saved, Unsaved)


def _holds_module_or_weight(value: Any, depth: int = 0) -> bool:
    held = members(value) if depth <= MAX_DEPTH else ()
    return _is_module_or_weight(value) or any(
        _holds_module_or_weight(member, depth + 1) for _, member in held
    )


def _stands_for(saved: Any, own: Any) -> bool:
    """Whether two dict keys correspond. Of a key that is an object, a file has only the label."""
    if isinstance(saved, tuple) and isinstance(own, tuple):
        return len(saved) == len(own) and all(map(_stands_for, saved, own))
    if isinstance(saved, Unsaved):
        return saved.name == label(own)
    if _is_module_or_weight(saved) or _is_module_or_weight(own):
        return _alike(saved, own)
    return bool(saved == own)


def _alike(saved: Any, own: Any) -> bool:
    if isinstance(saved, Tensor):
        return isinstance(own, type(saved)) and own.shape == saved.shape
    if isinstance(saved, UsersModule):  # users may rename their classes
        return isinstance(own, Module) and not in_library(type(own))
    return isinstance(saved, Module) and type(own) is type(saved)


def container_like(own: Any, items: dict[Any, Any]) -> Any:
    """A container of the user's type, such as a named tuple or a `defaultdict`, with `items`."""
    if not isinstance(own, dict):
        return getattr(own, "_make", type(own))(items.values())
    new = copy.copy(own)
    new.clear()
    new.update(items)
    return new


def _in_words(value: Any) -> str:
    if value is _ABSENT:
        return "nothing"
    if isinstance(value, Tensor):
        return f"a {type(value).__name__} of shape {value.shape}"
    if isinstance(value, Unsaved | UsersModule):
        return f"a {value.name if isinstance(value, Unsaved) else 'module'} of your own"
    if isinstance(value, list | tuple | dict):
        return f"the keys {list(value)}" if isinstance(value, dict) else f"{len(value)} entries"
    return f"a {type(value).__name__}" if isinstance(value, Module) else f"{value!r:.40}"
