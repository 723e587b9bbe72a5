"""One recurrent layer in each library, with the same weights, inputs and loss.

A training step is forward, mean squared error on every output, and backward to the weights. It
returns the loss and the gradient of the recurrent weights, for comparison.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from harness import Step

import nnrnn

CELLS = {
    "layernorm": nnrnn.LayerNormLSTMCell,
    "peephole": nnrnn.PeepholeLSTMCell,  # written as a user would: `step` alone
    "lstm": nnrnn.LSTMCell,
    "gru": nnrnn.GRUCell,
    "ragged": nnrnn.LSTMCell,  # bidirectional, with lengths from 1 to `length`
}


class Case(NamedTuple):
    kind: str
    batch: int
    length: int
    inputs: int
    hidden: int
    dtype: str = "float32"
    last_step: bool = False  # a loss on the last output alone, so that gradients vanish


def setup(case: Case) -> SimpleNamespace:
    with nnrnn.seeded(0) as rng:
        ragged = case.kind == "ragged"
        cells = [CELLS[case.kind](case.inputs, case.hidden) for _ in range(1 + ragged)]
    layer = nnrnn.Bidirectional(*cells) if ragged else nnrnn.Recurrent(cells[0])
    shape = case.batch, case.length
    lengths = np.append(case.length, rng.integers(1, case.length + 1, case.batch - 1))
    mask = np.arange(case.length) < lengths[:, None]
    target = rng.normal(size=(*shape, len(cells) * case.hidden)).astype(case.dtype)
    return SimpleNamespace(
        layer=layer.astype(case.dtype),
        cells=cells,
        x=rng.normal(size=(*shape, case.inputs)).astype(case.dtype),
        target=target[:, -1] if case.last_step else target,
        lengths=lengths if ragged else None,
        mask=mask,
    )


def on_numpy(case: Case, compiled: bool = False) -> Step:
    s = setup(case)
    layer, weight = s.layer.compile(compiled), s.cells[0].weight_hh
    parameters = layer.parameters()

    def step() -> Any:
        for parameter in parameters:
            parameter.grad = None
        y, state = layer(s.x, lengths=s.lengths)
        loss = nnrnn.mse_loss(state.h if case.last_step else y, s.target)
        loss.backward()
        return loss, weight.grad

    return step


def compiled(case: Case) -> Step:
    return on_numpy(case, compiled=True)


def jitted(case: Case) -> Step:
    s = setup(case)
    weights = s.layer.state_dict()
    recurrent = next(name for name in weights if name.endswith("weight_hh"))

    @nnrnn.jit
    @nnrnn.value_and_grad
    def function(weights: Any, x: Any, lengths: Any, target: Any) -> Any:
        y, state = nnrnn.functional_call(s.layer, weights, x, lengths=lengths)
        return nnrnn.mse_loss(state.h if case.last_step else y, target)

    def step() -> Any:
        loss, grads = function(weights, s.x, s.lengths, s.target)
        return loss, grads[recurrent]

    return step


def equations(kind: str, ops: Any, w: dict[str, Any]) -> tuple[Callable[..., Any], ...]:
    """A cell for the peers, over their `ops`: the part that needs no state, and the rest."""

    def norm(name: str, x: Any) -> Any:
        return ops.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def project(x: Any) -> Any:
        if kind == "layernorm":
            return norm("norm_x", x @ w["weight_ih"].T + w["bias_ih"]) + w["bias_hh"]
        return x @ w["weight_ih"].T + w["bias"]

    def step(x: Any, h: Any, c: Any) -> Any:
        if kind == "gru":
            (x_r, x_z, x_n), (h_r, h_z, h_n) = ops.split(x, 3), ops.split(h @ w["weight_hh"].T, 3)
            n = ops.tanh(x_n + ops.sigmoid(x_r + h_r) * (h_n + w["bias_n"]))
            return n + ops.sigmoid(x_z + h_z) * (h - n), c
        i, f, g, o = ops.split(x + h @ w["weight_hh"].T, 4)
        if kind == "peephole":
            i, f = i + w["peephole_i"] * c, f + w["peephole_f"] * c
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        c = norm("norm_c", c) if kind == "layernorm" else c
        h = ops.sigmoid(o + w["peephole_o"] * c if kind == "peephole" else o) * ops.tanh(c)
        return norm("norm_h", h) if kind == "layernorm" else h, c

    return project, step


def numpy_like(xp: Any, sigmoid: Any) -> SimpleNamespace:
    def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
        centred = x - xp.mean(x, -1, keepdims=True)
        return centred * (xp.mean(centred**2, -1, keepdims=True) + 1e-5) ** -0.5 * weight + bias

    return SimpleNamespace(
        tanh=xp.tanh, sigmoid=sigmoid, layer_norm=layer_norm, split=lambda x, n: xp.split(x, n, -1)
    )


def import_torch() -> Any:
    import torch

    torch.set_flush_denormal(True)
    return torch


def torch_loop(case: Case, wrap: Callable[[Any], Any] = lambda function: function) -> Step:
    """An eager loop over time, with the input's part done for all steps at once."""
    torch, s = import_torch(), setup(case)
    functional = torch.nn.functional
    ops = SimpleNamespace(
        tanh=torch.tanh,
        sigmoid=torch.sigmoid,
        split=lambda x, n: x.chunk(n, -1),
        layer_norm=lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    )
    w = {k: torch.tensor(v, requires_grad=True) for k, v in s.cells[0].state_dict().items()}
    x, target = (torch.tensor(array).transpose(0, 1).contiguous() for array in (s.x, s.target))
    project, cell = equations(case.kind, ops, w)

    @wrap
    def loss_of() -> Any:
        h = c = x.new_zeros(case.batch, case.hidden)
        outputs = []
        for x_t in project(x).unbind():
            h, c = cell(x_t, h, c)
            outputs.append(h)
        return functional.mse_loss(torch.stack(outputs), target)

    def step() -> Any:
        for weight in w.values():
            weight.grad = None
        loss = loss_of()
        loss.backward()
        return loss, w["weight_hh"].grad

    return step


