"""Where a gradient is wrong: the element, the gate and the time steps."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...autograd import Array
from ..report import Finding, listing
from .problem import Point, Problem, TimeAxis
from .search import Search, Wrong

LONGEST = 256  # along a longer axis, the slices are not probed one by one


def place(point: Point, name: str, entry: int) -> tuple[tuple[int, ...], str]:
    """The index of an entry of the flat vector within its input, and how to write it."""
    index, part = np.argwhere(point.grid(name) == entry)[0].tolist(), ""
    if point.problem.values[name].dtype.kind == "c":
        part = (".real", ".imag")[index.pop()]
    return tuple(index), f"{name if len(name) < 20 else 'element '}{index or ''}{part}"


def finding(search: Search, name: str, wrong: Wrong, thorough: bool) -> Finding:
    """Describe a wrong gradient, with the numbers that an upstream gradient of ones gives."""
    point, slope, ones = search.point, wrong.slope, np.ones_like(wrong.u)
    upstream = next(words for words, u in search.upstreams.items() if u is wrong.u)
    index, where = None, "summed over its elements"
    if wrong.entry is not None:
        index, where = place(point, name, wrong.entry)
        where, own = f"at {where}", search.confirm(wrong.entry, ones, point.vjp(ones, point.x))
        if own.differs:
            slope, upstream = own, "all ones" if ones.size > 1 else ""
    claimed = float(slope.claimed) + 0.0  # never -0
    true = float(slope.true) if abs(slope.true) > slope.tolerance else 0.0
    found = Finding(name, "", index, claimed, true, claimed / true + 0.0 if true else None)
    # Enough digits to show the difference, but none that the measurement does not support.
    digits = int(np.clip(2 - np.log10(slope.gap / max(abs(true), slope.gap)), 4, 9))
    found.message = f"{where} the gradient is {claimed:.{digits}g} but should be {true:.{digits}g}"
    found.message += f" (ratio {found.ratio:.{digits}g})" if true else ""
    found.message += f" when the upstream gradient is {upstream}." if upstream else "."
    if thorough and wrong.entry is not None:
        found.message += _extent(search, found, wrong)
    first, *others = (grad[point.entries[name]] for _, grad in search.vjps[:3])
    if first.any() and all(np.array_equal(first, other) for other in others):
        found.message += " It ignores the upstream gradient."
    return found


def _wrong_in(search: Search, wrong: Wrong, parts: list[Array]) -> list[int]:
    u, grad, entry, _ = wrong
    return [
        i for i, part in enumerate(parts) if entry in part.flat or search.differs(u, grad, part)
    ]


def wrong_gates(search: Search, name: str, wrong: Wrong) -> list[str]:
    """The gates in which a parameter's gradient is wrong."""
    gates = search.point.problem.gates[name]
    blocks = np.split(search.point.entries[name], len(gates))
    return [gates[i] for i in _wrong_in(search, wrong, blocks)]


def _extent(search: Search, found: Finding, wrong: Wrong) -> str:
    """Which other elements are wrong, in words. Fills in the finding's steps."""
    point, (u, grad, entry, slope), text = search.point, wrong, ""
    entries, time = point.grid(found.name), point.problem.time.get(found.name)
    others = entries[entries != entry]
    # An upstream gradient with zeros says nothing of the elements that it does not reach.
    alone = others.size and u.all() and not search.differs(u, grad, others)
    if alone and not (
        search.complex.usable and search.complex.first_error(u, grad, others)[1] is not None
    ):
        text = " No other element was seen to be wrong."
    scattered = not alone and slope.gap > 1e-7 * np.abs(grad[entries]).max()
    for axis, length in enumerate(point.problem.values[found.name].shape):
        if 1 < length <= LONGEST and (scattered or axis == time):
            slices = _wrong_in(search, wrong, list(np.moveaxis(entries, axis, 0)))
            if axis == time:
                found.steps, steps = slices, "time steps" if slices[1:] else "time step"
                text += f" Seen at {steps} {_runs(slices)} of {length}."
            elif len(slices) < length:
                word = "indices" if slices[1:] else "index"
                text += f" Seen at {word} {_runs(slices)} of axis {axis}."
    return text


def _runs(indices: list[int]) -> str:
    """`0-3, 7` for 0, 1, 2, 3, 7."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return listing(f"{run[0]}-{run[-1]}" if run.size > 1 else f"{run[0]}" for run in runs)


def sequences(problem: Problem, time_axis: TimeAxis) -> dict[str, int]:
    """The time axis of each sequence. One number means the first input that can vary along it."""
    ranks = {name: value.ndim for name, value in problem.values.items()}
    if time_axis is None:
        return {}
    asked = time_axis if isinstance(time_axis, dict) else dict.fromkeys(ranks, time_axis)
    valid = {
        name: int(axis) % ranks[name]
        for name, axis in asked.items()
        if isinstance(axis, int | np.integer) and -ranks.get(name, 0) <= axis < ranks.get(name, 0)
    }
    if not valid or (asked is time_axis and len(valid) < len(asked)):
        raise ValueError(
            f"time_axis must be an axis of an input, or a dict of them by name, but got "
            f"{time_axis!r}. The inputs have these numbers of axes: {ranks}"
        )
    groups = (resizable(problem, k, valid[k], loose) for loose in (False, True) for k in valid)
    return valid if asked is time_axis else next(filter(None, groups), dict([*valid.items()][:1]))


def longest_axes(problem: Problem) -> dict[str, int]:
    """The time axes or, if there are none, the longest axis that may have any length."""
    axes = [(-n, k, axis) for k, a in problem.values.items() for axis, n in enumerate(a.shape)]
    groups = (resizable(problem, name, axis) for _, name, axis in sorted(axes)[:4])
    return problem.time or next(filter(None, groups), {})


def resizable(problem: Problem, name: str, axis: int, loose: bool = True) -> dict[str, int]:
    """The axes that must change along with this one, or none if its length is fixed.

    It tries this axis alone, then with the same axis of the inputs whose shapes agree up to it,
    and then, if `loose`, with any axis of the same length.
    """
    shapes = {name: value.shape for name, value in problem.values.items()}
    length, lead = shapes[name][axis], shapes[name][: axis + 1]
    alike = {k: axis for k, shape in shapes.items() if shape[: axis + 1] == lead}
    equal = {k: shape.index(length) for k, shape in shapes.items() if length in shape}
    for group in ({}, alike, equal) if loose else ({}, alike):
        with suppress(Exception):  # the function does not take such inputs
            for other in (length + 1, 1):  # an embedding table could grow, but not shrink
                Point(cut(problem, group | {name: axis}, other))
            return {name: axis} | group | {name: axis}
    return {}


def cut(problem: Problem, sequence: dict[str, int], length: int) -> Problem:
    """The problem with these axes cut to `length`, or repeated up to it."""
    values = dict(problem.values)
    for name, axis in sequence.items():
        values[name] = values[name].take(range(length), axis, mode="wrap")
    for name in problem.lengths:
        values[name] = np.minimum(values[name], length)
    return replace(problem, values=values)
