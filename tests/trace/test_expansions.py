"""The expansions are branch-free NumPy, so plain arrays can test them against the real calls."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from nnrnn.autograd.ops.registry import KEYWORDS
from nnrnn.trace.expansions import expansion_of

precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.tiny, 0.5, 1 - limits.eps, 1, 1 + limits.eps, 2, limits.max, np.inf, np.nan]
    return np.array([*sizes, *(-size for size in sizes)], dtype)


def everywhere(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    wide = 2 ** rng.uniform(limits.minexp, limits.maxexp - 1, 3000)
    near_overflow = np.log(float(limits.max)) + np.linspace(-1, 1, 21)
    sizes = [wide, rng.uniform(0, 3, 3000), rng.uniform(0, 30, 3000), near_overflow, np.arange(12)]
    return np.concatenate([edges(dtype), *sizes, *(-size for size in sizes)], dtype=dtype)


UNARY = """tan sinh cosh arcsin arccos arctan arcsinh arccosh arctanh exp2 log2 log10 cbrt fabs
    signbit isposinf isneginf"""


@precisions
@pytest.mark.parametrize("name", UNARY.split())
def test_an_elementary_function_is_right_to_a_few_roundings(name, dtype):
    function, x = getattr(np, name), everywhere(dtype)
    got, expected = expansion_of(function)(x), function(x)
    assert_allclose(got, expected, rtol=6 * np.finfo(dtype).eps, atol=0, strict=True)
    assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@precisions
@pytest.mark.parametrize("function", [np.arctan2, np.hypot, np.logaddexp])
def test_a_function_of_two_numbers_is_right_to_a_few_roundings(function, dtype):
    x, limits = everywhere(dtype), np.finfo(dtype)
    pairs = np.array(list(itertools.product(edges(dtype), repeat=2))).T
    a, b = np.concatenate([pairs, [x, np.random.default_rng(0).permutation(x)]], axis=1)
    atol = limits.eps if function is np.logaddexp else limits.tiny
    assert_allclose(expansion_of(function)(a, b), function(a, b), 6 * limits.eps, atol, strict=True)


@precisions
@pytest.mark.parametrize(
    "name",
    ["expit", "logit", "erf", "erfc", "gammaln", "digamma", "log_expit", "log_ndtr", "ndtri"],
)
def test_a_special_function_matches_scipy(name, dtype):
    function, x, limits = getattr(special, name), everywhere(dtype), np.finfo(dtype)
    got, expected = expansion_of(function)(x), function(x.astype(np.float64)).astype(dtype)
    tolerance = 30 * limits.eps * abs(expected) + 4 * limits.tiny
    if name in ("digamma", "gammaln"):  # near a root, terms of size 1 cancel
        tolerance += 10 * limits.eps
    if name == "digamma":  # near a pole SciPy loses digits, as it rounds pi * x
        tolerance += 30 * limits.eps * np.where(x < 0, 1 + expected**2, 0)
    if name in ("erfc", "log_ndtr"):  # SciPy's own error grows, as it rounds x * x
        tolerance *= 1 + np.clip(x, 0, 30) ** 2 / 30
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    close = np.isfinite(expected) & (abs(got - expected) <= tolerance)
    assert got.dtype == dtype
    assert x[~(same | close)].tolist() == []


def test_gammaln_keeps_its_relative_accuracy_at_its_roots():
    h = 2.0**-50
    got = expansion_of(special.gammaln)(np.array([1 + h, 2 + h]))
    assert_allclose(got, [-np.euler_gamma * h, (1 - np.euler_gamma) * h], rtol=1e-14)


def test_whole_powers_have_whole_logarithms():
    powers = np.arange(-20.0, 20)
    assert_array_equal(expansion_of(np.log10)(10**powers), powers)
    assert_array_equal(expansion_of(np.log2)(2**powers), powers)


@pytest.mark.parametrize("size", [0, 1, 5, 33, 70])
def test_cumprod_of_any_length(size):
    x = np.random.default_rng(0).uniform(0.5, 2, (2, size, 3))
    for options in [{"axis": 1}, {}, {"axis": -1, "dtype": np.float32}]:
        got = expansion_of(np.cumprod)(x, **options)
        assert_allclose(got, np.cumprod(x, **options), 30 * np.finfo(got.dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("batch", [(), (7,), (2, 3)])
@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_linear_algebra_matches_numpy(size, batch, dtype):
    rng = np.random.default_rng(0)
    real, imag = rng.normal(size=(2, *batch, size, size))
    a = (real + 1j * imag if dtype is np.complex128 else real).astype(dtype)
    a[..., 0, 0] *= size == 1  # so that it needs pivoting
    positive = a @ a.conj().mT + np.eye(size, dtype=dtype)
    calls = [(np.linalg.solve, a, np.ones(shape, dtype)) for shape in [size, (4, 1, 1, size, 2)]]
    calls += [(function, a) for function in (np.linalg.inv, np.linalg.det, np.linalg.slogdet)]
    calls += [(np.linalg.cholesky, np.tril(positive))]
    for function, *args in calls:
        got, expected = expansion_of(function)(*args), function(*args)
        tolerance = 1e3 * np.finfo(dtype).eps
        assert_allclose(got, expected, tolerance, tolerance, strict=True)
    assert type(expansion_of(np.linalg.slogdet)(a)) is type(np.linalg.slogdet(a))
    upper = expansion_of(np.linalg.cholesky)(np.triu(positive), upper=True)
    assert_allclose(upper, np.linalg.cholesky(positive, upper=True), tolerance, tolerance)


@precisions
@pytest.mark.parametrize(
    "matrix",
    [
        [[0]],
        [[1, 2], [2, 4]],
        [[3, 1], [21, 7]],
        [[0, 1], [0, 2]],
        [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        [[0.1, 0.2, 0.3], [0.4, 0.5, 0.7], [0.1, 0.2, 0.3]],
        [[1, 0, 2], [3, 0, 1], [1, 0, 1]],
        np.arange(16).reshape(4, 4) ** 2,
    ],
)
def test_a_singular_matrix_gives_nan_and_leaves_its_neighbour_alone(matrix, dtype):
    a = np.array([matrix, np.eye(len(matrix))], dtype)
    for y in (expansion_of(np.linalg.solve)(a, a), expansion_of(np.linalg.inv)(a)):
        assert np.isnan(y[0]).all()
        assert_array_equal(y[1], a[1])
    assert_array_equal(expansion_of(np.linalg.det)(a), [0, 1])
    assert_array_equal(expansion_of(np.linalg.slogdet)(a), [[0, 1], [-np.inf, 0]])


@pytest.mark.parametrize(
    "a",
    [
        1 / (1 + np.add.outer(np.arange(10), np.arange(10))),
        np.diag([1, 1e-200, 1e200]),
        np.array([[1, 1], [1e-20, 2e-20]]),
    ],
)
def test_a_badly_conditioned_matrix_is_still_solved(a):
    b = a.sum(axis=1)
    assert_allclose(a @ expansion_of(np.linalg.solve)(a, b), b, rtol=1e-14)


@precisions
@pytest.mark.parametrize("size", [4, 16, 40])
def test_a_kernel_with_little_jitter_is_not_singular(size, dtype):
    x = np.linspace(0, 1, size)
    jitter = 10 * size * np.finfo(dtype).eps
    a = (np.exp(-((x[:, None] - x) ** 2)) + jitter * np.eye(size)).astype(dtype)
    tolerance = 1e-5 if dtype is np.float32 else 0.05  # float32 is factorised in float64
    for function in np.linalg.inv, np.linalg.slogdet, np.linalg.cholesky:
        expected = np.array(function(a))
        error = abs(np.array(expansion_of(function)(a)) - expected)
        assert error.max() < tolerance * abs(expected).max()


def test_a_determinant_does_not_overflow_on_the_way():
    a = np.diag([1e200, -1e200, 1e-200, 1e-200])
    assert_allclose(expansion_of(np.linalg.det)(a), -1, rtol=1e-12)


def test_cholesky_of_a_matrix_that_is_not_positive_definite_is_nan():
    a = np.array([[[1.0, 2], [2, 1]], [[1, 1], [1, 1]], [[-1, 0], [0, 1]], [[4, 0], [0, 4]]])
    y = expansion_of(np.linalg.cholesky)(a)
    assert np.isnan(y[:3]).all()
    assert_array_equal(y[3], 2 * np.eye(2))


@pytest.mark.parametrize(
    ("function", "args", "keywords", "words"),
    [
        (np.tan, [np.ones(2, complex)], {}, "np.tan takes only real"),
        (special.erf, [np.ones(2)], {"where": False}, "scipy.special.erf .* where="),
        (np.linalg.det, [np.ones((2, 3))], {}, r"square .* \(2, 3\)"),
        (np.linalg.solve, [np.eye(2), np.ones(3)], {}, "np.linalg.solve"),
    ],
)
def test_a_refusal_names_the_call(function, args, keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        expansion_of(function)(*args, **keywords)


def test_a_call_with_a_node_has_an_expansion_only_for_its_keywords():
    assert expansion_of(np.sum) is expansion_of(np.sort) is expansion_of(special.gamma) is None
    assert KEYWORDS[np.sum](np.arange(3.0), where=[True, False, True], initial=5) == 7
