"""The forms that data may take: tuples, dicts, weights and iterables of batches."""

import numpy as np
import pytest

import nnrnn
from nnrnn import GRU, Linear, Module, accuracy, cross_entropy, mse_loss, optim, pad, predict
from tests.training.common import RAGGED, TAGS, X, Y, ctrl_c, fit, loss_that_acts, network
from tests.training.interrupts import ordinary_interrupts  # noqa: F401

STATIC = np.random.default_rng(1).normal(size=(10, 4))  # as wide as the longest of RAGGED
LENGTHS = np.array([len(x) for x in RAGGED])
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]


class TwoInTwoOut(Module):
    def __init__(self):
        with nnrnn.seeded(0):
            self.gru, self.static = GRU(2, 4).astype(float), Linear(4, 4).astype(float)

    def forward(self, x, static, lengths=None):
        y, state = self.gru(x, lengths=lengths)
        return {"steps": y + 1, "whole": self.gru.final(state) + self.static(static)}


class FromDict(TwoInTwoOut):
    def forward(self, inputs, lengths=None):
        return super().forward(inputs["x"], inputs["static"], lengths)


def joint_loss(output, target, lengths=None):
    tags, labels = target
    steps = cross_entropy(output["steps"], tags, lengths=lengths)
    return steps + cross_entropy(output["whole"], labels)


@pytest.mark.parametrize("form", ["ragged", "padded", "dict"])
def test_several_inputs_outputs_and_targets_equal_the_plain_loop(engine, form):
    (x, _), (tags, _) = pad(RAGGED, np.nan), pad(TAGS, -1)
    model, twin = engine(FromDict() if form == "dict" else TwoInTwoOut()), TwoInTwoOut()
    inputs, y, lengths = {
        "ragged": ((RAGGED, STATIC), (TAGS, Y), None),
        "padded": ((x, STATIC), (tags, Y), LENGTHS),
        "dict": ({"static": STATIC, "x": RAGGED}, (tags, Y), None),
    }[form]
    options = {"optimizer": optim.SGD(model.parameters(), 0.5), "clip": None, "shuffle": False}
    options |= {"loss": joint_loss, "metric": joint_loss, "validation": (inputs, y, lengths)}
    history = fit(model, inputs, y, lengths=lengths, per_step=True, **options)

    optimizer = optim.SGD(twin.parameters(), 0.5)
    for rows in np.split(np.arange(10), [4, 8]):
        output = twin(x[rows], STATIC[rows], LENGTHS[rows])
        joint_loss(output, (tags[rows], Y[rows]), LENGTHS[rows]).backward()
        optimizer.step()
    outputs, expected = (
        predict(
            model, inputs, lengths=lengths, batch_size=3, per_step={"steps": True, "whole": False}
        ),
        twin(x, STATIC, LENGTHS),
    )
    np.testing.assert_allclose(outputs["whole"], expected["whole"].data, rtol=1e-10)
    for ours, theirs, length in zip(outputs["steps"], expected["steps"].data, LENGTHS, strict=True):
        np.testing.assert_allclose(ours[:length], theirs[:length], rtol=1e-10)
        assert not ours[length:].any()
    assert history.metric == pytest.approx([joint_loss(expected, (tags, Y), LENGTHS).item()])


class Gaussian(Module):
    def __init__(self, with_state):
        self.gru, self.with_state = GRU(2, 2), with_state

    def forward(self, x):
        y, state = self.gru(x)
        return (y[:, -1, :1], y[:, -1, 1:], *([state] if self.with_state else []))


@pytest.mark.parametrize("with_state", [False, True])
def test_only_a_state_is_dropped_from_a_tuple_of_outputs(with_state):
    def nll(output, target):
        mean, log_sd = output
        return (log_sd + ((mean - target) / np.exp(log_sd)) ** 2 / 2).mean()

    model, y = Gaussian(with_state), X[:, 0, :1]
    outputs = predict(model, X)
    np.testing.assert_array_equal(outputs, [part.data for part in model(X)[:2]])
    with pytest.raises(ValueError, match="loss broadcasts"):
        fit(model, X, y[:, 0], loss=nll)
    with pytest.raises(TypeError, match="takes them apart"):
        fit(model, X, y, loss=mse_loss)
    assert fit(model, X, y, loss=nll, batch_size=10).loss == pytest.approx([nll(outputs, y)])


def test_a_tuple_holds_arguments_whatever_their_shapes_and_defaults():
    model = Takes(lambda x, scale=1: model.weight * (x * scale).sum(axis=1))
    np.testing.assert_allclose(predict(model, (X, X)), (X * X).sum(axis=1), rtol=1e-5)


class Takes(Module):
    def __init__(self, forward):
        self.weight, self.forward = nnrnn.Parameter(1.0), forward


