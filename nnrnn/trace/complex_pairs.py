"""Complex values that differ by row, as pairs of real ones, so that the graph is all real."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from ..autograd.numpy_api.updates import added
from .batched import COMPLEX_CALLS, Batched, is_complex, trace_call
from .errors import unsupported
from .indexing import MOVES, take_along_axis
from .tracer import Tracer, added_at
from .unbatched import Unbatched


class ComplexPair(Tracer):
    """A complex array, each of whose elements belongs to one row of the batch."""

    priority = 2

    def __init__(self, real: Any, imag: Any) -> None:
        self.parts = real, imag
        self.shape, self.dtype = real.shape, np.result_type(real.dtype, np.complex64)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return trace_call(function, args, kwargs)


def join(real: Any, imag: Any) -> Any:
    """`real + 1j * imag`."""
    like = next((part for part in (real, imag) if isinstance(part, Batched)), None)
    if like is None or any(isinstance(p, Unbatched) and p.mixing for p in (real, imag)):
        return np.add(real, 1j * imag) if like is None else real if imag is like else imag
    shape = np.broadcast_shapes(np.shape(real), np.shape(imag))
    everywhere = np.broadcast_to(np.ones_like(like, bool), shape)
    zero = np.zeros_like(like, like.dtype if like.dtype.kind == "f" else like.graph.dtype)
    return ComplexPair(*(np.where(everywhere, part, zero) for part in (real, imag)))


def split(value: Any) -> tuple[Any, Any]:
    """The real and imaginary parts. A part that is known to be zero is the number 0."""
    if isinstance(value, ComplexPair):
        return value.parts
    if not is_complex(value):
        return value, 0
    return value.real, value.imag


def _is_zero(part: Any) -> bool:
    return isinstance(part, int | float) and part == 0


def _bilinear(product: Any, a: Any, b: Any) -> Any:
    def term(left: Any, right: Any) -> Any:
        return 0 if _is_zero(left) or _is_zero(right) else product(left, right)

    (ar, ai), (br, bi) = split(a), split(b)
    return join(term(ar, br) + -term(ai, bi), term(ar, bi) + term(ai, br))


def _full_parts(value: Any) -> list[Any]:
    """The real and imaginary parts, both with the shape of `value`."""
    real, imag = split(value)
    return [real, np.zeros_like(real) if _is_zero(imag) else imag]


def _linear(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    real, imag = (function(part, *args, **kwargs) for part in _full_parts(x))
    return list(map(join, real, imag)) if isinstance(real, list) else join(real, imag)


def _joined(function: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    return join(
        *(function(parts, *args, **kwargs) for parts in zip(*map(_full_parts, values), strict=True))
    )


def _part_by_part(function: Any, *args: Any) -> Any:
    return join(*map(function, *map(split, args)))


def _divide(a: Any, b: Any) -> Any:
    if not is_complex(b):
        return join(*(part / b for part in _full_parts(a)))
    scale = np.maximum(abs(b.real), abs(b.imag))  # so that the squares cannot overflow
    real, imag = b.real / scale, b.imag / scale
    return a * join(real, -imag) / ((real * real + imag * imag) * scale)


def _exp(z: Any) -> Any:
    size = np.exp(z.real)
    return join(size * np.cos(z.imag), size * np.sin(z.imag))


def _expm1(z: Any) -> Any:
    real = np.expm1(z.real) * np.cos(z.imag) - 2 * np.sin(z.imag / 2) ** 2
    return join(real, np.exp(z.real) * np.sin(z.imag))


def _sqrt(z: Any) -> Any:
    larger = np.sqrt(abs(z) / 2 + abs(z.real) / 2)
    smaller = abs(z.imag) / np.where(larger == 0, 1, 2 * larger)
    real, imag = np.where(z.real >= 0, larger, smaller), np.where(z.real >= 0, smaller, larger)
    return join(real, np.copysign(imag, z.imag))


def _tanh(z: Any) -> Any:
    t, cos, sin = np.tanh(z.real), np.cos(z.imag), np.sin(z.imag)
    return join(t * cos, sin) / join(cos, t * sin)


def _log(z: Any, less_one: Any) -> Any:
    """The logarithm of `z`. Near 1, its real part comes from `less_one`, which is `z - 1`."""
    x, y = less_one.parts
    size = np.where(abs(x) + abs(y) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, np.log(abs(z)))
    return join(size, np.angle(z))


def _rotated(function: Any) -> Any:
    """`function(1j * z) / 1j`, which swaps a circular function and its hyperbolic twin."""

    def twin(z: Any) -> Any:
        y = function(join(-z.imag, z.real))
        return join(y.imag, -y.real)

    return twin


def _arcsin(z: Any) -> Any:
    """This and `_arccos` avoid `1 - z * z`, which cancels near 1 and overflows early."""
    a, b = np.sqrt(-z + 1), np.sqrt(z + 1)
    return join(np.arctan2(z.real, (a * b).real), np.arcsinh((np.conj(a) * b).imag))


def _arccos(z: Any) -> Any:
    a, b = np.sqrt(-z + 1), np.sqrt(z + 1)
    return join(2 * np.arctan2(a.real, b.real), np.arcsinh((a * np.conj(b)).imag))


def _arccosh(z: Any) -> Any:
    angle = np.arccos(z)
    return join(abs(angle.imag), np.copysign(angle.real, z.imag))


def _power(z: Any, p: Any) -> Any:
    is_number = bool(np.isscalar(p))
    if is_number and not is_complex(p) and p in range(-8, 9):
        y = functools.reduce(operator.mul, [z] * int(abs(p)), np.ones_like(z))
        return y if p >= 0 else 1 / y
    return np.where(np.equal(z, 0), np.equal(p, 0), np.exp(p * np.log(z + 0j)))


def _astype(z: Any, dtype: Any, copy: bool = True) -> Any:
    if np.dtype(dtype).kind != "c":
        unsupported("dropping an imaginary part with astype (use .real)")
    return ComplexPair(*(part.astype(np.finfo(dtype).dtype) for part in z.parts))


def _full_like(z: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.full_like(z.real, fill_value, z.dtype if dtype is None else dtype)


def _added(function: Any, z: Any, index: Any, values: Any) -> Any:
    pairs = zip(_full_parts(z), _full_parts(values), strict=True)
    return join(*(trace_call(function, (part, index, more), {}) for part, more in pairs))


for _function in (
    *MOVES,
    np.broadcast_to,
    operator.getitem,
    np.sum,
    np.mean,
    np.cumsum,
    np.negative,
):
    COMPLEX_CALLS[_function] = functools.partial(_linear, _function)
COMPLEX_CALLS |= {
    np.add: functools.partial(_part_by_part, operator.add),
    np.subtract: functools.partial(_part_by_part, operator.sub),
    np.multiply: functools.partial(_bilinear, operator.mul),
    np.matmul: functools.partial(_bilinear, np.matmul),
    np.concatenate: functools.partial(_joined, np.concatenate),
    np.stack: functools.partial(_joined, np.stack),
    np.where: lambda test, a, b: _part_by_part(functools.partial(np.where, test), a, b),
    np.take_along_axis: take_along_axis,
    added_at: functools.partial(_added, added_at),
    added: functools.partial(_added, added),
    np.real: lambda z: z.parts[0],
    np.imag: lambda z: z.parts[1],
    np.conj: lambda z: join(z.real, -z.imag),
    np.copy: lambda z: z,
    np.absolute: lambda z: np.hypot(z.real, z.imag),
    np.sign: lambda z: z / np.where(z == 0, np.inf, abs(z)),
    np.divide: _divide,
    np.power: _power,
    np.exp: _exp,
    np.expm1: _expm1,
    np.log: lambda z: _log(z, z - 1),
    np.log1p: lambda z: _log(z + 1, z),
    np.exp2: lambda z: np.exp(z * math.log(2)),
    np.log2: lambda z: np.log(z) / math.log(2),
    np.log10: lambda z: np.log(z) / math.log(10),
    np.sqrt: _sqrt,
    np.tanh: _tanh,
    np.sin: lambda z: join(np.sin(z.real) * np.cosh(z.imag), np.cos(z.real) * np.sinh(z.imag)),
    np.cos: lambda z: join(np.cos(z.real) * np.cosh(z.imag), -np.sin(z.real) * np.sinh(z.imag)),
    np.tan: _rotated(np.tanh),
    np.sinh: _rotated(np.sin),
    np.cosh: lambda z: np.cos(join(-z.imag, z.real)),
    np.arcsin: _arcsin,
    np.arccos: _arccos,
    np.arctan: _rotated(np.arctanh),
    np.arcsinh: _rotated(np.arcsin),
    np.arccosh: _arccosh,
    np.arctanh: lambda z: (np.log1p(z) - np.log1p(-z)) / 2,
    np.rint: functools.partial(_linear, np.rint),
    np.equal: lambda a, b: np.logical_and(*map(np.equal, split(a), split(b))),
    np.not_equal: lambda a, b: np.logical_or(*map(np.not_equal, split(a), split(b))),
    np.isnan: lambda z: np.isnan(z.real) | np.isnan(z.imag),
    np.isinf: lambda z: np.isinf(z.real) | np.isinf(z.imag),
    np.isfinite: lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
    np.astype: _astype,
    np.full_like: _full_like,
    np.zeros_like: lambda z, dtype=None: _full_like(z, 0, dtype),
    np.ones_like: lambda z, dtype=None: _full_like(z, 1, dtype),
}
