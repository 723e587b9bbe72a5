"""The standard modules against PyTorch's, and the way there and back."""

import numpy as np
import pytest

import nnrnn
from nnrnn import Bidirectional, Dropout, GRUCell, LSTMCell, Recurrent, Stack
from nnrnn.interop import from_torch, state_from_torch, state_to_torch, to_torch
from tests.interop.parity import close, stack_gradient, values

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:LSTM with projections is not")]

KINDS = {
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
    "lstm": (nn.LSTM, {}),
    "gru": (nn.GRU, {}),
    "projected": (nn.LSTM, {"proj_size": 2}),
    "lstm, no bias": (nn.LSTM, {"bias": False}),
    "gru, no bias": (nn.GRU, {"bias": False}),
}


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def stack(kind, *args, **options):
    build, own = KINDS[kind]
    return build(3, 4, *args, batch_first=True, **own, **options)


def parts(tree):
    if isinstance(tree, tuple | list):
        return [part for branch in tree[:] for part in parts(branch)]
    return [tree]


def random_like(state):
    if isinstance(state, tuple):
        return tuple(map(random_like, state))
    return torch.randn_like(state).requires_grad_()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("layers", "both"), [(1, False), (3, False), (2, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_states_and_all_gradients_match(kind, layers, both, packed, engine):
    theirs = stack(kind, layers, bidirectional=both).double()
    ours = engine(from_torch(theirs))
    x = torch.randn(4, 6, 3, dtype=torch.float64, requires_grad=True)
    start, lengths = random_like(theirs(x)[1]), [3, 6, 1, 5] if packed else None
    if packed:
        y, end = theirs(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False), start)
        y, _ = nn.utils.rnn.pad_packed_sequence(y, batch_first=True)
    else:
        y, end = theirs(x, start)
    dy, dend = random_like(y), random_like(end)
    sum((a * b).sum() for a, b in zip(parts([y, end]), parts([dy, dend]), strict=True)).backward()

    our_x, our_start = nnrnn.Tensor(values(x), True), state_from_torch(ours, start)
    for part in parts(our_start):
        part.requires_grad = True
    our_y, our_end = ours(our_x, our_start, lengths=lengths)
    upstream = parts([values(dy), state_from_torch(ours, dend)])
    sum((a * b).sum() for a, b in zip(parts([our_y, our_end]), upstream, strict=True)).backward()

    close(our_y, y)
    close(our_x.grad, x.grad)
    dstart = state_to_torch(ours, nnrnn.autograd.map_tensors(lambda t: t.grad, our_start))
    for a, b in zip(parts(state_to_torch(ours, our_end)), parts(end), strict=True):
        close(a, b)
    for a, b in zip(parts(dstart), parts(start), strict=True):
        close(a, b.grad)
    for name, parameter in theirs.named_parameters():
        close(stack_gradient(ours, name), parameter.grad)


MODULES = {
    **{
        kind: (lambda kind=kind: stack(kind, 2, dropout=0.3, bidirectional=True), (2, 5, 3))
        for kind in KINDS
    },
    "rnn cell": (lambda: nn.RNNCell(3, 4, nonlinearity="relu"), (2, 3)),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 4), (2, 3)),
    "cell, no bias": (lambda: nn.RNNCell(3, 4, bias=False), (2, 3)),
    "linear": (lambda: nn.Linear(3, 4), (2, 3)),
    "linear, no bias": (lambda: nn.Linear(3, 4, bias=False), (2, 3)),
    "norm": (lambda: nn.LayerNorm(3, eps=0.1), (2, 3)),
    "embedding": (lambda: nn.Embedding(5, 3, padding_idx=-1), None),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_round_trip_keeps_settings_outputs_and_gradients(name):
    build, shape = MODULES[name]
    first = build().double().eval()
    for parameter in first.parameters():
        nn.init.uniform_(parameter, -1, 1)
    ours = from_torch(first)
    second = to_torch(ours)
    assert repr(second) == repr(first)
    assert not ours.training and not second.training
    x = torch.randn(shape, dtype=torch.float64) if shape else torch.tensor([[4, 0, 0, 2]])
    results = [parts(module(x))[0] for module in (first, second)]
    close(parts(ours(values(x)))[0], results[0])
    close(*results)
    for result in results:
        result.sin().sum().backward()
    for key, parameter in first.named_parameters():
        close(second.get_parameter(key).grad, parameter.grad)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cells_state_goes_both_ways(kind):
    theirs, x = kind(3, 4).double(), torch.randn(2, 3, dtype=torch.float64)
    ours, state = from_torch(theirs.state_dict()), theirs(x)
    end = state_to_torch(ours, ours(values(x), state_from_torch(ours, state)))
    assert type(end) is type(state)
    for a, b in zip(parts(end), parts(theirs(x, state)), strict=True):
        close(a, b)


