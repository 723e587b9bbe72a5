import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import nnrnn
from nnrnn import Tensor

X = np.random.default_rng(0).normal(size=(3, 4))

EINSUMS = {
    "ij,jk": [(2, 3), (3, 4)],
    "ba": [(2, 3)],
    "ii": [(3, 3)],
    "iij->ji": [(3, 3, 2)],
    "i,j->ji": [(2,), (3,)],
    "bhi, hio -> bho": [(4, 2, 3), (2, 3, 5)],
    "bi,oij,bj->bo": [(4, 2), (5, 2, 3), (4, 3)],
    "ij,kl->": [(2, 3), (4, 5)],
    "ij,ij->i": [(2, 1), (2, 3)],
    "...i,...i": [(4, 1, 3), (2, 3)],
    "i...j,j->...i": [(2, 4, 5, 3), (3,)],
    "i,->i": [(3,), ()],
}


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum_has_numpys_value_and_the_right_gradient(subscripts):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in EINSUMS[subscripts]]
    result = np.einsum(subscripts, Tensor(arrays[0], requires_grad=True), *arrays[1:])
    assert_allclose(result.data, np.einsum(subscripts, *arrays), rtol=1e-12, strict=True)
    nnrnn.gradcheck(lambda *operands: np.einsum(subscripts, *operands), *arrays)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.einsum("ii", x),
        lambda x: np.einsum("ij,jk", x, x),
        lambda x: np.einsum("ij->k", x),
        lambda x: np.einsum(x, [0, 1]),
        lambda x: np.tensordot(x, x[:1, :1], 1),
    ],
)
def test_a_call_that_numpy_refuses_or_that_has_no_derivative_raises(call):
    with pytest.raises((TypeError, ValueError)):
        call(Tensor(X, requires_grad=True))


def test_a_sparse_matrix_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match="toarray"):
        Tensor(X) @ scipy.sparse.csr_array(np.eye(4))
