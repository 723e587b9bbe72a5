"""The two ways in which a trace can fail: the step breaks a rule, or a call cannot be followed."""

from typing import NoReturn, Self

import numpy as np

OVERWRITING = "no in-place writes to shared arrays"


class CellRuleError(ValueError):
    """A step breaks one of the four rules that both engines rely on."""


class WritesInPlace(CellRuleError):
    """A step uses an operator such as `+=`. A loop then makes it safe for that, and tries again."""


class CompileError(TypeError):
    """A step makes a call that cannot be traced, and so cannot be compiled or exported."""


class Unfinished(RuntimeError):
    """A row of a `while_loop` would need more steps than it may take.

    Args:
        row: The row's number.
        max_steps: The steps that it has taken.
        batch: How many rows it is numbered among.
    """

    def __init__(self, row: int, max_steps: int, batch: int = 0) -> None:
        super().__init__(row, max_steps, batch)

    def __str__(self) -> str:
        return (
            f"while_loop has not finished in row {self.args[0]} after max_steps={self.args[1]} "
            "steps. Raise max_steps, or find out why that row's condition stays true."
        )

    def among(self, rows: np.ndarray, batch: int) -> Self:
        """Renumber the row, for a caller that passed on only these `rows` of its batch."""
        row, max_steps, count = self.args  # an inner loop may have several rows for each of them
        self.args = int(rows[row * len(rows) // (count or len(rows))]), max_steps, batch
        return self


class RowsMixed(Exception):
    """A value depends on several rows. That is an error only once it reaches a step's results."""


def broken(rule: str, advice: str) -> NoReturn:
    """Raise for a broken rule. The caller of the step puts the step's name in front."""
    raise CellRuleError(f'breaks the rule "{rule}": {advice}')


def reads_overwritten() -> NoReturn:
    """Raise for a write whose meaning in NumPy the tape cannot follow."""
    broken(
        OVERWRITING,
        "it writes in place into an array that is read again: under another name, through a view, "
        "or by the next step, as a weight, the context or an array from outside is. Write "
        "c = c * f, not c *= f.",
    )


def unsupported(what: str) -> NoReturn:
    """Raise for a call that cannot be traced."""
    raise CompileError(f"the compiler does not support {what}")
