"""Refusing a loss or metric that pairs each output with every target.

With an output `(n, 1)` and a target `(n,)`, `output - target` is `(n, n)`, and its mean looks like
a loss. A function may just as well match the two itself, so the shapes that it computes decide.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ...autograd import Tensor
from ...autograd.modes import grad_enabled, switched
from ...autograd.tape import history
from ...autograd.trees import leaves, map_leaves


def differ_by_an_axis(output: Any, target: Any) -> bool:
    """Whether an output and a target have the same shape but for a last axis of size 1."""
    pairs = [(a.shape, b.shape) for a in leaves(output) for b in leaves(target)]
    return any(a == (*b, 1) or b == (*a, 1) for a, b in pairs)


def call_watched(name: str, function: Callable[[Any, Any], Any], output: Any, target: Any) -> Any:
    """`function(output, target)`, unless an operation in it broadcasts so. `name` is its role."""

    def check(before: tuple[int, ...], after: tuple[int, ...]) -> None:
        if _is_all_pairs(before, after):
            raise ValueError(
                f"{name} broadcasts the shape {before} to {after}, which pairs each output with "
                "every target. Give both the same shape, with y[..., None] or y[..., 0]."
            )

    class Watched(np.ndarray):
        """An array that checks what NumPy makes of it. A metric gets arrays, which have no tape."""

        def __array_wrap__(self, result: Any, context: Any = None, scalar: bool = False) -> Any:
            check(self.shape, result.shape)
            return result.view(Watched) if result.ndim else result[()]

        def __array_function__(self, *call: Any) -> Any:
            result = super().__array_function__(*call)
            return self.__array_wrap__(result) if isinstance(result, np.ndarray) else result

    def on_tape(part: Any) -> Any:  # an output in validation is not on it yet
        is_off = isinstance(part, Tensor) and not part.requires_grad and part.dtype.kind in "fc"
        return Tensor(part.data, requires_grad=True) if is_off else part

    if not any(isinstance(part, Tensor) for part in leaves(output)):
        return function(*map_leaves(lambda part: part.view(Watched), (output, target)))
    with switched(grad_enabled, True):
        value = function(output := map_leaves(on_tape, output), target)
    outputs = set(map(id, leaves(output)))  # the model's own part of the tape lies beyond these
    tensors = [value] if isinstance(value, Tensor) else []
    results: list[Any] = history(tensors, stop=lambda tensor: id(tensor) in outputs)[0]
    for result in results:
        for source in leaves(list(result.node.inputs)):
            check(source.shape, result.shape)
    return value


def _is_all_pairs(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Whether `after` is what `before` grows to against itself, with a last 1 added or removed."""
    for other in [(*before, 1), before[:-1] if before[-1:] == (1,) else before]:
        with suppress(ValueError):  # the two cannot be broadcast
            if after == np.broadcast_shapes(before, other) and math.prod(after) > math.prod(before):
                return True
    return False
