"""`x += y` and `x[i] = y` on tensors, in a step for one sequence on the NumPy engine.

Such a step may branch on values, so no record of it can tell which writes are safe. A tensor that
is written into therefore stands for its new value from then on, as an array would. That leaves out
its views, and any plain array that became a tensor. To see that those made no difference, the step
runs once more on plain arrays, where NumPy's own meaning holds.
"""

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
        self._tensors: dict[
            Tensor, tuple[int, Array]
        ] = {}  # when each was first written, and its data
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # each plain array, and a copy

    def __enter__(self) -> Self:
        self._token = in_place_of_writing.set(self._write)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        in_place_of_writing.reset(self._token)
        for tensor, (_, data) in self._tensors.items():
            tensor.__class__, tensor.data, tensor.grad = Tensor, data, None
        if isinstance(error, ValueError) and "read-only" in str(error):
            reads_overwritten()

    @staticmethod
    def latest(tree: Any) -> Any:
        """`tree` with the present value of each tensor."""
        return map_tensors(lambda t: t.latest if isinstance(t, _Rewritten) else t, tree)

    def _write(self, function: Any, target: Any, *others: Any) -> Any:
        if function is operator.setitem:
            new = at(self.latest(target), others[0]).set(self.latest(others[1]))
        else:
            new = updated(function, target, *others)
            if not target.ndim:  # a number is never written into
                return new
        if not isinstance(target, Tensor):
            self._arrays.append((target, target.copy()))
            return new
        if age(target) < self._first:
            reads_overwritten()
        self._tensors.setdefault(target, (next(numbers), target.data))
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
        # What is not an op, as an inner loop is not, may have read the tensor and not its `latest`.
        is_missed = any(
            source in self._tensors and self._tensors[source][0] < age(tensor)
            for tensor in made
            for source in tensor.node.inputs
        )
        if (
            outside
            or is_missed
            or not _agree(list(map(data_of, values)), list(map(data_of, expected)))
        ):
            reads_overwritten()


def _agree(values: Sequence[Array], expected: Sequence[Array]) -> bool:
    """Whether they differ by no more than rounding."""
    error = 100 * max(np.finfo(np.result_type(v, 1.0)).eps for v in (*values, *expected))
    size = max(np.max(abs(1.0 * v), initial=0, where=np.isfinite(v)) for v in expected)
    pairs = zip(values, expected, strict=True)
    return all(np.allclose(a, b, error**0.75, error * size, equal_nan=True) for a, b in pairs)
