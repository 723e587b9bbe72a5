"""What is known about a step, kept under the record of the NumPy calls that it makes.

Nothing here predicts what a step will read. Every call runs it once on stand-ins, which follow the
tree of the calls that steps have made before. If they reach a leaf, that leaf holds its checks and
its programs. If not, it is recorded and checked as a new step. Only the library's own steps have a
`key`, and skip that run.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ...autograd.modes import (
    complex_step,
    grad_enabled,
    grad_mode,
    in_place_of_writing,
    jit_trace,
    switched,
)
from ...trace import CellRuleError
from ...trace.errors import WritesInPlace, reads_overwritten
from ...trace.recording import SPOILS, Contents, Interrupted, Recording, Run, Tree, note
from ...trace.unbatched import forget_examples, replay
from ..in_place import allowing_writes
from ..step import Arrays, Inputs, Loop, Result, on_tape
from .checks import (
    Traced,
    check_step,
    differs_each_time,
    no_random_numbers,
    real_rows,
    repeated_if_disturbed,
    results_by_running,
)
from .compiled import CompiledEngine
from .silence import Silence

# A constant that changes at every call makes endless steps, so all is forgotten at these limits.
_MOST_STEPS, _MOST_BYTES = 256, 64 << 20


class Checked:
    """A step that has passed its checks, for rows of one set of shapes and dtypes.

    Attributes:
        results: What each of its values looks like, or None if it cannot be traced.
        calls: The record of its calls, or None if it has a key or cannot be recorded.
    """

    def __init__(self, loop: Loop, traced: Traced | None, calls: Any) -> None:
        self.results, self.calls = traced and traced.results, calls
        self._outline = loop.step.key or (calls and [name[0] for name in calls])
        self._context = [part.shape[1:] for part in loop.inputs.context]
        self._engines: dict[Hashable, CompiledEngine] = {}
        self._guards, self.has_guards = None, bool(traced and traced.guards)
        if traced and traced.guards:
            self._guards = replay(traced.guards, traced.weights)
            self._shapes = [guard.shape for guard in traced.guards]
            forget_examples([*traced.weights, *traced.guards])

    def fits(self, weights: Arrays) -> bool:
        """Whether each shape that depends on the weights' values, as `w[w > 0]`'s does, holds."""
        return not self._guards or list(map(np.shape, self._guards(*weights))) == self._shapes

    def compiled(self, loop: Loop) -> CompiledEngine:
        """The compiled engine for `loop`, whose step has just been found to be this one."""
        kind = loop.flags.reset is None, loop.flags.cut is None
        if kind not in self._engines:
            # Unrolled code serves one shape: it is no use for a context whose shape keeps changing.
            alike = [
                other for other in [*_tables.steps.values()] if other._outline == self._outline
            ]
            may_unroll = all(other._context == self._context for other in alike)
            self._engines[kind] = CompiledEngine(loop, may_unroll)
        return self._engines[kind]


class _Tables:
    """All that is remembered.

    Attributes:
        steps: Each `Checked`, by its signature and its key, or else its calls on three rows.
        trees: For each signature and size of batch, the stand-ins for the inputs, and the tree of
            the calls that steps have made on them. A leaf holds a `Checked` under None.
        size: Roughly the bytes that the trees take.
    """

    def __init__(self) -> None:
        self.steps: dict[Hashable, Checked] = {}
        self.trees: dict[Hashable, tuple[Inputs, Tree]] = {}
        self.size = 0


_tables = _Tables()


def forget() -> None:
    """Forget every step, and all their programs."""
    global _tables
    _tables = _Tables()


def checked(loop: Loop, quiet: bool) -> tuple[Loop, Checked]:
    """`loop` with its `results` filled in, and what is known about its step.

    Args:
        loop: A loop whose step may never have run.
        quiet: Whether to mute the step's `print` and `breakpoint` even if it is a known one.

    Raises:
        CellRuleError: If the step breaks one of the four rules.
    """
    if trace := jit_trace.get():  # which calls this function again, on real arrays
        return trace.checked(loop)  # type: ignore[no-any-return]
    if is_complex_step(loop):
        return _checked_as_real(loop, quiet)
    signature = _signature(loop)
    found = _tables.steps.get(signature) if loop.step.key else _follow(loop, signature, quiet)
    if found is None or not found.fits(loop.inputs.weights):
        loop, found = _look_further(loop, signature, quiet)
    results = _results_by_running(loop) if found.results is None else found.results
    return Loop(*loop[:4], results), found


@repeated_if_disturbed
def _results_by_running(loop: Loop) -> list[Result]:
    with _trying(loop):
        return results_by_running(loop)


def _look_further(loop: Loop, signature: Hashable, quiet: bool) -> tuple[Loop, Checked]:
    """A step that was not found may have to be checked, or to be made safe for `+=` first."""
    if not loop.step.traced and real_rows(loop, 1):
        return loop, Checked(loop, None, None)
    safe = loop._replace(step=allowing_writes(loop.step))
    found = _follow(safe, _signature(safe), quiet)
    if found and found.fits(loop.inputs.weights):
        return safe, found
    try:
        return loop, _learn(loop, signature)
    except WritesInPlace:
        return safe, _learn(safe, _signature(safe))


def is_complex_step(loop: Loop) -> bool:
    """Whether the loop's complex numbers only stand for real ones, as they do in the checker."""
    return complex_step.get() and any(a.dtype.kind == "c" for a in loop.inputs.flat())


