"""What a convolution kernel is specialised on, and how its channels are laid over vectors."""

import math
from enum import Enum
from typing import NamedTuple

from jitgen.dtypes import F32, S16, DType
from jitgen.isa import CACHE_LINE, Isa
from jitgen.kernels.conv.fusion import Fusion
from jitgen.kernels.conv.transforms import Transform
from jitgen.kernels.gemm.formats import Format, format_for

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
WIDEST_SECTION = 128  # channels
_SHARED_DEPTH = 1024  # from which one panel, even on one pixel, is work enough for a thread
LONGEST_SCALED_RUN = 512  # that `scale_row` gives one step

PLANAR_ROWS = POINTWISE_ROWS = 4
_SPREAD_ROWS = 6
ALIASING_PITCH = 1024  # lines this far apart compete for a few sets of L1


class Path(Enum):
    """What the lanes of a vector hold."""

    CHANNELS = "output channels of one group"
    DEPTHWISE = "groups of one channel each"
    PLANAR = "neighbouring pixels of one output channel"
    SPREAD = "every tap of a few output channels"


class ToomCook(NamedTuple):
    transforms: tuple[Transform, ...]  # for each spatial axis
    tap_groups: int  # each is transformed on its own, and lengthens the products' depth
    input_phases: int = 1  # of the last axis: its stride, if it is transformed
    # The transforms amplify rounding, and short sums have less. So a tile may add up its products
    # in runs of this depth, which divides the layer's.
    run_depth: int = 0
    # Whether the products are of int16. Each run then has scales of its own, and may span tap
    # groups. With F(1, 1) on every axis, that is the direct method.
    in_int16: bool = False

    @property
    def points(self) -> int:
        return math.prod(transform.points for transform in self.transforms)

    def __str__(self) -> str:
        used = " x ".join(str(transform) for transform in self.transforms if transform.points > 1)
        name = f"Toom-Cook {used}; tap groups: {self.tap_groups}" if used else "direct method"
        return f"{name}; int16 products in runs of {self.run_depth}" if self.in_int16 else name


class Layer(NamedTuple):
    groups: int
    depth: int  # input channels of a group
    columns: int  # output channels of a group
    weights: DType = F32
    signed: bool = False  # whether int8 weights meet s8 values rather than u8
    path: Path = Path.CHANNELS
    taps: int = 1  # only a layer that spreads is specialised on them
    toom_cook: ToomCook | None = None
    # Whether the planar path spreads: it then reads float32 input in place, and stages a plane of
    # products for each tap and output channel.
    spreads_planes: bool = False

    @property
    def spreads(self) -> bool:
        """Whether each input is first multiplied by every tap, and outputs then only add."""
        return self.path is Path.SPREAD or self.spreads_planes


