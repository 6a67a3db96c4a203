"""What is known of each node and tensor of a graph and its subgraphs when the model loads."""

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from jitgen.interop.onnx import shapes
from jitgen.interop.onnx.nodes import NodeInfo, PartialShape, TensorInfo
from jitgen.interop.onnx.protos import STANDARD_DOMAINS, bodies
from jitgen.runtime.ops.ort.custom_op import MOST_INPUTS

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def described_nodes(
    model: ModelProto, facts: GraphProto, wanted: Callable[[NodeProto], bool]
) -> Iterator[tuple[NodeProto, NodeInfo]]:
    """The `wanted` nodes in order. `facts` is what `shapes.proven` returned for this model."""

    def visit(
        graph: GraphProto, proven: GraphProto, claimed: GraphProto, outer: ChainMap[str, TensorInfo]
    ) -> Iterator[tuple[NodeProto, NodeInfo]]:
        claims = {name: shapes.shape_of(info.type) for name, info in _infos(claimed).items()}
        typed = {name: _typed(info, claims.get(name)) for name, info in _infos(proven).items()}
        tensors = outer.new_child({each.name: typed[each.name] for each in graph.input})
        for tensor in shapes.constant_initializers(graph, model.ir_version):
            tensors[tensor.name] = _stored(tensor)
        for proto, *twins in zip(graph.node, proven.node, claimed.node, strict=True):
            _define_outputs(proto, typed, tensors)
            for body, proven_body, claimed_body in zip(*map(bodies, (proto, *twins)), strict=True):
                yield from visit(body, proven_body, claimed_body, tensors)
            if wanted(proto):
                yield proto, _describe(proto, tensors)

    return visit(model.graph, facts, shapes.declared(model), ChainMap())


def _infos(graph: GraphProto) -> dict[str, ValueInfoProto]:
    infos = (*graph.value_info, *graph.output, *graph.input)
    typeless_first = sorted(infos, key=lambda info: bool(info.type.WhichOneof("value")))
    return {info.name: info for info in typeless_first}


def _define_outputs(
    proto: NodeProto, typed: dict[str, TensorInfo], tensors: MutableMapping[str, TensorInfo]
) -> None:
    repeatable = proto.domain in STANDARD_DOMAINS and not proto.op_type.startswith(_RANDOM)
    inputs = (tensors.get(name, TensorInfo()) for name in proto.input if name)
    constant = repeatable and not bodies(proto) and all(each.constant for each in inputs)
    for name in filter(None, proto.output):
        tensors[name] = typed.get(name, TensorInfo())._replace(constant=constant)
    if constant and proto.op_type == "Constant":
        for name, attribute in zip(proto.output, proto.attribute):
            if attribute.name == "value":
                tensors[name] = _stored(attribute.t)
            elif attribute.name == "value_ints":
                tensors[name] = tensors[name]._replace(content=np.array(attribute.ints))


def _typed(info: ValueInfoProto, claim: PartialShape | None) -> TensorInfo:
    shape = likely = shapes.shape_of(info.type)
    if shape is None:
        likely = claim
    elif claim is not None and len(claim) == len(shape):
        likely = tuple(guess if size is None else size for size, guess in zip(shape, claim))
    return TensorInfo(info.type.tensor_type.elem_type, shape, likely)


def _stored(tensor: TensorProto) -> TensorInfo:
    axes = tensor.data_type == TensorProto.INT64 and shapes.is_small(tensor)
    content = onnx.numpy_helper.to_array(tensor) if axes else None
    return TensorInfo(tensor.data_type, tuple(tensor.dims), tuple(tensor.dims), True, content)


def _describe(proto: NodeProto, tensors: ChainMap[str, TensorInfo]) -> NodeInfo:
    inputs = [tensors.get(name, TensorInfo()) if name else None for name in proto.input]
    inputs += [None] * (MOST_INPUTS - len(inputs))
    # After an operator that ONNX cannot infer, the weights or the outputs may still tell.
    alike = [*proto.input[: 1 if proto.op_type.startswith("Reduce") else 2], *proto.output]
    elements = (tensors[name].element for name in alike if name in tensors)
    attributes = {
        each.name: _decoded(onnx.helper.get_attribute_value(each)) for each in proto.attribute
    }
    return NodeInfo(proto.op_type, attributes, inputs, next(filter(None, elements), 0))


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
