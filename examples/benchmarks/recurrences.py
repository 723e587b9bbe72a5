"""Recurrences that people differentiate, each as a step for `nnrnn.scan` with inputs to match.

A step is written against `xp`, which is NumPy for nnrnn and `jax.numpy` for JAX, so both
run the same lines.
"""

from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    step: Any
    xs: Any  # (batch, time, ...), or a tuple of those
    state: Any  # (batch, ...), or a tuple of those
    weights: Any = {}  # noqa: RUF012  # shared by all rows
    context: Any = {}  # noqa: RUF012  # (batch, ...): one for each row, the same at every step
    dtype: type = np.float32
    train_xs: bool = False  # whether the inputs need a gradient too


def sigmoid(xp, x):
    return 0.5 * xp.tanh(0.5 * x) + 0.5


def logsumexp(xp, detach, x, axis):
    top = detach(x.max(axis=axis, keepdims=True))
    return xp.log(xp.exp(x - top).sum(axis=axis)) + top.squeeze(axis)


def buckets(xp, detach, rng, batch=256, steps=730):
    """Rainfall to runoff through snow, soil and groundwater, with parameters for each catchment."""

    def step(x, state, melt_rate, capacity, shape, drain):
        (rain, warmth, demand), (snow, soil, ground) = x, state
        snow = snow + xp.where(warmth < 0, rain, 0)
        melt = xp.minimum(snow, melt_rate * xp.maximum(warmth, 0))
        water = melt + xp.where(warmth < 0, 0, rain)
        wetness = xp.clip(soil / capacity, 1e-3, 1)
        recharge = water * wetness**shape
        soil = xp.maximum(soil + water - recharge - demand * wetness, 0.1)
        flow = drain * (ground + recharge)
        return flow, (snow - melt, soil, ground + recharge - flow)

    size = batch, steps
    xs = rng.exponential(3, size), rng.normal(5, 8, size), rng.uniform(0, 4, size)
    ranges = {"melt_rate": (1, 5), "capacity": (100, 400), "shape": (1, 4), "drain": (0.02, 0.3)}
    context = {name: rng.uniform(*bounds, batch) for name, bounds in ranges.items()}
    return Problem(step, xs, tuple(np.full((3, batch), 50.0)), context=context)


def envelope(xp, detach, rng, batch=4, steps=48_000):
    """An audio compressor's envelope follower: one second, one number of state."""

    def step(level, held, attack, release):
        held = held + xp.where(level > held, attack, release) * (level - held)
        return held, held

    weights = {"attack": np.array(0.05), "release": np.array(0.002)}
    return Problem(
        step, abs(rng.normal(size=(batch, steps))), np.zeros(batch), weights, train_xs=True
    )


def all_pole(xp, detach, rng, batch=16, steps=8_000, order=8):
    """A filter whose coefficients change at every sample, as in speech synthesis."""

    def step(x, past):
        sample, coefficients = x
        y = sample - (coefficients * past).sum(axis=-1)
        return y, xp.concatenate([y[:, None], past[:, :-1]], axis=-1)

    xs = rng.normal(size=(batch, steps)), rng.normal(0, 0.1, (batch, steps, order))
    return Problem(step, xs, np.zeros((batch, order)), train_xs=True)


def kalman(xp, detach, rng, batch=1, steps=1_000, size=4, seen=2):
    """The log-likelihood of one series under a linear Gaussian model."""

    def step(y, state, F, Q, H, R):
        mean, cov = F @ state[0], F @ state[1] @ F.T + Q @ Q.T
        error, spread = y[..., None] - H @ mean, H @ cov @ H.T + R @ R.T
        gain = xp.linalg.solve(spread, H @ cov).swapaxes(-1, -2)
        misfit = (error * xp.linalg.solve(spread, error)).sum(axis=(-1, -2))
        return misfit + xp.linalg.slogdet(spread)[1], (mean + gain @ error, cov - gain @ H @ cov)

    F = 0.8 * np.eye(size) + rng.normal(0, 0.04, (size, size))
    weights = {
        "F": F,
        "Q": 0.3 * np.eye(size),
        "H": rng.normal(size=(seen, size)),
        "R": np.eye(seen),
    }
    state = np.zeros((batch, size, 1)), np.tile(np.eye(size), (batch, 1, 1))
    return Problem(step, rng.normal(size=(batch, steps, seen)), state, weights, dtype=np.float64)


def kalman_many(xp, detach, rng):
    """The same for 64 series."""
    return kalman(xp, detach, rng, batch=64, steps=200)


