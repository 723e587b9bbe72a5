"""A gradient check passes an op whose forward and backward are wrong together. These do not."""

import numpy as np
import pytest
from scipy import special

import nnrnn
from nnrnn import Tensor

X = np.random.default_rng(0).normal(size=(2, 3, 4))
SCIPY = {
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "softmax": lambda x: special.softmax(x, -1),
    "log_softmax": lambda x: special.log_softmax(x, -1),
    "logsumexp": special.logsumexp,
    "layer_norm": lambda x: (x - x.mean(-1)[..., None]) / np.sqrt(x.var(-1)[..., None] + 1e-5),
}


@pytest.mark.parametrize("name", SCIPY)
@pytest.mark.parametrize("scale", [1e-3, 1, 200])
def test_values_match_their_definition(name, scale):
    expected = SCIPY[name](scale * X)
    np.testing.assert_allclose(getattr(nnrnn, name)(Tensor(scale * X)).data, expected, 1e-12, 1e-15)


@pytest.mark.parametrize("name", SCIPY)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int64])
def test_integers_and_booleans_count_as_the_numbers_that_they_are(name, dtype):
    x = np.array([[0, 1, 3, 127], [128, 255, 0, 2]]).astype(dtype)
    for given in (x, x.tolist(), Tensor(x)):
        y = nnrnn.data_of(getattr(nnrnn, name)(given))
        np.testing.assert_allclose(y, SCIPY[name](x.astype(float)), 1e-12, 1e-15)


@pytest.mark.parametrize("function", [np.sum, np.mean, np.var, np.std, np.max, np.min])
@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_reductions_match_numpy(function, axis):
    np.testing.assert_allclose(function(Tensor(X), axis).data, function(X, axis), strict=True)


@pytest.mark.parametrize("function", [np.mean, np.var])
def test_reductions_of_no_rows_are_empty(function):
    assert function(Tensor(np.zeros((0, 3))), 1).shape == (0,)


def test_a_mean_does_not_overflow_in_a_narrow_dtype():
    for value in (np.float16(100), np.uint64(2**63)):
        assert Tensor(np.full(1000, value)).mean().item() == value


def test_ties_for_the_maximum_share_its_gradient():
    x = Tensor([3.0, 1, 3, 3], requires_grad=True)
    (6 * x.max()).backward()
    assert x.grad.tolist() == [2, 0, 2, 2]


@pytest.mark.parametrize("trained", [0, 1])
def test_matmul_finds_the_gradient_of_either_side_alone(trained):
    sides = [Tensor(np.ones(shape), i == trained) for i, shape in enumerate([(2, 3), (3, 5)])]
    (sides[0] @ sides[1]).sum().backward()
    assert (sides[trained].grad == [5, 2][trained]).all()


@pytest.mark.parametrize("shape", [(), (4,), (4, 3)])
def test_matmul_names_the_shapes_that_do_not_fit(shape):
    with pytest.raises(ValueError, match=r"cannot multiply shapes \(2, 3\) and"):
        Tensor(np.ones((2, 3))) @ np.ones(shape)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("index", [np.array([[2, -1], [0, 2]]), np.array([True, False, True])])
def test_each_picked_row_gets_its_gradient(index, order):
    x = Tensor(np.zeros((3, 2)), requires_grad=True)
    x.data = np.asarray(x.data, order=order)
    (x[index] * [1, 10]).sum().backward()
    assert x.grad.tolist() == [[1, 10], [0, 0], [1, 10] if index.dtype == bool else [3, 30]]