class Augmented:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + nnrnn.seeding.generator().normal()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": tuple(RAGGED)}, r"does not take 10 arguments.*pass list"),
        ({"y": tuple(Y)}, "pass list"),
        ({"model": Takes(lambda pair: pair[0]), "x": (X[:2], X[:2]), "y": Y[:2]}, "not take 2"),
        ({"model": Takes(lambda a, b: a), "x": (X, X, X)}, "does not take 3 arguments"),
        ({"model": Takes(lambda a, b: a), "x": (X, X[:9])}, r"x\[1\] has 9"),
        ({"model": Takes(lambda a, b: a), "x": (RAGGED, RAGGED[::-1])}, "nnrnn.pad"),
        ({"x": X[:3], "y": tuple(np.eye(3))}, "takes them apart"),
        ({"x": Augmented()}, "read only once"),
        ({"sample_weight": -np.ones(10)}, "not negative"),
        ({"sample_weight": np.zeros(10)}, "zero everywhere"),
        ({"sample_weight": np.ones(9)}, "sample_weight has 9"),
        ({"sample_weight": np.ones((10, 2))}, "for each sample or for each step"),
        ({"sample_weight": Y, "loss": lambda a, b: cross_entropy(a, b)}, "take sample_weight="),
        ({"sample_weight": Y, "loss": lambda a, b, **_: unreduced(a, b)}, "must apply"),
        ({"x": iter(BATCHES), "y": None, "epochs": 2}, "only once, but epochs is 2"),
        ({"validation": iter(BATCHES), "epochs": 2}, "only once, but epochs is 2"),
        ({"x": [], "y": None}, "gave no batches"),
        ({"x": list(X), "y": None}, r"must be \(x, y\)"),
        ({"x": list(zip(X, Y, strict=True)), "y": None}, "take them apart"),
        ({"x": BATCHES, "y": None, "batch_size": 2}, "batch_size needs x and y"),
        ({"x": iter(BATCHES), "y": None, "schedule": abs}, "__len__"),
    ],
)
def test_a_mistake_is_named_before_any_weight_changes(changes, message):
    options = {"model": network(), "x": X, "y": Y, "batch_size": None} | changes
    before = options["model"].state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)
    np.testing.assert_equal(options["model"].state_dict(), before)


def one_update(x, y, readout, **options):
    model = network(readout).astype(float)
    optimizer = optim.SGD(model.parameters(), 1)
    history = fit(model, x, y, optimizer=optimizer, batch_size=99, clip=None, **options)
    return np.concatenate([history.loss, *(p.data.flat for p in model.parameters())])


def unreduced(output, target, lengths=None):
    return cross_entropy(output, target, lengths=lengths, reduction="none")


def forwarding(output, target, **options):
    return cross_entropy(output, target, **options)


@pytest.mark.parametrize("loss", [cross_entropy, unreduced, forwarding])
@pytest.mark.parametrize(("readout", "y"), [("final", Y), ("every_step", TAGS)])
def test_a_whole_number_as_a_weight_equals_repeating_the_sample(loss, readout, y):
    weights = np.arange(10) % 3
    rows = np.repeat(np.arange(10), weights)
    expected = one_update([RAGGED[i] for i in rows], [y[i] for i in rows], readout)
    forms = [weights, 7.0 * weights[:, None]]
    if y is TAGS:
        each_step = [np.full(n, w) for n, w in zip(LENGTHS, weights, strict=True)]
        forms += [each_step, pad(each_step, np.nan)[0]]
    for form in forms:
        result = one_update(RAGGED, y, readout, loss=loss, sample_weight=form)
        np.testing.assert_allclose(result, expected, rtol=1e-10)


def test_weights_count_in_batches_of_one():
    model, weights = network(), np.arange(10)
    losses = cross_entropy(predict(model, X), Y, reduction="none")
    optimizer = optim.SGD(model.parameters(), 0)
    history = fit(model, X, Y, sample_weight=weights, batch_size=1, optimizer=optimizer)
    assert history.loss == pytest.approx([np.average(losses, weights=weights)])


def test_batches_equal_the_arrays_that_they_are_cut_from():
    x, lengths = pad(RAGGED)
    tags, cuts = pad(TAGS)[0], [slice(0, 5), slice(5, 10)]
    options = {"epochs": 2, "metric": accuracy, "schedule": nnrnn.schedules.cosine(2)}
    model = network("every_step")
    stored = fit(
        model, RAGGED, TAGS, validation=(RAGGED, TAGS), shuffle=False, batch_size=5, **options
    )
    for batches in (
        [(RAGGED[cut], TAGS[cut]) for cut in cuts],
        [(x[cut], tags[cut], lengths[cut]) for cut in cuts],
    ):
        twin = network("every_step")
        history = fit(twin, batches, validation=batches, batch_size=None, **options)
        np.testing.assert_equal(twin.state_dict(), model.state_dict())
        assert (history.loss, history.metric) == (stored.loss, stored.metric)
        assert history.validation_loss == pytest.approx(stored.validation_loss)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("form", [tuple, list])
