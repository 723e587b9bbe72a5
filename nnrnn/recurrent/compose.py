"""Layers made of layers: `Reverse`, `Stack` and `Bidirectional`.

Each runs its parts over the whole sequence, one after another, so a reverse layer can sit anywhere.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from .. import arguments
from ..autograd import Array, Tensor, concatenate, flip
from ..autograd.trees import CONTAINERS, leaves, map_leaves, outline
from .cell import Cell
from .layer import Layer, Steps, per_step, reversals
from .recurrent import Recurrent
from .state import BidirectionalState, StackState, entries


def as_layer(part: Any) -> Layer:
    """`part` as a layer: a cell is run over time, and a per-step module gets a stack of its own."""
    if isinstance(part, Layer):
        return part
    return Recurrent(part) if isinstance(part, Cell) else Stack(part)


class Reverse(Layer):
    """Run a layer from the last step to the first. The output is in the data's order.

    Args:
        layer: A layer or a cell.
    """

    def __init__(self, layer: Layer | Cell) -> None:
        self.layer = as_layer(layer)

    def run(self, x: Array, state: Any, steps: Steps) -> tuple[Any, Any]:
        token = reversals.set((*reversals.get(), self))
        try:
            y, state = steps.flipped().call(self.layer, flip(x, 1), state)
        finally:
            reversals.reset(token)
        return map_leaves(lambda output: flip(output, 1), y), state

    def init_hidden(self, batch_size: int, device: Any = None) -> Any:
        return self.layer.init_hidden(batch_size)

    def final(self, state: Any) -> Tensor:
        return self.layer.final(state)


class Stack(Layer):
    """Layers, cells and per-step modules or functions, each reading the output of an earlier one.

    The state is a list with one entry for each layer or cell.

    Args:
        *layers: The parts, from the bottom up. `add` wires them in other ways.

    Example:
        ```python
        stack = nnrnn.Stack(nnrnn.Embedding(50, 6), nnrnn.GRUCell(6, 8), np.tanh)
        y, state = stack([[4, 9, 2], [7, 1, -1]], lengths=[3, 2])
        ```
    """

    state_class: ClassVar[type[StackState]] = StackState

    def __init__(self, *layers: Any) -> None:
        self.layers: list[Any] = []
        self.depends: list[tuple[int, ...]] = []
        for layer in layers:
            self.add(layer)

    def add(self, layer: Any, *, reverse: bool = False, depends: int | tuple[int, ...] = 1) -> Self:
        """Put a layer on top, and return the stack.

        Args:
            layer: A layer, a cell, or a module or function that treats each step on its own.
            reverse: Run it from the last step to the first.
            depends: How many layers back its input comes from; the stack's own input comes just
                before the first layer. Several numbers concatenate those outputs.
        """
        if not callable(layer) or isinstance(layer, type):
            raise TypeError(
                f"a Stack takes layers, cells, modules and functions, but got {layer!r}"
            )
        sources = tuple(depends) if isinstance(depends, tuple | list) else (depends,)
        sources = tuple(arguments.size("depends", back) for back in sources)
        if not sources or max(sources) > len(self.layers) + 1:
            raise ValueError(
                f"depends must count from 1 to {len(self.layers) + 1} (the stack's input), "
                f"but got {depends}"
            )
        if isinstance(layer, Cell | Layer):
            layer = Reverse(layer) if arguments.flag("reverse", reverse) else as_layer(layer)
        self.layers.append(layer)
        self.depends.append(sources)
        return self

    def __getitem__(self, index: int) -> Any:
        return self.layers[index]

    def _stateful(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def _entries(self, state: Any) -> Iterator[Any]:
        expected = "a list of {}, one for each recurrent layer"
        return iter(entries(self, state, len(self._stateful()), expected))

    def _check_wiring(self) -> None:
        read = {i - back for i, sources in enumerate(self.depends) for back in sources}
        for i, layer in enumerate(self.layers[:-1]):
            if i not in read:
                raise ValueError(
                    f"no layer of the Stack reads the output of layer {i} "
                    f"({type(layer).__name__}). Name it in a later layer's depends, "
                    "such as depends=(2, 1)."
                )

    def run(self, x: Array, state: Any, steps: Steps) -> tuple[Any, list[Any]]:
        self._check_wiring()
        states, outputs, new_state = self._entries(state), [x], self.state_class()
        for number, layer in enumerate(self.layers):
            if isinstance(outputs[-1], CONTAINERS):
                raise TypeError(
                    f"layer {number - 1} of the Stack has several outputs, which only the last "
                    "layer may have. Subclass nnrnn.Layer to combine them into one."
                )
            y = joined([outputs[-back] for back in self.depends[number]], 2)
            if isinstance(layer, Layer):
                y, last = steps.call(layer, y, next(states))
                new_state.append(last)
            else:
                y = steps.each(checked_per_step(layer, f"layer {number} of the Stack"), y)
            outputs.append(y)
        y = outputs[-1] if self.layers else steps.zero_padding(x)
        return map_leaves(arguments.as_tensor, y), new_state

    def init_hidden(self, batch_size: int, device: Any = None) -> list[Any]:
        return self.state_class(layer.init_hidden(batch_size) for layer in self._stateful())

    def final(self, state: Any) -> Tensor:
        """The last layer's summary. A per-step layer is applied to the summaries that it reads."""
        states = self._entries(state)
        own: list[Any] = [next(states) if isinstance(layer, Layer) else [] for layer in self.layers]
        needed = {len(own) - 1}  # only these layers are asked, since others may have no summary
        for number in reversed(range(len(own))):
            if number in needed and _is_empty(own[number]):
                needed.update(number - back for back in self.depends[number])
        summaries: list[Any] = [None]
        for number, layer in enumerate(self.layers):
            read = [summaries[-back] for back in self.depends[number]]
            if number in needed and not _is_empty(own[number]):
                summaries.append(layer.final(own[number]))
            elif number not in needed or any(summary is None for summary in read):
                summaries.append(None)
            elif isinstance(layer, Layer):  # a stack of per-step layers: give it a single step
                summaries.append(layer(joined(read, 1)[:, None])[0][:, 0])
            else:
                summaries.append(layer(joined(read, 1)))
        if summaries[-1] is None:
            raise ValueError(
                "this Stack has no final summary, because its last layer reads the input without "
                'passing through a recurrent layer. Use readout="last_step" or "mean".'
            )
        return arguments.as_tensor(summaries[-1])


