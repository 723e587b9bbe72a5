"""Arguments for every built-in op, for `nnrnn check` and for the test suite."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..autograd import Array


def arguments_for(
    name: str, choose: Callable[[Sequence[Any]], Any], rng: np.random.Generator
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments for an op. `choose` picks shapes and axes from a list.

    Raises:
        KeyError: If the op has no example here.
    """

    def shape(*ranks: int) -> tuple[int, ...]:
        return tuple(choose([3, 1, 2, 4]) for _ in range(choose(ranks)))

    def real(shape: Sequence[int]) -> Array:
        return rng.normal(size=shape)

    def positive(shape: Sequence[int]) -> Array:
        return rng.uniform(0.2, 3, shape)

    def within(shape: tuple[int, ...]) -> tuple[int, ...]:
        """A shape that broadcasts to `shape`."""
        return tuple(choose([n, 1]) for n in shape[choose(range(len(shape) + 1)) :])

    def product() -> tuple[Array, Array]:
        (n, k, m), batch = shape(3), shape(1, 2)
        left, right = [(*within(batch), n, k), (k,)], [(*within(batch), k, m), (k,)]
        return real(choose(left)), real(choose(right))

    def matrices(batch: tuple[int, ...]) -> Array:
        return real((*batch, 3, 3)) / 2 + np.diag([4, 8, 12])

    full, x = shape(2, 0, 1, 3), real(shape(2, 1, 3))
    a, b, c = within(full), within(full), within(full)
    axis = choose(range(-x.ndim, x.ndim))
    axes = choose([axis, None, tuple(range(0, x.ndim, 2))])
    rows = rng.integers(len(x), size=4)  # some are picked twice
    examples: dict[str, Callable[[], tuple[Any, ...]]] = {
        "negative exp exp2 expm1 sigmoid softplus relu abs erf erfc": lambda: (real(full),),
        "sin cos arctan sinh cosh tanh arcsinh": lambda: (real(full),),
        "sqrt cbrt log log1p log2 log10 gammaln digamma": lambda: (positive(full),),
        "tan arcsin arccos arctanh logit ndtri": lambda: (positive(full) / 3.2,),
        "arccosh": lambda: (1 + positive(full),),
        "add subtract multiply maximum minimum logaddexp hypot": lambda: (real(a), real(b)),
        "divide remainder fmod arctan2 copysign": lambda: (real(a), choose([1, -1]) * positive(b)),
        "power": lambda: choose([(positive(a), real(b)), (real(a), 3), (2, real(b))]),
        "clip": lambda: (real(a), choose([-positive(b), None]), positive(c) / 4),
        "where": lambda: (real(c) > 0, real(a), real(b)),
        "matmul": product,
        "inv det slogdet cholesky eigh": lambda: (matrices(a),),
        "solve": lambda: (matrices(a), real(choose([(3,), (*b, 3, 2)]))),
        "layer_norm": lambda: (real((*full, 4)), real([4]), real([4]))[: choose([3, 2, 1])],
        "sum mean max min logsumexp euclidean_norm softmax log_softmax flip": lambda: (x, axes),
        "reshape": lambda: (x, choose([-1, x.shape[::-1], (1, -1)])),
        "transpose": lambda: (x, choose([None, (-1, *range(x.ndim - 1))])),
        "cumsum cumprod": lambda: (x, choose([axis, None])),
        "sort": lambda: (x, axis),
        "take_along_axis": lambda: (x, rng.integers(x.shape[axis], size=x.shape), axis),
        "unmask": lambda: (real((np.sum(x >= x.mean()), 2)), x >= x.mean()),
        "swapaxes": lambda: (x, axis, 0),
        "broadcast_to": lambda: (real(a), full),
        "getitem": lambda: (x, choose([rows, -1, np.s_[::-2], np.s_[..., None, 0], x >= x.mean()])),
        "split": lambda: (x, choose([x.shape[axis], [1]]), axis),
        "concatenate": lambda: ([x, real(x.shape).take([0], axis), real(x.shape)], axis),
        "stack": lambda: ([x, real(x.shape)], axis),
    }
    make = {op: make for ops, make in examples.items() for op in ops.split()}[name]
    reduces = name in ("sum", "mean", "max", "min", "logsumexp", "euclidean_norm")
    return make(), {"keepdims": choose([False, True])} if reduces else {}
