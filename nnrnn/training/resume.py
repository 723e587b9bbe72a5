"""The checkpoint of a run of `fit`, and whose values hold when that run is resumed.

What the model and the optimiser change in themselves as they train comes from the file, as the
weights do. Any other value is a setting. Where a callback has changed one, the file also holds what
the earlier call of `fit` asked for. If the caller asks for the same as before, the saved value
holds. Otherwise:

- an adjustable setting, such as a learning rate, a dropout rate or a frozen flag, is changed;
- any other, such as a readout, would make this a run of another model, and is refused.
"""

import copy
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from ..checkpoint import CheckpointError
from ..checkpoint.archive import identity
from ..checkpoint.description import Unsaved, attributes_of, function_name, in_library
from ..checkpoint.snapshot import Snapshot, equal
from ..checkpoint.state import held_by, is_helper, is_plain, is_structure
from ..checkpoint.store import restore, save_over
from ..nn import Module
from .optim.optimizer import Optimizer

_START_ANEW = "To start a new run, give another path or delete the file"


class RunFile:
    """The file that one call of `fit` resumes from and saves to.

    Args:
        path: The file's name.
        model: The model that is trained.
        optimizer: Its optimiser.
        own_optimizer: Whether the caller gave that optimiser. If not, they asked for no settings.
        checksum: That of the training data.

    Attributes:
        asked: The values that the caller's model and optimiser came with, by name.
        trained: The names of those that training has changed.
        omitted: What an older file holds from inside objects that are not the model's. It is
            never put back, and is written again so that it is not lost.
    """

    def __init__(
        self, path: Any, model: Module, optimizer: Optimizer, own_optimizer: bool, checksum: Any
    ) -> None:
        self.path, self.model, self.optimizer, self.checksum = path, model, optimizer, checksum
        self._places = partial(_adjustable, model, optimizer if own_optimizer else None)
        rates = {name: _value_at(*place) for name, place in self._places().items()}
        self.asked = _values(model, optimizer.state_dict() if own_optimizer else None) | rates
        self.trained: set[str] = set()
        self.omitted: dict[str, Any] = {}
        self._last_seen = identity(path)

    def resume(self, fits_data: Callable[[Any], bool]) -> tuple[Any, Snapshot | None]:
        """Load the file. Returns the run's progress and its best epoch, or None for each it lacks.

        `fits_data` tells whether that progress lies inside an epoch of the training data.
        """
        if self._last_seen is None:
            try:  # fail now, not after an epoch of work
                tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(self.path))).close()
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(self.path)) from None
            return None, None
        check = partial(self._check, fits_data)
        saved = restore(self.path, self.model, self.optimizer, True, check).extra["fit"]
        best, self.omitted = None, saved.get("omitted", {})
        if saved["latest"] is not None:  # then the file's model is that of the best epoch
            best, latest = Snapshot(self.model), Snapshot(self.model)
            latest.values |= saved["latest"]
            self.omitted |= {name: latest.values[name] for name in latest.restore()}
        if self.omitted:
            warnings.warn(
                f"resuming {self.path} did not put back {listed(self.omitted)}. Those values "
                'stay in the file, and load_checkpoint returns them in extra["fit"]["omitted"].',
                RuntimeWarning,
                stacklevel=4,
            )
        self._take_changed_rates(saved["asked"], best.values if best else {})
        return saved, best

    def _check(self, fits_data: Any, model: Module, optimizer_state: Any, extra: Any) -> None:
        """Refuse a file with these contents, unless it is from this same run."""
        if not isinstance(extra, dict) or "fit" not in extra:
            raise CheckpointError(
                f"fit did not write it, so it has no run to resume. {_START_ANEW}"
            )
        saved = extra["fit"]
        if saved["checksum"] != self.checksum:
            raise CheckpointError(f"it is from a run on other training data. {_START_ANEW}")
        if not fits_data(saved):
            raise CheckpointError(f"its place in the epoch does not fit the data. {_START_ANEW}")
        in_file = _values(model, optimizer_state)
        if "trained" not in saved:
            saved["trained"] = _trained_in_older(saved, model, optimizer_state)
        self.trained = set(saved["trained"])
        versions = in_file, saved["asked"], saved["latest"] or {}
        settings = (in_file.keys() & self.asked.keys()) - self.trained - self._places().keys()
        changed = [
            f"{name.lstrip('.')}: the file has {in_file[name]!r:.60}, "
            f"but yours has {self.asked[name]!r:.60}\n  "
            for name in sorted(settings)
            if not any(name in one and equal(one[name], self.asked[name]) for one in versions)
        ]
        if changed:
            raise CheckpointError(
                f"it does not fit, as these settings have changed:\n  {''.join(changed[:20])}"
                "To resume, build the model as before. For a value that it draws at random, seed "
                f"that, or take the file's with nnrnn.load(path, model). {_START_ANEW}"
            )

    def _take_changed_rates(self, asked_before: dict[str, Any], best: dict[str, Any]) -> None:
        """Set each adjustable setting that the caller now asks for differently."""
        asked, self.asked = self.asked, self.asked | asked_before
        for name, (owner, key) in self._places().items():
            value, now = asked.get(name), _value_at(owner, key)
            is_counter = name in self.trained and (name not in asked_before or equal(value, now))
            if name not in asked or is_counter or equal(value, asked_before.get(name, now)):
                continue
            if isinstance(owner, Module) and name in best:
                if best[name] == value:
                    continue  # not a request: an earlier `fit` left the model at its best epoch
                best[name] = value
            self.asked[name] = value
            if not isinstance(owner, dict):
                setattr(owner, key, value)
            elif value is None:
                owner.pop(key, None)
            else:
                owner[key] = value

    @contextmanager
    def training(self) -> Iterator[None]:
        """Note which values change in a `with` block, as those are not settings."""
        before = _values(self.model, self.optimizer.state_dict())
        yield
        after = _values(self.model, self.optimizer.state_dict())
        self.trained |= {k for k in after if k not in before or not equal(before[k], after[k])}

    def save(self, epoch: int, progress: dict[str, Any], best: Snapshot | None) -> None:
        """Write the file.

        With patience, the file's model is that of the best epoch, so that `load` gives what `fit`
        would leave. The state to resume from is then kept beside it, as `latest`.
        """
        now = _values(self.model, self.optimizer.state_dict())
        saved = progress | {
            "checksum": self.checksum,
            "asked": {k: v for k, v in self.asked.items() if k not in now or not equal(v, now[k])},
            "trained": sorted(self.trained),
            "omitted": self.omitted,
            "latest": best and Snapshot(self.model).values,
        }
        with best.held() if best else nullcontext():
            contents = self.model, self.optimizer, epoch, {"fit": saved}
            self._last_seen = save_over(self.path, self._last_seen, *contents)


