"""Adapts NumPy's signatures, with keywords such as `where=` and `dtype=`, to the simpler ops."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..modes import in_place_of_writing
from ..ops import piecewise, reductions, shapes
from ..ops.operands import converted, floating, operand
from ..ops.reductions import Axis
from ..ops.registry import KEYWORDS, implements
from ..tensor import NUMPY, data_of

_for_op = functools.partial(implements, also_in=KEYWORDS)


def masked(a: Any, where: Any, filler: Any) -> Any:
    """`a` with `filler` in place of the elements that a reduction's `where` leaves out."""
    if where is True:
        return a
    where = operand(where)
    if where.dtype != bool or np.broadcast_shapes(where.shape, a.shape) != a.shape:
        raise TypeError(
            f"where must be booleans that broadcast to shape {a.shape}, "
            f"but got {where.dtype} of shape {where.shape}"
        )
    return np.where(where, a, converted(operand(filler), a.dtype))


@_for_op(np.sum)
def _sum(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    total = reductions.sum(masked(converted(a, dtype), where, 0), axis, keepdims=keepdims)
    if initial is not None:
        total = total + converted(operand(initial), total.dtype)
    return converted(total, dtype)


@_for_op(np.mean)
def _mean(
    a: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    a = converted(a, dtype)
    if where is True:
        return converted(reductions.mean(a, axis, keepdims=keepdims), dtype)
    a, total = floating(a), functools.partial(_sum, axis=axis, keepdims=keepdims, where=where)
    return converted(total(a) / total(np.ones_like(a)), dtype)


def _extreme(reduce: Callable[..., Any], pairwise: Callable[..., Any]) -> Callable[..., Any]:
    """`np.max` or `np.min`, from its op and the op that compares two arrays."""

    def extreme(
        a: Any, axis: Axis = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        if initial is None:
            if where is not True:
                raise ValueError(f"np.{reduce.__name__} needs initial= when it is given where=")
            return reduce(a, axis, keepdims=keepdims)
        initial = converted(operand(initial), a.dtype)
        if a.size == 0:
            return _sum(a, axis, a.dtype, keepdims=keepdims, initial=initial)
        return pairwise(reduce(masked(a, where, initial), axis, keepdims=keepdims), initial)

    return extreme


_for_op(np.max, np.amax)(_extreme(reductions.max, piecewise.maximum))
_for_op(np.min, np.amin)(_extreme(reductions.min, piecewise.minimum))


@_for_op(np.cumsum)
def _cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return converted(reductions.cumsum(converted(a if a.ndim else a[None], dtype), axis), dtype)


@implements(np.cumprod, also_in=None)
def _cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return converted(reductions.cumprod(converted(a, dtype), axis), dtype)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError("np.clip got a bound twice: pass a_min and a_max, or min and max")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return (
        piecewise.clip(operand(a), low, high) if low is not None or high is not None else np.copy(a)
    )


def _where(condition: Any, *choices: Any) -> Any:
    return piecewise.where(condition, *choices) if choices else np.nonzero(data_of(condition))


NUMPY[np.where] = _where


@_for_op(np.reshape)
def reshape(
    a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None
) -> Any:
    shape = newshape if shape is None else shape
    if order == "C":
        return shapes.reshape(a, shape)
    if order == "F":
        return shapes.reshape(a.T, tuple(np.atleast_1d(shape).tolist()[::-1])).T
    raise TypeError(f"a reshape in nnrnn takes order='C' or order='F', but got {order=}")


@_for_op(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    return shapes.transpose(a, axes)


@_for_op(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return shapes.swapaxes(a, axis1, axis2)


@_for_op(np.flip)
def _flip(m: Any, axis: Axis = None) -> Any:
    return shapes.flip(m, axis)


@_for_op(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    return shapes.broadcast_to(array, shape)


@implements(np.squeeze, also_in=None)
def _squeeze(a: Any, axis: Axis = None) -> Any:
    return shapes.reshape(a, np.squeeze(a.data, axis).shape)


@implements(np.expand_dims, also_in=None)
def _expand_dims(a: Any, axis: Any) -> Any:
    return shapes.reshape(a, np.expand_dims(a.data, axis).shape)


@implements(np.astype, also_in=None)
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    result = shapes.astype(x, dtype)
    return np.copy(x) if result is x and copy and in_place_of_writing.get() else result


@_for_op(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    return shapes.split(ary, indices_or_sections, axis)


@_for_op(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = [operand(part) for part in arrays]
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    return _joined(shapes.concatenate, parts, axis, dtype)


@_for_op(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return _joined(shapes.stack, [operand(part) for part in arrays], axis, dtype)


def _joined(join: Callable[..., Any], parts: list[Any], axis: int, dtype: Any) -> Any:
    if dtype is not None:
        if not all(np.can_cast(part.dtype, dtype, "same_kind") for part in parts):
            raise TypeError(f"np.{join.__name__} cannot convert its arrays to {dtype=}")
        parts = [converted(part, dtype) for part in parts]
    return join(parts, axis)


@_for_op(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None:
        arr, axis = arr.reshape(-1), 0
    return shapes.take_along_axis(arr, indices, axis)


@implements(np.sort, also_in=None)
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return shapes.sort(a.reshape(-1), 0) if axis is None else shapes.sort(a, axis)
