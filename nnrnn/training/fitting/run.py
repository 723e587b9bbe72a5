"""How far `fit` has come, and which epoch was its best."""

import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ...checkpoint.snapshot import Snapshot
from ...checkpoint.state import contents_of, held_by, is_left_alone
from ...nn import Module
from ...seeding import generator, seeded
from ..optim.optimizer import Optimizer
from ..resume import RunFile, listed
from .calling import Criterion
from .evaluation import evaluate
from .sources import Place, Stored, Stream


@dataclass
class History:
    """What `fit` measured. Each list is empty, or has one entry for each finished epoch.

    An entry is NaN if its epoch was not measured, as when a resumed run adds validation data.

    Args:
        loss: The mean training loss.
        validation_loss: The mean loss on the validation data, if there is any.
        metric: The metric on the validation data, if there is one.
        stopped: Why the run ended early: `"patience"`, `"callback"`, `"interrupt"`, or None.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    metric: list[float] = field(default_factory=list)
    stopped: str | None = None

    def curves(self) -> dict[str, list[float]]:
        """The lists that have entries, by name."""
        return {name: v for name, v in vars(self).items() if isinstance(v, list) and v}


class Run:
    """The progress of one run, which can be saved and resumed."""

    _SAVED = ("total", "count", "lowest", "waited", "best_random")

    def __init__(self, model: Module, optimizer: Optimizer, keep_best: bool) -> None:
        self.model, self.optimizer, self.keep_best = model, optimizer, keep_best
        self.history, self.place = History(), Place()
        self.total, self.count = 0.0, 0  # the sum of this epoch's losses, and their number
        self.best: Snapshot | None = None  # the model at its lowest validation loss
        self.best_random: Any = None  # the generator's state when that loss was measured
        self.lowest, self.waited = math.inf, 0  # that loss, and the epochs since
        self.file: RunFile | None = None

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history.loss)

    def use_checkpoint(self, path: Any, source: Stored | Stream, own_optimizer: bool) -> None:
        """Save to `path` from now on, and resume from it if it exists."""
        self.file = RunFile(path, self.model, self.optimizer, own_optimizer, source.checksum())
        saved, self.best = self.file.resume(lambda saved: source.contains(_place_in(saved)))
        if saved is not None:
            vars(self).update({name: saved.get(name) for name in self._SAVED})
            self.history, self.place = History(**saved["history"]), _place_in(saved)

    def warn_of_other_objects(self) -> None:
        """Name the objects whose state neither `patience` nor a checkpoint puts back."""
        held = contents_of(self.model) if self.keep_best or self.file else {}
        if self.file:
            held |= held_by(self.optimizer.state_dict()["settings"], "optimizer")
        if names := listed(name for name, value in held.items() if is_left_alone(value)):
            warnings.warn(
                f"fit neither saves nor puts back what is inside {names}. If training changes "
                "such an object, make it a Module, or give it state_dict() and load_state_dict(), "
                "for numbers, strings and arrays.",
                RuntimeWarning,
                stacklevel=3,
            )

    def training(self) -> AbstractContextManager[None]:
        """The `with` block for an epoch, in which the checkpoint learns what training changes."""
        return self.file.training() if self.file else nullcontext()

    def check_best(self, validation: Stored | Stream | None, loss: Criterion) -> None:
        """Forget a resumed run's best epoch, unless its validation loss measures the same again.

        If the loss function or the validation data has changed, old and new losses do not compare.
        """
        if self.best is not None and self.keep_best and validation is not None:
            with seeded(0) as spare, self.best.held():
                spare.bit_generator.state = self.best_random or spare.bit_generator.state
                if math.isclose(evaluate(validation, loss)[0], self.lowest, rel_tol=1e-4):
                    return
        self.best, self.lowest, self.waited = None, math.inf, 0

    def end_epoch(
        self, validation: Stored | Stream | None, loss: Criterion, metric: Criterion | None
    ) -> None:
        """Measure the validation data, add to the history, and make ready for the next epoch."""
        value = score = None
        if validation is not None:
            random = generator().bit_generator.state
            value, score = evaluate(validation, loss, metric)
            if self.keep_best and value < self.lowest:
                self.best, self.best_random = Snapshot(self.model), random
                self.lowest, self.waited = value, 0
            elif self.keep_best:
                self.waited += 1
        for curve, entry in (self.history.validation_loss, value), (self.history.metric, score):
            if curve or entry is not None:
                curve += [math.nan] * (self.epoch - len(curve))
                curve.append(math.nan if entry is None else entry)
        self.history.loss.append(self.total / max(self.count, 1))
        self.place.order, self.place.position, self.total, self.count = None, 0, 0.0, 0

    def save(self) -> None:
        """Write the checkpoint, if there is one."""
        if self.file:
            progress = {name: getattr(self, name) for name in self._SAVED} | vars(self.place)
            self.file.save(self.epoch, progress | {"history": self.history.curves()}, self.best)


def _place_in(saved: dict[str, Any]) -> Place:
    return Place(saved["position"], saved["order"], list(saved.get("checksums", ())))
