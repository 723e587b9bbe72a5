import numpy as np
import pytest

import nnrnn
from nnrnn import Tensor
from nnrnn.autograd import modes
from nnrnn.training import accuracy, binary_cross_entropy, cross_entropy, mse_loss

rng = np.random.default_rng(0)
SCORES = rng.normal(size=(3, 4, 5))
LABELS = rng.integers(0, 5, (3, 4))
SOFT = rng.dirichlet(np.ones(5), (3, 4))
LENGTHS = np.array([4, 0, 2])
REAL = np.arange(4) < LENGTHS[:, None]

each_loss = pytest.mark.parametrize(
    ("loss", "target"),
    [
        (mse_loss, SOFT),
        (cross_entropy, LABELS),
        (cross_entropy, SOFT),
        (binary_cross_entropy, SOFT),
    ],
    ids=["mse", "labels", "probabilities", "binary"],
)


def value_and_gradient(loss, scores, target, **options):
    x = Tensor(scores, requires_grad=True)
    value = loss(x, target, **options)
    value.backward()
    return value.item(), x.grad


def complex_step(function, x):
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-30j
    token = modes.complex_step.set(True)
    slopes = [function(x + step).imag * 1e30 for step in steps]
    modes.complex_step.reset(token)
    return np.reshape(slopes, x.shape)


@each_loss
def test_value_is_the_textbook_formula(loss, target):
    p = np.exp(SCORES) / np.exp(SCORES).sum(axis=-1, keepdims=True)
    s = 1 / (1 + np.exp(-SCORES))
    full = np.eye(5)[target] if target is LABELS else target
    terms = {
        mse_loss: (SCORES - full) ** 2,
        cross_entropy: -(full * np.log(p)).sum(axis=-1),
        binary_cross_entropy: -full * np.log(s) - (1 - full) * np.log(1 - s),
    }[loss]
    assert loss(SCORES, target) == pytest.approx(terms.mean(), rel=1e-12)
    assert loss(SCORES, target, lengths=LENGTHS) == pytest.approx(terms[REAL].mean(), rel=1e-12)


@each_loss
@pytest.mark.parametrize("options", [{}, {"mask": REAL[:, ::-1]}], ids=["whole", "masked"])
def test_gradients_equal_the_complex_step(loss, target, options):
    x = Tensor(SCORES, requires_grad=True)
    t = Tensor(target, requires_grad=target is SOFT)
    (3 * loss(x, t, **options)).backward()
    expected = complex_step(lambda z: 3 * loss(Tensor(z), target, **options).item(), SCORES)
    np.testing.assert_allclose(x.grad, expected, rtol=1e-10)
    if target is SOFT:
        expected = complex_step(lambda z: 3 * loss(SCORES + 0j, z, **options), target)
        np.testing.assert_allclose(t.grad, expected, rtol=1e-10)


@each_loss
def test_memory_order_does_not_matter_and_backward_can_be_repeated(loss, target):
    x = Tensor(SCORES.T, requires_grad=True)
    value = loss(x.T, target)
    value.backward(retain_graph=True)
    value.backward()
    np.testing.assert_allclose(x.grad.T, 2 * value_and_gradient(loss, SCORES, target)[1])


@each_loss
@pytest.mark.parametrize("junk", [np.nan, np.inf, -1])
def test_padding_is_inert(loss, target, junk):
    scores, padded = SCORES.copy(), target.astype(float)
    scores[~REAL] = padded[~REAL] = junk
    value, grad = value_and_gradient(loss, scores, padded, lengths=LENGTHS)
    clean_value, clean_grad = value_and_gradient(loss, SCORES[REAL], target[REAL])
    assert value == clean_value
    np.testing.assert_array_equal(grad[REAL], clean_grad)
    assert not grad[~REAL].any()


@each_loss
def test_a_mean_over_no_steps_is_zero(loss, target):
    value, grad = value_and_gradient(loss, SCORES, target, lengths=[0, 0, 0])
    assert value == 0
    assert not grad.any()
    assert loss(SCORES[:, :0], target[:, :0]) == 0


@each_loss
def test_float32_stays_float32_in_one_node(loss, target):
    x = Tensor(SCORES.astype(np.float32), requires_grad=True)
    value = loss(x, target.astype(np.float32), lengths=LENGTHS)
    assert value.node.inputs[0] is x
    value.backward()
    assert value.dtype == x.grad.dtype == np.float32


