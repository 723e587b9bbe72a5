"""`record`: every value and gradient that a recurrent layer computes, at every step."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd import Array, Tensor, data_of
from ..autograd.gradients import conjugated, or_zeros
from ..autograd.modes import grad_mode
from ..autograd.tensor import wrap
from ..autograd.transforms.guard import settled
from ..autograd.transforms.higher_order import gradients
from ..autograd.trees import walk
from ..loop.run import on_numpy
from ..loop.step import Arrays, Engine, Flags, Loop, gradients_of, projected, rule_of
from ..loop.wrappers import take
from ..nn import Module
from .cell_step import CellStep, take_step
from .compose import Reverse
from .layer import reversals
from .recurrent import Recurrent, watcher


@dataclass
class _StepRecord:
    """One step's inputs and values, and the gradients that the backward pass gave to it."""

    inputs: tuple[Arrays, Arrays, Arrays]  # x, the old state and the context
    values: dict[str, Array]
    backward: Any
    dvalues: Arrays = ()


class _Recorder:
    """Wraps the rule of a cell's loop, and keeps a record of every call."""

    def __init__(self, step: CellStep, loop: Loop) -> None:
        self.step, self.loop, self.cell = step, loop, step.bind(loop.inputs.weights)
        self.records: list[_StepRecord] = []
        self._rule = rule_of(loop)
        self._per_row: list[str] = []  # the saved arrays that have a row for each sequence

    def _saved(self, x: Arrays, state: Arrays, context: Arrays) -> dict[str, Array]:
        saved = take_step(self.cell, x[0], state, self.step.keywords(x, context))[1]
        return _rows_in(saved, len(x[0]))

    def rule(self, x: Arrays, state: Arrays, context: Arrays) -> tuple[Arrays, Any]:
        values, step_backward = self._rule(x, state, context)
        if not self.records:
            # A saved vector of weights can be as long as the batch by chance. An array with a row
            # for each sequence is one that also grows when the batch is doubled.
            rows = np.arange(len(x[0])).repeat(2)
            self._per_row = list(self._saved(*(take(part, rows) for part in (x, state, context))))
        shown = {k: v for k, v in self._saved(x, state, context).items() if k in self._per_row}
        shown |= zip(self.step.parts, values, strict=False)
        self.records.append(entry := _StepRecord((x, state, context), shown, step_backward))

        def backward(dvalues: Arrays) -> Any:
            entry.dvalues = tuple(map(settled, dvalues))
            return step_backward(dvalues)

        return values, backward


def _rows_in(saved: Any, count: int) -> dict[str, Array]:
    """The arrays of `count` rows in `saved`, as `(count, width)`."""
    return {
        name: value.reshape(count, math.prod(value.shape[1:]))
        for name, member in getattr(saved, "__dict__", {}).items()
        if isinstance(value := data_of(member), np.ndarray) and value.shape[:1] == (count,)
    }


class _HelpfulDict(dict[str, Any]):
    """A dict whose `KeyError` lists the keys that it does have."""

    def __init__(self, what: str, entries: Any = ()) -> None:
        super().__init__(entries)
        self.what = what

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"{name!r} is not among {self.what}, which are {list(self)}")


