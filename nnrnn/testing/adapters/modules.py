"""The modules of nnrnn and of PyTorch: which ones a function calls, and what they hold."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ...autograd import data_of
from ...autograd.trees import leaves, walk
from ...checkpoint.snapshot import Snapshot
from ...nn import Embedding, Module
from ...trace.tracer import Tracer
from .libraries import is_torch

_one_watcher = threading.RLock()


def is_module(value: Any) -> bool:
    """Whether `value` is a module of nnrnn or of PyTorch."""
    return isinstance(value, Module) or is_torch(value, "nn.Module")


def arrays_of(module: Any) -> list[tuple[str, Any]]:
    """A module's parameters and its other arrays, by name."""
    if isinstance(module, Module):
        return [(name, value) for name, value in walk(module) if not is_module(value)]
    return [*module.named_parameters(), *module.named_buffers()]


def padding_row(module: Any) -> int | None:
    """The row of an embedding's `weight` that gets no gradient by design."""
    if is_torch(module, "nn.Embedding", "nn.EmbeddingBag"):
        return module.padding_idx  # type: ignore[no-any-return]
    return module.padding_id if isinstance(module, Embedding) else None


def remember(module: Any) -> list[Callable[[], Any]]:
    """Functions that put a module's state back as it is now, if they are called last to first."""
    if isinstance(module, Module):
        state = Snapshot(module)
        undo = [partial(vars(m).update, dict(vars(m))) for _, m in module.named_modules()]
        return [state.restore, *undo]
    # Each call gets a copy of a buffer's values, so only its place must be remembered.
    buffers = ((m, *each) for m in module.modules() for each in m.named_buffers(recurse=False))
    return [partial(setattr, *buffer) for buffer in buffers]


@contextmanager
def watching(notice: Callable[[Any], None]) -> Iterator[None]:
    """Tell `notice` of each module before this thread calls it, and of each PyTorch leaf it reads.

    `Module` has no hook for this, so that an ordinary call stays one line: its `__call__` is
    wrapped for the length of the block.
    """
    thread = threading.get_ident()

    def before(module: Any, *_: Any) -> None:
        if threading.get_ident() == thread:
            notice(module)

    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        # A loop traces its step on a copy of the module, which has no values to check or put back.
        if not any(isinstance(data_of(value), Tracer) for _, value in walk(module)):
            before(module)
        return plain_call(module, *args, **kwargs)

    with _one_watcher, ExitStack() as undo:
        plain_call, Module.__call__ = Module.__call__, call  # type: ignore[method-assign,assignment]
        undo.callback(setattr, Module, "__call__", plain_call)
        if torch := sys.modules.get("torch"):
            undo.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(before))
            undo.enter_context(_noticing_leaves(torch, notice))
        yield


def _noticing_leaves(torch: Any, notice: Callable[[Any], None]) -> Any:
    """A mode of PyTorch's that reports the dense leaves which it did not see being made."""
    made: dict[int, Any] = {}

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
            for value in leaves([args, kwargs]):
                is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
                if is_dense and value.is_leaf and id(value) not in made:
                    notice(value)
            result = function(*args, **kwargs or {})
            made.update((id(value), value) for value in leaves(result))
            return result

    return Mode()