def torch_compiled(case: Case) -> Step:
    return torch_loop(case, import_torch().compile)


def torch_fused(case: Case, packed: bool = True) -> Step:
    """`nn.LSTM` or `nn.GRU`, time-major, which is how they are fastest."""
    torch, s = import_torch(), setup(case)
    module, rnn = nnrnn.to_torch(s.layer), torch.nn.utils.rnn
    module.batch_first = False
    x, target = torch.tensor(s.x).transpose(0, 1).contiguous(), torch.tensor(s.target)
    target = target if case.last_step else target.transpose(0, 1).contiguous()
    parameters = list(module.parameters())

    def step() -> Any:
        for parameter in parameters:
            parameter.grad = None
        if s.lengths is not None and packed:
            y, _ = module(rnn.pack_padded_sequence(x, s.lengths, enforce_sorted=False))
            y, _ = rnn.pad_packed_sequence(y)
        else:
            y, _ = module(x)
        loss = torch.nn.functional.mse_loss(y[-1] if case.last_step else y, target)
        loss.backward()
        return loss, module.weight_hh_l0.grad

    return step


def torch_padded(case: Case) -> Step:
    """A ragged batch run as if its padding were data. That is another function: no comparison."""
    step, expected = torch_fused(case, packed=False), torch_fused(case)()
    return lambda: step() and expected