def checked_per_step(function: Any, name: str) -> Callable[[Array], Array]:
    """`function`, with a check that its result has the batch and time axes of its argument."""

    def checked(x: Array) -> Array:
        y = function(x)
        if getattr(y, "shape", ())[:2] != x.shape[:2]:
            raise ValueError(
                f"{name} ({type(function).__name__}) must return one value for each step, but for "
                f"a (batch, time, ...) input of shape {x.shape} it gave "
                f"{getattr(y, 'shape', type(y).__name__)}. "
                "To summarise a sequence, use the readout of a Network."
            )
        return y

    return checked


def _is_empty(state: Any) -> bool:
    return isinstance(state, list) and all(map(_is_empty, state[:]))


def joined(outputs: Sequence[Array], leading: int) -> Array:
    """The outputs side by side on their last axis. The first `leading` axes are batch and time."""
    if len(outputs) == 1:
        return outputs[0]
    if any(output.ndim <= leading for output in outputs):
        raise ValueError(
            f"outputs of shapes {[output.shape for output in outputs]} have no axis of features "
            "to be concatenated on. Give each one, such as a state part of size 1."
        )
    return concatenate(outputs, -1)


_ELEMENTWISE_MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lambda forward, reverse: forward + reverse,
    "mean": lambda forward, reverse: (forward + reverse) / 2,
    "product": lambda forward, reverse: forward * reverse,
}
MERGES = ("concat", *_ELEMENTWISE_MERGES)


