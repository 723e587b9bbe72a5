"""The two ways in which a trace can fail: the step breaks a rule, or a call cannot be followed."""

from typing import NoReturn


class CellRuleError(ValueError):
    """A step breaks one of the four rules that both engines rely on."""


class CompileError(TypeError):
    """A step makes a call that cannot be traced, and so cannot be compiled or exported."""


class RowsMixed(Exception):
    """A value depends on several rows. That is an error only once it reaches a step's results."""


def broken(rule: str, advice: str) -> NoReturn:
    """Raise for a broken rule. The caller of the step puts the step's name in front."""
    raise CellRuleError(f'breaks the rule "{rule}": {advice}')


def unsupported(what: str) -> NoReturn:
    """Raise for a call that cannot be traced."""
    raise CompileError(f"the compiler does not support {what}")
