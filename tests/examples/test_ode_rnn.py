import numpy as np
import pytest
from scipy.integrate import solve_ivp

import nnrnn
from tests.examples.scripts import figure, load, run
from tests.recurrent.common import leaf

pytestmark = pytest.mark.slow


def by_scipy(x, weights):
    """The sum of the states of all sequences, at all times."""
    total = 0
    for sequence in x:
        h = np.zeros(3)
        for value, gap in sequence:
            h = np.tanh(weights["jump.weight"] @ np.append(h, value) + weights["jump.bias"])
            h = solve_ivp(
                lambda _, h: np.tanh(weights["field.weight"] @ h + weights["field.bias"]),
                (0, gap),
                h,
                method="DOP853",
                rtol=1e-12,
                atol=1e-12,
            ).y[:, -1]
            total += h.sum()
    return total


def test_the_states_and_their_gradient_agree_with_scipy_s_solver(engine):
    script, rng = load("ode_rnn"), np.random.default_rng(0)
    cell = script["ODECell"](3, tolerance=1e-7).astype(np.float64)
    x = leaf(script["waves"](rng, 3, steps=3)[0])
    total = engine(nnrnn.Recurrent(cell))(x)[0].sum()
    total.backward()

    tensors = {"x": x, **dict(cell.named_parameters())}
    direction = {name: rng.normal(size=tensor.shape) for name, tensor in tensors.items()}

    def moved(distance):
        values = {name: t.data + distance * direction[name] for name, t in tensors.items()}
        return by_scipy(values["x"], values)

    slope = sum((tensor.grad * direction[name]).sum() for name, tensor in tensors.items())
    assert total.data == pytest.approx(moved(0), rel=1e-4)
    assert slope == pytest.approx((moved(1e-5) - moved(-1e-5)) / 2e-5, rel=1e-3)


def test_it_learns_to_a_fifth_of_the_error_of_repeating_the_last_value(capsys):
    output = run("ode_rnn", capsys, "--epochs", 20)
    assert figure(output, "test error") < figure(output, "test error, repeating the last value") / 5
