import copy
import json
import math
import pickle
import random
import tracemalloc
import types

import numpy as np
import pytest

from examples.benchmarks.planted import composition, dtanh, lstm
from nnrnn.testing import CheckError, check_backward, check_gradient, check_object

X, W = np.random.default_rng(0).normal(size=(2, 3, 3))


def check(*args, **keywords):
    return check_backward(*args, raise_exception=False, **keywords)


def dense(x, w):
    y = np.tanh(x @ w)
    return y, (x, w, 1 - y * y)


def dense_backward(dout, cache):
    x, w, slope = cache
    return dout * slope @ w.T, x.T @ (dout * slope)


def test_a_cache_is_taken_by_option_by_its_name_or_if_the_inputs_do_not_fit():
    assert check_backward(dense, dense_backward, X, W).right == ["x", "w"]
    assert check_backward(dense, lambda d, saved: dense_backward(d, saved), X, W)
    pair = lambda x: (np.tanh(x), x), lambda d, saved: d.copy() * dtanh(1, saved)
    assert check_backward(*pair, X, cache=True)
    with pytest.raises(TypeError, match="pass cache=True"):
        check(*pair, X)
    with pytest.raises(TypeError, match=r"must return \(out, cache\)"):
        check_backward(np.tanh, dtanh, X, cache=True)


def test_a_pair_that_fits_both_readings_of_a_cache_never_fails():
    assert check(lambda x: (x * x, x), lambda d, saved: 2 * d * saved, X).verdict == "inconclusive"


def test_a_constant_given_by_keyword_may_still_get_none():
    assert check_backward(lambda x, y: x * y, lambda d, x, y: (d * y, None), X, y=X + 1)


def test_a_backward_that_spoils_its_cache_passes():
    def backward(dout, cache):
        x, w, slope = cache
        slope *= dout
        return slope @ w.T, x.T @ slope

    assert check(dense, backward, X, W)


def test_a_backward_that_overwrites_the_output_and_its_upstream_passes():
    def backward(dout, cache):
        return np.multiply(dout, np.subtract(1, cache**2, out=cache), out=dout)

    assert check(lambda x: (np.tanh(x),) * 2, backward, X)


def test_a_backward_that_uses_up_its_cache_passes():
    def backward(dout, cache):
        while cache:
            dout = dtanh(dout, cache.pop())
        return dout

    assert check(lambda x: (np.tanh(np.tanh(x)), [x, np.tanh(x)]), backward, X)


@pytest.mark.parametrize("k", [np.array(0.7), np.float32(0.7), np.ones(1), np.eye(3)])
def test_none_for_a_float_array_never_passes_whatever_its_shape_or_values(k):
    report = check(lambda x, k: x * k, lambda d, x, k: (d * k, None), X, k)
    assert (report.verdict, report.unchecked) == ("inconclusive", ["k"])


def test_the_report_names_all_that_it_did_not_check():
    constants = {"y": W, "options": types.SimpleNamespace(w=W), "ids": np.arange(3)}
    report = check(lambda x, k, **_: x * k, lambda d, x, k, **_: (d * k, None), X, 2.0, **constants)
    assert report and "unchecked: k, y, anything in options\n" in str(report)
    assert check_gradient(ridge, W[0], X, W[1]).unchecked == ["x", "y"]


def test_more_results_than_inputs_are_an_error_and_not_a_verdict():
    with pytest.raises(TypeError, match="number of gradients is 2"):
        check_gradient(lambda w: (w @ w, 2 * w, np.tanh(w)), W[0], raise_exception=False)


def test_an_epsilon_in_one_pass_gets_a_hint():
    report = check(lambda x: np.log(x + 1e-5), lambda d, x: d / x, np.abs(X) + 0.1)
    assert "epsilon" in report.notes[-1]


def test_what_a_function_writes_to_its_own_objects_is_not_undone():
    log = []
    check_backward(lambda x: log.append(1) or np.tanh(x), dtanh, X)
    assert len(log) > 10