def test_nan_padding_through_a_network_equals_zero_padding(engine):
    model = engine(nnrnn.Network(nnrnn.LSTM(5, 4), nnrnn.Linear(4, 5), "every_step"))
    results = []
    for junk in (0, np.nan):
        x, y = (np.where(REAL[..., None], array, junk) for array in (SCORES, SOFT))
        model.zero_grad()
        loss = mse_loss(model(x, lengths=LENGTHS), y, lengths=LENGTHS)
        loss.backward()
        results.append(np.concatenate([[loss.item()], *(p.grad.flat for p in model.parameters())]))
    assert np.isfinite(results).all()
    np.testing.assert_array_equal(*results)


def test_a_column_of_predictions_is_not_broadcast_against_a_vector():
    assert mse_loss(Tensor([[1.0], [2.0], [3.0]]), [1, 2, 3]).item() == 0
    assert mse_loss(Tensor([1.0, 2.0, 3.0]), [[1], [2], [3]]).item() == 0


@pytest.mark.parametrize("loss", [mse_loss, binary_cross_entropy])
@pytest.mark.parametrize("shapes", [((3, 1), (1, 3)), ((3, 3), (3,)), ((3,), ()), ((3, 2), (3, 1))])
def test_any_other_shape_mismatch_is_an_error(loss, shapes):
    with pytest.raises(ValueError, match="never broadcast"):
        loss(*map(np.zeros, shapes))


def test_unsigned_integers_do_not_wrap():
    assert mse_loss(np.uint8([1]), np.uint8([3])) == 4


@pytest.mark.parametrize("measure", [cross_entropy, accuracy])
@pytest.mark.parametrize("label", [-1, 5, -100, 1.5, np.nan])
def test_a_label_that_names_no_class_is_an_error(measure, label):
    with pytest.raises(ValueError, match=f"whole numbers from 0 to 4, but got {label}"):
        measure(SCORES[0], [0, label, 1, 2])


@pytest.mark.parametrize(
    "form",
    [
        np.float32,
        np.uint8,
        np.ndarray.tolist,
        Tensor,
        lambda y: y[..., None],
        np.eye(5, dtype=bool).__getitem__,
    ],
)
def test_labels_are_taken_as_people_hold_them(form):
    assert cross_entropy(Tensor(SCORES), form(LABELS)).item() == pytest.approx(
        cross_entropy(SCORES, LABELS), rel=1e-12
    )


