from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import special

import nnrnn
from nnrnn import Saved
from nnrnn.recurrent.layer import Steps
from nnrnn.testing import check_cell, check_layer, gradcheck, strategies

X = np.random.default_rng(0).normal(size=(3, 5, 3))
cell_report = partial(check_cell, compiled=False, raise_exception=False)


def broken(layer, x=X):
    return [found.name for found in check_layer(layer, x, raise_exception=False).findings]


@pytest.mark.slow
def test_a_right_cell_passes_every_part_and_is_left_unchanged():
    cell = nnrnn.LSTMCell(3, 4)
    assert check_cell(cell).right == [
        "the rules of step",
        "gradients",
        "step_backward equals the tape",
        "compiled equals NumPy",
    ]
    assert (cell.dtype, cell.compiled) == (np.float32, False)


@pytest.mark.slow
def test_a_wrong_gate_is_named():
    class Forgets(nnrnn.LSTMCell):
        def step_backward(self, s, dstate):
            dx, dstate, dweights = super().step_backward(s, dstate)
            return dx, dstate, dweights | {"bias": dweights["bias"] * np.repeat([1, 2, 1, 1], 4)}

    bias, tape = cell_report(Forgets).findings
    assert (bias.name, bias.gates, bias.ratio) == ("bias", ["f"], pytest.approx(2))
    assert "equals the tape" in tape.name


@pytest.mark.slow
def test_a_gate_is_named_though_its_error_spreads_to_all_others():
    class Forgets(nnrnn.LSTMCell):
        def step_backward(self, s, dstate):
            return super().step_backward(Saved(**vars(s) | {"c_prev": 2 * s.c_prev}), dstate)

    report = cell_report(Forgets)
    assert [found.gates for found in report.findings if found.gates] == [["f"]] * 3
    assert str(report).splitlines()[1].startswith("  wrong gates: f of weight_ih")
    assert "at 1 step, no error shows yet in state.c" in report.notes


@pytest.mark.slow
def test_a_cell_without_its_carry_is_wrong_from_two_steps():
    class NoCarry(nnrnn.LSTMCell):
        def step_backward(self, s, dstate):
            dx, (dh, dc), dweights = super().step_backward(s, dstate)
            return dx, (dh, 0 * dc), dweights

    found = {found.name: found for found in cell_report(NoCarry).findings}
    assert (found["x"].shortest, found["state.c"].ratio) == (2, 0)


class Small(nnrnn.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, {"h": input_size})
        self.rate = nnrnn.Parameter(np.full(input_size, 0.5))


def cell_with(step, **members):
    return type("Custom", (Small,), {"step": lambda *a: ((step(*a),), Saved()), **members})


def test_a_broken_rule_or_a_crash_in_step_is_a_failure():
    assert "rows are independent" in str(cell_report(cell_with(lambda _, x, s: x - x.mean(0))))
    assert "AttributeError" in str(cell_report(cell_with(lambda self, x, s: self.typo)))


@pytest.mark.slow
def test_a_backward_that_is_right_only_in_training_fails():
    cell = cell_with(
        lambda self, x, s: (x + s[0]) * (1 if self.training else 0.5),
        step_backward=lambda self, s, d: (d[0], d, {}),
    )
    report = cell_report(cell)
    assert report.verdict == "fail"
    assert "gradients" in report.right


@pytest.mark.slow
def test_a_branch_that_only_large_values_reach_is_checked():
    class Clipped(Small):
        floor = -4

        def step(self, x, state):
            total = x + state[0] / 2
            return (np.clip(total, -4, 4),), Saved(total=total)

        def step_backward(self, s, d):
            dx = d[0] * (s.total < 4) * (s.total > self.floor)
            return dx, (dx / 2,), {}

    assert cell_report(Clipped)
    Clipped.floor = -np.inf
    assert "not within 6" in str(cell_report(Clipped).notes)


def test_a_gradient_that_is_nan_from_the_initial_state_fails():
    def step(self, x, state):
        return np.tanh(x + np.sqrt(((self.rate * state[0]) ** 2).sum(axis=1, keepdims=True)))

    report = cell_report(cell_with(step))
    assert "gradients" in report.right
    assert "initial state, the gradient of rate is NaN" in report.findings[0].message


def test_a_cell_that_needs_positive_numbers_passes():
    assert cell_report(cell_with(lambda self, x, s: np.sqrt(x + self.rate * s[0])))


