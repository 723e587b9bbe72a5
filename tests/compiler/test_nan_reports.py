"""A native backward pass tells the tape whether it wrote a NaN, so that the tape need not search.

In each test only one gradient meets `0 * NaN`. If that NaN went unreported, the tape would not walk
again with the guard, and the NaN would stay.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnrnn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPES = {"x": (5, 3, 3), "h": (5, 3), "context": (5, 3), "gain": (3,), "matrix": (3, 3)}


def root(x):
    """At a negative `x`, the gradient of the branch that is not taken is `0 * NaN`."""
    return np.where(x > 0, np.sqrt(x), x)


def tensors(negative=None, dtype=np.float64):
    """Positive values, but for an element in the middle of the one that is named."""
    rng = np.random.default_rng(0)
    values = {name: rng.uniform(1, 2, shape).astype(dtype) for name, shape in SHAPES.items()}
    if negative:
        values[negative].flat[values[negative].size // 2] = -1
    return {name: nnrnn.Tensor(value, requires_grad=True) for name, value in values.items()}


def run(scan, step, x, h, context, **weights):
    return scan(step, x, h, context={"context": context}, weights=weights)


def by_hand(step, x, h, context, weights):
    """Stands in for `scan`, with every op on the tape."""
    outputs = []
    for t in range(x.shape[1]):
        y, h = step(x[:, t], h, **context, **weights)
        outputs.append(y)
    return np.stack(outputs, axis=1), h


def assert_same_gradients(loss, scan, negative, dtype=np.float64):
    actual, expected = tensors(negative, dtype), tensors(negative, dtype)
    loss(scan, actual).backward()
    loss(by_hand, expected).backward()
    for name in SHAPES:
        assert_allclose(actual[name].grad, expected[name].grad, 1e-4, equal_nan=False, err_msg=name)


def with_roots(x, h, context, gain, matrix):
    # The new state does not read the old one, so only the first state's root can be NaN.
    return root(x) + root(h) + root(context) + x * root(gain) + x @ root(matrix), 2 + x


def linear(x, h, context, gain, matrix):
    return (h @ matrix + x * gain + context,) * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("negative", SHAPES)
def test_a_branch_that_a_step_does_not_take_gives_nothing(scan, negative, dtype):
    def loss(scan, values):
        return run(scan, with_roots, **values)[0].sum()

    assert_same_gradients(loss, scan, negative, dtype)


@pytest.mark.parametrize("name", ["gain", "matrix"])
@pytest.mark.slow
def test_a_nan_in_a_sum_over_the_batch_alone_is_found(scan, name):
    def step(x, h, weight):
        return np.where(np.isnan(x[:, :1]), h, x * weight if name == "gain" else x @ weight), h

    x = np.ones((5, 3, 9))  # wider than a vector, of which only the first holds the NaN
    x[2, 1, 0] = np.nan
    weight = nnrnn.Tensor(np.ones(9 if name == "gain" else (9, 17)), requires_grad=True)
    scan(step, x, np.zeros((5, 1)), weights={"weight": weight})[0].sum().backward()
    assert_allclose(weight.grad, 14)


@pytest.mark.parametrize("negative", SHAPES)
def test_a_branch_before_the_loop_gives_nothing(scan, negative):
    def loss(scan, values):
        return run(scan, linear, **values | {negative: root(values[negative])})[0].sum()

    assert_same_gradients(loss, scan, negative)


@pytest.mark.parametrize("result", [0, 1])
def test_a_branch_after_the_loop_gives_nothing(scan, result):
    def loss(scan, values):
        return root(-run(scan, linear, **values)[result]).sum()

    assert_same_gradients(loss, scan, None)


OTHER_READERS = {
    "a loop": lambda scan, values, name: run(scan, with_roots, **values)[0].sum(),
    "an index": lambda scan, values, name: root(values[name][1:]).sum(),
    "an op": lambda scan, values, name: root(values[name]).sum(),
}


@pytest.mark.parametrize("loop_is_first", [True, False])
@pytest.mark.parametrize("reader", OTHER_READERS)
@pytest.mark.parametrize("negative", ["x", "matrix"])
def test_a_nan_is_found_after_it_is_added_to_a_clean_gradient(
    scan, negative, reader, loop_is_first
):
    def loss(scan, values):
        if loop_is_first:
            clean = run(scan, linear, **values)[0].sum()
            return clean + OTHER_READERS[reader](scan, values, negative)
        other = OTHER_READERS[reader](scan, values, negative)
        return other + run(scan, linear, **values)[0].sum()

    assert_same_gradients(loss, scan, negative)
