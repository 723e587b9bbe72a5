import itertools
from functools import partial

import numpy as np
import pytest

import nnrnn
from nnrnn import Tensor, ctc_loss, pad

LOGITS = np.random.default_rng(0).normal(size=(6, 24, 5))
LABELS = [[1, 1, 2], [], [3], [1, 2, 3] * 6, [2, 2, 2], []]
LENGTHS = [24, 5, 1, 20, 5, 0]
both_engines = pytest.mark.parametrize("compile", [False, True])


def loss_of(logits, labels=LABELS, lengths=LENGTHS, **options):
    padded, counts = pad(labels, -1)
    return ctc_loss(logits, padded, lengths=lengths, label_lengths=counts, **options)


@both_engines
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("blank", [0, 4])
def test_values_and_gradients_match_pytorch(compile, reduction, blank):
    torch = pytest.importorskip("torch")
    real = np.arange(24) < np.array(LENGTHS)[:, None]
    ours = Tensor(np.where(real[..., None], LOGITS, np.nan), requires_grad=True)
    theirs = torch.tensor(LOGITS, requires_grad=True)
    value = loss_of(ours, reduction=reduction, blank=blank, compile=compile)
    labels, counts = map(torch.tensor, pad(LABELS, 1))
    log_p = theirs.log_softmax(-1).transpose(0, 1)
    lengths = torch.tensor(LENGTHS)
    expected = torch.nn.functional.ctc_loss(log_p, labels, lengths, counts, blank, reduction)
    for result in (value, expected):
        (result**2).sum().backward()
    np.testing.assert_allclose(value.data, expected.detach(), rtol=1e-10)
    np.testing.assert_allclose(ours.grad, theirs.grad, rtol=1e-10, atol=1e-12)


@both_engines
def test_the_loss_sums_over_every_path_also_when_some_are_impossible(compile):
    logits = LOGITS[:1, :5, :3].copy()
    logits[0, 1, 0] = logits[0, 3, 2] = -np.inf
    x, twin = Tensor(logits, requires_grad=True), Tensor(logits, requires_grad=True)
    p = nnrnn.softmax(twin)[0]
    total = sum(
        p[0, a] * p[1, b] * p[2, c] * p[3, d] * p[4, e]
        for a, b, c, d, e in itertools.product(range(3), repeat=5)
        if [k for k, _ in itertools.groupby((a, b, c, d, e)) if k] == [1, 1, 2]
    )
    value = loss_of(x, [[1, 1, 2]], [5], reduction="sum", compile=compile)
    (value - np.log(total)).backward()
    assert value.item() == pytest.approx(-np.log(total.item()), rel=1e-12)
    np.testing.assert_allclose(x.grad, twin.grad, atol=1e-12)
    logits[..., 2] = -np.inf
    assert loss_of(logits, [[1, 1, 2]], [5], compile=compile).item() == np.inf


@both_engines
def test_a_long_float32_sequence_does_not_underflow(compile):
    logits = np.random.default_rng(1).normal(size=(1, 600, 5)) * 5
    results = []
    for dtype in (np.float32, np.float64):
        x = Tensor(logits.astype(dtype), requires_grad=True)
        value = loss_of(x, [[1, 2, 3, 4] * 3], [600], compile=compile)
        value.backward()
        assert value.dtype == dtype
        results.append(np.append(x.grad, value.item()))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [24, 5, 1, 20, 4, 0]}, "row 4 has 4 steps, but its 3 labels need 5"),
        ({"blank": 3}, "row 2 has the blank"),
        ({"blank": 5}, "blank must be"),
        ({"labels": [[7]] * 6}, "labels must be whole numbers from 0 to 4"),
        ({"labels": LABELS[:2]}, "batch of 6"),
        ({"logits": LOGITS[0]}, r"\(batch, time, classes\)"),
        ({"reduction": "max"}, "reduction"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        loss_of(**{"logits": LOGITS} | changes)


@pytest.mark.parametrize("ragged_inputs", [True, False])
@pytest.mark.parametrize("labels", [LABELS[:5], [[1], [2], [3], [4], [1]]])
def test_fit_gives_the_loss_the_lengths_of_its_labels(ragged_inputs, labels):
    lengths = LENGTHS[:5] if ragged_inputs else [24] * 5
    x = [row[:length] for row, length in zip(LOGITS, lengths, strict=False)]
    model = nnrnn.Network(nnrnn.GRU(5, 5), readout="every_step").astype(float)
    expected = loss_of(model(LOGITS[:5], lengths=lengths), labels, lengths).item()
    options = {"loss": ctc_loss, "metric": partial(ctc_loss, reduction="sum"), "batch_size": 2}
    options |= {"optimizer": nnrnn.optim.SGD(model.parameters(), 0), "validation": (x, labels)}
    history = nnrnn.fit(
        model, x, labels, sample_weight=[2] * 5, epochs=1, progress=False, **options
    )
    assert [*history.loss, *history.validation_loss] == pytest.approx([expected] * 2, rel=1e-10)
    total = loss_of(model(LOGITS[:5], lengths=lengths), labels, lengths, reduction="sum")
    assert history.metric == pytest.approx([total.item()], rel=1e-10)


def test_fit_names_the_sample_whose_labels_do_not_fit():
    model = nnrnn.Network(nnrnn.GRU(5, 5), readout="every_step")
    with pytest.raises(ValueError, match="sample 3 has 6 steps, but its 18 labels"):
        nnrnn.fit(model, LOGITS[:, :6], LABELS, loss=ctc_loss, batch_size=2, progress=False)


@both_engines
def test_forward_mode_and_second_derivatives_match_differences(compile):
    direction, step = np.random.default_rng(1).normal(size=LOGITS.shape), 1e-6

    def at(shift):
        x = Tensor(LOGITS + shift * direction, requires_grad=True)
        return x, nnrnn.grad(loss_of(x, compile=compile), [x], create_graph=not shift)[0]

    (x, grad), (_, above), (_, below) = at(0), at(step), at(-step)
    slope = nnrnn.jvp(partial(loss_of, compile=compile), (LOGITS,), (direction,))[1]
    assert slope.item() == pytest.approx((grad.data * direction).sum(), rel=1e-10)
    (second,) = nnrnn.grad((grad * direction).sum(), [x])
    np.testing.assert_allclose(second.data, (above.data - below.data) / (2 * step), atol=1e-7)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rounding_makes_no_loss_negative(compile):
    logits = np.zeros((100, 3, 2), np.float32)
    logits[:, :2, 1], logits[:, 2, 1] = 40, np.linspace(-2, 2, 100)
    sizes = {"lengths": [3] * 100, "label_lengths": [1] * 100, "reduction": "none"}
    losses = nnrnn.ctc_loss(logits, np.ones((100, 1), int), compile=compile, **sizes)
    assert 0 <= losses.min() <= losses.max() < 1e-6
