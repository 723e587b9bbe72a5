"""An upstream gradient of exactly zero gives zero, whatever the slope.

In `np.where(x > 0, np.sqrt(x), x)` the loss never reads the root of a negative `x`. Its gradient
`dy` is 0 but its slope is NaN, and `0 * NaN` is NaN. No op deals with that itself. Its backward
pass is given an `Upstream` in place of `dy`, whose zeros stay zeros in every product.

This costs nothing until it matters. The tape is walked as usual, and only if a gradient comes out
NaN is it walked again with the guard. A compiled backward pass is traced anew for that second walk.
A derivative that a traced step takes on its way forward has no second walk, and is always guarded.
Matrix products of tracers are slow to guard, so that is done in the second walk alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .. import hooks
from ..gradients import Array, StandIn, has_nan, is_concrete
from ..modes import guarding
from ..tape import Backward, Node
from ..tensor import data_of, refuse_write_through
from ..trees import leaves, map_leaves

_PRODUCTS = {"matmul", "dot", "vdot", "vecdot", "inner", "outer", "tensordot", "einsum", "kron"}
_PRODUCTS |= {"convolve", "correlate"}


def guarded_backward(node: Node) -> Backward:
    """The node's backward pass with the guard. A node that no op made has to guard itself."""
    backward, concrete = node.backward, all(map(is_concrete, node.results))
    assert backward is not None
    return backward if node.op is None else lambda *dys: guarded(backward, dys, concrete)


hooks.guarded_backward = guarded_backward


def guarded(backward: Backward, upstream: Sequence[Array], concrete: bool = True) -> Any:
    """`backward(*upstream)`, where a zero in `upstream` contributes nothing.

    Args:
        backward: NumPy code that is linear in its arguments. It may return any tree.
        upstream: A gradient for each of its arguments.
        concrete: False if `backward` reads tracers, even where `upstream` holds none.
    """
    if not (concrete and all(map(is_concrete, upstream))):
        return Upstream.run(backward, upstream)
    grads = backward(*upstream)
    if not any(map(has_nan, leaves(grads))):
        return grads
    try:
        return Upstream.run(backward, upstream)
    except Exception:  # it needs a real array, as native code does, so its NaN stays in view
        return grads


def settled(value: Any) -> Any:
    """What an `Upstream` stands for; anything else as it is."""
    return value.settle() if isinstance(value, Upstream) else value


def _in_place(ufunc: np.ufunc) -> Any:
    """The method behind `dx *= slope`, which must reach every view of `dx`."""

    def method(self: Upstream, other: Any) -> Any:
        result = ufunc(self, other)
        if not isinstance(self.value, np.ndarray):
            refuse_write_through(self.value)
            return result
        self[...] = result
        return self

    return method


class Upstream(NDArrayOperatorsMixin, StandIn):
    """Stands in for `dy`, and for all that a backward pass computes from it.

    Args:
        value: The array, or the tracer, that it stands for.
        origin: If `value` is a product, its first factor. Where that factor is zero, the product is
            set to zero only when it is used, so that `dy * y * (1 - y)` takes one `np.where`.
    """

    def __init__(self, value: Array, origin: Array = None) -> None:
        self.value, self.origin = value, origin

    @classmethod
    def run(cls, backward: Backward, upstream: Sequence[Array]) -> Any:
        """Run a backward pass on stand-ins."""
        return map_leaves(settled, backward(*map(cls, upstream)))

    def settle(self) -> Array:
        """The value, with zeros wherever `origin` has them."""
        if self.origin is not None:
            self.value, self.origin = np.where(self.origin == 0, 0, self.value), None
        return self.value

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`function(*args, **kwargs)`, where `self` is among the arguments."""
        name = getattr(function, "__name__", "")
        alone = sum(isinstance(arg, Upstream) for arg in args) == 1 and not kwargs.get("out")
        if alone and not kwargs:
            if name == "negative":
                return type(self)(-self.value, self.origin)
            if name == "multiply" or (name == "divide" and args[0] is self):
                slope = args[1] if args[0] is self else args[0]
                return self.scale(slope, divide=name == "divide")

        result = function(*map_leaves(settled, args), **map_leaves(settled, kwargs))
        if alone and name in _PRODUCTS and _may_spoil(args, self):
            result = self._product(function, args, kwargs, result)
        elif alone and name == "solve" and args[1] is self:
            dy = data_of(self.settle())
            unread = ~np.any(dy != 0, axis=-2 if dy.ndim > 1 else -1, keepdims=True)
            result = np.where(unread & np.isnan(data_of(result)), 0, result)
        return map_leaves(lambda leaf: type(self)(leaf) if _is_inexact(leaf) else leaf, result)

    intercept = call  # an op is a call like any other

    def _product(self, function: Any, args: Any, kwargs: dict[str, Any], result: Array) -> Array:
        """A sum of products, without the terms in which a zero meets a NaN or an infinity."""

        def product(dy: Array, change: Callable[[Any], Any]) -> Array:
            operands = [dy if a is self else change(a) if _is_inexact(a) else a for a in args]
            return function(*operands, **kwargs)

        # The terms are counted in float64, but a traced float32 step must not be widened for that.
        count = np.float64 if is_concrete(data_of(result)) else np.float32
        nonzero = (data_of(self.settle()) != 0).astype(count)
        terms = product(nonzero, lambda a: np.ones_like(_finite(a).astype(count)))
        finite_terms = product(nonzero, lambda a: _finite(a).astype(count))
        cleaned = product(self.settle(), lambda a: np.where(_finite(a), a, 0))
        return np.where(finite_terms == terms, cleaned, result)

    def scale(self, slope: Any, divide: bool) -> Upstream:
        """`self * slope`, or `self / slope`."""
        value = self.value / slope if divide else self.value * slope
        if self.origin is not None or self.is_harmless(slope, divide):
            return type(self)(value, self.origin)
        # A copy, since the backward pass may go on to overwrite an array of its own.
        return type(self)(value, np.array(self.value) if is_concrete(self.value) else self.value)

    def is_harmless(self, slope: Any, divide: bool) -> bool:
        """Whether it is certain that no zero will turn into a NaN."""
        if is_concrete(self.value) and np.all(self.value):
            return True
        if not is_concrete(slope):
            return not divide and not _is_inexact(slope)
        return bool(np.isfinite(slope).all() and (not divide or np.all(slope)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function, args, kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self.settle(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self.value, name)
        if name == "dot":
            return lambda other: np.dot(self, other)
        member = getattr(self.settle(), name)
        if callable(member):
            return lambda *args, **kwargs: self.call(member, args, kwargs)
        return type(self)(member) if _is_inexact(member) else member

    def __getitem__(self, index: Any) -> Any:
        return type(self)(self.settle()[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.settle()[index] = settled(value)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)


def _is_inexact(value: Any) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind in "fc"


def _finite(value: Any) -> Array:
    return np.isfinite(data_of(value))


def _may_spoil(args: Any, dy: Upstream) -> bool:
    """Whether a product of these has to be guarded."""
    others = [data_of(arg) for arg in args if arg is not dy and _is_inexact(arg)]
    return any(not _finite(a).all() if is_concrete(a) else guarding.get() for a in others)
