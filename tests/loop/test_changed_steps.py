"""Whatever changes about a step, its next call must show it."""

import collections
import contextvars
import copy
import dataclasses
import datetime
import decimal
import functools
import gc
import os
import threading
import tracemalloc
import types

import numpy as np
import pytest
from scipy import sparse

import nnrnn
from nnrnn.loop.traced import cache

GLOBAL = 1.0
TABLE = np.ones(2)
settings = types.ModuleType("settings")


@dataclasses.dataclass(slots=True)
class Options:
    scale: float = 1.0


def read_global():
    return GLOBAL


def make_cell():
    enclosed = 1.0

    class Scaled(nnrnn.Cell):
        shared = 1.0

        def __init__(self):
            super().__init__(2, {"h": 2})
            self.weight = nnrnn.Parameter(np.ones(2))
            self.number, self.array, self.whole = 1.0, np.ones(2), np.ones(2, int)
            self.config, self.options = {"scales": [1.0]}, Options()
            self.function = functools.partial(max, 1.0)

        @property
        def derived(self):
            return self.helper()

        def helper(self):
            return 1.0

        def step(self, x, state):
            number = self.number * self.shared * self.derived * self.function(0) * enclosed
            number *= self.config["scales"][0] * self.options.scale * read_global() * settings.scale
            return (x * (self.weight * self.array * self.whole * TABLE * number),), None

    def enclose():
        nonlocal enclosed
        enclosed = 2.0

    return Scaled(), enclose


CHANGES = {
    "attribute": lambda cell, patch: patch.setattr(cell, "number", 2.0),
    "class attribute": lambda cell, patch: patch.setattr(type(cell), "shared", 2.0),
    "shadowed class attribute": lambda cell, patch: setattr(cell, "shared", 2.0),
    "method": lambda cell, patch: patch.setattr(type(cell), "helper", lambda self: 2.0),
    "code": lambda cell, patch: patch.setattr(read_global, "__code__", (lambda: 2.0).__code__),
    "global": lambda cell, patch: patch.setitem(globals(), "GLOBAL", 2.0),
    "global array": lambda cell, patch: TABLE.fill(2),
    "module attribute": lambda cell, patch: patch.setattr(settings, "scale", 2.0),
    "nested list": lambda cell, patch: cell.config["scales"].insert(0, 2.0),
    "object": lambda cell, patch: patch.setattr(cell.options, "scale", 2.0),
    "function": lambda cell, patch: patch.setattr(cell, "function", functools.partial(max, 2.0)),
    "float array": lambda cell, patch: cell.array.fill(2),
    "integer array": lambda cell, patch: cell.whole.fill(2),
    "weight in place": lambda cell, patch: cell.weight.data.fill(2),
    "weight's array": lambda cell, patch: patch.setattr(cell.weight, "data", cell.weight.data * 2),
    "parameter": lambda cell, patch: patch.setattr(cell, "weight", nnrnn.Parameter([2, 2])),
    "closure": None,
}


@pytest.mark.parametrize("what", CHANGES)
def test_the_next_call_sees_a_changed(what, engine, monkeypatch):
    settings.scale = 1.0
    TABLE.fill(1)
    cell, enclose = make_cell()
    layer, x = engine(nnrnn.Recurrent(cell).astype(np.float64)), np.ones((1, 1, 2))
    with nnrnn.no_grad():
        assert [layer(x)[0].data.mean() for _ in range(3)] == [1, 1, 1]
        CHANGES[what](cell, monkeypatch) if CHANGES[what] else enclose()
        assert layer(x)[0].data.mean() == 2


def test_a_copy_of_a_cell_runs_on_its_own_weights(engine):
    cell, x = engine(nnrnn.RNNCell(2, 3, bias=False)), np.ones((1, 2))
    with nnrnn.no_grad():
        assert nnrnn.Recurrent(cell)(x[:, None])[0].data.any()
        for other in (copy.copy(cell), copy.deepcopy(cell)):
            other.weight_ih = nnrnn.Parameter(np.zeros((3, 2)))
            assert not other(x).h.data.any()
        assert cell(x).h.data.any()


def test_eval_between_the_two_passes_does_not_change_a_recomputed_gradient(engine):
    layer = engine(nnrnn.LSTM(2, 3, zoneout=0.5, recompute=2).astype(np.float64))
    grads = []
    for switch in (layer.train, layer.eval):
        x = nnrnn.Tensor(np.ones((2, 5, 2)), requires_grad=True)
        with nnrnn.seeded(0):
            y, _ = layer(x)
        switch()
        y.sum().backward()
        grads.append(x.grad)
    np.testing.assert_array_equal(*grads)


