"""`from_torch`: a PyTorch module, or its state dict, as one of ours."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ... import arguments
from ...models import LSTMNetwork, StackedLSTM
from ...nn import Dropout, Embedding, LayerNorm, Linear
from ...recurrent import GRU, LSTM, RNN, Bidirectional, LayerNormLSTMCell, ProjectedLSTMCell, Stack
from ...recurrent.stacks import check_dropout_between_layers
from ...seeding import seeded
from ..layout import fill, kind_of, mode_of, refusal, require
from .state_dicts import as_array, folded, plain_name, selected

_BUILT_IN = "RNN LSTM GRU RNNCell LSTMCell GRUCell Linear Embedding LayerNorm Dropout"

#: The key by which a state dict shows the `LayerNormLSTMCell` family, for each of its classes.
_NORMALISED = {
    "LSTMNetwork": "stacked_lstm.layers.0.weight_ih.weight",
    "StackedLSTM": "layers.0.weight_ih.weight",
    "LSTMCell": "weight_ih.weight",
}
_FIRST_KEYS = (*_NORMALISED.values(), "weight_ih_l0", "weight_ih", "weight")


def from_torch(source: Any, *, prefix: str = "", batch_first: bool = False, **options: Any) -> Any:
    """Copy a PyTorch module, with its dtype, its mode and which parameters are frozen.

    Args:
        source: `nn.RNN`, `nn.LSTM`, `nn.GRU`, one of their cells, `Linear`, `Embedding`,
            `LayerNorm` or `Dropout`; or the PyTorch original of `LayerNormLSTMCell`, `StackedLSTM`
            or `LSTMNetwork`; or a state dict of one of these, as any mapping of arrays or tensors.
        prefix: The dotted name of the part to take from a larger module or state dict,
            or from dicts inside each other, such as a training checkpoint.
        batch_first: Accept a time-major module. Its copy reads `(batch, time, features)`.
        **options: What a state dict does not record, as arguments for our class: `dropout`, `eps`,
            `padding_id`, `readout`. A plain RNN needs `nonlinearity`, and a lone `weight` needs
            `kind="Linear"`, `"Embedding"` or `"LayerNorm"`.

    Raises:
        ValueError: Naming the part or setting that nnrnn does not have.

    Example:
        ```python
        import torch

        lstm = nnrnn.interop.from_torch(torch.nn.LSTM(3, 8, batch_first=True))
        y, state = lstm(np.zeros((4, 10, 3)))
        ```
    """
    prefix, batch_first = prefix.strip("."), arguments.flag("batch_first", batch_first)
    # The copy's initial values are overwritten, so leave the user's generator alone.
    with refusal(f"from_torch cannot copy this {type(source).__name__}"), seeded(0):
        if hasattr(source, "named_children"):
            parts = dict(source.named_modules(remove_duplicate=False))
            if prefix not in parts:
                raise ValueError(f"prefix is {prefix!r}, expected one of {list(parts)}")
            return _from_module(parts[prefix], batch_first, options)
        if hasattr(source, "keys"):
            return _from_arrays(folded(selected(source, prefix, _FIRST_KEYS)), options)
    raise TypeError(
        f"from_torch takes a PyTorch module or a state dict, but got {type(source).__name__}. "
        "Open a file first, with torch.load or np.load."
    )


def _from_module(module: Any, batch_first: bool, options: dict[str, Any]) -> Any:
    nn, kind = require("torch").nn, kind_of(module)
    name, tensors = kind.__name__ if kind else "", module.state_dict(keep_vars=True)
    built_in = name in _BUILT_IN.split() and kind is getattr(nn, name)
    if not built_in and _NORMALISED.get(name) not in tensors:
        parts = [part for part, _ in module.named_children()]
        raise ValueError(
            f"it does not know the forward of {type(module).__name__}. It knows "
            f"{_BUILT_IN.replace(' ', ', ')}. If a module computes the same as one of these, pass "
            "its state_dict()." + (f" Take parts with prefix= one of {parts}." if parts else "")
        )
    if not (batch_first or getattr(module, "batch_first", True)):
        raise ValueError(
            f"this {name} is time-major (batch_first=False), but our layers read (batch, time, "
            "features). Call from_torch(module, batch_first=True), and pass x.swapaxes(0, 1)."
        )
    for setting in ("max_norm", "scale_grad_by_freq"):
        if getattr(module, setting, None):
            raise ValueError(f"our Embedding has no {setting}")
    if len(set(map(id, tensors.values()))) < len(tensors):
        raise ValueError(f"this {name} has tied parameters. Its state_dict() gives untied copies.")
    for key, part in module.named_modules():
        kinds = [type(step).__name__ for step in part.children()]
        if isinstance(part, nn.utils.parametrize.ParametrizationList) and kinds != ["_WeightNorm"]:
            raise ValueError(f"{key} is {kinds}, but only weight_norm can be folded in")
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
            if not isinstance(hook, require("torch.nn.utils.weight_norm").WeightNorm):
                raise ValueError(f"a copy would lose the forward hook {hook!r}. Remove it first.")
    if name == "Dropout":
        return Dropout(module.p).train(module.training)

    arrays = folded({key: as_array(tensor) for key, tensor in tensors.items()})
    frozen = arrays.keys() - {plain_name(k) for k, t in tensors.items() if t.requires_grad}
    settings = {key: getattr(module, key, None) for key in ("nonlinearity", "dropout", "eps")}
    settings = {key: value for key, value in settings.items() if built_in and value is not None}
    if getattr(module, "num_layers", None) == 1:  # there, PyTorch ignores its dropout
        settings.pop("dropout", None)
    if name == "LSTMNetwork":
        settings = {"dropout": module.dropout.p, "readout": getattr(module, "readout", "last_step")}
    elif name == "Embedding":
        settings["padding_id"] = module.padding_idx
    elif name == "LayerNorm" and not arrays:
        arrays, frozen = {"weight": np.ones(module.normalized_shape, np.float32)}, {"weight"}
    if "weight" in arrays:
        settings["kind"] = name
    ours = _from_arrays(arrays, settings | options, frozen)

    cells = [cell for _, cell in ours.named_modules() if isinstance(cell, LayerNormLSTMCell)]
    originals = [cell for cell in module.modules() if hasattr(cell, "layer_norm_x")]
    for cell, original in zip(cells, originals, strict=True):
        if "dropout" not in options:
            cell.dropout = getattr(original.dropout, "p", 0.0)
        for norm in ("norm_x", "norm_h", "norm_c"):
            theirs = getattr(original, f"layer_{norm}")
            if kind_of(theirs) is not nn.LayerNorm:
                raise ValueError(f"layer_{norm} is a {type(theirs).__name__}, not nn.LayerNorm")
            getattr(cell, norm).eps = theirs.eps
    return ours.train(mode_of(module, nn.Dropout))


def _from_arrays(
    arrays: dict[str, np.ndarray], options: dict[str, Any], frozen: Collection[str] = ()
) -> Any:
    if "weight" in arrays:
        module = _per_step(arrays, **options)
        if isinstance(module, LayerNorm) and "bias" not in arrays:
            arrays["bias"], frozen = np.zeros_like(arrays["weight"]), {*frozen, "bias"}
    elif any(key in arrays for key in _NORMALISED.values()):
        module = _normalised(arrays, options)
    else:
        module = _standard(arrays, options)
    fill(module, arrays, frozen)
    return module


def _shape(arrays: Mapping[str, np.ndarray], key: str, ndim: int = 2) -> tuple[int, ...]:
    if key not in arrays or arrays[key].ndim != ndim or not arrays[key].size:
        got = {name: array.shape for name, array in arrays.items()}
        raise ValueError(f"expected a {ndim}-dimensional array named {key}, but got {got}")
    return tuple(arrays[key].shape)


def _per_step(arrays: dict[str, np.ndarray], kind: str | None = None, **options: Any) -> Any:
    if kind is None and "bias" in arrays:
        kind = "LayerNorm" if arrays["weight"].ndim == 1 else "Linear"
    if kind == "LayerNorm":
        return LayerNorm(*_shape(arrays, "weight", 1), **options)
    if kind == "Linear":
        return Linear(*_shape(arrays, "weight")[::-1], bias="bias" in arrays, **options)
    if kind == "Embedding":
        return Embedding(*_shape(arrays, "weight"), **options)
    raise ValueError(
        f"the keys {list(arrays)} do not say what they belong to. "
        f'Pass kind="Linear", "Embedding" or "LayerNorm"; got {kind!r}.'
    )


def _normalised(arrays: dict[str, np.ndarray], options: dict[str, Any]) -> Any:
    name, key = next(item for item in _NORMALISED.items() if item[1] in arrays)
    rows, width = _shape(arrays, key)
    if name == "LSTMCell":
        return LayerNormLSTMCell(width, rows // 4, **options)
    depth = sum(key.replace("0", str(i)) in arrays for i in range(len(arrays)))
    if name == "StackedLSTM":
        return StackedLSTM(width, rows // 4, depth, **options)
    both = any(key.startswith("reverse_lstm.") for key in arrays)
    options = {"readout": "last_step", "bidirectional": both, **options}
    return LSTMNetwork(width, rows // 4, depth, _shape(arrays, "fc.weight")[0], **options)


def _standard(arrays: dict[str, np.ndarray], options: dict[str, Any]) -> Any:
    depth = sum(f"weight_ih_l{i}" in arrays for i in range(len(arrays)))  # 0 for a cell
    first, both = "_l0" if depth else "", "weight_ih_l0_reverse" in arrays
    width = _shape(arrays, f"weight_ih{first}")[1]
    rows, output = _shape(arrays, f"weight_hh{first}")
    options["bias"] = any(key.startswith("bias") for key in arrays)
    if "weight_hr_l0" in arrays:
        stack, dropout = Stack(), options.pop("dropout", 0)
        check_dropout_between_layers(dropout, depth)
        for level in range(depth):
            if level and dropout:
                stack.add(Dropout(dropout))
            cells = [
                ProjectedLSTMCell(width, rows // 4, output, **options) for _ in range(1 + both)
            ]
            stack.add(Bidirectional(*cells) if both else cells[0])
            width = len(cells) * output
        return stack
    layer: Any = {output: RNN, 3 * output: GRU, 4 * output: LSTM}.get(rows)
    if layer is None:
        raise ValueError(f"weight_hh{first} has shape {rows, output}: not 1, 3 or 4 square gates")
    if layer is RNN and "nonlinearity" not in options:
        raise ValueError(
            "a state dict does not record an RNN's activation. "
            'Pass nonlinearity="tanh" (the default in PyTorch) or "relu".'
        )
    if depth:
        return layer(width, output, depth, bidirectional=both, **options)
    return layer.cell_class(width, output, **options)
