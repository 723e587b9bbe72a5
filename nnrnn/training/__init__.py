"""Losses, optimisers, schedules, and the loops that train and run a model."""

from . import optim, schedules
from .ctc import ctc_loss
from .data import pad
from .fitting.evaluation import predict
from .fitting.loop import fit
from .fitting.run import History
from .losses import accuracy, binary_cross_entropy, cross_entropy, mse_loss
from .optim.gradients import clip_grad_norm
from .per_sample import per_sample_grads

__all__ = [
    "History",
    "accuracy",
    "binary_cross_entropy",
    "clip_grad_norm",
    "cross_entropy",
    "ctc_loss",
    "fit",
    "mse_loss",
    "optim",
    "pad",
    "per_sample_grads",
    "predict",
    "schedules",
]
