"""Steps for one sequence, against the same steps vectorised by hand, or run in a Python loop."""

import math

import numpy as np
import pytest

import nnrnn
from nnrnn import CellRuleError
from nnrnn.autograd.trees import leaves
from nnrnn.trace.graph import nodes_of
from nnrnn.trace.unbatched import totals_in

BATCH, STEPS = 3, 4


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def assert_same(run, reference, *arrays):
    """Both give the same results, and the same gradient for each of the arrays."""
    outcomes = []
    for function in run, reference:
        tensors = [nnrnn.Tensor(array, requires_grad=True) for array in arrays]
        results = leaves(function(*tensors))
        sum(np.sin(1.0 * y).sum() for y in results).backward()
        grads = [np.zeros(t.shape) if t.grad is None else t.grad for t in tensors]
        outcomes.append([*map(nnrnn.autograd.data_of, results), *grads])
    for found, expected in zip(*outcomes, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10, strict=True)


def python_loop(step, xs, state, **weights):
    ys = []
    for x in xs:
        y, state = step(x, state, **weights)
        ys.append(y)
    return nnrnn.array(ys), state


def one(x, h, w, c):
    h = np.tanh(np.exp(w) @ h / 3 + x[0] * c) + x
    return (h * h).sum(), h


def many(x, h, w, c):
    h = np.tanh(h @ np.exp(w).T / 3 + x[:, :1] * c) + x
    return (h * h).sum(axis=1), h


def both_spellings(scan, resets=False, **options):
    def run(step, vectorized):
        def function(x, h, w, c):
            given = options | {"weights": {"w": w}, "context": {"c": c}}
            given |= {"reset": np.eye(BATCH, STEPS, 1), "reset_to": 2 * c} if resets else {}
            return scan(step, x, h, vectorized=vectorized, **given)

        return function

    return run(one, False), run(many, True)


ARRAYS = normal(BATCH, STEPS, 2), normal(BATCH, 2), normal(2, 2, seed=1), normal(BATCH, 2, seed=2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lengths": [4, 0, 2], "reverse": True, "recompute": 3},
        {"mask": normal(BATCH, STEPS) > -0.5, "resets": True, "truncate": 2},
    ],
)
def test_sequence_arguments_mean_the_same(scan, options):
    assert_same(*both_spellings(scan, **options), *ARRAYS)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives(scan):
    def derived(function):
        def derivatives(*values):
            _, slopes = nnrnn.jvp(function, values, tuple(map(np.cos, ARRAYS)))
            y, _ = function(*values)
            return slopes, nnrnn.grad(np.sin(y).sum(), values, create_graph=True)

        return derivatives

    assert_same(*map(derived, both_spellings(scan, lengths=[4, 1, 3])), *ARRAYS)


def test_per_sample_gradients(scan):
    class Model(nnrnn.Module):
        def __init__(self, function):
            self.w, self.function = nnrnn.Parameter(ARRAYS[2]), function

        def forward(self, x):
            return self.function(x, x[:, 0], self.w, x[:, 1])[1]

    found, expected = (
        nnrnn.per_sample_grads(Model(function), ARRAYS[0], ARRAYS[1], loss=nnrnn.mse_loss)
        for function in both_spellings(scan)
    )
    np.testing.assert_allclose(leaves(found), leaves(expected))


def test_the_compiled_spellings_do_the_same_work(monkeypatch):
    programs, real = [], nnrnn.compiler.Program
    monkeypatch.setattr(nnrnn.compiler, "Program", lambda *a: programs.append(a[0]) or real(*a))
    nnrnn.loop.traced.cache.forget()
    both = both_spellings(lambda *args, **options: nnrnn.scan(*args, compile=True, **options))
    assert_same(*both, *ARRAYS)

    def work(trace):
        sums = [leaf.total for leaf in totals_in(trace.backward.totals)]
        roots = [node for total in sums for node in (total.left, total.right) if node]
        for sweep in trace.forward, trace.backward:
            roots += [*sweep.updated, *sweep.emitted, *sweep.row_sums]
        return sorted((node.op, node.size) for node in nodes_of(roots))

    assert work(programs[0]) == work(programs[1])


