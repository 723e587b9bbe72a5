"""States to and from PyTorch's layout, which is also that of an ONNX node.

We keep one `(h, c)` for each cell. PyTorch keeps one `h` and one `c`, with a row for every cell.
"""

from collections.abc import Callable
from typing import Any

from ...autograd import Tensor
from ...autograd.trees import leaves, members, rebuild
from ...models import LSTMNetwork, StackedLSTM
from ...recurrent import Cell, State
from ..layout import require
from .state_dicts import as_array


def state_from_torch(layer: Any, state: Any) -> Any:
    """PyTorch's `h` or `(h, c)`, as tensors or arrays, as the state of our `layer` or cell.

    Args:
        layer: The layer or cell that is to start from the state.
        state: For a layer, each part is `(layers * directions, batch, width)`. It is copied.
    """
    if state is None or isinstance(layer, StackedLSTM | LSTMNetwork):  # the layouts are the same
        return _converted(lambda part: Tensor(as_array(part)), state)
    template = layer.init_hidden(1)
    cells = _cell_states(template)
    parts = [as_array(part) for part in leaves(state)]
    rows = () if isinstance(layer, Cell) else (len(cells),)
    batch = parts[0].shape[-2:-1] if parts and parts[0].ndim == len(rows) + 2 else ("batch",)
    for cell in cells:
        if (got := [p.shape for p in parts]) != (due := [rows + batch + p.shape[1:] for p in cell]):
            raise ValueError(f"state_from_torch got the shapes {got}, expected {due}")
    each = zip(*parts, strict=True) if rows else iter([parts])
    return _map_cells(lambda cell: cell._make(map(Tensor, next(each))), template)


def state_to_torch(layer: Any, state: Any) -> Any:
    """The inverse of `state_from_torch`: a state of `layer` as PyTorch tensors with no history.

    Args:
        layer: The layer or cell that returned the state.
        state: The state, which is copied.
    """
    torch = require("torch")
    state = _converted(lambda part: torch.tensor(as_array(part)), state)
    if state is None or isinstance(layer, StackedLSTM | LSTMNetwork):
        return state
    if not isinstance(layer, Cell):
        cells = _cell_states(state)
        if len({tuple(part.shape for part in cell) for cell in cells}) != 1:
            raise ValueError("state_to_torch needs the same parts and widths in every cell")
        state = [torch.stack(parts) for parts in zip(*cells, strict=True)]
    return state[0] if len(state) == 1 else tuple(state)


def _map_cells(function: Callable[[Any], Any], state: Any) -> Any:
    """Apply `function` to each cell's state, level by level, forward side first."""
    if state is None:
        return None
    if not isinstance(state, tuple | list):
        raise ValueError("state must hold a tuple of arrays for each cell, but got a bare array")
    if isinstance(state, State) or {hasattr(part, "shape") for part in state[:]} == {True}:
        return function(state)
    return rebuild(state, {key: _map_cells(function, part) for key, part in members(state)})


def _converted(convert: Callable[[Any], Any], state: Any) -> Any:
    return _map_cells(lambda cell: tuple(map(convert, cell)), state)


def _cell_states(state: Any) -> list[Any]:
    found: list[Any] = []
    _map_cells(found.append, state)
    return found
