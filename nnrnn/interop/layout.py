"""Our parameters under PyTorch's names, which the converters for PyTorch and ONNX all go through.

PyTorch and ONNX keep two biases for each gate and add them. Our standard cells keep only the sum.
"""

import importlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from inspect import getattr_static
from typing import Any

import numpy as np

from ..autograd import data_of
from ..models import LSTMNetwork, StackedLSTM
from ..nn import Dropout, Parameter, seeded
from ..recurrent import Bidirectional, Cell, Layer, LayerNormLSTMCell, Recurrent, Stack
from ..recurrent.cell import starting_state

#: What a subclass may override and still be converted as its base. The converters call
#: `init_hidden`, and the others have no part in a forward pass.
_HARMLESS = {"init_hidden", "step_backward", "expected_shapes", "reset_parameters", "extra_repr"}

#: The gates in ONNX's order, under our names. ONNX writes them as iofc and zrh.
ONNX_GATES = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}


def require(package: str) -> Any:
    """Import `torch` or `onnx`, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        how = 'pip install ".[onnx]" in a clone' if package == "onnx" else "pip install torch"
        raise ModuleNotFoundError(f"this needs the {package} package: {how}") from error


@contextmanager
def refusal(what: str, note: str = "") -> Iterator[None]:
    """Give a `ValueError` from a `with` block `what`, which names the call, and a last line."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what}: {error}\n{note}".strip()) from error


def kind_of(module: Any) -> Any:
    """The most basic class that computes what `module` does, since none of its code is replaced.

    That is `Stack` for an `LSTM`, which only builds its parts. It is the class itself for one that
    overrides a method, and None if a method was replaced on the object.
    """
    for kind in reversed(type(module).__mro__):
        names = (name for name in dir(kind) if name == "__call__" or not name.startswith("__"))
        code = (n for n in names if n not in _HARMLESS and hasattr(getattr(kind, n), "__get__"))
        if hasattr(kind, "forward") and all(
            getattr_static(module, name) is getattr_static(kind, name) for name in code
        ):
            return kind
    return None


def mode_of(module: Any, *noisy: Any) -> bool:
    """Whether a module of either library is training: as its `noisy` parts are, if it has any."""
    modes = {part.training for _, part in module.named_modules() if kind_of(part) in noisy}
    if len(modes) > 1:
        raise ValueError("some of its dropout is on and some is off. Call train() or eval() first.")
    return bool(modes.pop() if modes else module.training)


def reordered(array: np.ndarray, gates: Collection[str], order: Collection[str]) -> np.ndarray:
    """`array`, whose first axis has a block for each of `gates`, with the blocks in `order`."""
    blocks = dict(zip(gates, np.split(array, len(gates)), strict=True))
    return np.concatenate([blocks[gate] for gate in order])


def initial_state(layer: Any) -> dict[str, np.ndarray]:
    """One row of each part of the state that a `Recurrent` layer starts from."""
    cell = layer.cell
    with seeded(0):  # a cell that draws its state must not advance the user's generator
        parts = starting_state(cell, layer, None, 2, np.finfo(layer.dtype).dtype)
    rows = dict(zip(cell.state_sizes, map(data_of, parts), strict=True))
    if any((part[0] != part[1]).any() for part in rows.values()):
        raise ValueError(f"{type(cell).__name__}.init_hidden gives each row another state")
    return {name: part[0] for name, part in rows.items()}


def levels_of(layer: Any) -> list[list[Any]]:
    """For each level of a layer that is wired as PyTorch's are, the cell of each direction."""
    kind = kind_of(layer)
    if kind is Recurrent and not (layer.initial_state or layer.outputs):
        return [[layer.cell]]
    if kind in (Stack, StackedLSTM) and set(layer.depends) == {(1,)}:
        parts = [part for part in layer.layers if (kind, kind_of(part)) != (Stack, Dropout)]
        return [level for part in parts for level in levels_of(part)]
    if kind is Bidirectional and layer.merge == "concat" and layer.forward_layer:
        sides = [layer.forward_layer] + ([layer.reverse_layer.layer] if layer.reverse_layer else [])
        found = [levels_of(side) for side in sides]
        dropout = any(isinstance(part, Dropout) for _, part in layer.named_modules())
        if not dropout and all(list(map(len, levels)) == [1] for levels in found):
            return [[levels[0][0] for levels in found]]
    why = " with learn_initial_state or outputs" if kind is Recurrent else ""
    raise ValueError(
        f"PyTorch has no module for a {type(layer).__name__}{why}. Its layers are plain chains "
        "that run forwards, or in both directions with a concatenation after every level. "
        "in_torch runs any layer as it is."
    )