def test_unlike_cells_have_no_pytorch_state():
    layer = Stack(GRUCell(3, 4), LSTMCell(4, 4))
    with pytest.raises(ValueError, match="same parts"):
        state_to_torch(layer, layer.init_hidden(2))
    with pytest.raises(ValueError, match="bare array"):
        state_to_torch(layer, np.zeros((2, 2, 4)))


def test_a_time_major_module_is_refused_until_the_caller_agrees_to_batch_first():
    theirs, x = nn.GRU(3, 4).double(), torch.randn(5, 5, 3, dtype=torch.float64)
    with pytest.raises(ValueError, match="time-major"):
        from_torch(theirs)
    y, _ = from_torch(theirs, batch_first=True)(values(x).swapaxes(0, 1))
    close(y.swapaxes(0, 1), theirs(x)[0])


@pytest.mark.parametrize("options", [{"bias": False}, {"elementwise_affine": False}])
def test_what_a_layer_norm_lacks_becomes_a_frozen_parameter(options):
    theirs, x = nn.LayerNorm(3, **options), torch.randn(2, 3)
    ours = from_torch(theirs)
    close(ours(values(x)), theirs(x), 1e-6)
    assert sum(p.requires_grad for p in ours.parameters()) == len(list(theirs.parameters()))


def test_frozen_parameters_stay_frozen():
    first, frozen = stack("gru", 2), {"weight_hh_l0", "bias_ih_l1", "bias_hh_l1"}
    for name in frozen:
        first.get_parameter(name).requires_grad_(False)
    second = to_torch(from_torch(first))
    assert {name for name, p in second.named_parameters() if not p.requires_grad} == frozen


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_narrow_floats_become_float32_exactly(dtype):
    theirs = nn.Linear(3, 4).to(dtype)
    for ours in (from_torch(theirs), from_torch(theirs.state_dict())):
        assert ours.dtype == np.float32
        close(ours.weight, theirs.weight.float(), 0)


def test_to_torch_shares_no_memory_and_draws_no_random_numbers():
    ours, before = nnrnn.Linear(3, 4), torch.get_rng_state()
    assert not np.shares_memory(values(to_torch(ours).weight), ours.weight.data)
    assert torch.equal(before, torch.get_rng_state())


def test_dropout_keeps_its_rate_and_mode():
    back = to_torch(from_torch(nn.Dropout(0.2).eval()))
    assert (back.p, back.training) == (0.2, False)


def test_the_mode_is_that_of_the_dropout_and_not_of_a_wrapper():
    ours = Stack(nnrnn.GRU(3, 4, 3, dropout=0.5).eval())
    assert not to_torch(ours).training
    ours[0][1].train()
    with pytest.raises(ValueError, match="some is off"):
        to_torch(ours)


def test_hand_built_layers_with_pytorchs_wiring_convert():
    x = torch.randn(2, 5, 3)
    for ours in [
        Recurrent(GRUCell(3, 4)),
        Bidirectional(nnrnn.GRU(3, 4), GRUCell(3, 4)),
        Stack(nnrnn.LSTM(3, 4, 2), LSTMCell(4, 4)),
    ]:
        close(ours(values(x))[0], to_torch(ours)(x)[0], 1e-6)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = stack("lstm"), nn.Linear(4, 2)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


class Wide(nn.Linear):
    def __init__(self):
        super().__init__(3, 9)


class Linear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_parts_and_subclasses_that_keep_their_forward_convert():
    assert type(from_torch(Tagger(), prefix="rnn")) is nnrnn.LSTM
    assert from_torch(Wide()).output_size == 9


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_comes_in_through_its_state_dict():
    scripted = torch.jit.script(nn.Sequential(nn.GRUCell(3, 4)))
    with pytest.raises(ValueError, match="state_dict"):
        from_torch(scripted, prefix="0")
    assert type(from_torch(scripted.state_dict())) is GRUCell


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("home", [nn.utils, nn.utils.parametrizations], ids=["hook", "new"])
def test_weight_norm_is_folded_into_the_weight(home, dim):
    theirs, x = Tagger().double(), torch.randn(2, 5, 3, dtype=torch.float64)
    home.weight_norm(theirs.rnn, "weight_ih_l0", dim)
    home.weight_norm(theirs.out, "weight", dim)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)  # the hook's own copy of the weight is now out of date
    for source in (theirs, theirs.state_dict()):
        ours = Stack(*(from_torch(source, prefix=part) for part in ("rnn", "out")))
        assert all(parameter.requires_grad for parameter in ours.parameters())
        close(ours(values(x))[0], theirs(x))


def test_a_wrong_prefix_or_direction_gets_a_clear_error():
    with pytest.raises(ValueError, match=r"'lstm'.*'rnn', 'out'"):
        from_torch(Tagger(), prefix="lstm")
    with pytest.raises(TypeError, match="nnrnn Module"):
        to_torch(Tagger())


class Called(nn.Linear):
    def __call__(self, x):
        return super().__call__(2 * x)