def q_learning(xp, detach, rng, batch=100, steps=300, arms=4):
    """The likelihood of each subject's choices, under their learning rate and temperature."""

    def step(x, values, rate, sharpness):
        choice, reward = x
        logits = sharpness * values
        chosen = xp.take_along_axis(logits, choice[:, None], axis=-1)[:, 0]
        update = xp.where(choice[:, None] == np.arange(arms), rate * (reward[:, None] - values), 0)
        return chosen - logsumexp(xp, detach, logits, -1), values + update

    xs = rng.integers(arms, size=(batch, steps)), rng.random((batch, steps))
    context = {
        "rate": rng.uniform(0.1, 0.6, (batch, 1)),
        "sharpness": rng.uniform(1, 5, (batch, 1)),
    }
    return Problem(step, xs, np.zeros((batch, arms)), context=context, dtype=np.float64)


def oscillator(xp, detach, rng, batch=16, steps=2_000):
    """A driven FitzHugh-Nagumo neuron, by fourth-order Runge-Kutta."""

    def step(current, state, a, b, rate):
        def slope(v, w):
            return v - v**3 / 3 - w + current, rate * (v + a - b * w)

        (v, w), dt = state, 0.05
        v1, w1 = slope(v, w)
        v2, w2 = slope(v + dt / 2 * v1, w + dt / 2 * w1)
        v3, w3 = slope(v + dt / 2 * v2, w + dt / 2 * w2)
        v4, w4 = slope(v + dt * v3, w + dt * w3)
        v, w = v + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4), w + dt / 6 * (w1 + 2 * w2 + 2 * w3 + w4)
        return v, (v, w)

    weights = {"a": np.array(0.7), "b": np.array(0.8), "rate": np.array(0.08)}
    state = tuple(np.zeros((2, batch)))
    return Problem(step, rng.normal(0.5, 0.1, (batch, steps)), state, weights, dtype=np.float64)


def tiny_grus(xp, detach, rng, batch=128, steps=300, size=4, inputs=3):
    """128 small GRUs at once: each row has weights of its own."""

    def step(x, h, read, recur, bias):
        a, b = (read @ x[..., None])[..., 0] + bias, (recur @ h[..., None])[..., 0]
        r, z = xp.split(sigmoid(xp, a[:, :-size] + b[:, :-size]), 2, axis=-1)
        h = z * h + (1 - z) * xp.tanh(a[:, -size:] + r * b[:, -size:])
        return h, h

    shapes = {"read": (3 * size, inputs), "recur": (3 * size, size), "bias": (3 * size,)}
    context = {name: rng.normal(0, 0.4, (batch, *shape)) for name, shape in shapes.items()}
    return Problem(
        step, rng.normal(size=(batch, steps, inputs)), np.zeros((batch, size)), context=context
    )


def spiking(xp, detach, rng, batch=32, steps=200, size=128, inputs=40):
    """Leaky integrate-and-fire neurons with a surrogate gradient, and with two outputs."""

    def step(x, state, read, recur):
        current, voltage, spikes = state
        current = 0.8 * current + x @ read + spikes @ recur
        voltage = 0.9 * voltage * (1 - detach(spikes)) + current
        soft = sigmoid(xp, 2 * (voltage - 1))
        spikes = xp.where(voltage > 1, 1.0, 0.0).astype(soft.dtype) + (soft - detach(soft))
        return (spikes, voltage), (current, voltage, spikes)

    weights = {
        "read": rng.normal(0, 0.1, (inputs, size)),
        "recur": rng.normal(0, 0.004, (size, size)),
    }
    xs = 1.0 * (rng.random((batch, steps, inputs)) < 0.1)
    return Problem(step, xs, tuple(np.zeros((3, batch, size))), weights)


def selective(xp, detach, rng, batch=8, steps=256, width=64, size=16):
    """The selective state space scan of Mamba."""

    def step(x, h, A):
        u, dt, B, C = x
        h = xp.exp(dt[..., None] * A) * h + (dt * u)[..., None] * B[:, None]
        return (h * C[:, None]).sum(axis=-1), h

    u, B, C = (rng.normal(size=(batch, steps, n)) for n in (width, size, size))
    xs, weights = (
        (u, rng.uniform(0.01, 0.1, u.shape), B, C),
        {"A": -rng.uniform(1, 16, (width, size))},
    )
    return Problem(step, xs, np.zeros((batch, width, size)), weights, train_xs=True)


def linear_recurrent_unit(xp, detach, rng, batch=32, steps=500, size=64):
    """A complex diagonal recurrence with real parameters."""

    def step(x, h, decay, angle):
        h = xp.exp(-decay + 1j * angle) * h + (x[0] + 1j * x[1])
        return xp.real(h), h

    weights = {"decay": rng.uniform(0.01, 0.3, size), "angle": rng.uniform(0, 3, size)}
    xs = tuple(rng.normal(size=(2, batch, steps, size)))
    return Problem(step, xs, np.zeros((batch, size), complex), weights, train_xs=True)


