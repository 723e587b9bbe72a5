"""Gradients that are themselves on the tape, so that they can be differentiated.

No op has a second rule for this. A rule is NumPy code, so it also runs on tensors. To go back
through a node, its rule is run again on the node's input tensors, and then its backward pass on
gradients that are tensors. All of that is recorded like any other computation.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from ..gradients import Sparse, Totals, unbroadcast
from ..modes import grad_mode, replaying, switched
from ..node import Array, Backward, Node, numbers
from ..operation import ResultAndBackward, attach, op, snapshot
from ..tape import Seeds, walk
from ..tensor import Tensor, data_of, needs_grad, wrap
from ..trees import leaves
from .guard import Upstream, is_concrete, settled, walk_with_guard


class NoSuchDerivative(TypeError):
    """An op has a first derivative in reverse mode, and another one was asked for."""


def gradients(seeds: Seeds, inputs: Sequence[Tensor], record: bool, through: bool = True) -> Any:
    """The gradient of each of `inputs`, or None if no seed depends on it. The graph is kept.

    Args:
        seeds: Pairs of a tensor and its gradient.
        inputs: Leaves, or any other tensors.
        record: Whether the walk goes on the tape.
        through: Whether to walk on from one of the inputs to another that it depends on.
    """
    passable = _between([tensor for tensor, _ in seeds], inputs, through)
    if not record:
        seeds = [(tensor, data_of(grad)) for tensor, grad in seeds]
        with grad_mode(False):
            totals, _ = walk_with_guard(
                walk, seeds, lambda: _Selected(inputs, passable), guard_tracers=True
            )
        return [totals.sums.get(tensor) for tensor in inputs]
    recorded = _Recorded(inputs, passable)
    with grad_mode(True), np.errstate(invalid="ignore", divide="ignore"):
        walk(seeds, recorded, functools.partial(_pull_back, needed=passable | set(inputs)))
        return [recorded.take(tensor) if tensor in recorded.sums else None for tensor in inputs]


def variable(value: Any) -> Tensor:
    """A new tensor to differentiate with respect to. If `value` needs a gradient, it gets it."""
    if needs_grad(value):
        return _alias(value, snapshot(value))
    value = snapshot(value) if isinstance(value, Tensor) else value
    return wrap(value, requires_grad=True, index=next(numbers))


def age(tensor: Tensor) -> int:
    """A number that orders tensors by when they were made. A user's leaf counts as the oldest."""
    return tensor.index if tensor.node is None else tensor.node.number


def _alias(tensor: Tensor, value: Array) -> Tensor:
    return attach("identity", [tensor], [value], lambda dy: (dy,), linear=True)[0]


def _between(outputs: Sequence[Tensor], inputs: Sequence[Tensor], through: bool) -> set[Tensor]:
    """The tensors whose nodes the walk must go through to get from `outputs` to `inputs`."""
    ends, oldest = set(inputs), min(map(age, inputs), default=0)
    found, stack = set(), list(outputs)
    while stack:
        tensor = stack.pop()
        if tensor.node and tensor.node.number > oldest and tensor not in found:  # noqa: SIM102
            if through or tensor not in ends:
                found.add(tensor)
                stack += [source for source in tensor.node.inputs if source is not None]
    passable: set[Tensor] = set()
    for tensor in sorted(found, key=age):
        node: Any = tensor.node
        # A freed node has lost its inputs. Visit it, so that the walk raises the usual error.
        if node.backward is None or any(t in ends or t in passable for t in node.inputs):
            passable.add(tensor)
    return passable


class _Selected(Totals):
    """The gradients of some tensors only, so that the walk skips what does not lead to them."""

    def __init__(self, inputs: Sequence[Tensor], passable: set[Tensor]) -> None:
        super().__init__()
        self.inputs, self.passable = set(inputs), passable

    def add(self, tensor: Any, grad: Array, source: Any, siblings: Sequence[Array]) -> bool:
        goes_on = tensor in self.passable
        if not goes_on and tensor not in self.inputs:
            return False
        return self.accept(tensor, grad, source, siblings) and goes_on

    accept = Totals.add

    def take(self, tensor: Any) -> Array:
        self.keep_all = tensor in self.inputs
        return super().take(tensor)


class _Recorded(_Selected):
    """Selected gradients that are added up on the tape. One op joins a tensor's sparse ones."""

    def accept(self, tensor: Any, grad: Array, source: Any, siblings: Sequence[Array]) -> bool:
        if type(grad) is not Sparse:
            grad = unbroadcast(grad, tensor.data, source.name if source else "the output")
        self.sums.setdefault(tensor, []).append(grad)
        return len(self.sums[tensor]) == 1

    def take(self, tensor: Any) -> Array:
        parts = self.sums.pop(tensor)
        dense = [part for part in parts if type(part) is not Sparse]
        if sparse := [part for part in parts if type(part) is Sparse]:
            dense.append(_scatter(sparse, tensor.data))
        total = sum(dense[1:], dense[0])
        if tensor in self.inputs:
            self.sums[tensor] = [total]
        return total