def test_extreme_logits_give_exact_finite_results():
    logits = np.float32([[1e4, -1e4, -np.inf]])
    for target in ([1], [[0, 1, 0]]):
        value, grad = value_and_gradient(cross_entropy, logits, target)
        assert (value, grad.tolist()) == (2e4, [[1, -1, 0]])
    value, grad = value_and_gradient(binary_cross_entropy, logits[0, :2], [0, 0])
    assert (value, grad.tolist()) == (5e3, [0.5, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cross_entropy(SCORES[..., :1], LABELS * 0), "binary_cross_entropy"),
        (lambda: cross_entropy(SCORES, LABELS[:, 0]), 'readout="final"'),
        (lambda: cross_entropy(SCORES[:, 0], LABELS), 'readout="every_step"'),
        (lambda: cross_entropy(SCORES.swapaxes(1, 2), LABELS), "classes last"),
        (lambda: cross_entropy(SCORES, SOFT > 0.1), "sum to 1"),
        (lambda: cross_entropy(SCORES[:, 0], LABELS[:, 0], lengths=LENGTHS), "no time axis"),
        (lambda: binary_cross_entropy(SCORES[0, 0, :2], [1, -1]), "from 0 to 1, but got -1"),
        (lambda: binary_cross_entropy(SCORES[0, 0, :2], [1, 2]), "from 0 to 1, but got 2"),
        (lambda: mse_loss(SCORES, SOFT, lengths=[5, 1, 1]), "lengths"),
        (lambda: mse_loss(SCORES[0, :2, :2], tuple(SOFT[0, :2, :2])), "takes them apart"),
        (lambda: mse_loss(SCORES, SOFT, reduction="max"), "reduction must be"),
        (lambda: mse_loss(SCORES, SOFT, sample_weight=[1, 2]), "a weight for each row"),
        (lambda: cross_entropy(SCORES, LABELS, weight=[1, 2]), "5 classes"),
        (lambda: cross_entropy(SCORES, LABELS, weight=[1, 1, 1, 1, -1]), "not negative"),
        (lambda: cross_entropy(SCORES, LABELS, label_smoothing=2), "from 0 to 1"),
        (lambda: mse_loss(nnrnn.LSTM(5, 5)(SCORES), SOFT), "pair"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_accuracy_takes_the_ragged_lists_that_predict_returns():
    scores = [np.eye(3)[[0, 1]], np.eye(3)[[2, 2, 0]]]
    assert accuracy(scores, [[0, 1], [2, 1, 1]]) == 3 / 5
    with pytest.raises(ValueError, match="lengths differ"):
        accuracy(scores, [[0, 1, 2], [1, 1]])


def test_accuracy_counts_the_real_steps_only():
    right = SCORES.argmax(axis=-1) == LABELS
    assert accuracy(Tensor(SCORES, requires_grad=True), LABELS) == right.mean()
    assert accuracy(SCORES, np.eye(5)[LABELS]) == right.mean()
    assert accuracy(SCORES, np.where(REAL, LABELS, -1), lengths=LENGTHS) == right[REAL].mean()


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_accuracy_reads_one_output_as_a_logit(shape):
    assert accuracy(np.reshape([2.0, -1, 0.2, -3], shape), [1, 0, 1, 1]) == 0.75


def test_a_nan_score_is_never_a_right_answer():
    assert accuracy([[np.nan, 0], [1, 0]], [0, 0]) == 0.5


CLASS_WEIGHTS = np.array([0.5, 2, 0, 1, 3])
OPTIONS = [{"weight": CLASS_WEIGHTS}, {"label_smoothing": 0.2}]
CASES = [
    (mse_loss, "mse_loss", SOFT, {}),
    (binary_cross_entropy, "binary_cross_entropy_with_logits", SOFT, {}),
    *(
        (cross_entropy, "cross_entropy", target, options)
        for target in (LABELS, SOFT)
        for options in ({}, *OPTIONS, OPTIONS[0] | OPTIONS[1])
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "name", "target", "options"), CASES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("padded", [False, True])
def test_values_and_gradients_match_pytorch(loss, name, target, options, reduction, padded):
    torch = pytest.importorskip("torch")
    real = REAL if padded else np.ones_like(REAL)
    x, theirs = Tensor(SCORES, True), torch.tensor(SCORES, requires_grad=True)
    junk = target.copy()
    junk[~real] = -7
    value = loss(x, junk, mask=real, reduction=reduction, **options)
    given = {k: torch.tensor(v) if k == "weight" else v for k, v in options.items()}
    function = getattr(torch.nn.functional, name)
    expected = function(theirs[real], torch.tensor(target[real]), reduction=reduction, **given)
    if reduction == "none":
        assert not value.data[~real].any()
        value = value[real]
    for result in (value, expected):
        (result**2).sum().backward()
    np.testing.assert_allclose(value.data, expected.detach(), rtol=1e-10)
    np.testing.assert_allclose(x.grad, theirs.grad, rtol=1e-10, atol=1e-14)


@each_loss
def test_a_sample_weight_counts_a_row_that_many_times(loss, target):
    options = {"reduction": "sum", "lengths": [4, 1, 2]}
    value, grad = value_and_gradient(loss, SCORES, target, sample_weight=[2, 0, 1], **options)
    rows, options["lengths"] = [0, 0, 2], [4, 4, 2]
    expected, parts = value_and_gradient(loss, SCORES[rows], target[rows], **options)
    assert value == pytest.approx(expected, rel=1e-12)
    np.testing.assert_allclose(grad, [2 * parts[0], 0 * parts[0], parts[2]], rtol=1e-12)


LOG_2, INF = np.log(2), np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_losses_at_zero_the_infinities_and_the_ends_of_the_range(dtype):
    big, tiny = float(np.finfo(dtype).max), float(np.finfo(dtype).tiny)
    root = big**0.5
    for loss, x, target, expected, slope in [
        (mse_loss, [0, tiny], [0, 0], 0, [0, tiny]),
        (mse_loss, [INF, 1], [0, 0], INF, [INF, 1]),
        (mse_loss, [1.2 * root, 0], [0, 0], 0.72 * big, [1.2 * root, 0]),
        (binary_cross_entropy, [0, tiny], [0, 1], LOG_2, [0.25, -0.25]),
        (binary_cross_entropy, [INF, -INF], [1, 0], 0, [0, 0]),
        (binary_cross_entropy, [INF, -INF], [0, 1], INF, [0.5, -0.5]),
        (binary_cross_entropy, [big, -big], [0, 1], big, [0.5, -0.5]),
        *(
            (cross_entropy, x, form(labels), expected, slope)
            for form in (np.array, np.eye(2).__getitem__)
            for x, labels, expected, slope in [
                ([[0, tiny]], [0], LOG_2, [[-0.5, 0.5]]),
                ([[INF, 0], [0, -INF]], [0, 0], 0, [[0, 0], [0, 0]]),
                ([[INF, 0], [0, -INF]], [1, 1], INF, [[0.5, -0.5], [0.5, -0.5]]),
                ([[big, -big]], [0], 0, [[0, 0]]),
                ([[big, big]], [0], LOG_2, [[-0.5, 0.5]]),
                ([[big, 0], [big, 0]], [1, 1], big, [[0.5, -0.5], [0.5, -0.5]]),
            ]
        ),
    ]:
        value, grad = value_and_gradient(loss, np.array(x, dtype), np.array(target, dtype))
        np.testing.assert_allclose(value, expected, rtol=1e-6, err_msg=f"{loss.__name__} {x}")
        np.testing.assert_allclose(grad, slope, rtol=1e-6, err_msg=f"{loss.__name__} {x}")


def test_a_weight_of_zero_drops_even_an_infinite_loss():
    logits = np.array([[0, -INF], [0, 0]])
    value, grad = value_and_gradient(cross_entropy, logits, [1, 0], weight=[1, 0])
    assert (value, grad.tolist()) == (LOG_2, [[0, 0], [-0.5, 0.5]])
    assert cross_entropy(logits, [1, 0], sample_weight=[0, 2]) == LOG_2
    assert cross_entropy(logits, [1, 1], weight=[1, 0]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "name", "target", "options"), CASES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("padded", [False, True])
def test_forward_mode_and_second_derivatives_match_differences(
    loss, name, target, options, reduction, padded
):
    scores = SCORES * (abs(SCORES) > 0.2)  # exact zeros, where the binary loss changes its formula
    points, step = (scores,) if target is LABELS else (scores, target), 1e-6
    directions = tuple(np.random.default_rng(1).normal(size=(len(points), *SCORES.shape)))

    def function(x, t=target):
        value = loss(x, t, reduction=reduction, mask=REAL if padded else None, **options)
        return (value**2).sum()

    def at(shift):
        inputs = [Tensor(p + shift * d, True) for p, d in zip(points, directions, strict=True)]
        value = function(*inputs)
        return inputs, value, nnrnn.grad(value, inputs, create_graph=not shift)

    (inputs, _, grads), (_, high, above), (_, low, below) = at(0), at(step), at(-step)
    slope = nnrnn.jvp(function, points, directions)[1]
    assert slope.item() == pytest.approx((high.item() - low.item()) / (2 * step), rel=1e-6)
    along = sum((grad * d).sum() for grad, d in zip(grads, directions, strict=True))
    for second, a, b in zip(nnrnn.grad(along, inputs), above, below, strict=True):
        np.testing.assert_allclose(second.data, (a.data - b.data) / (2 * step), atol=1e-6)


def test_the_squared_error_of_complex_values_is_its_squared_magnitude():
    x, target = Tensor([3 + 4j, 1j], requires_grad=True), np.array([0, 1 + 1j])
    value = mse_loss(x, target)
    value.backward()
    assert (value.item(), value.dtype, x.grad.tolist()) == (13, np.float64, [3 + 4j, -1])
    assert mse_loss(x, target, reduction="none").data.tolist() == [25, 1]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_target_that_is_overwritten_later_changes_no_derivative(create_graph):
    w, target = Tensor([1.0, 2.0], requires_grad=True), np.array([5.0, 5.0])
    loss = mse_loss(w * w, target)
    target[:] = 0
    (slope,) = nnrnn.grad(loss, [w], create_graph=create_graph)
    np.testing.assert_allclose(nnrnn.autograd.data_of(slope), [-8, -4])
    if create_graph:
        np.testing.assert_allclose(nnrnn.grad(slope.sum(), [w])[0], [-4, 14])
