import copy
import gc
import io
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

import nnrnn
from nnrnn.interop import from_torch, in_torch
from tests.interop.parity import close

pytestmark = pytest.mark.slow  # each test needs an oracle
torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)


def gru(**options):
    return nnrnn.GRU(3, 2, **options).astype(np.float64)


def same_weights(wrapped):
    ours, theirs = wrapped.original.state_dict(), wrapped.state_dict()
    assert list(ours) == list(theirs)
    for name, values in ours.items():
        assert values.dtype == theirs[name].numpy().dtype
        close(values, theirs[name], 0)


def test_a_function_of_nested_arguments_passes_gradcheck(x):
    def function(pair, *, scale, ids):
        return {
            "y": np.tanh(pair[0])[ids] * scale,
            "same": pair[1],
            "best": pair[0].argmax(),
            "n": 3,
        }

    def theirs(a, b):
        result = in_torch(function)((a, b), scale=b.sum(), ids=torch.tensor([1, 1, 0]))
        assert result["n"] == 3 and result["best"] == a.argmax()
        return result["y"], result["same"]

    assert torch.autograd.gradcheck(theirs, (x, x[0, 0].detach().clone().requires_grad_()))


def test_a_module_passes_gradcheck_in_its_input_state_and_parameters(engine, x):
    wrapped = in_torch(engine(gru()))
    names, values = zip(*wrapped.named_parameters(), strict=True)
    h, lengths = x[:, 0, :2].detach().clone().requires_grad_(), torch.tensor([4, 2])

    def run(x, h, *weights):
        given = dict(zip(names, weights, strict=True))
        y, state = torch.func.functional_call(wrapped, given, (x, [(h,)]), {"lengths": lengths})
        return y, state[0].h

    assert torch.autograd.gradcheck(run, (x, h, *values), fast_mode=True)
    others = [(2 * value).detach().requires_grad_() for value in values]
    assert torch.autograd.gradcheck(run, (x, h, *others), fast_mode=True)
    assert not torch.equal(run(x, h, *others)[0], run(x, h, *values)[0])
    same_weights(wrapped)


def test_training_follows_the_same_path_as_pytorchs_own_layer(engine, x):
    own = torch.nn.LSTM(3, 2, bias=False, batch_first=True).double()
    wrapped = in_torch(engine(from_torch(own)))
    for layer in (own, wrapped):
        optimizer = torch.optim.Adam(layer.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(x)[0].relu_().sum().backward()
            optimizer.step()
    close(wrapped.original[0].cell.weight_hh, own.weight_hh_l0)
    with torch.no_grad():
        close(wrapped(x)[0], own(x)[0])
    assert all(parameter.grad is None for parameter in wrapped.original.parameters())


def reloaded(wrapped):
    torch.save(wrapped, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def assigned(wrapped):
    wrapped.load_state_dict(in_torch(gru()).state_dict(), assign=True)
    return wrapped


def converted_on_our_side(wrapped):
    wrapped.original.astype(np.float32)
    wrapped(torch.ones(1, 1, 3))
    return wrapped


def set_from_a_vector(wrapped):
    size = sum(parameter.numel() for parameter in wrapped.parameters())
    torch.nn.utils.vector_to_parameters(torch.ones(size).double(), wrapped.parameters())
    wrapped(torch.ones(1, 1, 3))
    return wrapped


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        reloaded,
        assigned,
        converted_on_our_side,
        set_from_a_vector,
        lambda wrapped: torch.nn.Sequential(wrapped).float()[0],
    ],
)
def test_the_parameters_stay_shared(change):
    wrapped = change(in_torch(gru()))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            parameter += 1
    same_weights(wrapped)


def test_data_that_is_swapped_and_put_back_is_followed_both_times(x):
    layer = nnrnn.GRU(3, 2)
    wrapped, before = in_torch(layer), layer.state_dict()
    old = [parameter.data for parameter in wrapped.parameters()]
    for values in ([data.double() + 1 for data in old], old):
        for parameter, data in zip(wrapped.parameters(), values, strict=True):
            parameter.data = data
        assert wrapped(x)[0].dtype == data.dtype
        same_weights(wrapped)
    np.testing.assert_equal(layer.state_dict(), before)


