"""The convolutional LSTM in examples/cells, against PyTorch's `conv2d`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnrnn
from tests.examples.scripts import load


@pytest.mark.slow
def test_the_outputs_and_gradients_are_those_of_conv2d(engine):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    cell = load("cells/conv_lstm")["ConvLSTM"]((5, 4, 2), hidden=3).astype(np.float64)
    cell.bias.data[...] = rng.normal(size=12)
    x = nnrnn.Tensor(rng.normal(size=(2, 3, 5, 4, 2)), requires_grad=True)
    y, _ = engine(nnrnn.Recurrent(cell))(x.reshape(2, 3, -1))
    (y**3).sum().backward()

    ours = x, cell.weight, cell.bias
    theirs = frames, weight, bias = [torch.tensor(t.data, requires_grad=True) for t in ours]
    h = c = torch.zeros(2, 3, 5, 4, dtype=torch.float64)
    outputs = []
    for frame in frames.permute(1, 0, 4, 2, 3):
        z = torch.nn.functional.conv2d(torch.cat([frame, h], 1), weight, bias, padding="same")
        i, f, g, o = z.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    expected = torch.stack(outputs).permute(1, 0, 3, 4, 2)
    (expected**3).sum().backward()

    assert_allclose(y.data, expected.detach(), atol=1e-12)
    for tensor, twin in zip(ours, theirs, strict=True):
        assert_allclose(tensor.grad, twin.grad, atol=1e-12)
