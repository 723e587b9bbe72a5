"""Tensors, the reverse walk over the tape, and ops with hand-derived backward passes."""

from .gradients import Array as Array
from .modes import no_grad
from .numpy_api import derived, dispatch, einsum, rearrangements  # noqa: F401 (they register NumPy calls)
from .numpy_api.updates import array, at
from .operation import Op as Op, ResultAndBackward as ResultAndBackward, op
from .ops import fourier, linalg, special  # noqa: F401 (they register NumPy calls)
from .ops.elementwise import (
    add,
    divide,
    exp,
    log,
    log1p,
    multiply,
    negative,
    power,
    sigmoid,
    softplus,
    sqrt,
    subtract,
    tanh,
)
from .ops.linear import layer_norm, matmul
from .ops.piecewise import abs as abs, clip, maximum, minimum, relu, where
from .ops.reductions import (
    log_softmax,
    logsumexp,
    max as max,
    mean,
    min as min,
    softmax,
    sum as sum,
)
from .ops.shapes import broadcast_to, concatenate, flip, reshape, split, stack, swapaxes, transpose
from .ops.trigonometry import cos, sin
from .tape import Backward as Backward
from .tensor import OPS as OPS, Tensor, data_of, detach, map_tensors, needs_grad as needs_grad
from .transforms.derivatives import grad, hessian, jacobian, value_and_grad, vjp
from .transforms.forward import jvp

__all__ = [
    "Tensor",
    "add",
    "array",
    "at",
    "broadcast_to",
    "clip",
    "concatenate",
    "cos",
    "data_of",
    "detach",
    "divide",
    "exp",
    "flip",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "layer_norm",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "map_tensors",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "multiply",
    "negative",
    "no_grad",
    "op",
    "power",
    "relu",
    "reshape",
    "sigmoid",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "subtract",
    "swapaxes",
    "tanh",
    "transpose",
    "value_and_grad",
    "vjp",
    "where",
]
