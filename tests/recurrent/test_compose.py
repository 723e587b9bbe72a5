import copy

import numpy as np
import pytest

import nnrnn
from nnrnn import Bidirectional, Linear, Recurrent, Reverse, Stack
from tests.recurrent.common import (
    HIDDEN,
    INPUT,
    assert_same,
    cell_of,
    every_cell,
    leaf,
    normal,
    outcome,
    unrolled,
)

MASK = np.array([[1, 1, 1, 1], [1, 0, 1, 0]], bool)
ARGUMENTS = {"mask": MASK, "reset": np.array([[0, 0, 0, 1], [0, 0, 1, 0]]), "truncate": 2}
MERGES = {
    "concat": lambda a, b: np.concatenate([a, b], axis=-1),
    "sum": np.add,
    "mean": lambda a, b: 0.5 * a + 0.5 * b,
    "product": np.multiply,
}


@pytest.fixture
def x():
    return leaf(normal(2, 4, INPUT))


def by_hand(cell, x, reverse=False):
    return unrolled(cell, x, cell.init_hidden(len(x)), reverse=reverse, **ARGUMENTS)


def linear(*sizes):
    return Linear(*sizes).astype(np.float64)


def summarised(layer, x):
    y, state = layer(x, **ARGUMENTS)
    return y, layer.final(state)


@every_cell
@pytest.mark.parametrize("merge", [*MERGES, lambda a, b: np.exp(a - b)])
def test_each_merge_gives_every_weight_of_both_sides_its_gradient(kind, engine, merge, x):
    forward, reverse = cell_of(kind), cell_of(kind)
    layer, merged = engine(Bidirectional(forward, reverse, merge)), MERGES.get(merge, merge)
    (a, a_end), (b, b_end) = by_hand(forward, x), by_hand(reverse, x, reverse=True)
    expected = np.where(MASK[..., None], merged(a, b), 0), merged(a_end[0], b_end[0])
    got = outcome(summarised(layer, x), layer.parameters())
    assert_same(got, outcome(expected, layer.parameters()))
    assert all(array.any() for array in got)


def test_the_two_proposals_build_the_same_network(engine, x):
    forward, reverse, head = cell_of("lstm"), cell_of("gru", hidden=3), linear(HIDDEN + 3, 2)
    a = Stack(Bidirectional().add(forward).add(reverse, reverse=True), head)
    b = Stack().add(forward).add(reverse, reverse=True, depends=2).add(head, depends=(2, 1))
    assert_same(*(outcome(summarised(engine(m), x), x, a.parameters()) for m in (a, b)))


def test_adding_to_a_side_stacks_on_it_and_the_sides_meet_only_at_the_end(engine, x):
    low, high = ([cell_of("lstm", width) for _ in range(2)] for width in (INPUT, HIDDEN))
    layer = Bidirectional(*low).add(np.sin).add(high[0]).add(high[1], reverse=True)
    forward = by_hand(high[0], np.sin(by_hand(low[0], x)[0]))[0]
    reverse = by_hand(high[1], by_hand(low[1], x, True)[0], True)[0]
    expected = outcome(np.concatenate([forward, reverse], axis=-1), x, layer.parameters())
    assert_same(outcome(engine(layer)(x, **ARGUMENTS)[0], x, layer.parameters()), expected)


def test_adding_to_a_side_leaves_the_callers_stack_alone():
    own = Stack(cell_of("lstm"))
    Bidirectional(own).add(cell_of("lstm", HIDDEN))
    assert len(own.layers) == 1


def test_a_network_may_have_one_side_only(engine, x):
    cell = cell_of("lstm")
    for reverse, layers in {
        True: [Bidirectional(reverse=cell), Stack().add(cell, reverse=True), Reverse(Stack(cell))],
        False: [Bidirectional(cell, merge="product"), Reverse(Reverse(cell))],
    }.items():
        y, end = by_hand(cell, x, reverse)
        for layer in layers:
            assert_same(summarised(engine(layer), x), (y, end[0]))


