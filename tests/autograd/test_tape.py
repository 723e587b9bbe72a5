import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnrnn
from nnrnn import Tensor
from nnrnn.autograd.gradients import Vetted
from nnrnn.autograd.operation import attach


def leaf(*values):
    return Tensor(values, requires_grad=True)


def test_a_value_read_twice_gets_both_gradients():
    a = leaf(1.0)
    b = a + a
    (b + b).backward()
    assert a.grad == 4


def test_a_second_backward_is_refused_and_changes_no_gradient():
    a = leaf(1.0)
    b = a + a
    b.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        (b + a).backward()
    assert a.grad == 2


def test_a_retained_graph_adds_its_gradient_again():
    a = leaf(3.0)
    loss = a * a
    loss.backward(retain_graph=True)
    first = a.grad
    loss.backward()
    assert (first, a.grad) == (6, 12)


def test_a_gradient_that_an_optimiser_spent_is_replaced():
    a = leaf(3.0)
    (2 * a).backward()
    nnrnn.optim.SGD([a], lr=0.1).step()
    (5 * a).backward()
    (5 * a).backward()
    assert a.grad == 10


def test_each_leaf_owns_a_writable_gradient():
    a, b, upstream = leaf(1.0, 2.0), leaf(3.0, 4.0), np.ones(2)
    (a + b).backward(upstream)
    a.grad *= 5
    assert_array_equal(b.grad, [1, 1])
    assert_array_equal(upstream, [1, 1])


def test_sparse_and_dense_gradients_add_up_in_any_order():
    x, upstream = leaf(1.0, 2.0, 3.0), np.ones(3)
    ((x + x[0]) + x[[1, 1, 2]] + x).backward(upstream)
    assert_array_equal(x.grad, [5, 4, 3])
    assert_array_equal(upstream, [1, 1, 1])


@pytest.mark.parametrize(
    "index",
    [[0, 0, 2], np.array([0, -3, 2]), Tensor([0, 0, 2]), ((0, 0, 2),), (..., [0, 0, 2])],
    ids=["list", "array", "tensor", "tuple", "ellipsis"],
)
@pytest.mark.parametrize("through", [lambda x: x, lambda x: 1 * x], ids=["leaf", "result"])
def test_an_element_picked_twice_gets_both_gradients(index, through):
    x = leaf(1.0, 2.0, 3.0)
    through(x)[index].sum().backward()
    assert_array_equal(x.grad, [2, 0, 1])


@pytest.mark.parametrize("through", [lambda x: x, lambda x: x.reshape(3)], ids=["leaf", "result"])
def test_writes_after_the_forward_pass_leave_the_gradient_alone(through):
    x, weight = leaf(1.0, 2.0, 3.0), leaf(4.0, 5.0, 6.0)
    scale, mask, index = np.full(3, 2.0), np.array([True, True, False]), np.array([0, 1, 2])
    listed = [0, 1, 2]
    views = [array[:] for array in (x.data, weight.data, scale, mask, index)]
    picked = through(x)[:][index] + through(x)[listed] + through(x)[index]
    loss = np.where(mask, picked * weight * scale, 0).sum()
    for view in views:
        view[...] = 0
    listed[1] = 0
    loss.backward()
    assert_array_equal(x.grad, [24, 30, 0])
    assert_array_equal(weight.grad, [6, 12, 0])


@pytest.mark.parametrize("compute", [np.tanh, lambda x: x[:1], lambda x: x.T])
def test_a_result_is_read_only_and_does_not_follow_its_input(compute):
    x = leaf(1.0, 2.0)
    y = compute(x)
    before = y.data.copy()
    x.data[...] = 9
    assert_array_equal(y.data, before)
    with pytest.raises(ValueError, match="read-only"):
        y.data[0] = 0


