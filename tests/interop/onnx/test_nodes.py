"""An exported graph gives NumPy's results at the edges: NaN, infinity and the ends of each type."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Network, Recurrent, Stack
from nnrnn.interop import to_onnx
from nnrnn.interop.onnx.graph import Graph
from nnrnn.interop.onnx.nodes import Translation
from nnrnn.trace.graph import Node
from tests.interop.onnx.test_writer import BODIES, batch, randomised, runner

pytestmark = pytest.mark.slow  # each test needs an oracle
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
PAIRWISE = [np.add, np.multiply, np.maximum, np.minimum, np.less, np.greater_equal, np.not_equal]
SIGNED = [np.subtract, np.floor_divide, np.remainder, np.fmod, np.less_equal, np.greater, np.equal]
SINGLE = [np.negative, np.abs, np.sign, np.floor, np.ceil, np.trunc, np.square]
REDUCTIONS = [np.max, np.min, np.argmax, np.argmin, np.sum, np.any, np.all]


def compare(function, edges, same):
    """`function` gives a dict of results for each step, which holds three of the edge values."""
    x = np.array(list(itertools.product(edges, repeat=3)), edges.dtype)[None]
    model = Network(Stack(lambda x: x), function, "every_step")
    with np.errstate(all="ignore"):
        expected = function(x)
    results = runner(to_onnx(model, lengths=False, example=x))(x=x)
    for (name, ours), theirs in zip(expected.items(), results, strict=True):
        same(theirs, ours, err_msg=name)


def calls(x, pairwise, single, reductions=REDUCTIONS):
    a, b = x[..., 0], x[..., 1]
    results = {f.__name__: f(a, b) for f in pairwise} | {f.__name__: f(a) for f in single}
    results |= {f.__name__: f(x, axis=-1) for f in reductions}
    return results | {"where": np.where(a > b, x[..., 2], a), "moved": x[..., ::-1]}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_of_every_width_agree_with_numpy(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = {low, low + 1, -7, -1, 0, 1, 2, 2**31, 2**32 + 5, high // 2 + 1, high - 1, high}
    edges = np.array(sorted(n for n in edges if low <= n <= high), dtype)

    def function(x):
        product = {"product": x @ np.array([[1, 2], [3, 0], [5, 1]], dtype)}
        return calls(x, PAIRWISE + SIGNED, [*SINGLE, np.invert]) | product

    compare(function, edges, assert_array_equal)


def test_booleans_agree_with_numpy():
    pairwise = [*PAIRWISE, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    compare(lambda x: calls(x, pairwise, [np.invert]), np.array([False, True]), assert_array_equal)


def test_nan_and_infinity_agree_with_numpy():
    single = [*SINGLE, np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.sqrt, np.rint]
    single += [np.isnan, np.isfinite, lambda a: a.astype(bool)]

    def same(theirs, ours, err_msg):
        assert_allclose(theirs, ours, 1e-5, 1e-6, err_msg=err_msg)

    edges = np.float32([np.nan, -np.inf, -1.5, -1, 0, 2, np.inf])
    pairwise = [*PAIRWISE, *SIGNED, np.divide, np.power, np.copysign]
    compare(lambda x: calls(x, pairwise, single), edges, same)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("readout", ["final", "every_step"])
@pytest.mark.parametrize("body", BODIES)
def test_a_nan_goes_through_onnxs_own_nodes_as_far_as_through_ours(body, readout):
    model = randomised(Network(BODIES[body](), None, readout)).eval()
    x, lengths = batch(3, 5), np.array([4, 5, 2])
    x[0, 2, 1] = x[2, 3, 0] = np.nan  # the second is padding
    (y,) = runner(to_onnx(model))(x=x, lengths=lengths)
    assert np.isnan(y[0]).any() and not np.isnan(y[1:]).any()
    assert_allclose(y, model(x, lengths=lengths).data, atol=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_in_the_state_or_the_weights_is_not_hidden(engine):
    layer, x = engine(Recurrent(nnrnn.GRUCell(3, 4))), batch(2, 3)
    h = np.float32([[[0, np.nan, 0, 0], [0, 0, 0, 0]]])
    y, h_out = runner(to_onnx(layer, lengths=False, state=True))(x=x, gru_0_h_in=h)
    ours, state = layer(x, (h[0],))
    assert_allclose(y, ours.data, atol=1e-5)
    assert_allclose(h_out[0], state.h.data, atol=1e-5)
    layer.cell.weight_ih.data[0, 0] = np.nan
    assert_allclose(runner(to_onnx(layer, lengths=False))(x=x)[0], layer(x)[0].data, atol=1e-5)


@pytest.mark.parametrize("readout", ["mean", "last_step", "every_step"])
@pytest.mark.parametrize("dtype", [bool, np.int16, np.uint64])
def test_integer_outputs_are_padded_and_read_out(dtype, readout):
    model = Network(Stack(lambda x: np.floor(abs(3 * x)).astype(dtype)), None, readout)
    x, lengths = batch(3, 4), np.array([3, 0, 4])
    (y,) = runner(to_onnx(model, example=x))(x=x, lengths=lengths)
    assert_allclose(y, model(x, lengths=lengths).data, 1e-6)


@pytest.mark.parametrize(("op", "name"), [("new", "its new"), ("forward_loop", "while_loop")])
def test_a_node_with_no_operator_is_refused_by_name(op, name):
    x = Node("input", (), 1, np.dtype(np.float32))
    with pytest.raises(ValueError, match=name):
        Translation(Graph(), {x: "x"}, [Node(op, (x,), 1, x.dtype)])
