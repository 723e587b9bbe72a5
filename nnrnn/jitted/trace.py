"""The log of the calls that a function makes, and the tracer that writes it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..autograd import data_of
from ..autograd.gradients import is_concrete, read_only
from ..autograd.modes import jit_trace
from ..autograd.trees import CONTAINERS, leaves, map_leaves, members, rebuild, structure
from ..seeding import generator, using
from ..trace import CompileError
from ..trace.tracer import Tracer
from ..trace.unbatched import Recipe, has_fixed_shape
from .shortcuts import reshape, shortcut

#: The trace that hears of each tensor and mode that is read. Unlike `jit_trace`, it stays set while
#: a step is traced, so that a step cannot take a tensor from outside for a constant.
watching: ContextVar[Any] = ContextVar("watching", default=None)
LARGE = 4096  # elements; a larger array is freed as soon as it has been read


@dataclass(frozen=True, eq=False)
class Name:
    """A value of the log. Those with a `constant` are known without running anything."""

    number: int
    constant: Any = None


class Call(NamedTuple):
    """One line of the log, `result = function(*args, **kwargs)`, with names among its arguments.

    Attributes:
        is_kept: Whether it must run even if nothing reads its result, as a check must.
        form: The shapes that its result must still have, if they may depend on values.
    """

    result: int
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_large: bool = False
    is_kept: bool = False
    form: Hashable = None


class Form(NamedTuple):
    """What a value of the log was like in the call that was traced."""

    shape: tuple[int, ...]
    dtype: np.dtype
    size: int
    is_numpy: bool
    is_scalar: bool  # a NumPy scalar, and not an array with no axes
    is_contiguous: bool


def form_of(result: Any) -> Hashable:
    """How a result is nested, and the shape and dtype of each array in it."""
    kinds = [(getattr(a, "shape", None), getattr(a, "dtype", type(a))) for a in leaves(result)]
    return structure(result), *kinds


def refuse(what: str) -> NoReturn:
    """Raise for something that cannot be traced. `jit` puts the function's name in front."""
    raise CompileError(what)


def _with_operators(kind: Any) -> Any:
    """Log Python's own operators, under which a Python number stays one, and widens no array."""
    for word in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
        function = getattr(operator, word)
        setattr(kind, f"__{word}__", lambda a, b, f=function: a._dispatch(f, (a, b), {}))
        setattr(kind, f"__r{word}__", lambda a, b, f=function: a._dispatch(f, (b, a), {}))
        setattr(kind, f"__i{word}__", lambda a, b, f=function: a._in_place(f, b))
    kind.__neg__ = lambda a: a._dispatch(operator.neg, (a,), {})
    return kind


@_with_operators
class Traced(Tracer):
    """Stands in for an array, a number or any other result of a logged call.

    Attributes:
        example: Its value in the call that is being traced.
    """

    priority = 9

    def __init__(self, trace: Trace, name: Name, example: Any) -> None:
        self.trace, self.name, self.example = trace, name, example
        like = np.asarray(example if is_concrete(example) else None)
        self.shape, self.dtype = like.shape, like.dtype
        self.is_python_number = type(example) in (int, float, complex)

    def as_array(self) -> Traced:
        """The same value as an ndarray, if it is a scalar."""
        is_array = isinstance(self.example, np.ndarray)
        return self if is_array else self.call(np.asarray, (self,), {})

    def astype(self, dtype: Any, **options: Any) -> Any:
        if options.get("copy", True) and self.dtype == dtype and not self.is_python_number:
            return self.copy()
        return Tracer.astype(self.as_array() if self.is_python_number else self, dtype)

    def __getitem__(self, index: Any) -> Any:
        return Tracer.__getitem__(self.as_array() if self.is_python_number else self, index)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.trace.call(function, args, kwargs)

    def _in_place(self, function: Any, other: Any) -> Any:
        if isinstance(self.example, np.ndarray) and self.shape:
            refuse("writes into an array. Write x = x + y, not x += y, or use nnrnn.at")
        return function(self, other)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(
            "converts a traced value to a plain array, as np.array, np.asarray and most of SciPy "
            "do. Use nnrnn.array to join values, or wrap the call in an @nnrnn.op, which runs whole"
        )


