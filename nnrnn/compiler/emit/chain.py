"""The kernel that makes several launches in a row. `layout` describes its script."""

from typing import Any

from numba.core import cgutils

from .. import layout as at
from .mailbox import launch
from .vector import helper, peek, poke, primitive

_launch = helper(launch)
_IS_CONTIGUOUS = 1  # among the flags of a NumPy array


def chain(script: int, arrays: int, block: int, real: float) -> None:
    """Copy the launches' calls into `block`, fill in their addresses, and run them."""
    turn, give_way, ndarray = peek(script, 0), peek(script, 1), peek(script, 2)
    poke(script, 0, 1 - turn)
    poke(block, at.OUTCOME, at.DONE)
    poke(block, at.CHAIN_TURN, turn)
    first, words = peek(script, 3), peek(script, 4)
    for word in range(words):
        poke(block, first + word, peek(script, 7 + word))
    patches = script + 8 * (7 + words)
    launches = patches + 16 * peek(script, 5)
    for patch in range(patches, launches, 16):
        word, kind = peek(patch, 0), peek(patch, 1)
        value = peek(block, word)
        if kind == at.IN_BLOCK:
            value += block
        elif kind == at.WORD_OF_BLOCK:
            value = peek(block, value)
        else:
            value = peek(arrays, value)
        if kind == at.DATA_OF_ARRAY:
            fields = value + at.HEADER
            if peek(fields, -1) != ndarray or not peek(fields, 6) & _IS_CONTIGUOUS:
                poke(block, at.OUTCOME, at.NOT_CONTIGUOUS)
                return
            value = peek(fields, 0)
        poke(block, word, value)
    for entry in range(launches, launches + 24 * peek(script, 6), 24):
        jobs = block + 8 * peek(entry, 0)
        _launch(jobs, give_way, peek(entry, 1), real)
        if peek(entry, 2):
            call = peek(jobs, 2)
            has_nan = peek(entry, 2) == at.REFUSES_NAN and peek(call, at.FOUND_NAN)
            if has_nan or peek(call, at.CANCELLED):
                poke(block, at.OUTCOME, peek(call, at.CANCELLED) or at.HAS_NAN)
                return


def wipe(address: int, size: int, _: int, real: float) -> None:
    """Set `size` bytes to zero."""
    _set_to_zero(address, size)


@primitive("nothing")
def _set_to_zero(builder: Any, kind: Any, address: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), size, 0)
