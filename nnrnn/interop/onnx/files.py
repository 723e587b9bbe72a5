"""Reading an ONNX file, with the weights that it keeps in other files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..layout import require


def read_model(source: Any) -> Any:
    """The `onnx.ModelProto` of a file, with all its weights, and its local functions inlined."""
    onnx = require("onnx")
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
    from onnx.inliner import inline_local_functions

    if isinstance(source, onnx.ModelProto):
        model = source
        if any(_external_tensors(model)):
            raise ValueError("from_onnx needs the model's external data. Pass the file's path.")
    else:
        linked = isinstance(source, str | os.PathLike) and os.path.islink(source)
        try:
            model = onnx.load(source, "protobuf", load_external_data=not linked)
            if linked:
                _load_linked_data(model, Path(source))
        except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
            raise ValueError(f"from_onnx cannot read {source}: {error}") from error
    return inline_local_functions(model) if model.functions else model


def _load_linked_data(model: Any, path: Path) -> None:
    """Load the weights of a model that is a symbolic link, as in the cache of a model hub.

    There, the model and its data are links into one folder. A link is followed only into the
    folder that the model really is in, so a file cannot make us read from anywhere else.
    """
    real_folder = path.resolve().parent
    for tensor in _external_tensors(model):
        folder = path.parent
        for entry in tensor.external_data:
            name = Path(entry.value)
            if entry.key == "location" and not name.anchor and ".." not in name.parts:
                target = Path(os.path.realpath(path.parent / name))
                if target.parent == real_folder:
                    folder, entry.value = real_folder, target.name
        require("onnx").external_data_helper.load_external_data_for_tensor(tensor, str(folder))


def _external_tensors(message: Any) -> Iterator[Any]:
    """Each tensor, at any depth of `message`, whose values are in another file."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for member in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(member)
