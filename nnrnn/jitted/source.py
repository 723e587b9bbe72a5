"""Writes Python source. It holds only numbered names, so none of a user's text can become code."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ..autograd.trees import CONTAINERS, leaves, members, rebuild
from .shortcuts import reshape, same
from .trace import Call, Name, form_of

_SYMBOLS: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.getitem: "{}[{}]",
    reshape: "{}.reshape({})",
    same: "{}",
}


class Stale(Exception):
    """A shape that depends on values is no longer the one that was traced."""


class Source:
    """The lines of a function, and the constants that they read."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scope: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        """A name for `value`."""
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def spelled(self, value: Any) -> str:
        """An expression for a name of the log, or for a tree that holds such names."""
        if isinstance(value, Code):
            return value
        if isinstance(value, Name):
            return f"v{value.number}" if value.constant is None else self.constant(value.constant)
        is_fixed = type(value) is tuple and all(type(member) is int for member in value)
        if is_fixed or not isinstance(value, CONTAINERS):
            return self.constant(value)
        parts = {key: self.spelled(member) for key, member in members(value)}
        if isinstance(value, dict):
            pairs = (
                "{" + "".join(f"{self.constant(k)}: {part}, " for k, part in parts.items()) + "}"
            )
            if type(value) is dict:
                return pairs
            blank = rebuild(value, dict.fromkeys(parts))
            return f"{self.constant(rebuild)}({self.constant(blank)}, {pairs})"
        listed = "".join(f"{part}, " for part in parts.values())
        if type(value) in (tuple, list):
            return f"({listed})" if type(value) is tuple else f"[{listed}]"
        new = tuple.__new__ if isinstance(value, tuple) else operator.call
        return f"{self.constant(new)}({self.constant(type(value))}, ({listed}))"

    def add_calls(self, calls: Sequence[Call], later: set[int], indent: str = "") -> None:
        """Write out `calls`. A large value that is not read `later` is freed when done with."""
        large = {call.result for call in calls if call.is_large} - later
        last_use = {number: call for call in calls for number in numbers_in(call[2:4])}
        for call in calls:
            args = [self.spelled(arg) for arg in call.args]
            if call.function in _SYMBOLS:
                expression = _SYMBOLS[call.function].format(*args)
            else:
                args += [f"**{self.spelled(call.kwargs)}"] if call.kwargs else []
                callee = (
                    args.pop(0) if call.function is operator.call else self.constant(call.function)
                )
                expression = f"{callee}({', '.join(args)})"
            self.lines.append(f"{indent}v{call.result} = {expression}")
            if call.form is not None:
                differs = f"{self.constant(form_of)}(v{call.result}) != {self.constant(call.form)}"
                self.lines.append(f"{indent}if {differs}: raise {self.constant(Stale)}")
            done = [n for n in numbers_in(call[2:4]) & large if last_use[n] is call]
            self.lines += [f"{indent}del v{number}" for number in done]

    def function(self, parameters: str) -> Any:
        """The function that has these parameters and these lines."""
        exec("\n    ".join([f"def jitted({parameters}):", *self.lines]), self._scope)
        return self._scope.pop("jitted")


class Code(str):
    """An expression that is already spelled out."""


def numbers_in(tree: Any) -> set[int]:
    """The names in `tree` that have to be computed."""
    return {
        leaf.number for leaf in leaves(tree) if isinstance(leaf, Name) and leaf.constant is None
    }


def needed(calls: Sequence[Call], results: Iterable[Any]) -> tuple[list[Call], set[int]]:
    """The calls that `results` depend on or that must run anyway, and all that those read."""
    kept, read = [], numbers_in(list(results))
    for call in reversed(calls):
        if call.is_kept or call.form is not None or call.result in read:
            kept.append(call)
            read |= numbers_in(call[2:4])
    return kept[::-1], read
