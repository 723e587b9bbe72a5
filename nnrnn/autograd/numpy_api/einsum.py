"""`np.einsum` and its relatives as transposes and matrix products, which have backward passes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..ops.complex_parts import conj
from ..ops.operands import converted, operand
from ..ops.registry import implements

Labels = Sequence[Hashable]  # one for each axis


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    """Operands are multiplied from left to right, whatever `optimize` says."""
    if not isinstance(subscripts, str):
        raise TypeError('np.einsum has a derivative only with a string, such as "ij,jk->ik"')
    dtype = np.result_type(*(operand(x).dtype for x in operands))
    operands = tuple(converted(operand(x), dtype) for x in operands)
    np.einsum(subscripts, *(np.empty((1,) * x.ndim) for x in operands))  # NumPy's own checks
    terms, arrow, output = subscripts.replace(" ", "").replace("...", ".").partition("->")
    pairs = [(x, _labels(term, x.ndim)) for x, term in zip(operands, terms.split(","), strict=True)]
    dots = max(sum(isinstance(label, int) for label in labels) for _, labels in pairs)
    if not arrow:
        output = "." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    wanted = _labels(output, len(output) - 1 + dots)

    (x, labels), *rest = (_diagonals(*pair) for pair in pairs)
    while rest:
        other = rest.pop(0)
        needed = {*wanted, *(label for _, later in rest for label in later)}
        x, labels = _multiply(x, labels, *other, needed)
    return converted(_arranged(x, labels, wanted), dtype)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = operand(a), operand(b)
    if isinstance(axes, int | np.integer):
        axes = range(a.ndim - axes, a.ndim), range(axes)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip(*map(np.atleast_1d, axes), strict=True):
        if a.shape[i] != b.shape[j]:
            raise ValueError(f"np.tensordot cannot pair axes of shapes {a.shape} and {b.shape}")
        right[j] = left[i]
    return _multiply(a, left, b, right, set(left) ^ set(right))[0]


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = operand(a), operand(b)
    if not (a.ndim and b.ndim):
        return np.multiply(a, b)
    return np.matmul(a, b) if b.ndim < 3 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    a, b = operand(a), operand(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else np.multiply(a, b)


@implements(np.outer)
def outer(a: Any, b: Any) -> Any:
    return operand(a).reshape(-1, 1) * operand(b).reshape(1, -1)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(operand(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"np.vecdot got vectors of lengths {a.shape[-1]} and {b.shape[-1]}")
    products = conj(a) * b
    return converted(products.sum(axis=-1), products.dtype)


@implements("np.matvec")  # by name, since NumPy has these two only from release 2.2 on
def matvec(x1: Any, x2: Any) -> Any:
    return np.matmul(x1, operand(x2)[..., None])[..., 0]


@implements("np.vecmat")
def vecmat(x1: Any, x2: Any) -> Any:
    return np.matmul(conj(operand(x1))[..., None, :], x2)[..., 0, :]


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(operand(a), axisa, -1), np.moveaxis(operand(b), axisb, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError(
            f"np.cross needs vectors of length 3, but got {a.shape[-1]} and {b.shape[-1]}. "
            "Give a vector in the plane a third component of 0."
        )
    pairs = (1, 2), (2, 0), (0, 1)
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs]
    return np.stack(parts, axisc)


def _labels(term: str, ndim: int) -> list[Hashable]:
    """A label for each axis. Those under an ellipsis, written ".", count from the right."""
    before, dot, after = term.partition(".")
    return [*before, *range(len(term) - 1 - ndim if dot else 0, 0), *after]


def _diagonals(x: Any, labels: Labels) -> tuple[Any, Labels]:
    """Take the diagonal over the axes that share a label, as in "ii"."""
    unique = list(dict.fromkeys(labels))
    if len(unique) == len(labels):
        return x, labels
    if len(set(zip(labels, x.shape, strict=True))) > len(unique):
        raise ValueError(f"np.einsum: a label is on axes of different sizes in shape {x.shape}")
    grid = np.indices([x.shape[labels.index(label)] for label in unique], sparse=True)
    return x[tuple(grid[unique.index(label)] for label in labels)], unique


def _arranged(x: Any, labels: Labels, wanted: Labels) -> Any:
    """`x` with the `wanted` axes in that order, summed over the others."""
    if summed := tuple(axis for axis, label in enumerate(labels) if label not in wanted):
        x, labels = x.sum(axis=summed), [label for label in labels if label in wanted]
    return x if list(labels) == list(wanted) else x.transpose([labels.index(w) for w in wanted])


def _multiply(a: Any, left: Labels, b: Any, right: Labels, needed: set[Any]) -> tuple[Any, Labels]:
    """The product of two arrays, summed over the labels that are not `needed`, and its labels."""
    sizes = dict(zip(left, a.shape, strict=True)), dict(zip(right, b.shape, strict=True))
    shared = [label for label in left if label in right]
    inner = [k for k in shared if k not in needed and sizes[0][k] == sizes[1][k]]
    stack = [label for label in shared if label not in inner]  # these may broadcast
    rows, columns = ([k for k in side if k in needed and k not in shared] for side in (left, right))

    def matrices(x: Any, size: dict[Hashable, int], first: Labels, second: Labels) -> Any:
        x = _arranged(x, list(size), [*stack, *first, *second])
        counts = (math.prod(size[label] for label in group) for group in (first, second))
        return x.reshape(*x.shape[: len(stack)], *counts)

    y = np.matmul(matrices(a, sizes[0], rows, inner), matrices(b, sizes[1], inner, columns))
    shape = *y.shape[:-2], *(sizes[0][k] for k in rows), *(sizes[1][k] for k in columns)
    return y.reshape(shape), [*stack, *rows, *columns]
