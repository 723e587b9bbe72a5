import types
from functools import partial

import numpy as np
import pytest

import nnrnn
from nnrnn import Tensor
from nnrnn.seeding import generator
from nnrnn.testing import gradcheck

X = np.random.default_rng(0).normal(size=(2, 4, 3))
check = partial(gradcheck, raise_exception=False)


class Negated(nnrnn.LSTMCell):
    def step_backward(self, s, dstate):
        dx, dstate, dweights = super().step_backward(s, dstate)
        return dx, dstate, dweights | {"weight_hh": -dweights["weight_hh"]}


def test_parameters_are_checked_without_being_asked_for(engine):
    [found] = check(engine(nnrnn.Recurrent(Negated(3, 4))), X).findings
    assert (found.name, found.ratio) == ("cell.weight_hh", pytest.approx(-1))


@pytest.mark.slow
def test_a_module_is_found_wherever_the_function_holds_it():
    layer = nnrnn.Recurrent(Negated(3, 2))
    for report in [
        check(lambda x: layer(x)[0].sum(), X),
        check(lambda: layer(X)),
        check(lambda *weights: layer(X), *layer.parameters()),
        check(lambda module, x: module(x), layer, X),
        check(partial(layer, lengths=[4, 2]), X),
        check(layer.forward, X),
    ]:
        [found] = report.findings
        assert found.name.endswith("cell.weight_hh")


def test_a_tensor_that_the_function_holds_is_checked():
    weight = Tensor(np.float32([1, 2, 3]), requires_grad=True)
    assert gradcheck(lambda x: np.tanh(x * weight), X).right == ["x", "tensor(3,)"]
    assert (weight.dtype, weight.grad) == (np.float32, None)


def test_the_model_and_the_random_stream_are_left_as_they_were(engine):
    model = engine(nnrnn.LSTM(3, 4, 2, dropout=0.5))
    model.parameters()[0].grad = marker = np.ones(3)
    arrays, values = [p.data for p in model.parameters()], model.state_dict()
    stream = generator().bit_generator.state
    gradcheck(model, X.astype(np.float32))
    with pytest.raises(ValueError, match="features"):
        gradcheck(model, X[..., :2])
    assert generator().bit_generator.state == stream
    assert all(p.data is array for p, array in zip(model.parameters(), arrays, strict=True))
    np.testing.assert_equal(model.state_dict(), values)
    assert [p.grad is None for p in model.parameters()[1:]] == [True] * (len(arrays) - 1)
    assert model.parameters()[0].grad is marker
    assert model.training


def test_running_statistics_are_frozen_and_restored():
    class Running(nnrnn.Module):
        calls = 0

        def __init__(self):
            self.total = np.ones(3)

        def forward(self, x):
            self.calls += 1
            self.total *= 2
            return x * self.total * self.calls

    gradcheck(module := Running(), X)
    assert (module.calls, module.total.tolist()) == (0, [1, 1, 1])


@pytest.mark.slow
def test_states_keywords_and_nan_padding_are_handled():
    layer, x = nnrnn.LSTM(3, 2, bidirectional=True), X.copy()
    state, x[1, 2:] = layer(X)[1], np.nan
    assert "state[0].reverse.c" in gradcheck(layer, x, state, lengths=np.array([4, 2])).right
    arrays = nnrnn.autograd.map_tensors(lambda part: part.data, state)
    assert "state[0].reverse.c" in gradcheck(layer, X, state=arrays, mask=np.ones((2, 4))).right


def test_token_ids_the_padding_row_and_frozen_parameters_are_constants():
    body = nnrnn.Stack(nnrnn.Embedding(4, 3, padding_id=0), nnrnn.GRUCell(3, 2).freeze())
    assert gradcheck(body, np.array([[0, 1, 1, 3]])).right == ["layers.0.weight"]
    assert "layers.1.cell.weight_hh" in gradcheck(body, np.array([[1]])).unchecked


def test_a_python_float_is_a_constant_unless_it_is_all_there_is():
    assert gradcheck(lambda x, k: x * float(k), X, 2.0).right == ["x"]
    assert gradcheck(lambda k: k * k, 2.0).right == ["k"]
    layer = nnrnn.Linear(3, 2)
    assert gradcheck(lambda k: layer(X) * float(k), 2.0).unchecked == ["k"]


def test_the_same_tensor_may_be_passed_twice():
    t = Tensor(X, requires_grad=True)
    assert gradcheck(lambda a, b: a * np.tanh(b), t, t).right == ["a", "b"]


