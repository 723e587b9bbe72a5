from contextlib import suppress

import numpy as np
import pytest

import nnrnn
from nnrnn import GRU, Network
from nnrnn.checkpoint import CheckpointError, load_checkpoint, save
from nnrnn.training import optim, schedules
from tests.training.common import (
    RAGGED,
    TAGS,
    Count,
    X,
    Y,
    ctrl_c,
    fit,
    loss_that_acts,
    network,
    trained,
)
from tests.training.interrupts import ordinary_interrupts  # noqa: F401


def crash(value):
    raise MemoryError


@pytest.mark.parametrize(
    ("batch", "stop", "saved_epochs"),
    [(0, None, 2), (1, ctrl_c, 0), (5, ctrl_c, 1), (6, ctrl_c, 2), (8, crash, 2)],
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(
    engine, batch, stop, saved_epochs, tmp_path
):
    def run(seed, **changes):
        model = engine(network("every_step", dropout=0.3))
        nnrnn.manual_seed(seed)
        optimizer = optim.AdamW(model.parameters(), 0.3)

        def anneal(history):
            optimizer.lr *= np.float64(0.9)
            model.body[1].p *= 0.5

        options = {"validation": (RAGGED, [1 - y for y in TAGS]), "patience": 3, "epochs": 5}
        options |= {"schedule": schedules.cosine(5), "callback": anneal, "optimizer": optimizer}
        history = fit(model, RAGGED, TAGS, **options | changes)
        return model.state_dict(), optimizer.state_dict(), vars(history)

    with suppress(MemoryError):
        changes = {"loss": loss_that_acts(batch, stop)} if stop else {"epochs": 2}
        run(7, checkpoint=tmp_path / "run.npz", **changes)
    assert load_checkpoint(tmp_path / "run.npz").epoch == saved_epochs
    unbroken = run(7)
    np.testing.assert_equal(run(8, checkpoint=tmp_path / "run.npz"), unbroken)
    np.testing.assert_equal(run(9, checkpoint=tmp_path / "run.npz"), unbroken)  # nothing left to do


def test_resuming_honours_the_settings_that_the_caller_has_changed(tmp_path, capsys):
    path = tmp_path / "run.npz"

    def run(epochs, lr, dropout, frozen):
        model = network(dropout=dropout)
        model.head.freeze(frozen)
        optimizer = lr and optim.Adam(model.parameters(), lr)

        def halve(history):
            if optimizer:
                optimizer.lr /= 2

        options = {"optimizer": optimizer, "callback": halve, "progress": True}
        fit(model, X, Y, epochs=epochs, checkpoint=path, **options)
        saved = load_checkpoint(path)
        return saved.optimizer.lr, saved.model.body[1].p, not saved.model.head.bias.requires_grad

    assert run(1, 0.8, 0.1, True) == (0.4, 0.1, True)
    assert run(2, 0.8, 0.1, True) == (0.2, 0.1, True)
    assert run(3, 0.02, 0.3, False) == (0.01, 0.3, False)
    assert run(4, 0.02, 0.3, False) == (0.005, 0.3, False)
    assert run(5, None, 0.3, False) == (0.005, 0.3, False)
    assert "run.npz after epoch 4.\n" in capsys.readouterr().err


def test_a_run_says_where_it_is_saved_and_where_it_resumes(tmp_path, capsys):
    options = {"checkpoint": tmp_path / "run.npz", "epochs": 2, "progress": True}
    for loss, message in [
        (loss_that_acts(5, ctrl_c), f"saved in {tmp_path / 'run.npz'}"),
        (nnrnn.cross_entropy, "after batch 2 of epoch 2."),
        (nnrnn.cross_entropy, "after epoch 2. No epochs are left"),
    ]:
        fit(network(), X, Y, loss=loss, **options)
        assert message in capsys.readouterr().err


def test_the_history_has_an_entry_for_epochs_that_were_not_measured(tmp_path):
    measured = {"validation": (X, Y), "metric": nnrnn.accuracy}
    for epochs, options in enumerate([{}, measured, {"validation": (X, Y)}, {}], 1):
        history = fit(network(), X, Y, epochs=epochs, checkpoint=tmp_path / "run.npz", **options)
    assert np.isfinite(history.validation_loss).tolist() == [False, True, True, False]
    assert np.isfinite(history.metric).tolist() == [False, True, False, False]


def test_the_file_of_another_run_is_neither_resumed_nor_overwritten(tmp_path):
    path, model = tmp_path / "run.npz", network()
    for write, message in [
        (lambda: fit(network(), X, 1 - Y, checkpoint=path), "other training data"),
        (lambda: fit(Network(GRU(2, 2)), X, Y, checkpoint=path), "does not fit"),
        (lambda: save(network(), path), "no run to resume"),
        (lambda: path.write_text("notes"), "not an .npz"),
    ]:
        write()
        before = path.read_bytes()
        with pytest.raises(CheckpointError, match=message):
            fit(model, X, Y, epochs=3, checkpoint=path)
        assert path.read_bytes() == before
        path.unlink()
    np.testing.assert_equal(model.state_dict(), network().state_dict())


def test_the_same_numbers_cut_into_other_sequences_are_other_data(tmp_path):
    y, path = X[..., 0] > 0, tmp_path / "run.npz"
    trained(X, y, "every_step", checkpoint=path)
    with pytest.raises(CheckpointError, match="other training data"):
        trained(X.reshape(5, 6, 2), y.reshape(5, 6), "every_step", checkpoint=path)


@pytest.mark.parametrize("position", [-1, 4, 11])
def test_a_place_outside_the_epoch_is_refused(tmp_path, position):
    trained(X, Y, checkpoint=(path := tmp_path / "run.npz"))
    model, optimizer, _, extra = load_checkpoint(path)
    extra["fit"]["position"] = position
    save(model, path, optimizer=optimizer, extra=extra)
    with pytest.raises(CheckpointError, match="place in the epoch"):
        trained(X, Y, epochs=2, checkpoint=path)


def fit_while_validation_worsens(path, labels, **options):
    model, weights = network(), []
    options |= {"optimizer": optim.Adam(model.parameters(), 0.1), "checkpoint": path}
    options["callback"] = lambda history: weights.append(model.state_dict())
    history = fit(model, X, Y, validation=(X, labels), epochs=9, patience=2, **options)
    return model.state_dict(), weights, history


def test_with_patience_the_file_loads_as_the_model_that_fit_leaves(tmp_path):
    left, weights, history = fit_while_validation_worsens(tmp_path / "run.npz", 1 - Y)
    assert history.stopped == "patience"
    np.testing.assert_equal(left, weights[-3])
    np.testing.assert_equal(nnrnn.load(tmp_path / "run.npz").state_dict(), left)


def test_the_best_loss_on_other_validation_data_is_forgotten(tmp_path):
    fit_while_validation_worsens(tmp_path / "run.npz", 1 - Y)
    left, weights, history = fit_while_validation_worsens(tmp_path / "run.npz", Y)
    np.testing.assert_equal(left, weights[np.argmin(history.validation_loss[-len(weights) :])])


class Own(nnrnn.Module):
    def __init__(self, temperature=1.0, squash=nnrnn.tanh, helper=None):
        self.helper = helper
        self.network, self.temperature, self.squash, self.calls = network(), temperature, squash, 0

    def forward(self, x):
        self.calls += 1
        return self.squash(self.network(x)) / self.temperature


def with_outputs(names):
    return Network(nnrnn.Recurrent(nnrnn.LSTMCell(2, 2), outputs=names))


def both_ways(merge):
    return Network(nnrnn.Bidirectional(GRU(2, 2), GRU(2, 2), merge))


@pytest.mark.parametrize(
    ("build", "old", "new", "message"),
    [
        (network, "final", "mean", "readout: the file has 'final', but yours has 'mean'"),
        (lambda f: Network(nnrnn.RNN(2, 2, nonlinearity=f)), "tanh", "relu", "nonlinearity"),
        (both_ways, "sum", "product", "merge"),
        (both_ways, "sum", lambda a, b: a * b, "your own function"),
        (lambda f: Network(nnrnn.Stack(GRU(2, 2), f)), nnrnn.relu, np.tanh, "relu.*numpy.tanh"),
        (lambda dtype: network().astype(dtype), "float32", "float64", "dtype"),
        (Own, 1.0, 2.0, "temperature: the file has 1.0, but yours has 2.0"),
        (lambda f: Own(squash=f), nnrnn.tanh, nnrnn.relu, "squash"),
        (with_outputs, None, ("c",), "outputs: the file has None"),
        (with_outputs, ("c",), None, "outputs: the file has .*, but yours has None"),
        (Own, np.ones(2), np.array([1.0, 5.0]), "temperature"),
        (lambda names: Own(helper=names), {"a": 1}, {"b": 1}, "helper"),
        (lambda names: Own(helper=names), {"a"}, {"b"}, "helper"),
        (lambda n: Own(helper=(len, n)), 1, 2, r"helper\.1"),
        (lambda n: Own(helper=Count(n)), 1, 2, "helper"),
    ],
)
def test_a_changed_setting_is_never_put_back_in_silence(build, old, new, message, tmp_path):
    fit(build(old), X, Y, checkpoint=(path := tmp_path / "run.npz"))
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=message):
        fit(build(new), X, Y, epochs=2, checkpoint=path)
    assert path.read_bytes() == before
    assert len(fit(build(old), X, Y, epochs=2, checkpoint=path).loss) == 2


