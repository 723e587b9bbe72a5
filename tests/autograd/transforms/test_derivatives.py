"""`grad`, `vjp`, `jvp` and `jacobian`, alone and inside one another."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Tensor, grad, jacobian, jvp, vjp
from nnrnn.autograd.operation import attach


def leaf(value):
    return Tensor(value, requires_grad=True)


# Four ways to turn a scalar function of a tensor into its derivative along `v`.
def by_grad(f, v):
    return lambda x: (grad(f(x), [x], create_graph=True)[0] * v).sum()


def by_vjp(f, v):
    return lambda x: (vjp(lambda x: (f(x),), [x])[1](np.array(1.0))[0] * v).sum()


def by_jvp(f, v):
    return lambda x: jvp(f, (x,), (v,))[1]


def by_jacobian(f, v):
    return lambda x: (jacobian(f, x) * v).sum()


WAYS = [by_grad, by_vjp, by_jvp, by_jacobian]


def mixture(x, xp, softmax):
    h = xp.tanh(x @ x.T + x[:, :1] / (2 + xp.sin(x[0, 1])))
    picked = xp.concatenate([h[[0, 0, 1]], softmax(h * h, -1)]) * xp.exp(x.mean())
    return (xp.where(picked > 0, picked**3, xp.cos(picked)) * xp.sqrt((x * x).sum())).sum()


@pytest.mark.slow
@pytest.mark.parametrize("ways", [*itertools.product(WAYS, repeat=3)])
def test_any_three_nest_and_agree_with_pytorch(ways):
    torch = pytest.importorskip("torch")
    point, *directions = np.random.default_rng(0).normal(size=(4, 2, 2))
    x = torch.tensor(point, requires_grad=True)
    expected, function = mixture(x, torch, torch.softmax), lambda x: mixture(x, np, nnrnn.softmax)
    for way, v in zip(ways, directions, strict=True):
        expected = (torch.autograd.grad(expected, x, create_graph=True)[0] * torch.tensor(v)).sum()
        function = way(function, v)
    assert_allclose(function(leaf(point)).item(), expected.item(), rtol=1e-11)


@pytest.mark.parametrize(("outer", "inner"), [*itertools.product(WAYS, repeat=2)])
def test_levels_are_not_confused(outer, inner):
    def derivative(way, f, at):
        return way(f, 1.0)(leaf(at))

    assert derivative(outer, lambda x: x * derivative(inner, lambda y: x + y, 1.0), 1.0) == 1
    assert derivative(outer, lambda x: x * derivative(inner, lambda y: x * y, 2.0), 3.0) == 6
    assert derivative(outer, lambda x: x * inner(lambda y: x * y, 1.0)(1 * x), 3.0) == 6


def test_vjp_on_arrays_nests_through_a_closure():
    def outer(x):
        _, backward = vjp(lambda y: (x * y,), [np.array(2.0)])
        return (x * backward(np.array(1.0))[0],)

    (value,), backward = vjp(outer, [np.array(3.0)])
    assert type(value) is np.ndarray
    assert (value, backward(np.array(1.0))) == (9, [6])


def test_vjp_gives_arrays_under_no_grad_whatever_it_reads():
    w = leaf(2.0)
    with nnrnn.no_grad():
        (y,), backward = vjp(lambda x: (x * w,), [3.0])
        assert (type(y), backward(1.0)) == (np.ndarray, [2])
    with pytest.raises(TypeError, match=r"return \(y,\)"):
        vjp(np.sin, [np.ones(2)])


def test_grad_writes_no_gradient_and_keeps_the_graph():
    a, b, unread = leaf([1.0, 2.0]), leaf(3.0), leaf([5.0])
    hidden = a * b
    loss = (hidden * hidden).sum()
    grads = grad(loss, [a, hidden, unread, a, loss])
    for got, expected in zip(grads, [[18, 36], [6, 12], [0], [18, 36], 1], strict=True):
        assert not got.requires_grad
        assert_array_equal(got, expected)
    assert a.grad is b.grad is None
    loss.backward()
    assert b.grad == 30
    with pytest.raises(RuntimeError, match="freed"):
        grad(loss, [a])


def test_derivatives_of_a_polynomial_end_in_zeros():
    x = leaf(2.0)
    y, found = x * x, []
    for _ in range(4):
        (y,) = grad(y, x, create_graph=True)
        found.append(y.item())
    assert found == [4, 2, 0, 0]


def test_a_gradient_penalty_reaches_the_parameters_by_backward():
    w, x = leaf([1.0, 2.0]), leaf([3.0, 4.0])
    (dx,) = grad((w * x * x).sum(), [x], create_graph=True)
    (dx * dx).sum().backward()
    assert_array_equal(w.grad, 8 * w.data * x.data**2)


def test_writes_after_the_forward_pass_leave_higher_derivatives_alone():
    x = leaf([2.0, 3.0])
    loss = (x**3).sum() + x[0] * x[0]
    x.data[...] = 0
    (slope,) = grad(loss, [x], create_graph=True)
    assert_array_equal(grad(slope.sum(), [x])[0], [14, 18])


def test_float32_stays_float32():
    x = leaf(np.ones(2, np.float32))
    (slope,) = grad(np.tanh(x).mean(), [x], create_graph=True)
    results = slope, grad(slope.sum(), [x])[0], *jvp(np.tanh, (x,), ([1, 2],)), jacobian(np.exp, x)
    assert {result.dtype for result in results} == {np.dtype(np.float32)}


def test_jvp_takes_and_returns_trees():
    def function(pair, scale):
        return {"product": pair["a"] * pair["b"] * scale, "rest": (np.ones(2), pair["a"] > 0)}

    y, tangent = jvp(function, ({"a": 2, "b": 3}, 4.0), ({"b": 1, "a": 10}, 0.5))
    assert (y["product"], tangent["product"]) == (24, 131)
    assert type(tangent["product"]) is np.ndarray
    assert_array_equal(tangent["rest"][0], [0, 0])


def test_jvp_is_differentiable_in_the_tangent_and_in_what_it_reads():
    w, v = leaf(3.0), leaf(5.0)
    _, tangent = jvp(lambda x: w * x * x, (2.0,), (v,))
    tangent.backward()
    assert (tangent.item(), w.grad, v.grad) == (60, 20, 12)
    with nnrnn.no_grad():
        y, tangent = jvp(lambda x: w * x * x, (2.0,), (5.0,))
    assert (type(y), y, tangent) == (np.ndarray, 12, 60)


def test_detach_and_no_grad_stop_a_tangent_as_they_stop_a_gradient():
    def function(x):
        with nnrnn.no_grad():
            constant = x * 1
        return x * x.detach() * constant

    assert jvp(function, (3.0,), (1.0,))[1] == jacobian(function, 3.0) == 9


def test_a_tensor_that_outlives_its_jvp_keeps_the_outer_tangent():
    def outer(x):
        kept = []
        jvp(lambda y: kept.append(x * y) or y, (x,), (1.0,))
        return kept[0] * x

    assert jvp(outer, (2.0,), (1.0,)) == (8, 12)


def test_grad_inside_jvp_has_a_tangent_without_create_graph():
    assert jvp(lambda x: grad(x**3, [x])[0], (2.0,), (1.0,)) == (12, 12)


@pytest.mark.parametrize("rows", [2, 40], ids=["by rows", "by columns"])
def test_jacobian_has_the_output_shape_then_the_input_shape(rows):
    rng = np.random.default_rng(0)
    w, x = leaf(rng.normal(size=(rows, 2))), rng.normal(size=(2, 1))
    slopes = np.cos(w.data @ x)
    matrix = jacobian(lambda x: np.sin(w @ x), x)
    assert_allclose(matrix.data, (slopes * w.data).reshape(rows, 1, 2, 1))
    matrix.sum().backward()
    assert_allclose(w.grad, slopes - np.sin(w.data @ x) * w.data.sum(1, keepdims=True) * x.T)


def test_jacobian_of_a_constant_or_of_nothing():
    assert_array_equal(jacobian(lambda x: np.ones(3), [1, 2]), np.zeros((3, 2)))
    assert jacobian(np.sin, np.zeros(0)).shape == (0, 0)


def test_a_jacobian_that_is_too_large_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"\(100000, 100000\).*74\.5 GiB"):
        jacobian(np.sin, np.zeros(100_000))


@nnrnn.op
def polar(r, angle):
    x, y = r * np.cos(angle), r * np.sin(angle)

    def backward(dx, dy):
        dr = dx * x
        dr += dy * y
        return dr / r, dy * x - dx * y

    return (x, y), backward


@pytest.mark.parametrize("ways", [*itertools.product([by_grad, by_jvp], repeat=2)])
def test_an_op_of_your_own_has_every_derivative(ways):
    def second(f):
        return ways[1](ways[0](f, np.array([1.0, 2.0])), np.array([3.0, -1.0]))(leaf([2.0, 0.5]))

    expected = second(lambda p: p[0] * np.sin(p[1]))
    assert_allclose(second(lambda p: polar(p[0], p[1])[1]).item(), expected.item())


@nnrnn.op
def forward_on_arrays(x):
    y = np.exp(np.asarray(x))
    return y, lambda dy: (dy * y,)


@nnrnn.op
def backward_on_arrays(x):
    y = np.exp(x)
    return y, lambda dy: (np.asarray(dy) * y,)


@nnrnn.op
def by_item(x):
    return np.exp(x), lambda dy: (dy.sum().item() * np.exp(x.sum().item()),)


@nnrnn.op
def by_view(x):
    def backward(dy):
        dx = dy * np.ones(1)
        view = dx[:]
        view *= np.exp(x)
        return (dx,)

    return np.exp(x), backward


@nnrnn.op
def noisy(x):
    y = np.exp(x) * nnrnn.seeding.generator().normal(size=x.shape)
    return y, lambda dy: (dy * y,)


@pytest.mark.parametrize("op", [forward_on_arrays, backward_on_arrays, by_item, by_view, noisy])
@pytest.mark.parametrize("ways", [*itertools.product([by_grad, by_jvp], repeat=2)])
def test_an_op_that_cannot_run_on_tensors_is_refused_by_name(op, ways):
    with pytest.raises(TypeError, match=f"{op.__name__} has a first derivative"):
        ways[1](ways[0](lambda x: op(x) ** 2, 1.0), 1.0)(leaf(0.5))


def test_such_an_op_is_refused_only_when_the_derivative_is_needed():
    x, expected = leaf(0.5), np.exp(0.5)
    assert grad(backward_on_arrays(x), [x], create_graph=True)[0].item() == expected
    assert jvp(forward_on_arrays, (x,), (1.0,))[1].item() == expected
    assert_allclose(jacobian(lambda x: backward_on_arrays(x * np.ones(30)), 0.5), expected)


@pytest.mark.parametrize("way", [by_grad, by_jvp])
def test_a_backward_pass_that_was_attached_by_hand_is_given_nothing_but_arrays(way):
    def backward(dy):
        assert isinstance(dy, np.ndarray | np.generic)
        return (dy,)

    def function(x):
        return attach("native", [x], [x.data], backward)[0] ** 2

    with pytest.raises(TypeError, match="native has a first derivative"):
        way(function, 1.0)(leaf(0.5)).backward()


def test_an_op_that_reads_a_tensor_from_outside_is_refused():
    w = leaf(2.0)

    @nnrnn.op
    def scaled(x):
        return x * w, lambda dy: (dy * w.data,)

    with pytest.raises(TypeError, match="scaled reads a tensor that is not among its arguments"):
        scaled(leaf(1.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: grad(1.0, [leaf(1.0)]), TypeError, "output must be a Tensor"),
        (lambda: grad(leaf([1.0, 2.0]), []), ValueError, "needs a scalar"),
        (lambda: grad(Tensor(1.0), []), RuntimeError, "needs no gradient"),
        (lambda: grad(leaf(1.0), [np.ones(2)]), TypeError, r"inputs\[0\] is a ndarray"),
        (lambda: grad(leaf(1.0), [], np.ones(1)), TypeError, "create_graph must be"),
        (lambda: grad(leaf(1j), []), TypeError, "needs a real loss"),
        (lambda: jvp(np.sin, np.ones(1), np.ones(1)), TypeError, "must be tuples"),
        (lambda: jvp(np.add, (1, 2), (1,)), ValueError, "tangents has the form"),
        (lambda: jvp(np.sin, ([1, 2],), (1,)), ValueError, r"tangents\[0\] has shape \(\)"),
        (lambda: jvp(np.sin, (1,), (1j,)), TypeError, r"tangents\[0\] is complex"),
        (lambda: jvp(np.sin, ("a",), (1,)), TypeError, r"primals\[0\] must hold numbers"),
        (lambda: jacobian(lambda x: (x, x), 1.0), TypeError, "one array"),
        (lambda: jacobian(np.exp, 1j), TypeError, "needs real values"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("way", [by_grad, by_jvp, by_jacobian])
@pytest.mark.parametrize("function", [lambda x: 3 * x, lambda x: x, lambda x: x + np.sign(x)])
def test_a_constant_derivative_has_a_derivative_of_zero(function, way):
    x = leaf(2.0)
    assert grad(way(function, 1.0)(x), [x])[0].item() == 0


@pytest.mark.slow
def test_a_scalar_weight_of_a_loop_has_its_tangent(scan):
    def total(log_rate):
        weights = {"rate": np.exp(log_rate)}
        return scan(lambda x, s, rate: (x * rate, s), np.ones((2, 3)), np.zeros(2), weights=weights)

    assert jvp(total, (0.0,), (1.0,))[1][0].sum() == 6


def test_tangents_reach_the_threads_that_a_function_starts():
    with ThreadPoolExecutor(1) as pool:
        assert jvp(lambda x: pool.submit(np.square, x).result(), (3.0,), (1.0,))[1] == 6
