"""Optimisers, with PyTorch's update rules."""

import math

import numpy as np

from ...autograd import Array
from ...checkpoint.store import OPTIMIZERS
from .optimizer import Optimizer, Parameters


class SGD(Optimizer):
    """Gradient descent: `v = momentum * v + grad`, then `p -= lr * v`.

    Args:
        parameters: The tensors to update, or groups of them: see `Optimizer`.
        lr: The learning rate.
        momentum: How much of the old velocity each step keeps.
        weight_decay: This times the weight is added to its gradient.

    Example:
        ```python
        w = nnrnn.Parameter([3.0])
        optimizer = nnrnn.optim.SGD([w], lr=0.1)
        for _ in range(50):
            optimizer.zero_grad()
            ((w - 1) ** 2).sum().backward()
            optimizer.step()
        ```
    """

    slots = ("velocity",)
    _bounds = Optimizer._bounds | {"momentum": 1}

    def __init__(
        self,
        parameters: Parameters,
        lr: float,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
    ) -> None:
        self.momentum = momentum
        super().__init__(parameters, lr, weight_decay)
        self._check_settings()

    def update(self, grad: Array, step: int, *slots: Array) -> None:
        _descend(grad, slots[0], self.momentum, self.lr)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015): the gradient's running mean over its root mean square.

    Args:
        parameters: The tensors to update, or groups of them: see `Optimizer`.
        lr: The learning rate.
        betas: How much of the old mean, and of the old mean square, each step keeps.
        eps: Added to the root mean square.
        weight_decay: This times the weight is added to its gradient.

    Example:
        ```python
        model = nnrnn.Network(nnrnn.GRU(1, 4), nnrnn.Linear(4, 1))
        body, head = model.body.parameters(), model.head.parameters()
        optimizer = nnrnn.optim.Adam([{"params": head, "lr": 0.1}, {"params": body}], lr=0.001)
        nnrnn.mse_loss(model(np.ones((2, 5, 1))), [0, 1]).backward()
        optimizer.step()
        ```
    """

    slots = ("mean", "mean_square")
    _bounds = Optimizer._bounds | {"betas": (1, 1), "eps": math.inf}

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.betas, self.eps = betas, eps
        super().__init__(parameters, lr, weight_decay)
        self._check_settings()

    def update(self, grad: Array, step: int, *slots: Array) -> None:
        mean, mean_square = slots
        first, second = self.betas
        _average(mean_square, grad * grad, second)
        _average(mean, grad, first)
        # Both averages start at zero. The corrections for that are folded into the scalars.
        root = math.sqrt(1 - second**step)
        np.sqrt(mean_square, out=grad)
        grad += self.eps * root
        np.divide(mean, grad, out=grad)
        grad *= self.lr * root / (1 - first**step)


class AdamW(Adam):
    """Adam with weight decay that bypasses the averages (Loshchilov and Hutter, 2019).

    Args:
        parameters: The tensors to update, or groups of them: see `Optimizer`.
        lr: The learning rate.
        betas: How much of the old mean, and of the old mean square, each step keeps.
        eps: Added to the root mean square.
        weight_decay: Each step shrinks the weights by a share of `lr * weight_decay`.
    """

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay)

    def decay(self, weight: Array, grad: Array) -> None:
        weight *= 1 - self.lr * self.weight_decay


class RMSprop(Optimizer):
    """Gradient descent on the gradient divided by its running root mean square.

    Args:
        parameters: The tensors to update, or groups of them: see `Optimizer`.
        lr: The learning rate.
        alpha: How much of the old mean square each step keeps.
        eps: Added to the root mean square.
        weight_decay: This times the weight is added to its gradient.
        momentum: How much of the old velocity each step keeps.
    """

    slots = ("mean_square", "velocity")
    _bounds = Optimizer._bounds | {"alpha": 1, "eps": math.inf, "momentum": 1}

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
    ) -> None:
        self.alpha, self.eps, self.momentum = alpha, eps, momentum
        super().__init__(parameters, lr, weight_decay)
        self._check_settings()

    def update(self, grad: Array, step: int, *slots: Array) -> None:
        mean_square, velocity = slots
        scratch = grad * grad
        _average(mean_square, scratch, self.alpha)
        np.sqrt(mean_square, out=scratch)
        scratch += self.eps
        grad /= scratch
        _descend(grad, velocity, self.momentum, self.lr)


OPTIMIZERS.update({kind.__name__: kind for kind in (SGD, Adam, AdamW, RMSprop)})


def _average(average: Array, value: Array, keep: float) -> None:
    """`average = keep * average + (1 - keep) * value`, in place. Overwrites `value`."""
    average *= keep
    value *= 1 - keep
    average += value


def _descend(grad: Array, velocity: Array, momentum: float, lr: float) -> None:
    if momentum:
        velocity *= momentum
        velocity += grad
    np.multiply(velocity if momentum else grad, lr, out=grad)
