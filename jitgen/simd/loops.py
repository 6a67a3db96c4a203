"""Loops over the lanes of an array, so that one body serves whole vectors and the tail."""

from collections.abc import Iterator
from typing import NamedTuple

from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32, DType
from jitgen.simd.vectors import Lanewise, Vec, Vectors


class Array(NamedTuple):
    """Consecutive elements that start `offset` elements after a run-time address."""

    address: Int
    dtype: DType = F32
    offset: int = 0

    def skip(self, elements: int) -> "Array":
        return Array(self.address, self.dtype, self.offset + elements)


class Span(NamedTuple):
    """One vector's worth of elements, at the same place in any array."""

    v: Vectors
    index: Integer  # type: ignore[assignment]
    ahead: int = 0  # elements after the index

    def place(self, array: Array) -> Memory:
        size = array.dtype.size
        return array.address.at(self.index, size) + (array.offset + self.ahead) * size

    def load(self, array: Array) -> Vec:
        return self.v.load(self.place(array), array.dtype)

    def prefetch(self, array: Array, *, write: bool = False) -> None:
        """Fetch these elements' cache line, in about one of the bodies that share it."""
        ahead = self.ahead + (self.index if isinstance(self.index, int) else 0)
        if ahead * array.dtype.size % 64 == 0:
            self.v.asm.emit("PREFETCHW" if write else "PREFETCHT0", self.place(array))

    def store(self, array: Array, value: Lanewise) -> None:
        self.v.store(self.place(array), value, array.dtype)


def spans(
    v: Vectors, count: Integer, *, tail: str = "masked", interleave: int = 1
) -> Iterator[Span]:
    """Generate a `for` body for all whole vectors of `count` elements, then for the tail.

    The tail is one "masked" vector or a "scalar" loop. `interleave` bodies are dealt out together.
    With a count known now, a tail takes the narrowest vector that holds it.
    """
    if tail not in ("masked", "scalar"):
        raise ValueError(f'tail must be "masked" or "scalar"; got {tail!r}')
    if interleave < 1:
        raise ValueError(f"interleave must be at least 1; got {interleave}")
    if not isinstance(count, Int) and count < 0:
        raise ValueError(f"count must not be negative; got {count}")
    asm, step = v.asm, interleave * v.lanes
    if isinstance(count, Int):
        grouped = count - count % step if interleave > 1 else 0
        for index in asm.range(0, grouped, step, "groups") if interleave > 1 else ():
            yield from asm.interleaved(Span(v, index, ahead) for ahead in range(0, step, v.lanes))
        looped: Integer = count & -v.lanes
        for index in asm.range(grouped, looped, v.lanes, "vectors"):
            yield Span(v, index)
        if tail == "masked":
            with asm.when(count > looped, "no_tail"):
                yield Span(v.first(count - looped), looped)
    else:
        start = count - count % step if count >= 2 * step else 0
        for index in asm.range(0, start, step, "vectors") if start else ():
            yield from asm.interleaved(Span(v, index, ahead) for ahead in range(0, step, v.lanes))
        looped = count - count % v.lanes
        rest = [Span(v, index) for index in range(start, looped, v.lanes)]
        if tail == "masked" and count > looped:
            rest.append(Span(v.fitting(count - looped), looped))
        groups = -(-len(rest) // interleave)
        for group in range(groups):
            part = slice(group * len(rest) // groups, (group + 1) * len(rest) // groups)
            yield from asm.interleaved(rest[part])
    if tail == "scalar" and (isinstance(count, Int) or count % v.lanes):
        for index in asm.range(looped, count, 1, "scalar_tail"):
            yield Span(v.fitting(1), index)
