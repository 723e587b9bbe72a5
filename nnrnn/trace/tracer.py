"""`Tracer`: what a step gets in place of an array while it is traced."""

from __future__ import annotations

import math
import operator
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..autograd import Tensor, data_of
from ..autograd.gradients import StandIn
from ..autograd.modes import in_place_of_writing
from ..autograd.numpy_api.names import is_operator_in_place, written_by
from ..autograd.transforms.guard import Upstream
from ..autograd.trees import leaves, map_leaves
from .errors import OVERWRITING, CellRuleError, WritesInPlace, broken, unsupported

_METHODS = {"conjugate": np.conj}
_SHAPE_ONLY = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_GIVE_A_BOOL = {np.allclose, np.array_equal, np.array_equiv}


def _reads_a_value(*args: Any) -> NoReturn:
    broken(
        "no `if` on a value",
        "it asks whether an array is true. In place of `if`, use np.where; in place of max and "
        "min, np.maximum and np.minimum; and in place of `and`, `or` and `not`, use &, | and ~.",
    )


def _makes_a_number(*args: Any) -> NoReturn:
    broken(
        "no `if` on a value",
        "it turns an array into a Python number, as float() and the functions of `math` do. Keep "
        "it an array: write np.exp for math.exp, and x.astype(int) for int(x).",
    )


def writes_in_place(*args: Any) -> NoReturn:
    broken(
        OVERWRITING,
        "it writes into part of an array, or through `out=`. In place of c[i] = a and c[i] += a, "
        "write c = nnrnn.at(c, i).set(a) and c = nnrnn.at(c, i).add(a).",
    )


def write(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call that writes into an array. Only operators such as `+=` can be traced."""
    if not is_operator_in_place(function, args, kwargs):
        writes_in_place()
    if (instead := in_place_of_writing.get()) is None:
        raise WritesInPlace("uses an in-place operator. Write c = c * f, not c *= f.")
    return instead(function, *args)


class Tracer(StandIn, NDArrayOperatorsMixin):
    """Stands in for an array, and records each NumPy call. It has a shape and a dtype, no values.

    Of the tracers among a call's arguments, the one with the highest `priority` traces it.
    """

    #: The NumPy functions whose result is a Python value, and so no tracer.
    UNTRACED = frozenset(_SHAPE_ONLY | _GIVE_A_BOOL)

    priority: ClassVar[int]
    shape: tuple[int, ...]
    dtype: np.dtype
    is_scratch = False  # whether it came from `np.zeros_like`, so that the tape may add into it

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Trace `function(*args, **kwargs)`."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Any:
        return self.call(np.real, (self,), {}) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Any:
        return self.call(np.imag, (self,), {})

    @property
    def data(self) -> NoReturn:
        raise CellRuleError(
            "reads .data, which would cut the gradient. Write self.weight, not self.weight.data; "
            "to cut it on purpose, use nnrnn.detach."
        )

    __bool__ = _reads_a_value
    __float__ = __complex__ = __int__ = __index__ = item = tolist = _makes_a_number
    __setitem__ = fill = sort = writes_in_place
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.stand_in())

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<traced {self.dtype} array of shape {self.shape}; "
            "the NumPy engine shows the values of each real step>"
        )

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        unsupported(
            "converting a traced value to a plain array, as np.asarray and np.array do. Join "
            "values with nnrnn.array; use nnrnn's logsumexp and softmax, not SciPy's; and to "
            "index a fixed table with a traced value, pass the table as a weight"
        )

    def __getattr__(self, name: str) -> Any:
        """`x.sum(...)` means `np.sum(x, ...)`, and so on."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if not callable(function := _METHODS.get(name) or getattr(np, name, None)):
            unsupported(f"the array attribute .{name}")
        return lambda *args, **kwargs: self._dispatch(function, (self, *args), kwargs)

    def stand_in(self) -> np.ndarray:
        """Zeros of the same shape and dtype, which take no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def astype(self, dtype: Any, **options: Any) -> Any:
        return self if dtype == self.dtype else self.call(np.astype, (self, np.dtype(dtype)), {})

    def flatten(self, *order: Any) -> Any:
        return self.ravel(*order).copy()

    def reshape(self, *shape: Any, **options: Any) -> Any:
        shape = self.stand_in().reshape(*shape).shape
        if shape == self.shape:
            return self
        return self.call(np.reshape, (self, shape), options)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def transpose(self, *axes: Any) -> Any:
        return self.call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def __getitem__(self, index: Any) -> Any:
        return self._dispatch(operator.getitem, (self, map_leaves(data_of, index)), {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if ufunc is np.add and method == "at" and getattr(args[0], "is_scratch", False):
            # The tape adds sparse gradients in place, so this tracer has to turn into the sum.
            total = self._dispatch(added_at, args, {})
            args[0].__class__, args[0].__dict__ = type(total), vars(total) | {"is_scratch": True}
            return None
        if method == "at":
            writes_in_place()
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._dispatch(function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _SHAPE_ONLY:
            return function(*map_leaves(stand_in, args), **kwargs)
        if function in _GIVE_A_BOOL:
            _reads_a_value()
        result = self._dispatch(function, args, kwargs)
        if function is np.zeros_like and isinstance(result, Tracer):
            result.is_scratch = True
        return result

    def _dispatch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if written_by(function, args, kwargs) is not None:
            return write(function, args, kwargs)
        values = leaves((args, kwargs))
        if any(isinstance(value, Tensor | Upstream) for value in values):
            return NotImplemented  # the tensor records the op, and then calls NumPy on its tracer
        tracers = [value for value in values if isinstance(value, Tracer)]
        return max(tracers, key=lambda tracer: tracer.priority).call(function, args, kwargs)


def stand_in(value: Any) -> Any:
    """Zeros in place of a tracer; anything else as it is."""
    return value.stand_in() if isinstance(value, Tracer) else value


def added_at(array: np.ndarray, index: Any, values: np.ndarray) -> np.ndarray:
    """`np.add.at` as a function that changes nothing."""
    array = array.copy()
    np.add.at(array, index, values)
    return array
