"""From a tile's totals to the target: initial value, the reducer's finish, post-ops, conversion.

Each step sweeps whole vectors from one stack buffer to another, so none needs a tail.
"""

from collections.abc import Iterator
from functools import partial

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32, F64, S64, U64, DType
from jitgen.expr.ops import LONG_CHAIN
from jitgen.expr.post_ops import PostOpGraph
from jitgen.kernels.loops.reduce import states
from jitgen.kernels.loops.reduce.config import (
    FIRST_OPERAND,
    TARGET,
    TILE_BYTES,
    ReduceConfig,
    narrows_directly,
)
from jitgen.kernels.loops.reduce.layouts import words_at
from jitgen.kernels.loops.reduce.walk import Tile, Walk
from jitgen.kernels.loops.strided import copy_element
from jitgen.simd import conversion, transfer
from jitgen.simd.vectors import Vec, Vectors

_INTERLEAVED = 4  # vectors of a long chain, which the CPU cannot overlap by itself


class Finisher:
    def __init__(self, walk: Walk, config: ReduceConfig, arena: Memory, tile: Tile) -> None:
        self.asm, self.walk, self.config, self.tile = walk.asm, walk, config, tile
        self.values, self.dtype = arena, config.reducer.lanes  # where they are now, and as what
        self._spare, self._inputs = arena + TILE_BYTES, arena + 2 * TILE_BYTES

    def finish(self) -> None:
        reducer, output = self.config.reducer, self.config.output
        if output.initial or reducer.finish != reducer.words_named("total"):
            self._complete_totals()
        converts = output.target != output.result or bool(output.post_ops)
        if converts and not self.dtype.is_float and output.result.size < self.dtype.size:
            self._wrap(output.result)
        if output.post_ops:
            self._apply_post_ops(output.post_ops)
        if converts or self.dtype.is_float:
            self._convert(output.target)

        self.asm.comment("store the tile")
        words = words_at(self.values, self.config)[: len(reducer.finish)]
        size, stride = output.target.size, self.walk.stride(TARGET)
        for index, word in enumerate(words):
            target = self.tile.addresses[TARGET] + index * size
            source = self.asm.address_of(word)
            _copy(self.asm, self.tile.length, size, (target, stride), (source, self.dtype.size))

    def _complete_totals(self) -> None:
        reducer, v, initial = self.config.reducer, self._vectors(self.dtype), None
        if self.config.output.initial:
            initial = states.lift(reducer, (v.broadcast(self.asm.args["initial"]),))
        count = self._count(v)
        for source, target in self._sweep(v, self.dtype, "complete"):
            total = tuple(v.load(word) for word in words_at(source, self.config))
            if initial is not None:
                total = states.combine(reducer, initial, total)
            (result,) = states.finish(reducer, total, count)
            v.store(target, result)

    def _count(self, v: Vectors) -> Vec:
        """How many elements make a result, in every lane."""
        terms = self.walk.schedule.terms
        if not v.dtype.is_float:
            return v.broadcast(terms)
        one, slot = v.fitting(1).zeros(), self.asm.local(16)
        convert = "CVTSI2SS" if v.dtype == F32 else "CVTSI2SD"
        self.asm.simd(convert, *[one] * (2 if self.asm.isa.avx else 1), terms)
        self.asm.simd("MOVAPS", slot, one)
        return v.broadcast(slot)

    def _wrap(self, result: DType) -> None:
        v, (lowest, highest) = self._vectors(self.dtype), result.limits
        for source, target in self._sweep(v, v.dtype, "wrap"):
            v.store(target, ((v.load(source) - lowest) & (highest - lowest)) + lowest)

    def _apply_post_ops(self, post_ops: PostOpGraph) -> None:
        self._convert(F32)
        v, buffer_bytes = self._vectors(F32), self.config.longest_tile * F32.size
        buffers = [self._inputs + index * buffer_bytes for index in range(len(post_ops.inputs))]
        for array, buffer in enumerate(buffers, FIRST_OPERAND):
            stored = self.tile.addresses[array], self.walk.stride(array)
            buffered = self.asm.address_of(buffer), F32.size
            _copy(self.asm, self.tile.length, F32.size, buffered, stored)
        interleave = 1 if post_ops.cost < LONG_CHAIN else _INTERLEAVED
        for source, target in self._sweep(v, F32, "post_ops", interleave):
            places = [
                source + (buffer.displacement - self.values.displacement) for buffer in buffers
            ]
            loads = [partial(v.load, place) for place in places]
            v.store(target, post_ops.apply(v.load(source), *loads))

    def _convert(self, wanted: DType) -> None:
        """Integers may stay in 64 bits, of which the copy to the target takes the lowest."""
        held = self.dtype
        if held == wanted:
            return
        direct = held == F32 and narrows_directly(wanted)
        if direct or wanted.is_float:
            v = self._vectors(F32 if direct else F64)
            for source, target in self._sweep(v, wanted, f"to_{wanted}"):
                v.store(target, v.load(source, held), wanted)
            return
        v = self._vectors(F64 if held.is_float else U64 if held.kind == "u" else S64)
        for source, target in self._sweep(v, S64, f"to_{wanted}"):
            value = v.load(source, held)
            if held.is_float:
                value = conversion.integer_from_double(value, wanted)
            else:
                (lowest, highest), (low, high) = wanted.limits, held.limits
                value = v.minimum(v.maximum(value, max(lowest, low)), min(highest, high))
            value.v.store(target, value)

    def _vectors(self, dtype: DType) -> Vectors:
        return Vectors(self.asm, dtype, 32 if self.asm.isa.avx2 else 16)

    def _sweep(
        self, v: Vectors, dtype: DType, name: str, interleave: int = 1
    ) -> Iterator[tuple[Memory, Memory]]:
        """Where to load each vector, and where to store it as `dtype`."""
        step = interleave * v.lanes
        for index in self.asm.range(0, self.tile.length, step, name):
            for ahead in self.asm.interleaved(range(0, step, v.lanes)):
                yield (
                    _element(self.values, index, ahead, self.dtype),
                    _element(self._spare, index, ahead, dtype),
                )
        self.values, self._spare, self.dtype = self._spare, self.values, dtype


def _element(buffer: Memory, index: Int, ahead: int, dtype: DType) -> Memory:
    return buffer._replace(index=index.operand, scale=dtype.size) + ahead * dtype.size


def _copy(
    asm: Assembler, count: Int, size: int, target: tuple[Int, Integer], source: tuple[Int, Integer]
) -> None:
    """Copy `count` elements of `size` bytes. Each side is an address and a stride."""
    to, start, left = target[0].copy(), source[0].copy(), count.copy()
    strides = target[1], source[1]
    if all(isinstance(stride, Int) or stride == size for stride in strides):
        (unknown,) = (stride for stride in strides if isinstance(stride, Int))
        width = min(32, asm.isa.vector_bytes)
        with asm.when(unknown == size, "strided"):
            whole = (count * size) & -width
            for offset in asm.range(0, whole, width, "copy_vectors"):
                vector = transfer.load(asm, start.at(offset), width, 1, None)
                transfer.store(asm, to.at(offset), vector, width, 1, None)
            to += whole
            start += whole
            left.set(count % (width // size))
    with asm.repeat(left, "copy_elements"):
        copy_element(asm, to.at(), start.at(), size)
        to += target[1]
        start += source[1]