def test_per_step_layers_sit_anywhere_and_never_see_padding(engine, x):
    first, cell, last = linear(INPUT, 3), cell_of("gru", 3), linear(HIDDEN + INPUT, 2)
    stack = Stack(first, np.cos).add(cell, reverse=True).add(last, depends=(1, 4))
    y = last(np.concatenate([by_hand(cell, np.cos(first(x)), True)[0], x], axis=-1))
    expected = outcome(np.where(MASK[..., None], y, 0), x, stack.parameters())
    x.data[~MASK] = np.nan
    assert_same(outcome(engine(stack)(x, **ARGUMENTS)[0], x, stack.parameters()), expected)


def test_a_stack_with_no_state_can_sit_in_another(x):
    cell, last = cell_of("gru"), linear(HIDDEN, 2)
    nested = Stack(Stack(), Stack(np.sin), cell, Stack(Stack(last), np.cos))
    assert_same(summarised(nested, x), summarised(Stack(np.sin, cell, last, np.cos), x))
    assert_same([Stack()(x, mask=MASK)[0]], [x * MASK[..., None]])


def test_padding_in_token_ids_is_never_looked_up():
    stack = Stack(nnrnn.Embedding(5, INPUT), nnrnn.GRU(INPUT, 3, bidirectional=True))
    y = stack([[1, 4, -1]], lengths=[2])[0]
    assert_same([y[:, :2]], [stack([[1, 4]])[0]], 1e-6)


@pytest.mark.slow
def test_a_network_of_every_kind_of_part_passes_the_checker(x):
    options = {"dropout": 0.2, "recurrent_dropout": 0.2, "zoneout": 0.1, "recompute": 2}
    stack = Stack(nnrnn.LSTM(INPUT, 2, 2, bidirectional=True, **options), nnrnn.LayerNorm(4))
    stack.add(cell_of("ba"), reverse=True, depends=3).add(Linear(8, 2), depends=(1, 2))
    assert nnrnn.check_layer(stack.astype(np.float64), x.data).verdict == "pass"
    assert nnrnn.gradcheck(stack, x.data).verdict == "pass"


def test_one_cell_on_both_sides_is_tied(engine, x):
    cell = cell_of("lstm")
    layer = engine(Bidirectional(cell, cell, "sum"))
    assert len(layer.parameters()) == 3
    expected = outcome(by_hand(cell, x)[0] + by_hand(cell, x, True)[0], cell.parameters())
    assert_same(outcome(layer(x, **ARGUMENTS)[0], cell.parameters()), expected)


def test_a_merge_may_have_parameters():
    class Gate(nnrnn.Module):
        def __init__(self):
            self.share = nnrnn.Parameter([0.5])

        def forward(self, a, b):
            return self.share * a + (1 - self.share) * b

    layer = Bidirectional(nnrnn.GRUCell(2, 3), nnrnn.GRUCell(2, 3), Gate())
    layer(normal(2, 3, 2))[0].sum().backward()
    assert dict(layer.named_parameters())["merge.share"].grad != 0


def test_the_usual_stacks_join_both_directions_after_every_layer(engine, x):
    lstm = engine(nnrnn.LSTM(INPUT, 3, 2, bidirectional=True).astype(np.float64))
    y = x
    for level in lstm:
        forward, reverse = level.forward_layer.cell, level.reverse_layer.layer.cell
        y = np.concatenate([by_hand(forward, y)[0], by_hand(reverse, y, True)[0]], axis=-1)
    assert_same([lstm(x, **ARGUMENTS)[0]], [y])


def test_dropout_falls_between_layers_only():
    stack = nnrnn.RNN(2, 3, 3, dropout=0.5, nonlinearity="relu")
    assert [type(layer) for layer in stack] == [Recurrent, nnrnn.Dropout] * 2 + [Recurrent]
    assert stack[0].cell.nonlinearity == "relu" and stack[1].p == 0.5


