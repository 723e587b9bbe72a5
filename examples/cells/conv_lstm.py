"""The convolutional LSTM of Shi et al. (2015), arXiv:1506.04214, without its peepholes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnrnn import Cell, Parameter, Saved, init, sigmoid


class ConvLSTM(Cell):
    """An LSTM whose gates are convolutions. Each step's features are one flattened frame.

        i, f, g, o = conv([x, h_prev]) + b                       (1)
        c = sigmoid(f) * c_prev + sigmoid(i) * tanh(g)           (2)
        h = sigmoid(o) * tanh(c)                                 (3)

    Args:
        shape: The height, width and channels of a frame.
        hidden: The number of channels of the state.
        reach: How far the kernel extends from its centre: 1 for a kernel of 3 by 3.
    """

    def __init__(self, shape, hidden, reach=1):
        height, width, channels = self.shape = shape
        super().__init__(height * width * channels, dict.fromkeys("hc", (height, width, hidden)))
        kernel = channels + hidden, 2 * reach + 1, 2 * reach + 1
        self.weight = Parameter(init.uniform((4 * hidden, *kernel), np.prod(kernel) ** -0.5))
        self.bias = Parameter(np.zeros(4 * hidden))

    def step(self, x, state):
        frame = x.reshape(-1, *self.shape)
        z = convolve(np.concatenate([frame, state.h], -1), self.weight) + self.bias  # (1)
        i, f, g, o = np.split(z, 4, -1)
        c = sigmoid(f) * state.c + sigmoid(i) * np.tanh(g)  # (2)
        return (sigmoid(o) * np.tanh(c), c), Saved()  # (3)


def convolve(images, weight):
    """Each pixel's neighbourhood times a `(filters, channels, size, size)` weight."""
    size = weight.shape[-1]
    padded = np.pad(images, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    windows = sliding_window_view(padded, (size, size), axis=(1, 2))
    return np.einsum("byxcij,fcij->byxf", windows, weight)
