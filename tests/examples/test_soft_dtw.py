import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from tests.examples.scripts import figure, load, run
from tests.recurrent.common import leaf, normal


def alignments(i, j):
    """Every path of pairs from `(0, 0)` to `(i, j)`."""
    if min(i, j) < 0:
        return []
    before = alignments(i - 1, j - 1) + alignments(i - 1, j) + alignments(i, j - 1)
    return [[*path, (i, j)] for path in before or [[]]]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_value_and_gradient_are_those_of_a_sum_over_all_alignments(compiled):
    a, b, gamma = leaf(normal(2, 4)), normal(2, 5), 0.7
    found = load("soft_dtw")["soft_dtw"](a, b, gamma, compile=compiled)
    found.sum().backward()

    paths = alignments(3, 4)
    visits = np.zeros((len(paths), 4, 5))
    for number, path in enumerate(paths):
        visits[number, *np.transpose(path)] = 1
    differences = a.data[:, :, None] - b[:, None]
    scores = np.einsum("pij,bij->bp", visits, differences**2) / -gamma
    np.testing.assert_allclose(found.data, -gamma * logsumexp(scores, axis=1))
    expected = np.einsum("bp,pij,bij->bi", softmax(scores, axis=1), visits, 2 * differences)
    np.testing.assert_allclose(a.grad, expected)


@pytest.mark.slow
def test_the_average_keeps_the_peak_that_a_plain_mean_flattens(capsys):
    output = run("soft_dtw", capsys, "--length", 60)
    assert figure(output, "peak of the plain mean") < 0.2
    assert figure(output, "peak of the soft-DTW average") == pytest.approx(1, abs=0.2)
