import functools

import numpy as np
import pytest

import nnrnn
from nnrnn import GRU, LSTM, Linear, Network, Recurrent, Stack, per_sample_grads
from nnrnn.training import per_sample
from tests.dynamics.cells import Memory, Rotation

rng = np.random.default_rng(0)
X, LENGTHS = rng.standard_normal((4, 4, 2)), np.array([4, 1, 3, 2])
LABELS, TAGS = np.array([0, 2, 1, 2]), rng.integers(3, size=(4, 4))


def one_by_one(model, x, y, loss, lengths=None, per_step=False):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = []
    for i in range(len(x)):
        options = {} if lengths is None else {"lengths": lengths[i : i + 1]}
        value = loss(model(x[i : i + 1], **options), y[i : i + 1], **(options if per_step else {}))
        rows.append(nnrnn.grad(value, named.values()))
    return {name: np.stack([row[i].data for row in rows]) for i, name in enumerate(named)}


def assert_same(grads, expected):
    assert list(grads) == list(expected)
    for name, grad in grads.items():
        np.testing.assert_allclose(grad, expected[name], rtol=0, atol=1e-11, strict=True)


def count_passes(monkeypatch):
    sizes, forward = [], per_sample.forward

    def counted(model, batch):
        sizes.append(batch.size)
        return forward(model, batch)

    monkeypatch.setattr(per_sample, "forward", counted)
    return sizes


BODIES = {
    "lstm": lambda: LSTM(2, 3),
    "both_directions": lambda: Stack(GRU(2, 2, bidirectional=True), np.tanh, Linear(4, 3)),
    "learnt_start": lambda: Recurrent(nnrnn.LayerNormLSTMCell(2, 3), learn_initial_state=True),
    "recompute": lambda: Recurrent(nnrnn.GRUCell(2, 3), recompute=2),
    "blocks": lambda: Stack(
        nnrnn.Residual(nnrnn.CausalConv1d(2, 2), nnrnn.RMSNorm(2)),
        nnrnn.LayerNorm(2),
        nnrnn.Zoneout(nnrnn.RNNCell(2, 3), 0.3),
    ),
}


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "padded"])
@pytest.mark.parametrize("name", BODIES)
def test_one_pass_gives_the_gradient_of_each_sample_alone(name, lengths, engine, monkeypatch):
    model = Network(BODIES[name](), Linear(3, 3), readout="every_step").astype(np.float64).eval()
    expected = one_by_one(model, X, TAGS, nnrnn.cross_entropy, lengths, per_step=True)
    sizes = count_passes(monkeypatch)
    grads = per_sample_grads(engine(model), X, TAGS, loss=nnrnn.cross_entropy, lengths=lengths)
    assert_same(grads, expected)
    assert sizes == [4]
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_both_layouts_with_an_embedding_a_tied_layer_and_a_frozen_parameter(layout, use_layout):
    use_layout(layout)
    layer = Recurrent(nnrnn.GRUCell(3, 3))
    model = Network(Stack(nnrnn.Embedding(3, 3, padding_id=0), layer, layer), Linear(3, 3))
    model.astype(np.float64).head.bias.requires_grad = False
    expected = one_by_one(model, TAGS, LABELS, nnrnn.cross_entropy, LENGTHS)
    sequences = [row[:length] for row, length in zip(TAGS, LENGTHS, strict=True)]
    grads = per_sample_grads(model.compile(), sequences, LABELS, loss=nnrnn.cross_entropy)
    assert_same(grads, expected)


def test_a_large_compiled_head_is_split_too():
    model = Network(GRU(2, 64), Linear(64, 300), readout="every_step").astype(np.float64)
    expected = one_by_one(model, X, TAGS, nnrnn.cross_entropy)
    assert_same(per_sample_grads(model.compile(), X, TAGS, loss=nnrnn.cross_entropy), expected)


class Mixing(nnrnn.Module):
    def __init__(self):
        self.inner = Network(GRU(2, 3), Linear(3, 3))

    def forward(self, x):
        y = self.inner(x)
        return y + y.mean(axis=0)


def mixed_precision():
    model = Network(GRU(2, 3), Linear(3, 3)).astype(np.float64)
    model.body[0].cell.bias = nnrnn.Parameter(np.ones(9))
    return model


