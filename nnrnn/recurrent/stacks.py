"""`RNN`, `LSTM` and `GRU`: the usual stacks, wired as in PyTorch."""

from collections.abc import Callable
from typing import Any, ClassVar

from .. import arguments
from ..nn import Dropout
from .cell import Cell
from .cells import GRUCell, LSTMCell, RNNCell, VariationalDropout, Zoneout
from .compose import Bidirectional, Stack
from .recurrent import Recurrent
from .state import IndexedState


def check_dropout_between_layers(dropout: float, num_layers: int) -> None:
    """Refuse a `dropout` that would do nothing."""
    if dropout and num_layers == 1:
        raise ValueError(
            f"dropout={dropout} acts between layers, so it would do nothing with num_layers=1. "
            "Leave it out, or drop the outputs with Stack(layer, Dropout(p))."
        )


class CellStack(Stack):
    """Layers of one kind of cell. If bidirectional, each reads both directions of the one below.

    Args:
        input_size: The number of features at each step.
        hidden_size: The width of each cell.
        num_layers: The number of layers.
        dropout: The probability of dropout between layers, of which there must be two or more.
        bidirectional: Give each layer a reverse side. The output is then twice as wide.
        recurrent_dropout: The probability for `VariationalDropout` around each cell.
        zoneout: The probability for `Zoneout` around each cell.
        learn_initial_state: As for `Recurrent`.
        recompute: As for `Recurrent`.
        **cell_options: Passed to each cell, such as `forget_bias`, `chrono` or `bias`.
    """

    cell_class: ClassVar[Callable[..., Cell]]
    state_class = IndexedState

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        dropout: float = 0.0,
        bidirectional: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        learn_initial_state: bool = False,
        recompute: int | None = None,
        **cell_options: Any,
    ) -> None:
        super().__init__()
        self.input_size = width = arguments.size("input_size", input_size)
        self.hidden_size = arguments.size("hidden_size", hidden_size)
        self.num_layers = arguments.size("num_layers", num_layers)
        self.bidirectional = arguments.flag("bidirectional", bidirectional)
        dropout = arguments.probability("dropout", dropout)
        check_dropout_between_layers(dropout, self.num_layers)
        if "batch_first" in cell_options:
            raise TypeError("there is no batch_first: sequences are always (batch, time, features)")

        if "proj_size" in cell_options and self.cell_class is LSTMCell:
            raise TypeError("for proj_size, use Stack(ProjectedLSTMCell(input, hidden, proj_size))")

        def one_direction(width: int) -> Recurrent:
            cell = type(self).cell_class(width, hidden_size, **cell_options)
            if arguments.probability("recurrent_dropout", recurrent_dropout):
                cell = VariationalDropout(cell, recurrent_dropout)
            if arguments.probability("zoneout", zoneout):
                cell = Zoneout(cell, zoneout)
            return Recurrent(cell, learn_initial_state=learn_initial_state, recompute=recompute)

        for depth in range(num_layers):
            if depth and dropout:
                self.add(Dropout(dropout))
            sides = [one_direction(width) for _ in range(1 + self.bidirectional)]
            self.add(Bidirectional(*sides) if bidirectional else sides[0])
            width = sum(side.cell.output_size for side in sides)


class RNN(CellStack):
    """A stack of `RNNCell` layers, wired as in PyTorch's `nn.RNN`.

    Args:
        input_size: The number of features at each step.
        hidden_size: The width of each cell.
        num_layers: The number of layers.
        dropout: The probability of dropout between layers, of which there must be two or more.
        bidirectional: Give each layer a reverse side. The output is then twice as wide.
        recurrent_dropout: The probability for `VariationalDropout` around each cell.
        zoneout: The probability for `Zoneout` around each cell.
        learn_initial_state: Train the state that each sequence starts from.
        recompute: To save memory, keep the state at every so many steps and recompute the rest.
        **cell_options: Passed to each `RNNCell`, such as `nonlinearity`.

    Example:
        ```python
        layer = nnrnn.RNN(2, 8, num_layers=2)
        y, state = layer(np.ones((3, 10, 2)), lengths=[10, 7, 4])
        print(y.shape, state[-1].h.shape)  # (3, 10, 8) (3, 8)
        ```
    """

    cell_class = RNNCell


class LSTM(CellStack):
    """A stack of `LSTMCell` layers, wired as in PyTorch's `nn.LSTM`.

    Args:
        input_size: The number of features at each step.
        hidden_size: The width of each cell.
        num_layers: The number of layers.
        dropout: The probability of dropout between layers, of which there must be two or more.
        bidirectional: Give each layer a reverse side. The output is then twice as wide.
        recurrent_dropout: The probability for `VariationalDropout` around each cell.
        zoneout: The probability for `Zoneout` around each cell.
        learn_initial_state: Train the state that each sequence starts from.
        recompute: To save memory, keep the state at every so many steps and recompute the rest.
        **cell_options: Passed to each `LSTMCell`, such as `forget_bias`.

    Example:
        ```python
        layer = nnrnn.LSTM(2, 8, num_layers=2)
        y, state = layer(np.ones((3, 10, 2)), lengths=[10, 7, 4])
        print(y.shape, state[-1].h.shape)  # (3, 10, 8) (3, 8)
        ```
    """

    cell_class = LSTMCell


class GRU(CellStack):
    """A stack of `GRUCell` layers, wired as in PyTorch's `nn.GRU`.

    Args:
        input_size: The number of features at each step.
        hidden_size: The width of each cell.
        num_layers: The number of layers.
        dropout: The probability of dropout between layers, of which there must be two or more.
        bidirectional: Give each layer a reverse side. The output is then twice as wide.
        recurrent_dropout: The probability for `VariationalDropout` around each cell.
        zoneout: The probability for `Zoneout` around each cell.
        learn_initial_state: Train the state that each sequence starts from.
        recompute: To save memory, keep the state at every so many steps and recompute the rest.
        **cell_options: Passed to each `GRUCell`, such as `reset_after`.

    Example:
        ```python
        layer = nnrnn.GRU(2, 8, num_layers=2)
        y, state = layer(np.ones((3, 10, 2)), lengths=[10, 7, 4])
        print(y.shape, state[-1].h.shape)  # (3, 10, 8) (3, 8)
        ```
    """

    cell_class = GRUCell
