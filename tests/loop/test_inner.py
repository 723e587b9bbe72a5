"""Loops inside a step, against the same work with the inner loop written out in Python."""

import numpy as np
import pytest

import nnrnn
from nnrnn import CellRuleError, CompileError
from nnrnn.autograd.trees import leaves
from nnrnn.compiler.run import narrow, wide
from nnrnn.compiler.run.cache import address_of
from tests.compiler.harness import on_each_engine
from tests.recurrent.common import assert_same, leaf, normal


def written_out(step, xs, state, weights=(), context=(), lengths=None):
    """`scan` as a Python loop."""
    outputs = []
    for t in range(xs.shape[1]):
        y, new = step(xs[:, t], state, **dict(weights), **dict(context))
        takes = True if lengths is None else (t < lengths)[:, None]
        state = np.where(takes, new, state)
        outputs.append(np.where(takes, y, 0))
    return np.stack(outputs, 1), state


def cell(x, h, w, c):
    h = np.tanh(x + h @ w + c)
    return h * x, h


def plain(inner, x, h, w):
    y, h = inner(cell, x, h, weights={"w": w.T / 2}, context={"c": h})
    return y, h


def with_lengths(inner, x, h, w):
    lengths = (x[..., 0] > 0).sum(axis=1)
    return inner(cell, x, h, weights={"w": w[[2, 0, 0]]}, context={"c": x[:, 0]}, lengths=lengths)


def several_rows(inner, x, h, w):
    """Each of a row's vectors is a sequence of its own, and the batch is not the outer axis."""
    xs = np.swapaxes(x, 0, 1).reshape(-1, 3, 1)
    start = np.zeros((len(xs), 3))
    arguments = {"weights": {"w": w}, "context": {"c": start + w[0]}}
    y, final = inner(cell, xs, start, lengths=(xs[..., 0] > -1).sum(axis=1), **arguments)
    return y.reshape(4, -1, 9).sum(axis=0), h * final.reshape(4, -1, 3).mean(axis=0)


def three_deep(inner, x, h, w):
    def middle(x, h, w):
        y, h = with_lengths(inner, x[:, :, None] * h[:, None], h, w)
        return y.sum(axis=1), h

    return inner(middle, x, h, weights={"w": w}, lengths=(x[..., 1] < 0.5).sum(axis=1))


def complex_state(inner, x, h, w):
    y, z = inner(lambda x, z, w: (z, 0.5j * z @ w + x), x, h, weights={"w": w})
    return abs(y + 3), z.imag


STEPS = [plain, with_lengths, several_rows, three_deep, complex_state]


def loss_of(scan, inner, step, xs, h, w):
    results = scan(
        lambda x, h, w: step(inner, x, h, w), xs, h, weights={"w": w}, lengths=[3, 0, 2, 3, 1]
    )
    return sum(np.sin(part).sum() for part in leaves(results))


def arguments(dtype=np.float64):
    return [normal(*shape).astype(dtype) for shape in [(5, 3, 4, 3), (5, 3), (3, 3)]]


@pytest.mark.parametrize(
    "step", [STEPS[1], *(pytest.param(s, marks=pytest.mark.slow) for s in STEPS if s != STEPS[1])]
)
def test_a_scan_in_a_step_has_the_value_and_gradients_of_a_python_loop(scan, step):
    outcomes, arrays = [], arguments()
    arrays[0][1] = np.nan
    for outer, inner in (scan, nnrnn.scan), (nnrnn.scan, written_out):
        values = list(map(leaf, arrays))
        (loss := loss_of(outer, inner, step, *values)).backward()
        outcomes.append([loss.data, *(value.grad for value in values)])
    assert_same(*outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("step", [with_lengths, several_rows])
def test_forward_mode_and_second_derivatives(scan, step):
    outcomes, arrays = [], arguments()
    for outer, inner in (scan, nnrnn.scan), (nnrnn.scan, written_out):
        values = list(map(leaf, arrays))
        _, slope = nnrnn.jvp(lambda *a: loss_of(outer, inner, step, *a), values, arrays)  # noqa: B023
        grads = nnrnn.grad(loss_of(outer, inner, step, *values), values, create_graph=True)
        penalty = sum((grad * grad).sum() for grad in grads)
        found = [slope, *nnrnn.grad(slope, values), *nnrnn.grad(penalty, values)]
        outcomes.append(list(map(nnrnn.autograd.data_of, found)))
    assert_same(*outcomes)


@pytest.mark.slow
def test_a_branch_that_an_inner_step_does_not_take_adds_no_nan(scan):
    def step(x, h):
        return nnrnn.scan(lambda x, h: (h, h + np.where(x > 0, np.sqrt(x), x)), x, h)

    x = leaf(normal(2, 3, 4))
    with np.errstate(invalid="ignore"):
        total = scan(step, x, np.zeros(2))[1].sum()
        (slope,) = nnrnn.grad(total, [x], create_graph=True)
        total.backward(retain_graph=True)
        expected = [np.where(x.data > 0, 0.5 * x.data**-0.5, 1)] * 2
        expected.append(np.where(x.data > 0, -0.25 * x.data**-1.5, 0))
        assert_same([x.grad, slope, *nnrnn.grad(slope.sum(), [x])], expected)


@pytest.mark.slow
def test_a_float64_constant_does_not_widen_an_inner_loop(scan):
    arrays = arguments(np.float32)
    single, double = list(map(leaf, arrays)), [leaf(a.astype(float)) for a in arrays]
    for values in single, double:
        loss_of(scan, nnrnn.scan, several_rows, *values).backward()
    for found, expected in zip(single, double, strict=True):
        assert found.grad.dtype == np.float32
        np.testing.assert_allclose(found.grad, expected.grad, atol=1e-4)


class Words(nnrnn.Cell):
    """Reads the letters of each word with a layer of its own. A letter of zero is padding."""

    def __init__(self, letters):
        super().__init__(6, {"h": 4})
        self.letters = letters

    def step(self, x, state):
        _, final = self.letters(x[..., None], lengths=(x != 0).sum(axis=1))
        return (np.tanh(state.h + self.letters.final(final)),), nnrnn.Saved()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["wide", "narrow"])
