"""`explore`: a web page on which to watch a model read a text."""

import base64
import html
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..autograd import Array, no_grad, softmax
from ..autograd.trees import walk
from ..nn import Module
from ..recurrent import Trace, cells, record
from .figures import by_unit, shown_names
from .sensitivity import embedding_tables, evaluated, jacobian_norms

MAX_TOKENS = 1000  # the page holds a number for each pair of positions
MAX_VALUES = 10_000_000  # a page with this many gate and state values takes about 50 MB
LISTED_CLASSES = 5

_LSTM = {"i": "input gate", "f": "forget gate", "g": "candidate", "o": "output gate"}
_LSTM |= {"h": "hidden state", "c": "cell state"}
_GRU = {"h": "hidden state", "r": "reset gate", "z": "update gate", "n": "candidate"}
#: What the letters stand for in each of our steps. In any other step they may mean something else.
_MEANINGS = {
    cells.RNNCell.step: {"h": "hidden state"},
    cells.GRUCell.step: _GRU,
    cells.MinGRUCell.step: _GRU,
    cells.LSTMCell.step: _LSTM,
    cells.BaLSTMCell.step: _LSTM,
    cells.LayerNormLSTMCell.step: _LSTM,
    cells.PeepholeLSTMCell.step: _LSTM,
    cells.ProjectedLSTMCell.step: _LSTM,
}

Names = Iterable[str] | Mapping[str, int]


