"""`to_torch` copies one of our modules to PyTorch, and `in_torch` runs it there as it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...autograd.trees import walk
from ...models import LSTMNetwork, StackedLSTM
from ...nn import Dropout, Embedding, LayerNorm, Linear, Module, Parameter
from ...recurrent import (
    Cell,
    GRUCell,
    Layer,
    LayerNormLSTMCell,
    LSTMCell,
    ProjectedLSTMCell,
    Recurrent,
    RNNCell,
)
from .. import layout
from ..layout import kind_of, require

_CELLS = {RNNCell: "RNN", LSTMCell: "LSTM", ProjectedLSTMCell: "LSTM", GRUCell: "GRU"}


def in_torch(function: Module | Callable[..., Any]) -> Any:
    """Make a module or function of ours differentiable inside a PyTorch model, on the CPU.

    Args:
        function: A module, or any function of tensors, such as one that calls `scan`. Arguments
            and results may be nested in tuples, lists and dicts.

    Returns:
        For a function, a function of PyTorch tensors. For a module, a `torch.nn.Module` whose
        parameters share their memory with the module's.

    Example:
        ```python
        import torch

        layer = nnrnn.interop.in_torch(nnrnn.Recurrent(nnrnn.MinGRUCell(3, 8)))
        optimizer = torch.optim.Adam(layer.parameters())
        y, state = layer(torch.randn(4, 10, 3))
        y.square().mean().backward()
        optimizer.step()
        ```
    """
    if not callable(function) or isinstance(function, type | require("torch").nn.Module):
        raise TypeError(
            "in_torch takes an nnrnn module or a function of nnrnn tensors, "
            f"but got {getattr(function, '__name__', type(function).__name__)}"
        )
    from .bridge import TorchModule, call

    return TorchModule(function) if isinstance(function, Module) else partial(call, function)


def to_torch(module: Module) -> Any:
    """Copy a module to PyTorch, with its dtype, its mode and which parameters are frozen.

    Args:
        module: Anything that `from_torch` returns, or another layer with the same wiring.
            Layers become `nn.RNN`, `nn.LSTM` or `nn.GRU` with `batch_first=True`.

    Raises:
        ValueError: Naming the part or setting that PyTorch does not have.
    """
    if not isinstance(module, Module):
        raise TypeError(f"to_torch takes an nnrnn Module, but got {type(module)}")
    torch = require("torch")
    # The twin's initial values are overwritten, so leave the user's generator alone.
    with layout.refusal("to_torch cannot copy the module"), torch.random.fork_rng([]):
        twin = _twin(module, torch.nn)
        _check_ties_and_starts(module)
        twin.train(layout.mode_of(module, Dropout, LayerNormLSTMCell))
    twin.to(getattr(torch, module.dtype.name))
    arrays = layout.arrays_of(module)
    twin.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    for name in layout.frozen_names(module):
        twin.get_parameter(name).requires_grad_(False)
    return twin


def _check_ties_and_starts(module: Module) -> None:
    if sum(isinstance(member, Parameter) for _, member in walk(module)) > len(module.parameters()):
        raise ValueError("it has tied parameters, which a copy would untie")
    for _, part in module.named_modules():
        if isinstance(part, Cell | Recurrent):
            start = layout.initial_state(Recurrent(part) if isinstance(part, Cell) else part)
            if any(values.any() for values in start.values()):
                raise ValueError(f"PyTorch has no {type(part).__name__}.init_hidden, only zeros")


def _twin(module: Any, nn: Any) -> Any:
    kind = kind_of(module)
    if kind is Linear:
        return nn.Linear(module.input_size, module.output_size, module.bias is not None)
    if kind is Embedding:
        return nn.Embedding(module.num_tokens, module.size, module.padding_id)
    if kind is LayerNorm:
        return nn.LayerNorm(module.size, module.eps)
    if kind is Dropout and not module.variational:
        return nn.Dropout(module.p)
    if kind in (LayerNormLSTMCell, StackedLSTM, LSTMNetwork):
        from . import modules

        return getattr(modules, kind.__name__.removeprefix("LayerNorm"))(module)
    if isinstance(module, Layer):
        return _stack(module, nn)
    name, settings = _settings(module)
    if kind is ProjectedLSTMCell:
        raise ValueError("PyTorch's LSTMCell has no proj_size. Convert Recurrent(cell).")
    return getattr(nn, f"{name}Cell")(module.input_size, **settings)


def _settings(cell: Any) -> tuple[str, dict[str, Any]]:
    if kind_of(cell) not in _CELLS or not getattr(cell, "reset_after", True):
        why = " with reset_after=False" if kind_of(cell) is GRUCell else ""
        raise ValueError(
            f"PyTorch has no module for a {type(cell).__name__}{why}. in_torch runs it as it is."
        )
    names = ("hidden_size", "proj_size", "nonlinearity")
    settings = {name: getattr(cell, name) for name in names if hasattr(cell, name)}
    return _CELLS[kind_of(cell)], {**settings, "bias": isinstance(cell.bias, Parameter)}


def _stack(layer: Layer, nn: Any) -> Any:
    levels = layout.levels_of(layer)
    found = [(*_settings(cell), len(level)) for level in levels for cell in level]
    if not found or any(other != found[0] for other in found):
        raise ValueError(f"PyTorch needs the same cells at every level, but got {found}")
    name, settings, directions = found[0]
    # Dropout must stand in every gap between levels or in none, and be the same in each.
    members = [m for _, m in walk(layer) if isinstance(m, Dropout | RNNCell | LSTMCell | GRUCell)]
    pattern = [(m.p, m.variational) if isinstance(m, Dropout) else None for m in members]
    p = max((entry[0] for entry in pattern if entry), default=0.0)
    cells, gap = [None] * directions, [(p, False)] if any(pattern) else []
    if pattern != cells + (gap + cells) * (len(levels) - 1):
        raise ValueError("PyTorch has only plain Dropout, with one p, between all the levels")
    return getattr(nn, name)(
        levels[0][0].input_size,
        num_layers=len(levels),
        dropout=p,
        bidirectional=directions == 2,
        batch_first=True,
        **settings,
    )
