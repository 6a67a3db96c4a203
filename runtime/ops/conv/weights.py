"""Packing weights into the order in which the tiles read them."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jitgen.kernels.conv import packing, toom_cook
from jitgen.kernels.conv.config import Path, Pipeline, round_up
from jitgen.kernels.conv.transforms import Transform
from jitgen.kernels.gemm.tile import CACHE_LINE
from jitgen.runtime.machine import arrays, cache, threads
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.conv import algorithms
from jitgen.runtime.ops.conv.geometry import Dimension

_SHARED_BYTES = 2**17  # the least that is worth a thread


class Parameters(NamedTuple):
    weight: Array  # in PyTorch's layout
    bias: Array | None = None  # for each output channel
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
        # The spread path counts its taps among the columns, and picks from a pixel's products.
        taps = math.prod(d.taps for d in dimensions) // layer.taps
        self.tap_step = 4 * layer.columns if tiling.path is Path.SPREAD else tiling.tap_bytes
        self.panel_bytes = taps * packed.tap_bytes * (packed.panels // tiling.panels)
        self._packed_bytes = round_up(tiling.groups * tiling.panels * self.panel_bytes, CACHE_LINE)
        self.transformed_section_bytes = self.last_point_groups = 0
        if method := layer.toom_cook:
            slabs = math.prod(d.phases for d in dimensions) * method.points
            section_bytes = tiling.section // tiling.panel * toom_cook.panel_bytes(pipeline)
            self.transformed_section_bytes = slabs * section_bytes
            self.last_point_groups = method.tap_groups
            if len(dimensions) == 1:  # the short groups, whose last taps are zeros, come last
                (d,), (transform,) = dimensions, method.transforms
                self.last_point_groups -= min(
                    method.tap_groups * transform.taps - d.phase_taps, d.stride
                )

    def nbytes(self, *, transformed: bool = True) -> int:
        tiling = self._pipeline.tiling
        sections = tiling.groups * tiling.sections * transformed
        return self.addresses(0).transformed + sections * self.transformed_section_bytes

    def addresses(self, start: int) -> Addresses:
        packed = start + 2 * self._vector_bytes
        return Addresses(start, start + self._vector_bytes, packed, packed + self._packed_bytes)

    def pack(self, parameters: Parameters, buffer: Array, *, transformed: bool = True) -> Array:
        """Fill a buffer of `nbytes` that starts on a cache line, and give it back."""
        vectors = buffer[: 2 * self._vector_bytes].view(np.float32).reshape(2, -1)
        vectors[0], vectors[1] = 0, 1
        for vector, values in zip(vectors, parameters[1:], strict=True):
            if values is not None:
                vector[: self._channels] = values
        weight, tiling = self._arranged(parameters.weight), self._pipeline.packing
        _, _, packed, after = self.addresses(arrays.address(buffer))
        function = cache.load(packing.generate, tiling, self._target)
        arguments = arrays.address(weight), packed, weight.shape[3], *weight.strides
        self._run(function, arguments, self._packed_bytes)
        if transformed and self.transformed_section_bytes:
            function = cache.load(packing.generate_transform, tiling, self._target)
            table, size = self._combinations, toom_cook.panel_bytes(self._pipeline)
            sizes = self.panel_bytes, size, self.transformed_section_bytes
            bounds = arrays.address(table), arrays.address(table) + table.nbytes
            self._run(function, (packed, after, *sizes, *bounds), self.nbytes())
        return buffer

    def _run(self, function: Function, arguments: Sequence[int], nbytes: int) -> None:
        tiling = self._pipeline.packing
        panels = tiling.groups * tiling.panels
        parts = max(1, min(threads.usable(), panels, nbytes // _SHARED_BYTES))
        bounds = pairwise(panels * part // parts for part in range(parts + 1))
        threads.run(function, [function.pack(first, stop, *arguments) for first, stop in bounds])

    def _arranged(self, weight: Array) -> Array:
        """`[group][column][depth][tap]`, in the packed type and with any strides."""
        config, _, tiling = self._pipeline
        groups, depth, columns = config.layer[:3]
        if tiling.path is Path.CHANNELS:
            weight = np.asarray(weight, NUMPY_TYPES[config.layer.weights])
        elif tiling.packed.is_float:
            weight = np.asarray(weight, np.float32)
        else:  # 16 bits, with zeros above them
            weight = weight.astype(np.int32) & 0xFFFF
        if config.transposed:
            weight = weight.reshape(groups, depth, columns, -1).swapaxes(1, 2)[..., ::-1]
        else:
            weight = weight.reshape(groups, columns, depth, -1)
        if config.layer.path is Path.SPREAD:
            return np.moveaxis(weight, 3, 1).reshape(groups, -1, depth, 1)
        return weight.swapaxes(0, 1) if tiling.path is Path.DEPTHWISE else weight

    @cached_property
    def _combinations(self) -> Array:
        """The table of `packing.Combination`s and their `Term`s."""
        method, tiling = self._pipeline.config.layer.toom_cook, self._pipeline.tiling
        assert method is not None
        factors = reduce(np.kron, map(_factors, self._dimensions, method.transforms))
        slabs, groups = np.divmod(np.arange(math.prod(factors.shape[:3])), method.tap_groups)
        size = toom_cook.panel_bytes(self._pipeline)
        targets = slabs * (tiling.section // tiling.panel * size) + groups * (
            size // method.tap_groups
        )
        factors = factors.reshape(len(targets), -1).astype(np.float32)
        rows, taps = np.nonzero(factors)
        terms = np.stack([taps * tiling.tap_bytes, factors[rows, taps].view(np.uint32)], 1)
        counts = np.bincount(rows, minlength=len(targets))
        return np.insert(terms, np.cumsum(counts) - counts, np.stack([targets, counts], 1), 0)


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
