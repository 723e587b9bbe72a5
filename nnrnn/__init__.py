"""A NumPy autograd engine for recurrent networks, with explicit backpropagation through time."""

from . import (
    autograd,
    checkpoint,
    compiler,
    datasets,
    dynamics,
    interop,
    jitted,
    loop,
    models,
    nn,
    plot,
    recurrent,
    testing,
    trace,
    training,
)
from .autograd import *

# These four are in no `__all__`, so that `from nnrnn import *` does not replace Python's own.
from .autograd import abs as abs, max as max, min as min, sum as sum
from .checkpoint import *
from .compiler import *
from .interop import *
from .jitted import *
from .loop import *
from .models import *
from .nn import *
from .recurrent import *
from .testing import *
from .trace import *
from .training import *
from .version import __version__ as __version__

_PACKAGES = (
    checkpoint,
    compiler,
    interop,
    jitted,
    loop,
    models,
    nn,
    recurrent,
    testing,
    trace,
    training,
    autograd,
)
__all__ = [
    "datasets",
    "dynamics",
    "plot",
    *(name for package in _PACKAGES for name in package.__all__),
]