def _checked_as_real(loop: Loop, quiet: bool) -> tuple[Loop, Checked]:
    """Check the step on real numbers, and then make every float of the loop complex."""
    arrays = loop.inputs.flat()
    with switched(complex_step, False):
        real, found = checked(loop._replace(inputs=loop.inputs.like(map(np.real, arrays))), quiet)
    inputs = loop.inputs.like([a + 0j if a.dtype.kind == "f" else a for a in arrays])
    results = [Result(s, np.result_type(d, 1j) if d.kind == "f" else d) for s, d in real.results]
    return loop._replace(inputs=inputs, results=results), found


def _signature(loop: Loop) -> Hashable:
    """All that a trace depends on, besides what the step does and the size of the batch."""
    step, (x, state, context, start, weights) = loop.step, loop.inputs
    rows = [(a.shape[2:], a.dtype, type(a)) for a in x]
    rows += [(a.shape[1:], a.dtype, type(a)) for a in state + context + start]
    rows += [(a.shape, a.dtype, type(a)) for a in weights]
    form = *map(len, loop.inputs), step.outputs, step.has_backward, step.vectorized, step.traced
    return step.key or step.name, loop.wanted, grad_enabled.get(), step.writes, form, *rows


def _follow(loop: Loop, signature: Hashable, quiet: bool) -> Checked | None:
    """Run the step on stand-ins. If a step has made the same calls before, return its checks."""
    for taped in (False, True):
        if root := _tables.trees.get((signature, _recorded_rows(loop), taped)):
            run = Run(root[1])
            try:
                with Silence() if quiet else nullcontext():
                    run.on(partial(run_once, loop, root[0], taped))
                return run.tree.get(None)
            except (Interrupted, Exception):  # an error of the step's own will come again
                continue
    return None


def _recorded_rows(loop: Loop) -> int:
    return loop.flags.batch if loop.step.vectorized else 1


def run_once(loop: Loop, now: Inputs, taped: bool) -> None:
    """Run all of the step's code that the loop and its gradient depend on.

    Unless `taped`, the tensors are stand-ins too, and no backward pass of an op runs.
    """
    step, wanted = loop.step, loop.wanted

    def run(now: Inputs, whole: bool = True) -> tuple[Arrays, Any]:
        model = step.bind(now.weights)
        x = (step.project(model, now.x[0]), *now.x[1:]) if step.project else now.x
        return step.rule(model, x, now.state, now.context) if whole else (x[:1], None)

    needs_tape = not step.has_backward
    if wanted is None or step.has_backward or taped or step.writes:
        values, backward = run(now)
        note(values, backward(values[: len(now.state)]) if wanted and step.has_backward else None)
        if step.writes:  # read what the next step, and a second backward pass, would read
            note(now, backward(values[: len(now.state)]) if wanted and step.has_backward else None)
        needs_tape = needs_tape or len(values) > len(now.state)
    if wanted is None or not (needs_tape or step.project):
        return
    wanted = wanted._replace(state=(True,) * len(now.state), start=())
    if taped:
        values, backward = on_tape(lambda now: run(now, needs_tape)[0], now, wanted)
        note(values, backward(values).flat())
    else:
        pairs = zip(now.flat(), wanted.flat(), strict=True)
        tensors = [a.as_tensor(flag) if a.dtype.kind in "fc" else a for a, flag in pairs]
        with grad_mode(True):
            note(run(now.like(tensors), needs_tape)[0])


