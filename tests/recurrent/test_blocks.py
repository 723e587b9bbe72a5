import numpy as np
import pytest

import nnrnn
from nnrnn import CausalConv1d, Linear, Network, Residual, RMSNorm, Stack
from tests.recurrent.common import assert_same, leaf, normal, outcome

MASK = np.array([[1, 0, 1, 1, 0, 1], [0, 1, 1, 1, 1, 0]], bool)
BLOCKS = {
    "residual": lambda: Residual(nnrnn.GRUCell(3, 3), RMSNorm(3)),
    "residual, per step": lambda: Residual(Linear(3, 3), nnrnn.LayerNorm(3)),
    "convolution": lambda: CausalConv1d(3, 3),
    "convolution of width 1": lambda: CausalConv1d(3, 1),
    "norm": lambda: Stack(RMSNorm(3)),
    "whole block": lambda: Residual(
        Stack(Linear(3, 2), CausalConv1d(2, 4), nnrnn.MinGRUCell(2, 3)), RMSNorm(3)
    ),
}
every_block = pytest.mark.parametrize("name", BLOCKS)


@pytest.fixture
def x():
    return leaf(normal(2, 6, 3))


@pytest.mark.slow
@every_block
def test_a_block_passes_the_checkers(name, x):
    block = BLOCKS[name]().astype(np.float64)
    assert nnrnn.check_layer(block, x.data).verdict == "pass"
    assert nnrnn.gradcheck(block, x.data).verdict == "pass"


@every_block
def test_a_block_streams_one_step_at_a_time(name, engine, x):
    block, steps = engine(BLOCKS[name]().astype(np.float64)), []
    state = block.init_hidden(2)
    for t in range(6):
        y, state = block(x[:, t : t + 1], state, mask=MASK[:, t : t + 1])
        steps.append(y)
    streamed = outcome(np.concatenate(steps, 1), x, block.parameters())
    assert_same(streamed, outcome(block(x, mask=MASK)[0], x, block.parameters()))


@every_block
def test_a_block_is_saved_and_loaded(name, x, tmp_path):
    block = BLOCKS[name]()
    nnrnn.save(block, tmp_path / "block.npz")
    assert_same([nnrnn.load(tmp_path / "block.npz")(x)[0]], [block(x)[0]], 0)


def test_a_residual_adds_the_input_from_before_the_norm(x):
    gru, norm = nnrnn.GRU(3, 3).astype(np.float64), RMSNorm(3).astype(np.float64)
    block, (inner, last) = Residual(gru, norm), gru(norm(x))
    y, state = block(x)
    assert_same([y, block.final(state)], [x + inner, gru.final(last)])


@pytest.mark.slow
def test_the_convolution_is_pytorchs(engine, x):
    torch = pytest.importorskip("torch")
    conv = engine(CausalConv1d(3, 4).astype(np.float64))
    ours = x, conv.weight, conv.bias
    inputs, weight, bias = theirs = [torch.tensor(t.data, requires_grad=True) for t in ours]
    expected = torch.conv1d(inputs.mT, weight[:, None], bias, padding=3, groups=3).mT[:, :6]
    y, state = conv(x)
    for result in (y, expected):
        (result * result).sum().backward()
    assert_same([y, conv.final(state)], [expected.detach().numpy(), y[:, -1]])
    assert_same([t.grad for t in ours], [t.grad.numpy() for t in theirs])


def test_rms_norm_is_pytorchs(x):
    torch = pytest.importorskip("torch")
    norm = RMSNorm(3, eps=0.1).astype(np.float64)
    norm.weight.data[...] = [1, -2, 3]
    expected = torch.rms_norm(torch.tensor(x.data), [3], torch.tensor(norm.weight.data), 0.1)
    assert_same([norm(x)], [expected.numpy()])


def test_a_users_layer_needs_no_summary_unless_it_is_on_top(x):
    class Gated(nnrnn.Layer):
        def __init__(self):
            self.inner = nnrnn.GRU(3, 3)

        def run(self, x, state, steps):
            y, state = steps.call(self.inner, x, state)
            return y * steps.zero_padding(x), state

    assert nnrnn.check_layer(Gated(), x.data).verdict == "pass"
    assert Network(Stack(Gated(), nnrnn.GRU(3, 2)))(x).shape == (2, 2)
    with pytest.raises(NotImplementedError, match='readout="last_step"'):
        Network(Stack(Gated(), np.tanh))(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: Residual(nnrnn.GRU(3, 1))(x), ValueError, r"\(2, 6, 3\).*\(2, 6, 1\)"),
        (lambda x: Residual(np.tanh, RMSNorm), TypeError, "norm must be .* got RMSNorm"),
        (lambda x: Residual(np.tanh, nnrnn.GRU(3, 3)), TypeError, "no state"),
        (lambda x: Residual(np.tanh, np.sum)(x), ValueError, "norm of the Residual"),
        (lambda x: CausalConv1d(3, 0), ValueError, "width must be at least 1"),
        (lambda x: CausalConv1d(2, 2)(x), ValueError, "2 features"),
        (lambda x: RMSNorm(3, eps=-1), ValueError, "eps must be"),
        (lambda x: RMSNorm(1)(x), ValueError, "expects 1 features"),
    ],
)
def test_a_miswired_block_is_an_error(call, error, message, x):
    with pytest.raises(error, match=message):
        call(x)
