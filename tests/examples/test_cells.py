"""The gallery in examples/cells. Each cell is also held to another form of its equations."""

import numpy as np
import pytest
from scipy.special import expit

import nnrnn
from tests.examples.scripts import EXAMPLES, figure, load, run

NAMES = ["lru", "mamba", "slstm", "mlstm", "deltanet", "spiking"]
X = np.random.default_rng(0).normal(size=(3, 7, 8))
CAUSAL = np.tri(7)  # [t, s] is 1 if step t may read step s


@pytest.fixture
def gallery(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "cells")
    return load("cells/run")


def outputs(cell, x=X):
    return nnrnn.Recurrent(cell.astype(np.float64))(x)[0].data


def gate_weights(i, f):
    """Without a stabiliser, the weight that step t gives to step s, as `(batch, t, s, units)`."""
    kept = np.cumsum(np.log(expit(f)), axis=1)
    return np.exp(kept[:, :, None] - kept[:, None] + i[:, None]) * CAUSAL[..., None]


def test_the_runner_knows_every_file(gallery):
    files = {path.stem for path in (EXAMPLES / "cells").glob("*.py")} - {"run", "conv_lstm"}
    assert files == set(gallery["CELLS"]) == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_both_engines_give_the_same_outputs_and_gradients(gallery, name):
    layer = nnrnn.Stack(gallery["CELLS"][name](8)).astype(np.float64)
    results = []
    for compiled in False, True:
        y, _ = layer.compile(compiled)(3 * X, lengths=[7, 4, 6])
        results.append([y.data, *nnrnn.grad((y * X).sum(), layer.parameters())])
    for on_numpy, on_compiled in zip(*results, strict=True):
        on_numpy, on_compiled = nnrnn.data_of(on_numpy), nnrnn.data_of(on_compiled)
        assert on_numpy.any()
        np.testing.assert_allclose(on_compiled, on_numpy, rtol=1e-8, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_cell_passes_its_checks_and_starts_to_learn(gallery, capsys, name):
    output = run("cells/run", capsys, name, "--epochs", 2, "--hidden", 32, "--score", "validation")
    assert "checks: passed" in output
    assert figure(output, "validation accuracy") > 0.5


def test_the_lru_is_a_convolution_with_powers_of_its_eigenvalues(gallery):
    cell = gallery["LRU"](8, modes=5)
    y, w = outputs(cell), cell.state_dict()
    lam = np.exp(-np.exp(w["nu_log"]) + 1j * np.exp(w["theta_log"]))
    assert np.all((abs(lam) > 0.8) & (abs(lam) < 0.99))
    powers = lam ** np.subtract.outer(range(7), range(7))[..., None] * CAUSAL[..., None]
    h = np.einsum("tsn,bsn->btn", powers * np.exp(w["gamma_log"]), X @ w["B"].T)
    np.testing.assert_allclose(y, (h @ w["C"].T).real + w["D"] * X)


def test_the_selective_ssm_is_a_sum_over_the_past():
    cell = load("cells/mamba")["SelectiveSSM"](8, modes=3, rank=2)
    y, delta = outputs(cell), np.logaddexp(0, cell.up(cell.down(X)).data)
    time = np.cumsum(delta, axis=1)
    decay = np.exp((time[:, None] - time[:, :, None])[..., None, :] * np.exp(cell.A_log.data))
    terms = CAUSAL, decay, cell.C(X).data, cell.B(X).data, delta * X
    np.testing.assert_allclose(y, np.einsum("ts,btsnd,btn,bsn,bsd->btd", *terms) + X)


def test_the_slstm_is_a_weighted_mean_that_its_stabiliser_does_not_change(gallery):
    cell = gallery["SLSTM"](8)
    h = outputs(cell)
    h_prev = np.pad(h[:, :-1], [(0, 0), (1, 0), (0, 0)])
    z, i, f, o = np.split((cell.W(X) + cell.R(h_prev)).data, 4, axis=-1)
    weights = gate_weights(i, f)
    np.testing.assert_allclose(
        h, expit(o) * (weights * np.tanh(z)[:, None]).sum(2) / weights.sum(2)
    )


def test_the_mlstm_equals_its_parallel_form(gallery):
    cell = gallery["MLSTM"](8, heads=2)
    h = outputs(cell, 2 * X)
    q, k, v, o = np.moveaxis(cell.vectors(2 * X).data.reshape(3, 7, 4, 2, 4), 2, 0)
    scores = gate_weights(*np.split(cell.scalars(2 * X).data, 2, axis=-1))
    scores = scores * np.einsum("bthd,bshd->btsh", q, k / 2)
    total = abs(scores.sum(axis=2))[..., None]
    assert total.min() < 1 < total.max()
    expected = expit(o) * np.einsum("btsh,bshd->bthd", scores, v) / np.maximum(total, 1)
    np.testing.assert_allclose(h, expected.reshape(X.shape))


def test_deltanet_replaces_the_value_under_a_key(gallery):
    cell = gallery["DeltaNet"](4, heads=1)
    key, value = np.diag([20.0, 20, 0, 0]), np.diag([0.0, 0, 1, 1])
    cell.qkv.weight.data[...] = np.concatenate([key, key, value])
    cell.beta.weight.data[...], cell.beta.bias.data[...] = 0, 30
    x = np.array([[[1.0, 0, 2, 3], [0, 1, 4, 5], [1, 0, 6, 7]]])
    _, state = nnrnn.Recurrent(cell)(x)
    np.testing.assert_allclose(state.S.data[0, 0, :2, 2:], [[6, 7], [4, 5]], atol=1e-5)


def test_a_spike_is_binary_and_has_the_slope_of_its_smooth_twin():
    script, u = load("cells/spiking"), nnrnn.Tensor(X, requires_grad=True)
    assert np.array_equal(script["spike"](u).data, X > 0)
    slopes = [nnrnn.grad(script[name](u).sum(), [u])[0] for name in ("spike", "smooth_spike")]
    np.testing.assert_allclose(*map(nnrnn.data_of, slopes))
