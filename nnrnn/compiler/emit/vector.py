"""A SIMD register as a Numba type, and the loads and stores that move it.

Loops over such vectors are vectorised by construction, whatever their width: the last, partial
vector of a row is masked. Addresses are integers, and an operand is an `(address, stride)` pair
in bytes. The argument `real` is a number whose only job is to carry the dtype.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from . import target

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
OPERAND = types.UniTuple(types.int64, 2)

#: For the parts of a kernel that are written in Python.
helper: Callable[[Callable[..., Any]], Any] = njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, real: Any) -> None:
        self.real = real
        self.lanes = target.host().vector_bytes * 8 // real.bitwidth
        super().__init__(f"vector({self.lanes} x {real})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.real).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def primitive(returns: str) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, vector type, *arguments)`, which writes LLVM code, into a Numba function.

    `returns` is "vector", "integer", "double", "operand" or "nothing".
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *given: Any) -> Any:
            kinds = [
                types.int64 if isinstance(t, types.Integer | types.Boolean) else t for t in given
            ]
            reals = [
                getattr(t, "real", t) for t in kinds if isinstance(t, VectorType | types.Float)
            ]
            vector = VectorType(reals[0] if reals else types.float64)
            result = {"vector": vector, "integer": types.int64, "operand": OPERAND}
            result["double"] = types.float64

            def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                return emit(builder, context.get_value_type(vector), *args)

            return result.get(returns, types.none)(*kinds), generate

        # Numba reads the number of arguments from the signature.
        names = ", ".join(f"a{i}" for i in range(emit.__code__.co_argcount - 2))
        fixed = eval(f"lambda context, {names}: typer(context, {names})", {"typer": typer})
        fixed.__name__ = emit.__name__
        return intrinsic(fixed)

    return decorate


def size_of(kind: Any) -> int:
    """The bytes in one element of a vector type."""
    if isinstance(kind.element, ir.IntType):
        return int(kind.element.width // 8)
    return 4 if isinstance(kind.element, ir.FloatType) else 8


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def suffix(kind: Any) -> str:
    """How the name of an LLVM intrinsic spells a vector type."""
    letter = "i" if isinstance(kind.element, ir.IntType) else "f"
    return f"v{kind.count}{letter}{8 * size_of(kind)}"


def shuffle(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def splat(builder: Any, value: Any, count: int) -> Any:
    """A vector with `value` in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, value, I32(0)), empty, [0] * count)


def first_lanes(builder: Any, kind: Any, count: Any) -> Any:
    """A mask of the first `count` lanes."""
    numbers = ir.Constant(ir.VectorType(I32, kind.count), list(range(kind.count)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, I32), kind.count))


def offset(builder: Any, address: Any, index: Any, stride: Any) -> Any:
    stride = I64(stride) if isinstance(stride, int) else stride
    return builder.add(address, builder.mul(index, stride))


def read_at(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write_at(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _masked(builder: Any, kind: Any, count: Any, whole: Any, partial: Any) -> None:
    """Masks are free with AVX-512. Elsewhere, it pays to branch and use them only at the end."""
    if target.host().has("avx512f"):
        partial(first_lanes(builder, kind, count))
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(kind.count)), True) as (full, last):
        with full:
            whole()
        with last:
            partial(first_lanes(builder, kind, count))


def read_some(builder: Any, kind: Any, address: Any, count: Any) -> Any:
    """The first `count` elements at `address`, and zeros after them."""
    result, pointer = (
        cgutils.alloca_once(builder, kind),
        builder.inttoptr(address, kind.as_pointer()),
    )

    def partial(mask: Any) -> None:
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        builder.store(call_llvm(builder, name, kind, pointer, I32(1), mask, kind(None)), result)

    _masked(
        builder,
        kind,
        count,
        lambda: builder.store(read_at(builder, kind, address), result),
        partial,
    )
    return builder.load(result)


def write_some(builder: Any, address: Any, count: Any, value: Any) -> None:
    """Write the first `count` elements of `value`."""
    pointer = builder.inttoptr(address, value.type.as_pointer())

    def partial(mask: Any) -> None:
        if not target.host().has("avx512f"):
            _write_in_pieces(builder, address, count, value)
            return
        name = f"llvm.masked.store.{suffix(value.type)}.p0"
        call_llvm(builder, name, ir.VoidType(), value, pointer, I32(1), mask)

    _masked(builder, value.type, count, lambda: write_at(builder, address, value), partial)


