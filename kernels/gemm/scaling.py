"""Float32 operands as int16, each row or column of a block on a scale of its own.

A value is its integer times a *step*. The steps bound the 2-norms of the integers, so by
Cauchy-Schwarz no sum of a product leaves int32, whatever the data.
"""

import math
from collections.abc import Callable, Sequence

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, S32
from jitgen.kernels.gemm.matrix import Matrix
from jitgen.kernels.gemm.multiplication import Rows
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vec, Vectors

# Their product is 1% below 2^31, which leaves room for rounding. The first also fits an int16.
LEFT_NORM, RIGHT_NORM = 32700, 65000

_SAFE_SQUARES = 2.0**-100, 2.0**100  # such a sum has neither overflowed nor lost flushed terms
_RESCUE = 2.0**80  # brings the squares of any other finite values into range
_SMALLEST_NORMAL, _LARGEST_POWER = 2.0**-126, 2.0**126
_EXPONENT = 0x7F800000
_CHAINS = 4


def scale_row(asm: Assembler, matrix: Matrix, source: Array, left: Int) -> None:
    """Store a row of floats as a left operand of `matrix`."""
    for block in matrix.blocks(asm):
        values = source._replace(address=source.address + block.start * source.dtype.size)
        _scale_block(Vectors(asm), block.matrix, values, left + block.left_offset)


def _scale_block(v: Vectors, block: Matrix, source: Array, left: Int) -> None:
    asm, integers = v.asm, Array(left, block.format.left)
    step_place = left.at(block.left_step_offset)

    def total(term: Callable[[Vec], Vec], chains: int = 1) -> Vec:
        return _fold(v, source, block.depth, term, Vec.__add__, chains)

    squares = total(_square, _CHAINS)
    one = squares.v
    step = one.sqrt(squares) * (1 / LEFT_NORM)
    low, high = (int.from_bytes(F32.encode(bound), "little") for bound in _SAFE_SQUARES)
    bits = _bits(squares)
    is_unsafe = bits.at_least(low).at_most(high) != bits
    with asm.when(is_unsafe, "safe_squares"):
        one.store(step_place, one.where(squares > 1, 1 / _RESCUE, _RESCUE))
        factor = v.broadcast(step_place)
        norm = one.sqrt(total(lambda x: _square(x * factor)))
        step.set(one.maximum(_SMALLEST_NORMAL, norm * (1 / LEFT_NORM) / factor))
    one.store(step_place, step)
    scale = _in_every_lane(v, 1 / step)
    for span in spans(v, block.depth, interleave=2):
        rounded = _rounded(span.load(source) * scale)
        rounded.v.store(span.place(integers), rounded, integers.dtype)
    with asm.when(_bits(step) == _EXPONENT, "finite"):
        asm.comment("one infinity gives its sign to each sum; several may cancel, so give NaN")
        for span in spans(v, block.depth):
            span.store(integers, _sign_if_infinite(span.load(source)))
        count = total(lambda x: abs(_sign_if_infinite(x)))
        one.store(step_place, one.where(count > 1, math.nan, math.inf))


def normalise_row(v: Vectors, source: Array, target: Array, count: int) -> None:
    """Store a row divided by a power of two near its largest value, and after it that divisor."""
    largest = _fold(v, source, count, abs, lambda a, b: a.v.maximum(b, a), _CHAINS)
    one = largest.v
    divisor = one.clamp(largest & one.bits(_EXPONENT), _SMALLEST_NORMAL, _LARGEST_POWER)
    one.store(target.address.at(target.offset + count, 4), divisor)
    scale = _in_every_lane(v, 1 / divisor)
    for span in spans(v, count, interleave=2):
        span.store(target, span.load(source) * scale)


