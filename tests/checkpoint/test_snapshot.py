"""A snapshot puts back what `save` and `load` do, and nothing else."""

import random
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest

import nnrnn
from nnrnn.checkpoint import CheckpointError, load, save
from nnrnn.checkpoint.snapshot import Snapshot


class Counter:
    def __init__(self):
        self.count, self.secret = 0, "not part of the state"

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Model(nnrnn.Module):
    def __init__(self):
        self.mean, self.seen, self.latest = np.zeros(2), defaultdict(int), deque(maxlen=2)
        self.pair = nnrnn.Linear(1, 1), 0
        self.mixed = {"f": len, "counter": Counter(), "rng": random.Random(0)}
        self.loose = nnrnn.Tensor([1.0], requires_grad=True)
        self.other = SimpleNamespace(calls=0)

    def advance(self):
        self.mean += self.mixed["rng"].random()
        self.seen[len(self.seen)] += 1
        self.latest.append(len(self.seen))
        self.pair = self.pair[0], self.pair[1] + 1
        self.pair[0].bias.data += 1
        self.loose.data *= 2
        self.mixed["counter"].count += 1
        self.other.calls += 1
        numbers = [*self.mean, len(self.seen), *self.latest, self.pair[1], self.loose.item()]
        return [*numbers, self.pair[0].bias.item(), self.mixed["counter"].count]


@pytest.mark.parametrize("way", ["snapshot", "file"])
def test_the_state_comes_back_and_other_objects_are_left_alone(way, tmp_path):
    model, path = Model(), tmp_path / "model.npz"
    model.advance()
    snapshot, latest = Snapshot(model), model.latest
    save(model, path)
    expected = model.advance()
    for calls in (3, 4):
        snapshot.restore() if way == "snapshot" else load(path, model)
        assert (model.advance(), model.other.calls) == (expected, calls)
    assert list(latest) == [1, 2]  # whoever else holds it has lost nothing
    assert b"not part of the state" not in path.read_bytes()


def test_plain_data_that_was_gained_goes_and_data_that_was_lost_comes_back():
    model = Model()
    snapshot, seen = Snapshot(model), model.seen
    model.late, model.mixed["late"], model.other, model.log = 1, 2, None, print
    del model.mean, model.mixed["rng"]
    assert snapshot.restore() == []
    assert not hasattr(model, "late")
    assert set(model.mixed) == {"f", "counter", "rng"}
    assert (model.mean.tolist(), model.other, model.log) == ([0, 0], None, print)
    assert model.seen is seen


def test_after_holding_a_snapshot_the_model_has_its_own_objects_again():
    model = Model()
    snapshot = Snapshot(model)
    model.advance()
    own = dict(vars(model))
    with snapshot.held():
        assert (model.pair[1], model.mixed["counter"].count) == (0, 0)
    assert all(getattr(model, name) is value for name, value in own.items())
    assert (model.loose.item(), model.mixed["counter"].count) == (2, 1)


def test_a_helper_that_cannot_take_its_saved_state_is_refused(tmp_path):
    save(Model(), tmp_path / "model.npz")
    (model := Model()).mixed["counter"] = object()
    with pytest.raises(CheckpointError, match=r"mixed\.counter: the file has a state_dict"):
        load(tmp_path / "model.npz", model)
