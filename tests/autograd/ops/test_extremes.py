"""Every op and loss at zero, the infinities and the ends of the float range.

Slopes at finite points come from differences in 700-digit arithmetic. Limits are worked out here.
"""

import functools
import re
from math import e, inf, log, nan, pi, sqrt

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nnrnn
from nnrnn import Tensor
from nnrnn.autograd import OPS

precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])
engines = pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tape", "compiled"]
)

# What the cases below may call. Each gets an `x` of one row, and reduces along that row.
NAMES = {**vars(special), **vars(np), **vars(np.linalg), **vars(nnrnn), "np": np}
for _name in "sum mean max min prod var std cumsum cumprod norm logsumexp".split():  # noqa: SIM905
    NAMES[_name] = functools.partial(NAMES[_name], axis=-1)
NAMES["one_label"] = lambda x: nnrnn.ctc_loss(x, [[1]], lengths=[2], label_lengths=[1])
NAMES["matrix"] = lambda x: x.reshape(len(x), int(sqrt(x.shape[1])), -1)
NAMES["on_diagonal"] = lambda x: np.where(np.eye(x.shape[1], dtype=bool), x[:, None], 0)


@np.errstate(all="ignore")
def differentiate(sources, points, compiled):
    """For each function and point: the value, and the gradient of its sum.

    All of them share one step, as compiling takes far longer than running.
    """
    columns = {"a": "x[:, 0]", "b": "x[:, 1]", "c": "x[:, 2]"}
    sources = [re.sub(r"\b[abc]\b", lambda name: columns[name[0]], source) for source in sources]
    functions = [eval(f"lambda x: {source}", {**NAMES}) for source in sources]
    leaves = [Tensor(point[None], requires_grad=True) for point in points]

    def step(xs, state):
        return [function(x) for function, x in zip(functions, xs, strict=True)], state

    if compiled:
        xs = tuple(x[:, None] for x in leaves)
        ys, _ = nnrnn.scan(step, xs, np.zeros(1, bool), compile=True)
        ys = [y[:, 0] for y in ys]
    else:
        ys, _ = step(leaves, None)
    sum(y.sum() for y in ys).backward()
    return [(y.data[0] if y.ndim else y.data, x.grad[0]) for y, x in zip(ys, leaves, strict=True)]


# name: its definition for mpmath, and its slopes at -inf, 0 and inf (None outside its domain)
UNARY = {
    "negative": ("-x", -1, -1, -1),
    "square": ("x**2", -inf, 0, inf),
    "reciprocal": ("1 / x", 0, -inf, 0),
    "sqrt": ("sqrt(x)", None, inf, 0),
    "cbrt": ("sign(x) * cbrt(abs(x))", 0, inf, 0),
    "exp": ("exp(x)", 0, 1, inf),
    "exp2": ("2**x", 0, log(2), inf),
    "expm1": ("exp(x) - 1", 0, 1, inf),
    "log": ("log(x)", None, inf, 0),
    "log2": ("log(x, 2)", None, inf, 0),
    "log10": ("log(x, 10)", None, inf, 0),
    "log1p": ("log(1 + x)", None, 1, 0),
    "sin": ("sin(x)", None, 1, None),
    "cos": ("cos(x)", None, 0, None),
    "tan": ("tan(x)", None, 1, None),
    "arcsin": ("asin(x)", None, 1, None),
    "arccos": ("acos(x)", None, -1, None),
    "arctan": ("atan(x)", 0, 1, 0),
    "sinh": ("sinh(x)", inf, 1, inf),
    "cosh": ("cosh(x)", -inf, 0, inf),
    "tanh": ("tanh(x)", 0, 1, 0),
    "arcsinh": ("asinh(x)", 0, 1, 0),
    "arccosh": ("acosh(x)", None, None, 0),
    "arctanh": ("atanh(x)", None, 1, None),
    "sigmoid": ("1 / (1 + exp(-x))", 0, 0.25, 0),
    "softplus": ("log(1 + exp(x))", 0, 0.5, 1),
    "relu": ("max(x, 0)", 0, 0, 1),
    "abs": ("abs(x)", -1, 0, 1),
    "logit": ("log(x / (1 - x))", None, inf, None),
    "erf": ("erf(min(max(x, -99), 99))", 0, 2 / sqrt(pi), 0),
    "erfc": ("1 - erf(min(max(x, -99), 99))", 0, -2 / sqrt(pi), 0),
    "gammaln": ("loggamma(x)", None, -inf, inf),
    "digamma": ("digamma(x)", None, inf, 0),
}