class Trace(Mapping[str, np.ndarray]):
    """One call of one recurrent layer. `trace["f"]` is a state or a saved value at every step.

    Arrays are `(batch, time, ...)`, in the data's order, and zero at masked steps.

    Attributes:
        mask: `(batch, time)`, true at the steps that were taken.
        reverse: Whether the layer read the data from the last step to the first.
    """

    def __init__(self, recorder: _Recorder, reverse: bool) -> None:
        x, mask = recorder.loop.inputs.x[0], recorder.loop.flags.mask
        self._recorder, self._x, self.reverse = recorder, x, reverse
        self._taken = np.ones(x.shape[:2], bool) if mask is None else mask
        self._times = [t for t in range(x.shape[1]) if mask is None or mask[:, t].any()]
        self.mask = self._taken[:, ::-1] if reverse else self._taken
        values = self._assemble([entry.values for entry in recorder.records])
        self._values: dict[str, np.ndarray] = _HelpfulDict("the states and saved values", values)
        self._grad: tuple[Any, dict[str, np.ndarray]] = (None, {})

    def _assemble(self, steps: list[dict[str, Array]]) -> dict[str, np.ndarray]:
        """Join each name's values at the steps into one `(batch, time, ...)` array."""
        shape = self._taken.shape
        parts = zip(self._recorder.step.parts, self._recorder.loop.results, strict=False)
        arrays = {name: np.zeros((*shape, *part.shape), part.dtype) for name, part in parts}
        for name in steps[0] if steps else ():
            if all(name in values for values in steps):
                dtype = self._x.dtype
                if np.iscomplexobj(steps[0][name]):
                    dtype = np.promote_types(dtype, np.complex64)
                arrays[name] = np.zeros((*shape, *steps[0][name].shape[1:]), dtype)
                for t, values in zip(self._times, steps, strict=True):
                    arrays[name][self._taken[:, t], t] = values[name]
        return {name: array[:, ::-1] if self.reverse else array for name, array in arrays.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Trace({self._recorder.loop.step.name}, {self.mask.shape}, {list(self)})"

    def _records_after_backward(self) -> list[_StepRecord]:
        if not all(entry.dvalues for entry in self._recorder.records):
            raise RuntimeError(
                "no gradient has reached this layer's latest call: call backward() on a loss, and "
                "keep predict and validation outside the `with record` block"
            )
        return self._recorder.records

    @property
    def grad(self) -> dict[str, np.ndarray]:
        """The total derivative of the loss with respect to each state, from the latest backward.

        It counts every path: for an LSTM, `grad["c"][:, t]` includes the one through `h` at the
        same step, as well as the one through the next step.
        """
        records = self._records_after_backward()
        stamp = records[0].dvalues if records else ()  # a new object after each backward pass
        if self._grad[0] is not stamp:
            totals = self._assemble(list(map(self._totals, records)))
            self._grad = stamp, _HelpfulDict("the state's parts", totals)
        return self._grad[1]

    def _totals(self, entry: _StepRecord) -> dict[str, Array]:
        """The total gradient of each part of a step's new state.

        The loop's gradients leave out the paths within the step, such as that from an LSTM's `c`
        to its `h`. Running the step again on the tape adds them.
        """
        step, (x, state, context) = self._recorder.step, entry.inputs
        with grad_mode(True):
            x = (wrap(x[0], requires_grad=True), *x[1:])
            state = tuple(wrap(part, requires_grad=True) for part in state)
            values: Any = self._recorder.loop.step.rule(self._recorder.cell, x, state, context)[0]
        # A step may return a part of its old state unchanged, as a delay line does. That part gets
        # a tensor of its own, so that this step's uses of the old state are not counted for it.
        values = [v if isinstance(v, Tensor) and v.node else wrap(data_of(v), True) for v in values]
        totals = gradients(list(zip(values, entry.dvalues, strict=True)), values, record=False)
        return dict(zip(step.parts, map(conjugated, totals), strict=False))

    def grad_norm(self, name: str | None = None) -> np.ndarray:
        """The Euclidean norm of a state's gradient, `(batch, time)`. Tiny ones do not underflow.

        Args:
            name: The part of the state. By default, the first.
        """
        grad = abs(self.grad[name or next(iter(self.grad))]).astype(float)
        rows = grad.reshape(*grad.shape[:2], math.prod(grad.shape[2:]))
        norms: np.ndarray = np.hypot.reduce(rows, axis=-1, initial=0)
        return norms

    def shares(self, parameter: str) -> np.ndarray:
        """Each step's share of a parameter's gradient, as `(time, *shape)`. They sum to `.grad`.

        Args:
            parameter: Its dotted name within the cell.
        """
        loop, names = self._recorder.loop, list(self._recorder.step.weights)
        trained = [n for i, n in enumerate(names) if loop.wanted and loop.wanted.weights[i]]
        if parameter not in trained:
            raise KeyError(f"{parameter!r} is not among the trained parameters {trained}")
        weight = loop.inputs.weights[number := names.index(parameter)]
        shares = np.zeros((self.mask.shape[1], *weight.shape), weight.dtype)
        for t, entry in zip(self._times, self._records_after_backward(), strict=True):
            now = loop.inputs._replace(x=take(loop.inputs.x, (self._taken[:, t], t)), start=())
            _, project_backward = projected(loop._replace(inputs=now, flags=Flags(0, 1)))
            grads = project_backward(gradients_of(now, *entry.backward(entry.dvalues)))
            shares[t] = conjugated(or_zeros(grads.weights[number], weight))
        return shares[::-1] if self.reverse else shares


@contextmanager
def record(model: Module) -> Iterator[dict[str, Trace]]:
    """Watch every recurrent layer of `model` inside a `with` block.

    It yields a dict from each layer's name, as in `named_modules`, to the `Trace` of its latest
    call. Compiled layers run on the NumPy engine meanwhile.

    Args:
        model: A layer, or any module that holds some.

    Example:
        ```python
        layer = nnrnn.Recurrent(nnrnn.LSTMCell(3, 8))
        with nnrnn.record(layer) as traces:
            layer(np.ones((2, 5, 3)))[0].sum().backward()
        print(traces[""]["f"].shape, traces[""].grad_norm("c").shape)
        ```
    """
    modules = {"": model} | {name: m for name, m in walk(model) if isinstance(m, Module)}
    # For each recurrent layer's id: its names, each with the Reverse layers that enclose it there.
    places: dict[int, list[tuple[str, list[Module]]]] = {}
    for name, module in modules.items():
        if isinstance(module, Recurrent):
            above = [m for n, m in modules.items() if not n or name.startswith(f"{n}.")]
            places.setdefault(id(module), []).append(
                (name, [m for m in above if isinstance(m, Reverse)])
            )
    if not places:
        raise ValueError(
            f"{type(model).__name__} has no recurrent layer to record. Wrap a cell in Recurrent."
        )
    traces: dict[str, Trace] = _HelpfulDict("the layers that have run")
    calls: Counter[tuple[str, ...]] = Counter()
    outer = watcher.get()

    def watch(layer: Recurrent, step: CellStep) -> Engine | None:
        if id(layer) not in places:
            return outer(layer, step) if outer else None
        # A layer that is used in several places has several names. The Reverse layers around this
        # call narrow them down, and successive calls take the remaining ones in turn.
        around = reversals.get()
        known = [part for part in around if part in modules.values()]
        found = places[id(layer)]
        names = tuple([n for n, above in found if above == known] or [n for n, _ in found])
        name = names[calls[names] % len(names)]
        calls[names] += 1

        def run(loop: Loop) -> Any:
            recorder = _Recorder(step, loop)
            outcome = on_numpy(loop, recorder.rule)
            traces[name] = Trace(recorder, reverse=len(around) % 2 == 1)
            return outcome

        return run

    token = watcher.set(watch)
    try:
        yield traces
    finally:
        watcher.reset(token)
