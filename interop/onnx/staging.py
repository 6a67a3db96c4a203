"""Putting a rewritten model where ONNX Runtime can load it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from jitgen.interop.onnx.external_data import ExternalData
from jitgen.interop.onnx.model_file import ModelFile


class StagedModel(NamedTuple):
    path: str | None = None
    content: bytes | None = None  # if there is no path
    data_folder: str | None = None  # where the external data of `content` is


@contextmanager
def staged(file: ModelFile) -> Iterator[StagedModel]:
    """A file if that can be, since a model in bytes is in memory three times while it loads."""
    data = ExternalData(file.model)
    with ExitStack() as cleanup:
        model = None
        if file.has_large_tensors and not data:
            with suppress(OSError):  # a container may have nowhere to write
                model = _written(file, cleanup.enter_context(tempfile.TemporaryDirectory()))
        if model is None:
            folder = data.relocate(Path(file.path)) if data and file.path else None
            model = StagedModel(content=b"".join(file.serialized()), data_folder=folder)
        yield model


def _written(file: ModelFile, folder: str) -> StagedModel:
    path = Path(folder, "model.onnx")
    with path.open("wb") as target:
        target.writelines(file.serialized())
    return StagedModel(str(path))
