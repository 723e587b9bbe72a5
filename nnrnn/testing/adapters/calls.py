"""The user's call, taken apart into named arrays and made repeatable."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from ...autograd.modes import complex_step
from ...autograd.trees import CONTAINERS, members, rebuild
from ...seeding import seeded
from ..numerics.problem import Values, same
from ..report import fail
from .isolation import is_module, reachable, save_arrays, save_members, save_streams
from .libraries import Library, libraries_for, to_numpy


def map_named(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """Map `function(name, leaf)` over a tree, with names such as `state.h` and `p[0]`."""
    if isinstance(tree, CONTAINERS) and not _holds_floats(tree):
        fields, contents = getattr(tree, "_fields", ()), {}
        for key, member in members(tree):
            label = f".{key}" if isinstance(tree, dict) else f".{fields[key]}" if fields else [key]
            contents[key] = map_named(function, member, f"{name}{label}".removeprefix("."))
        return rebuild(tree, contents)
    if (jax := sys.modules.get("jax")) and not isinstance(tree, list | np.ndarray):
        parts, form = jax.tree_util.tree_flatten_with_path(tree)  # a class registered with JAX
        if form.num_nodes > 1:
            return form.unflatten(function(name + jax.tree_util.keystr(k), v) for k, v in parts)
    return function(name, tree)


def _holds_floats(value: Any) -> bool:
    """Whether `value` is an array of floats written as nested lists."""
    return type(value) is list and any(isinstance(v, float) or _holds_floats(v) for v in value)


def by_name(tree: Any) -> dict[str, Any]:
    """Each leaf of a tree, by name."""
    found: dict[str, Any] = {}
    map_named(found.setdefault, tree)
    return found


def is_float(value: Any) -> bool:
    """Whether `value` is a number, or any library's array, that can have a gradient."""
    if isinstance(value, float | complex) or _holds_floats(value):
        return True
    dtype = getattr(value, "dtype", getattr(value, "dtypes", ""))  # a data frame has several
    return hasattr(value, "__array__") and bool(re.search(r"float|complex|>[fc]", str(dtype)))


def widened(value: Any) -> np.ndarray:
    """A NumPy copy of `value`, with floats in double precision."""
    array = to_numpy(value)
    return array.astype({"f": float, "c": complex}.get(array.dtype.kind, array.dtype), copy=False)


def positional(function: Any) -> list[inspect.Parameter]:
    """The parameters that a function, module or `autograd.Function` takes by position."""
    if not callable(function):
        raise TypeError(
            f"expected a function or module to check, but got {type(function).__name__}. "
            "For an object with forward and backward methods, use check_object."
        )
    owner = torch_function(function) or function
    with suppress(ValueError):  # some built-ins have no signature
        found = [*inspect.signature(getattr(owner, "forward", function)).parameters.values()]
        if torch_function(function) and owner.setup_context.__module__.startswith("torch."):
            del found[0]  # without a `setup_context` of its own, `forward` takes the context first
        return [p for p in found if p.kind < p.VAR_POSITIONAL]
    return []


