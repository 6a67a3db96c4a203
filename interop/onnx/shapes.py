"""Shape inference, and what a rewritten model may declare about shapes.

The shapes that a model declares for intermediate values and outputs may be stale. ONNX Runtime
checks them against its own inference, which stops at a custom operator. After one, it would
believe them and fold them into Shape nodes. So a *proven* shape here is one that follows from
the constants and the declared shapes of the inputs alone.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto

from jitgen.interop.onnx.nodes import PartialShape
from jitgen.interop.onnx.protos import bodies, graphs

_SMALL = 64  # elements: enough for a shape or a list of axes
_FIRST_IR_WITH_OVERRIDES = 4


def proven(model: ModelProto) -> GraphProto:
    """A copy of the graph in which each value has its proven shape."""
    copy = ModelProto()
    copy.CopyFrom(model)
    for graph in graphs(copy.graph):
        _drop_overridable(graph, model.ir_version)
        for info in (*graph.value_info, *graph.output):
            if (tensor := _tensor_type(info.type)) is not None:
                tensor.ClearField("shape")
    return _inferred(copy)


def declared(model: ModelProto) -> GraphProto:
    """The same with every declared shape believed, which is good only for estimates."""
    if not any(graph.value_info for graph in graphs(model.graph)):
        return model.graph
    copy = ModelProto()
    copy.CopyFrom(model)
    for graph in graphs(copy.graph):
        _drop_overridable(graph, model.ir_version)
    return _inferred(copy)


def constant_initializers(graph: GraphProto, ir_version: int) -> list[TensorProto]:
    """Those that a run cannot override."""
    inputs = {each.name for each in graph.input} if ir_version >= _FIRST_IR_WITH_OVERRIDES else ()
    return [tensor for tensor in graph.initializer if tensor.name not in inputs]


def is_small(tensor: TensorProto) -> bool:
    """Whether its values are in the model, and few enough to describe a shape."""
    return tensor.data_location != TensorProto.EXTERNAL and math.prod(tensor.dims) <= _SMALL


def shape_of(value_type: TypeProto) -> PartialShape | None:
    tensor = _tensor_type(value_type)
    if tensor is None or not tensor.HasField("shape"):
        return None
    sizes = (d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
    return tuple(None if size < 0 else size for size in sizes)


def redeclare(model: ModelProto, facts: GraphProto, own: Collection[str]) -> None:
    """Declare the proven shapes of jitgen's `own` outputs, and no unproven size after them.

    `facts` is what `proven` returned for this model.
    """
    every_graph = list(graphs(model.graph))
    successors = _successors(every_graph)
    affected = _reachable(own, successors)
    unread = {output.name for output in model.graph.output} - successors.keys()
    for graph, twin in zip(every_graph, graphs(facts), strict=True):
        facts_of = {info.name: info for info in (*twin.value_info, *twin.output, *twin.input)}
        infos = [*graph.value_info, *graph.output]
        produced = {output for node in graph.node for output in node.output[:]}.intersection(own)
        missing = produced - {info.name for info in infos}
        infos += [graph.value_info.add(name=name) for name in sorted(missing & facts_of.keys())]
        for info in infos:
            fact = facts_of.get(info.name, ValueInfoProto()).type
            if info.name in affected and info.name not in unread:
                _forget_unproven(info.type, shape_of(fact))
            if info.name in produced:
                _merge(info.type, fact)


def _forget_unproven(value_type: TypeProto, shape: PartialShape | None) -> None:
    """The rank stays unless it is disproved, since a Scan needs it for its body's outputs."""
    if (claimed := shape_of(value_type)) is None:
        return
    tensor = _tensor_type(value_type)
    if shape is not None and len(shape) != len(claimed):
        tensor.ClearField("shape")
        return
    for dimension, size in zip(tensor.shape.dim, shape or [None] * len(claimed)):
        if dimension.dim_value != size:
            dimension.ClearField("dim_value")


def _merge(value_type: TypeProto, fact: TypeProto) -> None:
    """Write down what the standard operator implied, for the optimiser and `get_outputs`."""
    shape, claimed = shape_of(fact), shape_of(value_type)
    if shape is None:
        return
    if claimed is None or len(claimed) != len(shape):
        value_type.CopyFrom(onnx.helper.make_tensor_type_proto(fact.tensor_type.elem_type, shape))
    for dimension, size in zip(value_type.tensor_type.shape.dim, shape):
        if size is not None:
            dimension.dim_value = size


def _successors(every_graph: Iterable[GraphProto]) -> dict[str, list[str]]:
    """For each value that is read, those computed directly from it."""
    successors: dict[str, list[str]] = defaultdict(list)
    for graph in every_graph:
        for node in graph.node:
            if node.op_type == "Constant":  # as half of some models' nodes are
                continue
            sources, targets = node.input[:], node.output[:]
            for body in bodies(node):
                sources += [info.name for info in body.output]
                targets += [info.name for info in body.input]
            for source in filter(None, sources):
                successors[source] += filter(None, targets)
    return dict(successors)


def _reachable(starts: Collection[str], successors: dict[str, list[str]]) -> set[str]:
    found, pending = set(starts), list(starts)
    while pending:
        new = set(successors.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def _tensor_type(value_type: TypeProto) -> Any:
    """Of a tensor, or of those in a sequence or an optional. None for any other type."""
    kind = value_type.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _tensor_type(getattr(value_type, kind).elem_type)
    return value_type.tensor_type if kind == "tensor_type" else None


def _inferred(model: ModelProto) -> GraphProto:
    try:
        return onnx.shape_inference.infer_shapes(model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model.graph  # ONNX Runtime accepts more, and words its own errors


def _drop_overridable(graph: GraphProto, ir_version: int) -> None:
    """Remove the initializers that a run may override."""
    constant = {tensor.name for tensor in constant_initializers(graph, ir_version)}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in constant:
            del graph.initializer[index]