def delta_rule(xp, detach, rng, batch=16, steps=128, heads=4, size=16):
    """DeltaNet: each head has a matrix for a memory."""

    def step(x, memory):
        q, k, v, rate = x
        error = v - (memory @ k[..., None])[..., 0]
        memory = memory + (rate * error)[..., None] * k[..., None, :]
        return (memory @ q[..., None])[..., 0], memory

    q, k, v = rng.normal(0, size**-0.5, (3, batch, steps, heads, size))
    xs = q, k, v, rng.random((batch, steps, heads, 1))
    return Problem(step, xs, np.zeros((batch, heads, size, size)), train_xs=True)


def attention(xp, detach, rng, batch=32, steps=30, source=40, size=128):
    """A decoder with additive attention over each row's own encoded sentence."""

    def step(x, h, keys, values, query, score, mix):
        logits = xp.tanh(keys + (h @ query)[:, None]) @ score
        share = xp.exp(logits - logsumexp(xp, detach, logits, -1)[:, None])
        read = (share[:, None] @ values)[:, 0]
        z, n = xp.split(xp.concatenate([x, read, h], axis=-1) @ mix, 2, axis=-1)
        h = h + sigmoid(xp, z) * (xp.tanh(n) - h)
        return h, h

    shapes = {"query": (size, size), "score": (size,), "mix": (3 * size, 2 * size)}
    weights = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    context = dict(zip(("keys", "values"), rng.normal(size=(2, batch, source, size)), strict=True))
    return Problem(
        step, rng.normal(size=(batch, steps, size)), np.zeros((batch, size)), weights, context
    )


def chain_crf(xp, detach, rng, batch=32, steps=60, tags=17):
    """The forward algorithm of a linear-chain CRF or an HMM."""

    def step(scores, alpha, transitions):
        alpha = logsumexp(xp, detach, alpha[:, :, None] + transitions, 1) + scores
        total = logsumexp(xp, detach, alpha, -1)
        return total, alpha - total[:, None]

    weights = {"transitions": rng.normal(size=(tags, tags))}
    return Problem(
        step, rng.normal(size=(batch, steps, tags)), np.zeros((batch, tags)), weights, train_xs=True
    )


def local_level(xp, detach, rng, steps=100):
    """One short series, whose likelihood a sampler differentiates a million times."""

    def step(seen, state, noise, drift):
        mean, variance = state[0], state[1] + drift
        error, spread = seen - mean, variance + noise
        gain = variance / spread
        return xp.log(spread) + error * error / spread, (mean + gain * error, (1 - gain) * variance)

    weights = {"noise": np.array(1.0), "drift": np.array(0.1)}
    return Problem(
        step, rng.normal(size=(1, steps)), (np.zeros(1), np.ones(1)), weights, dtype=np.float64
    )


def egarch(xp, detach, rng, steps=3_000):
    """One long series with one number of state, and an exponential from step to step."""

    def step(r, level, base, size, sign, keep):
        shock = r * xp.exp(-level / 2)
        return level + shock * shock, base + size * (abs(shock) - 0.8) + sign * shock + keep * level

    weights = {
        "base": np.array(0.01),
        "size": np.array(0.1),
        "sign": np.array(-0.05),
        "keep": np.array(0.9),
    }
    return Problem(step, rng.normal(size=(1, steps)), np.zeros(1), weights, dtype=np.float64)


def regimes(xp, detach, rng, steps=10_000, size=9):
    """One long series under a hidden Markov model. Its densities do not depend on the state."""

    def step(y, belief, moves, spreads):
        joint = (belief @ moves) * xp.exp(-0.5 * (y[:, None] / spreads) ** 2) / spreads
        total = joint.sum(axis=-1)
        return xp.log(total), joint / total[:, None]

    weights = {"moves": rng.dirichlet(np.ones(size), size), "spreads": np.linspace(0.5, 3, size)}
    return Problem(
        step, rng.normal(size=(1, steps)), np.full((1, size), 1 / size), weights, dtype=np.float64
    )


def graph_diffusion(xp, detach, rng, batch=2, steps=300, nodes=1_000, degree=4):
    """Heat on an irregular mesh: each node reads its neighbours through a fixed table."""
    neighbours = rng.integers(nodes, size=(nodes, degree))

    def step(source, heat, conductance):
        heat = heat + (conductance * (heat[:, neighbours] - heat[..., None])).sum(axis=-1) + source
        return heat[:, :16], heat

    weights = {"conductance": rng.uniform(0.02, 0.2, (nodes, degree))}
    return Problem(step, rng.normal(size=(batch, steps, nodes)), np.zeros((batch, nodes)), weights)


def kalman_large(xp, detach, rng):
    """The Kalman filter with matrices too large to unroll."""
    return kalman(xp, detach, rng, batch=1, steps=200, size=24, seen=16)


PROBLEMS = [
    buckets, envelope, all_pole, kalman, kalman_many, q_learning, oscillator, tiny_grus,
    spiking, selective, linear_recurrent_unit, delta_rule, attention, chain_crf,
    local_level, egarch, regimes, graph_diffusion, kalman_large,
]  # fmt: skip
