"""`@op`: turn a rule over arrays into a differentiable function of tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast, overload

import numpy as np

from . import hooks
from .gradients import Array, StandIn, read_only
from .tape import Backward, Node
from .tensor import NUMPY, OPS, Tensor, data_of, needs_grad, wrap
from .trees import CONTAINERS, leaves, map_leaves, members, rebuild

#: What a rule returns: its result (a tuple if there are several) and its backward pass.
ResultAndBackward: TypeAlias = tuple[Any, Backward]
Rule: TypeAlias = Callable[..., ResultAndBackward]

_NUMBERS = (bool, int, float, complex)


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
    checked_rule = rule if built_in else functools.partial(run_and_check, rule)

    @functools.wraps(rule)
    def apply(*args: Any, **kwargs: Any) -> Any:
        if kwargs and any(isinstance(value, Tensor) for value in kwargs.values()):
            args, kwargs = _by_position(rule, args, kwargs)

        for arg in args:  # an ordinary tensor has no `intercept`: see `StandIn`
            if isinstance(arg, StandIn) and arg.intercept is not None:
                taken_over = arg.intercept(apply, args, kwargs)
                if taken_over is not NotImplemented:
                    return taken_over
        wanted = list(map(needs_grad, args))
        recorded = any(wanted)
        if not recorded and not any(isinstance(arg, Tensor) for arg in args):
            return rule(*map(as_array, args), **kwargs)[0]

        # Run the rule on the arrays inside the tensors. A backward pass will read them again later.
        arrays = list(map(snapshot if recorded else data_of, map(as_array, args)))
        options = snapshot(kwargs) if recorded and kwargs else kwargs
        if takes_wanted:
            options["wanted"] = wanted
        result, backward = checked_rule(*arrays, **options)

        # Put the call on the tape, and return tensors that point to it.
        inputs = [arg if wanted[i] else None for i, arg in enumerate(args)]
        node = Node(name, inputs, backward, (), rule, arrays, options, apply) if recorded else None
        if type(result) in (tuple, list):
            return results_of(node, result)
        return results_of(node, [result])[0]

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
    arrays = [read_only(np.asarray(y) if type(y) in _NUMBERS else y) for y in results]
    if node is None:
        return tuple(map(wrap, arrays))
    node.results = arrays
    tensors = [wrap(y, y.dtype.kind in "fc", node, index) for index, y in enumerate(arrays)]
    for hook in hooks.after_op.copy():  # another thread may change the list
        hook(node, tensors)
    return tuple(tensors)


def snapshot(value: Any) -> Any:
    """The arrays in `value` as they are now, so that a later write cannot change a gradient."""
    if isinstance(value, Tensor):
        return value.data if value.immutable else snapshot(value.data)
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if not isinstance(value, CONTAINERS):
        return value
    contents = {}
    for key, member in members(value):
        if needs_grad(member):
            raise TypeError(
                "a tensor inside a tuple, list or dict would get no gradient from this op. "
                "Pass it as an argument of its own, or join the tensors with np.stack."
            )
        contents[key] = snapshot(member)
    return rebuild(value, contents)


def as_array(value: Any) -> Any:
    """A list, data frame or other library's array as an ndarray; anything else as it is."""
    if type(value) is np.ndarray or isinstance(value, (StandIn, np.generic, type)):
        return value
    if type(value) is not list and not hasattr(value, "__array__"):
        return value
    if np.ma.is_masked(value):
        return np.where(value.mask, np.nan, value.data)
    return np.asarray(value)


def run_and_check(rule: Rule, /, *arrays: Any, **options: Any) -> ResultAndBackward:
    """Run a user's rule, and see that what it returns has the right form."""
    returned, name = rule(*arrays, **options), rule.__name__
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
