"""The Jacobian of a cell's step, and the states that the step leaves unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, data_of
from ..autograd.trees import map_leaves
from ..loop.step import in_precision
from ..nn.module import mode
from ..recurrent import Cell, State
from .system import System, checked_input, unflatten

_ROUNDING = 2.0**-22  # how far rounding its weights to float32 can move a rotation's eigenvalues


def jacobians(
    cell: Cell, x: Any, state: Any = None, *, context: Mapping[str, Any] | None = None
) -> Array:
    """The derivative of the new state with respect to the old, for each row, in eval mode.

    Args:
        cell: Any cell.
        x: The input of one step, `(batch, features)`.
        state: The old state. By default, that of `init_hidden`.
        context: `(batch, ...)` values for the cell's `step`, by name.

    Returns:
        A `(batch, n, n)` array, whose `[b, i, j]` is `d new[b, i] / d old[b, j]`. The parts of the
        state lie side by side, each flattened.

    Example:
        ```python
        matrices = nnrnn.dynamics.jacobians(nnrnn.LSTMCell(3, 4), np.ones((2, 3)))  # (2, 8, 8)
        ```
    """
    x = checked_input(cell, x, "batch")
    with mode(cell, training=False):
        return System.of(cell, x[:, None], state, context).linearised().jacobian


@dataclass
class FixedPoints:
    """The distinct fixed points that a search found, the most stable first.

    Args:
        points: `(count, n)`, with the parts of the state side by side.
        state: The same points as a state of the cell, with a row for each.
        residuals: `(count,)`: the distance that one step moves each point.
        jacobians: `(count, n, n)`.
        eigenvalues: `(count, n)`: those of each Jacobian, the largest modulus first.
        stable: `(count,)` booleans: whether all eigenvalues lie inside the unit circle, by more
            than rounding and the error of the point can explain.
    """

    points: Array
    state: State
    residuals: Array
    jacobians: Array
    eigenvalues: Array
    stable: Array

    def __len__(self) -> int:
        return len(self.points)


def fixed_points(
    cell: Cell,
    x: Any,
    starts: Any,
    *,
    context: Mapping[str, Any] | None = None,
    tolerance: float = 1e-9,
    separation: float = 1e-3,
    iterations: int = 200,
) -> FixedPoints:
    """Find the states that a step on the constant input `x` leaves unchanged, in eval mode.

    From each start, the Levenberg-Marquardt method minimises `|step(x, state) - state|`, so it
    finds unstable points as well as stable ones. It works in float64, whatever the cell's dtype.

    Args:
        cell: Any cell.
        x: The input, `(features,)` or `(1, features)`.
        starts: A state with a row for each start, or a `(starts, n)` array with its parts side by
            side. States that the cell has visited are good ones.
        context: `(1, ...)` values for the cell's `step`, by name.
        tolerance: The largest residual that counts as fixed. Raise it to keep slow points too.
        separation: Points that are closer than this count as one.
        iterations: The most steps of the search.

    Example:
        ```python
        starts = np.random.default_rng(0).standard_normal((10, 4))
        found = nnrnn.dynamics.fixed_points(nnrnn.GRUCell(1, 4), [0.0], starts)
        print(found.points, found.stable)
        ```
    """
    tolerance = arguments.non_negative("tolerance", tolerance)
    separation = arguments.non_negative("separation", separation)
    x = checked_input(cell, np.atleast_2d(data_of(arguments.numbers("x", x))), "1")
    if not len(x) or (x != x[0]).any():
        raise ValueError(
            f"x must be one input, but has {len(x)} rows that differ. Search once for each input."
        )
    with mode(cell, training=False):
        system = _at_starts(cell, x[:1, None], starts, context)
        points, residuals = _search(system, arguments.size("iterations", iterations, least=0))
        kept: list[int] = []
        for row in np.argsort(residuals)[: np.count_nonzero(residuals <= tolerance)]:
            if (np.linalg.norm(points[kept] - points[row], axis=1) > separation).all():
                kept.append(row)
        found, points, residuals = system.at(points).rows(kept), points[kept], residuals[kept]
        matrices = found.linearised().jacobian
        stable = _are_stable(found, matrices, residuals)
    eigenvalues = np.linalg.eigvals(matrices).astype(complex)
    eigenvalues = np.take_along_axis(eigenvalues, np.argsort(-abs(eigenvalues)), axis=1)
    order = np.lexsort([abs(eigenvalues[:, 0]), ~stable])
    state = State(cell.state_sizes, unflatten(points[order], system.layout))
    return FixedPoints(
        points[order], state, residuals[order], matrices[order], eigenvalues[order], stable[order]
    )


@np.errstate(all="ignore")
def _are_stable(found: System, matrices: Array, residuals: Array) -> Array:
    """Whether the Jacobian contracts wherever the true fixed point may be.

    The search for the fixed point of `h + h * h` stops short of 0, where the slope is just below 1.
    So the slope is also taken on both sides, a few times as far away as the point may be wrong.
    """
    points = found.state
    _, gains, directions = np.linalg.svd(matrices - np.eye(points.shape[1]))
    error = (residuals + np.finfo(float).eps * np.linalg.norm(points, axis=1)) / gains[:, -1]
    nudge = 4 * np.where(np.isfinite(error), error, 0)[:, None] * directions[:, -1]
    nearby = [found.at(points + side * nudge).linearised().jacobian for side in (-1, 1)]
    # A nudge that leaves the step's domain shows nothing.
    candidates = [matrices, *(np.where(np.isfinite(near), near, matrices) for near in nearby)]
    return abs(np.linalg.eigvals(candidates)).max(axis=(0, 2)) < 1 - _ROUNDING


def _at_starts(cell: Cell, x: Array, starts: Any, context: Any) -> System:
    """The system in float64, with a row for each start."""
    system = System.of(cell, x.astype(np.result_type(x.dtype, np.float64)), None, context)
    system = system.having(x=(x, *system.inputs.x[1:]))  # before it was rounded to the cell's dtype
    precise = map_leaves(lambda a: in_precision(a, np.dtype(float)), system.inputs)
    system = system.having(**precise._asdict())
    is_list_of_parts = isinstance(starts, list) and any(np.ndim(part) > 1 for part in starts)
    if is_list_of_parts or (isinstance(starts, tuple) and starts and np.ndim(starts[0])):
        rows = np.zeros(len(starts[0]), int)
        parts = tuple(data_of(arguments.numbers("starts", part)) for part in starts)
        system = system.rows(rows)
        got, expected = ([part.shape for part in side] for side in (parts, system.inputs.state))
        if got != expected:
            raise ValueError(f"the parts of starts have the shapes {got}, expected {expected}")
        pairs = zip(parts, system.layout, strict=True)
        return system.having(
            state=tuple(arguments.cast("starts", a, like.dtype) for a, like in pairs)
        )
    starts, n = data_of(arguments.cast("starts", starts, np.dtype(float))), system.state.shape[1]
    if starts.shape[1:] != (n,):
        raise ValueError(
            f"starts must be a state, or a (starts, {n}) array, but has shape {starts.shape}. "
            f"For the states of whole sequences, pass states.reshape(-1, {n})."
        )
    return system.rows(np.zeros(len(starts), int)).at(starts)


@np.errstate(all="ignore")  # a trial that leaves the step's domain is rejected like any bad one
def _search(system: System, iterations: int) -> tuple[Array, Array]:
    """Levenberg-Marquardt on every row. Returns the points and their residuals."""
    points = system.state.copy()
    identity, damping = np.eye(points.shape[1]), np.full(len(points), 1e-2)
    new, jacobian, _ = system.linearised()
    moves, slopes = new - points, jacobian - identity
    residuals = np.linalg.norm(moves, axis=1)
    for _ in range(iterations):
        # A row is done when it is fixed to rounding error, or no step however short improves it.
        rows = np.flatnonzero((residuals > 1e-14) & (damping < 1e8) & np.isfinite(residuals))
        if not len(rows):
            break
        transposed = slopes[rows].mT
        curvature = transposed @ slopes[rows]
        scale = np.maximum(np.trace(curvature, axis1=1, axis2=2) / len(identity), 1e-100)
        curvature += (damping[rows] * scale)[:, None, None] * identity
        trials = (
            points[rows] - np.linalg.solve(curvature, transposed @ moves[rows, :, None])[..., 0]
        )
        new, jacobian, _ = system.rows(rows).at(trials).linearised()
        sizes = np.linalg.norm(new - trials, axis=1)
        better = sizes < residuals[rows]
        damping[rows] = np.maximum(damping[rows] * np.where(better, 0.2, 10), 1e-13)
        rows = rows[better]
        points[rows], residuals[rows] = trials[better], sizes[better]
        moves[rows], slopes[rows] = (new - trials)[better], jacobian[better] - identity
    return points, residuals
