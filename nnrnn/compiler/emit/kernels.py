"""The kernels that every step of the wide layout shares.

A kernel is `kernel(args, frame, rows, real)`: the address of its table of arguments, the address
of the frame that `layout` describes, and the number of records to work on. Numba compiles them.
"""

from typing import Any

from ..layout import (
    ARRAYS,
    BACKWARDS,
    CALL,
    FOUND_NAN,
    GIVE_WAY,
    HEADER,
    JOB,
    LINE,
    NEXT_CHUNK,
    PARTNER,
    ROW_OF,
    TIME_OF,
    UNPACKED,
    UPCOMING,
)
from .gemm import tile_columns, tile_rows, transpose_square
from .mailbox import offer, run_unless_taken, wait_for
from .vector import (
    call_kernel,
    helper,
    itemsize,
    lanes,
    load,
    load_one,
    operand,
    peek,
    poke,
    prefetch_for_later,
    store,
    store_one,
    table_of,
    zeros,
)
from .vector_math import add, multiply, nan_lanes, sum_lanes


@helper
def array_at(address: int) -> tuple[int, int, int, int]:
    """The data of a NumPy array, and its strides for row, time and feature."""
    axes, strides = peek(address + HEADER, 1) & 0xFF, peek(address + HEADER, 3)
    row = peek(strides, 0) if axes > 1 else 0
    time = peek(strides, 1) if axes > 2 else 0
    return peek(address + HEADER, 0), row, time, peek(strides, axes - 1) if axes else 0


@helper
def caller_array(frame: int, number: int) -> tuple[int, int, int, int]:
    """`array_at` for one of the call's arrays. `~number` stands for its transpose."""
    arrays = peek(peek(frame, CALL), ARRAYS)
    data, row, time, feature = array_at(peek(arrays, max(number, ~number)))
    return (data, feature, time, row) if number < 0 else (data, row, time, feature)


@helper
def _record(frame: int, array: tuple[int, int, int, int], record: int) -> int:
    """The address in `array` of the row and step that a record stands for."""
    row, time = peek(peek(frame, ROW_OF), record), peek(peek(frame, TIME_OF), record)
    return array[0] + row * array[1] + time * array[2]  # type: ignore[no-any-return]


@helper
def _copy_row(real: float, source: int, stride: int, result: int, width: int) -> None:
    if stride == itemsize(real):
        for j in range(0, width, lanes(real)):
            store((result, 0), 0, j, width, load(real, (source, 0), 0, j, width))
    elif stride == 0:
        for j in range(0, width, lanes(real)):
            store((result, 0), 0, j, width, load_one(real, (source, 0), 0))
    else:
        for j in range(width):
            store_one((result, itemsize(real)), j, load_one(real, (source, stride), j))


def gather(args: int, frame: int, rows: int, real: float) -> None:
    """From one of the caller's arrays into records. Arguments: place, array, width."""
    start, stride = operand(args, frame, 0)
    array = caller_array(frame, peek(args, 2))
    # A stream's rows lie too far apart for the processor to foresee, so ask for the next chunk's.
    # The start of a long row is enough, and all of it would push other values out of the cache.
    is_stream = array[2] != 0 and array[3] == itemsize(real)
    stream_bytes = min(peek(args, 3) * array[3], 16 * LINE) if is_stream else 0
    for row in range(rows if stride else min(rows, 1)):
        source = _record(frame, array, row)
        _copy_row(real, source, array[3], start + row * stride, peek(args, 3))
        for byte in range(0, stream_bytes, LINE):
            prefetch_for_later(source + peek(frame, NEXT_CHUNK) * array[2] + byte)


def scatter(args: int, frame: int, rows: int, real: float) -> None:
    """The reverse of `gather`, into an array with contiguous features."""
    start, stride = operand(args, frame, 0)
    array = caller_array(frame, peek(args, 2))
    width, nans = peek(args, 3), 0
    for row in range(rows):
        result = _record(frame, array, row), 0
        for j in range(0, width, lanes(real)):
            values = load(real, (start, stride), row, j, width)
            store(result, 0, j, width, values)
            nans |= nan_lanes(values)
    if nans:
        poke(peek(frame, CALL), FOUND_NAN, 1)


def clear(args: int, frame: int, rows: int, real: float) -> None:
    """Fill records with zeros. Arguments: place, nothing, width."""
    result, width = operand(args, frame, 0), peek(args, 3)
    for row in range(rows):
        for j in range(0, width, lanes(real)):
            store(result, row, j, width, zeros(real))


def locate(args: int, frame: int, rows: int, real: float) -> None:
    """Note the address of one of the caller's arrays. Arguments: place, array."""
    poke(operand(args, frame, 0)[0], 0, caller_array(frame, peek(args, 2))[0])


