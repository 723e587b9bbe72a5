import sys

import numpy as np
import onnx
import pytest

import nnrnn
from nnrnn import (
    GRU,
    LSTM,
    RNN,
    Bidirectional,
    Embedding,
    GRUCell,
    LayerNorm,
    Linear,
    LSTMCell,
    Network,
    PeepholeLSTMCell,
    Reverse,
    RNNCell,
    Stack,
)
from nnrnn.interop import from_onnx, state_from_torch, to_onnx
from tests.interop.parity import close

BODIES = {
    "lstm": lambda: LSTM(3, 4, 2, dropout=0.5, recurrent_dropout=0.5),
    "bidirectional lstm": lambda: LSTM(3, 2, 2, bidirectional=True),
    "gru": lambda: GRU(3, 2, 2, bidirectional=True),
    "gru, reset before": lambda: GRU(3, 4, reset_after=False),
    "gru, no bias": lambda: GRU(3, 4, bias=False),
    "relu": lambda: RNN(3, 2, nonlinearity="relu", bidirectional=True),
    "peepholes, reversed": lambda: Reverse(PeepholeLSTMCell(3, 4)),
    "learnt state": lambda: LSTM(3, 2, 2, bidirectional=True, learn_initial_state=True),
    "unlike sides": lambda: Bidirectional(RNNCell(3, 1), GRUCell(3, 3)),
    "deep sides": lambda: Bidirectional(GRU(3, 2, 2), LSTM(3, 2, 2)),
    "one side": lambda: Bidirectional(reverse=GRUCell(3, 4)),
    "reversed pair": lambda: Reverse(LSTM(3, 2, bidirectional=True)),
    "sum": lambda: Bidirectional(GRUCell(3, 4), GRUCell(3, 4), "sum"),
    "mean": lambda: Bidirectional(GRUCell(3, 4), LSTMCell(3, 4), "mean"),
    "product": lambda: Bidirectional(RNNCell(3, 4), LSTMCell(3, 4), "product"),
    "depends": lambda: (
        Stack(LayerNorm(3), Linear(3, 5, bias=False), nnrnn.relu, LSTMCell(5, 2))
        .add(GRUCell(5, 3), reverse=True, depends=2)
        .add(Linear(5, 4), depends=(2, 1))
        .add(np.tanh)
    ),
}


def randomised(model):
    rng = np.random.default_rng(1)
    for parameter in model.parameters():
        parameter.data[...] = rng.uniform(-0.8, 0.8, parameter.shape)
    return model


def runner(proto):
    onnx.checker.check_model(proto, full_check=True)
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(proto.SerializeToString(), options)
    return lambda **inputs: session.run(None, inputs)


