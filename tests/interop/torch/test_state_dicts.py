"""`from_torch` on plain arrays. Nothing here needs PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnrnn
from nnrnn.interop import from_torch, state_from_torch
from nnrnn.seeding import generator
from tests.interop.parity import close, network_parameter, stack_gradient

PATH = Path(__file__).with_name("vectors.npz")
with np.load(PATH) as file:
    VECTORS = dict(file)


def under(prefix):
    return {k.removeprefix(prefix): v for k, v in VECTORS.items() if k.startswith(prefix)}


@pytest.mark.parametrize("name", ["one_way", "two_way", "RNN", "LSTM", "GRU"])
def test_outputs_and_all_gradients_equal_those_stored_from_pytorch(name, engine):
    options = {"nonlinearity": "tanh"} if name == "RNN" else {}
    model = engine(from_torch(VECTORS, prefix=f"{name}.weights", **options))
    stored, is_network = under(f"{name}."), name.endswith("way")
    x = nnrnn.Tensor(stored["x"], requires_grad=True)
    y = model(x) if is_network else model(x)[0]
    y.backward(stored["dy"])
    close(y, stored["y"])
    close(x.grad, stored["dx"])
    for key, grad in under(f"{name}.grad.").items():
        close(
            network_parameter(model, key).grad if is_network else stack_gradient(model, key), grad
        )


@pytest.mark.slow
def test_arrays_load_none_of_the_optional_packages():
    code = (
        "import sys, numpy, nnrnn.interop as i;"
        "i.from_torch(numpy.load(sys.argv[1]), prefix='GRU.weights');"
        "assert not {'torch', 'onnx', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, PATH], check=True)


@pytest.mark.parametrize(
    ("prefix", "kind"),
    [
        ("two_way.weights", nnrnn.LSTMNetwork),
        ("two_way.weights.reverse_lstm.", nnrnn.StackedLSTM),
        ("one_way.weights.stacked_lstm", nnrnn.StackedLSTM),
        ("two_way.weights.stacked_lstm.layers.1", nnrnn.LayerNormLSTMCell),
        ("two_way.weights.stacked_lstm.layers.1.layer_norm_x", nnrnn.LayerNorm),
        ("two_way.weights.fc", nnrnn.Linear),
        ("GRU.weights", nnrnn.GRU),
    ],
)
def test_a_prefix_picks_one_part(prefix, kind):
    assert type(from_torch(VECTORS, prefix=prefix)) is kind


def test_a_prefix_that_every_key_shares_is_dropped():
    model = from_torch({f"module._orig_mod.{k}": v for k, v in under("two_way.weights.").items()})
    assert model.readout == "last_step"
    close(model(VECTORS["two_way.x"]), VECTORS["two_way.y"])


def test_a_prefix_reaches_into_a_nested_training_checkpoint():
    weights = {f"module.gru.{k}": v for k, v in under("GRU.weights.").items()}
    saved = {"step": 3, "model_state": weights, "optimizer_state": {0: {"lr": 0.1}}}
    for prefix in ("model_state", "model_state.module.gru"):
        close(from_torch(saved, prefix=prefix)(VECTORS["GRU.x"])[0], VECTORS["GRU.y"])
    with pytest.raises(ValueError, match=r"modules are \['model_state.module.gru'\]"):
        from_torch(saved, prefix="gru")


def test_options_supply_what_a_state_dict_does_not_record():
    model = from_torch(under("two_way.weights."), dropout=0.25, readout="final")
    assert (model.dropout.p, model.readout) == (0.25, "final")
    table = {"weight": np.arange(6.0).reshape(3, 2)}
    embedding = from_torch(table, kind="Embedding", padding_id=1)
    close(embedding([1]), table["weight"][1:2])
    assert from_torch(table, kind="Linear").bias is None


@pytest.mark.parametrize(
    ("dtype", "kept"), [("f2", "f4"), ("f4", "f4"), (">f4", "f4"), ("f8", "f8"), (">f8", "f8")]
)
def test_the_dtype_is_kept_and_halves_are_widened(dtype, kept):
    arrays = {k: np.asfortranarray(v.astype(dtype)) for k, v in under("LSTM.weights.").items()}
    layer = from_torch(arrays)
    assert {p.dtype for p in layer.parameters()} == {np.dtype(kept)}
    total = arrays["bias_ih_l0"].astype(kept) + arrays["bias_hh_l0"].astype(kept)
    close(layer[0].forward_layer.cell.bias, total, 0)


def test_importing_shares_no_memory_and_draws_no_random_numbers():
    before, arrays = generator().bit_generator.state, under("GRU.weights.")
    layer = from_torch(arrays)
    assert generator().bit_generator.state == before
    assert not any(np.shares_memory(p.data, a) for p in layer.parameters() for a in arrays.values())


@pytest.mark.slow
def test_an_open_safetensors_file_is_read(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    pytest.importorskip("safetensors.numpy").save_file(under("GRU.weights."), tmp_path / "gru")
    with safetensors.safe_open(tmp_path / "gru", "np") as file:
        close(from_torch(file)(VECTORS["GRU.x"])[0], VECTORS["GRU.y"])


LSTM = under("LSTM.weights.")


def without(key):
    return {k: v for k, v in LSTM.items() if k != key}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (under("RNN.weights."), "nonlinearity"),
        ({"weight": np.ones((3, 2))}, "kind="),
        ({"weight": np.ones((3, 2, 2)), "bias": np.ones(3)}, "2-dimensional"),
        ({"model": LSTM, "epoch": 3}, r"'epoch'.*prefix= one of \['model'\]"),
        ({"enc_w_ih": np.ones((3, 2))}, r"keys are \['enc_w_ih'\]"),
        ({f"rnn.{k}": v for k, v in LSTM.items()} | {"scale": 1.0}, r"'scale'.*\['rnn'\]"),
        (LSTM | {"weight_hh_l0_raw": np.ones(3)}, "weight_hh_l0_raw: no such"),
        (LSTM | {"weight_ih_l2": np.ones((12, 6))}, "weight_ih_l2: no such"),
        (LSTM | {"bias_ih_l0": np.ones(1)}, r"bias_ih_l0: got shape \(1,\)"),
        (LSTM | {"bias_ih_l0": np.ones(12, np.int8)}, "bias_ih_l0: got dtype int8"),
        (LSTM | {"weight_hh_l0": np.ones((12, 5))}, "square gates"),
        (without("bias_hh_l0_reverse"), "bias_hh_l0_reverse: missing"),
        (without("weight_hh_l0"), "named weight_hh_l0"),
    ],
)
def test_arrays_that_cannot_be_honoured_are_refused_by_name(arrays, message):
    with pytest.raises(ValueError, match=message):
        from_torch(arrays)


def test_a_path_is_not_a_state_dict():
    with pytest.raises(TypeError, match="module or a state dict"):
        from_torch("model.pt")


def test_states_are_read_level_by_level_with_the_forward_side_first():
    h, c = np.arange(2 * 4 * 5 * 3.0).reshape(2, 4, 5, 3)
    state = state_from_torch(nnrnn.LSTM(2, 3, 2, dropout=0.5, bidirectional=True), (h, c))
    close(state[0].reverse.h, h[1])
    close(state[1].forward.c, c[2])
    close(state_from_torch(nnrnn.GRUCell(2, 3), h[0]).h, h[0])
    assert state_from_torch(nnrnn.GRU(2, 3), None) is None


@pytest.mark.parametrize("shapes", [[(2, 5, 3)], [(1, 5, 3)] * 2, [(2, 3)] * 2, [(2, 5, 4)] * 2])
def test_a_state_for_another_layer_is_refused(shapes):
    with pytest.raises(ValueError, match="expected"):
        state_from_torch(nnrnn.LSTM(2, 3, 2), [np.zeros(shape) for shape in shapes])
