"""The four rules of a step, checked before a loop first runs it.

Both engines rely on those rules, since they step only the unmasked rows, share rows out among
threads, keep arrays for the backward pass without copying them, and trace or repeat a step at will.

The tracers themselves refuse an `if` on a value and a result that mixes rows, and a recording
refuses a write to an array that is read again (see in_place.py).
Whatever else varies shows when two traces, on batches of different sizes, give different graphs.
A step that cannot be traced is tried on a few of its real rows instead.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...autograd import Array, data_of, needs_grad
from ...autograd.gradients import read_only
from ...autograd.trees import Branch, leaves, walk
from ...seeding import generator, seeded
from ...trace import CellRuleError, CompileError, Tracing
from ...trace.errors import OVERWRITING, Unfinished, broken, reads_overwritten
from ...trace.graph import T, nodes_of
from ...trace.unbatched import Unbatched, ancestors
from ..step import Arrays, Inputs, Loop, Result, precision_of
from .sweeps import tracers_for


class Traced(NamedTuple):
    """What a trace shows about a step."""

    results: list[Result]
    guards: list[Unbatched]  # values whose shape may change with the values of the weights
    weights: Arrays  # the tracers that those are computed from


def check_step(loop: Loop, batches: Iterable[int]) -> Traced | None:
    """Raise a `CellRuleError` that names the rule, if the loop's step breaks one.

    Its graph must be the same for these sizes of batch as for `step.rows`.
    Returns None if it has no graph.
    """
    try:
        return _by_tracing(loop, batches)
    except CellRuleError as error:
        if "rows are independent" in str(error):
            _check_repeats(loop)
        raise
    except Exception:  # if it is the step's own fault, real rows will show it
        pass
    if loop.step.vectorized:
        _by_running(loop)
    return None


def try_step(loop: Loop, now: Inputs) -> tuple[Arrays, Arrays]:
    """One step's values, and the gradients from a hand-written backward pass."""
    step = loop.step
    model = step.bind(now.weights)
    parts = [("", model), *walk(model)]
    before = [(name, part, dict(vars(part))) for name, part in parts if isinstance(part, Branch)]
    x = (step.project(model, now.x[0]), *now.x[1:]) if step.project else now.x
    if step.check:
        values, grads = step.check(model, x, now.state, now.context, loop.wanted)
    else:
        values, grads = step.rule(model, x, now.state, now.context)[0], ()
    if any(map(needs_grad, [*values, *x])):
        reads_outside_tensor()
    for path, part, old in before:
        for name, value in vars(part).items():
            is_cached = isinstance(getattr(type(part), name, None), cached_property)
            if value is not old.get(name) and not is_cached:
                broken(
                    OVERWRITING,
                    f"it assigns to {'.'.join(filter(None, ['self', path, name]))}, which would "
                    "not last until the next step. Make it part of the state, or of Saved(...).",
                )
    return tuple(map(data_of, values)), grads


def results_of_step(values: Arrays, state: Arrays, precision: np.dtype) -> list[Result]:
    """Floats take the step's precision, and each part of the state keeps its dtype if it can."""
    kinds = {"f": precision, "c": np.result_type(precision, np.complex64)}
    dtypes = [kinds.get(value.dtype.kind, value.dtype) for value in values]
    for i, part in enumerate(state):
        if part.dtype.kind in "fc" and dtypes[i].kind != "c":
            dtypes[i] = part.dtype
        elif dtypes[i].kind in "biu":
            dtypes[i] = np.result_type(dtypes[i], part.dtype)
    return [Result(value.shape[1:], dtype) for value, dtype in zip(values, dtypes, strict=True)]