def test_a_list_as_validation_holds_batches_however_many(form, count):
    batches, rows = [form(batch) for batch in BATCHES[:count]], slice(4 * count)
    expected = fit(network(), X, Y, validation=(X[rows], Y[rows])).validation_loss
    assert fit(network(), X, Y, validation=batches).validation_loss == pytest.approx(expected)


@pytest.mark.parametrize("y", [Y, 1 + np.arange(10) % 3, np.full(10, 3), X[:, 0, 0], X, None])
def test_predict_ignores_targets(y):
    np.testing.assert_equal(predict(network(), iter([(X, y)])), predict(network(), X))


class Wrapper(Module):
    def __init__(self, readout):
        self.network = network(readout)

    def forward(self, x, lengths=None):
        return self.network(x, lengths=lengths)


def test_lengths_inside_x_are_refused_if_the_loss_needs_them():
    tags = pad(TAGS)[0]
    for x, y in [(pad(RAGGED), tags), ([(pad(RAGGED), tags)], None)]:
        with pytest.raises(ValueError, match="the loss would count the padding"):
            fit(Wrapper("every_step"), x, y, batch_size=None)
    losses = [fit(Wrapper("final"), x, Y).loss for x in (pad(RAGGED), RAGGED)]
    assert losses[0] == pytest.approx(losses[1])


def test_predict_says_how_to_pass_a_batch_of_sequences():
    with pytest.raises(TypeError, match=r"\(sequences,\)"):
        predict(network(), iter([RAGGED]))
    outputs = predict(network(), iter([(RAGGED,)]))
    np.testing.assert_allclose(outputs, predict(network(), RAGGED), atol=1e-6)


def test_batches_of_different_widths_need_no_lengths():
    model, pairs = (
        network("every_step"),
        [(x, y) for x, y in zip(RAGGED, TAGS, strict=True) if len(x)],
    )
    batches = [(x[None], y[None]) for x, y in pairs]
    history = fit(model, X, X[..., 0] > 0, validation=batches, metric=cross_entropy)
    outputs = predict(model, iter(batches))
    assert [len(one) for one in outputs] == [len(x) for x, _ in pairs]
    expected = cross_entropy(np.concatenate(outputs), np.concatenate(TAGS))
    assert [*history.validation_loss, *history.metric] == pytest.approx([expected] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_a_dataloader_with_two_inputs(size):
    torch = pytest.importorskip("torch")
    tags = (X[..., 0] > 0).astype(int)
    samples = [((x, s), (t, y)) for x, s, t, y in zip(X, STATIC, tags, Y, strict=True)]
    loader, model, twin = torch.utils.data.DataLoader(samples, size), TwoInTwoOut(), TwoInTwoOut()
    fit(model, loader, loss=joint_loss, epochs=2, batch_size=None)
    fit(twin, (X, STATIC), (tags, Y), loss=joint_loss, epochs=2, batch_size=size, shuffle=False)
    np.testing.assert_equal(predict(model, loader), predict(twin, (X, STATIC), batch_size=size))


class Shuffled:
    def __init__(self, seed):
        self.rng, self.passes = np.random.default_rng(seed), 0

    def __iter__(self):
        self.passes += 1
        return ((X[rows], Y[rows]) for rows in np.split(self.rng.permutation(10), [4, 8]))


def from_batches(batches, **options):
    model = network(dropout=0.3)
    history = fit(model, batches, **{"epochs": 3, "batch_size": None} | options)
    return model.state_dict(), history.loss


def test_an_iterable_is_read_once_for_each_epoch():
    from_batches(batches := Shuffled(0))
    assert batches.passes == 3
    np.testing.assert_equal(from_batches(iter(BATCHES), epochs=1), from_batches(BATCHES, epochs=1))


@pytest.mark.parametrize("make", [lambda: Shuffled(0), lambda: BATCHES], ids=["seeded", "list"])
@pytest.mark.parametrize("batch", [1, 3, 5, 6])
def test_an_iterable_that_repeats_itself_resumes_bit_for_bit(make, batch, tmp_path):
    path = tmp_path / "run.npz"
    from_batches(make(), checkpoint=path, loss=loss_that_acts(batch, ctrl_c))
    np.testing.assert_equal(from_batches(make(), checkpoint=path), from_batches(make()))


@pytest.mark.parametrize("batch", [1, 4])
def test_an_iterable_that_does_not_says_why_the_resume_is_not_exact(batch, tmp_path):
    from_batches(Shuffled(0), checkpoint=tmp_path / "run.npz", loss=loss_that_acts(batch, ctrl_c))
    with pytest.warns(RuntimeWarning, match="did not give the batches.*without a seed"):
        assert len(from_batches(Shuffled(1), checkpoint=tmp_path / "run.npz")[1]) == 3


def test_another_list_of_batches_is_other_data(tmp_path):
    from_batches(BATCHES, checkpoint=tmp_path / "run.npz")
    with pytest.raises(nnrnn.CheckpointError, match="other training data"):
        from_batches(BATCHES[::-1], checkpoint=tmp_path / "run.npz")
