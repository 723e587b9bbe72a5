"""The user's call, taken apart into named arrays and made repeatable."""

import copy
import inspect
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...autograd import Tensor
from ...autograd.modes import complex_step, grad_mode
from ...autograd.trees import CONTAINERS, members, rebuild
from ...nn import Module
from ...seeding import seeded
from ..numerics.problem import Values
from .libraries import Library, Tape, Torch, is_torch, libraries_for, to_numpy
from .modules import arrays_of, is_module, remember, watching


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
    """A function with its arguments. Each call gets copies of the arrays, and the same noise.

    Attributes:
        run: Maps the library's arrays, by name, to the result. By default, it calls the function.
        known: Each leaf of the arguments, and each array that the function holds, by name.
        arrays: Those of them that `values` has a double-precision copy of.
        held: The tensors that the function holds, such as parameters. A closure would not see a
            copy, so their `.data` is swapped for the length of each call.
        modules: The modules that it was given or calls. Their state is put back after each call.
        free: The names of the values that the library is to track gradients for.
    """

    def __init__(
        self,
        function: Any,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        default: list[Library],
        owner: Any = None,  # the module under test, whose parameters are named without a prefix
    ) -> None:
        names = [p.name for p in positional(function)]
        names += [f"input{i}" for i in range(len(names), len(inputs))]
        self.function, self.keywords = function, keywords
        self.run: Callable[[dict[str, Any]], Any] = self
        self.inputs = dict(zip(names, inputs, strict=False))
        self.known, positions = by_name(self.inputs | keywords), by_name(self.inputs)
        owner = getattr(function, "__self__", function) if owner is None else owner
        given = [("", owner), *self.known.items()]
        sample = [] if isinstance(owner, Module) else [value for _, value in given]
        self.libraries = libraries_for(sample, default)
        self.library = self.libraries[0]
        self.arrays = {
            name: leaf
            for name, leaf in self.known.items()
            if "key<" not in str(getattr(leaf, "dtype", ""))  # JAX's PRNG
            if (hasattr(leaf, "__array__") and np.ndim(leaf)) or is_float(leaf)
            if name in positions or isinstance(leaf, np.ndarray) or self.library.owns(leaf)
        }
        self.values = {name: widened(leaf) for name, leaf in self.arrays.items()}
        self.held: dict[str, Any] = {}
        self.free: list[str] = []
        self.modules: list[Any] = []
        self._put_back: list[Callable[[], Any]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),  # noqa: NPY002
        ]
        for name, value in given:
            if is_module(value):
                self._add_module(name, value)

    def _add_module(self, prefix: str, module: Any) -> None:
        if not any(module is other for other in self.modules):
            self.modules += [part for _, part in module.named_modules()]
            self._put_back += remember(module)
            for name, array in arrays_of(module):
                self._add_array(f"{prefix}.{name}".lstrip("."), array)

    def _add_array(self, name: str, array: Any) -> None:
        names = [key for key, leaf in self.known.items() if leaf is array]
        is_held = self.library.owns(array) and _is_leaf(array)
        if self.held.keys() & names or (names and not is_held):
            return
        # If a parameter is an argument too, then both must stay one tensor.
        for key in names if is_held and array.requires_grad else ():
            del self.known[key], self.arrays[key], self.values[key]
        while name in self.known:
            name += "'"
        self.known[name] = array
        if is_held:
            self.held[name] = self.arrays[name] = array
            self.values[name] = widened(array)

    def discover(self, values: Values) -> None:
        """Find the modules that the function calls, and the tensors that it reads by itself.

        Those are what two calls have in common. The user's own precision goes first, so that
        whatever the function caches is what an ordinary call would have left.
        """
        found: list[Any] = []
        errors, precisions = [], {library.double: library for library in self.libraries}
        for self.library in reversed(precisions.values()):
            try:
                first, second = self._reads(values), self._reads(values)
            except Exception as error:  # a function may refuse one of the precisions
                errors.append(error)
                continue
            old = {id(item) for pair in first for item in pair}
            found += [v for reader, v in second if id(v) in old and id(reader) not in old]
        if len(errors) == len(precisions):
            raise errors[-1]
        if not (self.arrays or self.modules):  # no argument told us the library
            self.libraries = libraries_for(found, self.libraries)
        self.library = self.libraries[0]
        for module in filter(is_module, found):
            # Under PyTorch, one of ours runs inside `in_torch`, which has its parameters.
            if not (isinstance(module, Module) and isinstance(self.library, Torch)):
                self._add_module(title(module), module)
        for tensor in filter(self.library.owns, found):
            names = (name for name, leaf in self.known.items() if leaf is tensor)
            self._add_array(next(names, f"tensor{tuple(tensor.shape)}"), tensor)

    def _reads(self, values: Values) -> list[tuple[Any, Any]]:
        """The modules and leaves that one call uses, each after the node that reads it, if any."""
        seen: dict[int, Any] = {}

        def notice(value: Any) -> None:
            if id(value) not in seen:
                seen[id(value)] = value
                if is_module(value):
                    for put_back in remember(value):
                        undo.callback(put_back)
                    for parameter in value.parameters() if isinstance(value, Module) else ():
                        notice(parameter)
                elif self.library.owns(value) or is_torch(value, "Tensor"):
                    with suppress(RuntimeError):  # a stand-in of `torch.func` has no values
                        self._swap(value, widened(value), undo)

        copies = copy.deepcopy(self.values | values)
        with self.running(copies) as tensors, ExitStack() as undo, grad_mode(True):
            seen |= {id(tensor): tensor for tensor in tensors.values()}
            with watching(notice), np.errstate(all="ignore"):
                results = float_leaves(self.run(tensors))
            seen |= {id(y): y for y in results if self.library.owns(y) and _is_leaf(y)}
            on_graph = self.library.leaves_read(results)
        return [(object(), value) for value in seen.values()] + on_graph

    def _swap(self, tensor: Any, array: np.ndarray, undo: ExitStack) -> None:
        """Give a tensor these values until `undo` closes."""
        for part in ("grad", "data"):
            undo.callback(setattr, tensor, part, getattr(tensor, part))
        if not (self.library.double and self.library.owns(tensor)):
            array = array.astype(to_numpy(tensor).dtype)
        array = array + 0j if complex_step.get() and is_float(array) else array
        tensor.data = (Tape() if isinstance(tensor, Tensor) else Torch()).wrap(array, False).data

    @contextmanager
    def running(self, values: Values) -> Iterator[dict[str, Any]]:
        """The library's arrays for one call. Afterwards, modules and random streams are rewound."""
        library, tensors = self.library, {}
        with ExitStack() as undo, seeded(0), library.settings():
            for put_back in self._put_back:
                undo.callback(put_back)
            for name, array in values.items():
                given: Any = self.arrays.get(name, array)
                if name in self.held:
                    self._swap(given, array, undo)
                    tensors[name] = given
                    continue
                array = array if library.double else array.astype(to_numpy(given).dtype)
                array = array[()] if np.isscalar(given) else array
                is_tensor = name in self.free or library.owns(given)
                tensors[name] = library.wrap(array, name in self.free) if is_tensor else array
            yield tensors

    def arguments(self, tensors: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with these arrays and copies of any generators."""

        def fill(name: str, leaf: Any) -> Any:
            return copy.deepcopy(leaf) if _is_generator(leaf) else tensors.get(name, leaf)

        filled = map_named(fill, self.inputs | self.keywords)
        return [filled[name] for name in self.inputs], {k: filled[k] for k in self.keywords}

    def __call__(self, tensors: dict[str, Any]) -> Any:
        inputs, keywords = self.arguments(tensors)
        return self.function(*inputs, **keywords)

    def result(self, read: Callable[[Any], Any]) -> Any:
        """What `read` makes of the function's result for the given values."""
        with self.running(copy.deepcopy(self.values)) as tensors, np.errstate(all="ignore"):
            return read(self.run(tensors))

    def choose_library(self, trial: Callable[[], Any]) -> Any:
        """Take the first way of running the function in which `trial` raises no error."""
        for self.library in self.libraries:  # noqa: B020
            with suppress(Exception), np.errstate(all="ignore"):
                return trial()
        self.library = [library for library in self.libraries if library.double][-1]
        return None

    def finish(self) -> None:
        """Make a last call at the user's own inputs, so that what it stores is as usual."""
        library = self.libraries[-1]  # our own layers would be compiled again for float32
        self.library = replace(library, double=isinstance(library, Tape))
        # PyTorch's parameters keep their own memory, since `in_torch` shares it with a module.
        kept = [name for name, tensor in self.held.items() if is_torch(tensor, "nn.Parameter")]
        values = {name: array.copy("K") for name, array in self.values.items() if name not in kept}
        with suppress(Exception), np.errstate(all="ignore"), self.running(values) as tensors:
            self.run(tensors)

    def unchecked(self, checked: list[str]) -> list[str]:
        """The names of the other floats, and of the objects that may hold some."""
        rest = {name: leaf for name, leaf in self.known.items() if name not in checked}
        floats = [name for name, leaf in rest.items() if is_float(leaf) and 0 not in np.shape(leaf)]
        return floats + [f"anything in {name}" for name, leaf in rest.items() if _is_object(leaf)]


def _is_leaf(tensor: Any) -> bool:
    if isinstance(tensor, Tensor):
        return tensor.node is None
    return is_torch(tensor, "Tensor") and tensor.is_leaf


def _is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, kinds) or is_torch(value, "Generator")


def _is_object(value: Any) -> bool:
    """Whether `value` has attributes of its own, which the checker does not look into."""
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return has_attributes and not (callable(value) or hasattr(value, "__array__"))


def float_leaves(result: Any) -> list[Any]:
    """The parts of a result that can have a gradient."""
    return [leaf for leaf in by_name(result).values() if is_float(leaf)]
