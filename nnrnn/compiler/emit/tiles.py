"""Write the LLVM code that moves rows into the lanes of a narrow kernel's tiles, and back."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .gemm import transposed
from .vector import I32, I64, offset, prefetch, read_at, read_some, shuffle, write_at, write_some


def smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def joined(builder: Any, pieces: list[Any]) -> Any:
    """Vectors of one size side by side. Their number is a power of two."""
    while len(pieces) > 1:
        lanes = list(range(2 * pieces[0].type.count))
        pieces = [
            shuffle(builder, a, b, lanes) for a, b in zip(pieces[::2], pieces[1::2], strict=True)
        ]
    return pieces[0]


def in_pieces(builder: Any, vector: Any, lanes: int) -> list[Any]:
    """The inverse of `joined`."""
    starts = range(0, vector.type.count, lanes)
    if lanes == 1:  # LLVM 22 can abort on a shuffle that gives a single lane
        kind = ir.VectorType(vector.type.element, 1)
        return [builder.bitcast(builder.extract_element(vector, I32(k)), kind) for k in starts]
    return [shuffle(builder, vector, vector, [*range(k, k + lanes)]) for k in starts]


def transposer(module: Any, lanes: int, itemsize: int, is_read: bool) -> Any:
    """The function that copies `columns` elements of `rows` rows into a tile, or out of it.

    Lanes past the last row repeat it. They compute the same values, so they may write them too.
    """
    name = f"{'read' if is_read else 'write'}_tile_{itemsize}"
    if name in module.globals:
        return module.globals[name]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 6), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    start, stride, rows, columns, tile, ahead = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    kind = ir.VectorType(ir.FloatType() if itemsize == 4 else ir.DoubleType(), lanes)
    last = builder.sub(rows, I64(1))
    starts = [offset(builder, start, smaller(builder, I64(i), last), stride) for i in range(lanes)]

    def square(column: Any, count: Any) -> None:
        in_array = [offset(builder, row, column, itemsize) for row in starts]
        in_tile = [
            offset(builder, tile, builder.add(column, I64(i)), lanes * itemsize)
            for i in range(lanes)
        ]
        for address in in_array if lanes * itemsize >= 32 else ():  # for the next chunk
            prefetch(builder, builder.add(address, ahead))
        block = [
            read_some(builder, kind, address, count)
            if is_read and count
            else read_at(builder, kind, address)
            for address in (in_array if is_read else in_tile)
        ]
        for address, vector in zip(
            in_tile if is_read else in_array, transposed(builder, block), strict=True
        ):
            if count and not is_read:
                write_some(builder, address, count, vector)
            else:
                write_at(builder, address, vector)

    whole = builder.and_(columns, I64(-lanes))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(lanes)) as (column, _):
        square(column, None)
    with builder.if_then(builder.icmp_signed("<", whole, columns)):
        square(whole, builder.sub(columns, whole))
    builder.ret_void()
    return function
