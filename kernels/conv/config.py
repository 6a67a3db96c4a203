"""What a convolution kernel is specialised on, and how its channels are laid over vectors."""

from enum import Enum
from typing import NamedTuple

from jitgen.dtypes import BF16, F32, S16, DType
from jitgen.expr.post_ops import NO_POST_OPS, PostOpGraph
from jitgen.isa import Isa
from jitgen.kernels.gemm.formats import Format, format_for
from jitgen.kernels.gemm.tile import CACHE_LINE

_DEPTHWISE_SECTION = 128
_PLANAR_ROWS = 4
_FITS_BESIDE_TILE = 2  # operations of at most this cost make do with the spare registers
_ALIASING_PITCH = 1024  # lines this far apart compete for a few sets of L1


class Path(Enum):
    """What the lanes of a vector hold."""

    CHANNELS = "output channels of one group"
    DEPTHWISE = "groups of one channel each"
    PLANAR = "neighbouring pixels of one output channel"
    SPREAD = "every tap of a few output channels"


class Layer(NamedTuple):
    groups: int
    depth: int  # input channels of a group
    columns: int  # output channels of a group
    weights: DType = F32
    signed: bool = False  # whether int8 weights meet s8 values rather than u8
    path: Path = Path.CHANNELS
    taps: int = 1  # only the spread path is specialised on them


