"""Lyapunov exponents: how fast nearby states move apart, or together."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import Array, data_of, jvp, no_grad
from ..autograd.ops.norms import euclidean_norm
from ..autograd.transforms.derivatives import check_size
from ..autograd.transforms.higher_order import NoSuchDerivative
from ..loop import scan
from ..loop.run import Options, run_loop
from ..loop.step import Arrays, Flags, Step
from ..nn.module import mode
from ..recurrent import Cell
from .system import PART_SIZE, System, checked_input, flatten, unflatten


def lyapunov(
    cell: Cell,
    x: Any,
    count: int | None = None,
    *,
    state: Any = None,
    discard: int = 0,
    context: Mapping[str, Any] | None = None,
) -> Array:
    """The Lyapunov exponents along each row's trajectory, in nats per step, in eval mode.

    Orthonormal vectors are multiplied by each step's Jacobian and made orthonormal again. An
    exponent is the mean logarithm of the factor by which one of them grows.

    Args:
        cell: Any cell.
        x: The input, `(batch, time, features)`.
        count: How many exponents to compute. By default, one for each element of the state.
        state: The state to start from. By default, that of `init_hidden`.
        discard: The number of steps at the start to leave out of the mean, while the state and the
            vectors settle.
        context: `(batch, ...)` values for the cell's `step`, by name.

    Returns:
        A `(batch, count)` array, the largest first. A direction that a step erases gets `-inf`.

    Example:
        ```python
        exponents = nnrnn.dynamics.lyapunov(nnrnn.GRUCell(1, 4), np.zeros((1, 100, 1)))  # (1, 4)
        ```
    """
    x = checked_input(cell, x, "batch", "time")
    batch, steps = x.shape[:2]
    if (discard := arguments.size("discard", discard, least=0)) >= steps:
        raise ValueError(f"x has {steps} steps and discard is {discard}, which leaves none")
    with mode(cell, training=False), no_grad(), np.errstate(divide="ignore"):
        system = System.of(cell, x, state, context)
        n, dtype = system.state.shape[1], system.state.dtype
        if (count := n if count is None else arguments.size("count", count)) > n:
            raise ValueError(f"count is {count}, but the state has only {n} elements")
        check_size("the array of tangent vectors", (batch, count, n), dtype)
        # A few coordinate axes might all be orthogonal to the direction that grows fastest.
        vectors = np.eye(n) if count == n else _random_orthonormal(count, n)
        vectors = np.broadcast_to(vectors.astype(dtype), (batch, count, n))

        by_jvp = _is_jvp_cheaper(cell.compiled, count, n) and _has_jvp(system)
        advance, size = (_by_jvp, count) if by_jvp else (_by_jacobians, n * n)
        total, length = np.zeros((batch, count)), max(1, PART_SIZE // max(1, batch * size))
        # An erased vector is renewed at the next edge. With these edges, it has time to settle.
        halves = [discard - (discard >> k) for k in range(discard.bit_length())]
        edges = {*halves, *range(0, discard, length), *range(discard, steps, length), steps}
        for first, end in pairwise(sorted(edges)):
            growth, vectors, last = advance(system.during(slice(first, end)), vectors)
            system = system.at(last)
            if first >= discard:
                total += np.log(growth).sum(axis=1, dtype=float)
            elif not vectors.any(axis=-1).all():  # an erased vector must not stay zero
                vectors = _renewed(vectors, seed=end)
    return -np.sort(-total / (steps - discard), axis=1)


def _is_jvp_cheaper(compiled: bool, count: int, n: int) -> bool:
    """Whether a `jvp` for each vector beats whole Jacobians. Compiling removes its Python cost."""
    return count <= max(64, n // 4) if compiled else 64 * count < n


def _has_jvp(system: System) -> bool:
    """Whether forward mode gives the Jacobian that the step's backward pass does."""
    if system.step.has_backward and not system.step.key:
        return False
    x, _, context, _, weights = system.inputs
    carried = system.state, np.ones_like(system.state)[:, None]
    try:
        first = tuple(part[:, 0] for part in x)
        _tangent_rule(system, system.step.bind(weights), first, carried, context)
    except NoSuchDerivative:
        return False
    return True


