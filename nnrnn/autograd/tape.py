"""The tape, and the walk that reads it backwards.

Every op leaves a `Node` that knows its inputs and how to turn the gradient of its results into
the gradient of those inputs. Nodes are numbered as they are made, so visiting them from the
highest number down reaches each one only after everything that used its results.

The tape is no list: it is the nodes that can be reached from a tensor through their `inputs`. On a
first reading of `walk`, pass over `sparse`, `vetted`, `by_row` and the guard against NaN.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import hooks
from .gradients import Array, Vetted, has_nan, or_zeros, own, read_only, unbroadcast
from .modes import guarding, switched
from .sparse import Sparse, SparseSum

if TYPE_CHECKING:
    from .tensor import Tensor

#: Takes one gradient for each result of an op, and returns one for each input.
Backward: TypeAlias = Callable[..., Any]

#: Where a walk starts: tensors, each with the gradient of the loss with respect to it.
Seeds: TypeAlias = "Sequence[tuple[Tensor, Array]]"

#: Gives each node a higher number than every node before it.
numbers = itertools.count(1)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One call of an op. It holds no tensor that it produced, so the graph has no cycles.

    A first derivative needs only `inputs` and `backward`. The attributes from `rule` on are for
    `transforms/`, which runs the op again to get other derivatives.

    Attributes:
        name: The op's name, for messages and drawings.
        inputs: The tensors that need a gradient, with None for any other argument.
        backward: The op's backward pass, or None once the node is freed.
        results: The arrays that the op returned.
        rule: Computes the results and the backward pass again, from tensors in place of arrays.
        arrays: The rule's positional arguments, as they were.
        options: Its keyword arguments.
        op: The function that `@op` made of the rule, or None for a node made by `attach`.
        linear: The backward pass reads no input, so it serves for tensors as it is.
    """

    name: str
    inputs: Sequence[Tensor | None]
    backward: Backward | None
    results: Sequence[Array] = ()
    rule: Callable[..., Any] | None = None
    arrays: Sequence[Any] = ()
    options: dict[str, Any] | None = None
    op: Any = None
    linear: bool = False
    number: int = field(default_factory=numbers.__next__, init=False)

    def one_for_each_input(self, grads: Any) -> Sequence[Array]:
        """What the backward pass returned, as a sequence. A single gradient may come bare."""
        grads = grads if type(grads) in (tuple, list, Vetted) else (grads,)
        if len(grads) < len(self.inputs) and any(t is not None for t in self.inputs[len(grads) :]):
            raise ValueError(
                f"the backward pass of {self.name} returned {len(grads)} gradient(s), but "
                f"input {len(grads)} needs one too. Return a tuple with one for each input."
            )
        return grads  # type: ignore[no-any-return]


