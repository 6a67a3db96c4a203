"""Putting a rewritten model where ONNX Runtime can load it."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from onnx import TensorProto

from jitgen.interop.onnx.external_data import ExternalData
from jitgen.interop.onnx.model_file import ModelFile


class StagedModel(NamedTuple):
    path: str | None = None
    content: bytes | None = None  # if there is no path
    data_folder: str | None = None  # where the external data of `content` is


@contextmanager
def staged(
    file: ModelFile, packed_weights: Sequence[TensorProto], data_folder: str
) -> Iterator[StagedModel]:
    """A temporary file if that can be, since bytes are in memory three times while they load.

    ONNX Runtime cannot free the weights that jitgen packs. So they go to a file of their own,
    which it maps. That is never the user's file, which may be overwritten while the session lives.
    `data_folder` is where the session's options say that external data is, if they do.
    """
    data, path = ExternalData(file.model), None
    with ExitStack() as cleanup:
        if file.has_large_tensors and not data and not data_folder:
            with suppress(OSError):  # a container may have nowhere to write
                written = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
                # Windows cannot remove a file that is mapped.
                file.write(written, apart=() if sys.platform == "win32" else packed_weights)
                path = str(written)
        if path:
            yield StagedModel(path)
        else:
            folder = data.relocate(file.path) if data and file.path and not data_folder else None
            yield StagedModel(content=b"".join(file.serialized()), data_folder=folder)
