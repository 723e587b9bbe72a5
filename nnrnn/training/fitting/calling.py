"""How `fit` and `predict` call a user's model, loss and metric."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ... import blas
from ...autograd import Array, data_of
from ...autograd.trees import leaves, named_leaves
from ...checkpoint.description import in_library
from ...nn import Module
from ...recurrent import Layer
from ...recurrent.state import BidirectionalState, StackState, State
from .. import losses
from ..ctc import ctc_loss
from ..data import Batch, spans, unclear_outputs
from .broadcasting import call_watched, differ_by_an_axis

#: A loss or a metric: `(output, target)`, and `lengths=` for padded per-step outputs.
Measure: TypeAlias = Callable[..., Any]

_BUILT_IN = (*losses.BY_ELEMENT, ctc_loss, losses.accuracy)
_STATES = (State, StackState, BidirectionalState, type(None))


def forward(model: Module, batch: Batch, **options: Any) -> Any:
    """The model's output for `batch`, without any state: a tensor, or a tuple or dict of them."""
    if batch.lengths is not None:
        options["lengths"] = batch.lengths
    output = model(*batch.x, **options) if isinstance(batch.x, tuple) else model(batch.x, **options)
    if type(output) is tuple and len(output) > 1:  # noqa: SIM102
        if isinstance(model, Layer) or isinstance(output[-1], _STATES):
            output = output[0] if len(output) == 2 else output[:-1]
    for name, part in list(named_leaves(output, "its output")) or [("it", output)]:
        if not hasattr(part, "shape"):
            raise TypeError(
                "the model must return a tensor, or a tuple or dict of tensors, "
                f"but {name} is a {type(part).__name__}"
            )
    return output


def blas_threads_for(model: Module) -> AbstractContextManager[None]:
    """Keep BLAS to one thread, unless `model` has a matrix large enough to gain from more."""
    is_large = any(parameter.size >= 2**18 for parameter in model.parameters())
    return nullcontext() if is_large else blas.single_threaded()


def known_per_step(model: Module) -> bool | None:
    """Whether a layer or a `Network` has an output for each step. None if other code decides."""
    ways_in = [getattr(model, name, Module) for name in ("__call__", "forward", "with_state")]
    readout = "every_step" if isinstance(model, Layer) else getattr(model, "readout", None)
    return readout == "every_step" if readout and all(map(in_library, ways_in)) else None


class Criterion:
    """Wraps a loss or metric, and passes it the lengths and weights that a batch needs."""

    def __init__(self, name: str, function: Measure) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, such as nnrnn.mse_loss; got {function!r}")
        self.name, self.function = name, function
        self._has_met_padding = False
        self._safe_axes: set[tuple[int, ...]] = set()  # of outputs and targets: see `_value`
        self._is_ours = (function.func if type(function) is partial else function) in _BUILT_IN
        self.keywords: set[str] = set()
        with suppress(TypeError, ValueError):  # a built-in function may have no signature
            found = inspect.signature(getattr(function, "forward", function)).parameters.values()
            self.keywords = {"**" if p.kind is p.VAR_KEYWORD else p.name for p in found}

    def takes(self, keyword: str) -> bool:
        """Whether the function can be called with `keyword`."""
        return keyword in self.keywords or "**" in self.keywords

    def keywords_for(self, output: Any, batch: Batch) -> dict[str, Any]:
        """The lengths and weights to pass. Refuses a function that would count the padding."""
        options: dict[str, Any] = {}
        if batch.label_lengths is not None:
            options = {"lengths": batch.real_steps(), "label_lengths": batch.label_lengths}
        elif batch.per_step and batch.lengths is not None:
            if not self.takes("lengths"):
                raise TypeError(
                    f"{self.name} must take lengths= to leave out the padding. The real steps are "
                    "output[mask] and target[mask], with mask = np.arange(time) < lengths[:, None]."
                )
            options["lengths"] = batch.lengths
        elif batch.per_step is None and batch.lengths is not None and not self._has_met_padding:
            self._refuse_outputs_with_steps(output, batch)
        if batch.weights is not None:
            options["sample_weight"] = batch.weights
        return {name: value for name, value in options.items() if self.takes(name)}

    def __call__(self, output: Any, batch: Batch) -> tuple[Any, int]:
        """The value for one batch, and the weight of that batch in a mean over several."""
        options = self.keywords_for(output, batch)
        try:
            value = self._value(output, batch, options)
        except losses.RowError as error:
            raise ValueError(f"sample {batch.rows[error.args[0]]} {error.args[1]}") from None
        is_number, weights = getattr(value, "size", 1) == 1, batch.weights
        if "sample_weight" in options:
            weights = None
            if np.ndim(data_of(value)) and "sample_weight" not in self.keywords:
                raise TypeError(
                    f"{self.name} takes sample_weight= among its ** keywords, so it must apply "
                    "them and return one number. For fit to apply them, take no ** keywords."
                )
        if not is_number or weights is not None:
            value = self._mean(value, weights, batch)
        by_step = batch.per_step and batch.label_lengths is None
        return value, int(batch.real_steps().sum()) if by_step else batch.size

    def _refuse_outputs_with_steps(self, output: Any, batch: Batch) -> None:
        """Refuse an output that may be per step, although no target is and nobody has said so."""
        for part in leaves(output):
            # The library's losses match `(batch, classes)` with a target for each sequence.
            may_pool = not self._is_ours and spans(part.shape, batch.lengths, batch.steps)
            if part.ndim > 2 or may_pool:
                raise unclear_outputs(f"an output has shape {part.shape}")
            self._has_met_padding = True

    def _value(self, output: Any, batch: Batch, options: dict[str, Any]) -> Any:
        """Call the function. Where it could broadcast, watch it until one batch has passed."""
        axes = tuple(part.ndim for part in leaves([output, batch.y]))
        if self._is_ours or axes in self._safe_axes or not differ_by_an_axis(output, batch.y):
            return self.function(output, batch.y, **options)
        value = call_watched(self.name, partial(self.function, **options), output, batch.y)
        if batch.size > 1:
            self._safe_axes.add(axes)
        return value

    def _mean(self, values: Any, weights: Array, batch: Batch) -> Any:
        """The mean of a value for each sample, or for each step."""
        shape: tuple[int, ...] = getattr(values, "shape", ())
        if shape[:1] != (batch.size,):
            raise TypeError(
                f"{self.name} returned the shape {shape} for {batch.size} samples. It must return "
                "a value for each sample or step, or else one number. With sample_weight, one that "
                "returns a number must take sample_weight=, as the built-in losses do."
            )
        keep = None
        if (
            batch.per_step
            and batch.lengths is not None
            and spans(shape, batch.lengths, batch.steps)
        ):
            keep = np.arange(shape[1]) < batch.lengths[:, None]
        divisor = losses.divisor_for("mean", losses.count_of(shape, keep))
        return losses.reduce(values, weights, keep, divisor)
