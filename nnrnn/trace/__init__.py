"""Traces a step into a graph of array operations, for the checks of a step and the compiler."""

# These modules register the calls that they trace.
from . import complex_pairs, elementwise, elimination, indexing, reductions  # noqa: F401
from .errors import CellRuleError, CompileError
from .tracing import Sweep as Sweep, TracedStep as TracedStep, Tracing as Tracing

__all__ = ["CellRuleError", "CompileError"]