def test_slicing_a_leaf_at_every_step_takes_memory_in_proportion_to_it():
    x = Tensor(np.zeros((8, 200, 64)), requires_grad=True)
    tracemalloc.start()
    try:
        sum(x[:, t] for t in range(200)).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * x.data.nbytes
    assert (x.grad == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("go_back", [True, False])
def test_a_chain_of_50000_additions_is_walked_and_freed_without_the_collector(go_back):
    x = leaf(1.0)
    gc.disable()
    try:
        total = x + x
        first = weakref.ref(total)
        for _ in range(49_999):
            total = total + x
        if go_back:
            total.backward()
            assert x.grad == 50_001
        else:
            del total
        assert first() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_cell_unrolled_over_5000_steps_has_the_gradient_of_its_layer():
    cell = nnrnn.RNNCell(1, 2).astype(np.float64)
    values = np.random.default_rng(0).normal(size=(1, 5000, 1))
    x, same = Tensor(values, requires_grad=True), Tensor(values, requires_grad=True)
    state, outputs = None, []
    for t in range(5000):
        state = cell(x[:, t], state)
        outputs.append(state.h)
    np.stack(outputs).sum().backward()
    nnrnn.Recurrent(cell)(same)[0].sum().backward()
    np.testing.assert_allclose(x.grad, same.grad, atol=1e-12)


def test_no_grad_in_one_thread_leaves_another_recording():
    x, entered, done, recorded = leaf(2.0), threading.Event(), threading.Event(), []

    def evaluate():
        with nnrnn.no_grad():
            entered.set()
            done.wait(10)
            recorded.append((x * x).requires_grad)

    thread = threading.Thread(target=evaluate)
    thread.start()
    entered.wait(10)
    loss = x * x
    done.set()
    thread.join()
    loss.backward()
    assert (x.grad, recorded) == (4, [False])


def test_no_grad_is_a_decorator_too_and_ends_at_an_error():
    x = leaf(1.0)
    assert not nnrnn.no_grad()(lambda: x + 1)().requires_grad
    with pytest.raises(KeyError), nnrnn.no_grad():
        raise KeyError
    assert (x + 1).requires_grad


def test_backward_says_what_is_wrong_with_its_start():
    with pytest.raises(RuntimeError, match="needs no gradient"):
        Tensor(1.0).backward()
    with pytest.raises(ValueError, match=r"needs a scalar.*\(2,\)"):
        leaf(1.0, 2.0).backward()
    with pytest.raises(ValueError, match=r"grad has shape \(1,\).*\(2,\)"):
        leaf(1.0, 2.0).backward([1.0])


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b: (a + b).sum(),
        lambda a, b: np.tanh(a + b).sum(),
        lambda a, b: (a * a).mean() + (np.exp(a) * a + b.reshape(-1, 50).T.reshape(-1)).sum(),
        lambda a, b: np.sin(np.concatenate([a, b, a])).sum() + a[:10].sum(),
    ],
)
def test_large_gradients_are_right_and_share_no_memory(loss):
    values = np.random.default_rng(0).normal(size=(3, 5000))
    a, b = leaf(*values[0]), leaf(*values[1])
    loss(a, b).backward()
    step = 1e-6 * values[2]
    change = loss(values[0] + step, values[1] - step) - loss(values[0] - step, values[1] + step)
    assert 2 * step @ (a.grad - b.grad) == pytest.approx(change, rel=1e-5)
    assert a.grad.flags.writeable and b.grad.flags.writeable
    assert not np.shares_memory(a.grad, b.grad)


def test_an_array_that_an_op_of_your_own_keeps_is_not_written_to():
    kept = np.ones(5000)
    x = Tensor(np.ones(5000), requires_grad=True)
    (x + nnrnn.op(lambda x: (x, lambda dy: kept))(x)).sum().backward()
    assert (x.grad == 2).all() and (kept == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_rows_picked_from_a_table_add_up(dtype):
    rng = np.random.default_rng(0)
    table, ids = (
        Tensor(np.zeros((50, 64), dtype), requires_grad=True),
        rng.integers(-50, 50, (30, 20)),
    )
    upstream, expected = rng.integers(9, size=(30, 20, 64)).astype(dtype), np.zeros((50, 64))
    table[ids].backward(upstream)
    np.add.at(expected, ids, upstream)
    assert_array_equal(table.grad, expected.astype(dtype), strict=True)


def test_slicing_a_result_at_every_step_keeps_no_gradient_for_each_slice():
    x = Tensor(np.zeros((200, 64)), requires_grad=True)
    y, vector = 1 * x, np.ones(64)
    loss = sum((y[: t + 1] @ vector).sum() for t in range(200))
    tracemalloc.start()
    try:
        loss.backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * x.data.nbytes
    assert_array_equal(x.grad[:, 0], np.arange(200, 0, -1))


def test_a_vetted_gradient_is_kept_without_a_copy_unless_another_joins_it():
    x, grad = leaf(1.0), np.ones(1)
    (y,) = attach("native", [x], [x.data.copy()], lambda dy: Vetted([grad]))
    y.backward(retain_graph=True)
    assert x.grad is grad
    x.grad = None
    with np.errstate(invalid="ignore"):
        (y + np.where(False, np.sqrt(-x), x)).backward()  # the sum is searched for NaN again
    assert (x.grad, grad) == (2, 1)
