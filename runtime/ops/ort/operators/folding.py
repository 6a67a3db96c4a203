"""Folding a batch norm into the weights and the bias of the convolution before it."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.conv.specs import ConvSpec
from jitgen.runtime.ops.ort.operators.calls import Call, RegionNode

NORM = 3  # where a norm's four parameters start among its convolution's inputs


def with_norms_folded(
    nodes: Sequence[RegionNode], constants: Collection[str], outputs: Sequence[str]
) -> list[RegionNode]:
    """A convolution that only a constant norm reads takes on its parameters and its output."""
    reads = Counter([*outputs, *(name for node in nodes for name in node.inputs)])
    result, convolutions = list[RegionNode](), dict[str, int]()
    for node in nodes:
        source, *parameters = node.inputs
        is_constant = all(name in constants for name in parameters if name)
        if node.op_type == "BatchNormalization" and is_constant and source in convolutions:
            layer = result[place := convolutions[source]]
            result[place] = layer._replace(
                attributes={**layer.attributes, **node.attributes},
                inputs=[*[*layer.inputs, ""][:NORM], *parameters],
                outputs=node.outputs,
            )
            continue
        if node.op_type.startswith("Conv") and is_constant and reads[node.outputs[0]] == 1:
            convolutions[node.outputs[0]] = len(result)
        result.append(node)
    return result


def scale_and_shift(call: Call, first: int, bias: Array | None = None) -> tuple[Array, Array]:
    """Of the norm whose parameters start at this input, for values that still lack a bias."""
    gain, shift, mean, variance = (call.parameter(first + n).read().astype(float) for n in range(4))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + call.attribute("epsilon", 1e-5))
        shift += ((0 if bias is None else bias) - mean) * scale
        return scale.astype(np.float32), shift.astype(np.float32)


def folded(
    call: Call, spec: ConvSpec, bias: Array | None
) -> tuple[Callable[[Array], Array], Array]:
    """What scales a convolution's weights by its norm, and its new bias."""
    scale, shift = scale_and_shift(call, NORM, bias)
    if scale.shape != spec.channels[1:]:
        raise ValueError(f"its norm must have {spec.channels[1]} channels; got shape {scale.shape}")
    return partial(_scaled, spec, scale), shift


def _scaled(spec: ConvSpec, scale: Array, weight: Array) -> Array:
    grouped = weight.reshape(spec.groups, len(weight) // spec.groups, weight.shape[1], -1)
    by_column = (spec.groups, 1, -1, 1) if spec.transposed else (spec.groups, -1, 1, 1)
    with np.errstate(all="ignore"):
        result: Array = grouped * scale.reshape(by_column)
    return result.reshape(weight.shape)
