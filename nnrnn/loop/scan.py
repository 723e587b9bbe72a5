"""`scan`: any recurrence, written as a function of one step."""

from collections.abc import Callable, Mapping
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, Tensor, data_of, flip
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
from .controls import Controls
from .run import Options, run_loop
from .step import Arrays, Inputs, Step, in_precision, precision_of
from .traced.checks import check_new_state, check_output


def scan(
    step: Callable[..., tuple[Any, Any]],
    xs: Any,
    state: Any,
    *,
    weights: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
    steps: int | None = None,
    lengths: Any = None,
    mask: Any = None,
    reset: Any = None,
    reset_to: Any = None,
    truncate: int | None = None,
    reverse: bool = False,
    recompute: int | None = None,
    compile: bool = False,
) -> tuple[Any, Any]:
    """Run `y, state = step(x, state, **weights, **context)` at each step of time.

    Any of the values may be a tensor, and then gets its gradient. They may be real, complex,
    integer or boolean, and all floats are computed in the widest precision among them.

    Args:
        step: The function. It must follow four rules: rows are independent, no `if` on a value,
            no in-place operators, no random numbers.
        xs: A `(batch, time, ...)` array, or a tuple or dict of them. None for a closed loop.
        state: The state to start from: a `(batch, ...)` array, or a tuple or dict of them.
        weights: The values that all rows share, by name: arrays, numbers or modules.
        context: `(batch, ...)` values that are constant over time, by name.
        steps: The number of steps, if there are no `xs`.
        lengths: The number of real steps in each row; the rest is padding.
        mask: In place of `lengths`: `(batch, time)`, false at the steps to skip. A skipped step
            outputs zero and keeps the state.
        reset: `(batch, time)`, true where a new sequence starts.
        reset_to: The state that a new sequence starts from, in the form of `state`.
        truncate: Cut the gradient every so many steps, counted back from each row's last.
        reverse: Run from the last step to the first. The outputs are in the data's order.
        recompute: Keep only the state at every so many steps, and recompute the rest for the
            backward pass.
        compile: Run the loop as native code, which needs Numba.

    Returns:
        Each `y` as `(batch, time, ...)`, and the final state, both in the form that `step` gives
        them. They are tensors if any value was one, and otherwise arrays.

    Example:
        ```python
        def step(x, level, rate):
            level = level + rate * (x - level)
            return level, level


        rate = nnrnn.Tensor(0.3, requires_grad=True)
        levels, last = nnrnn.scan(step, np.ones((2, 50)), np.zeros(2), weights={"rate": rate})
        levels.sum().backward()
        ```
    """
    if (reset is None) != (reset_to is None):
        raise ValueError("reset and reset_to go together: reset_to is the state after a reset")
    if not callable(step):
        raise TypeError(f"step must be a function, but got a {type(step).__name__}")
    if isinstance(xs, list) and not _is_numbers(xs):
        raise TypeError(
            "xs is a list of arrays. For several inputs, pass a tuple. For the sequences of one "
            "batch, pass np.stack(xs), or nnrnn.pad(xs) and their lengths."
        )
    if xs is not None and arguments.per_step_shape.get():
        raise arguments.hidden_recurrence("scan")
    function = FunctionOfTrees(step, xs, state, context, weights)
    inputs = function.inputs(reset_to)
    extent = extent_of(function, inputs, steps)
    controls = Controls.of(np.empty((*extent, 0)), lengths, mask, reset, truncate)
    if reverse := arguments.flag("reverse", reverse):
        inputs = inputs._replace(x=tuple(flip(part, 1) for part in inputs.x))
        controls = controls.flipped()
    y, final = run_loop(
        function.as_step(),
        inputs._replace(start=()) if inputs.start and controls.reset is None else inputs,
        controls.flags(*extent),
        Options(
            arguments.flag("compile", compile),
            None if recompute is None else arguments.size("recompute", recompute),
        ),
    )
    if reverse:
        y = tuple(flip(part, 1) for part in y)
    if not any(isinstance(value, Tensor) for value in inputs.flat()):
        y, final = tuple(map(data_of, y)), tuple(map(data_of, final))
    return unflatten(function.y, y), unflatten(function.state, final)


