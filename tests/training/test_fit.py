import copy
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnrnn
from nnrnn import GRU, Linear, Module, Network, Tensor
from nnrnn.training import accuracy, cross_entropy, mse_loss, optim, pad, predict, schedules
from tests.training.common import RAGGED, TAGS, X, Y, ctrl_c, fit, loss_that_acts, network, trained
from tests.training.interrupts import ordinary_interrupts  # noqa: F401


def test_fit_equals_the_plain_loop(engine):
    model, twin = engine(network(dropout=0.3)), engine(network(dropout=0.3))
    options = {"clip": 0.05, "truncate": 2, "schedule": schedules.exponential(0.5), "epochs": 2}
    optimizer = optim.SGD(model.parameters(), 1)
    history = fit(model, X, Y, optimizer=optimizer, **options)
    assert optimizer.lr == 1

    network()  # puts the generator back
    optimizer, losses = optim.SGD(twin.parameters(), 1), [0, 0]
    for epoch in range(2):
        batches = np.split(nnrnn.seeding.generator().permutation(10), [4, 8])
        for rows, middle in zip(batches, (0.2, 0.6, 0.9), strict=True):
            loss = cross_entropy(twin(X[rows], truncate=2), Y[rows])
            loss.backward()
            nnrnn.training.clip_grad_norm(twin.parameters(), 0.05)
            optimizer.lr = 0.5 ** (epoch + middle)
            optimizer.step()
            losses[epoch] += loss.item() * len(rows) / 10
    np.testing.assert_equal(model.state_dict(), twin.state_dict())
    assert history.loss == pytest.approx(losses)
    assert history.stopped is None


def test_a_tagger_learns_from_ragged_lists():
    x = [np.random.default_rng(n).normal(size=(n % 7, 2)) for n in range(300)]
    y = [one[:, 0] > 0 for one in x]
    model = network("every_step")
    options = {"optimizer": optim.Adam(model.parameters(), 0.1), "epochs": 6, "batch_size": 32}
    history = fit(
        model, x[:200], y[:200], validation=(x[200:], y[200:]), metric=accuracy, **options
    )
    logits, labels = np.concatenate(predict(model, x[200:])), np.concatenate(y[200:])
    assert history.metric[-1] == np.mean(logits.argmax(axis=1) == labels) > 0.95
    assert history.validation_loss[-1] == pytest.approx(cross_entropy(logits, labels), rel=1e-5)


@pytest.mark.parametrize(("readout", "y"), [("final", Y), ("every_step", TAGS)])
def test_ragged_lists_equal_arrays_padded_with_junk(readout, y):
    x, lengths = pad([*RAGGED, np.zeros((6, 2))], np.nan)
    x, lengths = x[:-1], lengths[:-1]
    padded = y if y is Y else pad([*y, np.zeros(6, int)], -1)[0][:-1]
    expected = trained(RAGGED, y, readout)
    np.testing.assert_equal(trained(x, padded, readout, lengths=lengths), expected)
    np.testing.assert_equal(trained(x, y, readout, lengths=lengths.tolist()), expected)
    lists = [one.tolist() for one in RAGGED], [one.tolist() for one in y]
    np.testing.assert_equal(trained(*lists, readout), expected)
    np.testing.assert_equal(trained(np.array(RAGGED, object), y, readout), expected)


def test_a_batch_of_empty_sequences_makes_no_update():
    model = network("every_step")
    optimizer = optim.AdamW(model.parameters())  # its decay would show
    history = fit(model, X[:2], [[0] * 3] * 2, lengths=[0, 0], optimizer=optimizer)
    assert history.loss == [0]
    np.testing.assert_equal(model.state_dict(), network().state_dict())


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.tolist(), Y.tolist()),
        (np.asfortranarray(X).astype(">f8"), Y.astype(float)),
        (Tensor(X), Y[:, None].astype(bool)),
        (list(X), np.ma.masked_array(Y)),
    ],
)
def test_data_is_taken_as_people_hold_it(x, y, tmp_path):
    np.testing.assert_equal(trained(x, y, checkpoint=tmp_path / "run.npz"), trained(X, Y))


