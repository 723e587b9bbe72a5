"""Write vectors.npz: what PyTorch computes for a few small models, for tests that run without it.

    python tests/interop/torch/make_vectors.py path/to/lstm.py

lstm.py defines the PyTorch LayerNorm LSTM that `LSTMNetwork` ports. No number comes from nnrnn.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch


def vectors(name, model, run):
    with torch.no_grad():  # so that no norm keeps its scale of 1 and shift of 0
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    x = torch.randn(3, 5, 2, requires_grad=True)
    y = run(model, x)
    dy = torch.randn_like(y)
    y.backward(dy)
    found = {"x": x, "dx": x.grad, "y": y, "dy": dy}
    for key, parameter in model.named_parameters():
        found |= {f"weights.{key}": parameter, f"grad.{key}": parameter.grad}
    return {f"{name}.{key}": value.detach().numpy() for key, value in found.items()}


def main(path):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    network, arrays = runpy.run_path(path)["LSTMNetwork"], {}
    for name, layers, both in [("one_way", 1, False), ("two_way", 2, True)]:
        arrays |= vectors(name, network(2, 3, layers, 2, bidirectional=both), lambda m, x: m(x))
    for name in ("RNN", "LSTM", "GRU"):
        model = getattr(torch.nn, name)(2, 3, bidirectional=True, batch_first=True)
        arrays |= vectors(name, model, lambda m, x: m(x)[0])
    np.savez_compressed(Path(__file__).with_name("vectors.npz"), **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