def test_what_training_changes_is_not_taken_for_a_changed_setting(tmp_path):
    model, path = Own(), tmp_path / "run.npz"
    for epochs, one in enumerate([model, model, Own(), model], 1):
        fit(one, X, Y, epochs=epochs, checkpoint=path)
        assert one.calls == 3 * epochs


def test_a_setting_that_a_callback_anneals_is_still_a_setting(tmp_path):
    def run(temperature, epochs):
        model = Own(temperature)

        def anneal(history):
            model.temperature /= 2

        fit(model, X, Y, epochs=epochs, callback=anneal, checkpoint=tmp_path / "run.npz")
        return model.temperature

    assert [run(8.0, 1), run(8.0, 2)] == [4, 2]
    with pytest.raises(CheckpointError, match="temperature"):
        run(9.0, 3)


def test_an_array_that_was_drawn_without_a_seed_can_be_taken_from_the_file(tmp_path):
    first, second = (Own(np.random.default_rng(seed).uniform(1, 2, 2)) for seed in (0, 1))
    fit(first, X, Y, checkpoint=(path := tmp_path / "run.npz"))
    with pytest.raises(CheckpointError, match=r"nnrnn\.load\(path, model\)"):
        fit(second, X, Y, epochs=2, checkpoint=path)
    assert len(fit(nnrnn.load(path, second), X, Y, epochs=2, checkpoint=path).loss) == 2


