"""What is known of a node when its model loads, and what runs it."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from jitgen.runtime.ops.ort.tensors import NodeTensors

Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...]
Array = NDArray[Any]

FLOATS = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16})
INTEGERS = frozenset(
    getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)
)
ELEMENTS = FLOATS | INTEGERS | {TensorProto.DOUBLE, TensorProto.BOOL}

NOT_WORTH_IT = "not worth the hand-over"

LIKELY_DIMENSION = 64


class Unsupported(Exception):
    """Why a node stays with ONNX Runtime."""


def element_name(element: int) -> str:
    if element == TensorProto.UNDEFINED:
        return "an element type that cannot be inferred"
    return f"element type {TensorProto.DataType.Name(element)}"


class TensorInfo(NamedTuple):
    element: int = TensorProto.UNDEFINED
    shape: PartialShape | None = None  # what is proven of it
    likely_shape: PartialShape | None = None  # with what the model declares; for estimates only
    constant: bool = False  # the same in every run
    stored: TensorProto | None = None  # a small constant that the model spells out

    @property
    def content(self) -> Array | None:
        return None if self.stored is None else numpy_helper.to_array(self.stored)

    def likely_size(self, axes: slice = slice(None)) -> float:
        """The number of elements along these axes, with a guess for what the model leaves open."""
        if self.likely_shape is None:
            return math.inf
        sizes = self.likely_shape[axes]
        return math.prod(LIKELY_DIMENSION if size is None else size for size in sizes)

    def size(self, axis: int) -> int | None:
        """The proven length of an axis."""
        return self.shape[axis] if self.shape and axis < len(self.shape) else None


class NodeInfo(NamedTuple):
    op_type: str
    attributes: dict[str, Any]
    inputs: Sequence[TensorInfo | None]  # None for one that is left out
    element: int  # of the first input and of every output
    precision: str  # the session's

    def require(self, elements: Collection[int], attributes: Collection[str]) -> None:
        if self.element not in elements:
            raise Unsupported(element_name(self.element))
        if unknown := self.attributes.keys() - attributes:
            raise Unsupported(f"attribute {min(unknown)}")

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute, whose default is the first of the allowed values."""
        value = self.attributes.get(name, allowed[0])
        if value not in allowed:
            raise Unsupported(f"{name}={value}")
        return value

    def input(self, position: int) -> TensorInfo:
        return self.inputs[position] or TensorInfo()

    def constant(self, *positions: int) -> bool:
        return all(value.constant for i in positions if (value := self.inputs[i]))


class NodeOperator(Protocol):
    """Runs one node, from any number of threads at once."""

    reason_to_leave: str | None  # None if taking the node should save time
    only_on_jitgen: bool  # ONNX Runtime may load the node, and then refuse to run it

    def __init__(self, node: NodeInfo) -> None:
        """Raises `Unsupported`."""

    def __call__(self, tensors: NodeTensors) -> None: ...
