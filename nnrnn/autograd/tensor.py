"""`Tensor`: an array that remembers which op produced it.

A tensor's operators look their op up in a table: `a @ b` runs `NUMPY[np.matmul]`, which is
`matmul` in `ops/linear.py`. `operation.py` shows how an op goes on the tape, and `tape.py` how
`backward` reads the tape.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import hooks
from .gradients import Array, StandIn, conjugated, is_complex, is_concrete, own
from .modes import grad_enabled, in_place_of_writing, replaying
from .tape import Node, free, history, walk
from .trees import map_leaves, named_leaves

#: Every built-in differentiable function, by name. The files in `ops/` fill it.
OPS: dict[str, Callable[..., Any]] = {}

#: For a NumPy function, the one that runs in its place on tensors.
NUMPY: dict[Any, Callable[..., Any]] = {}


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The methods behind `t + x`, `x + t` and `t += x`, and likewise for other operators."""

    def on_the_left(self: Tensor, other: Any) -> Any:
        return NUMPY[ufunc](self, other)

    def on_the_right(self: Tensor, other: Any) -> Any:
        return NUMPY[ufunc](other, self)

    def in_place(self: Tensor, other: Any) -> Any:
        if write := in_place_of_writing.get():
            return write(ufunc, self, other)
        if replaying.get():
            refuse_write_through(self)
        if self.immutable or (type(self) is Tensor and not self.requires_grad):
            return NUMPY[ufunc](self, other)  # `loss += term` rebinds the name
        if grad_enabled.get():
            raise RuntimeError(
                "an in-place operator on a parameter, or on another leaf that needs a gradient, "
                "cannot be recorded. To update it, write `p.data -= step`."
            )
        ufunc(self.data, data_of(other), out=self.data)
        return self

    return on_the_left, on_the_right, in_place


def _method(function: Any) -> Callable[..., Tensor]:
    """The method that calls this NumPy function on its tensor."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return hooks.numpy_call(function, args, kwargs)

    return _named_after(function, method)


def _reduction(function: Any) -> Callable[..., Tensor]:
    """A method such as `sum`. Its op takes an axis and `keepdims`, and `numpy_api/` the rest."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or kwargs.keys() - {"axis", "keepdims"}:
            return function(self, *args, **kwargs)
        return OPS[function.__name__](self, *args, **kwargs)

    return _named_after(function, method)


def _named_after(function: Any, method: Callable[..., Any]) -> Callable[..., Tensor]:
    method.__name__ = method.__qualname__ = function.__name__
    method.__doc__ = f"`np.{function.__name__}` of this tensor, with NumPy's further arguments."
    return method


def _both_sides(ufunc: np.ufunc) -> tuple[Callable[[Tensor, Any], Any], ...]:
    """The methods behind `t & x` and `x & t`, for a ufunc that may have no op."""
    return _method(ufunc), lambda self, other: hooks.numpy_call(ufunc, (other, self), {})


