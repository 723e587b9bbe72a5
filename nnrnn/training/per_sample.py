"""The gradient of each sample's own loss.

By definition that is one forward and one backward pass for each sample. Where the rows of a model
are known to be independent, one pass over the whole batch is enough. The gradient of each
intermediate value then already has a row for each sample. Only the ops that read a parameter sum
over the rows, so only their backward passes are run one row at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import blas
from ..autograd import OPS, Array, Backward, Tensor, broadcast_to, data_of, layer_norm, needs_grad
from ..autograd.gradients import conjugated, has_nan, or_zeros, own, unbroadcast
from ..autograd.modes import grad_mode, switched
from ..autograd.sparse import Sparse
from ..autograd.tape import Node, Seeds, history, walk
from ..autograd.tensor import seed_for
from ..autograd.transforms.derivatives import check_size
from ..autograd.transforms.forward import innermost
from ..autograd.transforms.higher_order import gradients, variable
from ..autograd.trees import leaves, map_leaves, members, rebuild
from ..checkpoint.description import in_library
from ..loop.by_row import by_row
from ..nn import Module
from ..nn.layers import affine, rms_norm
from ..nn.native import natively
from ..recurrent import Cell
from .data import Batch
from .fitting.calling import Criterion, Measure, forward
from .fitting.sources import Stored
from .losses import BY_ELEMENT

# nnrnn's activation functions, which treat each element on its own, as NumPy's ufuncs do.
_ELEMENTWISE = [OPS[name] for name in ("abs", "exp", "relu", "sigmoid", "softplus", "tanh")]


def per_sample_grads(
    model: Module,
    x: Any,
    y: Any,
    *,
    loss: Measure,
    lengths: Any = None,
    per_step: bool | None = None,
) -> dict[str, Array]:
    """For each sample, the gradient that a batch of that sample alone would give.

    No `.grad` is written, and the model stays in its mode.

    Args:
        model: Any module that `fit` can train.
        x: The inputs, as for `fit`: an array, a list of sequences, or a tuple or dict of those.
        y: The targets, likewise.
        loss: A function of `(output, target)`, as for `fit`.
        lengths: The real length of each row of a padded `x`.
        per_step: Whether the model has an output for each step, as for `fit`.

    Returns:
        A `(batch, *parameter.shape)` array for each parameter that is not frozen, by name.
        If `x` or `y` needs a gradient, they are tensors that can be differentiated in turn.

    Example:
        ```python
        model = nnrnn.Network(nnrnn.GRU(2, 4), nnrnn.Linear(4, 3))
        grads = nnrnn.per_sample_grads(model, np.ones((2, 5, 2)), [0, 2], loss=nnrnn.cross_entropy)
        assert grads["head.weight"].shape == (2, 3, 4)
        ```
    """
    criterion = Criterion("loss", loss)
    batch = Stored(model, criterion, x, y, lengths, per_step=per_step).samples.batch()
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    parameters: list[Tensor] = list(named.values())
    shape = batch.size, sum(p.size for p in parameters)
    check_size("the table of per-sample gradients", shape, model.dtype)

    # If the data or the parameters are on the tape, the gradients must be recorded on it too.
    computed = [p for p in parameters if p.node or innermost([p])]  # as in `functional_call`
    record = any(map(needs_grad, leaves((x, y, computed))))
    if record:
        batch = batch._replace(x=_with_history(batch.x, x), y=_with_history(batch.y, y))
    with grad_mode(True), blas.single_threaded():
        grads = None
        if batch.size > 1 and not record and _has_independent_rows(model):
            grads = _in_one_pass(model, criterion, batch, parameters)
        if grads is None:
            rows = (_row_of(batch, row) for row in range(batch.size))
            grads = _stacked(
                [_gradients(criterion, forward(model, r), r, parameters, record) for r in rows]
            )
        return {name: conjugated(grad) for name, grad in zip(named, grads, strict=True)}


def _with_history(arrays: Any, given: Any) -> Any:
    """The padded `arrays`, with the user's own tensors in place of their values."""
    if not any(map(needs_grad, leaves(given))):
        return arrays
    if isinstance(given, list):
        raise TypeError(
            "a list of tensors would lose their gradients. Pass one padded tensor, and lengths."
        )
    if isinstance(given, Tensor):
        return given[tuple(map(slice, arrays.shape))]
    return rebuild(arrays, {key: _with_history(part, given[key]) for key, part in members(arrays)})


def _row_of(batch: Batch, row: int) -> Batch:
    names = "x", "y", "lengths", "label_lengths", "rows"
    parts = {name: getattr(batch, name) for name in names}
    return batch._replace(**map_leaves(lambda array: array[row : row + 1], parts))


def _gradients(
    loss: Criterion, output: Any, batch: Batch, inputs: Sequence[Tensor], record: bool = False
) -> list[Array]:
    value, _ = loss(output, batch)
    if not isinstance(value, Tensor):
        raise TypeError(f"loss must return a Tensor, but returned a {type(value).__name__}")
    seeds = [(value, seed_for(value, None, "per_sample_grads()"))] if inputs else []
    return list(map(or_zeros, gradients(seeds, inputs, record), map(data_of, inputs)))


