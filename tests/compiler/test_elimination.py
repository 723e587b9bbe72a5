"""Large matrices, which a kernel eliminates, against NumPy's own linear algebra."""

import numpy as np
import pytest

import nnrnn
from nnrnn.autograd.trees import leaves
from nnrnn.trace import Tracing
from nnrnn.trace.graph import nodes_of
from tests.compiler.harness import Scratch
from tests.recurrent.common import leaf, normal

pytestmark = pytest.mark.slow


def definite(a):
    return a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)


CALLS = {
    "solve": lambda a: np.linalg.solve(a, a[..., :3] ** 2),
    "solve for a vector": lambda a: np.linalg.solve(a, np.arange(a.shape[-1], dtype=a.dtype)),
    "solve, broadcast": lambda a: np.linalg.solve(a[:, :1], np.sin(a)),
    "inv": np.linalg.inv,
    "slogdet": lambda a: tuple(np.linalg.slogdet(a)),
    "cholesky": lambda a: np.linalg.cholesky(definite(a) + np.triu(a, 1)),
    "upper cholesky": lambda a: np.linalg.cholesky(definite(a) + np.tril(a, -1), upper=True),
}


def each_step(function, x, compile=True):
    return nnrnn.scan(lambda a, _: (function(a), None), x, None, compile=compile)[0]


@pytest.mark.parametrize(("size", "dtype"), [(9, np.float32), (22, np.float64)])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name, size, dtype):
    array, outcomes = normal(2, 2, 2, size, size).astype(dtype), []
    for compiled in True, False:
        x = leaf(array)
        results = leaves(each_step(CALLS[name], x, compiled))
        sum((part**2).sum() for part in results).backward()
        outcomes.append([x.grad, *(part.data for part in results)])
    for found, expected in zip(*outcomes, strict=True):
        assert found.dtype == dtype
        tolerance = 1e4 * np.finfo(dtype).eps * abs(expected).max()
        np.testing.assert_allclose(found, expected, 0, tolerance)


def test_a_matrix_with_no_answer_gives_nan_and_leaves_the_others_alone():
    x = normal(4, 1, 12, 12)
    x[1, 0, 5] = 0.3 * x[1, 0, 2] - 1.7 * x[1, 0, 9]
    x[2, 0, :, 4], x[3, 0, 7, 7] = 0, np.nan
    inverse, determinant = each_step(lambda a: (np.linalg.inv(a), np.linalg.det(a)), x)
    np.testing.assert_allclose(inverse[0], np.linalg.inv(x[0]))
    assert np.isnan(inverse[1:]).all()
    np.testing.assert_allclose(determinant[:, 0], [np.linalg.det(x[0, 0]), 0, 0, np.nan])
    assert np.isnan(each_step(np.linalg.cholesky, x)).all()


def test_the_graph_does_not_grow_with_the_matrix():
    def nodes(size):
        tracing = Tracing(np.dtype(float))
        a = tracing.rows((size, size), np.dtype(float))
        return len(nodes_of(tracing.nodes([np.linalg.inv(a), np.linalg.cholesky(a)])))

    assert nodes(10) == nodes(100)


def test_an_export_still_writes_the_elimination_out():
    onnx = pytest.importorskip("onnx")

    def solved(cell, x, h):
        return np.linalg.solve(x[:, None] * cell.w + 4 * np.eye(9), h[..., None] + 1)[..., 0]

    model = nnrnn.interop.to_onnx(nnrnn.Recurrent(Scratch(solved, width=9)))
    onnx.checker.check_model(model)