def _comparison(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda self, other: ufunc(self.data, data_of(other))


class Tensor(StandIn):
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

    __slots__ = ("__weakref__", "data", "grad", "immutable", "index", "node", "requires_grad")
    __pandas_priority__ = 5000  # above a data frame's, so that `frame * t` comes to us

    def __init__(self, data: ArrayLike | Tensor, requires_grad: bool = False) -> None:
        array = np.array(data, order="C")
        if array.dtype.kind not in "biufc":
            raise TypeError(f"a Tensor holds numbers, but data has dtype {array.dtype}")
        if requires_grad and array.dtype.kind not in "fc":
            array = array.astype(np.float64)
        self.data: Array = array.astype(array.dtype.newbyteorder("="), copy=False)
        self.immutable = False  # whether `data` can never change, so that ops need no snapshot
        self.grad: Array | None = None
        self.requires_grad = requires_grad
        self.node: Node | None = None
        self.index = 0  # which of the node's results this is

    def backward(self, grad: ArrayLike | None = None, *, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to the `.grad` of every leaf that it depends on.

        Args:
            grad: The gradient of the loss with respect to this tensor. A scalar needs none.
            retain_graph: Keep the graph, so that `backward` can go through it again.
        """
        results, leaves = history([self])
        grads = walk([(self, seed_for(self, grad, "backward()"))], results, leaves)
        # Nothing has changed so far, so an error on the way leaves every `.grad` as it was.
        for hook in hooks.before_accumulating:
            hook(grads.keys())
        for leaf, total in grads.items():
            total = conjugated(total)
            leaf.grad = own(total if leaf.grad is None else leaf.grad + total)
        if not retain_graph:
            free(results)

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
                "graph, as in float(t), math.exp(t) and array[i] = t. Call NumPy's functions in "
                "place of math's, as in np.exp(t), and build arrays with np.stack or nnrnn.at. "
                "Outside a step, .item() gives the value alone."
            )
        return self.item()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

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
        return NUMPY[np.real](self)  # type: ignore[no-any-return]

    @property
    def imag(self) -> Tensor:
        return NUMPY[np.imag](self)  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Tensor:
        return OPS["getitem"](self, index)  # type: ignore[no-any-return]

    def __setitem__(self, index: Any, values: Any) -> None:
        if (write := in_place_of_writing.get()) is None:
            raise TypeError(
                "a tensor's elements cannot be assigned to. For a changed copy, write "
                "x = nnrnn.at(x, index).set(values). To set a parameter, write to its .data."
            )
        write(operator.setitem, self, index, values)

    def reshape(self, *shape: Any) -> Tensor:
        """The same values in a new `shape`, given as a tuple or as separate sizes."""
        shape = shape[0] if len(shape) == 1 else shape
        return OPS["reshape"](self, shape)  # type: ignore[no-any-return]

    def transpose(self, *axes: Any) -> Tensor:
        """The same values with the `axes` in the given order, or by default in reverse."""
        order = axes[0] if len(axes) == 1 else axes or None
        return OPS["transpose"](self, order)  # type: ignore[no-any-return]

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __and__, __rand__ = _both_sides(np.bitwise_and)
    __or__, __ror__ = _both_sides(np.bitwise_or)
    __xor__, __rxor__ = _both_sides(np.bitwise_xor)
    __lshift__, __rlshift__ = _both_sides(np.left_shift)
    __rshift__, __rrshift__ = _both_sides(np.right_shift)
    __neg__, __abs__, __invert__ = _method(np.negative), _method(np.abs), _method(np.invert)
    sum, mean = _reduction(np.sum), _reduction(np.mean)
    max, min = _reduction(np.max), _reduction(np.min)
    var, std, astype, clip = _method(np.var), _method(np.std), _method(np.astype), _method(np.clip)
    squeeze, swapaxes = _method(np.squeeze), _method(np.swapaxes)
    ravel, flatten = _method(np.ravel), _method(np.ndarray.flatten)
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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """NumPy calls this in place of a ufunc, such as `np.tanh`, that is given a tensor."""
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return hooks.numpy_call(function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy calls this in place of any other function, such as `np.stack`."""
        return hooks.numpy_call(function, args, kwargs, types)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        if needs_grad(self):
            raise TypeError(
                "the call above converts a tensor that needs a gradient to a plain array, which "
                "would drop its graph. np.asarray, np.array and array.dot(t) do that, and so does "
                "most of SciPy. Write the call with those listed in docs/tensors.md: nnrnn.array "
                "or np.stack to join tensors, array @ t for a product, and nnrnn.scan for a "
                "recurrence. Or give it a backward pass with @nnrnn.op."
            )
        return np.array(self.data, dtype=dtype, copy=copy)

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
        """A pickle or a copy leaves the graph behind, and a used gradient, which is read-only."""
        grad = self.grad if np.asarray(self.grad).flags.writeable else None
        return _restore, (type(self), self.data, self.requires_grad and not self.node, grad)


def wrap(
    data: Array, requires_grad: bool = False, node: Node | None = None, index: int = 0
) -> Tensor:
    """A tensor around `data`, with no copy. If it needs a gradient, `data` must never change."""
    tensor = Tensor.__new__(Tensor)
    tensor.data, tensor.grad, tensor.index = data, None, index
    tensor.node = node if requires_grad else None
    tensor.requires_grad = tensor.immutable = requires_grad
    return tensor


def data_of(value: Any) -> Array:
    """The array inside a tensor; anything else as it is.

    Args:
        value: A tensor, or anything else.
    """
    return value.data if isinstance(value, Tensor) else value


def needs_grad(value: Any) -> bool:
    """Whether an op on `value` would be recorded now."""
    return isinstance(value, Tensor) and value.requires_grad and grad_enabled.get()


def seed_for(output: Tensor, grad: ArrayLike | None, caller: str) -> Array:
    """The gradient with which a walk starts at `output`: `grad`, or 1 for a real scalar."""
    data = output.data
    if grad is None and output.requires_grad and data.size == 1 and not is_complex(data):
        return np.ones(data.shape, data.dtype)
    if not output.requires_grad:
        raise RuntimeError(
            f"{caller} was called on a tensor that needs no gradient: it was computed "
            "under no_grad(), or from no tensor with requires_grad=True"
        )
    if grad is None and output.size != 1:
        raise ValueError(
            f"{caller} needs a scalar, but this tensor has shape {output.shape}. "
            "Reduce it with .sum() or .mean(), or pass its gradient as backward(grad)."
        )
    if grad is None:
        raise TypeError(
            f"{caller} needs a real loss, but this tensor is {output.dtype}. "
            "Take its .real, or its abs()."
        )
    seed = np.asarray(grad)
    if seed.shape != output.shape:
        raise ValueError(f"grad has shape {seed.shape}, but the tensor has shape {output.shape}")
    return conjugated(seed)


def refuse_write_through(value: Any) -> None:
    """On a tensor, `part *= 2` makes a new value. On an array it would change the whole."""
    if isinstance(value, Tensor) and value.node is not None and is_concrete(value.data):
        sources = [tensor.data for tensor in value.node.inputs if tensor is not None]
        if any(is_concrete(a) and np.may_share_memory(a, value.data) for a in sources):
            raise TypeError("it writes into a view of another array")


def _restore(kind: type[Tensor], data: Array, requires_grad: bool, grad: Array) -> Tensor:
    tensor = kind.__new__(kind)
    Tensor.__init__(tensor, data, requires_grad)
    tensor.grad = None if grad is None else np.array(grad)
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
    for name, leaf in named_leaves(state, "state"):
        if hasattr(leaf, "__dlpack__") and not isinstance(leaf, np.ndarray):
            raise TypeError(
                f"{name} is another library's array, whose graph detach cannot cut. "
                "For PyTorch's tensors, call nnrnn.in_torch(nnrnn.detach)(state)."
            )
    return map_tensors(lambda tensor: tensor.detach(), state)
