"""Figures of what a model computes and of how its gradient flows.

Each function draws on the axes that it is given, or on a new figure, and returns those axes.
Matplotlib is imported only then.
"""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..autograd import Array
from ..autograd.tape import backpropagate
from ..nn import Module
from ..nn.module import mode
from ..recurrent import Trace, record
from ..training.fitting.calling import Criterion, Measure, forward
from ..training.fitting.run import History
from ..training.fitting.sources import Stored
from .sensitivity import influence_matrix, taping

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def require() -> None:
    """Raise an `ImportError` that says what to install, if Matplotlib is missing."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError('plots need Matplotlib: run `pip install ".[plot]"` in a clone of nnrnn')


def gradient_flow(
    traces: Trace | Mapping[str, Any], state: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the norm of a state's gradient against time, on a logarithmic scale.

    Each point is the mean over the rows that took that step. A gradient of zero leaves a gap.

    Args:
        traces: One trace, what `record` yields, or a dict of either by label, to compare models.
            They need a backward pass.
        state: The part of the state, such as `"c"`. By default the first, which is the output.
        ax: Where to draw.

    Example:
        ```python
        layer = nnrnn.LSTM(2, 4)
        with nnrnn.record(layer) as traces:
            y, state = layer(np.ones((1, 20, 2)))
            y[:, -1].sum().backward()
        nnrnn.plot.gradient_flow(traces, "c").figure.savefig("flow.png")
        ```
    """
    labelled = _labelled(traces)
    curves, parts = {}, {}
    for label, trace in labelled.items():
        part = parts[label] = state or next(iter(trace.grad))
        if part not in trace.grad:
            raise ValueError(f"state must be one of {list(trace.grad)}, but got {part!r}")
        curves[label] = trace.grad_norm(part).sum(axis=0) / np.maximum(trace.mask.sum(axis=0), 1)
    ax = ax or _new_axes()[0]
    for label, norms in curves.items():
        _decay_curve(ax, norms, _text(label))
    names = " or ".join(dict.fromkeys(f"d{part}" for part in parts.values()))
    ax.set(xlabel="time step", ylabel=_text(f"norm of {names}"))
    if any(labelled):
        ax.legend(fontsize="small")
    return ax


def _labelled(traces: Any) -> dict[Any, Trace]:
    """Flatten nested dicts of traces. A layer's name is added only if its model has several."""
    if isinstance(traces, Trace):
        return {"": traces}
    if not isinstance(traces, Mapping):
        raise TypeError(f"traces must come from `record(model)`, got {type(traces).__name__}")
    if not traces:
        raise ValueError("traces is empty: call the model inside the `with record(model)` block")
    groups = {label: _labelled(group) for label, group in traces.items()}
    return {
        f"{label}: {name}" if len(group) > 1 else label: trace
        for label, group in groups.items()
        for name, trace in group.items()
    }