class OurCalled(nnrnn.GRU):
    def __call__(self, x):
        return super().__call__(2 * x)


def patched(module):
    module.forward = lambda x: x
    return module


def hooked():
    module = nn.Linear(3, 4)
    module.register_forward_hook(lambda module, inputs, y: 2 * y)
    return module


def tied():
    module = stack("gru", bidirectional=True)
    module.weight_hh_l0_reverse = module.weight_hh_l0
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Tagger, r"Tagger.*\['rnn', 'out'\]"),
        (lambda: Linear(3, 4), "forward of Linear"),
        (lambda: nn.Embedding(5, 3, max_norm=1), "max_norm"),
        (lambda: nn.Embedding(5, 3, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: nn.LayerNorm((2, 3)), "1-dimensional"),
        (lambda: nn.utils.parametrizations.orthogonal(nn.Linear(3, 4)), "parametrizations"),
        (lambda: nn.utils.spectral_norm(nn.Linear(3, 4)), "SpectralNorm"),
        (hooked, "forward hook"),
        (lambda: Called(3, 4), "Called"),
        (lambda: patched(nn.Linear(3, 4)), "forward of Linear"),
        (tied, "tied"),
    ],
)
def test_from_torch_refuses_by_name(build, message):
    with pytest.raises(ValueError, match=f"from_torch.*{message}"):
        from_torch(build())


def twice(part):
    return Stack(part, part)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nnrnn.GRU(3, 4, reset_after=False), "reset_after=False"),
        (lambda: nnrnn.PeepholeLSTMCell(3, 4), "PeepholeLSTMCell"),
        (lambda: nnrnn.ProjectedLSTMCell(3, 4, 2), "proj_size"),
        (lambda: nnrnn.LSTM(3, 4, zoneout=0.1), "Zoneout"),
        (lambda: nnrnn.LSTM(3, 4, recurrent_dropout=0.1), "VariationalDropout"),
        (lambda: nnrnn.LSTM(3, 4, learn_initial_state=True), "learn_initial_state"),
        (lambda: nnrnn.Network(GRUCell(3, 4)), "Network. in_torch"),
        (lambda: OurCalled(3, 4), "OurCalled"),
        (lambda: patched(nnrnn.Linear(3, 4)), "Linear"),
        (lambda: nnrnn.Reverse(GRUCell(3, 4)), "Reverse"),
        (lambda: nnrnn.StackedLSTM(3, 4, 1).add(GRUCell(4, 4)), "GRUCell"),
        (lambda: nnrnn.StackedLSTM(3, 4, 1).add(Dropout(0.5)), "Dropout"),
        (lambda: Bidirectional(GRUCell(3, 4), GRUCell(3, 4), "sum"), "Bidirectional"),
        (lambda: Bidirectional(nnrnn.GRU(3, 4, 2), nnrnn.GRU(3, 4, 2)), "Bidirectional"),
        (lambda: Bidirectional(Stack(Dropout(0.5), GRUCell(3, 4)), GRUCell(3, 4)), "Bidirectional"),
        (lambda: Stack(GRUCell(3, 4), nnrnn.Linear(4, 4)), "Linear"),
        (lambda: Stack(GRUCell(3, 4), GRUCell(4, 5)), "same cells"),
        (lambda: Stack(GRUCell(3, 4), Dropout(0.5)), "Dropout"),
        (lambda: Stack(GRUCell(3, 4), Dropout(variational=True), GRUCell(4, 4)), "Dropout"),
        (lambda: Dropout(variational=True), "Dropout"),
        (lambda: twice(GRUCell(4, 4)), "tied"),
    ],
)
def test_to_torch_refuses_by_name(build, message):
    with pytest.raises(ValueError, match=f"to_torch.*{message}"):
        to_torch(build())


def test_code_that_a_copy_would_drop_is_refused():
    class Resting(nnrnn.GRUCell):
        def init_hidden(self, batch_size, device=None):
            return (np.ones((batch_size, 2)),)

    class Doubled(nnrnn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    normalised = nnrnn.LayerNormLSTMCell(2, 2)
    normalised.norm_c = Doubled(2)
    for module, name in [
        (normalised, "Doubled"),
        (Stack(Resting(2, 2)), "init_hidden"),
        (nnrnn.Recurrent(nnrnn.LSTMCell(2, 2), outputs=("c",)), "outputs"),
    ]:
        with pytest.raises(ValueError, match=name):
            to_torch(module)


@pytest.mark.parametrize("options", [{}, {"proj_size": 1}])
def test_the_dropout_that_pytorch_ignores_with_one_layer_is_left_behind(options):
    with pytest.warns(UserWarning, match="dropout"):
        theirs = torch.nn.LSTM(2, 3, dropout=0.5, batch_first=True, **options)
    assert len(from_torch(theirs).layers) == 1
    with pytest.raises(ValueError, match="num_layers=1"):
        from_torch(theirs.state_dict(), dropout=0.5)
