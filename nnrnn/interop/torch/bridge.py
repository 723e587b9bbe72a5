# mypy: allow-subclassing-any
"""What `in_torch` builds. Our whole tape becomes one node in PyTorch's computational graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...autograd import Tensor
from ...autograd.modes import grad_mode
from ...autograd.tape import backpropagate
from ...autograd.tensor import conjugated, wrap
from ...autograd.trees import bind, leaves, map_leaves, walk
from ...nn import Module, Parameter, seeded

#: Each of our tensors that a call reads, with the PyTorch tensor that receives its gradient.
Sources = dict[Tensor, Any]

# An input of every recorded call, so that PyTorch visits it even if no other needs a gradient.
_ANCHOR = torch.zeros((), requires_grad=True)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a function of our tensors on PyTorch's."""
    return _call(function, {}, args, kwargs)


def _call(function: Callable[..., Any], sources: Sources, args: Any, kwargs: Any) -> Any:
    def to_ours(value: Any) -> Any:
        return _as_leaf(value, sources) if isinstance(value, torch.Tensor) else value

    args, kwargs = map_leaves(to_ours, args), map_leaves(to_ours, kwargs)
    # Noise follows PyTorch's generator, which its gradient checkpointing rewinds to repeat a call.
    with grad_mode(torch.is_grad_enabled()), seeded(int(torch.randint(2**62, ()))):
        result = function(*args, **kwargs)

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
    if not tensor.is_cpu:
        raise ValueError(
            f"nnrnn computes on the CPU, but got a tensor on the device {tensor.device}. Keep this "
            "part of the model on the CPU, and pass it tensor.cpu(), which is differentiable."
        )
    if tensor.dtype in (torch.float16, torch.bfloat16):
        raise TypeError(
            f"nnrnn computes in float32 or float64, but got a tensor of {tensor.dtype}. "
            "Pass tensor.float()."
        )
    return tensor.numpy(force=True)


def _copied(values: Any) -> Any:
    """A copy, since PyTorch may write in place to values that our backward pass still needs."""
    return torch.from_numpy(np.array(values, order="C"))


class _Tape(torch.autograd.Function):
    """The node in PyTorch's graph. Our function has already computed `outputs` from `inputs`."""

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
            raise RuntimeError(
                "in_torch gives first derivatives only, but this backward pass has "
                "create_graph=True. Take the inner derivative with nnrnn.grad, inside the function."
            )
        if ctx.outputs is None:
            raise RuntimeError(
                "backward() reached a result of in_torch whose graph an earlier backward() has "
                "freed. Detach a state that is carried on, or pass retain_graph=True."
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


@dataclass(eq=False)
class _Shared:
    """A parameter of ours and one of PyTorch's, which hold the same memory."""

    ours: Parameter
    theirs: Any
    array: Any = None
    address: int = 0

    def share(self) -> None:
        """If either side has been given new memory, have the other follow it."""
        if self.theirs.data_ptr() != self.address or not self.theirs.is_cpu:
            self.ours.data = _values(self.theirs)
        elif self.ours.data is not self.array:
            self.theirs.data = torch.from_numpy(self.ours.data)
        self.array, self.address = self.ours.data, self.theirs.data_ptr()
        self.ours.requires_grad = self.theirs.requires_grad


class TorchModule(torch.nn.Module):
    """One of our modules as PyTorch's, with the same parameters under the same names.

    Attributes:
        original: Our module.
    """

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.original, self.training = module, module.training
        self._places: list[tuple[str, Any, str, _Shared]] = []  # a tied parameter has several
        pairs: dict[Parameter, _Shared] = {}
        for name, ours in walk(module):
            if not isinstance(ours, Parameter):
                continue
            if ours not in pairs:
                theirs = torch.nn.Parameter(torch.from_numpy(ours.data), ours.requires_grad)
                pairs[ours] = _Shared(ours, theirs, ours.data, theirs.data_ptr())
            holder, (*path, key) = self, name.split(".")
            for part in path:
                if part not in dict(holder.named_children()):
                    holder.add_module(part, torch.nn.Module())
                holder = holder.get_submodule(part)
            holder.register_parameter(key, pairs[ours].theirs)
            self._places.append((name, holder, key, pairs[ours]))
        self.register_load_state_dict_post_hook(TorchModule._share_again)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        sources: Sources = {}
        replaced = {}
        for name, holder, key, pair in self._places:
            if (tensor := getattr(holder, key)) is pair.theirs:
                pair.share()
                sources[pair.ours] = tensor
            else:  # as by `torch.func.functional_call`, or a parametrisation
                values = _values(tensor)
                replaced[name] = Parameter(values, tensor.requires_grad, dtype=values.dtype)
                sources[replaced[name]] = tensor
        module = bind(self.original, replaced) if replaced else self.original
        return _call(module, sources, args, kwargs)

    def train(self, mode: bool = True) -> Any:
        self.original.train(mode)
        return super().train(mode)

    def _share_again(self, *_: Any) -> None:
        """Follow a conversion, a copy or a load, each of which may replace the parameters."""
        for _name, holder, key, pair in self._places:
            if isinstance(tensor := getattr(holder, key), torch.nn.Parameter):
                pair.theirs = tensor
                pair.share()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        for *_, pair in self._places[:1]:  # refuse a GPU or half precision before any change
            _values(fn(pair.theirs.detach().clone()))
        self._share_again()
        super()._apply(fn, recurse)
        self._share_again()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._share_again()
