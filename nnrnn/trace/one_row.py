"""The weights' gradients of a step that is written for one sequence.

Such a step is traced on a batch of one row, so its backward pass never sums over the batch. That
sum is put in here, wherever a gradient passes from a row's value to one that all rows share. What
lies beyond, such as the backward pass of `np.exp(w)`, then runs once, after the loop.
"""

from typing import Any

import numpy as np

from ..autograd import Backward, data_of, hooks
from ..autograd.gradients import unbroadcast
from ..autograd.modes import guarding
from ..autograd.tape import Node
from .batched import Batched, Order
from .complex_pairs import ComplexPair
from .unbatched import Total, Unbatched


def summing_over_rows(node: Node) -> Backward:
    """The backward pass of a node of the tape, with those sums."""
    own: Any = hooks.guarded_backward(node) if guarding.get() else node.backward

    def backward(*upstream: Any) -> list[Any]:
        grads = list(node.one_for_each_input(own(*upstream)))
        for i, (tensor, grad) in enumerate(zip(node.inputs, grads, strict=False)):
            value = data_of(tensor)
            if isinstance(value, Unbatched) and isinstance(grad, Batched | ComplexPair):
                grads[i] = _total(unbroadcast(grad, value, node.name))
        return grads

    return backward


def _total(grad: Any) -> Any:
    """The sum of one row's `grad` over all rows and steps."""
    if isinstance(grad, ComplexPair):
        return _total(grad.real) + 1j * _total(grad.imag)
    graph = grad.graph

    def node_of(value: Batched) -> Any:
        return Order.batch_first(graph, value.shape).read(value, graph.dtype)

    if [side.ndim for side in grad.factors] == [2, 2] and min(grad.shape) > 1:
        left, right = grad.factors  # many outer products add up to one matrix product
        total = Total(graph, node_of(left.T), node_of(right), len(right))
        return Unbatched(np.zeros(grad.shape, graph.dtype), total=total)
    flat = Unbatched(np.zeros(grad.size, graph.dtype), total=Total(graph, node_of(grad)))
    return flat.reshape(grad.shape)
