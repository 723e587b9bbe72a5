"""Traces a function, and writes the program: a test that a call fits, and then the logged calls."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from ..autograd import Tensor, needs_grad
from ..autograd.gradients import is_concrete, read_only
from ..autograd.modes import grad_enabled, jit_trace, switched
from ..autograd.operation import snapshot
from ..autograd.tensor import wrap
from ..autograd.transforms.higher_order import gradients, variable
from ..autograd.trees import CONTAINERS, leaves, map_leaves, members, rebuild
from ..loop.traced.checks import repeated_if_disturbed, shared_generators
from ..seeding import using
from ..trace import CellRuleError, CompileError
from .draws import Logging
from .native import is_silent, with_chains
from .source import Code, Source, needed, numbers_in
from .tape import TapeTrace
from .trace import Call, Listed, Name, Traced, refuse, watching
from .watch import hooks_in_place

#: Takes the `_Jitted`, a call's arguments and keywords, and a list for its random numbers.
Program: TypeAlias = Callable[[Any, Any, dict[str, Any], list[Any]], Any]

#: What a program returns for a call that is not like the one that was traced.
NO_MATCH = object()


@repeated_if_disturbed
def traced(
    function: Any, args: Any, kwargs: dict[str, Any], draws: list[Any], is_guarded: bool
) -> Program:
    """The program for calls like this one."""
    writer, before = _Writer(TapeTrace(draws, is_guarded)), shared_generators()
    try:
        writer.run(function, args, kwargs)
        if shared_generators() != before:
            refuse(
                "draws from np.random or random. Pass those numbers in, or use nnrnn's generator"
            )
    except (CellRuleError, CompileError) as error:
        name = getattr(function, "__name__", type(function).__name__)
        raise CompileError(f"jit cannot trace {name}: {error}") from error
    return writer.program()


class _Writer:
    """Writes the lines that match a call while it makes the tracers for its arguments."""

    def __init__(self, trace: TapeTrace) -> None:
        self.trace, self.source, self.generator = trace, Source(), Logging(trace)
        self.inputs: list[int] = []  # the names of the arrays that a call brings
        self.sources: list[tuple[Tensor, str]] = []  # the tensors that need a gradient
        self.recorded: list[Tensor] = []  # the results that need one
        self._require(f"{self.source.constant(grad_enabled.get)}() is {grad_enabled.get()}")

    def _require(self, test: str) -> None:
        self.source.lines.append(f"if not ({test}): return {self.source.constant(NO_MATCH)}")

    def _array(self, tracer: Traced, expression: str) -> Traced:
        """Read an array or a number, which must be like the one that `tracer` stands for."""
        name, example, constant = f"v{tracer.name.number}", tracer.example, self.source.constant
        test = f"type({name} := {expression}) is {constant(type(example))}"
        if isinstance(example, np.ndarray):
            test += f" and {name}.shape == {example.shape}"
            test += f" and {name}.dtype == {constant(example.dtype)}"
            self.inputs.append(tracer.name.number)
        self._require(test)
        return tracer

    def _tensor(self, tensor: Tensor, tracer: Traced, expression: str) -> None:
        self._require(f"{expression}.requires_grad == {bool(tensor.requires_grad)}")
        self._array(tracer, f"{expression}.data")
        if needs_grad(tensor):
            self.sources.append((tensor, expression))

    def _argument(self, value: Any, name: str) -> tuple[Any, Any]:
        """What the function gets for an argument, and how to spell that argument as it was."""
        trace, constant = self.trace, self.source.constant
        if isinstance(value, Tensor):
            self._require(f"isinstance({name}, {constant(Tensor)})")
            tracer = trace.new(value.data)
            tensor = variable(tracer) if value.requires_grad else wrap(tracer)
            self._tensor(tensor, tracer, name)
            return tensor, Code(name)
        is_plain = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
        if hasattr(type(value), "__array__") and not is_plain:
            refuse(f"takes a {type(value).__name__}, which is no plain array. Use np.asarray on it")
        if is_concrete(value) and not isinstance(value, int):
            tracer = self._array(trace.new(value), name)
            return tracer, tracer.name
        if (array := _listed_numbers(value)) is not None:
            tracer = Listed(trace, trace.new(array).name, array)
            return self._array(tracer, f"{constant(_listed_numbers)}({name})"), tracer.name
        if not isinstance(value, CONTAINERS):
            if not (callable(value) or value is None or _is_a_value(value)):
                refuse(f"takes a {type(value).__name__}, which could change unseen between calls")
            self._require(
                f"type({name}) is {constant(type(value))} and {name} == {constant(value)}"
            )
            return value, Code(name)
        keys = [key for key, _ in members(value)]
        same = (
            f"[*{name}] == {constant(keys)}"
            if isinstance(value, dict)
            else f"len({name}) == {len(keys)}"
        )
        self._require(
            f"type({name}) is {constant(type(value))} and {same if keys else f'not {name}'}"
        )
        given, spelled = {}, {}
        for number, (key, member) in enumerate(members(value)):
            self.source.lines.append(f"{name}_{number} = {name}[{constant(key)}]")
            given[key], spelled[key] = self._argument(member, f"{name}_{number}")
        return rebuild(value, given), rebuild(value, spelled)

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Trace the function and, if any result needs a gradient, its backward pass."""
        trace = self.trace
        (args, spelled_args), (kwargs, spelled_kwargs) = map(
            self._argument, (args, kwargs), ("args", "kwargs")
        )
        self.spelled_call = spelled_args, spelled_kwargs, Code("draws")
        with (
            hooks_in_place(),
            switched(jit_trace, trace),
            switched(watching, trace),
            using(self.generator),
        ):
            result = function(*args, **kwargs)
            self.result = map_leaves(self._result, result)
            self.results = [trace.name_of(y.data) for y in self.recorded]
            for tensor, tracer in list(trace.outside.values()):
                self._tensor(tensor, tracer, self.source.constant(tensor))
            self.forward_calls, self.upstream, self.grads = len(trace.calls), [], []
            if self.recorded:
                seeds = [(y, trace.new(np.ones(y.shape, y.dtype))) for y in self.recorded]
                grads = gradients(seeds, [tensor for tensor, _ in self.sources], False, False)
                self.upstream = [seed.name for _, seed in seeds]
                self.grads = map_leaves(trace.name_of, grads)
        for module, mode in trace.modes.values():
            self._require(f"{self.source.constant(module)}.training is {mode}")
            for key, rate in vars(module).items():
                if type(rate) is float and not math.isnan(rate):
                    owner, name, value = map(self.source.constant, (vars(module), key, rate))
                    self._require(f"{owner}.get({name}) == {value}")
        self.source.lines.append(f"v{self.generator.draws.name.number} = draws")

    def _result(self, value: Any) -> Any:
        """One leaf of the function's result, as a name of the log or as code."""
        if needs_grad(value):
            self.recorded.append(value)
            return Code(f"tensors[{len(self.recorded) - 1}]")
        if isinstance(value, Tensor):
            return self.trace.call_whole(_constant_tensor, (value,), {}, is_kept=False).name
        if isinstance(value, np.ndarray) or (
            isinstance(value, Traced) and value.name.constant is not None
        ):
            value = self.trace.call_whole(copy.copy, (value,), {}, is_kept=False)
        if not (isinstance(value, Traced) or (callable(value) is False and _is_a_value(value))):
            refuse(
                f"returns a {type(value).__name__}. Return arrays and tensors, in tuples or dicts"
            )
        return self.trace.name_of(value)

    def program(self) -> Program:
        """The lines that match a call, followed by the calls that its results need."""
        source, calls = self.source, self.trace.calls
        made = {call.result for call in calls[: self.forward_calls]}
        backward, saved = self._needed(calls[self.forward_calls :], numbers_in(self.grads))
        ends = [self.result, self.results]
        forward, _ = self._needed(calls[: self.forward_calls], numbers_in(ends) | (saved & made))
        if self.recorded:  # the backward pass reads the arrays later, when they may have changed
            source.lines += [f"v{n} = {source.constant(snapshot)}(v{n})" for n in self.inputs]
        source.add_calls(forward, later=saved | numbers_in(ends))
        if self.recorded:
            source.lines.append(f"def backward({', '.join(map(source.spelled, self.upstream))}):")
            source.add_calls(backward, numbers_in(self.grads), indent="    ")
            source.lines.append(f"    return {source.spelled(self.grads)}")
            node = [Code(name) for _, name in self.sources], self.results, Code("backward")
            arguments = ", ".join(map(source.spelled, (*node, self.spelled_call)))
            source.lines.append(f"tensors = owner.as_node({arguments})")
        source.lines.append(f"return {source.spelled(self.result)}")
        function: Program = source.function("owner, args, kwargs, draws")
        return function if all(map(is_silent, forward)) else np.errstate(all="ignore")(function)

    def _needed(self, calls: list[Call], later: set[int]) -> tuple[list[Call], set[int]]:
        calls = with_chains(self.trace, needed(calls, map(Name, later))[0], later)
        return needed(calls, map(Name, later))


def _listed_numbers(value: Any) -> np.ndarray | None:
    """A list of numbers, such as `lengths`, as an array. For anything else it is None."""
    numbers = leaves(value) if type(value) is list else []
    is_numbers = numbers and all(np.isscalar(a) and is_concrete(a) for a in numbers)
    return np.asarray(value) if is_numbers else None


def _is_a_value(value: Any) -> bool:
    """Whether objects of this type are hashed by what they hold, and so never change."""
    return isinstance(value, Hashable) and type(value).__hash__ is not object.__hash__


def _constant_tensor(array: Any) -> Tensor:
    return wrap(read_only(np.asarray(array)))
