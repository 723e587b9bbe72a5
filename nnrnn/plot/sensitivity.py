"""How much each input step moves each output step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, Tensor, data_of
from ..autograd.modes import grad_mode
from ..autograd.tape import backpropagate, history
from ..nn import Embedding, Module
from ..nn.module import mode
from ..training.data import Batch
from ..training.fitting.calling import forward


def influence_matrix(model: Module, x: Any, **sequence_arguments: Any) -> np.ndarray:
    """How much each input step moves each output step, in eval mode.

    Args:
        model: A layer, a `Network`, or any module that treats the rows of a batch separately.
        x: One sequence: `(time, features)`, or `(time,)` token ids for an `Embedding`, whose
            vectors then count as the input.
        **sequence_arguments: `truncate`, and `mask`, `reset` or `context` without the batch axis.

    Returns:
        `(output steps, time)`: the Frobenius norm of the Jacobian of that output step with
        respect to that input step. A model with one output for the whole sequence gives one row.
        The real and imaginary parts of a complex value count as two elements.

    Example:
        ```python
        norms = nnrnn.plot.influence_matrix(nnrnn.GRU(2, 4), np.ones((5, 2)))
        assert norms[1, 0] > 0 and norms[0, 1] == 0  # no output depends on a later input
        ```
    """
    return jacobian_norms(model, data_of(arguments.numbers("x", x)), sequence_arguments)


def jacobian_norms(
    model: Module, x: Array, sequence_arguments: dict[str, Any], along: Array = None
) -> np.ndarray:
    """What `influence_matrix` returns.

    With `along`, which has a row for each output step, each output step is first reduced to one
    number: its dot product with that row.
    """
    tables = embedding_tables(model)
    if not (x.ndim == 2 or (x.ndim == 1 and tables)) or len(x) == 0:
        raise ValueError(f"x must be one sequence, (time, features), but has shape {x.shape}")
    # One backward pass gives one row of the Jacobian for each sequence in the batch. So fill a
    # batch with copies of the sequence, and start each copy from a different output element.
    copies = int(np.clip(2**13 // len(x), 1, 256))

    def repeated(name: str, value: Any) -> Any:
        if name == "context":
            return {key: repeated("", entry) for key, entry in value.items()}
        return value if name == "truncate" else np.repeat([data_of(value)], copies, axis=0)

    batch = Tensor(repeated("x", x), requires_grad=x.ndim == 2)
    options = {name: repeated(name, v) for name, v in sequence_arguments.items() if v is not None}
    with taping(model):
        y = evaluated(model, batch, **options)
        if along is not None:
            y = (y * along.astype(y.dtype)).sum(axis=-1, keepdims=True)
        norms = np.zeros((y.shape[1] if y.ndim > 2 else 1, len(x)))
        if y.dtype.kind == "c":
            y = np.stack([y.real, y.imag], axis=-1)  # type: ignore[assignment]
    size, source = y.size // copies, _input_of(y, batch, tables, options.get("mask"))
    for start in range(0, size, copies):
        seed = np.eye(copies, size, start, y.dtype).reshape(y.shape)
        grads = backpropagate([(y, seed)], retain_graph=True, keep_all=True)
        steps = np.arange(start, min(start + copies, size)) // (size // len(norms))
        # hypot adds squares without forming them, so a vanished gradient does not underflow.
        np.hypot.at(norms, steps, np.hypot.reduce(abs(grads[source][: len(steps)]), -1, float))
    return norms


def evaluated(model: Module, x: Any, **sequence_arguments: Any) -> Tensor:
    """The model's output for the batch `x` in eval mode, without any state."""
    with mode(model, training=False):
        output = forward(model, Batch(x, None, None), **sequence_arguments)
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the model must have one output, a tensor, but it has a {type(output).__name__}. "
            "Wrap it in a Module that returns the output that you want to see."
        )
    return output


def embedding_tables(model: Module) -> set[Any]:
    """The weight of each `Embedding` in `model`."""
    return {module.weight for _, module in model.named_modules() if isinstance(module, Embedding)}


@contextmanager
def taping(model: Module) -> Iterator[None]:
    """Record all of `model`'s ops on the tape, even under `no_grad` or with frozen parameters."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad = True
        with grad_mode(True):
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = False


def _input_of(y: Tensor, batch: Tensor, tables: set[Any], mask: Array | None) -> Tensor:
    """`batch`, or for token ids the tensor that holds their vectors from an embedding's table."""
    results, leaves = history([y])
    if batch in set(leaves):
        return batch
    real = np.ones(batch.shape, bool) if mask is None else mask.astype(bool)
    ids = batch.data[real].astype(int)  # a masked step may be looked up under any id
    lookups = [
        tensor
        for tensor in results
        for table in tables.intersection(tensor.node.inputs)  # type: ignore[union-attr]
        if tensor.shape[:-1] == batch.shape
        if np.array_equal(tensor.data[real], table.data.take(ids, 0, mode="clip"), equal_nan=True)
    ]
    if len(lookups) != 1:
        raise ValueError(
            "no gradient reaches x itself, so it must be token ids that one Embedding looks up "
            f"once, as a whole, but {len(lookups)} lookups of x reach the output. Pass the part of "
            "the model that comes after the embeddings, with their vectors as x."
        )
    return lookups[0]
