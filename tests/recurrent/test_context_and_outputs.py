"""Cells with a context, several outputs, shaped and complex states, and a start of their own."""

import numpy as np
import pytest

import nnrnn
from nnrnn import Cell, CellRuleError, Parameter, Recurrent, Saved
from tests.recurrent.common import assert_same, leaf, normal, outcome


class Memory(Cell):
    """A matrix memory that reads a context, and starts from a value of its own."""

    def __init__(self):
        super().__init__(2, {"h": 2, "memory": (2, 2)})
        self.rest = Parameter([-0.5, 0.25], dtype=np.float64)

    def init_hidden(self, batch_size, device=None):
        return np.broadcast_to(self.rest, (batch_size, 2)), np.ones((batch_size, 2, 2), int)

    def step(self, x, state, keys):
        share = nnrnn.softmax((keys @ state.h[..., None])[..., 0])
        read = (share[:, None] @ keys)[:, 0]
        memory = state.memory / 2 + x[:, :, None] * read[:, None]
        return (np.tanh(memory.sum(axis=-1)), memory), Saved(share=share)


def by_steps(cell, x, keys, reset):
    rows = []
    for row in range(len(x)):
        state, steps = None, []
        for t in range(x.shape[1]):
            state = None if reset[row, t] else state
            state = cell(x[row : row + 1, t], state, keys=keys[row : row + 1])
            steps.append(state)
        rows.append([np.stack(parts, 1) for parts in zip(*steps, strict=True)])
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


@pytest.mark.parametrize("wrap", [lambda cell: cell, lambda cell: nnrnn.Zoneout(cell, 0.3).eval()])
def test_a_layer_equals_its_cell_stepped_by_hand_from_init_hidden(engine, wrap):
    cell, x, keys = wrap(Memory()), leaf(normal(3, 5, 2)), leaf(normal(3, 4, 2, seed=1))
    reset, leaves = normal(3, 5, seed=2) > 0.5, (x, keys, cell.parameters())
    expected = outcome(by_steps(cell, x, keys, reset), leaves)
    y, _ = engine(Recurrent(cell, outputs=("h", "memory")))(x, context={"keys": keys}, reset=reset)
    assert_same(outcome(y, leaves), expected)
    assert expected[-1].all()


def test_a_learnt_initial_state_begins_as_init_hidden_and_is_where_a_reset_goes(engine):
    layer, x = engine(Recurrent(Memory(), learn_initial_state=True)), normal(2, 4, 2)
    assert layer.initial_state["h"].data.tolist() == [-0.5, 0.25]
    context, reset = {"keys": normal(2, 3, 2)}, np.array([[False, False, True, False]] * 2)
    learnt = list(layer.initial_state.values())
    given = normal(2, 2), None
    after_reset = outcome(layer(x, given, context=context, reset=reset)[0][:, 2:], learnt)
    assert_same(after_reset, outcome(layer(x[:, 2:], context=context)[0], learnt))


def test_record_shows_shaped_states_and_counts_the_paths_through_other_outputs():
    layer, keys = Recurrent(Memory(), outputs=("share",)), normal(3, 4, 2)
    with nnrnn.record(layer) as traces:
        (share,), state = layer(normal(3, 5, 2), context={"keys": keys}, lengths=[5, 5, 2])
        (share * share).sum().backward()
    trace = traces[""]
    assert_same([trace["share"], trace["memory"][:2, -1]], [share, state.memory[:2]])
    assert trace.grad["memory"].shape == (3, 5, 2, 2)
    assert trace.grad_norm("memory")[0, :-1].all() and not trace.grad_norm("memory")[0, -1]


def test_a_saved_value_is_an_output_with_a_gradient_beside_a_hand_written_backward(engine):
    cell, x = nnrnn.LSTMCell(2, 3).astype(np.float64), leaf(normal(2, 4, 2))
    outcomes = []
    for _ in ("by hand", "from the tape"):
        layer = engine(Recurrent(cell, outputs=("f", "c", "h", "c")))
        outcomes.append(outcome(layer(x, lengths=[4, 2]), x, cell.parameters()))
        cell.step_backward = None
    assert_same(*outcomes)


class Rotating(Cell):
    def __init__(self):
        super().__init__(2, {"y": 2, "z": 2})
        self.factor = Parameter([0.5 + 0.5j, 0.9j], dtype=np.complex128)

    def step(self, x, state):
        z = self.factor * state.z + x
        return (z.real, z), Saved()


def test_a_state_becomes_complex_where_the_step_makes_it_so(engine):
    cell, x = Rotating(), leaf(normal(2, 4, 2))
    state, outputs = None, []
    for t in range(4):
        state = cell(x[:, t], state)
        outputs.append(state.y.real)
    expected = outcome(np.stack(outputs, 1), x, cell.parameters())
    y, last = engine(Recurrent(cell))(x)
    assert last.z.dtype == np.complex128
    assert_same(outcome(y, x, cell.parameters()), expected)