def _slots(module: Any) -> dict[str, list[tuple[Parameter, slice]]]:
    """For each PyTorch name, the rows of our parameters that its array adds to, in order."""
    if isinstance(module, LSTMNetwork):
        stacks = [part for _, part in module.named_modules() if isinstance(part, StackedLSTM)]
        parts = dict(zip(("stacked_lstm.{}", "reverse_lstm.{}"), stacks, strict=False))
        parts["fc.{}"] = module.head  # type: ignore[assignment]
    elif isinstance(module, Layer):
        form = "layers.{0}.{{}}" if isinstance(module, StackedLSTM) else "{{}}_l{0}{1}"
        parts = {
            form.format(depth, "_reverse" if side else ""): cell
            for depth, level in enumerate(levels_of(module))
            for side, cell in enumerate(level)
        }
    else:
        return _own_slots(module)
    return {f.format(name): s for f, part in parts.items() for name, s in _slots(part).items()}


def _own_slots(module: Any) -> dict[str, list[tuple[Parameter, slice]]]:
    slots = {name: [(p, slice(None))] for name, p in module.named_parameters()}
    if isinstance(module, LayerNormLSTMCell):  # weight_ih and bias_ih are one nn.Linear
        return {
            f"layer_{name}" if "." in name else f"weight_{name[-2:]}.{name[:-3]}": slot
            for name, slot in slots.items()
        }
    if isinstance(module, Cell) and "bias" in slots:
        slots["bias_ih"] = slots["bias_hh"] = slots.pop("bias")
        if "bias_n" in slots:  # a GRU's reset gate multiplies the last third of bias_hh
            bias = slots["bias_ih"][0][0]
            slots["bias_hh"] = [(bias, slice(len(bias) * 2 // 3)), *slots.pop("bias_n")]
    return slots


def arrays_of(module: Any) -> dict[str, np.ndarray]:
    """The module's parameters as a PyTorch state dict. A sum of biases goes to `bias_ih`."""
    arrays = {}
    for name, slot in _slots(module).items():
        pieces = [parameter.data[rows] for parameter, rows in slot]
        if name.startswith("bias_hh"):
            pieces[0] = np.zeros_like(pieces[0])
        arrays[name] = np.concatenate(pieces)
    return arrays


def frozen_names(module: Any) -> set[str]:
    """The PyTorch names of the frozen parameters."""
    return {n for n, slot in _slots(module).items() if not any(p.requires_grad for p, _ in slot)}


def fill(module: Any, arrays: Mapping[str, np.ndarray], frozen: Collection[str] = ()) -> None:
    """The inverse of `arrays_of`. The module becomes float64 if any array is, else float32."""
    shapes = {name: array.shape for name, array in arrays_of(module).items()}
    problems = [f"{name}: missing" for name in shapes if name not in arrays]
    for name, array in arrays.items():
        if name not in shapes:
            problems.append(f"{name}: no such parameter")
        elif array.shape != shapes[name]:
            problems.append(f"{name}: got shape {array.shape}, expected {shapes[name]}")
        elif "float" not in array.dtype.name:
            problems.append(f"{name}: got dtype {array.dtype}, expected floats")
    if problems:
        raise ValueError(
            f"the weights do not fit {type(module).__name__}:\n  " + "\n  ".join(problems)
        )
    module.astype(np.float64 if any(a.itemsize >= 8 for a in arrays.values()) else np.float32)
    for parameter in module.freeze().parameters():
        parameter.data[...] = 0
    for name, slot in _slots(module).items():
        rest = arrays[name].astype(module.dtype, copy=False)
        for parameter, rows in slot:
            piece, rest = np.split(rest, [len(parameter.data[rows])])
            parameter.data[rows] += piece
            parameter.requires_grad |= name not in frozen
