"""The tape, and the walk that reads it backwards.

Every op leaves a `Node` that knows its inputs and how to turn the gradient of its results into
the gradient of those inputs. Nodes are numbered as they are made, so visiting them from the
highest number down reaches each one only after everything that used its results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, TypeAlias

from .gradients import Totals
from .node import Array, Node
from .transforms.guard import walk_with_guard

if TYPE_CHECKING:
    from .tensor import Tensor

#: Where a walk starts: tensors, each with the gradient of the loss with respect to it.
Seeds: TypeAlias = "Sequence[tuple[Tensor, Array]]"
PullBack: TypeAlias = Callable[[Node, list[Array]], Any]


def walk(seeds: Seeds, totals: Totals, pull_back: PullBack = Node.pull_back) -> list[Node]:
    """Carry gradients from the seeds back to the leaves, and return the nodes on the way."""
    queue: list[tuple[int, int, Any]] = []  # the results that have a gradient, newest first
    visited: list[Node] = []
    node: Any = None
    tensors, grads = [tensor for tensor, _ in seeds], [grad for _, grad in seeds]
    while True:
        for tensor, grad in zip(tensors, grads):  # noqa: B905
            if tensor is not None and grad is not None:
                # A tensor that several ops read gets the sum of their gradients.
                is_first = totals.add(tensor, grad, node, grads)
                if is_first and tensor.node is not None:
                    heappush(queue, (-tensor.node.number, tensor.index, tensor))
        if not queue:
            return visited

        node = queue[0][2].node
        upstream = [None] * len(node.results)  # one gradient for each result of this op
        while queue and queue[0][2].node is node:
            _, index, result = heappop(queue)
            upstream[index] = totals.take(result)
        tensors, grads = node.inputs, pull_back(node, upstream)
        visited.append(node)


def backpropagate(
    seeds: Iterable[tuple[Tensor, Array]],
    *,
    retain_graph: bool = False,
    keep_all: bool = False,
    copy: bool = False,
) -> dict[Tensor, Array]:
    """The gradient of each leaf that the seeds depend on.

    Nothing is written to any `.grad`, so an error half-way leaves them all as they were.

    Args:
        seeds: Pairs of a tensor and the gradient of the loss with respect to it.
        retain_graph: Keep what the backward passes saved, so that they can run again.
        keep_all: Also return the gradient of every tensor between the seeds and the leaves.
        copy: Make each gradient a writable array that nobody else holds.
    """
    totals, visited = walk_with_guard(walk, list(seeds), lambda: Totals(keep_all))
    if not retain_graph:
        for node in visited:
            node.free()
    return totals.private() if copy else totals.sums
