"""What `to_onnx` writes from a trace: any cell, and any per-step function."""

import numpy as np
import pytest

import nnrnn
from nnrnn import Bidirectional, Linear, Network, Parameter, Recurrent, Residual, Saved, Stack
from nnrnn.interop import to_onnx
from tests.interop.onnx.test_writer import BODIES as NATIVE, batch, runner
from tests.interop.parity import close

pytestmark = pytest.mark.slow  # each test needs an oracle
LENGTHS = np.array([5, 0, 1, 3])


def uniform(*shape):
    return nnrnn.init.uniform(shape, 0.7)


class Leaky(nnrnn.LSTMCell):
    def step(self, x, state):
        return super().step(x / 2, state)


class Resting(nnrnn.GRUCell):
    def init_hidden(self, batch_size, device=None):
        return nnrnn.State(["h"], [np.full((batch_size, 4), -2, self.dtype)])


class FastWeights(nnrnn.Cell):
    """A matrix for each head as its memory, and a matrix for each head as its weights."""

    def __init__(self):
        super().__init__(3, {"h": 4, "memory": (2, 2, 2)})
        self.key, self.mix = Linear(3, 4), Parameter(uniform(2, 2, 2))

    def step(self, x, state):
        k = np.tanh(self.key(x)).reshape(-1, 2, 2, 1)
        memory = 0.5 * state[1] @ self.mix + k @ k.mT
        return ((memory @ k).reshape(-1, 4), memory), Saved(k=k)


class Talker(nnrnn.Cell):
    """It feeds back the vector of its own best token."""

    def __init__(self):
        super().__init__(3, {"h": 4})
        self.embed, self.read, self.norm = nnrnn.Embedding(4, 4), Linear(3, 4), nnrnn.RMSNorm(4)

    def step(self, x, state):
        return (self.norm(self.read(x) + self.embed(state[0].argmax(axis=-1))),), Saved()


class Rotor(nnrnn.Cell):
    def __init__(self):
        super().__init__(3, {"h": 4, "z": 4})
        self.pole, self.read = Parameter(uniform(4) + 1j * uniform(4)), Linear(3, 4)

    def init_hidden(self, batch_size, device=None):
        return np.zeros((batch_size, 4)), np.full((batch_size, 4), 1j)

    def step(self, x, state):
        z = self.pole * state.z + self.read(x)
        return (z.real - z.imag, z), Saved()


BODIES = {
    "complex": Rotor,
    "layer norm": lambda: nnrnn.LayerNormLSTMCell(3, 4, 0.5),
    "ba": lambda: nnrnn.BaLSTMCell(3, 4),
    "min gru": lambda: nnrnn.MinGRUCell(3, 4),
    "projected": lambda: nnrnn.ProjectedLSTMCell(3, 6, 4),
    "zoneout": lambda: nnrnn.LSTM(3, 2, 2, zoneout=0.3, recurrent_dropout=0.2, bidirectional=True),
    "subclass": lambda: Leaky(3, 4),
    "own start": lambda: Resting(3, 4),
    "own start, traced": lambda: nnrnn.Zoneout(Resting(3, 4), 0.5),
    "fast weights": FastWeights,
    "talker": Talker,
    "own merge": lambda: Bidirectional(nnrnn.MinGRUCell(3, 4), nnrnn.GRUCell(3, 4), np.maximum),
    "blocks": lambda: Stack(
        Linear(3, 4),
        Residual(Stack(nnrnn.CausalConv1d(4, 3), nnrnn.MinGRUCell(4, 4)), nnrnn.RMSNorm(4)),
        Residual(Stack(Linear(4, 4), np.sin)),
    ),
}


def agree(model, **options):
    ragged, full = (runner(to_onnx(model, lengths=flag, **options)) for flag in (True, False))
    for lengths, steps in [(LENGTHS, 5), (np.array([1]), 1)]:
        x = batch(len(lengths), steps)
        close(model.eval()(x), full(x=x)[0], 1e-5)
        x[np.arange(steps) >= lengths[:, None]] = np.nan
        close(model(x, lengths=lengths), ragged(x=x, lengths=lengths)[0], 1e-5)


@pytest.mark.parametrize("readout", ["final", "every_step"])
@pytest.mark.parametrize("direction", [Stack, nnrnn.Reverse])
@pytest.mark.parametrize("body", BODIES)
def test_any_cell_gives_our_predictions_in_either_direction(body, direction, readout):
    agree(Network(direction(BODIES[body]()), Linear(4, 2), readout))


@pytest.mark.parametrize("readout", nnrnn.models.READOUTS)
def test_the_layer_norm_network_gives_our_predictions(readout):
    agree(nnrnn.LSTMNetwork(3, 16, 2, 2, 0.3, True, readout))


def test_every_built_in_cell_is_covered():
    models = [build() for build in (*BODIES.values(), *NATIVE.values())]
    covered = {type(part).__name__ for model in models for _, part in model.named_modules()}
    assert set(nnrnn.recurrent.cells.__all__) <= covered


def test_a_scan_streams_its_state_and_an_empty_row_keeps_it():
    layer, x = Recurrent(FastWeights(), learn_initial_state=True), batch(4, 5)
    for part in layer.initial_state.values():
        part.data[...] = uniform(*part.shape)
    agree(Network(layer))
    run, chunks = runner(to_onnx(layer, state=True)), []
    h, memory = (np.array(part.data[None]) for part in layer.init_hidden(4))
    for start, end in [(0, 2), (2, 5)]:
        inputs = {"x": x[:, start:end], "lengths": np.clip(LENGTHS - start, 0, end - start)}
        y, h, memory = run(**inputs, scan_0_h_in=h, scan_0_memory_in=memory)
        chunks.append(y)
    ours, state = layer(x, lengths=LENGTHS)
    close(ours, np.concatenate(chunks, 1), 1e-5)
    close(state.memory, memory[0], 1e-5)


