"""An upstream gradient of exactly zero gives zero, whatever the slope."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Tensor
from nnrnn.autograd.gradients import has_nan
from nnrnn.blas import sum_of_squares

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def gradient(function, *values):
    leaves = [Tensor(value, requires_grad=True) for value in values]
    function(*leaves).sum().backward()
    return [leaf.grad for leaf in leaves]


@nnrnn.op
def root(x):
    y = np.sqrt(x)
    return y, lambda dy: (0.5 / y * dy,)


@pytest.mark.parametrize("sqrt", [np.sqrt, root, lambda x: x**0.5, lambda x: np.exp(np.log(x) / 2)])
def test_a_branch_that_is_not_taken_gives_nothing(sqrt):
    assert_allclose(gradient(lambda x: np.where(x > 0, sqrt(x), x), [-1.0, 4.0])[0], [1, 0.25])
    assert_allclose(gradient(lambda x: sqrt(x)[0], [4.0, 0.0])[0], [0.25, 0])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 0.0])
@pytest.mark.parametrize("combine", [np.multiply, np.divide, lambda a, b: b / a])
def test_an_unread_product_or_quotient_gives_nothing(combine, bad):
    spoilt = gradient(lambda a, b: combine(a, b)[0], [2.0, 3.0], [4.0, bad])
    clean = gradient(lambda a, b: combine(a, b)[0], [2.0, 3.0], [4.0, 1.0])
    assert_array_equal(spoilt, clean)


@nnrnn.op
def project(x, w):
    return x @ w, lambda dy: (dy.dot(w.T), np.einsum("bi,bj->ij", x, dy))


ROWWISE = {
    "matmul": lambda x, w: x @ w,
    "matmul from the left": lambda x, w: (w @ x.T).T,
    "einsum": lambda x, w: np.einsum("bi,ij->bj", x, w),
    "a user's product": project,
    "softmax": lambda x, w: nnrnn.softmax(x * w[0]),
    "log_softmax": lambda x, w: nnrnn.log_softmax(x * w[0]),
    "logsumexp": lambda x, w: nnrnn.logsumexp(x * w[0], axis=1),
    "layer_norm": lambda x, w: nnrnn.layer_norm(x, w[0], w[1]),
    "norm": lambda x, w: np.linalg.norm(x * w[0], axis=1),
    "std": lambda x, w: np.std(x * w[0], axis=1),
    "max": lambda x, w: np.max(x * w[0], axis=1),
    "solve": lambda x, w: np.linalg.solve(w + x[:, None], x[..., None]),
    "inv": lambda x, w: np.linalg.inv(w + x[:, None]),
}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ROWWISE)
def test_a_row_that_the_loss_never_reads_changes_no_gradient(name, bad):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(3, 4)), rng.normal(size=(4, 4))
    expected = gradient(lambda x, w: np.sin(ROWWISE[name](x, w)[:2]), x, w)
    x[2, 1] = bad
    actual = gradient(lambda x, w: np.sin(ROWWISE[name](x, w)[:2]), x, w)
    for got, wanted in zip(actual, expected, strict=True):
        assert_allclose(got, wanted, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("name", [name for name in ROWWISE if name != "max"])
def test_a_nan_that_reaches_the_loss_still_shows(name):
    x, w = np.ones((3, 4)) + np.eye(3, 4), np.eye(4)
    x[2, 1] = np.nan
    assert np.isnan(gradient(lambda x, w: ROWWISE[name](x, w)[1:], x, w)[1]).any()


def test_an_infinite_slope_that_is_read_stays_infinite():
    assert_array_equal(gradient(lambda x: np.sqrt(x)[:2], [4.0, 0.0, -1.0])[0], [0.25, np.inf, 0])


def test_a_backward_pass_may_overwrite_arrays_of_its_own():
    @nnrnn.op
    def roots(x):
        def backward(dy):
            scratch = dy.copy()
            dx = scratch / np.sqrt(x)
            scratch[...] = 0
            view = dx[:]
            view *= 0.5
            return (dx,)

        return np.sqrt(x), backward

    assert_array_equal(gradient(lambda x: roots(x)[0], [4.0, -1.0])[0], [0.25, 0])


def test_a_backward_pass_that_needs_real_arrays_keeps_its_nan():
    @nnrnn.op
    def native(x):
        return np.sqrt(x), lambda dy: (np.frombuffer(memoryview(dy)) / (2 * np.sqrt(x)),)

    assert_array_equal(gradient(lambda x: native(x)[0], [4.0, -1.0])[0], [0.25, np.nan])


def test_every_derivative_ignores_the_branch_that_is_not_taken():
    def function(x):
        return np.where(x > 0, np.sqrt(x) * np.log(x), x**3).sum()

    def slope(x):
        return nnrnn.grad(function(x), [x], create_graph=True)[0]

    def curvature(x):
        return nnrnn.grad(slope(x).sum(), [x], create_graph=True)[0]

    x, ones = Tensor([-1.0, 0.0, 1.0], requires_grad=True), np.ones(3)
    assert_allclose(slope(x).data, [3, 0, 1])
    assert_allclose(curvature(x).data, [-6, 0, 0], atol=1e-15)
    assert_allclose(nnrnn.jvp(slope, (x,), (ones,))[1].data, [-6, 0, 0], atol=1e-15)
    assert_allclose(nnrnn.grad(curvature(x).sum(), [x])[0].data, [6, 6, -0.25])
    assert nnrnn.jvp(function, (x.data,), (ones,))[1] == 4


def test_a_gradient_that_happens_to_be_zero_still_has_its_derivative():
    x = Tensor([4.0, 9.0], requires_grad=True)
    loss = ((np.sqrt(x) - np.array([2.0, 3.0])) ** 2).sum()  # at its minimum
    (slope,) = nnrnn.grad(loss, [x], create_graph=True)
    assert_array_equal(slope.data, 0)
    assert_allclose(nnrnn.grad(slope.sum(), [x])[0].data, [1 / 8, 1 / 18])


def test_a_tangent_of_zero_gives_zero():
    _, tangent = nnrnn.jvp(np.sqrt, (np.array([0.0, 4.0]),), (np.array([0.0, 1.0]),))
    assert_array_equal(tangent, [0, 0.25])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("size", [0, 100, 8192, 8193, 12288, 50_001])
def test_the_sum_of_squares_reads_every_element_of_any_size(size, dtype):
    array = np.random.default_rng(0).normal(size=size).astype(dtype)
    array *= 1j if dtype is np.complex128 else 1
    np.testing.assert_allclose(sum_of_squares(array), (abs(array) ** 2).sum(), rtol=1e-5)
    for place in {0, size // 2, size - 1} if size else ():
        spoiled = array.copy()
        spoiled[place] = np.nan
        assert has_nan(spoiled)