@pytest.mark.parametrize(
    ("forward", "backward", "inputs", "right"),
    [
        (
            lambda p: p["a"] @ p["b"],
            lambda d, p: {"b": p["a"].T @ d, "a": d @ p["b"].T},
            [{"a": X, "b": W}],
            ["p.a", "p.b"],
        ),
        (lambda p: p[0] * p[1], lambda d, p: [d * p[1], d * p[0]], [[X, W]], ["p[0]", "p[1]"]),
        (lambda a, b: a - b, lambda d, a, b: {"b": -d, "a": d}, [X, W], ["a", "b"]),
        (lambda a: (2 * a, a.argmax(), a.sum()), lambda d, a: 2 * d[0] + d[2], [X], ["a"]),
        (lambda a, k: a * k, lambda d, a, k: (d * k, np.sum(d * a)), [X, 2.0], ["a", "k"]),
        (lambda a, k: a * k, lambda d, a, k: d * k, [X, 2.0], ["a"]),
        (lambda a, ids: a[ids], lambda d, a, ids: d[::-1], [X, np.array([2, 1, 0])], ["a"]),
        (lambda a, mask: a * mask, lambda d, a, mask: (d * mask, None), [X, X > 0], ["a"]),
        (lambda a, b: a - b, lambda d, a, b: {"db": -d, "da": d}, [X, W], ["a", "b"]),
        (lambda x, dx: x * dx, lambda d, x, dx: {"dx": d * x}, [2.0, X[0, 0]], ["dx"]),
        (lambda a, p: a - p["w"], lambda d, a, p: (d, {"dw": -d}), [X, {"w": W}], ["a", "p.w"]),
        (lambda a, p: a - p["w"], lambda d, a, p: {"da": d, "dw": -d}, [X, {"w": W}], ["a", "p.w"]),
        (lambda a, n: a * n, lambda d, a, n: (d * n, 0 * n), [X, np.arange(3)], ["a"]),
        (lambda a: math.sin(a), lambda d, a: d * math.cos(a), [0.3], ["a"]),
        (lambda a: np.tanh(a), dtanh, [[[0.5, 1], [2, 3]]], ["a"]),
        (lambda a: np.tanh(a), dtanh, [np.broadcast_to(X.astype(">f2"), (2, 3, 3))], ["a"]),
    ],
)
def test_inputs_outputs_and_gradients_take_the_forms_that_people_use(
    forward, backward, inputs, right
):
    assert check_backward(forward, backward, *inputs).right == right


def test_whole_numbers_are_checked_if_backward_gives_them_a_gradient():
    n = np.arange(9).reshape(3, 3)
    assert check(lambda a, n: a * n, lambda d, a, n: (d * n, d * a), X, n).right == ["a", "n"]
    [found] = check(lambda a, n: a * n, lambda d, a, n: (d * n, d * n), X, n).findings
    assert found.name == "n"


def test_masked_outputs_of_minus_infinity_are_left_out():
    keep = np.tri(3, dtype=bool)

    def scores(x):
        return np.where(keep, x, -np.inf)

    assert check(scores, lambda d, x: d * keep, X)
    assert check(scores, lambda d, x: d, X)  # no finite loss has a gradient for those outputs
    assert check(scores, lambda d, x: 2 * d * keep, X).verdict == "fail"
    assert check(lambda x: x - np.inf, lambda d, x: d, X).cause == "not finite"
    overflow = np.array([1.0, 1000])
    assert check(lambda x: -np.exp(x), lambda d, x: -d * np.exp(x), overflow).cause == "not finite"


def test_a_clip_is_found_though_the_gradient_is_far_below_it():
    report = check(lambda x: x.sum() / 1e4, lambda d, x: np.clip(d / 1e4 + 0 * x, -5, 5), X)
    assert "upstream gradient is large" in report.findings[0].message


