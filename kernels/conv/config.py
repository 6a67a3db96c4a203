"""What a convolution kernel is specialised on, and how its channels are laid over vectors."""

from enum import Enum
from typing import NamedTuple

from jitgen.dtypes import BF16, F32, S8, S16, DType
from jitgen.isa import Isa
from jitgen.kernels.gemm import CACHE_LINE, Format, format_for
from jitgen.post_ops import Chain

MAX_TILE_ROWS = 8  # each takes an address register

_DEPTHWISE_SECTION = 128
_PLANAR_ROWS = 4
_FEW_REGISTERS = frozenset({"relu", "clip", "linear", "square", "abs"})  # fit beside a full tile
_ALIASING_PITCH = 1024  # pixels this far apart compete for a few sets of L1


class Path(Enum):
    """What the lanes of a vector hold."""

    CHANNELS = "output channels of one group"
    DEPTHWISE = "groups of one channel each"
    PLANAR = "neighbouring pixels of one output channel"


class Layer(NamedTuple):
    groups: int
    depth: int  # input channels of a group
    columns: int  # output channels of a group
    weights: DType = F32
    signed: bool = False  # whether int8 weights meet s8 values rather than u8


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
        return self.steps * self.step_bytes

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
    chain: Chain = ()
    operands_vary: tuple[bool, ...] = ()  # along the result's last axis, for each binary post-op


class Shape(NamedTuple):
    """A config on an ISA: the steps that its kernel takes, and the pitches between them."""

    config: ConvConfig
    tiling: Tiling

    @property
    def precision(self) -> DType:
        """What inputs are rounded to before they are multiplied."""
        return BF16 if self.config.layer.weights == BF16 else F32

    @property
    def stages(self) -> bool:
        """Whether the input is copied first. Tiles read it in place when they can."""
        config, tiling = self
        return (
            tiling.path is Path.PLANAR
            or not config.source_last
            or config.source != tiling.staged
            or self.precision not in (F32, config.source)
            or tiling.depth % tiling.lane_group != 0
        )

    @property
    def buffers(self) -> bool:
        """Whether sums wait in scratch for a finishing pass, rather than go straight out."""
        config, tiling = self
        return (
            not (config.result_last or tiling.path is Path.PLANAR)
            or config.result != self.finished
            or any(step.name not in _FEW_REGISTERS for step in config.chain)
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
        tiling = self.tiling
        if tiling.path is Path.PLANAR:
            return 4
        pitch = _round_up(tiling.staged_channels, tiling.format.lanes) * tiling.staged.size
        return pitch + CACHE_LINE * (pitch % _ALIASING_PITCH == 0)


def tiling_for(layer: Layer, isa: Isa) -> Tiling:
    groups, depth, columns, weights, signed = layer
    format = format_for(weights, isa)
    if weights == S8 and signed:  # VPDPBUSD takes one operand as unsigned
        format = format._replace(left=S16, group=2)
    # The other two paths widen both operands to whole lanes. An integer's upper half meets a zero.
    whole_lanes = format_for(F32, isa) if weights.is_float else format._replace(left=S16, group=2)
    whole_lanes = whole_lanes._replace(weights=F32 if weights.is_float else S16)

    if depth == columns == 1 and groups >= 4:
        format = _narrowed(whole_lanes, groups)
        section = _even_share(groups, _DEPTHWISE_SECTION, format.lanes)
        return Tiling(
            Path.DEPTHWISE, format._replace(vectors=4 if isa.avx512 else 2), 1, 1, groups, section
        )
    if _planar_is_faster(layer, format):
        section = _even_share(columns, _PLANAR_ROWS, 1)
        spare_registers = isa.vector_registers - (1 if isa.avx2 and weights.is_float else 2)
        vectors = min(8 if section == 1 else 4, (spare_registers - min(section, 3)) // section)
        format = whole_lanes._replace(vectors=vectors)
        return Tiling(Path.PLANAR, format, groups, depth, columns, section)
    format = _narrowed(format, columns)
    section = _even_share(columns, format.lanes * (4 if isa.avx512 else 2), format.lanes)
    format = format._replace(vectors=section // format.lanes)
    return Tiling(Path.CHANNELS, format, groups, depth, columns, section)


def tile_heights(vectors: int, isa: Isa) -> tuple[int, ...]:
    """The rows of a full tile of this width, then of the tiles that finish a list of pixels."""
    if vectors <= (2 if isa.avx512 else 1):
        return MAX_TILE_ROWS, 4
    return (6, 4, 2) if isa.avx512 else (6, 4)


def _planar_is_faster(layer: Layer, format: Format) -> bool:
    """Compare the vector instructions of one pixel, for a typical four taps a phase."""
    products = 4 * layer.depth
    across_channels = -(-layer.columns // format.lanes) * (products / format.group + 2)
    across_pixels = layer.columns * (1.5 * products / format.lanes + 2) + layer.depth / 2
    return layer.columns <= 3 or across_pixels < across_channels


def _narrowed(format: Format, columns: int) -> Format:
    fitting = max(16, 4 << (columns - 1).bit_length())
    return format._replace(width=min(format.width, fitting))


def _even_share(total: int, most: int, unit: int) -> int:
    """The least multiple of `unit` that covers `total` in as few parts as `most` does."""
    parts = -(-total // most)
    return _round_up(-(-total // parts), unit)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
