"""How `fit` and `predict` call a user's model, loss and metric."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from ... import blas
from ...autograd import Array, Tensor, no_grad
from ...autograd.trees import leaves, map_leaves, named_leaves, unflatten
from ...checkpoint.description import in_library
from ...nn import Module
from ...nn.module import mode
from ...recurrent import Layer
from ...recurrent.state import BidirectionalState, StackState, State
from ...seeding import seeded
from ..data import Batch, Samples
from ..losses import RowError, count_of, divisor_for, reduce

#: A loss or a metric: `(output, target)`, and `lengths=` for padded per-step outputs.
Measure: TypeAlias = Callable[..., Any]

_STATES = (State, StackState, BidirectionalState, type(None))


def forward(model: Module, batch: Batch, **options: Any) -> Any:
    """The model's output for `batch`, without any state: a tensor, or a tuple or dict of them."""
    if batch.lengths is not None:
        options["lengths"] = batch.lengths
    output = model(*batch.x, **options) if isinstance(batch.x, tuple) else model(batch.x, **options)
    if type(output) is Tensor:
        return output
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


def find_per_step_outputs(model: Module, samples: Samples) -> list[bool]:
    """For each of the model's outputs, whether it has an entry for each step.

    A library model declares that, and gets one flag for all its outputs. In any other, an axis of
    steps cannot be told from an axis of as many classes. So the model is run again with one more
    step of padding, to see which outputs grow.
    """
    if in_library(type(model)) and (isinstance(model, Layer) or hasattr(model, "readout")):
        return [getattr(model, "readout", "every_step") == "every_step"]
    batch = samples.batch(np.argsort(samples.real_steps())[-1:])
    inputs = leaves(batch.x)
    first = next(i for i, column in enumerate(leaves(samples.x)) if column is samples.first)
    # Another input whose second axis is as long as time may hold steps or features. Try both.
    wide = [x.shape[1:2] == inputs[first].shape[1:2] for x in inputs]
    choices = [[True, False] if is_wide else [False] for is_wide in wide]
    choices[first] = [True]
    with mode(model, training=False), no_grad(), seeded(0), np.errstate(all="ignore"):
        before = leaves(forward(model, batch))
        errors = []
        for choice in product(*choices):
            try:
                longer = [
                    np.concatenate([x, x[:, :1]], axis=1) if has_steps else x
                    for x, has_steps in zip(inputs, choice, strict=True)
                ]
                after = leaves(forward(model, batch._replace(x=unflatten(batch.x, longer))))
                return [a.shape != b.shape for a, b in zip(before, after, strict=True)]
            except (ValueError, IndexError, AssertionError) as error:
                errors.append(error)
    if samples.lengths is None:  # the model takes inputs of one size only
        return [False]
    errors[0].add_note("With lengths, the model must take sequences that have more padding.")
    raise errors[0]


class Criterion:
    """Wraps a loss or metric, and passes it the lengths and weights that a batch needs."""

    def __init__(self, name: str, function: Measure) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, such as nnrnn.mse_loss; got {function!r}")
        self.name, self.function, self.checked = name, function, False
        self.keywords: set[str] = set()
        with suppress(TypeError, ValueError):  # a built-in function may have no signature
            found = inspect.signature(getattr(function, "forward", function)).parameters.values()
            self.keywords = {"**" if p.kind is p.VAR_KEYWORD else p.name for p in found}

    def takes(self, keyword: str) -> bool:
        """Whether the function can be called with `keyword`."""
        return keyword in self.keywords or "**" in self.keywords

    def keywords_for(self, output: Any, batch: Batch) -> dict[str, Any]:
        """The lengths to pass. Refuses a function that would count padding or broadcast wrongly."""
        options: dict[str, Any] = {}
        if batch.label_lengths is not None:
            lengths = {"lengths": batch.real_steps(), "label_lengths": batch.label_lengths}
            options = {name: value for name, value in lengths.items() if self.takes(name)}
        elif batch.per_step and batch.lengths is not None:
            if not self.takes("lengths"):
                raise TypeError(
                    f"{self.name} must take lengths= to leave out the padding. The real steps are "
                    "output[mask] and target[mask], with mask = np.arange(time) < lengths[:, None]."
                )
            options["lengths"] = batch.lengths
        if not self.checked:
            self._refuse_broadcasting(output, batch.y)
            self.checked = True
        return options

    def __call__(self, output: Any, batch: Batch) -> tuple[Any, int]:
        """The value for one batch, and the weight of that batch in a mean over several."""
        options, weights = self.keywords_for(output, batch), batch.weights
        if weights is not None and "sample_weight" in self.keywords:
            options["sample_weight"], weights = weights, None
        elif weights is not None and "reduction" in self.keywords:
            options["reduction"] = "none"
        try:
            value = self.function(output, batch.y, **options)
        except RowError as error:
            raise ValueError(f"sample {batch.rows[error.args[0]]} {error.args[1]}") from None
        if getattr(value, "size", 1) != 1 or weights is not None:
            value = self._mean(value, weights, batch)
        by_step = batch.per_step and batch.label_lengths is None
        return value, int(batch.real_steps().sum()) if by_step else batch.size

    def _mean(self, values: Any, weights: Array, batch: Batch) -> Any:
        """The mean of a value for each sample, or for each step."""
        shape = getattr(values, "shape", ())
        if shape[:1] != (batch.size,):
            raise TypeError(
                f"{self.name} returned the shape {shape} for {batch.size} samples. It must return "
                "a value for each sample or step, or else one number. With sample_weight, one that "
                "returns a number must take sample_weight=, as the built-in losses do."
            )
        keep = None
        if batch.per_step and batch.lengths is not None and shape[1:2] == (batch.steps,):
            keep = np.arange(batch.steps) < batch.lengths[:, None]
        return reduce(values, weights, keep, divisor_for("mean", count_of(shape, keep)))

    def _refuse_broadcasting(self, output: Any, target: Any) -> None:
        """Refuse a function that broadcasts `(n, 1)` against `(n,)`, as `output - target` does.

        The test is to pass 3 outputs with 2 targets. A function that broadcasts accepts the shapes
        `(3, 1)` and `(2,)`, and fails on `(3, 1)` and `(2, 1)`. One that pairs each output with its
        target fails on both, and one that ignores the target accepts both.
        """
        shape, other = leaves(output)[0].shape, leaves(target)[0].shape
        if shape != (*other, 1) and other != (*shape, 1):
            return
        lead = (1,) * (min(len(shape), len(other)) - 1)

        def ones(part: Any, rows: int, axes: int) -> Any:
            values = np.ones((*lead, rows, 1)[:axes], part.dtype)
            return Tensor(values) if isinstance(part, Tensor) else values

        def runs_with(output_axes: int, target_axes: int) -> bool:
            outputs = map_leaves(lambda part: ones(part, 3, output_axes), output)
            try:
                with no_grad():
                    self.function(outputs, map_leaves(lambda t: ones(t, 2, target_axes), target))
            except Exception:
                return False
            return True

        if runs_with(len(shape), len(other)) and not runs_with(len(lead) + 2, len(lead) + 2):
            raise ValueError(
                f"{self.name} broadcasts an output of shape {shape} against a target of shape "
                f"{other}, which pairs each output with every target. Give both the same "
                "shape, with y[..., None] or y[..., 0]."
            )