def batch(size, steps):
    return np.random.default_rng(size).standard_normal((size, steps, 3), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("readout", nnrnn.models.READOUTS)
@pytest.mark.parametrize("body", BODIES)
def test_onnx_runtime_gives_our_predictions_at_other_sizes_and_lengths(body, readout):
    model = randomised(Network(BODIES[body](), Linear(4, 2), readout))
    ragged, full = runner(to_onnx(model)), runner(to_onnx(model, lengths=False))
    assert model.training
    model.eval()
    for lengths, steps in [([5, 0, 1, 3], 5), ([2, 4], 7), ([1], 1), ([0, 0], 2)]:
        x, lengths = batch(len(lengths), steps), np.array(lengths)
        close(model(x), full(x=x)[0], 1e-5)
        x[np.arange(steps) >= lengths[:, None]] = np.nan
        close(model(x, lengths=lengths), ragged(x=x, lengths=lengths)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_a_bare_layer_gives_its_output_at_every_step(body):
    layer, x, lengths = randomised(BODIES[body]()).eval(), batch(3, 5), np.array([2, 5, 0])
    close(layer(x, lengths=lengths)[0], runner(to_onnx(layer))(x=x, lengths=lengths)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "head", [nnrnn.sigmoid, nnrnn.tanh, nnrnn.softplus, nnrnn.softmax, nnrnn.log_softmax]
)
def test_token_ids_go_in_whatever_pads_them(head):
    model = Network(Stack(Embedding(7, 3), GRU(3, 4)), head, "every_step")
    x, lengths = np.array([[1, 6, 2], [5, -100, 99]]), np.array([3, 1])
    close(model(x, lengths=lengths), runner(to_onnx(model))(x=x, lengths=lengths)[0], 1e-5)


@pytest.mark.slow
def test_the_state_goes_in_and_out_and_an_empty_row_keeps_it():
    layer, x, lengths = LSTM(3, 4, bidirectional=True), batch(3, 4), np.array([4, 0, 2])
    h, c = np.random.default_rng(0).standard_normal((2, 2, 3, 4), np.float32)
    run = runner(to_onnx(layer, state=True))
    y, h_out, c_out = run(x=x, lengths=lengths, lstm_0_h_in=h, lstm_0_c_in=c)
    ours, final = layer(x, state_from_torch(layer, (h, c)), lengths=lengths)
    close(ours, y, 1e-5)
    for side, state in enumerate(final[0]):
        close(state.h, h_out[side], 1e-5)
        close(state.c, c_out[side], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_every_graph_is_valid_and_its_nodes_come_back_with_every_recurrent_weight(body, tmp_path):
    layer = randomised(BODIES[body]())
    onnx.checker.check_model(to_onnx(Network(layer), state=True), full_check=True)
    to_onnx(layer, tmp_path / "layer.onnx")

    def weights(layers):
        found = [m for top in layers for _, m in top.named_modules() if type(m) is nnrnn.Recurrent]
        return sorted(p.data.tobytes() for module in found for p in module.parameters())

    assert weights(from_onnx(tmp_path / "layer.onnx").values()) == weights([layer])


@pytest.mark.slow
@pytest.mark.parametrize("readout", ["final", "every_step"])
def test_a_stack_can_be_the_head(readout):
    model = Network(GRU(3, 4), Stack(Linear(4, 5), np.tanh, Linear(5, 2)), readout)
    x, lengths = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("f"), np.array([5, 2])
    session = pytest.importorskip("onnxruntime").InferenceSession(
        to_onnx(model).SerializeToString()
    )
    (y,) = session.run(None, {"x": x, "lengths": lengths})
    np.testing.assert_allclose(y, model(x, lengths=lengths).data, atol=1e-5)


def test_the_graph_holds_only_what_its_outputs_need():
    graph = to_onnx(Network(GRUCell(3, 4))).graph
    read = {name for node in graph.node for name in node.input} | {"y", ""}
    assert {name for node in graph.node for name in node.output} <= read
    assert [node.op_type for node in graph.node].count("GRU") == 1


def test_float64_and_tokens_are_kept_in_the_graphs_types():
    proto = to_onnx(Stack(Embedding(5, 3), GRU(3, 4)).astype(np.float64))
    onnx.checker.check_model(proto, full_check=True)
    assert proto.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT64
    assert from_onnx(proto)["gru_0"].dtype == np.float64


class Doubled(Network):
    def decode(self, features):
        return 2 * features


class Skipping(Stack):
    def run(self, x, state, steps):
        return x, state


class Called(GRU):
    def __call__(self, x):
        return super().__call__(2 * x)


def patched(module, method):
    setattr(module, method, lambda *args: None)
    return module


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Called(3, 4), "Called"),
        (lambda: patched(GRU(3, 4), "forward"), "GRU has code"),
        (lambda: Stack(patched(GRU(3, 4), "run")), "GRU has code"),
        (lambda: patched(Network(GRU(3, 4)), "decode"), "Network has code"),
        (lambda: Network(GRU(3, 4), lambda h: {"a b": h, "a_b": -h}), "y_a_b"),
        (lambda: Doubled(LSTM(3, 4)), "Doubled"),
        (lambda: Skipping(LSTM(3, 4)), "Skipping"),
        (lambda: Stack(GRU(3, 4), lambda y: y - y.mean(axis=1, keepdims=True)), "lambda"),
        (lambda: Stack(GRU(3, 4), lambda y: y[:, ::-1]), "lambda"),
        (lambda: Stack(GRU(3, 4), lambda y: y - y.mean(axis=0)), "lambda"),
        (lambda: Stack(GRU(3, 4), lambda y: y / y.shape[1]), "size of its input"),
        (lambda: Stack(GRU(3, 4), lambda y: y + nnrnn.init.uniform(4, 1)), "random numbers"),
        (lambda: Stack(GRU(3, 4), lambda y: y[:, 0]), "one value for each step"),
        (lambda: Stack(GRU(3, 4), lambda y: y.astype(int) << 1), "left_shift"),
        (lambda: Stack(GRU(3, 4), GRU(3, 4)), "reads 3 features"),
        (lambda: nnrnn.Residual(GRU(3, 1)), "keep the shape"),
        (lambda: Network(Stack(Linear(3, 4))), "no final summary"),
        (lambda: Stack(np.tanh), "no parameters"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name_and_the_old_file_is_kept(build, name, tmp_path):
    path = tmp_path / "old.onnx"
    path.write_text("old")
    with pytest.raises(ValueError, match=f"(?s)to_onnx.*{name}"):
        to_onnx(build(), path)
    assert path.read_text() == "old"


def test_only_sequence_models_are_taken():
    with pytest.raises(TypeError, match="got Linear"):
        to_onnx(Linear(3, 4))


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"\.\[onnx\]"):
        to_onnx(LSTM(3, 4))


@pytest.mark.slow
def test_the_graph_refuses_a_negative_token_id():
    runtime = pytest.importorskip("onnxruntime")
    graph = to_onnx(Stack(Embedding(4, 2), GRU(2, 2)), lengths=False)
    with pytest.raises(Exception, match="out of data bounds"):
        runtime.InferenceSession(graph.SerializeToString()).run(None, {"x": np.array([[1, -1]])})
