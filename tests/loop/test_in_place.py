"""In-place operators inside a step: they mean what they do in NumPy, or they are refused."""

import numpy as np
import pytest

import nnrnn
from nnrnn import CellRuleError
from tests.loop.test_one_sequence import assert_same, normal

ARRAYS = normal(3, 4, 2), normal(3, 2, seed=1), normal(2, seed=2), normal(3, 2, seed=3)
BUFFER = np.zeros(2)


def run(scan, step, x, h, w, c, **options):
    return scan(step, x, h, weights={"w": w, "k": 0.5}, context={"c": c}, **options)


def safe(x, h, w, k, c):
    k *= w.sum()
    x *= w
    h *= k
    total = np.zeros(x.shape)
    total += np.sin(h)
    total += x
    first, second = np.split(total * c, 2, axis=-1)
    first -= second
    kept = h.flatten().reshape(h.shape)
    x = h.astype(h.dtype)
    x += 1
    h %= 1.5
    h += first * second
    return kept, h


def out_of_place(x, h, w, k, c):
    h = h * (k * w.sum())
    first, second = np.split((np.sin(h) + x * w) * c, 2, axis=-1)
    return h, h % 1.5 + (first - second) * second


@pytest.mark.parametrize("vectorized", [True, False])
def test_a_safe_write_is_the_same_as_a_new_value(scan, vectorized):
    def of(step):
        return lambda *arrays: run(scan, step, *arrays, vectorized=vectorized, recompute=3)

    assert_same(of(safe), of(out_of_place), *ARRAYS)
    given = [array.copy() for array in ARRAYS]
    for _ in range(2):
        np.testing.assert_allclose(of(safe)(*given)[0], of(out_of_place)(*ARRAYS)[0])
    assert all(map(np.array_equal, given, ARRAYS))


def test_forward_mode_goes_through_a_write():
    def slopes(step):
        return nnrnn.jvp(lambda *arrays: run(nnrnn.scan, step, *arrays), ARRAYS, ARRAYS)[1][0]

    np.testing.assert_allclose(slopes(safe), slopes(out_of_place))


def other_name(x, h, w, k, c):
    old = h
    h += x
    return old, h


def into_a_view(x, h, w, k, c):
    part = h[..., :1]
    part *= w[0]
    return part, h


def under_a_view(x, h, w, k, c):
    part = h[..., ::-1]
    h += x
    return 2 * part, h


def into_a_weight(x, h, w, k, c):
    w *= 2
    return h, h * w


def into_the_context(x, h, w, k, c):
    c += h
    return c, h


def into_an_outside_array(x, h, w, k, c):
    total = BUFFER
    total += w
    return h, h * total


def other_name_of_a_plain_array(x, h, w, k, c):
    old = total = np.zeros(h.shape)
    total += h
    return np.exp(old) * h, total


UNSAFE = [into_a_view, under_a_view, into_a_weight, into_the_context, into_an_outside_array]
UNSAFE += [other_name_of_a_plain_array]


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize("step", [*UNSAFE, other_name])
def test_an_unsafe_write_is_refused(scan, step, vectorized):
    tensors = [nnrnn.Tensor(array, requires_grad=True) for array in ARRAYS]
    if step is other_name and not (vectorized or scan.keywords["compile"]):
        y, last = run(scan, step, *tensors, vectorized=False)
        assert np.array_equal(y.data[:, -1], last.data)  # as in NumPy
        return
    with pytest.raises(CellRuleError, match=r"no in-place|no random"):
        run(scan, step, *tensors, vectorized=vectorized)
    if vectorized:
        with pytest.raises(CellRuleError, match="no in-place"):
            run(scan, step, *ARRAYS)
        assert not BUFFER.any()
    BUFFER[:] = 0


@pytest.mark.parametrize("read", [lambda a: a > 5, lambda a: a < -5, np.ptp, np.argmax, np.argmin])
def test_a_replaced_plain_array_may_not_be_read_even_by_a_call_that_hides_most_changes(scan, read):
    def step(x, h):
        old = total = np.zeros(h.shape)
        total += h
        return read(old) * h, total

    with pytest.raises(CellRuleError, match="no in-place"):
        scan(step, ARRAYS[0], nnrnn.Tensor(ARRAYS[1], requires_grad=True))