def jax_scan(case: Case, hoist: bool = True) -> Step:
    """`jit` around `scan`, with the input's part inside the loop or before it."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", case.dtype == "float64")
    s, ops = setup(case), numpy_like(jnp, jax.nn.sigmoid)

    def direction(w: Any, x: Any, mask: Any, reverse: bool) -> Any:
        project, cell = equations(case.kind, ops, w)

        def body(state: Any, inputs: Any) -> Any:
            x_t, keep = inputs
            h, c = cell(x_t if hoist else project(x_t), *state)
            if s.lengths is None:
                return (h, c), h
            return (jnp.where(keep, h, state[0]), jnp.where(keep, c, state[1])), h * keep

        zeros = jnp.zeros((case.batch, case.hidden), case.dtype)
        inputs = project(x) if hoist else x, mask
        return jax.lax.scan(body, (zeros, zeros), inputs, reverse=reverse)[1]

    def loss_of(sides: Any, x: Any, mask: Any, target: Any) -> Any:
        y = jnp.concatenate([direction(w, x, mask, i == 1) for i, w in enumerate(sides)], -1)
        return jnp.mean(((y[-1] if case.last_step else y) - target) ** 2)

    target = s.target if case.last_step else s.target.swapaxes(0, 1)
    sides = [cell.state_dict() for cell in s.cells]
    arguments = jax.device_put((sides, s.x.swapaxes(0, 1), s.mask.T[..., None], target))
    function = jax.jit(jax.value_and_grad(loss_of))

    def step() -> Any:
        loss, grads = jax.block_until_ready(function(*arguments))
        return loss, grads[0]["weight_hh"]

    return step


def jax_scan_unhoisted(case: Case) -> Step:
    return jax_scan(case, hoist=False)


def hips_autograd(case: Case) -> Step:
    import autograd
    import autograd.numpy as xp

    s, ops = setup(case), numpy_like(xp, lambda x: 0.5 * xp.tanh(0.5 * x) + 0.5)

    @autograd.value_and_grad
    def function(w: Any) -> Any:
        project, cell = equations(case.kind, ops, w)
        h = c = np.zeros((case.batch, case.hidden), case.dtype)
        total = 0
        for t in range(case.length):
            h, c = cell(project(s.x[:, t]), h, c)
            total = total + xp.sum((h - s.target[:, t]) ** 2)
        return total / s.target.size

    weights = s.cells[0].state_dict()

    def step() -> Any:
        loss, grads = function(weights)
        return loss, grads["weight_hh"]

    return step


def infer_compiled(case: Case) -> Step:
    """With a length of 1, this is streaming: each call takes the state that the last one left."""
    s = setup(case)
    layer, state = s.layer.compile().eval(), None

    def step() -> Any:
        nonlocal state
        with nnrnn.no_grad():
            y, state = layer(s.x, state if case.length == 1 else None)
        return (y,)

    return step


def infer_jitted(case: Case) -> Step:
    s = setup(case)
    layer, state = nnrnn.jit(s.layer.eval().freeze()), None

    def step() -> Any:
        nonlocal state
        y, state = layer(s.x, state if case.length == 1 else None)
        return (y,)

    return step


def infer_onnx(case: Case) -> Step:
    """A graph of the bare LSTM node, time-major, which is how ONNX Runtime is fastest."""
    import os

    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    s, options = setup(case), onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    w = {name: np.split(value, 4) for name, value in s.cells[0].state_dict().items()}
    w = {name: np.concatenate([i, o, f, g])[None] for name, (i, f, g, o) in w.items()}
    w["bias"] = np.concatenate([w["bias"], 0 * w["bias"]], axis=1)
    names, ends = (["h", "c"], ["h_out", "c_out"]) if case.length == 1 else ([], [])
    inputs = ["x", "weight_ih", "weight_hh", "bias", "", *names]
    graph = helper.make_graph(
        [helper.make_node("LSTM", inputs, ["y", *ends], hidden_size=case.hidden)],
        "lstm",
        *(
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in part]
            for part in (["x", *names], ["y", *ends])
        ),
        [numpy_helper.from_array(value, name) for name, value in w.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x": np.ascontiguousarray(s.x.swapaxes(0, 1))}
    feed |= {name: np.zeros((1, case.batch, case.hidden), case.dtype) for name in names}

    def step() -> Any:
        y, *state = session.run(None, feed)
        feed.update(zip(names, state, strict=True))
        return (part[:, 0].swapaxes(0, 1) for part in [y])  # only for the comparison

    return step