@pytest.mark.parametrize(
    "letters",
    [lambda: nnrnn.LSTM(1, 4), lambda: nnrnn.GRU(1, 2, num_layers=2, bidirectional=True)],
)
def test_a_layer_in_a_cell(use_layout, layout, letters):
    use_layout(layout)
    layer = nnrnn.Recurrent(Words(letters())).astype(np.float64)
    x = normal(3, 4, 6) * (np.arange(6) < np.arange(12).reshape(3, 4, 1) % 7)
    assert_same(*on_each_engine(layer, x, lengths=[4, 1, 3]))


@pytest.mark.slow
def test_resets_truncation_and_reversal_inside_a_step(scan):
    def step(inner, x, h, w):
        controls = {"reset": x[..., 0] > 0.5, "reset_to": -h, "mask": x[..., 1] < 1, "truncate": 2}
        y, _ = inner(cell, x, h, weights={"w": w}, context={"c": h}, **controls)
        return inner(cell, y, h, weights={"w": w}, context={"c": h}, reverse=True)

    outcomes, arrays = [], arguments()
    for outer in scan, written_out_outside:
        values = list(map(leaf, arrays))
        (loss := loss_of(outer, nnrnn.scan, step, *values)).backward()
        outcomes.append([loss.data, *(value.grad for value in values)])
    assert_same(*outcomes)


def written_out_outside(step, xs, state, weights, lengths):
    def flat_step(x, h, **weights):
        y, h = step(x, h, **weights)
        return y.reshape(len(y), -1), h

    return written_out(flat_step, xs, state, weights, lengths=np.array(lengths))


@pytest.mark.slow
def test_a_stack_among_the_weights_with_a_mask_that_the_step_computes(scan):
    cell = nnrnn.Recurrent(nnrnn.LSTMCell(2, 3), learn_initial_state=True)
    stack = nnrnn.Stack(nnrnn.Embedding(5, 2), cell, np.exp, np.log, nnrnn.Linear(3, 2))
    stack, ids = stack.astype(np.float64), np.arange(24).reshape(2, 3, 4) ** 2 % 7 - 2

    def step(x, _, stack):
        return stack(x, mask=x >= 0)[0], None

    words = ids.reshape(6, 4)
    nested = scan(step, ids, None, weights={"stack": stack})[0].reshape(6, 4, 2)
    parameters = stack.parameters()
    outcomes = nested, stack(words, mask=words >= 0)[0]
    assert_same(*([y.data, *nnrnn.grad(np.sin(y).sum(), parameters)] for y in outcomes))


def test_an_inner_layer_may_not_draw_noise(engine):
    layer = engine(nnrnn.Recurrent(Words(nnrnn.GRU(1, 4, num_layers=2, dropout=0.5))))
    with pytest.raises(CellRuleError, match="no random numbers"):
        layer(normal(2, 3, 6))


def test_a_row_that_sits_out_never_runs_a_deeper_while_loop(scan):
    def halved(x, total):
        return None, total + nnrnn.while_loop(lambda a: a > 1, lambda a: a / 2, x, max_steps=10**15)

    def step(x, total):
        return nnrnn.scan(halved, x, total, mask=np.isfinite(x))

    xs = np.array([[[4, np.inf, 3]], [[np.inf, np.inf, 0.5]]])
    np.testing.assert_array_equal(scan(step, xs, np.zeros(2))[1], [1.75, 0.5])


