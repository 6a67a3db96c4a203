"""What is known of a node when its model loads, and what runs it."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from onnx import TensorProto

from jitgen.runtime.ops.ort.call import Call

Shape = tuple[int, ...]
Array = NDArray[Any]

FLOATS = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16})
INTEGERS = frozenset(
    getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)
)
ELEMENTS = FLOATS | INTEGERS | {TensorProto.DOUBLE, TensorProto.BOOL}

_LIKELY_DIMENSION = 64


class Unsupported(Exception):
    """Why a node stays with ONNX Runtime."""


class Value(NamedTuple):
    element: int = TensorProto.UNDEFINED
    shape: tuple[int | None, ...] | None = None
    constant: bool = False  # the same in every run
    content: Array | None = None  # of a small constant that the model spells out

    def likely_size(self, axes: slice = slice(None)) -> float:
        """The number of elements along these axes, with a guess for what the model leaves open."""
        if self.shape is None:
            return math.inf
        return math.prod(_LIKELY_DIMENSION if size is None else size for size in self.shape[axes])


class Node(NamedTuple):
    op_type: str
    attributes: dict[str, Any]
    inputs: Sequence[Value | None]  # None for one that is left out
    element: int  # of the first input and of every output

    def require(self, elements: Collection[int], attributes: Collection[str]) -> None:
        if self.element not in elements:
            raise Unsupported(f"element type {TensorProto.DataType.Name(self.element)}")
        if unknown := self.attributes.keys() - attributes:
            raise Unsupported(f"attribute {min(unknown)}")

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute, whose default is the first of the allowed values."""
        value = self.attributes.get(name, allowed[0])
        if value not in allowed:
            raise Unsupported(f"{name}={value}")
        return value

    def constant(self, *positions: int) -> bool:
        return all(value.constant for i in positions if (value := self.inputs[i]))


class Operator(Protocol):
    """Runs one node, from any number of threads at once."""

    worthwhile: bool  # whether it should repay the hand-over

    def __init__(self, node: Node) -> None:
        """Raises `Unsupported`."""

    def __call__(self, call: Call) -> None: ...
