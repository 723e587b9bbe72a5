"""Trees: values nested in tuples, lists and dicts, such as a state or the weights of a model.

`members` and `rebuild` say what a tree is made of. Everything else here is written with those two.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Self


class Branch:
    """An object whose attributes `walk` and `bind` look into. `Module` is one."""

    def with_members(self, contents: dict[str, Any]) -> Self:
        """An object of the same class that has these attributes. `__init__` does not run."""
        twin = object.__new__(type(self))
        vars(twin).update(contents)
        return twin


CONTAINERS = (tuple, list, dict)
_BRANCHES = (Branch, *CONTAINERS)


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """The `(key, member)` pairs of a module, dict, list or tuple. Anything else has none."""
    if isinstance(value, Branch):
        return vars(value).items()
    if isinstance(value, dict):
        return value.items()
    # Here and below, a slice is read, since a layer's state refuses to be iterated.
    return enumerate(value[:]) if isinstance(value, CONTAINERS) else ()


def rebuild(value: Any, contents: dict[Any, Any]) -> Any:
    """A module, dict, list or tuple of the same type as `value`, with these members."""
    if isinstance(value, Branch):
        return value.with_members(contents)
    if isinstance(value, dict):
        twin = {} if type(value) is dict else copy.copy(value)
        twin.update(contents)
        return twin
    return getattr(value, "_make", type(value))(contents.values())  # a named tuple has `_make`


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested tuples, lists and dicts, with a name such as `state[0]['h']`.

    None counts as an empty tree, and a module as one value.
    """
    if isinstance(tree, CONTAINERS):
        for key, member in members(tree):
            yield from named_leaves(member, f"{name}[{key!r}]")
    elif tree is not None:
        yield name, tree


def leaves(tree: Any) -> list[Any]:
    """The values of `named_leaves`, in the same order."""
    if not isinstance(tree, CONTAINERS):
        return [] if tree is None else [tree]
    found = []
    for member in tree.values() if isinstance(tree, dict) else tree[:]:
        found += leaves(member)
    return found


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree like `tree`, of `function` applied to each leaf and to its partners in `others`.

    Dicts are matched by key, and tuples and lists by position.

    Raises:
        ValueError: If one of `others` is nested differently.
    """
    for other in others:
        if _keys(other) != _keys(tree):
            raise ValueError(f"expected the form {outline(tree)}, but got {outline(other)}")
    if not isinstance(tree, CONTAINERS):
        return None if tree is None else function(tree, *others)
    mapped = {
        key: map_leaves(function, member, *(other[key] for other in others))
        for key, member in members(tree)
    }
    return rebuild(tree, mapped)


def _keys(tree: Any) -> Hashable:
    if isinstance(tree, dict):
        return frozenset(tree)
    return len(tree) if isinstance(tree, CONTAINERS) else "none" if tree is None else "leaf"


def unflatten(like: Any, values: Iterable[Any]) -> Any:
    """The inverse of `leaves`: a tree like `like` that holds `values`."""
    return _filled(like, iter(values))


def _filled(like: Any, values: Iterator[Any]) -> Any:
    if isinstance(like, CONTAINERS):
        return rebuild(like, {key: _filled(member, values) for key, member in members(like)})
    return None if like is None else next(values)


def structure(tree: Any) -> Hashable:
    """A key that two trees share if they differ in their leaves alone."""
    if not isinstance(tree, CONTAINERS):
        return tree is not None
    if isinstance(tree, dict):
        return type(tree), *tree, *map(structure, tree.values())
    return type(tree), *map(structure, tree[:])


def outline(tree: Any) -> str:
    """How `tree` is nested, for an error message: `(array, {'h': array})`."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {outline(value)}" for key, value in tree.items()) + "}"
    if isinstance(tree, tuple | list):
        return "(" + ", ".join(map(outline, tree[:])) + ("," if len(tree) == 1 else "") + ")"
    return "None" if tree is None else "array"


def walk(value: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every module, tensor and array below `value`, under every dotted name that it has."""
    above = (*above, id(value))
    for key, member in members(value):
        if hasattr(type(member), "__array_function__"):
            yield f"{prefix}{key}", member
        elif isinstance(member, _BRANCHES) and id(member) not in above:
            if isinstance(member, Branch):
                yield f"{prefix}{key}", member
            yield from walk(member, f"{prefix}{key}.", above)


def bind(owner: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """A shallow copy of `owner` in which the members with these dotted names are replaced.

    This is the one way to run a module on other parameters than its own. `owner` is not changed.
    """
    contents = {}
    for key, member in members(owner):
        name = f"{prefix}{key}"
        if isinstance(member, _BRANCHES) and any(other.startswith(f"{name}.") for other in values):
            contents[key] = bind(member, values, f"{name}.")
        else:
            contents[key] = values.get(name, member)
    return rebuild(owner, contents)
