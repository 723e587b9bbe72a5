"""Users' cells: a broken rule is named, and a legal cell gets the tape's gradients."""

import random

import numpy as np
import pytest

import nnrnn
from nnrnn import Cell, CellRuleError, Linear, Parameter, Recurrent, Saved, sigmoid
from tests.recurrent.common import (
    assert_same,
    leaf,
    normal,
    on_both_engines,
    outcome,
    random_state,
    unrolled,
)

WIDTH = 4


class Custom(Cell):
    """A cell whose new `h` is `update(cell, x, h)`."""

    def __init__(self, update):
        super().__init__(WIDTH, {"h": WIDTH})
        self.update = update
        self.w = Parameter(nnrnn.init.uniform((WIDTH, WIDTH), 0.5))
        self.rate = Parameter([0.3])
        self.fixed = normal(WIDTH, WIDTH) / 2
        self.parts = {"listed": [Linear(WIDTH, WIDTH), nnrnn.LayerNorm(WIDTH)]}
        self.dropout = nnrnn.Dropout(0.5)
        self.astype(np.float64)

    def step(self, x, state):
        return (self.update(self, x, state[0]),), Saved()


def add_in_place(cell, x, h):
    h += x
    return h


def scale_a_temporary(cell, x, h):
    a = x @ cell.w
    a *= h
    return a


def assign_a_column(cell, x, h):
    a = np.tanh(x + h)
    a[:, 0] = 0
    return a


def decay_a_weight(cell, x, h):
    cell.w *= 0.9
    return x + h @ cell.w


def keep_on_the_cell(cell, x, h):
    cell.h_prev = h
    return x + h


BROKEN = {
    "rows are independent": [
        lambda cell, x, h: x + h - h.mean(axis=0),
        lambda cell, x, h: (x + h) / np.max(abs(x + h)),
        lambda cell, x, h: x + h[::-1],
        lambda cell, x, h: x + h[0],
        lambda cell, x, h: x + h / len(h),
        lambda cell, x, h: nnrnn.softmax(x @ h.T) @ h,
    ],
    "no `if` on a value": [
        lambda cell, x, h: x if h.sum() > 0 else h,
        lambda cell, x, h: x if (h > 100).any() else h,
        lambda cell, x, h: x + h * float(cell.rate[0]),
        lambda cell, x, h: x + h * max(cell.rate, 0.5),
        lambda cell, x, h: x + h * cell.rate.item(),
        lambda cell, x, h: x if np.allclose(h, 0) else h,
        lambda cell, x, h: x if cell.parts["listed"][0](h).max() > 9 else h,
    ],
    "no in-place writes to shared arrays": [
        assign_a_column,
        decay_a_weight,
        keep_on_the_cell,
        lambda cell, x, h: np.add(x, h, out=h),
        lambda cell, x, h: np.clip(x + h, -1, 1, out=h),
    ],
    "no random numbers": [
        lambda cell, x, h: x + cell.dropout(h),
        lambda cell, x, h: x + h + 1e-12 * np.random.normal(size=h.shape),  # noqa: NPY002
        lambda cell, x, h: x + h + np.random.default_rng().normal(size=h.shape),
        lambda cell, x, h: x + h * (random.random() < 2),
    ],
}


@pytest.mark.parametrize(
    ("rule", "update"), [(rule, update) for rule in BROKEN for update in BROKEN[rule]]
)
def test_a_broken_rule_is_named_before_anything_changes(engine, rule, update):
    cell, x, h = Custom(update), normal(1, 2, WIDTH), normal(1, WIDTH)
    before = cell.state_dict()
    for _ in range(2):
        with pytest.raises(CellRuleError, match=f'Custom breaks the rule "{rule}"'):
            engine(Recurrent(cell))(x, (h,))
    assert_same([h, *cell.state_dict().values()], [normal(1, WIDTH), *before.values()], 0)


