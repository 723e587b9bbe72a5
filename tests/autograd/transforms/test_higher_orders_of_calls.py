"""Every call and op in forward mode, to third order, and under the checker's complex step.

Each order is compared with finite differences of the order below it.
"""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnrnn
from nnrnn import Tensor, data_of
from nnrnn.autograd import OPS
from nnrnn.autograd.modes import complex_step, switched
from nnrnn.autograd.trees import leaves, unflatten
from nnrnn.testing.examples import arguments_for
from tests.autograd.calls import ACROSS_ROWS, BY_ROW, TAPE_ONLY, arguments, function_of, scalar_loss


def is_floating(value):
    return isinstance(value, np.ndarray | np.floating) and value.dtype.kind in "fc"


def problem(source):
    """A real function of the floating arguments of a call or op, their values and a direction."""
    rng = np.random.default_rng(3)
    if source in OPS:
        function = OPS[source]
        args, keywords = arguments_for(source, lambda options: options[0], rng)
    else:
        names, function = function_of(source)
        args, keywords = [Tensor(a) if not is_floating(a := ARGUMENTS[n]) else a for n in names], {}

    def loss(*values):
        values = iter(values)
        given = [next(values) if is_floating(leaf) else leaf for leaf in leaves(args)]
        return scalar_loss(function(*unflatten(args, given), **keywords))

    point = [np.asarray(leaf) for leaf in leaves(args) if is_floating(leaf)]
    return loss, point, [np.asarray(x * rng.uniform(-1, 1, x.shape)) for x in point]


def derivative(function, direction):
    """The derivative along `direction`, by a recorded backward pass."""

    def derived(*values):
        y = function(*values)
        if not nnrnn.autograd.needs_grad(y):
            return 0.0
        pairs = zip(nnrnn.grad(y, values, create_graph=True), direction, strict=True)
        return sum(np.real(g * np.conj(v)).sum() for g, v in pairs)

    return derived


def at(function, point, direction=None, h=0):
    moved = [x + h * v for x, v in zip(point, direction or point, strict=True)]
    return float(data_of(function(*(Tensor(x, requires_grad=True) for x in moved))))


ARGUMENTS = arguments()
SOURCES = [*OPS, *BY_ROW, *ACROSS_ROWS, *TAPE_ONLY]
SOURCES = [s for s in SOURCES if s in OPS or {*function_of(s)[0]} - {*"iknb"}]
every_source = pytest.mark.parametrize("source", SOURCES)


@every_source
@pytest.mark.slow
def test_the_second_and_third_derivatives_are_right(source):
    loss, point, direction = problem(source)
    lower = derivative(lambda *values: loss(*values) ** 2, direction)  # so that `dy` varies too
    for turn in (np.flip, np.cos):
        along = [np.asarray(turn(v) * x) for v, x in zip(direction, point, strict=True)]
        higher = derivative(lower, along)
        up, down = (at(lower, point, along, h) for h in (1e-7, -1e-7))
        assert_allclose(at(higher, point), (up - down) / 2e-7, 1e-5, 1e-6 * (1 + abs(up)))
        lower = higher


@every_source
def test_forward_mode_agrees_with_reverse_mode(source):
    loss, point, direction = problem(source)
    _, slope = nnrnn.jvp(lambda *values: loss(*values) + 0 * values[0].real.sum(), point, direction)
    assert_allclose(slope, at(derivative(loss, direction), point), rtol=1e-9, atol=1e-12)


NOT_ANALYTIC = "arctan2 copysign remainder fmod divmod % cbrt angle logit gammaln digamma cholesky"
NOT_ANALYTIC += " eigh fft 1j ndtri period"


# A conversion to a real dtype drops the step, which the checker notices for itself.
REAL = [s for s in SOURCES if not re.search(r"\b(z|c|astype|float)\b", s)]


@pytest.mark.parametrize("source", REAL)
def test_the_complex_step_gives_the_derivative_or_is_refused(source):
    loss, point, direction = problem(source)
    try:
        with switched(complex_step):
            y = loss(*(Tensor(x + 1e-30j * v) for x, v in zip(point, direction, strict=True)))
    except TypeError:
        assert any(word in source for word in NOT_ANALYTIC.split())
    else:
        expected = at(derivative(loss, direction), point)
        assert_allclose(np.imag(data_of(y)) / 1e-30, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("function", "x", "hessian"),
    [
        (np.prod, [0.0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        (lambda x: np.cumprod(x).sum(), [0.0, 2, 0], [[0, 1, 2], [1, 0, 0], [2, 0, 0]]),
        (lambda x: x[0] ** x[1], [2.0, 0], [[0, 0.5], [0.5, np.log(2) ** 2]]),
        (lambda x: np.logaddexp(*x), [1.0, 1], [[0.25, -0.25], [-0.25, 0.25]]),
        (nnrnn.logsumexp, [1.0, 1], [[0.25, -0.25], [-0.25, 0.25]]),
        (lambda x: nnrnn.softplus(x).sum(), [0.0], [[0.25]]),
        (lambda x: (x**2).sum(), [0.0], [[2]]),
        (np.var, [1.0, 1], [[0.5, -0.5], [-0.5, 0.5]]),
        (lambda x: np.linalg.det(x.reshape(2, 2)), [0.0] * 4, np.diag([1, -1, -1, 1])[::-1]),
        (lambda x: np.var(x[0] * np.array([1, -1]) * 1j), [0.0], [[2]]),
        (lambda x: np.arctan2(*x), [0.0, 1], [[0, -1], [-1, 0]]),
    ],
)
def test_the_second_derivative_is_right_at_zeros_and_ties(function, x, hessian):
    x = Tensor(x, requires_grad=True)
    (gradient,) = nnrnn.grad(function(x), [x], create_graph=True)
    rows = [data_of(nnrnn.grad(element, [x])[0]) for element in gradient]
    assert_allclose(rows, hessian, atol=1e-15)
