"""A call skips the checks that an earlier one of its kind passed, but must miss no change."""

import copy

import numpy as np
import pytest

import nnrnn


class Decay(nnrnn.Cell):
    def __init__(self):
        super().__init__(3, {"h": 3})
        self.weight, self.rate = nnrnn.Parameter(np.full(3, 0.5, np.float32)), 0.9

    def step(self, x, state):
        return (self.rate * state.h + self.weight * x,), nnrnn.Saved()


def streamed(layer, x):
    state = None
    for _ in range(3):
        _, state = layer(x, state)
    return state


def write_in_place(cell):
    cell.weight.data[:] = 2


CHANGES = {
    "nothing": lambda cell: None,
    "a write to a weight": write_in_place,
    "a new array": lambda cell: setattr(cell.weight, "data", cell.weight.data * 3),
    "a new parameter": lambda cell: setattr(cell, "weight", nnrnn.Parameter(np.ones(3, "f"))),
    "a setting": lambda cell: setattr(cell, "rate", 0.1),
}
CALLS = {
    "the same": lambda x, state: ((x, state), {}),
    "doubles": lambda x, state: ((x.astype(float), state._make([state.h.data.astype(float)])), {}),
    "a longer input": lambda x, state: ((np.tile(x, (1, 4, 1)), state), {}),
    "a strided input": lambda x, state: ((x[::-1, :, ::-1], state), {}),
    "a part that is None": lambda x, state: ((x, state._make([None])), {}),
    "a part that is a list": lambda x, state: ((x, state._make([[[1, 2, 3], [4, 5, 6]]])), {}),
    "no state": lambda x, state: ((x,), {}),
    "no state and fewer rows": lambda x, state: ((x[:1],), {}),
    "a mask": lambda x, state: ((x, state), {"lengths": [1, 0]}),
    "a reset": lambda x, state: ((x, state), {"reset": np.array([[True], [False]])}),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_call_agrees_with_the_numpy_engine(change, call):
    layer, x = nnrnn.Recurrent(Decay()).compile(), np.arange(6, dtype="f").reshape(2, 1, 3)
    with nnrnn.no_grad():
        arguments, keywords = CALLS[call](x, streamed(layer, x))
        CHANGES[change](layer.cell)
        y, state = layer(*arguments, **keywords)
        expected, expected_state = copy.deepcopy(layer).compile(False)(*arguments, **keywords)
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(y.data, expected.data, rtol=1e-6)
    np.testing.assert_allclose(state.h.data, expected_state.h.data, rtol=1e-6)


def test_a_later_call_is_still_checked_and_recorded():
    layer, x = nnrnn.Recurrent(Decay()).compile(), np.ones((2, 1, 3), "f")
    with nnrnn.no_grad():
        state = streamed(layer, x)
        with pytest.raises(ValueError, match="a batch of 1"):
            layer(x[:1], state)
    layer(x, state)[0].sum().backward()
    np.testing.assert_allclose(layer.cell.weight.grad, 2)


def test_only_the_first_call_of_a_kind_is_checked_and_traced(engine, monkeypatch):
    layer, x = engine(nnrnn.Recurrent(Decay())), np.ones((2, 4, 3), "f")
    expected = layer(x)[0].data
    monkeypatch.delattr(nnrnn.trace.Tracing, "rows")
    np.testing.assert_array_equal(layer(x)[0].data, expected)
    np.testing.assert_array_equal(layer(x[:1, :2])[0].data, expected[:1, :2])


def gradients(layer, x, **keywords):
    layer.zero_grad()
    y, _ = layer(x := nnrnn.Tensor(x, requires_grad=True), **keywords)
    (y * y).sum().backward()
    return x.grad, layer.cell.weight.grad


@pytest.mark.parametrize("keywords", [{}, {"truncate": 2}, {"lengths": [4, 1]}])
@pytest.mark.parametrize("change", [*CHANGES.values(), nnrnn.Module.freeze])
def test_a_later_training_call_agrees_with_the_numpy_engine(change, keywords):
    layer, x = nnrnn.Recurrent(Decay()).compile(), np.arange(24, dtype="f").reshape(2, 4, 3)
    gradients(layer, x)
    change(layer.cell)
    expected = gradients(copy.deepcopy(layer).compile(False), x, **keywords)
    for grad, wanted in zip(gradients(layer, x, **keywords), expected, strict=True):
        assert grad is wanted is None or np.allclose(grad, wanted, 1e-5)


def test_a_later_call_still_takes_its_snapshots(engine):
    layer, x = engine(nnrnn.Recurrent(Decay())), np.ones((2, 1, 3), "f")
    layer(x)
    y, _ = layer(x)
    x[:] = 7
    y.sum().backward()
    np.testing.assert_allclose(layer.cell.weight.grad, 2)


@pytest.mark.parametrize("size", [3, 5000])
def test_equal_gradients_of_two_weights_are_arrays_of_their_own(size):
    def step(x, h, a, b, c):
        return (h + x * (a + b + c.ravel()),) * 2

    shapes = {"a": size, "b": size, "c": (1, size)}
    weights = {name: nnrnn.Tensor(np.ones(shape), True) for name, shape in shapes.items()}
    xs, state = np.ones((2, 3, size)), np.zeros((2, size))
    nnrnn.scan(step, xs, state, weights=weights, compile=True)[1].sum().backward()
    for weight in weights.values():
        np.testing.assert_array_equal(weight.grad, 6)
        weight.grad *= 0
