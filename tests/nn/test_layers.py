import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Dropout, Embedding, LayerNorm, Linear, Tensor
from nnrnn.nn import init
from tests.recurrent.common import assert_same, normal, outcome


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 4, 3), (0, 3), (2, 0, 3)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_equals_the_product_written_out(shape, bias):
    layer = Linear(3, 2, bias=bias).astype(np.float64)
    x = Tensor(np.random.default_rng(0).normal(size=shape), requires_grad=True)
    results = []
    for y in (layer(x), x @ layer.weight.T + (layer.bias if bias else 0)):
        np.sin(y).sum().backward()
        results.append([y.data, x.grad, *(p.grad for p in layer.parameters())])
        layer.zero_grad()
        x.grad = None
    for got, expected in zip(*results, strict=True):
        assert_allclose(got, expected, atol=1e-14, strict=True)


def test_layer_norm_starts_by_standardising_each_row():
    x = np.random.default_rng(0).normal(5, 3, (4, 6))
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1)
    assert_allclose(LayerNorm(6, eps=0.1)(x).data, expected, atol=1e-6)


def test_a_repeated_token_gets_both_gradients_and_padding_gets_none():
    table = Embedding(4, 2, padding_id=3)
    ids = np.array([[0, 0], [2, 3]])
    vectors = table(ids)
    assert_array_equal(vectors.data, table.weight.data[ids])
    ids[...] = 1
    vectors.sum().backward()
    assert_array_equal(table.weight.grad[:, 0], [2, 0, 1, 0])
    assert not vectors.data[1, 1].any()


@pytest.mark.parametrize("token", [-1, 3, 0.5, np.nan])
def test_a_token_outside_the_table_is_an_error(token):
    with pytest.raises(ValueError, match=f"from 0 to 2, but got {token}"):
        Embedding(3, 2)([0, token])


@pytest.mark.parametrize("ids", [[2.0, 0.0], np.array([2, 0], ">u2"), Tensor([2, 0])])
def test_token_ids_may_have_any_numeric_type(ids):
    table = Embedding(3, 2)
    assert_array_equal(table(ids).data, table.weight.data[[2, 0]])


def test_dropout_scales_what_it_keeps_and_masks_the_gradient_alike():
    x = Tensor(np.ones((100, 100), np.float32), requires_grad=True)
    y = Dropout(0.2)(x)
    y.sum().backward()
    assert set(y.data.flat) == {0, 1.25}
    assert (y.data == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert_array_equal(x.grad, y.data, strict=True)


def test_dropout_at_its_extremes():
    x = np.ones(8)
    assert_array_equal([Dropout(0.5).eval()(x), Dropout(0)(x), Dropout(1)(x)], [x, x, 0 * x])


def test_a_variational_mask_is_fixed_over_time_and_differs_by_row_and_call():
    layer, x = Dropout(0.5, variational=True), np.ones((2, 5, 32))
    y = layer(x)
    assert (y == y[:, :1]).all()
    assert (y[0] != y[1]).any() and (y != layer(x)).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Linear(0, 2), ValueError, "input_size must be at least 1"),
        (lambda: Linear(2, 2.0), TypeError, "output_size must be a whole number"),
        (lambda: Linear(2, 2, bias="false"), TypeError, "bias must be True or False"),
        (lambda: LayerNorm(1), ValueError, "size must be at least 2"),
        (lambda: LayerNorm(2, eps=-1), ValueError, "eps must be a number"),
        (lambda: Dropout(20), ValueError, "p must be from 0 to 1"),
        (lambda: Dropout("0.2"), TypeError, "p must be a number"),
        (lambda: Embedding(3, 2, padding_id=3), ValueError, "from 0 to 2"),
        (lambda: Linear(2, 2)(np.ones((2, 3))), ValueError, r"2 features.*\(2, 3\)"),
        (lambda: Linear(2, 2)([[1, 2], [3]]), ValueError, "not a rectangular array"),
        (lambda: Linear(2, 2)(["a", "b"]), TypeError, "x must hold numbers"),
        (lambda: Linear(2, 2)(None), TypeError, "x must hold numbers"),
        (lambda: Linear(2, 2)([1j, 2]), TypeError, "x is complex"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_masked_elements_never_count_as_data():
    y = Linear(2, 1)(np.ma.array([[1, 2], [3, 4]], mask=[[0, 0], [0, 1]]))
    assert_array_equal(np.isnan(y.data), [[False], [True]])


@pytest.mark.slow
def test_arrays_of_other_libraries_give_the_same_result():
    pd, da = pytest.importorskip("pandas"), pytest.importorskip("dask.array")
    layer, x = Linear(3, 2), np.array([[1, 0.5, 1], [2, 1.5, 0]])
    frame = pd.DataFrame({"a": pd.array([1, 2], "Int64"), "b": [0.5, 1.5], "c": [True, False]})
    for other in (frame, da.from_array(x)):
        y = layer(other).data
        assert type(y) is np.ndarray
        assert_array_equal(y, layer(x).data)


@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (4, 4)])
def test_orthogonal_matrices_have_equal_singular_values(shape):
    matrix = init.orthogonal(shape, gain=2)
    assert matrix.shape == shape
    assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2)


def test_orthogonal_matrices_favour_no_sign():
    assert abs(np.mean([init.orthogonal((2, 2))[0, 0] for _ in range(200)])) < 0.2


def test_a_seeded_block_repeats_and_leaves_the_outer_generator_alone():
    first = init.uniform(3, 1)
    nnrnn.manual_seed(0)
    with nnrnn.seeded(1):
        inner = init.uniform(3, 1)
    assert_array_equal(init.uniform(3, 1), first)
    with nnrnn.seeded(1):
        assert_array_equal(init.uniform(3, 1), inner)
    assert (inner != first).all()


def test_a_layers_output_and_state_are_not_taken_for_an_input():
    with pytest.raises(TypeError, match=r"returns \(output, state\)"):
        nnrnn.Linear(3, 1)(nnrnn.GRU(2, 3)(np.zeros((1, 4, 2))))


class Squashed(LayerNorm):
    def forward(self, x):
        return np.tanh(super().forward(x)) * self.weight


def test_a_cell_with_its_own_backward_pass_uses_the_forward_of_a_norms_subclass(engine):
    cell, x = nnrnn.LayerNormLSTMCell(2, 3), normal(2, 3, 2)
    cell.norm_c = Squashed(3)
    y, state = engine(nnrnn.Recurrent(cell.astype(np.float64)))(x)
    h = c = np.zeros((2, 3))
    for t in range(3):
        a = cell.norm_x(x[:, t] @ cell.weight_ih.T + cell.bias_ih)
        i, f, g, o = np.split(a + h @ cell.weight_hh.T + cell.bias_hh, 4, axis=-1)
        c = cell.norm_c(nnrnn.sigmoid(f) * c + nnrnn.sigmoid(i) * np.tanh(g))
        h = cell.norm_h(nnrnn.sigmoid(o) * np.tanh(c))
    expected = outcome((h, c), cell.parameters())
    assert_same(outcome((y[:, -1], state.c), cell.parameters()), expected)


def test_a_norms_subclass_whose_parameter_would_get_no_gradient_is_refused():
    cell = nnrnn.LayerNormLSTMCell(2, 3)
    cell.norm_c = Squashed(3)
    cell.norm_c.gain = nnrnn.Parameter([1.0])
    with pytest.raises(TypeError, match="also holds gain"):
        nnrnn.Recurrent(cell)(np.ones((1, 2, 2)))
