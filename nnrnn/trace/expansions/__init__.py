"""NumPy and SciPy calls that a graph has no node for, written with calls that it has.

Most are shared with the tape, through the table `DERIVED`. The others belong to ops whose forward
pass is the NumPy call itself. Their expansions give only the value; the op supplies the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...autograd.ops.operands import floating, floating_alike
from ...autograd.ops.registry import DERIVED, Table, name_of, refusing_other_arguments
from . import elementary, linalg, special

_REAL: Table = {
    np.tan: elementary.tan,
    np.sinh: elementary.sinh,
    np.cosh: elementary.cosh,
    np.arcsin: elementary.arcsin,
    np.arccos: elementary.arccos,
    np.arctan: elementary.arctan,
    np.arctan2: elementary.arctan2,
    np.arcsinh: elementary.arcsinh,
    np.arccosh: elementary.arccosh,
    np.arctanh: elementary.arctanh,
    np.exp2: elementary.exp2,
    np.log2: functools.partial(elementary.logarithm, base=2),
    np.log10: functools.partial(elementary.logarithm, base=10),
    np.cbrt: elementary.cbrt,
    np.logaddexp: elementary.logaddexp,
    np.signbit: lambda x: np.copysign(1, x) < 0,
    np.isposinf: lambda x: x == np.inf,
    np.isneginf: lambda x: x == -np.inf,
    "scipy.special.logit": special.logit,
    "scipy.special.erf": special.erf,
    "scipy.special.erfc": special.erfc,
    "scipy.special.ndtri": special.ndtri,
    "scipy.special.gammaln": special.gammaln,
    "scipy.special.digamma": special.digamma,
}
_OTHERS: Table = {
    np.cumprod: elementary.cumprod,
    np.convolve: elementary.convolve,
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims),
    np.linalg.solve: lambda a, b: linalg.solve(*floating_alike(a, b)),
    np.linalg.inv: lambda a: linalg.inv(floating(a)),
    np.linalg.det: lambda a: linalg.det(floating(a)),
    np.linalg.slogdet: lambda a: linalg.slogdet(floating(a)),
    np.linalg.cholesky: lambda a, *, upper=False: linalg.cholesky(floating(a), upper),
}


def expansion_of(function: Any) -> Callable[..., Any] | None:
    """The same call in terms of simpler ones, or None if there is none."""
    if derived := DERIVED.get(function) or DERIVED.get(name_of(function)):
        return derived
    if function in _OTHERS:
        return refusing_other_arguments(function, _OTHERS[function])
    if (expansion := _REAL.get(function) or _REAL.get(name_of(function))) is None:
        return None

    def on_real_numbers(*args: Any) -> Any:
        arrays = floating_alike(*args)
        if arrays[0].dtype.kind == "c":
            raise TypeError(f"{name_of(function)} takes only real numbers in a compiled step")
        with np.errstate(all="ignore"):  # np.where also computes the branches that it drops
            return expansion(*arrays)

    return refusing_other_arguments(function, on_real_numbers)
