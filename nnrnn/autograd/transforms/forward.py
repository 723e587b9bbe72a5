"""Forward mode: each tensor carries a tangent, its derivative along one direction of the inputs.

No op has a rule for forward mode. A backward pass is a linear map, `dx = J.T @ dy`, so the gradient
of `dx . t` with respect to `dy` is `J @ t`, and that is the tangent of the result.

Calls of `jvp` can nest, and their tangents must not mix: `d/dx (x * d/dy (x + y))` is 1, but would
come out as 2. So each call has its own `Level`, which holds the tangent of each tensor, and its
primal value. That may in turn be a tensor with a tangent at an outer level.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import hooks
from ..gradients import Array, is_concrete
from ..modes import grad_enabled, grad_mode, jit_trace
from ..operation import as_array, results_of, snapshot
from ..sparse import Sparse
from ..tape import Node
from ..tensor import Tensor, data_of, needs_grad, wrap
from ..trees import leaves, map_leaves, named_leaves, outline, unflatten
from .guard import settled
from .higher_order import NoSuchDerivative, dead_end, gradients, on_tensors, replay, variable

#: The calls of `jvp` that are running, the innermost last. A function may hand work to other
#: threads, so they all share this list.
levels: list[Level] = []


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The output of `function(*primals)`, and its derivative along `tangents`.

    This is the Jacobian-vector product, in one forward pass. Both results are differentiable.
    They are plain arrays if no tensor is given and none that needs a gradient is read.

    Args:
        function: Any function of tensors. It may return nested tuples, lists and dicts.
        primals: A tuple of its arguments: arrays, tensors, or nested tuples and dicts of them.
        tangents: A tuple of the same form and shapes, with the direction.

    Example:
        ```python
        y, slope = nnrnn.jvp(np.sin, (np.zeros(2),), (np.array([1.0, 3.0]),))
        assert slope.tolist() == [1.0, 3.0]
        ```
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            "primals and tangents must be tuples, with one entry for each argument of function, "
            f"but got {type(primals).__name__} and {type(tangents).__name__}. "
            "For one argument, write jvp(function, (x,), (v,))."
        )
    primals, tangents = (tuple(map(numbers_as_array, side)) for side in (primals, tangents))
    pairs: list[tuple[Any, Any]] = []
    try:
        map_leaves(lambda *pair: pairs.append(pair), primals, tangents)
    except ValueError:
        raise ValueError(
            f"tangents has the form {outline(tangents)}, but primals has {outline(primals)}"
        ) from None
    places = [name for name, _ in named_leaves(primals)]
    given = leaves((primals, tangents))
    with Level(expects_gradient=any(map(needs_grad, given))) as level:
        duals = [level.join(*_checked(at, *pair)) for at, pair in zip(places, pairs, strict=True)]
        with grad_mode(True):
            output = function(*unflatten(primals, duals))
        values, slopes = level.split_all(leaves(output))
    slopes = [
        np.zeros_like(data_of(y)) if t is None else t for y, t in zip(values, slopes, strict=True)
    ]
    results = as_results([*values, *slopes], any(isinstance(leaf, Tensor) for leaf in given))
    if any(map(needs_grad, [*given, *results])):
        results = list(map(differentiable, results))
    return unflatten(output, results[: len(values)]), unflatten(output, results[len(values) :])


def numbers_as_array(value: Any) -> Any:
    """A list of numbers is one array, and not a tree of scalars."""
    is_numbers = type(value) is list and all(np.isscalar(leaf) for leaf in leaves(value))
    return np.asarray(value) if is_numbers else value


def _checked(place: str, primal: Any, tangent: Any) -> tuple[Any, Any]:
    """One leaf of `jvp`'s primals and its tangent, in the same shape and dtype."""
    primal, tangent = inexact(primal, f"primals{place}"), inexact(tangent, f"tangents{place}")
    if tangent.shape != primal.shape:
        raise ValueError(
            f"tangents{place} has shape {tangent.shape}, but primals{place} has {primal.shape}"
        )
    if tangent.dtype.kind == "c" and primal.dtype.kind != "c":
        raise TypeError(f"tangents{place} is complex, but primals{place} is real")
    return primal, tangent if tangent.dtype == primal.dtype else tangent.astype(primal.dtype)


def inexact(value: Any, name: str) -> Any:
    """`value` as floats that later writes cannot change. Integers become float64."""
    value = settled(value)
    if needs_grad(value):
        return value
    value = snapshot(as_array(value))
    value = np.asarray(value) if is_concrete(value) or not hasattr(value, "dtype") else value
    if value.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, but has dtype {value.dtype}")
    return value if value.dtype.kind in "fc" else value.astype(np.float64)


def as_results(values: Sequence[Any], given_tensors: bool) -> list[Any]:
    """All of `values` as tensors, or all as arrays if no tensor came in and none has a graph."""
    if given_tensors or any(map(needs_grad, values)):
        return [value if needs_grad(value) else wrap(_own(value)) for value in values]
    return [_own(value) for value in values]


def differentiable(result: Tensor) -> Any:
    """`result` on the tape. A derivative may be constant, and its own derivative is then zero."""
    if result.requires_grad:
        return result
    return results_of(Node("constant", (), lambda _: (), linear=True), [result.data])[0]


def _own(value: Any) -> Array:
    value = data_of(value)
    if is_concrete(value):
        return np.array(value)
    return trace.own(value) if (trace := jit_trace.get()) else value


