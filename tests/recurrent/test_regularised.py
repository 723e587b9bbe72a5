import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Recurrent, VariationalDropout, Zoneout
from tests.recurrent.common import (
    CELLS,
    HIDDEN,
    INPUT,
    assert_same,
    cell_of,
    leaf,
    normal,
    on_both_engines,
    outcome,
    random_state,
)

every_cell = on_both_engines(CELLS, quick=["gru"])


def drawn(cell, steps, batch):
    """The noise that `cell` draws under seed 1."""
    with nnrnn.seeded(1) as rng:
        return cell.noise(rng, steps, batch)


def seeded_run(layer, *args, **kwargs):
    with nnrnn.seeded(1):
        return layer(*args, **kwargs)


def with_columns_scaled(cell, scale):
    """What dropout of `h` amounts to for one row: scaling the columns of the recurrent matrix."""
    twin = object.__new__(type(cell))
    vars(twin).update(vars(cell))
    if hasattr(cell, "weight_hh"):
        vars(twin)["weight_hh"] = cell.weight_hh * scale
    return twin


@every_cell
def test_variational_dropout_touches_only_the_recurrent_product(kind, engine):
    cell, x = cell_of(kind), leaf(normal(3, 4, INPUT))
    wrapped, start = VariationalDropout(cell, 0.5), random_state(cell, 3)
    rows = []
    for row, scale in enumerate(drawn(wrapped, 4, 3)["own.keep"][0]):
        twin, state = with_columns_scaled(cell, scale), [part[row : row + 1] for part in start]
        rows.append([(state := twin(x[row : row + 1, t], state)).h[0] for t in range(4)])
    leaves = x, start, cell.parameters()
    expected = outcome(np.stack([np.stack(row) for row in rows]), leaves)
    assert_same(outcome(seeded_run(engine(Recurrent(wrapped)), x, start)[0], leaves), expected)


@every_cell
def test_zoneout_keeps_old_values_where_its_noise_says(kind, engine):
    cell, x = cell_of(kind), leaf(normal(3, 4, INPUT))
    wrapped, start = Zoneout(cell, 0.4), random_state(cell, 3)
    noise, state, outputs = drawn(wrapped, 4, 3).values(), start, []
    for t in range(4):
        pairs = zip(noise, cell(x[:, t], state), state, strict=True)
        state = [np.where(flags[t], new, old) for flags, new, old in pairs]
        outputs.append(state[0])
    leaves = x, start, cell.parameters()
    expected = outcome((np.stack(outputs, axis=1), state), leaves)
    assert_same(outcome(seeded_run(engine(Recurrent(wrapped)), x, start), leaves), expected)


@on_both_engines(["lstm", "peephole", "projected", "ba", "gru", "gru_before", "min_gru"], ["gru"])
@pytest.mark.parametrize("wrapper", [VariationalDropout, Zoneout])
def test_a_closed_memory_survives_100_steps_of_regularisation(kind, engine, wrapper):
    cell = cell_of(kind)
    gates = dict(zip(cell.gates, cell.bias.data.reshape(len(cell.gates), -1), strict=True))
    closed = {"z": -100} if kind == "min_gru" else {"f": 100, "z": 100, "i": -100}
    for name in closed.keys() & gates.keys():
        gates[name][:] = closed[name]
    start = random_state(cell, 2)
    _, end = engine(Recurrent(wrapper(cell, 0.5)))(leaf(normal(2, 100, INPUT)), start)
    assert_same([end[-1]], [start[-1]])


def test_a_variational_mask_is_fixed_over_time_and_differs_by_row():
    keep = drawn(VariationalDropout(nnrnn.GRUCell(2, 500), 0.2), 5, 2)["own.keep"]
    assert (keep == keep[0]).all() and (keep[0, 0] != keep[0, 1]).any()
    assert set(keep.flat) == {0, 1.25}
    assert (keep == 0).mean() == pytest.approx(0.2, abs=0.05)


def test_zoneout_keeps_a_share_p_of_the_state_anew_at_every_step():
    for takes_new in drawn(Zoneout(nnrnn.LSTMCell(2, 100), 0.2), 5, 4).values():
        assert takes_new.mean() == pytest.approx(0.8, abs=0.04)
        assert (takes_new[0] != takes_new[1]).any()


@on_both_engines(["gru"])
@pytest.mark.parametrize("wrapper", [VariationalDropout, Zoneout])
def test_noise_differs_by_call_and_repeats_under_a_seed(kind, engine, wrapper):
    layer, x = engine(Recurrent(wrapper(cell_of(kind), 0.5))), leaf(normal(4, 5, INPUT))
    assert (layer(x)[0] != layer(x)[0]).any()
    assert_array_equal(seeded_run(layer, x)[0].data, seeded_run(layer, x)[0].data)


@on_both_engines(["gru"], quick=())
def test_in_evaluation_dropout_is_off_and_zoneout_takes_the_mean(kind, engine):
    cell, x = cell_of(kind), normal(2, 3, INPUT)
    dropped = engine(Recurrent(VariationalDropout(cell, 0.5))).eval()
    assert_same([dropped(x)[0]], [Recurrent(cell)(x)[0]])
    state = random_state(cell, 2)
    y = engine(Recurrent(Zoneout(cell, 0.25))).eval()(x, state)[0]
    assert_allclose(y.data[:, 0], 0.25 * state.h.data + 0.75 * cell(x[:, 0], state).h.data)


