"""Discrete Fourier transforms along one axis.

A transform multiplies by a symmetric matrix, so its backward pass is the same transform. The real
versions leave out the half of the spectrum that mirrors the other.
"""

from typing import Any

import numpy as np

from ..gradients import Array
from ..operation import ResultAndBackward, op
from .complex_parts import refuse_perturbed
from .registry import implements


def _resized(x: Array, size: int, axis: int) -> Array:
    """`x` cut short or padded with zeros, as a transform does to its input."""
    x = x.swapaxes(axis, -1)[..., :size]
    if missing := size - x.shape[-1]:
        x = np.concatenate([x, np.zeros((*x.shape[:-1], missing), x.dtype)], -1)
    return x.swapaxes(axis, -1)


@op(built_in=True)
def _transform(x: Array, *, function: Any, n: Any, axis: int, norm: Any) -> ResultAndBackward:
    refuse_perturbed(f"np.fft.{function.__name__}", x)
    y, size = function(x, n, axis, norm), x.shape[axis]
    points = n or (y.shape[axis] if function is np.fft.irfft else size)
    full = np.fft.fft if function in (np.fft.fft, np.fft.rfft) else np.fft.ifft

    def backward(dy: Array) -> tuple[Array]:
        dx = full(dy, points, axis, norm)
        if function is np.fft.irfft:  # each frequency counts twice, unless it is its own mirror
            index = np.arange(points)
            counts = np.where(index == 0, 1, 1 + np.sign(points - 2 * index))
            dx = (dx.swapaxes(axis, -1) * counts).swapaxes(axis, -1)
        return (_resized(dx, size, axis),)

    return y, backward


def _register(function: Any) -> None:
    @implements(function, also_in=None)
    def transform(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
        return _transform(a, function=function, n=n, axis=axis, norm=norm)


for _function in (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft):
    _register(_function)
