"""Letting a model that is rewritten in memory find the data files of the original."""

import os
from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto, StringStringEntryProto, TensorProto

from jitgen.interop.onnx import protos


class ExternalData:
    """The files that a model names."""

    def __init__(self, model: ModelProto) -> None:
        named = b"location" in model.SerializeToString()  # far quicker than a walk
        self._entries = list(_locations(model)) if named else []

    def __bool__(self) -> bool:
        return bool(self._entries)

    def relocate(self, path: Path) -> str:
        """A folder that holds every file of the model at `path`, which then names them from there.

        ONNX Runtime accepts a file that, with links followed, is in the model's folder or in that
        of the model's own target, as in the Hugging Face cache. For bytes it knows one folder.
        """
        folder, target_folder = path.parent.resolve(), path.resolve().parent
        files = {entry.value: (folder / entry.value).resolve() for entry in self._entries}
        for name, file in files.items():
            if os.path.isabs(name) or {folder, target_folder}.isdisjoint(file.parents):
                raise ValueError(f"its external data {name!r} is outside the model's folder")
        if all(folder in file.parents for file in files.values()):
            return str(folder)
        common = os.path.commonpath([file.parent for file in files.values()])
        for entry in self._entries:
            entry.value = str(files[entry.value].relative_to(common))
        return common


def _locations(model: ModelProto) -> Iterator[StringStringEntryProto]:
    for tensor in _tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield from (entry for entry in tensor.external_data if entry.key == "location")


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    nodes = [node for owner in (model.graph, *model.functions) for node in protos.nodes(owner)]
    graphs = [model.graph, *(body for node in nodes for body in protos.bodies(node))]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        sparse += attribute.sparse_tensor, *attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
