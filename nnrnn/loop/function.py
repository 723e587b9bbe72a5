"""A user's function of nested values, as a step on flat tuples."""

from collections.abc import Mapping
from itertools import chain, filterfalse
from numbers import Number
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, Tensor, op
from ..autograd.trees import (
    CONTAINERS,
    Branch,
    bind,
    leaves,
    map_leaves,
    members,
    named_leaves,
    outline,
    rebuild,
    unflatten,
    walk,
)
from ..trace import CellRuleError
from .run import Options, run_loop
from .step import Arrays, Flags, Inputs, Step, in_precision, precision_of
from .traced.checks import check_new_state, check_output

_BATCH_AXIS = (
    "Every value that the step gets has the batch as its first axis. If it is written for one "
    "sequence, pass vectorized=False, or batched=False if the data have no batch axis either."
)


class FunctionOfTrees:
    """A function of trees, as a step on flat tuples.

    Attributes:
        xs, state, context, weights: The arguments of `scan`, which give each tree its form.
        y: The output that the function last returned, which gives that tree its form.
    """

    def __init__(self, function: Any, xs: Any, state: Any, context: Any, weights: Any) -> None:
        self.function, self.y = function, None
        self.xs, self.state = as_arrays("xs", xs), as_arrays("state", state)
        self.context = as_arrays("context", keywords_in("context", context))
        self.weights = {
            k: _weight(k, value) for k, value in keywords_in("weights", weights).items()
        }
        if both := self.weights.keys() & self.context.keys():
            raise ValueError(f"{min(both)!r} is in both weights and context")
        # The tensors and arrays among the weights, those inside modules too, by their dotted names:
        self.named = {k: value for k, value in walk(self.weights) if not isinstance(value, Branch)}

    def inputs(self, reset_to: Any) -> Inputs:
        """The flat arguments, with all floats in one precision."""
        start = [] if reset_to is None else _matched(as_arrays("reset_to", reset_to), self.state)
        parts = [leaves(self.xs), leaves(self.state), leaves(self.context), start]
        precision = precision_of(chain(*parts, filterfalse(is_python_number, self.named.values())))
        for name, value in self.weights.items():
            if type(value) in (float, complex):
                self.named[name] = np.asarray(value)
        parts.append([*self.named.values()])
        return Inputs(*[tuple([in_precision(a, precision) for a in part]) for part in parts])

    def as_step(self) -> Step:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return Step(name, self.bind, self.rule, check=self.check, advice=_BATCH_AXIS)

    def run(self, inputs: Inputs, flags: Flags, options: Options) -> tuple[Arrays, Arrays]:
        """The flat outputs and the final state."""
        return run_loop(self.as_step(), inputs, flags, options)

    def bind(self, weights: Arrays) -> Any:
        return bind(self.weights, dict(zip(self.named, weights, strict=True)))

    def call(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> Any:
        keywords = model | unflatten(self.context, context) if self.context else model
        return self.function(unflatten(self.xs, x), unflatten(self.state, state), **keywords)

    def rule(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, None]:
        self.y, new = self.call(model, x, state, context)
        return (*leaves_like(self.state, new), *leaves(self.y)), None

    def check(self, model: Any, x: Arrays, state: Arrays, context: Arrays, _: Any) -> Any:
        self.y, new = self.unpack(self.call(model, x, state, context))
        for (name, _), old, part in zip(named_leaves(self.state, "state"), state, new, strict=True):
            check_new_state(name, old, part)
        for name, value in named_leaves(self.y, "y"):
            check_output(name, value, len((*x, *state, *context)[0]))
        return (*new, *leaves(self.y)), ()

    def unpack(self, result: Any) -> tuple[Any, list[Any]]:
        """The output, and the parts of the new state. A result of another form is refused."""
        if not (isinstance(result, tuple) and len(result) == 2):
            raise CellRuleError(f"must return a pair (y, state), but returns {outline(result)}")
        try:
            return result[0], leaves_like(self.state, result[1])
        except ValueError as error:
            raise CellRuleError(f"changes the structure of the state: {error}") from None


def leaves_like(form: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` in the order of those of `form`, whose dicts may be in another order.

    Raises:
        ValueError: If it is nested differently.
    """
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf), form, tree)
    return found


def is_numbers(value: Any) -> bool:
    """Whether this is a list that holds an array's elements, and not several arrays."""
    while isinstance(value, list) and value:
        value = value[0]
        if isinstance(value, Number | np.bool_):
            return True
    return False


def is_python_number(value: Any) -> bool:
    """Whether this is a Python float, or `jit`'s tracer for one. It has no precision of its own."""
    return type(value) in (float, complex) or getattr(value, "is_python_number", False)


def as_arrays(name: str, tree: Any, precision: np.dtype | None = None) -> Any:
    """`tree` with a tensor or an array for each leaf. Python's floats take any `precision`."""
    if precision is not None and is_python_number(tree):
        return in_precision(arguments.numbers(name, tree), precision)
    if isinstance(tree, CONTAINERS) and not is_numbers(tree):
        return rebuild(
            tree,
            {key: as_arrays(f"{name}[{key!r}]", part, precision) for key, part in members(tree)},
        )
    return None if tree is None else _numbers(name, tree)


def _numbers(name: str, value: Any) -> Array:
    if isinstance(value, Tensor) and type(value).intercept is not Tensor.intercept:
        return _into_loop(value)
    return arguments.numbers(name, value)


@op(built_in=True)
def _into_loop(x: Array) -> Any:
    """A loop is no op, so a tensor that takes over the ops on it hears of the loop through this."""
    return x, lambda dy: (dy,)


into_loop = _into_loop  # an op with a private name is not listed among the public ones


def keywords_in(name: str, values: Any) -> dict[str, Any]:
    if values is not None and not (
        isinstance(values, Mapping) and all(isinstance(key, str) for key in values)
    ):
        raise TypeError(f"{name} must be a dict with names for keys, but got {outline(values)}")
    return dict(values or {})


def _weight(name: str, value: Any) -> Any:
    """Anything that holds an array's numbers becomes one. Other values are settings."""
    is_array = hasattr(value, "__array__") and not isinstance(value, np.integer | np.bool_ | type)
    return _numbers(name, value) if is_array or is_numbers(value) else value


def extent_of(function: FunctionOfTrees, inputs: Inputs, steps: Any) -> tuple[int, int]:
    """The batch size and the number of steps, on which all values must agree."""
    values = inputs.x + inputs.state + inputs.context
    if steps is None and not inputs.x:
        raise ValueError("with xs=None, pass the number of steps as steps=")
    if not values:
        raise ValueError("scan needs xs, a state or a context, to tell the size of the batch")
    first = values[0].shape
    for number, value in enumerate(values):
        axes = 2 if number < len(inputs.x) else 1
        if value.ndim < axes or value.shape[:axes] != first[:axes]:
            trees = {"xs": function.xs, "state": function.state, "context": function.context}
            names = [name for key, tree in trees.items() for name, _ in named_leaves(tree, key)]
            expected = f"{names[number]} must be (batch, {'time, ' * (axes - 1)}...)"
            way_out = "For a single sequence, batched=False adds the batch axis to every argument."
            if value.ndim < axes:
                raise ValueError(f"{expected}, but has shape {value.shape}. {way_out}")
            raise ValueError(
                f"{expected}, but its shape {value.shape} does not fit that of {names[0]}, "
                f"{first}. {way_out}"
            )
    length = first[1] if steps is None else arguments.size("steps", steps, least=0)
    if inputs.x and length != first[1]:
        raise ValueError(f"steps is {length}, but xs has {first[1]} steps")
    return first[0], length


def _matched(reset_to: Any, state: Any) -> list[Array]:
    """The parts of `reset_to`, in the order, shapes and kinds of those of `state`."""
    try:
        parts = leaves_like(state, reset_to)
    except ValueError as error:
        raise ValueError(f"reset_to must have the form of state: {error}") from None
    for i, (name, like) in enumerate(named_leaves(state, "reset_to")):
        if parts[i].shape != like.shape or not np.can_cast(parts[i].dtype, like.dtype, "same_kind"):
            raise ValueError(
                f"{name} is {parts[i].dtype} of shape {parts[i].shape}, but the state is "
                f"{like.dtype} of shape {like.shape}"
            )
        if parts[i].dtype.kind != like.dtype.kind or like.dtype.kind not in "fc":
            parts[i] = parts[i].astype(like.dtype)
    return parts
