"""Checks of gradients, cells and layers. `nnrnn.testing.strategies` adds Hypothesis strategies.

Every check turns the user's code into a `Problem` on plain arrays, with the help of `adapters/`.
`numerics/` then looks for a wrong element in its gradients, and writes the `Report`.
"""

from .check_backward import check_backward, check_gradient, check_object
from .conformance import check_cell, check_layer
from .gradcheck import gradcheck
from .report import CheckError, Finding, Report

__all__ = [
    "CheckError",
    "Finding",
    "Report",
    "check_backward",
    "check_cell",
    "check_gradient",
    "check_layer",
    "check_object",
    "gradcheck",
]
