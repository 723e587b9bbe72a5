"""MOVING: old names, kept until their users import from `gradients.py` and `tape.py`."""

from typing import Any

from . import tape
from .gradients import Array as Array
from .tape import Backward as Backward, numbers as numbers


def Kind(name: str, rule: Any = None, fresh: bool = False) -> Any:
    return name, rule


def Node(kind: Any, inputs: Any, results: Any, backward: Any, arrays: Any, options: Any) -> Any:
    return tape.Node(kind[0], inputs, backward, results, kind[1], arrays, options)
