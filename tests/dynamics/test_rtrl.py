import gc
import tracemalloc

import numpy as np
import pytest

import nnrnn
from nnrnn.dynamics import RTRL
from tests.dynamics.cells import CELLS

X = np.random.default_rng(0).standard_normal((3, 6, 2))
RESET = np.arange(18).reshape(3, 6) % 7 == 3


def loss_of(h):
    return np.sin(h.real + 2 * h.imag).sum()


def online_gradients(cell, reset=None, state=None, **context):
    online = RTRL(cell, state)
    for t in range(X.shape[1]):
        state = online.step(X[:, t], reset=None if reset is None else reset[:, t], **context)
        loss_of(state[0]).backward()
    return [p.grad for p in cell.parameters() if p.requires_grad]


def assert_same(grads, expected):
    for grad, wanted in zip(grads, expected, strict=True):
        assert abs(wanted.data).max() > 0
        np.testing.assert_allclose(grad, wanted.data, rtol=0, atol=1e-10)


@pytest.mark.parametrize("reset", [None, RESET], ids=["plain", "reset"])
@pytest.mark.parametrize("name", CELLS)
def test_the_gradient_is_that_of_bptt(name, reset, engine):
    cell = CELLS[name]().astype(np.float64)
    expected = nnrnn.grad(loss_of(nnrnn.Recurrent(cell)(X, reset=reset)[0]), cell.parameters())
    assert_same(online_gradients(engine(cell), reset), expected)


def test_a_given_state_a_context_and_a_frozen_parameter():
    class Biased(nnrnn.GRUCell):
        def step(self, x, state, shift):
            return super().step(x + shift, state)

    cell, state, shift = Biased(2, 3).astype(np.float64), (np.ones((3, 3)),), X[:, 0, :1]
    cell.bias.requires_grad = False
    y, _ = nnrnn.Recurrent(cell)(X, state, context={"shift": shift})
    expected = nnrnn.grad(loss_of(y), [p for p in cell.parameters() if p.requires_grad])
    assert_same(online_gradients(cell, state=state, shift=shift), expected)


def test_a_part_that_is_not_given_starts_from_the_learnt_state():
    cell, state = CELLS["memory"]().astype(np.float64), (None, np.ones((3, 2, 2)))
    expected = nnrnn.grad(loss_of(nnrnn.Recurrent(cell)(X, state)[0]), cell.parameters())
    assert_same(online_gradients(cell, state=state), expected)


def test_steps_under_no_grad_still_count_for_later_gradients():
    cell = nnrnn.GRUCell(2, 3).astype(np.float64)
    online = RTRL(cell)
    with nnrnn.no_grad():
        assert not any(online(X[:, t]).h.requires_grad for t in range(5))
    loss_of(online(X[:, 5]).h).backward()
    expected = nnrnn.grad(loss_of(nnrnn.Recurrent(cell)(X)[1].h), cell.parameters())
    assert_same([p.grad for p in cell.parameters()], expected)


@pytest.mark.slow
def test_memory_does_not_grow_with_time():
    online, used = RTRL(nnrnn.GRUCell(2, 16)), []
    tracemalloc.start()
    for _ in range(3):
        for _ in range(30):
            online.step(X[:1, 0]).h.sum().backward()
        gc.collect()  # which also empties Python's free lists
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    one_step = sum(s.nbytes for s in online.sensitivities.values())
    assert used[2] - used[1] < one_step / 4


def test_sensitivities_that_would_not_fit_are_refused_with_their_size():
    with pytest.raises(MemoryError, match=r"\(1, 1024, 1054720\) and would take 4.0 GiB"):
        RTRL(nnrnn.LSTMCell(2, 512))
    with pytest.raises(MemoryError, match="GiB"):
        RTRL(nnrnn.LSTMCell(2, 64)).step(np.ones((1000, 2)))


def test_bad_input_is_refused():
    cell = nnrnn.GRUCell(2, 3).freeze()
    online = RTRL(cell)
    with pytest.raises(TypeError, match="x needs a gradient"):
        online.step(nnrnn.Tensor(X[:, 0], requires_grad=True))
    with pytest.raises(ValueError, match="reset must be"):
        online.step(X[:, 0], reset=[True])
    with pytest.raises(TypeError, match="must be a Cell"):
        RTRL(nnrnn.GRU(2, 3))
    online.step(X[:, 0])
    cell.freeze(False)
    with pytest.raises(RuntimeError, match="unfrozen"):
        online.step(X[:, 0])
