"""What `take="auto"` expects a region to save. Costs count multiply-adds at the peak."""

import math

from jitgen.interop.onnx.graph import Scope
from jitgen.interop.onnx.members import letter
from jitgen.interop.onnx.nodes import LIKELY_DIMENSION, NOT_WORTH_IT, TensorInfo
from jitgen.interop.onnx.partition import Region
from jitgen.runtime.ops.ort.operators.calls import RegionNode
from jitgen.runtime.ops.ort.operators.products import multiply_cost
from jitgen.runtime.ops.ort.operators.table import Kind, row_of

_NODE = 30_000  # what ONNX Runtime spends on any node, besides its arithmetic
_HAND_OVER = 3 * _NODE
_TRIP = 8  # of an element through the cache
_TRANSPOSING = 12  # of an element that enters or leaves a region
_DEPTHWISE_GAIN = 3  # ONNX Runtime runs such a layer far below the peak
_TOOM_COOK_CHANNELS = 16  # fewer gain nothing
_INT16_CHANNELS, _INT16_ROWS = 256, 8  # likewise, or too little to count on
_SCALED_SHARE = 0.5  # of what int16 saves, that is left after scaling
_COPIES = {"Concat", "Slice", "Split", "Transpose"}  # may cost ONNX Runtime its blocked layout


def reason_to_leave_node(node: RegionNode, scope: Scope) -> str | None:
    """Why it is better outside any region."""
    if any(map(scope.is_dequantized, node.inputs)):
        return "ONNX Runtime may run it on integers"
    row = row_of(node)
    weights = (name for n, name in enumerate(node.inputs) if name and letter(row, n) == "w")
    if not all(map(scope.is_constant, weights)):
        return "its weights may change, so they would be packed in every run"
    return None


def reason_to_leave(region: Region, scope: Scope, precision: str) -> str | None:
    """Without a convolution or int16, a region has no layout to keep, and no multiplies to save."""
    nodes = region.nodes.values()
    in_int16 = sum(_int16_gain(node, scope, precision) for node in nodes)
    if not in_int16 and not any(node.op_type.startswith("Conv") for node in nodes):
        return NOT_WORTH_IT
    ends = (scope.tensor(name) for name in (*region.inputs, *region.outputs))
    crossing = sum(_elements(each) for each in ends if not each.constant)
    gain = in_int16 + sum(_NODE + _gain(node, scope) for node in nodes)
    return None if gain > _HAND_OVER + _TRANSPOSING * crossing else NOT_WORTH_IT


def _gain(node: RegionNode, scope: Scope) -> float:
    if (kind := row_of(node).kind) is Kind.RECURRENCE:  # it would be handed over alone
        return _HAND_OVER + _TRANSPOSING * _elements(scope.tensor(node.inputs[0]))
    result = scope.tensor(node.outputs[0])
    if kind is Kind.PRODUCT:
        return _product_gain(node, scope)
    is_image = len(result.likely_shape or ()) == 4
    if is_image and node.op_type in _COPIES:  # here a view, or a store that another stage makes
        return _TRIP * _elements(result)
    if kind is Kind.PASS:  # a norm takes more passes here
        return -_TRIP * _elements(result)
    # ONNX Runtime fuses what follows a 2-D convolution too.
    is_fused = kind is Kind.MAP and not is_image
    return _TRIP * _elements(result) * is_fused


def _product_gain(node: RegionNode, scope: Scope) -> float:
    weights = scope.tensor(node.inputs[1])
    share = _share_saved(node, weights) if node.op_type.startswith("Conv") else 0
    return share * weights.likely_size() * _positions(node, scope)


def _int16_gain(node: RegionNode, scope: Scope, precision: str) -> float:
    if row_of(node).kind is not Kind.PRODUCT:
        return 0
    weights, positions = scope.tensor(node.inputs[1]), _positions(node, scope)
    if min(weights.size(0) or 1, weights.size(1) or 1) < _INT16_CHANNELS or positions < _INT16_ROWS:
        return 0
    return _SCALED_SHARE * (1 - multiply_cost(precision)) * weights.likely_size() * positions


def _positions(node: RegionNode, scope: Scope) -> float:
    """How often a product uses each weight."""
    x, weights, result = map(scope.tensor, (*node.inputs[:2], node.outputs[0]))
    if not node.op_type.startswith("Conv"):
        return _elements(result, slice(-1)) if result.likely_shape else LIKELY_DIMENSION
    image = x if node.op_type == "ConvTranspose" else result
    if not image.likely_shape:
        return LIKELY_DIMENSION
    return _elements(image) / weights.likely_size(slice(1))


def _share_saved(node: RegionNode, weights: TensorInfo) -> float:
    """Of a convolution's multiply-adds. Only in 2-D has ONNX Runtime a blocked, direct kernel."""
    columns, depth, *kernel = (size or 1 for size in weights.shape or ())
    if len(kernel) != 2 and depth == 1 and node.attributes.get("group", 1) > 1:
        return _DEPTHWISE_GAIN
    if node.op_type == "ConvTranspose" or len(kernel) != 2:
        return 0.4 if math.prod(kernel) > 1 else 0.05
    is_wide = min(columns // node.attributes.get("group", 1), depth) >= _TOOM_COOK_CHANNELS
    has_overlap = math.prod(kernel) > 1 and max(node.attributes.get("strides", [1])) == 1
    return 0.4 * (is_wide and has_overlap)


def _elements(tensor: TensorInfo, axes: slice = slice(None)) -> float:
    return LIKELY_DIMENSION**2 if tensor.likely_shape is None else tensor.likely_size(axes)
