"""The parts of a complex number.

Inside the tape, the gradient of `z = x + iy` is `dL/dx - i dL/dy`. With that sign, an analytic
function has the backward pass of its real version, and only the ops here need one of their own.
The engine conjugates at the end, so that `.grad` is `dL/dx + i dL/dy`, as in PyTorch.

During the checker's complex step, a complex array stands for real numbers with a tiny imaginary
perturbation. These ops then treat it as real, so that the perturbation passes through unchanged.
"""

from typing import Any

import numpy as np

from ..gradients import Array, is_complex
from ..modes import complex_step
from ..operation import ResultAndBackward, op
from .registry import implements


def is_perturbed(x: Any) -> bool:
    """Whether `x` holds real numbers with the imaginary perturbation of the complex step."""
    return complex_step.get() and np.iscomplexobj(x)


def refuse_perturbed(name: str, x: Any) -> None:
    """Refuse the complex step in an op that is not analytic. Finite differences still check it."""
    if is_perturbed(x):
        raise TypeError(f"{name} is not analytic, so the complex step cannot pass through it")


@op(built_in=True)
def _real(z: Array) -> ResultAndBackward:
    return np.real(z), lambda dy: (dy,)


@op(built_in=True)
def _imag(z: Array) -> ResultAndBackward:
    return np.imag(z), lambda dy: (dy * -1j,)


@op(built_in=True)
def _conj(z: Array) -> ResultAndBackward:
    return np.conj(z), lambda dy: (np.conj(dy),)


@implements(np.real, also_in=None)
def real(val: Any) -> Any:
    """The real part."""
    return _real(val) if is_complex(val) else val


@implements(np.imag, also_in=None)
def imag(val: Any) -> Any:
    """The imaginary part."""
    return _imag(val) if is_complex(val) else np.where(False, val, val.dtype.type(0))


@implements(np.conj, also_in=None)
def conj(z: Any) -> Any:
    """The complex conjugate."""
    return _conj(z) if is_complex(z) else z