def test_wrong_lengths_are_refused_as_the_step_runs(scan):
    def step(n, h):
        return None, nnrnn.scan(lambda _, h: (None, h + 1), None, h, steps=3, lengths=n)[1]

    np.testing.assert_array_equal(scan(step, np.array([[3, 1], [0, 2]]), np.zeros(2))[1], [4, 2])
    with pytest.raises(ValueError, match="lengths must be whole numbers from 0 to 3"):
        scan(step, np.array([[3, 1], [0, 4]]), np.zeros(2))


def test_an_inner_loop_of_no_steps(scan):
    def step(x, h):
        return nnrnn.scan(lambda x, h: (h, h * x), x, 2 * h)

    h = leaf(np.ones(2))
    y, final = scan(step, np.ones((2, 3, 0)), h)
    final.sum().backward()
    assert y.shape == (2, 3, 0)
    np.testing.assert_array_equal(h.grad, 8)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_change_to_the_inner_step_is_seen(scan, as_tensor):
    def step(x, h):
        return nnrnn.scan(lambda _, h: (None, h + gain), None, h, steps=steps)

    for gain, steps in (1.0, 2), (5.0, 2), (5.0, 3):
        final = scan(step, np.ones((2, 1)), leaf(np.zeros(2)) if as_tensor else np.zeros(2))[1]
        np.testing.assert_array_equal(nnrnn.autograd.data_of(final), gain * steps)


@pytest.mark.slow
def test_a_change_to_what_an_inner_layer_outputs_is_seen(scan):
    cell, x = nnrnn.LSTMCell(1, 2).astype(np.float64), normal(2, 1, 3, 1)
    for name in "hc":
        layer = nnrnn.Recurrent(cell, outputs=[name])
        y, _ = scan(lambda x, _, layer: (layer(x)[0][0], None), x, None, weights={"layer": layer})
        assert_same([y[:, 0]], layer(x[:, 0])[0])


@pytest.mark.slow
def test_a_step_may_solve_with_what_an_inner_loop_gives_and_is_still_traced_once(monkeypatch):
    def step(a, _):
        return np.linalg.inv(nnrnn.scan(lambda _, a: (None, 2 * a), None, a, steps=2)[1]), None

    xs = normal(2, 3, 2, 2)
    nnrnn.scan(step, xs, None, compile=True)
    monkeypatch.delattr(nnrnn.compiler, "Program")
    assert_same([nnrnn.scan(step, xs, None, compile=True)[0]], [np.linalg.inv(4 * xs)])


@pytest.mark.slow
def test_the_code_of_a_nested_loop_does_not_depend_on_its_length(monkeypatch):
    monkeypatch.setenv("NNRNN_THREADS", "1")

    def kernels(length):
        asked = []
        for module in narrow, wide:
            monkeypatch.setattr(module, "address_of", lambda *a: asked.append(a) or address_of(*a))
        y, _ = nnrnn.scan(
            lambda x, h, w: plain(nnrnn.scan, x, h, w),
            leaf(normal(4, 2, length, 3)),
            np.zeros((4, 3)),
            weights={"w": leaf(np.eye(3) / 2)},
            compile=True,
        )
        y.sum().backward()
        return asked

    assert kernels(20) == kernels(2000) != []


def test_an_inner_step_must_get_the_outer_one_s_values_as_context(scan):
    def closes_over(x, h):
        return nnrnn.scan(lambda _, h: (h, h * x), None, h, steps=2)

    def as_a_weight(x, h):
        return nnrnn.scan(lambda _, h, x: (h, h * x), None, h, steps=2, weights={"x": x})

    for step in closes_over, as_a_weight:
        with pytest.raises(CellRuleError, match="as context"):
            scan(step, np.ones((2, 3)), np.ones(2))


def test_a_loop_over_weights_alone_does_not_compile():
    def step(x, h, w):
        return None, h * nnrnn.scan(lambda w, p: (None, p * w), w[None], np.ones(1))[1]

    arguments = {"xs": np.ones((2, 1)), "state": np.ones(2), "weights": {"w": np.array([2.0, 3])}}
    np.testing.assert_array_equal(nnrnn.scan(step, **arguments)[1], 6)
    with pytest.raises(CompileError, match="the same for all rows"):
        nnrnn.scan(step, **arguments, compile=True)


@pytest.mark.slow
def test_per_sample_gradients_pass_through_an_inner_loop():
    layer, x = nnrnn.Recurrent(Words(nnrnn.RNN(1, 4))).astype(np.float64), normal(3, 2, 6)
    model = nnrnn.Network(layer, nnrnn.Linear(4, 1)).astype(np.float64)
    outcomes = [
        nnrnn.per_sample_grads(model.compile(compiled), x, np.ones((3, 1)), loss=nnrnn.mse_loss)
        for compiled in (False, True)
    ]
    assert_same(*map(leaves, outcomes))


@pytest.mark.slow
def test_an_export_refuses_an_inner_loop_by_name(tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match="a loop inside a step"):
        nnrnn.interop.to_onnx(nnrnn.Recurrent(Words(nnrnn.RNN(1, 4))), tmp_path / "words.onnx")
