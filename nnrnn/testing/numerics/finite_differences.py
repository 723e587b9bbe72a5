"""Slopes measured by finite differences, each with an estimate of its own error."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...autograd import Array
from .problem import EPS, Point, norm

SHRINK = 3.7  # from one step size to the next; not a power of two, so that roundings differ
MARGIN = 8  # a disagreement counts once it is this many times the estimated error
FINEST = 17  # the last level, whose steps are close to the rounding of the inputs


def step(level: int) -> float:
    """The step size at a level, as a fraction of the inputs' scale."""
    return 1e-3 * SHRINK**-level


class Slope(NamedTuple):
    """A measured slope beside the one that the backward pass claims."""

    claimed: float
    true: float
    tolerance: float
    level: int

    @property
    def error(self) -> float:
        return self.claimed - self.true

    @property
    def gap(self) -> float:
        return abs(self.error)

    @property
    def differs(self) -> bool:
        return self.gap > self.tolerance


class Line:
    """The outputs along `x + t * v`. One line serves every upstream gradient."""

    def __init__(self, point: Point, v: Array) -> None:
        self.point, self.v = point, v
        self.moved = np.flatnonzero(v)
        self._differences: dict[int, tuple[Array, Array]] = {}
        longest = 0.3 * max(1.0, 1 / np.abs(v).max())  # tiny inputs may need steps of order one
        self.coarsest = max(-30, int(np.ceil(np.log(step(0) / longest) / np.log(SHRINK))))

    def _difference(self, level: int) -> tuple[Array, Array]:
        """The mean of the two one-sided slopes, and the difference between them."""
        if level not in self._differences:
            point, h = self.point, step(level)
            ahead, behind = (point.evaluate(point.x + t * self.v) - point.y for t in (h, -h))
            self._differences[level] = (ahead - behind) / (2 * h), (ahead + behind) / h
        return self._differences[level]

    def _estimate(self, level: int, u: Array) -> tuple[float, float, float]:
        """The slope from three step sizes, and its truncation and rounding errors times `h`."""
        means, bends = zip(*map(self._difference, range(level, level + 3)), strict=True)
        # Richardson extrapolation to a step of zero. The mean has terms in h^2, h^4, ...
        coarse, fine = _cancel(means, 2)
        # ... and the difference in h, h^3, ... What is left of it is a kink, or noise.
        [kink] = _cancel(_cancel(bends, 1), 3)
        misfit = step(level + 2) * (norm(u * (coarse - fine)) + norm(u * kink))
        stuck = (means[2] == 0) & (bends[2] == 0)
        rounding = norm(u * np.where(stuck, self.point.noise, EPS * self.point.y))
        return float(u @ fine), misfit, rounding

    def measure(self, u: Array, grad: Array, goal: float = 1e-9) -> Slope:
        """The slope of `u @ y`, at the step size that gives it most exactly.

        The search ends once the slope agrees with `grad` to a relative error of `goal`.
        """
        terms = grad[self.moved] * self.v[self.moved]
        claimed, size = float(terms.sum()), norm(terms)
        noise = norm(u * self.point.noise)
        estimates = {0: self._estimate(0, u)}

        def slope(level: int) -> Slope:
            true, _, rounding = estimates[level]
            # Noise seen at a smaller step is present at this one too, however well it fits.
            misfit = max(estimates[finer][1] for finer in estimates if finer >= level)
            error = (misfit + rounding) / step(level + 2) + EPS * size
            error += noise / step(min(level, -2))  # a path this weak can be lost to rounding
            return Slope(claimed, true, MARGIN * error, level)

        def best() -> Slope:
            return min(map(slope, estimates), key=lambda s: s.tolerance)

        def done() -> bool:
            found = best()
            return found.tolerance <= MARGIN * goal * size and not found.differs

        level = 0  # try smaller steps until rounding dominates
        while not done() and level < FINEST:
            _, misfit, rounding = estimates[level]
            if misfit <= 100 * rounding and not (best().differs and level < best().level + 2):
                break
            level += 1
            estimates[level] = self._estimate(level, u)
        level = 0  # then larger ones, while the estimate improves
        while not done() and level > self.coarsest:
            if not best().differs and slope(level).tolerance > 2 * best().tolerance:
                break
            level -= 1
            estimates[level] = self._estimate(level, u)

        # Rounding inside a function can make it a staircase, on which small steps agree with each
        # other and are all wrong. So one step size that agrees with the backward pass is enough.
        found = best()
        agreeing = [
            other
            for other in map(slope, estimates)
            if other.gap < min(other.tolerance, found.gap / 4)
            if other.tolerance < MARGIN * found.gap / 2 and found.differs
        ]
        if agreeing or not found.differs:
            return min(agreeing, key=lambda s: s.tolerance, default=found)
        # Long steps are not needed to show a clear error, and would blur `roughness`.
        short = [k for k in range(found.level, 1) if slope(k).gap > 3 * slope(k).tolerance]
        return found._replace(level=max(short, default=found.level))

    def roughness(self, u: Array, found: Slope) -> float:
        """How far the claimed slope strays from a smooth curve over the steps that were taken.

        This is the backward pass's own rounding error, or a sign that the steps were too long.
        """
        times = np.array([0, -0.97, -0.61, -0.23, 0.31, 0.67, 0.89])
        slopes = [found.claimed]
        for t in times[1:]:
            x = self.point.x + t * step(found.level) * self.v
            grad = self.point.vjp(u * (1 + t / 3), x) / (1 + t / 3)
            slopes.append(grad[self.moved] @ self.v[self.moved])
        basis = np.linalg.qr(np.vander(times, 4))[0]
        swing = float(np.ptp(slopes))
        return norm(slopes - basis @ (basis.T @ slopes)) + swing * (swing > abs(found.claimed) / 2)

    def is_stair(self, u: Array) -> bool:
        """Whether an output that short steps do not move follows the claimed slope on long ones."""
        point = self.point
        nodes, weights = np.polynomial.legendre.leggauss(6)
        for level in range(-2, self.coarsest - 3, -2):
            seen, claimed = np.zeros(2), np.zeros(2)
            for side, h in enumerate((step(level), -step(level))):
                seen[side] = u @ (point.evaluate(point.x + h * self.v) - point.y)
                path = [point.x + h * (1 + t) / 2 * self.v for t in nodes]
                claimed[side] = h / 2 * weights @ [point.vjp(u, x) @ self.v for x in path]
            if norm(seen - claimed) < 0.05 * norm(seen):
                return True
        return False


def _cancel(values: tuple[Array, ...], power: int) -> tuple[Array, ...]:
    """Combine neighbouring step sizes so that the term in `h ** power` drops out."""
    pairs = pairwise(values)
    return tuple(fine + (fine - coarse) / (SHRINK**power - 1) for coarse, fine in pairs)