def test_a_stack_of_any_cell_follows_that_cells_output_width():
    class Projected(nnrnn.CellStack):
        cell_class = nnrnn.ProjectedLSTMCell

    y, _ = Projected(2, 5, 2, bidirectional=True, proj_size=3)(np.ones((1, 4, 2)))
    assert y.shape == (1, 4, 6)


def test_a_stack_hands_its_options_to_each_layer():
    options = {"recurrent_dropout": 0.2, "zoneout": 0.1, "recompute": 5, "forget_bias": 2}
    for layer in nnrnn.GRU(2, 3, 2, learn_initial_state=True, **options):
        assert (layer.recompute, list(layer.initial_state)) == (5, ["h"])
        assert (type(layer.cell), layer.cell.p, layer.cell.cell.p) == (nnrnn.Zoneout, 0.1, 0.2)
        assert (layer.cell.cell.cell.bias.data[3:6] == 2).all()


def gru(hidden=3):
    return nnrnn.GRUCell(INPUT, hidden)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: Stack(gru()).add(gru(), depends=2)(x), ValueError, "output of layer 0"),
        (lambda x: Stack(gru()).add(gru(), depends=3), ValueError, "from 1 to 2"),
        (lambda x: Stack().add(gru(), depends=0), ValueError, "depends must be at least 1"),
        (lambda x: Stack([gru()]), TypeError, "takes layers, cells"),
        (lambda x: Stack(nnrnn.GRUCell), TypeError, "takes layers, cells"),
        (lambda x: Stack(gru(), lambda y: y[:, -1])(x), ValueError, r"layer 1 .*gave \(2, 3\)"),
        (lambda x: Stack(lambda y: (y, None))(x), ValueError, "gave tuple"),
        (lambda x: Stack(Stack(np.sin)).final([[]]), ValueError, "no final summary"),
        (lambda x: Bidirectional()(x), ValueError, "is empty"),
        (lambda x: Bidirectional(merge="max"), ValueError, "but got 'max'"),
        (lambda x: Bidirectional(gru(), Reverse(gru())), ValueError, "would run forwards"),
        (lambda x: Bidirectional(gru(), gru(1), "sum")(x), ValueError, "have 3 and 1"),
        (lambda x: nnrnn.LSTM(2, 3, batch_first=False), TypeError, "no batch_first"),
        (lambda x: nnrnn.LSTM(2, 3, bidirectional="false"), TypeError, "True or False"),
    ],
)
def test_a_miswired_network_is_an_error(call, error, message, x):
    with pytest.raises(error, match=message):
        call(x)


@pytest.mark.parametrize("flags", ["mask", "reset"])
def test_flags_that_no_longer_fit_after_a_users_layer_are_an_error(engine, flags):
    class Halve(nnrnn.Layer):
        def run(self, x, state, steps):
            return x[:, ::2], None

    stack = engine(nnrnn.Stack(Halve(), nnrnn.GRUCell(2, 3)))
    with pytest.raises(ValueError, match=f"{flags} must be"):
        stack(np.ones((1, 4, 2)), **{flags: [[1, 1, 0, 1]]})


class Skip(nnrnn.Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x, *_):
        return x + self.layer(x)[0]


@pytest.mark.parametrize("options", [{}, {"lengths": [4, 2]}])
@pytest.mark.parametrize(
    "build",
    [
        lambda inner: Stack(Skip(inner)),
        lambda inner: Stack(lambda x: inner(x[:, ::-1])[0]),
        lambda inner: Stack(lambda x: inner(np.concatenate([x, x], 1))[0][:, 4:]),
        lambda inner: Stack(nnrnn.Network(inner, None, "every_step")),
        lambda inner: nnrnn.Network(gru(INPUT), Skip(inner), "every_step"),
        lambda inner: nnrnn.Residual(np.tanh, Skip(inner)),
        lambda inner: Bidirectional(gru(INPUT), gru(INPUT), Skip(inner)),
    ],
)
def test_a_layer_hidden_in_a_per_step_part_is_refused(build, options, x):
    inner = nnrnn.GRU(INPUT, INPUT)
    with pytest.raises(TypeError, match=r"Residual.*Layer"):
        build(inner)(x, **options)
    assert inner(x)[0].shape == x.shape


