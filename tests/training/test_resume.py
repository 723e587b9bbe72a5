"""What `patience` and a checkpoint put back, and what they leave alone."""

import itertools
import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nnrnn
from tests.training.common import Count, X, Y, fit, network


def grow(values):
    (values.add if isinstance(values, set) else values.append)(sum(values) % 97 + len(values) + 1)
    return sum(values)


#: How to make a piece of state, and how to advance it and read a number from it.
STATES = {
    "set": (set, grow),
    "deques made late": (dict, lambda d: grow(d.setdefault(0, deque(maxlen=2)))),
    "RandomState": (lambda: np.random.RandomState(0), lambda r: r.randn()),
    "Random": (lambda: random.Random(0), lambda r: r.gauss(0, 1)),
    "Generator in a tuple": (lambda: (np.random.default_rng(0), len), lambda t: t[0].random()),
    "helper": (Count, lambda count: count()),
}


class Model(nnrnn.Module):
    def __init__(self, make, advance):
        self.network, self.held, self.advance = network(), make(), advance

    def forward(self, x):
        return self.network(x) * (2 + np.sin(self.advance(self.held)) if self.training else 1)


class Descent(nnrnn.optim.Optimizer):
    def __init__(self, parameters, make, advance):
        super().__init__(parameters, 0.1)
        self._held, self._advance = make(), advance

    def update(self, grad, step):
        return grad * self.lr * (2 + np.sin(self._advance(self._held)))


@pytest.mark.parametrize("patience", [None, 5])
@pytest.mark.parametrize("kind", STATES)
def test_state_of_any_kind_is_resumed(kind, patience, tmp_path):
    def run(**options):
        model = Model(*STATES[kind])
        optimizer = Descent(model.parameters(), *STATES[kind])
        history = fit(
            model, X, Y, optimizer=optimizer, validation=(X, 1 - Y), patience=patience, **options
        )
        return history.loss, model.state_dict(), model.advance(model.held)

    run(epochs=3, checkpoint=tmp_path / "run.npz")
    np.testing.assert_equal(run(epochs=4, checkpoint=tmp_path / "run.npz"), run(epochs=4))


@pytest.mark.parametrize("kind", STATES)
def test_patience_leaves_the_state_of_the_best_epoch(kind):
    model = Model(*STATES[kind])
    history = fit(model, X, Y, epochs=4, validation=(X, 1 - Y), patience=4)
    best = 1 + np.argmin(history.validation_loss)
    assert best < 4
    fit(expected := Model(*STATES[kind]), X, Y, epochs=best)
    assert model.advance(model.held) == expected.advance(expected.held)


def test_other_objects_are_left_alone_and_named_in_one_warning(tmp_path):
    model, log, path = network(), SimpleNamespace(rows=[], key="MADE-UP"), tmp_path / "run.npz"
    model.log, model.more = log, [itertools.count(), random.Random(0).random]
    model.functions = np.tanh, np.sum, len, partial(np.maximum, 0), model.head.forward, float
    optimizer = nnrnn.optim.Adam(model.parameters())
    optimizer.log = log
    options = {"validation": (X, 1 - Y), "patience": 2, "checkpoint": path, "epochs": 9}
    with pytest.warns(RuntimeWarning, match=r"inside log, more.0, more.1, optimizer.log\.") as seen:
        history = fit(model, X, Y, optimizer=optimizer, callback=log.rows.append, **options)
    assert [warning.filename for warning in seen] == [__file__]
    assert (history.stopped, len(log.rows)) == ("patience", len(history.loss))
    assert b"MADE-UP" not in path.read_bytes()


@pytest.mark.parametrize("rows", [list, deque])
def test_a_list_that_the_caller_also_holds_loses_nothing(rows, tmp_path):
    model = network()
    model.rows = rows = rows()
    options = {"validation": (X, 1 - Y), "patience": 2, "checkpoint": tmp_path / "run.npz"}
    history = fit(model, X, Y, epochs=9, callback=lambda _: model.rows.append(1), **options)
    assert (history.stopped, len(rows)) == ("patience", len(history.loss))


def test_a_changed_private_setting_of_an_optimiser_is_refused(tmp_path):
    def run(factor):
        model = network()
        optimizer = Descent(model.parameters(), lambda: factor, float)
        fit(model, X, Y, optimizer=optimizer, checkpoint=tmp_path / "run.npz")

    run(1.0)
    with pytest.raises(nnrnn.CheckpointError, match=r"optimizer\._held: the file has 1"):
        run(2.0)


class Halving(nnrnn.optim.Optimizer):
    def __init__(self, parameters, gain):
        super().__init__(parameters, 0.1)
        self.gain = gain

    def update(self, grad, step):
        self.gain /= 2
        return grad * self.lr * self.gain


def test_a_rate_that_an_optimiser_lowers_itself_carries_on_unless_it_is_changed(tmp_path):
    def run(epochs, model, optimizer):
        fit(model, X[:4], Y[:4], optimizer=optimizer, epochs=epochs, checkpoint=tmp_path / "a.npz")
        return optimizer.gain

    def build(gain):
        return (model := network()), Halving(model.parameters(), gain)

    first = build(8)
    rates = [run(1, *first), run(2, *first), run(3, *build(8)), run(4, *build(6))]
    assert rates == [4, 2, 1, 3]
