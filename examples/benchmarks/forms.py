"""Steps in the other forms that `scan` takes: for one sequence, and with a loop inside."""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
from harness import Step

import nnrnn

EXAMPLES = Path(__file__).parents[1]


def tracker(seen: Any, state: Any, moves: Any, noise: Any) -> Any:
    """A Kalman filter that sees the first element of its state, for one sequence."""
    mean, covariance = moves @ state[0], moves @ state[1] @ moves.T + noise * np.eye(len(moves))
    error, spread = seen[0] - mean[0], covariance[0, 0] + 1
    gain = covariance[0] / spread
    return error / spread, (mean + gain * error, covariance - np.outer(gain, covariance[0]))


def tracker_by_hand(seen: Any, state: Any, moves: Any, noise: Any) -> Any:
    mean, covariance = state[0] @ moves.T, moves @ state[1] @ moves.T + noise * np.eye(len(moves))
    error, spread = seen[:, 0] - mean[:, 0], covariance[:, 0, 0] + 1
    gain = covariance[:, 0] / spread[:, None]
    covariance = covariance - gain[:, :, None] * covariance[:, None, 0]
    return error / spread, (mean + gain * error[:, None], covariance)


def rates(x: Any, h: Any, moves: Any, noise: Any) -> Any:
    """A network of rate neurons, for one sequence."""
    h = h + noise * (np.tanh(moves @ h + x) - h)
    return h, h


def rates_by_hand(x: Any, h: Any, moves: Any, noise: Any) -> Any:
    h = h + noise * (np.tanh(h @ moves.T + x) - h)
    return h, h


def one_sequence(name: str, by_hand: bool = False) -> Step:
    rng, size = np.random.default_rng(0), {"tracker": 4, "rates": 128}[name]
    xs, state = rng.normal(size=(32, 200, size)), np.zeros((32, size))
    state = (state, np.tile(np.eye(size), (32, 1, 1))) if name == "tracker" else state
    weights = {"moves": rng.normal(0, 0.5 / size**0.5, (size, size)), "noise": np.array(0.3)}
    step = globals()[f"{name}_by_hand" if by_hand else name]

    @nnrnn.jit
    @nnrnn.value_and_grad
    def function(weights: Any, xs: Any, state: Any) -> Any:
        ys, _ = nnrnn.scan(step, xs, state, weights=weights, vectorized=by_hand)
        return (ys * ys).mean()

    return lambda: function(weights, xs, state)[1].values()


def _series() -> Any:
    return np.random.default_rng(0).normal(size=(2, 8, 150)).astype("f")


def soft_dtw() -> Step:
    """Eight pairs of series of 150 steps."""
    distance, (a, b) = runpy.run_path(str(EXAMPLES / "soft_dtw.py"))["soft_dtw"], _series()
    function = nnrnn.jit(nnrnn.value_and_grad(lambda a, b: distance(a, b, 0.1).sum()))
    return lambda: function(a, b)


def soft_dtw_jax() -> Step:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", False)

    def next_entry(left: Any, neighbours: Any) -> Any:
        entry = neighbours[0] - 0.1 * jax.nn.logsumexp(jnp.stack([*neighbours[1:], left]) / -0.1, 0)
        return entry, entry

    @jax.jit
    @jax.value_and_grad
    def function(a: Any, b: Any) -> Any:
        def next_row(state: Any, x: Any) -> Any:
            corner, above = state
            diagonal, edge = jnp.concatenate([corner[None], above[:-1]]), jnp.full_like(x, 1e30)
            return (edge, jax.lax.scan(next_entry, edge, ((x - b.T) ** 2, diagonal, above))[1]), ()

        start = jnp.zeros(len(a)), jnp.full(b.T.shape, 1e30)
        return jax.lax.scan(next_row, start, a.T)[0][1][-1].sum()

    a, b = map(jnp.asarray, _series())
    return lambda: jax.block_until_ready(function(a, b))


_TOLERANCE = 1e-5


def _system() -> Any:
    """32 sequences, each with 20 irregular gaps, and a linear map for a field of 16 numbers."""
    rng = np.random.default_rng(0)
    return rng.normal(0, 0.3, (16, 16)), rng.normal(size=(32, 16)), rng.uniform(0.1, 1, (32, 20, 1))


def solver() -> Step:
    solve, (matrix, start, gaps) = runpy.run_path(str(EXAMPLES / "ode_rnn.py"))["solve"], _system()
    field = nnrnn.Linear(16, 16, bias=False).astype(np.float64)

    def step(gap: Any, h: Any, field: Any) -> Any:
        return (solve(field, np.tanh(h), gap, _TOLERANCE),) * 2

    class Model(nnrnn.Module):
        def forward(self, start: Any, gaps: Any) -> Any:
            return (nnrnn.scan(step, gaps, start, weights={"field": self.field})[0] ** 2).mean()

    model = Model()
    model.field = field

    @nnrnn.jit
    @nnrnn.value_and_grad
    def function(matrix: Any, start: Any, gaps: Any) -> Any:
        return nnrnn.functional_call(model, {"field.weight": matrix}, start, gaps)

    return lambda: function(matrix, start, gaps)


def solver_diffrax(max_steps: int = 64) -> Step:
    """The same method and tolerance. It stores every step, which is its fastest gradient."""
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    term = diffrax.ODETerm(lambda t, h, matrix: jnp.tanh(matrix @ h))
    control = diffrax.PIDController(0, _TOLERANCE, norm=lambda error: abs(error).max())
    options = {"stepsize_controller": control, "max_steps": max_steps}
    options["adjoint"] = diffrax.RecursiveCheckpointAdjoint(max_steps)

    @jax.jit
    @jax.value_and_grad
    def function(matrix: Any, start: Any, gaps: Any) -> Any:
        def step(h: Any, gap: Any) -> Any:
            method, h = diffrax.Bosh3(), jnp.tanh(h)
            return (
                diffrax.diffeqsolve(term, method, 0, gap[0], 0.1, h, matrix, **options).ys[0],
            ) * 2

        return (jax.vmap(lambda h, gaps: jax.lax.scan(step, h, gaps)[1])(start, gaps) ** 2).mean()

    arguments = jax.device_put(_system())
    return lambda: jax.block_until_ready(function(*arguments))