LEGAL = {
    "the state in place": add_in_place,
    "a temporary in place": scale_a_temporary,
    "selection": lambda c, x, h: np.where(x > 0, h @ c.w, np.maximum(h, x).clip(-0.5, 0.5)),
    "row statistics": lambda c, x, h: (x + h - h.mean(-1, keepdims=True)) * np.exp(-c.rate),
    "variance": lambda c, x, h: x + h / np.sqrt(h.var(axis=-1, keepdims=True) + 1),
    "softmax": lambda c, x, h: nnrnn.softmax(x + h @ c.w) + h.max(axis=1, keepdims=True),
    "settings": lambda c, x, h: x + h @ c.w if c.training and h.shape[1] == WIDTH else h,
    "modules": lambda c, x, h: c.parts["listed"][1](c.parts["listed"][0](h) + x),
    "fixed array": lambda c, x, h: np.tanh(x + h @ (c.fixed * c.w)),
    "slices": lambda c, x, h: np.concatenate([h[:, 1:], x[:, :1]], axis=-1) * sigmoid(c.rate),
    "constants": lambda c, x, h: x * np.arange(WIDTH) + h * np.ones_like(h) / 2,
    "weight norm": lambda c, x, h: np.tanh(x + h @ (c.w / np.sqrt((c.w**2).sum(axis=0)))),
    "inner loop": lambda c, x, h: [h := np.tanh(x + h @ c.w) for _ in range(3)][-1],
    "large values": lambda c, x, h: np.tanh(x + (1e9 * h) @ c.w / 1e9),
    "no state": lambda c, x, h: x,
    "no input": lambda c, x, h: h,
}


@on_both_engines(LEGAL, quick=["modules"])
def test_a_legal_cell_raises_no_alarm_and_equals_its_unrolled_tape(kind, engine):
    cell, x = Custom(LEGAL[kind]), leaf(normal(3, 3, WIDTH))
    state, mask = random_state(cell, 3), np.tri(3, dtype=bool)
    leaves = x, state, cell.parameters()
    expected = outcome(unrolled(cell, x, state, mask=mask), leaves)
    assert_same(outcome(engine(Recurrent(cell))(x, state, mask=mask), leaves), expected)
    with nnrnn.no_grad():
        assert_same([engine(Recurrent(cell))(x, state, mask=mask)[0]], expected[:1])


def test_a_cell_that_breaks_the_rules_can_still_be_stepped_on_the_tape():
    cell, x = Custom(lambda cell, x, h: x - x.mean(axis=0) if x.sum() > 0 else h), leaf(np.eye(4))
    cell(x).h[0, 0].backward()
    assert_same([x.grad[:, 0]], [np.array([0.75, -0.25, -0.25, -0.25])])


def test_a_wrapper_does_not_hide_a_broken_rule():
    cell = nnrnn.VariationalDropout(Custom(keep_on_the_cell), 0.5)
    with pytest.raises(CellRuleError, match='breaks the rule "no in-place'):
        Recurrent(cell)(normal(1, 2, WIDTH))


def test_a_cell_is_checked_again_when_a_setting_changes():
    layer = Recurrent(Custom(lambda cell, x, h: x + cell.dropout(h))).eval()
    layer(normal(1, 2, WIDTH))
    with pytest.raises(CellRuleError, match="no random numbers"):
        layer.train()(normal(1, 2, WIDTH))


class Halved(nnrnn.LSTMCell):
    def step(self, x, state):
        (h, c), saved = super().step(x, state)
        return (h, c / 2), saved


class Nested(Cell):
    def __init__(self, width, hidden):
        super().__init__(width, {"h": hidden, "low": hidden})
        self.cells = [nnrnn.GRUCell(width, hidden), nnrnn.RNNCell(hidden, hidden)]

    def step(self, x, state):
        low = self.cells[0](x, state[1:]).h
        return (low + self.cells[1](low, state[:1]).h, low), Saved()


@on_both_engines([Halved, Nested], quick=())
def test_a_cell_built_on_another_gets_the_gradient_of_its_own_step(kind, engine):
    cell, x = kind(2, 3).astype(np.float64), leaf(normal(2, 3, 2))
    expected = outcome(unrolled(cell, x, cell.init_hidden(2)), x, cell.parameters())
    assert_same(outcome(engine(Recurrent(cell))(x), x, cell.parameters()), expected)
    with nnrnn.no_grad():
        assert_same([Recurrent(cell)(x)[0]], expected[:1])


