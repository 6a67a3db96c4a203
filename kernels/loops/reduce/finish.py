"""From a tile's totals to the target: initial value, mean, root, post-ops and conversion.

Each step sweeps whole vectors from one stack buffer to another, so none needs a tail.
"""

from collections.abc import Iterator
from functools import partial

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32, F64, S64, U64, DType
from jitgen.expr import post_ops
from jitgen.kernels.loops.reduce.arithmetic import arithmetic_of, extreme
from jitgen.kernels.loops.reduce.config import (
    FIRST_OPERAND,
    TARGET,
    TILE_BYTES,
    Config,
    narrows_directly,
)
from jitgen.kernels.loops.reduce.layouts import words_at
from jitgen.kernels.loops.reduce.walk import Tile, Walk
from jitgen.simd import conversion, transfer
from jitgen.simd.vectors import Vec, Vectors


class Finisher:
    def __init__(self, walk: Walk, config: Config, arena: Memory, tile: Tile) -> None:
        self.asm, self.walk, self.config, self.tile = walk.asm, walk, config, tile
        self.values, self.dtype = arena, config.formula.lanes  # where they are now, and as what
        self._spare, self._operand = arena + TILE_BYTES, arena + 2 * TILE_BYTES

    def finish(self) -> None:
        formula, finish = self.config.formula, self.config.finish
        lowers = finish.root and (formula.extended or formula.power not in (None, 1))
        if finish.initial or finish.divide or lowers:
            self._complete_totals()
        converts = finish.target != finish.result or bool(finish.chain)
        if converts and not self.dtype.is_float and finish.result.size < self.dtype.size:
            self._wrap(finish.result)
        if finish.chain:
            self._apply_post_ops(finish.chain)
        if converts or self.dtype.is_float:
            self._convert(finish.target)

        self.asm.comment("store the tile")
        words = [self.values] if finish.root else words_at(self.values, self.config)
        size, stride = finish.target.size, self.walk.stride(TARGET)
        for index, word in enumerate(words):
            target = self.tile.addresses[TARGET] + index * size
            source = self.asm.address_of(word)
            _copy(self.asm, self.tile.length, size, (target, stride), (source, self.dtype.size))

    def _complete_totals(self) -> None:
        finish, arithmetic = self.config.finish, arithmetic_of(self.config.formula)
        v = self._vectors(self.dtype)
        initial = arithmetic.lift(v.broadcast(self.asm.args["initial"])) if finish.initial else None
        divisor = v.broadcast(self.walk.schedule["divisor"]) if finish.divide else None
        for source, target in self._sweep(v, self.dtype, "complete"):
            total = tuple(v.load(word) for word in words_at(source, self.config))
            if initial is not None:
                total = arithmetic.combine(total, initial)
            if divisor is not None:
                total = (total[0] / divisor, *total[1:])
            v.store(target, arithmetic.lower(total))

    def _wrap(self, result: DType) -> None:
        v, (lowest, highest) = self._vectors(self.dtype), result.limits
        for source, target in self._sweep(v, v.dtype, "wrap"):
            v.store(target, ((v.load(source) - lowest) & (highest - lowest)) + lowest)

    def _apply_post_ops(self, chain: post_ops.Chain) -> None:
        self._convert(F32)
        v, binary = self._vectors(F32), FIRST_OPERAND
        for step in chain:
            if step.name in post_ops.BINARY:
                self._fetch_operand(binary)
                binary += 1
            elif step.name == post_ops.ACCUMULATE:
                self._fetch_operand(self.config.streams - 1)
            for source, target in self._sweep(v, F32, step.name):
                beside = self._operand._replace(index=source.index, scale=source.scale)
                load = partial(_load_operand, v, beside)
                v.store(target, post_ops.apply((step,), v.load(source), load, load))

    def _fetch_operand(self, stream: int) -> None:
        buffer = self.asm.address_of(self._operand), F32.size
        operand = self.tile.addresses[stream], self.walk.stride(stream)
        _copy(self.asm, self.tile.length, F32.size, buffer, operand)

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
                for name, closest, *limits in zip(
                    ("max", "min"), (max, min), wanted.limits, held.limits
                ):
                    value = extreme(name, value, v.constant(closest(limits)))
            value.v.store(target, value)

    def _vectors(self, dtype: DType) -> Vectors:
        return Vectors(self.asm, dtype, 32 if self.asm.isa.avx2 else 16)

    def _sweep(self, v: Vectors, dtype: DType, name: str) -> Iterator[tuple[Memory, Memory]]:
        """Where to load each vector, and where to store it as `dtype`."""
        for index in self.asm.range(0, self.tile.length, v.lanes, name):
            yield (
                self.values._replace(index=index.operand, scale=self.dtype.size),
                self._spare._replace(index=index.operand, scale=dtype.size),
            )
        self.values, self._spare, self.dtype = self._spare, self.values, dtype


def _load_operand(v: Vectors, place: Memory, _index: int = 0) -> Vec:
    return v.load(place)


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
        element = asm.integer()
        asm.emit("MOV" if size >= 4 else "MOVZX", element.low(max(4, size)), start.at().sized(size))
        asm.MOV(to.at(), element.low(size))
        to += target[1]
        start += source[1]
