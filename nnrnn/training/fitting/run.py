"""How far `fit` has come, and how that is saved and resumed."""

import copy
import math
import os
import tempfile
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...checkpoint import CheckpointError
from ...checkpoint.archive import identity
from ...checkpoint.store import restore, save_over
from ...nn import Module
from ...seeding import generator, seeded
from .. import resume as settings, snapshots
from ..optim.optimizer import Optimizer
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


#: Defaults for the entries that files of format version 1 lack.
_SINCE_VERSION_2: Any = {"checksums": [], "fixed": {}, "omitted": {}, "best_random": None}


class Run:
    """The progress of one run, which can be saved and resumed."""

    _SAVED = ("total", "count", "lowest", "waited", "best_random")

    def __init__(self, model: Module, optimizer: Optimizer, keep_best: bool) -> None:
        self.model, self.optimizer, self.keep_best = model, optimizer, keep_best
        self.history, self.place = History(), Place()
        self.total, self.count = 0.0, 0  # the sum of this epoch's losses, and their number
        self.best: dict[str, Any] | None = None  # the model at its lowest validation loss
        self.best_random: Any = None  # the generator's state when that loss was measured
        self.lowest, self.waited = math.inf, 0  # that loss, and the epochs since
        self.path: Any = None
        if keep_best:
            snapshots.take(model)  # refuse now what cannot be restored, not after an epoch of work

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history.loss)

    def use_checkpoint(self, path: Any, source: Stored | Stream, own_optimizer: bool) -> None:
        """Save to `path` from now on, and resume from it if it exists.

        The optimiser's settings can override the file's only with `own_optimizer`. A caller who
        leaves the optimiser to `fit` has not asked for any.
        """
        model, optimizer = self.model, self.optimizer
        adjustable = partial(settings.adjustable, model, optimizer if own_optimizer else None)
        asked = {name: settings.value_at(*place) for name, place in adjustable().items()}
        # What this call of `fit` was given. The file records it, to compare with the next call.
        self.given: dict[str, Any] = {"checksum": source.checksum(), "asked": asked}
        self.given["fixed"] = settings.fixed(model, snapshots.omitted_by_save(model, optimizer))
        self.path, self.last_seen = path, identity(path)
        if self.last_seen is None:
            try:  # fail now, not after an epoch of work
                tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None
            return
        extra = restore(path, model, optimizer, True, partial(self._check, source)).extra
        saved = _SINCE_VERSION_2 | extra["fit"]
        vars(self).update({name: saved[name] for name in self._SAVED})
        self.history, self.place = History(**saved["history"]), _place_in(saved)
        snapshots.put(saved["omitted"], model, optimizer)
        if saved["latest"] is not None:  # then the file's model is that of the best epoch
            self.best = snapshots.take(model)
            snapshots.put(saved["latest"], model, optimizer)
        self._take_changed_rates(adjustable(), asked, saved["asked"])
        self.given["asked"] = saved["asked"] | asked
        self.given["fixed"] |= saved["fixed"]

    def _take_changed_rates(self, places: dict[str, Any], asked: Any, asked_before: Any) -> None:
        """Set each rate and flag that the caller now asks for differently."""
        best = self.best or {}
        for name, (owner, key) in places.items():
            before = asked_before.get(name, settings.value_at(owner, key))
            if name not in asked or asked[name] == before:
                continue
            if name not in asked_before and owner is self.optimizer and type(before) is int:
                continue  # an old file does not say what was asked for, and this may be a counter
            if isinstance(owner, Module) and name in best:
                if best[name] == asked[name]:
                    continue  # not a request: an earlier `fit` left the model at its best epoch
                best[name] = asked[name]
            settings.set_at(owner, key, asked[name])

    def _check(self, source: Stored | Stream, model: Module, extra: Any) -> None:
        """Refuse a file, which holds `model` and `extra`, unless it is from this same run."""
        way_out = "To start a new run, give another path or delete the file"
        if not isinstance(extra, dict) or "fit" not in extra:
            raise CheckpointError(f"fit did not write it, so there is no run to resume. {way_out}")
        saved = _SINCE_VERSION_2 | extra["fit"]
        if saved["checksum"] != self.given["checksum"]:
            raise CheckpointError(f"it is from a run on other training data. {way_out}")
        if not source.contains(_place_in(saved)):
            raise CheckpointError(f"its place in the epoch does not fit the data. {way_out}")
        if problem := snapshots.why_not_restorable(saved["omitted"], self.model, self.optimizer):
            raise CheckpointError(f"{problem}. {way_out}")
        in_file = settings.fixed(model, saved["omitted"])
        if found := settings.conflicts(self.model, self.given["fixed"], in_file, saved["fixed"]):
            raise CheckpointError(
                "it does not fit, as these settings have changed:\n  "
                + "".join(f"{line}\n  " for line in found[:20])
                + f"To resume, build the model with the file's settings. {way_out}"
            )

    def check_best(self, validation: Stored | Stream | None, loss: Criterion) -> None:
        """Forget a resumed run's best epoch, unless its validation loss measures the same again.

        If the loss function or the validation data has changed, old and new losses do not compare.
        """
        if self.best is not None and self.keep_best and validation is not None:
            with seeded(0) as spare, snapshots.holding(copy.deepcopy(self.best), self.model):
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
                self.best, self.best_random = snapshots.take(self.model), random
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
        """Write the checkpoint, if there is a path.

        With patience, the file's model is that of the best epoch, so that `load` gives what `fit`
        would leave. The state to resume from is then kept beside it, as `latest`.
        """
        if self.path is None:
            return
        model, optimizer = self.model, self.optimizer
        saved = {name: getattr(self, name) for name in self._SAVED} | vars(self.place) | self.given
        saved["history"] = self.history.curves()
        saved["latest"] = None if self.best is None else snapshots.take(model)
        with snapshots.holding(self.best or {}, model):
            saved["omitted"] = snapshots.omitted_by_save(model, optimizer)
            contents = model, optimizer, self.epoch, {"fit": saved}
            self.last_seen = save_over(self.path, self.last_seen, *contents)


def _place_in(saved: dict[str, Any]) -> Place:
    return Place(saved["position"], saved["order"], list(saved["checksums"]))
