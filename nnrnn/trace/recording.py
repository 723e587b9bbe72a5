"""Tells whether code makes the same NumPy calls as it did before, by running it on stand-ins.

Nothing can predict what a step will read: it may open a file. So it is run at every call. The first
run *records* each call, and learns the shape of its result by making it on real arrays. A later run
*follows* that record: each call is one lookup, and does no arithmetic. Records that begin alike
share their beginning, so together they form a tree, and an unchanged step ends at the same leaf.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from ..autograd import Tensor, data_of, needs_grad
from ..autograd.modes import grad_enabled, in_place_of_writing
from ..autograd.numpy_api.names import written_by
from ..autograd.tensor import wrap
from ..autograd.transforms.guard import Upstream
from ..autograd.trees import CONTAINERS, map_leaves
from .errors import OVERWRITING, broken, reads_overwritten, unsupported
from .tracer import Tracer, write, writes_in_place

#: From a call to its result, and to the tree of the calls that have been seen to come next.
Tree: TypeAlias = dict[Hashable, Any]

_PLAIN = {int, bool, str, type(None), type(...), type, range}

#: NumPy reads a plain array without our knowing. If it reads one that `+=` has replaced, other
#: values in it will show. These pass any threshold from both sides, in both orders.
SPOILS: list[Callable[[np.ndarray], np.ndarray]] = [
    lambda array: array == 0,
    lambda array: 1e9 + 1e3 * np.arange(array.size).reshape(array.shape),
    lambda array: -1e9 - 1e3 * np.arange(array.size).reshape(array.shape),
]


class Interrupted(BaseException):
    """A run cannot go on. It is no `Exception`, so that it passes through a step's own handlers."""


class Run:
    """One run of a function on stand-ins. This kind follows a tree, and stops where that ends."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def call(self, name: Hashable, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of `function(*args, **kwargs)`, which `name` identifies."""
        try:
            result, self.tree = self.tree[name]
        except KeyError:
            self.tree = {}  # if the step catches this, its next call is interrupted too
            raise Interrupted from None
        return result

    def on(self, function: Callable[[], Any]) -> Any:
        """Call `function`, whose stand-ins report to this run."""
        token, writing = _run.set(self), in_place_of_writing.set(None)
        try:
            return function()
        finally:
            _run.reset(token)
            in_place_of_writing.reset(writing)


