"""A loop inside a step that is being traced or recorded, and so has no numbers to run on.

On the NumPy engine an inner loop is an ordinary one. Here it is still one op on the step's tape,
but its results are tracers: nodes of the outer graph, or entries in the outer record.
"""

from collections.abc import Sequence
from typing import Any

from ..autograd import Array, Backward, data_of, needs_grad
from ..autograd.modes import grad_mode, in_place_of_writing, jit_trace
from ..autograd.operation import attach
from ..autograd.transforms.forward import Level, innermost
from ..autograd.transforms.higher_order import gradients, variable
from ..trace.recording import RecordedTensor, note
from ..trace.tracer import Tracer
from .derivatives import Derivatives
from .in_place import allowing_writes
from .step import Arrays, Flags, Inputs, Loop, Step
from .traced.inner import prepared


def is_inner(inputs: Inputs, flags: Flags) -> bool:
    """Whether any of a loop's arguments is a tracer of a step, as opposed to one of `jit`."""
    kinds = set(map(type, map(data_of, [*inputs.flat(), *flags[2:]])))
    return any(issubclass(kind, Tracer) for kind in kinds) and not jit_trace.get()


def run_inner(
    step: Step, inputs: Inputs, flags: Flags, saves: bool = True
) -> tuple[Arrays, Arrays]:
    """`run_loop` for tracers. `saves` has no effect: the compiler drops what is never read."""
    step = allowing_writes(step) if in_place_of_writing.get() else step
    values = inputs.flat()
    sources = [value if needs_grad(value) else None for value in values]
    needed = [source is not None for source in sources]
    wanted = inputs.like(needed) if any(needed) else None
    has_tape = not any(isinstance(value, RecordedTensor) for value in values)
    if not has_tape:
        note(values)
    loop, engine = prepared(Loop(step, inputs.like(map(data_of, values)), flags, wanted), has_tape)
    dtypes = [result.dtype for result in loop.results[: len(inputs.state)]]
    if dtypes != [part.dtype for part in loop.inputs.state]:
        return run_inner(step, inputs.with_state_in(dtypes), flags)
    derivatives, count = _InnerDerivatives(loop, None, run_inner, ()), len(loop.outputs)

    if wanted and has_tape and innermost(values) is not None:
        return derivatives.with_tangents(inputs)
    results: Sequence[Any]
    results, backward = engine(loop)
    if has_tape:
        rule, arrays = derivatives.rule, loop.inputs.flat()
        tensors = attach(step.name, sources, results, backward, rule=rule, arrays=arrays)
    else:
        tensors = tuple(y.as_tensor(any(needed) and y.dtype.kind in "fc") for y in results)
    return tensors[:count], tensors[count:]


class _InnerDerivatives(Derivatives):
    """The higher derivatives of an inner loop, which need not know how many steps it takes.

    The backward pass gives `J.T @ dy`, and is made an op. If `v` is the gradient of its result,
    then that of `dy` is `J @ v`, which the loop with tangents computes. And that of the loop's
    inputs is the gradient of `dy . (J @ v)`, which is the backward pass of the loop with tangents.
    """

    def check_unchanged(self) -> None:
        """It cannot have changed, since the outer step has not yet returned."""

    def _backward(self, inputs: Inputs, dy: Arrays, dfinal: Arrays) -> Inputs:
        arguments = [*inputs.flat(), *dy, *dfinal]
        arrays = list(map(data_of, arguments))
        loop, engine = prepared(self.loop, has_tape=True)
        grads = engine(loop)[1](*arrays[len(inputs.flat()) :])
        given = [k for k, flag in enumerate(self.wanted.flat()) if flag and grads[k] is not None]

        def rule(*arguments: Any, wanted: Sequence[bool]) -> tuple[None, Backward]:
            def backward(*v: Array) -> list[Array]:
                return self._second(arguments, wanted, dict(zip(given, v, strict=True)))

            return None, backward

        needed = list(map(needs_grad, arguments))
        tensors = attach(
            self.loop.step.name,
            [value if flag else None for value, flag in zip(arguments, needed, strict=True)],
            [grads[k] for k in given],
            lambda *v: list(map(data_of, rule(*arrays, wanted=needed)[1](*v))),
            rule=rule,
            arrays=arrays,
        )
        found = dict(zip(given, tensors, strict=True))
        return inputs.like(map(found.get, range(len(grads))))

    def _second(self, arguments: Arrays, wanted: Sequence[bool], v: dict[int, Any]) -> list[Array]:
        """The gradients of the backward pass's arguments: the loop's inputs, and then `dy`."""
        count = len(self.wanted.flat())
        record = any(map(needs_grad, [*arguments, *v.values()]))
        with grad_mode(True):
            inputs = [variable(x) if wanted[k] else x for k, x in enumerate(arguments[:count])]
            with Level() as level:
                both = self.wanted.like(level.join(x, v.get(k)) for k, x in enumerate(inputs))
                y, final = self.run(self.loop.step, both, self.loop.flags)
                _, slopes = level.split_all(y + final)
            pairs = zip(slopes, arguments[count:], strict=True)
            seeds = [(slope, dy) for slope, dy in pairs if needs_grad(slope)]
        grads = iter(gradients(seeds, [x for k, x in enumerate(inputs) if wanted[k]], record))
        return [*(next(grads) if flag else None for flag in wanted[:count]), *slopes]
