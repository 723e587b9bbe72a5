"""The benchmark's recurrences, against a plain loop on the tape and against JAX."""

import functools
import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import nnrnn
from nnrnn.autograd.trees import leaves, map_leaves
from tests.recurrent.common import assert_same, leaf

BENCHMARKS = Path(__file__).parents[2] / "examples/benchmarks"
MAKERS = {make.__name__: make for make in runpy.run_path(BENCHMARKS / "recurrences.py")["PROBLEMS"]}
for name in ("kalman_many", "kalman_large"):  # the same step as `kalman`
    del MAKERS[name]
for name in ("local_level", "egarch", "regimes"):  # these have one row
    del MAKERS[name]
BATCH, STEPS = 5, 7
SMALL = {"batch": BATCH, "steps": STEPS, "size": 3, "source": 4, "tags": 3, "width": 2, "heads": 2}
SMALL |= {"inputs": 2, "nodes": 20}

rng = np.random.default_rng(0)
MASK, RESET = rng.random((2, BATCH, STEPS)) < [[[0.75]], [[0.25]]]
OPTIONS = {
    "plain": {},
    "masked, reset and truncated": {"mask": MASK, "reset": RESET, "truncate": 3},
    "reversed and recomputed": {"mask": MASK, "reset": RESET, "reverse": True, "recompute": 3},
}


def problem_of(name, xp=np, detach=nnrnn.detach):
    sizes = {k: v for k, v in SMALL.items() if k in inspect.signature(MAKERS[name]).parameters}
    problem = MAKERS[name](xp, detach, np.random.default_rng(0), **sizes)
    return problem.step, (
        problem.xs,
        problem.state,
        problem.weights,
        problem.context,
        problem.state,
    )


def is_float(array):
    return array.dtype.kind in "fc"


def loss_of(xp, result):
    return sum(xp.sin(xp.real(part) + 2 * xp.imag(part)).sum() for part in leaves(result))


def outcome(run, name, options):
    """The outputs and the final state, then the gradient of everything that is a float."""
    step, inputs = problem_of(name)
    inputs = map_leaves(lambda a: leaf(a) if is_float(a) else a, inputs)
    result = run(step, *inputs, **options)
    loss_of(np, result).backward()
    grads = [0 * a.data if a.grad is None else a.grad for a in filter(is_float, leaves(inputs))]
    return [nnrnn.data_of(part) for part in leaves(result)] + grads


def with_scan(scan, step, xs, state, weights, context, start, **options):
    start = start if "reset" in options else None
    return scan(step, xs, state, weights=weights, context=context, reset_to=start, **options)


def with_loop(xp, detach, step, xs, state, weights, context, start, **options):
    """The definition: every row takes every step, and `where` decides what counts."""
    mask, reset = options.get("mask", MASK | True), options.get("reset", RESET & False)
    sequence = np.cumsum(mask & reset, axis=1)
    reverse, truncate = options.get("reverse"), options.get("truncate", STEPS)
    current, done, outputs = sequence[:, -1] * bool(reverse), 0, [None] * STEPS

    def choose(flags, these, those):
        return map_leaves(
            lambda a, b: xp.where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b), these, those
        )

    for t in range(STEPS)[:: -1 if reverse else 1]:
        cut = mask[:, t] & (done > 0) & ((mask.sum(axis=1) - done) % truncate == 0)
        old = choose(cut, map_leaves(detach, state), state)
        old = choose(sequence[:, t] != current, start, old)
        y, new = step(map_leaves(lambda x, t=t: x[:, t], xs), old, **weights, **context)
        state, outputs[t] = (
            choose(mask[:, t], new, state),
            choose(mask[:, t], y, map_leaves(xp.zeros_like, y)),
        )
        current, done = np.where(mask[:, t], sequence[:, t], current), done + mask[:, t]
    return map_leaves(lambda *ys: xp.stack(ys, axis=1), *outputs), state


@functools.cache
def on_the_tape(name, options):
    return outcome(functools.partial(with_loop, np, nnrnn.detach), name, OPTIONS[options])


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize(
    "options", [o if "truncated" in o else pytest.param(o, marks=pytest.mark.slow) for o in OPTIONS]
)
@pytest.mark.slow
def test_scan_equals_a_loop_on_the_tape(scan, name, options):
    ours = outcome(functools.partial(with_scan, scan), name, OPTIONS[options])
    assert_same(ours, on_the_tape(name, options))


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("options", OPTIONS)
def test_that_loop_equals_jax(name, options):
    jax = pytest.importorskip("jax")
    jnp, detach = jax.numpy, jax.lax.stop_gradient
    with jax.enable_x64():
        step, inputs = problem_of(name, jnp, detach)

        def run(floats):
            floats = iter(floats)
            filled = map_leaves(lambda a: next(floats) if is_float(a) else jnp.asarray(a), inputs)
            result = with_loop(jnp, detach, step, *filled, **OPTIONS[options])
            return loss_of(jnp, result), leaves(result)

        grads, values = jax.grad(run, has_aux=True)(
            [*map(jnp.asarray, filter(is_float, leaves(inputs)))]
        )
    expected = [*map(np.asarray, values), *(np.conj(np.asarray(grad)) for grad in grads)]
    assert_same(on_the_tape(name, options), expected)
