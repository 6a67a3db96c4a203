"""What follows from a convolution's config on an ISA: its passes, and its layout in scratch."""

from typing import NamedTuple

from jitgen.dtypes import BF16, F32, S16, DType
from jitgen.isa import CACHE_LINE, Isa
from jitgen.kernels.conv.config import (
    ALIASING_PITCH,
    POINTWISE_ROWS,
    ConvConfig,
    Path,
    Tiling,
    ToomCook,
    packing_for,
    round_up,
    tiling_for,
    unaliased,
)
from jitgen.kernels.gemm.matrix import Matrix, row_stride

_DEEPEST_POINTWISE = 256  # a deeper strip leaves L1, and transposing costs little beside it
_SCALED_RUN_ALIGNMENT = 32  # bytes of the widest store of int16
_FITS_BESIDE_TILE = 2  # operations of at most this cost make do with the spare registers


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
        return unaliased(self.products_bytes + (pitch if self.stages else 0))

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
        return unaliased(round_up(4 * values, CACHE_LINE), ALIASING_PITCH // 2)

    @property
    def products_pitch(self) -> int:
        """The bytes of one tile's products at one point."""
        return unaliased(self.tiling.buffer_pitch, ALIASING_PITCH // 4)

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
    return Pipeline(config, tiling_for(config.layer, isa), packing_for(config.layer, isa))