NOISY = {
    "own": lambda: nnrnn.LayerNormLSTMCell(INPUT, HIDDEN, 0.5),
    "zoneout outside": lambda: Zoneout(VariationalDropout(NOISY["own"](), 0.5), 0.3),
    "zoneout inside": lambda: VariationalDropout(Zoneout(NOISY["own"](), 0.3), 0.5),
}


@on_both_engines(NOISY, quick=())
def test_every_way_of_running_a_noisy_cell_agrees(kind, engine):
    cell, x = NOISY[kind]().astype(np.float64), leaf(normal(3, 7, INPUT))
    layer, leaves = engine(Recurrent(cell)), (x, cell.parameters())
    stepped = outcome(seeded_run(cell, x[:, 0]), leaves)
    assert_same(outcome(seeded_run(layer, x[:, :1])[1], leaves), stepped)

    expected = outcome(seeded_run(layer, x, lengths=[7, 2, 5]), leaves)
    with nnrnn.no_grad():
        assert_same([seeded_run(layer, x, lengths=[7, 2, 5])[0]], expected[:1])
    result = seeded_run(engine(Recurrent(cell, recompute=2)), x, lengths=[7, 2, 5])
    cell.eval()  # too late to matter
    assert_same(outcome(result, leaves), expected)


@pytest.mark.parametrize("wrapper", [VariationalDropout, Zoneout])
def test_a_wrapped_cell_keeps_its_own_noise(wrapper):
    cell, x = NOISY["own"](), normal(3, 4, INPUT)
    assert_same(*(seeded_run(Recurrent(c), x)[:1] for c in (wrapper(cell, 0), cell)), 1e-5)


class Joined(nnrnn.Cell):
    """Reads `h` through a module, joined to the input. Its state has the name of an argument."""

    def __init__(self):
        super().__init__(INPUT, {"x": HIDDEN})
        self.mix = nnrnn.Linear(INPUT + HIDDEN, HIDDEN)

    def step(self, x, state):
        halves = np.split(state[0], 2, axis=-1)
        return (state[0] + self.mix(np.concatenate([x, *halves], axis=-1)),), None


def test_the_wrappers_work_on_a_users_cell():
    cell, x, h = Joined().astype(np.float64), normal(2, 1, INPUT), normal(2, HIDDEN)
    y = Recurrent(VariationalDropout(cell, 1.0))(x, (h,))[0]
    assert_same([y[:, 0]], [h + cell.mix(np.hstack([x[:, 0], 0 * h]))])
    assert_same([Recurrent(Zoneout(cell, 1.0))(x, (h,))[0][:, 0]], [h])


def test_dropout_follows_the_state_through_a_change_of_dtype():
    class Widened(nnrnn.RNNCell):
        def step(self, x, state):
            return super().step(x, (state[0].astype(np.float64),))

    results, x = [], leaf(normal(3, 4, INPUT))
    for kind in (Widened, nnrnn.RNNCell):
        with nnrnn.seeded(0):
            results.append(outcome(Recurrent(VariationalDropout(kind(INPUT, 4), 0.5))(x), x))
    assert_same(*results, 1e-5)


class Connected(nnrnn.Cell):
    def __init__(self, product):
        super().__init__(HIDDEN, {"h": HIDDEN})
        self.product, self.w = product, nnrnn.Parameter(normal(HIDDEN, HIDDEN))

    def step(self, x, state):
        return (state.h / 2 + np.tanh(x + self.product(state.h, self.w)),), None


@nnrnn.op
def own_product(h, w):
    return h @ w, lambda dy: (dy @ w.T, h.T @ dy)


@nnrnn.op
def own_double(h):
    return 2 * h, lambda dy: (2 * dy,)


@pytest.mark.parametrize(
    "product",
    [
        lambda h, w: (h[:, :, None] * w).sum(axis=1),
        lambda h, w: (h[:, :, None] * w).mean(axis=1) * HIDDEN,
        lambda h, w: np.cumsum(h[:, :, None] * w, axis=1)[:, -1],
        lambda h, w: np.vecdot(h[:, None], w.T),
        lambda h, w: own_double(h) @ w / 2,
        lambda h, w: nnrnn.detach(h) @ w,
        own_product,
    ],
)
def test_dropout_finds_a_product_however_it_is_written(product):
    results, x = [], normal(3, 4, HIDDEN)
    for spelling in product, np.matmul:
        cell = Connected(spelling)
        cell.w.data = np.tri(HIDDEN)
        with nnrnn.seeded(0):
            results.append([Recurrent(VariationalDropout(cell, 0.5))(x)[0]])
    assert_same(*results)


@pytest.mark.parametrize(
    "product",
    [
        lambda h, w: sum(h[:, i, None] * w[i] for i in range(HIDDEN)),
        lambda h, w: np.roll(h, 1, axis=1) * w[0],
        lambda h, w: (h > 0) @ w,
        lambda h, w: nnrnn.scan(lambda x, s: (s, s + x), h, h[:, 0])[0],
        nnrnn.op(lambda h, w: (h + h @ w, lambda dy: (dy + dy @ w.T, h.T @ dy))),
    ],
)
def test_dropout_refuses_connections_that_it_cannot_find(engine, product):
    with pytest.raises(nnrnn.CellRuleError, match="cannot find the recurrent connections"):
        engine(Recurrent(VariationalDropout(Connected(product), 0.5)))(normal(3, 4, HIDDEN))


def test_only_a_cell_can_be_wrapped():
    with pytest.raises(TypeError, match="wraps a Cell, but got LSTM"):
        Zoneout(nnrnn.LSTM(2, 3), 0.1)
