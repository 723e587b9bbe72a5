import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import nnrnn
from nnrnn import GRU, Network, mse_loss, predict

fit = partial(nnrnn.fit, loss=mse_loss, epochs=1, progress=False)

X = np.random.default_rng(0).normal(size=(4, 4, 2))
Y = X[:, 0, 0]


def network(readout="final", head=None):
    with nnrnn.seeded(0):
        return Network(GRU(2, 1), head, readout)


def squared(output, target):
    return ((output - target) ** 2).mean()


@pytest.mark.parametrize("role", ["loss", "metric"])
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (network(), Y),
        (network(head=lambda h: h[:, 0]), Y[:, None]),
        (network("every_step"), X[..., 0]),  # as many steps as sequences
    ],
)
def test_a_measure_that_pairs_each_output_with_every_target_is_refused(role, model, y):
    options = {"loss": squared} if role == "loss" else {"metric": squared, "validation": (X, y)}
    with pytest.raises(ValueError, match=f"^{role} broadcasts"):
        fit(model := copy.deepcopy(model), X, y, **options)
    if role == "loss":
        np.testing.assert_equal(model.state_dict(), network().state_dict())


def masked(output, target, lengths):
    mask = np.arange(output.shape[1]) < lengths[:, None]
    return squared(output[mask], target[mask])


@pytest.mark.parametrize(
    ("readout", "y", "options"),
    [
        ("every_step", X[..., 0], {"loss": masked, "lengths": [4, 1, 2, 3]}),
        ("every_step", X[..., 0], {"batch_size": 1}),
        ("final", Y[:, None], {"validation": (X, Y)}),
        ("final", Y, {"loss": lambda output, target: abs(target - np.exp(output)).mean()}),
    ],
)
def test_broadcasting_is_refused_wherever_it_happens(engine, readout, y, options):
    with pytest.raises(ValueError, match=r"^loss broadcasts"):
        fit(engine(network(readout)), X, y, **{"loss": squared} | options)


@pytest.mark.parametrize(
    "metric",
    [
        lambda output, target: np.where(target > 0, output, -output).mean(),
        lambda output, target: (np.where(output > 0, 1, 0) == np.asarray(target)).mean(),
        lambda output, target: squared(np.asarray(output), target),
    ],
)
def test_a_metric_cannot_broadcast_by_another_route(metric):
    with pytest.raises(ValueError, match=r"^metric broadcasts"):
        fit(network(), X, Y, validation=(X, Y), metric=metric)


def test_a_loss_and_a_metric_see_only_the_real_batches():
    seen = []

    def measure(output, target):
        seen.append(len(target))
        return squared(output[:, 0], target)

    history = fit(network(), X, Y, loss=measure, metric=measure, validation=(X[:3], Y[:3]))
    assert seen == [4, 3, 3]
    assert history.metric == pytest.approx(history.validation_loss)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda output, target: squared(output[:, 0], target), Y),
        (lambda output, target: squared(output, target[:, None]), Y),
        (lambda output, target: mse_loss(output, target), Y),
        (lambda output, target: squared(output, 0), 0 * Y),
    ],
)
def test_a_loss_that_matches_the_shapes_itself_is_taken(loss, expected):
    history = fit(network(), X, Y, loss=loss)
    assert history.loss == pytest.approx([mse_loss(predict(network(), X), expected)], rel=1e-5)


@pytest.mark.parametrize("role", ["loss", "metric"])
def test_a_measure_of_padded_steps_must_take_their_lengths(role):
    model, y, lengths = network("every_step"), X[..., :1], [4, 3, 2, 1]
    with pytest.raises(TypeError, match=f"^{role} must take lengths="):
        fit(model, X, y, lengths=lengths, validation=(X, y, lengths), **{role: squared})
    np.testing.assert_equal(model.state_dict(), network().state_dict())


@pytest.mark.parametrize(("readout", "shape"), [("final", (0, 1)), ("every_step", (0, 4, 1))])
def test_no_sequences_give_no_predictions(readout, shape):
    assert predict(network(readout), X[:0]).shape == shape
    assert predict(network(readout), X[:0], lengths=[]).shape == shape


class Changed(nnrnn.Module):
    def __init__(self, change):
        self.network, self.change = network("every_step"), change

    def forward(self, x, lengths=None):
        return self.change(self.network(x, lengths=lengths))