def kalman(x, state, w):
    mean, cov = w @ state[:2], w @ np.diag(state[2:] ** 2) @ w.T + np.eye(2)
    gain = np.linalg.solve(cov + np.eye(2), cov)
    return np.trace(cov), np.concatenate([mean + gain @ (x - mean), np.tanh(np.diag(gain))])


def choices(x, q, w):
    best = np.argmax(q)
    q = nnrnn.at(q, best).add(w[best % 2, 0] * x[1] - 1)
    return np.cumsum(q)[best] + q.max() + q.mean(), nnrnn.at(0.9 * q, 0).set(w[1, 1])


def series(x, h, w):
    smooth = np.convolve(h, w[0], "same") / 2 + np.correlate(h, x, "full")[:4] / 4
    looked_up = np.interp(x[0], np.cumsum(np.exp(h)) - 2, h) + np.polyval(h, x[1])
    return looked_up + np.cov(h, smooth)[0, 1] + np.corrcoef(h, smooth)[1, 0], np.tanh(smooth)


def constants(x, h, w):
    turn = nnrnn.array([[np.cos(x[0]), w[0, 1]], [0.5, -1]])
    return (1.0, w[0, 0]), (turn @ h.reshape(2, 2) + np.outer(x, w[1])).ravel() / 2


def spectral(x, h, w):
    z = np.exp(1j * w) @ (h[:2] + 1j * h[2:]) / 2 + x
    return abs(z), np.hstack([z.real, z.imag])


@pytest.mark.parametrize(
    "step",
    [
        choices,
        constants,
        *(pytest.param(s, marks=pytest.mark.slow) for s in (kalman, series, spectral)),
    ],
)
def test_one_sequence_against_a_python_loop(scan, step):
    def stacked(*args, **weights):
        y, state = python_loop(step, *args, **weights)
        return (tuple(y.T) if step is constants else y), state

    assert_same(
        lambda x, h, w: scan(step, x, h, weights={"w": w}, batched=False),
        lambda x, h, w: stacked(x, h, w=w),
        *(normal(STEPS, 2), normal(4, seed=3), ARRAYS[2]),
    )


def test_a_module_is_called_on_one_row(scan):
    layer, xs = nnrnn.Linear(2, 2).astype(np.float64), ARRAYS[0]
    grads = []
    for vectorized in True, False:
        step = lambda x, h, layer: (h, np.tanh(layer(h) + x))  # noqa: E731
        y, _ = scan(step, xs, xs[:, 0], weights={"layer": layer}, vectorized=vectorized)
        grads.append(nnrnn.grad(y.sum(), layer.weight))
    np.testing.assert_allclose(*grads)
    options = {"weights": {"layer": layer}, "vectorized": False}
    assert nnrnn.gradcheck(lambda xs: scan(step, xs, xs[:, 0], **options), xs[:1, :2])


def test_one_sequence_takes_sequence_arguments_and_python_numbers(scan):
    def step(x, state):
        return state[0], (state[0] + x, state[1] + 1)

    options = {"lengths": 3, "reset": [0, 0, 1, 0], "reset_to": (10, 0), "batched": False}
    y, (total, count) = scan(step, np.float32([0.5, 1, 2, 4]), (0, 0), **options)
    assert y.tolist() == [0, 0.5, 10, 0] and (total, count) == (12, 1)
    assert (y.dtype, total.dtype, count.dtype) == (np.float32, np.float32, np.int64)
    assert scan(lambda x, s: (s, s + x), np.ones(2, np.float32), 0.0, batched=False)[1].dtype == "f"


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_rows_or_no_steps(scan, shape):
    start = nnrnn.Tensor(np.ones(shape[0]), requires_grad=True)
    y, last = scan(lambda x, s: (s * np.ones(2), s + x), np.ones(shape), start, vectorized=False)
    (y.sum() + last.sum()).backward()
    assert y.shape == (*shape, 2) and start.grad.tolist() == [1] * shape[0]