def scale_columns(
    v: Vectors,
    source: Rows,
    count: Int,
    vectors: int,
    pairs: Rows,
    steps: Int,
    norm: int,
    *,
    factors: Rows | None = None,
    totals: Sequence[Vec] = (),
    keep_signs: bool = False,
) -> None:
    """Store `count` rows of some whole vectors as `[count / 2][column][2]`, and a row of steps.

    Each row is added to any `totals`, and then multiplied by its entry in any `factors`.
    With `keep_signs` only zero becomes zero, so that a product with infinity is not NaN.
    """
    asm, offsets = v.asm, range(0, vectors * v.width, v.width)
    cursors = [rows._replace(address=asm.integer()) for rows in (source, factors) if rows]

    def rewind() -> None:
        for cursor, rows in zip(cursors, filter(None, (source, factors))):
            cursor.address.set(rows.address)

    def next_row(sums: Sequence[Vec] = ()) -> list[Vec]:
        row = [v.load(cursors[0].address.at(offset)) for offset in offsets]
        for total, values in zip(sums, row):
            total += values
        if factors:
            factor = v.broadcast(cursors[1].address.at())
            row = [values * factor for values in row]
        for cursor in cursors:
            cursor.address.__iadd__(cursor.stride)
        return row

    squares, largest = ([v.zeros() for _ in offsets] for _ in range(2))
    rewind()
    with asm.repeat(count, "norms"):
        for values, total, most in zip(next_row(totals), squares, largest, strict=True):
            total.add_product(values, values)
            v.arithmetic("MAX", most, abs(values), into=most)
    scales = []
    for offset, total, most in zip(offsets, squares, largest, strict=True):
        is_unsafe = (total < _SAFE_SQUARES[0]) | (total > _SAFE_SQUARES[1])
        bound = most * (v.sqrt(v.unary("CVTDQ2PS", v.of(S32).broadcast(count))) * (1 / norm))
        step = v.where(is_unsafe, bound, v.sqrt(total) * (1 / norm))
        step = v.maximum(v.maximum(most * (1 / LEFT_NORM), _SMALLEST_NORMAL), step)
        v.store(steps.at(offset), step + (step - step))  # NaN for infinity, whose sign is lost
        scales.append(1 / step)

    def next_integers() -> list[Vec]:
        row = [values * scale for values, scale in zip(next_row(), scales, strict=True)]
        if keep_signs:
            row = [v.where(x == 0, x, v.maximum(abs(x), 1) | (x & -0.0)) for x in row]
        return [*map(_rounded, row)]

    rewind()
    target = pairs.address.copy()
    with asm.repeat(count // 2, "pairs"):
        for offset, low, high in zip(offsets, next_integers(), next_integers(), strict=True):
            low.v.store(target.at(offset), (low & 0xFFFF) | (high << 16))
        target += pairs.stride
    with asm.when(count & 1 != 0, "even"):
        for offset, low in zip(offsets, next_integers(), strict=True):
            low.v.store(target.at(offset), low & 0xFFFF)


def _fold(
    v: Vectors,
    source: Array,
    count: int,
    term: Callable[[Vec], Vec],
    combine: Callable[[Vec, Vec], Vec],
    chains: int,
) -> Vec:
    """Combine a term of each element, in one lane. The term of zero must change nothing."""
    partials = [v.zeros() for _ in range(min(chains, -(-count // v.lanes)))]
    for index, span in enumerate(spans(v, count, interleave=chains)):
        partial = partials[index % len(partials)]
        partial.set(combine(partial, term(v.widened(span.load(source)))))
    while len(partials) > 1:
        partials = [*partials[2:], combine(*partials[:2])]
    return v.fold(partials[0], combine)


def _square(x: Vec) -> Vec:
    return x * x


def _sign_if_infinite(x: Vec) -> Vec:
    return x.v.where(abs(x) == math.inf, x.v.clamp(x, -1, 1), 0)


def _rounded(x: Vec) -> Vec:
    return x.v.of(S32).unary("CVTPS2DQ", x)


def _bits(first_lane: Vec) -> Int:
    bits = first_lane.v.asm.integer(0)
    first_lane.v.asm.simd("MOVD", bits.low(4), first_lane)
    return bits


def _in_every_lane(v: Vectors, first_lane: Vec) -> Vec:
    if v.isa.avx2:
        return v.unary("BROADCASTSS", first_lane)
    four = first_lane.v.op("SHUFPS", first_lane, first_lane, 0)
    return four if v.width == 16 else v.join(four, four)
