"""The one loop over time, and backpropagation through it."""

from .scan import scan
from .while_loop import while_loop

__all__ = ["scan", "while_loop"]
