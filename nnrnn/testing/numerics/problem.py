"""A function and its claimed gradient, seen as a map from one flat vector to another.

Throughout the checker, `x` is the flat input and `y` the flat output, `u` is an upstream gradient
and `v` a direction in which to move `x`. An entry is an index into `x`. A claimed value comes from
the backward pass, and a true one is measured from the forward pass.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...autograd import Array
from ...autograd.modes import complex_step
from ..report import CheckError, crash, fail

EPS = float(np.finfo(np.float64).eps)
SEED = 0  # of the directions and upstream gradients, so that a check is repeatable
Values = dict[str, Array]
TimeAxis = int | dict[str, int] | None


@dataclass
class Problem:
    """A forward pass and a backward pass, with the inputs at which to compare them.

    Attributes:
        values: Every array that the function reads, by name.
        free: The names of those that have a gradient.
        forward: Maps values to outputs. It may overwrite the values.
        backward: Maps values, and one upstream gradient for each output, to named gradients.
        gates: For a parameter whose first axis is cut into gates, their names.
        time: The inputs that are sequences, each with its time axis.
        lengths: The inputs that count the steps of each row.
    """

    values: Values
    free: list[str]
    forward: Callable[[Values], list[Array]]
    backward: Callable[[Values, list[Array]], Values]
    gates: dict[str, tuple[str, ...]] = field(default_factory=dict)
    time: dict[str, int] = field(default_factory=dict)
    lengths: list[str] = field(default_factory=list)

    def try_out(self, changes: Values) -> Values:
        """Run both passes once, with these values changed, and return the gradients."""
        fresh = ({k: a.copy("K") for k, a in (self.values | changes).items()} for _ in range(2))
        rng = np.random.default_rng(0)
        upstream = [rng.random(y.shape).astype(y.dtype) for y in self.forward(next(fresh))]
        return self.backward(next(fresh), upstream)

    def has_gradient(self, name: str) -> bool:
        """Whether this input may be moved, and then gets a gradient that is not zero."""
        with suppress(Exception), np.errstate(all="ignore"):  # indices and flags cannot be moved
            return bool(self.try_out({name: np.array(0.99 * self.values[name])})[name].any())
        return False


def same(a: Array, b: Array, tolerance: float = 0) -> bool:
    """Whether two arrays agree, to this fraction of the largest element."""
    limit = tolerance * np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.array_equal(a, b) or np.allclose(a, b, rtol=0, atol=limit, equal_nan=True)


def real_parts(array: Array) -> Array:
    """A complex array as a real one with a last axis of two. A real array stays as it is."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _joined(flat: Array, like: Array) -> Array:
    """The inverse of `real_parts` and `ravel`, as a new array with the memory layout of `like`."""
    flat = flat[::2] + 1j * flat[1::2] if like.dtype.kind == "c" else flat
    array = np.empty_like(like, flat.dtype)
    array[...] = flat.reshape(like.shape)
    return array


def norm(vector: Array) -> float:
    """The Euclidean length, safe from overflow and underflow. NaN counts as infinite."""
    top = float(np.abs(vector).max(initial=0.0))
    if not 0 < top < np.inf:
        return 0.0 if top == 0 else np.inf
    return top * float(np.linalg.norm(vector / top))


def flatten(arrays: list[Array]) -> Array:
    """All elements in one new real vector, in double precision."""
    return np.concatenate([np.zeros(0), *(real_parts(array).ravel() for array in arrays)])


