"""The trans kernel: it stages an image as blocks of channels, with zeros in all the padding."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, S32, U8, DType
from jitgen.isa import Isa
from jitgen.simd.conversion import round_to
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.vectors import Vec, Vectors

_MOVES_PER_TRIP = 4
_SMALL_PIXEL_BYTES = 64
_MOST_STREAMS = 8  # blocks that are written side by side, so that the image is read in order
_STREAMS_BYTES = 1024


class Pixel(NamedTuple):
    """How one pixel is staged: `channels` values are copied, and zeros complete the `block`."""

    source: DType
    target: DType
    channels: int
    block: int
    precision: DType = F32  # that floats are rounded to when they are converted
    pre_ops: Callable[[Span, Vec], Vec] | None = None

    @property
    def block_bytes(self) -> int:
        return self.block * self.target.size

    @property
    def converts(self) -> bool:
        return self.source != self.target or self.rounds or self.pre_ops is not None

    @property
    def rounds(self) -> bool:
        is_rounded = self.precision == self.source and self.pre_ops is None
        return not is_rounded and self.precision not in (F32, self.target)

    def lanes(self, asm: Assembler) -> Vectors:
        """The 32-bit lanes that values are converted in."""
        return Vectors(asm, F32 if self.source.is_float else S32)

    def read(self, span: Span, source: Array) -> Vec:
        values = self.pre_ops(span, span.load(source)) if self.pre_ops else span.load(source)
        return round_to(values, self.precision) if self.rounds else values


class _Run(NamedTuple):
    """One row of staged pixels: zeros, then copies, then zeros. Any count may be 0."""

    left: Int
    columns: Int
    right: Int


class TransConfig(NamedTuple):
    dtype: DType
    channels: int
    block: int


class TransArguments(NamedTuple):
    source: int
    target: int
    source_row_bytes: int
    target_block_bytes: int
    top: int
    rows: int
    bottom: int
    left: int
    columns: int
    right: int


def generate(config: TransConfig, isa: Isa) -> Kernel:
    asm = Assembler("conv_bwd_trans", isa, TransArguments)
    dtype, channels, block = config
    block_bytes = block * dtype.size
    whole = Pixel(dtype, dtype, block, block)
    streams = max(1, min(_MOST_STREAMS, _STREAMS_BYTES // block_bytes))
    passes, rest = divmod(channels, streams * block)
    # Only the very last block can be short of channels.
    last = [whole._replace(channels=min(block, rest - first)) for first in range(0, rest, block)]
    width = asm.args.left + asm.args["columns"] + asm.args["right"]
    source_row, target_row = asm.args.source, asm.args.target
    end = asm.args.rows
    for row in asm.range(-asm.args.top, end + asm.args["bottom"], name="rows"):
        run = _Run(width.copy(), asm.integer(0), asm.integer(0))
        source, target = source_row.copy(), target_row.copy()
        with asm.when(row >= 0, "top_padding"), asm.when(row < end, "bottom_padding"):
            for field, count in zip(_Run._fields, run, strict=True):
                count.set(asm.args[field])
            source_row += asm.args["source_row_bytes"]
        for trips, blocks in filter(all, [(passes, [whole] * streams), (1, last)]):
            with asm.repeat(trips, "blocks"):
                targets = []
                for _ in blocks:
                    targets.append(target.copy())
                    target += asm.args["target_block_bytes"]
                _stage_run(asm, blocks, run, source, channels * dtype.size, targets)
                source += len(blocks) * block_bytes
        target_row += width * block_bytes
    return asm.finish()


def _stage_run(
    asm: Assembler,
    blocks: Sequence[Pixel],
    run: _Run,
    source: Int,
    source_pitch: int,
    targets: Sequence[Int],
) -> None:
    """Stage a run of consecutive blocks, whose first copied pixel is at `source`.

    Each of the `targets` moves from its block's first staged pixel to past the last.
    """
    source, pixel = source.copy(), blocks[0]
    _zero_pixels(asm, pixel, run.left, targets)
    small = len(blocks) * pixel.block_bytes <= _SMALL_PIXEL_BYTES
    for together, trips in unrolled(run.columns, _MOVES_PER_TRIP if small else 1):
        with asm.repeat(trips, "copied_columns"):
            for column, (index, target) in product(range(together), enumerate(targets)):
                read = column * source_pitch + index * pixel.block * pixel.source.size
                copy_pixel(
                    asm,
                    blocks[index],
                    Array(source, U8, read),
                    Array(target, U8, column * pixel.block_bytes),
                )
            source += together * source_pitch
            for target in targets:
                target += together * pixel.block_bytes
    _zero_pixels(asm, pixel, run.right, targets)


def unrolled(count: Int, together: int) -> Iterator[tuple[int, Int]]:
    """The loops that cover `count` steps, as (steps a trip, trips)."""
    yield together, count // together
    if together > 1:
        yield 1, count % together


def _zero_pixels(asm: Assembler, pixel: Pixel, count: Int, targets: Sequence[Int]) -> None:
    v = Vectors(asm, U8)
    zeros = v.zeros()
    with asm.repeat(count, "zero_columns"):
        for target in targets:
            for span in spans(v, pixel.block_bytes, interleave=_MOVES_PER_TRIP):
                span.store(Array(target, U8), zeros)
            target += pixel.block_bytes


def copy_pixel(asm: Assembler, pixel: Pixel, source: Array, target: Array) -> None:
    """Both arrays count bytes."""
    if pixel.converts:
        v = pixel.lanes(asm)
    else:
        v, size = Vectors(asm, U8), pixel.source.size
        pixel = Pixel(U8, U8, pixel.channels * size, pixel.block * size)
    read = Array(source.address, pixel.source, source.offset // pixel.source.size)
    written = Array(target.address, pixel.target, target.offset // pixel.target.size)
    done = pixel.channels - pixel.channels % v.lanes
    for span in spans(v, done, interleave=_MOVES_PER_TRIP):
        span.store(written, pixel.read(span, read))
    if done < pixel.channels:
        # The channel tail masks the load, which brings zeros; the block tail masks the store.
        stored = min(v.lanes, pixel.block - done)
        span = Span(v.fitting(stored), done)
        span.store(written, pixel.read(Span(span.v.first(pixel.channels - done), done), read))
        done += stored
    for span in spans(v, pixel.block - done, interleave=_MOVES_PER_TRIP):
        span.store(written.skip(done), span.v.zeros())
