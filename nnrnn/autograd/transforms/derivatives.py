"""Derivatives by reverse mode: `grad`, `value_and_grad`, `vjp`, `jacobian` and `hessian`."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..gradients import Array, conjugated, is_complex, is_concrete, or_zeros, own
from ..modes import grad_enabled, grad_mode
from ..operation import as_array, attach
from ..tape import history, numbers
from ..tensor import Tensor, data_of, needs_grad, seed_for, wrap
from ..trees import leaves, named_leaves, unflatten
from .forward import as_results, differentiable, inexact, innermost, numbers_as_array, probe
from .guard import settled
from .higher_order import NoSuchDerivative, age, gradients, variable

#: The most memory that one Jacobian may take.
MAX_JACOBIAN_BYTES = 2 << 30

# A column of a Jacobian (forward mode) costs about as much as this many rows (reverse mode).
_ROWS_PER_COLUMN = 4


def grad(output: Tensor, inputs: Iterable[Tensor], create_graph: bool = False) -> list[Tensor]:
    """The gradient of a scalar with respect to each of `inputs`, as a list of tensors.

    No `.grad` is written and the graph is kept. An input that `output` never read gets zeros.

    Args:
        output: A real tensor of one element.
        inputs: Tensors that need a gradient: leaves, or results on the way to `output`.
        create_graph: Record the backward pass, so that the gradients can be differentiated.

    Example:
        ```python
        x = nnrnn.Tensor(2.0, requires_grad=True)
        (slope,) = nnrnn.grad(x**3, [x], create_graph=True)
        (curvature,) = nnrnn.grad(slope, [x])
        assert (slope.item(), curvature.item()) == (12.0, 12.0)
        ```
    """
    if not isinstance(output, Tensor):
        raise TypeError(f"output must be a Tensor, such as a loss, but got {type(output).__name__}")
    if not isinstance(create_graph, bool | np.bool_):
        raise TypeError(f"create_graph must be True or False, but got {create_graph!r}")
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    for index, tensor in enumerate(inputs):
        if not (isinstance(tensor, Tensor) and tensor.requires_grad):
            raise TypeError(
                f"inputs[{index}] is a {type(tensor).__name__} that needs no gradient. Make it a "
                "Tensor with requires_grad=True before the output is computed from it."
            )
    seeds = [(output, seed_for(output, None, "grad()"))]
    with grad_mode(True):
        # Inside `jvp`, a gradient has a tangent, so it is computed by ops there too.
        found = gradients(seeds, inputs, create_graph or innermost([output]) is not None)
        grads = map(or_zeros, found, map(data_of, inputs))
        results = as_results([conjugated(grad) for grad in grads], given_tensors=True)
        return list(map(differentiable, results)) if create_graph else results


def value_and_grad(function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `function(x, *args)`, and its gradient with respect to `x`.

    `x` is an array or a number, or nested tuples, lists and dicts of them. Its gradient has the
    same form. Arrays in give arrays out, also if `function` reads a model's parameters. Given a
    tensor, or inside another derivative, the results are tensors that can be differentiated.

    Args:
        function: Takes tensors in place of the arrays in `x`, and returns one real number.

    Example:
        ```python
        value, gradient = nnrnn.value_and_grad(lambda x, a: a * x @ x)(np.ones(2), 3.0)
        assert (value, gradient.tolist()) == (6.0, [6.0, 6.0])
        ```
    """
    if not callable(function):
        raise TypeError(f"value_and_grad takes a function, but got a {type(function).__name__}")

    @functools.wraps(function, updated=())
    def with_gradient(x: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        start, x = next(numbers), numbers_as_array(x)
        points = [variable(inexact(leaf, name)) for name, leaf in named_leaves(x, "x")]
        with grad_mode(True):
            y = _one_number(function(unflatten(x, points), *args, **kwargs))
        given = leaves((x, args, kwargs))
        record = _is_differentiated(y, given, start)
        seeds = [(y, np.ones(y.shape, y.dtype))] if y.requires_grad else []
        found = map(or_zeros, gradients(seeds, points, record), map(data_of, points))
        value, *grads = as_results(
            [y if record else y.data, *map(conjugated, found)],
            any(isinstance(leaf, Tensor) for leaf in given),
        )
        return value, unflatten(x, map(differentiable, grads) if record else grads)

    return with_gradient


def _one_number(y: Any) -> Tensor:
    """What a function returned, as a tensor with no axes."""
    if not (hasattr(y, "shape") or np.isscalar(y)) or np.size(y) != 1:
        got = f"shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
        raise TypeError(f"function must return one number, such as a sum, but returned {got}")
    if is_complex(y):
        raise TypeError("function must return a real number. Take its .real, or its abs().")
    tensor = y if isinstance(y, Tensor) else wrap(inexact(y, "the function's result"))
    return tensor.reshape(()) if tensor.shape else tensor


def _is_differentiated(result: Any, given: Sequence[Any], start: int) -> bool:
    """Whether a function's `result` has to stay on the tape.

    It does if it depends on a tensor among its `given` arguments, or on one from outside that an
    op or another derivative made. A parameter that the function merely reads counts as constant.
    """
    outside = read_from_outside([result], start) if grad_enabled.get() else []
    is_inside_another = innermost(outside) is not None or any(t.immutable for t in outside)
    return is_inside_another or any(map(needs_grad, given))


def vjp(
    function: Callable[..., Sequence[Any]], arrays: Sequence[Array]
) -> tuple[tuple[Array, ...], Callable[..., list[Array | None]]]:
    """Run `function(*arrays)` and return its results and backward pass: the inverse of `op`.

    The backward pass takes one gradient for each result, and gives one for each of `arrays`, with
    None for zero. Like a rule's, it conjugates nothing. Results and gradients are arrays, unless
    they depend on a tensor that needs a gradient. Then they are tensors, so that calls can nest.

    Args:
        function: A function of tensors that returns a tuple or a list.
        arrays: Its arguments. They must not change until the backward pass has run.

    Example:
        ```python
        (y,), backward = nnrnn.vjp(lambda x: (x * x,), [np.array([1.0, 2.0])])
        assert backward(np.ones(2))[0].tolist() == [2.0, 4.0]
        ```
    """
    start = next(numbers)
    inputs = [_argument(array) for array in arrays]
    with grad_mode(True):
        results = function(*inputs)
    if not isinstance(results, tuple | list):
        raise TypeError(
            f"function must return a tuple of results, but returned a {type(results).__name__}. "
            "For one result, return (y,)."
        )
    nested = grad_enabled.get() and bool(read_from_outside(results, start))

    def backward(*upstream: Array) -> list[Array | None]:
        pairs = zip(results, map(settled, upstream), strict=True)
        seeds = [(y, dy) for y, dy in pairs if dy is not None and _is_recorded(y)]
        record = (nested and grad_enabled.get()) or any(needs_grad(dy) for _, dy in seeds)
        grads = gradients(seeds, inputs, record)
        return [own(grad) if is_concrete(grad) else grad for grad in grads]

    return tuple(results if nested else map(data_of, results)), backward


def _argument(value: Any) -> Tensor:
    """An argument of `vjp` as a tensor, which needs a gradient if it is floating."""
    if type(value) is not np.ndarray:
        value = inexact(value, "arrays") if isinstance(value, int | float) else as_array(value)
        value = np.asarray(value) if is_concrete(value) else value
    return variable(value) if value.dtype.kind in "fc" else wrap(data_of(value))


def _is_recorded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def read_from_outside(results: Iterable[Any], start: int) -> list[Tensor]:
    """The tensors that `results` depend on, need a gradient, and were made before node `start`.

    For the results of a function, these are what it read from outside, such as a model's weights.
    """
    _, ends = history(filter(_is_recorded, results), stop=lambda tensor: age(tensor) < start)
    return [tensor for tensor in ends if age(tensor) < start]


def jacobian(function: Callable[[Tensor], Any], x: Any) -> Any:
    """The derivative of each element of `function(x)` with respect to each element of `x`.

    Its shape is the output's, then that of `x`. It is differentiable, and it is a plain array if
    `x` is no tensor and `function` reads none that needs a gradient. `function` is called once.

    Args:
        function: From a real tensor to a real tensor.
        x: An array, a tensor or a number.

    Raises:
        MemoryError: If the Jacobian would take more than 2 GiB.

    Example:
        ```python
        matrix = nnrnn.jacobian(np.cumsum, np.zeros(2))
        assert matrix.tolist() == [[1.0, 0.0], [1.0, 1.0]]
        ```
    """
    start = next(numbers)
    point = variable(inexact(x, "x"))
    with grad_mode(True):
        y = function(point)
    if not hasattr(y, "shape") and not np.isscalar(y):
        raise TypeError(
            f"function must return one array, but returned a {type(y).__name__}. "
            "Pick one part, as in `lambda x: layer(x)[0]`, or join them with np.concatenate."
        )
    y = y if isinstance(y, Tensor) else wrap(inexact(y, "the function's result"))
    if is_complex(point) or is_complex(y):
        raise TypeError(
            f"jacobian needs real values, but x is {point.dtype} and the output is {y.dtype}. "
            "Stack the real and the imaginary parts, or use jvp."
        )
    shape, dtype = y.shape + point.shape, np.result_type(point.dtype, y.dtype)
    check_size("the Jacobian", shape, dtype)

    outside = read_from_outside([y], start) if grad_enabled.get() else []
    if innermost(outside) is not None:  # inside `jvp`, its tangent is needed at once
        return differentiable(*as_results([_matrix(y, point, record=True)], given_tensors=True))
    value = _matrix(y, point, record=False)
    if not outside:
        (matrix,) = as_results([value], isinstance(x, Tensor))
        return differentiable(matrix) if needs_grad(x) else matrix

    def backward(dmatrix: Array, record: bool) -> Any:
        # Few Jacobians are ever differentiated, so the graph of one is built only when needed.
        with grad_mode(True):
            matrix = _matrix(y, point, record=True)
        seeds: list[Any] = [(matrix, dmatrix)] if _is_recorded(matrix) else []
        return gradients(seeds, outside, record, through=False)

    return attach(
        "jacobian",
        outside,
        [value],
        lambda dmatrix: backward(dmatrix, record=False),
        rule=lambda *_, wanted: (None, lambda dmatrix: backward(dmatrix, record=True)),
        arrays=[tensor.data for tensor in outside],
    )[0]


def hessian(function: Callable[[Tensor], Any], x: Any) -> Any:
    """The second derivatives of `function(x)`, with shape `x.shape + x.shape`.

    It is an array or a tensor as the results of `value_and_grad` are. `function` is called once.

    Args:
        function: From a real tensor to one real number.
        x: An array, a tensor or a number.

    Raises:
        MemoryError: If the Hessian would take more than 2 GiB.

    Example:
        ```python
        matrix = nnrnn.hessian(lambda x: x[0] ** 2 * x[1], [1.0, 3.0])
        assert matrix.tolist() == [[6.0, 2.0], [2.0, 0.0]]
        ```
    """
    start = next(numbers)
    matrix = jacobian(lambda point: value_and_grad(function)(point)[1], x)
    if _is_differentiated(matrix, [x], start):
        return matrix
    return as_results([data_of(matrix)], isinstance(x, Tensor))[0]


def check_size(what: str, shape: Sequence[int], dtype: Any) -> None:
    """Refuse an array of derivatives that is too large, before any of it is computed."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > MAX_JACOBIAN_BYTES:
        raise MemoryError(
            f"{what} has shape {tuple(shape)} and would take {size / 2**30:,.1f} GiB, but the "
            f"limit is {MAX_JACOBIAN_BYTES >> 30} GiB. Compute a part of it, or its product with "
            "a vector by jvp or grad."
        )


def _matrix(y: Tensor, x: Tensor, record: bool) -> Array:
    """The Jacobian, by rows or by columns, whichever takes fewer passes over the tape."""
    if not (y.requires_grad and y.size and x.size):
        return np.zeros(y.shape + x.shape, x.dtype)
    if y.size > _ROWS_PER_COLUMN * (x.size + 1):
        dy = probe(y.data)
        (dx,) = gradients([(y, dy)], [x], record=True)
        try:
            if _is_recorded(dx):
                return _rows(dx, dy, record).T.reshape(y.shape + x.shape)
        except NoSuchDerivative:
            pass  # an op has reverse mode only, which is enough for the rows
    return _rows(y, x, record).reshape(y.shape + x.shape)


def _rows(y: Tensor, x: Tensor, record: bool) -> Array:
    """The gradient of each element of `y` in turn, as a matrix."""

    def row(index: int) -> Array:
        seed = np.zeros(y.shape, y.dtype)
        seed.flat[index] = 1
        return or_zeros(gradients([(y, seed)], [x], record)[0], x.data).reshape(-1)

    with grad_mode(True):
        return np.stack([row(index) for index in range(y.size)])