@pytest.mark.parametrize(
    ("change", "x", "message"),
    [
        (lambda y: y.swapaxes(0, 1), X[:, :1], "each sequence, batch first"),
        (lambda y: y[:, 1:], [X[0], X[1, :2]], "each step"),
        (lambda y: {"y": y, "name": "a"}, X, "must return a tensor"),
    ],
)
def test_outputs_that_do_not_line_up_with_the_inputs_are_refused(change, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        predict(Changed(change), x)


class Noisy(nnrnn.Cell):
    def __init__(self):
        super().__init__(2, {"h": 2})
        self.gain = nnrnn.Parameter(np.ones(2))

    def step(self, x, state):
        return (state[0] + x * self.gain + (100 if self.training else 0),), nnrnn.Saved()


@pytest.mark.parametrize(
    ("change", "y"),
    [
        (lambda y: y[:, :3], X[:, :3, :1]),  # cut to the longest sequence
        (lambda y: y[..., 0], X[..., 0]),
        (lambda y: y[:, 1:], X[:, 1:3, :1]),  # the targets are not as long as time
        (lambda y: y[..., 0], Y),  # a loss may pool the steps
    ],
)
def test_padding_is_never_trained_on_for_want_of_knowing_the_outputs(change, y):
    def loss(output, target, lengths=None):
        raise AssertionError("it must not get this far")

    with pytest.raises(TypeError, match=r"per_step=True.*per_step=False"):
        fit(Changed(change), X, y, lengths=[3, 1, 2, 2], loss=loss)


def test_per_step_or_a_list_of_targets_leaves_the_padding_out(engine):
    lengths, model = np.array([3, 1, 2, 2]), engine(Changed(lambda y: y + 1))
    expected = mse_loss(model(X, lengths), X[..., :1], lengths=lengths).item()
    ragged = [x[:n, :1] for x, n in zip(X, lengths, strict=True)]
    for y, per_step in [(X[..., :1], True), (X[:, :3, :1], True), (ragged, None)]:
        history = fit(copy.deepcopy(model), X, y, lengths=lengths, per_step=per_step)
        assert history.loss == pytest.approx([expected])


def test_a_value_for_each_step_is_masked_also_if_the_model_cuts_off_padding():
    lengths, y, model = np.array([3, 1, 2, 2]), X[:, :3, :1], Changed(lambda y: y[:, :3])
    expected = mse_loss(model(X, lengths), y, lengths=lengths).item()

    def loss(output, target, lengths):
        return (output - target) ** 2

    history = fit(model, (X,), y, lengths=lengths, per_step=True, loss=loss)
    assert history.loss == pytest.approx([expected])


def test_a_target_for_each_sequence_needs_no_per_step():
    model, lengths = Changed(lambda y: y.sum(axis=1)), [3, 1, 2, 2]
    expected = mse_loss(model(X, lengths), Y).item()
    assert fit(model, X, Y, lengths=lengths).loss == pytest.approx([expected])


def test_predict_runs_each_sequence_once_and_asks_where_the_shapes_do_not_tell():
    rows = []
    model = Changed(lambda y: rows.append(len(y)) or y + 1)
    assert [len(one) for one in predict(model, [X[0], X[1, :2], X[2]])] == [4, 2, 4]
    assert sum(rows) == 3
    with pytest.raises(TypeError, match="per_step=True"):
        predict(model, iter([(X, None, [4, 1, 2, 2])]))
    for per_step in (True, False):
        output = predict(model, iter([(X, None, [4, 1, 2, 2])]), per_step=per_step)
        assert (output[1, 1:] == (0 if per_step else 1)).all()


def test_the_eval_mode_of_predict_is_seen_by_no_other_thread(engine):
    inside, carry_on = threading.Event(), threading.Event()

    def pause(x):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            assert carry_on.wait(60)
        return x

    model = engine(nnrnn.Stack(pause, Noisy(), nnrnn.Dropout(0.5)))
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(predict, model, X)
        assert inside.wait(60)
        in_training, in_eval = model(X)[0].data, predict(model, X)
        carry_on.set()
    assert set(in_training.ravel() > 150) == {True, False}
    for output in (in_eval, paused.result()):
        np.testing.assert_allclose(output, X.cumsum(axis=1), atol=1e-6)
    assert all(module.training for _, module in model.named_modules())


def test_predict_heeds_a_module_that_keeps_its_dropout_on():
    class MonteCarlo(nnrnn.Dropout):
        def forward(self, x):
            self.train()
            return super().forward(x)

    model = MonteCarlo().eval()
    assert (predict(model, X) == 0).any()
    assert not model.training
