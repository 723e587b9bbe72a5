"""NumPy calls on sampled signals and tables. They run on tensors and on tracers."""

from typing import Any

import numpy as np

from ..gradients import Array
from ..operation import ResultAndBackward, op
from ..ops.complex_parts import conj
from ..ops.elimination import in_double
from ..ops.operands import converted, floating, operand
from ..ops.reductions import Axis, axes_of
from ..ops.registry import DERIVED, implements
from ..tensor import data_of


@op(built_in=True)
def _convolve(a: Array, v: Array) -> ResultAndBackward:
    def backward(dy: Array) -> tuple[Array, Array]:
        return np.convolve(dy, v[::-1], "valid"), np.convolve(dy, a[::-1], "valid")

    return np.convolve(a, v), backward


@implements(np.convolve, also_in=None)
def _convolution(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = np.atleast_1d(operand(a), operand(v))
    kept = kept_by(mode, a, v)
    return _convolve(a, v)[kept]


def kept_by(mode: str, a: Array, v: Array) -> slice:
    """The part of the full convolution of two vectors that `mode` keeps."""
    if not (a.ndim == v.ndim == 1 and a.size and v.size and mode in ("full", "same", "valid")):
        raise ValueError(
            "np.convolve and np.correlate need two vectors and the mode 'full', 'same' or 'valid', "
            f"but got the shapes {a.shape} and {v.shape}, and {mode!r}. For a batch, multiply "
            "sliding_window_view(a, len(v), axis=-1) by the kernel."
        )
    short, long = sorted([a.size, v.size])
    start = {"full": 0, "same": (short - 1) // 2, "valid": short - 1}[mode]
    return slice(start, start + long if mode == "same" else short + long - 1 - start)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = operand(a), conj(operand(v))
    if a.size < v.size:  # NumPy swaps them, and so centres the mode "same" the other way
        return np.convolve(np.flip(a), v, mode)[::-1]
    return np.convolve(a, np.flip(v), mode)


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Axis = None, edge_order: int = 1) -> Any:
    f = floating(f)
    axes = axes_of(f, axis)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"np.gradient got {len(spacings)} spacings for {len(axes)} axes")
    if edge_order not in (1, 2) or any(f.shape[i] <= edge_order for i in axes):
        raise ValueError(
            "np.gradient needs an edge_order of 1 or 2, and more elements than that on each axis, "
            f"but got {edge_order=} and shape {f.shape}"
        )
    slopes = [
        converted(_slopes(f.swapaxes(i, -1), spacing, edge_order).swapaxes(i, -1), f.dtype)
        for i, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Any, spacing: Any, edge_order: int) -> Any:
    """Along the last axis, the slope of the parabola through each point and its two neighbours."""
    spacing, size = floating(spacing), f.shape[-1]
    if spacing.shape not in ((), (size,)):
        raise ValueError(f"np.gradient needs a spacing or {size} positions, not {spacing.shape}")
    h = np.diff(spacing) if spacing.ndim else np.broadcast_to(spacing, (size - 1,))
    chords = np.diff(f) / h
    bends = np.diff(chords) / (h[:-1] + h[1:])
    first, inner, last = chords[..., :1], chords[..., :-1] + bends * h[:-1], chords[..., -1:]
    if not spacing.ndim:  # the point itself drops out, even if it is NaN
        inner = (f[..., 2:] - f[..., :-2]) / (2 * spacing)
    if edge_order == 2:
        first, last = first - bends[..., :1] * h[0], last + bends[..., -1:] * h[-1]
    return np.concatenate([first, inner, last], -1)


def _entries(table: Any, positions: Any) -> Any:
    """`table[positions]`, also where the table is a plain array and the positions are traced."""
    return np.take_along_axis(table, positions.reshape(-1), 0).reshape(positions.shape)


def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """Binary search, with one round for each bit of the result. NaN comes after every number."""
    a, v = data_of(operand(a)), data_of(operand(v))
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError(
            "np.searchsorted needs a sorted vector and the side 'left' or 'right', "
            f"but got shape {a.shape} and {side!r}"
        )
    a = a if sorter is None else _entries(a, operand(sorter))
    count = np.zeros_like(v, np.intp)  # of the elements that are known to come before `v`
    for bit in reversed(range(a.size.bit_length())):
        further = np.minimum(count + 2**bit, a.size)
        x = _entries(a, further - 1)
        before = (x <= v) | (v != v) if side == "right" else ~(x >= v) & (x == x)
        count = np.where(before, further, count)
    return count


DERIVED[np.searchsorted] = _searchsorted  # on tensors, NumPy's own serves: it has no gradient


@implements(np.interp)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = map(in_double, (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"np.interp needs vectors of one length, not {xp.shape} and {fp.shape}")
    if period is not None:
        period = abs(period)
        order = np.pad(np.argsort(data_of(xp % period)), 1, "wrap")
        turns = np.pad(np.zeros(xp.size), 1, constant_values=(-1, 1))
        x, xp, fp = x % period, _entries(xp % period, order) + turns * period, _entries(fp, order)
    after = np.searchsorted(np.real(data_of(xp)), np.real(data_of(x)), "right")
    ends = np.maximum(after - 1, 0), np.minimum(after, xp.size - 1)
    (x0, x1), (f0, f1) = ([_entries(table, end) for end in ends] for table in (xp, fp))
    inside = (after > 0) & (after < xp.size)
    with np.errstate(invalid="ignore"):  # infinite ends cannot be joined by a line
        line = f0 + (f1 - f0) / np.where(inside, x1 - x0, 1) * np.where(inside, x - x0, 0)
        y = np.where(np.isfinite(f1 - f0), line, np.where(x == x0, f0, f0 + f1))
    y = y if left is None else np.where(x < xp[0], left, y)
    y = y if right is None else np.where(x > xp[-1], right, y)
    return np.where(np.isnan(x), np.nan, y)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = operand(x)
    y = np.zeros_like(x)
    for coefficient in operand(p):
        y = y * x + coefficient
    return y