def gates(
    trace: Trace | Mapping[str, Trace],
    names: str | Sequence[str] | None = None,
    *,
    row: int = 0,
    axes: Sequence[Axes] | None = None,
) -> list[Axes]:
    """Draw a heat map of each value, with time across and units down. Masked steps are grey.

    Values from 0 to 1 get that fixed scale, and others a scale with zero in the middle.

    Args:
        trace: One of the traces that `record` yields, or all of them if there is only one.
        names: States and saved values. By default all but the old state's `*_prev` copies.
        row: Which sequence of the batch to show.
        axes: Where to draw: one for each name.

    Example:
        ```python
        layer = nnrnn.LSTM(2, 4)
        with nnrnn.record(layer) as traces:
            y, state = layer(np.ones((1, 20, 2)))
        nnrnn.plot.gates(traces, ["i", "f"])[0].figure.savefig("gates.png")
        ```
    """
    if len(labelled := _labelled(trace)) > 1:
        raise TypeError(f"trace must be one layer's: pass traces[name] for one of {list(labelled)}")
    (trace,) = labelled.values()
    names = shown_names(trace) if names is None else [names] if isinstance(names, str) else names
    if not -len(trace.mask) <= row < len(trace.mask):
        raise IndexError(f"row must be from 0 to {len(trace.mask) - 1}, but got {row}")
    maps = dict(by_unit(trace, name, row) for name in names)
    if axes is None:
        axes = _new_axes(len(names), height=0.6 + 1.2 * len(names))
    axes = list(np.array(axes).flat)
    if len(axes) != len(maps):
        raise ValueError(f"axes must have one entry for each of {list(names)}, but has {len(axes)}")
    for ax, (label, values) in zip(axes, maps.items(), strict=True):
        finite = values[np.isfinite(values)]
        top = np.abs(finite).max(initial=1)
        signed = top > 1 or (finite < 0).any()
        image = np.where(trace.mask[row], values.T, np.nan)
        colours, bottom = ("RdBu_r", -top) if signed else ("viridis", 0)
        _heat_map(ax, image, _text(label), cmap=colours, vmin=bottom, vmax=top)
        ax.set_ylabel("unit")
    axes[-1].set_xlabel("time step")
    return axes


def training_curves(history: History, *, ax: Axes | None = None) -> Axes:
    """Draw the losses that `fit` returned against the epoch, with the metric on a second scale.

    Args:
        history: What `fit` returned.
        ax: Where to draw.

    Example:
        ```python
        model = nnrnn.Network(nnrnn.GRU(1, 4), nnrnn.Linear(4, 1))
        x = np.random.default_rng(0).normal(size=(32, 5, 1))
        history = nnrnn.fit(model, x, x.sum(axis=1), loss=nnrnn.mse_loss, epochs=3)
        nnrnn.plot.training_curves(history).figure.savefig("loss.png")
        ```
    """
    ax = ax or _new_axes()[0]
    lines = []
    for index, (name, values) in enumerate(history.curves().items()):
        target: Any = ax.twinx() if name == "metric" else ax
        label = {"loss": "training loss", "metric": "validation metric"}.get(name, name)
        line, marker = "--" if name == "metric" else "-", "o" if len(values) < 30 else ""
        style = f"C{index}{line}{marker}"
        epochs = np.arange(1, len(values) + 1)
        lines += target.plot(epochs, values, style, markersize=3, label=label.replace("_", " "))
        target.set_ylabel(label if name == "metric" else "loss")
    losses = np.array(history.loss + history.validation_loss)
    losses = losses[np.isfinite(losses)]  # an epoch that had no validation holds NaN
    if losses.size and 0 < 10 * losses.min() < losses.max():
        ax.set_yscale("log")
    ax.set_xlabel("epoch")
    _whole_ticks(ax, "x")
    if lines:  # above the axes, where no curve on either scale can run through it
        ax.legend(
            handles=lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False
        )
    return ax


def influence(model: Module, x: Any, *, ax: Axes | None = None, **sequence_arguments: Any) -> Axes:
    """Draw `influence_matrix`: a heat map, grey where it is zero, or a curve if it has one row.

    Args:
        model: A layer, a `Network`, or any module that treats the rows of a batch separately.
        x: One sequence: `(time, features)`, or `(time,)` token ids for an `Embedding`.
        ax: Where to draw.
        **sequence_arguments: `truncate`, and `mask`, `reset` or `context` without the batch axis.

    Example:
        ```python
        nnrnn.plot.influence(nnrnn.GRU(2, 4), np.ones((12, 2)), truncate=4)
        ```
    """
    norms = influence_matrix(model, x, **sequence_arguments)
    ax = ax or _new_axes()[0]
    if len(norms) == 1:
        _decay_curve(ax, norms[0], "")
    else:
        top = norms.max(initial=0, where=np.isfinite(norms)) or 1
        bottom = max(norms.min(initial=top / 10, where=norms > 0), top * 1e-8)
        image = np.where(norms > 0, norms, np.nan)
        _heat_map(ax, image, "influence", cmap="viridis", norm="log", vmin=bottom, vmax=top)
    ax.set(xlabel="input step", ylabel="output step" if len(norms) > 1 else "influence on output")
    return ax