def test_epochs_with_another_loss_are_not_compared_with_the_old_best(tmp_path):
    def larger(output, target):
        return 100 * nnrnn.cross_entropy(output, target)

    options = {"validation": (X, Y), "patience": 2, "checkpoint": tmp_path / "run.npz"}
    fit(network(), X, Y, epochs=2, **options)
    model = network()
    history = fit(model, X, Y, loss=larger, epochs=6, **options)
    assert len(history.loss) == 6
    assert larger(nnrnn.predict(model, X), Y) == pytest.approx(min(history.validation_loss[2:]))


@pytest.mark.parametrize("earlier_epochs", [0, 1])
def test_two_runs_on_one_path_lose_nothing(tmp_path, earlier_epochs):
    path, first, second = tmp_path / "run.npz", network(), network()
    fit(network(), X, Y, epochs=earlier_epochs, checkpoint=path)

    def meanwhile(history):
        fit(second, X, Y, epochs=3, checkpoint=path)

    with pytest.raises(CheckpointError, match="another run has written") as caught:
        fit(first, X, Y, epochs=3, checkpoint=path, callback=meanwhile)
    (kept,) = set(tmp_path.iterdir()) - {path}
    assert kept.name in str(caught.value)
    np.testing.assert_equal(nnrnn.load(path).state_dict(), second.state_dict())
    np.testing.assert_equal(nnrnn.load(kept).state_dict(), first.state_dict())
    assert len(fit(network(), X, Y, epochs=3, checkpoint=kept).loss) == 3


class Noisy(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self._calls, self._rng = 0, np.random.default_rng(0)

    def update(self, grad, step):
        self._calls += 1
        self._peak = np.maximum(getattr(self, "_peak", 0), abs(grad).max(keepdims=True))
        return self.lr * self._rng.random() * grad / self._peak / self._calls


@pytest.mark.parametrize("kind", [optim.Adam, Noisy])
def test_groups_and_private_attributes_resume(kind, tmp_path):
    def run(epochs, path=None, rate=0.3):
        model = network()
        head = {"params": model.head.parameters()} | ({"lr": rate} if rate else {})
        optimizer = kind([head, {"params": model.body.parameters()}], 0.01)

        def anneal(history):
            if rate:
                optimizer.param_groups[0]["lr"] /= 2

        options = {"schedule": schedules.cosine(4), "callback": anneal, "checkpoint": path}
        fit(model, X, Y, optimizer=optimizer, epochs=epochs, **options)
        return model.state_dict(), optimizer.param_groups[0].get("lr")

    run(1, path := tmp_path / "run.npz")
    np.testing.assert_equal(run(3, path), run(3))
    assert run(4, path, rate=0.5)[1] == 0.25
    if kind is optim.Adam:
        groups = load_checkpoint(path).optimizer.param_groups
        assert [(len(g["params"]), g.get("lr")) for g in groups] == [(2, 0.25), (3, None)]
    assert run(5, path, rate=None)[1] is None


def test_the_model_that_patience_left_resumes_with_the_latest_settings(tmp_path):
    model = network(dropout=0.4)

    def anneal(history):
        model.body[1].p /= 2

    optimizer = optim.Adam(model.parameters(), 0.1)
    options = {"validation": (X, 1 - Y), "patience": 9, "callback": anneal, "optimizer": optimizer}
    for epochs in (4, 5):
        history = fit(model, X, Y, epochs=epochs, checkpoint=tmp_path / "run.npz", **options)
        assert np.argmin(history.validation_loss) < 3
    assert load_checkpoint(tmp_path / "run.npz").extra["fit"]["latest"]["body.layers.1.p"] == 0.0125
