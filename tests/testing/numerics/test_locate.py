"""What a report says about a fault must be true, and no more than was measured."""

import numpy as np
import pytest

from nnrnn.testing import check_backward

X = np.random.default_rng(0).normal(size=(4, 6))


def report_on(forward, backward, **options):
    return check_backward(forward, backward, X, raise_exception=False, **options)


@pytest.mark.parametrize(("factor", "shown"), [(1.000012345, "1.00001"), (1.23456789, "1.235")])
def test_a_ratio_has_just_enough_digits_to_show_the_fault(factor, shown):
    report = report_on(lambda x: 1000 * x, lambda dy, x: 1000 * factor * dy)
    assert f"(ratio {shown})" in report.findings[0].message


def test_an_element_is_called_the_only_wrong_one_only_if_it_is():
    def backward(dy, x, wrong):
        dx = dy * np.cos(x)
        dx[wrong] *= 2
        return dx

    for forward in (np.sin, lambda x: np.sin(x.real)):  # with and without the complex step
        one, two = (
            report_on(forward, lambda dy, x, wrong=wrong: backward(dy, x, wrong)).findings[0]
            for wrong in (np.s_[1, 2], np.s_[1, 2:4])
        )
        assert "No other element" in one.message
        assert "No other element" not in two.message


def test_time_is_mentioned_only_if_its_axis_is_given_and_that_may_be_any():
    def report(**options):
        return report_on(lambda x: x.cumsum(axis=1), lambda dy, x: dy, **options)

    assert "step" not in str(report())
    assert report().findings[0].shortest == 2
    for time_axis in (1, -1, {"x": 1}):
        [found] = report(time_axis=time_axis).findings
        assert (found.steps, found.shortest) == ([0, 1, 2, 3, 4], 2)
        assert "state" not in found.message


def test_the_sequence_need_not_be_the_first_input():
    def forward(w, x):
        return x.cumsum(0) @ w

    def backward(dy, w, x):
        return x.cumsum(0).T @ dy, dy @ w.T

    report = check_backward(forward, backward, X.T, X, time_axis=0, raise_exception=False)
    assert report.findings[0].steps == [0, 1, 2]


def test_only_a_forward_that_returns_a_cache_gets_the_advice_to_say_so():
    assert "cache=True" not in str(report_on(np.sin, lambda dy, x: dy))


def test_a_pass_on_a_smooth_function_could_have_seen_one_part_in_ten_million():
    assert report_on(np.sin, lambda dy, x: dy * np.cos(x)).resolution < 1e-7


def test_rounding_inside_the_function_is_not_overestimated():
    def forward(x):
        return (np.sin(x.real) + 1e6) - 1e6

    assert report_on(forward, lambda dy, x: dy * np.cos(x)).resolution < 5e-5


def test_a_tiny_ratio_is_not_said_to_hold_for_every_element():
    x = np.array([1e-30, 1e-20, 1, 2])
    report = check_backward(np.log, lambda dy, x: dy / (x + 1e-12), x, raise_exception=False)
    assert "whole gradient" not in report.findings[0].message


def test_an_upstream_gradient_with_zeros_clears_no_other_element():
    x = np.r_[X.ravel(), 1, 2]
    report = check_backward(np.floor, lambda dy, x: dy, x, raise_exception=False)
    assert "No other element" not in report.findings[0].message


def test_one_factor_on_a_whole_gradient_is_not_blamed_on_the_carry():
    def backward(dy, x):
        return 2 * (dy[:, ::-1].cumsum(axis=1)[:, ::-1] - dy)

    report = report_on(lambda x: x.cumsum(axis=1) - x, backward, time_axis=1)
    assert report.findings[0].message.endswith("Right at 1 step, wrong from 2.")


def test_the_element_that_is_named_is_one_with_a_large_error():
    factor = np.where(np.arange(24).reshape(4, 6) == 9, 0.0, 1.00001)
    assert report_on(lambda x: x, lambda dy, x: dy * factor).findings[0].index == (1, 3)


def test_a_second_wrong_element_counts_however_small_it_is():
    w, factor = np.ones((2, 4, 6))
    w[0, 0], factor[0, :2] = 1e-20, 2
    report = report_on(lambda x: (w * x).sum(), lambda dy, x: dy * w * factor)
    assert "No other element" not in report.findings[0].message


def test_a_length_that_could_not_be_checked_is_not_called_right():
    def forward(x):
        return x.cumsum(axis=1).astype(np.float32)

    message = report_on(forward, lambda dy, x: dy, time_axis=1).findings[0].message
    assert "time step" in message
    assert "Right at" not in message
