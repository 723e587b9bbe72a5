"""Searches, interpolation and convolution at ties, NaN and infinities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nnrnn import Tensor
from nnrnn.trace.expansions import expansion_of

POINTS = np.array([-np.inf, -1, 0, 0.5, 1, 2, 2.5, 3, 4, np.inf, np.nan])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("size", range(9))
def test_a_search_places_ties_and_nan_as_numpy_does(size, side):
    table = np.array([-np.inf, 0, 1, 1, 1, 3, np.inf, np.nan])[:size]
    got = expansion_of(np.searchsorted)(table, POINTS, side)
    assert_array_equal(got, np.searchsorted(table, POINTS, side), strict=True)


@pytest.mark.parametrize("xp", [[0, 1, 2, 3], [0, 1, 1, 3], [0, 0, 3, 3]])
@pytest.mark.parametrize("fp", [[1, 2, 4, 8], [-np.inf, -np.inf, 0, np.inf], [0, 1, np.nan, 2]])
def test_interpolation_at_knots_and_gaps_is_numpys(xp, fp):
    assert_allclose(np.interp(Tensor(POINTS), xp, fp).data, np.interp(POINTS, xp, fp))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("size", range(1, 7))
def test_a_convolution_of_any_lengths_is_numpys(size, mode):
    a, v = np.array([np.nan, 2, 3, 5]), np.arange(size) + 0.5
    assert_array_equal(expansion_of(np.convolve)(a, v, mode), np.convolve(a, v, mode))
    assert_array_equal(np.correlate(Tensor(a), v, mode).data, np.correlate(a, v, mode))


def test_a_nan_that_no_result_read_spoils_no_gradient_of_a_convolution():
    kernel = Tensor([1.0, 2.0], requires_grad=True)
    np.convolve([3, 4, np.nan], kernel)[:2].sum().backward()
    assert_array_equal(kernel.grad, [7, 3])


def test_a_correlation_is_never_above_one():
    x = np.random.default_rng(0).normal(size=(40, 5))
    assert np.corrcoef(Tensor(x), 3 * x).data.max() == 1
