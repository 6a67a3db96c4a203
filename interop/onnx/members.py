"""Whether a node may be a member of a region, by its row in the table of operators."""

from collections.abc import Container

from onnx import NodeProto, TensorProto

from jitgen.interop.onnx.graph import Scope, attributes_of
from jitgen.interop.onnx.nodes import TensorInfo, Unsupported, element_name
from jitgen.interop.onnx.protos import STANDARD_DOMAINS
from jitgen.runtime.ops.ort.operators.calls import MOST_SIZES, RegionNode
from jitgen.runtime.ops.ort.operators.movement import REPEATING_MODES
from jitgen.runtime.ops.ort.operators.table import FIRST_OPSET, ON_SIZES, ON_TENSORS, Row, row_of

_FLOAT, _BOOL, _INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64
_ELEMENTS = {
    "f": {_FLOAT},
    "w": {_FLOAT},
    "c": {_FLOAT},
    "b": {_BOOL},
    "a": {_FLOAT, _BOOL},
    "i": {_INT64},
}


def is_listed(proto: NodeProto) -> bool:
    is_known = proto.op_type in ON_TENSORS or proto.op_type in ON_SIZES
    return is_known and proto.domain in STANDARD_DOMAINS


def gives_sizes(proto: NodeProto, scope: Scope, sizes: Container[str]) -> bool:
    """Whether its output follows from shapes and small constants. `sizes` are the earlier such."""

    def is_size(name: str) -> bool:
        return name in sizes or (
            scope.is_constant(name) and scope.tensor(name).likely_size() <= MOST_SIZES
        )

    if proto.op_type == "Shape":
        return True
    reads_sizes = proto.op_type in ON_SIZES and any(name in sizes for name in proto.input)
    if not reads_sizes or not all(map(is_size, filter(None, proto.input))):
        return False
    return scope.tensor(proto.output[0]).element == _INT64


def member(proto: NodeProto, name: str, scope: Scope, opset: int, *, on_sizes: bool) -> RegionNode:
    """Raises `Unsupported`."""
    if opset < FIRST_OPSET:
        raise Unsupported(f"opset {opset}")
    if not on_sizes and proto.op_type not in ON_TENSORS:
        raise Unsupported(f"operator {proto.op_type}")
    node = RegionNode(
        name, proto.op_type, attributes_of(proto), proto.input[:], proto.output[:], on_sizes
    )
    row = row_of(node)
    for attribute, value in node.attributes.items():
        if attribute not in row.attributes:
            raise Unsupported(f"attribute {attribute}")
        if isinstance(value, TensorProto):
            raise Unsupported(f"attribute {attribute} in external data")
        if (allowed := row.attributes[attribute]) is not None and value not in allowed:
            raise Unsupported(f"{attribute}={value}")
    if not node.inputs or not node.inputs[0] or not any(node.outputs):
        raise Unsupported(f"{len(node.inputs)} inputs and {len(node.outputs)} outputs")
    if any(node.outputs[1:]) and not row.has_many_outputs:
        raise Unsupported("more than one output")
    inputs = {n: scope.tensor(each) for n, each in enumerate(node.inputs) if each}
    if node.op_type == "Resize":
        _check_resize(node, inputs, opset)
    for position, info in inputs.items():
        _check_element(info, letter(row, position))
    for output in filter(None, node.outputs):
        gives_integers = on_sizes or node.op_type.startswith("Arg")
        _check_element(scope.tensor(output), "i" if gives_integers else "a")
    _check_shapes(node, inputs)
    return node


def letter(row: Row, position: int) -> str:
    return row.inputs[min(position, len(row.inputs) - 1)]


def _check_element(info: TensorInfo, kind: str) -> None:
    is_index = kind == "i" and info.constant and info.element == TensorProto.INT32
    if info.element not in _ELEMENTS[kind] and not is_index:
        raise Unsupported(element_name(info.element))


def _check_shapes(node: RegionNode, inputs: dict[int, TensorInfo]) -> None:
    if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        shape = inputs[1].shape if 1 in inputs else None
        ranks = (3, 4, 5) if node.op_type.startswith("Conv") else (2,)
        if shape is None or len(shape) not in ranks or 0 in shape:
            raise Unsupported(f"weights of shape {shape}")
    elif node.op_type.startswith(("Reduce", "Arg")) and 0 in (inputs[0].shape or ()):
        raise Unsupported(f"an empty input, of shape {inputs[0].shape}")


def _check_resize(node: RegionNode, inputs: dict[int, TensorInfo], opset: int) -> None:
    modes = (
        node.attributes.get("coordinate_transformation_mode", "half_pixel"),
        node.attributes.get("nearest_mode", "round_prefer_floor"),
    )
    if opset < 11 or modes not in REPEATING_MODES:
        raise Unsupported(f"modes {modes} in opset {opset}")
    scales = inputs[2].content if 2 in inputs and 3 not in inputs else None
    if scales is None or not scales.size or not all(n >= 1 and n % 1 == 0 for n in scales.flat):
        raise Unsupported("scales that are not constant whole numbers")
