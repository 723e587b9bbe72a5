"""`@op`: turn a rule over arrays into a differentiable function of tensors."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy as np
from numpy import ndarray  # which Python finds faster than `np.ndarray`, for every op

from ..authorship import is_ours
from .gradients import read_only
from .modes import grad_enabled
from .node import Array, Backward, Kind, Node
from .tensor import NUMPY, Tensor, data_of, needs_grad, wrap
from .transforms.guard import Upstream
from .trees import leaves, map_leaves

#: What a rule returns: its result (a tuple if there are several) and its backward pass.
ResultAndBackward: TypeAlias = tuple[Any, Backward]
F = TypeVar("F", bound=Callable[..., Any])

_NUMPY_TYPES = (ndarray, np.generic)
_SCALARS = (np.generic, int, float)
_set_flags: Any = ndarray.setflags
_data = operator.attrgetter("data")
_NOT_FOREIGN = (Tensor, np.generic, type)

#: Every built-in differentiable function, by name.
OPS: dict[str, Callable[..., Any]] = {}


class Op(Protocol):
    """A differentiable function. `rule` is the bare function over arrays."""

    __name__: str
    rule: Callable[..., ResultAndBackward]

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def op(rule: Callable[..., ResultAndBackward]) -> Op:
    """Make a differentiable function from a rule over arrays.

    The rule returns `(result, backward)`, with a tuple for several results. `backward` takes one
    gradient for each result, returns one for each positional argument (None for zero), and
    mutates nothing. It need not undo broadcasting. A rule with a keyword argument `wanted` is
    told, by one flag for each positional argument, which gradients will be read.

    Given no tensor, the op returns plain arrays.

    Args:
        rule: The function over arrays.

    Example:
        ```python
        @nnrnn.op
        def cube(x):
            return x**3, lambda dy: (3 * x**2 * dy,)
        ```
    """
    selective = "wanted" in inspect.signature(rule).parameters
    is_built_in = is_ours(rule)
    kind = Kind(rule.__name__, rule, fresh=is_built_in, guarded=True)

    @functools.wraps(rule)
    def apply(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is ndarray and not kwargs:  # as inside a step
            return rule(*args)[0]
        if kwargs or not is_built_in or not args or not grad_enabled.get():
            return _apply(apply, kind, selective, args, kwargs)
        # Most ops on a tape read only tensors that need a gradient, in one dtype. On small arrays
        # the time goes into Python, so this case is spelled out. `_apply` would do the same.
        dtype, arrays = None, []
        for arg in args:
            is_ordinary = type(arg) is Tensor or (isinstance(arg, Tensor) and not arg.intercept)
            if not is_ordinary or arg.dual or not arg.requires_grad:
                return _apply(apply, kind, selective, args, kwargs)
            data = arg.data
            if dtype is None:
                dtype = data.dtype
            elif data.dtype is not dtype:
                return _apply(apply, kind, selective, args, kwargs)
            arrays.append(data if arg.immutable else data.copy("K"))
        if selective:
            kwargs["wanted"] = [True] * len(args)
        result, backward = rule(*arrays, **kwargs) if selective else rule(*arrays)
        node = Node(kind, args, (result,), backward, arrays, kwargs)
        if type(result) is not ndarray or result.dtype is not dtype:
            return _wrapped(node, result, dtype)
        _set_flags(result, False)
        return wrap(result, True, node)

    apply.rule = rule  # type: ignore[attr-defined]
    return cast(Op, apply)


def _apply(function: Any, kind: Kind, selective: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an op: run its rule on the arrays inside the tensors, and record the call."""
    rule = function.rule
    for value in kwargs.values() if kwargs else ():
        if isinstance(value, Tensor):
            args, kwargs = _by_position(inspect.signature(rule), kind.name, args, kwargs)
            break

    dtype, has_tensor, recording, has_tangent = None, False, False, False
    for arg in args:
        if isinstance(arg, Tensor):
            if arg.intercept is not None:
                return arg.intercept(function, args, kwargs)
            has_tensor = True
            if arg.requires_grad:
                recording, has_tangent = True, has_tangent or arg.dual is not None
            if (own := arg.data.dtype) is not dtype and own.kind in "fc":
                dtype = own if dtype is None else np.promote_types(dtype, own)
        elif isinstance(arg, Upstream):
            return arg.call(function, args, kwargs)
    if not has_tensor:
        return rule(*map(as_array, args), **kwargs)[0]
    recording = recording and grad_enabled.get()

    arrays: list[Array] = []
    inputs: list[Tensor | None] = []
    for arg in args:
        if isinstance(arg, Tensor):
            arrays.append(arg.data if arg.immutable or not recording else snapshot(arg))
            inputs.append(arg if arg.requires_grad else None)
        else:
            if type(arg) is not float and type(arg) is not int:
                arg = _cast(snapshot(as_array(arg)) if recording else as_array(arg), dtype)
            arrays.append(arg)
            inputs.append(None)
    if kwargs and recording:
        kwargs = dict(zip(kwargs, map(snapshot, kwargs.values())))  # noqa: B905
    if selective:
        kwargs["wanted"] = [source is not None for source in inputs]

    returned = rule(*arrays, **kwargs) if kwargs else rule(*arrays)
    result, backward = returned if kind.fresh else _checked(returned, kind.name)
    node = Node(kind, inputs, (result,), backward, arrays, kwargs) if recording else None
    if node and type(result) is ndarray and result.dtype is dtype and not has_tangent:
        _set_flags(result, False)
        return wrap(result, True, node)
    return _wrapped(node, result, dtype)


