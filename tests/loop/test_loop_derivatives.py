"""Forward mode and higher orders through `scan` and the layers."""

import itertools
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnrnn
from nnrnn import Tensor, grad, jvp
from nnrnn.autograd.trees import leaves, unflatten
from tests.loop import test_recurrences as recurrences

RNG = np.random.default_rng(0)
MASK = np.array([[1, 0, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
RESET = np.array([[0, 0, 0, 1, 0], [1, 0, 1, 0, 0], [0, 1, 0, 0, 0]], bool)
CONTROLS = {
    "plain": {},
    "mask": {"mask": MASK},
    "reverse": {"reverse": True, "recompute": 2},
    "everything": {"mask": MASK, "reset": RESET, "truncate": 3},
}
SHAPES = {"x": (3, 5, 2), "h": (3, 2), "w": (2, 2), "key": (3, 2), "start": (3, 2)}
POINT, *DIRECTIONS = RNG.normal(size=(4, sum(map(np.prod, SHAPES.values())))) / 2


def by_grad(f, v):
    return lambda x: (grad(f(x), [x], create_graph=True)[0] * v).sum()


def by_jvp(f, v):
    return lambda x: jvp(f, (x,), (v,))[1]


def orders(*counts):
    ways = [w for count in counts for w in itertools.product([by_grad, by_jvp], repeat=count)]
    return pytest.mark.parametrize("ways", ways, ids=lambda w: "-".join(f.__name__ for f in w))


def derivative(function, ways, point, directions):
    """The gradient of the derivative that `ways` take along `directions`, and that derivative."""
    for way, v in zip(ways, directions, strict=False):
        function = way(function, v)
    x = Tensor(point, requires_grad=True)
    y = function(x)
    y.backward()
    return np.append(x.grad, y.item())


def in_pytorch(function, order, point, directions):
    torch = pytest.importorskip("torch")
    x = torch.tensor(point, requires_grad=True)
    y = function(x, torch)
    for v in directions[:order]:
        y = torch.autograd.grad(y, x, create_graph=True)[0] @ torch.tensor(v)
    return np.append(torch.autograd.grad(y, x)[0], y.item())


def cut(vector, shapes):
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()]).tolist()
    places = zip(shapes.items(), [0, *ends], ends, strict=False)
    return {name: vector[start:end].reshape(shape) for (name, shape), start, end in places}


def step(x, state, w, key, xp=np):
    h, count = state
    h = xp.tanh(h @ w + x * key) + xp.sin(h) / (2 + count[:, None])
    return (h * x, count), (h, count + 1)


def scan_loss(vector, controls, compile):
    v, count = cut(vector, SHAPES), np.zeros(3, int)
    start = {"reset_to": (v["start"], count)} if "reset" in controls else {}
    (y, _), (h, _) = nnrnn.scan(
        step,
        v["x"],
        (v["h"], count),
        weights={"w": v["w"]},
        context={"key": v["key"]},
        compile=compile,
        **controls,
        **start,
    )
    return np.sin(y).sum() + (h**3).sum()


def unrolled_loss(vector, torch, controls):
    v, total = cut(vector, SHAPES), 0
    for row in range(3):
        one = slice(row, row + 1)
        times = [t for t in range(5) if "mask" not in controls or MASK[row, t]]
        h, count = v["h"][one], torch.zeros(1)
        for taken, t in enumerate(times[::-1] if "reverse" in controls else times):
            if taken and (len(times) - taken) % controls.get("truncate", 9) == 0:
                h = h.detach()
            if "reset" in controls and RESET[row, t]:
                h, count = v["start"][one], torch.zeros(1)
            state = h, count.double()
            (y, _), (h, count) = step(v["x"][one, t], state, v["w"], v["key"][one], torch)
            total = total + torch.sin(y).sum()
        total = total + (h**3).sum()
    return total


def check_scan(ways, controls, compile):
    ours = derivative(lambda v: scan_loss(v, controls, compile), ways, POINT, DIRECTIONS)
    theirs = in_pytorch(lambda v, xp: unrolled_loss(v, xp, controls), len(ways), POINT, DIRECTIONS)
    assert_allclose(ours, theirs, 1e-10, 1e-12)


@orders(1, 2)
@pytest.mark.parametrize("controls", CONTROLS)
def test_scan_agrees_with_pytorch_to_the_third_order(ways, controls):
    check_scan(ways, CONTROLS[controls], compile=False)


@orders(1)
def test_compiled_scan_agrees_with_pytorch_to_the_second_order(ways):
    pytest.importorskip("numba")
    check_scan(ways, CONTROLS["everything"], compile=True)


@pytest.mark.slow
@orders(2)
def test_compiled_scan_agrees_with_pytorch_to_the_third_order(ways):
    pytest.importorskip("numba")
    check_scan(ways, CONTROLS["everything"], compile=True)


def layer_loss(layer, **controls):
    """A loss as a function of one vector of the parameters and the input, and that vector."""
    values = {name: p.data for name, p in layer.astype(np.float64).named_parameters()}
    values["x"] = np.random.default_rng(1).normal(size=(3, 5, 2))

    def loss(vector):
        parts = cut(vector, {name: value.shape for name, value in values.items()})
        x = parts.pop("x")
        with nnrnn.seeded(0):
            return np.sin(nnrnn.functional_call(layer, parts, x, **controls)[0]).sum()

    return loss, np.concatenate([value.ravel() for value in values.values()])


def check_by_differences(loss, point, ways):
    """Each order is the slope of the order below it."""
    directions = np.random.default_rng(2).normal(size=(len(ways), len(point))) / 4
    step = 1e-5 * directions[-1]
    above, below = (derivative(loss, ways[:-1], point + s, directions) for s in (step, -step))
    assert_allclose(derivative(loss, ways, point, directions), (above - below) / 2e-5, 1e-5, 1e-7)


LAYERS = {
    "RNN": lambda: nnrnn.RNN(2, 3, 2, dropout=0.3),
    "LSTM": lambda: nnrnn.LSTM(2, 3, bidirectional=True),
    "GRU": lambda: nnrnn.Recurrent(nnrnn.GRUCell(2, 3), learn_initial_state=True),
    "LayerNormLSTM": lambda: nnrnn.Recurrent(nnrnn.LayerNormLSTMCell(2, 4)),
    "BaLSTM": lambda: nnrnn.Recurrent(nnrnn.BaLSTMCell(2, 4)),
    "Zoneout": lambda: nnrnn.Recurrent(nnrnn.Zoneout(nnrnn.LSTMCell(2, 3), 0.3)),
    "Variational": lambda: nnrnn.Recurrent(nnrnn.VariationalDropout(nnrnn.GRUCell(2, 3), 0.3)),
    "blocks": lambda: nnrnn.Residual(nnrnn.CausalConv1d(2, 2), norm=nnrnn.RMSNorm(2)),
}


@pytest.mark.parametrize(
    "ways", [[by_grad], [by_jvp], pytest.param([by_grad, by_jvp], marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_has_every_derivative(name, ways):
    check_by_differences(*layer_loss(LAYERS[name](), mask=MASK, reset=RESET), ways)


@orders(1)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "GRU" else pytest.mark.slow) for name in LAYERS]
)
def test_compiled_layers_give_the_same_derivatives(name, ways):
    pytest.importorskip("numba")
    layer = LAYERS[name]()
    loss, point = layer_loss(layer, mask=MASK, reset=RESET)
    expected = derivative(loss, ways, point, [np.cos(point)])
    layer.compile()
    assert_allclose(derivative(loss, ways, point, [np.cos(point)]), expected, 1e-9, 1e-11)


class Spiking(nnrnn.Cell):
    """Its backward step is not the derivative of its step, which is flat."""

    def __init__(self):
        super().__init__(2, {"h": 2})
        self.gain = nnrnn.Parameter([0.5, 1.5])

    def step(self, x, state):
        v = x + self.gain * state[0]
        return (np.where(v > 0, 1.0, 0.0),), nnrnn.Saved(v=v, h=state[0])

    def step_backward(self, saved, dstate):
        dv = dstate[0] / (1 + saved.v**2)
        return dv, (dv * self.gain,), {"gain": dv * saved.h}


@orders(1)
def test_a_backward_step_of_your_own_decides_every_derivative(ways, engine):
    def unrolled(vector, torch):
        gain, x, h, total = vector[:2], vector[2:].reshape(3, 5, 2), 0, 0
        for t in range(5):
            v = x[:, t] + gain * h
            h = (v > 0) + torch.atan(v) - torch.atan(v).detach()
            total = total + torch.sin(h).sum()
        return total

    loss, point = layer_loss(engine(nnrnn.Recurrent(Spiking())))
    expected = in_pytorch(unrolled, 1, point, [np.cos(point)])
    assert_allclose(derivative(loss, ways, point, [np.cos(point)]), expected, 1e-10, 1e-12)


@orders(1)
def test_a_backward_step_that_needs_arrays_is_refused_by_name(ways):
    class Opaque(Spiking):
        step = Spiking.step

        def step_backward(self, saved, dstate):
            return super().step_backward(saved, [np.asarray(dstate[0])])

    loss, point = layer_loss(nnrnn.Recurrent(Opaque()))
    with pytest.raises(TypeError, match="Opaque has a first derivative"):
        derivative(loss, ways, point, [np.cos(point)])


@orders(1, 2)
def test_complex_states_and_closed_loops(ways):
    def turn(_, z, rate):
        z = z * rate + 0.1 * z.conj() ** 2
        return z.real, z

    def loss(v):
        weights = {"rate": np.exp(1j * v[2] - v[3] ** 2)}
        y, z = nnrnn.scan(turn, None, v[:2] + 0.5j, weights=weights, steps=4)
        return (y**2).sum() + abs(z).sum()

    check_by_differences(loss, POINT[:4], ways)


@orders(1)
@pytest.mark.parametrize("lengths", [[2, 1], [0, 0]])
def test_padding_may_hold_anything(ways, lengths, engine):
    layer = engine(nnrnn.GRU(1, 2).astype(np.float64))
    padding = np.arange(3) >= np.array(lengths)[:, None]

    def loss_with(filler):
        def loss(v):
            x = np.where(padding, filler, v.reshape(2, 3))[..., None]
            return (layer(x, lengths=lengths)[0] ** 2).sum() + (v**3).sum()

        return derivative(loss, ways, POINT[:6], [POINT[6:12]])

    assert_allclose(loss_with(np.nan), loss_with(0.0), equal_nan=False)


def test_a_step_may_take_derivatives_of_its_own(engine):
    class Newton(nnrnn.Cell):
        def step(self, x, state):
            value, slope = jvp(lambda h: h * h - x, (state[0],), (np.ones_like(x),))
            return (state[0] - value / slope,), nnrnn.Saved()

    squares = Tensor([[2.0], [9.0]], requires_grad=True)
    x = np.stack([squares] * 8, axis=1)
    roots = engine(nnrnn.Recurrent(Newton(1, {"h": 1})))(x, (np.ones((2, 1)),))[0][:, -1]
    assert_allclose(roots.data, squares.data**0.5)
    assert_allclose(grad(roots.sum(), [squares])[0], 0.5 / squares.data**0.5)


def test_backward_inside_jvp_and_a_jacobian_through_a_layer():
    layer, x = nnrnn.GRU(2, 2).astype(np.float64), RNG.normal(size=(1, 3, 2))
    layer(x)[0].sum().backward()
    expected = [p.grad for p in layer.parameters()]
    layer.zero_grad()

    def function(x):
        layer(x)[0].sum().backward()
        return layer(x)[0]

    with nnrnn.no_grad():
        tangent = jvp(function, (x,), (x,))[1]
        matrix = nnrnn.jacobian(lambda x: layer(x)[0], x)
    assert_allclose(tangent, np.tensordot(matrix, x, 3))
    for parameter, gradient in zip(layer.parameters(), expected, strict=True):
        assert_allclose(parameter.grad, gradient)


@pytest.mark.slow
@orders(1)
@pytest.mark.parametrize("name", recurrences.MAKERS)
def test_each_benchmark_recurrence_agrees_with_its_unrolled_loop(name, ways):
    pytest.importorskip("numba")
    step, inputs = recurrences.problem_of(name)
    floats = {i: a for i, a in enumerate(leaves(inputs)) if a.dtype.kind == "f"}
    point = np.concatenate([a.ravel() for a in floats.values()])

    def second_derivative(run):
        def loss(vector):
            parts = cut(vector, {i: a.shape for i, a in floats.items()})
            values = unflatten(inputs, [parts.get(i, a) for i, a in enumerate(leaves(inputs))])
            result = run(step, *values, mask=recurrences.MASK, reset=recurrences.RESET, truncate=3)
            return recurrences.loss_of(np, result)

        return derivative(loss, ways, point, [np.cos(np.arange(len(point)))])

    expected = second_derivative(partial(recurrences.with_loop, np, nnrnn.detach))
    for compile in (False, True):
        run = partial(recurrences.with_scan, partial(nnrnn.scan, compile=compile))
        assert_allclose(second_derivative(run), expected, 1e-9, 1e-10 * abs(expected).max())


def test_a_tangent_along_a_plain_array_is_differentiable_in_the_parameters(engine):
    layer, x = engine(nnrnn.GRU(2, 2).astype(np.float64)), POINT[:12].reshape(2, 3, 2)

    def gradients(point):
        tangent = jvp(lambda x: layer(x)[0], (point,), (np.cos(x),))[1]
        return grad((tangent**2).sum(), layer.parameters())

    for got, expected in zip(gradients(x), gradients(Tensor(x, True)), strict=True):
        assert_allclose(got, expected, 1e-10)
        assert got.data.any()


@orders(0, 1)
def test_missing_observations_spoil_no_derivative(ways, engine):
    class Filter(nnrnn.Cell):
        def __init__(self):
            super().__init__(2, {"h": 2})
            self.gain = nnrnn.Parameter(np.eye(2) / 2 + 0.1)

        def step(self, x, state):
            corrected = state[0] + np.tanh((x - state[0]) @ self.gain)
            return (np.where(np.isnan(x), state[0], corrected),), nnrnn.Saved()

    layer, x = engine(nnrnn.Recurrent(Filter()).astype(np.float64)), POINT[:30].reshape(3, 5, 2)

    def second(x, mask):
        def loss(gain):
            weights = {"cell.gain": gain.reshape(2, 2)}
            return np.sin(nnrnn.functional_call(layer, weights, x, mask=mask)[1][0]).sum()

        return derivative(loss, ways, POINT[:4], [POINT[4:8]])

    missing = np.where(MASK[..., None], x, np.nan)
    assert_allclose(second(missing, None), second(x, MASK), 1e-10, equal_nan=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gradient_inside_a_step_ignores_the_branch_that_is_not_taken(engine):
    class Slope(nnrnn.Cell):
        def step(self, x, state):
            _, backward = nnrnn.vjp(lambda x: (np.where(x > 0, np.sqrt(x), x),), [x])
            return (backward(np.ones_like(x))[0],), nnrnn.Saved()

    y, _ = engine(nnrnn.Recurrent(Slope(2, {"h": 2})))(np.array([[[-1.0, 4.0]]]))
    assert_allclose(y, [[[1, 0.25]]])


def test_a_step_that_reads_a_tangent_from_outside_is_refused(scan):
    def function(rate):
        return scan(lambda x, h: (h, h + rate * x), np.ones((1, 3)), np.zeros(1))[1]

    assert function(Tensor(2.0)) == 6
    with nnrnn.no_grad(), pytest.raises(nnrnn.CellRuleError, match="from outside"):
        jvp(function, (2.0,), (1.0,))


def test_large_gradients_of_a_loop_can_be_added_to_without_harm(scan):
    def step(x, h, a, b, flat):
        return x[0] + x[1] + (a + b + np.sign(flat)).sum(), h

    for _ in range(2):
        x, z, a, b, flat = (Tensor(np.ones((50, 100)), True) for _ in range(5))
        early = x + a + flat
        y, _ = scan(step, (x, z), np.zeros(50), weights={"a": a, "b": b, "flat": flat})
        (y + early).sum().backward()
        assert [np.unique(t.grad).item() for t in (x, z, a, b, flat)] == [2, 1, 5001, 5000, 1]
