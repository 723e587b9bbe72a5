"""Lets a trace hear of the tensors, ops and modes that a function reads.

A function finds its parameters wherever it likes, so only `Tensor` itself can tell that one is
read. To keep that cost and that code off the plain path, the classes get their hooks only while
some thread is tracing. In any other thread the hooks do nothing.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..autograd import Tensor, data_of, needs_grad
from ..autograd.modes import jit_trace
from ..nn import Module, Parameter
from .trace import Traced, refuse, watching

_lock = threading.Lock()
_tracing = 0  # how many traces are running
_slot: Any = vars(Tensor)["data"]


def _data_property(plain: Any) -> property:
    def read(tensor: Tensor) -> Any:
        data, trace = plain.__get__(tensor), watching.get()
        return data if trace is None else trace.data_of(tensor, data)

    def write(tensor: Tensor, data: Any) -> None:
        if trace := watching.get():
            data = trace.new_data(tensor, data, is_new=not _has_data(tensor))
        plain.__set__(tensor, data)

    return property(read, write)


def _has_data(tensor: Tensor) -> bool:
    try:
        return _slot.__get__(tensor) is not None
    except AttributeError:
        return False


def _hooks() -> dict[tuple[type, str], Any]:
    initialise, backward = Tensor.__init__, Tensor.backward
    mode, copy = vars(Module)["training"], Module.with_members

    def new_tensor(tensor: Tensor, data: Any, requires_grad: bool = False) -> None:
        if isinstance(values := data_of(data), Traced) and not needs_grad(data):
            initialise(tensor, values.example, requires_grad)
            tensor.data = values.astype(tensor.dtype)
        else:
            initialise(tensor, data, requires_grad)

    def no_backward(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        if jit_trace.get():
            refuse(
                "calls backward(), which writes to .grad. Use nnrnn.value_and_grad or nnrnn.grad"
            )
        backward(tensor, *args, **kwargs)

    def intercept(_: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        trace = jit_trace.get()
        return NotImplemented if trace is None else trace.op(op, args, kwargs)

    def training(module: Module) -> bool:
        if trace := watching.get():
            trace.modes[id(module)] = module, mode.__get__(module)
        return mode.__get__(module)  # type: ignore[no-any-return]

    def with_members(module: Module, contents: dict[str, Any]) -> Module:
        training(module)  # a step reads the mode of this copy
        return copy(module, contents)

    return {
        (Tensor, "data"): _data_property(_slot),
        (Parameter, "data"): _data_property(vars(Parameter)["data"]),
        (Tensor, "__init__"): new_tensor,
        (Tensor, "backward"): no_backward,
        (Tensor, "intercept"): intercept,
        (Traced, "intercept"): intercept,
        (Module, "training"): property(training, mode.fset),
        (Module, "with_members"): with_members,
    }


_HOOKS = _hooks()
_PLAIN = {(kind, name): vars(kind).get(name) for kind, name in _HOOKS}


@contextmanager
def hooks_in_place() -> Iterator[None]:
    """Give the classes their hooks inside a `with` block."""
    _count(+1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _tracing
    with _lock:
        _tracing += change
        for (kind, name), value in (_HOOKS if _tracing else _PLAIN).items():
            setattr(kind, name, value)
