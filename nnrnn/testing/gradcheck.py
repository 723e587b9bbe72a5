"""`gradcheck`: a function or module whose gradients come from nnrnn, PyTorch or JAX."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..authorship import is_ours
from ..autograd import Array
from ..loop import scan
from ..models import Network
from ..recurrent import Cell, Layer
from ..recurrent.cell_step import has_own_backward
from .adapters.calls import (
    Call,
    by_name,
    float_leaves,
    is_float,
    is_loss_and_gradient,
    title,
    torch_function,
    watch_backward,
    widened,
)
from .adapters.isolation import is_module
from .adapters.libraries import Function, Tape, to_numpy
from .numerics.problem import Point, Problem, TimeAxis, Values
from .numerics.verdict import judge
from .report import Report, combine, deliver, listing

VARIABLE_KEYWORDS = ("xs", "weights", "context", "reset_to")  # and any with "state" in its name
NONE_OF_YOURS = "in which no backward pass of yours was found"


def gradcheck(
    function: Callable[..., Any],
    /,
    *inputs: Any,
    order: int = 1,
    time_axis: TimeAxis = None,
    raise_exception: bool = True,
    **keywords: Any,
) -> Report:
    """Check the backward pass that nnrnn, PyTorch or JAX gives a function or module.

    It runs in float64 with dropout frozen, and leaves models, settings and random streams alone.

    Args:
        function: A function, module or `torch.autograd.Function`. The parameters of any module
            that you pass, or that the function refers to, are checked too.
        *inputs: Arrays or tensors, or dicts, lists and tuples of them. Their type selects the
            library. Integers, Python numbers and tensors that need no gradient are constants.
        order: With 2, check the second derivatives as well.
        time_axis: The axis along which the sequence runs, or a dict of them by input name.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
        **keywords: Passed on to the function. They are constants, except for tensors that need a
            gradient, a `state`, and the `context`, `weights` and `reset_to` of a layer or `scan`.

    Example:
        ```python
        print(nnrnn.gradcheck(nnrnn.GRU(3, 4), np.random.default_rng(0).normal(size=(2, 5, 3))))
        ```
    """
    __tracebackhide__ = True
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but got {order!r}")
    subject = function
    if torch_class := torch_function(function):
        subject, function = torch_class, torch_class.apply
    with _hints(inputs, keywords), differentiated(function, inputs, keywords) as (call, problem):
        if isinstance(function, Layer | Network) or function is scan:
            given = call.inputs | keywords
            sequences = by_name({name: given.get(name) for name in ("x", "xs", "mask", "reset")})
            known = {name: 1 for name in sequences if np.ndim(call.values.get(name, 0)) > 1}
            time_axis = (known or None) if time_axis is None else time_axis
        report = judge(problem(1), time_axis)
        if order == 2 and report:
            second = judge(problem(2))
            for finding in second.findings:
                finding.name = f"second derivative, {finding.name}"
            second.notes = [f"in the second derivatives, {note}" for note in second.notes]
            report = combine({"first derivatives": report, "second derivatives": second})
        whose_backward(report, call)
        is_bare = NONE_OF_YOURS in report.checked and not (is_module(function) or is_ours(function))
        if report and is_bare and call.result(lambda y: is_loss_and_gradient(y, inputs)):
            note = (
                "it seems to return (loss, gradient), and gradcheck does not check that "
                "gradient: use check_gradient. If these are two outputs, return them in a list"
            )
            report = Report("inconclusive", cause="nothing to check", notes=[note])
        if report and call.library.unchecked:
            shapes = sorted({str(tuple(tensor.shape)) for tensor in call.library.unchecked})
            report.verdict, report.cause = "inconclusive", "unchecked parameters"
            report.notes.append(
                f"it reads parameters that it looks up while it runs, of shape {listing(shapes)}, "
                "and their gradients were not checked. Pass their module as an argument"
            )
    has_time = time_axis is not None
    if report.findings and keywords.get("truncate"):
        report.notes.append("truncate cuts the gradient on purpose, so it is not the true one")
    elif report.findings and report.findings[0].shortest == 2 and has_time and _gates(call):
        report.notes.append("a zero state hides some faults at 1 step; check_cell avoids that")
    return deliver(report, title(subject), raise_exception)


@contextmanager
def _hints(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[None]:
    """Explain an error that may come from calling `gradcheck` as PyTorch's is called."""
    try:
        yield
    except Exception as error:
        if len(inputs) == 1 and isinstance(inputs[0], tuple):
            error.add_note("The tuple was passed on as one argument. Try gradcheck(f, *inputs).")
        if options := sorted(keywords.keys() & {"eps", "atol", "rtol"}):
            error.add_note(
                f"gradcheck has no {listing(options)}: it finds its own step sizes and tolerances, "
                "and passes other keywords on to the function."
            )
        raise


