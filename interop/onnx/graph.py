"""Finding the nodes that jitgen has, in a graph and its subgraphs, and what is known of them."""

import math
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from jitgen.interop.onnx.convolution import Convolution
from jitgen.interop.onnx.nodes import Node, Operator, Value
from jitgen.interop.onnx.recurrent import Recurrent
from jitgen.interop.onnx.reduction import REDUCTIONS, Reduction
from jitgen.runtime.ops.ort.custom_op import DOMAIN, KEY, MOST_INPUTS, MOST_OUTPUTS, Handover

OPERATORS: dict[str, type[Operator]] = {
    **dict.fromkeys(("RNN", "GRU", "LSTM"), Recurrent),
    "ConvTranspose": Convolution,
    **dict.fromkeys(REDUCTIONS, Reduction),
}

_STANDARD = ("", "ai.onnx")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_SMALL = 64  # elements
_FIRST_IR_WITH_OVERRIDES = 4


class Site(NamedTuple):
    """A node in its graph."""

    graph: GraphProto
    proto: NodeProto
    node: Node
    outputs: dict[str, Value]

    @property
    def name(self) -> str:
        return self.proto.name or next(iter(self.outputs))

    def hand_over(self, operator: Operator, threads: int) -> Handover:
        """Turn the node into jitgen's custom operator."""
        proto = self.proto
        handover = Handover(operator, self.node.element, proto.input, proto.output, threads)
        self._declare_outputs()
        proto.domain, proto.op_type = DOMAIN, handover.op_type
        del proto.attribute[:]
        proto.attribute.append(onnx.helper.make_attribute(KEY, handover.key))
        return handover

    def _declare_outputs(self) -> None:
        """Write down what the standard operator implied, for the optimiser and `get_outputs`."""
        declared = {each.name: each for each in (*self.graph.value_info, *self.graph.output)}
        for name, value in self.outputs.items():
            info = declared.get(name) or self.graph.value_info.add(name=name)
            tensor = info.type.tensor_type
            if not tensor.HasField("shape"):
                info.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(self.node.element, value.shape)
                )
            for dimension, size in zip(tensor.shape.dim, value.shape or ()):
                if size is not None:
                    dimension.dim_value = size


def sites(model: ModelProto) -> list[Site]:
    """Every node of a type that jitgen has, in order."""
    if not any(_is_candidate(node) for graph in graphs(model.graph) for node in graph.node):
        return []
    try:
        typed = onnx.shape_inference.infer_shapes(model)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        typed = model  # ONNX Runtime accepts more, and words its own errors
    overrides = model.ir_version >= _FIRST_IR_WITH_OVERRIDES
    return list(_sites(model.graph, typed.graph, ChainMap(), overrides))


def has_external_data(model: ModelProto) -> bool:
    for graph in graphs(model.graph):
        attached = [attribute.t for node in graph.node for attribute in node.attribute]
        if any(t.data_location == TensorProto.EXTERNAL for t in (*graph.initializer, *attached)):
            return True
    return False


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from graphs(body)


def _bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _is_candidate(node: NodeProto) -> bool:
    fits = 0 < len(node.input) <= MOST_INPUTS and len(node.output) <= MOST_OUTPUTS
    return node.op_type in OPERATORS and node.domain in _STANDARD and fits and any(node.output)


def _sites(
    graph: GraphProto, typed: GraphProto, outer: ChainMap[str, Value], overrides: bool
) -> Iterator[Site]:
    declared = {i.name: _declared(i) for i in (*typed.value_info, *typed.output, *typed.input)}
    values = outer.new_child({each.name: declared[each.name] for each in graph.input})
    for tensor in graph.initializer:
        if not (overrides and tensor.name in values.maps[0]):
            values[tensor.name] = _stored(tensor)
    for proto, twin in zip(graph.node, typed.node, strict=True):
        _define_outputs(proto, declared, values)
        for body, typed_body in zip(_bodies(proto), _bodies(twin), strict=True):
            yield from _sites(body, typed_body, values, overrides=True)
        if _is_candidate(proto):
            outputs = {name: values[name] for name in proto.output if name}
            yield Site(graph, proto, _describe(proto, values), outputs)


def _define_outputs(
    proto: NodeProto, declared: dict[str, Value], values: MutableMapping[str, Value]
) -> None:
    repeatable = proto.domain in _STANDARD and not proto.op_type.startswith(_RANDOM)
    constant = repeatable and not _bodies(proto)
    constant = constant and all(values.get(name, Value()).constant for name in proto.input if name)
    for name in filter(None, proto.output):
        values[name] = declared.get(name, Value())._replace(constant=constant)
    if constant and proto.op_type == "Constant":
        for name, attribute in zip(proto.output, proto.attribute):
            if attribute.name == "value":
                values[name] = _stored(attribute.t)
            elif attribute.name == "value_ints":
                values[name] = values[name]._replace(content=np.array(attribute.ints))


def _declared(info: ValueInfoProto) -> Value:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return Value(tensor.elem_type)
    known = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
    return Value(tensor.elem_type, tuple(None if size < 0 else size for size in known))


def _stored(tensor: TensorProto) -> Value:
    small = tensor.data_type == TensorProto.INT64 and math.prod(tensor.dims) <= _SMALL
    inline = tensor.data_location != TensorProto.EXTERNAL
    content = onnx.numpy_helper.to_array(tensor) if small and inline else None
    return Value(tensor.data_type, tuple(tensor.dims), True, content)


def _describe(proto: NodeProto, values: ChainMap[str, Value]) -> Node:
    inputs = [values.get(name, Value()) if name else None for name in proto.input]
    inputs += [None] * (MOST_INPUTS - len(inputs))
    # After an operator that ONNX cannot infer, the weights or the outputs may still tell.
    alike = [*proto.input[: 1 if proto.op_type in REDUCTIONS else 2], *proto.output]
    elements = (values[name].element for name in alike if name in values)
    attributes = {
        each.name: _decoded(onnx.helper.get_attribute_value(each)) for each in proto.attribute
    }
    return Node(proto.op_type, attributes, inputs, next(filter(None, elements), 0))


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
