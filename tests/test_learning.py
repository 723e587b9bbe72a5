"""The networks learn. Each test is one try, scored on sequences that it never trained on."""

import numpy as np
import pytest

import nnrnn
from nnrnn import (
    Bidirectional,
    GRUCell,
    LayerNormLSTMCell,
    Linear,
    LSTMCell,
    Network,
    Stack,
    datasets,
)
from nnrnn.cli import main


def outputs_after_training(model, data, epochs, lr):
    nnrnn.fit(
        model.compile(),
        data.x_train,
        data.y_train,
        loss=nnrnn.cross_entropy,
        optimizer=nnrnn.optim.Adam(model.parameters(), lr),
        schedule=nnrnn.schedules.cosine(epochs),
        epochs=epochs,
        progress=False,
    )
    return nnrnn.predict(model, data.x_test)


def printed_accuracy(capsys, *arguments):
    assert main(["train", *arguments]) == 0
    return float(capsys.readouterr().out.split()[-1])


def two_sides(size):
    layer = Bidirectional().add(LayerNormLSTMCell(28, size))
    return layer.add(LayerNormLSTMCell(28, size), reverse=True), 2 * size


def two_sides_in_a_stack(size):
    stack = Stack().add(LSTMCell(28, size)).add(GRUCell(28, size), reverse=True, depends=2)
    return stack.add(Linear(2 * size, size), depends=(2, 1)), size


def reverse_only(size):
    return Stack().add(LayerNormLSTMCell(28, size), reverse=True), size


@pytest.mark.parametrize("build", [two_sides, two_sides_in_a_stack, reverse_only])
@pytest.mark.slow
def test_small_mnist_is_learnt_to_90_percent(build):
    data, (body, width) = datasets.mnist(), build(64)
    outputs = outputs_after_training(Network(body, Linear(width, 10)), data, epochs=10, lr=0.005)
    assert nnrnn.accuracy(outputs, data.y_test) >= 0.9


@pytest.mark.parametrize("build", [two_sides, reverse_only])
def test_fours_are_told_from_nines_to_90_percent(build):
    def fours_and_nines(x, y):
        kept = np.isin(y, [4, 9])
        return x[kept], (y[kept] == 9).astype(int)

    x, y, x_test, y_test = datasets.mnist()
    # The first 250 of each are mlpack's small MNIST.
    data = datasets.Dataset(*fours_and_nines(x[:2500], y[:2500]), *fours_and_nines(x_test, y_test))
    body, width = build(32)
    outputs = outputs_after_training(Network(body, Linear(width, 2)), data, epochs=15, lr=0.005)
    assert (len(data.x_train), len(data.x_test)) == (500, 200)
    assert nnrnn.accuracy(outputs, data.y_test) >= 0.9


def test_a_reverse_only_network_learns_the_reber_grammar():
    data = datasets.reber(2000, 500, reverse=True)
    model = Stack().add(LSTMCell(7, 16), reverse=True).add(Linear(16, 7))
    outputs = outputs_after_training(model, data, epochs=4, lr=0.03)
    assert datasets.reber_accuracy(outputs, data.x_test, reverse=True) >= 0.99


@pytest.mark.parametrize(
    "command",
    [
        "reber",
        "reber --direction reverse",
        "embedded-reber",
        "embedded-reber --direction reverse",
        "distracted-recall",
        "adding",
        "temporal-order",
    ],
)
@pytest.mark.slow
def test_the_default_run_gets_99_percent_of_test_sequences_wholly_right(capsys, command):
    assert printed_accuracy(capsys, *command.split()) >= 0.99


@pytest.mark.slow
def test_the_default_mnist_run_averages_94_percent_over_three_seeds(capsys):
    accuracies = [printed_accuracy(capsys, "mnist", "--seed", seed) for seed in "012"]
    assert np.mean(accuracies) >= 0.94
    assert min(accuracies) >= 0.9