def test_a_write_keeps_the_shape_as_in_numpy(scan):
    def step(x, h):
        total = np.zeros(1)
        total += h
        return total, h

    with pytest.raises(ValueError, match="shape"):
        scan(step, ARRAYS[0], nnrnn.Tensor(ARRAYS[1], requires_grad=True), vectorized=False)


def assigning(x, h, w, k, c):
    h[int(x[0] > 0)] += w[0] * x[1]
    v = h * c
    v[v > 0.5] = w[1]
    first = h[:1]
    h[1] = first[0]
    h[1:] += first
    return v, h


def test_elements_can_be_assigned_in_one_sequence_on_the_numpy_engine():
    def with_at(x, h, w, k, c):
        h = nnrnn.at(h, int(x[0] > 0)).add(w[0] * x[1])
        return np.where(h * c > 0.5, w[1], h * c), h[0] * np.array([1, 2])

    assert_same(
        lambda *arrays: run(nnrnn.scan, assigning, *arrays, vectorized=False),
        lambda *arrays: run(nnrnn.scan, with_at, *arrays, vectorized=False),
        *ARRAYS,
    )


def test_a_write_of_zeros_through_a_view_does_not_lose_its_gradient():
    def step(x, h, w):
        h[:1][0] += w
        return h.sum(), h

    weights = {"w": nnrnn.Tensor(0.0, requires_grad=True)}
    with pytest.raises(CellRuleError, match=r"step breaks .* through a view"):
        nnrnn.scan(step, np.ones(3), np.ones(2), weights=weights, batched=False)


def test_elsewhere_an_assignment_is_sent_to_at(scan):
    def step(x, h):
        h[..., 0] += 1
        return h, h

    for h in ARRAYS[1], nnrnn.Tensor(ARRAYS[1], requires_grad=True):
        with pytest.raises(CellRuleError, match=r"nnrnn\.at"):
            scan(step, ARRAYS[0], h, vectorized=not scan.keywords["compile"])


class Leaky(nnrnn.Cell):
    def __init__(self):
        super().__init__(2, {"h": 2})
        self.w = nnrnn.Parameter(ARRAYS[2])

    def project(self, x):
        x *= 2
        return x

    def step(self, x, state):
        (h,) = state
        old = h.copy()
        h *= self.w
        h += x
        return (h,), nnrnn.Saved(old=old)

    def step_backward(self, saved, dstate):
        (dh,) = dstate
        dx, dw = dh.copy(), (dh * saved.old).sum(axis=0)
        dh *= self.w
        return dx, (dh,), {"w": dw}


class SavesTheOldArray(Leaky):
    def step(self, x, state):
        return super().step(x, state)[0], nnrnn.Saved(old=state.h)

    step_backward = Leaky.step_backward


class SpendsWhatItSaved(Leaky):
    def step_backward(self, saved, dstate):
        old = saved.old
        old *= dstate[0]
        return dstate[0], (dstate[0] * self.w,), {"w": old.sum(axis=0)}

    step = Leaky.step


@pytest.mark.slow
def test_a_cell_may_write_in_all_three_methods():
    nnrnn.check_cell(Leaky())


def test_a_wrapper_and_a_record_keep_the_old_state_of_a_cell_that_writes():
    x, h, w = ARRAYS[0][:, :1], ARRAYS[1].copy(), ARRAYS[2]
    cell = Leaky().astype(np.float64)
    y, _ = nnrnn.Recurrent(nnrnn.Zoneout(cell, 0.5)).eval()(x, (h,))
    np.testing.assert_allclose(y.data[:, 0], (h + h * w + 2 * x[:, 0]) / 2, 1e-6)
    layer = nnrnn.Recurrent(cell)
    with nnrnn.record(layer) as traces:
        layer(x, (h,))[0].sum().backward()
    (trace,) = traces.values()
    assert np.array_equal(trace["old"][:, 0], ARRAYS[1]) and (trace.grad["h"] == 1).all()


@pytest.mark.parametrize("cell", [SavesTheOldArray, SpendsWhatItSaved])
def test_a_backward_pass_counts_as_a_reader(cell):
    with pytest.raises(CellRuleError, match="read again"):
        nnrnn.Recurrent(cell())(ARRAYS[0])
