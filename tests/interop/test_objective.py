import numpy as np
import pytest
from scipy.optimize import minimize

import nnrnn
from nnrnn import Linear, Network, mse_loss
from nnrnn.interop import Objective, to_torch
from tests.interop.parity import close

RNG = np.random.default_rng(0)
X, Y, LABELS = RNG.standard_normal((4, 5, 2)), RNG.standard_normal((4, 2)), [0, 1, 1, 0]


def slope(function, theta, v, step=1e-5):
    return (function(theta + step * v) - function(theta - step * v)) / (2 * step)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell", ["RNNCell", "LSTMCell", "GRUCell", "LayerNormLSTMCell", "BaLSTMCell"]
)
def test_gradient_and_hessian_product_agree_with_differences(cell):
    sides = [getattr(nnrnn, cell)(2, 5) for _ in range(2)]
    model = Network(nnrnn.Bidirectional(*sides), Linear(10, 2))
    f = Objective(model, lambda: nnrnn.cross_entropy(model(X, lengths=[5, 0, 2, 3]), LABELS))
    v = np.random.default_rng(1).standard_normal(f.theta.size) / 10
    assert f(f.theta)[1] @ v == pytest.approx(slope(lambda t: f(t)[0], f.theta, v), rel=1e-6)
    close(f.hessp(f.theta, v), slope(lambda t: f(t)[1], f.theta, v), 1e-6)


@pytest.mark.slow
def test_hessian_products_equal_pytorchs_double_backward(engine):
    torch = pytest.importorskip("torch")
    model = engine(nnrnn.GRU(2, 3, 2, bias=False, bidirectional=True).astype(np.float64))
    f, theirs = Objective(model, lambda: (model(X)[0] ** 2).sum()), to_torch(model)
    v, parameters = np.cos(np.arange(f.theta.size)), list(theirs.parameters())
    loss = (theirs(torch.tensor(X))[0] ** 2).sum()
    grad = torch.cat([g.ravel() for g in torch.autograd.grad(loss, parameters, create_graph=True)])
    product = torch.autograd.grad(grad @ torch.tensor(v), parameters)
    close(f(f.theta)[1], grad, 1e-13)
    close(f.hessp(f.theta, v), torch.cat([part.ravel() for part in product]), 1e-13)


@pytest.mark.parametrize("scale", [0, 1e-290, 1e100])
def test_the_product_is_linear_in_v_at_any_scale(scale):
    model = Network(nnrnn.LSTM(2, 2))
    f = Objective(model, lambda: mse_loss(model(X), Y))
    v = np.cos(np.arange(f.theta.size))
    np.testing.assert_allclose(f.hessp(f.theta, scale * v), scale * f.hessp(f.theta, v), 1e-10)


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-ncg"])
def test_scipy_finds_the_least_squares_solution(method):
    model, x = Linear(2, 2), X[:, 0]
    f = Objective(model, lambda: mse_loss(model(x), Y))
    hessp = f.hessp if method == "trust-ncg" else None
    f.assign(minimize(f, f.theta, jac=True, hessp=hessp, method=method, tol=1e-12).x)
    assert model.dtype == np.float32
    close(model.weight.data.T, np.linalg.lstsq(np.c_[x, np.ones(4)], Y)[0][:2], 1e-5)


@pytest.mark.slow
def test_calls_are_repeatable_and_leave_the_model_as_it_was_even_after_an_error():
    model, target = nnrnn.LSTMNetwork(2, 3, 2, 2, dropout=0.5), [Y]
    model(X).sum().backward()
    before = [(p.data, p.data.copy(), p.grad) for p in model.parameters()]
    f = Objective(model, lambda: mse_loss(model(X), target[0]))
    with nnrnn.no_grad():
        assert f(f.theta + 1)[0] == f(f.theta + 1)[0] != f(f.theta)[0]
    target[0] = Y[:2]
    with pytest.raises(ValueError, match="shape"):
        f.hessp(f.theta, f.theta)
    assert all(module.training for _, module in model.named_modules())
    for p, (data, copy, grad) in zip(model.parameters(), before, strict=True):
        assert p.data is data and p.grad is grad and np.array_equal(data, copy)


def test_frozen_parameters_are_left_out_tied_ones_count_once_and_unused_ones_get_zero():
    tied, frozen, unused = Linear(2, 2), Linear(2, 2).freeze(), Linear(1, 1)
    model = nnrnn.Stack(tied, frozen, tied)
    model.unused = unused
    f = Objective(model, lambda: model(X)[0].sum())
    assert (f(f.theta)[1] != 0).tolist() == [True] * 6 + [False] * 2


def test_misuse_gets_a_clear_error():
    model, other = Linear(2, 2), Linear(2, 2)
    with pytest.raises(ValueError, match=r"theta has shape \(5,\), expected \(6,\)"):
        Objective(model, lambda: model(X).sum()).assign(np.zeros(5))
    with pytest.raises(TypeError, match="one number"):
        Objective(model, lambda: model(X))(np.zeros(6))
    with pytest.raises(ValueError, match="does not depend"):
        Objective(model, lambda: other(X).sum())(np.zeros(6))
    with pytest.raises(ValueError, match="frozen"):
        Objective(model.freeze(), lambda: model(X).sum())


@nnrnn.op
def cubed_size(x):
    return np.abs(x) ** 3, lambda dy: (3 * dy * x * np.abs(x),)


@pytest.mark.parametrize(
    "through",
    [
        lambda y: y.astype(np.float64) ** 3,
        cubed_size,
        lambda y: y,
        lambda y: abs(np.exp(1j * y) + 2),
    ],
)
def test_the_product_is_exact_through_casts_and_ops_of_your_own(through):
    model = Linear(2, 2)
    f = Objective(model, lambda: through(model(X)).sum())
    v = np.cos(np.arange(6))
    close(f.hessp(f.theta, v), slope(lambda t: f(t)[1], f.theta, v), 1e-6)


def test_a_complex_parameter_is_two_real_numbers():
    model = nnrnn.Module()
    model.z = nnrnn.Parameter([1 + 2j, -1j])
    f = Objective(model, lambda: (abs(model.z**2 - 1j) ** 2).sum())
    assert f.theta.tolist() == [1, 2, 0, -1]
    v = np.cos(np.arange(4))
    assert f(f.theta)[1] @ v == pytest.approx(slope(lambda t: f(t)[0], f.theta, v))
    close(f.hessp(f.theta, v), slope(lambda t: f(t)[1], f.theta, v), 1e-6)


def test_the_loss_may_hold_a_gradient_penalty():
    model, x = nnrnn.RNN(2, 2), nnrnn.Tensor(X, requires_grad=True)
    f = Objective(model, lambda: (nnrnn.grad(model(x)[0].sum(), [x], True)[0] ** 2).sum())
    v = np.cos(np.arange(f.theta.size))
    close(f.hessp(f.theta, v), slope(lambda t: f(t)[1], f.theta, v), 1e-6)