class FunctionOfTrees:
    """A function of trees, as a step on flat tuples.

    Attributes:
        xs, state, context, weights: The arguments of `scan`, which give each tree its form.
        y: The output that the function last returned, which gives that tree its form.
    """

    def __init__(self, function: Any, xs: Any, state: Any, context: Any, weights: Any) -> None:
        self.function, self.y = function, None
        self.xs, self.state = as_arrays("xs", xs), as_arrays("state", state)
        self.context = as_arrays("context", _keywords("context", context))
        self.weights = {k: _weight(k, value) for k, value in _keywords("weights", weights).items()}
        if both := self.weights.keys() & self.context.keys():
            raise ValueError(f"{min(both)!r} is in both weights and context")
        # The tensors and arrays among the weights, those inside modules too, by their dotted names:
        self.named = {k: value for k, value in walk(self.weights) if not isinstance(value, Branch)}

    def inputs(self, reset_to: Any) -> Inputs:
        """The flat arguments, with all floats in one precision."""
        start = [] if reset_to is None else _matched(as_arrays("reset_to", reset_to), self.state)
        parts = [leaves(self.xs), leaves(self.state), leaves(self.context), start]
        precision = precision_of(
            chain(
                *parts,
                [w for w in self.named.values() if not getattr(w, "is_python_number", False)],
            )
        )
        for name, value in self.weights.items():
            if type(value) in (float, complex):  # a Python number has no precision of its own
                self.named[name] = np.asarray(value)
        parts.append([*self.named.values()])
        return Inputs(*[tuple([in_precision(a, precision) for a in part]) for part in parts])

    def as_step(self) -> Step:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return Step(name, self.bind, self.rule, check=self.check)

    def bind(self, weights: Arrays) -> Any:
        return bind(self.weights, dict(zip(self.named, weights, strict=True)))

    def call(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> Any:
        keywords = model | unflatten(self.context, context) if self.context else model
        return self.function(unflatten(self.xs, x), unflatten(self.state, state), **keywords)

    def rule(self, model: Any, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, None]:
        self.y, new = self.call(model, x, state, context)
        return (*leaves_like(self.state, new), *leaves(self.y)), None

    def check(self, model: Any, x: Arrays, state: Arrays, context: Arrays, _: Any) -> Any:
        result = self.call(model, x, state, context)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise CellRuleError(f"must return a pair (y, state), but returns {outline(result)}")
        self.y, new = result
        try:
            new = leaves_like(self.state, new)
        except ValueError as error:
            raise CellRuleError(f"changes the structure of the state: {error}") from None
        for (name, _), old, part in zip(named_leaves(self.state, "state"), state, new, strict=True):
            check_new_state(name, old, part)
        for name, value in named_leaves(self.y, "y"):
            check_output(name, value, len((*x, *state, *context)[0]))
        return (*new, *leaves(self.y)), ()


def leaves_like(form: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` in the order of those of `form`, whose dicts may be in another order.

    Raises:
        ValueError: If it is nested differently.
    """
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf), form, tree)
    return found


def _is_numbers(value: Any) -> bool:
    """Whether this is a list that holds an array's elements, and not several arrays."""
    while isinstance(value, list) and value:
        value = value[0]
        if isinstance(value, Number | np.bool_):
            return True
    return False


def as_arrays(name: str, tree: Any) -> Any:
    """`tree` with a tensor or an array of numbers for each leaf."""
    if isinstance(tree, CONTAINERS) and not _is_numbers(tree):
        return rebuild(
            tree, {key: as_arrays(f"{name}[{key!r}]", part) for key, part in members(tree)}
        )
    return None if tree is None else arguments.numbers(name, tree)


def _keywords(name: str, values: Any) -> dict[str, Any]:
    if values is not None and not (
        isinstance(values, Mapping) and all(isinstance(key, str) for key in values)
    ):
        raise TypeError(f"{name} must be a dict with names for keys, but got {outline(values)}")
    return dict(values or {})


def _weight(name: str, value: Any) -> Any:
    """Anything that holds an array's numbers becomes one. Other values are settings."""
    is_array = hasattr(value, "__array__") and not isinstance(value, np.integer | np.bool_ | type)
    return arguments.numbers(name, value) if is_array or _is_numbers(value) else value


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
            if value.ndim < axes:
                raise ValueError(
                    f"{expected}, but has shape {value.shape}. A single sequence needs a batch "
                    "axis of size 1, as in xs[None]."
                )
            raise ValueError(
                f"{expected}, but its shape {value.shape} does not fit that of {names[0]}, {first}"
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
