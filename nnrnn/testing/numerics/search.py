"""The search for a wrong element in the gradient of each input.

The backward pass claims `g`, the gradient of `u @ y` for a random upstream gradient `u`. Along a
random direction `v` in one input, the slope must then be `g @ v`. That tests all its elements at
once. If the two differ, bisection finds one wrong element, which is measured again on its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...autograd import Array
from .complex_step import AGREED, ComplexStep
from .finite_differences import MARGIN, Line, Slope, step
from .problem import EPS, Point, bisect_sum, norm, ranges

COARSEST = 1e-3  # a gradient that is known less exactly than this has not been checked
LARGE = 1024  # the size of a large upstream gradient
SLIGHT = 3e-7  # an error this small may come from a constant that was rounded to float32


class Wrong(NamedTuple):
    """An element of the claimed gradient `grad`, for the upstream gradient `u`, that is wrong."""

    u: Array
    grad: Array
    entry: int | None  # None if it is the sum of all elements that is wrong
    slope: Slope


@dataclass
class Outcome:
    """The result of examining one input's gradient."""

    wrong: Wrong | None = None
    doubt: str | None = None  # the cause, if it can be called neither right nor wrong
    resolution: float | None = None  # None if the gradient is too small to measure
    bound: float = 0.0  # the smallest error that would show, under an upstream gradient near 1
    slight: float = 0.0  # a real disagreement that is small, or that convergence explains


def upstreams(point: Point) -> dict[str, Array]:
    """Upstream gradients that between them give every kind of fault a chance to show."""
    drawn, sizes = point.draw(point.y.size), point.size[point.size > 0]
    spread = np.where(point.size > 0, point.size / np.median(sizes if sizes.size else 1), 1)
    weights = 1e4 ** -np.clip(np.trunc(np.log10(spread) / 4), -30, 30)
    # Other signs and sizes expose a backward pass that clips, or is not linear in some other way.
    # The large one is kept moderate, or an iteration in the backward pass might never converge.
    large = np.clip(LARGE / np.abs(point.vjp(drawn)).max(), LARGE, LARGE**2)
    found = {
        "random": drawn,
        "small, and weighs all outputs alike": weights * point.draw(drawn.size) / 1024,
        "large and of the other sign": -large * drawn * np.abs(point.draw(drawn.size)),
    }
    # An upstream gradient at the first or last step alone exposes the long paths through time,
    # whose share of the gradient is otherwise too small to measure.
    several = len(point.outputs) > 1
    for i, at in enumerate(ranges(point.outputs)):
        name = f"output {i}" if several else "the output"
        parts = {name: at} if several and at.size else {}
        for axis, length in enumerate(at.shape):
            for end in (length - 1, 0) if length >= 8 and at.size else ():
                parts[f"index {end} of axis {axis} of {name}"] = at.take(end, axis)
        for where, part in parts.items():
            found[f"zero but for {where}"] = u = np.zeros_like(drawn)
            u[part] = drawn[part]
    return found


def _unresolved(entries: Array, grad: Array, seen: Array) -> Array:
    """The entries that were measured too coarsely for their own size.

    `seen` is the smallest error that would have shown in each. A few entries of any random
    gradient are small by chance, and those are let go.
    """
    size = np.abs(grad[entries])
    poor = entries[seen[entries] > COARSEST * size]
    return poor if poor.size > entries.size / 100 or (seen[entries] > size).any() else poor[:0]