@functools.cache
def true_slope(definition, x):
    """NaN outside the real domain."""
    mp = pytest.importorskip("mpmath")
    with mp.workdps(700 if abs(np.log(abs(x))) > 10 else 250):
        x = mp.mpf(x)
        h = min(abs(x), 1) * mp.mpf(10) ** -30
        up, down = (eval(definition, {**vars(mp), "x": at}) for at in (x + h, x - h))
        return nan if mp.im(up) or mp.im(down) else float(mp.re(up - down) / (2 * h))


def slopes_of(name, dtype):
    """Points in the domain of a function, and its slopes there."""
    definition, *limits = UNARY[name]
    info = np.finfo(dtype)
    sizes = [info.tiny, info.tiny**0.45, 1 - info.eps, 1 + info.eps, 20.5, 40.5, log(info.max)]
    sizes += [info.max**0.45, info.max**0.55, info.max]
    points = np.array([*sizes, *(-size for size in sizes if "gamma" not in name)], dtype)
    cases = [(x, true_slope(definition, float(x))) for x in points]
    cases += [pair for pair in zip([-inf, 0, inf], limits, strict=True) if pair[1] is not None]
    with np.errstate(over="ignore"):
        return np.array([case for case in cases if not np.isnan(case[1])], dtype).T


@precisions
@engines
def test_the_slope_of_each_function_of_one_number(dtype, compiled):
    info = np.finfo(dtype)
    points, slopes = zip(*(slopes_of(name, dtype) for name in UNARY), strict=True)
    results = differentiate([f"{name}(x)" for name in UNARY], points, compiled)
    for name, x, expected, (y, slope) in zip(UNARY, points, slopes, results, strict=True):
        # These two get their slope from their result, so it is as exact as that is near 1.
        atol = 2 * info.eps if name in ("tanh", "sigmoid") else info.tiny
        rtol = (1e3 if "erf" in name else 30) * info.eps  # exp magnifies the rounding of x * x
        assert_allclose(slope, expected, rtol, atol, err_msg=f"the slope of {name} at {x}")
        with np.errstate(all="ignore"):
            if name != "gammaln":  # SciPy's is not accurate near its root at 1
                assert_allclose(y, NAMES[name](x), rtol, info.tiny, err_msg=f"{name} at {x}")


@precisions
@engines
def test_a_nan_shows_where_it_is_read_and_nowhere_else(dtype, compiled):
    inside = [1.5 if name == "arccosh" else 0.5 for name in UNARY]
    points = [np.array([x, nan, nan, inf, -inf, 0], dtype) for x in inside]
    results = differentiate([f"{name}(x)[:, :2]" for name in UNARY], points, compiled)
    for name, (y, gradient) in zip(UNARY, results, strict=True):
        assert np.isnan(y[1]) and np.isfinite(gradient[0]), name
        assert_array_equal(gradient[2:], 0, name)