def test_what_the_tape_and_the_compiler_cannot_run_is_a_note_unless_it_is_compiled():
    class Bessel(Small):
        def step(self, x, state):
            return (special.j0(x) + state[0],), Saved(x=x)

        def step_backward(self, s, d):
            return -d[0] * special.j1(s.x), d, {}

    report = check_cell(Bessel)
    assert sum("could not be tried" in note for note in report.notes) == 2
    assert check_cell(Bessel(3, 3).compile(), raise_exception=False).verdict == "fail"


def test_engines_that_disagree_fail():
    def step_backward(self, s, d):
        return d[0], d, {}

    def linear(self, x, state):
        return (x + state[0]) * (1.0 if isinstance(x, np.ndarray | nnrnn.Tensor) else 1.001)

    report = check_cell(cell_with(linear, step_backward=step_backward), raise_exception=False)
    assert [found.name for found in report.findings] == ['rule "compiled equals NumPy"']


class FlipsPadding(nnrnn.Reverse):
    def run(self, x, state, steps):
        y, state = steps.call(self.layer, np.flip(x, 1), state)
        return np.flip(y, 1), state


class FlipsResets(nnrnn.Reverse):
    def run(self, x, state, steps):
        flags = (None if flag is None else flag[:, ::-1] for flag in (steps.mask, steps.reset))
        y, state = Steps(*flags).call(self.layer, np.flip(x, 1), state)
        return np.flip(y, 1), state


@pytest.mark.parametrize(
    ("wrong", "rule"), [(FlipsPadding, "padding is inert"), (FlipsResets, "a reset equals a split")]
)
@pytest.mark.slow
def test_a_wrong_reverse_layer_has_right_gradients_but_breaks_a_rule(wrong, rule):
    layer = wrong(nnrnn.GRUCell(3, 2))
    assert gradcheck(layer, X, lengths=[5, 2, 3], reset=np.eye(3, 5, 1))
    assert f'rule "{rule}"' in broken(layer)


@pytest.mark.slow
def test_other_faults_break_just_their_own_rules():
    class Multiplies(nnrnn.Recurrent):
        def run(self, x, state, steps):
            y, state = super().run(x, state, steps)
            return y + 0 * x[..., :2], state

    class Stateless(nnrnn.Recurrent):
        def run(self, x, state, steps):
            return super().run(x, None, steps)

    cell = nnrnn.GRUCell(3, 2)
    assert 'rule "NaN padding is inert"' in broken(Multiplies(cell))
    assert 'rule "padding is inert"' not in broken(Multiplies(cell))
    assert 'rule "chunks equal the whole"' in broken(Stateless(cell))
    assert "each row alone" in broken(nnrnn.Stack(cell, lambda y: y - y.mean(axis=0)))[0]


@pytest.mark.parametrize(
    ("spoil", "words"), [(lambda y: y * (1 + 1e-7), "but should be"), (lambda y: y[:, 1:], "shape")]
)
@pytest.mark.slow
def test_a_slight_difference_or_another_shape_breaks_a_rule(spoil, words):
    class Spoils(nnrnn.Recurrent):
        def forward(self, x, state=None, **how):
            y, state = super().forward(x, state, **how)
            return spoil(y) if "lengths" in how else y, state

    found = check_layer(Spoils(nnrnn.GRUCell(3, 2)), X, raise_exception=False).findings[0]
    assert found.name == 'rule "padding is inert"'
    assert words in found.message


@pytest.mark.slow
def test_a_layer_that_drops_resets_only_beside_padding_fails():
    class Drops(nnrnn.Recurrent):
        def forward(self, x, state=None, *, mask=None, reset=None, **how):
            reset = reset if mask is None or mask.all() else None
            return super().forward(x, state, mask=mask, reset=reset, **how)

    assert broken(Drops(nnrnn.GRUCell(3, 2))) == ['rule "a reset beside padding equals a split"']


@pytest.mark.slow
def test_a_right_layer_passes_and_keeps_its_mode(engine):
    layer = engine(nnrnn.LSTM(3, 2, 2, dropout=0.5, bidirectional=True, learn_initial_state=True))
    assert "both directions" in check_layer(layer, X).notes[0]
    assert all(module.training for _, module in layer.named_modules())
    assert layer.dtype == np.float32


@pytest.mark.slow
def test_a_plain_module_is_held_to_the_rules_for_the_keywords_that_it_takes():
    class Wrapper(nnrnn.Module):
        def __init__(self, forgetful):
            self.inner, self.forgetful = nnrnn.GRU(3, 2), forgetful

        def forward(self, x, state=None, lengths=None):
            return self.inner(x, state, lengths=None if self.forgetful else lengths)

    report = check_layer(Wrapper(False), X)
    assert "padding is inert" in report.right
    assert "it does not take reset, so that was not tried" in report.notes
    assert 'rule "padding is inert"' in broken(Wrapper(True))


