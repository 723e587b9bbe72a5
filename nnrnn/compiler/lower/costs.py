"""Rough costs in processor cycles, from which each call chooses its layout and its threads."""

#: The machine instructions in one element-wise operation on a vector, if there are more than one.
_INSTRUCTIONS = {
    **{"divide": 8, "sqrt": 10, "exp": 20, "expm1": 25, "tanh": 30, "log": 35, "log1p": 45},
    **{"sin": 30, "cos": 30, "power": 80, "maximum": 3, "minimum": 3},
    **{"fmod": 200, "truncated_divide": 200, "lookup": 60, "scatter": 100},
}
#: The functions of floats that cost more than moving their arguments into one vector.
COSTLY = {"divide", "sqrt", "exp", "expm1", "tanh", "log", "log1p", "sin", "cos", "power"}
CYCLES_FOR_AN_INSTRUCTION = 0.5
#: Below this many cycles for each, another thread does not pay.
CYCLES_FOR_A_THREAD = 30_000
#: A call of more cycles than this is run so that Ctrl-C can stop it.
LONG_CALL = 200_000_000


def instructions_in(op: str) -> int:
    return _INSTRUCTIONS.get(op, 1)


def narrow_step(instructions: int, moved: int, lanes: int) -> float:
    """The cycles for one step of a block of rows, of which `moved` elements each are transposed.

    An instruction costs more in a long kernel, whose code and values overflow the fastest caches.
    It costs less for a single row, whose costly functions share the lanes.
    """
    instructions = instructions * 3 // 4 if lanes == 1 else instructions
    return 20 + instructions * (0.4 + instructions / 25_000) + moved * (0.5 + lanes / 4)