# Each case is a function, a point, the value and the gradient of its sum. The point is `x`, and its
# first elements are `a`, `b` and `c`. `big` and `tiny` are the largest and smallest normal numbers.
# The squares of `huge` and `1 / huge` are out of range.
CASES = """
add(a, b) | inf, 1 | inf | 1, 1
subtract(a, b) | -big, big | -inf | 1, -1
multiply(a, b) | big, tiny | big * tiny | tiny, big
multiply(a, b) | inf, 2 | inf | 2, inf
divide(a, b) | huge, huge | 1 | 1 / huge, -1 / huge
divide(a, b) | 1 / huge, 1 / huge | 1 | huge, -huge
divide(a, b) | 1, inf | 0 | 0, 0
divide(a, b) | 1, 0 | inf | inf, -inf
power(a, b) | 0, 0 | 1 | 0, 0
power(a, b) | 0, 1 | 0 | 1, 0
power(a, b) | 0, 2 | 0 | 0, 0
power(a, b) | 0, 0.5 | 0 | inf, 0
power(a, b) | 0, -1 | inf | -inf, -inf
power(a, b) | inf, -1 | 0 | 0, 0
power(a, b) | 2, -inf | 0 | 0, 0
power(a, b) | tiny, 0 | 1 | 0, log(tiny)
x**0 + x**1 | 0, inf, -big | 1, inf, -big | 1, 1, 1
np.uint8(200) ** x | 1, | 200, | 200 * log(200),
remainder(a, b) | 3, inf | 3 | 1, 0
remainder(a, b) | -tiny, 2 | 2 | 1, 1
fmod(a, b) | -3, inf | -3 | 1, 0
copysign(x, -0.0) | inf, 0, -tiny | -inf, 0, -tiny | -1, 0, 1
floor(x) + sign(x) + x // 2 | 0, -tiny | 0, -3 | 0, 0
maximum(a, b) | -inf, -inf | -inf | 0.5, 0.5
minimum(a, b) | inf, big | big | 0, 1
clip(x, -1, 1) | -inf, 0, inf | -1, 0, 1 | 0, 1, 0
nan_to_num(x, posinf=1) | nan, inf, 2 | 0, 1, 2 | 0, 0, 1
where(x > 0, sqrt(x), x) | -1, 0, 4 | -1, 0, 2 | 1, 1, 0.25
where(x > 0, x * log(x), 0) | 0, 1 | 0, 0 | 0, 1
where(x < 1, exp(x), x) | 0, big | 1, big | 1, 1
select([abs(x) < 1], [arcsin(x)], x) | 0, 1, inf | 0, 1, inf | 1, 1, 1
sqrt(x)[:, 0] | 4, 0 | 2 | 0.25, 0
logaddexp(a, b) | big, big | big | 0.5, 0.5
logaddexp(a, b) | big, -big | big | 1, 0
logaddexp(a, b) | -inf, 1 | 1 | 0, 1
logaddexp(a, b) | inf, 1 | inf | 1, 0
logaddexp(a, b) | -inf, -inf | -inf | 0, 0
logaddexp(logaddexp(a, b), c) | -inf, -inf, 2 | 2 | 0, 0, 1
logsumexp(x) | big, big, -big | big | 0.5, 0.5, 0
logsumexp(x) | inf, big, -inf | inf | 1, 0, 0
logsumexp(x) | -inf, -inf | -inf | 0, 0
logsumexp(stack([logsumexp(x[:, :2]), c], 1)) | -inf, -inf, 2 | 2 | 0, 0, 1
softmax(x)[:, 0] | big, big, -inf | 0.5 | 0.25, -0.25, 0
softmax(x)[:, 0] | inf, big | 1 | 0, 0
softmax(matrix(x))[:, 0, 0] | 0, 0, -inf, -inf | 0.5 | 0.25, -0.25, 0, 0
log_softmax(x)[:, 0] | -big, -big, -inf | -log(2) | 0.5, -0.5, 0
log_softmax(x)[:, 0] | 0, big | -big | 1, -1
ndtri(x) | 0, 0.5, 1 | -inf, 0, inf | inf, (2 * pi) ** 0.5, inf
log_expit(x) | -inf, -big, 40, inf | -inf, -big, -(e**-40), 0 | 1, 1, e**-40, 0
log_ndtr(x) | -inf, -huge, big, inf | -inf, -inf, 0, 0 | inf, huge, 0, 0
xlogy(a, b) | 0, 0 | 0 | 0, 0
xlogy(a, b) | 0, 2 | 0 | log(2), 0
xlogy(a, b) | 2, 0 | -inf | -inf, inf
interp(a, [0, 1], [2, 5]).astype(x.dtype) | -inf, | 2 | 0,
interp(x, [0, 1, 1], [2, 5, 7]).astype(x.dtype) | 0, 1, nan, inf | 2, 7, nan, 7 | 3, 0, 0, 0
nanmean(x, -1) + nansum(x, -1) | 1, nan, 3 | 6 | 1.5, 0, 1.5
hypot(a, b) | 0, 0 | 0 | 0, 0
hypot(a, b) | 3 * huge, -4 * huge | 5 * huge | 0.6, -0.8
hypot(a, b) | 3 * tiny, 4 * tiny | 5 * tiny | 0.6, 0.8
hypot(a, b) | -inf, big | inf | -1, 0
abs(a + 1j * b) | 3 * huge, -4 * huge | 5 * huge | 0.6, -0.8
abs(a + 1j * b) | 3 / huge, 4 / huge | 5 / huge | 0.6, 0.8
abs(a + 1j * b) + angle(a + 1j * b) | 0, 0 | 0 | 0, 0
arctan2(a, b) | huge, huge | pi / 4 | 0.5 / huge, -0.5 / huge
arctan2(a, b) | 1 / huge, 0 | pi / 2 | 0, -huge
arctan2(a, b) | 1, -inf | pi | 0, 0
norm(x) | 0, 0 | 0 | 0, 0
norm(x) | 3 * huge, -4 * huge | 5 * huge | 0.6, -0.8
norm(x) | 3 * tiny, 4 * tiny | 5 * tiny | 0.6, 0.8
norm(x) | -inf, big | inf | -1, 0
norm(x, 3) | 0, 0 | 0 | 0, 0
norm(x, 3) | huge, -huge, 0 | 2 ** (1 / 3) * huge | 2 ** (-2 / 3), -(2 ** (-2 / 3)), 0
norm(x, 3) | tiny, 0 | tiny | 1, 0
norm(x, 1) + norm(x, inf) | 0, -huge | 2 * huge | 0, -2
std(x) | 1, 1, 1 | 0 | 0, 0, 0
std(x) | 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1 | 0 | 0, 0, 0, 0, 0, 0, 0
std(x) | big, big, big, big | 0 | 0, 0, 0, 0
std(x) | huge, 3 * huge | huge | -0.5, 0.5
std(x) | 1 / huge, 3 / huge | 1 / huge | -0.5, 0.5
var(x) | big, big | 0 | 0, 0
var(x) | -(big**0.5) * 0.9, big**0.5 * 0.9 | 0.81 * big | -(big**0.5) * 0.9, big**0.5 * 0.9
var(x, where=isfinite(x)) | 1, nan, 3, inf | 1 | -1, 0, 1, 0
sum(x) + cumsum(x)[:, 0] | inf, 0 | inf | 2, 1
mean(x) | -inf, big | -inf | 0.5, 0.5
max(x) | inf, inf, big | inf | 0.5, 0.5, 0
min(x) | -inf, 0 | -inf | 1, 0
prod(x) | 2, 0, 3 | 0 | 0, 6, 0
prod(x) | 0, 0, 3 | 0 | 0, 0, 0
prod(x) | huge, 1 / huge, 3 | 3 | 3 / huge, 3 * huge, 1
prod(x) | 2, inf | inf | inf, 2
cumprod(x) | 2, 0, 3, 0 | 2, 0, 0, 0 | 1, 8, 0, 0
cumprod(x)[:, 1] | 2, 3, inf | 6 | 3, 2, 0
layer_norm(matrix(x), eps=1)[:, 0, 0] | 0, 0, inf, nan | 0 | 0.5, -0.5, 0, 0
layer_norm(x)[:, 0] | big, big | 0 | 0.5 / 1e-5**0.5, -0.5 / 1e-5**0.5
layer_norm(x, eps=1)[:, 0] | np.full(7, 1e20) | 0 | np.eye(7)[0] - 1 / 7
(layer_norm(x) > 0.5) * x | -big, big, big | 0, big, big | 0, 1, 1
layer_norm(x)[:, 0] | huge, 0, -huge | 1.5**0.5 | np.array([1, -2, 1]) / 24**0.5 / huge
matmul(matrix(x[:, :4]), x[:, 4:, None])[:, 0, 0] | 1, 2, nan, inf, 3, 4 | 11 | 3, 4, 0, 0, 1, 2
inv(matrix(x)) | big**0.4, | [[big**-0.4]] | -(big**-0.8),
solve(on_diagonal(x), np.ones(2, x.dtype)) | 2**60, 2**-60 | 2**-60, 2**60 | -2**-120, -2**120
det(matrix(x)) | 1, 2, 2, 4 | 0 | 4, -2, -2, 1
det(on_diagonal(x)) | 1 / huge, 1 / huge | 0 | 1 / huge, 1 / huge
det(on_diagonal(x)) | 0, 1, 2, 3, 4 | 0 | 24, 0, 0, 0, 0
det(on_diagonal(x)) | 1 / huge, 1 / huge, 1, 1, 1 | 0 | 1 / huge, 1 / huge, 0, 0, 0
slogdet(on_diagonal(x)).logabsdet | huge, -huge | 2 * log(huge) | 1 / huge, -1 / huge
slogdet(x[..., None, None]).logabsdet[:, 0] | 2, 0 | log(2) | 0.5, 0
cholesky(on_diagonal(x))[:, 1, 1] | huge, 1 / huge | huge**-0.5 | 0, huge**0.5 / 2
take_along_axis(x, np.array([[1, 1]]), 1) | nan, -inf | -inf, -inf | 0, 2
""".strip().splitlines()