@pytest.mark.slow
def test_pandas_objects_are_read_by_position():
    pd = pytest.importorskip("pandas")
    frames = [pd.DataFrame(x).astype({0: "Float64"}) for x in RAGGED]
    labels = pd.Series(Y, index=range(10, 0, -1), dtype="Int64")
    for x, y in [(frames, labels), (pd.Series(RAGGED, index=labels.index), labels.to_frame())]:
        np.testing.assert_equal(trained(x, y), trained(RAGGED, Y))
    with pytest.raises(ValueError, match=r"x\[\.\.\., None\]"):
        trained(pd.DataFrame(X[:, :, 0]), labels)
    with pytest.raises(ValueError, match="columns in different orders"):
        trained([frames[0][[1, 0]], *frames[1:]], labels)
    with pytest.raises(TypeError, match="turn names into indices"):
        trained(X, labels.map({0: "no", 1: "yes"}).astype("category"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.swapaxes(0, 1)}, r"np.swapaxes\(x, 0, 1\)"),
        ({"x": X[:9]}, "9 sequences but y has 10 targets$"),
        ({"x": X[..., 0]}, r"x\[\.\.\., None\]"),
        ({"x": X[:, 0, 0]}, r"x\[None, :, None\]"),
        ({"x": []}, "empty"),
        ({"x": iter(X)}, "an array or a list"),
        ({"x": [x.T for x in RAGGED]}, "only along their first axis"),
        ({"x": RAGGED, "lengths": [1] * 10}, "lengths differs"),
        ({"x": RAGGED, "y": TAGS}, 'readout="every_step"'),
        ({"x": RAGGED, "y": TAGS[::-1]}, r"y\[0\] has 2 steps but x\[0\] has 3"),
        ({"x": RAGGED, "model": network("every_step")}, 'readout="final"'),
        ({"y": Y + 0.5}, "whole numbers"),
        ({"y": list("ababababab")}, "turn names into indices"),
        ({"y": None}, "targets"),
        ({"lengths": [4] * 10}, "from 0 to 3"),
        ({"model": np.tanh}, "Module"),
        ({"loss": "mse"}, "nnrnn.mse_loss"),
        ({"loss": lambda output, target: 0.0}, "must return a Tensor"),
        ({"optimizer": optim.Adam}, r"Adam\(model.parameters\(\)\)"),
        ({"optimizer": optim.Adam(network().parameters())}, "another model"),
        ({"batch_size": 0}, "batch_size"),
        ({"schedule": lambda time: np.nan}, "schedule"),
        ({"clip": 0}, "clip=None"),
        ({"patience": 2}, "need validation"),
        ({"validation": (X, None)}, r"\(x, y\)"),
        ({"validation": [X, Y]}, r"the tuple \(x, y\)"),
        ({"per_step": "no"}, "True or False"),
        ({"validation": 0.1}, r"\(x, y\)"),
        ({"validation": (X[..., :1], Y)}, "2 features"),
        ({"checkpoint": "no/such/folder.npz"}, "no/such/folder.npz"),
    ],
)
def test_a_mistake_is_named_before_any_weight_changes(changes, message):
    model = network()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        fit(**{"model": model, "x": X, "y": Y} | changes)
    np.testing.assert_equal(model.state_dict(), network().state_dict())


def spoilt(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": spoilt(X, (6, 1, 0), np.nan)}, r"the loss is nan\. x\[6\] holds NaN"),
        ({"x": spoilt(X, (5, 0), 1e300)}, r"x\[5\] holds NaN or infinity"),
        ({"y": spoilt(np.eye(2)[Y], 7, np.nan)}, r"y\[7\] holds NaN"),
        ({"loss": loss_that_acts(2, lambda v: v * np.inf)}, "is inf.* lower the learning rate"),
        ({"loss": loss_that_acts(2, lambda v: np.sqrt(v * 0))}, "a gradient holds NaN"),
        ({"loss": loss_that_acts(2, lambda v: v * 1e30), "clip": None}, "norm is .* set clip"),
    ],
)
def test_a_number_that_is_not_finite_stops_before_the_update(changes, message):
    model, options = network(), {"x": X, "y": Y, "shuffle": False} | changes
    with pytest.raises(FloatingPointError, match=f"^epoch 1, batch 2: .*{message}"):
        fit(model, **options)
    np.testing.assert_equal(model.state_dict(), trained(X[:4], options["y"][:4], shuffle=False))


