"""A compiled step computes in NumPy's dtypes, so it keeps the digits that NumPy keeps."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn

pytestmark = pytest.mark.slow
DATES = 2459000 + np.arange(3) / 100


@pytest.fixture(autouse=True, params=["wide", "narrow"])
def layout(request, use_layout):
    use_layout(request.param)


def on_both_engines(function, *xs):
    def step(row, state):
        return function(*row), state

    state = np.zeros(len(xs[0]), np.float32)
    return [nnrnn.scan(step, xs, state, compile=compiled)[0] for compiled in (False, True)]


def test_timestamps_and_dates_keep_their_digits_beside_float32():
    def results(t, x):
        return [
            (t - 1.7e9) * x,
            t * x - 1700000001,
            t / 60 % 60,
            (t % 100).astype(np.int16) + 1.7e9 - t,
            np.sin(t * 0.01),
            np.where(x > 0, t, 0.5) - 1.7e9,
            np.stack([t, x], -1)[:, 0] - 1.7e9,
            np.stack([t, t + 3], -1).mean(-1) - 1.7e9,
            np.stack([t, t + 3], -1) @ np.array([1, -1], np.float32),
            np.hypot(t, x) - 1.7e9,
            DATES - 2459000 * x[:, None],
            np.float64(2459000.01) - 2459000 * x,
            np.take_along_axis(DATES, t % 3, 0) - 2459000,
            np.interp(t, [1.7e9, 1.7e9 + 40], [0, 1]),
        ]

    t, x = 1_700_000_000 + np.array([[11, 21, 31]]), np.ones((1, 3), np.float32)
    for expected, got in zip(*on_both_engines(results, t, x), strict=True):
        assert_allclose(got, expected, 1e-6, 1e-7, strict=True)


def test_integers_of_any_two_types_compare_exactly():
    comparisons = np.less, np.less_equal, np.greater, np.equal, np.not_equal

    def results(a, b):
        pairs = (a, b), (b, a), (a, 2**63), (b, -1), (-(2**70), a), (a, np.uint64(2**60 + 1))
        return [compare(*pair) for pair in pairs for compare in comparisons]

    pairs = itertools.product([-1, 0, 2**60, 2**63 - 1], [0, 2**60, 2**60 + 1, 2**63, 2**64 - 1])
    a, b = zip(*pairs, strict=True)
    expected, got = on_both_engines(results, np.array([a]), np.array([b], np.uint64))
    assert_array_equal(got, expected)
