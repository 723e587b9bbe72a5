"""The usual causes of a wrong gradient. Each is named only if a test of its own shows it."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np

from ...autograd import Array
from .finite_differences import Line, Slope
from .locate import cut, resizable
from .problem import Point, Problem, norm, ranges, real_parts
from .search import Search, Wrong


def _probe(problem: Problem, name: str) -> Slope:
    """The claimed and the true slope along a new random direction in one input."""
    point = Point(problem)
    u = point.draw(point.y.size)
    return Line(point, point.along(point.entries[name])).measure(u, point.vjp(u))


def _has_ratio(slope: Slope, ratio: float) -> bool:
    allowed = abs(ratio) * slope.tolerance + 1e-3 * min(slope.gap, abs(slope.claimed))
    return slope.differs and abs(slope.claimed - ratio * slope.true) <= allowed


def usual_cause(search: Search, problem: Problem, name: str, wrong: Wrong) -> tuple[str, str]:
    """The cause and a sentence about it, both empty if no test shows one."""
    point, (u, grad, entry, slope) = search.point, wrong
    entries, value = point.grid(name), problem.values[name]
    ratio = slope.claimed / slope.true if abs(slope.true) > slope.tolerance else 0.0
    if entry is None or not grad[entries].any() or not search.differs(u, grad, entries):
        return "", ""

    def is_right(candidate: Array) -> bool:
        changed = grad.copy()
        changed[entries] = candidate
        return not search.differs(u, changed, entries, min(1e-5, abs(1 - ratio) / 100))

    uniform = bool(ratio) and is_right(grad[entries] / ratio)
    nearby = replace(problem, values=point.unpack(point.nearby))
    if uniform and _has_ratio(_probe(nearby, name), ratio):
        if abs(ratio + 1) < 1e-4:
            return "sign", "The whole gradient has the wrong sign."
        size = _as_size(problem, name, ratio)
        return "factor", f"The whole gradient is off by this constant factor{size}."
    tiny, larger = (point.vjp(u * scale, point.x)[entries] / scale for scale in (2**-60, 64))
    shrinks = is_right(tiny) and norm(larger) < norm(tiny)
    if shrinks or (0 < ratio < 1 and _is_bounded(search, wrong, entries, uniform)):
        return "clipping", "It is right up to some size, and cut down above that: it is clipped."
    if value.dtype.kind == "c" and is_right(grad[entries] * [1, -1]):
        return "conjugate", "It is the complex conjugate of the gradient in PyTorch's convention."
    squares = {k: a for k, a in problem.values.items() if a.ndim > 1 and a.shape == a.mT.shape}
    if name in squares and is_right(grad[entries].swapaxes(value.ndim - 1, value.ndim - 2)):
        return "transpose", "It is the transpose of the true gradient."
    for key, square in squares.items() if _probe(problem, name).differs else ():
        symmetric = problem.values | {key: (square + square.mT) / 2}
        found = _probe(replace(problem, values=symmetric), name)
        if key in problem.free and not found.differs and found.tolerance < 1e-4 * abs(found.true):
            return "transpose", f"It is right when {key} is symmetric: look for a transpose."
    return "", ""


def _is_bounded(search: Search, wrong: Wrong, entries: Array, uniform: bool) -> bool:
    """Whether the gradient's norm, or else its largest element, stays fixed as the inputs move."""
    grad, near = wrong.grad, search.point.vjp(wrong.u, search.point.nearby)
    if uniform:
        return any(np.isclose(norm(near[at]), norm(grad[at]), 1e-5, 0) for at in (entries, ...))
    top = np.abs(grad[entries]).max()
    below = entries[np.abs(grad[entries]) < top]
    is_fixed = np.abs(near[entries]).max() == top and (near[below] != grad[below]).any()
    return bool(is_fixed) and not search.differs(wrong.u, grad, below)


def _as_size(problem: Problem, name: str, ratio: float) -> str:
    """Words for a factor that equals the size of some axes, and changes when they grow."""
    power = 1 if ratio > 1 else -1

    def follows(key: str, axis: int) -> bool:
        length = problem.values[key].shape[axis]
        grown = cut(problem, resizable(problem, key, axis), length + 1)
        return _has_ratio(_probe(grown, name), ratio * (1 + 1 / length) ** power)

    for key, value in problem.values.items():
        words = [f"the length of axis {axis} of {key}" for axis in range(value.ndim)]
        if key in problem.time:
            words[problem.time[key]] = "the number of time steps"
        for axes in (c for n in range(value.ndim) for c in combinations(range(value.ndim), n + 1)):
            size = math.prod(value.shape[axis] for axis in axes)
            if math.isclose(ratio**power, size, rel_tol=1e-4) and all(
                follows(key, a) for a in axes
            ):
                factor = size if power == 1 else f"1/{size}"
                follow = " times ".join(words[axis] for axis in axes)
                return f", {factor}, which follows {follow}, as when a mean and a sum are mixed up"
    return ""


def is_truncated(problem: Problem, name: str, length: int) -> bool:
    """Whether the last of `length` steps should add to the first one's gradient, but does not."""
    if name not in problem.time:
        return False
    search = Search(point := Point(cut(problem, problem.time, length)))
    shorter = Point(cut(problem, problem.time, length - 1)).outputs
    u = point.draw(point.y.size)
    for at, output in zip(ranges(point.outputs), map(real_parts, shorter), strict=True):
        for axis in np.flatnonzero(np.subtract(at.shape, output.shape)):  # this output's time axis
            u[np.delete(at, -1, axis)] = 0
    first, last = (point.grid(name).take(t, problem.time[name]).ravel() for t in (0, -1))
    grad, moved = point.vjp(u), Point(point.problem, point.x + 0.1 * point.along(last))
    if not (grad[last].any() and search.differs(u, grad, first)):
        return False
    # Truncation leaves the last step's gradient right, also under an upstream gradient at every
    # step. A backward loop that runs the wrong way does not.
    if search.differs(u, grad, last) or search.differs(*search.vjps[0], last):
        return False
    # A loss that sums over the steps has no last output to look at, so move the last input.
    here, there = (Line(p, point.along(first)).measure(u, p.vjp(u)) for p in (point, moved))
    changes = abs(here.true - there.true) > here.tolerance + there.tolerance
    return not grad[first].any() or (here.claimed == there.claimed and changes)
