"""Every supported call in a compiled step, against NumPy's values and the tape's gradients.

Many calls share one step, as compiling takes far longer than running.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Tensor, data_of
from tests.autograd.calls import (
    ACROSS_ROWS,
    BY_ROW,
    arguments,
    each,
    flattened,
    function_of,
    scalar_loss,
)

ARGUMENTS = arguments()


def groups(sources, size):
    return [sources[i : i + size] for i in range(0, len(sources), size)]


def results_of(calls, values):
    return flattened([function(*(values[name] for name in names)) for names, function in calls])


def in_rows(calls, values):
    xs = {name: value[:, None] for name, value in values.items()}
    ys, _ = nnrnn.scan(lambda x, h: (results_of(calls, x), h), xs, np.zeros(2), compile=True)
    return [y[:, 0] for y in ys]


def in_weights(calls, values):
    def step(flag, h, **weights):
        results = results_of(calls, weights)
        return [np.where(flag.reshape(-1, *[1] * y.ndim), y, y) for y in results], h

    ys, _ = nnrnn.scan(step, np.ones((2, 1), bool), np.zeros(2), weights=values, compile=True)
    return [y[0, 0] for y in ys]


def in_both(calls, values):
    """`y`, `p` and `s` are weights, which every row shares."""
    weights = {name: value for name, value in values.items() if name in "yps"}
    xs = {name: value[:, None] for name, value in values.items() if name not in weights}

    def step(row, h, **weights):
        return results_of(calls, row | weights), h

    ys, _ = nnrnn.scan(step, xs, np.zeros(2), weights=weights, compile=True)
    return [y[:, 0] for y in ys]


def check(sources, run):
    calls = [function_of(source) for source in sources]
    used = {name: ARGUMENTS[name] for names, _ in calls for name in names}
    gradients = []
    for engine in (run, results_of):
        leaves = {name: Tensor(a, requires_grad=a.dtype.kind in "fc") for name, a in used.items()}
        results = iter(ys := engine(calls, leaves))
        for source, call in zip(sources, calls, strict=True):
            for expected in results_of([call], used):
                got = data_of(next(results))
                assert_allclose(got, expected, 1e-11, 1e-13, err_msg=source, strict=True)
        if getattr(loss := scalar_loss(ys), "requires_grad", False):
            loss.backward()
        gradients.append({name: 0 if t.grad is None else t.grad for name, t in leaves.items()})
    for name in used:
        assert_allclose(gradients[0][name], gradients[1][name], 1e-9, 1e-11, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("sources", groups(BY_ROW, 10), ids=lambda sources: sources[0])
def test_calls_on_the_values_of_each_row(sources):
    check(sources, in_rows)


@pytest.mark.parametrize("sources", groups(ACROSS_ROWS, 20), ids=lambda sources: sources[0])
def test_calls_on_weights(sources):
    check(sources, in_weights)


MIXED = [
    *each("np.$(x, y[0]), np.$(y[0, 0], x)", "hypot arctan2 logaddexp remainder copysign fmax"),
    "np.linalg.solve(s[0], x), np.linalg.solve(a, y[0]), np.linalg.solve(a, y[0, :, 0])",
    "np.linalg.slogdet(a + s[0]), np.linalg.cholesky(s[0]) @ x, np.linalg.det(s[0]) * x",
    "y[0].T[k], np.take(y[0, 0], k), np.take(y[0], k, 1).swapaxes(0, 1), y[0, 0][x.argmax(-1)]",
    "np.take_along_axis(y[:1], k, -1), np.take(y[0, 0], i + 9, mode='wrap')",
    "np.cross(a, s[0]), np.inner(x, y[0]), np.vecdot(y[0], z), np.einsum('bij,kj->bik', x, y[0])",
    "np.select([x > 0, y[0] > 0], [y[0], x], p[0]), np.clip(y[0], x, p[0] + x), p[0] ** x",
    "special.gammaln(p[0]) * x, np.prod(y[0], -1) * x[..., 0], np.std(y) * x, np.sort(y[0]) * x",
    "x.sum(-1, where=y[0] > 0, initial=1), np.var(x, -1, mean=y[0, :, :1]), np.exp(1j * y[0]) * z",
    "np.interp(5 * u, p[0, 0].cumsum(), y[0, 0]), np.polyval(y[0, 0], x), special.xlogy(y[0], u)",
    "np.average(x, -1, p[0, 0]), np.gradient(x, p[0, 0].cumsum(), axis=-1)",
]


@pytest.mark.slow
@pytest.mark.parametrize("sources", groups(MIXED, 7), ids=lambda sources: sources[0])
def test_calls_on_rows_and_weights_together(sources):
    check(sources, in_both)


def test_a_norm_in_double_precision_inside_a_step_in_single_precision():
    def step(x, h):
        return (np.std(x > 0, axis=-1), np.hypot(x.astype(np.float64), 0)), h

    x = np.array([[[0, 0]], [[3, -4]]], np.float32)
    (spread, size), _ = nnrnn.scan(step, x, np.zeros(2, np.float32), compile=True)
    assert_allclose(data_of(spread), [[0], [0.5]], rtol=1e-6)
    assert_array_equal(data_of(size), abs(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_matrix_gives_nan_and_spoils_nothing_that_does_not_read_it(dtype):
    singular = np.arange(1, 10).reshape(3, 3)
    a = np.array([np.diag([1, 2, 4]), singular, singular / 8, 0 * singular], dtype)
    a = Tensor(a[:, None], requires_grad=True)

    def step(a, h):
        solved, factor = np.linalg.solve(a, np.ones(3, dtype)), np.linalg.cholesky(a)
        return (solved, factor, np.linalg.det(a), *np.linalg.slogdet(a)), h

    (solved, factor, *determinants), _ = nnrnn.scan(step, a, np.zeros(4, dtype), compile=True)
    assert np.isnan(solved.data[1:]).all() and np.isnan(factor.data[1:]).all()
    assert_array_equal([d.data[1:, 0] for d in determinants], np.outer([0, 0, -np.inf], [1, 1, 1]))
    (solved[0].sum() + factor[0, 0, 0, 0] + determinants[2][0].sum()).backward()
    assert_allclose(np.diag(a.grad[0, 0]), [0.5, 0.25, 0.1875], rtol=1e-6)
    assert_array_equal(a.grad[1:], 0)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("np.sort(x)", "np.sort"),
        ("np.linalg.eigh(s)", "np.linalg.eigh"),
        ("np.linalg.eigvalsh(s)", "np.linalg.eigvalsh"),
        ("np.fft.rfft(x)", "np.fft.rfft"),
        ("np.fft.irfft(z)", "np.fft.irfft"),
        ("np.linalg.norm(a, 2, (1, 2))", "np.linalg.norm"),
        ("special.erf(z)", "scipy.special.erf"),
        ("special.j0(x)", "scipy.special.j0"),
        ("np.logaddexp.accumulate(x, -1)", "np.logaddexp.accumulate"),
        ("np.pad(x, [(0,), (1,), (1,)], 'mean')", "np.pad"),
        ("np.exp(x, dtype=float)", "np.exp.*dtype"),
    ],
)
def test_anything_else_is_refused_under_the_name_that_was_written(source, words):
    names, _ = call = function_of(source)
    values = {name: Tensor(ARGUMENTS[name], requires_grad=True) for name in names}
    with pytest.raises((nnrnn.CompileError, TypeError), match=words):
        in_rows([call], values)
