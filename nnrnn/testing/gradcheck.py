"""`gradcheck`: a function or module whose gradients come from nnrnn, PyTorch or JAX."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ..authorship import is_ours
from ..autograd import Array
from ..loop import scan
from ..models import Network
from ..recurrent import Cell, Layer
from ..recurrent.cell_step import has_own_backward
from .adapters.calls import Call, by_name, float_leaves, is_float, title, torch_function, widened
from .adapters.libraries import Function, Tape, to_numpy
from .adapters.modules import padding_row
from .numerics.problem import Point, Problem, TimeAxis, Values
from .numerics.verdict import judge
from .report import Report, combine, deliver, listing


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

    It runs in float64 with dropout frozen, and leaves modules, settings and random streams as they
    were. The report names every float argument and parameter that was not checked.

    Args:
        function: A function, module or `torch.autograd.Function`. The parameters of any module
            that you pass or that it calls, and any other leaves of its graph, are checked too.
        *inputs: Arrays or tensors, or dicts, lists and tuples of them. Their type selects the
            library. Integers, Python numbers and tensors that need no gradient are constants.
        order: With 2, check the second derivatives as well.
        time_axis: The axis along which the sequence runs, or a dict of them by input name.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
        **keywords: Passed on to the function. A float array among them is checked if it gets a
            gradient, and is otherwise a constant.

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
        if _takes_sequences(function):
            given = call.inputs | keywords
            sequences = by_name({name: given.get(name) for name in ("x", "xs", "mask", "reset")})
            known = {name: 1 for name in sequences if np.ndim(call.values.get(name, 0)) > 1}
            time_axis = (known or None) if time_axis is None else time_axis
        counts = ["lengths"] if _takes_sequences(function) and "lengths" in call.values else []
        report = judge(replace(problem(1), lengths=counts), time_axis)
        if order == 2 and report:
            second = judge(problem(2))
            for finding in second.findings:
                finding.name = f"second derivative, {finding.name}"
            second.notes = [f"in the second derivatives, {note}" for note in second.notes]
            report = combine({"first derivatives": report, "second derivatives": second})
        described(report, call)
    has_time = time_axis is not None
    if report.findings and _takes_sequences(function) and keywords.get("truncate"):
        report.notes.append("truncate cuts the gradient on purpose, so it is not the true one")
    elif report.findings and report.findings[0].shortest == 2 and has_time and _gates(call):
        report.notes.append("a zero state hides some faults at 1 step; check_cell avoids that")
    return deliver(report, title(subject), raise_exception)


def _takes_sequences(function: Any) -> bool:
    """Whether `function` is one of nnrnn's own, whose arguments we know."""
    return isinstance(function, Layer | Network) or function is scan


def _variables(call: Call, keywords: bool) -> list[str]:
    """The floats to check: of the parameters and the inputs, and if asked for, of the keywords."""
    flags = ("mask", "reset") if _takes_sequences(call.function) else ()
    given = call.inputs | (call.keywords if keywords else {})
    given = by_name({name: value for name, value in given.items() if name not in flags})
    floats = {k: leaf for k, leaf in call.arrays.items() if is_float(leaf) and call.values[k].size}
    marked = [name for name, leaf in floats.items() if getattr(leaf, "requires_grad", False)]
    # `requires_grad` is false by default in PyTorch, so there it marks a constant only if
    # another input has it set.
    flag_decides = isinstance(call.library, Tape) or set(marked) - set(call.held)
    names = [
        name
        for name, leaf in floats.items()
        if name in marked
        or (name in given and not (flag_decides and hasattr(leaf, "requires_grad")))
    ]
    # Python numbers are constants, unless there is nothing else to check.
    return [name for name in names if type(floats[name]) is not float] or names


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
    strict = _takes_sequences(function)  # each of their float arguments must get its gradient
    numbers = [name for name, leaf in call.arrays.items() if type(leaf) is float]
    call.free = [name for name in _variables(call, strict) if name not in numbers]
    call.discover({})
    free, padding = _variables(call, strict), _padding(call)
    for name in set(numbers) - set(free):
        del call.values[name], call.arrays[name]

    def outputs(tensors: dict[str, Any]) -> list[Any]:
        found = float_leaves(call(tensors))
        if torch_function(function):  # leave out the outputs given to `mark_non_differentiable`
            return [y for y in found if getattr(y, "requires_grad", False)]
        return found

    def problem(order: int) -> Problem:
        library, values, call.free = call.library, call.values, [*free]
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
                found = pull_back([library.wrap(u, False) for u in upstream])
                grads = {
                    name: np.zeros_like(values[name]) if grad is None else widened(grad)
                    for name, grad in zip(call.free, found, strict=True)
                }
            for name, row in padding:
                grads[name][row] = 0
            return grads

        return Problem(values, call.free, forward, backward, _gates(call))

    try:
        call.choose_library(lambda: problem(1).try_out({}))
        for name in [name for name in _variables(call, True) if name not in free]:
            free.append(name)
            if not problem(1).has_gradient(name):
                free.remove(name)
        yield call, problem
    finally:
        call.finish()


def described(report: Report, call: Call) -> Report:
    """Say in the report whose backward passes ran, and what was not checked."""
    cells = [cell for cell in call.modules if isinstance(cell, Cell) and has_own_backward(cell)]
    found = call.library.hand_written - {""}
    found |= {title(cell) for cell in cells if not is_ours(cell.step_backward)}
    report.checked = call.library.name
    if found:
        report.checked += f", with the backward pass of {listing(sorted(found))}"
    elif not (call.modules or call.function is scan):
        report.checked += ", and not any gradient that the function itself returns"
    report.unchecked = call.unchecked(call.free) + [f"{k}[{row}]" for k, row in _padding(call)]
    return report


def _padding(call: Call) -> list[tuple[str, int]]:
    """The parameters that have a padding row, each with that row."""
    rows = {id(m.weight): row for m in call.modules if (row := padding_row(m)) is not None}
    return [(k, rows[id(t)]) for k, t in call.held.items() if id(t) in rows and t.requires_grad]


def _gates(call: Call) -> dict[str, tuple[str, ...]]:
    """The gate names of each parameter that has a block of rows for every gate."""
    gates = {
        id(parameter): cell.gates
        for cell in call.modules
        if isinstance(cell, Cell) and len(cell.gates) > 1
        for parameter in cell.parameters()
        if parameter.ndim and len(parameter) / len(cell.gates) in cell.state_sizes.values()
    }
    return {name: gates[id(tensor)] for name, tensor in call.held.items() if id(tensor) in gates}
