"""The four places where the core calls code that is built on it. Each has one owner.

The core imports none of the owners, so it can be read without them.
"""

from collections.abc import Callable
from typing import Any

#: Runs a NumPy call that has a tensor among its arguments. `numpy_api/dispatch.py` sets it.
numpy_call: Callable[..., Any]

#: A node's backward pass, changed so that `0 * NaN` gives zero. `transforms/guard.py` sets it.
guarded_backward: Callable[[Any], Callable[..., Any]]

#: Each is given every new node and its results. Forward mode is here while a `jvp` runs.
after_op: list[Callable[..., None]] = []

#: Each is given the leaves to whose `.grad` a backward pass is about to add. The optimisers are
#: here, to drop the gradients that they have applied.
before_accumulating: list[Callable[..., None]] = []
