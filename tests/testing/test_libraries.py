"""The backward passes of PyTorch and JAX, checked on their own arrays."""

import functools
import subprocess
import sys
import types
from functools import partial

import numpy as np
import pytest

import nnrnn
from nnrnn.testing import check_backward, check_gradient, gradcheck

X, W = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)
check = partial(gradcheck, raise_exception=False)
pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield torch
    assert torch.get_default_dtype() == torch.float32


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    before = jax.config.jax_enable_x64
    yield jax
    assert jax.config.jax_enable_x64 == before


def function_with(torch, backward, forward=lambda x: x.sin()):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

    Custom.backward = staticmethod(lambda ctx, dy: backward(dy, *ctx.saved_tensors))
    return Custom


def test_nnrnn_imports_neither_library():
    code = "import sys, nnrnn; nnrnn.gradcheck(nnrnn.tanh, [0.5]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "nnrnn" in loaded
    assert not {"torch", "jax"} & set(loaded)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_an_autograd_function_is_checked_in_double_precision(torch, dtype):
    x = torch.tensor(X).to(getattr(torch, dtype))
    right = function_with(torch, lambda dy, x: dy * x.cos())
    wrong = function_with(torch, lambda dy, x: dy * x.cos() * 1.0000317)
    for form in (lambda f: f, lambda f: f.apply, lambda f: lambda x: f.apply(x) + torch.zeros(3)):
        assert check(form(right), x).checked.endswith("with the backward pass of Custom")
        assert check(form(right), x).right == ["x"]
        assert check(form(wrong), x).findings[0].ratio == pytest.approx(1.0000317, abs=1e-7)
    assert (x.requires_grad, x.grad) == (False, None)


def test_a_torch_module_and_the_random_stream_are_left_as_they_were(torch):
    nn, scale = torch.nn, torch.tensor(W)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Linear(3, 3))
    before, stream = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    assert {"0.weight", "1.bias"} <= set(gradcheck(model, torch.tensor(X)).right)
    with torch.no_grad():
        assert "Sequential.3.bias" in gradcheck(lambda x: model(x) @ scale, torch.tensor(X)).right
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())
    assert scale.dtype == torch.float32
    assert all(p.grad is None for p in model.parameters())
    model(torch.tensor(X)).sum().backward()


def test_torch_layers_with_states_tokens_and_padding_pass(torch):
    lstm, table = torch.nn.LSTM(3, 2), torch.nn.Embedding(4, 3, padding_idx=0)
    assert "LSTM.weight_hh_l0" in gradcheck(lambda ids: lstm(table(ids)), torch.arange(4)).right


def test_a_backward_that_writes_to_grad_is_found_right_and_no_grad_is_changed(torch):
    from torch.utils.checkpoint import checkpoint

    layer, hidden = torch.nn.Linear(3, 3), types.ModuleType("beyond reach")
    hidden.scale = torch.ones(3, requires_grad=True)
    layer.weight.grad = marker = torch.ones(3, 3)
    report = gradcheck(
        lambda x: vars(hidden)["scale"] * checkpoint(layer, x, use_reentrant=True),
        torch.tensor(X),
        raise_exception=False,
    )
    assert report.right == ["x", "Linear.weight", "Linear.bias", "tensor(3,)"]
    assert layer.weight.grad is marker
    assert (marker.sum(), layer.bias.grad, hidden.scale.grad) == (9, None, None)


def test_only_marked_tensors_are_checked_if_any_is_marked(torch):
    x, target = torch.tensor(X, requires_grad=True), torch.tensor(W)
    assert gradcheck(lambda x, y: (x - y.detach()) ** 2, x, target).right == ["x"]
    assert check(lambda x, y: (x - y.detach()) ** 2, x.detach(), target).findings[0].name == "y"
    assert check(lambda x: x.detach().sin(), x).findings[0].ratio == 0
    assert gradcheck(lambda x: x.mul_(2), x)
    assert gradcheck(lambda y: y * target, target).right == ["y"]


def test_torch_code_that_needs_float32_is_checked_in_it(torch):
    def report(factor):
        custom = function_with(torch, lambda dy, x: factor * dy * x.cos())
        return check(lambda x: custom.apply(x) @ torch.eye(3, dtype=torch.float32), torch.tensor(X))

    assert not report(1).findings
    assert report(1.13).findings


def test_a_torch_backward_may_overwrite_its_upstream_gradient(torch):
    custom = function_with(torch, lambda dy, x: dy.mul_(x.cos()))
    assert check(custom, torch.tensor(X))


def test_the_transforms_of_pytorch_run_inside_a_function(torch):
    x, weight = torch.tensor(X), torch.tensor(W, requires_grad=True)
    slopes = torch.func.vmap(torch.func.grad(lambda row: (row @ weight).sin().sum()))
    assert gradcheck(lambda x: slopes(x), x).right == ["x", "tensor(3, 3)"]


def test_inference_mode_changes_no_verdict(torch):
    with torch.inference_mode():
        assert gradcheck(torch.tanh, torch.tensor(X))


def test_a_torch_model_is_found_without_arguments_or_in_another_precision(torch):
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)), torch.tensor(X)
    assert "Sequential.1.weight" in gradcheck(lambda: model(x)).right
    assert "Sequential.1.running_var" in gradcheck(lambda x: model(x), x.double()).unchecked
    assert (model[1].num_batches_tracked, x.dtype) == (0, torch.float32)


