"""`Tensor`: an array that remembers which op produced it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from .gradients import LARGE
from .modes import complex_step, grad_enabled, replaying
from .node import Array, Node
from .numpy_api.dispatch import (
    NUMPY as NUMPY,
    NumPyProtocols,
    call,
    data_of as data_of,
    needs_grad as needs_grad,
)
from .tape import backpropagate
from .transforms.guard import refuse_write_through
from .trees import map_leaves

#: How often `backward` has run. Optimisers use it to tell new gradients from old ones.
backward_passes = SimpleNamespace(count=0)

_new = object.__new__


def _method(function: Any) -> Callable[..., Tensor]:
    """The method that calls this NumPy function on its tensor."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return call(function, args, kwargs)

    method.__name__ = method.__qualname__ = function.__name__
    method.__doc__ = f"`np.{function.__name__}` of this tensor, with NumPy's further arguments."
    return method


_reshape, _transpose = _method(np.reshape), _method(np.transpose)


def _rare_operators(ufunc: np.ufunc) -> tuple[Callable[[Tensor, Any], Any], ...]:
    """The methods behind `t % x` and `x % t`, for a ufunc that may have no op."""
    return _method(ufunc), lambda self, other: call(ufunc, (other, self), {})


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The methods behind `t + x`, `x + t` and `t += x`."""

    def in_place(self: Tensor, other: Any) -> Any:
        if replaying.get():
            refuse_write_through(self)
        if self.node or self.immutable or (type(self) is Tensor and not self.requires_grad):
            return NUMPY[ufunc](self, other)  # `loss += term` rebinds the name
        if grad_enabled.get():
            raise RuntimeError(
                "an in-place operator on a parameter, or on another leaf that needs a gradient, "
                "cannot be recorded. To update it, write `p.data -= step`."
            )
        ufunc(self.data, data_of(other), out=self.data)
        return self

    return (
        lambda self, other: NUMPY[ufunc](self, other),
        lambda self, other: NUMPY[ufunc](other, self),
        in_place,
    )


def _comparison(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda self, other: ufunc(self.data, data_of(other))


class Tensor(NumPyProtocols):
    """An array that records what is done to it, so that gradients can flow back.

    Operators and NumPy calls such as `np.tanh(t)` work on it and are differentiable.

    Args:
        data: Anything that `np.array` takes. It is copied.
        requires_grad: Whether `backward` should fill `.grad`. Integers then become float64.

    Attributes:
        data: The values: writable for a leaf, read-only for the result of an op.
        grad: For a leaf, the sum over all `backward` calls since the last `zero_grad` or
            optimiser step, or None.
        node: The op that produced this tensor, or None for a leaf.

    Example:
        ```python
        w = nnrnn.Tensor([1.0, 2.0], requires_grad=True)
        (w * w).sum().backward()
        assert w.grad.tolist() == [2.0, 4.0]
        ```
    """

    __slots__ = (
        "__weakref__",
        "data",
        "dual",
        "grad",
        "immutable",
        "index",
        "node",
        "requires_grad",
        "spent",
        "stamp",
    )
    __pandas_priority__ = 5000  # above a data frame's, so that `frame * t` comes to us

    #: A subclass can set this to a method `(op, args, kwargs)` that runs in place of every op.
    intercept: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, data: ArrayLike | Tensor, requires_grad: bool = False) -> None:
        array = np.array(data, order="C")
        if array.dtype.kind not in "biufc":
            raise TypeError(f"a Tensor holds numbers, but data has dtype {array.dtype}")
        if requires_grad and array.dtype.kind not in "fc":
            array = array.astype(np.float64)
        self.data: Array = array.astype(array.dtype.newbyteorder("="), copy=False)
        self.grad: Array | None = None
        self.requires_grad = requires_grad
        self.node: Node | None = None
        self.index = 0  # which of the node's results this is
        self.immutable = False  # whether `data` can never change, so that ops need no snapshot
        self.dual: Any = None  # inside `jvp`, its tangent: see forward.py
        self.spent: Array | None = None  # the `grad` that an optimiser last applied
        self.stamp = 0  # the count of `backward_passes` when `grad` was last written or applied

    def backward(self, grad: ArrayLike | None = None, *, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to the `.grad` of every leaf that it depends on.

        Args:
            grad: The gradient of the loss with respect to this tensor. A scalar needs none.
            retain_graph: Keep the graph, so that `backward` can go through it again.
        """
        seed = seed_for(self, grad, "backward()")
        totals = backpropagate([(self, seed)], retain_graph=retain_graph, copy=True)
        backward_passes.count += 1
        for leaf, total in totals.items():
            total = conjugated(total)
            if leaf.grad is not None and leaf.grad is not leaf.spent:
                total = np.asarray(leaf.grad + total)
            leaf.grad, leaf.spent, leaf.stamp = total, None, backward_passes.count

    def detach(self) -> Tensor:
        """A copy of the values that has no history."""
        return Tensor(self.data) if isinstance(self.data, np.ndarray) else wrap(self.data)

    def item(self) -> Any:
        """The only element, as a Python number, which has no history."""
        if replaying.get() and needs_grad(self):
            raise TypeError(".item() makes a Python number, which cannot be differentiated")
        return self.data.item()

    def _number(self) -> Any:
        """`item`, for `float` and `complex`, which Python also calls implicitly."""
        if needs_grad(self) and (self.node is None or self.node.backward is not None):
            raise TypeError(
                "converting a tensor that needs a gradient to a Python number would drop its "
                "graph, as in float(t), math.exp(t) and array[i] = t. For the value alone, use "
                ".item(). To keep the gradient, call np.exp and the like, and join tensors with "
                "np.stack."
            )
        return self.item()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def size(self) -> int:
        return int(self.data.size)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Tensor:
        return call(np.real, (self,), {})  # type: ignore[no-any-return]

    @property
    def imag(self) -> Tensor:
        return call(np.imag, (self,), {})  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Tensor:
        picked: Tensor = NUMPY["getitem"](self, index)
        return picked

    def __mul__(self, other: Any) -> Tensor:
        if other is self and self.requires_grad and self.size >= LARGE:
            product: Tensor = NUMPY["self_product"](self)
        else:
            product = NUMPY[np.multiply](self, other)
        return product

    def reshape(self, *shape: Any) -> Tensor:
        """The same values in a new `shape`, given as a tuple or as separate sizes."""
        return _reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """The same values with the `axes` in the given order, or by default in reverse."""
        return _transpose(self, axes[0] if len(axes) == 1 else axes or None)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __rmul__, __imul__ = _operators(np.multiply)[1:]
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __mod__, __rmod__ = _rare_operators(np.remainder)
    __floordiv__, __rfloordiv__ = _rare_operators(np.floor_divide)
    __and__, __rand__ = _rare_operators(np.bitwise_and)
    __or__, __ror__ = _rare_operators(np.bitwise_or)
    __xor__, __rxor__ = _rare_operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _rare_operators(np.left_shift)
    __rshift__, __rrshift__ = _rare_operators(np.right_shift)
    __neg__, __abs__, __invert__ = _method(np.negative), _method(np.abs), _method(np.invert)
    sum, mean, max, min = _method(np.sum), _method(np.mean), _method(np.max), _method(np.min)
    var, std, astype, clip = _method(np.var), _method(np.std), _method(np.astype), _method(np.clip)
    squeeze, swapaxes = _method(np.squeeze), _method(np.swapaxes)
    ravel = flatten = _method(np.ravel)
    dot, argmax, argmin = _method(np.dot), _method(np.argmax), _method(np.argmin)
    __pos__ = copy = _method(np.copy)
    cumsum, repeat = _method(np.cumsum), _method(np.repeat)
    prod, cumprod, round = _method(np.prod), _method(np.cumprod), _method(np.round)
    trace, diagonal, take = _method(np.trace), _method(np.diagonal), _method(np.take)
    any, all, argsort = _method(np.any), _method(np.all), _method(np.argsort)
    conj = conjugate = _method(np.conjugate)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.data)

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __int__(self) -> int:
        return int(self.data.item())

    def __format__(self, spec: str) -> str:
        has_values = isinstance(self.data, np.ndarray)  # a tracer has none
        return format(self.data.item(), spec) if spec and has_values else repr(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        if not isinstance(self.data, np.ndarray):
            return f"{name}({self.data!r})"
        values = np.array2string(self.data, separator=", ", prefix=f"{name}(")
        flag = ", requires_grad=True" if self.requires_grad else ""
        return f"{name}({values}, {self.dtype}{flag})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy keeps the values and leaves the graph behind."""
        grad = None if self.grad is self.spent else self.grad
        return _restore, (type(self), self.data, self.requires_grad and not self.node, grad)


def seed_for(output: Tensor, grad: ArrayLike | None, caller: str) -> Array:
    """The gradient with which a walk starts at `output`: `grad`, or 1 for a real scalar."""
    if not output.requires_grad:
        raise RuntimeError(
            f"{caller} was called on a tensor that needs no gradient: it was computed "
            "under no_grad(), or from no tensor with requires_grad=True"
        )
    if grad is not None:
        seed = np.asarray(grad)
        if seed.shape != output.shape:
            raise ValueError(
                f"grad has shape {seed.shape}, but the tensor has shape {output.shape}"
            )
        return conjugated(seed)
    if output.size != 1:
        raise ValueError(
            f"{caller} needs a scalar, but this tensor has shape {output.shape}. "
            "Reduce it with .sum() or .mean(), or pass its gradient as backward(grad)."
        )
    if output.dtype.kind == "c" and not complex_step.get():
        raise TypeError(
            f"{caller} needs a real loss, but this tensor is {output.dtype}. "
            "Take its .real, or its abs()."
        )
    return np.array(1, output.dtype, ndmin=output.ndim)


def conjugated(grad: Array) -> Array:
    """Convert a complex gradient between the user's convention and the tape's.

    Backward passes use `dx = dy * f'(x)` with no conjugate, so one rule serves real and complex
    numbers. The user sees the conjugate of that, as in PyTorch: `z - rate * z.grad` goes downhill.
    """
    if grad.dtype.kind != "c" or complex_step.get():
        return grad
    return np.asarray(np.conj(grad)) if isinstance(grad, np.ndarray) else np.conj(grad)


def _restore(kind: type[Tensor], data: Array, requires_grad: bool, grad: Array) -> Tensor:
    tensor = kind.__new__(kind)
    Tensor.__init__(tensor, data, requires_grad)
    tensor.grad = None if grad is None else np.array(grad)
    return tensor


def wrap(
    data: Array, requires_grad: bool = False, node: Node | None = None, index: int = 0
) -> Tensor:
    """A tensor around `data`, with no copy. If it needs a gradient, `data` must never change."""
    tensor = _new(Tensor)
    tensor.data, tensor.node, tensor.index = data, node, index
    tensor.grad = tensor.spent = tensor.dual = None
    tensor.stamp = 0
    tensor.requires_grad = tensor.immutable = requires_grad
    return tensor


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor in nested tuples, lists and dicts, keeping their types.

    Args:
        function: Takes a tensor, and returns what goes in its place.
        tree: A value, or nested tuples, lists and dicts of values.
    """
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def detach(state: Any) -> Any:
    """Cut a tensor, or every tensor in a state, from its history.

    Args:
        state: A tensor, or nested tuples, lists and dicts that hold tensors.
    """
    return map_tensors(Tensor.detach, state)
