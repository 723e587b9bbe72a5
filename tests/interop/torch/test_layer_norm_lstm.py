"""`LSTMNetwork` and its parts against the PyTorch model that they port."""

import runpy

import numpy as np
import pytest

import nnrnn
from nnrnn.interop import from_torch, state_from_torch, state_to_torch, to_torch
from tests.interop.parity import close, network_parameter, values

pytestmark = pytest.mark.slow  # each test needs an oracle
torch = pytest.importorskip("torch")


@pytest.fixture
def original(shared):
    """Builds a class of the original in float64, with no norm left at its initial values."""
    classes = runpy.run_path(str(shared / "reference" / "lstm.py"))
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)  # its zero states take the default dtype

    def build(name, *args, **options):
        module = classes[name](*args, **options)
        for parameter in module.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        return module

    yield build
    torch.set_default_dtype(torch.float32)


def randn(*shape):
    return torch.tensor(np.random.default_rng(shape).standard_normal(shape))


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_outputs_and_every_gradient_match(layers, both, original, engine):
    theirs = original("LSTMNetwork", 3, 8, layers, 2, bidirectional=both)
    ours = engine(from_torch(theirs))
    assert (ours.dtype, ours.readout) == (np.float64, "last_step")
    x, dy = randn(4, 7, 3).requires_grad_(), randn(4, 2)
    our_x = nnrnn.Tensor(values(x), requires_grad=True)
    y, our_y = theirs(x), ours(our_x)
    y.backward(dy)
    our_y.backward(values(dy))
    close(our_y, y)
    close(our_x.grad, x.grad)
    assert len(ours.parameters()) == len(list(theirs.parameters()))
    for name, parameter in theirs.named_parameters():
        close(network_parameter(ours, name).grad, parameter.grad)


@pytest.mark.parametrize(("layers", "both"), [(1, False), (2, True), (3, True)])
def test_twenty_adam_steps_stay_together(layers, both, original, engine):
    theirs = original("LSTMNetwork", 3, 8, layers, 2, bidirectional=both)
    ours, x, target = engine(from_torch(theirs.state_dict())), randn(4, 7, 3), randn(4, 2)
    their_adam = torch.optim.Adam(theirs.parameters(), lr=1e-3)
    our_adam, losses = nnrnn.optim.Adam(ours.parameters(), lr=1e-3), []
    for _ in range(20):
        losses.append(nnrnn.mse_loss(ours(values(x)), values(target)))
        their_loss = torch.nn.functional.mse_loss(theirs(x), target)
        close(losses[-1], their_loss)
        for loss, adam in [(losses[-1], our_adam), (their_loss, their_adam)]:
            adam.zero_grad()
            loss.backward()
            adam.step()
    assert losses[-1].item() < losses[0].item()
    for name, parameter in theirs.named_parameters():
        close(network_parameter(ours, name), parameter)


def test_a_stack_and_a_cell_carry_their_states(original):
    theirs, x = original("StackedLSTM", 3, 4, 2), randn(2, 5, 3)
    ours, (_, start) = from_torch(theirs), theirs(x)
    y, end = ours(values(x), state_from_torch(ours, start))
    their_y, their_end = theirs(x, list(start))
    close(y, their_y)
    close(state_to_torch(ours, end)[0][1], their_end[0][1])

    cell = from_torch(theirs.layers[0])
    step = cell(values(x[:, 0]), state_from_torch(cell, start[0]))
    close(step.c, theirs.layers[0](x[:, 0], start[0])[1])


def test_the_original_takes_the_weights_back_and_gives_the_same_gradients(original):
    first, again = (original("LSTMNetwork", 3, 4, 2, 2, 0.3, True).eval() for _ in range(2))
    second, x = to_torch(from_torch(first)), randn(2, 5, 3)
    again.load_state_dict(second.state_dict())
    close(again(x), first(x), 0)
    for model in (first, second):
        model(x).sin().sum().backward()
    for name, parameter in first.named_parameters():
        close(second.get_parameter(name).grad, parameter.grad)


def test_dropout_rates_and_mode_come_along(original):
    theirs = original("LSTMNetwork", 3, 4, 3, 2, dropout=0.3)
    ours = from_torch(theirs)
    assert [layer.cell.dropout for layer in ours.body] == [0.3, 0.3, 0]
    assert (ours.dropout.p, ours.training) == (0.3, True)
    assert from_torch(theirs, dropout=0.1).body[0].cell.dropout == 0.1
    assert from_torch(theirs.stacked_lstm).layers[1].cell.dropout == 0.3


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("readout", nnrnn.models.READOUTS)
def test_to_torch_keeps_the_readout_there_and_back(readout, both):
    ours = nnrnn.LSTMNetwork(3, 4, 2, 2, 0.3, both, readout).astype(np.float64).eval()
    theirs, x = to_torch(ours), randn(2, 5, 3)
    close(ours(values(x)), theirs(x))
    back = from_torch(theirs)
    assert repr(back) == repr(ours)
    close(back(values(x)), theirs(x))
    assert not torch.equal(theirs.train()(x), theirs(x))


def test_to_torch_gives_stacks_and_cells_with_states():
    ours, x = nnrnn.StackedLSTM(3, 4, 2).astype(np.float64), randn(2, 5, 3)
    ours[0].cell.norm_c.eps = 0.1
    _, state = ours(values(x))
    y, _ = to_torch(ours)(x, state_to_torch(ours, state))
    close(ours(values(x), state)[0], y)
    cell = to_torch(ours[0].cell)
    close(from_torch(cell)(values(x[:, 0])).h, cell(x[:, 0])[0])