class Tiling(NamedTuple):
    """A layer's channels on an ISA.

    A panel is the output channels of one register tile, and a section is the panels that are
    finished together. Packed weights are `[group][panel][tap][depth / lane group][column][lane
    group]`. The depthwise path sees one group of depth 1, whose columns are the channels.
    """

    path: Path
    format: Format
    groups: int
    depth: int
    columns: int
    panel: int
    section: int
    bundle: int = 1  # of the layer's groups that count as one here, and take a panel each

    @property
    def panels(self) -> int:
        """Those of one group."""
        return -(-self.columns // self.panel)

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
        return self.panel * self.lane_group * self.packed.size

    @property
    def tap_bytes(self) -> int:
        return unaliased(self.steps * self.step_bytes)

    @property
    def input_channels(self) -> int:
        """Those that a section reads."""
        return self.section if self.path is Path.DEPTHWISE else self.bundle * self.depth

    @property
    def buffer_pitch(self) -> int:
        """The bytes of one pixel's sums."""
        return 4 * round_up(self.section, self.format.lanes)


class Window(NamedTuple):
    """The taps of one phase of the last axis, where they read adjacent inputs."""

    taps: int
    stride: int
    tap_period: int  # how far apart they are among all the taps


class ConvConfig(NamedTuple):
    layer: Layer
    rank: int = 2
    transposed: bool = False
    source: DType = F32
    result: DType = F32
    source_last: bool = True  # whether a pixel's channels are adjacent
    result_last: bool = True
    scaled: bool = False
    padding_mode: str = "zeros"
    pre_ops: Fusion = Fusion()
    post_ops: Fusion = Fusion()
    pointwise: bool = False  # whether each output pixel reads only the input at its own place
    window: Window | None = None  # that a depthwise layer's tiles slide


def format_of(layer: Layer, isa: Isa) -> Format:
    return format_for(layer.weights, isa, signed=layer.signed)


def round_up(number: int, unit: int) -> int:
    return (number + unit - 1) // unit * unit


def tiling_for(layer: Layer, isa: Isa) -> Tiling:
    groups, depth, columns, weights, _, path, *_ = layer
    if path is Path.SPREAD:
        return _channels_tiling(layer, isa)._replace(path=path)
    if path is Path.CHANNELS:
        tiling = _channels_tiling(layer, isa)
        return tiling if layer.toom_cook else _bundled(tiling)

    # The other paths widen both operands to whole lanes. An integer's upper half meets a zero.
    format = format_for(F32 if weights.is_float else S16, isa)
    if path is Path.DEPTHWISE:
        format = _narrowed(format, groups)._replace(vectors=4 if isa.avx512 else 2)
        section = _even_share(groups, WIDEST_SECTION, format.lanes)
        return Tiling(path, format, 1, 1, groups, section, section)
    section = _even_share(columns, PLANAR_ROWS, 1)
    if section == 1:  # bound by unaligned loads, and every one of 64 bytes would split a line
        format = format._replace(width=min(format.width, 32), vectors=8)
    else:
        spare_registers = isa.vector_registers - (1 if isa.avx2 and weights.is_float else 2)
        format = format._replace(vectors=min(4, (spare_registers - min(section, 3)) // section))
    return Tiling(path, format, groups, depth, columns, section, section)


def packing_for(layer: Layer, isa: Isa) -> Tiling:
    """That of the products: a layer that spreads counts its taps among the columns."""
    tiling, columns = tiling_for(layer, isa), layer.taps * layer.columns
    if layer.path is Path.SPREAD:
        return _channels_tiling(layer._replace(columns=columns), isa)
    if layer.spreads_planes:
        format = format_of(layer, isa)._replace(vectors=2)
        rows = _even_share(columns, _SPREAD_ROWS * isa.vector_registers // 16, 1)
        return tiling._replace(format=format, columns=columns, panel=rows, section=columns)
    return tiling


def _channels_tiling(layer: Layer, isa: Isa) -> Tiling:
    groups, depth, columns = layer[:3]
    format = _narrowed(format_of(layer, isa), columns)
    panel = _even_share(columns, format.lanes * (4 if isa.avx512 else 2), format.lanes)
    section = panel if depth >= _SHARED_DEPTH else _even_share(columns, WIDEST_SECTION, panel)
    format = format._replace(vectors=panel // format.lanes)
    return Tiling(Path.CHANNELS, format, groups, depth, columns, panel, section)


def _bundled(tiling: Tiling) -> Tiling:
    """Take groups of one panel several at a time, so that each pass moves whole cache lines."""
    _, _, groups, depth, columns, panel, *_ = tiling
    if columns != panel or depth % tiling.lane_group:
        return tiling
    most = max(1, WIDEST_SECTION // max(depth, columns))
    bundle = max(count for count in range(1, most + 1) if groups % count == 0)
    section = bundle * columns
    return tiling._replace(groups=groups // bundle, columns=section, section=section, bundle=bundle)


def _narrowed(format: Format, columns: int) -> Format:
    fitting = max(16, 4 << (columns - 1).bit_length())
    return format._replace(width=min(format.width, fitting))


def _even_share(total: int, most: int, unit: int) -> int:
    """The least multiple of `unit` that covers `total` in as few parts as `most` does."""
    parts = -(-total // most)
    return round_up(-(-total // parts), unit)


def unaliased(pitch: int, aliasing: int = ALIASING_PITCH) -> int:
    return pitch + CACHE_LINE * (pitch % aliasing == 0)
