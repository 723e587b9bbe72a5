import numpy as np
import pytest

import nnrnn
from nnrnn import Linear, Network, Stack, Tensor, functional_call
from nnrnn.loop.traced import cache

rng = np.random.default_rng(0)
X = rng.standard_normal((3, 5, 2))
STEERING = {"mask": rng.random((3, 5)) < 0.8, "reset": rng.random((3, 5)) < 0.3}


def network():
    cell = nnrnn.Zoneout(nnrnn.LayerNormLSTMCell(3, 3), 0.2)
    body = Stack(nnrnn.GRU(2, 3), nnrnn.Recurrent(cell, learn_initial_state=True), np.tanh)
    return Network(body, Linear(3, 1), readout="every_step").astype(np.float64).eval()


def test_computed_parameters_give_the_output_and_gradient_of_a_model_that_owns_them(engine):
    model, other = engine(network()), network()
    before = model.state_dict()
    roots = {name: Tensor(np.arcsinh(a), True) for name, a in other.state_dict().items()}
    y = functional_call(model, {name: np.sinh(t) for name, t in roots.items()}, X, **STEERING)
    expected = other(X, **STEERING)
    np.testing.assert_allclose(y.data, expected.data, atol=1e-12)
    (y * y).sum().backward()
    (expected * expected).sum().backward()
    for name, p in other.named_parameters():
        np.testing.assert_allclose(roots[name].grad, p.grad * np.cosh(roots[name].data), atol=1e-10)
    for name, p in model.named_parameters():
        assert p.grad is None
        assert np.array_equal(p.data, before[name])


