"""Layers that treat each time step on its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import arguments, blas
from ..autograd import Array, ResultAndBackward, data_of, layer_norm, op, vjp, where
from ..autograd.gradients import is_concrete
from ..autograd.modes import jit_trace
from ..autograd.ops.linear import as_rows
from ..autograd.trees import bind, walk
from ..seeding import dropout_mask, generator
from . import init
from .module import Module, Parameter
from .native import natively


@op
def affine(
    x: Array, weight: Array, bias: Array = None, *, wanted: Sequence[bool] = (True,) * 3
) -> ResultAndBackward:
    """`x @ weight.T + bias` as one node on the tape."""
    rows, shape = as_rows(x), x.shape
    y = blas.product(rows, weight.T)
    if bias is not None:
        y = y + bias

    def backward(dy: Array) -> tuple[Array, ...]:
        dy = as_rows(dy)
        dx = blas.product(dy, weight).reshape(shape) if wanted[0] else None
        return dx, blas.product(dy.T, rows) if wanted[1] else None, dy

    return y.reshape((*shape[:-1], weight.shape[0])), backward


class Linear(Module):
    """`x @ weight.T + bias`, on the last axis.

    Args:
        input_size: The number of features that it reads.
        output_size: The number that it returns.
        bias: Whether it has a bias.

    Example:
        ```python
        y = nnrnn.Linear(3, 2)(np.ones((4, 10, 3)))  # (4, 10, 2)
        ```
    """

    def __init__(self, input_size: int, output_size: int, *, bias: bool = True) -> None:
        self.input_size = arguments.size("input_size", input_size)
        self.output_size = arguments.size("output_size", output_size)
        bound = input_size**-0.5
        self.weight = Parameter(init.uniform((output_size, input_size), bound))
        has_bias = arguments.flag("bias", bias)
        self.bias = Parameter(init.uniform(output_size, bound)) if has_bias else None

    def expected_shapes(self) -> dict[str, Any]:
        return {"weight": (self.output_size, self.input_size), "bias": (self.output_size,)}

    def forward(self, x: Any) -> Any:
        """Map the last axis of `x` from `input_size` features to `output_size`."""
        x = arguments.features(self, x, self.input_size, self.weight.dtype)
        on_arrays = isinstance(self.weight, Parameter) and (
            is_concrete(data_of(x)) or jit_trace.get()
        )
        wakes_blas = x.size * self.output_size > 2**18  # see native.py
        if self.compiled and wakes_blas and on_arrays and x.dtype.kind == "f":
            weights = [self.weight] if self.bias is None else [self.weight, self.bias]
            return natively(x, *weights, function=affine)
        return affine(x, self.weight, self.bias)


class LayerNorm(Module):
    """Normalise the last axis to mean 0 and variance 1, then apply a learnt scale and shift.

    Args:
        size: The number of features. At least 2, since one value always normalises to 0.
        eps: Added to the variance.
    """

    def __init__(self, size: int, *, eps: float = 1e-5) -> None:
        self.size = arguments.size("size", size, least=2)
        self.eps = arguments.non_negative("eps", eps)
        self.weight = Parameter(np.ones(size))
        self.bias = Parameter(np.zeros(size))

    def expected_shapes(self) -> dict[str, Any]:
        return {"weight": (self.size,), "bias": (self.size,)}

    def forward(self, x: Any) -> Any:
        """Normalise the last axis of `x`."""
        x = arguments.features(self, x, self.size, self.weight.dtype)
        return layer_norm(x, self.weight, self.bias, self.eps)

    def rule(self, x: Array) -> ResultAndBackward:
        """The result and its backward pass, for a cell with a hand-written `step_backward`.

        The backward pass returns the gradients of `x`, `weight` and `bias`. If a subclass has its
        own `forward`, they come from the tape.

        Args:
            x: `(batch, size)`.
        """
        inherited = getattr(self.forward, "__func__", None) is LayerNorm.forward
        if inherited and type(self).__call__ is Module.__call__:
            return layer_norm.rule(x, self.weight, self.bias, self.eps)
        if others := [name for name, _ in walk(self) if name not in ("weight", "bias")]:
            raise TypeError(
                f"{type(self).__name__}.rule gives gradients for weight and bias alone, but it "
                f"also holds {others[0]}. Write a cell whose step calls the module itself, and "
                "that has no step_backward."
            )

        def function(x: Array, weight: Array, bias: Array) -> list[Array]:
            return [bind(self, {"weight": weight, "bias": bias})(x)]

        def backward(dy: Array) -> tuple[Array, ...]:
            inputs = x, self.weight, self.bias
            grads = zip(vjp(function, inputs)[1](dy), inputs, strict=True)
            return tuple(np.zeros_like(value) if grad is None else grad for grad, value in grads)

        return self(x), backward


class RMSNorm(Module):
    """Divide the last axis by its root mean square, then apply a learnt scale.

        y = x / sqrt(mean(x * x) + eps) * weight

    Args:
        size: The number of features.
        eps: Added to the mean square.

    Example:
        ```python
        y = nnrnn.RMSNorm(2)([[3.0, 4.0]])  # [[0.85, 1.13]]
        ```
    """

    def __init__(self, size: int, *, eps: float = 1e-5) -> None:
        self.size = arguments.size("size", size)
        self.eps = arguments.non_negative("eps", eps)
        self.weight = Parameter(np.ones(size))

    def expected_shapes(self) -> dict[str, Any]:
        return {"weight": (self.size,)}

    def forward(self, x: Any) -> Any:
        """Normalise the last axis of `x`."""
        x = arguments.features(self, x, self.size, self.weight.dtype)
        return rms_norm(x, self.weight, self.eps)


@op
def rms_norm(x: Array, weight: Array, eps: float) -> ResultAndBackward:
    """`RMSNorm` as one node on the tape. It is `layer_norm` without the means."""
    inverse_rms = ((x * x).mean(axis=-1, keepdims=True) + eps) ** -0.5
    n = x * inverse_rms

    def backward(dy: Array) -> tuple[Array, Array]:
        dn = dy * weight
        return (dn - n * (dn * n).mean(axis=-1, keepdims=True)) * inverse_rms, dy * n

    return n * weight, backward


# These read nothing but their arguments. They are no public functions, so `OPS` leaves them out.
affine.built_in = rms_norm.built_in = True


class Embedding(Module):
    """A table with one learnt vector for each token id.

    Args:
        num_tokens: Ids run from 0 to `num_tokens - 1`.
        size: The width of each vector.
        padding_id: An id whose vector starts at zero and gets no gradient.

    Example:
        ```python
        vectors = nnrnn.Embedding(50, 6)([[4, 9, 2]])  # (1, 3, 6)
        ```
    """

    def __init__(self, num_tokens: int, size: int, *, padding_id: int | None = None) -> None:
        self.num_tokens = arguments.size("num_tokens", num_tokens)
        self.size = arguments.size("size", size)
        if padding_id is not None:
            padding_id = int(arguments.indices("padding_id", padding_id, num_tokens))
        self.padding_id = padding_id
        self.weight = Parameter(generator().standard_normal((num_tokens, size), np.float32))
        if padding_id is not None:
            self.weight.data[self.padding_id] = 0

    def expected_shapes(self) -> dict[str, Any]:
        return {"weight": (self.num_tokens, self.size)}

    def forward(self, ids: Any) -> Any:
        """The vector of each of the `ids`, on a new last axis."""
        ids = arguments.indices("token ids", ids, self.num_tokens)
        vectors = self.weight[ids]
        if self.padding_id is None:
            return vectors
        return where((ids == self.padding_id)[..., None], data_of(vectors), vectors)


class Dropout(Module):
    """In training, zero each element with probability `p` and scale the rest by `1 / (1 - p)`.

    Args:
        p: The probability of dropping.
        variational: Use one mask for all steps of each `(batch, time, features)` sequence.
    """

    def __init__(self, p: float = 0.5, *, variational: bool = False) -> None:
        self.p = arguments.probability("p", p)
        self.variational = arguments.flag("variational", variational)

    def forward(self, x: Any) -> Any:
        """In training, zero some elements of `x` and scale up the rest. Otherwise return `x`."""
        x = arguments.numbers("x", x)
        if not self.training or self.p == 0:
            return x
        shape = (x.shape[0], 1, *x.shape[2:]) if self.variational and x.ndim > 2 else x.shape
        return x * dropout_scale(generator(), shape, self.p, np.result_type(x.dtype, np.float32))


def dropout_scale(
    rng: np.random.Generator, shape: tuple[int, ...], p: float, dtype: np.dtype
) -> Array:
    """What dropout multiplies by: 0 with probability `p`, and otherwise `1 / (1 - p)`."""
    return np.multiply(dropout_mask(rng, shape, p), 1 / (1 - p) if p < 1 else 0, dtype=dtype)
