"""`save`, `load` and `load_checkpoint`."""

import os
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import arguments
from ..nn import Module
from ..seeding import generator
from . import archive
from .archive import CheckpointError
from .description import Reader, Writer, in_library
from .load_into import LoadInto
from .state import is_plain
from .validate import check_ties, size_errors

PathLike: TypeAlias = str | os.PathLike[str]

#: The optimisers that a file may name. `nnrnn.training.optim` fills it.
OPTIMIZERS: dict[str, Any] = {}


class Checkpoint(NamedTuple):
    """What `save` was given. A part that was left out is None.

    Attributes:
        model: The model.
        optimizer: Its optimiser.
        epoch: The number of finished epochs.
        extra: Your own data.
    """

    model: Any
    optimizer: Any
    epoch: int | None
    extra: Any


def save(
    model: Module,
    path: PathLike,
    *,
    optimizer: Any = None,
    epoch: int | None = None,
    extra: Any = None,
) -> None:
    """Write `model` and the random state to one `.npz` file.

    If saving fails, an earlier file at `path` is left whole.

    Args:
        model: Any module.
        path: The file's name. No suffix is added.
        optimizer: An optimiser to save with it.
        epoch: The number of finished epochs.
        extra: Data of your own: numbers, strings and arrays, in lists, tuples and dicts.

    Example:
        ```python
        nnrnn.save(nnrnn.GRU(2, 4), "model.npz", extra={"words": ["a", "the"]})
        words = nnrnn.load_checkpoint("model.npz").extra["words"]
        ```
    """
    save_over(path, archive.ANY_FILE, model, optimizer, epoch, extra)


def save_over(
    path: PathLike, expected: Any, model: Module, optimizer: Any, epoch: int | None, extra: Any
) -> Any:
    """`save`, unless a file at `path` lacks the `expected` identity. Returns the new identity."""
    if not isinstance(model, Module):
        raise TypeError(f"save(model, path) needs a Module first, but got {type(model).__name__}")
    writer = Writer()
    description = {
        "model": writer.write(model, "model"),
        "optimizer": None if optimizer is None else writer.write(_state_of(optimizer), "optimizer"),
        "epoch": None if epoch is None else arguments.size("epoch", epoch, least=0),
        "random": generator().bit_generator.state,
    }
    writer.unsaved.clear()  # on loading, the user's own model and optimiser supply what is missing
    description["extra"] = writer.write(extra, "extra")
    if writer.unsaved:
        raise TypeError(
            f"cannot save {writer.unsaved[0]}: extra takes numbers, strings and arrays, "
            "in lists, tuples and dicts"
        )
    return archive.write(Path(path), description, writer.arrays, expected)


def _state_of(optimizer: Any) -> dict[str, Any]:
    kind = type(optimizer)
    header = {"class": kind.__name__, "library": in_library(kind)}
    return {**header, "parameters": optimizer.parameters, **optimizer.state_dict()}


def load(path: PathLike, model: Module | None = None) -> Any:
    """The model that was saved to `path`. Nothing that the file names is imported or run.

    Args:
        path: A file written by `save` or `fit`.
        model: An instance, built as the saved one was, to load into. It is needed if the model has
            classes or functions of your own. It takes the saved settings as well as the weights.

    Raises:
        CheckpointError: If the file is damaged, or does not fit `model`. Nothing is changed.

    Example:
        ```python
        nnrnn.save(nnrnn.GRU(2, 8), "gru.npz")
        y, state = nnrnn.load("gru.npz")(np.ones((1, 5, 2)))
        ```
    """
    return restore(path, model, None, random=False).model


def load_checkpoint(
    path: PathLike, model: Module | None = None, optimizer: Any = None
) -> Checkpoint:
    """As `load`, but return all that was saved, and put the random generator back as it was.

    Args:
        path: A file written by `save` or `fit`.
        model: As for `load`.
        optimizer: An optimiser of `model`, to load into. Without it, a library one is rebuilt.
    """
    if model is None and optimizer is not None:
        raise TypeError("an optimizer needs its model too: load_checkpoint(path, model, optimizer)")
    return restore(path, model, optimizer, random=True)


