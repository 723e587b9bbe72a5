"""`x += y` and `x[i] = y` on tensors, in a step for one sequence on the NumPy engine.

Such a step may branch on values, so no record of it can tell which writes are safe. A tensor that
is written into therefore stands for its new value from then on, as an array would. That leaves out
its views, and any plain array that became a tensor. To see that those made no difference, the step
runs once more on plain arrays, where NumPy's own meaning holds.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..autograd import Array, Tensor, at, data_of, map_tensors
from ..autograd.modes import in_place_of_writing
from ..autograd.tape import numbers
from ..autograd.transforms.higher_order import age
from ..trace.errors import reads_overwritten
from .in_place import updated
from .traced.silence import Silence


class _Rewritten(Tensor):
    """A tensor that was written into. Earlier ops point to it, and later ones get `latest`."""

    __slots__ = ()
    latest: Any = vars(Tensor)["grad"]  # it can have no slot of its own, and never has a `.grad`

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*RowWrites.latest(args), **kwargs)


class RowWrites:
    """Carries out the writes of one call of a step, inside a `with` block.

    Args:
        first: The tape's number when the call began. An older tensor is not the step's own.
    """

    def __init__(self, first: int) -> None:
        self._first = first
        self._tensors: dict[Tensor, Array] = {}  # each that was written into, and its first data
        self._stale: list[tuple[Tensor, Array, int]] = []  # its memory, and from which number on
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # each plain array, and a copy

    def __enter__(self) -> Self:
        self._token = in_place_of_writing.set(self._write)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        in_place_of_writing.reset(self._token)
        for tensor, data in self._tensors.items():
            tensor.__class__, tensor.data, tensor.grad = Tensor, data, None
        if isinstance(error, ValueError) and "read-only" in str(error):
            reads_overwritten()

    @staticmethod
    def latest(tree: Any) -> Any:
        """`tree` with the present value of each tensor."""
        return map_tensors(lambda t: t.latest if isinstance(t, _Rewritten) else t, tree)

    def _write(self, function: Any, target: Any, *others: Any) -> Any:
        part = data_of(target)
        if function is operator.setitem:
            index, values = self.latest(others)
            new = at(self.latest(target), index).set(values)
            index = map_tensors(data_of, index if type(index) is tuple else (index,))
            picked = part[index if any(i is ... for i in index) else (*index, ...)]
            part = picked if np.shares_memory(picked, part) else part  # only a view has a place
            # `x[i] += y` writes into the view `x[i]`, and then assigns that view to `x`.
            self._stale = [entry for entry in self._stale if entry[0] is not others[1]]
        else:
            new = updated(function, target, *others)
            if not target.ndim:  # a number is never written into
                return new
        if not isinstance(target, Tensor):
            self._arrays.append((target, target.copy()))
            return new
        if age(target) < self._first:
            reads_overwritten()
        self._tensors.setdefault(target, target.data)
        self._stale.append((target, part, next(numbers)))
        target.__class__ = _Rewritten
        assert isinstance(target, _Rewritten)
        target.latest, target.data = new, new.data
        return target

    def check(
        self, values: Sequence[Array], made: Sequence[Any], on_arrays: Callable[[], Any]
    ) -> None:
        """Refuse the step unless its `values` are those that NumPy gives.

        Args:
            values: What the step returned.
            made: The tensors that it made on the way to them.
            on_arrays: Runs it again.
        """
        if not (self._tensors or self._arrays):
            return
        with Silence(), RowWrites(self._first):
            expected = on_arrays()
        outside = [(array, old) for array, old in self._arrays if array.tobytes() != old.tobytes()]
        for array, old in outside:  # both runs wrote into the same array, so it outlives the step
            array[...] = old
        if outside or not _agree([*map(data_of, values)], [*map(data_of, expected)]):
            reads_overwritten()
        # A stale view may hold the right values by chance, but it would lose their gradient.
        reads = [(t, age(tensor)) for tensor in made for t in tensor.node.inputs if t is not None]
        for tensor, when in [*reads, *((value, math.inf) for value in values)]:
            stale = [part for _, part, since in self._stale if since < when]
            if any(np.shares_memory(data_of(tensor), part) for part in stale):
                reads_overwritten()


def _agree(values: Sequence[Array], expected: Sequence[Array]) -> bool:
    """Whether they differ by no more than rounding."""
    error = 100 * max(np.finfo(np.result_type(v, 1.0)).eps for v in (*values, *expected))
    size = max(np.max(abs(1.0 * v), initial=0, where=np.isfinite(v)) for v in expected)
    pairs = zip(values, expected, strict=True)
    return all(np.allclose(a, b, error**0.75, error * size, equal_nan=True) for a, b in pairs)
