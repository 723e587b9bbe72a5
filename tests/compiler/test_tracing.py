import numpy as np
import pytest
from scipy import special

import nnrnn
from nnrnn import CompileError, Saved, sigmoid
from nnrnn.trace import Tracing
from tests.compiler.harness import Scratch, on_each_engine, step_on_each_engine
from tests.recurrent.common import assert_same, normal


def in_heads(x):
    return x.reshape(-1, 2, 2)


STEPS = {
    "functions of weights": lambda c, x, h: x * c.s + h * np.exp(-nnrnn.softplus(c.v)),
    "weights that are indexed and joined": lambda c, x, h: np.tanh(
        np.concatenate([x, h], -1) @ np.concatenate([c.w, c.w[::-1]]) + c.w[[0, 0]].sum(0)
    ),
    "columns": lambda c, x, h: np.concatenate([h[:, 1:] * x[..., :3], x[:, 3, None] * c.s], 1),
    "a product with a vector": lambda c, x, h: x + h * sigmoid(h @ c.v + x.sum(-1))[:, None],
    "column vectors": lambda c, x, h: np.tanh(c.w @ h.T + x.T + c.v[:, None]).T,
    "softmax and extremes": lambda c, x, h: (
        nnrnn.softmax(x + h @ c.w) + x.max(-1, keepdims=True) - (h + x).min(1, keepdims=True)
    ),
    "powers": lambda c, x, h: (1 + h**2) ** -0.5 + (1 + x * x) ** c.s + 2.0**h / (3 + x**4) ** 1.5,
    "statistics": lambda c, x, h: (h + x) / np.std(x, -1, keepdims=True) - h.mean(1)[:, None],
    "constants": lambda c, x, h: (
        x @ np.eye(4)[::-1] + np.arange(4) * h * np.ones(h.shape) + np.zeros_like(h)
    ),
    "a weight in every row": lambda c, x, h: np.broadcast_to(c.v, h.shape),
    "columns in any order": lambda c, x, h: (
        h[:, [1, 1, 3, 0]] * np.flip(x, -1) + np.roll(h, 1, axis=1) + x[:, ::2].repeat(2, 1)
    ),
    "running sums and norms": lambda c, x, h: (
        np.cumsum(x + h, -1) / np.linalg.norm(x + h, axis=1, keepdims=True)
    ),
    "other spellings": lambda c, x, h: np.logaddexp(
        np.hstack(np.array_split(h, 3, 1)[::-1]),
        np.expm1(x @ np.triu(c.w)) + np.outer(h @ c.v, c.v),
    ),
    "jumps": lambda c, x, h: h * np.sign(x) + x * np.floor(h) + x * np.heaviside(x > 0, 0.5),
    "whole numbers from a comparison": lambda c, x, h: x + h * (x > 0).astype(int),
    "a constant times a weight": lambda c, x, h: x * h + np.ones((len(h), 1)) @ c.w[:1],
    "a sum of no elements": lambda c, x, h: h[:, :0].sum(1, keepdims=True) + x,
    "the input alone": lambda c, x, h: x,
    "gates on an axis of their own": lambda c, x, h: np.stack(
        [sigmoid((x + h @ c.w).reshape(-1, 2, 2)[:, 1]), np.moveaxis(in_heads(h), 1, 0)[0]], -1
    ).reshape(-1, 4),
    "norms and extremes within heads": lambda c, x, h: (
        nnrnn.layer_norm(in_heads(x + h), c.v[:2], eps=0.1)
        + nnrnn.softmax(in_heads(x), axis=1) * in_heads(x * h + x).min(2, keepdims=True)
    ).reshape(len(h), 4),
    "a matrix for each head": lambda c, x, h: np.tanh(
        np.einsum("bhi,hio->bho", in_heads(h), c.w[:2].reshape(2, 2, 2))
        + (in_heads(x)[:, :, None] @ c.w[2:].reshape(2, 2, 2))[:, :, 0]
    ).reshape(-1, 4),
    "one matrix for all heads": lambda c, x, h: np.tanh(
        in_heads(h) @ c.w[:2, :2] + c.w[2:, 2:] @ in_heads(x)
    ).reshape(-1, 4),
    "a matrix memory": lambda c, x, h: np.tanh(
        c.s * in_heads(h) + x[:, :2, None] * x[:, None, 2:] + in_heads(h) @ in_heads(x).mT
    ).reshape(-1, 4),
    "an orthogonal matrix": lambda c, x, h: np.where(
        (x > 1).any(-1, keepdims=True) | np.all(x < 0, axis=1)[:, None],
        x,
        h @ np.linalg.solve(np.eye(4) + c.w - c.w.T, np.eye(4) - c.w + c.w.T),
    ),
    "a convolution": lambda c, x, h: sum(
        np.pad(x + h, [(0, 0), (1, 1)], mode)[:, i : i + 4] * c.v[i] / 2
        for i, mode in enumerate(["constant", "wrap", "edge"])
    ),
}