FUNCTIONS = {
    "near zero": lambda a: np.concatenate([np.expm1(a * 1e-6), np.log1p(a * 1e-6)], -1) * 1e6,
    "far from zero": lambda a: np.expm1(a) + np.log1p(a * a) + np.sqrt(abs(a)) ** a + np.cos(a),
    "rounding": lambda a: np.floor(a) + 2 * np.ceil(a) + 4 * np.rint(a) + 8 * np.trunc(a),
    "signs": lambda a: np.copysign(a, a[..., ::-1]) + np.copysign(1, 0 * a) + np.sign(a),
    "remainders": lambda a: a % 0.3 + (9 * a).astype(int) // 2 + ~(9 * a).astype(int) % 3,
    "logic": lambda a: np.where((a > 0) ^ ~(a <= -1) & (a != 1) | (a >= 2), a < 1, a > -1) * a,
    "any": lambda a: a * (a > 0).any(-1, keepdims=True) + (a < 1).all(-1, keepdims=True),
    "extremes": lambda a: np.minimum(a, a.max(-1, keepdims=True) / 2) - a.min(-1, keepdims=True),
    "moves": lambda a: np.stack([a, np.zeros_like(a), np.cumsum(a, -1)], -1)[..., [2, 0], :],
    "constant": lambda a: np.ones_like(a) * np.float32([1, 2, 3]),
    "broadcast": lambda a: np.broadcast_to(a[..., :1], a.shape) + 1,
    "lookup": lambda a: np.take_along_axis(2 * a, a.argmin(-1)[..., None], -1),
    "complex": lambda a: abs(np.exp(1j * a) * (2 + 1j) + a),
    "float64 inside": lambda a: np.cos(a * np.sqrt(2)) + np.tanh(a * a.argmax(-1)[..., None]),
    "solve": lambda a: np.linalg.solve(
        np.eye(3, dtype=a.dtype) + a[..., None] * a[..., None, :], a[..., None]
    ),
    "no features": lambda a: a.sum(-1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_per_step_function_is_written(name):
    agree(Network(Stack(FUNCTIONS[name]), None, "every_step"), example=np.zeros((1, 1, 3)))


def test_an_input_that_the_first_weights_do_not_read_needs_an_example():
    for body in (
        Stack(np.tanh).add(nnrnn.GRUCell(6, 2), depends=(1, 2)),
        Stack(Bidirectional(np.sin, np.cos), Linear(6, 2), nnrnn.GRUCell(2, 2)),
    ):
        with pytest.raises(ValueError, match=r"(?s)to_onnx.*shape \(6,\), pass example="):
            to_onnx(body)
        agree(Network(body), example=batch(1, 1))


def test_each_of_several_outputs_is_written():
    x = batch(4, 5)
    layer = Bidirectional(*(Recurrent(FastWeights(), outputs=("memory", "k")) for _ in "ab"))
    theirs = runner(to_onnx(layer))(x=x, lengths=LENGTHS)
    for ours, y in zip(layer(x, lengths=LENGTHS)[0], theirs, strict=True):
        close(ours, y, 1e-5)
    proto = to_onnx(Network(nnrnn.GRU(3, 2), lambda h: {"mean": h, "sd": np.exp(h)}))
    assert [output.name for output in proto.graph.output] == ["y_mean", "y_sd"]


def test_the_context_becomes_an_input():
    class Reader(nnrnn.Cell):
        def __init__(self):
            super().__init__(3, {"h": 3})

        def step(self, x, state, keys):
            weights = nnrnn.softmax((keys @ (x + state[0])[..., None])[..., 0])
            return ((weights[..., None] * keys).sum(axis=1),), Saved()

    layer, x, keys = Recurrent(Reader()), batch(4, 5), batch(4, 2)
    run = runner(to_onnx(layer, context={"keys": keys[:1]}))
    ours = layer(x, lengths=LENGTHS, context={"keys": keys})[0]
    close(ours, run(x=x, lengths=LENGTHS, context_keys=keys)[0], 1e-5)
    with pytest.raises(ValueError, match="keys"):
        to_onnx(layer)


def test_an_index_out_of_range_is_an_error_unless_it_is_padding():
    class Words(nnrnn.Cell):
        def __init__(self):
            super().__init__(1, {"h": 2})
            self.embed = nnrnn.Embedding(3, 2)

        def step(self, x, state):
            return (state[0] + self.embed(x[:, 0]),), Saved()

    layer, x = Recurrent(Words()), np.float32([[[2], [-1]]])
    run = runner(to_onnx(layer))
    close(layer(x, lengths=[1])[0], run(x=x, lengths=np.array([1]))[0], 1e-6)
    with pytest.raises(Exception, match="out of data bounds"):
        run(x=x, lengths=np.array([2]))


def test_a_step_that_no_graph_can_repeat_is_refused():
    class Counting(nnrnn.MinGRUCell):
        t = 0

        def step(self, x, state):
            self.t += 1
            return super().step(x * self.t, state)

    class Noisy(nnrnn.MinGRUCell):
        def noise(self, rng, steps, batch):
            return {"jitter": rng.random((steps, batch, 1))}

    with pytest.raises(ValueError, match=r"to_onnx.*Counting"):
        to_onnx(Counting(3, 4))
    with pytest.raises(ValueError, match="Noisy draws noise"):
        to_onnx(Noisy(3, 4))
