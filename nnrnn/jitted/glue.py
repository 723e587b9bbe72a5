"""The NumPy calls around a loop, such as its loss, compiled as a step of their own.

Calls on small arrays become a step for one row, taken once. Element-wise calls on large arrays, and
their sums, become a step that takes a piece of them at a time.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import compiler
from ..autograd.sparse import Sparse
from ..autograd.trees import leaves, map_leaves
from ..blas import sum_of_squares
from ..compiler import Link, Operand
from ..trace import CompileError, Sweep, TracedStep, Tracing
from ..trace.batched import Batched
from ..trace.graph import nodes_of
from ..trace.tracer import added_at
from ..trace.unbatched import Total, Unbatched
from .shortcuts import reshape
from .tape import added_up, refuse_nan
from .trace import Call, Form, Name

_SMALL, _PIECE, _LARGEST_WHOLE = 1024, 512, 2**14  # numbers of elements
_COPIES = {np.array, np.copy, np.ascontiguousarray}
_ELEMENTWISE: set[Any] = {operator.add, operator.sub, operator.mul, operator.truediv, operator.pow}
_ELEMENTWISE |= {operator.neg, np.broadcast_to, *_COPIES}
_SUMS = {np.add.reduce, sum_of_squares}
# Nothing here raises an error that depends on values, as `np.linalg` does.
_ON_SMALL: set[Any] = {operator.getitem, operator.matmul, np.matmul, np.where, np.sum, np.mean}
_ON_SMALL |= {reshape, np.transpose, np.swapaxes, np.expand_dims, np.squeeze, np.astype}
_ON_SMALL |= {np.stack, np.concatenate, added_at, added_up, refuse_nan}


class Kind(NamedTuple):
    """Calls of one kind can share a step."""

    real: np.dtype
    size: int  # of the large arrays, or 0
    refuses_nan: bool


def in_memory(dtype: np.dtype) -> np.dtype:
    """What a chain holds an array as. Kernels have no single bytes."""
    return np.dtype(np.int64) if dtype.kind == "b" else dtype


def _function_of(call: Call) -> Any:
    return getattr(call.function, "func", call.function)


def kind_of(call: Call, forms: dict[int, Form], real: np.dtype) -> Kind | None:
    """The kind of step that gives the same result as this call, up to rounding, if there is one."""
    function, names = _function_of(call), [a for a in leaves(call[2:4]) if isinstance(a, Name)]
    is_elementwise = function in _ELEMENTWISE or (
        isinstance(function, np.ufunc) and not function.signature
    )
    if call.form is not None or not (is_elementwise or function in _SUMS | _ON_SMALL):
        return None
    result = forms[names[0].number if function is refuse_nan else call.result]
    varying = [forms[name.number] for name in names if name.constant is None]
    if result.dtype.kind != "i" or function is not np.ascontiguousarray:  # as a sweep's constant
        varying.append(result)
    if not all(form.is_numpy and form.dtype in (real, bool) for form in varying):
        return None
    large = [form for form in (result, *(forms[name.number] for name in names)) if form.size != 1]
    if not all(form.size for form in large):
        return None
    size = max([form.size for form in large], default=1)
    kind = Kind(real, size if size > _SMALL else 0, function is refuse_nan)
    if kind.size:
        is_total = function is sum_of_squares or (function in _SUMS and call.args[1:] == (None,))
        is_even = all(form.shape == large[0].shape and form.dtype == real for form in large)
        is_plain = all(form.is_contiguous and form.dtype == real for form in varying)
        if not ((is_elementwise or is_total) and is_even and is_plain and _piece_of(size)):
            return None
    try:
        return kind if Glue(kind, forms, int).add(call) else None
    except (CompileError, TypeError, ValueError):
        return None


def _piece_of(size: int) -> int:
    """How many elements of a large array to take at a time, or 0 if no number will do."""
    most = max(_PIECE, 2 * math.isqrt(size))  # so that a sum has few terms within and across pieces
    piece = max(n for n in range(1, most + 1) if size % n == 0)
    return piece if piece >= 64 else size if size <= _LARGEST_WHOLE else 0


class Glue:
    """Calls of one kind, traced into one graph.

    Args:
        kind: Their kind.
        forms: What each name of the log looks like.
        origin: Gives the name whose memory a name shares, which it is a reshape of.
    """

    def __init__(self, kind: Kind, forms: dict[int, Form], origin: Callable[[int], int]) -> None:
        self.kind, self._forms, self._origin = kind, forms, origin
        self._tracing = Tracing(kind.real, batch=1)
        self._tracing.graph.fuses = False
        self._piece = kind.size and _piece_of(kind.size)
        self._inputs: dict[Name, Any] = {}
        self.results: dict[int, Any] = {}

    def _shape(self, number: int) -> tuple[int, ...]:
        form = self._forms[number]
        return form.shape if not self._piece else (self._piece,) if form.size > 1 else ()

    def _tracer(self, value: Any) -> Any:
        if not isinstance(value, Name):
            return value
        shape, constant = self._shape(value.number), value.constant
        if constant is not None and not self._piece:
            return constant
        if constant is not None and (np.size(constant) == 1 or not any(constant.strides)):
            return np.asarray(constant).flat[0]
        origin, dtype = self._origin(value.number), self._forms[value.number].dtype
        if origin not in self.results:
            name = next((n for n in self._inputs if n.number == origin), Name(origin, constant))
            if name not in self._inputs:
                self._inputs[name] = self._tracing.rows((math.prod(shape),), in_memory(dtype))
            return self._inputs[name].astype(dtype).reshape(shape)
        return self.results[origin].reshape(shape)

    def add(self, call: Call) -> bool:
        """Trace a call, and say whether its graph is one of plain arithmetic."""
        function, (args, kwargs) = _function_of(call), map_leaves(self._tracer, call[2:4])
        if function is refuse_nan:
            self.results[call.result] = args[0]
            return True
        dtype = self._forms[call.result].dtype
        if function in _COPIES or (self._piece and function is np.broadcast_to):
            result = args[0].astype(dtype)
        elif function in (added_at, added_up):
            start, parts = (0, args) if function is added_up else (args[0], [Sparse(*args[1:])])
            like = np.broadcast_to(parts[0].values.reshape(-1)[0], self._shape(call.result))
            result = start + added_up(like, *parts)
        elif function is sum_of_squares:
            result = np.sum(args[0] * args[0])
        elif function is np.add.reduce:
            result = np.sum(args[0], args[1], keepdims=len(args) > 2 and args[4])
        else:
            result = function(*args, **kwargs)
        if not (isinstance(result, Batched) and result.dtype == dtype):
            return False
        whole: Any = np.broadcast_to(result, self._shape(call.result)) if self._piece else result
        self.results[call.result] = whole
        largest = max(node.size for node in nodes_of([whole.node]))
        return largest <= 4 * max(_SMALL, self._piece) and not self._tracing.graph.range_checks

    def link(self, wanted: set[int], threads: int) -> Link:
        """The launch that writes the results with these names."""
        real, graph, piece = self.kind.real, self._tracing.graph, self._piece
        pieces = self.kind.size // piece if piece else 1
        rows = math.gcd(pieces, threads)
        kept = [n for n in self.results if n in wanted or self.kind.refuses_nan]
        flat = [self.results[n].reshape(1, -1) for n in kept]
        nodes = self._tracing.nodes([value.astype(in_memory(value.dtype)) for value in flat])
        node: dict[Any, Any] = dict(zip(kept, nodes, strict=True))
        node |= {name: tracer.node for name, tracer in self._inputs.items()}

        def is_number(key: Any) -> bool:
            return bool(piece) and node[key].size == 1

        def operand(key: Any) -> Operand:
            shape = (rows, 1) if is_number(key) else (rows, pieces // rows, node[key].size)
            if isinstance(key, Name) and key.constant is not None:
                return Operand(np.ascontiguousarray(key.constant).reshape(shape))
            return Operand(getattr(key, "number", key), shape, node[key].dtype, is_number(key))

        streams, numbers = ([n for n in self._inputs if is_number(n) == flag] for flag in (0, 1))
        emitted, sums = ([n for n in kept if is_number(n) == flag] for flag in (0, 1))
        totals = [Unbatched(np.zeros(1, real), total=Total(graph, node[n])) for n in sums]
        read, context, written = (
            [node[key] for key in keys] for keys in (streams, numbers, emitted)
        )
        step = TracedStep(graph, (), Sweep(read, (), context, (), written, (), totals), None)
        launch = compiler.stateless_launch(step, rows, pieces // rows)
        constants = launch.constants(()) if launch.constants else []
        operands = [*map(operand, streams + numbers + emitted + sums), *map(Operand, constants)]
        return Link(launch, operands, self.kind.refuses_nan)
