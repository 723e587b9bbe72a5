"""Runs of `fit` that release 0.2.0 was interrupted in. Never rewrite their files.

Run with that release, this script wrote `version_2_<name>.npz` for each, and `version_2_ends.npz`
with the weights and losses at which the unbroken runs ended.
"""

import signal
from collections import deque
from types import SimpleNamespace

import numpy as np

import nnrnn
from tests.checkpoint.version_1_runs import FOLDER, Slowing, interrupting, library, run


class Centred(nnrnn.Module):
    def __init__(self, gain=2.0):
        self.layer, self.gain, self.mean = nnrnn.GRU(2, 2), gain, np.zeros(2)
        self.noise = {"rng": np.random.default_rng(0), "squash": np.tanh, "latest": deque([0], 2)}

    def forward(self, x, lengths=None):
        if self.training:
            self.noise["latest"].append(self.noise["rng"].normal())
            self.mean = 0.9 * self.mean + 0.1 * self.noise["squash"](sum(self.noise["latest"]))
        return self.gain * self.layer(x - self.mean, lengths=lengths)[0]


def own_state(gain=2.0):
    model = Centred(gain).astype(np.float64)
    validation = library()[1]["validation"]
    options = {"optimizer": Slowing(model.parameters(), 0.5), "validation": validation}
    return model, options | {"patience": 4}


def with_helper():
    model, options = own_state()
    model.log = SimpleNamespace(rows=[])
    return model, options | {"callback": lambda history: model.log.rows.append(len(history.loss))}


if __name__ == "__main__":
    assert nnrnn.__version__ == "0.2.0"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    builds = library, own_state, with_helper
    for build in builds:
        run(build, 0, interrupting(8), FOLDER / f"version_2_{build.__name__}.npz")
    np.savez(FOLDER / "version_2_ends.npz", **{build.__name__: run(build, 0) for build in builds})