@dataclass(frozen=True)
class Page:
    """A self-contained web page. As the last value of a notebook cell, it shows itself.

    Args:
        html: The whole document.
    """

    html: str = field(repr=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page to a file, which any browser opens without a server or a network.

        Args:
            path: The file to write, such as `"romeo.html"`.
        """
        Path(path).write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        return (
            '<iframe title="A model reads a text" sandbox="allow-scripts" '
            f'style="width: 100%; height: 56rem; border: 0" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )


def explore(
    model: Module, text: Iterable[str], vocabulary: Names, *, classes: Names | None = None
) -> Page:
    """Record `model` as it reads `text`, and return a page on which to explore the recording.

    Pointing at a position, or clicking to pin it, shows the prediction there, and how much it
    depends on each input: the norm of the gradient of the likeliest class's log-odds with respect
    to that input's vector. Picking a unit shows its gates and states along the text. The model
    runs in eval mode.

    Args:
        model: A layer or a `Network` that returns logits, for each step or for the whole text.
            It gets token ids if it has an `Embedding`, and one-hot vectors otherwise.
        text: A string, whose tokens are its characters, or a list of tokens. At most 1,000.
        vocabulary: The tokens in the order of their ids, or a dict from token to id.
        classes: The names of the model's outputs, in the same form. By default they are the
            vocabulary, as for a language model.

    Example:
        ```python
        text = nnrnn.datasets.shakespeare()[:60]
        alphabet = sorted(set(text))
        model = nnrnn.Stack(nnrnn.GRU(len(alphabet), 8), nnrnn.Linear(8, len(alphabet)))
        nnrnn.plot.explore(model, text, alphabet).save("romeo.html")
        ```
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be an nnrnn Module, but got {type(model).__name__}")
    tokens, known = _strings("text", text), _in_order("vocabulary", vocabulary)
    names = known if classes is None else _in_order("classes", classes)
    x = _encode(model, tokens, known)
    with no_grad(), record(model) as traces:
        logits = np.atleast_2d(evaluated(model, x[None]).data[0]).astype(float)
    if len(names) < 2 or logits.shape not in [(1, len(names)), (len(tokens), len(names))]:
        raise ValueError(
            f"the model must return a logit for each of two or more classes, but its output has "
            f"shape {logits.shape} and there are {len(names)} names. Pass classes=, with a name "
            "for each output."
        )
    if not np.isfinite(logits.max(axis=-1)).all():
        raise ValueError("the model's output holds NaN or infinity. Did its training diverge?")
    _check_sizes(traces.values(), len(tokens))

    modules: dict[str, Any] = {"": model} | dict(walk(model))
    probabilities = softmax(logits, axis=-1)
    likeliest = np.argsort(-logits, axis=-1, kind="stable")[:, :LISTED_CLASSES]
    data = {
        "tokens": tokens,
        "spaced": not isinstance(text, str),
        "predictions": [
            [(names[index], row[index]) for index in indices]
            for row, indices in zip(probabilities, likeliest, strict=True)
        ],
        "influence": _packed(jacobian_norms(model, x, {}, along=_log_odds_gradient(logits))),
        "layers": [
            _layer(f"{number} of {len(traces)}", modules[name].cell, trace)
            for number, (name, trace) in enumerate(traces.items(), 1)
        ],
    }
    template = (resources.files("nnrnn.plot") / "explorer.html").read_text("utf-8")
    # With `<` escaped, nothing in the text can end the script element that holds the data.
    return Page(template.replace("{{data}}", json.dumps(data).replace("<", r"\u003c")))


def _strings(name: str, values: Any) -> list[str]:
    strings = list(values) if isinstance(values, Iterable) else [values]
    for value in strings:
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string or a list of strings, but has {value!r:.60}")
    return strings


def _in_order(name: str, names: Names) -> list[str]:
    """The names, each at the index of its id."""
    if isinstance(names, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order. Pass a list, in the order of ids.")
    strings = _strings(name, names)
    if isinstance(names, Mapping):
        if set(names.values()) != set(range(len(names))):
            raise ValueError(f"the ids in {name} must be the numbers from 0 to {len(names) - 1}")
        return sorted(strings, key=names.__getitem__)
    if len(set(strings)) < len(strings):
        raise ValueError(f"{name} repeats an entry. List each one once, in the order of ids.")
    return strings


def _encode(model: Module, tokens: list[str], vocabulary: list[str]) -> Array:
    if not 1 <= len(tokens) <= MAX_TOKENS:
        raise ValueError(f"text must have 1 to {MAX_TOKENS} tokens, but has {len(tokens)}")
    id_of = {token: index for index, token in enumerate(vocabulary)}
    if unknown := [token for token in tokens if token not in id_of]:
        raise ValueError(f"text has {unknown[0]!r:.60}, which is not in the vocabulary")
    ids = np.array([id_of[token] for token in tokens])
    if embedding_tables(model):
        return ids
    return (ids[:, None] == np.arange(len(vocabulary))).astype(np.float32)


def _layer(place: str, cell: Any, trace: Trace) -> dict[str, Any]:
    """A label for the menu of layers, and the rows of the layer's table."""
    while type(cell) in (cells.Zoneout, cells.VariationalDropout):
        cell = cell.cell
    meanings, rows = _MEANINGS.get(type(cell).step, {}), []
    for name in shown_names(trace):
        symbol, values = by_unit(trace, name, 0)
        label = f"{meanings[name]} {symbol}" if name in meanings else symbol
        rows.append((label, _packed(values)))
    label = f"{place}: {type(cell).__name__.removesuffix('Cell')}"
    return {"label": f"{label}, reading backwards" if trace.reverse else label, "rows": rows}


def _check_sizes(traces: Iterable[Trace], steps: int) -> None:
    arrays = [trace[name][0] for trace in traces for name in shown_names(trace)]
    if any(len(array) != steps for array in arrays):
        raise ValueError(f"every recurrent layer must take one step for each of the {steps} tokens")
    if (count := sum(array.size for array in arrays)) > MAX_VALUES:
        raise ValueError(
            f"the page would hold {count:,} values, and the limit is {MAX_VALUES:,}. "
            "Pass a shorter text."
        )


def _log_odds_gradient(logits: Array) -> Array:
    """The gradient of `log(p / (1 - p))` for the likeliest class, with respect to the logits.

    It points the same way as that of `log(p)`, but does not vanish when the model is certain.
    """
    likeliest = np.arange(logits.shape[-1]) == logits.argmax(axis=-1, keepdims=True)
    others = np.where(likeliest, -np.inf, np.nan_to_num(logits))
    return likeliest - softmax(others, axis=-1)


def _packed(array: Array) -> str:
    """The elements as little-endian float32, in base 64."""
    return base64.b64encode(np.asarray(array, "<f4").tobytes()).decode()
