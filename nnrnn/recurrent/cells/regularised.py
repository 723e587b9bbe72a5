"""Regularisers that wrap any cell, and are cells themselves."""

from typing import Any, NoReturn

import numpy as np

from ... import arguments
from ...autograd import Array, Tensor, data_of, layer_norm, log_softmax, map_tensors, softmax
from ...autograd.ops import complex_parts, elementwise, piecewise, shapes, special, trigonometry
from ...autograd.tensor import wrap
from ...autograd.trees import leaves, map_leaves
from ...loop.function import into_loop
from ...nn.layers import dropout_scale, rms_norm
from ...seeding import dropout_mask
from ...trace import CellRuleError
from ..cell import Cell
from ..cell_step import take_step
from ..state import State, part_shape

# The ops that leave the units apart. Every other op mixes them.
_UNIT_BY_UNIT = {m.__name__ for m in (complex_parts, elementwise, piecewise, special, trigonometry)}
_NORMALISATIONS = layer_norm, rms_norm, softmax, log_softmax


class _Wrapper(Cell):
    """A cell around another. The names of its noise start with `own.`, the other's with `cell.`."""

    def __init__(self, cell: Cell, p: float) -> None:
        if not isinstance(cell, Cell):
            raise TypeError(f"{type(self).__name__} wraps a Cell, but got {type(cell).__name__}")
        super().__init__(cell.input_size, cell.state_sizes)
        self.cell = cell
        self.p = arguments.probability("p", p)

    def expected_shapes(self) -> dict[str, Any]:
        return {"input_size": self.cell.input_size, "state_sizes": self.cell.state_sizes}

    @property
    def context_names(self) -> tuple[str, ...]:
        return self.cell.context_names

    def init_hidden(self, batch_size: int, device: Any = None) -> State:
        return self.cell.init_hidden(batch_size)

    def project(self, x: Array) -> Array:
        return self.cell.project(x)

    def noise(self, rng: np.random.Generator, steps: int, batch: int) -> dict[str, Array]:
        inner = self.cell.noise(rng, steps, batch) or {}
        own = self._own_noise(rng, steps, batch) if self.training and self.p else {}
        named = {f"own.{name}": values for name, values in own.items()}
        return named | {f"cell.{name}": values for name, values in inner.items()}

    def _own_noise(self, rng: np.random.Generator, steps: int, batch: int) -> dict[str, Array]:
        raise NotImplementedError

    def _inner_step(self, x: Array, state: tuple[Array, ...], noise: dict[str, Array]) -> Any:
        """The wrapped cell's step, on its own noise and on the context."""
        inner = {k.removeprefix("cell."): v for k, v in noise.items() if not k.startswith("own.")}
        return take_step(self.cell, x, state, inner)


class Zoneout(_Wrapper):
    """In training, each element of the state keeps its old value with probability `p`.

    In evaluation, it becomes `p * old + (1 - p) * new`, the expected value (Krueger et al., 2017).

    Args:
        cell: The cell to wrap.
        p: The probability that an element keeps its old value.
    """

    def _own_noise(self, rng: np.random.Generator, steps: int, batch: int) -> dict[str, Array]:
        return {
            f"new_{name}": dropout_mask(rng, (steps, batch, *part_shape(size)), self.p)
            for name, size in self.state_sizes.items()
        }

    def step(self, x: Array, state: tuple[Array, ...], **noise: Array) -> tuple[Any, Any]:
        new_state, saved = self._inner_step(x, state, noise)
        flags = [noise.get(f"own.new_{name}") for name in self.state_sizes]
        return tuple(
            new + self.p * (old - new) if takes_new is None else np.where(takes_new, new, old)
            for takes_new, old, new in zip(flags, state, new_state, strict=True)
        ), saved