def test_a_tied_parameter_is_counted_once_and_a_frozen_one_gets_no_gradient(x):
    cell = nnrnn.RNNCell(3, 2).astype(np.float64)
    layer = nnrnn.Bidirectional(cell, cell)
    cell.bias.requires_grad = False
    wrapped = in_torch(layer)
    same_weights(wrapped)
    wrapped.forward_layer.cell.weight_ih.requires_grad_(False)
    wrapped(x)[0].sum().backward()
    (grad,) = [p.grad for p in wrapped.parameters() if p.grad is not None]
    layer(x.detach().numpy())[0].sum().backward()
    close(cell.weight_hh.grad, grad)


def test_dropout_follows_pytorchs_mode_seed_and_gradient_checkpointing(x):
    model = torch.nn.Sequential(in_torch(nnrnn.Dropout(0.5)), torch.nn.Tanh())
    assert not torch.equal(model(x), model(x))
    grads = []
    for run in (model, lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(1)
        grads += torch.autograd.grad(run(x).sum(), x)
    close(*grads)
    close(model.eval()(x), x.tanh())


def test_a_state_carries_the_gradient_from_one_call_to_the_next(x):
    wrapped = in_torch(gru(num_layers=2))
    second = wrapped(x[:, 2:], wrapped(x[:, :2])[1])[0]
    close(*(torch.autograd.grad(y.sum(), x)[0] for y in (second, wrapped(x)[0][:, 2:])))


def test_a_state_is_detached_in_the_way_that_the_error_gives(x):
    wrapped = in_torch(gru(num_layers=2))
    y, state = wrapped(x)
    y.sum().backward()
    with pytest.raises(RuntimeError, match=r"in_torch\(nnrnn.detach\)\(state\)"):
        wrapped(x, state)[0].sum().backward()
    wrapped(x, in_torch(nnrnn.detach)(state))[0].sum().backward()


def test_writing_to_an_input_or_a_result_does_not_change_the_gradient(x):
    inputs = x.clone()
    y = in_torch(lambda a: np.exp(a * a))(inputs)
    inputs.detach().zero_()
    y.add_(1).sum().backward()
    close(x.grad, 2 * x * (x * x).exp())


def test_our_tensors_that_a_function_refers_to_get_their_own_gradient():
    weight = nnrnn.Parameter([2.0])
    in_torch(lambda a: a * weight)(torch.tensor([3.0])).sum().backward()
    assert weight.grad == 3
    assert not in_torch(np.tanh)(torch.ones(1)).requires_grad


def test_backward_frees_the_tape_unless_it_is_retained(x):
    made = []
    y = in_torch(lambda a: made.append(weakref.ref(b := np.tanh(a))) or b * b)(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    gc.collect()
    assert made[0]() is None
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


def test_what_it_cannot_do_is_refused(x):
    wrapped = in_torch(gru())
    for call in (lambda: wrapped(x.to("meta")), lambda: wrapped.to("meta")):
        with pytest.raises(ValueError, match=r"CPU.*meta.*\.cpu\(\)"):
            call()
    for call in (lambda: wrapped(x.bfloat16()), wrapped.half):
        with pytest.raises(TypeError, match=r"\.float\(\)"):
            call()
    same_weights(wrapped)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(wrapped(x)[0].sum(), x, create_graph=True)
    for wrong in (torch.nn.Tanh(), nnrnn.LSTM, 3):
        with pytest.raises(TypeError, match="takes an nnrnn module"):
            in_torch(wrong)


WORKER = """
import sys, numpy as np, torch, nnrnn
from torch import distributed

folder, rank = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
nnrnn.manual_seed(rank)  # the weights of the first process must reach the second
wrapped = nnrnn.interop.in_torch(nnrnn.GRU(3, 2).astype(np.float64))
model = torch.nn.parallel.DistributedDataParallel(wrapped)
for _ in range(2):
    model.zero_grad()
    model(torch.load(f"{folder}/x")[rank : rank + 1])[0].square().mean().backward()
torch.save([parameter.grad for parameter in model.parameters()], f"{folder}/{rank}")
distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
def test_two_processes_get_the_gradients_of_one(x, tmp_path):
    torch.save(x.detach(), tmp_path / "x")
    command, env = (
        [sys.executable, "-c", WORKER, tmp_path],
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    workers = [subprocess.Popen([*command, rank], env=env) for rank in "01"]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    nnrnn.manual_seed(0)
    whole = in_torch(gru())
    whole(x)[0].square().mean().backward()
    for rank in "01":
        for parameter, grad in zip(whole.parameters(), torch.load(tmp_path / rank), strict=True):
            close(parameter.grad, grad)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scan_with_a_complex_weight_passes_gradcheck(compiled, x):
    def step(x, z, pole):
        z = pole * z + x
        return z.real, z

    def filtered(x, pole):
        start = np.zeros((2, 3), complex)
        return nnrnn.scan(step, x, start, weights={"pole": pole}, compile=compiled)

    pole = torch.tensor([0.5j, 0.3 + 0.2j, -0.4], dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(in_torch(filtered), (x, pole), fast_mode=True)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "change",
    [
        lambda part, name: prune.l1_unstructured(part, name, 0.5),
        torch.nn.utils.spectral_norm,
        torch.nn.utils.weight_norm,
        torch.nn.utils.parametrizations.spectral_norm,
        torch.nn.utils.parametrizations.weight_norm,
    ],
)
def test_a_reparametrised_weight_trains_as_it_does_in_pytorch(engine, change, x):
    own = torch.nn.GRUCell(3, 2, bias=False).double()
    wrapped = in_torch(engine(nnrnn.Recurrent(from_torch(own))))
    runs = {own: lambda: own(x[:, 0]), wrapped.cell: lambda: wrapped(x[:, :1])[0]}
    for part, run in runs.items():
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(change(part, "weight_ih").parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            run().sum().backward()
            optimizer.step()
    close(wrapped(x[:, :1])[0][:, 0], own(x[:, 0]))


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward", "full_backward_pre"])
def test_a_hook_runs_on_the_whole_and_is_refused_on_a_part(kind, x):
    wrapped, calls = in_torch(nnrnn.Network(gru())), []
    getattr(wrapped, f"register_{kind}_hook")(lambda *_: calls.append(kind))
    wrapped(x).sum().backward()
    assert calls == [kind]
    getattr(wrapped.body, f"register_{kind}_hook")(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"in_torch.*'body'"):
        wrapped(x)


def test_a_part_or_a_weight_that_would_be_ignored_is_refused(x):
    wrapped = in_torch(nnrnn.Network(gru(), nnrnn.Linear(2, 2)))
    wrapped.head = torch.nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"in_torch.*'head'"):
        wrapped(x)

    cell = nnrnn.RNNCell(3, 2)
    tied = in_torch(nnrnn.Bidirectional(cell, cell))
    prune.l1_unstructured(tied.forward_layer.cell, "weight_hh", 0.5)
    with pytest.raises(RuntimeError, match=r"tied.*weight_hh"):
        tied(x)

    linear = nnrnn.Linear(3, 3)
    closed = in_torch(nnrnn.Stack(linear, lambda y: y @ linear.weight))
    prune.l1_unstructured(closed.get_submodule("layers.0"), "weight", 0.5)
    with pytest.raises(ValueError, match=r"layers\.0\.weight"):
        closed(x)


def test_the_mode_of_a_part_reaches_that_part_alone():
    wrapped = in_torch(nnrnn.Network(gru(num_layers=2, dropout=0.5), nnrnn.Linear(2, 2)))
    wrapped.body.eval()
    assert not wrapped.original.body[1].training
    assert wrapped.original.head.training


def test_pytorchs_generator_moves_on_only_if_noise_is_drawn(x):
    wrapped, before = in_torch(gru(num_layers=2, dropout=0.5)), torch.get_rng_state()
    wrapped.eval()(x)
    assert torch.equal(before, torch.get_rng_state())
    wrapped.train()(x)
    assert not torch.equal(before, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from within torch.compile
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_model_gives_the_same_values_and_gradients(engine, backend, x):
    wrapped, function = in_torch(engine(gru())), in_torch(np.tanh)

    def model(x):
        return function(wrapped(x.sin())[0].cos()).square().sum()

    compiled, sources = torch.compile(model, backend=backend), [x, *wrapped.parameters()]
    for _ in range(2):
        close(compiled(x), model(x))
        for pair in zip(
            *(torch.autograd.grad(f(x), sources) for f in (compiled, model)), strict=True
        ):
            close(*pair)
        with torch.no_grad():
            sources[1] += 1


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        model(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: torch.func.vmap(model)(x[None]),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.func.functionalize(model)(x),
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(lambda x: model.forward(x)),
        lambda model, x: torch.export.export(model, (x,)),
        lambda model, x: make_fx(lambda x: model(x))(x),
        forward_mode,
    ],
)
def test_a_transform_that_cannot_see_our_code_is_refused_by_name(transform, x):
    with pytest.raises(RuntimeError, match="in_torch"):
        transform(in_torch(nnrnn.Network(gru())), x.detach())
