"""All that the ONNX writer needs of the loop over time: one step of a cell, and its checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...autograd import data_of
from ...autograd.trees import bind, leaves
from ...loop.step import in_precision as in_precision
from ...recurrent.cell_step import CellStep, weights_of


def take_step(layer: Any, cell: Any, x: Any, state: Sequence[Any], context: dict[str, Any]) -> Any:
    """The parts of the new state, and what `layer` outputs at this step.

    Args:
        layer: A `Recurrent` layer.
        cell: A copy of its cell, whose parameters are tracers.
        x: One step's projected input.
        state: The parts of the old state.
        context: The values that the step names.
    """
    names = layer.outputs or tuple(cell.state_sizes)[:1]
    step = CellStep(layer.cell, weights_of(layer.cell), names, (), context)
    values, _ = step.check(cell, (x,), tuple(state), tuple(leaves(context)), None)
    new = [data_of(value).astype(old.dtype) for value, old in zip(values, state, strict=False)]
    outputs = tuple([*new, *values[len(new) :]][number] for number in step.outputs)
    return new, outputs if layer.outputs else outputs[0]


def check_step(layer: Any, x: Any, context: dict[str, Any]) -> None:
    """Refuse a step that breaks a rule. `x` and the context give one row's `shape` and `dtype`."""
    zeros = {key: np.zeros((1, *value.shape), value.dtype) for key, value in context.items()}
    bind(layer, {"cell.compiled": False})(np.zeros((1, 0, *x.shape), x.dtype), context=zeros)
