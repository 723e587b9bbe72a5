import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Linear, Network, Tensor, plot, record
from nnrnn.training.fitting.run import History

X = np.random.default_rng(0).standard_normal((3, 6, 2))


@pytest.fixture
def ax():
    return Figure().subplots()


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="svg")


def recorded(layer, x=X, **arguments):
    with record(layer) as traces:
        layer.final(layer(x, **arguments)[1]).sum().backward()
    return traces


def only(traces):
    (trace,) = traces.values()
    return trace


@pytest.mark.slow
def test_importing_the_module_does_not_import_matplotlib():
    code = "import sys, nnrnn.plot; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot.training_curves(History([1.0]))


def test_without_axes_each_plot_makes_a_figure():
    matplotlib.use("agg")
    from matplotlib import pyplot

    layer = nnrnn.LSTM(2, 3)
    traces = recorded(layer)
    panels = plot.gates(only(traces))
    made = [plot.gradient_flow(traces), plot.influence(layer, X[0]), panels[0]]
    pyplot.close("all")
    assert len({ax.figure for ax in made}) == 3
    assert [ax.images[0].colorbar.ax.get_ylabel() for ax in panels] == [*"hcifgo", "tanh_c"]


def test_gradient_flow_averages_over_the_rows_that_took_each_step(ax):
    traces = recorded(nnrnn.LSTM(2, 3, bidirectional=True), lengths=[5, 2, 2])
    assert plot.gradient_flow(traces, "c", ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(traces)
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "norm of dc")
    for line, trace in zip(ax.lines, traces.values(), strict=True):
        norms = trace.grad_norm("c")
        assert_allclose(line.get_ydata(), [*norms[:, :2].mean(axis=0), *norms[0, 2:5], np.nan])


def test_steps_without_gradient_stay_in_view(ax):
    plot.gradient_flow(only(recorded(nnrnn.GRU(2, 3), truncate=2)), ax=ax)
    assert np.isnan(ax.lines[0].get_ydata()).tolist() == [True] * 4 + [False] * 2
    assert ax.get_xlim()[0] <= 0


def test_plots_of_nothing_draw_without_warnings():
    layer = nnrnn.GRU(2, 3)
    trace = only(recorded(layer, lengths=[0, 0, 0]))
    axes = Figure().subplots(4)
    plot.gradient_flow(trace, ax=axes[0])
    plot.gates(trace, "h", axes=axes[1])
    plot.influence(layer, X[0], mask=np.zeros(6), ax=axes[2])
    render(plot.training_curves(History(), ax=axes[3]))
    assert axes[2].images[0].get_array().mask.all()


def test_labels_stay_text(ax):
    trace = only(recorded(nnrnn.RNN(2, 3)))
    plot.gradient_flow({r"$\oops$": trace, "_private": trace}, ax=ax)
    render(ax)
    assert len(ax.get_legend().get_texts()) == 2


def test_gates_show_one_row_with_masked_steps_blank_and_a_scale_to_suit():
    trace = only(recorded(nnrnn.LSTM(2, 3), lengths=[6, 4, 6]))
    forget, candidate = plot.gates(trace, ["f", "g"], row=1, axes=Figure().subplots(2))
    image = forget.images[0].get_array()
    assert_array_equal(image[:, :4], trace["f"][1, :4].T)
    assert image.mask[:, 4:].all()
    assert (forget.images[0].get_clim(), candidate.images[0].get_clim()) == ((0, 1), (-1, 1))


def test_training_curves_put_the_metric_on_its_own_scale(ax):
    plot.training_curves(History([1.0, 0.01], [2.0, 0.5], [0.3, 0.9]), ax=ax)
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[1, 1.0], [2, 0.01]],
        [[1, 2.0], [2, 0.5]],
    ]
    twin = ax.figure.axes[1]
    assert list(twin.lines[0].get_ydata()) == [0.3, 0.9]
    assert (ax.get_yscale(), twin.get_yscale()) == ("log", "linear")


def test_negative_losses_get_a_linear_scale(ax):
    assert plot.training_curves(History([5.0, -1.0]), ax=ax).get_yscale() == "linear"


@pytest.mark.parametrize("readout", ["every_step", "final"])
def test_influence_is_the_norm_of_the_jacobian(readout):
    body = nnrnn.GRU(2, 3, 2, dropout=0.5, bidirectional=True)
    model = Network(body, Linear(6, 50), readout).astype(np.float64)  # 300 outputs: two passes
    norms = plot.influence_matrix(model, X[0])
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())

    nudges = 1e-6 * np.eye(12).reshape(12, 6, 2)
    jacobian = (model.eval()(X[0] + nudges) - model(X[0] - nudges)).data / 2e-6
    expected = np.sqrt((jacobian.reshape(6, 2, -1, 50) ** 2).sum(axis=(1, 3))).T
    assert_allclose(norms, expected, rtol=1e-6)