def test_a_patch_to_a_method_of_the_library_is_seen(engine, monkeypatch):
    layer, x = engine(nnrnn.StackedLSTM(2, 3, 1).astype(np.float64)), np.ones((1, 2, 2))
    with nnrnn.no_grad():
        assert layer(x)[0].data.any()
        monkeypatch.setattr(nnrnn.LayerNorm, "rule", lambda self, x: (0 * x, lambda d: (d, d, d)))
        assert not layer(x)[0].data.any()


class Scale(float):
    def __repr__(self):
        return "a scale"


class Slotted:
    __slots__ = ("scale",)


class Inherits(Slotted):
    __slots__ = ()

    def __init__(self, scale):
        self.scale = scale


class Reads(nnrnn.Cell):
    def __init__(self, held, read):
        super().__init__(1, {"h": 1})
        self.held, self.read = held, read

    def step(self, x, state):
        return (x * self.read(self.held),), None


def result_of(cell):
    return nnrnn.Recurrent(cell).compile()(np.ones((1, 1, 1)))[0].item()


def module_with(scale):
    module = types.ModuleType("held")
    module.scale = scale
    return module


def variable_with(scale):
    variable = contextvars.ContextVar("scale")
    variable.set(scale)
    return variable


def first_key(mapping):
    return next(iter(mapping))