def _record(
    loop: Loop, rows: int, earlier: Recording | None = None, spoil: Any = None
) -> tuple[Recording, Inputs, bool] | None:
    """The step's calls on so many real rows, their stand-ins, and whether it took a real tape."""
    if (arrays := real_rows(loop, rows)) is None:
        return None
    for taped in (False, True):
        recording = Recording(earlier, spoil)
        now = arrays.like(map(recording.stand_in, arrays.flat()))
        try:
            recording.on(partial(run_once, loop, now, taped))
            return recording, now, taped
        except Interrupted:
            continue
        except Exception as error:  # the checks will say what is wrong, or else run at every call
            if isinstance(error, WritesInPlace) or loop.step.writes:  # only a record can tell
                raise
            break
    return None


@contextmanager
def _trying(loop: Loop) -> Iterator[None]:
    """A `with` block that runs the loop's step only in order to learn about it."""
    try:
        with (
            Silence(),
            np.errstate(all="ignore"),
            no_random_numbers(),
            switched(in_place_of_writing, None),
        ):
            yield
    except CellRuleError as error:
        # The advice is for a step that was written for another kind of loop.
        is_about_rows = any(word in str(error) for word in ("shape", "rows are", "`if`"))
        error.args = (f"{loop.step.name} {error} {loop.step.advice * is_about_rows}".strip(),)
        raise
    except (IndexError, TypeError, ValueError) as error:
        if loop.step.vectorized and loop.step.advice:
            error.add_note(loop.step.advice)
        raise


@repeated_if_disturbed
def _learn(loop: Loop, signature: Hashable) -> Checked:
    """Check a step that seems to be new, and remember it."""
    if len(_tables.steps) >= _MOST_STEPS or _tables.size > _MOST_BYTES:
        forget()
    _keep_freed_pages()
    batch, rows, tables = _recorded_rows(loop), loop.step.rows, _tables
    others = (2,) if loop.step.vectorized else ()  # the other sizes of batch to check it on
    if loop.step.key:
        with _trying(loop):
            found = Checked(loop, check_step(loop, batches=()), None)
        tables.steps[signature] = found
        return found

    with _trying(loop):
        whole, few = _record(loop, batch), _record(loop, rows)
        again = few and _record(loop, rows, earlier=few[0])
        if not (whole and few and again):  # so it will be checked and traced at every call
            return Checked(loop, check_step(loop, {*others, batch} - {0, 1, 3}), None)
        (recording, stand_ins, taped), calls = whole, few[0].names
        if again[0].names != calls:
            differs_each_time()
        for spoil in SPOILS if loop.step.writes else ():
            if not (spoiled := _record(loop, rows, few[0], spoil)) or spoiled[0].names != calls:
                reads_overwritten()
        # The program is traced on three rows. If the step may have taken another path on the real
        # number, only a trace on that many can tell whether it computes the same.
        real_size = () if _are_alike(recording.names, batch, calls, rows) else (batch,)
        known = tables.steps.get((signature, calls))
        if known is None or not known.fits(loop.inputs.weights):
            known = Checked(loop, check_step(loop, (*others, *real_size)), calls)
        elif real_size:
            check_step(loop, real_size)
    _, tree = tables.trees.setdefault((signature, batch, taped), (stand_ins, {}))
    tables.steps[signature, calls] = recording.add_to(tree)[None] = known
    tables.size += recording.size
    return known


def _are_alike(this: Any, rows: int, other: Any, other_rows: int) -> bool:
    """Whether two records differ only in sizes that go with their numbers of rows."""
    if type(this) is type(other) is Contents and this.shape != other.shape:
        a, b = this.array(), other.array()
        is_even = len(np.union1d(a, b)) == 1  # as `np.ones(h.shape)` is
        return is_even or all(np.array_equal(c.ravel(), np.arange(c.size)) for c in (a, b))
    if type(this) is type(other) is tuple and len(this) == len(other):
        if this[:1] == other[:1] == (int,) and this[1] * other_rows == other[1] * rows:
            return True
        return all(_are_alike(a, rows, b, other_rows) for a, b in zip(this, other, strict=True))
    return bool(this == other)


def _keep_freed_pages() -> None:
    """Spare a loop's arrays their page faults, which can take a quarter of its time.

    glibc hands freed memory back to the system until it has seen one block this large freed. Any
    program that frees a large array has the same effect. No page is touched.
    """
    np.empty(31 << 20, np.uint8)
