import signal
from functools import partial

import numpy as np

import nnrnn
from nnrnn import LSTM, Dropout, Linear, Network, Stack
from nnrnn.training import cross_entropy

fit = partial(nnrnn.training.fit, loss=cross_entropy, epochs=1, batch_size=4, progress=False)

rng = np.random.default_rng(0)
X = rng.normal(size=(10, 3, 2))
Y = (X[:, 0, 0] > 0).astype(int)
RAGGED = [rng.normal(size=(length, 2)) for length in (3, 1, 4, 0, 2, 4, 1, 3, 2, 2)]
TAGS = [(x[:, 0] > 0).astype(int) for x in RAGGED]


def network(readout="final", dropout=0.0):
    nnrnn.manual_seed(1)
    return Network(Stack(LSTM(2, 4), Dropout(dropout)), Linear(4, 2), readout)


def trained(x, y, readout="final", **options):
    model = network(readout)
    fit(model, x, y, **options)
    return model.state_dict()


def loss_that_acts(call, action):
    """`cross_entropy`, with `action` applied to its result at one of its calls."""
    calls = []

    def loss(output, target, **options):
        value = cross_entropy(output, target, **options)
        calls.append(value.requires_grad)
        if value.requires_grad and sum(calls) == call:
            changed = action(value)
            return value if changed is None else changed
        return value

    return loss


def ctrl_c(value=None):
    signal.raise_signal(signal.SIGINT)


class Count:
    """A helper that hands over its state."""

    def __init__(self, n=0):
        self.n = n

    def __call__(self):
        self.n += 1
        return self.n

    def state_dict(self):
        return {"n": self.n}

    def load_state_dict(self, state):
        self.n = state["n"]