class VariationalDropout(_Wrapper):
    """Dropout on the recurrent connections, with one mask for all steps of a sequence.

    The old hidden state is masked wherever its units are mixed: in a matrix product, a sum, a
    convolution and the like (Gal and Ghahramani, 2016). It is left whole in a normalisation, and in
    what works on each unit alone. So an LSTM's `c`, and the `h` that a GRU carries over, are not
    dropped, and `MinGRUCell` has no connections to drop. A cell that hides them is refused.

    Args:
        cell: The cell to wrap.
        p: The probability that a unit is dropped.
    """

    def _own_noise(self, rng: np.random.Generator, steps: int, batch: int) -> dict[str, Array]:
        shape = part_shape(next(iter(self.state_sizes.values())))
        keep = dropout_scale(rng, (batch, *shape), self.p, np.finfo(self.dtype).dtype)
        return {"keep": np.broadcast_to(keep, (steps, *keep.shape))}

    def step(self, x: Array, state: tuple[Array, ...], **noise: Array) -> tuple[Any, Any]:
        if "own.keep" not in noise:
            return self._inner_step(x, state, noise)  # type: ignore[no-any-return]
        h, *rest = (part if isinstance(part, Tensor) else wrap(part) for part in state)
        twin = _Twin(h, h * noise["own.keep"], set())
        new_state, saved = self._inner_step(x, (twin, *rest), noise)
        if twin.uses == {"moved"}:
            _refuse("rearranges h or compares it, but no product or sum of it was found")
        unwrap = _intact if isinstance(state[0], Tensor) else _array_unless_taped
        return tuple(map(unwrap, new_state)), saved


def _intact(value: Any) -> Any:
    return value.intact if isinstance(value, _Twin) else value


def _dropped(value: Any) -> Any:
    return value.dropped if isinstance(value, _Twin) else value


def _array_unless_taped(value: Any) -> Any:
    value = _intact(value)
    return value if isinstance(value, Tensor) and value.requires_grad else data_of(value)


def _refuse(reason: str) -> NoReturn:
    raise CellRuleError(
        f"cannot find the recurrent connections of a cell that {reason}. Write them as a matrix "
        "product, or draw a mask in the cell's noise() and apply it yourself."
    )


def _comparison(ufunc: np.ufunc) -> Any:
    """The method behind `twin > x`. Its result is a plain array, which cannot be followed."""

    def method(self: "_Twin", other: Any) -> Any:
        self.uses.add("moved")
        return ufunc(self.data, data_of(other))

    return method


class _Twin(Tensor):
    """A tensor with two values: `dropped`, which has had dropout, and `intact`, which has not.

    An op that mixes units reads `dropped`. Any other runs on both, and returns another such pair.
    This lets the wrapped step run unchanged, without our knowing where its products are. All the
    pairs of a step note in `uses` whether their units were "mixed", and whether they were "moved".
    """

    __slots__ = ("dropped", "intact", "uses")

    def __init__(self, intact: Tensor, dropped: Tensor, uses: set[str]) -> None:
        self.intact, self.dropped, self.uses = intact, dropped, uses
        self.data, self.requires_grad, self.node = intact.data, intact.requires_grad, intact.node
        self.immutable = True

    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)

    def detach(self) -> Tensor:
        return _Twin(self.intact.detach(), self.dropped.detach(), self.uses)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("converts h to a plain array")

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dropped = op(*map_tensors(_dropped, args), **kwargs)
        if _mixes(op, args, kwargs):
            self.uses.add("mixed")
            return dropped
        intact = op(*map_tensors(_intact, args), **kwargs)
        if op.__module__ == shapes.__name__ or leaves(intact)[0].shape != self.shape:
            self.uses.add("moved")
        return map_leaves(lambda a, b: _Twin(a, b, self.uses), intact, dropped)


def _mixes(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an op mixes the units of a twin. For a user's op, the ops in its rule tell."""
    if op is into_loop:
        _refuse("passes h to a loop")
    if op.built_in:
        return op.__module__ not in {*_UNIT_BY_UNIT, shapes.__name__} and op not in _NORMALISATIONS
    uses: set[str] = set()
    fresh = [_Twin(a.intact, a.dropped, uses) if isinstance(a, _Twin) else a for a in args]
    results = leaves(op.rule(*fresh, **kwargs)[0])
    if "mixed" in uses and any(isinstance(result, _Twin) for result in results):
        _refuse(f"both mixes h and carries it over inside the op {op.__name__}")
    return "mixed" in uses
