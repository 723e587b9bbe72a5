"""What happens when a NumPy function is called on a tensor.

If an op replaces the function, the op runs. Any other call, such as `np.isnan`, runs on the
values if that loses no gradient, and is otherwise refused before it changes anything.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import hooks
from ..gradients import read_only
from ..modes import in_place_of_writing
from ..ops.registry import name_of
from ..tensor import NUMPY, Tensor, data_of, needs_grad
from ..transforms.guard import Upstream
from ..trees import leaves, map_leaves
from .names import is_operator_in_place, written_by

# These read only the shape of their argument, so no gradient is lost by passing them through.
_SHAPE_ONLY = {np.zeros_like, np.ones_like, np.empty_like, np.shape, np.ndim, np.size}


def call(function: Any, args: Any, kwargs: dict[str, Any], types: Iterable[type] = ()) -> Any:
    """Run a NumPy function on tensors, by the op that replaces it if there is one.

    `types` are those of the arguments that NumPy offers the call to.
    """
    if any(issubclass(kind, Upstream) for kind in types):
        return NotImplemented
    if (
        kwargs
        and is_operator_in_place(function, args, kwargs)
        and (write := in_place_of_writing.get())
    ):
        return write(function, *args)
    if function in _SHAPE_ONLY:
        return function(*map(data_of, args), **map_leaves(data_of, kwargs))
    replacement = NUMPY.get(function) or NUMPY.get(name_of(function))
    # No op takes a ufunc's keywords, such as `where=` and `out=`. `np.vecdot` does take `axis=`.
    has_ufunc_keywords = kwargs and isinstance(function, np.ufunc) and function is not np.vecdot
    if replacement is None or has_ufunc_keywords:
        return _pass_through(function, args, kwargs)
    return replacement(*args, **kwargs)


hooks.numpy_call = call


def _pass_through(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a NumPy call that has no derivative here, provided that it loses no gradient."""
    name, at_stake = name_of(function), any(map(needs_grad, leaves((args, kwargs))))
    target = written_by(function, args, kwargs)
    if any(isinstance(t, Tensor) and (t.immutable or needs_grad(t)) for t in leaves(target)):
        raise TypeError(
            f"{name} would write into a tensor that needs a gradient, and nothing was written. "
            "Make a new tensor, as nnrnn.at does. To set a parameter, write to its .data."
        )
    if target is None or not at_stake:

        def unwrap(value: Any) -> Any:
            locked = at_stake or (isinstance(value, Tensor) and value.immutable)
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
