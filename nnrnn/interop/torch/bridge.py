# mypy: allow-subclassing-any
"""What `in_torch` builds. Our whole tape becomes one node in PyTorch's computational graph."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ...autograd import Tensor
from ...autograd.gradients import conjugated
from ...autograd.modes import grad_mode
from ...autograd.tape import backpropagate
from ...autograd.tensor import wrap
from ...autograd.trees import leaves, map_leaves, walk
from ...nn import Module, Parameter, functional_call, seeded

#: Each of our tensors that a call reads, with the PyTorch tensor that receives its gradient.
Sources = dict[Tensor, Any]

#: The hooks that only compute a weight from other tensors.
_REPARAMETRISATIONS = BasePruningMethod, SpectralNorm, WeightNorm

# An input of every recorded call, so that PyTorch visits it even if no other needs a gradient.
_ANCHOR = torch.zeros(0, requires_grad=True)


# `torch.compile` then compiles the model around a call, and runs the call itself as it is.
_not_compiled = torch.compiler.disable(reason="nnrnn's in_torch runs outside PyTorch's graph")


def _refuse_transform(*_: Any) -> NoReturn:
    raise RuntimeError(
        "in_torch runs nnrnn's own code, which gives PyTorch only values and first derivatives "
        "in reverse mode. It cannot run under torch.func's transforms, forward mode, batched "
        "gradients, create_graph=True, tracing or export. Use backward() or torch.autograd.grad."
    )


@_not_compiled  # type: ignore[untyped-decorator]
def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a function of our tensors on PyTorch's."""
    return _call(function, {}, args, kwargs)


def _call(function: Callable[..., Any], sources: Sources, args: Any, kwargs: Any) -> Any:
    def to_ours(value: Any) -> Any:
        is_theirs = isinstance(value, torch.Tensor | torch.fx.Proxy)
        return _as_leaf(value, sources) if is_theirs else value

    args, kwargs = map_leaves(to_ours, (args, kwargs))
    # Noise follows PyTorch's generator, which its gradient checkpointing rewinds to repeat a call.
    # The seed comes from a copy of that generator, which itself moves on only if noise is drawn.
    seed = torch.randint(2**62, (), generator=torch.default_generator.clone_state(), device="cpu")
    with grad_mode(torch.is_grad_enabled()), seeded(int(seed)) as rng:
        before = rng.bit_generator.state
        result = function(*args, **kwargs)
    if rng.bit_generator.state != before:
        torch.randint(2**62, (), device="cpu")

    outputs = [value for value in leaves(result) if isinstance(value, Tensor)]
    converted = iter(_Tape.apply(outputs, list(sources), _ANCHOR, *sources.values()))

    def to_theirs(value: Any) -> Any:
        if isinstance(value, Tensor):
            return next(converted)
        return _copied(value) if isinstance(value, np.ndarray | np.generic) else value

    return map_leaves(to_theirs, result)


def _as_leaf(tensor: Any, sources: Sources) -> Any:
    """A float tensor as ours, recorded in `sources`. Ids, lengths and masks become arrays."""
    values = _values(tensor)
    if values.dtype.kind not in "fc":
        return values
    recorded = tensor.requires_grad and torch.is_grad_enabled()
    leaf = wrap(values.copy() if recorded else values, recorded)
    sources[leaf] = tensor
    return leaf


def _values(tensor: Any) -> Any:
    """An array that shares the tensor's memory."""
    if (
        isinstance(tensor, torch.fx.Proxy)
        or torch.jit.is_tracing()
        or get_proxy_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    ):  # PyTorch would not see what is done with the array, and would take the result as constant
        _refuse_transform()
    if not tensor.is_cpu:
        raise ValueError(
            f"in_torch computes on the CPU, but got a tensor on the device {tensor.device}. "
            "Keep this part of the model on the CPU, and pass it tensor.cpu()."
        )
    if tensor.dtype in (torch.float16, torch.bfloat16):
        raise TypeError(
            f"in_torch computes in float32 or float64, but got a tensor of {tensor.dtype}. "
            "Keep this part of the model in float32, and pass it tensor.float()."
        )
    return tensor.numpy(force=True)


def _copied(values: Any) -> Any:
    """A copy, since PyTorch may write in place to values that our backward pass still needs."""
    return torch.from_numpy(np.array(values, order="C"))