def test_a_nan_weight_or_validation_set_is_named():
    model = network()
    with pytest.raises(FloatingPointError, match="validation loss is nan"):
        fit(model, X, Y, validation=(spoilt(X, 3, np.nan), Y))
    model.head.bias.data[0] = np.nan
    with pytest.raises(FloatingPointError, match=r"parameter head\.bias"):
        fit(model, RAGGED, Y)


def test_nan_padding_is_not_blamed():
    x, lengths = pad(RAGGED, np.nan)
    x[2, 0] = np.nan
    with pytest.raises(FloatingPointError, match=r"x\[2\] holds NaN"):
        fit(network(), x, Y, lengths=lengths, shuffle=False)


def test_a_gradient_from_before_fit_is_not_used():
    model = network()
    model(X).sum().backward()
    fit(model, X, Y)
    np.testing.assert_equal(model.state_dict(), trained(X, Y))


def test_validation_ignores_padding_past_the_longest_sequence():
    x, y, lengths = X, (X[..., 0] > 0), [2, 1] * 5
    history = fit(model := network("every_step"), X, y, validation=(x, y, lengths), metric=accuracy)
    assert history.metric == [accuracy(predict(model, x, lengths=lengths), y, lengths=lengths)]


def test_frozen_parameters_stay():
    model = network()
    model.body.freeze()
    fit(model, X, Y, optimizer=optim.AdamW(model.parameters()))
    np.testing.assert_equal(model.body.state_dict(), network().body.state_dict())
    assert (model.head.weight.data != network().head.weight.data).all()


def test_each_phase_has_its_mode_and_the_callers_comes_back():
    model, seen = network().eval(), []

    def note(history_or_output, *target):
        seen.append((model.body[1].training, getattr(history_or_output, "requires_grad", None)))
        return cross_entropy(history_or_output, *target) if target else None

    fit(model, X[:4], Y[:4], loss=note, validation=(X[:4], Y[:4]), callback=note)
    assert seen[-3:] == [(True, True), (False, False), (False, None)]
    assert not any(module.training for _, module in model.named_modules())

    model.train().body.eval()
    fit(model, X[:4], Y[:4], loss=note)
    assert seen[-1] == (False, True)
    assert (model.training, model.body.training) == (True, False)


@pytest.mark.parametrize(("epochs", "stopped", "ran"), [(9, "patience", 4), (3, None, 3)])
def test_patience_ends_with_the_best_weights(epochs, stopped, ran):
    model, weights, scores = network(), [], [3, 1, 2, 1, 0]
    history = fit(
        model,
        X,
        Y,
        loss=lambda out, y: cross_entropy(out, y) if out.requires_grad else scores[len(weights)],
        validation=(X, Y),
        callback=lambda history: weights.append(model.state_dict()),
        patience=2,
        epochs=epochs,
    )
    assert (history.stopped, history.validation_loss) == (stopped, scores[:ran])
    np.testing.assert_equal(model.state_dict(), weights[1])


def test_a_callback_stops_the_run_with_true_only():
    answers = iter([None, 17, np.True_])
    history = fit(network(), X, Y, epochs=9, callback=lambda history: next(answers))
    assert (history.stopped, len(history.loss)) == ("callback", 3)


def test_a_terminal_gets_a_bar_on_standard_error(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(network(), X, Y, epochs=2, validation=(X, Y), progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert all(part in err for part in ("epoch 2/2", "6/6", "validation_loss="))


def test_a_file_gets_one_line_an_epoch(capsys):
    history = fit(network(), X, Y, epochs=2, progress=True)
    lines = [f"epoch {n + 1}/2: loss={loss:.3g}\n" for n, loss in enumerate(history.loss)]
    assert capsys.readouterr().err == "".join(lines)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda h: np.sqrt(h * h - h.data**2) + h, "backward pass of sqrt: "),
        (lambda h: np.log(-abs(h)), "forward pass, it first shows in the result of log"),
    ],
)
def test_a_nan_before_any_update_names_its_op_and_not_the_learning_rate(engine, head, message):
    with pytest.raises(FloatingPointError, match=message) as caught:
        fit(engine(Network(GRU(2, 2), head)), X, Y)
    assert "learning rate" not in str(caught.value)