def history(
    tensors: Iterable[Tensor], stop: Callable[[Tensor], bool] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """`tensors` and all that they depend on: the results of ops, newest first, and the leaves.

    A tensor for which `stop` is true counts as a leaf.
    """
    results, leaves = [], []
    found, stack = set(), list(tensors)
    while stack:
        tensor = stack.pop()
        if tensor is not None and tensor not in found:
            found.add(tensor)
            if tensor.node is None or (stop and stop(tensor)):
                leaves.append(tensor)
            else:
                results.append(tensor)
                stack += tensor.node.inputs  # type: ignore[arg-type]
    return sorted(results, key=attrgetter("node.number"), reverse=True), leaves


@np.errstate(invalid="ignore", divide="ignore")  # 0 * inf and 0 / 0 are for the guard to judge
def walk(
    seeds: Seeds,
    path: Sequence[Tensor],
    targets: Collection[Tensor],
    backward_of: Callable[[Node], Backward] | None = None,
    *,
    by_row: Collection[Tensor] = (),
    sparse_sum: type[SparseSum] = SparseSum,
) -> dict[Tensor, Array]:
    """Carry gradients from the seeds back along the tape: reverse mode.

    Args:
        seeds: Pairs of a tensor and the gradient of the loss with respect to it.
        path: The results whose ops to go back through, newest first.
        targets: The tensors whose gradients to return.
        backward_of: Gives another backward pass for a node, to run in place of its own.
        by_row: Targets whose gradients come with an axis for the rows of a batch, and keep it.
        sparse_sum: The class that adds up the gradients that indexing gives.

    Returns:
        The gradient of each target that the seeds depend on. It is read-only if it may be shared.
    """
    if backward_of is None and guarding.get():
        backward_of = hooks.guarded_backward
    kept, needed, by_row = set(targets), {*path, *targets}, set(by_row)
    sums: dict[Tensor, Array] = {}  # the gradient of each tensor, so far
    sparse: dict[Tensor, SparseSum] = {}  # and the part of it that indexing gave
    vetted: set[Tensor] = set()  # the tensors whose sum is a single `Vetted` gradient

    def add(tensors: Iterable[Any], grads: Sequence[Array], source: str) -> None:
        for tensor, grad in zip(tensors, grads):  # noqa: B905
            if grad is None or tensor not in needed:
                continue
            if isinstance(grad, Sparse):
                sparse.setdefault(tensor, sparse_sum(tensor.data)).add(grad)
                continue
            grad = grad if tensor in by_row else unbroadcast(grad, tensor.data, source)
            if tensor in sums:
                # A tensor that several ops read gets the sum of their gradients. This is `+=`, but
                # into a new array, since `a + b` hands one array to both of its inputs.
                sums[tensor] = sums[tensor] + grad
                vetted.discard(tensor)
            else:
                sums[tensor] = grad
                if isinstance(grads, Vetted):
                    vetted.add(tensor)

    add([tensor for tensor, _ in seeds], [grad for _, grad in seeds], "the output")
    for node, results in itertools.groupby(path, attrgetter("node")):
        if node.backward is None:
            raise _freed(node)
        # Every op that read these results has been visited, so their sums are complete.
        upstream: list[Array] = [None] * len(node.results)
        is_reached = False
        for tensor in results:
            if tensor in sparse:
                add([tensor], sparse.pop(tensor).result(), "indexing")
            if tensor in sums:
                grad = sums[tensor] if tensor in kept else sums.pop(tensor)
                upstream[tensor.index], is_reached = read_only(grad), True
        if not is_reached:
            continue
        backward = node.backward if backward_of is None else backward_of(node)
        grads = backward(*map(or_zeros, upstream, node.results))
        add(node.inputs, node.one_for_each_input(grads), node.name)
    for tensor, part in sparse.items():
        add([tensor], part.result(), "indexing")

    # A NaN may be only `0 * NaN`, from a branch that the loss never read. Then walk again, guarded.
    if backward_of is None and any(has_nan(sums[tensor]) for tensor in sums.keys() - vetted):
        with switched(guarding):
            return walk(seeds, path, targets, by_row=by_row)
    return {tensor: grad if tensor in vetted else read_only(grad) for tensor, grad in sums.items()}


def free(results: Iterable[Tensor]) -> None:
    """Let go of everything that the backward passes of these results' ops needed."""
    for node in map(attrgetter("node"), results):
        node.backward = node.rule = node.options = None
        node.inputs = node.arrays = node.results = ()


def _freed(node: Node) -> RuntimeError:
    return RuntimeError(
        f"backward() reached a result of {node.name} whose graph an earlier backward() has freed. "
        "To carry a state into the next update, detach it: state = nnrnn.detach(state). To go "
        "through one graph twice, pass retain_graph=True the first time."
    )


def backpropagate(
    seeds: Iterable[tuple[Tensor, Array]],
    *,
    retain_graph: bool = False,
    keep_all: bool = False,
    copy: bool = False,
) -> dict[Tensor, Array]:
    """The gradient of each leaf that the seeds depend on. Nothing is written to any `.grad`.

    Args:
        seeds: Pairs of a tensor and the gradient of the loss with respect to it.
        retain_graph: Keep what the backward passes saved, so that they can run again.
        keep_all: Also return the gradient of every tensor between the seeds and the leaves.
        copy: Make each gradient a writable array that nobody else holds.
    """
    seeds = list(seeds)
    results, leaves = history(tensor for tensor, _ in seeds)
    grads = walk(seeds, results, results + leaves if keep_all else leaves)
    if not retain_graph:
        free(results)
    return {tensor: own(grad) for tensor, grad in grads.items()} if copy else grads