class _Tape(torch.autograd.Function):
    """The node in PyTorch's graph. Our function has already computed `outputs` from `inputs`."""

    jvp = staticmethod(_refuse_transform)

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> Any:
        ctx.outputs, ctx.inputs = outputs, inputs
        ctx.set_materialize_grads(False)
        results = [_copied(output.data) for output in outputs]
        pairs = zip(results, outputs, strict=True)
        ctx.mark_non_differentiable(*(result for result, ours in pairs if not ours.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        if torch.is_grad_enabled():
            _refuse_transform()
        if ctx.outputs is None:
            raise RuntimeError(
                "backward() reached a result of in_torch whose graph an earlier backward() has "
                "freed. Carry on from in_torch(nnrnn.detach)(state), or pass retain_graph=True."
            )
        pairs = zip(ctx.outputs, upstream, strict=True)
        seeds = [
            (y, conjugated(_values(dy))) for y, dy in pairs if dy is not None and y.requires_grad
        ]
        retain = torch._C._autograd._get_current_graph_task_keep_graph()
        found = backpropagate(seeds, retain_graph=retain, copy=True)
        totals = {leaf: conjugated(total) for leaf, total in found.items()}
        grads = [totals.pop(leaf, None) for leaf in ctx.inputs]
        for leaf, total in totals.items():  # our tensors that the function refers to by itself
            leaf.backward(total)
        if not retain:
            ctx.outputs = ctx.inputs = None
        return None, None, None, *(g if g is None else torch.from_numpy(g) for g in grads)


class _Shared:
    """A parameter of ours and one of PyTorch's, which hold the same memory."""

    def __init__(self, ours: Parameter) -> None:
        self.ours, self.array = ours, ours.data
        self.theirs = torch.nn.Parameter(torch.from_numpy(ours.data), ours.requires_grad)

    def share(self) -> None:
        """If either side has been given new memory, have the other follow it."""
        values = _values(self.theirs)
        if values.__array_interface__ != self.array.__array_interface__:
            self.ours.data = values
        elif self.ours.data is not self.array:
            self.theirs.data = torch.from_numpy(self.ours.data)
        self.array, self.ours.requires_grad = self.ours.data, self.theirs.requires_grad


class _Part(torch.nn.Module):
    """Holds the parameters of one part of our module, and passes its mode on. It is never called.

    Args:
        ours: Our modules at and below this part.
    """

    def __init__(self, ours: list[Module]) -> None:
        super().__init__()
        self._ours, self.training = ours, all(module.training for module in ours)

    def train(self, mode: bool = True) -> Any:
        for module in self._ours:
            module.training = mode
        return super().train(mode)


def _run_hooks(name: str, part: Any) -> None:
    """Have PyTorch's reparametrisations set the part's weights, and refuse what needs a call."""
    before = list(part._forward_pre_hooks.values())
    if (
        not isinstance(part, _Part)
        or not all(isinstance(hook, _REPARAMETRISATIONS) for hook in before)
        or part._forward_hooks
        or part._backward_hooks
        or part._backward_pre_hooks
    ):
        raise RuntimeError(
            f"in_torch runs its module as a whole, so it would ignore the hook or module that was "
            f"put on its part {name!r}. Put that on the whole, or give the part its own in_torch."
        )
    for hook in before:
        hook(part, ())


class TorchModule(_Part):
    """One of our modules as PyTorch's, with the same parameters under the same names.

    Attributes:
        original: Our module.
    """

    def __init__(self, module: Module) -> None:
        super().__init__([part for _, part in module.named_modules()])
        self.original, self.training = module, module.training
        pairs = {ours: _Shared(ours) for ours in module.parameters()}
        self._pairs = {name: pairs[p] for name, p in walk(module) if isinstance(p, Parameter)}
        for name, pair in self._pairs.items():  # a tied parameter has several names
            holder, (*path, key), prefix = self, name.split("."), ""
            for step in path:
                prefix += f"{step}."
                if step not in dict(holder.named_children()):
                    below = [m for n, m in module.named_modules() if f"{n}.".startswith(prefix)]
                    holder.add_module(step, _Part(below))
                holder = holder.get_submodule(step)
            holder.register_parameter(key, pair.theirs)
        self._parts = [name for name, _ in self.named_modules() if name]
        self.register_load_state_dict_post_hook(TorchModule._share_again)

    def _tensor(self, name: str) -> Any:
        path, _, key = name.rpartition(".")
        return getattr(self.get_submodule(path), key)

    @_not_compiled  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for name in self._parts:
            _run_hooks(name, self.get_submodule(name))
        sources: Sources = {}
        used: dict[_Shared, Any] = {}
        replaced = {}
        for name, pair in self._pairs.items():
            tensor = self._tensor(name)
            if pair in used and used[pair] is not tensor:
                raise RuntimeError(f"in_torch cannot replace the tied {name} in one place only")
            if tensor is pair.theirs:
                pair.share()
                sources[pair.ours] = tensor
            elif pair not in used:  # as by `functional_call`, pruning or a parametrisation
                replaced[name] = _as_leaf(tensor, sources)
            used[pair] = tensor
        run = partial(functional_call, self.original, replaced) if replaced else self.original
        return _call(run, sources, args, kwargs)

    def _share_again(self, *_: Any) -> None:
        """Follow a conversion, a copy or a load, each of which may replace the parameters."""
        for name, pair in self._pairs.items():
            if isinstance(tensor := self._tensor(name), torch.nn.Parameter):
                pair.theirs = tensor
                pair.share()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        for pair in list(self._pairs.values())[:1]:  # refuse a GPU or half precision, unchanged
            _values(fn(pair.theirs.detach().clone()))
        self._share_again()
        super()._apply(fn, recurse)
        self._share_again()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._share_again()