def test_a_tensor_that_needs_no_gradient_leaves_nothing_to_check():
    assert check(nnrnn.tanh, Tensor(X)).cause == "nothing to check"


def test_a_dropped_graph_fails():
    assert check(lambda x: np.tanh(x.data), X).findings[0].ratio == 0
    assert check(lambda x: x * x.detach(), X).findings[0].ratio == pytest.approx(0.5)


def test_it_works_under_no_grad():
    with nnrnn.no_grad():
        assert check(nnrnn.tanh, X)


def test_an_op_that_writes_to_its_upstream_or_its_saved_values_fails():
    @nnrnn.op
    def upstream(x):
        return 2 * x, lambda dy: np.multiply(dy, 2, out=dy)

    @nnrnn.op
    def saved(x):
        slope = np.cos(x)
        return np.sin(x), lambda dy: np.multiply(slope, dy, out=slope)

    assert "read-only" in str(check(upstream, X))
    assert "second time" in str(check(saved, X))


@pytest.mark.slow
def test_truncation_fails_with_an_explanation():
    report = check(nnrnn.GRU(3, 2), X, truncate=2, lengths=np.array([4, 3]))
    assert report.findings[0].shortest == 3
    assert "on purpose" in report.notes[-1]


@pytest.mark.slow
def test_the_two_layer_bidirectional_network_takes_few_calls():
    model, calls = nnrnn.LSTMNetwork(3, 8, 2, 1, dropout=0.3, bidirectional=True), iter(range(500))
    report = gradcheck(lambda x: model(x) + 0 * next(calls), X)  # a full check takes 4,770
    assert report.resolution < 1e-5
    assert len(report.right) == len(model.parameters()) + 1


def test_tensors_that_share_a_name_are_all_checked():
    def scaling():
        x = Tensor(X[0, 0], requires_grad=True)
        return lambda a: a * x

    first, second = scaling(), scaling()
    assert len(set(gradcheck(lambda a: second(first(a)), X).right)) == 3


@nnrnn.op
def cube(x):
    return x**3, lambda dy: 3 * x**2 * dy


def test_a_report_says_whose_backward_pass_it_checked():
    assert "not any gradient that the function itself returns" in str(
        gradcheck(lambda x: np.tanh(x), X)
    )
    assert gradcheck(lambda x: cube(x) + 1, X).checked.endswith("the backward pass of cube")
    assert check(nnrnn.Recurrent(Negated(3, 2)), X).checked.endswith("of Negated")


def test_a_loss_and_a_state_are_two_outputs():
    assert gradcheck(lambda h: ((h * h).sum(), np.tanh(h)), X)


@pytest.mark.parametrize("name", ["state", "h0", "lengths"])
def test_a_keyword_is_checked_if_it_gets_a_gradient_whatever_its_name(name):
    assert check(lambda x, **k: x * leaky(k[name]), X, **{name: X + 1}).findings[0].name == name
    report = gradcheck(lambda x, **k: x * np.asarray(nnrnn.data_of(k[name])), X, **{name: X + 1})
    assert (report.right, report.unchecked) == (["x"], [name])


def test_a_float_mask_that_a_layer_reads_is_a_constant():
    layer, mask = nnrnn.RNN(3, 2), np.tri(2, 4, 2)
    report = gradcheck(lambda x, mask: layer(x, mask=mask)[0] * mask[..., None], X, mask=mask)
    assert report.unchecked == gradcheck(layer, X, mask=mask).unchecked == ["mask"]


def test_a_module_that_the_function_calls_is_put_back_and_other_objects_are_left_alone():
    class Running(nnrnn.Module):
        def __init__(self):
            self.table, self.mean = nnrnn.Embedding(3, 3, padding_id=0), np.zeros(3)
            self.rng, self.helper = np.random.default_rng(0), types.SimpleNamespace(log=[])

        def forward(self, x):
            self.helper.log.append(1)
            self.mean = self.mean + nnrnn.data_of(x).mean(axis=(0, 1))
            return x * self.table([0, 1, 2, 1]) * self.rng.random()

    model, call = Running(), nnrnn.Module.__call__
    mean = model.mean
    report = gradcheck(lambda x: model(x), X)
    assert report.unchecked == ["Running.mean", "Running.table.weight[0]"]
    assert model.mean is mean and not mean.any() and len(model.helper.log) > 10
    assert model.rng.random() == np.random.default_rng(0).random()
    assert nnrnn.Module.__call__ is call


def test_an_order_above_two_is_refused():
    with pytest.raises(ValueError, match="order must be 1 or 2"):
        gradcheck(nnrnn.tanh, X, order=3)


