"""`Objective`: a model's loss as a function of one flat vector, for `scipy.optimize`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..autograd import Tensor, grad, needs_grad
from ..autograd.modes import grad_mode
from ..autograd.transforms.derivatives import read_from_outside
from ..autograd.transforms.forward import Level
from ..nn import Module
from ..nn.module import mode


class Objective:
    """`objective(theta)` gives the loss and its gradient, as `minimize(..., jac=True)` expects.

    `theta` holds the parameters that are not frozen, in the order of `model.parameters()`, with
    a complex number as its real and imaginary parts. A line search needs precise and repeatable
    values, so each call runs in float64 and in evaluation mode. It leaves the model as it was;
    `assign` writes a result into it.

    Args:
        model: Any module.
        loss: A function of no arguments, such as `lambda: mse_loss(model(x), y)`.
    """

    def __init__(self, model: Module, loss: Callable[[], Tensor]) -> None:
        self.model, self.loss = model, loss
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        if not self.parameters:
            raise ValueError(f"this {type(model).__name__} has no parameters that are not frozen")

    @property
    def theta(self) -> np.ndarray:
        """The model's present parameters, as a new float64 vector."""
        return _joined([p.data for p in self.parameters])

    def assign(self, theta: ArrayLike) -> None:
        """Write a vector of parameters into the model, in the model's dtype.

        Args:
            theta: The parameters, in the order of `self.theta`.
        """
        for parameter, values in zip(self.parameters, self._parts("theta", theta), strict=True):
            parameter.data[...] = values

    def __call__(self, theta: ArrayLike) -> tuple[float, np.ndarray]:
        """The loss and its gradient at `theta`."""
        with self._at(theta):
            loss = self._loss()
            return loss.item(), _joined(grad(loss, self.parameters))

    def hessp(self, theta: ArrayLike, v: ArrayLike) -> np.ndarray:
        """The Hessian times a vector, exact to rounding.

        Forward mode gives the loss's slope along `v`, and the gradient of that is the product.

        Args:
            theta: The parameters at which to take the Hessian.
            v: The vector, of the same length.
        """
        directions = self._parts("v", v)
        # The direction is scaled to size 1, so that a tiny one does not underflow.
        scale: float = max(np.abs(part).max(initial=0) for part in directions) or 1.0
        with self._at(theta), Level() as level:
            points = [Tensor(p.data, requires_grad=True) for p in self.parameters]
            # `loss` reads the parameters themselves, so they are given their tangents in place.
            level.label(self.parameters, points, [part / scale for part in directions])
            _, slope = level.split(self._loss())
            if not needs_grad(slope):  # the loss is linear
                return np.zeros_like(self.theta)
            return np.asarray(_joined(grad(slope, points)) * scale)

    def _parts(self, name: str, values: ArrayLike) -> list[np.ndarray]:
        """A vector like `theta`, cut into an array for each parameter."""
        vector = np.array(values, np.float64)
        sizes = [p.size * (2 if p.dtype.kind == "c" else 1) for p in self.parameters]
        if vector.shape != (sum(sizes),):
            raise ValueError(f"{name} has shape {vector.shape}, expected ({sum(sizes)},)")
        pairs = zip(
            np.split(vector, np.cumsum(sizes[:-1], dtype=int)), self.parameters, strict=True
        )
        return [part.view(_wide(p)).reshape(p.shape) for part, p in pairs]

    @contextmanager
    def _at(self, theta: ArrayLike) -> Iterator[None]:
        """Put the model at `theta`, in float64 and evaluation mode, for a `with` block."""
        before = [(p, p.data, p.grad) for p in self.model.parameters()]
        try:
            self.model.astype(np.float64)
            self.assign(theta)
            with mode(self.model, training=False), grad_mode(True):
                yield
        finally:
            for parameter, data, gradient in before:
                parameter.data, parameter.grad = data, gradient

    def _loss(self) -> Tensor:
        loss = self.loss()
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise TypeError(f"loss() must return a Tensor of one number, but got {loss!r}")
        if set(self.parameters).isdisjoint(read_from_outside([loss], start=1)):
            raise ValueError("loss() does not depend on the model's parameters")
        return loss


def _wide(value: Any) -> np.dtype:
    return np.promote_types(value.dtype, np.float64)


def _joined(parts: Sequence[Any]) -> np.ndarray:
    """One float64 vector, in which a complex number takes two places."""
    return np.concatenate([np.array(part, _wide(part)).ravel().view(np.float64) for part in parts])