# How to hold a number, how to read it, and how to change it in place if that can be done.
HOLDERS = {
    "timedelta": (lambda n: datetime.timedelta(n), lambda held: held.days, None),
    "decimal": (decimal.Decimal, float, None),
    "float subclass": (Scale, float, None),
    "inherited slot": (Inherits, lambda held: held.scale, lambda held: setattr(held, "scale", 3)),
    "deque": (lambda n: collections.deque([n]), sum, lambda held: held.append(1)),
    "set": (lambda n: {n}, sum, lambda held: held.add(1)),
    "sparse": (lambda n: sparse.csr_array([[n]]), lambda m: m.sum(), lambda m: m.data.fill(3)),
    "module": (module_with, lambda held: held.scale, lambda held: setattr(held, "scale", 3)),
    "dict key": (lambda n: {n: None}, first_key, lambda held: held.update({3: held.pop(2)})),
    "context variable": (variable_with, lambda held: held.get(), lambda held: held.set(3)),
    "bytearray": (lambda n: bytearray([n]), sum, lambda held: held.append(1)),
    "getattr": (Inherits, lambda o: getattr(o, "elacs"[::-1]), lambda o: setattr(o, "scale", 3)),
    "namespace": (
        lambda n: types.SimpleNamespace(n=n),
        lambda o: o.n,
        lambda o: setattr(o, "n", 3),
    ),
    "bound builtin": (
        lambda n: {0: n}.get,
        lambda get: get(0),
        lambda get: get.__self__.update({0: 3}),
    ),
    "polynomial": (lambda n: np.poly1d([n]), lambda p: p(0), lambda p: p.coeffs.fill(3)),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_no_kind_of_object_hides_a_difference_or_a_change(kind):
    hold, read, change = HOLDERS[kind]
    first, second = Reads(hold(1), read), Reads(hold(2), read)
    assert [result_of(first), result_of(second), result_of(second)] == [1, 2, 2]
    if change:
        change(second.held)
        assert result_of(second) == 3


def test_a_data_frame_hides_no_change():
    frame = pytest.importorskip("pandas").DataFrame({"scale": [1.0]})
    cell = Reads(frame, lambda frame: frame["scale"].iloc[0])
    assert result_of(cell) == 1
    frame.loc[0, "scale"] = 2
    assert result_of(cell) == 2


def test_the_next_call_sees_a_new_class_or_a_new_dict_of_attributes(engine):
    class Once(nnrnn.Cell):
        def step(self, x, state):
            return (self.scale * x,), None

    class Twice(Once):
        def step(self, x, state):
            return (2 * self.scale * x,), None

    cell, x = Once(1, {"h": 1}), np.ones((1, 1, 1))
    cell.scale, layer = 1.0, engine(nnrnn.Recurrent(cell))
    assert layer(x)[0].item() == 1
    cell.__class__ = Twice
    assert layer(x)[0].item() == 2
    cell.__dict__ = vars(cell) | {"scale": 3.0}
    assert layer(x)[0].item() == 6


@pytest.mark.parametrize("holder", [types.ModuleType("empty"), lambda: 0, types.SimpleNamespace()])
@pytest.mark.parametrize(
    "read", [lambda holder: getattr(holder, "gain", 1), lambda holder: 1 + hasattr(holder, "gain")]
)
def test_the_next_call_sees_a_new_attribute(scan, holder, read, monkeypatch):
    def step(x, h):
        return x * read(holder), h

    assert scan(step, np.ones((1, 1)), np.zeros(1))[0] == 1
    monkeypatch.setattr(holder, "gain", 2, raising=False)
    assert scan(step, np.ones((1, 1)), np.zeros(1))[0] == 2


def test_the_next_call_sees_a_global_that_hides_a_built_in_function(scan, monkeypatch):
    def step(x, h):
        return abs(x), h

    assert scan(step, np.ones((1, 1)), np.zeros(1))[0] == 1
    monkeypatch.setitem(globals(), "abs", np.negative)
    assert scan(step, np.ones((1, 1)), np.zeros(1))[0] == -1


def test_the_next_call_sees_an_array_that_was_reshaped_in_place(scan):
    table = np.ones((2, 2))

    def step(x, h):
        return x * table[0].sum(), h

    assert scan(step, np.ones((1, 1)), np.zeros(1))[0] == 2
    table.resize((4, 1), refcheck=False)
    assert scan(step, np.ones((1, 1)), np.zeros(1))[0] == 1


def test_the_next_call_sees_a_file_and_the_environment(scan, tmp_path, monkeypatch):
    def step(x, h):
        return x * float((tmp_path / "gain").read_text()) * int(os.environ["GAIN"]), h

    for in_file, in_environment in [(1, 1), (2, 1), (2, 3), (1, 1)]:
        (tmp_path / "gain").write_text(str(in_file))
        monkeypatch.setenv("GAIN", str(in_environment))
        assert scan(step, np.ones((1, 1)), np.zeros(1))[0] == in_file * in_environment


@pytest.mark.parametrize("pair", [(0.0, -0.0), (np.zeros(300), np.r_[np.zeros(299), -0.0])])
def test_constants_that_compare_equal_are_told_apart(scan, pair):
    for zero, sign in zip(pair, (1, -1), strict=True):
        step = lambda x, h, zero=zero: (np.copysign(x, zero)[:, -1], h)  # noqa: E731
        assert scan(step, np.ones((1, 1, 300)), np.zeros(1))[0] == sign


SLOPE = [1.0]


@nnrnn.op
def surrogate(x):
    return x * 1.0, lambda dy: (SLOPE[0] * dy,)


def under_no_grad(x):
    with nnrnn.no_grad():
        return x * 1.0


#: Steps whose values stay as they are when `SLOPE` becomes 0, while their gradient becomes 0.
ONLY_THE_GRADIENT = {
    "an op's backward pass": surrogate,
    "detach": lambda x: (x if SLOPE[0] else nnrnn.detach(x)) * 1.0,
    "data_of": lambda x: (x if SLOPE[0] else nnrnn.data_of(x)) * 1.0,
    "no_grad": lambda x: x * 1.0 if SLOPE[0] else under_no_grad(x),
    "an op after a cut": lambda x: surrogate(x + 0 * nnrnn.detach(x)),
}


@pytest.mark.parametrize("what", ONLY_THE_GRADIENT)
def test_the_next_call_sees_a_change_that_only_the_gradient_shows(scan, what):
    def step(x, h):
        return ONLY_THE_GRADIENT[what](x) + h, h

    for SLOPE[0] in (1.0, 0.0, 1.0):
        x = nnrnn.Tensor(np.ones((2, 1)), requires_grad=True)
        (scan(step, x, np.zeros(2))[0] + 0 * x).sum().backward()
        assert x.grad.tolist() == [SLOPE, SLOPE]


def test_the_next_call_sees_a_change_to_project_or_step_backward(engine):
    class Cell(nnrnn.Cell):
        def project(self, x):
            return surrogate(x)

        def step(self, x, state):
            return (x,), None

        def step_backward(self, saved, dstate):
            return gain * dstate.h, (0 * dstate.h,), {}

    layer = engine(nnrnn.Recurrent(Cell(1, {"h": 1})))
    for gain, SLOPE[0] in [(1.0, 1.0), (2.0, 1.0), (2.0, 3.0), (1.0, 1.0)]:
        x = nnrnn.Tensor(np.ones((1, 1, 1)), requires_grad=True)
        layer(x)[0].sum().backward()
        assert x.grad.item() == gain * SLOPE[0]


def test_a_tensor_from_outside_is_refused_once_it_needs_a_gradient(scan):
    gain, x = nnrnn.Tensor(2.0), nnrnn.Tensor(np.ones((1, 1)), requires_grad=True)
    for inner in (np.positive, surrogate):

        def step(x, h, inner=inner):
            return inner(x) * gain, h

        gain.requires_grad = False
        assert scan(step, x, np.zeros(1))[0] == 2
        gain.requires_grad = True
        with pytest.raises(nnrnn.CellRuleError, match="a tensor from outside"):
            scan(step, x, np.zeros(1))


@pytest.mark.parametrize("recompute", [None, 1])
def test_a_compiled_step_never_runs_after_its_call(recompute):
    x, total = nnrnn.Tensor([[-1.0, 4.0]], requires_grad=True), 0
    for gain in (1.0, 2.0):

        def step(x, h):
            return np.where(x > 0, np.sqrt(x) * gain, 0), h  # noqa: B023

        total += nnrnn.scan(step, x, np.zeros(1), compile=True, recompute=recompute)[0].sum()
    gain = None
    total.backward()
    assert x.grad.tolist() == [[0, 0.75]]


@pytest.mark.parametrize("convert", [np.positive, lambda x: x + np.asarray(x > 9)])
def test_a_second_derivative_refuses_a_step_that_has_changed(convert):
    gain, x = 2.0, nnrnn.Tensor(np.ones((1, 2)), requires_grad=True)
    y, _ = nnrnn.scan(lambda x, h: (gain * convert(x) ** 2, h), x, np.zeros(1))
    assert nnrnn.grad(nnrnn.grad(y.sum(), [x], create_graph=True)[0].sum(), [x])[0].sum() == 8
    gain = 3.0
    with pytest.raises(TypeError, match="has changed since the forward pass"):
        nnrnn.grad(nnrnn.grad(y.sum(), [x], create_graph=True)[0].sum(), [x])


BY_BATCH = {
    "a branch": lambda x: x * 2 if len(x) > 4 else x,
    "a factor": lambda x: x * (1.0 + (x.shape[0] == 5)),
    "an array": lambda x: x * np.full(len(x), 1.0 + (x.size > 4)),
    "a loop": lambda x: sum(x for _ in range(1 + len(x) // 5)),
}


@pytest.mark.parametrize("what", BY_BATCH)
def test_a_step_that_depends_on_the_real_size_of_the_batch_is_refused(scan, what):
    def run(batch):
        return scan(lambda x, h: (BY_BATCH[what](x), h), np.ones((batch, 1)), np.zeros(batch))[0]

    assert (run(4) == 1).all()
    with pytest.raises(nnrnn.CellRuleError, match="the size of the batch"):
        run(5)


def test_a_step_may_build_its_shapes_and_constants_from_the_size_of_the_batch(scan):
    def step(x, h):
        offsets = np.repeat([0.0, 1.0], len(x)).reshape(2, len(x)).T
        picked = x.reshape(len(x), 2)[np.arange(len(x)), 1]
        return (offsets + np.ones((len(x), 2))).sum(axis=1) * picked, h

    for batch in (1, 3, 7):
        assert (scan(step, np.ones((batch, 2, 2)), np.zeros(batch))[0] == 3).all()


def test_a_shape_that_depends_on_the_weights_is_never_stale(scan):
    def step(x, h, w):
        return x[:, None] * w[w > 0], h

    for w in ([1.0, -1.0, 2.0], [3.0, -1.0, -2.0], [1.0, 4.0, -2.0]):
        y, _ = scan(step, np.ones((1, 1)), np.zeros(1), weights={"w": np.array(w)})
        assert y.ravel().tolist() == [number for number in w if number > 0]


def test_threads_may_run_different_steps_at_once(scan):
    def work(gain):
        for _ in range(30):
            seen[gain].add(scan(lambda x, h: (gain * x, h), np.ones((1, 1)), None)[0].item())

    seen = {gain: set() for gain in (2.0, 3.0, 4.0)}
    threads = [threading.Thread(target=work, args=[gain]) for gain in seen]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert seen == {gain: {gain} for gain in seen}


@pytest.mark.slow
def test_memory_stays_flat_while_a_constant_keeps_changing(monkeypatch):
    def held_after(gains):
        for gain in gains:
            step = lambda x, h, gain=gain: (gain * x, h)  # noqa: E731
            assert nnrnn.scan(step, np.ones((1, 1)), np.zeros(1), compile=True)[0] == gain
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    monkeypatch.setattr(cache, "_MOST_STEPS", 20)
    cache.forget()
    tracemalloc.start()
    early, late = held_after(np.arange(100) + 0.25), held_after(np.arange(200) + 0.75)
    tracemalloc.stop()
    assert late - early < 100_000
