"""One training step, which changes no weight unless its loss and gradient are finite."""

import math
from typing import Any

import numpy as np

from ... import arguments
from ...autograd import Tensor
from ...autograd.tape import backpropagate, history
from ...autograd.trees import leaves, named_leaves
from ...nn import Module, Parameter
from ..data import Batch
from ..optim.gradients import clip_grad_norm
from ..optim.optimizer import Optimizer
from .calling import Criterion, forward


class Update:
    """The forward pass, backward pass, clipping and optimiser step that `fit` runs on a batch."""

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        loss: Criterion,
        clip: float | None,
        truncate: int | None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be like nnrnn.optim.Adam(model.parameters()), got {optimizer!r}"
            )
        if not any(p.requires_grad for p in set(model.parameters()) & set(optimizer.parameters)):
            raise ValueError(
                "the optimiser has nothing to train in this model: all its parameters are frozen, "
                "or belong to another model"
            )
        if clip is not None and clip != math.inf and arguments.non_negative("clip", clip) == 0:
            raise ValueError("clip=0 would erase every gradient; clip=None turns clipping off")
        self.model, self.optimizer, self.loss = model, optimizer, loss
        self.clip = math.inf if clip is None else float(clip)
        self.options = (
            {} if truncate is None else {"truncate": arguments.size("truncate", truncate)}
        )
        self.parameters = list(dict.fromkeys([*model.parameters(), *optimizer.parameters]))
        self.checked = False
        # The optimisers square the gradient, so its square has to be finite as well.
        self.largest = min(math.sqrt(np.finfo(p.dtype).max) for p in optimizer.parameters)

    def __call__(self, batch: Batch, factor: float) -> tuple[float, int]:
        """Train at `factor` times the learning rate. Returns the loss and its weight in a mean."""
        for parameter in self.parameters:
            parameter.grad = None
        output = forward(self.model, batch, **self.options)
        loss, weight = self.loss(output, batch)
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must return a Tensor, got {type(loss).__name__}")
        if weight == 0:  # only empty sequences
            return 0.0, 0
        if not self.checked:
            self._check_parameters(output, loss)
            self.checked = True
        if not math.isfinite(value := loss.item()):
            raise self._explain(f"the loss is {value}", batch, _forward_fault(loss))
        loss.backward()
        try:
            norm = clip_grad_norm(self.optimizer.parameters, self.clip)
        except FloatingPointError as error:
            again = self.loss(forward(self.model, batch, **self.options), batch)[0]
            raise self._explain(str(error), batch, _backward_fault(again)) from None
        if min(norm, self.clip) > self.largest:
            raise self._explain(f"the gradient norm is {norm:.3g}", batch, "Scale it, or set clip")
        self.optimizer.scaled_step(factor)
        return value, weight

    def _check_parameters(self, output: Any, loss: Tensor) -> None:
        """Refuse to leave a parameter untrained by accident."""
        _, sources = history(part for part in leaves(output) if isinstance(part, Tensor))
        read = {t for t in sources if isinstance(t, Parameter) and t.requires_grad}
        own, given = set(self.model.parameters()), set(self.optimizer.parameters)
        if hidden := read - own - given:
            raise ValueError(
                f"the model reads a parameter of shape {hidden.pop().shape} that is not in its "
                "parameters(), as one inside a lambda is not. Make its module an attribute or a "
                "layer of a Stack, or freeze() it."
            )
        if read - given and given - own - set(history([loss])[1]):
            raise ValueError(
                "the optimiser lacks some of the model's parameters and holds others that nothing "
                "reads. If you have replaced a part of the model, make a new optimiser."
            )

    def _explain(self, fault: str, batch: Batch, place: str) -> FloatingPointError:
        self.model.zero_grad()
        if not (cause := self._bad_input(batch)):
            cause = f"The data and the weights are finite. {place}"
            if any(self.optimizer.steps):
                lr = f"{self.optimizer.lr:g}"
                cause += f". If training has diverged, lower the learning rate (now {lr})"
        return FloatingPointError(f"{fault}. {cause}. The weights are as before this batch.")

    def _bad_input(self, batch: Batch) -> str:
        """The first sample or parameter that is not finite, in words, or else `""`."""
        dtype = self.model.dtype
        for name, data in [*named_leaves(batch.x, "x"), *named_leaves(batch.y, "y")]:
            padded = (name[0] == "x" or batch.per_step) and data.shape[1:2] == (batch.steps,)
            for row, sample, length in zip(batch.rows, data, batch.real_steps(), strict=True):
                real = sample[:length] if padded else sample
                if not np.isfinite(abs(real).astype(dtype)).all():
                    return f"{name}[{row}] holds NaN or infinity; if that is padding, pass lengths"
        for name, parameter in self.model.named_parameters():
            if not np.isfinite(parameter.data).all():
                return f"The parameter {name} holds NaN or infinity"
        return ""


def _forward_fault(loss: Tensor) -> str:
    """Name the earliest op whose result is NaN or, if there is none, infinite."""
    results: list[Any] = history([loss])[0]  # newest first
    for is_bad in (np.isnan, np.isinf):
        if found := [result for result in results if is_bad(result.data).any()]:
            return f"In the forward pass, it first shows in the result of {found[-1].node.name}"
    return "Look at the loss function"


def _backward_fault(loss: Tensor) -> str:
    """Name the ops that turn a finite gradient into one that is not."""
    tape = history([loss])[0]
    grads = backpropagate([(loss, np.ones_like(loss.data))], retain_graph=True, keep_all=True)
    not_finite = [tensor for tensor, grad in grads.items() if not np.isfinite(grad).all()]
    # The backward pass goes from the newest tensor to the oldest. So the first bad gradient is that
    # of the newest such tensor, and it came from an op that reads this tensor.
    newest = max(not_finite, key=lambda t: t.node.number if t.node else -1, default=None)
    nodes: list[Any] = [tensor.node for tensor in tape if newest is not None]
    names = {node.name for node in nodes if any(source is newest for source in node.inputs)}
    place = f" of {' or '.join(sorted(names))}" if names else ""
    return (
        f"The loss is finite too, so the fault is in the backward pass{place}: look for a "
        "derivative that is infinite, as that of sqrt is at 0, or that explodes over time"
    )
