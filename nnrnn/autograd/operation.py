"""`@op`: turn a rule over arrays into a differentiable function of tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast, overload

import numpy as np

from ..authorship import is_ours
from . import hooks
from .gradients import Array, StandIn, read_only
from .tape import Backward, Node
from .tensor import NUMPY, OPS as OPS, Tensor, data_of, needs_grad, wrap
from .trees import leaves, map_leaves

#: What a rule returns: its result (a tuple if there are several) and its backward pass.
ResultAndBackward: TypeAlias = tuple[Any, Backward]
Rule: TypeAlias = Callable[..., ResultAndBackward]


class Op(Protocol):
    """A differentiable function. `rule` is the bare function over arrays."""

    __name__: str
    rule: Rule
    built_in: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


@overload
def op(rule: Rule, *, numpy: Any = None, built_in: bool = False) -> Op: ...
@overload
def op(*, numpy: Any = None, built_in: bool = False) -> Callable[[Rule], Op]: ...
def op(rule: Rule | None = None, *, numpy: Any = None, built_in: bool = False) -> Any:
    """Make a differentiable function from a rule over arrays.

    The rule returns `(result, backward)`, with a tuple for several results. `backward` takes one
    gradient for each result, returns one for each positional argument (None for zero), and
    mutates nothing. It need not undo broadcasting. A rule with a keyword argument `wanted` is
    told, by one flag for each positional argument, which gradients will be read.

    Given no tensor, the op returns plain arrays.

    Args:
        rule: The function over arrays.
        numpy: For nnrnn's own ops: the NumPy function that this one replaces on tensors.
        built_in: For nnrnn's other ops. A built-in op reads nothing but its arguments, so what it
            returns is not checked. Unless its name is private, `nnrnn check` tests it.

    Example:
        ```python
        @nnrnn.op
        def cube(x):
            return x**3, lambda dy: (3 * x**2 * dy,)
        ```
    """
    if rule is None:
        return functools.partial(op, numpy=numpy, built_in=built_in)
    name, built_in = rule.__name__, built_in or numpy is not None
    takes_wanted = "wanted" in inspect.signature(rule).parameters

    @functools.wraps(rule)
    def apply(*args: Any, **kwargs: Any) -> Any:
        if kwargs and any(isinstance(value, Tensor) for value in kwargs.values()):
            args, kwargs = _by_position(rule, args, kwargs)

        inputs: list[Tensor | None] = []  # the arguments that need a gradient, and None for others
        has_tensor = is_recorded = False
        for arg in args:
            if isinstance(arg, StandIn) and arg.intercept is not None:
                taken_over = arg.intercept(apply, args, kwargs)
                if taken_over is not NotImplemented:
                    return taken_over
            has_tensor = has_tensor or isinstance(arg, Tensor)
            inputs.append(arg if needs_grad(arg) else None)
            is_recorded = is_recorded or inputs[-1] is not None
        if not has_tensor:
            return rule(*map(as_array, args), **kwargs)[0]

        # Run the rule on the arrays inside the tensors. Its backward pass will read them later.
        read = snapshot if is_recorded else data_of
        arrays = [read(as_array(arg)) for arg in args]
        options = {key: read(value) for key, value in kwargs.items()}
        if takes_wanted:
            options["wanted"] = [tensor is not None for tensor in inputs]
        returned = rule(*arrays, **options)
        result, backward = returned if built_in else _checked(returned, name)

        # Put the call on the tape, and return tensors that point to it.
        node = Node(name, inputs, backward, (), rule, arrays, options, apply)
        is_several = type(result) in (tuple, list)
        tensors = results_of(node if is_recorded else None, result if is_several else [result])
        return tensors if is_several else tensors[0]

    function = cast(Op, apply)
    function.rule, function.built_in = rule, built_in
    if built_in and not name.startswith("_"):
        OPS[name] = function
    if numpy is not None:
        NUMPY[numpy] = function
    return function


def attach(
    name: str,
    inputs: Sequence[Tensor | None],
    results: Sequence[Array],
    backward: Backward,
    *,
    rule: Rule | None = None,
    arrays: Sequence[Any] | None = None,
    linear: bool = False,
) -> tuple[Tensor, ...]:
    """Wrap `results` as tensors and, if there are `inputs`, put a node for them on the tape.

    This is for results that no op computed, such as those of a loop over time. With neither `rule`
    nor `linear`, the node has a first derivative in reverse mode only.

    Args:
        name: What to call the node.
        inputs: The tensors that need a gradient, with None for any other input.
        results: Arrays that will never change.
        backward: Takes one gradient for each result, and returns one for each input.
        rule: Takes a value for each input, of which some are tensors, and `wanted` as for `op`.
            Returns the results (or None) and a backward pass that works on tensors.
        arrays: The value of each input, for `rule`. By default, a snapshot is taken.
        linear: Whether `backward` reads no input, so that it serves for tensors as it is.
    """
    if all(tensor is None for tensor in inputs):
        return results_of(None, results)
    if arrays is None:
        arrays = [snapshot(tensor) for tensor in inputs] if rule else ()
    node = Node(name, inputs, backward, (), rule, arrays, {"wanted": ()}, linear=linear)
    return results_of(node, results)


def results_of(node: Node | None, results: Sequence[Array]) -> tuple[Tensor, ...]:
    """A read-only tensor for each result of a node. Only floats get a gradient."""
    arrays, tensors = [], []
    for index, result in enumerate(results):
        array = read_only(np.asarray(result) if isinstance(result, _SCALARS) else result)
        has_gradient = node is not None and array.dtype.kind in "fc"
        arrays.append(array)
        tensors.append(wrap(array, True, node, index) if has_gradient else wrap(array))
    if node is not None:
        node.results = arrays
        for hook in hooks.after_op.copy():  # another thread may change the list
            hook(node, tensors)
    return tuple(tensors)


_SCALARS = (np.generic, int, float, complex)


def snapshot(value: Any) -> Any:
    """The arrays in `value` as they are now, so that a later write cannot change a gradient."""
    if isinstance(value, Tensor):
        if value.immutable:
            return value.data
        value = value.data
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if type(value) in (tuple, list):
        if any(map(needs_grad, value)):
            raise TypeError(
                "a tensor inside a tuple or list would get no gradient from this op. "
                "Pass it as an argument of its own, or join the tensors with np.stack."
            )
        return type(value)(map(snapshot, value))
    return value


def as_array(value: Any) -> Any:
    """A list, data frame or other library's array as an ndarray; anything else as it is."""
    if type(value) is np.ndarray or isinstance(value, (StandIn, np.generic, type)):
        return value
    if type(value) is not list and not hasattr(value, "__array__"):
        return value
    if is_ours(type(value)):  # MOVING: until the tracer is a `StandIn`
        return value
    if np.ma.is_masked(value):
        return np.where(value.mask, np.nan, value.data)
    return np.asarray(value)