TAPE_CASES = """
eigh(on_diagonal(x))[0] | 0, 0, huge | 0, 0, huge | 1, 1, 1
sort(x)[:, 0] | inf, nan, -inf | -inf | 0, 0, 1
diag(x[0])[None, 1] | -inf, 1 | 0, 1 | 0, 1
one_label(matrix(x)) | big, big, -big, -big | log(4 / 3) | 1 / 6, -1 / 6, 1 / 6, -1 / 6
one_label(matrix(x)) | 0, -inf, 0, 0 | log(2) | 0, 0, 0.5, -0.5
one_label(matrix(x)) | 0, inf, big, -big | 0 | 0, 0, 0, 0
mse_loss(x, np.zeros_like(x)) | 0, big**0.49 | big**0.98 / 2 | 0, big**0.49
mse_loss(x, np.zeros_like(x)) | inf, tiny | inf | inf, tiny
mse_loss(x, np.zeros_like(x), lengths=[1]) | 1, inf | 1 | 2, 0
cross_entropy(x, [0]) | big, big, -big, -inf | log(2) | -0.5, 0.5, 0, 0
cross_entropy(x, [0]) | 0, big | big | -1, 1
cross_entropy(x, [0]) | -inf, 0 | inf | -1, 1
cross_entropy(x, [0]) | inf, 0 | 0 | 0, 0
cross_entropy(x, np.float32([[0.5, 0.5, 0]])) | big, big, -inf | log(2) | 0, 0, 0
cross_entropy(x, np.float32([[1, 0]])) | inf, 0 | 0 | 0, 0
cross_entropy(x, [0], weight=[2, 1]) | 0, -inf | 0 | 0, 0
binary_cross_entropy(x[0], [1, 0, 1, 0]) | big, -big, 0, 0 | log(2) / 2 | 0, 0, -1 / 8, 1 / 8
binary_cross_entropy(x[0], [1, 0]) | inf, -inf | 0 | 0, 0
binary_cross_entropy(x[0], [0]) | inf, | inf | 1,
binary_cross_entropy(x[0], [1]) | 40, | e**-40 | -(e**-40),
binary_cross_entropy(x[0], [0, 1]) | big, -big | big | 0.5, -0.5
""".strip().splitlines()


