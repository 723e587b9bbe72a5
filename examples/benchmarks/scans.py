"""The loss and the gradient of a recurrence, by `nnrnn.scan` and by its peers.

The loss is the mean square of each output. JAX gets its inputs time-major, as it wants them.
"""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import Step

import nnrnn
from nnrnn.autograd.trees import leaves, map_leaves, unflatten


def arrays_of(problem: Any) -> tuple[Any, Any, Any]:
    """The state, what needs a gradient, and the inputs if they need none."""
    kinds = {"f": problem.dtype, "c": np.result_type(problem.dtype, np.complex64)}
    xs, state, weights, context = map_leaves(
        lambda a: np.asarray(a, kinds.get(a.dtype.kind)), tuple(problem[1:5])
    )
    weights, context = dict(sorted(weights.items())), dict(sorted(context.items()))  # as JAX does
    return state, (weights, context, xs if problem.train_xs else ()), () if problem.train_xs else xs


def with_nnrnn(make: Callable[..., Any]) -> Step:
    problem = make(np, nnrnn.detach, np.random.default_rng(0))
    state, trained, fixed = arrays_of(problem)
    weights, context, xs = trained = map_leaves(lambda a: nnrnn.Tensor(a, True), trained)
    xs, tensors = xs if problem.train_xs else fixed, leaves(trained)

    def step() -> Any:
        for tensor in tensors:
            tensor.grad = None
        ys, _ = nnrnn.scan(problem.step, xs, state, weights=weights, context=context, compile=True)
        sum((y * y).mean() for y in leaves(ys)).backward()
        return (np.linalg.norm(tensor.grad) for tensor in tensors)  # computed only for comparison

    return step


def with_jit(make: Callable[..., Any]) -> Step:
    problem = make(np, nnrnn.detach, np.random.default_rng(0))
    state, trained, fixed = arrays_of(problem)

    @nnrnn.jit
    @nnrnn.value_and_grad
    def gradient(trained: Any, fixed: Any, state: Any) -> Any:
        weights, context, xs = trained
        xs = xs if problem.train_xs else fixed
        ys, _ = nnrnn.scan(problem.step, xs, state, weights=weights, context=context)
        return sum((y * y).mean() for y in leaves(ys))

    return lambda: _norms(gradient(trained, fixed, state)[1])


def _norms(grads: Any) -> Any:
    """A generator, so that they are computed only for the comparison, and not while timing."""
    yield from map(np.linalg.norm, leaves(grads))


def with_jax(make: Callable[..., Any], unroll: int) -> Step:
    import jax
    import jax.numpy as jnp

    problem = make(jnp, jax.lax.stop_gradient, np.random.default_rng(0))
    jax.config.update("jax_enable_x64", problem.dtype == np.float64)
    state, (weights, context, xs), fixed = arrays_of(problem)
    xs, fixed = map_leaves(lambda a: a.swapaxes(0, 1), (xs, fixed))
    arguments = map_leaves(jnp.asarray, ((weights, context, xs), fixed, state))

    @jax.jit
    @jax.grad
    def gradient(trained: Any, fixed: Any, state: Any) -> Any:
        def body(state: Any, x: Any) -> Any:
            return problem.step(x, state, **trained[0], **trained[1])[::-1]

        _, ys = jax.lax.scan(body, state, trained[2] if problem.train_xs else fixed, unroll=unroll)
        return sum((y * y).mean() for y in leaves(ys))

    return lambda: _norms(jax.block_until_ready(gradient(*arguments)))


def with_casadi(make: Callable[..., Any]) -> Step:
    """One series of scalars, by `mapaccum`, compiled as C."""
    import casadi

    problem = make(casadi, None, np.random.default_rng(0))
    state, (weights, _, _), xs = arrays_of(problem)
    x, old = casadi.SX.sym("x"), casadi.SX.sym("state", len(leaves(state)))
    symbols, point = casadi.SX.sym("weights", len(weights)), casadi.MX.sym("point", len(weights))
    named = dict(zip(weights, casadi.vertsplit(symbols), strict=True))
    y, new = problem.step(x, unflatten(state, casadi.vertsplit(old)), **named)
    one = casadi.Function("step", [old, x, symbols], [casadi.vertcat(*leaves(new)), y])
    ys = one.mapaccum(xs.size)(np.ravel(leaves(state)), xs, casadi.repmat(point, 1, xs.size))[1]
    loss = casadi.sumsqr(ys) / xs.size
    options = {
        "jit": True,
        "compiler": "shell",
        "jit_options": {"flags": ["-O3"], "cleanup": False},
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = [loss, casadi.gradient(loss, point)]
        function = casadi.Function("loss", [point], results, options | {"jit_cleanup": False})
    buffer, evaluate = function.buffer()
    arrays = np.array([*weights.values()]), np.zeros(1), np.zeros(len(weights))
    buffer.set_arg(0, memoryview(arrays[0]))
    for number, array in enumerate(arrays[1:]):
        buffer.set_res(number, memoryview(array))
    return lambda keep_alive=(function, buffer): evaluate() or _norms([*arrays[2]])


def with_pytensor(make: Callable[..., Any]) -> Step:
    """One series of scalars, by `pytensor.scan`, compiled by Numba."""
    import pytensor
    import pytensor.tensor as xp

    problem = make(xp, None, np.random.default_rng(0))
    state, (weights, _, _), xs = arrays_of(problem)
    named = {name: xp.dscalar(name) for name in weights}

    def body(x: Any, *old: Any) -> Any:
        return leaves(problem.step(x, unflatten(state, old), **named))

    starts = [None, *(xp.constant(part[0], dtype="float64") for part in leaves(state))]
    ys = pytensor.scan(body, xp.constant(xs[0]), starts, return_updates=False)[0]
    loss, inputs = (ys * ys).mean(), [*named.values()]
    function = pytensor.function(inputs, [loss, *pytensor.grad(loss, inputs)], mode="NUMBA")
    function.trust_input = True
    return lambda: _norms(function(*weights.values())[1:])
