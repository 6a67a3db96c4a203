"""What is known of a node when its model loads, and what runs it."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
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


class Unsupported(Exception):
    """Why a node stays with ONNX Runtime."""


class Value(NamedTuple):
    element: int = TensorProto.UNDEFINED
    shape: tuple[int | None, ...] | None = None
    constant: bool = False  # the same in every run
    content: Array | None = None  # of a small constant that the model spells out

    @property
    def least_size(self) -> int:
        """The number of elements, were every unknown dimension 1."""
        return math.prod(1 if size is None else size for size in self.shape or ())

    @property
    def size(self) -> float:
        """The number of elements, or infinity if the model sets no bound."""
        return np.inf if self.shape is None or None in self.shape else self.least_size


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
