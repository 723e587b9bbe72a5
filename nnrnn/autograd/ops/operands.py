"""Converts the arguments of a NumPy call to arrays, and to the dtypes that NumPy would use."""

from typing import Any

import numpy as np

from ..gradients import Array
from ..operation import as_array
from ..tensor import Tensor


def operand(value: Any) -> Array:
    """Convert a number or a list to an array. A list of tensors or tracers is stacked."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, list | tuple):
        return np.asarray(value) if np.isscalar(value) else as_array(value)
    if all(map(np.isscalar, value)):
        return np.asarray(value)
    return np.stack([operand(part) for part in value])


def converted(x: Array, dtype: Any) -> Array:
    """`x` in `dtype`, or as it is if that is None."""
    return x if dtype is None or x.dtype == dtype else x.astype(dtype)


def floating(x: Any) -> Array:
    """Integers and booleans as float64, in which they neither wrap around nor round."""
    x = x if hasattr(x, "dtype") else operand(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def floating_alike(*values: Any) -> list[Array]:
    """The values in one floating dtype, as NumPy promotes them: Python's numbers widen nothing."""
    arrays = [operand(value) for value in values]
    dtypes = [
        value if type(value) in (bool, int, float, complex) else array.dtype
        for value, array in zip(values, arrays, strict=True)
    ]
    return [converted(array, np.result_type(1.0, *dtypes)) for array in arrays]
