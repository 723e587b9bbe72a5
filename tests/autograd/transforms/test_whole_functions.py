"""`value_and_grad` and `hessian`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import nnrnn
from nnrnn import Tensor, hessian, value_and_grad

POINT = np.array([0.5, -1.0, 2.0])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_arrays_in_give_the_arrays_that_scipy_derives():
    value, gradient = value_and_grad(rosenbrock)(POINT)
    matrix = hessian(rosenbrock, POINT)
    assert type(value) is type(gradient) is type(matrix) is np.ndarray
    assert gradient.flags.writeable and matrix.flags.writeable
    assert_allclose(value, optimize.rosen(POINT))
    assert_allclose(gradient, optimize.rosen_der(POINT))
    assert_allclose(matrix, optimize.rosen_hess(POINT))


def test_scipy_minimises_with_them():
    options = {"jac": True, "hess": lambda x: hessian(rosenbrock, x), "method": "trust-exact"}
    assert_allclose(optimize.minimize(value_and_grad(rosenbrock), [0, 0], **options).x, 1, 1e-4)


def test_the_gradient_has_the_form_of_the_first_argument():
    def function(p, a, *, b):
        return a * p["w"].sum() + b * p["pair"][0]

    tree = {"w": np.ones(2, np.float32), "pair": (3, np.ones(3)), "none": None}
    value, gradient = value_and_grad(function)(tree, 2.0, b=5.0)
    assert (value, gradient["pair"][0], gradient["none"]) == (19, 5, None)
    assert_array_equal(gradient["w"], np.float32([2, 2]), strict=True)
    assert_array_equal(gradient["pair"][1], np.zeros(3), strict=True)


def test_a_parameter_that_the_function_reads_is_a_constant():
    weight = nnrnn.Parameter([3.0])
    value, gradient = value_and_grad(lambda x: weight * x * x)(2.0)
    matrix = hessian(lambda x: weight * x * x, 2.0)
    assert type(value) is type(gradient) is type(matrix) is np.ndarray
    assert (value.shape, value, gradient, matrix, weight.grad) == ((), 12, 12, 6, None)


@pytest.mark.parametrize(
    "outer",
    [
        lambda f: nnrnn.jvp(f, (3.0,), (1.0,))[1],
        lambda f: nnrnn.jacobian(f, 3.0),
        lambda f: value_and_grad(f)(3.0)[1],
        lambda f: nnrnn.grad(f(1 * (a := Tensor(3.0, requires_grad=True))), [a])[0].data,
    ],
)
def test_they_nest_in_other_derivatives(outer):
    assert outer(lambda a: value_and_grad(lambda x: a * x**3)(2.0)[0]) == 8
    assert outer(lambda a: value_and_grad(lambda x: a * x**3)(2.0)[1]) == 12
    assert outer(lambda a: value_and_grad(lambda x: x**3)(a)[1]) == 18
    assert outer(lambda a: hessian(lambda x: a * x**3, 2.0)) == 12
    assert outer(lambda a: hessian(lambda x: x**3, a)) == 6
    assert outer(lambda a: hessian(lambda x: 2 * x, a)) == 0


@pytest.mark.parametrize("function", [lambda x: 1.0, lambda x: x.sum()])
def test_a_function_without_curvature_has_a_hessian_of_zeros(function):
    assert_array_equal(hessian(function, np.ones((2, 3))), np.zeros((2, 3, 2, 3)), strict=True)


def test_they_work_under_no_grad_and_on_complex_arguments():
    with nnrnn.no_grad():
        assert value_and_grad(lambda z: abs(z) ** 2)(3 + 4j)[1] == pytest.approx(6 + 8j)
        assert hessian(lambda x: x**3, 2) == 12
        assert value_and_grad(lambda x: x * x)(Tensor([3.0], requires_grad=True))[1].item() == 6


def test_they_run_on_tracers(scan):
    def step(x, state, w):
        value, gradient = value_and_grad(rosenbrock)(w)
        return x * (value + gradient + hessian(rosenbrock, w)[1]), state

    y, _ = scan(step, np.ones((2, 1, 3)), np.zeros(2), weights={"w": POINT})
    expected = optimize.rosen(POINT) + optimize.rosen_der(POINT) + optimize.rosen_hess(POINT)[1]
    assert_allclose(nnrnn.data_of(y)[0, 0], expected)


@pytest.mark.parametrize("derivative", [lambda f, x: value_and_grad(f)(x), hessian])
@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda x: x, POINT, r"one number.*shape \(3,\)"),
        (lambda x: (x, x), 1.0, "one number.*tuple"),
        (lambda x: None, 1.0, "one number.*NoneType"),
        (lambda x: 1j * x, 1.0, "real number"),
        (lambda x: x, "text", "x must hold numbers"),
    ],
)
def test_bad_input_is_refused(derivative, function, x, words):
    with pytest.raises(TypeError, match=words):
        derivative(function, x)
