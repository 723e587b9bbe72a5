"""Linear systems, determinants and factorisations, of a matrix or of each in a batch."""

from typing import Any

import numpy as np

from ..gradients import Array, is_complex
from ..modes import jit_trace
from ..operation import ResultAndBackward, op
from ..tensor import OPS, data_of
from ..transforms.higher_order import NoSuchDerivative
from .complex_parts import conj, imag, is_perturbed, refuse_perturbed
from .elimination import cofactors
from .registry import implements

# NumPy's own named tuples, which it does not export.
SlogdetResult: Any = type(np.linalg.slogdet(np.eye(1)))
EighResult: Any = type(np.linalg.eigh(np.eye(1)))


@op(numpy=np.linalg.solve)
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


@op(numpy=np.linalg.inv)
def inv(a: Array) -> ResultAndBackward:
    """The inverse."""
    y = np.linalg.inv(a)
    return y, lambda dy: (y.mT @ -dy @ y.mT,)


@op(numpy=np.linalg.det)
def det(a: Array) -> ResultAndBackward:
    """The determinant. Its gradient is the matrix of cofactors, which a singular matrix has too."""
    return np.linalg.det(a), lambda dy: (dy[..., None, None] * _cofactors(a) if a.size else None,)


@op(built_in=True)
def _cofactors(a: Array) -> ResultAndBackward:
    """The gradient of `det`. Its backward pass divides by nothing, so higher orders are safe too.

    The sum of `dy * cofactors` along row `i` is the determinant of `a` with that row taken from
    `dy`. So its gradient is that matrix's cofactors, in all rows but `i`.
    """

    def backward(dy: Array) -> tuple[Array]:
        row = np.eye(a.shape[-1], dtype=bool)[:, :, None]
        replaced = np.where(row, dy[..., None, :, :], a[..., None, :, :])
        return (np.where(row, 0, _cofactors(replaced)).sum(axis=-3),)

    return cofactors(data_of(a)), backward


def _known_anywhere(condition: Array) -> bool:
    """Whether the condition holds for some element. A tracer has no elements to look at."""
    return type(condition) in (np.ndarray, np.bool_) and bool(condition.any())


@op(built_in=True)
def _slogdet(a: Array) -> ResultAndBackward:
    sign, y = np.linalg.slogdet(a)
    if is_perturbed(a):  # NumPy has put the complex step's perturbation into the sign
        flip = np.sign(np.real(sign))
        sign, y = flip + 0j, y + 1j * np.imag(flip * sign)

    def backward(dsign: Array, dy: Array) -> tuple[Array]:
        if is_complex(a):
            dy = dy + imag(dsign * sign) * 1j
        singular = (y == -np.inf)[..., None, None]
        if _known_anywhere(singular) or jit_trace.get():  # NumPy would raise for the whole batch
            inverse = np.linalg.inv(np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a))
            inverse = np.where(singular, np.nan, inverse)
        else:
            inverse = np.linalg.inv(a)
        return (dy[..., None, None] * inverse.mT,)

    return (sign, y), backward


@implements(np.linalg.slogdet, also_in=None)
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


@op(built_in=True)
def _cholesky(a: Array) -> ResultAndBackward:
    refuse_perturbed("np.linalg.cholesky", a)
    y = np.linalg.cholesky(a)

    def backward(dy: Array) -> tuple[Array]:
        # A change in `a` changes `y` by `y @ lower_half(inverse @ change @ inverse.T)`.
        inverse = np.linalg.inv(y)
        inner = _lower_half(y.mT @ dy)
        return (_folded(inverse.mT @ inner @ conj(inverse)),)

    return y, backward


@implements(np.linalg.cholesky, also_in=None)
def cholesky(a: Any, *, upper: bool = False) -> Any:
    """The triangular square root. Only one triangle of `a` is read, and only it has a gradient."""
    return _cholesky(a.mT).mT if upper else _cholesky(a)


@op(built_in=True)
def _eigh(a: Array, *, triangle: Any) -> ResultAndBackward:
    refuse_perturbed("np.linalg.eigh", a)
    values, vectors = np.linalg.eigh(a, triangle)
    diagonal = np.eye(a.shape[-1], dtype=bool)

    def backward(dvalues: Array, dvectors: Array) -> tuple[Array]:
        # Each eigenvector turns towards each other one, the faster the closer their values are.
        turns = vectors.mT @ dvectors
        if is_complex(a):  # its phase turns too, since NumPy keeps one of its elements real
            turns = turns + _phase_turns(turns, vectors[..., 0 if triangle == "L" else -1, :])
        inner = np.where(diagonal, dvalues[..., None, :], turns / _gaps(values, turns != 0))
        return (_in_basis(vectors, inner, triangle),)

    return (values, vectors), backward


def _phase_turns(turns: Array, elements: Array) -> Array:
    """The further turns that keep `elements`, one from each eigenvector, real."""
    has_phase = abs(elements) > np.finfo(elements.dtype).eps ** 0.5
    rates = imag(np.diagonal(turns, 0, -2, -1)) / np.where(has_phase, elements, np.inf)
    return rates[..., None, :] * elements[..., :, None] * -1j


def _gaps(values: Array, read: Array) -> Array:
    """The differences between eigenvalues, and infinity where two are equal up to rounding."""
    gaps, size = values[..., None, :] - values[..., :, None], values.shape[-1]
    # NumPy finds them in double precision, each with an error set by the largest, and rounds them.
    sizes = abs(data_of(values))[..., None]
    error = size**0.5 * np.finfo(float).eps * sizes.max(axis=-2, keepdims=True, initial=0)
    equal = abs(data_of(gaps)) <= 4 * (error + np.finfo(values.dtype).eps * sizes)
    undefined = equal & read & ~np.eye(size, dtype=bool)
    if _known_anywhere(undefined):
        raise NoSuchDerivative(
            "np.linalg.eigh: this derivative needs that of the eigenvectors of a repeated "
            "eigenvalue, which have none. For first derivatives of the eigenvalues alone, call "
            "np.linalg.eigvalsh. Otherwise, add unequal numbers to the diagonal."
        )
    return np.where(undefined, np.nan, np.where(equal, np.inf, gaps))


def _in_basis(vectors: Array, inner: Array, triangle: str) -> Array:
    """The gradient of the triangle that was read, from the gradient in the eigenvectors' basis."""
    lower = _folded(conj(vectors) @ inner @ vectors.mT)
    return lower if triangle == "L" else conj(lower.mT)


@implements(np.linalg.eigh, also_in=None)
def eigh(a: Any, UPLO: str = "L") -> Any:
    """The eigenvalues and eigenvectors of the symmetric matrix that one triangle of `a` defines."""
    return EighResult(*_eigh(a, triangle=UPLO.upper()))


@op(built_in=True)
def _eigvalsh(a: Array, *, triangle: Any) -> ResultAndBackward:
    """An op of its own, so that forward mode does not differentiate the eigenvectors."""
    refuse_perturbed("np.linalg.eigvalsh", a)

    def backward(dy: Array) -> tuple[Array]:
        inner = dy[..., None, :] * np.eye(a.shape[-1], dtype=bool)
        return (_in_basis(np.linalg.eigh(a, triangle)[1], inner, triangle),)

    return np.linalg.eigvalsh(a, triangle), backward


implements(np.linalg.eigvalsh, also_in=None)(
    lambda a, UPLO="L": _eigvalsh(a, triangle=UPLO.upper())
)

OPS.update(slogdet=slogdet, cholesky=cholesky, eigh=eigh)
