"""Kernels, from memory, from the disk cache, or else newly compiled.

A file is named after everything that shaped its code, so none is ever stale, and it begins with a
checksum, so a damaged one is compiled again. Loading one does not import Numba.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import marshal
import os
import re
import tempfile
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from ...version import __version__
from ..emit import target

#: The modules that turn the description of a kernel into machine code.
_GENERATOR = (
    *("layout", "plan.narrow_loop", "plan.wide_loop", "emit.build", "emit.elimination"),
    *("emit.gemm", "emit.kernels", "emit.mailbox", "emit.narrow_kernel", "emit.nested"),
    *("emit.operations", "emit.sweep", "emit.target", "emit.vector", "emit.vector_math"),
    *(
        "emit.chain",
        "emit.tiles",
        "emit.wide_kernel",
        "plan.narrow_order",
        ".autograd.ops.elimination",
    ),
)
# The functions that LLVM may call in the C library, if the processor has no instruction.
_FROM_C = re.compile(
    rb"(?<![a-z])((?:sin|cos|sincos|fmod|fma|floor|ceil|trunc|rint)f?|mem(?:set|cpy|move))\0"
)
_loaded: dict[tuple[Hashable, np.dtype], tuple[int, Any]] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # never fork half-way through a compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def folder() -> Path:
    """`NNRNN_CACHE` if it is set, or else `nnrnn` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NNRNN_CACHE") or Path(home, "nnrnn"))


@functools.cache
def _toolchain() -> bytes:
    """A digest of all that shapes machine code, besides the kernel itself."""
    import llvmlite.binding as llvm

    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    facts = target.host(), llvm.get_process_triple(), object.__basicsize__, versions, settings
    configuration = list(map(Path.read_bytes, Path().glob(".numba_config.yaml")))
    generator = __version__, list(map(_code_of, _GENERATOR))
    return hashlib.sha256(repr((facts, configuration, generator)).encode()).digest()


def _code_of(module: str) -> str | bytes:
    """What importing one of the compiler's modules would run. It is not imported."""
    spec: Any = importlib.util.find_spec(f"..{module}", __package__)
    return spec.loader.get_source(spec.name) or marshal.dumps(spec.loader.get_code(spec.name))


def _object_code(kernel: Any, dtype: np.dtype) -> bytes:
    name = hashlib.sha256(repr((kernel, dtype.name)).encode() + _toolchain()).hexdigest()[:32]
    path = folder() / f"{name}.kernel"

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()

    with contextlib.suppress(OSError):
        contents = path.read_bytes()
        if contents[:32] == checksum(contents[32:]):
            return contents[32:]

    from ..emit.build import object_code

    code = object_code(kernel, dtype)
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, name).write_bytes(checksum(code) + code)
            os.replace(Path(scratch, name), path)
    return code


def address_of(kernel: Any, dtype: np.dtype) -> int:
    """The address of a kernel: a name in `emit`, or the description of a generated loop."""
    import llvmlite.binding as llvm

    with _lock:
        if (kernel, dtype) not in _loaded:
            code = _object_code(kernel, dtype)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.host().machine())
            for name in map(bytes.decode, _FROM_C.findall(code)):
                if not llvm.address_of_symbol(name):  # calling it would jump to address zero
                    raise RuntimeError(f"a kernel needs {name}, which the C library here lacks")
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[kernel, dtype] = engine.get_function_address("kernel"), engine
        return _loaded[kernel, dtype][0]
