"""Turn any traced step into native loops over time.

There are two layouts. The wide one runs the SIMD lanes along each row, and suits steps with many
elements. The narrow one gives each lane a row of its own, and suits steps with few. Each passes
through four stages, which are the folders here: lower, plan, emit and run.
"""

import functools
import importlib.metadata
import importlib.util
import os

from ..trace import CompileError as CompileError
from .layout import stored_as as stored_as
from .run.by_row import ProgramByRow as ProgramByRow
from .run.chain import Chain as Chain, FoundNaN as FoundNaN, Link as Link, Operand as Operand
from .run.fusion import copy as copy, run_fused as run_fused
from .run.program import Program as Program
from .run.threads import get_threads, set_threads
from .run.wide import stateless_launch as stateless_launch

__all__ = ["get_threads", "set_threads"]

_OLDEST_NUMBA = 0, 61


def available() -> bool:
    """Whether `compile()` will work here."""
    try:
        require()
    except ImportError:
        return False
    return True


def require() -> None:
    """Raise an `ImportError` that names the cause, unless the compiler can run."""
    if importlib.util.find_spec("numba") is None:
        raise ImportError(
            'the compiled engine needs Numba: install nnrnn[fast], with pip install ".[fast]" '
            "in the project's folder. Everything else works without it."
        )
    if tuple(map(int, _numba_version().split(".")[:2])) < _OLDEST_NUMBA:
        raise ImportError(
            f"the compiled engine needs Numba {_OLDEST_NUMBA[0]}.{_OLDEST_NUMBA[1]} or later, but "
            f"{_numba_version()} is installed. Upgrade it with pip install -U numba."
        )
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        raise ImportError("the compiled engine cannot run while NUMBA_DISABLE_JIT is set")


@functools.cache
def _numba_version() -> str:
    return importlib.metadata.version("numba")