def listed(names: Any) -> str:
    """Dotted names, as a message shows them."""
    return ", ".join(name.lstrip(".") for name in names)


def _values(model: Module, optimizer_state: Any) -> dict[str, Any]:
    """A copy of each value but the weights, by name. It serves for a file's model as well."""
    owners = {name: attributes_of(module) for name, module in model.named_modules()}
    values = {f"{name}.dtype": parameter.dtype.name for name, parameter in model.named_parameters()}
    owners["optimizer"] = optimizer_state["settings"] if optimizer_state else {}
    for owner, attributes in owners.items():
        values |= {k: _comparable(v) for k, v in held_by(attributes, owner) if not is_structure(v)}
    return copy.deepcopy(values)


def _comparable(value: Any) -> Any:
    """As much of `value` as a file holds."""
    if is_plain(value):
        return value
    state = value.state if isinstance(value, Unsaved) else None
    if is_helper(value) or state is not None:
        return value.state_dict() if state is None else state
    is_callable = value.is_callable if isinstance(value, Unsaved) else callable(value)
    return function_name(value) or ("your own function" if is_callable else "an object")


def _trained_in_older(saved: dict[str, Any], model: Module, optimizer_state: Any) -> set[str]:
    """What training may have changed, in a file from before 0.3.0, which does not list that.

    It is the data of the user's classes, but for text, and values that the file shows as unchanged.
    """
    owners = [
        (name, module) for name, module in model.named_modules() if not in_library(type(module))
    ]
    if not optimizer_state["library"]:
        owners.append(("optimizer", optimizer_state["settings"]))
    return {
        name
        for prefix, owner in owners
        for name, value in held_by(owner, prefix)
        if is_plain(value) and not isinstance(value, str) and name not in saved["asked"]
        if saved.get("fixed", {}).get(name) != ascii(value)
    }


def _adjustable(model: Module, optimizer: Optimizer | None) -> dict[str, tuple[Any, str]]:
    """Where each adjustable setting is, by name: an object and attribute, or a group and key."""
    places: dict[str, tuple[Any, str]] = {
        name: (parameter, "requires_grad") for name, parameter in model.named_parameters()
    }
    for name, module in model.named_modules():
        places[f"{name}.training"] = module, "training"
        for key, value in vars(module).items() if in_library(type(module)) else ():
            if isinstance(value, float) or key == "recompute":
                places[f"{name}.{key}"] = module, key
    if optimizer is not None:
        for key, value in optimizer.state_dict()["settings"].items():
            if key == "betas" or (isinstance(value, float | int | str) and key[0] != "_"):
                places[f"optimizer.{key}"] = optimizer, key
                for number, group in enumerate(optimizer.param_groups):
                    places[f"optimizer.group {number}.{key}"] = group, key
    return places


def _value_at(owner: Any, key: str) -> Any:
    """The value at one of the places of `_adjustable`; None if a group has none of its own."""
    return owner.get(key) if isinstance(owner, dict) else getattr(owner, key)