def _write_in_pieces(builder: Any, address: Any, count: Any, value: Any) -> None:
    """One plain store for each binary digit of `count`. A masked store is slow without AVX-512."""
    count = builder.select(builder.icmp_signed(">", count, I64(0)), count, I64(0))
    while size := value.type.count // 2:
        low, high = (shuffle(builder, value, value, [*range(k, k + size)]) for k in (0, size))
        written = builder.and_(count, I64(size))
        with builder.if_then(is_written := builder.icmp_signed("!=", written, I64(0))):
            write_at(builder, address, low)
        value = builder.select(is_written, high, low)
        address = offset(builder, address, written, size_of(value.type))


def _address(builder: Any, kind: Any, operand: Any, row: Any, column: Any) -> Any:
    start, stride = cgutils.unpack_tuple(builder, operand, 2)
    return offset(builder, offset(builder, start, row, stride), column, size_of(kind))


@primitive("integer")
def lanes(builder: Any, kind: Any, real: Any) -> Any:
    return I64(kind.count)


@primitive("integer")
def itemsize(builder: Any, kind: Any, real: Any) -> Any:
    return I64(size_of(kind))


@primitive("integer")
def peek(builder: Any, kind: Any, table: Any, index: Any) -> Any:
    """Entry `index` of the table of integers at the address `table`."""
    return read_at(builder, I64, offset(builder, table, index, 8))


@primitive("integer")
def peek_byte(builder: Any, kind: Any, address: Any) -> Any:
    return builder.zext(read_at(builder, ir.IntType(8), address), I64)


@primitive("nothing")
def poke(builder: Any, kind: Any, table: Any, index: Any, value: Any) -> None:
    write_at(builder, offset(builder, table, index, 8), value)


@primitive("double")
def peek_double(builder: Any, kind: Any, table: Any, index: Any) -> Any:
    return read_at(builder, ir.DoubleType(), offset(builder, table, index, 8))


def find_operand(builder: Any, args: Any, frame: Any, index: Any) -> tuple[Any, Any]:
    """The address and stride of the place that the arguments `index` and `index + 1` give."""
    entry = offset(builder, args, index, 8)
    space = offset(builder, frame, read_at(builder, I64, entry), 16)
    start, within, stride = (
        read_at(builder, I64, builder.add(at, I64(skip)))
        for at, skip in ((space, 0), (entry, 8), (space, 8))
    )
    return builder.add(start, within), stride


@primitive("operand")
def operand(builder: Any, kind: Any, args: Any, frame: Any, index: Any) -> Any:
    return cgutils.pack_array(builder, find_operand(builder, args, frame, index))


@primitive("vector")
def zeros(builder: Any, kind: Any, real: Any) -> Any:
    return kind(None)


@primitive("vector")
def load(builder: Any, kind: Any, real: Any, operand: Any, row: Any, j: Any, width: Any) -> Any:
    """Elements `j` onward of a row that is `width` long."""
    return read_some(builder, kind, _address(builder, kind, operand, row, j), builder.sub(width, j))


@primitive("nothing")
def store(builder: Any, kind: Any, operand: Any, row: Any, j: Any, width: Any, value: Any) -> None:
    write_some(builder, _address(builder, kind, operand, row, j), builder.sub(width, j), value)


def prefetch(builder: Any, address: Any, level: int = 1) -> None:
    """Ask for a line to be put in the cache of this level. The address need not be valid."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


@primitive("nothing")
def prefetch_for_later(builder: Any, kind: Any, address: Any) -> None:
    prefetch(builder, address, level=2)


@primitive("vector")
def load_one(builder: Any, kind: Any, real: Any, operand: Any, row: Any) -> Any:
    """The first element of a row, in every lane."""
    value = read_at(builder, kind.element, _address(builder, kind, operand, row, I64(0)))
    return splat(builder, value, kind.count)


@primitive("nothing")
def store_one(builder: Any, kind: Any, operand: Any, row: Any, value: Any) -> None:
    address = _address(builder, kind, operand, row, I64(0))
    write_at(builder, address, builder.extract_element(value, I32(0)))


def kernel_type(kind: Any) -> Any:
    return ir.FunctionType(ir.VoidType(), [I64, I64, I64, kind.element])


@primitive("nothing")
def call_kernel(builder: Any, kind: Any, kernel: Any, args: Any, frame: Any, rows: Any) -> None:
    function = builder.inttoptr(kernel, kernel_type(kind).as_pointer())
    builder.call(function, [args, frame, rows, kind.element(0)])


@primitive("integer")
def table_of(builder: Any, kind: Any, integers: Any) -> Any:
    """The address of a tuple's integers, on the stack."""
    return builder.ptrtoint(cgutils.alloca_once_value(builder, integers), I64)