def _wrapped(node: Node | None, result: Any, dtype: Any) -> Any:
    """What a rule computed, as a tensor or a tuple of them, in the precision of `dtype`."""
    if type(result) is tuple or type(result) is list:
        return results_of(node, [*map(_cast, result, repeat(dtype))])
    return results_of(node, [_cast(result, dtype)])[0]


def _checked(returned: Any, name: str) -> ResultAndBackward:
    """What a user's rule returned, if it has the right form."""
    if type(returned) is not tuple or len(returned) != 2 or not callable(returned[1]):
        raise TypeError(f"the op {name} must return a pair (result, backward function)")
    if any(map(needs_grad, leaves(returned[0]))):
        raise TypeError(
            f"the op {name} reads a tensor that is not among its arguments, and that tensor would "
            "get no gradient. Pass it as an argument, or read its .data."
        )
    result = map_leaves(data_of, returned[0])
    return read_only(result), returned[1]  # a view, since the rule may keep its array


def _by_position(signature: inspect.Signature, name: str, args: Any, kwargs: Any) -> Any:
    """The same arguments with tensors among the positional ones, since only those get gradients."""
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    if any(map(needs_grad, bound.kwargs.values())):
        raise TypeError(f"{name}: a keyword-only argument cannot receive a gradient")
    return bound.args, bound.kwargs


def attach(
    name: str,
    inputs: Sequence[Tensor | None],
    results: Sequence[Array],
    backward: Backward,
    *,
    rule: Callable[..., ResultAndBackward] | None = None,
    arrays: Sequence[Any] | None = None,
    linear: bool = False,
    fresh: bool = False,
) -> tuple[Tensor, ...]:
    """Wrap `results` as tensors and, if there are `inputs`, put their node on the tape.

    With neither `rule` nor `linear`, the node has a first derivative in reverse mode only.

    Args:
        name: What to call the node.
        inputs: The tensors that need a gradient, with None for any other input.
        results: Arrays that will never change.
        backward: Takes one gradient for each result, and returns one for each input.
        rule: Takes a value for each input, of which some are tensors, and `wanted` as for `op`.
            Returns the results (or None) and a backward pass that works on tensors.
        arrays: The value of each input, for `rule`. By default, a snapshot is taken.
        linear: Whether `backward` reads no input, so that it serves for tensors as it is.
        fresh: Whether `backward` writes to none of its arguments and keeps no array that it
            returns, so that the tape need not copy them.
    """
    if not inputs:
        return results_of(None, results)
    if arrays is None:
        arrays = [snapshot(tensor) for tensor in inputs] if rule else ()
    node = Node(Kind(name, rule, linear, fresh), inputs, results, backward, arrays, {"wanted": ()})
    return results_of(node, results)


def results_of(node: Node | None, results: Sequence[Array]) -> tuple[Tensor, ...]:
    """A read-only tensor for each result of a node. Inside `jvp`, they also get their tangents."""
    tensors: list[Tensor] = []
    for result in results:
        if type(result) is ndarray:
            result = result.view()
            _set_flags(result, False)
        else:
            result = read_only(np.asarray(result) if isinstance(result, _SCALARS) else result)
        if node is None or result.dtype.kind not in "fc":
            tensors.append(wrap(result))
        else:
            tensors.append(wrap(result, True, node, len(tensors)))
    if node is None:
        return tuple(tensors)
    node.results = list(map(_data, tensors))
    for source in node.inputs:
        if source is not None and source.dual is not None:
            source.dual.push_forward(node, tensors)
            break
    return tuple(tensors)


def snapshot(value: Any) -> Any:
    """The arrays in `value` as they are now, so that a later write cannot change a gradient."""
    if isinstance(value, Tensor):
        if value.immutable:
            return value.data
        value = value.data
    if isinstance(value, ndarray):
        return value.copy("K")
    if type(value) is tuple or type(value) is list:
        if any(map(needs_grad, value)):
            raise TypeError(
                "a tensor inside a tuple or list would get no gradient from this op. "
                "Pass it as an argument of its own, or join the tensors with np.stack."
            )
        return type(value)(map(snapshot, value))
    return value


def as_array(value: Any) -> Any:
    """A list, data frame or other library's array as an ndarray; anything else as it is."""
    kind = type(value)
    if kind is ndarray or kind is Tensor:
        return value
    if kind is list:
        return np.asarray(value)
    if not hasattr(value, "__array__") or isinstance(value, _NOT_FOREIGN):
        return value
    if is_ours(kind):  # a stand-in, such as the compiler's tracer
        return value
    if np.ma.is_masked(value):
        return np.where(value.mask, np.nan, value.data)
    return np.asarray(value)


def _cast(value: Any, dtype: Any) -> Any:
    """`value` in the precision of `dtype`, so that no constant widens a float32 tensor."""
    if dtype is None or not isinstance(value, _NUMPY_TYPES) or value.dtype is dtype:
        return value
    if value.dtype.kind == "f":
        return value.astype(dtype if dtype.kind == "f" else np.finfo(dtype).dtype, copy=False)
    if value.dtype.kind == "c":
        return value.astype(np.promote_types(dtype, np.complex64), copy=False)
    return value


def built_in(*numpy_functions: Any) -> Callable[[F], F]:
    """List a function in `OPS`, and make it stand in for these NumPy functions on tensors."""

    def register(function: F) -> F:
        OPS[function.__name__] = function
        NUMPY.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


@op
def self_product(x: Array) -> ResultAndBackward:
    """`x * x`, which is in most losses. As one op it passes over a large `x` less often."""

    def backward(dy: Array) -> tuple[Array]:
        if type(dy) is ndarray and dy.size and not any(dy.strides):
            dy = dy.flat[0]  # one number, which a sum or a mean has spread over every element
        return (2 * dy * x,)

    return x * x, backward


NUMPY["self_product"] = self_product