@pytest.mark.parametrize("shorten", [np.float16, lambda dx: dx.round(4)])
@pytest.mark.slow
def test_a_backward_that_rounds_its_result_does_not_pass(shorten):
    for x in np.random.default_rng(0).normal(size=(5, 12)):
        assert not check(lambda x: np.sin(x) / 20, lambda d, x: shorten(d * np.cos(x) / 20), x)


def test_keywords_are_constants():
    assert check_backward(lambda x, y: (x - y) ** 2, lambda d, x, y: 2 * d * (x - y), X, y=W)


def test_the_memory_layout_of_an_input_is_kept():
    def backward(dy, x):
        return dy.reshape(x.shape)

    assert check(lambda x: x.ravel("K"), backward, X)
    assert check(lambda x: x.ravel("K"), backward, X.T).verdict == "fail"


def test_leaving_out_a_gradient_is_never_a_pass():
    report = check(dense, lambda d, cache: (dense_backward(d, cache)[0], None), X, W)
    assert report.verdict == "inconclusive"
    assert "no gradient for w" in report.notes[0]
    assert check(lambda x, b: x + b, lambda d, x, b: (d, None), X, np.zeros(3)).cause
    assert "number of gradients is 1, for the inputs" in str(check(dense, lambda d, cache: d, X, W))
    assert check(np.tanh, lambda d, x: None, X).verdict == "fail"


@pytest.mark.parametrize(
    ("forward", "x", "cause"),
    [
        (lambda x: x * np.nan, X, "not finite"),
        (lambda x: X[0, x], np.arange(3), "nothing to check"),
        (np.tanh, np.zeros(0), "nothing to check"),
        (np.argmax, X, "nothing to check"),
        (lambda x: x * np.random.default_rng().random(), X, "random"),
    ],
)
def test_what_cannot_be_checked_is_inconclusive(forward, x, cause):
    with pytest.raises(AssertionError) as raised:
        check_backward(forward, lambda dy, x: forward(x) * np.ones(x.shape), x)
    assert (raised.value.report.verdict, raised.value.report.cause) == ("inconclusive", cause)


def test_a_kink_that_cannot_be_left_is_named_as_the_cause():
    def forward(x):
        if x[0] != 0 and abs(x[0]) > 2e-3:
            raise ValueError("out of range")
        return abs(x)

    assert check(forward, lambda dy, x: dy * np.sign(x), np.array([0.0, 1])).cause == "kink"


def test_an_error_in_backward_is_a_failure_that_keeps_its_traceback():
    def divides(dy, x):
        return 1 / 0

    with pytest.raises(CheckError, match="ZeroDivisionError") as raised:
        check_backward(np.tanh, divides, X)
    assert raised.value.__cause__.__traceback__
    assert "in divides" in json.loads(raised.value.report.to_json())["error"]
    assert pickle.loads(pickle.dumps(raised.value.report)) == raised.value.report


def test_bad_arguments_are_errors_and_not_verdicts():
    with pytest.raises(ZeroDivisionError):
        check(lambda x: 1 / 0, dtanh, X)
    with pytest.raises(TypeError, match="expected a function"):
        check(X, dtanh, X)
    for time_axis in (2, 0.5, {"y": 0}, {"x": -3}):
        with pytest.raises(ValueError, match="time_axis must be"):
            check(lambda x: np.tanh(x), dtanh, X, time_axis=time_axis)


def test_inputs_and_random_streams_are_left_as_they_were():
    rng, legacy, x = np.random.default_rng(1), np.random.RandomState(1), X.copy()

    def forward(x, rng=rng, legacy=legacy):
        factor = rng.random() + legacy.rand() + np.random.rand() + random.random()  # noqa: NPY002
        return np.multiply(x, factor, out=x), factor

    before = forward(X.copy())[1]
    states = []
    for checking in (False, True):
        rng.bit_generator.state = np.random.default_rng(1).bit_generator.state
        for seed in (legacy.seed, np.random.seed, random.seed):
            seed(1)
        if checking:
            check_backward(forward, lambda dout, cache: dout * cache, x, rng=rng, legacy=legacy)
        states.append(forward(X.copy())[1])
    assert states[0] == states[1] != forward(X.copy())[1] != before
    np.testing.assert_array_equal(x, X)


