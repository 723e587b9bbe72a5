"""The array libraries whose code can be checked. Only the user imports PyTorch or JAX."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

from ...autograd import Array, Tensor, data_of
from ...autograd.gradients import conjugated
from ...autograd.modes import grad_mode
from ...autograd.operation import as_array
from ...autograd.tape import history
from ...autograd.transforms.higher_order import gradients
from ..numerics.problem import same
from ..report import fail

Function = Callable[[dict[str, Any]], list[Any]]  # from a library's arrays, by name, to outputs
PullBack = Callable[[list[Any]], list[Any]]  # from upstream gradients to gradients, None for zero


def is_torch(value: Any, *classes: str) -> bool:
    """Whether `value` is of one of these classes of PyTorch, such as `"nn.Module"`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, attrgetter(*classes)(torch))


def to_numpy(value: Any) -> np.ndarray:
    """A copy of any library's array. NumPy has no bfloat16, which becomes float32."""
    if is_torch(value, "Tensor"):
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

    def leaves_read(self, results: list[Any]) -> list[tuple[Any, Any]]:
        """The leaves of the results' computational graph, each after the node that reads it."""
        return []


class Tape(Library):
    name = "nnrnn's tape"

    def owns(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def wrap(self, array: Array, free: bool) -> Any:
        return Tensor(array, free)

    def settings(self) -> Any:
        return grad_mode(not self.fast)

    def _nodes(self, results: list[Any]) -> set[Any]:
        return {tensor.node for tensor in history(filter(self.owns, results))[0]}

    def leaves_read(self, results: list[Any]) -> list[tuple[Any, Any]]:
        edges = [(node, t) for node in self._nodes(results) for t in node.inputs if t is not None]
        return [(node, tensor) for node, tensor in edges if tensor.node is None]

    def vjp(
        self, function: Function, at: dict[str, Any], free: list[str], nested: bool
    ) -> PullBack:
        with grad_mode(True):
            results = function(at)
        nodes = self._nodes(results)
        self.hand_written |= {node.name for node in nodes if node.op and not node.op.built_in}

        @grad_mode(True)
        def pull_back(upstream: list[Any]) -> list[Any]:
            pairs = zip(results, upstream, strict=True)
            live = [(y, dy) for y, dy in pairs if getattr(y, "requires_grad", False)]
            seeds = [(y, conjugated(dy if nested else dy.data)) for y, dy in live]
            grads = gradients(seeds, [at[name] for name in free], nested)
            return [None if grad is None else conjugated(grad) for grad in grads]

        def twice(upstream: list[Any]) -> list[Any]:
            """The tape may run a backward pass again, so that must give the same result."""
            first = [None if grad is None else np.array(grad) for grad in pull_back(upstream)]
            for grad, again in zip(first, pull_back(upstream), strict=True):
                if grad is not None and not same(grad, again, 1e-5):
                    cause = "it changes what it saved, or draws random numbers"
                    fail("backward", f"gives another result the second time: {cause}")
            return first

        return pull_back if nested else twice


class Torch(Library):
    name = "PyTorch's autograd"

    def owns(self, value: Any) -> bool:
        return is_torch(value, "Tensor")

    def wrap(self, array: Array, free: bool) -> Any:
        return sys.modules["torch"].from_numpy(np.array(array)).requires_grad_(free).clone()

    @contextmanager
    def settings(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self.double else before)
        try:
            with (
                torch.random.fork_rng(devices=[]),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                yield
        finally:
            torch.set_default_dtype(before)

    def _nodes(self, results: list[Any]) -> set[Any]:
        found: set[Any] = set()
        frontier = {y.grad_fn for y in results if self.owns(y)}
        while frontier := frontier - found - {None}:
            found |= frontier
            frontier = {source for node in frontier for source, _ in node.next_functions}
        return found

    def leaves_read(self, results: list[Any]) -> list[tuple[Any, Any]]:
        edges = [(node, s) for node in self._nodes(results) for s, _ in node.next_functions]
        return [(node, source.variable) for node, source in edges if hasattr(source, "variable")]

    def vjp(
        self, function: Function, at: dict[str, Any], free: list[str], nested: bool
    ) -> PullBack:
        # The function may change its inputs in place, so it gets copies. Parameters are leaves.
        results = function(
            {k: t.clone() if getattr(t, "grad_fn", None) else t for k, t in at.items()}
        )
        live = [i for i, y in enumerate(results) if getattr(y, "requires_grad", False)]
        nodes = self._nodes(results)
        self.hand_written |= {n._forward_cls.__name__ for n in nodes if hasattr(n, "_forward_cls")}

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
        return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)

    def wrap(self, array: Array, free: bool) -> Any:
        return sys.modules["jax"].numpy.array(array)

    def settings(self) -> Any:
        jax = sys.modules["jax"]
        enable = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
        return enable(self.double or jax.config.jax_enable_x64)

    def prepare(self, function: Function) -> Function:
        jax = sys.modules["jax"]
        # Under a bare `jit` even a constant is a tracer, and the function might keep it in a cache.
        return jax.jit(jax.ensure_compile_time_eval()(function)) if self.fast else function

    def vjp(
        self, function: Function, at: dict[str, Any], free: list[str], nested: bool
    ) -> PullBack:
        jax, moving = sys.modules["jax"], {name: at[name] for name in free}
        if not self.hand_written:
            self.hand_written.add("")  # look only once
            # A function that branches on values cannot be traced.
            with suppress(Exception), jax.ensure_compile_time_eval():
                text = str(jax.make_jaxpr(lambda moving: function(at | moving))(moving))
                self.hand_written |= set(
                    re.findall(r"custom_(?:vjp|jvp)_call\[\s*name=(\S+)", text)
                )
        backward = jax.vjp(lambda moving: function(at | moving), moving)[1]

        def pull_back(upstream: list[Any]) -> list[Any]:
            [grads] = backward([dy.conj() for dy in upstream])  # JAX's are the conjugates of ours
            return [grads[name].conj() for name in free]

        return pull_back


def libraries_for(values: list[Any], default: list[Library]) -> list[Library]:
    """The ways to run code on these arrays and modules, best first."""
    if any(is_torch(value, "Tensor", "nn.Module") for value in values):
        return [Torch(), Torch(double=False)]
    if any(map(Jax().owns, values)):
        return [Jax(fast=True), Jax(), Jax(double=False, fast=True), Jax(double=False)]
    return default
