"""A loop and the NumPy calls around it run as one native call, and give what NumPy gives."""

import gc

import numpy as np
import pytest

import nnrnn
from nnrnn import jit, value_and_grad
from nnrnn.compiler import Chain
from nnrnn.jitted import native, program
from tests.jitted.test_jit import assert_same, forecast_error, smooth

AROUND = [
    lambda a, b: a * b - b / 3,
    lambda a, b: np.exp(-a * a) + np.log1p(b * b),
    lambda a, b: abs(a - b) + np.maximum(a, 0.1),
    lambda a, b: np.where(a > b, a, 2 * b),
    lambda a, b: a - b.mean() + (b * b).sum() / b.size,
    lambda a, b: a[::-1] * b[0] + b[-1, -1],
    lambda a, b: (a.T + b.T[:, :1]).T,
    lambda a, b: np.concatenate([a[:, 1:], b[:, :1]], axis=1).reshape(-1).reshape(a.shape),
    lambda a, b: (a[:, :2] @ b[:, :2].T) @ b / b.size,
    lambda a, b: (1 + a * a) ** nnrnn.sigmoid(b[0, 0]) / 4,
    lambda a, b: a * np.linspace(0, 1, a.size, dtype=a.dtype).reshape(a.shape),
    lambda a, b: np.stack([a, b]).sum(axis=0) + np.sort(b)[:, :1] + b[:, :0].sum(),
]


def looped(a, b, lengths=None):
    rate = nnrnn.sigmoid(b[0, 0])
    return nnrnn.scan(smooth, a, b[:, -1], weights={"rate": rate}, lengths=lengths)[0] / 4


@pytest.fixture
def calls(monkeypatch):
    """The functions that the last program calls."""
    found, needed = [], program._Writer._needed

    def noting(*args):
        result = needed(*args)
        found[:] = [getattr(call.function, "__func__", call.function) for call in result[0]]
        return result

    monkeypatch.setattr(program._Writer, "_needed", noting)
    return found


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 6))]
)
def test_random_calls_around_a_loop_agree_for_any_size_dtype_and_strides(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = [(3, 5), (2, 768), (1, 1031), (4, 2500)][seed % 4], "ddf"[seed % 3]
    pieces = [*rng.choice(AROUND, 2), looped, *rng.choice(AROUND, 2)]
    sources = [rng.integers(0, 2 + i) for i in range(len(pieces))]

    def loss(point):
        values = list(point)
        for piece, source in zip(pieces, sources, strict=True):
            values.append(piece(values[-1], values[source]))
        return (values[-1] * values[-1]).mean() + values[-2].mean()

    fast = jit(value_and_grad(loss))
    for arrange in np.copy, np.asfortranarray, lambda a: a[:, ::-1], np.copy:
        point = tuple(arrange(a) for a in rng.uniform(-1, 1, (2, *shape)).astype(dtype))
        assert_same(fast(point), value_and_grad(loss)(point), 1e-9 if dtype == "d" else 2e-3)
        gc.collect()


def test_a_likelihood_and_its_gradient_are_one_native_call(calls):
    xs = np.random.default_rng(0).normal(size=(1, 50))
    got = jit(value_and_grad(forecast_error))(np.ones(2), xs)
    assert_same(got, value_and_grad(forecast_error)(np.ones(2), xs))
    assert {function.__name__ for function in calls} == {"empty", "run", "same"}
    assert calls.count(Chain.run) == 1


def test_a_step_that_indexes_its_weights_is_one_native_call_too(calls):
    def loss(w, xs):
        step = lambda x, h, w: (h, w[0] * np.tanh(h) + w[[1, 1, 2]].sum() * x)  # noqa: E731
        return (nnrnn.scan(step, xs, np.zeros(1), weights={"w": w})[0] ** 2).sum()

    arguments = np.array([0.5, 0.2, 0.1]), np.random.default_rng(0).normal(size=(1, 50))
    assert_same(jit(value_and_grad(loss))(*arguments), value_and_grad(loss)(*arguments))
    assert {function.__name__ for function in calls} == {"empty", "run", "same"}


def test_a_masked_loop_leaves_zeros_where_an_earlier_call_left_numbers(use_layout, calls):
    use_layout("wide")
    point = tuple(np.random.default_rng(0).normal(size=(2, 3, 6)))
    function = value_and_grad(lambda point, lengths: np.cos(looped(*point, lengths)).sum())
    fast = jit(function)
    for lengths in [6, 6, 6], [1, 0, 4]:
        assert_same(fast(point, np.array(lengths)), function(point, np.array(lengths)))
    assert Chain.run in calls


def test_a_product_outside_the_loop_is_rounded_as_in_numpy():
    def function(a, b):
        return nnrnn.scan(lambda x, h: (x, h), np.sqrt(a * a - b * b), np.zeros(2))[0]

    a = np.random.default_rng(0).normal(size=(2, 20))
    assert not jit(function)(a, a.copy()).any()


def test_a_fixed_table_of_equal_numbers_is_read_whole():
    def function(ids):
        step = lambda i, h, table: (np.exp(table)[i], h)  # noqa: E731
        return nnrnn.scan(step, ids, np.zeros(1), weights={"table": np.ones(5000)})[0]

    np.testing.assert_allclose(jit(function)(np.array([[0, 4999, 2500]])), np.e)


def test_a_long_row_of_loops_is_cut_into_chains_that_free_their_memory(calls, monkeypatch):
    def function(a):
        for _ in range(6):
            a = looped(np.tanh(a), a)
        return a.sum()

    monkeypatch.setattr(native, "_MOST_ELEMENTS", 40)
    a = np.random.default_rng(0).normal(size=(2, 9))
    assert_same(jit(value_and_grad(function))(a), value_and_grad(function)(a))
    assert calls.count(Chain.run) > 3


def test_an_inner_loop_reads_a_weight_that_only_it_still_needs():
    def outer(x, h, matrix):
        step = lambda _, h, matrix: (h, np.tanh(h @ matrix))  # noqa: E731
        h = nnrnn.scan(step, None, h + x, steps=2, weights={"matrix": matrix})[1]
        return h, h

    def function(matrix, xs):
        weights = {"matrix": (matrix / 9).T}
        small = lambda x, h, matrix: (h, h * matrix[0, 0] + x)  # noqa: E731
        first = nnrnn.scan(small, xs[..., 0], np.zeros(2), weights=weights)[0]
        return first, nnrnn.scan(outer, xs, np.zeros((2, 200)), weights=weights)[0]

    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(200, 200)), rng.normal(size=(2, 30, 200))
    assert_same(jit(function)(*arguments), function(*arguments))


def test_what_depends_on_types_and_on_memory_is_as_in_numpy():
    def function(a, number):
        y = looped(a, a)
        return (y.T * 2).ravel("K"), y * nnrnn.array([number**0.5, 1, 1]), a.astype(float)

    fast, a = jit(function), np.random.default_rng(0).normal(size=(2, 3))
    for number in 4.0, -4.0:
        assert_same(got := fast(a, number), function(a, number))
        assert not np.shares_memory(got[2], a)


def test_a_new_thread_count_is_followed(monkeypatch):
    xs, fast = np.random.default_rng(0).normal(size=(32, 4000)), jit(forecast_error)
    woken = []
    monkeypatch.setattr(nnrnn.compiler.run.chain, "wake", lambda n: woken.append(n) or 0)
    for count in 3, 1:
        monkeypatch.setenv("NNRNN_THREADS", str(count))
        woken.clear()
        assert_same(fast(np.ones(2), xs), forecast_error(np.ones(2), xs))
        assert woken == list(range(count - 1))