def test_memory_grows_with_the_input_and_not_with_the_jacobian():
    x = np.random.default_rng(0).normal(size=20_000)
    tracemalloc.start()
    try:
        check_backward(np.tanh, dtanh, x)
        assert tracemalloc.get_traced_memory()[1] < 200 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", [208, 438, 2103, 2232, 3244, 11681])
@pytest.mark.slow
def test_a_path_that_rounding_swallows_raises_no_alarm(seed):
    forward, backward, inputs = composition(np.random.default_rng(seed))
    assert check(forward, backward, *inputs).verdict != "fail"


@pytest.mark.parametrize("seeds", [[3, 4], pytest.param(range(20), marks=pytest.mark.slow)])
def test_the_tiny_outputs_of_shut_gates_raise_no_alarm(seeds):
    for seed in seeds:
        forward, backward, inputs = lstm(np.random.default_rng(seed), False, weights=15, bias=40)
        assert check(forward, backward, *inputs).verdict != "fail"


def two_outputs(x, c):
    return np.tanh(x * c), x + c, (x, c)


def two_outputs_backward(dh, dc, cache):
    x, c = cache
    da = dtanh(dh, x * c)
    return da * c + dc, da * x + dc


def test_each_output_may_have_an_argument_of_its_own():
    assert check_backward(two_outputs, two_outputs_backward, X, W).right == ["x", "c"]
    assert check_backward(two_outputs, lambda d, cache: two_outputs_backward(*d, cache), X, W)
    assert check_backward(
        lambda x, c: two_outputs(x, c)[:2],
        lambda dh, dc, x, c: two_outputs_backward(dh, dc, (x, c)),
        X,
        W,
    )
    assert check(
        two_outputs, lambda dh, dc, cache: two_outputs_backward(dh, 0, cache), X, W
    ).findings

    def renamed(dh, dc, saved):
        return two_outputs_backward(dh, dc, saved)

    with pytest.raises(TypeError, match="cache=True"):
        check(two_outputs, renamed, X, W)
    assert check(two_outputs, renamed, X, W, cache=True)


def test_complex_inputs_follow_the_convention_of_pytorch():
    z = X + 1j * W
    assert check(lambda z: z * z, lambda d, z: d * 2 * z.conj(), z)
    assert check(lambda z: abs(z), lambda d, z: d * z / abs(z), z)
    assert check(lambda a: np.exp(1j * a), lambda d, a: (d * np.conj(1j * np.exp(1j * a))).real, X)
    [found] = check(lambda z: abs(z), lambda d, z: d * z.conj() / abs(z), z).findings
    assert found.cause == "conjugate"
    assert f"z{list(found.index)}.imag" in found.message


@pytest.mark.parametrize("factor", [1, 0.63])
def test_the_complex_step_is_not_trusted_where_the_function_is_complex_inside(factor):
    report = check(
        lambda a, b: np.tanh(a) + 1e-6 * np.exp(1j * b).real,
        lambda d, a, b: (dtanh(d, a), -1e-6 * factor * d * np.sin(b)),
        X,
        W,
    )
    assert report.verdict == ("pass" if factor == 1 else "fail")