class Biased(Cell):
    def __init__(self, gives):
        super().__init__(2, {"h": 2})
        self.gives = gives

    def step(self, x, state, bias):
        return (state.h + x + bias,), Saved()

    def step_backward(self, saved, dstate):
        return dstate.h, dstate, {"bias": dstate.h} if self.gives else {}


def test_a_hand_written_backward_gives_the_context_its_gradient_or_is_refused(engine):
    bias = leaf(np.zeros((3, 2)))
    engine(Recurrent(Biased(True)))(normal(3, 4, 2), context={"bias": bias})[1].h.sum().backward()
    assert (bias.grad == 4).all()
    with pytest.raises(CellRuleError, match="no gradient for the context's 'bias'"):
        engine(Recurrent(Biased(False)))(normal(3, 4, 2), context={"bias": bias})


def test_wrong_outputs_and_contexts_are_named():
    x = normal(3, 4, 2)
    with pytest.raises(TypeError, match="tuple of names"):
        Recurrent(Memory(), outputs="h")
    with pytest.raises(CellRuleError, match=r"no output 'c'.*'memory', 'share'"):
        Recurrent(Memory(), outputs=("c",))(x, context={"keys": x})
    with pytest.raises(
        ValueError, match=r"context\['keys'\] must be \(batch, ...\) for a batch of 3"
    ):
        Recurrent(Memory())(x, context={"keys": x[:2]})


def test_a_tied_layer_is_recorded_in_the_direction_in_which_it_was_called():
    class Tied(nnrnn.Module):
        def __init__(self):
            self.there = Recurrent(nnrnn.GRUCell(2, 3))
            self.back = nnrnn.Reverse(self.there)

        def forward(self, x):
            return self.back(x)[0], self.there(x)[0]

    model = Tied()
    with nnrnn.record(model) as traces:
        back, there = model(normal(2, 4, 2))
    assert traces["back.layer"].reverse and not traces["there"].reverse
    assert_same([traces["back.layer"]["h"], traces["there"]["h"]], [back, there])


def test_a_counter_on_the_cell_is_a_broken_rule(engine):
    class Counting(nnrnn.RNNCell):
        t = 0

        def step(self, x, state):
            self.t += 1
            return super().step(x, state)

    with pytest.raises(CellRuleError, match=r"assigns to self\.t"):
        engine(Recurrent(Counting(2, 3)))(normal(2, 4, 2))


@pytest.mark.parametrize("stored", [lambda part: part.forward, lambda part: lambda x: part(x)])
def test_a_part_that_is_read_indirectly_gets_its_gradient_or_an_error_once_unfrozen(engine, stored):
    class Indirect(Cell):
        def __init__(self):
            super().__init__(2, {"h": 2})
            self.part = nnrnn.Linear(2, 2)
            self.apply = stored(self.part)

        def step(self, x, state):
            return (self.apply(x + state.h),), Saved()

    layer, x = engine(Recurrent(Indirect())).freeze(), leaf(normal(2, 3, 2))
    layer(x)[0].sum().backward()
    layer.freeze(False)
    if hasattr(layer.cell.apply, "__self__"):
        layer(x)[0].sum().backward()
        assert layer.cell.part.weight.grad.all()
    else:
        with pytest.raises(CellRuleError, match="from outside, which needs a gradient"):
            layer(x)


def scanned(x):
    return nnrnn.scan(lambda x, h: (h + x, h + x), x, np.zeros((3, 2)))[0]


def stepped(x, cell=nnrnn.RNNCell(2, 2)):  # noqa: B008
    states = [cell(x[:, 0])]
    for t in range(1, x.shape[1]):
        states.append(cell(x[:, t], states[-1]))
    return np.stack([state.h for state in states], axis=1)


@pytest.mark.parametrize("function", [scanned, stepped])
def test_a_loop_over_time_cannot_pass_for_a_per_step_part_of_a_stack(function):
    with pytest.raises(TypeError, match=r"nnrnn\.Layer"):
        nnrnn.Stack(function)(normal(3, 4, 2), lengths=[4, 2, 1])


def test_a_global_that_changes_before_a_recomputed_backward_pass_is_an_error():
    gains = [2.0]

    class Scaled(nnrnn.RNNCell):
        def step(self, x, state):
            return super().step(x * gains[0], state)

    y, _ = Recurrent(Scaled(2, 3), recompute=2)(normal(2, 6, 2))
    gains[0] = 3.0
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        y.sum().backward()
