"""Faults that the given inputs hide."""

import numpy as np
import pytest

from examples.benchmarks.planted import rnn
from nnrnn.testing import check_backward

X = np.random.default_rng(0).normal(size=5)


def test_one_array_given_twice_does_not_hide_a_mix_up():
    def check(backward):
        return check_backward(lambda a, b: a * b, backward, X, X, raise_exception=False)

    assert check(lambda d, a, b: (d * b, d * a))
    assert [found.name for found in check(lambda d, a, b: (d * a, d * a)).findings] == ["a"]


@pytest.mark.slow
def test_a_truncation_is_found_where_the_gradient_has_already_vanished():
    def check(bug, time_axis=1):
        options = {"steps": 24, "gain": 0.1, "last": True, "real_buffer": True}
        forward, backward, inputs = rnn(np.random.default_rng(0), bug, "truncated", **options)
        return check_backward(
            forward, backward, *inputs, time_axis=time_axis, raise_exception=False
        )

    assert check(False)
    assert check(True, None).verdict == "fail"
    report = check(True)
    assert report.findings[0].shortest == 21
    assert "scaled up" in report.notes[0]