def check(cases, dtype, compiled):
    info = np.finfo(dtype)
    big, tiny = float(info.max), float(info.tiny)
    numbers = {"big": big, "tiny": tiny, "huge": 2.0 ** (info.maxexp * 3 // 4), "np": np}
    numbers |= {"e": e, "inf": inf, "nan": nan, "pi": pi, "log": log}
    sources, *others = zip(*(case.split("|") for case in cases), strict=True)
    points, *expected = ([np.array(eval(text, numbers), dtype) for text in part] for part in others)
    results = differentiate(sources, points, compiled)
    for case, found, *wanted in zip(cases, results, *expected, strict=True):
        for got, want in zip(found, wanted, strict=True):
            assert_allclose(got, want, 300 * info.eps, tiny / 1e3, err_msg=case, strict=True)


@precisions
@pytest.mark.parametrize("case", CASES + TAPE_CASES)
def test_a_value_and_its_gradient_on_the_tape(case, dtype):
    check([case], dtype, compiled=False)


@pytest.mark.slow
@precisions
@pytest.mark.parametrize("start", range(0, len(CASES), 20))
def test_the_values_and_gradients_in_a_compiled_step(start, dtype):
    check(CASES[start : start + 20], dtype, compiled=True)


def test_every_op_that_does_arithmetic_is_here():
    moves = "reshape transpose swapaxes flip broadcast_to getitem unmask split concatenate"
    here = {*UNARY, *re.findall(r"\w+", " ".join(CASES + TAPE_CASES)), "euclidean_norm"}
    assert set(OPS) - here == set(moves.split())
