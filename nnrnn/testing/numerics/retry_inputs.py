"""Inputs that hide faults, and others to try in their place."""

import numpy as np

from ...autograd import Array
from .finite_differences import Line
from .locate import longest_axes
from .problem import Point
from .search import Search


def disagreeing(point: Point, x: Array) -> Point | None:
    """The point at `x`, if a single probe there disagrees with the backward pass."""
    if not np.isfinite(point.evaluate(x)).all():
        return None
    other, u = Point(point.problem, x), point.draw(point.y.size)
    return other if Line(other, other.direction).measure(u, other.vjp(u, x)).differs else None


def _varied(search: Search) -> Point | None:
    """Vary ones, zeros, identity matrices and repeated inputs, which hide a misplaced factor."""
    point, x, earlier = search.point, search.point.x.copy(), set()
    for name, at in point.entries.items():
        value = point.problem.values[name]
        identity = value.ndim == 2 and np.array_equal(value, np.eye(*value.shape))
        flat = (value == value.flat[0]).all() and (value.size > 1 or value.item() in (0, 1))
        if identity or flat or value.tobytes() in earlier:
            x[at] += 0.1 * np.abs(point.direction[at]) * np.where(x[at] == 0, 1, -np.sign(x[at]))
        earlier.add(value.tobytes())
    return None if np.array_equal(x, point.x, equal_nan=True) else disagreeing(point, x)


def _amplified(search: Search) -> Point | None:
    """A vanished gradient hides faults at the first steps. Larger weights carry it that far."""
    point, values = search.point, search.point.problem.values

    def smallest(grad: Array) -> float:
        """The size of the small elements of an input's gradient, relative to its largest."""
        sizes = [
            np.abs(part[part != 0]) for at in point.entries.values() if (part := grad[at]).any()
        ]
        return min((float(np.quantile(size, 0.02) / size.max()) for size in sizes), default=1)

    u, grad = min(search.vjps, key=lambda vjp: smallest(vjp[1]))
    sequence = longest_axes(point.problem) if smallest(grad) < 1e-7 else {}
    rest = {name: min(values[name].ndim, 2) for name in point.entries if name not in sequence}
    for gain in 1.3 ** np.arange(1, 19) if sequence and rest else ():
        x = point.x.copy()
        for name, at in point.entries.items():  # all but the weights shrink, so as not to saturate
            x[at] *= gain if rest.get(name) == max(rest.values()) else 0.1 / gain
        if smallest(grad := point.vjp(u, x)) > 1e-5 and grad.any():
            return Point(point.problem, x)
    return None


#: Each way to vary the inputs, under the note that a report gets if it exposes a fault.
RETRIES = {
    "all-equal inputs, such as a gain of 1, hid this. They were varied by 10%": _varied,
    "a vanishing gradient hid this. The weights were scaled up, and other inputs down": _amplified,
}