def _stacked(rows: Sequence[Sequence[Array]]) -> list[Array]:
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _has_independent_rows(part: Any) -> bool:
    """Whether all the code that could mix the rows of a batch is the library's.

    The step of a user's cell is allowed, since every step is checked for mixing its rows.
    """
    if isinstance(part, Cell):
        cells = [module for _, module in part.named_modules() if isinstance(module, Cell)]
        return all(in_library(cell.init_hidden) and in_library(cell.noise) for cell in cells)
    if isinstance(part, Module):
        return in_library(type(part)) and all(_has_independent_rows(m) for _, m in members(part))
    if isinstance(part, np.ufunc):
        return part.signature is None
    if callable(part):
        return part in _ELEMENTWISE
    return all(_has_independent_rows(member) for _, member in members(part))


class _CannotSplit(Exception):
    """An op reads a parameter in a way that is not known to be separate by row."""


def _in_one_pass(
    model: Module, loss: Criterion, batch: Batch, parameters: list[Tensor]
) -> list[Array] | None:
    """The gradients from one pass over the batch, or None if they need a pass for each row."""
    with switched(by_row):
        output = forward(model, batch)
    seeds, weights = _seeds(loss, output, batch, parameters), set(parameters)

    def backward_of(node: Node) -> Backward:
        def backward(*upstream: Array) -> list[Array]:
            grads = list(node.one_for_each_input(node.backward(*upstream)))  # type: ignore[misc]
            read = [i for i, tensor in enumerate(node.inputs) if tensor in weights]
            if read and (node.op or node.linear):  # a loop splits by row itself
                for i, grad in zip(
                    read, _split(node, upstream[0], grads, read, batch), strict=True
                ):
                    grads[i] = grad
            return grads

        return backward

    path, _ = history(tensor for tensor, _ in seeds)
    try:
        grads = walk(seeds, path, parameters, backward_of, by_row=parameters)
    except _CannotSplit:
        return None
    if any(map(has_nan, grads.values())):  # the usual walk can tell a real NaN from `0 * inf`
        return None
    return [
        own(grads[p]) if p in grads else np.zeros((batch.size, *p.shape), p.dtype)
        for p in parameters
    ]


def _seeds(loss: Criterion, output: Any, batch: Batch, parameters: list[Tensor]) -> Seeds:
    """The gradients that start the backward pass, such that each row gets that of its own loss."""
    if loss.function in BY_ELEMENT:
        options = loss.keywords_for(output, batch)
        losses = loss.function(output, batch.y, reduction="none", **options)
        counts = np.full(batch.size, math.prod(losses.shape[1:]))
        if "lengths" in options:
            counts = options["lengths"] * math.prod(losses.shape[2:])
        shares = (1 / np.maximum(counts, 1)).astype(losses.dtype)
        return [(losses, np.broadcast_to(shares, losses.shape[::-1]).T)]
    # Any other loss may mix its rows or read parameters, so it is called on each row alone.
    rows, outputs = [], leaves(output)
    for row in range(batch.size):
        one = map_leaves(lambda part, row=row: variable(part.data[row : row + 1]), output)
        rows.append(_gradients(loss, one, _row_of(batch, row), [*leaves(one), *parameters]))
    grads = _stacked(rows)
    of_outputs = [grad[:, 0] for grad in grads[: len(outputs)]]
    return list(zip([*outputs, *parameters], of_outputs + grads[len(outputs) :], strict=True))


def _split(node: Node, dy: Array, grads: list[Array], read: list[int], batch: Batch) -> list[Array]:
    """For each row, the gradients of the inputs numbered `read`, which are the op's parameters."""
    steps = batch.real_steps()
    if dy.shape[:1] == (batch.size,):
        rows: list[Any] = [slice(row, row + 1) for row in range(batch.size)]
    elif dy.shape[:2] == (1, steps.sum()):  # the real steps of all rows, packed into one sequence
        rows = [
            np.s_[:, end - count : end] for end, count in zip(steps.cumsum(), steps, strict=True)
        ]
    else:
        raise _CannotSplit
    values = [data_of(node.inputs[i]) for i in read]
    if node.op is broadcast_to and dy.shape[1:] == values[0].shape:  # a learnt initial state
        return [dy]
    if type(grads[0]) is Sparse and read == [0]:  # an embedding
        (ids,) = grads[0].at
        return [np.stack([Sparse((ids[row],), dy[row]).dense(values[0]) for row in rows])]
    if node.op not in (affine, natively, layer_norm, rms_norm):
        raise _CannotSplit
    rule: Callable[..., Any] = node.rule  # type: ignore[assignment]
    options = node.options or {}
    if node.op is natively:
        rule, options = options["function"].rule, {"wanted": options["wanted"]}
    if "wanted" in options:
        options = options | {"wanted": [i in read for i in range(3)]}
    x, *others = node.arrays
    shares = []
    for row in rows:
        grads = rule(x[row], *others, **options)[1](dy[row])
        shares.append(
            [unbroadcast(grads[i], v, node.name) for i, v in zip(read, values, strict=True)]
        )
    return _stacked(shares)