@pytest.mark.parametrize("factor", [1, 1.37])
def test_a_wrapper_leaves_the_layer_with_the_values_that_it_was_given(factor):
    layer, weights = types.SimpleNamespace(W=W.astype("f"), b=W[0].copy()), W.astype("f")

    def forward(w, b):
        layer.W = w
        layer.b[...] = b.real
        return 1 + 1e-20 * (X @ layer.W) + b  # only the complex step sees w

    def backward(dy, w, b):
        return factor * 1e-20 * X.T @ dy, dy.sum(0)

    assert bool(check(forward, backward, weights, layer.b)) == (factor == 1)
    np.testing.assert_equal([layer.W, layer.b], [weights, W[0]])
    assert layer.W.dtype == weights.dtype


def ridge(w, x, y):
    return ((x @ w - y) ** 2).sum(), 2 * x.T @ (x @ w - y)


@pytest.mark.parametrize(
    ("function", "inputs", "right"),
    [
        (ridge, [W[0], X, W[1]], ["w"]),
        (lambda w: (w @ w, [2 * w[0], 2 * w[1]]), [[0.5, 2.0]], ["w"]),
        (lambda w: (w @ w, 2 * w), [np.array([1, 2])], ["w"]),
        (lambda w: (w @ w, 2 * w), [[1, 2]], ["w"]),
        (lambda a: (a * a, 2 * a), [0.7], ["a"]),
        (lambda a, b: (np.sum(a * b), (b, a)), [X, W], ["a", "b"]),
        (lambda a, b: (np.sum(a * b), b, a), [X, W], ["a", "b"]),
        (lambda p, x: (p[0] @ x @ p[1], [x @ p[1], p[0] @ x]), [[*W[:2]], X], ["p[0]", "p[1]"]),
        (lambda p, x: (np.sum(p["w"] * x), {"dw": x}), [{"w": W}, X], ["p.w"]),
    ],
)
def test_a_function_may_return_its_loss_and_its_gradients(function, inputs, right):
    assert check_gradient(function, *inputs).right == right


def test_a_wrong_gradient_of_a_loss_is_shown_in_the_users_own_numbers():
    report = check_gradient(lambda w: (w @ w, 3 * w), np.ones(1), raise_exception=False)
    assert "the gradient is 3 but should be 2 (ratio 1.5)." in report.findings[0].message
    assert "returns" in report.checked


def test_a_loss_function_that_leaves_out_a_parameter_or_its_gradient_does_not_pass():
    def function(p):
        return np.sum(p["a"] * p["b"]), {"a": p["b"]}

    assert (
        check_gradient(function, {"a": X, "b": W}, raise_exception=False).verdict == "inconclusive"
    )
    with pytest.raises(TypeError, match=r"must return \(loss, gradients\)"):
        check_gradient(lambda w: w @ w, W[0])


class Dense:
    """It accumulates its gradients, and keeps a stack of caches and a running mean."""

    def __init__(self, dtype=float, factor=1):
        self.W, self.b, self.factor = W.astype(dtype), np.zeros(3, dtype), factor
        self.dW, self.db = np.ones_like(self.W), np.ones_like(self.b)
        self.params, self.grads, self.stack, self.mean = [self.W, self.b], [self.dW, self.db], [], 0

    def forward(self, x):
        self.mean = self.mean + 1
        self.stack.append((x, np.tanh(x @ self.W + self.b) * self.mean))
        return self.stack[-1][1]

    def backward(self, dy):
        x, y = self.stack[0]
        self.dW += x.T @ (dy * (1 - y * y)) * self.factor
        self.db += (dy * (1 - y * y)).sum(0)
        return (dy * (1 - y * y)) @ self.W.T


@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize("parameters", [{"W": "dW", "b": "db"}, {"params": "grads"}, None])
def test_an_object_is_checked_and_left_as_it_was(dtype, parameters):
    for factor in (1, 0.83):
        layer = Dense(dtype, factor)
        before, members = copy.deepcopy(vars(layer)), dict(vars(layer))
        report = check_object(layer, X, parameters=parameters, raise_exception=False)
        assert [found.ratio for found in report.findings] == pytest.approx([0.83][: factor != 1])
        assert len(report.right) == (3 if factor == 1 else 2)
        np.testing.assert_equal(vars(layer), before)
        assert all(vars(layer)[name] is member for name, member in members.items())