def restore(
    path: PathLike,
    model: Module | None,
    optimizer: Any,
    random: bool,
    check: Callable[[Module, Any, Any], None] = lambda model, state, extra: None,
) -> Checkpoint:
    """Load a file, into `model` and `optimizer` where they are given.

    With `random`, also restore the random generator, and rebuild the optimiser if none is given.
    `check` sees the saved model, optimiser state and extra data first, and may refuse them.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(model, Module | None):
        raise TypeError(
            f"expected a path and then a Module, but got {type(path).__name__} "
            f"and {type(model).__name__}"
        )
    with open(path, "rb") as file:
        try:
            description, arrays = archive.read(file)
            saved, state, extra = _contents(description, Reader(arrays), model)
            check(saved, state, extra)
            np.random.PCG64().state = description["random"]  # a trial, on a spare generator
            loader = LoadInto()
            model = saved if model is None else loader.match(saved, model, "model")
            if optimizer is not None or (random and state is not None):
                optimizer = _matching_optimizer(state, optimizer, loader)
            if loader.problems:
                raise CheckpointError("it does not fit:\n  " + "\n  ".join(loader.problems))
            if optimizer is not None:
                try:
                    optimizer.load_state_dict(state)
                except ValueError as error:
                    raise CheckpointError(str(error)) from None
            checkpoint = Checkpoint(model, optimizer, description["epoch"], extra)
        except CheckpointError as error:
            raise CheckpointError(f"cannot load {path}: {error}") from None
        except Exception as error:  # zipfile, json and NumPy each have many ways to refuse
            cause = f"{type(error).__name__}: {error}"
            raise CheckpointError(
                f"cannot load {path}: it is truncated or damaged ({cause:.200})"
            ) from error
    loader.apply()
    if random:
        generator().bit_generator.state = description["random"]
    return checkpoint


def _contents(description: dict[str, Any], reader: Reader, instance: Module | None) -> list[Any]:
    """The saved model, optimiser state and extra data, if they are sound."""
    model = reader.read(description["model"])
    if not isinstance(model, Module):
        raise CheckpointError("it holds no model")
    if instance is None and reader.foreign:
        names = ", ".join(sorted(set(reader.foreign)))
        raise CheckpointError(
            f"its model has parts that are not nnrnn's ({names}). "
            "Build the model, and pass it: load(path, model)"
        )
    contents = [model, reader.read(description["optimizer"]), reader.read(description["extra"])]
    archive.verify(description)
    check_ties(contents)
    # A user may have replaced a weight by one of another shape. The instance then has it too.
    own = [] if instance is None else [module for _, module in instance.named_modules()]
    if found := size_errors(reader.modules) - size_errors(own):
        raise CheckpointError(
            f"its sizes and arrays disagree: {'; '.join(sorted(found)[:5])}. If you built the "
            "model that way, build it again and pass it: load(path, model)"
        )
    return contents


def _matching_optimizer(state: Any, optimizer: Any, loader: LoadInto) -> Any:
    """The optimiser to load `state` into: the user's, or a new one. `state` is adapted to it."""
    if state is None:
        raise CheckpointError("it holds no optimiser")
    name = state["class"]
    if optimizer is None:
        if not state["library"] or name not in OPTIMIZERS:
            raise CheckpointError(f"its optimiser, {name}, is not nnrnn's. Build one, and pass it")
        parameters = map(loader.counterpart, state["parameters"])
        sizes = [group["params"] for group in state.get("groups", [{"params": None}])]
        optimizer = OPTIMIZERS[name]([{"params": list(islice(parameters, n))} for n in sizes], lr=0)
        state["settings"] = {k: v for k, v in state["settings"].items() if is_plain(v)}
        return optimizer
    if type(optimizer).__name__ != name:
        raise CheckpointError(f"its optimiser is {name}, but yours is {type(optimizer).__name__}")
    loader.match(state["parameters"], optimizer.parameters, "optimizer.parameters")
    # A setting may refer to parameters. It must keep the model's own, and not the file's copies.
    own = optimizer.state_dict()
    state["settings"] = {
        key: loader.match(value, own["settings"][key], f"optimizer.{key}")
        if key in own["settings"]
        else value
        for key, value in state["settings"].items()
        if key in own["settings"] or is_plain(value)
    }
    for group, own_group in zip(state.get("groups", ()), own.get("groups", ()), strict=False):
        for key in group.keys() & own_group.keys():
            group[key] = loader.match(group[key], own_group[key], f"optimizer.groups.{key}")
    return optimizer
