"""Gaussian elimination in double precision. `Graph.eliminate` says what it gives."""

from typing import Any

from ...autograd.ops.elimination import ROUNDING
from .vector import helper, lanes, load, load_one, operand, peek, peek_double, poke, store
from .vector_math import divide, multiply, subtract


@helper
def _subtract_row(real: float, rows: Any, i: int, k: int, first: int, end: int) -> None:
    """From these columns of row `i`, take its element `k` times row `k`.

    The last vector may run on into the spare columns, which is quicker than masking it.
    """
    factor = load_one(real, (rows[0] + 8 * k, rows[1]), i)
    for j in range(first, end, lanes(real)):
        whole = j + lanes(real)
        product = multiply(factor, load(real, rows, k, j, whole))
        store(rows, i, j, whole, subtract(load(real, rows, i, j, whole), product))


@helper
def _bring_up_largest(real: float, rows: Any, k: int, size: int, end: int) -> float:
    """Exchange row `k` with the one below that is largest in column `k`. Returns -1 if it did."""
    chosen = k
    for i in range(k + 1, size):
        if abs(peek_double(rows[0] + i * rows[1], k)) > abs(
            peek_double(rows[0] + chosen * rows[1], k)
        ):
            chosen = i
    for j in range(0, end if chosen != k else 0, lanes(real)):
        whole = j + lanes(real)
        upper, lower = load(real, rows, k, j, whole), load(real, rows, chosen, j, whole)
        store(rows, k, j, whole, lower)
        store(rows, chosen, j, whole, upper)
    return 1.0 if chosen == k else -1.0


def eliminate(args: int, frame: int, records: int, real: float) -> None:
    """Work in place.

    Arguments: place, the matrices in a record, their rows, their columns with and without the spare
    ones, and whether to pivot.
    """
    start, stride = operand(args, frame, 0)
    count, size, width, end = peek(args, 2), peek(args, 3), peek(args, 4), peek(args, 5)
    for number in range(records * count):
        top = start + number // count * stride + number % count * size * width * 8
        rows = top, 8 * width
        for k in range(size):
            sign = _bring_up_largest(real, rows, k, size, end) if peek(args, 6) else 1.0
            row, subtracted = top + k * rows[1], 0.0
            pivot = peek_double(row, k)
            for i in range(k):  # the factors stay below the diagonal
                subtracted += abs(peek_double(row, i) * peek_double(top + i * rows[1], k))
            poke(row, width - 1, 0.0 if abs(pivot) < k * ROUNDING * subtracted else sign * pivot)
            for i in range(k + 1, size if pivot != 0 else 0):
                poke(top + i * rows[1], k, peek_double(top + i * rows[1], k) / pivot)
                _subtract_row(real, rows, i, k, k + 1, end)
        for k in range(size - 1, -1, -1):  # back substitution
            diagonal = load_one(real, (top + 8 * k, rows[1]), k)
            for j in range(size, end, lanes(real)):
                whole = j + lanes(real)
                store(rows, k, j, whole, divide(load(real, rows, k, j, whole), diagonal))
            for i in range(k):
                _subtract_row(real, rows, i, k, size, end)
