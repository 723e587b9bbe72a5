"""From a problem to a report: where to search, and what to conclude."""

import copy
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...autograd import Array
from ..report import CheckError, Finding, Report, fail, inconclusive, listing
from .causes import is_truncated, usual_cause
from .finite_differences import Line
from .locate import cut, finding, longest_axes, place, sequences, wrong_gates
from .problem import Point, Problem, TimeAxis, Values, norm, same
from .retry_inputs import RETRIES
from .search import Outcome, Search, Wrong

ADVICE = {
    "kink": "the function is not smooth at or near these inputs. Try others",
    "convergence": "the results move in small jumps, as when an iteration stops at a "
    "tolerance before full convergence. The gradient is right to within that. Tighten it",
    "float32": "no error was found, but at most 7 digits are right, as when part of the work is "
    "done in float32 or an iteration stops before convergence. Keep everything in float64",
    "precision": "about 7 digits are right. Look for a rounded constant, or an iteration that "
    "stops before convergence",
    "chaos": "rounding an input changes the output visibly. Try fewer steps or smaller weights",
    "noise": "rounding hides the effect on the output. Try fewer steps or inputs nearer to 1",
}


def judge(problem: Problem, time_axis: TimeAxis = None) -> Report:
    """Check every gradient of a problem."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the search leaves the function's domain on purpose
        try:
            point = Point(replace(problem, time=sequences(problem, time_axis)))
            if np.isneginf(point.y).any():
                point = _without_masked(point)
            _require_slopes(point)
            for name in point.entries:
                point = _kept_symmetric(point, name)
            return _conclude(point)
        except CheckError as error:
            return error.report


def _without_masked(point: Point) -> Point:
    """Leave out outputs of minus infinity, such as masked scores, if the gradient stays finite."""
    problem = point.problem

    def forward(values: Values) -> list[Array]:
        return [np.where(y == -np.inf, 0, y) for y in problem.forward(values)]

    def backward(values: Values, upstream: list[Array]) -> Values:
        pairs = zip(problem.forward(copy.deepcopy(values)), upstream, strict=True)
        return problem.backward(values, [np.where(y == -np.inf, 0, u) for y, u in pairs])

    rest = Point(replace(problem, forward=forward, backward=backward))
    finite = np.isfinite(rest.vjp(rest.draw(rest.y.size))).all()
    return rest if finite and np.isfinite(point.y).any() else point


def _kept_symmetric(point: Point, name: str) -> Point:
    """If only one triangle of a symmetric matrix is read, as by `cholesky`, keep it symmetric."""
    problem, value, grid = point.problem, point.problem.values[name], point.grid(name)
    if value.ndim < 2 or value.shape != grid.mT.shape or not same(value, value.mT, 1e-6):
        return point
    upper = np.triu(np.ones(value.shape, bool), 1)
    moved = (point.x + 1e-6 * point.along(grid[side]) for side in (upper, upper.mT))
    if sum(same(point.y, point.evaluate(x)) for x in moved) != 1:
        return point

    def mirrored(values: Values) -> Values:
        return values | {name: (values[name] + values[name].mT) / 2}

    return Point(
        replace(
            problem,
            forward=lambda values: problem.forward(mirrored(values)),
            backward=lambda values, u: mirrored(problem.backward(mirrored(values), u)),
        )
    )


def _require_slopes(point: Point) -> None:
    """End the check unless the function is repeatable, with finite outputs and gradients."""
    if not (point.x.size and point.y.size):
        raise inconclusive(
            "nothing to check",
            "it takes a float input and a float output; integers are held constant",
        )
    if not np.isfinite(point.y).all():
        raise inconclusive("not finite", "the output holds NaN or infinity. Try other inputs")
    if not same(point.y, point.evaluate(point.x), 1e-9):
        advice = "Pass its generator as an argument, and keep any other state in a module"
        raise inconclusive("random", f"two calls of forward gave different outputs. {advice}")
    u = point.draw(point.y.size)
    first = point.vjp(u)
    if not same(first, point.vjp(u), 1e-5):
        cause = "it keeps something from an earlier call, or draws random numbers"
        fail("backward", f"gives another result the second time: {cause}")
    for name, entries in point.entries.items():
        if (bad := entries[~np.isfinite(first[entries])]).size:
            index, where = place(point, name, bad[0])
            text = f"the gradient is {first[bad[0]]} at {where}"
            found = Line(point, point.along(bad[:1])).measure(u, np.zeros_like(first))
            if not found.tolerance < np.inf or _is_infinite(point, u, bad[:1]):
                raise inconclusive("not finite", f"{text}, where the function has no finite slope")
            found_at = Finding(name, f"{text}, though the output is finite", index)
            raise CheckError(Report("fail", findings=[found_at]))


def _is_infinite(point: Point, u: Array, entry: Array) -> bool:
    """Whether the slope keeps growing as the step shrinks."""
    v = point.along(entry)
    far, near = (norm(u * (point.evaluate(point.x + h * v) - point.y)) / h for h in (1e-4, 1e-10))
    return near > 100 * far + 1e10 * norm(u * np.minimum(point.noise, 1e-6 * point.size))


def _examine(point: Point) -> tuple[Search, dict[str, Outcome]]:
    search = Search(point)
    return search, {name: search.examine(name) for name in point.entries}


def _conclude(point: Point) -> Report:
    """Search at the point, then beside a kink and at inputs that hide less, and give a verdict."""
    search, outcomes = _examine(point)
    notes = []
    kinked = [name for name, outcome in outcomes.items() if outcome.doubt == "kink"]
    if kinked and not _wrong(outcomes):
        # On a kink there is no gradient to compare with, so look just beside it.
        beside = _examine(Point(point.problem, point.nearby))
        ties = {name: Outcome(wrong) for name in kinked if (wrong := _at_ties(search, name))}
        if ties and not _wrong(beside[1]):
            outcomes |= ties
            notes.append("it is right nearby. Look at how ties and exact zeros are treated")
        else:
            search, outcomes = beside
            stuck = [outcome for outcome in outcomes.values() if outcome.doubt == "kink"]
            for outcome in stuck if (point.nearby != point.x).all() else ():
                outcome.doubt = "noise"  # a true kink would have been left behind
            if not stuck:
                notes.append(f"{listing(kinked)} is on a kink or edge, so inputs were moved by 1%")
    for note, vary in RETRIES.items():
        with suppress(Exception):  # the function may not take the new inputs
            if not _wrong(outcomes) and (varied := vary(search)):
                other = _examine(varied)
                if _wrong(other[1]):
                    search, outcomes = other
                    notes.append(note)

    right = [name for name, o in outcomes.items() if not (o.wrong or o.doubt)]
    if _wrong(outcomes):
        return _explained(Report("fail", right=right, notes=notes), search, outcomes)
    resolution = max((o.resolution for o in outcomes.values() if o.resolution), default=None)
    if doubts := {name: o.doubt for name, o in outcomes.items() if o.doubt}:
        cause = next(cause for cause in ADVICE if cause in doubts.values())
        cause = "convergence" if cause != "chaos" and point.jump else cause
        notes.insert(0, f"for {listing(doubts)}, {ADVICE[cause]}")
        if slight := max(outcome.slight for outcome in outcomes.values()):
            notes.append(f"the gradient differs from the true one by {slight:.0e} of its size")
        return Report("inconclusive", cause=cause, right=right, notes=notes)
    if any(outcome.slight for outcome in outcomes.values()):
        notes.append("the convergence of an iteration limits the resolution")
    if unseen := {name: o.bound for name, o in outcomes.items() if o.resolution is None}:
        bound = f"an error below {max(unseen.values()):.0e} would not show"
        notes.append(f"the gradient of {listing(unseen)} is zero or nearly so; {bound}")
    return Report("pass", resolution=resolution, right=right, notes=notes)


def _at_ties(search: Search, name: str) -> Wrong | None:
    """Moving all elements alike keeps ties tied, so that slope may exist even on a kink."""
    point, (u, grad) = search.point, search.vjps[0]
    entries = point.entries[name]
    v = point.along(entries, np.median(point.scale[entries]))
    found = Line(point, v).measure(u, grad)
    near, far = (point.vjp(u, point.x + h * point.direction)[entries] for h in (1e-9, 2e-9))
    jumps = norm(near - grad[entries]) > 1e3 * norm(near - far) + 1e-3 * norm(near)
    if entries.size == 1 or not (jumps and found.gap > found.tolerance + 1e-3 * norm(grad * v)):
        return None
    return Wrong(
        u, grad, None, found._replace(claimed=found.claimed / v.max(), true=found.true / v.max())
    )


def _explained(report: Report, search: Search, outcomes: dict[str, Outcome]) -> Report:
    """Add a finding for each wrong gradient, the first few in full."""
    problem = replace(search.point.problem, values=search.point.unpack(search.point.x))
    wrong = _wrong(outcomes)
    for rank, name in enumerate(sorted(wrong, key=lambda name: name not in problem.time)):
        report.findings.append(found := finding(search, name, wrong[name], rank < 4))
        with suppress(Exception):  # the tests of causes try inputs that may be refused
            if rank < 4 and (cause := usual_cause(search, problem, name, wrong[name]))[0]:
                found.cause, found.message = cause[0], f"{found.message} {cause[1]}"
    if all(
        found.ratio and abs(found.ratio - 1) < 1e-3 and not found.cause for found in report.findings
    ):
        report.notes.append("the error is small. Look for an epsilon that only one pass adds")
    # Over many steps an error spreads to everything. The shortest sequence shows where it starts.
    if problem.time and (length := _shrink(problem, report.findings[0])):
        search, outcomes = _examine(Point(cut(problem, problem.time, length)))
        if spared := [name for name in wrong if not outcomes[name].wrong]:
            report.notes.append(f"at {_steps(length)}, no error shows yet in {listing(spared)}")
        wrong = _wrong(outcomes)
    elif not problem.time and (axes := longest_axes(problem)):
        # The longest axis need not be time, so `shortest` is set but the message is left alone.
        found = report.findings[0]
        found.shortest = _shrink(replace(problem, time=axes), replace(found))
    for found in [f for f in report.findings if f.name in problem.gates.keys() & wrong][:3]:
        found.gates = wrong_gates(search, found.name, wrong[found.name])
    return report


def _wrong(outcomes: dict[str, Outcome]) -> dict[str, Wrong]:
    return {name: outcome.wrong for name, outcome in outcomes.items() if outcome.wrong}


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"


def _shrink(problem: Problem, found: Finding) -> int | None:
    """Find the shortest sequence at which a gradient is still wrong, and add it to the finding."""
    name, axis = next(iter(problem.time.items()))
    right, wrong, sure = 0, problem.values[name].shape[axis], False
    while wrong - right > 1:
        length = min(2 * right or 1, (right + wrong) // 2)
        try:
            outcome = Search(Point(cut(problem, problem.time, length))).examine(found.name)
        except Exception:
            return None  # the function does not take shorter sequences
        if outcome.wrong:
            wrong = length
        else:
            right, sure = length, not outcome.doubt
    found.shortest = wrong
    if wrong == 1:
        found.message += " It is wrong even at 1 step."
    elif sure:
        found.message += f" Right at {_steps(right)}, wrong from {wrong}"
        if is_truncated(problem, found.name, wrong):
            found.cause = "truncation"
            found.message += f": it is truncated at {_steps(right)}, and reaches back no further"
        elif wrong == 2 and not found.cause:
            found.message += ": look at the terms that link one step to the next"
        found.message += "."
    return int(wrong)