def bucket(rain, store, size):
    store += max(rain, 0) * math.exp(-abs(rain))
    spilt = 0
    while store > size:
        spilt += store / 2
        store /= 2
    return spilt, min(store, 5)


def test_branches_loops_and_a_state_that_becomes_a_float_late():
    rain = np.array([-1, -2, 0.5, 1, -1, 2, 1])

    def step(rain, store, size):
        return bucket(rain, store, size) if rain > 0 else (0, store * size if store else 0)

    assert_same(
        lambda size: nnrnn.scan(step, rain, 0, weights={"size": size}, batched=False),
        lambda size: python_loop(step, rain, 0, size=size),
        np.array(0.3),
    )
    report = nnrnn.gradcheck(
        lambda size: nnrnn.scan(step, rain, 0, weights={"size": size}, batched=False), np.array(0.3)
    )
    assert report


def test_only_real_steps_print(capsys):
    step = lambda x, s: (print(x), s + x)  # noqa: E731
    nnrnn.scan(step, [[1, 2], [3, 4]], np.zeros(2), lengths=[1, 2], vectorized=False)
    assert capsys.readouterr().out.split() == ["1", "3", "4"]


def test_a_compiled_branch_is_refused_with_the_way_out():
    with pytest.raises(CellRuleError, match=r"np\.where.*compile=False"):
        nnrnn.scan(bucket, np.ones(3), 0.0, weights={"size": 1.0}, batched=False, compile=True)


OUTSIDE, RNG = nnrnn.Tensor(2.0, requires_grad=True), np.random.default_rng(0)


@pytest.mark.parametrize("start", [0.0, nnrnn.Tensor(0.0, requires_grad=True)])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, s: (s, s * OUTSIDE if x > 1 else s), "tensor from outside"),
        (lambda x, s: (np.ones(2) if x > 1 else s, s), r"size of y from \(\) to \(2,\)"),
        (lambda x, s: (s, s * np.ones(2) if x > 1 else s), "size of state"),
        (lambda x, s: (None if x > 1 else s, s), "y in different forms"),
        (lambda x, s: (s, s + RNG.normal()), "no random numbers"),
    ],
)
def test_a_fault_is_refused_in_whichever_step_it_comes(step, message, start):
    with pytest.raises(CellRuleError, match=message):
        nnrnn.scan(step, np.arange(3.0), start, batched=False)


@pytest.mark.parametrize(
    "step",
    [lambda x, h: (h, np.ones((2, 2)) @ h), lambda x, h: (h.sum(), h), lambda x, h: (h, h * x[0])],
)
def test_a_vectorised_step_that_fails_on_its_shapes_is_told_of_the_keywords(scan, step):
    with pytest.raises(
        ValueError, match=r"batch as its first axis.*vectorized=False.*batched=False"
    ):
        scan(step, ARRAYS[0], ARRAYS[1])
    with pytest.raises(ValueError, match="batched=False"):
        scan(step, np.ones((5, 2)), np.ones(2))


def test_a_changed_step_is_noticed(scan):
    factor = 2.0
    step = lambda x, s: (s, s * factor + x)  # noqa: E731
    for factor in 2.0, 3.0:
        assert scan(step, np.zeros(2), 1.0, batched=False)[1] == factor**2


def test_loops_for_one_sequence_nest(scan):
    def is_far(root, square):
        return abs(root * root - square) > 1e-13

    def newton(root, square):
        root += square / root
        return root / 2

    def inner(x, total, gain, w):
        return total, np.tanh(total * gain + x * w[0, 1])

    def step(x, h, w):
        given = {"weights": {"square": 1 + h @ h}, "batched": False}
        root = nnrnn.while_loop(is_far, newton, 1, max_steps=30, **given)
        y, _ = nnrnn.scan(inner, x, 0.5, weights={"gain": root, "w": w}, batched=False)
        return root, y + h / 2

    def written_out(x, h, w):
        root = np.sqrt(1 + (h * h).sum(axis=1))
        return root, np.stack([0.5 + 0 * root, inner(x[:, 0], 0.5, root, w)[1]], 1) + h / 2

    assert_same(
        lambda x, h, w: scan(step, x, h, weights={"w": w}, lengths=[4, 2, 3], vectorized=False),
        lambda x, h, w: nnrnn.scan(written_out, x, h, weights={"w": w}, lengths=[4, 2, 3]),
        *ARRAYS[:3],
    )