def test_an_object_may_be_a_loss_with_a_number_as_its_parameter():
    class Loss:
        scale = 0.7

        def forward(self, x, target):
            self.error = x - target
            return self.scale * np.sum(self.error**2)

        def backward(self):
            self.dscale = np.sum(self.error**2)
            return 2 * self.scale * self.error

    assert check_object(loss := Loss(), X, W, parameters={"scale": "dscale"}).right == [
        "x",
        "scale",
    ]
    assert not vars(loss)


def test_an_object_with_slots_is_left_as_it_was():
    class Scale:
        __slots__ = ("W", "dW", "x")

        def forward(self, x):
            self.x = x
            return x * self.W

        def backward(self, dy):
            self.dW += dy * self.x
            return dy * self.W

    layer = Scale()
    layer.W, layer.dW = weights, total = W.astype("f"), np.ones((3, 3), "f")
    assert check_object(layer, X, parameters={"W": "dW"}).right == ["x", "W"]
    assert layer.W is weights and layer.dW is total
    np.testing.assert_equal([weights, total], [W.astype("f"), np.ones((3, 3))])


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_the_views_of_a_parameter_follow_it(dtype):
    class Tied:
        def __init__(self):
            self.flat, self.dflat, self.xp = W.astype(dtype).ravel(), np.zeros(9, dtype), np
            self.back, self.dback = self.flat.reshape(3, 3).T, self.dflat.reshape(3, 3).T

        def forward(self, x):
            self.x = x
            return self.xp.matmul(x, self.back)

        def backward(self, dy):
            self.dback += self.x.T @ dy
            return dy @ self.back.T

    assert check_object(Tied(), X, parameters={"flat": "dflat"}).right == ["x", "flat"]


def test_the_layers_in_an_object_are_checked_and_other_objects_are_named():
    class Outer:
        def __init__(self, factor):
            self.layers, self.log = [Dense(factor=factor)], types.SimpleNamespace(w=W)

        def forward(self, x):
            return self.layers[0].forward(x)

        def backward(self, dy):
            return self.layers[0].backward(dy)

    assert check_object(Outer(1), X).unchecked == ["anything in self.log"]
    assert check_object(Outer(2), X, raise_exception=False).findings[0].name == "layers[0].W"
    assert "self.b" in check_object(Dense(), X, parameters={"W": "dW"}).unchecked


def test_an_array_with_no_gradient_under_the_usual_name_is_not_passed_over():
    layer = Dense()
    layer.gain = np.ones(3)
    assert check_object(layer, X, raise_exception=False).cause == "nothing to check"


def test_wrong_names_of_parameters_are_refused():
    with pytest.raises(ValueError, match="no floats"):
        check_object(Dense(), X, parameters={"w": "dW"})
    with pytest.raises(TypeError, match="must be a dict"):
        check_object(Dense(), X, parameters=["W"])
    with pytest.raises(ValueError, match="twice"):
        check_object(Dense(), X, parameters={"W": "dW", "params[0]": "dW"})
    with pytest.raises(CheckError, match="stored no grad_W"):
        check_object(Dense(), X, parameters={"W": "grad_W"})
    with pytest.raises(TypeError, match="forward and backward"):
        check_object(np.tanh, X)


@pytest.mark.parametrize("factor", [1, 1.07])
def test_a_symmetric_matrix_of_which_one_triangle_is_read_may_have_a_symmetric_gradient(factor):
    def log_determinant(a):
        return 2 * np.log(np.diag(np.linalg.cholesky(a))).sum(), factor * np.linalg.inv(a)

    report = check_gradient(log_determinant, X @ X.T + np.eye(3), raise_exception=False)
    assert report.verdict == ("pass" if factor == 1 else "fail")
