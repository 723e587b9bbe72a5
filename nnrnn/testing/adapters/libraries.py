"""The array libraries whose code can be checked. Only the user imports PyTorch or JAX."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ...authorship import is_ours, package_of
from ...autograd import Array, Tensor, data_of
from ...autograd.modes import grad_mode
from ...autograd.operation import as_array
from ...autograd.tensor import conjugated
from ...autograd.transforms.higher_order import gradients
from ...nn import Module

Function = Callable[[dict[str, Any]], list[Any]]  # from a library's arrays, by name, to outputs
PullBack = Callable[[list[Any]], list[Any]]  # from upstream gradients to gradients, None for zero


def _comes_from(value: Any, *packages: str) -> bool:
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return any(package_of(kind) in packages for kind in kinds)


def to_numpy(value: Any) -> np.ndarray:
    """A copy of any library's array. NumPy has no bfloat16, which becomes float32."""
    if _comes_from(value, "torch"):
        value = value.float() if "bfloat" in str(value.dtype) else value
        value = value.to_dense().numpy(force=True)
    array = np.array(data_of(as_array(value)))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


@dataclass
class Library:
    """One way to run the user's code. This base class passes NumPy's own arrays."""

    double: bool = True  # in double precision, or else in that of the user's arrays
    fast: bool = False  # forward passes skip the tape in nnrnn, and use `jit` in JAX
    hand_written: set[str] = field(default_factory=set)  # the backward passes that `vjp` met
    unchecked: set[Any] = field(default_factory=set)  # leaves that it read but was not given
    _last_reads: set[tuple[Any, Any]] = field(default_factory=set)
    name: ClassVar[str] = "NumPy"

    def owns(self, value: Any) -> bool:
        """Whether `value` is one of the library's own tensors."""
        return False

    def wrap(self, array: Array, free: bool) -> Any:
        """A tensor of these values, which needs a gradient if it is `free`."""
        return array

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Set the library up for one call, and then put its settings back."""
        yield

    def prepare(self, function: Function) -> Function:
        """`function`, ready to be called many times."""
        return function

    def vjp(
        self, function: Function, at: dict[str, Any], free: list[str], nested: bool
    ) -> PullBack:
        """Run `function`, and return its backward pass. A `nested` one is differentiable."""
        raise NotImplementedError

    def _note_leaves(self, reads: set[tuple[Any, Any]], at: dict[str, Any]) -> None:
        """From the `(node, leaf)` pairs of one call's graph, find the leaves that go unchecked.

        Those are read anew by each call and outlast it. A leaf that the function makes itself does
        not outlast it, and one behind a tensor that was computed beforehand is not read anew.
        A nested `vjp` is part of the call around it, and so must not count as a call of its own.
        """
        old_nodes = {node for node, _ in self._last_reads}
        lasting = {id(leaf) for _, leaf in self._last_reads} - set(map(id, at.values()))
        self.unchecked |= {t for node, t in reads if node not in old_nodes and id(t) in lasting}
        self._last_reads = reads


def _graph(nodes: Iterable[Any], inputs: Callable[[Any], Iterable[Any]]) -> set[Any]:
    """These nodes of a computational graph, and all that they depend on."""
    found: set[Any] = set()
    frontier = set(nodes)
    while frontier := frontier - found - {None}:
        found |= frontier
        frontier = {source for node in frontier for source in inputs(node)}
    return found


class Tape(Library):
    name = "nnrnn's tape"

    def owns(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def wrap(self, array: Array, free: bool) -> Any:
        return Tensor(array, free)

    def settings(self) -> Any:
        return grad_mode(not self.fast)

    def vjp(
        self, function: Function, at: dict[str, Any], free: list[str], nested: bool
    ) -> PullBack:
        with grad_mode(True):
            results = function(at)
        ends = (y.node for y in results if self.owns(y))
        nodes = _graph(ends, lambda node: (t.node for t in node.inputs if t is not None))
        self.hand_written |= {n.name for n in nodes if n.backward and not is_ours(n.backward)}
        if not nested:
            edges = [(node, t) for node in nodes for t in node.inputs if t is not None]
            self._note_leaves({(node, t) for node, t in edges if not t.node}, at)

        @grad_mode(True)
        def pull_back(upstream: list[Any]) -> list[Any]:
            pairs = zip(results, upstream, strict=True)
            live = [(y, dy) for y, dy in pairs if getattr(y, "requires_grad", False)]
            seeds = [(y, conjugated(dy if nested else dy.data)) for y, dy in live]
            grads = gradients(seeds, [at[name] for name in free], nested)
            return [None if grad is None else conjugated(grad) for grad in grads]

        return pull_back


class Torch(Library):
    name = "PyTorch's autograd"

    def owns(self, value: Any) -> bool:
        return isinstance(value, sys.modules["torch"].Tensor)

    def wrap(self, array: Array, free: bool) -> Any:
        return sys.modules["torch"].from_numpy(np.array(array)).requires_grad_(free).clone()

    @contextmanager
    def settings(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self.double else before)
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                yield
        finally:
            torch.set_default_dtype(before)

    def vjp(
        self, function: Function, at: dict[str, Any], free: list[str], nested: bool
    ) -> PullBack:
        # The function may change its inputs in place, so it gets copies. Parameters are leaves.
        results = function(
            {k: t.clone() if getattr(t, "grad_fn", None) else t for k, t in at.items()}
        )
        live = [i for i, y in enumerate(results) if getattr(y, "requires_grad", False)]
        ends = (results[i].grad_fn for i in live)
        nodes = _graph(ends, lambda node: (source for source, _ in node.next_functions))
        self.hand_written |= {n._forward_cls.__name__ for n in nodes if hasattr(n, "_forward_cls")}
        if not nested:
            edges = [(node, source) for node in nodes for source, _ in node.next_functions]
            self._note_leaves({(n, s.variable) for n, s in edges if hasattr(s, "variable")}, at)

        def pull_back(upstream: list[Any]) -> Any:
            autograd, sources = sys.modules["torch"].autograd, [at[name] for name in free]
            outputs, seeds = [results[i] for i in live], [upstream[i] for i in live]
            if nested:
                return autograd.grad(outputs, sources, seeds, create_graph=True, allow_unused=True)
            # Use `backward`, not `grad`: a reversible block or a checkpoint writes `.grad` itself.
            leaves = {node.variable for node in nodes if hasattr(node, "variable")}
            before = {tensor: tensor.grad for tensor in leaves - {*sources}}
            for tensor in (*sources, *before):
                tensor.retain_grad()
                tensor.grad = None
            try:
                autograd.backward(outputs, seeds, retain_graph=True)
                return [tensor.grad for tensor in sources]
            finally:
                for tensor, grad in before.items():
                    tensor.grad = grad

        return pull_back


class Jax(Library):
    name = "JAX's reverse mode"

    def owns(self, value: Any) -> bool:
        return isinstance(value, sys.modules["jax"].Array)

    def wrap(self, array: Array, free: bool) -> Any:
        return sys.modules["jax"].numpy.array(array)

    def settings(self) -> Any:
        jax = sys.modules["jax"]
        enable = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
        return enable(self.double or jax.config.jax_enable_x64)

    def prepare(self, function: Function) -> Function:
        return sys.modules["jax"].jit(function) if self.fast else function

    def vjp(
        self, function: Function, at: dict[str, Any], free: list[str], nested: bool
    ) -> PullBack:
        jax, moving = sys.modules["jax"], {name: at[name] for name in free}
        if not self.hand_written:
            self.hand_written.add("")  # look only once
            with suppress(Exception):  # a function that branches on values cannot be traced
                text = str(jax.make_jaxpr(lambda moving: function(at | moving))(moving))
                self.hand_written |= set(
                    re.findall(r"custom_(?:vjp|jvp)_call\[\s*name=(\S+)", text)
                )
        backward = jax.vjp(lambda moving: function(at | moving), moving)[1]

        def pull_back(upstream: list[Any]) -> list[Any]:
            [grads] = backward([dy.conj() for dy in upstream])  # JAX's are the conjugates of ours
            return [grads[name].conj() for name in free]

        return pull_back


def libraries_for(function: Any, inputs: dict[str, Any], default: list[Library]) -> list[Library]:
    """The ways to run `function`, best first. The first that works is taken."""
    values = [function, getattr(function, "__self__", None), *inputs.values()]
    if isinstance(function, Module):
        return default
    if any(_comes_from(value, "torch") for value in values):
        return [Torch(), Torch(double=False)]
    if any(_comes_from(value, "jax", "jaxlib") for value in values):
        return [Jax(fast=True), Jax(), Jax(double=False, fast=True), Jax(double=False)]
    return default
