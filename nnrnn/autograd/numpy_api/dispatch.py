"""What happens when a NumPy function is called on a tensor.

If an op stands in for the function, the op runs. Any other call, such as `np.isnan`, runs on the
values if that loses no gradient, and is otherwise refused before it changes anything.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..gradients import Array, read_only
from ..modes import grad_enabled
from ..transforms.guard import Upstream
from ..trees import leaves, map_leaves
from .names import name_of, takes, written_by

#: NumPy function -> the op that stands in for it on tensors. The op modules fill it.
NUMPY: dict[Any, Callable[..., Any]] = {}

# These read only the shape of their argument, so no gradient is lost by passing them through.
_SHAPE_ONLY = {np.zeros_like, np.ones_like, np.empty_like, np.shape, np.ndim, np.size}


class NumPyProtocols:
    """The part of `Tensor` that NumPy talks to."""

    __slots__ = ()

    data: Array
    requires_grad: bool
    immutable: bool

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        if needs_grad(self):
            raise TypeError(
                "converting a tensor that needs a gradient to an array would drop its graph. "
                "Use .data for the values alone, or np.stack to join tensors. In place of SciPy's "
                "logsumexp and softmax, which convert their arguments, call nnrnn's."
            )
        return np.array(self.data, dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            return call(getattr(ufunc, method), args, kwargs)
        if kwargs and ufunc.signature is None:  # such as `where=`, `dtype=` and `out=`
            return _pass_through(ufunc, args, kwargs)
        return call(ufunc, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Upstream) for kind in types):
            return NotImplemented
        if function in _SHAPE_ONLY:
            return function(*map(data_of, args), **map_leaves(data_of, kwargs))
        return call(function, args, kwargs)


def data_of(value: Any) -> Array:
    """The array inside a tensor; anything else as it is.

    Args:
        value: A tensor, or anything else.
    """
    return value.data if isinstance(value, NumPyProtocols) else value


def needs_grad(value: Any) -> bool:
    """Whether an op on `value` would be recorded now."""
    return isinstance(value, NumPyProtocols) and value.requires_grad and grad_enabled.get()


def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a NumPy function on tensors, by the op that stands in for it if there is one."""
    stand_in = NUMPY.get(function) or NUMPY.get(name_of(function))
    if stand_in is None:
        return _pass_through(function, args, kwargs)
    try:
        return stand_in(*args, **kwargs)
    except TypeError:
        if takes(stand_in, args, kwargs):
            raise
    return _pass_through(function, args, kwargs)


def _pass_through(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a NumPy call that has no derivative here, provided that it loses no gradient."""
    name, at_stake = name_of(function), any(map(needs_grad, leaves((args, kwargs))))
    target = written_by(function, args, kwargs)
    if any(
        isinstance(t, NumPyProtocols) and (t.immutable or needs_grad(t)) for t in leaves(target)
    ):
        raise TypeError(
            f"{name} would write into a tensor that needs a gradient, and nothing was written. "
            "Make a new tensor, as np.where does. To set a parameter, write to its .data."
        )
    if target is None or not at_stake:

        def unwrap(value: Any) -> Any:
            locked = at_stake or (isinstance(value, NumPyProtocols) and value.immutable)
            return read_only(data_of(value)) if locked else data_of(value)  # it may be an `out`

        result = function(*map_leaves(unwrap, args), **map_leaves(unwrap, kwargs))
        if not (at_stake and _may_hold_floats(result)):
            return result
    form = f" when called with {', '.join(f'{key}=' for key in kwargs)}"
    form = form if kwargs and function in NUMPY else ""
    raise TypeError(
        f"{name} has no derivative{form}, and its argument needs a gradient. Write it with "
        "the calls listed in docs/tensors.md, or give it a backward pass with @nnrnn.op. "
        "Outside a cell's step, .data has the values alone."
    )


def _may_hold_floats(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return any(map(_may_hold_floats, result))
    if hasattr(result, "shape"):
        return result.dtype.kind not in "biu"
    return not isinstance(result, int | str | np.dtype)


def _full_like(a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    if needs_grad(fill_value):
        zeros = np.zeros_like(a.data, *args, **kwargs)
        return np.broadcast_to(fill_value, zeros.shape).astype(zeros.dtype)
    return np.full_like(a.data, data_of(fill_value), *args, **kwargs)


NUMPY[np.full_like] = _full_like
NUMPY[np.argmax] = lambda x, *args, **kwargs: x.data.argmax(*args, **kwargs)
NUMPY[np.argmin] = lambda x, *args, **kwargs: x.data.argmin(*args, **kwargs)
