"""What a convolution kernel is specialised on, and how its channels are laid over vectors."""

import math
from enum import Enum
from typing import NamedTuple

from jitgen.dtypes import BF16, F32, S16, DType
from jitgen.isa import Isa
from jitgen.kernels.conv.fusion import Fusion
from jitgen.kernels.conv.transforms import Transform
from jitgen.kernels.gemm.formats import Format, format_for
from jitgen.kernels.gemm.matrix import Matrix, row_stride
from jitgen.kernels.gemm.tile import CACHE_LINE

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
WIDEST_SECTION = 128  # channels
LONGEST_SCALED_RUN = 512  # that `scale_row` gives one step

PLANAR_ROWS = POINTWISE_ROWS = 4
_SPREAD_ROWS = 6
_DEEPEST_POINTWISE = 256  # a deeper strip leaves L1, and transposing costs little beside it
_SCALED_RUN_ALIGNMENT = 32  # bytes of the widest store of int16
_FITS_BESIDE_TILE = 2  # operations of at most this cost make do with the spare registers
_ALIASING_PITCH = 1024  # lines this far apart compete for a few sets of L1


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
        return _unaliased(self.steps * self.step_bytes)

    @property
    def input_channels(self) -> int:
        """Those that a section reads."""
        return self.section if self.path is Path.DEPTHWISE else self.bundle * self.depth

    @property
    def buffer_pitch(self) -> int:
        """The bytes of one pixel's sums."""
        return 4 * round_up(self.section, self.format.lanes)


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


