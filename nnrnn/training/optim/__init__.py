"""Optimisers, and the clipping of gradients."""

from .gradients import clip_grad_norm
from .methods import SGD, Adam, AdamW, RMSprop
from .optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "clip_grad_norm"]
