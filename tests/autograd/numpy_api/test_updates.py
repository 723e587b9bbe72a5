"""`nnrnn.at` and `nnrnn.array`, against assignment, `np.add.at` and `np.array`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Tensor, array, at, data_of

rng = np.random.default_rng(0)
ARGUMENTS = {
    "q": rng.normal(size=(2, 3, 4)),
    "v": rng.normal(size=(2, 4)),
    "k": np.array([[2, -1, 0, 2], [1, 1, 1, 0]]),  # indices, with repeats
}

# The array, the index and the values. `r` counts the rows, and `c` is `r` as a column.
UPDATES = [
    "q, np.s_[:, 1], v",
    "q, np.s_[..., ::-2], v[:, None, :2]",
    "q, np.s_[:, [0, 2, 0], 1], v[:, :3]",
    "q, np.s_[:, 0], v[None]",
    "q, np.s_[:, []], 1",
    "q, (r, k[:, 0]), v",
    "q, (c, k, 1), v",
    "q, (c, k, k[:, ::-1]), v * v",
    "q, (c, slice(None), k), q.mT",
    "q, (c, k), 2.5",
    "q, q > 0, 0",
    "q, q[..., 0] > 0, np.arange(4)",
    "q, np.s_[:, [True, False, True]], v[:, None]",
    "np.zeros((len(q), 3)), (c, k), v",
    "np.ones((len(q), 4, 2)), np.s_[..., 1], v",
    "k, (c, k), 3 * k",
    "k > 0, (c, k), k < 1",
    "q * 1j, (c, k, 0), v",
    "v, (c, k), k",
]
CASES = [(source, how) for source in UPDATES for how in ("set", "add")]
CASES.remove(("q, np.s_[:, 0], v[None]", "add"))  # only an assignment drops leading axes


def parts(source, q, v, k):
    r = np.arange(len(q))
    return eval(source, {"np": np, "q": q, "v": v, "k": k, "r": r, "c": r[:, None]})


def updated(case, **arguments):
    x, index, values = parts(case[0], **arguments)
    return getattr(at(x, index), case[1])(values)


def by_numpy(case, **arguments):
    x, index, values = parts(case[0], **arguments)
    x = x.copy()
    x.__setitem__(index, values) if case[1] == "set" else np.add.at(x, index, values)
    return x


def loss_of(y):
    return abs((y + 0.5) ** 3 * np.cos(np.arange(y.size)).reshape(y.shape)).sum()


def leaves():
    return {name: Tensor(a, requires_grad=name != "k") for name, a in ARGUMENTS.items()}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_result_is_numpys_and_the_arguments_are_unchanged(case):
    expected, copies = by_numpy(case, **ARGUMENTS), {n: a.copy() for n, a in ARGUMENTS.items()}
    assert_array_equal(updated(case, **copies), expected, strict=True)
    assert_array_equal(data_of(updated(case, **leaves())), expected, strict=True)
    assert all(np.array_equal(copies[name], ARGUMENTS[name]) for name in copies)


@pytest.mark.parametrize("case", [case for case in CASES if case[0][0] != "k"], ids=str)
def test_two_derivatives_in_both_modes_match_finite_differences(case):
    q, v, k = ARGUMENTS.values()

    def along(t, update=updated):
        return loss_of(update(case, q=q + t * np.cos(q), v=v + t * np.sin(9 * v), k=k))

    down, here, up = (along(t, by_numpy) for t in (-1e-4, 0, 1e-4))
    t = Tensor(0.0, requires_grad=True)
    (slope,) = nnrnn.grad(along(t), [t], create_graph=True)
    assert_allclose(slope.item(), (up - down) / 2e-4, 1e-6)
    assert_allclose(nnrnn.jvp(along, (0.0,), (1.0,))[1], slope.item())
    assert_allclose(nnrnn.grad(slope, [t])[0].item(), (up - 2 * here + down) / 1e-8, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_a_compiled_step_gives_the_same_values_and_gradients(layout, use_layout):
    use_layout(layout)

    def step(x, state):
        return [updated(case, **x) for case in CASES], state

    gradients = []
    for compiled in False, True:
        given = leaves()
        xs = {name: x[:, None] for name, x in given.items()}
        ys, _ = nnrnn.scan(step, xs, np.zeros(2), compile=compiled)
        for case, y in zip(CASES, ys, strict=True):
            expected = by_numpy(case, **ARGUMENTS)
            assert_allclose(data_of(y)[:, 0], expected, 1e-14, err_msg=str(case), strict=True)
        sum(map(loss_of, ys)).backward()
        gradients.append(np.append(given["q"].grad, given["v"].grad))
    assert_allclose(*gradients, 1e-10)


def test_a_later_write_to_the_index_changes_nothing():
    index, x = np.array([0, 0]), Tensor([1.0, 2.0], requires_grad=True)
    y = at(np.zeros(2), index).set(x)
    index[:] = 1
    (y * [3, 5]).sum().backward()
    assert_array_equal(x.grad, [0, 3])


def test_an_array_of_integers_takes_no_value_that_needs_a_gradient():
    with pytest.raises(TypeError, match="lose the gradient"):
        at([0, 0], 1).set(Tensor(0.5, requires_grad=True))


def test_what_is_overwritten_leaves_no_trace():
    x = Tensor([np.nan, np.inf, 1.0], requires_grad=True)
    y = at(x, [0, 1, 1]).set([-np.inf, np.nan, 2])
    assert_array_equal(y.data, [-np.inf, 2, 1])
    y[1:].sum().backward()
    assert_array_equal(x.grad, [0, 0, 1])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_index_out_of_range_is_an_error(compiled):
    def step(k, q):
        return None, at(q, (np.arange(len(q)), k)).set(1)

    with pytest.raises(IndexError, match="out of bounds"):
        nnrnn.scan(step, np.array([[0, 3]]), np.zeros((1, 3)), compile=compiled)


def test_a_computed_mask_beside_another_array_does_not_compile():
    def step(x, state):
        return at(x, (x[:, 0] > 0, [0])).set(1), state

    with pytest.raises(TypeError, match=r"nnrnn\.at .* np\.where"):
        nnrnn.scan(step, np.ones((1, 1, 2)), np.zeros(1), compile=True)


def test_array_joins_tensors_numbers_and_arrays():
    a = Tensor(2.0, requires_grad=True)
    y = array([[a, 1], (np.float64(3), a * a), np.array([5, 6])])
    assert_array_equal(y.data, [[2, 1], [3, 4], [5, 6]])
    y.sum().backward()
    assert a.grad == 5
    assert array([a, 1], np.float32).dtype == np.float32
    with pytest.raises(ValueError, match="same shape"):
        array([a, [1, 2]])


def test_array_of_plain_values_is_a_new_array():
    x = np.arange(3)
    assert_array_equal(array([x, [1, 2, 3]]), np.array([x, [1, 2, 3]]), strict=True)
    assert not np.shares_memory(array(x), x)


@pytest.mark.slow
def test_array_works_in_a_compiled_step():
    def step(x, state, w):
        turn = array([[np.cos(x), -np.sin(x)], [np.sin(x), np.cos(x)]])  # the batch axis is last
        return None, np.einsum("ijb,bj->bi", turn, state) * array([w, 1])

    w = Tensor(1.0, requires_grad=True)
    _, state = nnrnn.scan(step, np.ones((2, 1)), np.eye(2), weights={"w": w}, compile=True)
    assert_allclose(state.data, [[np.cos(1), np.sin(1)], [-np.sin(1), np.cos(1)]])
    state.sum().backward()
    assert_allclose(w.grad, np.cos(1) - np.sin(1))


@pytest.mark.slow
def test_weights_can_be_updated_and_written_into_rows(scan):
    def step(k, q, w):
        q = at(q, (np.arange(len(q)), k)).set(w[0] ** 2)
        return None, at(q, np.s_[:, 1:]).add(at(w, [0, 0]).set(w * w))

    def total(w):
        return scan(step, np.array([[1, 0], [2, 2]]), np.zeros((2, 3)), weights={"w": w})[1].sum()

    # The rows end as [a², a² + 2b², 2b] and [0, 2b², a² + b], for w = [a, b].
    w = np.array([2.0, 3.0])
    assert total(w) == 3 * 4 + 4 * 9 + 3 * 3
    assert_allclose(nnrnn.jvp(total, (w,), ([1.0, 0.0],))[1], 12)
    assert_allclose(nnrnn.hessian(total, w), np.diag([6, 8]))