def test_while_loop_for_one_row(scan):
    def halved(x, **options):
        options = {"max_steps": 5, "vectorized": False} | scan.keywords | options
        return nnrnn.while_loop(lambda v: v @ v > 1, lambda v: v / 2, x, **options)

    x, factors = np.array([[3.0, 0], [0.1, 0.2], [9, 1]]), np.array([[1 / 4], [1], [1 / 16]])
    assert_same(halved, lambda x: x * factors, x)
    assert_same(lambda x: halved(x, batched=False), lambda x: x / 4, x[0])
    inside = lambda x: scan(lambda _, x: (None, halved(x)), None, x, steps=1)  # noqa: E731
    assert_same(inside, lambda x: x * factors, x)
    with pytest.raises(RuntimeError, match="row 2"):
        halved(x, max_steps=3)


@pytest.mark.slow
@pytest.mark.parametrize("batched", [True, False])
def test_under_jit(batched):
    def step(x, h, w):
        h += w @ x
        return nnrnn.while_loop(
            lambda v: v > 1, lambda v: v / 2, h @ h, max_steps=50, batched=False
        ), h

    def loss(w, x):
        start = x[..., 0, :]
        y, _ = nnrnn.scan(step, x, start, weights={"w": w}, vectorized=False, batched=batched)
        halved = nnrnn.while_loop(
            lambda v: v > 1, lambda v: v / 2, y.sum(), max_steps=9, batched=False
        )
        return halved + nnrnn.scan(lambda x, s: (s, s * x + 1), y.ravel(), 0, batched=False)[1]

    plain = nnrnn.value_and_grad(loss)
    fast = nnrnn.jit(plain)
    for scale in 1, 2:
        arguments = scale * ARRAYS[2], ARRAYS[0] if batched else ARRAYS[0][0]
        for found, expected in zip(fast(*arguments), plain(*arguments), strict=True):
            np.testing.assert_allclose(found, expected)


CALLS_ON_VECTORS = {
    "convolve": lambda h, w: np.convolve(h, w[:3], "same"),
    "correlate": lambda h, w: np.correlate(h, w[:3], "same"),
    "windows": lambda h, w: np.lib.stride_tricks.sliding_window_view(h * w, 3).sum(axis=0).sum(),
    "gradient": lambda h, w: np.gradient(h * w),
    "interp": lambda h, w: np.interp(h, np.linspace(-3, 3, 5), w),
    "searchsorted": lambda h, w: w[np.searchsorted(np.linspace(-1, 1, 4), h)],
    "cov": lambda h, w: np.cov(h, h * w).sum() + np.corrcoef(h, w)[0, 1],
    "average": lambda h, w: np.average(h, weights=w * w) + np.nanmean(h) + np.polyval(w, h) / 99,
    "at": lambda h, w: nnrnn.at(h, np.argmax(h)).add(w[0]) * nnrnn.array([h[0], 1, w[1], 0, h[2]]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS_ON_VECTORS)
def test_calls_on_vectors_compile_in_a_step_for_one_sequence(name):
    def step(x, h, w):
        h = np.tanh(CALLS_ON_VECTORS[name](h + x, w) + x)
        return h, h

    def loss(w, compile):
        xs = np.random.default_rng(0).normal(size=(4, 5))
        ys, _ = nnrnn.scan(step, xs, xs[0], weights={"w": w}, batched=False, compile=compile)
        return ys.sum()

    w = np.random.default_rng(1).normal(size=5)
    plain, native = (nnrnn.value_and_grad(loss)(w, compile) for compile in (False, True))
    np.testing.assert_allclose(np.hstack(native), np.hstack(plain), rtol=1e-9)
    assert np.abs(plain[1]).max() > 0
