"""Derivatives at singular matrices, repeated eigenvalues and kinks: right, refused or NaN."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import nnrnn
from nnrnn import Tensor, data_of

engines = pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])


def derivatives(function, order, at=0.0):
    """The first derivatives of a function of one number, in reverse mode."""
    t = Tensor(at, requires_grad=True)
    y, found = function(t), []
    for _ in range(order):
        (y,) = nnrnn.grad(y.sum(), [t], create_graph=True)
        found.append(y.data)
    return found


def in_step(function, compiled):
    def run(x):
        step = lambda x, state: (function(x), state)  # noqa: E731
        return nnrnn.scan(step, x[None, None], np.zeros(1), compile=compiled)[0][0, 0]

    return run


def low_rank(size, rank):
    left, right, direction = np.random.default_rng(size).integers(-2, 3, (3, size, size)) * 1.0
    return left[:, :rank] @ right[:rank], direction


@pytest.mark.parametrize("size", [1, 2, 3, 6])
@pytest.mark.parametrize("lost", [0, 1, 2, 3])
def test_det_has_three_derivatives_at_any_rank(size, lost):
    a, direction = low_rank(size, max(size - lost, 0))
    ts = np.arange(-4.0, 5)
    values = np.rint(np.linalg.det(a + ts[:, None, None] * direction))
    expected = np.rint(np.polynomial.polynomial.polyfit(ts, values, 6))[1:4] * [1, 2, 6]
    got = derivatives(lambda t: np.linalg.det(a + t * direction), min(size, 3))
    assert_allclose(got, expected[:size], atol=1e-9)


@pytest.mark.slow
@engines
def test_det_of_a_large_singular_matrix_has_its_slope_in_both_modes(compiled):
    a, det = np.diag(np.roll(np.arange(26.0) / 10, 3))[::-1], in_step(np.linalg.det, compiled)
    expected = np.zeros_like(a)
    expected[-4, 3] = -np.prod(np.arange(1, 26) / 10)
    x = Tensor(a, requires_grad=True)
    det(x).backward()
    assert_allclose(x.grad, expected, atol=1e-12)
    a, direction = low_rank(5, 4)
    (slope,) = derivatives(lambda t: np.linalg.det(a + t * direction), 1)
    assert_allclose(data_of(nnrnn.jvp(det, (a,), (direction,))[1]), slope)


def root(a):
    values, vectors = np.linalg.eigh(a)
    return (vectors * np.sqrt(values)) @ vectors.T


def with_eigenvalues(*values):
    """A matrix in which only rounding tells equal eigenvalues apart."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    return turn * values @ turn.T


DIRECTION = np.array([[1.0, 2, 0], [2, -1, 3], [0, 3, 2]])


@pytest.mark.parametrize("a", [4 * np.eye(3), with_eigenvalues(2, 2, 5)], ids=["exact", "rounded"])
def test_what_needs_the_eigenvectors_of_a_repeated_eigenvalue_is_refused(a):
    with pytest.raises(TypeError, match="repeated eigenvalue"):
        root(Tensor(a.astype(np.float32), requires_grad=True)).sum().backward()
    with pytest.raises(TypeError, match="repeated eigenvalue"):
        derivatives(lambda t: root(a + t * DIRECTION), 1)
    with pytest.raises(TypeError, match="repeated eigenvalue"):
        nnrnn.jvp(root, (a,), (DIRECTION,))
    with pytest.raises(TypeError, match="repeated eigenvalue"):
        derivatives(lambda t: np.linalg.eigvalsh(a + t * DIRECTION) ** 2, 2)


def test_the_rest_of_such_a_matrix_has_its_derivatives():
    a = with_eigenvalues(2, 2, 5)

    def largest(t, part):
        return np.linalg.eigh(a + t * DIRECTION)[part][..., -1].sum() ** 2

    for part, order in (0, 2), (1, 1):
        function = functools.partial(largest, part=part)
        down, here, up = map(function, (-1e-4, 0, 1e-4))
        expected = (up - down) / 2e-4, (up - 2 * here + down) / 1e-8
        assert_allclose(derivatives(function, order), expected[:order], 1e-5)
    assert_allclose(nnrnn.jvp(np.linalg.eigvalsh, (a,), (np.eye(3),))[1], 1)


def test_small_eigenvalues_in_single_precision_are_not_taken_for_equal():
    a = Tensor(np.diag(np.float32([1e-8, 4e-8, 1])), requires_grad=True)
    root(a)[1, 0].backward()
    assert_allclose(a.grad[1, 0], 1 / (1e-4 + 2e-4), 1e-5)


LENGTHS = {
    "norm": lambda r: np.linalg.norm(r, axis=-1),
    "norm of order 3": lambda r: np.linalg.norm(r, 3, axis=-1),
    "hypot": lambda r: np.hypot(r[..., 0], r[..., 1]),
    "std": lambda r: np.std(r, axis=-1),
    "complex norm": lambda r: np.linalg.norm(r * 1j, axis=-1),
    "complex abs": lambda r: abs(r * 1j),
    "abs": abs,
}
lengths = pytest.mark.parametrize("length", LENGTHS.values(), ids=LENGTHS)
MOVE = np.array([1.0, 3.0])


@lengths
@pytest.mark.parametrize(
    "place", ["tape", "step", pytest.param("compiled", marks=pytest.mark.slow)]
)
def test_a_squared_length_has_no_false_curvature_at_zero(length, place):
    measure = length if place == "tape" else in_step(length, place == "compiled")
    slope, curvature = derivatives(lambda t: measure(t * MOVE) ** 2, 2)
    assert slope == 0 and np.isnan(curvature)

    def gradient(t):
        return nnrnn.grad((measure(t * MOVE) ** 2).sum(), [t], create_graph=True)[0]

    def tangent(t):
        return nnrnn.jvp(lambda t: (measure(t * MOVE) ** 2).sum(), (t,), (1.0,))[1]

    for first in gradient, tangent:
        assert np.isnan(data_of(nnrnn.jvp(first, (0.0,), (1.0,))[1]))
    zero = Tensor(0.0, requires_grad=True)
    assert np.isnan(nnrnn.grad(tangent(zero), [zero])[0].data)


@lengths
def test_a_kink_that_is_not_read_or_does_not_move_spoils_nothing(length):
    def loss(t):
        unread = np.where(False, length(t * MOVE), t).sum() / length(MOVE).size
        return (unread + length(np.where(False, t, 0 * MOVE)).sum()) ** 2

    assert_allclose(derivatives(loss, 2), [0, 2])
    assert not nnrnn.jvp(length, (0 * MOVE,), (MOVE,))[1].any()


@engines
def test_log_ndtr_has_two_derivatives_far_into_both_tails(compiled):
    mp = pytest.importorskip("mpmath")
    x = [-1e8, -300, -40, -6.01, -5.99, -1, 0, 2, 9, 30]
    with mp.workdps(60):
        slopes = [mp.npdf(at) / mp.ncdf(at) for at in x]
        expected = [slopes, [-slope * (at + slope) for at, slope in zip(x, slopes, strict=True)]]
    got = derivatives(in_step(special.log_ndtr, compiled), 2, x)
    assert_allclose(got, np.array(expected, float), 1e-11)