REFUSED = {
    "indexing with a mask": lambda c, x, h: h[x > -9].reshape(-1, 4) + x,
    "np.spacing": lambda c, x, h: np.spacing(h + x),
    "np.asarray": lambda c, x, h: np.asarray(h) + x,
    "np.sort": lambda c, x, h: np.sort(h + x),
    "converting to float16": lambda c, x, h: x.astype(np.float16) + h,
    "attribute .strides": lambda c, x, h: x + h * len(x.strides),
    "scipy.special.j0": lambda c, x, h: special.j0(x) + h,
    "np.logaddexp.accumulate": lambda c, x, h: np.logaddexp.accumulate(x, axis=1) + h,
    "np.subtract.accumulate": lambda c, x, h: np.subtract.accumulate(x, axis=1) + h,
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow
def test_the_engines_agree_on(name):
    assert_same(*step_on_each_engine(STEPS[name]))


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsupported_operation_names_itself(name):
    layer = nnrnn.Recurrent(Scratch(REFUSED[name])).compile()
    with nnrnn.no_grad(), pytest.raises(CompileError, match=name):
        layer(normal(2, 3, 4))


@pytest.mark.parametrize(
    "name", ["columns in any order", "running sums and norms", "a convolution", "a matrix memory"]
)
def test_an_infinity_goes_only_where_numpy_moves_it(name):
    x = normal(2, 1, 4)
    x[0, 0, 3] = np.inf
    layer = nnrnn.Recurrent(Scratch(STEPS[name])).astype(np.float64)
    with np.errstate(all="ignore"):
        on_numpy, compiled = on_each_engine(layer, x)
    assert not np.isnan(on_numpy[0][0]).all()
    np.testing.assert_allclose(compiled[0], on_numpy[0], 1e-10)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda h: h + h[::-1],
        lambda h: h * h[0],
        lambda h: h @ h.T,
        lambda h: h - h.mean(axis=0),
        lambda h: h - h.sum(axis=0),
        lambda h: h.max(),
        lambda h: h.cumsum(axis=0),
        lambda h: np.tanh(h.reshape(6, 1)[[0, 1, 2]]),
    ],
)
def test_the_tracer_itself_refuses_to_mix_rows(mixing):
    tracing = Tracing(np.dtype(float))
    h = tracing.rows((2,), np.dtype(float))
    with pytest.raises(nnrnn.CellRuleError, match="rows are independent"):
        tracing.nodes([h + mixing(h).reshape(-1)[:2]])


def test_a_weight_gradient_that_is_clipped_at_each_step_is_refused():
    class Clipped(nnrnn.RNNCell):
        def step_backward(self, s, dstate):
            dx, dstate, dweights = super().step_backward(s, dstate)
            return dx, dstate, {name: np.clip(grad, -1, 1) for name, grad in dweights.items()}

    with pytest.raises(CompileError, match="not linear"):
        nnrnn.Recurrent(Clipped(2, 3)).compile()(normal(2, 3, 2))


@pytest.mark.parametrize("mask_of", [lambda c: c.v > 0, lambda c: c.fixed, lambda c: c.flags])
def test_a_shape_that_changes_with_the_values_of_a_weight_or_a_mask_is_followed(mask_of):
    cell = Scratch(lambda c, x, h: x * np.nonzero(mask_of(c))[0].size + h)
    cell.v.data[:] = 1, 1, -1, -1
    cell.fixed, cell.flags = np.array([1.0, 1, 0, 0]), np.array([True, True, False, False])
    layer = nnrnn.Recurrent(cell).compile()
    assert layer(np.ones((2, 1, 4)))[0].data.mean() == 2
    cell.v.data[1], cell.fixed[1], cell.flags[1] = -1, 0, False
    assert layer(np.ones((2, 1, 4)))[0].data.mean() == 1


def test_a_step_can_read_the_state_by_name():
    class Named(nnrnn.LSTMCell):
        def step(self, x, state):
            return super().step(x, (state.c, state.h))

    cell = nnrnn.VariationalDropout(Named(2, 3), 0.5).astype(np.float64)
    assert_same(*on_each_engine(nnrnn.Recurrent(cell), normal(3, 5, 2)))
    assert cell(normal(3, 2)).h.shape == (3, 3)


def test_parts_of_the_state_may_swap_places_or_have_width_one():
    class Swap(nnrnn.Cell):
        def __init__(self):
            super().__init__(2, {"a": 2, "b": 2, "total": 1})
            self.rate = nnrnn.Parameter([0.5])

        def step(self, x, state):
            a, b, total = state
            return (b + x, a, self.rate * total + (a * b).sum(-1, keepdims=True)), Saved()

    assert_same(*on_each_engine(nnrnn.Recurrent(Swap()).astype(np.float64), normal(3, 5, 2)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_reach_the_same_outputs_and_gradients(bad):
    x = normal(3, 5, 2)
    x[1, 2, 0] = bad
    with np.errstate(all="ignore"):
        for a, b in zip(*on_each_engine(nnrnn.LSTM(2, 4).astype(np.float64), x), strict=True):
            np.testing.assert_allclose(a, b, 1e-10)


@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_a_reshape_of_a_weight_or_its_gradient_keeps_its_order(engine, use_layout, layout):
    use_layout(layout)

    class ByColumns(nnrnn.Cell):
        def step(self, x, state):
            return (x * np.reshape(self.weight, 4, "F"),), nnrnn.Saved(x=x)

        def step_backward(self, saved, dstate):
            dweight = np.reshape((dstate.h * saved.x).sum(axis=0), (2, 2), "F")
            return dstate.h * np.reshape(self.weight, 4, "F"), (0 * dstate.h,), {"weight": dweight}

    cell = ByColumns(4, {"h": 4})
    cell.weight = nnrnn.Parameter([[1.0, 2.0], [3.0, 4.0]])
    y, _ = engine(nnrnn.Recurrent(cell))(np.arange(4.0).reshape(1, 1, 4))
    y.sum().backward()
    assert y.data.tolist() == [[[0, 3, 4, 12]]]
    assert cell.weight.grad.tolist() == [[0, 2], [1, 3]]
