"""The element-wise functions of generated loops, on whole SIMD registers.

The C library's `exp`, `log`, `sin` and their relatives take one number at a time, so they are
derived here from their series. Each is good to a few units in the last place, and treats NaN and
infinity as NumPy does. The one liberty taken with arithmetic is to fuse a multiply with an add.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from .vector import I64, call_llvm, primitive, shuffle, size_of, suffix

# log(2) in two parts. The first has so few digits that whole multiples of it are exact.
_LOG2_HIGH, _LOG2_LOW = 0.693145751953125, 1.42860682030941723212e-6
_LOG2 = Fraction("0.693147180559945309417232121458176568")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")


def constant(kind: Any, number: Any) -> Any:
    """A vector with `number` in every lane."""
    return _constant(kind, repr(number), number)


@functools.lru_cache(maxsize=1024)  # writing out the text of a vector is slow, and is then kept
def _constant(kind: Any, text: str, number: Any) -> Any:
    return kind([number] * kind.count)


def _binary(instruction: str, swap: bool = False) -> Callable[[Lanes, Any], Lanes]:
    def method(self: Lanes, other: Any) -> Lanes:
        pair = [self.value, self.lift(other).value][:: -1 if swap else 1]
        return self.new(getattr(self.builder, instruction)(*pair, flags=["contract"]))

    return method


class Lanes:
    """A vector in the LLVM code being written, with arithmetic operators that write more of it."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def new(self, value: Any) -> Lanes:
        return Lanes(self.builder, value)

    def lift(self, other: Any) -> Lanes:
        return (
            other if isinstance(other, Lanes) else self.new(constant(self.value.type, float(other)))
        )

    __add__, __radd__ = _binary("fadd"), _binary("fadd", swap=True)
    __sub__, __rsub__ = _binary("fsub"), _binary("fsub", swap=True)
    __mul__, __rmul__ = _binary("fmul"), _binary("fmul", swap=True)
    __truediv__ = _binary("fdiv")

    @property
    def info(self) -> Any:
        return np.finfo(f"f{size_of(self.value.type)}")

    def choose(self, comparison: str, other: Any, yes: Any, no: Any) -> Lanes:
        """`yes if self <comparison> other else no`. With NaN, only `!=` holds."""
        compare = self.builder.fcmp_unordered if comparison == "!=" else self.builder.fcmp_ordered
        test = compare(comparison, self.value, self.lift(other).value)
        return self.new(self.builder.select(test, self.lift(yes).value, self.lift(no).value))

    def call(self, name: str, *others: Lanes) -> Lanes:
        kind, args = self.value.type, [lanes.value for lanes in (self, *others)]
        return self.new(call_llvm(self.builder, f"llvm.{name}.{suffix(kind)}", kind, *args))

    def bits(self, instruction: str, number: int) -> Lanes:
        """Apply an integer instruction to the bits of each element."""
        kind = self.value.type
        integers = ir.VectorType(ir.IntType(self.info.bits), kind.count)
        result = getattr(self.builder, instruction)(
            self.builder.bitcast(self.value, integers), constant(integers, number)
        )
        return self.new(self.builder.bitcast(result, kind))

    def polynomial(self, coefficients: list[float]) -> Lanes:
        """Estrin's scheme, with the constant term first. Its chain is shorter than Horner's."""
        terms, power = list(map(self.lift, coefficients)), self
        if not coefficients[0]:
            terms[0] = self.lift(-0.0)  # which can be added to any number without changing it
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            terms = [low + high * power for low, high in pairs] + terms[len(terms) // 2 * 2 :]
            power = power * power
        return terms[0]


#: The element-wise functions of floats, by the name of their node in the graph.
FUNCTIONS: dict[str, Callable[..., Lanes]] = {}


def elementwise(function: Callable[..., Lanes]) -> Callable[..., Lanes]:
    FUNCTIONS[function.__name__] = function
    return function


def _rounder(x: Lanes) -> float:
    """Adding this rounds to a whole number `n`, and leaves `n`'s exponent field in the low bits."""
    return float(1.5 * 2.0**x.info.nmant + x.info.maxexp - 1)


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """`n + _rounder` and `p`, such that `exp(x) = 2**n * (1 + p)`, with `p` from its series."""
    rounded = x * math.log2(math.e) + _rounder(x)
    n = rounded - _rounder(x)
    return rounded, _series_of_expm1(x - n * _LOG2_HIGH - n * _LOG2_LOW)


def _series_of_expm1(r: Lanes) -> Lanes:
    """For `r` up to `log(2) / 2`."""
    degree = 7 if r.info.bits == 32 else 13
    return r.polynomial([0, *(1 / math.factorial(k) for k in range(1, degree + 1))])


def _power_of_two(rounded: Lanes) -> Lanes:
    return rounded.bits("shl", rounded.info.nmant)


def _scaled(p: Lanes, rounded: Lanes, q: Lanes | None = None) -> Lanes:
    """`2**n * (1 + p) * (1 + q)`. As `2**n` may be out of range, it is applied in two halves."""
    half = (rounded - _rounder(p)) * 0.5 + _rounder(p)
    scale = _power_of_two(half)
    scale = scale if q is None else q * scale + scale
    return (p * scale + scale) * _power_of_two(rounded - (half - _rounder(p)))


def _within(x: Lanes, limit: float) -> Lanes:
    x = x.choose(">", limit, limit, x)
    return x.choose("<", -limit, -limit, x)


@elementwise
def exp(x: Lanes) -> Lanes:
    """The low digits of `n * log(2)` go into the factor, so that the series need not wait."""
    x = _within(x, 1.25 * math.log(x.info.max))  # beyond, it is 0 or infinite
    rounded = x * math.log2(math.e) + _rounder(x)
    n = rounded - _rounder(x)
    digits = 2 ** (x.info.nmant + 1 - x.info.nexp)  # so that `n * high` is exact
    high = Fraction(round(_LOG2 * digits), digits)
    rest = n * float(high - _LOG2)
    rest = rest + rest * rest * 0.5 if x.info.bits == 32 else rest
    return _scaled(_series_of_expm1(x - n * float(high)), rounded, rest)


@elementwise
def expm1(x: Lanes) -> Lanes:
    rounded, p = _split_exp(_within(x, 40))
    scale = _power_of_two(rounded)
    return x.choose(">", 39, exp(x), p * scale + (scale - 1))


@elementwise
def tanh(x: Lanes) -> Lanes:
    """`e / (e + 2)` with `e = exp(2|x|) - 1`, which keeps its relative accuracy near zero."""
    size = x.call("fabs")
    rounded, p = _split_exp(2 * size.choose(">", 20, 20, size))
    scale = _power_of_two(rounded)
    e = p * scale + (scale - 1)
    return (e / (e + 2)).call("copysign", x)


def _split_log(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """`n`, `s` and `q`, such that `x = 2**n * m` and `log(m) = s * q`, for a positive, finite `x`.

    With `s = (m - 1) / (m + 1)`, `log(m) = 2 * (s + s**3 / 3 + ...)`.
    """
    info = x.info
    one, low = (int(info.dtype.type(a).view(f"i{info.bits // 8}")) for a in (1, math.sqrt(0.5)))
    normal = x.choose("<", info.tiny, x * 2.0**info.nmant, x)
    shifted = normal.bits("add", one - low)  # so that `m` lies between the roots of 1/2 and 2
    m = shifted.bits("and_", (1 << info.nmant) - 1).bits("add", low)
    field = shifted.bits("lshr", info.nmant).bits("or_", one + (info.nmant << info.nmant))
    n = field - (2.0**info.nmant + info.maxexp - 1) - x.choose("<", info.tiny, info.nmant, 0)
    s = (m - 1) / (m + 1)
    return n, s, (s * s).polynomial([2 / k for k in range(1, 10 if info.bits == 32 else 22, 2)])


@elementwise
def log(x: Lanes) -> Lanes:
    n, s, series = _split_log(x)
    # The special cases are chosen while the series is still being summed. It is always finite.
    whole = x.choose(">", 0, n * _LOG2_HIGH + n * _LOG2_LOW, x.choose("==", 0, -math.inf, math.nan))
    return s * series + x.choose("==", math.inf, x, whole)


@elementwise
def log1p(x: Lanes) -> Lanes:
    """The rounding error of `1 + x` cancels between the logarithm and the quotient."""
    u = 1 + x
    return u.choose("==", 1, x, u.choose("==", math.inf, x, log(u) * (x / (u - 1))))


@elementwise
def maximum(a: Lanes, b: Lanes) -> Lanes:
    return a.choose("!=", a, a, a.choose(">", b, a, b))


@elementwise
def minimum(a: Lanes, b: Lanes) -> Lanes:
    return a.choose("!=", a, a, a.choose("<", b, a, b))


@elementwise
def power(x: Lanes, p: Lanes) -> Lanes:
    """`2 ** (p * n + p * log2(m))`. The large term, `p * n`, adds no rounding error."""
    size = x.call("fabs")
    n, s, series = _split_log(size)
    n = size.choose("==", 0, -math.inf, size.choose("<", math.inf, n, size))
    fraction, limit = s * math.log2(math.e) * series, 1.25 * x.info.maxexp
    exponent = p * (n + fraction)
    whole = _within(exponent, limit).call("rint")
    rest = p.call("fma", n, 0 - whole) + p * fraction
    rounded, q = _split_exp(exponent.call("fabs").choose(">", limit, 0, rest) * math.log(2))
    y = _scaled(q, rounded + whole)
    y = p.choose("==", 0, 1, size.choose("==", 1, 1, y))
    # A negative base needs a whole exponent, and an odd one keeps its sign.
    is_odd = (p * 0.5).call("floor").choose("!=", p * 0.5, 1, 0)
    fractional = x.choose("<", 0, x.choose(">", -math.inf, math.nan, y), y)
    return p.call("floor").choose(
        "==", p, is_odd.choose("==", 1, y.call("copysign", x), y), fractional
    )


def _sine(x: Lanes, quarter_turns: int, name: str) -> Lanes:
    """`sin(x + quarter_turns * pi / 2)`, from the series around the nearest multiple of pi / 2.

    Far from zero, finding that multiple takes more digits of pi, and is left to the C library.
    """
    digits = 12 if x.info.bits == 32 else 33  # so that `n` times each part of pi / 2 is exact
    n = (x * (2 / math.pi)).call("rint")
    r, rest = x, _HALF_PI
    for k in range(1, 5):
        part = (
            Fraction(round(rest * 2 ** (k * digits - 1)), 2 ** (k * digits - 1)) if k < 4 else rest
        )
        r, rest = r - n * float(part), rest - part
    terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(12 if digits == 12 else 20)]
    square = r * r
    sine, cosine = r + r * square * square.polynomial(terms[3::2]), square.polynomial(terms[::2])
    turns = (n + quarter_turns) * 0.25
    turns = turns - turns.call("floor")  # 0, 0.25, 0.5 or 0.75
    y = (turns - 0.5).call("fabs").choose("==", 0.25, cosine, sine)
    y = turns.choose("<", 0.5, y, y * -1)

    builder, limit = x.builder, x.lift(2.0 ** (x.info.nmant + 1 - digits))
    is_far = builder.fcmp_ordered(">", x.call("fabs").value, limit.value)
    any_far = builder.bitcast(is_far, ir.IntType(is_far.type.count))
    near = builder.block
    with builder.if_then(builder.icmp_unsigned("!=", any_far, any_far.type(0)), likely=False):
        exact, far = builder.select(is_far, x.call(name).value, y.value), builder.block
    result = builder.phi(y.value.type)
    result.add_incoming(y.value, near)
    result.add_incoming(exact, far)
    return x.new(result)


FUNCTIONS |= {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "multiply_unfused": lambda a, b: a.new(a.builder.fmul(a.value, b.value)),
    "divide": lambda a, b: a / b,
    "fmod": lambda a, b: a.new(a.builder.frem(a.value, b.value)),
    "negative": lambda x: x.new(x.builder.fneg(x.value)),
    "absolute": lambda x: x.call("fabs"),
    "copysign": lambda a, b: a.call("copysign", b),
    "sin": lambda x: _sine(x, 0, "sin"),
    "cos": lambda x: _sine(x, 1, "cos"),
    **{
        name: operator.methodcaller("call", name)
        for name in ("sqrt", "floor", "ceil", "trunc", "rint")
    },
}


def across_lanes(builder: Any, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
    """Reduce a vector, by swapping ever smaller halves. Every lane ends up with the result."""
    count = vector.type.count
    for distance in (count >> k for k in range(1, count.bit_length())):
        picks = [lane ^ distance for lane in range(count)]
        vector = combine(vector, shuffle(builder, vector, vector, picks))
    return vector


# The kernels that Numba compiles need these.
@primitive("vector")
def add(builder: Any, kind: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=["contract"])


@primitive("vector")
def multiply(builder: Any, kind: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b, flags=["contract"])


@primitive("vector")
def subtract(builder: Any, kind: Any, a: Any, b: Any) -> Any:
    return builder.fsub(a, b, flags=["contract"])


@primitive("vector")
def divide(builder: Any, kind: Any, a: Any, b: Any) -> Any:
    return builder.fdiv(a, b)


@primitive("vector")
def sum_lanes(builder: Any, kind: Any, vector: Any) -> Any:
    return across_lanes(builder, builder.fadd, vector)


@primitive("integer")
def nan_lanes(builder: Any, kind: Any, vector: Any) -> Any:
    """A bit for each lane, which is 1 if it holds NaN."""
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.zext(builder.bitcast(is_nan, ir.IntType(is_nan.type.count)), I64)