MODELS = {
    "module_that_mixes_rows": lambda: Mixing().astype(np.float64),
    "head_that_mixes_rows": lambda: Network(GRU(2, 3), lambda h: h * h.sum()).astype(np.float64),
    "own_start": lambda: Network(Memory(), Linear(2, 3)).astype(np.float64),
    "complex": lambda: Network(Stack(Rotation(), np.abs), Linear(2, 3), readout="last_step").astype(
        np.float64
    ),
    "mixed_precision": mixed_precision,
}


@pytest.mark.parametrize("name", MODELS)
def test_unusual_models_give_the_gradient_of_each_sample_alone(name, engine):
    model = engine(MODELS[name]())
    expected = one_by_one(model, X, LABELS, nnrnn.cross_entropy)
    assert_same(per_sample_grads(model, X, LABELS, loss=nnrnn.cross_entropy), expected)


def test_any_loss_is_that_of_each_sample_alone(engine):
    model = engine(Network(GRU(2, 3), Linear(3, 3)).astype(np.float64))

    def penalised(output, target):
        return np.sqrt(nnrnn.cross_entropy(output, target)) + (model.head.weight**2).sum()

    weighted = functools.partial(nnrnn.cross_entropy, weight=[1, 2, 5])
    for loss, y in [
        (penalised, LABELS),
        (weighted, LABELS),
        (nnrnn.mse_loss, X[:, :3, 0]),
        (nnrnn.binary_cross_entropy, X[:, :3, 0] > 0),
    ]:
        assert_same(per_sample_grads(model, X, y, loss=loss), one_by_one(model, X, y, loss))


def test_nan_in_one_sample_stays_in_that_sample(engine):
    model, x = engine(Network(GRU(2, 3), Linear(3, 3)).astype(np.float64)), X.copy()
    x[1, 0] = np.nan
    for grad in per_sample_grads(model, x, LABELS, loss=nnrnn.cross_entropy).values():
        assert np.isnan(grad).reshape(4, -1).any(axis=1).tolist() == [False, True, False, False]


@pytest.mark.slow
def test_an_lstm_matches_pytorch(engine):
    torch = pytest.importorskip("torch")
    layer = engine(LSTM(2, 3).astype(np.float64))
    theirs, y = nnrnn.to_torch(layer), rng.standard_normal((4, 4, 3))
    grads = per_sample_grads(layer, X, y, loss=nnrnn.mse_loss)
    for i in range(4):
        loss = ((theirs(torch.tensor(X[i : i + 1]))[0] - torch.tensor(y[i])) ** 2).mean()
        (expected,) = torch.autograd.grad(loss, theirs.weight_hh_l0)
        np.testing.assert_allclose(grads["layers.0.cell.weight_hh"][i], expected, atol=1e-12)


@pytest.mark.slow
def test_the_gradients_can_be_differentiated_by_the_input(engine):
    model = engine(Network(GRU(2, 3), Linear(3, 3)).astype(np.float64))

    def norm(x):
        grads = per_sample_grads(model, x, LABELS, loss=nnrnn.cross_entropy, lengths=[3, 1, 3, 2])
        return sum((grad * grad).sum() for grad in grads.values())

    x, direction = nnrnn.Tensor(X, requires_grad=True), X[::-1]
    expected = (norm(X + 1e-6 * direction) - norm(X - 1e-6 * direction)) / 2e-6
    assert (nnrnn.grad(norm(x), [x])[0].data * direction).sum() == pytest.approx(expected)
    assert nnrnn.jvp(norm, (X,), (direction,))[1].item() == pytest.approx(expected)
    with pytest.raises(TypeError, match="list of tensors"):
        norm(list(x))


def test_bad_input_is_refused():
    model = Network(GRU(2, 3), Linear(3, 3))
    with pytest.raises(ValueError, match="4 sequences but y has 3"):
        per_sample_grads(model, X, LABELS[:3], loss=nnrnn.cross_entropy)
    with pytest.raises(TypeError, match="must return a Tensor"):
        per_sample_grads(model, X, LABELS, loss=nnrnn.accuracy)
    with pytest.raises(TypeError, match="must be an nnrnn Module"):
        per_sample_grads(np.tanh, X, LABELS, loss=nnrnn.mse_loss)
    with pytest.raises(MemoryError, match="GiB"):
        per_sample_grads(LSTM(1, 512), np.ones((600, 1, 1)), np.ones(600), loss=nnrnn.mse_loss)