CHANGES = {
    "values": lambda cell: np.negative(cell.w.data, out=cell.w.data),
    "array": lambda cell: setattr(cell.w, "data", -cell.w.data),
    "parameter": lambda cell: setattr(cell, "w", Parameter(-cell.w.data, dtype=np.float64)),
    "fixed values": lambda cell: np.negative(cell.fixed, out=cell.fixed),
    "loading": lambda cell: cell.load_state_dict(Custom(None).state_dict()),
    "sub-module": lambda cell: cell.parts["listed"].insert(0, Linear(4, 4).astype(np.float64)),
    "setting": lambda cell: setattr(cell, "gain", 0.5),
    "mode": lambda cell: cell.eval(),
}


@on_both_engines(CHANGES, quick=["values"])
def test_a_change_to_a_cell_reaches_its_next_call(kind, engine):
    cell = Custom(
        lambda c, x, h: c.parts["listed"][0](x) + h @ (c.w + c.fixed) * c.gain + 1.0 * c.training
    )
    cell.gain = 0.25
    layer, x, runs = engine(Recurrent(cell)), leaf(normal(2, 3, WIDTH)), []
    for change in (lambda cell: None, CHANGES[kind]):
        change(cell)
        runs.append(outcome(unrolled(cell, x, cell.init_hidden(2)), x, cell.parameters()))
        assert_same(outcome(layer(x), x, cell.parameters()), runs[-1])
        with nnrnn.no_grad():
            assert_same(
                [layer(x)[0], cell(x[:, 1], cell(x[:, 0])).h], [runs[-1][0], runs[-1][0][:, 1]]
            )
    assert not np.allclose(runs[0][0], runs[1][0])


OUTSIDE = leaf(np.ones(WIDTH))
MALFORMED = {
    "as a tuple": {"step": lambda self, x, state: x + state[0]},
    r"shape of h from \(3, 4\) to \(3, 2\)": {"step": lambda self, x, s: ((x[:, :2],), None)},
    "reads a tensor from outside.*make it a Parameter": {
        "step": lambda self, x, state: ((x * OUTSIDE,), None)
    },
    r"must return \(dx, dstate, \{name": {"step_backward": lambda self, s, d: (d[0], d)},
    "gradient for 'v'": {"step_backward": lambda self, s, d: (d[0], d, {"v": d[0]})},
    r"noise returned eps with shape": {"noise": lambda self, rng, t, b: {"eps": np.ones((b, 4))}},
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_method_that_returns_the_wrong_thing_is_named(message):
    cell = type("Malformed", (Custom,), MALFORMED[message])(lambda cell, x, h: x + h)
    with pytest.raises(ValueError, match=message):
        Recurrent(cell)(leaf(normal(2, 3, WIDTH)))


def test_reading_data_inside_a_step_is_refused_since_it_would_cut_the_gradient(engine):
    layer = engine(Recurrent(Custom(lambda cell, x, h: x + h @ cell.w.data)))
    with pytest.raises(CellRuleError, match=r"Custom reads \.data"):
        layer(normal(1, 2, WIDTH))


def test_an_error_inside_a_step_says_what_the_step_was_given():
    with pytest.raises(AttributeError, match="Custom on 4 rows"):
        Recurrent(Custom(lambda cell, x, h: h.detach()))(normal(1, 2, WIDTH))


def test_a_cell_that_is_not_set_up_is_told_how():
    class Forgetful(Cell):
        def __init__(self):
            pass

    with pytest.raises(TypeError, match=r"Forgetful.__init__ must call super"):
        Recurrent(Forgetful())
    with pytest.raises(ValueError, match="must be a dict"):
        Cell(2, 8)


def test_a_dict_key_with_a_dot_in_it_is_like_any_other(engine):
    results = []
    for key in ("half", 0.5):
        with nnrnn.seeded(0):
            cell = Custom(lambda cell, x, h, key=key: np.tanh(x + cell.parts[key](h)))
            cell.parts = {key: Linear(WIDTH, WIDTH).astype(np.float64)}
        x = leaf(normal(2, 3, WIDTH))
        results.append(outcome(engine(Recurrent(cell))(x), x, cell.parts[key].parameters()))
    assert_same(*results)
