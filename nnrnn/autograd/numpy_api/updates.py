"""`array` and `at`: building and updating an array in a way that a gradient can follow."""

import functools
from typing import Any

import numpy as np

from ..gradients import Array, is_concrete
from ..operation import ResultAndBackward, op, snapshot
from ..ops.operands import converted, operand
from ..tensor import data_of, needs_grad
from ..trees import leaves


def array(values: Any, dtype: Any = None) -> Any:
    """`np.array`, for nested lists that may hold tensors or traced values.

    Args:
        values: Numbers, arrays or tensors of one shape, in lists or tuples.
        dtype: The dtype of the result. By default, the one that holds all of the values.

    Example:
        ```python
        angle = nnrnn.Tensor(0.5, requires_grad=True)
        turn = nnrnn.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        ```
    """
    return converted(np.copy(operand(values)), dtype)


class at:
    """Some elements of an array or a tensor, to be updated in a copy. `x` itself is not changed.

    Args:
        x: An array, a tensor or a traced value.
        index: What `x[index]` takes. Write slices with `np.s_`.

    Example:
        ```python
        counts = nnrnn.at(np.zeros(3), [0, 0, 2]).add(1)  # 2, 0 and 1
        counts = nnrnn.at(counts, np.s_[1:]).set(5)  # 2, 5 and 5
        ```
    """

    def __init__(self, x: Any, index: Any) -> None:
        self._x = operand(x)
        parts = index if isinstance(index, tuple) else (index,)
        self._index = snapshot(tuple(map(_index_part, parts)))

    def set(self, values: Any) -> Any:
        """A copy with `x[index] = values`. Of several values for one element, the last stays.

        Args:
            values: Anything that broadcasts to the shape of `x[index]`.
        """
        return _updated(_set, self._x, self._index, values)

    def add(self, values: Any) -> Any:
        """A copy after `np.add.at(x, index, values)`. Several values for one element add up.

        Args:
            values: Anything that broadcasts to the shape of `x[index]`.
        """
        return _updated(_add_at, self._x, self._index, values)


def _index_part(part: Any) -> Any:
    if isinstance(part, list | tuple):
        return data_of(operand(part)) if len(part) else np.zeros(0, int)
    return data_of(part)


def _updated(update: Any, x: Any, index: tuple[Any, ...], values: Any) -> Any:
    if needs_grad(values := operand(values)) and x.dtype.kind not in "fc":
        raise TypeError(
            f"nnrnn.at would lose the gradient of values in an array of {x.dtype}. "
            "Convert that array with .astype(float)."
        )
    values = converted(values, x.dtype)
    arrays = [k for k, part in enumerate(index) if np.ndim(part) or _is_traced_mask(part)]
    if not any(_is_traced_mask(index[k]) for k in arrays):
        return update(x, values, index=index)
    # How many elements a traced mask picks is not known. So all are updated, and the mask chooses.
    before, mask, after = index[: arrays[0]], index[arrays[0]], index[arrays[0] + 1 :]
    if len(arrays) > 1 or values.ndim > (0 if before or after else x.ndim - mask.ndim):
        raise TypeError(
            "in a compiled step, nnrnn.at takes a computed mask only as the one array of its "
            "index, and with the same value for all that it picks. Use np.where."
        )
    if any(part is ... for part in before):
        further = sum(part is not None for part in after)
    else:
        further = x.ndim - mask.ndim - sum(part is not None for part in before)
    if x.shape[x.ndim - further - mask.ndim : x.ndim - further] != mask.shape:
        raise IndexError(f"nnrnn.at got a mask of shape {mask.shape} for an array of {x.shape}")
    everywhere = update(x, values, index=(*before, *[slice(None)] * mask.ndim, *after))
    return np.where(mask[(..., *[None] * further)], everywhere, x)


def _is_traced_mask(part: Any) -> bool:
    return getattr(part, "dtype", None) == np.bool_ and not is_concrete(part)


def _set(x: Any, values: Any, *, index: tuple[Any, ...]) -> Any:
    last = is_last(np.zeros(x.shape, bool), index)
    if values.ndim > last.ndim:  # NumPy drops leading axes of size 1
        values = values.reshape(values.shape[values.ndim - last.ndim :])
    written = added(np.zeros(x.shape, np.float32), index, last.astype(np.float32)) != 0
    values = np.where(last, np.broadcast_to(values, last.shape), x.dtype.type(0))
    return np.where(written, _add_at(np.zeros_like(x), values, index=index), x)


@op(built_in=True)
def _add_at(x: Array, values: Array, *, index: Any) -> ResultAndBackward:
    return added(data_of(x), index, data_of(values)), lambda dy: (dy, dy[index])


def _traceable(function: Any) -> Any:
    """Let a tracer among the arguments take the call, as it takes those of NumPy's functions."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        for value in leaves(args):
            if hasattr(value, "__array_function__") and not is_concrete(value):
                return value.__array_function__(call, (type(value),), args, {})
        return function(*args)

    return call


@_traceable
def added(x: Array, index: Any, values: Array) -> Array:
    """`np.add.at` on a copy."""
    x = np.array(x)
    np.add.at(x, index, values)
    return x


@_traceable
def is_last(x: Array, index: Any) -> Array:
    """For each element of `x[index]`, whether no later one is the same element of `x`."""
    numbers = np.arange(np.size(x[index])).reshape(np.shape(x[index]))
    latest = np.zeros(x.shape, int)
    np.maximum.at(latest, index, numbers)
    return np.asarray(latest[index] == numbers)