def merged(merge: Any, forward: Any, reverse: Any, leading: int) -> Any:
    """Merge two outputs, or two summaries, which have one `leading` axis fewer."""
    if forward is None or reverse is None:
        return reverse if forward is None else forward
    if isinstance(forward, CONTAINERS) or isinstance(reverse, CONTAINERS):
        if len(leaves(forward)) != len(leaves(reverse)):
            raise ValueError(
                "both sides of a Bidirectional need the same outputs, but they have "
                f"{outline(forward)} and {outline(reverse)}"
            )
        return map_leaves(partial(merged, merge, leading=leading), forward, reverse)
    if callable(merge):
        y = per_step(merge, forward, reverse) if leading == 2 else merge(forward, reverse)
    elif merge == "concat":
        y = joined([forward, reverse], leading)
    elif forward.shape == reverse.shape:
        y = _ELEMENTWISE_MERGES[merge](forward, reverse)
    else:
        sizes = (" by ".join(map(str, side.shape[leading:])) for side in (forward, reverse))
        raise ValueError(
            f"merge={merge!r} needs sides of one width, but they have "
            f'{" and ".join(sizes)}. Use merge="concat".'
        )
    return map_leaves(arguments.as_tensor, y)


class Bidirectional(Layer):
    """Two layers that read the same input from opposite ends, with their outputs merged.

    With only one side filled, the output is that side's.

    Args:
        forward: A layer or cell.
        reverse: Another ordinary layer or cell, which this class reverses.
        merge: `"concat"`, `"sum"`, `"mean"`, `"product"`, or a function of the two outputs.
            If each side has several outputs, they are merged pair by pair.

    Example:
        ```python
        layer = nnrnn.Bidirectional(nnrnn.LSTMCell(2, 8), nnrnn.GRUCell(2, 4))
        y, state = layer(np.ones((3, 10, 2)))  # y is (3, 10, 12)
        ```
    """

    def __init__(
        self, forward: Any = None, reverse: Any = None, merge: str | Callable[..., Any] = "concat"
    ) -> None:
        if not callable(merge) and merge not in MERGES:
            raise ValueError(
                f"merge must be a function or one of {list(MERGES)}, but got {merge!r}"
            )
        self.forward_layer: Layer | None = None
        self.reverse_layer: Reverse | None = None
        self.merge = merge
        if forward is not None:
            self.add(forward)
        if reverse is not None:
            self.add(reverse, reverse=True)

    def add(self, layer: Any, reverse: bool = False) -> Self:
        """Fill one side with `layer`, or stack it on what that side holds. Returns `self`.

        Args:
            layer: A layer, a cell, or a module or function that treats each step on its own.
            reverse: Add it to the reverse side.
        """
        if not arguments.flag("reverse", reverse):
            self.forward_layer = _on_top(self.forward_layer, layer)
        elif isinstance(layer, Reverse):
            raise ValueError(
                "Bidirectional reverses its second side itself, so a Reverse layer there would "
                "run forwards. Pass the ordinary layer."
            )
        else:
            below = None if self.reverse_layer is None else self.reverse_layer.layer
            self.reverse_layer = Reverse(_on_top(below, layer))
        return self

    def _sides(self, state: Any) -> list[tuple[Any, Any]]:
        if self.forward_layer is None and self.reverse_layer is None:
            raise ValueError("this Bidirectional is empty: add() a layer to it first")
        pair = entries(self, state, 2, "a pair (forward, reverse)")
        return [(self.forward_layer, pair[0]), (self.reverse_layer, pair[1])]

    def run(self, x: Array, state: Any, steps: Steps) -> tuple[Any, BidirectionalState]:
        (forward, forward_state), (reverse, reverse_state) = [
            (None, None) if side is None else steps.call(side, x, start)
            for side, start in self._sides(state)
        ]
        y = merged(self.merge, forward, reverse, 2)
        y = steps.zero_padding(y) if callable(self.merge) else y
        return y, BidirectionalState(forward_state, reverse_state)

    def init_hidden(self, batch_size: int, device: Any = None) -> BidirectionalState:
        sides = self._sides(None)
        return BidirectionalState(
            *(s if s is None else s.init_hidden(batch_size) for s, _ in sides)
        )

    def final(self, state: Any) -> Tensor:
        """Both sides' summaries, merged. Each side has then read the whole sequence."""
        forward, reverse = (s if s is None else s.final(last) for s, last in self._sides(state))
        return arguments.as_tensor(merged(self.merge, forward, reverse, 1))


def _on_top(below: Layer | None, layer: Any) -> Layer:
    if below is None:
        return as_layer(layer)
    if type(below) is not Stack:
        return Stack(below, layer)
    stack = Stack()  # a new one, since the old one may be the caller's
    stack.layers, stack.depends = list(below.layers), list(below.depends)
    return stack.add(layer)
