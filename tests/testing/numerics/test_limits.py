"""The borders between pass, fail and inconclusive."""

import numpy as np
import pytest

from examples.benchmarks.planted import composition, sigmoid
from nnrnn.testing import check_backward
from nnrnn.testing.numerics.finite_differences import Line, Slope
from nnrnn.testing.numerics.problem import Point, Problem

X = np.random.default_rng(0).normal(size=12)


def check(forward, backward, *inputs):
    return check_backward(forward, backward, *(inputs or [X]), raise_exception=False)


def test_a_gradient_that_is_known_only_to_a_percent_does_not_pass():
    assert check(lambda x: (x.real + 1e11) - 1e11, lambda d, x: d).cause == "noise"


def test_a_small_element_that_is_off_by_a_percent_is_not_taken_for_float32():
    w = np.r_[1e-5, np.ones(11)]
    report = check(lambda x: x.real @ w, lambda d, x: d * np.r_[1.01e-5, w[1:]])
    assert report.findings[0].index == (0,)


def test_a_faint_path_to_the_first_step_is_probed_alone():
    def forward(x):
        return np.r_[x.real[-2] / 5e3, (x.real[1:] + 1e11) - 1e11]

    assert check(forward, lambda d, x: np.r_[0, d[1:]]).findings[0].index == (10,)


def test_a_clean_output_is_probed_apart_from_a_noisy_one():
    def forward(x):
        return x.real / 5e3, (x.real + 1e11) - 1e11

    assert not check(forward, lambda d, x: d[0] / 5e3 + d[1], X[:3]).findings
    assert check(forward, lambda d, x: d[1], X[:3]).findings


def test_a_factor_of_a_third_on_a_vanished_gradient_fails():
    report = check(lambda x: 1 + 1e-30 * x, lambda d, x: 1e-30 * d / 3)
    assert report.findings[0].ratio == pytest.approx(1 / 3)


def test_a_pass_says_which_gradient_was_too_small_to_measure():
    report = check(lambda x: np.sin(x) ** 2 + np.cos(x) ** 2, lambda d, x: 0 * x)
    assert report
    assert "the gradient of x is zero or nearly so" in report.notes[0]


def test_zeros_are_left_upwards_if_the_function_takes_no_negative_number():
    report = check(lambda x: np.sqrt(x) ** 2, lambda d, x: np.where(x, d, 0), np.zeros(12))
    assert report
    assert "moved by 1%" in report.notes[0]


def test_an_infinite_gradient_is_no_failure_where_the_slope_is_infinite():
    report = check(np.cbrt, lambda d, x: d / 3 / np.cbrt(x) ** 2, np.array([0.0, 1]))
    assert report.cause == "not finite"


def test_a_fault_at_zero_is_not_lost_in_long_steps():
    assert check(lambda x: x**3, lambda d, x: 3 * d * x, np.zeros(3)).verdict == "fail"


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(19, id="an input with no effect at all"),
        pytest.param(469, id="a true zero that holds rounding noise"),
        pytest.param(20838, id="a zero under a large upstream gradient"),
        pytest.param(20886, id="a huge gradient has no decimals, but is not rounded"),
    ],
)
def test_a_right_gradient_that_is_hard_to_measure_passes(seed):
    forward, backward, inputs = composition(np.random.default_rng(seed))
    assert check(forward, backward, *inputs).verdict == "pass"


def test_a_slope_that_only_the_complex_step_sees_passes_only_if_it_agrees():
    def forward(x):
        return 1e20 + np.sin(x)

    assert check(forward, lambda d, x: d * np.cos(x)).verdict == "pass"
    assert check(forward, lambda d, x: 0 * d).verdict == "inconclusive"


def test_a_weak_path_that_joins_a_noisy_one_raises_no_alarm():
    def forward(x, w):
        return (w.real + 1e-9 * x.real + 1e6) - 1e6 + 1e-6 * x.real

    assert not check(forward, lambda d, x, w: (d * (1e-9 + 1e-6), d), X, X[::-1]).findings


def test_a_shut_gate_raises_no_alarm_when_its_output_is_probed_alone():
    def forward(x, w):
        return w.real, (1 - sigmoid(x.real) + 1e-16) * w.real

    def backward(d, x, w):
        return -d[1] * w * sigmoid(x) * sigmoid(-x), d[0] + d[1] * (sigmoid(-x) + 1e-16)

    assert not check(forward, backward, np.array([38.0, 39]), X[:2]).findings


def point_of(forward, slope, x):
    def backward(values, upstream):
        return {"x": upstream[0] * slope(values["x"])}

    return Point(Problem({"x": x}, ["x"], lambda values: [forward(values["x"])], backward))


def test_a_tolerance_is_ten_times_the_worst_of_a_hundred_true_errors():
    x = np.random.default_rng(0).normal(size=100)
    point = point_of(lambda x: (np.sin(x) + 1e6) - 1e6, np.cos, x)
    for u in np.eye(100):
        found = Line(point, u * point.direction).measure(u, u * np.cos(x), goal=0)
        assert found.gap < found.tolerance / 10


def test_steps_over_which_the_slope_changes_by_half_are_too_long_to_convict():
    line = Line(point_of(np.square, lambda x: 2 * x, np.array([0.1])), np.ones(1))
    short, long = (line.roughness(np.ones(1), Slope(0.2, 0, 0, level)) for level in (0, -4))
    assert short < 1e-12
    assert long > 0.2