def copy(args: int, frame: int, rows: int, real: float) -> None:
    """From records to records. Arguments: result, source, width."""
    result, source, width = operand(args, frame, 0), operand(args, frame, 2), peek(args, 4)
    for row in range(rows):
        for j in range(0, width, lanes(real)):
            store(result, row, j, width, load(real, source, row, j, width))


@helper
def _panel_stride(real: float, width: int) -> int:
    return (width + lanes(real) - 1) // lanes(real) * lanes(real) * itemsize(real)  # type: ignore[no-any-return]


def pack(args: int, frame: int, rows: int, real: float) -> None:
    """Cut a matrix into contiguous panels, one tile wide. Arguments: place, array, its shape."""
    start, _ = operand(args, frame, 0)
    matrix, down, _, across = caller_array(frame, peek(args, 2))
    depth, columns, size = peek(args, 3), peek(args, 4), itemsize(real)
    if peek(frame, UNPACKED) and down == size:
        return
    for first in range(0, columns, tile_columns(real)):
        width = min(tile_columns(real), columns - first)
        source, panel = matrix + first * across, start + first * depth * size
        stride = _panel_stride(real, width)
        if down == size:  # a transposed matrix, as in `h @ weight.T`
            for j in range(0, width, lanes(real)):
                for k in range(0, depth, lanes(real)):
                    square = source + j * across + k * size, across
                    transpose_square(
                        real, square, width - j, depth - k, (panel + k * stride + j * size, stride)
                    )
        else:
            for k in range(depth):
                store(
                    (panel + (k + 1) * stride - lanes(real) * size, 0),
                    0,
                    0,
                    lanes(real),
                    zeros(real),
                )
                _copy_row(real, source + k * down, across, panel + k * stride, width)


@helper
def _dot_products(real: float, a: int, weights: Any, c: int, depth: int, n: int, flip: int) -> None:
    """`c = a @ weights.T` for one vector `a`, straight from the caller's weights.

    Four rows of the weights share each load of `a`. With `flip`, the last four come first.
    """
    groups = (n + 3) // 4
    for group in range(groups):
        j0 = 4 * (groups - 1 - group if flip else group)
        j1, j2, j3 = min(j0 + 1, n - 1), min(j0 + 2, n - 1), min(j0 + 3, n - 1)
        sum0 = sum1 = sum2 = sum3 = zeros(real)
        for k in range(0, depth, lanes(real)):
            left = load(real, (a, 0), 0, k, depth)
            sum0 = add(sum0, multiply(left, load(real, weights, j0, k, depth)))
            sum1 = add(sum1, multiply(left, load(real, weights, j1, k, depth)))
            sum2 = add(sum2, multiply(left, load(real, weights, j2, k, depth)))
            sum3 = add(sum3, multiply(left, load(real, weights, j3, k, depth)))
        store_one((c, itemsize(real)), j0, sum_lanes(sum0))
        store_one((c, itemsize(real)), j1, sum_lanes(sum1))
        store_one((c, itemsize(real)), j2, sum_lanes(sum2))
        store_one((c, itemsize(real)), j3, sum_lanes(sum3))


@helper
def _claim_upcoming(frame: int, lines: int) -> tuple[int, int]:
    """The address and stride of the next cache lines to prefetch. With none left, it stays put."""
    address = peek(frame, UPCOMING)
    if address >= peek(frame, UPCOMING + 1):
        return frame, 0
    poke(frame, UPCOMING, address + lines * LINE)
    return address, LINE


