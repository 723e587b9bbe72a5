"""Linear systems, determinants and factorisations, of a matrix or of each in a batch."""

from typing import Any

import numpy as np

from ..node import Array
from ..numpy_api.numpy_calls import implements
from ..operation import ResultAndBackward, built_in, op
from ..tensor import data_of
from ..transforms.guard import guarding, is_concrete
from .complex_parts import conj, imag, is_complex, is_perturbed, refuse_perturbed

# NumPy's own named tuples, which it does not export.
SlogdetResult: Any = type(np.linalg.slogdet(np.eye(1)))
EighResult: Any = type(np.linalg.eigh(np.eye(1)))

# The largest matrix whose cofactors a compiled step computes one by one.
_MAX_TRACED_COFACTORS = 24


@built_in(np.linalg.solve)
@op
def solve(a: Array, b: Array) -> ResultAndBackward:
    """The `y` for which `a @ y == b`. As in NumPy, `b` is a vector only if it has one axis."""
    y = np.linalg.solve(a, b)
    is_vector = np.ndim(b) == 1

    def backward(dy: Array) -> tuple[Array, Array]:
        db = np.linalg.solve(a.mT, dy[..., None] if is_vector else dy)
        if is_vector:
            return -db * y[..., None, :], db[..., 0]
        return -db @ y.mT, db

    return y, backward


@built_in(np.linalg.inv)
@op
def inv(a: Array) -> ResultAndBackward:
    """The inverse."""
    y = np.linalg.inv(a)
    return y, lambda dy: (y.mT @ -dy @ y.mT,)


@built_in(np.linalg.det)
@op
def det(a: Array) -> ResultAndBackward:
    """The determinant. Its gradient is the matrix of cofactors, which a singular matrix has too."""
    y = np.linalg.det(a)

    def backward(dy: Array) -> tuple[Array]:
        if a.shape[-1] < 2:
            return (dy[..., None, None] * np.ones_like(a),)
        degenerate = (y == 0) | np.isinf(y)
        if a.shape[-1] <= 4 or _known_anywhere(degenerate) or _is_traced_again(a):
            return (dy[..., None, None] * _cofactors(a),)
        # The cofactors are also `det(a) * inv(a).T`, which is far cheaper. A compiled step cannot
        # branch where that fails, so it gives NaN, and the tape asks for a second backward pass.
        scale = dy * np.where(degenerate, np.nan, y)
        return (scale[..., None, None] * np.linalg.inv(a).mT,)

    return y, backward


def _known_anywhere(condition: Array) -> bool:
    """Whether the condition holds for some element. A tracer has no elements to look at."""
    return type(condition) in (np.ndarray, np.bool_) and bool(condition.any())


def _is_traced_again(a: Array) -> bool:
    """Whether a backward pass that gave NaN is being traced again, for a small enough matrix."""
    return guarding.get() and not is_concrete(data_of(a)) and a.shape[-1] <= _MAX_TRACED_COFACTORS


def _cofactors(a: Array) -> Array:
    """For each element, the signed determinant of the matrix without its row and column."""
    size = a.shape[-1]
    others = np.array([np.delete(np.arange(size), i) for i in range(size)])
    # All minors together have `size**4` elements, so those of a large matrix are taken row by row.
    groups = [others] if size <= _MAX_TRACED_COFACTORS else np.split(others, size)
    rows = [np.linalg.det(a[..., kept[:, None, :, None], others[:, None, :]]) for kept in groups]
    minors = np.concatenate(rows, -2)
    return np.where(np.indices((size, size)).sum(axis=0) % 2 == 0, minors, -minors)


@op
def _slogdet(a: Array) -> ResultAndBackward:
    sign, y = np.linalg.slogdet(a)
    if is_perturbed(a):  # NumPy has put the complex step's perturbation into the sign
        flip = np.sign(np.real(sign))
        sign, y = flip + 0j, y + 1j * np.imag(flip * sign)

    def backward(dsign: Array, dy: Array) -> tuple[Array]:
        if is_complex(a):
            dy = dy + imag(dsign * sign) * 1j
        singular = (y == -np.inf)[..., None, None]
        if _known_anywhere(singular):  # NumPy would raise for the whole batch
            inverse = np.linalg.inv(np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a))
            inverse = np.where(singular, np.nan, inverse)
        else:
            inverse = np.linalg.inv(a)
        return (dy[..., None, None] * inverse.mT,)

    return (sign, y), backward


@built_in(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    """The sign of the determinant, and the logarithm of its absolute value."""
    return SlogdetResult(*_slogdet(a))


def _lower_half(a: Array) -> Array:
    """The lower triangle, with half of the diagonal."""
    rows, columns = np.indices(a.shape[-2:])
    return np.where(rows > columns, a, np.where(rows == columns, a / 2, 0))


def _folded(gradient: Array) -> Array:
    """Convert the gradient of a symmetric matrix to that of the lower triangle that defines it."""
    return _lower_half(gradient + conj(gradient.mT))


@op
def _cholesky(a: Array) -> ResultAndBackward:
    refuse_perturbed("np.linalg.cholesky", a)
    y = np.linalg.cholesky(a)

    def backward(dy: Array) -> tuple[Array]:
        # A change in `a` changes `y` by `y @ lower_half(inverse @ change @ inverse.T)`.
        inverse = np.linalg.inv(y)
        inner = _lower_half(y.mT @ dy)
        return (_folded(inverse.mT @ inner @ conj(inverse)),)

    return y, backward


@built_in()
@implements(np.linalg.cholesky, also_in=None)
def cholesky(a: Any, *, upper: bool = False) -> Any:
    """The triangular square root. Only one triangle of `a` is read, and only it has a gradient."""
    return _cholesky(a.mT).mT if upper else _cholesky(a)


@op
def _eigh(a: Array, *, triangle: Any) -> ResultAndBackward:
    refuse_perturbed("np.linalg.eigh", a)
    values, vectors = np.linalg.eigh(a, triangle)
    diagonal = np.eye(a.shape[-1], dtype=bool)

    def backward(dvalues: Array, dvectors: Array) -> tuple[Array]:
        # Each eigenvector turns towards each other one, the faster the closer their values are.
        turns = vectors.mT @ dvectors
        if is_complex(a):
            _refuse_phase(data_of(turns), diagonal)
        gaps = np.where(diagonal, 1, values[..., None, :] - values[..., :, None])
        inner = np.where(diagonal, dvalues[..., None, :], turns / gaps)
        lower = _folded(conj(vectors) @ inner @ vectors.mT)
        return (lower if triangle == "L" else conj(lower.mT),)

    return (values, vectors), backward


def _refuse_phase(turns: Array, diagonal: Array) -> None:
    """Raise if the loss changes when an eigenvector is multiplied by `exp(1j * angle)`."""
    limit = np.sqrt(np.finfo(turns.dtype).eps) * abs(turns).max()
    if (diagonal & (abs(np.imag(turns)) > limit)).any():
        raise ValueError(
            "the loss depends on the phase of a complex eigenvector from np.linalg.eigh, which is "
            "arbitrary. Use the eigenvectors through np.abs or in products with their conjugates."
        )


@built_in()
@implements(np.linalg.eigh, also_in=None)
def eigh(a: Any, UPLO: str = "L") -> Any:
    """The eigenvalues and eigenvectors of the symmetric matrix that one triangle of `a` defines."""
    return EighResult(*_eigh(a, triangle=UPLO.upper()))


@implements(np.linalg.eigvalsh, also_in=None)
def _eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return eigh(a, UPLO).eigenvalues