class Pipeline(NamedTuple):
    """The passes that a kernel makes over each block, and the pitches of what lies between them."""

    config: ConvConfig
    tiling: Tiling
    packing: Tiling  # that inputs and weights are laid out for; another only if it spreads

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
            or bool(config.layer.toom_cook or config.pre_ops.graph)
            or config.padding_mode != "zeros"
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
    def stages_padding(self) -> bool:
        """Whether tiles may read the padding, rather than leave out the taps that meet it."""
        return self.stages and self.tiling.path is not Path.SPREAD

    @property
    def products_bytes(self) -> int:
        """What a staged pixel holds before its channels."""
        if self.tiling.path is not Path.SPREAD:
            return 0
        return 4 * round_up(self.packing.columns, self.packing.format.lanes)

    @property
    def planes(self) -> int:
        """Those that the planar path stages."""
        return self.packing.columns if self.config.layer.spreads else self.tiling.depth

    @property
    def buffers(self) -> bool:
        """Whether sums wait in scratch for a finishing pass, rather than go straight out."""
        config, tiling, _ = self
        return not (config.result_last or tiling.path is Path.PLANAR) or self._needs_finishing

    @property
    def _needs_finishing(self) -> bool:
        config = self.config
        return (
            config.result != self.finished
            or bool(config.layer.toom_cook or config.post_ops.graph.inputs)
            or config.post_ops.graph.highest_cost > _FITS_BESIDE_TILE
        )

    @property
    def keeps_planes(self) -> bool:
        """Whether a block of long planes is left to `Pointwise`."""
        config, tiling, _ = self
        return (
            config.pointwise
            and not (config.source_last or config.result_last or config.pre_ops.graph)
            and not (config.scaled or self._needs_finishing)
            and config.source == config.layer.weights == F32
            and tiling.path is Path.CHANNELS
            and tiling.bundle == 1
            and tiling.columns % POINTWISE_ROWS == 0
            and tiling.depth <= _DEEPEST_POINTWISE
        )

    @property
    def finished(self) -> DType:
        """The lanes that leave a tile: integer sums stay exact unless they are scaled."""
        return F32 if self.config.scaled else self.tiling.format.sums

    @property
    def staged_pitch(self) -> int:
        """The bytes from one staged pixel to the next."""
        tiling = self.packing
        if tiling.path is Path.PLANAR:
            return 4
        if self.adjacent_groups > 1:
            return 4 * tiling.depth
        pitch = round_up(tiling.input_channels, tiling.format.lanes) * tiling.staged.size
        return _unaliased(self.products_bytes + (pitch if self.stages else 0))

    # What follows is for Toom-Cook.

    @property
    def toom_cook(self) -> ToomCook:
        assert self.config.layer.toom_cook is not None
        return self.config.layer.toom_cook

    @property
    def adjacent_groups(self) -> int:
        """Narrow pixels are staged without gaps, so that a vector holds several tap groups."""
        method, tiling = self.config.layer.toom_cook, self.tiling
        return method.input_phases if method and tiling.depth < tiling.format.lanes else 1

    @property
    def loop_depth(self) -> int:
        """The products at each point are counted in trips of this depth."""
        return self.toom_cook.run_depth or self.adjacent_groups * self.tiling.depth

    @property
    def runs(self) -> int:
        """The most trips that a product has."""
        return self.toom_cook.tap_groups * self.tiling.depth // self.loop_depth

    @property
    def trip(self) -> Tiling:
        """The operands of one trip."""
        format = self.tiling.format
        if self.toom_cook.in_int16:
            format = format._replace(weights=S16, left=S16)
        return self.tiling._replace(format=format, depth=self.loop_depth)

    @property
    def scaled_run(self) -> Matrix:
        """One run of a panel in int16."""
        return Matrix(self.trip.format, self.loop_depth, self.tiling.panel)

    @property
    def scaled_run_pitch(self) -> int:
        """The bytes of one run of a tile's inputs in int16, with its step."""
        return round_up(self.scaled_run.left_bytes, _SCALED_RUN_ALIGNMENT)

    @property
    def left_pitch(self) -> int:
        """The bytes of one tile's inputs at one point, as they are multiplied."""
        if not self.toom_cook.in_int16:
            return self.transformed_pitch
        return row_stride(self.runs * self.scaled_run_pitch)

    @property
    def transformed_pitch(self) -> int:
        """The same in float32, which is stored in whole vectors."""
        depth, lanes = self.tiling.depth, self.tiling.format.lanes
        values = self.toom_cook.tap_groups * depth + -(self.adjacent_groups * depth) % lanes
        return _unaliased(round_up(4 * values, CACHE_LINE), _ALIASING_PITCH // 2)

    @property
    def products_pitch(self) -> int:
        """The bytes of one tile's products at one point."""
        return _unaliased(self.tiling.buffer_pitch, _ALIASING_PITCH // 4)

    @property
    def between_passes_pitch(self) -> int:
        """The bytes of each point of a tile that is transformed along one of its two axes."""
        channels = max(self.adjacent_groups * self.tiling.depth, self.tiling.section)
        return round_up(4 * channels, CACHE_LINE) | CACHE_LINE

    @property
    def transformed_panel_bytes(self) -> int:
        """The size of one panel's weights at one point, in float32."""
        return self.toom_cook.tap_groups * self.tiling.depth * self.tiling.step_bytes

    @property
    def right_panel_bytes(self) -> int:
        """The same as they are multiplied. In int16, a row of steps ends each run."""
        if not self.toom_cook.in_int16:
            return self.transformed_panel_bytes
        return self.runs * (self.trip.steps + 1) * self.trip.step_bytes


def pipeline_for(config: ConvConfig, isa: Isa) -> Pipeline:
    layer = config.layer
    tiling = packing = _tiling(layer, isa)
    if layer.path is Path.SPREAD:
        packing = _channels_tiling(layer._replace(columns=layer.taps * layer.columns), isa)
    elif layer.spreads_planes:
        columns = layer.taps * layer.columns
        format = format_of(layer, isa)._replace(vectors=2)
        rows = _even_share(columns, _SPREAD_ROWS * isa.vector_registers // 16, 1)
        packing = tiling._replace(format=format, columns=columns, panel=rows, section=columns)
    return Pipeline(config, tiling, packing)


def format_of(layer: Layer, isa: Isa) -> Format:
    return format_for(layer.weights, isa, signed=layer.signed)


def round_up(number: int, unit: int) -> int:
    return (number + unit - 1) // unit * unit


def _tiling(layer: Layer, isa: Isa) -> Tiling:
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


def _channels_tiling(layer: Layer, isa: Isa) -> Tiling:
    groups, depth, columns = layer[:3]
    format = _narrowed(format_of(layer, isa), columns)
    panel = _even_share(columns, format.lanes * (4 if isa.avx512 else 2), format.lanes)
    section = _even_share(columns, WIDEST_SECTION, panel)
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


def _unaliased(pitch: int, aliasing: int = _ALIASING_PITCH) -> int:
    return pitch + CACHE_LINE * (pitch % aliasing == 0)
