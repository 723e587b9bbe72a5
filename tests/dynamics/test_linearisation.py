import numpy as np
import pytest

import nnrnn
from nnrnn.dynamics import fixed_points, jacobians
from tests.dynamics.cells import CELLS, Henon, Lorenz, Rotation, Surrogate

rng = np.random.default_rng(0)
X = rng.standard_normal((3, 2))


def flat(state):
    return np.concatenate([nnrnn.data_of(part).reshape(len(part), -1) for part in state], axis=1)


@pytest.mark.parametrize("name", ["lstm", "zoneout", "memory"])
def test_jacobians_match_finite_differences(name, engine):
    cell = CELLS[name]().astype(np.float64)
    state = nnrnn.detach(nnrnn.Recurrent(cell)(X[:, None])[1])
    ends = np.cumsum([part[0].size for part in state])

    def step(vectors):
        parts = np.split(vectors, ends[:-1], axis=1)
        return flat(cell(X, tuple(a.reshape(b.shape) for a, b in zip(parts, state, strict=True))))

    columns = [step(flat(state) + e) - step(flat(state) - e) for e in 1e-6 * np.eye(ends[-1])]
    found = jacobians(engine(cell).train(), X, state)
    np.testing.assert_allclose(found, np.stack(columns, axis=-1) / 2e-6, atol=1e-8)
    assert cell.training


def test_a_complex_part_is_its_real_and_imaginary_halves(engine):
    cell = engine(Rotation())
    a, b = np.diag(cell.turn.data.real), np.diag(cell.turn.data.imag)
    np.testing.assert_allclose(jacobians(cell, X)[0], np.block([[a, -b], [b, a]]))


def test_a_hand_written_backward_pass_gives_the_jacobian(engine):
    np.testing.assert_allclose(jacobians(engine(Surrogate()), X)[1], np.diag([0.5, 0.9]))


def test_a_large_batch_is_done_in_parts():
    cell, x = nnrnn.RNNCell(2, 64), rng.standard_normal((150, 2))
    h = cell(x).h.data
    expected = (1 - h * h)[:, :, None] * cell.weight_hh.data
    np.testing.assert_allclose(jacobians(cell, x), expected, atol=1e-6)


def test_jacobians_that_would_not_fit_are_refused_with_their_size():
    with pytest.raises(MemoryError, match=r"\(3, 20000, 20000\) and would take 4.5 GiB"):
        jacobians(Surrogate(20000), np.ones((3, 20000)))


def test_the_fixed_points_of_the_henon_map_are_two_saddles(engine):
    found = fixed_points(engine(Henon()), [0.0], rng.uniform(-2, 2, (20, 2)))
    roots = np.sort(np.roots([1.4, 0.7, -1]))[::-1]
    np.testing.assert_allclose(found.points, np.stack([roots, 0.3 * roots], axis=1), atol=1e-12)
    np.testing.assert_allclose(found.eigenvalues.prod(axis=1), -0.3)
    assert not found.stable.any()
    assert found.residuals.max() < 1e-12
    assert found.state.u.shape == (2, 1)


def test_the_lorenz_system_has_three_fixed_points():
    starts = rng.standard_normal((30, 3)) * [8, 8, 10] + [0, 0, 15]
    found = fixed_points(Lorenz(), np.zeros((1, 1)), [starts])
    r = 72**0.5
    expected = [[-r, -r, 27], [0, 0, 0], [r, r, 27]]
    np.testing.assert_allclose(sorted(found.points.tolist()), expected, atol=1e-8)


def test_a_float32_cell_is_searched_in_float64(engine):
    cell = engine(nnrnn.RNNCell(1, 2, bias=False))
    cell.weight_hh.data[...] = 2 * np.eye(2)
    found = fixed_points(cell, [0], rng.uniform(-1, 1, (100, 2)))
    assert found.stable.tolist() == [True] * 4 + [False] * 5
    np.testing.assert_allclose(np.tanh(2 * found.points), found.points, atol=1e-12)


def test_a_slow_point_is_kept_only_with_a_larger_tolerance():
    class Ghost(nnrnn.Cell):
        def step(self, x, state):
            return (state.h + state.h**2 + x,), nnrnn.Saved()

    cell, starts = Ghost(1, {"h": 1}), [[0.5], [-0.3]]
    assert fixed_points(cell, [1e-3], starts).eigenvalues.shape == (0, 1)
    slow = fixed_points(cell, [1e-3], starts, tolerance=1e-2)
    assert slow.residuals == pytest.approx([1e-3])


def test_bad_input_is_refused():
    cell = nnrnn.LSTMCell(2, 3)
    with pytest.raises(ValueError, match=r"x must be \(batch, features\)"):
        jacobians(cell, X[None])
    with pytest.raises(ValueError, match="rows that differ"):
        fixed_points(cell, X, np.zeros((3, 6)))
    with pytest.raises(ValueError, match=r"\(starts, 6\) array"):
        fixed_points(cell, X[0], np.zeros((3, 3)))
    with pytest.raises(ValueError, match="the parts of starts"):
        fixed_points(cell, X[0], (np.zeros((3, 3)),))


def rotation(angle, dtype=float):
    cos, sin = np.cos(angle), np.sin(angle)
    return lambda h: h @ np.array([[cos, sin], [-sin, cos]], dtype)


@pytest.mark.parametrize(
    ("function", "start", "stable"),
    [
        (lambda h: h + h * h, [-0.25], False),
        (lambda h: h - 1e5 * h * h, [1e-6], False),
        (lambda h: h + (h - 1000) ** 2, [999.75], False),
        *((rotation(k / 10, dtype), [1, 1], False) for k in (1, 2, 3, 4) for dtype in "fd"),
        (lambda h: 0.999999 * h, [1], True),
        (lambda h: 0.9999 * rotation(0.3)(h) + 1, [1, 1], True),
    ],
)
def test_rounding_does_not_decide_whether_a_point_is_stable(function, start, stable):
    class Map(nnrnn.Cell):
        def step(self, x, state):
            return (function(state[0]),), nnrnn.Saved()

    assert fixed_points(Map(1, {"h": len(start)}), [0.0], [start]).stable.tolist() == [stable]