class Tiling(NamedTuple):
    """A layer on an ISA. A section is as many output channels as are computed together.

    Packed weights are `[group][section][tap][depth / lane group][column][lane group]`. The
    depthwise path sees one group of depth 1, whose columns are the channels.
    """

    path: Path
    format: Format
    groups: int
    depth: int
    columns: int
    section: int

    @property
    def sections(self) -> int:
        """Those of one group."""
        return -(-self.columns // self.section)

    @property
    def last_section(self) -> int:
        return self.columns - (self.sections - 1) * self.section

    @property
    def staged(self) -> DType:
        return self.format.left if self.path is Path.CHANNELS else self.format.sums

    @property
    def packed(self) -> DType:
        return self.format.weights if self.path is Path.CHANNELS else self.format.sums

    @property
    def lane_group(self) -> int:
        return self.format.group if self.path is Path.CHANNELS else 1

    @property
    def steps(self) -> int:
        """The lane groups along the depth."""
        return -(-self.depth // self.lane_group)

    @property
    def step_bytes(self) -> int:
        return self.section * self.lane_group * self.packed.size

    @property
    def tap_bytes(self) -> int:
        size = self.steps * self.step_bytes
        return size + CACHE_LINE * (size % _ALIASING_PITCH == 0)

    @property
    def staged_channels(self) -> int:
        return self.section if self.path is Path.DEPTHWISE else self.steps * self.lane_group

    @property
    def buffer_pitch(self) -> int:
        """The bytes of one pixel's sums."""
        return 4 * _round_up(self.section, self.format.lanes)


class ConvConfig(NamedTuple):
    layer: Layer
    rank: int = 2
    source: DType = F32
    result: DType = F32
    source_last: bool = True  # whether a pixel's channels are adjacent
    result_last: bool = True
    scaled: bool = False
    post_ops: PostOpGraph = NO_POST_OPS
    operands_vary: tuple[bool, ...] = ()  # along the result's last axis, for each binary post-op


class Shape(NamedTuple):
    """A config on an ISA: the steps that its kernel takes, and the pitches between them."""

    config: ConvConfig
    tiling: Tiling
    packing: Tiling  # that inputs and weights are laid out for; another only on the spread path

    @property
    def precision(self) -> DType:
        """What inputs are rounded to before they are multiplied."""
        return BF16 if self.config.layer.weights == BF16 else F32

    @property
    def stages(self) -> bool:
        """Whether the input is copied first. Tiles read it in place when they can."""
        config, _, tiling = self
        return (
            tiling.path is Path.PLANAR
            or not config.source_last
            or config.source != tiling.staged
            or self.precision not in (F32, config.source)
            or tiling.depth % tiling.lane_group != 0
        )

    @property
    def reads_scratch(self) -> bool:
        """Whether the taps' offsets are into scratch, rather than into the input itself."""
        return self.stages or self.tiling.path is Path.SPREAD

    @property
    def products_bytes(self) -> int:
        """What a staged pixel holds before its channels."""
        if self.tiling.path is not Path.SPREAD:
            return 0
        return 4 * _round_up(self.packing.columns, self.packing.format.lanes)

    @property
    def buffers(self) -> bool:
        """Whether sums wait in scratch for a finishing pass, rather than go straight out."""
        config, tiling, _ = self
        return (
            not (config.result_last or tiling.path is Path.PLANAR)
            or config.result != self.finished
            or bool(config.post_ops.inputs)
            or config.post_ops.highest_cost > _FITS_BESIDE_TILE
        )

    @property
    def finished(self) -> DType:
        """The lanes that leave a tile: integer sums stay exact unless they are scaled."""
        return F32 if self.config.scaled else self.tiling.format.sums

    @property
    def source_pitch(self) -> int:
        layer = self.config.layer
        return layer.groups * layer.depth * self.config.source.size

    @property
    def staged_pitch(self) -> int:
        """The bytes from one staged pixel to the next."""
        tiling = self.packing
        if tiling.path is Path.PLANAR:
            return 4
        pitch = _round_up(tiling.staged_channels, tiling.format.lanes) * tiling.staged.size
        pitch = self.products_bytes + (pitch if self.stages else 0)
        return pitch + CACHE_LINE * (pitch % _ALIASING_PITCH == 0)


def shape_for(config: ConvConfig, isa: Isa) -> Shape:
    layer = config.layer
    tiling = packing = _tiling(layer, isa)
    if layer.path is Path.SPREAD:
        packing = _tiling(
            layer._replace(columns=layer.taps * layer.columns, path=Path.CHANNELS), isa
        )
    return Shape(config, tiling, packing)


def format_of(layer: Layer, isa: Isa) -> Format:
    return format_for(layer.weights, isa, signed=layer.signed)


def _tiling(layer: Layer, isa: Isa) -> Tiling:
    groups, depth, columns, weights, _, path, _ = layer
    format, vectors = format_of(layer, isa), 4 if isa.avx512 else 2
    if path in (Path.CHANNELS, Path.SPREAD):
        format = _narrowed(format, columns)
        section = _even_share(columns, format.lanes * vectors, format.lanes)
        format = format._replace(vectors=section // format.lanes)
        return Tiling(path, format, groups, depth, columns, section)

    # The other paths widen both operands to whole lanes. An integer's upper half meets a zero.
    format = format_for(F32 if weights.is_float else S16, isa)
    if path is Path.DEPTHWISE:
        format = _narrowed(format, groups)._replace(vectors=vectors)
        section = _even_share(groups, _DEPTHWISE_SECTION, format.lanes)
        return Tiling(path, format, 1, 1, groups, section)
    section = _even_share(columns, _PLANAR_ROWS, 1)
    if section == 1:  # bound by unaligned loads, and every one of 64 bytes would split a line
        format = format._replace(width=min(format.width, 32), vectors=8)
    else:
        spare_registers = isa.vector_registers - (1 if isa.avx2 and weights.is_float else 2)
        format = format._replace(vectors=min(4, (spare_registers - min(section, 3)) // section))
    return Tiling(path, format, groups, depth, columns, section)


def _narrowed(format: Format, columns: int) -> Format:
    fitting = max(16, 4 << (columns - 1).bit_length())
    return format._replace(width=min(format.width, fitting))


def _even_share(total: int, most: int, unit: int) -> int:
    """The least multiple of `unit` that covers `total` in as few parts as `most` does."""
    parts = -(-total // most)
    return _round_up(-(-total // parts), unit)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
