"""Gradients that are themselves on the tape, so that they can be differentiated.

No op has a second rule for this. A rule is NumPy code, so it also runs on tensors. To go back
through a node, its rule is run again on the node's input tensors, and then its backward pass on
gradients that are tensors. All of that is recorded like any other computation.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from ..gradients import Array, is_concrete
from ..modes import grad_mode, jit_trace, replaying, switched
from ..operation import ResultAndBackward, attach, op, snapshot
from ..sparse import Sparse, SparseSum
from ..tape import Backward, Node, Seeds, history, numbers, walk
from ..tensor import Tensor, data_of, needs_grad, wrap
from ..trees import leaves
from .guard import Upstream, guarded_backward, settled


class NoSuchDerivative(TypeError):
    """An op has a first derivative in reverse mode, and another one was asked for."""


def gradients(
    seeds: Seeds,
    inputs: Sequence[Tensor],
    record: bool,
    through: bool = True,
    *,
    by_row: Collection[Tensor] = (),
) -> Any:
    """The gradient of each of `inputs`, or None if no seed depends on it. The graph is kept.

    Args:
        seeds: Pairs of a tensor and its gradient.
        inputs: Leaves, or any other tensors.
        record: Whether the walk goes on the tape.
        through: Whether to walk on from one of the inputs to another that it depends on.
        by_row: Inputs whose gradients come with an axis for the rows of a batch, and keep it.
    """
    path = _between([tensor for tensor, _ in seeds], inputs, through)
    with grad_mode(record):
        if record:
            on_tape = functools.partial(_recorded_backward, needed={*path, *inputs})
            grads = walk(seeds, path, inputs, on_tape, by_row=by_row, sparse_sum=_RecordedSum)
        elif trace := jit_trace.get():
            grads = trace.walk([(y, data_of(dy)) for y, dy in seeds], path, inputs, by_row=by_row)
        else:
            seeds = [(tensor, data_of(grad)) for tensor, grad in seeds]
            # Tracers cannot be searched for NaN afterwards, so they are guarded from the start.
            concrete = all(is_concrete(tensor.data) and is_concrete(grad) for tensor, grad in seeds)
            grads = walk(seeds, path, inputs, None if concrete else guarded_backward, by_row=by_row)
    return [grads.get(tensor) for tensor in inputs]


def variable(value: Any) -> Tensor:
    """A new tensor to differentiate with respect to. If `value` needs a gradient, it gets it."""
    if needs_grad(value):
        return _alias(value, snapshot(value))
    value = snapshot(value) if isinstance(value, Tensor) else value
    return wrap(value, requires_grad=True, index=next(numbers))


def age(tensor: Tensor) -> int:
    """A number that orders tensors by when they were made. A user's leaf counts as the oldest.

    A leaf is the result of no node, so `variable` keeps its number in `index`.
    """
    return tensor.index if tensor.node is None else tensor.node.number


def _alias(tensor: Tensor, value: Array) -> Tensor:
    return attach("identity", [tensor], [value], lambda dy: (dy,), linear=True)[0]


def _between(outputs: Sequence[Tensor], inputs: Sequence[Tensor], through: bool) -> list[Tensor]:
    """The results whose ops the walk must go through to get from `outputs` to `inputs`."""
    ends, oldest = set(inputs), min(map(age, inputs), default=0)
    results, _ = history(outputs, stop=lambda t: age(t) <= oldest or (t in ends and not through))
    path = []
    for tensor in reversed(results):
        node: Any = tensor.node
        # A freed node has lost its inputs. Visit it, so that the walk raises the usual error.
        if node.backward is None or not ends.isdisjoint(node.inputs):
            path.append(tensor)
            ends.add(tensor)
    return path[::-1]


class _RecordedSum(SparseSum):
    """A sum of sparse gradients that goes on the tape, as one node however many they are."""

    def __init__(self, like: Array) -> None:
        super().__init__(like)
        self.parts: list[Sparse] = []

    def add(self, grad: Sparse) -> None:
        self.parts.append(grad)

    def result(self) -> list[Array]:
        total, places = np.zeros_like(self.like), [part.at for part in self.parts]
        for at, values in self.parts:
            Sparse(at, data_of(values)).add_to(total)
        sources: list[Any] = [values if needs_grad(values) else None for _, values in self.parts]
        if all(source is None for source in sources):
            return [total]
        return [
            *attach("scatter", sources, [total], lambda dy: [dy[i] for i in places], linear=True)
        ]


def _recorded_backward(node: Node, needed: set[Tensor]) -> Backward:
    """The node's backward pass, on the tape."""

    def backward(*upstream: Array) -> Any:
        try:
            again = replay(node, [tensor in needed for tensor in node.inputs])
            with on_tensors(node):
                return _TensorUpstream.run(again, upstream) if node.op else again(*upstream)
        except NoSuchDerivative as error:
            # The gradient itself is known. Raise only if it is differentiated in turn.
            sources = [tensor for tensor in node.inputs if tensor is not None]
            results = [wrap(y, True, node, index) for index, y in enumerate(node.results)]
            seeds = list(zip(results, upstream, strict=True))
            totals = gradients(seeds, sources, record=False, through=False)
            unsent: dict[Any, Array] = dict(zip(sources, totals, strict=True))
            return [
                dead_end(error, [*sources, *upstream], unsent.pop(t, None)) for t in node.inputs
            ]

    return backward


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
    if node.linear or (node.op and all(tensor is None for tensor in node.inputs)):
        return node.backward
    with on_tensors(node):
        if node.rule is None:
            raise TypeError("its backward pass works on arrays only")
        # A leaf may have been overwritten since. The rule must see the values that it saw then.
        args = [
            value if tensor is None else tensor if tensor.data is value else _alias(tensor, value)
            for tensor, value in zip(node.inputs, node.arrays, strict=True)
        ]
        options = dict(node.options or {})
        if "wanted" in options:
            options["wanted"] = wanted
        results, backward = node.rule(*args, **options)
        is_built_in = node.op and node.op.built_in
        if not is_built_in and not all(map(agree, leaves(results), node.results)):
            raise ValueError("it gave another result the second time. Pass in any random numbers")
    return backward  # type: ignore[no-any-return]