@pytest.mark.parametrize("shape", [(2, 4), (4, 1), (1, 1), (5, 5)])
def test_a_loop_over_each_steps_letters_needs_a_layer_whatever_the_shapes(shape):
    letters, words = nnrnn.Network(gru()), normal(*shape, 5, INPUT)

    def spell(words):
        return letters(words.reshape(-1, 5, INPUT)).reshape(*words.shape[:2], 3)

    class Spell(nnrnn.Layer):
        def run(self, x, state, steps):
            return steps.zero_padding(spell(steps.zero_padding(x))), None

    with pytest.raises(TypeError, match=r"nnrnn\.Layer"):
        Stack(spell)(words)
    y, _ = Stack(Spell(), Skip(Stack(np.tanh)))(words)
    assert_same([y], [spell(words) + np.tanh(spell(words))], 1e-6)


@pytest.mark.parametrize("shape", [(2, 4), (4, 1), (INPUT, INPUT)])
def test_a_scan_or_a_cell_in_a_per_step_part_is_refused_whatever_the_shapes(shape):
    cell = nnrnn.GRUCell(INPUT, INPUT)
    for loop in [
        lambda rows: nnrnn.scan(lambda u, h: (u + h, u + h), rows, np.zeros(len(rows)))[0],
        lambda rows: cell(rows).h,
    ]:
        stack = Stack(lambda x, loop=loop: loop(x.reshape(-1, INPUT)).reshape(x.shape))
        with pytest.raises(TypeError, match=r"nnrnn\.Layer"):
            stack(normal(*shape, INPUT))


def test_variational_dropout_after_a_log_draws_a_mask_for_each_row():
    drop = nnrnn.Dropout(0.5, variational=True)
    y, _ = Stack(lambda x: drop(np.log(x)))(np.full((4, 3, 64), 2.0), lengths=[3, 3, 2, 1])
    assert len({tuple(row[0] == 0) for row in y.data}) == 4
    assert ((y.data[0] == 0) == (y.data[0, 0] == 0)).all()


@pytest.mark.parametrize(
    "layer",
    [
        nnrnn.LSTM(INPUT, 3),
        nnrnn.LSTM(INPUT, 3, 2),
        nnrnn.LSTM(INPUT, 3, 3, bidirectional=True),
        nnrnn.GRU(INPUT, 3, 2),
    ],
)
def test_a_state_that_is_read_as_pytorchs_shows_the_way(layer, x):
    with pytest.raises(ValueError, match=r"not \(h, c\).*layer.final"):
        _y, (_h, _c) = layer(x)
    for state in (layer(x)[1], layer.init_hidden(2), nnrnn.detach(layer(x)[1])):
        with pytest.raises(AttributeError, match=r"no 'h'.*layer.final"):
            _ = state.h
        with pytest.raises(ValueError, match=r"state\[:\]"):
            _first, _second = copy.deepcopy(state)


def test_a_slice_of_a_state_can_be_unpacked_by_layer(x):
    _, state = nnrnn.LSTM(INPUT, 3, 2)(x)
    lower, higher = state[:]
    (h0, c0), (h1, c1) = state[:]
    assert h0 is lower.h and c0 is lower.c and h1 is higher.h and c1 is higher.c


@pytest.mark.parametrize("kind", [nnrnn.RNN, nnrnn.LSTM, nnrnn.GRU, nnrnn.StackedLSTM])
def test_dropout_that_would_do_nothing_is_refused(kind):
    with pytest.raises(ValueError, match=r"num_layers=1.*Dropout\(p\)"):
        kind(2, 3, 1, dropout=0.5)
