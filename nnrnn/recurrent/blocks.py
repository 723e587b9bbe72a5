"""`Residual` and `CausalConv1d`, the layers that surround the recurrence in a modern block."""

from collections.abc import Callable
from typing import Any

from .. import arguments
from ..autograd import Array, Tensor
from ..autograd.trees import outline
from ..nn import Parameter, init
from .cell import Cell, Saved
from .compose import as_layer, checked_per_step
from .layer import Layer, Steps
from .recurrent import Recurrent


class Residual(Layer):
    """Add a layer's input to its output: `y = x + layer(norm(x))`.

    The state, and its summary `final(state)`, are those of the layer inside.

    Args:
        layer: A layer, a cell, or a per-step module or function, with an output as wide as `x`.
        norm: A per-step module or function that the layer's input goes through, such as `RMSNorm`.

    Example:
        ```python
        block = nnrnn.Residual(nnrnn.GRU(8, 8), norm=nnrnn.RMSNorm(8))
        y, state = block(np.ones((2, 5, 8)), lengths=[5, 3])
        ```
    """

    def __init__(self, layer: Any, norm: Callable[..., Any] | None = None) -> None:
        if norm is not None and (not callable(norm) or isinstance(norm, Layer | Cell | type)):
            raise TypeError(
                f"norm must be a module or function with no state, such as RMSNorm(size), but got "
                f"{getattr(norm, '__name__', type(norm).__name__)}"
            )
        self.norm = norm
        self.layer = as_layer(layer)

    def run(self, x: Array, state: Any, steps: Steps) -> tuple[Tensor, Any]:
        x = inner = steps.zero_padding(x)
        if self.norm is not None:
            inner = steps.each(checked_per_step(self.norm, "the norm of the Residual"), x)
        y, state = steps.call(self.layer, inner, state)
        if getattr(y, "shape", None) != x.shape:
            raise ValueError(
                f"Residual adds its input of shape {x.shape} to the layer's output, which is "
                f"{getattr(y, 'shape', outline(y))}. End the layer with a Linear of that width."
            )
        return arguments.as_tensor(y + x), state

    def init_hidden(self, batch_size: int, device: Any = None) -> Any:
        return self.layer.init_hidden(batch_size)

    def final(self, state: Any) -> Tensor:
        return self.layer.final(state)


class CausalConv1d(Recurrent):
    """Filter each channel over the latest `width` steps: a depthwise causal convolution.

        y[t] = bias + weight[:, 0] * x[t - width + 1] + ... + weight[:, -1] * x[t]

    It is a recurrence whose state is its output and the `width - 1` latest inputs. So it streams in
    chunks, passes over masked steps, and sees zeros before the start and before a reset.

    Args:
        channels: The number of features, in and out.
        width: The number of steps that each output reads.

    Example:
        ```python
        conv = nnrnn.CausalConv1d(channels=3, width=4)
        y, state = conv(np.ones((2, 5, 3)))
        more, state = conv(np.ones((2, 1, 3)), state)
        ```
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(CausalConvCell(channels, width))

    @property
    def weight(self) -> Parameter:
        """`(channels, width)`, with the oldest step first."""
        return self.cell.weight  # type: ignore[attr-defined,no-any-return]

    @property
    def bias(self) -> Parameter:
        """`(channels,)`."""
        return self.cell.bias  # type: ignore[attr-defined,no-any-return]


class CausalConvCell(Cell):
    """One step of `CausalConv1d`. The state is `y` and the inputs, latest first: `x1`, `x2`, ..."""

    def __init__(self, channels: int, width: int) -> None:
        channels, width = arguments.size("channels", channels), arguments.size("width", width)
        past = {f"x{age}": channels for age in range(1, width)}
        super().__init__(channels, {"y": channels, **past})
        self.weight = Parameter(init.uniform((channels, width), width**-0.5))
        self.bias = Parameter(init.uniform(channels, width**-0.5))

    def expected_shapes(self) -> dict[str, Any]:
        channels = self.input_size
        return {
            "weight": (channels, len(self.state_sizes)),
            "bias": (channels,),
            "state_sizes": dict.fromkeys(self.state_sizes, channels),
        }

    def step(self, x: Array, state: tuple[Array, ...]) -> tuple[Any, Saved]:
        window = (x, *state[1:])
        y: Any = self.bias
        for age, value in enumerate(window):
            y = y + value * self.weight[:, -1 - age]
        return (y, *window[:-1]), Saved()
