"""Tensors that are stored a piece at a time, as a concatenation is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jitgen.runtime.machine.steps import View

if TYPE_CHECKING:
    from jitgen.runtime.ops.fusion.tensors import Tensor

_MOST_TOGETHER = 8  # each takes a register for its address


class Piece(NamedTuple):
    places: tuple[tuple[int, int], ...]  # where it starts on each axis of the whole, and its step
    tensor: Tensor  # with as many axes as the whole

    def inside(self, whole: View) -> View:
        address, strides = whole.address, []
        for (start, step), stride in zip(self.places, whole.strides):
            address += start * stride
            strides.append(step * stride)
        return View(address, self.tensor.shape, tuple(strides), whole.dtype)


def passes(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """In order, as later pieces cover earlier ones. A pass's have one shape, and lie apart."""
    together: list[Piece] = []
    for piece in pieces:
        if len(together) == _MOST_TOGETHER or not all(_can_join(piece, x) for x in together):
            yield together
            together = []
        together.append(piece)
    if together:
        yield together


def _can_join(one: Piece, other: Piece) -> bool:
    shape = one.tensor.shape
    return shape == other.tensor.shape and any(map(_lie_apart, one.places, other.places, shape))


def _lie_apart(one: tuple[int, int], other: tuple[int, int], length: int) -> bool:
    (start, step), (other_start, other_step) = one, other
    distance = abs(start - other_start)
    return step == other_step and (distance >= length * abs(step) or distance % step != 0)