def _by_tracing(loop: Loop, batches: Iterable[int]) -> Traced:
    precision = precision_of(loop.inputs.flat())

    def trace(batch: int) -> tuple[list[Any], Traced]:
        tracing = Tracing(precision, batch)
        now = tracers_for(tracing, loop.inputs)
        values, grads = try_step(loop, now)
        first_weight = len(grads) - len(now.weights) if grads else 0
        roots = tracing.nodes([*now.x, *now.state, *now.context, *values, *grads[:first_weight]])
        totals = [grad for grad in grads[first_weight:] if isinstance(grad, Unbatched)]
        results = results_of_step(values, now.state, precision)
        return _outline(roots, totals), Traced(results, tracing.guards, now.weights)

    outline, traced = trace(loop.step.rows)
    if any(trace(batch)[0] != outline for batch in batches):
        if trace(loop.step.rows)[0] != outline:
            differs_each_time()
        broken("rows are independent", "a row's result depends on the size of the batch.")
    return traced


def _outline(roots: list[Any], totals: list[Unbatched]) -> list[Any]:
    """What two graphs have in common if they compute the same."""
    nodes = nodes_of(roots)
    numbers = {node: number for number, node in enumerate(nodes)}
    outline: list[Any] = [numbers[root] for root in roots]
    shared = [node.value for node in nodes if isinstance(node.value, Unbatched)]
    for node in nodes:
        value = (
            hash(node.value.example.tobytes())
            if isinstance(node.value, Unbatched)
            else repr(node.value)
        )
        index = [part.tobytes() for part in node.index]
        outline.append(
            (node.op, node.size, node.dtype, [numbers[a] for a in node.args], index, value)
        )
    for loop in (node.value for node in nodes if node.op == "forward_loop"):
        sweep = loop.trace.forward
        inner = [*sweep.streams, *sweep.carried, *sweep.context, *sweep.updated, *sweep.emitted]
        outline.append(_outline(inner, []))
    for part in ancestors(shared + totals):  # a changed factor would not show in a zero weight
        if part.recipe and isinstance(part.recipe.function, np.ufunc):
            outline += [repr(arg) for arg in leaves(part.recipe.args) if np.isscalar(arg)]
    return outline


