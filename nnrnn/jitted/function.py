"""`jit`: find the program that fits a call, or else trace the function to make one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from ..autograd import Array, Backward, Tensor, data_of, needs_grad
from ..autograd.gradients import StandIn
from ..autograd.modes import complex_step, grad_mode, jit_trace, switched
from ..autograd.operation import attach
from ..autograd.transforms import forward
from ..autograd.transforms.higher_order import agree, gradients
from ..autograd.trees import leaves
from ..compiler import FoundNaN
from ..loop.by_row import by_row
from ..loop.run import always_compiled
from ..recurrent.recurrent import watcher
from ..seeding import using
from .draws import Repeating
from .program import NO_MATCH, Program, traced
from .source import Stale

_MOST_PROGRAMS = 64  # for one function; the one that was traced longest ago makes room


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function or a module as one call, with no tape and with its loops compiled.

    The function runs in Python once for each form, shape and dtype of its arguments. Later calls
    repeat what it did then, on these values as they are now: the arrays, tensors and floats among
    the arguments, the data of any tensor that it reads, the mode and dropout rate of any module,
    and the library's random numbers. Anything else that it reads from outside stays as it was.

    Args:
        function: A function or a module. It may not branch on an array, or write into one.

    Returns:
        A function that takes and gives the same. If a result needs a gradient, the whole call is
        one node on the tape.

    Example:
        ```python
        fast = nnrnn.jit(nnrnn.value_and_grad(lambda x: ((x - 3) ** 2).sum()))
        value, gradient = fast(np.zeros(2))
        assert (value, gradient.tolist()) == (18.0, [-6.0, -6.0])
        ```
    """
    if not callable(function):
        raise TypeError(f"jit takes a function or a module, but got a {type(function).__name__}")
    return _Jitted(function)


class _Jitted:
    """A function and its programs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._programs: list[Program] = []  # replaced and never changed, since threads share it
        self._is_guarded = False  # whether a gradient has ever come out NaN

    def __reduce__(self) -> Any:
        """A function that `jit` decorates is known by its name, which now names this object."""
        module = sys.modules.get(getattr(self, "__module__", ""))
        name = getattr(self, "__qualname__", "")
        return name if getattr(module, name, None) is self else (jit, (self._function,))

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if forward.levels or jit_trace.get() or by_row.get() or complex_step.get() or watcher.get():
            return self._plain(args, kwargs, [])  # which these other derivatives have to see into
        draws: list[Any] = []
        for program in self._programs:
            try:
                if (result := program(self, args, kwargs, draws)) is not NO_MATCH:
                    return result
            except Stale:
                continue
            except FoundNaN:
                self._guard()
                break
        return self._trace(args, kwargs, draws)

    def _guard(self) -> None:
        self._is_guarded, self._programs = True, []

    def _plain(self, args: Any, kwargs: dict[str, Any], draws: list[Any]) -> Any:
        """Run the function itself. Its first random numbers are those in `draws`."""
        if jit_trace.get():
            return self._function(*args, **kwargs)
        with switched(always_compiled), using(Repeating(draws)):
            return self._function(*args, **kwargs)

    def _trace(self, args: Any, kwargs: dict[str, Any], draws: list[Any]) -> Any:
        if any(isinstance(data_of(value), StandIn) for value in leaves((args, kwargs))):
            return self._plain(args, kwargs, draws)  # inside a step
        try:
            program = traced(self._function, args, kwargs, draws, self._is_guarded)
            result = program(self, args, kwargs, draws)
        except FoundNaN:
            self._guard()
            return self._trace(args, kwargs, draws)
        if result is NO_MATCH:
            raise TypeError("a jitted function may not change the mode of a module that it calls")
        self._programs = [program, *self._programs[: _MOST_PROGRAMS - 1]]
        return result

    def as_node(
        self,
        sources: Sequence[Tensor],
        results: Sequence[Array],
        backward: Backward,
        call: tuple[Any, dict[str, Any], list[Any]],
    ) -> tuple[Tensor, ...]:
        """Put a call on the tape. `call` has its arguments as they were, and its random numbers."""

        @grad_mode(True)
        def again(record: bool, *upstream: Array) -> Any:
            """The backward pass, from a run of the function itself."""
            tensors = [y for y in leaves(self._plain(*call)) if needs_grad(y)]
            if not _agree(tensors, results):
                raise RuntimeError(
                    "a jitted function had to run again for this derivative, but gave another "
                    "result. Change no parameter, and nothing else that it reads, before then."
                )
            seeds, distinct = list(zip(tensors, upstream, strict=True)), [*dict.fromkeys(sources)]
            unsent = dict(zip(distinct, gradients(seeds, distinct, record, False), strict=True))
            return [unsent.pop(source, None) for source in sources]

        def guarded_if_need_be(*upstream: Array) -> Any:
            try:
                return backward(*upstream)
            except FoundNaN:
                self._guard()
            except Stale:
                pass
            return again(False, *upstream)

        return attach(
            "jit",
            sources,
            results,
            guarded_if_need_be,
            rule=lambda *_, wanted: (None, functools.partial(again, True)),
            arrays=[source.data for source in sources],
        )


def _agree(tensors: Sequence[Tensor], arrays: Sequence[Array]) -> bool:
    """Whether these are the same results, up to rounding."""
    if [tensor.shape for tensor in tensors] != [array.shape for array in arrays]:
        return False
    return all(map(agree, tensors, arrays))