@pytest.mark.slow
def test_a_maml_gradient_matches_pytorch(engine):
    torch = pytest.importorskip("torch")
    layer = engine(nnrnn.RNN(2, 3).astype(np.float64))

    def loss(parameters, x):
        return (functional_call(layer, parameters, x)[0] ** 2).mean()

    def torch_loss(parameters, x):
        (w_ih, w_hh, bias), h, total = parameters, torch.zeros(3, 3, dtype=torch.float64), 0
        for step in torch.tensor(x).unbind(1):
            h = torch.tanh(step @ w_ih.T + h @ w_hh.T + bias)
            total = total + (h**2).mean() / 5
        return total

    named = dict(layer.named_parameters())
    grads = nnrnn.grad(loss(named, X), named.values(), create_graph=True)
    adapted = {name: p - 0.5 * g for (name, p), g in zip(named.items(), grads, strict=True)}
    loss(adapted, -X).backward()

    theirs = [torch.tensor(p.data, requires_grad=True) for p in named.values()]
    grads = torch.autograd.grad(torch_loss(theirs, X), theirs, create_graph=True)
    torch_loss([p - 0.5 * g for p, g in zip(theirs, grads, strict=True)], -X).backward()
    for ours, p in zip(named.values(), theirs, strict=True):
        np.testing.assert_allclose(ours.grad, p.grad, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("recording", [False, True])
def test_a_tangent_of_the_parameters_agrees_with_the_gradient(recording, engine):
    model = engine(network())
    values = model.state_dict()
    direction = {name: rng.standard_normal(a.shape) for name, a in values.items()}
    with nnrnn.autograd.modes.grad_mode(recording):
        _, slope = nnrnn.jvp(
            lambda p: functional_call(model, p, X, **STEERING).sum(), (values,), (direction,)
        )
    model(X, **STEERING).sum().backward()
    expected = sum((p.grad * direction[name]).sum() for name, p in model.named_parameters())
    assert slope.item() == pytest.approx(expected, abs=1e-10)


def test_new_values_are_not_traced_again(engine, monkeypatch):
    layer, checks = engine(nnrnn.Recurrent(nnrnn.GRUCell(2, 3))), []
    functional_call(layer, {"cell.bias": 2 * layer.cell.bias}, X)
    monkeypatch.setattr(cache, "check_step", lambda *args, **_: checks.append(args))
    functional_call(layer, {"cell.bias": 3 * layer.cell.bias}, X)
    assert not checks


def test_it_works_inside_the_step_of_a_scan(scan):
    cell = nnrnn.GRUCell(2, 3).astype(np.float64)

    def step(x, h, cell, bias):
        (h,) = functional_call(cell, {"bias": bias}, x, (h,))
        return h, h

    bias = Tensor(np.arange(9) / 9, requires_grad=True)
    y, _ = scan(step, X, np.zeros((3, 3)), weights={"cell": cell, "bias": bias})
    expected, _ = functional_call(nnrnn.Recurrent(cell), {"cell.bias": bias}, X)
    grads = [nnrnn.grad(output.sum(), [bias])[0].data for output in (y, expected)]
    np.testing.assert_allclose(*grads, atol=1e-12)


def test_a_tied_parameter_is_replaced_everywhere():
    layer = Linear(2, 2, bias=False)
    model = Stack(layer, layer)
    y, _ = functional_call(model, {"layers.1.weight": [[2, 0], [0, 3]]}, X)
    np.testing.assert_allclose(y.data, X * [4, 9], rtol=1e-6)
    with pytest.raises(ValueError, match="tied"):
        functional_call(model, {"layers.0.weight": np.eye(2), "layers.1.weight": np.eye(2) * 2}, X)


@pytest.mark.parametrize("recording", [False, True])
def test_a_parameter_that_a_stored_function_reads_is_refused(recording):
    layer = Linear(2, 2)
    model = Stack(layer, lambda x: x @ layer.weight)
    with nnrnn.autograd.modes.grad_mode(recording):
        y, _ = functional_call(model, {"layers.0.bias": np.zeros(2)}, X)
        assert y.requires_grad == recording
        with pytest.raises(ValueError, match="through a function"):
            functional_call(model, {"layers.0.weight": np.eye(2)}, X)


def test_bad_input_is_refused():
    layer = Linear(2, 2)
    with pytest.raises(ValueError, match="no parameter 'wieght'"):
        functional_call(layer, {"wieght": np.eye(2)}, X)
    with pytest.raises(ValueError, match=r"bias has shape \(1,\)"):
        functional_call(layer, {"bias": [1.0]}, X)
    with pytest.raises(TypeError, match="must be a dict"):
        functional_call(layer, layer.parameters(), X)
    with pytest.raises(TypeError, match="must be a Module"):
        functional_call(np.tanh, {}, X)


@pytest.mark.parametrize(
    "read",
    [
        lambda layer, x: layer(x)[0],
        lambda layer, x: x * layer.cell.bias.data[0],
        lambda layer, x: x * nnrnn.detach(layer.cell.bias).sum(),
        lambda layer, x: x * (layer.cell.bias > 0).sum(),
    ],
)
def test_a_frozen_parameter_that_is_read_from_outside_in_any_way_is_refused(read):
    class Model(nnrnn.Module):
        def forward(self, x):
            return read(layer, x)

    model = Model()
    model.layer = layer = nnrnn.Recurrent(nnrnn.RNNCell(2, 2)).freeze()
    with pytest.raises(ValueError, match=r"reads layer\.cell\.bias through"):
        functional_call(model, {"layer.cell.bias": np.ones(2)}, X)
    assert model(X).shape == X.shape


def test_a_replaced_parameter_may_be_an_argument_and_keeps_its_values_there():
    layer = Linear(2, 2, bias=False)
    y = functional_call(layer, {"weight": np.eye(2, dtype=np.float32)}, layer.weight)
    y.sum().backward()
    np.testing.assert_array_equal([y.data, layer.weight.grad], [layer.weight.data, np.ones((2, 2))])


def test_a_plain_array_is_replaced_unless_a_stored_function_could_read_it():
    class Model(nnrnn.Module):
        def forward(self, x):
            return self.act(x * self.scale)

    model = Model()
    model.scale, model.act = np.ones(1), np.negative
    assert functional_call(model, {"scale": [2.0]}, 3.0) == -6
    model.act = lambda x: x * model.scale
    with pytest.raises(ValueError, match="plain array"):
        functional_call(model, {"scale": [2.0]}, 3.0)
