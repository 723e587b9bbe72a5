"""Compile one kernel, into object code that needs nothing of Numba to run.

Numba's front end takes most of its time. Generated loops and the product's tile write LLVM code
themselves, so they go straight to its back end.
"""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..plan.narrow_loop import NarrowLoop
from ..plan.wide_loop import WideLoop
from . import chain, elimination, gemm, kernels, mailbox, nested, sweep, target
from .narrow_kernel import NarrowKernel
from .vector import kernel_type
from .wide_kernel import WideKernel


def object_code(kernel: str | WideLoop | NarrowLoop, dtype: np.dtype) -> bytes:
    """Compile the kernel of this name, or a generated loop."""
    element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    kind = ir.VectorType(element, target.host().vector_bytes // dtype.itemsize)
    function = ir.Function(ir.Module(), kernel_type(kind), "kernel")
    builder, library = ir.IRBuilder(function.append_basic_block()), None
    if isinstance(kernel, WideLoop):
        WideKernel(builder, kernel, *function.args[:3])
    elif isinstance(kernel, NarrowLoop):
        NarrowKernel(builder, kernel, *function.args[:2])
    elif kernel == "tile":
        gemm.tile(builder, kind, *function.args)
    else:
        modules = kernels, mailbox, sweep, nested, elimination, chain
        named = ChainMap(*map(vars, modules))
        library = _call_numba(builder, named[kernel], dtype)
    builder.ret_void()

    machine, module = target.host().machine(), llvm.parse_assembly(str(function.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    if library is not None:
        module.link_in(library)
    for member in (*module.functions, *module.global_variables):
        if member.name != "kernel" and not member.is_declaration:
            member.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    outside = [
        f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")
    ]
    if outside:
        raise RuntimeError(f"a kernel calls {outside}, which a process that loads it may not have")
    return bytes(machine.emit_object(module))


def _call_numba(builder: Any, function: Callable[..., None], dtype: np.dtype) -> Any:
    """Call `function` as Numba compiles it, without its wrapper, which needs Numba's own runtime.

    Returns the module that defines it.
    """
    signature = numba.void(numba.int64, numba.int64, numba.int64, numba.from_dtype(dtype))
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(signature, boundscheck=False, debug=False, **options)(function)
    pointer = ir.IntType(8).as_pointer()
    args = [cgutils.alloca_once(builder, pointer) for _ in ("result", "exception")]
    args += builder.function.args
    name = compiled.overloads[signature.args].fndesc.mangled_name
    callee = ir.Function(
        builder.module, ir.FunctionType(ir.IntType(32), [a.type for a in args]), name
    )
    builder.call(callee, args)
    return llvm.parse_assembly(compiled.inspect_llvm(signature.args))