class Search:
    """The examination of each input's gradient at one point."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.complex = ComplexStep(point)
        self.upstreams = upstreams(point)
        self.vjps = [(u, point.vjp(u)) for u in self.upstreams.values()]
        self._lines: dict[bytes, Line] = {}

    def measure(self, entries: Array, u: Array, grad: Array) -> Slope:
        """The slope along a random direction in these entries, to a modest precision."""
        return Line(self.point, self.point.along(entries)).measure(u, grad, 1e-7)

    def examine(self, name: str) -> Outcome:
        """Look for a wrong element in one input's gradient, under every upstream gradient."""
        entries, outcome, seen = self.point.entries[name], Outcome(), []
        self._lines.clear()
        for u, grad in self.vjps:
            seen.append(self._by_differences(entries, u, grad, outcome))
            if outcome.wrong:
                return outcome
        for (u, grad), smallest in zip(self.vjps, seen, strict=True):
            if _unresolved(entries, grad, smallest).size and self.complex.usable:
                self._by_complex_step(entries, u, grad, smallest, outcome)
                if outcome.wrong:
                    return outcome
        self._decide(entries, seen, outcome)
        return outcome

    def _by_differences(self, entries: Array, u: Array, grad: Array, outcome: Outcome) -> Array:
        """Probe the entries. Return, for each, the smallest error that would have shown."""
        point = self.point
        seen = np.full_like(grad, np.inf)
        # Elements of very different sizes need different steps.
        sizes = np.trunc(np.log10(point.scale[entries] / np.median(point.scale[entries])) / 4)
        for group in (entries[sizes == size] for size in np.unique(sizes)):
            while group.size:
                if (key := group.tobytes()) not in self._lines:
                    self._lines[key] = Line(point, point.along(group))
                found = self._lines[key].measure(u, grad, 3e-9 if u is self.vjps[0][0] else 1e-7)
                if found.differs:
                    self._bisect(group, entries, u, grad, found, outcome)
                    if outcome.wrong:
                        return seen
                blur = found.tolerance + (found.gap if found.differs else 0)
                before, now = seen[group].min(), 3 * blur / np.abs(point.direction[group])
                seen[group] = np.fmin(seen[group], now)
                # Large elements hide errors in small ones, so probe the small ones again alone.
                rest = _unresolved(group, grad, seen)
                if rest.size == group.size or not now.min() < before / 1e3:
                    break
                group = rest
        return seen

    def _bisect(
        self, group: Array, entries: Array, u: Array, grad: Array, found: Slope, outcome: Outcome
    ) -> None:
        """Find one element that causes a disagreement, confirm it, and note it in `outcome`."""
        entry = int(group[np.argmax(np.abs(grad[group]))])  # often, all of them are wrong
        alone = self.confirm(entry, u, grad)
        share = alone.gap * abs(self.point.direction[entry]) * 3 * np.sqrt(group.size) / found.gap
        if group.size > 1 and not (alone.differs and share > 1):
            entry = bisect_sum(group, found.error, lambda part: self.measure(part, u, grad).error)
            alone = self.confirm(entry, u, grad)
        if not alone.differs or self._is_rounding(entry, u, grad, alone):
            return
        error = alone.gap / max(np.abs(grad[entries]).max(), abs(alone.true))
        large = error > SLIGHT or alone.gap > (0.1 if outcome.slight else 1e-4) * abs(alone.true)
        if error < 0.05 and self._is_unconverged(entry, u, alone, error):
            outcome.doubt, outcome.slight = "convergence", max(outcome.slight, error)
        elif large:
            outcome.wrong = Wrong(u, grad, entry, alone)
        else:
            outcome.slight = max(outcome.slight, error)

    def _is_unconverged(self, entry: int, u: Array, found: Slope, error: float) -> bool:
        """Whether an iteration that stops at a tolerance explains a small relative `error`."""
        # An iteration in the backward pass runs for longer under a larger upstream gradient.
        scale = LARGE / np.abs(u).max()
        closer = self.point.vjp(scale * u, self.point.x)[entry] / scale
        if found.claimed and abs(closer - found.true) < found.gap / 30 + found.tolerance / 2:
            return True
        return bool(error * min(1, abs(closer - found.true) / found.gap) < 300 * self.point.jump)

    def differs(self, u: Array, grad: Array, part: Array, least: float = 1e-7) -> bool:
        """Whether `grad` is wrong somewhere in these entries, by `least` of their size or more."""
        v = self.point.along(part.ravel())
        if self.complex.usable:  # two calls, where finite differences take a dozen
            true, again = self.complex.slope(u, v), self.complex.slope(u, v, self.point.jittered())
            return bool(abs(grad @ v - true) > least * norm(grad * v) + 1e3 * abs(true - again))
        slope = self.measure(part.ravel(), u, grad)
        return slope.gap > slope.tolerance + least * norm(grad * v)

    def _is_rounding(self, entry: int, u: Array, grad: Array, found: Slope) -> bool:
        """Whether a tiny disagreement is rounding in a saturated gate: smaller inputs remove it."""
        point = self.point
        which = next(i for i, (other, _) in enumerate(self.vjps) if other is u)
        magnified = which == 1 and np.abs(u).max() > 1e3 * np.abs(u).min()
        minute = found.gap * point.scale[entry] < 1e-12 * np.abs(u).max() * np.abs(point.y).max()
        if not (magnified or minute):
            return False
        others = map(Search, point.smaller())
        return not all(other.confirm(entry, *other.vjps[which]).differs for other in others)

    def confirm(self, entry: int, u: Array, grad: Array) -> Slope:
        """Measure one element, allowing for the rounding of the backward pass as well."""
        line = Line(self.point, self.point.along(np.array([entry])))
        found, unit = line.measure(u, grad), line.v[entry]
        tolerance = found.tolerance + (MARGIN * line.roughness(u, found) if found.differs else 0)
        if found.true == 0 and found.gap > tolerance:  # rounding may hold the output still
            point = self.point
            still = np.array_equal(point.evaluate(point.x + 1e-3 * point.direction), point.y)
            others = (Line(point, point.along(at)) for at in point.entries.values() if still)
            if line.is_stair(u) or any(other.is_stair(u) for other in others):
                tolerance = np.inf
        return Slope(float(grad[entry]), found.true / unit, tolerance / abs(unit), found.level)

    def _by_complex_step(
        self, entries: Array, u: Array, grad: Array, seen: Array, outcome: Outcome
    ) -> None:
        """Measure the elements that are too small for finite differences."""
        agreed, entry = self.complex.first_error(u, grad, entries)
        top = np.abs(grad[entries]).max()
        blind = seen[entries].max() > COARSEST * top
        if entry is not None:
            found = self.complex.element(u, grad, entry)
            if found.gap <= seen[entry] and self.complex.is_error(u, grad, entries, agreed, entry):
                outcome.wrong = Wrong(u, grad, entry, found)
            elif blind and found.differs:
                zero = 1e-9 * max(1, np.abs(u).max() / 1024)
                least = zero if self._is_zero(entries, u, grad) else top / 2
                outcome.doubt = outcome.doubt or ("noise" if found.gap > least else None)
        if blind and top and self.complex.analytic(u, entries):
            seen[agreed] = np.minimum(seen[agreed], 4 * AGREED * top)

    def _decide(self, entries: Array, seen: list[Array], outcome: Outcome) -> None:
        """With no wrong element found, decide whether the search was precise enough to pass."""
        cause = self._cause(entries, seen[0])
        # The first two upstream gradients: the random one, and the one that weighs outputs alike.
        trials = list(zip(self.vjps[:2], seen, strict=False))
        found = [smallest[entries].max() / np.abs(g[entries]).max() for (_, g), smallest in trials]
        resolution = next((float(value) for value in found if value <= COARSEST), None)
        if outcome.doubt == "convergence" and outcome.slight < 1e-8 and resolution is not None:
            outcome.doubt, resolution = None, max(resolution, 3 * outcome.slight)
        elif outcome.slight:
            outcome.doubt = outcome.doubt or "precision"
        elif resolution is not None:
            outcome.doubt = cause if cause == "float32" and resolution > 1e-6 else None
        elif not any(self._negligible(entries, *vjp, smallest) for vjp, smallest in trials):
            outcome.doubt = cause
        outcome.resolution, outcome.bound = resolution, float(seen[0][entries].max())

    def _negligible(self, entries: Array, u: Array, grad: Array, seen: Array) -> bool:
        """Whether a gradient too small to measure is also too small to matter."""
        point = self.point
        blur = (seen * point.scale)[entries].max()
        if blur <= 1e-9 * np.abs(grad * point.scale).max():
            return True
        if not grad[entries].any():
            moved = (point.evaluate(point.x + t * point.along(entries)) for t in (-0.01, 0.3))
            if all(np.array_equal(y, point.y) for y in moved):
                return True
        size = max(norm(u * point.y), 1e-3 * point.scale[entries].max() * np.abs(u).max())
        return bool(blur <= 1e-6 * size) and self._is_zero(entries, u, grad)

    def _is_zero(self, entries: Array, u: Array, grad: Array) -> bool:
        """Whether the backward pass gives nothing but zeros and its own rounding noise."""
        again = [self.point.vjp(k * u, self.point.jittered()) / k for k in (1.3, 0.7, 1.1, 0.9)]
        return norm(grad[entries]) <= 10 * max(norm((other - grad)[entries]) for other in again)

    def _cause(self, entries: Array, seen: Array) -> str:
        """What most limited the precision, as a `Report.cause`."""
        point, (u, grad) = self.point, self.vjps[0]
        noise, size = norm(u * point.noise), norm(u * point.y)
        if EPS * norm(grad * point.scale) > 1e-7 * size > 0 and noise > 1e-4 * size:
            return "chaos"
        own = grad[entries]  # under a random upstream gradient, only rounding leaves few digits
        short = (own == own.astype(np.float16)) | (own == own.round(8)) & (np.abs(own) < 1e3)
        if own.any() and short.all():
            return "float32"
        if (seen * point.scale)[entries].max() > 3e3 * noise / step(2):
            return "kink"
        single = any(output.dtype.itemsize < 8 for output in point.outputs)
        single = single or (3e-9 * size < noise < 1e-5 * size and not self.complex.usable)
        return "float32" if single else "noise"