def test_influence_shows_direction_resets_and_truncation(ax):
    layer, lower = nnrnn.GRU(2, 3), np.tri(6, dtype=bool)
    blocks = lower & np.kron(np.eye(2, dtype=bool), np.ones((3, 3), bool))
    assert_array_equal(plot.influence_matrix(nnrnn.Reverse(layer), X[0]) > 0, lower.T)
    assert_array_equal(plot.influence_matrix(layer, X[0], reset=np.arange(6) == 3) > 0, blocks)
    plot.influence(layer, X[0], truncate=3, ax=ax)
    assert_array_equal(~ax.images[0].get_array().mask, blocks)


def test_the_influence_of_a_token_is_that_of_its_vector():
    embedding, layer, ids = nnrnn.Embedding(5, 2), nnrnn.GRU(2, 3), [4, 0, 4]
    expected = plot.influence_matrix(layer, embedding(ids))
    assert_allclose(plot.influence_matrix(nnrnn.Stack(embedding, layer), ids), expected)
    frozen = nnrnn.Stack(embedding.freeze(), layer)
    assert_allclose(plot.influence_matrix(frozen, ids, mask=None), expected)
    assert not embedding.weight.requires_grad


class Spinning(nnrnn.Cell):
    """Its state has a matrix, a scalar and a complex part, and its step takes a context."""

    def __init__(self):
        super().__init__(2, {"h": 2, "matrix": (2, 2), "total": ()})
        self.pole = nnrnn.Parameter([0.5j, 0.3])

    def step(self, x, state, gain):
        h, matrix, total = state
        new = h * self.pole + gain * x, matrix + x[:, None], total + x[:, 0]
        return new, nnrnn.Saved()


def test_gates_flatten_shaped_states_and_show_the_magnitude_of_complex_ones():
    layer = nnrnn.Recurrent(Spinning())
    with record(layer) as traces:
        layer(X, context={"gain": np.ones((3, 1))})
    trace = only(traces)
    panels = plot.gates(trace, axes=Figure().subplots(3))
    assert panels[0].images[0].colorbar.ax.get_ylabel() == "|h|"
    for panel, name in zip(panels, trace, strict=True):
        assert_allclose(abs(panel.images[0].get_array()), abs(trace[name][0]).reshape(6, -1).T)


def test_influence_takes_the_context_of_one_sequence():
    class Amplifier(nnrnn.Cell):
        def step(self, x, state, gain):
            return (gain * x,), nnrnn.Saved()

    layer = nnrnn.Recurrent(Amplifier(1, {"h": 1}))
    assert_allclose(
        plot.influence_matrix(layer, X[0, :, :1], context={"gain": [3.0]}), 3 * np.eye(6)
    )


def test_influence_refuses_a_model_with_several_outputs():
    model = Network(nnrnn.GRU(2, 3), lambda h: (h, 2 * h))
    with pytest.raises(TypeError, match="one output"):
        plot.influence_matrix(model, X[0])


def test_what_record_yields_can_be_plotted_as_it_is(ax):
    one, two = recorded(nnrnn.GRU(2, 3)), recorded(nnrnn.GRU(2, 3, 2))
    plot.gradient_flow({"one": one, "two": two}, ax=ax)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["one", "two: layers.0", "two: layers.1"]
    (panel,) = plot.gates(one, "z", axes=Figure().subplots())
    assert_array_equal(panel.images[0].get_array(), only(one)["z"][0].T)


@pytest.mark.parametrize("readout", ["every_step", "final"])
def test_overview_takes_ragged_data_and_leaves_the_model_alone(readout):
    model = Network(nnrnn.GRU(2, 3), Linear(3, 1), readout)
    x = [X[0, :2], X[1], X[2, :4]]
    y = [one[:, :1] for one in x] if readout == "every_step" else np.ones((3, 1))
    figure = plot.overview(model, History([1.0]), x, y, loss=nnrnn.mse_loss)
    assert {"epoch", "time step", "input step"} <= {ax.get_xlabel() for ax in figure.axes}
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_graphviz_shows_every_value_gradient_and_edge():
    x = Tensor(3.0, requires_grad=True)
    w = Tensor([3.0, 4.0], requires_grad=True)
    loss = (x * x * w).sum()
    text = plot.graphviz(loss, x=x, w=w)
    assert r'"x\nvalue 3\ngradient 42"' in text
    assert r'"w (2,)\nvalue norm 5\ngradient norm 12.73"' in text
    assert r'"value 9\ngradient 7"' in text
    assert (text.count("multiply"), text.count("->")) == (2, 8)
    assert x.grad is None
    loss.backward()
    assert x.grad == 42


