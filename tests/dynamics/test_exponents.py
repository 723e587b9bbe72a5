import numpy as np
import pytest

import nnrnn
from nnrnn.dynamics import exponents, jacobians, lyapunov
from tests.dynamics.cells import CELLS, Henon, Lorenz, Rotation, Surrogate

rng = np.random.default_rng(0)


def test_the_henon_map_has_its_published_exponents(engine):
    state = tuple(rng.uniform(-0.1, 0.1, (2, 20, 1)))
    found = lyapunov(engine(Henon()), np.zeros((20, 2100, 1)), state=state, discard=100)
    np.testing.assert_allclose(found.mean(axis=0), [0.419, -1.623], atol=0.005)
    np.testing.assert_allclose(found.sum(axis=1), np.log(0.3))


@pytest.mark.slow
def test_the_lorenz_system_has_its_published_exponents(engine):
    state = (rng.standard_normal((20, 3)) * 5 + [0, 0, 25],)
    found = lyapunov(engine(Lorenz()), np.zeros((20, 3000, 1)), state=state, discard=1000)
    np.testing.assert_allclose(found.mean(axis=0) / Lorenz.dt, [0.906, 0, -14.57], atol=0.04)


def test_the_exponents_are_those_of_repeated_qr(engine):
    cell, x = nnrnn.LSTMCell(2, 3).astype(np.float64), rng.standard_normal((2, 30, 2))
    state, q, total = None, np.eye(6), 0
    for t in range(30):
        q, r = np.linalg.qr(jacobians(cell, x[:, t], state) @ q)
        state, total = cell(x[:, t], state), total + np.log(abs(np.diagonal(r, 0, 1, 2)))
    np.testing.assert_allclose(lyapunov(engine(cell), x), -np.sort(-total / 30), atol=1e-10)


@pytest.mark.parametrize("by_jvp", [False, True])
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.slow
def test_tangents_jacobians_and_parts_of_any_length_agree(name, by_jvp, engine, monkeypatch):
    cell, x = CELLS[name]().astype(np.float64), rng.standard_normal((2, 30, 2))
    expected = lyapunov(cell, x, 2, discard=11)
    monkeypatch.setattr(exponents, "_is_jvp_cheaper", lambda *_: by_jvp)
    monkeypatch.setattr(exponents, "PART_SIZE", 32)
    np.testing.assert_allclose(lyapunov(engine(cell), x, 2, discard=11), expected, atol=1e-10)


def test_an_op_with_reverse_mode_only_is_enough():
    @nnrnn.op
    def halve(h):
        return h / 2, lambda dy: (np.array(dy.tolist()) / 2,)

    class Halving(nnrnn.Cell):
        def step(self, x, state):
            return (halve(state.h),), nnrnn.Saved()

    assert lyapunov(Halving(1, {"h": 100}), np.zeros((1, 3, 1)), 1) == pytest.approx(np.log(0.5))


def test_the_context_and_the_input_steer_the_exponents(engine):
    class Logistic(nnrnn.Cell):
        def step(self, x, state, rate):
            return ((rate + x) * state.h * (1 - state.h),), nnrnn.Saved()

    # The first row starts where the slope is zero, which the discarded steps must hide.
    options = {"state": (np.array([[0.5], [0.3]]),), "context": {"rate": [[2.0], [2.3]]}}
    found = lyapunov(
        engine(Logistic(1, {"h": 1})), np.full((2, 200, 1), 0.5), discard=150, **options
    )
    np.testing.assert_allclose(found, np.log([[0.5], [0.8]]))


def test_one_exponent_is_the_largest_even_if_the_axes_are_invariant(engine):
    found = lyapunov(engine(Surrogate()), np.ones((1, 100, 2)), 1, discard=50)
    assert found[0] == pytest.approx([np.log(0.9)], abs=1e-6)


def test_a_complex_unit_has_two_equal_exponents():
    cell = Rotation()
    expected = np.log(abs(cell.turn.data))[[1, 1, 0, 0]]
    np.testing.assert_allclose(lyapunov(cell, np.ones((1, 9, 2)))[0], expected, atol=1e-6)


def test_an_erased_direction_has_the_exponent_minus_infinity(engine):
    cell = engine(Surrogate())
    cell.gain.data[0] = 0
    np.testing.assert_allclose(lyapunov(cell, np.ones((1, 9, 2))), [[np.log(0.9), -np.inf]], 1e-6)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="count is 3"):
        lyapunov(Henon(), np.zeros((1, 5, 1)), 3)
    with pytest.raises(ValueError, match="leaves none"):
        lyapunov(Henon(), np.zeros((1, 5, 1)), discard=5)
    with pytest.raises(MemoryError, match="GiB"):
        lyapunov(Surrogate(30000), np.zeros((1, 2, 30000)))


def test_a_growth_whose_square_overflows_or_underflows_has_its_exponent(engine):
    factors = np.array([1e25, 0.5, 1e-25], np.float32)

    class Scaling(nnrnn.Cell):
        def step(self, x, state):
            return (state.h * factors,), nnrnn.Saved()

    found = lyapunov(engine(Scaling(1, {"h": 3})), np.zeros((1, 5, 1), np.float32))
    np.testing.assert_allclose(found[0], np.log(factors), rtol=1e-6)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("factors", [[0, 0.8, 0.3], [0.3, 0, 0.8], [0.1, 0.3, 0.8]])
@pytest.mark.parametrize("reset", [0, 1], ids=["steady", "all erased once"])
def test_vectors_that_are_erased_in_the_discarded_steps_settle_again(reset, factors, count):
    class Shrink(nnrnn.Cell):
        def step(self, x, state):
            return (state[0] * np.array(factors) * x,), nnrnn.Saved()

    x = np.ones((1, 90, 1))
    x[:, 20] -= reset
    growth = np.exp(lyapunov(Shrink(1, {"h": 3}), x, count, discard=80))
    np.testing.assert_allclose(growth[0], sorted(factors, reverse=True)[:count], atol=1e-6)