def overview(
    model: Module,
    history: History,
    x: Any,
    y: Any,
    *,
    loss: Measure,
    lengths: Any = None,
    per_step: bool | None = None,
) -> Figure:
    """One figure with a model's training curves, gradient flow, influence and gates.

    The influence and the gates are those of the longest sequence in `x`. The gates come from the
    first recurrent layer. The model's mode and its `.grad` arrays are left as they were.

    Args:
        model: The trained model.
        history: What `fit` returned for it.
        x: One batch of inputs, as for `fit`.
        y: Their targets.
        loss: The loss whose gradient is drawn.
        lengths: The real length of each row of a padded `x`.
        per_step: Whether the model has an output for each step, as for `fit`.
    """
    require()
    from matplotlib.figure import Figure

    criterion = Criterion("loss", loss)
    batch = Stored(model, criterion, x, y, lengths, per_step=per_step).samples.batch()
    with mode(model, training=False), taping(model), record(model) as traces:
        value, _ = criterion(forward(model, batch), batch)
    backpropagate([(value, np.ones_like(value.data))])
    row = 0 if batch.lengths is None else int(batch.lengths.argmax())
    name, trace = next(iter(traces.items()))

    figure = Figure((12, 9), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False)[0]
    top, middle, bottom = (panel.subplots() for panel in left.subfigures(3))
    training_curves(history, ax=top)
    gradient_flow(traces, ax=middle).set_title("Gradient of the loss at each state")
    influence(model, batch.x[row], ax=bottom).set_title("Influence of each input, in one sequence")
    axes = gates(trace, row=row, axes=right.subplots(len(shown_names(trace)), sharex=True))
    axes[0].set_title(_text(f"One sequence in {name or 'the layer'}"))
    return figure


def _text(label: Any) -> str:
    """Escape `label`, since Matplotlib reads `$` as maths and hides labels that start with `_`."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def shown_names(trace: Trace) -> list[str]:
    """The names in `trace`, without the copies of the old state."""
    return [name for name in trace if not name.endswith("_prev")]


def by_unit(trace: Trace, name: str, row: int) -> tuple[str, Array]:
    """A label, and one sequence's values as `(time, units)` floats: magnitudes, if complex."""
    values = trace[name][row]
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    return (f"|{name}|", abs(values)) if np.iscomplexobj(values) else (name, values.astype(float))


def _new_axes(rows: int = 1, height: float = 3.8) -> list[Axes]:
    require()
    from matplotlib import pyplot

    return pyplot.subplots(rows, sharex=True, figsize=(7, height), layout="constrained")[0].axes


def _whole_ticks(ax: Axes, axis: Any) -> None:
    ax.locator_params(axis, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def _decay_curve(ax: Axes, norms: Array, label: str) -> None:
    shown = np.where(norms > 0, norms, np.nan)
    ax.plot(shown, marker="o", markersize=2.5, label=label)
    ax.update_datalim([(0, 1), (len(norms) - 1, 1)], updatey=False)  # keep the gaps in view
    if np.isfinite(shown).any():
        ax.set_yscale("log")
    ax.grid(True, alpha=0.3)
    _whole_ticks(ax, "x")


def _heat_map(ax: Axes, image: Array, label: str, **scale: Any) -> None:
    ax.set_facecolor("0.8")
    drawn = ax.imshow(image, aspect="auto", interpolation="nearest", **scale)
    bar = ax.figure.colorbar(drawn, ax=ax, pad=0.02, aspect=12)
    bar.set_label(label, size="large", rotation=0 if len(label) < 3 else 90, labelpad=8)
    _whole_ticks(ax, "both")
