"""Packing weights into the order in which the tiles read them."""

import math
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from jitgen.dtypes import S32
from jitgen.isa import CACHE_LINE
from jitgen.kernels.conv import packing
from jitgen.kernels.conv.config import ConvConfig, Path, round_up
from jitgen.kernels.conv.pipeline import Pipeline
from jitgen.kernels.conv.transforms import Transform
from jitgen.runtime.machine import arrays, cache
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.launch import run_once
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.sharing import share_out
from jitgen.runtime.machine.steps import Steps, View, c_strides
from jitgen.runtime.ops.conv import algorithms
from jitgen.runtime.ops.conv.geometry import Dimension

_BYTE_COST = 4
_SCALING_COST = 16  # of one weight


class Parameters(NamedTuple):
    weight: Array  # in PyTorch's layout
    bias: Array | None = None  # contiguous float32, for each output channel
    scales: Array | None = None


class Addresses(NamedTuple):
    bias: int
    scales: int
    packed: int
    transformed: int


class WeightLayout:
    """A layer's parameters in one buffer, with the parts that `Addresses` names."""

    def __init__(self, pipeline: Pipeline, dimensions: Sequence[Dimension], target: Target) -> None:
        self._pipeline, self._dimensions, self._target = pipeline, dimensions, target
        layer, tiling, packed = pipeline.config.layer, pipeline.tiling, pipeline.packing
        self._channels = layer.groups * layer.columns
        self._vector_bytes = round_up(4 * self._channels, CACHE_LINE) + CACHE_LINE
        # A layer that spreads counts its taps among the columns, and picks from a pixel's products.
        taps = math.prod(d.taps for d in dimensions) // layer.taps
        products_step = layer.columns * (1 if layer.spreads_planes else 4)
        self.tap_step = products_step if layer.spreads else tiling.tap_bytes
        self.panel_bytes = taps * packed.tap_bytes * (packed.panels // tiling.panels)
        self._packed_bytes = round_up(tiling.groups * tiling.panels * self.panel_bytes, CACHE_LINE)
        self.transformed_section_bytes = self._float_section_bytes = self._section_panels = 0
        if method := layer.toom_cook:
            points = math.prod(d.phases for d in dimensions) * method.points
            self._section_panels = points * (tiling.section // tiling.panel)
            self.transformed_section_bytes = self._section_panels * pipeline.right_panel_bytes
            self._float_section_bytes = self._section_panels * pipeline.transformed_panel_bytes
        self.transformed_bytes = tiling.groups * tiling.sections * self.transformed_section_bytes

    def nbytes(self, *, transformed: bool = True) -> int:
        return self.addresses(0).transformed + transformed * self.transformed_bytes

    def addresses(self, start: int) -> Addresses:
        packed = start + 2 * self._vector_bytes
        return Addresses(start, start + self._vector_bytes, packed, packed + self._packed_bytes)

    def packed(self, parameters: Parameters) -> Array:
        """A new buffer that holds them."""
        buffer = arrays.aligned_empty(self.nbytes(), np.uint8)
        run_once(self.pack, arrays.address(buffer), *parameters)
        return buffer

    def pack(
        self,
        steps: Steps,
        address: int,
        weight: View,
        bias: View | None,
        scales: View | None,
        *,
        transformed: bool = True,
    ) -> None:
        """Fill `nbytes` at an address that starts a cache line."""
        places = self.addresses(address)
        steps.clear(address, 2 * self._vector_bytes)
        if bias is not None:
            steps.copy(places.bias, bias.address, 4 * self._channels)
        if scales is not None or not self._pipeline.config.layer.weights.is_float:
            given = scales.address if scales else arrays.address(steps.keep(self._ones))
            steps.copy(places.scales, given, 4 * self._channels)
        self._copy(steps, weight, places.packed, backwards=False)
        if not (transformed and self.transformed_section_bytes):
            return
        floats, tiling = places, self._pipeline.tiling
        if in_int16 := self._pipeline.toom_cook.in_int16:
            size = tiling.groups * tiling.sections * self._float_section_bytes
            floats = places._replace(transformed=steps.scratch(size))
        self._transform(steps, floats, self._to_points, 1, 0, 0, backwards=False)
        if in_int16:
            self._scale(steps, floats.transformed, places.transformed)

    def unpack(self, steps: Steps, places: Addresses, parts: int, flag: int, weight: View) -> None:
        """Add up parts of transformed gradients into a dense float32 array.

        The word at `flag` is set if a result is not finite.
        """
        part_bytes = self.nbytes() - self.nbytes(transformed=False)
        self._transform(steps, places, self._from_points, parts, part_bytes, flag, backwards=True)
        self._copy(steps, weight, places.packed, backwards=True)

    def _copy(self, steps: Steps, weight: View, packed: int, *, backwards: bool) -> None:
        address, taps, *strides = self._arranged(steps, weight)
        config = packing.PackConfig(self._pipeline.packing, backwards)
        function = cache.load(packing.generate, config, self._target)
        self._run(steps, function, (address, packed, taps, *strides), self._packed_bytes)

    def _transform(
        self, steps: Steps, places: Addresses, table: Array, *parts: int, backwards: bool
    ) -> None:
        config = packing.PackConfig(self._pipeline.packing, backwards)
        function = cache.load(packing.generate_transform, config, self._target)
        sizes = self._pipeline.transformed_panel_bytes, self._float_section_bytes
        start = arrays.address(steps.keep(table))
        arguments = *places[2:], self.panel_bytes, *sizes, start, start + table.nbytes, *parts
        self._run(steps, function, arguments, self.nbytes() * parts[0])

    def _scale(self, steps: Steps, floats: int, scaled: int) -> None:
        pipeline, tiling = self._pipeline, self._pipeline.tiling
        function = cache.load(packing.generate_scale, pipeline.trip, self._target)
        runs = tiling.groups * tiling.sections * self._section_panels * pipeline.runs
        values = runs * pipeline.loop_depth * tiling.panel
        share_out(
            steps,
            function,
            runs,
            lambda *span: (*span, floats, scaled),
            _SCALING_COST * values,
            values,
        )

    def _run(self, steps: Steps, function: Function, arguments: Sequence[int], size: int) -> None:
        panels = self._pipeline.packing.groups * self._pipeline.packing.panels
        share_out(
            steps, function, panels, lambda *span: (*span, *arguments), _BYTE_COST * size, size // 4
        )

    def _arranged(self, steps: Steps, weight: View) -> tuple[int, ...]:
        """The weights' address and taps, and their steps by group, column, depth and tap."""
        config, _, tiling = self._pipeline
        groups, depth, columns = config.layer[:3]
        taps, dtype = math.prod([d.taps for d in self._dimensions]), NUMPY_TYPES[tiling.packed]
        if tiling.packed == S32:
            weight = steps.dense(steps.before(_low_halves, weight), weight.shape, dtype)
        elif weight.dtype != dtype or not weight.is_dense:
            weight = steps.converted(weight, dtype)
        if config.layer.spreads:
            by_tap = steps.before(partial(_taps_as_columns, config), weight)
            shape = groups, taps * columns, depth, 1
            return steps.dense(by_tap, shape, dtype).address, 1, *c_strides(shape, dtype.itemsize)
        address = weight.address
        if config.transposed:  # the taps are read backwards
            group, row, column, tap = c_strides((groups, depth, columns, taps), dtype.itemsize)
            address, tap = address + (taps - 1) * tap, -tap
        else:
            group, column, row, tap = c_strides((groups, columns, depth, taps), dtype.itemsize)
        return address, taps, group, group if tiling.path is Path.DEPTHWISE else column, row, tap

    @cached_property
    def _ones(self) -> Array:
        return np.ones(self._channels, np.float32)

    def trips(self) -> Array:
        """For each phase and point, the trips that leave out only tap groups of zeros."""
        if not self.transformed_section_bytes:
            return np.zeros(0, np.int64)
        method, pipeline = self._pipeline.toom_cook, self._pipeline
        points, groups = np.divmod(self._terms[0], method.tap_groups)
        used = np.zeros(len(self._slab_offsets()) // method.tap_groups, np.int64)
        np.maximum.at(used, points, groups + 1)
        return -(-used * pipeline.tiling.depth // pipeline.loop_depth)

    @cached_property
    def _to_points(self) -> Array:
        slabs, taps, factors = self._terms
        return _combinations(self._slab_offsets(), slabs, taps * self.tap_step, factors)

    @cached_property
    def _from_points(self) -> Array:
        slabs, taps, factors = self._terms
        order, offsets = np.argsort(taps, kind="stable"), np.arange(taps.max() + 1) * self.tap_step
        return _combinations(
            offsets, taps[order], self._slab_offsets()[slabs[order]], factors[order]
        )

    def _slab_offsets(self) -> Array:
        """Where a panel's transformed weights are for each phase, point and tap group."""
        method, tiling = self._pipeline.toom_cook, self._pipeline.tiling
        size = self._pipeline.transformed_panel_bytes
        points = np.arange(0, self._float_section_bytes, tiling.section // tiling.panel * size)
        return np.add.outer(points, np.arange(0, size, size // method.tap_groups)).ravel()

    @cached_property
    def _terms(self) -> tuple[Array, Array, Array]:
        """The transform as a sparse matrix: each entry's slab, its tap and its factor."""
        method = self._pipeline.toom_cook
        if method.points == 1 and all(d.phases == 1 for d in self._dimensions):
            taps = np.arange(method.tap_groups)
            return taps, taps, np.ones(len(taps))
        factors = reduce(np.kron, map(_factors, self._dimensions, method.transforms))
        factors = factors.reshape(-1, factors.shape[-1])
        slabs, taps = np.nonzero(factors)
        return slabs, taps, factors[slabs, taps]


def _combinations(targets: Array, rows: Array, sources: Array, factors: Array) -> Array:
    """A table of `packing.Combination`s and their `Term`s, which are sorted by their `rows`."""
    terms = np.stack([sources, factors.astype(np.float32).view(np.uint32)], 1)
    counts = np.bincount(rows, minlength=len(targets))
    return np.insert(terms, np.cumsum(counts) - counts, np.stack([targets, counts], 1), 0)


def _low_halves(weight: Array) -> Array:
    """Each weight as 16 bits, with zeros above them."""
    return weight.astype(np.int32, order="C") & 0xFFFF


def _taps_as_columns(config: ConvConfig, weight: Array) -> Array:
    """`[group][tap][column][depth]`."""
    groups, depth, columns = config.layer[:3]
    if config.transposed:
        return weight.reshape(groups, depth, columns, -1)[..., ::-1].transpose(0, 3, 2, 1).copy()
    return weight.reshape(groups, columns, depth, -1).transpose(0, 3, 1, 2).copy()


def _factors(dimension: Dimension, transform: Transform) -> Array:
    """`[phase][point][tap group][tap]`: what each tap adds to the transformed weights."""
    runs, input_phases = algorithms.tap_groups(dimension, transform)
    matrix = np.array(transform.weight_matrix(), np.float64)
    result = np.zeros((dimension.phases, transform.points, runs * input_phases, dimension.taps))
    for phase, taps in enumerate(dimension.taps_by_phase()):
        for index, tap in enumerate(taps):
            run, place = divmod(index // input_phases, transform.taps)
            result[phase, :, run * input_phases + index % input_phases, tap] = matrix[:, place]
    return result