@pytest.mark.parametrize("closure", [False, True])
def test_a_module_in_torch_passes_and_still_shares_its_weights(torch, closure):
    from nnrnn.interop import in_torch

    model = in_torch(layer := nnrnn.GRU(3, 2))
    report = gradcheck((lambda x: model(x)) if closure else model, torch.tensor(X)[None])
    assert len(report.right) == 1 + len(layer.parameters()) and not report.unchecked
    assert layer.dtype == np.float32
    assert np.shares_memory(layer.parameters()[0].data, next(model.parameters()).detach().numpy())


def test_what_a_function_caches_is_what_an_ordinary_call_leaves(torch, jax):
    table = functools.cache(lambda library, n: library.linspace(0, 1, n))
    gradcheck(lambda x: x.sin() * table(torch, len(x)), torch.tensor(X[0]))
    assert table(torch, 3).dtype == torch.float32
    cached = functools.cache(lambda dtype: jax.numpy.ones(3, dtype))
    gradcheck(lambda x: jax.numpy.sin(x) * cached(x.dtype), jax.numpy.array(X[0]))
    assert not isinstance(cached(np.dtype(float)), jax.core.Tracer)


def test_complex_tensors_and_second_derivatives_in_torch(torch):
    z = torch.tensor(X + 1j * W)
    assert gradcheck(function_with(torch, lambda dy, x: dy * x.cos().conj()), z, order=2)
    assert check(function_with(torch, lambda dy, x: dy * x.cos()), z).findings
    assert gradcheck(torch.nn.GRUCell(3, 2), z.real, order=2)
    once = function_with(torch, lambda dy, x: dy * x.detach().cos())
    assert check(once, torch.tensor(X))
    report = check(once, torch.tensor(X), order=2)
    assert [found.name for found in report.findings] == ["second derivative, x"]


def test_hand_written_passes_get_the_kind_of_array_that_was_given(torch, jax):
    assert check_backward(torch.sin, lambda dy, x: dy * x.cos(), torch.tensor(X))
    assert check_gradient(jax.value_and_grad(lambda x: jax.numpy.sin(x).sum()), jax.numpy.array(X))


def custom_vjp(jax, backward):
    @jax.custom_vjp
    def sine(x):
        return jax.numpy.sin(x)

    sine.defvjp(lambda x: (sine(x), x), lambda x, dy: (backward(dy, x),))
    return sine


def test_a_custom_vjp_is_checked_in_double_precision(jax):
    x, cos = jax.numpy.array(X), jax.numpy.cos
    report = gradcheck(custom_vjp(jax, lambda dy, x: dy * cos(x)), x)
    assert report.checked == "JAX's reverse mode, with the backward pass of sine"
    [found] = check(custom_vjp(jax, lambda dy, x: dy * cos(x) * 1.0000317), x).findings
    assert found.ratio == pytest.approx(1.0000317, abs=1e-7)


def test_jax_code_that_cannot_be_traced_is_run_eagerly(jax):
    sine = custom_vjp(jax, lambda dy, x: jax.numpy.array(np.array(dy) * np.cos(x)))
    assert gradcheck(lambda x: sine(x) if x.max() > -9 else x, jax.numpy.array(X))


def test_complex_arrays_and_second_derivatives_in_jax(jax):
    z, cos = jax.numpy.array(X + 1j * W), jax.numpy.cos
    assert gradcheck(custom_vjp(jax, lambda dy, x: dy * cos(x)), z, order=2)
    assert check(custom_vjp(jax, lambda dy, x: dy * cos(x).conj()), z).findings
    once = custom_vjp(jax, lambda dy, x: dy * cos(jax.lax.stop_gradient(x)))
    assert check(once, z.real, order=2).findings[0].name == "second derivative, x"


def test_registered_classes_and_random_keys_are_taken(jax):
    def function(model, x, key):
        return model(x) * jax.random.bernoulli(key, 0.7, x.shape)

    model = jax.tree_util.Partial(jax.numpy.matmul, jax.numpy.array(W))
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        assert len(gradcheck(function, model, jax.numpy.array(X), key).right) == 2


@pytest.mark.parametrize("factor", [1, 2])
def test_an_output_marked_non_differentiable_is_left_out(torch, factor):
    class Centre(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_non_differentiable(mean := x.mean(0))
            return x - mean, mean

        @staticmethod
        def backward(context, dy, _):
            return dy - factor * dy.mean(0)

    for function in (Centre, Centre.apply):
        report = check(function, torch.tensor(X))
        assert [found.name for found in report.findings] == ([] if factor == 1 else ["x"])
        assert report.right == (["x"] if factor == 1 else [])
    assert check(lambda x: (x - x.mean(0), x.mean(0).detach()), torch.tensor(X)).findings


def test_inputs_are_named_when_forward_takes_no_context(torch):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(a, b):
            return a * b

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[1], dy * ctx.saved_tensors[0]

    assert gradcheck(Product, torch.tensor(X), torch.tensor(W)).right == ["a", "b"]


def test_a_call_in_the_manner_of_pytorchs_gradcheck_gets_a_hint(torch):
    sine, x = function_with(torch, lambda dy, x: dy * x.cos()), torch.tensor(X)
    with pytest.raises(AttributeError, match=r"gradcheck\(f, \*inputs\)"):
        gradcheck(sine.apply, (x,))
    with pytest.raises(TypeError, match="gradcheck has no atol, eps"):
        gradcheck(sine.apply, x, eps=1e-6, atol=1e-4)
