# mypy: allow-subclassing-any
"""What `to_torch` builds for the `LayerNormLSTMCell` family, which `torch.nn` lacks.

The classes and their parameters have the names of the PyTorch model that `LSTMNetwork` ports, so
a state dict moves between the two. Each is built from the module of ours that it mirrors.
"""

from typing import Any

import torch
from torch import nn

from ...nn import LayerNorm, Linear
from ...recurrent import LayerNormLSTMCell
from ..layout import kind_of, levels_of


def _expect(kind: type, *parts: Any) -> None:
    for part in parts:
        if kind_of(part) is not kind:
            raise ValueError(f"expected a {kind.__name__}, but got {type(part).__name__}")


class LSTMCell(nn.Module):
    """`cell(x, (h, c)) -> (h, c)`, by the equations of `LayerNormLSTMCell`."""

    def __init__(self, cell: Any) -> None:
        super().__init__()
        _expect(LayerNormLSTMCell, cell)
        _expect(LayerNorm, cell.norm_x, cell.norm_h, cell.norm_c)
        self.weight_ih = nn.Linear(*cell.weight_ih.shape[::-1])
        self.weight_hh = nn.Linear(*cell.weight_hh.shape[::-1])
        self.layer_norm_x, self.layer_norm_h, self.layer_norm_c = (
            nn.LayerNorm(norm.size, norm.eps) for norm in (cell.norm_x, cell.norm_h, cell.norm_c)
        )
        self.dropout = nn.Dropout(cell.dropout) if cell.dropout else None

    def forward(self, x: Any, state: Any = None) -> Any:
        h, c = state or [x.new_zeros(len(x), self.weight_hh.in_features)] * 2
        i, f, g, o = (self.layer_norm_x(self.weight_ih(x)) + self.weight_hh(h)).chunk(4, -1)
        c = self.layer_norm_c(f.sigmoid() * c + i.sigmoid() * g.tanh())
        h = self.layer_norm_h(o.sigmoid() * c.tanh())
        return (self.dropout(h) if self.dropout else h), c


class StackedLSTM(nn.Module):
    """`stack(x, states) -> (y, states)`, batch-first, with one `(h, c)` for each layer."""

    def __init__(self, stack: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(LSTMCell(cell) for (cell,) in levels_of(stack))

    def forward(self, x: Any, hidden_states: Any = None) -> Any:
        steps, states = list(x.unbind(1)), list(hidden_states or [None] * len(self.layers))
        for depth, cell in enumerate(self.layers):
            for t, step in enumerate(steps):
                states[depth] = cell(step, states[depth])
                steps[t] = states[depth][0]
        return torch.stack(steps, 1), states


class LSTMNetwork(nn.Module):
    """`model(x) -> prediction`, with the readout of the model that it mirrors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        _expect(Linear, model.head)
        both, body, self.readout = model.bidirectional, model.body, model.readout
        self.stacked_lstm = StackedLSTM(body.forward_layer if both else body)
        self.reverse_lstm = StackedLSTM(body.reverse_layer.layer) if both else None
        self.fc = nn.Linear(*model.head.weight.shape[::-1])
        self.dropout = nn.Dropout(model.dropout.p)

    def forward(self, x: Any, hidden_states: Any = None) -> Any:
        y, _ = self.stacked_lstm(x, hidden_states)
        if self.reverse_lstm:
            back, _ = self.reverse_lstm(x.flip(1))  # its last step has seen the whole sequence
            y = torch.cat([y, back if self.readout == "final" else back.flip(1)], -1)
        if self.readout != "every_step":
            y = y.mean(1) if self.readout == "mean" else y[:, -1]
        return self.fc(self.dropout(y))
