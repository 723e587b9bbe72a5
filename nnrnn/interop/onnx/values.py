"""`Value`, an array in an ONNX graph, and `traced`, which applies a NumPy function to values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...autograd import data_of
from ...autograd.trees import bind, leaves, map_leaves, unflatten, walk
from ...loop.step import in_precision
from ...nn import Module, Parameter
from ...trace import Tracing
from ...trace.graph import Node, nodes_of
from .graph import Graph
from .nodes import Translation


@dataclass(frozen=True)
class Value:
    """An array as the graph holds it: `(time, batch, size)`, with the other axes flattened.

    Attributes:
        name: Its name in the graph.
        shape: The shape of one row at one step.
        dtype: Its dtype in NumPy.
        is_sequence: False of a `(batch, ...)` array, whose time axis in the graph has length 1.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_sequence: bool = False

    @property
    def stored_dtype(self) -> np.dtype:
        """ONNX cannot compute with complex numbers, so each is stored as two real ones."""
        return np.finfo(self.dtype).dtype if self.dtype.kind == "c" else self.dtype

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.dtype.kind == "c" else self.shape

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    def flattened(self, add: Graph, name: str) -> str:
        """Reshape `name` from `(time, batch, *stored_shape)` to `(time, batch, size)`."""
        return name if len(self.stored_shape) == 1 else add("Reshape", name, [0, 0, self.size])

    def unflattened(self, add: Graph, name: str) -> str:
        """The inverse of `flattened`."""
        shape = self.stored_shape
        return name if len(shape) == 1 else add("Reshape", name, [0, 0, *shape])


def stored(values: Any) -> Any:
    """An array or a tracer, with the parts of each complex number on a last axis of their own."""
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def traced(
    add: Graph, dtype: np.dtype, mask: str, part: Any, function: Callable[..., Any], *inputs: Any
) -> Any:
    """Add the nodes of `function(part, *inputs)`, where inputs and results are trees of values.

    Args:
        add: The graph.
        dtype: The model's precision.
        mask: The name of a `(time, batch, 1)` mask, outside which no index is checked; or "".
        part: The module or function that is being written. Its parameters become constants.
        function: It must treat each row, and each step of a sequence, on its own.
        *inputs: Either all sequences, or none.
    """
    name, values = getattr(part, "__name__", type(part).__name__), leaves(inputs)
    try:
        # A sequence is traced as one row of several steps, and then as several rows of one step.
        trace, other = (_trace(dtype, part, function, inputs, *form) for form in [(3, 0), (5, 1)])
        names = {node: value.name for node, value in zip(trace.inputs, values, strict=True)}
        translation = Translation(add, names, trace.outputs + trace.checks)
        if _contents(trace) != _contents(other):
            raise ValueError("its result depends on the size of its input, or on random numbers")
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the trace of {name}, {error}") from error
    outputs = iter(translation.checked(trace.outputs, trace.checks, mask))
    return map_leaves(
        lambda rows: Value(next(outputs), rows.shape[1:], rows.dtype, values[0].is_sequence),
        trace.results,
    )


class _Trace(NamedTuple):
    results: Any  # what the function returned, with one axis for the rows
    inputs: list[Node]
    outputs: list[Node]
    checks: list[Node]  # true where an index is out of range


def _trace(
    dtype: np.dtype, part: Any, function: Callable[..., Any], inputs: Any, count: int, axis: int
) -> _Trace:
    """Trace on `count` rows. A sequence also gets an axis of length 1, at `axis`."""
    tracing, values = Tracing(dtype, count), leaves(inputs)
    tracing.graph.has_kernels = False
    rows = [tracing.rows(value.stored_shape, value.stored_dtype) for value in values]
    is_sequence = values[0].is_sequence

    def as_argument(value: Value, row: Any) -> Any:
        row = row[..., 0] + 1j * row[..., 1] if value.dtype.kind == "c" else row
        return np.expand_dims(row, axis) if is_sequence else row

    def as_rows(result: Any) -> Any:
        if is_sequence and np.shape(result)[:2] != ((count, 1) if axis else (1, count)):
            raise ValueError("it does not return one value for each step")
        return data_of(result).squeeze(axis) if is_sequence else data_of(result)

    if isinstance(part, Module):
        arrays = {key: data_of(a) for key, a in walk(part) if isinstance(a, Parameter | np.ndarray)}
        floats = {key: in_precision(a, dtype) for key, a in arrays.items() if a.dtype.kind in "fc"}
        part = bind(part, map_leaves(tracing.weight, floats))
    results = map_leaves(
        as_rows, function(part, *unflatten(inputs, map(as_argument, values, rows)))
    )
    outputs = tracing.nodes(map(stored, leaves(results)))
    checks = [node for node, _ in tracing.graph.range_checks]
    return _Trace(results, [row.node for row in rows], outputs, checks)


def _contents(trace: _Trace) -> list[Any]:
    """A list that two traces share if they compute the same."""
    nodes = nodes_of(trace.inputs + trace.outputs + trace.checks)
    numbers = {node: number for number, node in enumerate(nodes)}
    contents = []
    for node in nodes:
        arrays = [*node.index, [numbers[arg] for arg in node.args]]
        if node.value is not None:
            arrays.append(node.value if node.op == "literal" else node.value.example)
        contents.append((node.op, node.size, [np.asarray(array).tobytes() for array in arrays]))
    return contents
