"""How to trace the NumPy calls that work on each element, with NumPy's own dtypes."""

import functools
import operator
from typing import Any

import numpy as np

from .batched import REAL_CALLS, Batched, Order, first_batched, traces
from .errors import unsupported
from .tracer import Tracer

BOOL = np.dtype(bool)

#: The ufuncs that are nodes of the graph, under their NumPy names.
COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "maximum", "minimum"),
    *("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "power"),
    *("floor", "ceil", "trunc", "rint", "copysign", "fmod"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"),
)


def operand_type(value: Any) -> Any:
    """The dtype for NumPy's promotion, or the type of a Python number, which widens nothing."""
    if type(value) in (int, float):
        return type(value)
    return value.dtype if isinstance(value, Tracer) else np.asarray(value).dtype


def in_precision(dtype: np.dtype, *args: Any) -> np.dtype:
    """The dtype in which to compute a result that NumPy would give in `dtype`.

    They differ in two cases. Half precision is computed in single, and floats that come only from
    booleans and Python's numbers, such as `1.0 * mask`, have the step's precision.
    """
    if dtype.kind != "f":
        return dtype
    if all(type(arg) in (int, float) or operand_type(arg) == BOOL for arg in args):
        return first_batched(args).graph.dtype
    return max(dtype, np.dtype(np.float32))


def common_type(*args: Any) -> np.dtype:
    """The dtype in which to join or choose between `args`."""
    kinds = [arg if type(arg) in (int, float) else operand_type(arg) for arg in args]
    return np.result_type(*kinds)


def apply(op: str, args: Any, dtypes: Any, result: np.dtype) -> Batched:
    """The node `op` on `args`, which are broadcast together and cast to `dtypes`."""
    order = Order.of(*args)
    args = [np.array(a, d) if type(a) is int else a for a, d in zip(args, dtypes, strict=True)]
    return order.write(order.graph.apply(op, list(map(order.read, args, dtypes)), result))


def _loop_type(ufunc: np.ufunc, args: Any) -> np.dtype:
    dtype: np.dtype = ufunc.resolve_dtypes((*map(operand_type, args), None))[0]
    return dtype


def _arithmetic(name: str, *args: Any, op: str | None = None) -> Any:
    dtype = in_precision(_loop_type(getattr(np, name), args), *args)
    return apply(op or name, args, [dtype] * len(args), dtype)


def _comparison(name: str, *args: Any) -> Any:
    """As in NumPy, integers of any two types compare exactly."""
    dtype = common_type(*args)
    if dtype.kind in "iu":  # a Python integer that does not fit is beyond every element
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        args = tuple(a * np.inf if type(a) is int and not low <= a <= high else a for a in args)
    elif {np.dtype(operand_type(a)).kind for a in args} == {"i", "u"}:  # no type holds both
        a, b = args
        by_sign = apply(name, args, [dtype] * 2, BOOL)
        by_bits = apply(name, args, [np.dtype(np.uint64)] * 2, BOOL)
        return np.where(np.less(a, 0) | np.less(b, 0), by_sign, by_bits)
    return apply(name, args, [common_type(*args)] * 2, BOOL)


for _name in ARITHMETIC:
    REAL_CALLS[getattr(np, _name)] = functools.partial(_arithmetic, _name)
for _name in COMPARISONS:
    REAL_CALLS[getattr(np, _name)] = functools.partial(_comparison, _name)


@traces(np.where)
def _where(condition: Any, a: Any, b: Any) -> Batched:
    dtype = in_precision(common_type(a, b), _truth(condition), a, b)
    return apply("where", (condition, a, b), (BOOL, dtype, dtype), dtype)


@traces(np.astype)
def _astype(x: Batched, dtype: Any, copy: bool = True) -> Any:
    if np.dtype(dtype).kind == "c":
        return x.astype(np.finfo(dtype).dtype) + 0j
    if np.dtype(dtype).kind not in "biu" and dtype not in (np.float32, np.float64):
        unsupported(f"converting to {np.dtype(dtype)}")
    return Batched(x.graph, x.graph.cast(x.node, np.dtype(dtype)), x.positions)


@traces(np.full_like)
def _full_like(x: Batched, fill_value: Any, dtype: Any = None) -> Any:
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if dtype.kind == "c":
        return _full_like(x, 0, np.finfo(dtype).dtype) + fill_value + 0j
    order = Order.of(x)
    return order.write(order.read(fill_value, dtype))


@traces(np.power)
def _power(x: Any, p: Any) -> Any:
    dtype = in_precision(_loop_type(np.power, (x, p)), x, p)
    number = None if isinstance(p, Tracer) or np.ndim(p) else float(p)
    if dtype.kind != "f":
        if number is None or not 0 <= number <= 64:
            unsupported("np.power of integers, unless the exponent is a number from 0 to 64")
    elif number is None or not (number in range(-4, 9) or abs(number) == 0.5):
        return _arithmetic("power", x, p)
    x = x.astype(dtype)
    if abs(number) == 0.5:
        y = np.sqrt(x)
    else:
        y = functools.reduce(operator.mul, [x] * int(abs(number)), np.ones_like(x))
    return y if number >= 0 else 1 / y


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """Floor division and its remainder, built from the processor's, which rounds toward zero."""
    rest = np.fmod(a, b)
    too_high = (rest != 0) & ((rest < 0) != np.less(b, 0))
    if rest.dtype.kind != "f":
        quotient = _arithmetic("floor_divide", a, b, op="truncated_divide")
        return quotient - too_high, np.where(too_high, rest + b, rest).astype(rest.dtype)
    quotient = np.where(np.equal(b, 0), np.divide(a, b), np.rint((a - rest) / b) - too_high)
    return quotient, np.where(too_high, rest + b, rest)


@traces(np.sign)
def _sign(x: Any) -> Any:
    minus_one = -1 if x.dtype.kind == "f" else ~np.zeros_like(x)  # -1 fits no unsigned dtype
    return np.where(x > 0, np.ones_like(x), np.where(x < 0, minus_one, x))


def _truth(x: Any) -> Any:
    return np.not_equal(x, 0) if operand_type(x) != BOOL else x


REAL_CALLS |= {
    np.floor_divide: lambda a, b: _divmod(a, b)[0],
    np.remainder: lambda a, b: _divmod(a, b)[1],
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.logical_not: lambda x: ~_truth(x),
    np.logical_and: lambda a, b: _truth(a) & _truth(b),
    np.logical_or: lambda a, b: _truth(a) | _truth(b),
    np.logical_xor: lambda a, b: _truth(a) ^ _truth(b),
    np.zeros_like: lambda x, dtype=None: _full_like(x, 0, dtype),
    np.ones_like: lambda x, dtype=None: _full_like(x, 1, dtype),
    np.real: lambda x: x,
    np.conj: lambda x: x,
    np.copy: lambda x: x,
    np.imag: lambda x: _full_like(x, 0),
}