class Point:
    """A problem at the inputs `x`, with its outputs `y` and estimates of their rounding noise."""

    def __init__(self, problem: Problem, x: Array | None = None) -> None:
        self.problem = problem
        self.rng = np.random.default_rng(SEED)
        arrays = [problem.values[name] for name in problem.free]
        self.x = flatten(arrays) if x is None else x
        self.entries = dict(zip(problem.free, map(np.ravel, ranges(arrays)), strict=True))
        self.outputs = problem.forward(self.unpack(self.x))
        self.y = flatten(self.outputs)
        #: The unit in which each element's step sizes are measured.
        self.scale = flatten([_scale(self.x[at]) for at in self.entries.values()])
        self.direction = self.scale * self.draw(self.x.size)

    def draw(self, size: int) -> Array:
        """Random weights, all at least 0.5 in size, so that no element's error is overlooked."""
        return self.rng.uniform(0.5, 1, size) * self.rng.choice([-1, 1], size)

    def along(self, entries: Array, weights: Array | None = None) -> Array:
        """A direction that moves only these entries."""
        v = np.zeros_like(self.x)
        v[entries] = self.direction[entries] if weights is None else weights
        return v

    def grid(self, name: str) -> Array:
        """The entries of an input, in its shape."""
        return self.entries[name].reshape(real_parts(self.problem.values[name]).shape)

    def unpack(self, x: Array) -> Values:
        """Fresh arrays, laid out in memory as the user's were."""
        return {
            name: _joined(x[self.entries[name]], value) if name in self.entries else value.copy("K")
            for name, value in self.problem.values.items()
        }

    def shaped(self, upstream: Array) -> list[Array]:
        """A flat upstream gradient as one array for each output."""
        parts = zip(ranges(self.outputs), self.outputs, strict=True)
        return [_joined(upstream[at.ravel()], output) for at, output in parts]

    def evaluate(self, x: Array) -> Array:
        """The outputs at `x`, or NaN if the function raises. `x` may be a complex step."""
        token = complex_step.set(x.dtype == complex)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", np.exceptions.ComplexWarning)
                outputs = self.problem.forward(self.unpack(x))
            y = np.concatenate(outputs, axis=None) if x.dtype == complex else flatten(outputs)
            return y.reshape(self.y.shape)
        except Exception:
            return np.full(self.y.shape, complex(np.nan, np.nan) if x.dtype == complex else np.nan)
        finally:
            complex_step.reset(token)

    def vjp(self, upstream: Array, x: Array | None = None) -> Array:
        """What the backward pass gives for the gradient of `upstream @ y`.

        An exception in the backward pass fails the check. With an explicit `x`, which the checker
        chose and the function need not accept, it gives NaN instead.
        """
        values = self.problem.values
        try:
            grads = self.problem.backward(
                self.unpack(self.x if x is None else x), self.shaped(upstream)
            )
            for name in self.entries:
                if (shape := grads[name].shape) != (wanted := values[name].shape):
                    hint = ", its transpose" if shape[::-1] == wanted else ""
                    fail(
                        name, f"the gradient has shape {shape}, but {name} has shape {wanted}{hint}"
                    )
            return flatten([grads[name].astype(values[name].dtype) for name in self.entries])
        except Exception as error:
            if x is not None:
                return np.full_like(x, np.nan)
            if isinstance(error, CheckError):
                raise
            raise CheckError(crash("backward", error)) from None

    def jittered(self) -> Array:
        """`x` moved by a few units in the last place: enough to change every rounding."""
        return self.x * (1 + 64 * EPS * self.draw(self.x.size))

    @cached_property
    def nearby(self) -> Array:
        """A point about 1% away, off any kink. It keeps the signs, to stay in the domain."""
        shift = 0.01 * self.direction / self.scale
        for zero_becomes in (shift, np.abs(shift), 0):
            x = np.where(self.x == 0, zero_becomes * self.scale, self.x * (1 + shift))
            if np.isfinite(self.evaluate(x)).all():
                break
        return x

    def smaller(self) -> Iterator[Point]:
        """Up to two points closer to zero, where activations are less saturated."""
        for x in (0.6 * self.nearby, 0.2 * self.nearby):
            if np.isfinite(self.evaluate(x)).all():
                yield Point(self.problem, x)

    def _sample(self, spacing: float) -> Array:
        """The outputs at ten evenly spaced points near `nearby`."""
        step = spacing * np.nan_to_num(self.nearby, posinf=0, neginf=0) * self.draw(self.x.size)
        samples = [self.evaluate(self.nearby + k * step) for k in range(10)]
        return np.where(np.isfinite(samples).all(axis=0), samples, self.y)

    @cached_property
    def _samples(self) -> Array:
        return self._sample(1e-4)

    @cached_property
    def size(self) -> Array:
        """The magnitude of each output or, near a zero crossing, its change with the inputs."""
        return np.maximum(np.abs(self.y), 1e3 * np.ptp(self._samples, axis=0))

    @cached_property
    def noise(self) -> Array:
        """How much rounding moves each output. Fourth differences cancel all that is smooth."""

        def moves(samples: Array) -> Array:
            return (np.diff(samples, axis=0) != 0).mean(axis=0) > 0.5

        def roughness(samples: Array) -> Array:
            bumps = np.abs(np.diff(samples, 4, axis=0)) / 4
            typical = np.median(bumps, axis=0)  # one kink does not change a median
            return np.where(typical > 0, typical, bumps.mean(axis=0) * moves(samples))

        noise, moving = roughness(self._samples), moves(self._samples)
        for spacing, limit in [(1e-6, 1e-12), (1e-9, 1e-6), (1e-13, 1e-6)]:
            if (suspect := noise > limit * self.size).any():  # sharp bends look like noise
                finer = roughness(self._sample(spacing))
                noise = np.where(suspect & (finer > 0) & (finer < noise / 30), finer, noise)
        for at, output in zip(ranges(self.outputs), self.outputs, strict=True):
            # Rounding may hold an output still, as with `tanh(x) - 1` at 20. Such an output
            # is taken to be as noisy as the noisiest one that moved.
            at, eps = at.ravel(), np.finfo(output.dtype).eps
            own = np.maximum(noise[at], eps * np.abs(self.y[at]))
            stuck = (noise[at] == 0) & ~moving[at]
            stair = own[~stuck].max() if not stuck.all() else max(own.max(initial=0), eps)
            noise[at] = np.where(stuck, np.maximum(own, stair), own)
        return noise

    @cached_property
    def jump(self) -> float:
        """The largest small jump of the outputs as the inputs shrink, as a fraction of their size.

        An iteration that stops at a tolerance jumps by about that much when it takes one pass more.
        Under magnification a jump keeps its size, while a kink or a curve flattens out.
        """
        path, found = self.x * np.abs(self.draw(self.x.size)) / 2, [0.0]
        for start in np.arange(8) / 8:
            times, sizes = np.linspace(start, start + 1 / 8, 25), [3e3 * norm(self.noise)]
            while len(sizes) < 5 and (len(sizes) < 2 or sizes[-1] > sizes[-2] / 3):
                samples = [self.evaluate(self.x - t * path) for t in times]
                bumps = np.linalg.norm(np.diff(samples, 6, axis=0), axis=1) / 10
                times = np.linspace(times[bumps.argmax() + 1], times[bumps.argmax() + 5], 25)
                sizes.append(bumps.max())
            if len(sizes) == 5 and sizes[-1] > max(sizes) / 3:
                found.append(sizes[-1] / norm(self.y))
        return float(max(size for size in found if size < 1e-2))


def bisect_sum(entries: Array, total: float, error_in: Callable[[Array], float]) -> int:
    """One entry with a large share of a `total` error, given the error in any set of entries."""
    while entries.size > 1:
        left, right = np.array_split(entries, 2)
        part = error_in(left)
        entries, total = (left, part) if abs(part) > abs(total - part) else (right, total - part)
    return int(entries[0])


def ranges(arrays: list[Array]) -> list[Array]:
    """Where the elements of each array lie in their flat vector, in the array's shape."""
    parts = [real_parts(array) for array in arrays]
    ends = np.cumsum([part.size for part in parts], dtype=int)
    return [
        np.arange(end - a.size, end).reshape(a.shape) for a, end in zip(parts, ends, strict=True)
    ]


def _scale(x: Array) -> Array:
    """The typical magnitude, or an element's own where that is larger or very much smaller."""
    size = np.where(np.isfinite(x), np.abs(x), 0)
    typical = np.median(size[size > 0]) if size.any() else 1.0
    return np.where((size > 0) & (size < 1e-4 * typical), size, np.maximum(size, typical))