def _random_orthonormal(count: int, n: int, seed: int = 0) -> Array:
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((n, count)))[0].T


def _renewed(vectors: Array, seed: int) -> Array:
    """Replace the vectors that are zero. The new ones go last, so that the others stay settled."""
    erased_last = np.argsort(~vectors.any(axis=-1, keepdims=True), axis=1, kind="stable")
    vectors = np.take_along_axis(vectors, erased_last, axis=1)
    fresh = _random_orthonormal(vectors.shape[1], vectors.shape[2], seed).astype(vectors.dtype)
    return _orthonormalised(np.where(vectors.any(axis=-1, keepdims=True), vectors, fresh))[1]


def _orthonormalised(vectors: Array) -> tuple[Array, Array]:
    """Modified Gram-Schmidt on `(batch, count, n)`. Returns the lengths and the unit vectors."""
    lengths, units, count = [], [], vectors.shape[1]
    for i in range(count):
        vector = vectors[:, i]
        length = euclidean_norm(vector, -1, keepdims=True)  # its squares cannot underflow
        unit = vector / np.where(length == 0, 1, length)
        if i + 1 < count:
            vectors = vectors - (vectors @ unit[:, :, None]) * unit[:, None]
        lengths.append(length)
        units.append(unit)
    return np.concatenate(lengths, axis=1), np.stack(units, axis=1)


def _by_jacobians(system: System, vectors: Array) -> tuple[Array, Array, Array]:
    """Find the trajectory, then all its Jacobians as one batch, and then multiply by them in turn.

    Returns the growth of each vector at each step, the last vectors and the last state.
    """
    (batch, steps), n = system.inputs.x[0].shape[:2], vectors.shape[2]
    after = [data_of(part).reshape(batch * steps, *part.shape[2:]) for part in system.run()[0]]
    states = np.concatenate([system.state[:, None], flatten(after).reshape(batch, steps, n)], 1)
    every_step = system.having(
        x=tuple(part.reshape(batch * steps, 1, *part.shape[2:]) for part in system.inputs.x),
        context=tuple(part.repeat(steps, axis=0) for part in system.inputs.context),
    )
    matrices = every_step.at(states[:, :-1].reshape(-1, n)).linearised().jacobian
    matrices = matrices.reshape(batch, steps, n, n)
    return *scan(_matrix_step, matrices, vectors, compile=system.compiled), states[:, -1]


def _matrix_step(jacobian: Array, vectors: Array) -> tuple[Array, Array]:
    return _orthonormalised(vectors @ jacobian.mT)


def _by_jvp(system: System, vectors: Array) -> tuple[Array, Array, Array]:
    """The results of `_by_jacobians`, from one loop in forward mode that forms no Jacobian."""
    cell_step, inputs = system.step, system.inputs._replace(state=(system.state, vectors))
    key = cell_step.key and (cell_step.key, "with tangents")
    step = Step(cell_step.name, cell_step.bind, partial(_tangent_rule, system), key=key)
    flags = Flags(*inputs.x[0].shape[:2])
    (growth,), (state, vectors) = run_loop(step, inputs, flags, Options(system.compiled))
    return growth.data, vectors.data, state.data


def _tangent_rule(system: System, cell: Any, x: Arrays, carried: Arrays, context: Arrays) -> Any:
    """One step of the state and the vectors. Its output is how much each vector grew."""
    step, (state, vectors) = system.step, carried
    assert step.project is not None
    x = (step.project(cell, x[0]), *x[1:])

    def advance(state: Any) -> Any:
        return flatten(step.rule(cell, x, unflatten(state, system.layout), context)[0])

    results = [jvp(advance, (state,), (vectors[:, i],)) for i in range(vectors.shape[1])]
    growth, vectors = _orthonormalised(np.stack([tangent for _, tangent in results], axis=1))
    return (results[0][0], vectors, growth), None
