"""Gradients too small to move the output, which only the complex step can see.

`f(x + ih).imag / h` is a derivative without a subtraction, so nothing is lost to rounding. It has
two ways to mislead. `np.abs` and `np.var` drop the imaginary part silently, so it is first
compared with finite differences. And it is more exact than a right backward pass, whose
`1 - tanh(x)**2` is zero at x = 20, so a disagreement counts only if rounding cannot explain it.
"""

import bisect
from functools import cached_property

import numpy as np

from ...autograd import Array
from .finite_differences import Line, Slope
from .problem import Point, bisect_sum, same

AGREED = 1e-7  # the relative error within which an element counts as right
RANGE = 1e-150  # elements this far below the largest would underflow


class ComplexStep:
    """Slopes at one point, by the complex step."""

    def __init__(self, point: Point) -> None:
        self.point = point

    def slope(self, u: Array, v: Array, x: Array | None = None, h: float = 1e-60) -> float:
        """The slope of `u @ y` along `v`."""
        x = self.point.x if x is None else x
        return float(u @ self.point.evaluate(x + 1j * h * v).imag) / h

    @cached_property
    def usable(self) -> bool:
        """Whether the function takes a complex step, and it agrees with finite differences.

        A function that casts to float32 does not, nor one that has complex values of its own.
        """
        point, u = self.point, self.point.draw(self.point.y.size)
        y = point.evaluate(point.x + 0j)
        is_complex = any(value.dtype.kind == "c" for value in point.problem.values.values())
        if is_complex or y.imag.any() or not same(point.y, y.real, 1e-3):
            return False
        found = Line(point, point.direction).measure(u, point.vjp(u))
        return abs(self.slope(u, point.direction) - found.true) <= found.tolerance

    def analytic(self, u: Array, entries: Array) -> bool:
        """Whether the imaginary part is harmonic, as an analytic function's is."""
        x, v = self.point.x, self.point.along(entries)
        v = np.where(x == 0, v, np.clip(v, -np.abs(x), np.abs(x)))
        centre = self.slope(u, v)
        noise = 10 * abs(self.slope(u, v, self.point.jittered()) - centre) + 1e-13 * abs(centre)

        def harmonic(h: float) -> bool:
            across = self.slope(u, v, h=h) - centre
            along = (self.slope(u, v, x + h * v) + self.slope(u, v, x - h * v) - 2 * centre) / 6
            return abs(across + along) <= 0.1 * abs(along) + noise

        return centre != 0 and (harmonic(1e-3) or harmonic(1e-5))

    def _misfit(self, u: Array, grad: Array, part: Array) -> float:
        """The relative errors of these elements, summed so that large and small count alike."""
        size, scale = np.abs(grad[part]), self.point.scale[part]
        unit = (size * scale).min()
        v = self.point.along(part, self.point.direction[part] / scale * unit / size)
        return float(abs(self.slope(u, v) - grad @ v) / unit)

    def first_error(self, u: Array, grad: Array, entries: Array) -> tuple[Array, int | None]:
        """In order of falling size: the entries that agree, and the first that does not."""
        point, size = self.point, np.abs(grad)
        # An element that is truly zero holds rounding noise, which changes with every jitter.
        jitter = np.abs(point.vjp(1.3 * u, point.jittered()) / 1.3 - grad)
        entries = entries[jitter[entries] <= 0.1 * AGREED * size[entries]]
        floor = RANGE * size[entries].max(initial=0)
        ranked, zeros = entries[size[entries] > floor], entries[size[entries] <= floor]
        ranked = ranked[np.argsort(-size[ranked])]

        def disagree(count: int) -> bool:
            return not self._misfit(u, grad, ranked[:count]) <= AGREED

        if ranked.size and disagree(ranked.size):
            first = bisect.bisect_left(range(1, ranked.size), True, key=disagree)
            return ranked[:first], int(ranked[first])
        total = self.slope(u, point.along(zeros)) if zeros.size else 0.0
        if not abs(total) > 1e6 * floor * point.scale[zeros].max(initial=0):
            return np.concatenate([ranked, zeros]), None
        return ranked, bisect_sum(zeros, total, lambda part: self.slope(u, point.along(part)))

    def element(self, u: Array, grad: Array, entry: int) -> Slope:
        """One element of the gradient. Its tolerance is how far rounding the inputs moves it."""
        v = self.point.along(np.array([entry]))
        true, again = self.slope(u, v), self.slope(u, v, self.point.jittered())
        tolerance = 1e3 * abs(true - again) + AGREED * abs(true)
        return Slope(float(grad[entry]), true / v[entry], tolerance / abs(v[entry]), 0)

    def is_error(self, u: Array, grad: Array, entries: Array, agreed: Array, entry: int) -> bool:
        """Whether the disagreement at `entry` is one that saturation cannot explain."""
        found = self.element(u, grad, entry)
        if not found.differs or not self.analytic(u, np.array([entry])):
            return False
        # Rounding does not keep one ratio as the inputs change, but a wrong factor does.
        ratio, smaller = found.claimed / found.true, [*map(ComplexStep, self.point.smaller())]
        slopes = [other.element(u, other.point.vjp(u, other.point.x), entry) for other in smaller]
        if slopes and all(abs(s.claimed - ratio * s.true) < 1e-9 * abs(s.claimed) for s in slopes):
            return True
        # Otherwise the onset must be abrupt, here and at smaller inputs, which saturate less.
        if not self._abrupt(u, grad, agreed, entry):
            return False
        for other in smaller:
            grad = other.point.vjp(u, other.point.x)
            agreed, first = other.first_error(u, grad, entries)
            if first is None or not other._abrupt(u, grad, agreed, first):
                return False
        return True

    def _abrupt(self, u: Array, grad: Array, agreed: Array, entry: int) -> bool:
        """Whether ever smaller elements are all exact, and then the next is clearly wrong.

        That is how a truncated gradient looks. With saturation, the errors grow gradually, or
        the elements drop by many orders of magnitude at once.
        """
        found = self.element(u, grad, entry)
        size = max(abs(found.true), abs(found.claimed))
        sizes = np.append(size, np.sort(np.abs(grad[agreed])).clip(size))
        if not (found.differs and sizes[-1] > 1e6 * size and (sizes[1:] < 1e4 * sizes[:-1]).all()):
            return False
        return found.gap > 1e7 * max(self._misfit(u, grad, agreed), 1e-12) * size