def test_second_derivatives_are_checked_on_request():
    @nnrnn.op
    def sine(x):
        return np.sin(x), lambda dy: dy * np.cos(nnrnn.data_of(x))  # right, but a constant

    assert gradcheck(lambda x: cube(np.tanh(x)), X, order=2).right[-1] == "second derivatives"
    assert gradcheck(lambda x: 2 * x, X, order=2)
    assert gradcheck(sine, X)
    assert [found.name for found in check(sine, X, order=2).findings] == ["second derivative, x"]


@pytest.mark.parametrize("order", [1, 2])
def test_complex_inputs_outputs_and_intermediate_values_are_taken(order):
    z = X[0] + 1j * X[1]
    assert gradcheck(lambda z: cube(z) * abs(z), z, order=order)
    assert gradcheck(lambda a: np.real(np.exp(1j * a) * z), X[0], order=order)
    assert gradcheck(lambda a: abs(np.fft.rfft(a)), X[0], order=order)
    assert check(lambda z: z * np.conj(z.detach()), z, order=order).findings


@nnrnn.op
def leaky(h):
    return 0.9 * h, lambda dy: 0.83 * dy


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.slow
def test_a_step_is_checked_through_scan_with_its_weights_and_context(compile):
    def report(decay):
        def step(x, state, w, gain):
            h = np.tanh(x[0] * x[1] + gain * decay(state["h"]) @ w)
            return h, {"h": h}

        keywords = {"weights": {"w": X[0, :3]}, "context": {"gain": X[:, 0]}, "compile": compile}
        return check(nnrnn.scan, step, (X, X[::-1]), {"h": X[:, 1]}, **keywords)

    assert report(lambda h: 0.9 * h).right == [
        "xs[0]",
        "xs[1]",
        "state.h",
        "weights.w",
        "context.gain",
    ]
    wrong = report(leaky)
    assert (wrong.findings[0].steps, wrong.findings[0].shortest) == ([0, 1, 2], 2)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.slow
def test_a_scan_may_be_complex_inside_or_have_no_inputs(order):
    def step(x, h, angle):
        h = 0.8 * np.exp(1j * angle) * h + (0.3 if x is None else x)
        return abs(h), h

    start, weights = np.zeros((2, 3), complex), {"angle": X[0, 0]}
    assert gradcheck(nnrnn.scan, step, X, start, weights=weights, order=order)
    assert gradcheck(nnrnn.scan, step, None, start, steps=3, weights=weights, order=order)


@pytest.mark.slow
def test_the_second_derivatives_of_a_layer_pass():
    assert gradcheck(nnrnn.LSTM(3, 2), X, lengths=[4, 2], order=2)


WRONG = nnrnn.Recurrent(Negated(3, 4))
ZOO = types.ModuleType("zoo")
ZOO.model, ZOO.zoo = WRONG, ZOO


class Holder:
    model = WRONG

    def __call__(self, x):
        return WRONG(x)


class Outer(nnrnn.Module):
    def forward(self, x):
        return WRONG(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ZOO.zoo.model(x),
        lambda x: Holder.model(x),
        lambda x: [WRONG(row[None]) for row in x],
        lambda x: (lambda: WRONG(x))(),
        lambda x, *, model=WRONG: model(x),
        Holder(),
        Outer(),
    ],
    ids=["module", "class", "comprehension", "inner", "default", "callable", "forward"],
)
@pytest.mark.slow
def test_parameters_are_found_however_the_function_refers_to_them(function):
    [found] = check(function, X).findings
    assert found.name.endswith("cell.weight_hh")


@pytest.mark.parametrize("library", ["nnrnn", "torch"])
@pytest.mark.slow
def test_parameters_that_the_function_looks_up_are_checked(library, monkeypatch):
    if library == "torch":
        torch = pytest.importorskip("torch")
        x, make = torch.tensor(X[0]), lambda: torch.nn.Linear(X.shape[-1], 2).double()
    else:
        x, make = X[0], lambda: nnrnn.Linear(X.shape[-1], 2).astype(float)
    monkeypatch.setattr(np, "hidden_model", make(), raising=False)
    report = check(lambda x: np.hidden_model(x), x)
    assert report.right == ["x", "Linear.weight", "Linear.bias"]
    assert check(lambda x, model: model(x), x, np.hidden_model)

    computed_before = np.hidden_model(x)
    assert check(lambda x: x[:, :2] * computed_before, x).right == ["x"]
    assert check(lambda x: make()(x), x).right == ["x"]
    assert check(lambda x: make()(x) ** 2, x, order=2)