@contextmanager
def differentiated(
    function: Any, inputs: tuple[Any, ...], keywords: dict[str, Any], owner: Any = None
) -> Iterator[tuple[Call, Callable[[int], Problem]]]:
    """The call, and a function that gives the problem of its first or second derivatives."""
    call = Call(function, inputs, keywords, [Tape(fast=True), Tape()], owner)
    variable = {k: v for k, v in keywords.items() if "state" in k or k in VARIABLE_KEYWORDS}
    variable = by_name(call.inputs | variable)
    floats = {k: leaf for k, leaf in call.arrays.items() if is_float(leaf) and call.values[k].size}
    marked = [
        k for k in floats if k not in call.held and getattr(floats[k], "requires_grad", False)
    ]
    for name, leaf in floats.items():
        # `requires_grad` is false by default in PyTorch, so there it marks a constant only if
        # another input has it set.
        decides = name in call.held or marked or isinstance(call.library, Tape)
        if getattr(leaf, "requires_grad", name in variable) if decides else name in variable:
            call.free.append(name)
    # Python numbers are constants, unless there is nothing else to check.
    free = [name for name in call.free if type(floats[name]) is not float] or call.free
    call.free = free
    for name in [name for name in floats if np.isscalar(floats[name]) and name not in free]:
        del call.values[name], call.arrays[name]
    padding = [  # an embedding's padding row gets no gradient by design, so it is a constant
        (name, row)
        for _, module in call.modules
        if (row := getattr(module, "padding_id", getattr(module, "padding_idx", None))) is not None
        for name in free
        if call.held.get(name, name) is getattr(module, "weight", None)
    ]

    def outputs(tensors: dict[str, Any]) -> list[Any]:
        found = float_leaves(call(tensors))
        if torch_function(function):  # leave out the outputs given to `mark_non_differentiable`
            return [y for y in found if getattr(y, "requires_grad", False)]
        return found

    def problem(order: int) -> Problem:
        library, values = call.library, call.values
        run: Function = library.prepare(outputs)
        if order == 2:  # the function is now the backward pass, of the inputs and the upstream
            point, first = Point(problem(1)), run
            seeds = {
                f"upstream[{i}]": u for i, u in enumerate(point.shaped(point.draw(point.y.size)))
            }
            values, call.free = values | seeds, [*free, *seeds]

            def run(tensors: dict[str, Any]) -> list[Any]:
                grads = library.vjp(first, tensors, free, True)([tensors[name] for name in seeds])
                return [
                    0 * tensors[k] if g is None else g for k, g in zip(free, grads, strict=True)
                ]

        @contextmanager
        def running(values: Values) -> Iterator[dict[str, Any]]:
            for name, row in padding:
                values[name][row] = call.values[name][row]
            with call.running(values) as tensors:
                yield tensors

        def forward(values: Values) -> list[Array]:
            with running(values) as tensors:
                return [to_numpy(y) for y in run(tensors)]

        def backward(values: Values, upstream: list[Array]) -> Values:
            with running(values) as tensors:
                pull_back = library.vjp(run, tensors, call.free, False)

                def gradients(seeds: list[Any]) -> Values:
                    pairs = zip(call.free, pull_back(seeds), strict=True)
                    return {
                        k: np.zeros_like(values[k]) if g is None else widened(g) for k, g in pairs
                    }

                grads = watch_backward(gradients, [library.wrap(u, False) for u in upstream], {})
            for name, row in padding:
                grads[name][row] = 0
            return grads

        return Problem(values, call.free, forward, backward, _gates(call))

    with call:
        call.choose_library(lambda: problem(1).try_out({}))
        yield call, problem


def whose_backward(report: Report, call: Call) -> Report:
    """Name in the report the hand-written backward passes that ran, also those inside a step."""
    found = call.library.hand_written - {""}
    for _, value in call.reach:
        is_op = inspect.isfunction(value) and hasattr(value, "rule")
        is_cell = isinstance(value, Cell) and has_own_backward(value)
        if (is_op or is_cell) and not is_ours(value.step_backward if is_cell else value):
            found.add(title(value))
    yours = f"with the backward pass of {listing(sorted(found))}" if found else NONE_OF_YOURS
    report.checked = f"{call.library.name}, {yours}"
    return report


def _gates(call: Call) -> dict[str, tuple[str, ...]]:
    """The gate names of each parameter that has a block of rows for every gate."""
    gates = {
        id(parameter): cell.gates
        for _, cell in call.modules
        if isinstance(cell, Cell) and len(cell.gates) > 1
        for parameter in cell.parameters()
        if parameter.ndim and len(parameter) / len(cell.gates) in cell.state_sizes.values()
    }
    return {name: gates[id(tensor)] for name, tensor in call.held.items() if id(tensor) in gates}
