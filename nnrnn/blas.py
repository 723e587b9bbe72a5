"""Keeps BLAS, the library behind NumPy's matrix product, to one thread while products are small.

BLAS splits a product among its threads and waits for all of them, and they spin between products.
On the products of a recurrence that gains nothing. If another process wants the same processors,
every product also waits for a thread that is not running, and both processes become very slow.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .autograd import Array

# Sizes of a product, in multiplications. BLAS starts threads above the first, but they make it
# faster only above the second.
_THREADED, _WORTH_THREADS = 2**13, 2**28
_BLOCK = 2**12


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Give BLAS one thread inside a `with` block, and afterwards the number that it had.

    Only a block that lowered the number restores it, so blocks may nest, or overlap in threads.
    """
    counts = [(library, library.get_num_threads()) for library in _libraries()]
    lowered = [(library, count) for library, count in counts if count not in (1, None)]
    try:
        for library, _ in lowered:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in lowered:
            library.set_num_threads(count)


def product(a: Array, b: Array) -> Array:
    """`a @ b` for two matrices, on one thread unless it is large enough to gain from more."""
    if type(a) is np.ndarray and _THREADED < a.size * b.shape[1] < _WORTH_THREADS:
        with single_threaded():
            return a @ b
    return a @ b


def sum_of_squares(array: np.ndarray) -> Any:
    """`np.vdot(array, array)`, in blocks that are too short for BLAS to start its threads on."""
    if array.size <= _THREADED:
        return np.vdot(array, array)
    flat = array.ravel("K")
    whole = flat.size - flat.size % _BLOCK
    blocks, rest = flat[:whole].reshape(-1, _BLOCK), flat[whole:]
    with np.errstate(all="ignore"):  # `vdot` is silent too
        return np.vecdot(blocks, blocks).sum() + np.vdot(rest, rest)