class Memory(nnrnn.Cell):
    """A matrix for a state, read with each row's own keys."""

    def __init__(self):
        super().__init__(3, {"h": 3, "memory": (3, 3)})
        self.rate = nnrnn.Parameter(np.full(3, 0.5))

    def step(self, x, state, keys):
        memory = self.rate * state.memory + x[:, :, None] * state.h[:, None]
        h = np.tanh(x + (keys @ memory).sum(axis=1))
        return (h, memory), Saved(size=(memory * memory).sum(axis=1))


@pytest.mark.slow
def test_a_context_shaped_states_and_several_outputs_are_checked(engine):
    class Forgets(nnrnn.Recurrent):
        def run(self, x, state, steps):
            steps.context = {"keys": steps.context["keys"][[0] * len(x)]}
            return super().run(x, state, steps)

    class Detaches(Memory):
        def step(self, x, state, keys):
            return super().step(x, state, nnrnn.detach(keys))

    context = {"keys": X[:2, :4]}
    layer = engine(nnrnn.Recurrent(Memory(), outputs=("h", "memory", "size")))
    assert check_cell(Memory(), context=context, compiled=layer.compiled)
    assert len(check_layer(layer, X[:2], context=context).right) == 8
    assert "context.keys" in gradcheck(layer, X[:2], context=context).right
    assert [f.name for f in cell_report(Detaches(), context=context).findings] == ["context.keys"]
    report = check_layer(Forgets(Memory()), X[:2], context=context, raise_exception=False)
    assert "each row alone" in report.findings[0].name
    assert "keys" in str(cell_report(Memory()))


@pytest.mark.slow
def test_a_cell_with_complex_parameters_passes():
    class Rotates(nnrnn.Cell):
        def __init__(self, input_size, hidden_size):
            super().__init__(input_size, {"h": input_size})
            self.pole = nnrnn.Parameter(0.8 * np.exp(1j * np.arange(input_size)))

        def step(self, x, state):
            return (self.pole * state.h + x,), Saved()

    assert cell_report(Rotates)
    assert check_layer(Rotates(3, 3), X)


@pytest.mark.slow
def test_residual_blocks_and_convolutions_pass_and_time_may_be_first():
    layer = nnrnn.Residual(
        nnrnn.Stack(nnrnn.CausalConv1d(3, 3), nnrnn.GRUCell(3, 3)), nnrnn.RMSNorm(3)
    )
    assert gradcheck(layer, X, lengths=[5, 2, 0])
    assert check_layer(layer, X.swapaxes(0, 1), time_axis=0) == check_layer(layer, X)


@pytest.mark.slow
def test_cells_tokens_and_tiny_inputs_are_accepted():
    assert "chunks equal the whole" in check_layer(nnrnn.GRUCell(3, 2), X[:1, :1]).right
    body = nnrnn.Stack(nnrnn.Embedding(3, 3), nnrnn.Reverse(nnrnn.GRUCell(3, 2)))
    assert "chunks equal the whole" in check_layer(body, X[:2].argmax(-1)).right


@pytest.mark.slow
def test_an_input_that_is_not_finite_is_inconclusive():
    assert check_layer(nnrnn.GRU(3, 2), X * np.nan, raise_exception=False).cause == "not finite"


def test_a_chaotic_layer_is_inconclusive():
    cell = cell_with(lambda self, x, s: np.sin(1e4 * s[0] + x))(3, 3)
    assert check_layer(cell, X, raise_exception=False).cause == "chaos"


def test_the_wrong_kind_of_argument_is_an_error():
    with pytest.raises(TypeError, match="check_layer"):
        check_cell(nnrnn.GRU(3, 2))
    with pytest.raises(TypeError, match=r"model\.body"):
        check_layer(nnrnn.Network(nnrnn.GRU(3, 2)), X)
    with pytest.raises(ValueError, match="not empty"):
        check_layer(nnrnn.GRU(3, 2), X[:0])


@settings(max_examples=10)
@given(batch=strategies.ragged_batches(features=3), data=st.data())
@pytest.mark.slow
def test_gradients_are_right_for_any_lengths_masks_and_resets(batch, data):
    x, lengths = batch
    assert (np.isnan(x).all(axis=2) == (np.arange(x.shape[1]) >= lengths[:, None])).all()
    mask = data.draw(strategies.masks(*x.shape[:2])) & ~np.isnan(x[..., 0])
    reset = data.draw(strategies.resets(*x.shape[:2]))
    gradcheck(nnrnn.GRU(3, 2, bidirectional=True), x, mask=mask, reset=reset)