def agree(again: Any, first: Array) -> bool:
    """Whether a rule gave the same result both times, up to rounding."""
    if not (is_concrete(again := data_of(again)) and is_concrete(first)):
        return True
    size = np.abs(first[np.isfinite(first)] * 1.0).max(initial=0)
    return bool(np.allclose(again, first, rtol=1e-3, atol=1e-3 * size, equal_nan=True))


@contextmanager
def on_tensors(node: Node) -> Iterator[None]:
    """Run an op's own code on tensors, and name the op if that fails."""
    try:
        with switched(replaying, node.op is not None):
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


@op(built_in=True)
def _times(dy: Array, slope: Array) -> ResultAndBackward:
    """`dy * slope`, and zero where `dy` is."""
    return np.where(dy == 0, 0, dy * slope), lambda dz: (dz * slope, _joint(dy, dz))


@op(built_in=True)
def _over(dy: Array, divisor: Array) -> ResultAndBackward:
    """`dy / divisor`, and zero where `dy` is."""

    def backward(dz: Array) -> tuple[Array, Array]:
        ddy = dz / divisor
        return ddy, -_joint(_over(dy, divisor), ddy)

    return np.where(dy == 0, 0, dy / divisor), backward


@op(built_in=True)
def _joint(a: Array, b: Array) -> ResultAndBackward:
    """The product of two gradients, and zero where either is."""
    return np.where((a == 0) | (b == 0), 0, a * b), lambda dz: (_joint(dz, b), _joint(a, dz))