class Level:
    """One call of `jvp`. It is open inside a `with` block.

    Args:
        expects_gradient: Whether its results are likely to be differentiated. A model's parameters
            need gradients even where only a tangent is asked for, so they alone are no sign of it.
    """

    def __init__(self, expects_gradient: bool = True) -> None:
        self.expects_gradient = expects_gradient
        self.recording = grad_enabled.get()  # whether anything outside wants a gradient
        self.duals: dict[Tensor, tuple[Any, Any]] = {}  # each tensor's primal value and tangent

    def __enter__(self) -> Level:
        levels.append(self)
        hooks.after_op.append(self._push_forward)
        return self

    def __exit__(self, *exception: object) -> None:
        hooks.after_op.remove(self._push_forward)
        levels.remove(self)
        for tensor, (primal, _) in self.duals.items():  # it may be used after this call has ended
            share_tangent(primal, tensor)
        self.duals = {}

    def join(self, primal: Any, tangent: Any) -> Any:
        """A tensor that has this value and this tangent, where None stands for zero."""
        if tangent is None:
            return primal
        if not self.recording:
            primal, tangent = data_of(primal), data_of(tangent)
        if needs_grad(primal) and not primal.immutable:
            primal = variable(primal)
        tensor = variable(primal)
        self.duals[tensor] = primal if needs_grad(primal) else tensor.data, tangent
        return tensor

    def label(self, tensors: Sequence[Tensor], primals: Any, tangents: Any) -> None:
        """Note a primal value and a tangent for each result of a node."""
        for tensor, primal, tangent in zip(tensors, primals, tangents, strict=True):
            if tensor.requires_grad:
                self.duals[tensor] = primal, tangent

    def split(self, value: Any) -> tuple[Any, Any]:
        """The inverse of `join`."""
        if needs_grad(value) and value in self.duals:
            return self.duals[value]
        return value if self.recording else data_of(value), None

    @grad_mode(True)
    def split_all(self, values: Iterable[Any]) -> tuple[list[Any], list[Any]]:
        """The primals of all of `values`, and their tangents."""
        pairs = [self.split(value) for value in values]
        return [primal for primal, _ in pairs], [tangent for _, tangent in pairs]

    def _push_forward(self, node: Node, results: Sequence[Tensor]) -> None:
        """Give the results of an op their tangents, if one of its inputs has one at this level."""
        if innermost(node.inputs) is not self:
            return
        primals, tangents = self.split_all(node.inputs)
        inputs = [primal if needs_grad(primal) else None for primal in primals]
        below = dataclasses.replace(node, inputs=inputs)  # the same op, on the primal values
        has_graph = any(tensor is not None for tensor in inputs)
        values = results_of(below, node.results) if has_graph else node.results
        if any(tangent is not None for tangent in tangents):
            slopes = _tangents(below, tangents)
        else:
            slopes = [None] * len(results)
        self.label(results, values, slopes)


def innermost(values: Iterable[Any]) -> Level | None:
    """The newest level at which any of `values` has a tangent."""
    tensors = [value for value in values if needs_grad(value)] if levels else []
    return next((lv for lv in levels[::-1] if any(t in lv.duals for t in tensors)), None)


def share_tangent(source: Any, tensor: Tensor) -> None:
    """Give `tensor` the tangent of `source`, which has the same values, if that has one."""
    for level in levels[::-1]:
        if isinstance(source, Tensor) and source in level.duals:
            level.duals[tensor] = level.duals[source]


def _tangents(node: Node, tangents: Sequence[Any]) -> list[Any]:
    """The tangent of each result of a node, from that of each input."""
    sources = [*node.inputs, *tangents]
    record = any(map(needs_grad, sources))
    try:
        return transposed(node, replay(node, [t is not None for t in tangents]), tangents, record)
    except NoSuchDerivative as error:
        if not (record and node.op):
            raise
        # The backward pass on arrays may still give the tangent. Raise only if that tangent is
        # differentiated in turn.
        slopes = transposed(node, node.backward, tangents, record=False)
        return [dead_end(error, sources, slope) for slope in slopes]


def transposed(node: Node, backward: Any, tangents: Sequence[Any], record: bool) -> list[Any]:
    """Apply the transpose of a node's backward pass to the tangents of its inputs."""
    probes = [probe(y) if y.dtype.kind in "fc" else np.zeros_like(y) for y in node.results]
    with on_tensors(node), np.errstate(all="ignore"):
        grads = node.one_for_each_input(backward(*probes))
    seeds: list[Any] = []
    grad: Any
    for grad, tangent in zip(grads, tangents):  # noqa: B905
        if tangent is not None and isinstance(grad, Sparse):
            grad, tangent = grad.values, tangent[grad.at]
        if tangent is not None and needs_grad(grad):
            if tangent.shape != grad.shape:  # the input was broadcast
                tangent = tangent + np.zeros_like(grad.data, tangent.dtype)
            seeds.append((grad, tangent))
    slopes = iter(gradients(seeds, [p for p in probes if isinstance(p, Tensor)], record))
    return [next(slopes) if isinstance(p, Tensor) else None for p in probes]


def probe(result: Array) -> Tensor:
    """A `dy` at which to differentiate a backward pass. That is linear, so any value would do.

    The value is small but not zero, in case a backward pass clips large gradients or skips zeros.
    """
    return variable(np.zeros_like(result) + 2.0**-20)
