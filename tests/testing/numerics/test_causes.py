"""A usual cause is named where a test shows it, and nowhere else."""

import numpy as np
import pytest

from examples.benchmarks.planted import BUGS, dtanh
from nnrnn.testing import check_backward, check_gradient

X = np.random.default_rng(0).normal(size=(4, 7, 3))
W = np.random.default_rng(1).normal(size=(3, 3))


def first(check, *arguments, **options):
    return check(*arguments, raise_exception=False, **options).findings[0]


def test_a_sign_is_named():
    assert first(check_gradient, lambda x: (np.sum(x * x), -2 * x), X).cause == "sign"


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        (lambda x: 1 / x.shape[1], "1/7, which follows the number of time steps"),
        (lambda x: len(x), "4, which follows the length of axis 0 of x"),
        (lambda x: 1 / len(x) / x.shape[1], "1/28, which follows the length of axis 0 of x times"),
        (lambda x: 1 / 3, "constant factor."),  # the length of an axis, but only by chance
        (lambda x: 0.8137, "constant factor."),
    ],
)
def test_a_constant_factor_is_tied_to_an_axis_only_if_it_follows_that_axis(factor, words):
    found = first(check_gradient, lambda x: (np.sum(x * x), 2 * x * factor(x)), X, time_axis=1)
    assert found.cause == "factor"
    assert words in found.message


def test_a_transpose_is_named_in_the_result_in_a_product_and_in_a_shape():
    x = X[0]
    found = first(check_backward, lambda w: x @ w, lambda dy, w: dy.T @ x, W)
    assert "the transpose of the true gradient" in found.message
    found = first(check_backward, lambda x, w: x @ w, lambda dy, x, w: (dy @ w, x.T @ dy), x, W)
    assert (found.cause, "w is symmetric" in found.message) == ("transpose", True)
    assert "transpose" in first(check_backward, np.sin, lambda dy, x: dy.T, x).message


@pytest.mark.parametrize(
    "clip", [lambda g: np.clip(g, -0.73, 0.73), lambda g: g * min(1, 0.73 / np.linalg.norm(g))]
)
def test_clipping_is_named_with_and_without_an_upstream_gradient(clip):
    assert first(check_gradient, lambda x: (np.sum(x * x), clip(2 * x)), X).cause == "clipping"
    assert first(check_backward, np.tanh, lambda dy, x: clip(dtanh(dy, x)), X).cause == "clipping"


@pytest.mark.parametrize("k", [1, 3])
def test_truncation_is_named_with_its_length_also_under_a_summed_loss(k):
    def forward(x):
        hs = [0 * x[:, 0]]
        for t in range(x.shape[1]):
            hs.append(np.tanh(x[:, t] + 0.9 * hs[-1]))
        return np.stack(hs[1:], 1)

    def backward(dy, x):
        y, dx, dh = forward(x), np.zeros_like(x), 0
        for t in reversed(range(x.shape[1])):
            dx[:, t] = (dy[:, t] + dh) * (1 - y[:, t] ** 2)
            dh = 0.9 * dx[:, t] if t % k else 0
        return dx

    def loss(x):
        return np.sum(forward(x) ** 2), backward(2 * forward(x), x)

    for arguments in [(check_backward, forward, backward), (check_gradient, loss)]:
        found = first(*arguments, X, time_axis=1)
        assert found.cause == "truncation"
        assert f"truncated at {k} step" in found.message


@pytest.mark.parametrize(
    "name",
    [
        "LSTM: swapped gates",
        "LSTM: dc carried without the forget gate",
        "LSTM: no dc carry",
        "RNN: slope of the old state",
        "RNN: one bias element off by 1%",
        "RNN: wrong for a negative upstream",
        "LayerNorm: no variance term",
        "softmax: diagonal only",
        "ReLU: no mask",
        "upstream ignored",
        "repeated token not accumulated",
    ],
)
@pytest.mark.slow
def test_no_cause_is_named_for_other_faults(name):
    forward, backward, inputs = BUGS[name](np.random.default_rng(0), True)
    time_axis = {"LSTM": 0, "RNN": 1}.get(name.partition(":")[0])
    report = check_backward(forward, backward, *inputs, time_axis=time_axis, raise_exception=False)
    assert {found.cause for found in report.findings} == {None}


def test_a_backward_loop_that_runs_the_wrong_way_is_not_called_truncation():
    def backward(dy, x):
        return np.cumsum(dy, axis=0)  # the sum should run from the last step back

    x = np.random.default_rng(0).normal(size=(5, 2))
    report = check_backward(
        lambda x: np.cumsum(x, axis=0), backward, x, time_axis=0, raise_exception=False
    )
    assert (report.findings[0].shortest, report.findings[0].cause) == (2, None)