class Recording(Run):
    """A run that makes each call on real arrays, and lists it.

    Those arrays also show what is a view of what, so it can refuse to read one that `+=` replaced.

    Args:
        earlier: A recording of the same code, if this one is to see that the code repeats itself.
        spoil: Gives the values that a plain array holds once `+=` has replaced it.

    Attributes:
        calls: The name and the result of each call.
        size: Roughly the bytes that the list takes.
    """

    def __init__(self, earlier: Recording | None = None, spoil: Any = None) -> None:
        self._earlier, self._spoil = earlier, spoil
        self._overwritten: list[np.ndarray] = []
        self._spoiled: list[tuple[np.ndarray, np.ndarray]] = []
        self.calls: list[tuple[Hashable, Any]] = []
        self.size = 0
        self._made: list[tuple[Recorded, np.ndarray]] = []

    @property
    def names(self) -> tuple[Hashable, ...]:
        """What two runs have in common if they computed the same."""
        return tuple(name for name, _ in self.calls)

    def stand_in(self, value: Any) -> Any:
        """A stand-in for an array, a number or a tensor."""
        array = np.asarray(data_of(value))
        if array.dtype.kind not in "biufc":
            unsupported(f"a call that gives a {type(value).__name__}")
        made = Recorded(len(self._made), array.shape, array.dtype)
        self._made.append((made, array))
        return made.as_tensor(value.requires_grad) if isinstance(value, Tensor) else made

    def _real(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return wrap(self._real(value.data), value.requires_grad)
        if isinstance(value, np.ndarray):
            self.size += value.nbytes
        if isinstance(value, Recorded):
            if value.number >= len(self._made) or self._made[value.number][0] is not value:
                broken(
                    OVERWRITING,
                    "it reads a value that it stored during an earlier step. Put it in the state.",
                )
            value = self._made[value.number][1]
        if self._was_overwritten(value):
            reads_overwritten()
        return value

    def _was_overwritten(self, value: Any) -> bool:
        is_array = isinstance(value, np.ndarray)
        return is_array and any(np.shares_memory(value, old) for old in self._overwritten)

    def _overwrite(self, target: Any) -> None:
        """Note that nothing may read `target` from now on."""
        array = self._real(target)
        if array.ndim:  # a number is never written into
            self._overwritten.append(array)
        if array is target and self._earlier:
            if self._earlier._was_overwritten(array):  # so it outlives the step
                reads_overwritten()
            if self._spoil:
                self._spoiled.append((array, array.copy()))
                array[...] = self._spoil(array)

    def on(self, function: Callable[[], Any]) -> Any:
        try:
            return super().on(function)
        finally:
            for array, values in self._spoiled:
                array[...] = values

    def call(self, name: Hashable, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function != np.add.at and written_by(function, args, kwargs) is not None:
            writes_in_place()
        if function is overwrite:
            function = self._overwrite
        else:
            args, kwargs = map_leaves(self._real, (args, kwargs))
        result = map_leaves(self.stand_in, function(*args, **kwargs))
        self.calls.append((name, result))
        self.size += 1000
        return result

    def add_to(self, tree: Tree) -> Tree:
        """Add these calls to `tree`, and return the leaf at which they end."""
        for name, result in self.calls:
            following = tree[name][1] if name in tree else {}
            tree[name] = result, following
            tree = following
        return tree


_run: ContextVar[Run] = ContextVar("run")


def record(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Report a call to the current run, and return a stand-in for its result."""
    given: Any = (*args, kwargs) if kwargs else args
    names = tuple([a.number if type(a) in _STAND_INS else _name_of(a) for a in given])
    if None in names:  # a real tensor takes the call, and then makes it again on its data
        return NotImplemented
    if (run := _run.get(None)) is None:
        raise TypeError("a traced value has no numbers, and can be used only inside its step")
    result = run.call((function, grad_enabled.get(), names), function, args, kwargs)
    return result.copy() if type(result) is list else result


def note(*values: Any) -> None:
    """Report which values a function returned."""
    RecordedTensor.call(_nothing, values, {})


def overwrite(target: Any) -> None:
    """Report to the current run, if there is one, that `+=` has replaced this array."""
    if _run.get(None):
        record(overwrite, (target,), {})


def _nothing(*values: Any) -> None:
    pass


class Contents(NamedTuple):
    """A constant array, as part of the name of a call."""

    shape: tuple[int, ...]
    dtype: np.dtype
    data: bytes

    def __hash__(self) -> int:
        return hash((self.shape, self.data[:256]))  # comparing the rest is quicker than hashing it

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def _name_of(value: Any) -> Any:
    """What identifies an argument: equal only for those that are the same in every way.

    It is None for a real tensor, and for what contains one.
    """
    kind: Any = type(value)
    if kind in _STAND_INS:
        return value.number
    if kind is float:
        return value.hex()  # which tells -0.0 from 0.0
    if kind in _PLAIN or isinstance(value, np.dtype):
        return kind, value
    if kind is np.ndarray or kind is complex or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            return kind, Contents(array.shape, array.dtype, array.tobytes())
    if isinstance(value, (Tensor, Upstream)):
        return None
    if kind is slice:
        members: Any = value.start, value.stop, value.step
    elif isinstance(value, CONTAINERS):
        members = value.items() if isinstance(value, dict) else value
    else:
        unsupported(f"a {kind.__name__} among the arguments of a NumPy call")
    names = kind, *map(_name_of, members)
    return None if None in names else names


def _with_operators(kind: Any) -> Any:
    """Have Python's arithmetic operators report their call at once."""
    ufuncs: dict[str, Any] = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "truediv": np.divide,
    }
    for word, ufunc in (ufuncs | {"matmul": np.matmul}).items():
        setattr(kind, f"__{word}__", lambda a, b, f=ufunc: a.call(f, (a, b), {}))
        setattr(kind, f"__r{word}__", lambda a, b, f=ufunc: a.call(f, (b, a), {}))
    others = {"matmul": np.matmul, "pow": np.power, "mod": np.mod, "floordiv": np.floor_divide}
    for word, ufunc in (ufuncs | others).items():
        setattr(kind, f"__i{word}__", lambda a, b, f=ufunc: write(f, (a, b), {"out": (a,)}))
    return kind


@_with_operators
class Recorded(Tracer):
    """Stands in for an array. It is known by its `number`, which counts the values of a run."""

    call = _dispatch = staticmethod(record)

    def __init__(self, number: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.number, self.shape, self.dtype = number, shape, dtype
        self._tensors: dict[bool, RecordedTensor] = {}

    def as_tensor(self, requires_grad: bool) -> RecordedTensor:
        """What stands in for a tensor of this array."""
        if requires_grad not in self._tensors:
            self._tensors[requires_grad] = RecordedTensor(self, requires_grad)
        return self._tensors[requires_grad]

    def __getitem__(self, index: Any) -> Any:
        picked = record(operator.getitem, (self, index), {})
        return super().__getitem__(index) if picked is NotImplemented else picked

    def astype(self, dtype: Any, **options: Any) -> Any:
        is_copy = in_place_of_writing.get() and options.get("copy", True)  # only a write can tell
        return super().astype(dtype).copy() if is_copy else super().astype(dtype)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return record(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return (write if "out" in kwargs else record)(function, args, kwargs)


@_with_operators
class RecordedTensor(Tensor):
    """Stands in for a tensor, but leaves nothing on the tape.

    The backward pass of a built-in op follows from its arguments, so it need not be recorded. That
    of a user's op does not, and nor does a derivative that the step takes itself. Those interrupt
    the run, which then has to be made on a real tape, backward pass and all.
    """

    __slots__ = ("number",)

    def __init__(self, data: Recorded, requires_grad: bool) -> None:
        self.data, self.requires_grad, self.immutable = data, requires_grad, True
        self.number = ~(2 * data.number + requires_grad)

    def __getattr__(self, name: str) -> NoReturn:
        """Of a tensor's attributes, only those about the tape are missing."""
        raise Interrupted if name in Tensor.__slots__ else AttributeError(name)

    @staticmethod
    def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (result := record(function, args, kwargs)) is NotImplemented:
            return record(function, *map_leaves(_unless_taped, (args, kwargs)))
        return result

    def __getitem__(self, index: Any) -> Any:
        return self.call(operator.getitem, (self, index), {})

    def intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not op.built_in:
            raise Interrupted
        return self.call(op, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return (write if "out" in kwargs else self.call)(function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in Tracer.UNTRACED:
            return function(*map_leaves(data_of, args), **kwargs)
        return self.call(function, args, kwargs)


_STAND_INS = {Recorded, RecordedTensor}


def _unless_taped(value: Any) -> Any:
    """The data of a real tensor, if it is a constant."""
    if type(value) is RecordedTensor or not isinstance(value, Tensor | Upstream):
        return value
    if (
        isinstance(value, Upstream)
        or needs_grad(value)
        or type(value).intercept is not Tensor.intercept
    ):
        raise Interrupted
    return value.data