def _checked(returned: Any, name: str) -> ResultAndBackward:
    """What a user's rule returned, if it has the right form."""
    if type(returned) is not tuple or len(returned) != 2 or not callable(returned[1]):
        raise TypeError(f"the op {name} must return a pair (result, backward function)")
    if any(map(needs_grad, leaves(returned[0]))):
        raise TypeError(
            f"the op {name} reads a tensor that is not among its arguments, and that tensor would "
            "get no gradient. Pass it as an argument, or read its .data."
        )
    return map_leaves(data_of, returned[0]), returned[1]


def _by_position(rule: Rule, args: Any, kwargs: Any) -> Any:
    """The same arguments with tensors among the positional ones, since only those get gradients."""
    bound = inspect.signature(rule).bind(*args, **kwargs)
    bound.apply_defaults()
    if any(map(needs_grad, bound.kwargs.values())):
        raise TypeError(f"{rule.__name__}: a keyword-only argument cannot receive a gradient")
    return bound.args, bound.kwargs


def built_in(*numpy_functions: Any) -> Callable[[Any], Any]:  # MOVING: now `@op(numpy=...)`
    def register(function: Any) -> Any:
        function = op(function.rule, built_in=True) if hasattr(function, "rule") else function
        OPS[function.__name__] = function
        NUMPY.update(dict.fromkeys(numpy_functions, function))
        return function

    return register