def real_steps(loop: Loop, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and times of `count` real steps, spread over the first few, if there are any."""
    batch, length, mask, *_ = loop.flags
    times, rows = np.nonzero(np.ones((min(length, 4), batch), bool) if mask is None else mask.T)
    picks = np.linspace(0, min(len(rows), 4 * batch) - 1, count if len(rows) else 0, dtype=int)
    return rows[picks], times[picks]


def real_rows(loop: Loop, count: int) -> Inputs | None:
    """The inputs of those steps, or None if there is no real step."""
    (rows, times), inputs = real_steps(loop, count), loop.inputs
    if count and not len(rows):
        return None
    x = [part[rows, times] for part in inputs.x]
    per_row = [part[rows] for part in inputs.state + inputs.context]
    return inputs._replace(start=()).like(map(read_only, [*x, *per_row, *inputs.weights]))


def _try_on_arrays(loop: Loop, now: Inputs) -> tuple[Arrays, Arrays]:
    try:
        return try_step(loop, now)
    except Unfinished as error:
        raise error.among(real_steps(loop, len(now.flat()[0]))[0], loop.flags.batch) from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if "read-only" in str(error):
            reads_overwritten()
        if not loop.step.vectorized:
            raise
        error.add_note(
            f"This came from trying {loop.step.name} on {len(now.flat()[0])} rows of the batch. A "
            "step may be given any number of rows, so pass values that differ by row as context. "
            "It gets NumPy arrays, not tensors."
        )
        raise


def _some_rows(loop: Loop, count: int) -> Inputs:
    if (rows := real_rows(loop, count)) is None:
        name = loop.step.name
        raise ValueError(f"{name} cannot be traced, and there is no real step to try it on")
    return rows


def results_by_running(loop: Loop) -> list[Result]:
    """What the values of a step that cannot be traced look like."""
    first = _some_rows(loop, 4 if loop.step.vectorized else 1)
    values, _ = _try_on_arrays(loop, first)
    if not loop.step.vectorized:  # no other check has seen that it repeats itself
        pairs = zip(values, _try_on_arrays(loop, first)[0], strict=True)
        if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
            differs_each_time()
    return results_of_step(values, loop.inputs.state, precision_of(loop.inputs.flat()))


def _by_running(loop: Loop) -> None:
    """Take two steps on a few real rows, once together and once apart, and compare the results."""
    first = _some_rows(loop, 4)
    tolerance = 1e-3 if precision_of(first.flat()) == np.float32 else 1e-7

    def run(rows: slice) -> list[Array]:
        x, state, context = (tuple(array[rows] for array in part) for part in first[:3])
        found: list[Array] = []
        for _ in range(2):
            values, grads = _try_on_arrays(loop, Inputs(x, state, context, (), first.weights))
            state = tuple(read_only(np.asarray(value)) for value in values[: len(state)])
            found += leaves([values, grads[: len(x) + len(state)]])
        return found

    def agree(rows: slice) -> bool:
        sizes = (np.max(abs(1.0 * b), initial=0, where=np.isfinite(b)) for b in whole)
        triples = zip(run(rows), whole, sizes, strict=True)
        return all(
            np.allclose(a, b[rows], tolerance, tolerance * size, True) for a, b, size in triples
        )

    whole = run(slice(None))
    if not agree(slice(None)):
        differs_each_time()
    if not (agree(slice(0, 1)) and agree(slice(1, None))):
        broken("rows are independent", "a row's result depends on the rest of the batch.")


def _check_repeats(loop: Loop) -> None:
    """Raise the error about random numbers, if those are what made the rows seem dependent."""
    try:
        _by_running(loop)
    except Exception as error:
        if "no random numbers" in str(error):
            raise error from None


def reads_outside_tensor() -> NoReturn:
    """Refuse a step whose results depend on a tensor that is not among its arguments."""
    raise CellRuleError(
        "reads a tensor from outside, which needs a gradient but would get none. In a cell, "
        "make it a Parameter that is an attribute of the cell, or pass it as context. For "
        "scan, pass it or its module in weights, or in context. To read its values alone, "
        "use nnrnn.detach."
    )


def differs_each_time() -> NoReturn:
    """Refuse a step that holds a counter or draws random numbers."""
    broken(
        "no random numbers",
        "it computes something else each time that it is called. Pass random numbers in as inputs, "
        "or draw them in a cell's noise(), and keep counters in the state.",
    )


def shared_generators() -> Any:
    """A value that changes with every draw from `np.random` or `random`."""
    _, key, position, has_spare_normal, _ = np.random.get_state()  # noqa: NPY002
    return key[0], position, has_spare_normal, random.getstate()


def repeated_if_disturbed(check: Callable[..., T]) -> Callable[..., T]:
    """Another thread may draw from the shared generators during `check`, but not at every try."""

    def repeated(*args: Any) -> T:
        for _ in range(5):
            before = shared_generators()
            try:
                return check(*args)
            except (CellRuleError, CompileError):
                if shared_generators() == before:
                    raise
        return check(*args)

    return repeated


@contextmanager
def no_random_numbers() -> Iterator[None]:
    """Refuse a step that draws from one of the shared generators inside a `with` block."""
    with seeded(0):  # a generator of this thread's own
        before = str(generator().bit_generator.state), shared_generators()
        try:
            yield
        finally:
            # A draw is the cause of any other error too.
            if (str(generator().bit_generator.state), shared_generators()) != before:
                differs_each_time()


def check_new_state(name: str, old: Array, new: Any) -> None:
    """Refuse a part of the state that a step has given another shape, or turned into floats."""
    if (shape := getattr(new, "shape", type(new).__name__)) != old.shape:
        raise CellRuleError(
            f"changes the shape of {name} from {old.shape} to {shape}, when tried on {len(old)} "
            "rows. The state must start with the shape that it keeps."
        )
    if old.dtype.kind in "biu" and not np.can_cast(new.dtype, old.dtype, "same_kind"):
        raise CellRuleError(
            f"changes the dtype of {name} from {old.dtype} to {new.dtype}. "
            "The state must start with the dtype that it keeps."
        )


def check_output(name: str, value: Any, batch: int) -> None:
    """Refuse an output that does not have a row for each sequence."""
    if getattr(value, "shape", ())[:1] != (batch,):
        raise CellRuleError(
            f"returns {name} with shape {np.shape(value)} when tried on {batch} rows, but an "
            "output must be a (batch, ...) array"
        )