def _scatter(parts: Sequence[Sparse], like: Array) -> Array:
    """The sum of sparse gradients, as a dense one."""
    total, places = np.zeros_like(like), [part.at for part in parts]
    for at, values in parts:
        Sparse(at, data_of(values)).add_to(total)
    sources = [values if needs_grad(values) else None for _, values in parts]
    if all(source is None for source in sources):
        return total
    return attach("scatter", sources, [total], lambda dy: [dy[at] for at in places], linear=True)[0]


def _pull_back(node: Node, upstream: list[Array], needed: set[Tensor]) -> Sequence[Array]:
    """`node.pull_back`, on the tape."""
    if node.backward is None:
        return node.pull_back(upstream)
    try:
        backward = replay(node, [tensor in needed for tensor in node.inputs])
        with on_tensors(node):
            if not node.kind.guarded:
                return node.pull_back(upstream, backward)
            return node.pull_back(upstream, lambda *dys: _TensorUpstream.run(backward, dys))
    except NoSuchDerivative as error:
        # The gradient itself is known. Raise only if it is differentiated in turn.
        sources = [tensor for tensor in node.inputs if tensor is not None]
        seeds = [
            (wrap(result, True, node, index), grad)
            for index, (result, grad) in enumerate(zip(node.results, upstream, strict=True))
            if grad is not None
        ]
        totals = gradients(seeds, sources, record=False, through=False)
        unsent: dict[Any, Array] = dict(zip(sources, totals, strict=True))
        return [dead_end(error, [*sources, *upstream], unsent.pop(t, None)) for t in node.inputs]


def dead_end(error: NoSuchDerivative, sources: Sequence[Any], value: Array) -> Tensor | None:
    """A tensor of `value` that depends on `sources`, and whose backward pass raises `error`."""
    message, cause = str(error), error.__cause__

    def refuse(*_: Any) -> NoReturn:
        raise NoSuchDerivative(message) from cause

    inputs = [source for source in sources if needs_grad(source)]
    return None if value is None else attach("refusal", inputs, [value], refuse, linear=True)[0]


def replay(node: Node, wanted: Sequence[bool]) -> Backward:
    """The node's backward pass as a function that is differentiable in the node's inputs too."""
    assert node.backward is not None
    if node.kind.linear or (node.kind.guarded and all(tensor is None for tensor in node.inputs)):
        return node.backward
    with on_tensors(node):
        if node.kind.rule is None:
            raise TypeError("its backward pass works on arrays only")
        # A leaf may have been overwritten since. The rule must see the values that it saw then.
        args = [
            value if tensor is None else tensor if tensor.data is value else _alias(tensor, value)
            for tensor, value in zip(node.inputs, node.arrays, strict=True)
        ]
        options = dict(node.options or {})
        if "wanted" in options:
            options["wanted"] = wanted
        results, backward = node.kind.rule(*args, **options)
        if not node.kind.fresh and not all(map(_agree, leaves(results), node.results)):
            raise ValueError("it gave another result the second time. Pass in any random numbers")
    return backward  # type: ignore[no-any-return]


def _agree(again: Any, first: Array) -> bool:
    """Whether a rule gave the same result both times, up to rounding."""
    if not (is_concrete(again := data_of(again)) and is_concrete(first)):
        return True
    size = np.abs(first[np.isfinite(first)] * 1.0).max(initial=0)
    return bool(np.allclose(again, first, rtol=1e-3, atol=1e-3 * size, equal_nan=True))


@contextmanager
def on_tensors(node: Node) -> Iterator[None]:
    """Run an op's own code on tensors, and name the op if that fails."""
    try:
        with switched(replaying, node.kind.guarded):
            yield
    except (NoSuchDerivative, MemoryError):
        raise
    except Exception as error:
        raise NoSuchDerivative(
            f"{node.name} has a first derivative in reverse mode only. For forward mode and for "
            "higher orders, its rule and its backward pass must also run on tensors: write them "
            f"with differentiable NumPy calls, and assign to no element. What failed: {error}"
        ) from error


class _TensorUpstream(Upstream):
    """The guard against `0 * NaN` (see guard.py), for a backward pass that is being recorded.

    A plain `np.where(dy == 0, 0, dy * slope)` would lose the derivative with respect to `dy` where
    `dy` is zero. The ops below give the same value, and keep that derivative.
    """

    def scale(self, slope: Any, divide: bool) -> Upstream:
        if not needs_grad(slope) and self.is_harmless(data_of(slope), divide):
            return _TensorUpstream(self.value / slope if divide else self.value * slope)
        return _TensorUpstream((_over if divide else _times)(self.value, settled(slope)))


@op
def _times(dy: Array, slope: Array) -> ResultAndBackward:
    """`dy * slope`, and zero where `dy` is."""
    return np.where(dy == 0, 0, dy * slope), lambda dz: (dz * slope, _joint(dy, dz))


@op
def _over(dy: Array, divisor: Array) -> ResultAndBackward:
    """`dy / divisor`, and zero where `dy` is."""

    def backward(dz: Array) -> tuple[Array, Array]:
        ddy = dz / divisor
        return ddy, -_joint(_over(dy, divisor), ddy)

    return np.where(dy == 0, 0, dy / divisor), backward


@op
def _joint(a: Array, b: Array) -> ResultAndBackward:
    """The product of two gradients, and zero where either is."""
    return np.where((a == 0) | (b == 0), 0, a * b), lambda dz: (_joint(dz, b), _joint(a, dz))