class Totals:
    total, count = np.zeros(2), 0

    def state_dict(self):
        return {"total": self.total, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


class Centred(Module):
    """It keeps running statistics in each of the ways that people do."""

    def __init__(self):
        self.network, self.mean, self.calls = network(), np.zeros(2), 0
        self.more = {"last": None, "layer": Linear(1, 1)}
        self.helper = Totals()
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        if self.training:
            self.mean += x.mean(axis=(0, 1)) + self.rng.normal()
            self.calls, self.more["last"] = self.calls + 1, x[0, 0].copy()
            self.helper.total, self.helper.count = self.helper.total + x[0, 0], self.calls
        shift = self.more["last"] if self.calls else 0
        return self.network(x - self.mean + shift + self.helper.total / (1 + self.helper.count))


@pytest.mark.parametrize("broken_at", [None, 1, 2, 3])
def test_patience_ends_with_the_whole_best_epoch_also_after_a_resume(broken_at, tmp_path):
    def run(epochs, path=None):
        model, outputs = Centred(), []

        def loss(output, target):  # the second epoch is the best
            return cross_entropy(output, target) if model.training else abs(model.calls - 6)

        options = {"loss": loss, "validation": (X, Y), "patience": 3, "checkpoint": path}
        fit(model, X, Y, epochs=epochs, callback=lambda _: outputs.append(model(X).data), **options)
        return model, outputs

    if broken_at:
        run(broken_at, tmp_path / "run.npz")
    expected, (model, outputs) = run(9)[1], run(9, tmp_path / "run.npz")
    np.testing.assert_equal(outputs, expected[broken_at:])
    assert (len(expected), model.calls) == (5, 6)
    np.testing.assert_equal(predict(model, X), expected[1])


def test_ctrl_c_finishes_the_batch_and_returns():
    history = fit(model := network(), X, Y, loss=loss_that_acts(2, ctrl_c), shuffle=False)
    assert (history.stopped, history.loss) == ("interrupt", [])
    np.testing.assert_equal(model.state_dict(), trained(X[:8], Y[:8], shuffle=False))


def test_a_second_ctrl_c_raises_and_restores_the_mode():
    model = network().eval()
    with pytest.raises(KeyboardInterrupt):
        fit(model, X, Y, loss=loss_that_acts(1, lambda value: ctrl_c() or ctrl_c()))
    assert not model.training


def test_fit_runs_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_equal(pool.submit(trained, X, Y).result(), trained(X, Y))


def test_a_loss_on_time_major_input_says_to_swap_the_axes():
    with pytest.raises(ValueError, match=r"np.swapaxes\(x, 0, 1\)"):
        cross_entropy(network()(X.swapaxes(0, 1)), Y)


class Reshaped(Module):
    """A user's model, which says nothing about whether it has an output for each step."""

    def __init__(self, readout, shape):
        self.network, self.shape = (
            Network(GRU(2, 3), Linear(3, abs(np.prod(shape))), readout),
            shape,
        )

    def forward(self, x, lengths=None):
        return self.network(x, lengths=lengths).reshape(len(x), *self.shape) + 1


class Pooled(Network):
    """Its `readout` says nothing about what its own `forward` returns."""

    def forward(self, x, lengths=None):
        return super().forward(x, lengths=lengths).sum(axis=1)


@pytest.mark.parametrize(
    ("build", "per_step"),
    [
        (lambda: network("final", 0.5), False),
        (lambda: network("every_step", 0.5), True),
        (lambda: GRU(2, 3, bidirectional=True), True),
        (lambda: Reshaped("every_step", (-1,)), True),
        (lambda: Pooled(GRU(2, 4), readout="every_step"), False),
        (lambda: Reshaped("final", (4, 2)), False),  # as many forecasts as the longest has steps
    ],
)
def test_predict_equals_running_each_sequence_alone_in_eval_mode(build, per_step):
    model, x = build(), [one for one in RAGGED if len(one)]
    outputs = predict(model, x, batch_size=4)
    assert model.training
    assert isinstance(outputs, list if per_step else np.ndarray)
    padded = predict(model, np.pad(pad(x)[0], [(0, 0), (0, 1), (0, 0)]), lengths=pad(x)[1])
    np.testing.assert_allclose(padded[:, :4], pad(outputs)[0], atol=1e-6)
    for one, output in zip(x, outputs, strict=True):
        alone = copy.deepcopy(model).eval()(one[None])
        alone = alone[0] if isinstance(alone, tuple) else alone
        np.testing.assert_allclose(output, alone.data[0], atol=1e-6)
        np.testing.assert_array_equal(predict(model, one[None]), alone.data)
    assert np.isfinite(fit(model, x, outputs, loss=mse_loss, per_step=per_step).loss).all()


def test_pad_widens_the_dtype_only_where_it_must():
    batch, lengths = pad([[1, 2], [], [3]], -1)
    assert (batch.tolist(), batch.dtype.kind) == ([[1, 2], [-1, -1], [3, -1]], "i")
    assert lengths.tolist() == [2, 0, 1]
    np.testing.assert_equal(pad([[1], [2, 3]], np.nan)[0], [[1, np.nan], [2, 3]])
    assert pad([[1], [2.5, 3]])[0].tolist() == [[1, 0], [2.5, 3]]
    assert pad([np.uint8([200]), np.uint8([1, 2])], -1)[0].tolist() == [[200, -1], [1, 2]]
    with pytest.raises(ValueError, match="empty"):
        pad([])


def test_a_parameter_hidden_in_a_lambda_is_refused_not_left_untrained():
    hidden, x = nnrnn.Linear(3, 1), np.ones((4, 2, 1))
    model = nnrnn.Network(nnrnn.GRU(1, 3), lambda h: hidden(nnrnn.relu(h)))
    with pytest.raises(ValueError, match="not in its parameters"):
        nnrnn.fit(model, x, x[:, 0], loss=nnrnn.mse_loss, progress=False)
    hidden.freeze()
    nnrnn.fit(model, x, x[:, 0], loss=nnrnn.mse_loss, progress=False)


def test_an_optimiser_from_before_a_part_was_replaced_is_refused():
    model = network()
    stale = optim.Adam(model.parameters())
    model.head = Linear(4, 2)
    with pytest.raises(ValueError, match="make a new optimiser"):
        fit(model, X, Y, optimizer=stale)

    scale = nnrnn.Parameter(1.0)  # training a part, and a parameter of the loss, is no accident
    optimizer = optim.Adam([*model.head.parameters(), scale])
    fit(model, X, Y, optimizer=optimizer, loss=lambda out, y: cross_entropy(scale * out, y))
    assert scale.item() != 1


def test_a_complex_parameter_is_fitted_and_resumed(tmp_path):
    class Scale(Module):
        def __init__(self):
            self.factor = nnrnn.Parameter(0j)

        def forward(self, x):
            return self.factor * x

    x = X[..., 0] + 1j * X[..., 1]
    for epochs in (10, 30):
        model = Scale()
        options = {"optimizer": optim.SGD(model.parameters(), 0.1), "loss": mse_loss}
        fit(model, x, (2 - 1j) * x, epochs=epochs, checkpoint=tmp_path / "run.npz", **options)
    assert model.factor.item() == pytest.approx(2 - 1j, abs=1e-4)


def test_a_loss_that_wraps_a_built_in_one_is_still_watched():
    @functools.wraps(mse_loss)
    def loss(output, target):
        return ((output - target) ** 2).mean()

    with pytest.raises(ValueError, match="pairs each output"):
        fit(Network(GRU(2, 4), Linear(4, 1)), X, Y, loss=loss)
