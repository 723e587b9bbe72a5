"""Calls that give the same result, up to rounding, with less overhead or fewer passes."""

import operator
from typing import Any

import numpy as np

from ..blas import sum_of_squares

# On a NumPy scalar, an operator is ten times quicker than its ufunc.
_OPERATORS: dict[Any, Any] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
}


def shortcut(trace: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a NumPy call by a quicker way, or None if there is none."""
    is_numpy = [isinstance(getattr(a, "example", a), np.ndarray | np.generic) for a in args]
    if function in _OPERATORS and any(is_numpy) and not kwargs:
        return trace.call(_OPERATORS[function], args, {})
    if function is operator.mul:
        return _product(trace, *args)
    if not (is_numpy[:1] == [True] and hasattr(first := args[0], "example")):
        return None
    if function is np.sum and len(args) <= 2 and kwargs.keys() <= {"axis", "keepdims"}:
        axis, keepdims = kwargs.get("axis", (*args, None)[1]), kwargs.get("keepdims", False)
        if axis is not None:
            return trace.call(np.add.reduce, (first, axis, None, None, keepdims), {})
        return _total(trace, first).reshape((1,) * first.ndim if keepdims else ())
    if function is np.squeeze or (function is np.reshape and len(args) == 2 and not kwargs):
        return _reshaped(trace, first, function(first.stand_in(), *args[1:], **kwargs).shape)
    factors = function is operator.add and _are_one(*args) and _source(trace, first, operator.mul)
    if factors and isinstance(factors[0], float | np.floating) and first.dtype.kind == "f":
        return (2 * factors[0]) * factors[1]  # as in the gradient of `y * y`
    return None


def reshape(array: Any, shape: tuple[int, ...]) -> Any:
    """`np.reshape`, for an array or a NumPy scalar. source.py writes it as the method."""
    return array.reshape(shape)


def same(value: Any) -> Any:
    """Gives a value another name. source.py writes no call for it."""
    return value


def _source(trace: Any, value: Any, function: Any) -> Any:
    """The arguments of the call that gave `value`, if that was a call of `function`."""
    recipe = trace.made_by.get(value.name.number)
    return recipe.args if recipe and recipe.function is function else None


def _are_one(a: Any, b: Any) -> bool:
    return type(a) is type(b) and a.name is b.name


def _reshaped(trace: Any, x: Any, shape: tuple[int, ...]) -> Any:
    whole = (_source(trace, x, reshape) or [x])[0]
    return whole if whole.shape == shape else trace.call(reshape, (whole, shape), {})


def _total(trace: Any, x: Any) -> Any:
    factors = _source(trace, x, operator.mul)
    if factors and _are_one(*factors) and x.dtype.char in "fd" and x.ndim:
        return trace.call_whole(sum_of_squares, factors[:1], {}, is_kept=False)
    return trace.call(np.add.reduce, (x, None), {})


def _product(trace: Any, a: Any, b: Any) -> Any:
    """`a * b` with one number for `a`, if it is a constant that has been spread over `b`."""
    constant = a.name.constant if hasattr(a, "example") else a
    if not (isinstance(constant, np.ndarray) and constant.size and not any(constant.strides)):
        return None
    if constant.shape != np.shape(b) or constant.dtype != getattr(b, "dtype", None):
        return None
    return trace.call(operator.mul, (constant.flat[0], b), {})
