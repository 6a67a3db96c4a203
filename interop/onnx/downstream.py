"""What follows each node of a graph, and so how much its rounding errors matter."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from onnx import NodeProto

from jitgen.interop.onnx.graph import attributes_of

_DEEP, _VOCODER_UPSAMPLING = 40, 64


class Downstream(NamedTuple):
    """The most that a node's values meet on any path through its graph."""

    convolutions: int = 0
    upsampling: int = 1  # along the last axis, by transposed convolutions
    sets_length: bool = False  # of a Range

    @property
    def amplifies_errors(self) -> bool:
        """Many layers do, and so do the phases of a vocoder's waveform."""
        return self.convolutions > _DEEP or self.upsampling >= _VOCODER_UPSAMPLING

    @property
    def sets_durations(self) -> bool:
        """Whether the values say how long each phoneme lasts. Such nodes work on few positions."""
        return self.sets_length and self.upsampling >= _VOCODER_UPSAMPLING


def downstream_of(nodes: Sequence[NodeProto]) -> list[Downstream]:
    """For each of a graph's nodes, which are in order."""
    result = [nothing := Downstream()] * len(nodes)
    by_value: dict[str, Downstream] = {}
    for place, node in reversed(list(enumerate(nodes))):
        if inputs := node.input[:]:
            later = [by_value[name] for name in node.output[:] if name and name in by_value]
            result[place] = reduce(_most, later) if later else nothing
            own = _starting_at(node, result[place])
            for name in inputs:
                by_value[name] = _most(own, by_value.get(name, own))
    return result


def _starting_at(node: NodeProto, later: Downstream) -> Downstream:
    match node.op_type:
        case "Conv":
            return later._replace(convolutions=later.convolutions + 1)
        case "ConvTranspose":
            strides = attributes_of(node).get("strides") or [1]
            return Downstream(
                later.convolutions + 1, later.upsampling * strides[-1], later.sets_length
            )
        case "Range":
            return later._replace(sets_length=True)
        case "Shape" | "Size":  # which read no value
            return Downstream()
    return later


def _most(one: Downstream, other: Downstream) -> Downstream:
    return one if one == other else Downstream._make(map(max, one, other))
