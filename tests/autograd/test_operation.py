import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnrnn
from nnrnn import Tensor, op


def leaf(values):
    return Tensor(values, requires_grad=True)


@op
def scaled(x, scale=2.0, *, shift=0.0):
    return x * scale + shift, lambda dy: (dy * scale, dy * x)


def test_an_op_runs_on_arrays_and_keeps_its_rule():
    result, backward = scaled.rule(3.0)
    assert (scaled(3.0), result, backward(1.0)) == (6, 6, (2, 3))


def test_the_engine_undoes_broadcasting_for_an_op():
    x, scale = leaf(np.ones((2, 1, 3))), leaf(np.ones((4, 1)))
    scaled(x, scale).sum().backward()
    assert_array_equal(x.grad, np.full((2, 1, 3), 4.0), strict=True)
    assert_array_equal(scale.grad, np.full((4, 1), 6.0), strict=True)


def test_a_tensor_passed_by_keyword_gets_its_gradient_or_an_error():
    scale = leaf(5.0)
    scaled(3.0, scale=scale).backward()
    assert scale.grad == 3
    with pytest.raises(TypeError, match="keyword-only"):
        scaled(3.0, shift=scale)


def test_an_unread_result_has_a_zero_gradient_and_an_integer_one_has_none():
    @op
    def three(x):
        return (2 * x, 3 * x, x.argmax()), lambda da, db, dindex: 2 * da + 3 * db

    x = leaf([1.0, 2.0])
    _, b, index = three(x)
    b.sum().backward()
    assert_array_equal(x.grad, [3, 3])
    assert index.item() == 1 and not index.requires_grad


def test_a_rule_is_told_which_gradients_are_wanted():
    seen = []

    @op
    def first(a, b, c, *, wanted=()):
        seen.append(wanted)
        return a, lambda dy: (dy, None, None)

    first(leaf(1.0), Tensor(1.0), 1.0)
    assert seen == [[True, False, False]]


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda dy: (dy, dy.T), r"faulty returned a gradient of shape \(3, 2\).*\(2, 3\)"),
        (lambda dy: (dy, dy.sum(axis=0)), r"shape \(3,\) for a value of shape \(2, 3\)"),
        (lambda dy: dy, "input 1 needs one too"),
        (lambda dy: (np.negative(dy, out=dy), dy), "read-only"),
    ],
)
def test_a_faulty_backward_pass_is_an_error_and_writes_no_gradient(backward, message):
    @op
    def faulty(a, b):
        return a + b, backward

    a, b = leaf(np.ones((2, 3))), leaf(np.ones((2, 3)))
    with pytest.raises(ValueError, match=message):
        (faulty(a, b) * a).sum().backward()
    assert a.grad is None and b.grad is None


def test_a_rule_must_return_its_backward_pass():
    with pytest.raises(TypeError, match=r"must return a pair"):
        op(lambda x: 2 * x)(leaf([1.0, 2.0]))


def test_vjp_has_a_tape_of_its_own_that_can_be_read_again():
    with nnrnn.no_grad():
        (square, one), backward = nnrnn.vjp(lambda a, b: (a * a, 1.0), [np.array(3.0), np.ones(1)])
    assert (square, one) == (9, 1)
    assert backward(1.0, 1.0) == [6, None]
    assert backward(2.0, 1.0) == [12, None]


def test_an_argument_can_take_a_call_over_or_decline():
    class Spy(Tensor):
        def intercept(self, op, args, kwargs):
            return NotImplemented if op.built_in else (op, len(args), kwargs)

    assert scaled(2.0, Spy(1.0), shift=3) == (scaled, 2, {"shift": 3})
    assert (2 * Spy(4.0)).item() == 8


def test_a_tensor_inside_a_dict_is_refused_and_an_array_there_is_a_snapshot():
    times = op(lambda x, by: (x * by["k"], lambda dy: dy * by["k"]))
    x, factor = leaf(1.0), np.array(2.0)
    with pytest.raises(TypeError, match="inside a tuple, list or dict"):
        times(x, {"k": leaf(2.0)})
    y = times(x, {"k": factor})
    factor[...] = 0
    y.backward()
    assert x.grad == 2