def test_graphviz_draws_a_layer_as_one_op():
    layer = nnrnn.LSTM(2, 3)
    y, states = layer(X)
    state = states[0]
    text = plot.graphviz(y.sum() + state.c.sum(), **dict(layer.named_parameters()))
    assert text.count("LSTMCell") == 1
    assert "layers.0.cell.weight_hh (12, 3)" in text


def test_graphviz_names_stay_text():
    x = Tensor(1.0, requires_grad=True)
    assert r'label="é \"]; \\N &amp;lt;\nvalue' in plot.graphviz(x, **{r'é "]; \N &lt;': x})


def test_mistakes_are_named(ax):
    layer = nnrnn.GRU(2, 3)
    traces = recorded(layer)
    freed = long = Tensor(1.0, requires_grad=True)
    (freed := freed * 2).backward()
    for _ in range(2000):
        long = long + 1
    for words, call in {
        "traces is empty": lambda: plot.gradient_flow({}),
        r"one of \['h'\]": lambda: plot.gradient_flow(traces, "c"),
        r"traces\[name\]": lambda: plot.gates(recorded(nnrnn.GRU(2, 3, 2))),
        "one entry for each": lambda: plot.gates(only(traces), ["r", "z"], axes=[ax]),
        "one sequence": lambda: plot.influence(layer, X),
        r"shape \(6,\)": lambda: plot.influence(layer, X[0, :, 0]),
        "scalar": lambda: plot.graphviz(layer(X)[0]),
        "freed": lambda: plot.graphviz(freed),
        "shorter": lambda: plot.graphviz(long),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()


def test_influence_counts_both_parts_of_a_complex_value():
    class Rotate(nnrnn.Module):
        def forward(self, x):
            return x * (3 + 4j)

    x = np.ones((3, 1))
    assert_allclose(plot.influence_matrix(Rotate(), x), 5 * np.eye(3))
    assert_allclose(plot.influence_matrix(Rotate(), x + 2j), 5 * 2**0.5 * np.eye(3))


def test_the_drawn_gradient_of_a_complex_tensor_is_the_one_that_backward_gives():
    z = Tensor(1 + 2j, requires_grad=True)
    loss = (z * (3 + 4j)).real
    text = plot.graphviz(loss, z=z)
    loss.backward()
    assert z.grad == 3 - 4j
    assert r"value 1+2j\ngradient 3-4j" in text


def test_gates_refuses_a_row_outside_the_batch():
    layer = nnrnn.GRU(1, 2)
    with record(layer) as traces:
        layer(np.ones((2, 3, 1)))
    with pytest.raises(IndexError, match="row must be from 0 to 1"):
        plot.gates(traces, row=2)


def test_an_epoch_without_validation_does_not_change_the_scale():
    history = History(loss=[1.0, 0.01], validation_loss=[np.nan, 0.02])
    assert plot.training_curves(history).get_yscale() == "log"


class TwoTables(nnrnn.Module):
    def __init__(self):
        self.tokens, self.places = nnrnn.Embedding(9, 3), nnrnn.Embedding(9, 3)
        self.layer = nnrnn.GRU(3, 4)

    def forward(self, ids):
        places = self.places(np.broadcast_to(np.arange(ids.shape[1]), ids.shape))
        return self.layer(2 * self.tokens(ids) + places)[0]


def test_the_influence_of_tokens_is_that_of_their_own_vectors_or_is_refused():
    model, ids = TwoTables(), np.array([3, 1, 4, 1])
    vectors = 2 * model.tokens.weight.data[ids] + model.places.weight.data[:4]
    expected = 2 * nnrnn.plot.influence_matrix(model.layer, vectors)
    np.testing.assert_allclose(nnrnn.plot.influence_matrix(model, ids), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="2 lookups"):
        nnrnn.plot.influence_matrix(model, np.arange(4))


def test_a_masked_token_has_no_influence():
    model = nnrnn.Stack(nnrnn.Embedding(9, 3), nnrnn.GRU(3, 4))
    norms = nnrnn.plot.influence_matrix(model, [3, 1, 4], mask=np.array([True, False, True]))
    np.testing.assert_allclose(norms[::2, ::2], nnrnn.plot.influence_matrix(model, [3, 4]), 1e-5)
    assert not norms[:, 1].any()
