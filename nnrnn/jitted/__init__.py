"""`jit`: a whole function, with its loops and its derivatives, as one call.

The function runs once, on tracers that log each NumPy call (trace.py). While it does, the tape's
ops, tensors and loops report to that log too (tape.py, loops.py). The log is then written out as
straight-line Python (source.py), which later calls run in place of the function (function.py).
"""

from .function import jit

__all__ = ["jit"]
