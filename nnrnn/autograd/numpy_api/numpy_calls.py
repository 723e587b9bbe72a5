"""MOVING: old names, kept until their users import from `ops/`."""

from ..ops.operands import (
    converted as converted,
    floating as floating,
    floating_alike as floating_alike,
    operand as operand,
)
from ..ops.registry import (
    DERIVED as DERIVED,
    KEYWORDS as KEYWORDS,
    Table as Table,
    implements as implements,
    refusing_other_arguments as refusing_other_arguments,
)