def product(args: int, frame: int, rows: int, real: float) -> None:
    """`c = a @ b` for a packed `b` or, given a stride for `c`, the sum over rows `c += a.T @ b`.

    Arguments: a, b, c, the widths of a vector of `a` and of `c`, that stride, the array that `b`
    came from, the tile's kernel, and the number of vectors in each record. With `rows` negated,
    this is a job for the second half of the panels.
    """
    second_half, rows, call = rows < 0, abs(rows), peek(frame, CALL)
    a, b, c = operand(args, frame, 0), operand(args, frame, 2), operand(args, frame, 4)
    inner, columns, summing, size = peek(args, 6), peek(args, 7), peek(args, 8), itemsize(real)
    # The vectors form a grid of records and places in them. A tile runs along its longer side.
    length, turns = rows, peek(args, 11)
    a_along, a_across = a[1], inner * size
    other_along, other_across = (
        (b[1], columns * size) if summing else (c[1], _line_stride(size, columns))
    )
    if turns > length:
        length, turns, a_along, a_across = turns, length, a_across, a_along
        other_along, other_across = other_across, other_along
    if summing:
        height, depth, a_row, a_depth, c_row = inner, length, size, a_along, summing
    else:
        height, depth, a_row, a_depth, c_row = length, inner, a_along, size, other_along
        matrix, down, _, across = caller_array(frame, peek(args, 9))
        if peek(frame, UNPACKED) and down == size:
            for vector in range(turns * height):
                turn, row = divmod(vector, height)
                left = a[0] + turn * a_across + row * a_row
                result, flip = c[0] + turn * other_across + row * c_row, peek(frame, BACKWARDS)
                _dot_products(real, left, (matrix, across), result, depth, columns, flip)
            return
    panels = (columns + tile_columns(real) - 1) // tile_columns(real)
    low, high, mailbox, job = panels // 2 if second_half else 0, panels, 0, frame + 8 * JOB
    if peek(call, PARTNER) and not second_half and max(height, 4) * depth * columns > 400_000:
        for i, word in enumerate((peek(args, -1), args, frame, -rows)):
            poke(job, i, word)
        mailbox = offer(peek(call, PARTNER), job)
        high = panels // 2 if mailbox else panels
    for count in range((high - low) * turns):
        done, turn = divmod(count, turns)
        # Going to and fro, the panels that were read last are read first, while still in cache.
        first = (high - 1 - done if peek(frame, BACKWARDS) else low + done) * tile_columns(real)
        width, start = min(tile_columns(real), columns - first), c[0] + first * size
        if summing:
            panel = b[0] + turn * other_across + first * size, other_along
        else:
            panel = b[0] + first * depth * size, _panel_stride(real, width)
            start += turn * other_across
        row = 0
        for tiles_left in range((height + tile_rows() - 1) // tile_rows(), 0, -1):
            taken = (height - row + tiles_left - 1) // tiles_left
            strip = a[0] + turn * a_across + row * a_row, a_row, a_depth
            sizes, ends = (taken, depth, width), (start + row * c_row, c_row, summing)
            upcoming = (b[0], 0) if second_half else _claim_upcoming(frame, depth)
            call_kernel(peek(args, 10), table_of(sizes + strip + panel + ends + upcoming), 0, 0)
            row += taken
    if mailbox:
        run_unless_taken(mailbox, job)
        wait_for(mailbox, job, peek(call, GIVE_WAY))


def row_product(args: int, frame: int, rows: int, real: float) -> None:
    """`c = a @ b` for the matrices in each record. The rows of `c` are padded to whole lines.

    Arguments: a, b, c, the three sizes, the two strides of `a` in elements, and the tile's kernel.
    """
    a, b, c = operand(args, frame, 0), operand(args, frame, 2), operand(args, frame, 4)
    height, depth, columns, size = peek(args, 6), peek(args, 7), peek(args, 8), itemsize(real)
    down, across, c_row = peek(args, 9) * size, peek(args, 10) * size, _line_stride(size, columns)
    for record in range(rows):
        for first in range(0, columns, tile_columns(real)):
            panel = b[0] + record * b[1] + first * size, columns * size
            for row in range(0, height, tile_rows()):
                sizes = (
                    min(tile_rows(), height - row),
                    depth,
                    min(tile_columns(real), columns - first),
                )
                strip = a[0] + record * a[1] + row * down, down, across
                ends = c[0] + record * c[1] + row * c_row + first * size, c_row, 0, frame, 0
                call_kernel(peek(args, 11), table_of(sizes + strip + panel + ends), 0, 0)


@helper
def _line_stride(size: int, columns: int) -> int:
    return (columns * size + LINE - 1) // LINE * LINE


def each(call: int, part: int, _: int, real: float) -> None:
    """Run a loop over one thread's share of each group of arrays, for `fusion.py`.

    `call` holds seven words: 0, the numbers of parts, of groups and of arrays in a group, the item
    size, the words in a part's frame, and the array of the loop's numbers. Then come the size of
    each group, the arrays of all groups, and a frame for each part.
    """
    parts, groups, count, size = peek(call, 1), peek(call, 2), peek(call, 3), peek(call, 4)
    sizes = call + 8 * 7
    frame = sizes + 8 * (groups * (1 + count) + part * peek(call, 5))
    loop = frame + 16 * (count + 1)
    poke(frame, 0, peek(peek(call, 6) + HEADER, 0))
    for group in range(groups):
        first, end = peek(sizes, group) * part // parts, peek(sizes, group) * (part + 1) // parts
        arrays = sizes + 8 * (groups + group * count)
        # The elements up to the weights' next cache line go first, so no later store spans two.
        aligned = first + (-peek(peek(arrays, 1) + HEADER, 0) - first * size) % LINE // size
        for start, stop in ((first, min(aligned, end)), (min(aligned, end), end)):
            for i in range(count):
                poke(frame, 2 + 2 * i, peek(peek(arrays, i) + HEADER, 0) + start * size)
            poke(loop, 1, stop - start)
            call_kernel(peek(loop, 0), loop + 8, frame, 1)