class Listed(Traced):
    """Stands in for a list of numbers. It is an array, so it refuses a list's `+` and `*`."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Listed(part.trace, part.name, part.example) if part.shape else part

    def _dispatch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_python = all(isinstance(value, (Listed, list, int)) for value in args)
        if function in (operator.add, operator.mul) and is_python:
            refuse("joins or repeats a list of numbers that it was given. Pass a tuple instead")
        return super()._dispatch(function, args, kwargs)


class Trace:
    """The log of one run of a function.

    Attributes:
        calls: The calls, in order.
        draws: What the library's generator has given, so that a second run can be given the same.
    """

    def __init__(self, draws: list[Any]) -> None:
        self.calls: list[Call] = []
        self.draws, self._generator = draws, generator()
        self.made_by: dict[int, Recipe] = {}  # the call that gave each name
        self.forms: dict[int, Form] = {}
        self._known: dict[Hashable, Any] = {}
        self._count = 0

    def new(self, example: Any, is_constant: bool = False) -> Traced:
        """A tracer with a name of its own."""
        self._count += 1
        if is_constant and isinstance(example, np.ndarray):
            is_even = (
                example.size > 1 and example.tobytes() == example.flat[0].tobytes() * example.size
            )
            once = np.array(example.flat[0] if is_even else example)
            example = np.broadcast_to(once, example.shape) if is_even else read_only(once)
        is_scalar = isinstance(example, np.generic)
        like = np.asarray(
            example if (is_numpy := is_scalar or isinstance(example, np.ndarray)) else 0
        )
        self.forms[self._count] = Form(
            like.shape, like.dtype, like.size, is_numpy, is_scalar, like.flags.c_contiguous
        )
        return Traced(self, Name(self._count, example if is_constant else None), example)

    def name_of(self, value: Any) -> Any:
        """How the log refers to an argument. An array is copied, and counts as a constant."""
        if isinstance(value, Traced):
            if value.trace is not self or jit_trace.get() is not self:
                refuse(
                    "has a step or an op that reads a traced value from outside, such as an "
                    "argument or a tensor. Pass that value to it, as in scan's weights"
                )
            return value.name
        if isinstance(value, np.ndarray):
            key = value.shape, value.dtype, value.tobytes()
            if key not in self._known:
                self._known[key] = self.new(value, is_constant=True)
            return self._known[key].name
        return value

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], is_fixed: bool = False) -> Any:
        """Log a NumPy call, unless it has been made before or its result is a constant.

        With `is_fixed`, the caller vouches that the shape of that result will not change.
        """
        if (quicker := shortcut(self, function, args, kwargs)) is not None:
            return quicker
        names = [self.name_of(value) for value in leaves((args, kwargs))]
        if function in (np.zeros_like, np.ones_like) or not any(map(_varies, names)):
            result = self._evaluate(function, args, kwargs)
            return map_leaves(lambda part: self.new(part, is_constant=True), result)
        key = function, structure((args, kwargs)), *map(_identity, names)
        if key not in self._known:
            recipe = Recipe(function, args, kwargs)
            is_fixed = is_fixed or function in _FIXED_SHAPE or has_fixed_shape(recipe)
            if function is operator.pow and all(type(example_of(a)) in (int, float) for a in args):
                is_fixed = False  # in Python, the root of a negative number is complex
            self._known[key] = self.call_whole(function, args, kwargs, False, not is_fixed)
            if isinstance(self._known[key], Traced):
                self.made_by[self._known[key].name.number] = recipe
        return map_leaves(lambda part: Traced(self, part.name, part.example), self._known[key])

    def call_whole(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        is_kept: bool = True,
        may_vary: bool = False,
    ) -> Any:
        """Log a call of any function of arrays, which will run on the real arrays every time.

        Args:
            function: The function. Tensors among its arguments become their data.
            args: Its arguments.
            kwargs: Its keyword arguments.
            is_kept: Whether it must run even if nothing reads its result.
            may_vary: Whether the shapes of its result may depend on the values of its arguments.
        """
        args, kwargs = map_leaves(data_of, (args, kwargs))
        names, keywords = map_leaves(self.name_of, (args, kwargs))
        result = self._evaluate(function, args, kwargs)
        whole, is_large = self.new(result), any(np.size(a) > LARGE for a in _arrays_in(result))
        form = form_of(result) if may_vary else None
        self.calls.append(
            Call(whole.name.number, function, names, keywords, is_large, is_kept, form)
        )
        return self._taken_apart(whole)

    def _taken_apart(self, whole: Traced) -> Any:
        if not isinstance(whole.example, CONTAINERS):
            return None if whole.example is None else whole
        parts = {}
        for key, example in members(whole.example):
            part, is_large = self.new(example), any(a.size > LARGE for a in _arrays_in(example))
            self.calls.append(
                Call(part.name.number, operator.getitem, (whole.name, key), {}, is_large)
            )
            self.made_by[part.name.number] = Recipe(operator.getitem, (whole, key), {})
            parts[key] = self._taken_apart(part)
        return rebuild(whole.example, parts)

    def _evaluate(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves(example_of, (args, kwargs))
        with self.paused(), np.errstate(all="ignore"):
            return function(*args, **kwargs)

    @contextmanager
    def paused(self, is_watching: bool = False) -> Iterator[None]:
        """Run code on real arrays inside a `with` block, and log none of it."""
        tokens = jit_trace.set(None), watching.set(self if is_watching else None)
        try:
            with using(self._generator):
                yield
        finally:
            jit_trace.reset(tokens[0])
            watching.reset(tokens[1])


# Besides those that `has_fixed_shape` knows, no value can change the shape of what these give.
_FIXED_SHAPE = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.matmul),
    *(
        operator.neg,
        reshape,
        np.add.reduce,
        np.argmax,
        np.any,
        np.all,
        np.dot,
        np.clip,
        np.asarray,
        np.ascontiguousarray,
    ),
}


def example_of(value: Any) -> Any:
    """The real value behind a tracer; anything else as it is."""
    return value.example if isinstance(value, Traced) else value


def _arrays_in(tree: Any) -> list[np.ndarray]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, np.ndarray)]


def _varies(name: Any) -> bool:
    return isinstance(name, Name) and name.constant is None


def _identity(name: Any) -> Any:
    return name.number if isinstance(name, Name) else (type(name), repr(name))
