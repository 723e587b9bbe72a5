"""`check_cell` and `check_layer`: ways of computing the same thing must agree."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from .. import arguments, compiler
from ..autograd import Array, concatenate, data_of, flip, no_grad, stack
from ..autograd.trees import leaves, map_leaves
from ..nn import Module
from ..nn.module import mode
from ..recurrent import Cell, CellRuleError, Layer, Recurrent, Reverse
from ..recurrent.cell_step import has_own_backward
from ..seeding import seeded
from .adapters.calls import by_name, is_float, title, widened
from .gradcheck import described, differentiated
from .numerics.problem import Point, flatten, norm, same
from .numerics.retry_inputs import disagreeing
from .numerics.verdict import judge
from .report import CheckError, Report, combine, crash, deliver, failure

Run = Callable[[Any, Any, Any], Any]  # from x, the state and the context to (y, final state)


def check_cell(
    cell: Cell | type[Cell],
    *,
    context: Mapping[str, Any] | None = None,
    compiled: bool = True,
    time_axis: int | None = 1,
    raise_exception: bool = True,
) -> Report:
    """Check a cell: the rules of `step`, its gradients, and that both engines agree on it.

    Args:
        cell: A cell, which is left unchanged, or a class that takes `(input_size, hidden_size)`.
        context: The `(batch, ...)` values that `step` takes by name. They are checked too.
        compiled: Include the compiled engine, if it is installed. That takes a few seconds.
        time_axis: 1, as in every layer, or None to leave the time steps out of the report.
        raise_exception: Raise `CheckError` unless the verdict is a pass.

    Example:
        ```python
        print(nnrnn.check_cell(nnrnn.GRUCell(3, 4), compiled=False))
        ```
    """
    __tracebackhide__ = True
    if time_axis not in (1, None):
        raise ValueError(f"time_axis must be 1 or None for a cell, but got {time_axis!r}")
    with seeded(0), np.errstate(all="ignore"):
        own = cell(3, 4) if isinstance(cell, type) else copy.deepcopy(cell)  # type: ignore[arg-type]
        if not isinstance(own, Cell):
            raise TypeError(f"check_cell takes a Cell, but got {title(cell)}. Try check_layer.")
        try:
            report = combine(_cell_reports(own, _rows(context, 3), compiled, time_axis))
        except Exception as error:
            is_rule = isinstance(error, CellRuleError)
            report = failure("step", str(error)) if is_rule else crash("cell", error)
    return deliver(report, title(cell), raise_exception)


def _cell_reports(cell: Cell, context: Any, compiled: bool, time: int | None) -> dict[str, Report]:
    excused = () if cell.compiled else compiler.CompileError
    layer, rng = Recurrent(cell.compile(False).freeze(False)), np.random.default_rng(0)
    run, initial = _runner(layer), map_leaves(widened, layer.init_hidden(3))

    def draw(low: float, high: float, spread: float = 1) -> tuple[Any, Any, Any]:
        def part(start: Array) -> Array:
            drawn = rng.uniform(low, high, start.shape)
            return start + spread * (drawn - start) if is_float(start) else start

        return rng.uniform(low, high, (3, 5, cell.input_size)), map_leaves(part, initial), context

    def outputs(inputs: tuple[Any, ...]) -> Array:
        with seeded(0), no_grad():
            return flatten([data_of(part) for part in leaves(run(*inputs))])

    def gradients(inputs: tuple[Any, ...], probe_first: bool = False) -> Report:
        with differentiated(run, inputs, {}, cell) as (call, problem):
            if probe_first and not disagreeing(point := Point(problem(1)), point.x):
                return Report("pass")
            return described(judge(problem(1), {"x": time} if time else None), call)

    # Roots and logarithms need positive numbers, and a covariance must stay near its start.
    for inputs in (draw(-1, 1), draw(0.1, 1), draw(0.1, 1, 0.05)):
        with suppress(np.linalg.LinAlgError):
            if np.isfinite(outputs(inputs)).all():
                break
    reports = {"the rules of step": Report("pass"), "gradients": gradients(inputs)}
    training, y = cell.training, outputs(inputs)
    layer.train(not training)
    if reports["gradients"] and not same(y, outputs(inputs)):
        reports[f"gradients in {'eval' if training else 'train'} mode"] = gradients(inputs)
    layer.train(training)
    with suppress(Exception):  # clips and other rare branches need larger values
        if all(reports.values()) and (report := gradients(draw(-6, 6), True)).findings:
            report.notes.append("it is right for inputs and states within 1, but not within 6")
            reports["gradients"] = report
    found = _observe(cell, run, (inputs[0], initial, context))
    if bad := [name for name, array in found.items() if not np.isfinite(array).all()]:
        message = f"from the cell's own initial state, {bad[-1]} is NaN or infinite."
        reports["the initial state"] = failure("init_hidden", message)
    if has_own_backward(cell):
        twin = cell.with_members(vars(cell) | {"step_backward": None})
        taped = _runner(Recurrent(twin))
        reports["step_backward equals the tape"] = _agree(cell, taped, run, inputs, TypeError)
    if not (compiled and compiler.available()):
        reports["engines"] = Report("pass", notes=["the compiled engine was not checked"])
    elif all(reports.values()):
        mask, reset = _flags(3, 5)

        def on(engine: bool, *inputs: Any) -> Any:
            return _runner(layer.compile(engine), mask=mask, reset=reset)(*inputs)

        engines = partial(on, False), partial(on, True)
        reports["compiled equals NumPy"] = _agree(cell, *engines, inputs, excused)
    return reports


def check_layer(
    layer: Module,
    x: Any,
    *,
    context: Mapping[str, Any] | None = None,
    time_axis: int = 1,
    raise_exception: bool = True,
) -> Report:
    """Check what no gradient check can see: that a layer treats sequences as it should.

    A batch must equal its rows run one by one, whatever the padding holds. A reset must equal
    separate calls, chunks that hand on the state must equal one call, and running in reverse must
    equal flipping the data. Outputs, states and gradients are compared, in evaluation mode.

    Args:
        layer: A layer or a cell. It is left unchanged.
        x: An example input, `(batch, time, ...)`, without padding.
        context: The `(batch, ...)` values that its steps take by name.
        time_axis: The axis of `x` that is time. The layer always gets it second.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
    """
    __tracebackhide__ = True
    x = np.array(data_of(arguments.numbers("x", x)))
    if x.ndim < 2 or not x.size:
        raise ValueError(f"x must be (batch, time, ...) and not empty, but has shape {x.shape}")
    x = np.moveaxis(x, time_axis, 1)
    if len(x) < 3 or x.shape[1] < 5:  # too small to hold every kind of padding: draw more steps
        shape = max(len(x), 3), max(x.shape[1], 5)
        picks = np.random.default_rng(0).permutation(shape[0] * shape[1]).reshape(shape)
        x = x.reshape(-1, *x.shape[2:]).take(picks, axis=0, mode="wrap")
        if is_float(x):
            x = x * (1 - _per_step(picks, x) / picks.size / 2)  # so that no two are equal
    own: Any = Recurrent(layer) if isinstance(layer, Cell) else layer
    with mode(own, training=False), seeded(0), np.errstate(all="ignore"):
        reports = _sequence_rules(own, x, _rows(context, len(x)))
    return deliver(combine(reports), title(layer), raise_exception)


def _runner(layer: Any, **how: Any) -> Run:
    def run(x: Any, state: Any, context: Any) -> Any:
        return layer(x, state, **how, **({"context": context} if context else {}))

    return run


def _rows(context: Any, count: int) -> Any:
    """The context of the first rows, repeated if there are too few."""
    return map_leaves(lambda part: widened(part).take(range(count), 0, mode="wrap"), context)


def _flags(batch: int, steps: int) -> tuple[Array, Array]:
    """A mask with holes at the start, middle and end, and resets, one of them after a hole."""
    row, t = np.ogrid[:batch, :steps]
    mask = (row + t) % 4 != 1
    return mask, mask & ((2 * row + t) % 3 == 2)


def _sequence_rules(layer: Any, x: Array, context: Any) -> dict[str, Report]:
    (batch, steps), run = x.shape[:2], _runner(layer)
    with no_grad():
        result = run(x, None, context)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("check_layer takes a layer, which returns (y, state). Try model.body.")
        y, state = map_leaves(widened, result)

        def ignores(changed: Array) -> bool:
            """Whether the outputs at the other steps stay the same when these steps change."""
            other = np.where(_per_step(changed[None], x), np.roll(x, 1, axis=(0, 1)), x)
            pairs = zip(leaves(y), leaves(run(other, None, context)[0]), strict=True)
            return all(same(a[:, ~changed], widened(b)[:, ~changed], 1e-6) for a, b in pairs)

        causal, backwards = ignores(np.arange(steps) >= 2), ignores(np.arange(steps) < 2)
    full, never = np.ones((batch, steps), bool), np.zeros((batch, steps), bool)
    lengths = np.resize([steps - 2, steps, 0, 1], batch)
    ragged, (holes, resets) = np.arange(steps) < lengths[:, None], _flags(batch, steps)

    def alone(mask: Array, reset: Array, x: Array, state: Any, context: Any) -> Any:
        """Each row by itself, without its padding, in a call for each sequence."""
        rows = []
        for b in range(batch):
            outputs, kept = [map_leaves(lambda a: 0 * a[:1, 0], y)] * steps, np.flatnonzero(mask[b])
            row, start, own = map_leaves(itemgetter(slice(b, b + 1)), (x, state, context))
            last = start
            for times in filter(len, np.split(kept, np.flatnonzero(reset[b, kept]))):
                part, last = run(row[:, times], start, own)
                for i, t in enumerate(times):
                    outputs[t] = map_leaves(itemgetter(np.s_[:, i]), part)
            rows.append(
                (map_leaves(lambda *a: stack(a, 1), *outputs), None if state is None else last)
            )
        return map_leaves(lambda *parts: concatenate(parts), *rows)

    def chunks(x: Array, state: Any, context: Any) -> Any:
        parts = {}
        for start, end in [(0, 1), (1, 3), (3, steps)][:: 1 if causal else -1]:
            parts[start], state = run(x[:, start:end], state, context)
        return map_leaves(lambda *a: concatenate(a, 1), *map(parts.get, sorted(parts))), state

    def flipped(x: Array, state: Any, context: Any) -> Any:
        inner = layer.layer if isinstance(layer, Reverse) else layer
        y, state = _runner(inner, mask=holes[:, ::-1])(flip(x, 1), state, context)
        return map_leaves(lambda part: flip(part, 1), y), state

    def equals_alone(mask: Array, junk: float, /, **how: Any) -> Report:
        """Compare a batch, with `junk` in its padding, against each of its sequences alone."""
        try:
            inspect.signature(layer.forward).bind_partial(**how)
        except TypeError:
            note = f"it does not take {' with '.join(how)}, so that was not tried"
            return Report("pass", notes=[note])

        def together(x: Array, state: Any, context: Any) -> Any:
            padded = x + _per_step(np.where(mask, 0, junk), x) if is_float(x) else x
            y, last = _runner(layer, **how)(padded, state, context)
            return y, None if state is None else last

        inputs = x, None if "reset" in how else state, context
        return _agree(layer, partial(alone, mask, how.get("reset", never)), together, inputs)

    reports = {
        "a batch equals each row alone": equals_alone(full, 0),
        "padding is inert": equals_alone(ragged, 100, lengths=lengths),
        "NaN padding is inert": equals_alone(ragged, np.nan, lengths=lengths),
        "masked steps are skipped": equals_alone(holes, np.nan, mask=holes),
        "a reset equals a split": equals_alone(full, 0, reset=resets),
        "a reset beside padding equals a split": equals_alone(holes, 0, mask=holes, reset=resets),
    }
    if isinstance(layer, Layer):  # any other module cannot be put inside a `Reverse`
        reverse = _runner(layer if isinstance(layer, Reverse) else Reverse(layer), mask=holes)
        reports["reverse equals flip"] = _agree(layer, flipped, reverse, (x, state, context))
    if causal or backwards:
        reports["chunks equal the whole"] = _agree(layer, run, chunks, (x, state, context))
    else:
        note = "it reads in both directions, so chunks were not tried"
        reports["chunks"] = Report("pass", notes=[note])
    return reports


def _per_step(values: Array, x: Array) -> Array:
    """`(batch, time)` values, in a shape that broadcasts against `x`."""
    return values.reshape(values.shape + (1,) * (x.ndim - 2))


def _observe(owner: Module, run: Run, inputs: Any, jitter: bool = False) -> dict[str, Array]:
    """The results and the gradients of one call, by name."""

    def named(x: Any, state: Any, context: Any) -> Any:
        return dict(zip(("y", "the final state"), run(x, state, context), strict=True))

    with differentiated(named, inputs, {}, owner) as (call, problem):
        names = [name for name, leaf in call.result(by_name).items() if is_float(leaf)]
        point = Point(problem(1))
        point = Point(point.problem, point.jittered()) if jitter else point
        grads = point.unpack(point.vjp(point.draw(point.y.size)))
    found = dict(zip(names, point.outputs, strict=True))
    return found | {f"the gradient of {name}": grads[name] for name in point.entries}


def _agree(owner: Module, expected: Run, actual: Run, inputs: Any, excused: Any = ()) -> Report:
    """Compare the results and gradients of two functions, unless one raises an `excused` error."""
    try:
        right, again = (_observe(owner, expected, inputs, jitter) for jitter in (False, True))
        got = _observe(owner, actual, inputs)
    except Exception as error:
        report = error.report if isinstance(error, CheckError) else crash("", error)
        if isinstance(report.error, excused):
            return Report("pass", notes=[f"one comparison could not be tried: {report.error}"])
        return report

    overall = norm(flatten(list(right.values())))
    if overall == np.inf:
        return Report("inconclusive", cause="not finite", notes=["a result is NaN or infinite"])
    for name, array in right.items():
        if name not in got or got[name].shape != array.shape:
            return failure("", f"{name} should have shape {array.shape}, but does not.")
        # Jittering the inputs shows how far rounding alone can move a result.
        blur = 1e3 * norm(array - again[name]) + 1e-9 * norm(array) + 1e-13 * overall
        if blur > 1e-2 * overall:
            return Report("inconclusive", cause="chaos", notes=[f"rounding alone changes {name}"])
        if (wrong := np.argwhere(~(np.abs(got[name] - array) <= blur))).shape[0]:
            at = tuple(wrong[0].tolist())
            values = f"is {got[name][at]:.6g} but should be {array[at]:.6g}"
            return failure("", f"{name} at {list(at)} {values}.")
    return Report("pass")
