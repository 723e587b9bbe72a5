"""What layers take and give back: inputs, flags and states."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnrnn
from nnrnn import Recurrent
from tests.recurrent.common import (
    INPUT,
    assert_same,
    cell_of,
    every_cell,
    leaf,
    normal,
    on_both_engines,
    outcome,
    parts_of,
    random_state,
)


def read_only(array):
    array = array.copy()
    array.setflags(write=False)
    return array


FORMS = {
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "backwards": lambda a: a[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "uint8": lambda a: a.astype(np.uint8),
    "float16": lambda a: a.astype(np.float16),
    "objects": lambda a: a.astype(object),
    "list": np.ndarray.tolist,
    "tuple of rows": tuple,
    "tensor": nnrnn.Tensor,
}


@pytest.fixture
def lstm():
    return nnrnn.LSTM(INPUT, 3, 2, bidirectional=True).astype(np.float64)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_arrays_in_any_form_give_the_same_result(engine, form):
    layer = engine(Recurrent(cell_of("lstm")))
    x, h, lengths = np.arange(12.0).reshape(2, 3, 2) % 5, np.eye(2, 4), np.array([3, 2])
    reset = np.eye(2, 3, 1)
    got, expected = (
        outcome(layer(f(x), (f(h), f(h)), lengths=f(lengths), reset=f(reset)), layer.parameters())
        for f in (form, np.asarray)
    )
    assert_same(got, expected, 1e-13)


def test_pandas_objects_give_the_same_result(lstm):
    pd = pytest.importorskip("pandas")
    x, mask = normal(2, 3, INPUT), np.array([[1, 1, 1], [1, 1, 0]], bool)
    frames, expected = [pd.DataFrame(row) for row in x], parts_of(lstm(x, mask=mask))
    assert_same(parts_of(lstm(frames, mask=pd.DataFrame(mask))), expected)
    assert_same(parts_of(lstm(frames, lengths=pd.Series([3, 2], index=[7, 0]))), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones(3)}, r"must be \(batch, time, features\)"),
        ({"x": np.ones((2, 3))}, r"x\[\.\.\., None\]"),
        ({"x": np.ones((2, 3, 5))}, r"2 features, but has shape \(2, 3, 5\)"),
        ({"x": [np.ones((3, 2)), np.ones((2, 2))]}, "Pad sequences"),
        ({"lengths": [3, 3, 3]}, "batch-first"),
        ({"lengths": [3, 4]}, "from 0 to 3.*got 4"),
        ({"lengths": [3, -1]}, "got -1"),
        ({"lengths": [3, 1.5]}, "got 1.5"),
        ({"lengths": [3, 3], "mask": np.ones((2, 3))}, "not both"),
        ({"mask": np.ones((3, 2))}, r"mask must be \(batch, time\) = \(2, 3\)"),
        ({"reset": np.full((2, 3), 2)}, "reset must hold booleans"),
        ({"truncate": 0}, "truncate must be at least 1"),
    ],
)
def test_a_bad_sequence_argument_is_named(lstm, arguments, message):
    with pytest.raises(ValueError, match=message):
        lstm(**{"x": np.ones((2, 3, INPUT))} | arguments)


def test_a_state_mirrors_its_layer_and_is_never_changed(engine, lstm):
    start = random_state(lstm, 2)
    entries, before = start[:], copy.deepcopy(parts_of(start))
    y, state = engine(lstm)(leaf(normal(2, 3, INPUT)), start)
    y.sum().backward()
    assert isinstance(state, list) and len(state) == 2
    assert_array_equal(state[1].forward.h.data, y.data[:, -1, :3])
    assert_array_equal(state[1].reverse.h.data, y.data[:, 0, 3:])
    assert state[0].forward.c is state[0][0][1]
    assert all(a is b for a, b in zip(start[:], entries, strict=True))
    assert_same(parts_of(start), before, 0)


def test_a_part_of_a_state_is_read_by_any_name_and_never_assigned():
    state = nnrnn.State(["h", "count"], [1, 2])
    assert (state.count, repr(state)) == (2, "State(h=1, count=2)")
    with pytest.raises(AttributeError, match="cannot be changed"):
        state.h = 3
    with pytest.raises(AttributeError, match="but not 'c'"):
        _ = state.c


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_layer_carries_on_from_a_copied_state(engine, lstm, clone):
    x = leaf(normal(2, 3, INPUT))
    state = engine(lstm)(x)[1]
    same, same_state = clone((lstm, state))
    assert same.compiled == lstm.compiled and not same_state[1].reverse.c.requires_grad
    expected = outcome(lstm(x, nnrnn.detach(state)), lstm.parameters())
    assert_same(outcome(same(x, same_state), same.parameters()), expected, 0)


def test_none_stands_for_zeros_at_any_depth_of_a_state(lstm):
    x, state = normal(2, 3, INPUT), [None, (None, (None, np.zeros((2, 3))))]
    assert_same(parts_of(lstm(x, state)), parts_of(lstm(x)), 0)


@pytest.mark.parametrize(
    ("layer", "state", "message"),
    [
        (nnrnn.LSTM(2, 3, 2), (np.zeros((2, 2, 3)),) * 2, r"tuple \(h, c,\), but got a bare array"),
        (nnrnn.LSTM(2, 3), (np.zeros((1, 2, 3)),) * 2, "a list of 1.*got 2 entries"),
        (nnrnn.GRU(2, 3), np.zeros((1, 2, 3)), "got a bare array"),
        (Recurrent(nnrnn.LSTMCell(2, 3)), nnrnn.GRUCell(2, 3).init_hidden(2), "has the parts"),
    ],
    ids=["two layers", "one layer", "gru", "another cell"],
)
def test_a_state_in_another_layout_is_an_error(layer, state, message):
    with pytest.raises(ValueError, match=message):
        layer(np.ones((2, 4, 2)), state)


@every_cell
def test_a_learnt_initial_state_gets_the_gradient_of_all_rows(kind, engine):
    layer = engine(Recurrent(cell_of(kind), learn_initial_state=True))
    x, learnt = leaf(normal(3, 4, INPUT)), list(layer.initial_state.values())
    assert not any(p.data.any() for p in learnt)
    for parameter in learnt:
        parameter.data += normal(parameter.size)
    given = [np.stack([p] * 3) for p in learnt]
    expected = outcome(layer(x, given, lengths=[4, 0, 2]), learnt)
    assert_same(outcome(layer(x, lengths=[4, 0, 2]), learnt), expected)
    assert "initial_state.h" in layer.state_dict() and expected[-1].all()


@on_both_engines(["lstm", "min_gru"], quick=())
def test_freezing_a_weight_leaves_the_other_gradients_as_they_were(kind, engine):
    layer, x = engine(Recurrent(cell_of(kind))), leaf(normal(2, 3, INPUT))
    cell = layer.cell
    expected = outcome(layer(x), x, cell.weight_ih)
    cell.bias.grad, cell.bias.requires_grad = None, False
    assert_same(outcome(layer(x), x, cell.weight_ih), expected)
    assert_same(outcome(layer.freeze()(x), x), expected[:-1])
    assert cell.bias.grad is None and not layer(x.data)[0].requires_grad


def test_weights_tied_inside_a_cell_get_both_gradients(engine):
    tied, x = cell_of("lstm", 4), leaf(normal(2, 3, 4))
    tied.weight_ih = tied.weight_hh
    loose = cell_of("lstm", 4)
    loose.load_state_dict(tied.state_dict())
    *_, from_input, from_state = outcome(Recurrent(loose)(x), loose.weight_ih, loose.weight_hh)
    assert_same(outcome(engine(Recurrent(tied))(x), tied.weight_hh)[-1:], [from_input + from_state])


def test_recomputing_holds_a_fraction_of_the_memory():
    cell, x, peaks = nnrnn.LSTMCell(1, 32), np.ones((16, 200, 1), np.float32), []
    for layer in (Recurrent(cell), Recurrent(cell, recompute=10)):
        tracemalloc.start()
        try:
            layer(x)[1].h.sum().backward()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < peaks[0] / 4


def test_flags_may_have_a_last_axis_of_one():
    layer, x, mask = nnrnn.GRU(2, 3), np.ones((2, 3, 2)), np.array([[1, 0, 1], [1, 1, 0]])
    np.testing.assert_array_equal(
        layer(x, mask=mask[..., None])[0].data, layer(x, mask=mask)[0].data
    )
    with pytest.raises(ValueError, match="mask must be"):
        layer(x, mask=np.ones(x.shape))


def test_the_grus_recurrent_bias_starts_as_small_as_its_weights():
    assert 0 < abs(nnrnn.GRUCell(2, 100).bias_n.data).max() <= 0.1