def torch_function(function: Any) -> Any:
    """The `torch.autograd.Function`, given that class or its `apply`. For anything else, None."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, type) and hasattr(owner, "setup_context") else None


def title(function: Any) -> str:
    """What a report calls a function or module."""
    return str(getattr(function, "__name__", type(function).__name__))


class Call:
    """A function with its arguments. Leaving a `with` block restores all that it can reach.

    Attributes:
        given: Each leaf of the arguments, by name.
        reach: Every object that the function refers to, with a name for it.
        held: The tensors among those, such as parameters. Their values are swapped in place, since
            a closure would not see a copy.
        values: A double-precision copy of each array in `given` and `held`.
        free: The names of the values that the library is to track gradients for.
    """

    def __init__(
        self,
        function: Any,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        default: list[Library],
        owner: Any = None,  # the object under test, whose parameters are named without a prefix
        others: Iterable[Any] = (),  # other functions that will run, such as the backward pass
    ) -> None:
        names = [p.name for p in positional(function)]
        names += [f"input{i}" for i in range(len(names), len(inputs))]
        self.function, self.owner, self.keywords = function, owner, keywords
        self.inputs = dict(zip(names, inputs, strict=False))
        self.given = by_name(self.inputs | keywords)
        # A float argument is copied for each call, unless it is a parameter or the function also
        # refers to it. Any other argument may hold parameters, so it is searched.
        roots = [
            (k, v) for k, v in self.given.items() if not is_float(v) or title(v) == "Parameter"
        ]
        self.reach = reachable([*(("", code) for code in (owner, function, *others)), *roots])
        self.modules = [(name, value) for name, value in self.reach if is_module(value)]
        self.libraries = libraries_for(function, self.given or dict(self.modules), default)
        self.library = self.libraries[0]
        self.held = self._held_tensors()
        held, positions = set(map(id, self.held.values())), by_name(self.inputs)
        self.arrays = {
            name: leaf
            for name, leaf in self.given.items()
            if id(leaf) not in held and "key<" not in str(getattr(leaf, "dtype", ""))  # JAX's PRNG
            if (hasattr(leaf, "__array__") and np.ndim(leaf)) or is_float(leaf)
            if name in positions or isinstance(leaf, np.ndarray) or self.library.owns(leaf)
        } | self.held
        self.values = {name: widened(leaf) for name, leaf in self.arrays.items()}
        self.free: list[str] = []
        self._buffers: dict[tuple[Any, ...], Any] = {}

    def _held_tensors(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        parameters = [(f"{k}.{n}", p) for k, m in self.modules for n, p in m.named_parameters()]
        for name, value in [*parameters, *self.reach]:
            is_leaf = self.library.owns(value) and hasattr(value, "requires_grad")
            is_leaf = is_leaf and getattr(value, "node", getattr(value, "grad_fn", None)) is None
            if is_leaf and not any(value is tensor for tensor in found.values()):
                name = name.lstrip(".")
                while name in found or self.given.get(name, value) is not value:
                    name = f"self.{name}"
                found[name] = value
        return found

    def __enter__(self) -> Call:
        self._exit = ExitStack()
        streams = [self._exit.enter_context(seeded(0)), *(value for _, value in self.reach)]
        stateful = reachable([("", self.owner), *self.modules], closures=False)
        self._rewind = save_streams(streams) + save_members(stateful)
        for undo in self._rewind + save_arrays(self.reach):
            self._exit.callback(undo)
        for tensor in self.held.values():
            for part in ("grad", "data"):
                self._exit.callback(setattr, tensor, part, getattr(tensor, part))
        return self

    def __exit__(self, *exception: object) -> None:
        # The function may store values where they cannot be restored. One last call, at the user's
        # own inputs, leaves those as an ordinary call would.
        with self._exit, suppress(Exception), np.errstate(all="ignore"):
            self.result(lambda result: None)

    def result(self, read: Callable[[Any], Any]) -> Any:
        """What `read` makes of the function's result for the given values."""
        copies = {name: array.copy("K") for name, array in self.values.items()}
        with self.running(copies) as tensors:
            return read(self(tensors))

    @contextmanager
    def running(self, values: Values) -> Iterator[dict[str, Any]]:
        """Rewind the random streams and modules for one call, and give the library's arrays."""
        for undo in self._rewind:
            undo()
        library, tensors = self.library, {}
        with library.settings():
            for name, array in values.items():
                given: Any = self.arrays.get(name, array)
                if not library.double:
                    array = array.astype(to_numpy(given).dtype)
                array = array[()] if np.isscalar(given) else array
                if name in self.held:
                    array = array + 0j if complex_step.get() and is_float(array) else array
                    # Reuse one array for all calls, so that a layer's cached step stays valid.
                    data = library.wrap(array, False).data
                    given.data = self._buffers.setdefault((name, array.dtype, array.shape), data)
                    given.data[...] = data
                    tensors[name] = given
                elif name in self.free or library.owns(given):
                    tensors[name] = library.wrap(array, name in self.free)
                else:
                    tensors[name] = array
            yield tensors

    def arguments(self, tensors: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with these arrays in their places."""
        filled = map_named(tensors.get, self.inputs | self.keywords)
        return [filled[name] for name in self.inputs], {k: filled[k] for k in self.keywords}

    def __call__(self, tensors: dict[str, Any]) -> Any:
        inputs, keywords = self.arguments(tensors)
        return self.function(*inputs, **keywords)

    def choose_library(self, trial: Callable[[], Any]) -> Any:
        """Take the first way of running the function in which `trial` raises no error."""
        for self.library in self.libraries:  # noqa: B020
            with suppress(Exception), np.errstate(all="ignore"):
                return trial()
        self.library = [library for library in self.libraries if library.double][-1]
        return None


def float_leaves(result: Any) -> list[Any]:
    """The parts of a result that can have a gradient."""
    return [leaf for leaf in by_name(result).values() if is_float(leaf)]


def is_loss_and_gradient(result: Any, inputs: Any) -> bool:
    """Whether `result` is a tuple of one number and arrays with the shapes of inputs."""
    shapes, wanted = ([tuple(np.shape(a)) for a in float_leaves(t)] for t in (result, inputs))
    if not isinstance(result, tuple) or len(shapes) < 2 or shapes[0] not in ((), (1,), (1, 1)):
        return False
    return all(shapes[1:].count(shape) <= wanted.count(shape) for shape in shapes[1:])


def watch_backward(
    gradients: Callable[[list[Any]], Values],
    upstream: list[Any],
    watched: dict[str, Any],
    repeat: bool = True,
) -> Values:
    """Run a backward pass, and fail if it changes the `watched` arrays or is not repeatable."""
    watched = watched | {"its upstream gradient": upstream}
    before = {what: [*map(widened, float_leaves([tree]))] for what, tree in watched.items()}
    grads = again = gradients(upstream)
    for what, tree in watched.items():
        if not all(map(same, before[what], map(widened, float_leaves([tree])))):
            fail("backward", f"overwrites {what}. Write a = a * b, not a *= b")
    with suppress(Exception):  # a cache that is used up gives an error, not a wrong number
        again = gradients(upstream) if repeat else grads
    if not all(same(grad, again[name], 1e-5) for name, grad in grads.items()):
        cause = "it changes its cache or state, or draws random numbers"
        fail("backward", f"gives another result the second time: {cause}")
    return grads
