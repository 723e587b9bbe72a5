"""Models to and from PyTorch and ONNX, and as objectives for `scipy.optimize`."""

from .objective import Objective
from .onnx.reader import from_onnx
from .onnx.writer import to_onnx
from .torch.reader import from_torch
from .torch.states import state_from_torch, state_to_torch
from .torch.writer import in_torch, to_torch

__all__ = [
    "Objective",
    "from_onnx",
    "from_torch",
    "in_torch",
    "state_from_torch",
    "state_to_torch",
    "to_onnx",
    "to_torch",
]
