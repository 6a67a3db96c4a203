"""Choosing between the direct method and Toom-Cook, among its transforms, and int16 or float32.

A layer's transforms follow from its weights' shape. Whether a call uses them follows from the size
of one image, so that no result depends on the batch. Costs count vector multiply-adds.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import product

import numpy as np

from jitgen.dtypes import F32
from jitgen.isa import Isa
from jitgen.kernels.conv.config import LONGEST_SCALED_RUN, WIDEST_SECTION, Layer, Path, ToomCook
from jitgen.kernels.conv.transforms import MOST_POINTS, Transform, finite_points
from jitgen.runtime.machine.symbols import smaller
from jitgen.runtime.ops.conv.geometry import Dimension

# Rounding error grows with the transforms, and with the square root of the sums' depth. These
# bounds on the two keep it to about 1e-5 and 6e-4 of the largest output.
ERROR_BOUNDS = {"highest": 270, "high": 16000}

_INT16_ROUNDING = 250  # times float32's, for a run of the same depth
_TRANSFORMS_DEPTH = 25  # the transforms themselves round as much as a sum this deep
_AVERAGING = 1.25  # several runs stray less far from their typical error than one does
_MOST_OUTPUTS, _MOST_TAPS = 8, 7  # of a transform
_MOST_KERNEL_TAPS = 1024
_MOST_INTERLEAVED = 64  # tiles that a dilation interleaves, and so puts in one block
_SHORTEST_RUN, _LONGEST_RUN = 32, 1024
_FEWEST_TILES = 4  # of an image: the rows of the shortest register tile
# Of transforming one vector at one point along one axis. Whole lines wait for the L2 cache.
_PASS_COST, _LINE_PASS_COST = 4, 8
_COPY_COST = 5  # of staging or finishing one vector
_UNCACHED_ROWS = 6  # fetching weights from memory takes as long as using them for this many rows
_STORE_COST = 5  # of starting and storing one vector of a register tile
_RUN_COST = 3  # of adding it to what earlier runs have stored
_SCALING_COST, _STEP_COST = 5, 130  # of one vector to int16, and of finding the step of its run
_UNSCALING_COST = 5  # of one vector of a run's sums
_WORTH_IT = 1.08  # the least gain
# Within this factor of the best, fewer points are chosen for their smaller error and, where there
# are many weights, for their smaller size.
_CLOSE_ENOUGH, _MANY_WEIGHTS = (1.01, 1.04), 2**20
# Networks shrink an image as they widen it: a typical side, times the channels, for each rank.
_SIDE_TIMES_CHANNELS = (2**17, 4096, 1024)
_SIDE_FACTORS = (1 / 2, 7 / 16, 1, 7 / 8, 2, 7 / 4)  # sides tend to be 7 or 8 times a power of two


def with_best_algorithm(
    layer: Layer, dimensions: Sequence[Dimension], isa: Isa, error_bound: float, depth: int = 0
) -> Layer:
    """`depth` is that of the sums of products, if it is not the layer's own. They stay float32."""
    taps = math.prod(d.taps for d in dimensions)
    is_huge = max(taps, math.prod(d.phases for d in dimensions)) > _MOST_KERNEL_TAPS
    if layer.path is not Path.CHANNELS or layer.weights != F32 or is_huge:
        return layer
    typical = _SIDE_TIMES_CHANNELS[len(dimensions) - 1] / min(layer.depth, layer.columns)
    sides = [max(4, round(typical * factor)) for factor in _SIDE_FACTORS]
    # A short phase's missing taps might read what is not staged, and that would change the steps.
    has_gaps = any(d.phases > 1 and d.dilation > 1 for d in dimensions)
    may_scale = int16_product_cost(isa) < 1 and not (depth or has_gaps)
    costs: dict[ToomCook, float] = {}
    for transforms in product(*map(_transforms, dimensions)):
        used = [d.spacing for d, each in zip(dimensions, transforms) if each.points > 1]
        if len(used) > 2 or math.prod(used) > _MOST_INTERLEAVED:
            continue
        plain = method_of(dimensions, transforms)
        allowed = error_bound / math.prod(map(_error_growth, transforms))
        methods = [_in_float32(layer, plain, allowed, depth)] if used else []
        if may_scale:
            methods.append(_in_int16(layer, plain, allowed))
        rows = _rows_per_pixel(tuple(map(_tile_axis, dimensions, transforms)), *sides)
        for method in filter(None, methods):
            costs[method] = _tile_cost(layer, method, dimensions, isa) * rows
    direct = _direct_cost(layer, isa) * taps * _rows_per_pixel(((1, 1),) * len(dimensions), *sides)
    least = min(costs.values(), default=direct)
    if least * _WORTH_IT >= direct:
        return layer
    is_large = layer.depth * layer.columns * taps > _MANY_WEIGHTS
    close = [method for method, cost in costs.items() if cost <= least * _CLOSE_ENOUGH[is_large]]
    best = min(close, key=lambda each: (each.in_int16, each.points * each.tap_groups, costs[each]))
    return layer._replace(toom_cook=best)


def _in_float32(layer: Layer, method: ToomCook, allowed: float, depth: int) -> ToomCook | None:
    """With runs if they are needed. `allowed` bounds the square root of their depth."""
    summed = depth or method.tap_groups * layer.depth
    if _TRANSFORMS_DEPTH + summed <= allowed**2:
        return method
    longest = min(summed // 2, int((allowed * _AVERAGING) ** 2) - _TRANSFORMS_DEPTH)
    run = 0 if depth else _longest_run(layer.depth, min(longest, _LONGEST_RUN))
    return method._replace(run_depth=run) if run else None


def _in_int16(layer: Layer, method: ToomCook, allowed: float) -> ToomCook | None:
    longest = min(int((allowed / _INT16_ROUNDING) ** 2), LONGEST_SCALED_RUN)
    run = _longest_run(method.tap_groups * layer.depth, longest, unit=2)
    return method._replace(run_depth=run, in_int16=True) if run else None


def method_of(dimensions: Sequence[Dimension], transforms: Sequence[Transform]) -> ToomCook:
    groups = [tap_groups(*pair) for pair in zip(dimensions, transforms, strict=True)]
    return ToomCook(tuple(transforms), math.prod(map(math.prod, groups)), groups[-1][1])


def suits_image(
    layer: Layer, dimensions: Sequence[Dimension], inputs: Sequence[int], isa: Isa
) -> bool:
    """Whether an image fills its tiles well enough for the layer's transforms to pay."""
    if layer.toom_cook is None:
        return False
    tiles, products = 1, 1
    for dimension, transform, size in zip(dimensions, layer.toom_cook.transforms, inputs):
        positions = -(-dimension.outputs(size) // dimension.phases)
        covered, interleaved = _tile_axis(dimension, transform)
        tiles *= -(-positions // covered) * interleaved
        taps = smaller(dimension.taps, size * dimension.phases)
        products *= smaller(positions * taps, size * dimension.taps)
    cost = tiles * _tile_cost(layer, layer.toom_cook, dimensions, isa)
    return tiles >= _FEWEST_TILES and cost < products * _direct_cost(layer, isa)


def tap_groups(dimension: Dimension, transform: Transform) -> tuple[int, int]:
    """How a phase's taps are grouped: (the groups of each input phase, the input phases)."""
    input_phases = dimension.stride if transform.points > 1 else 1
    return -(-dimension.phase_taps // (input_phases * transform.taps)), input_phases


def tile_positions(dimension: Dimension, transform: Transform) -> int:
    """The positions that a tile covers, together with those that interleave with it."""
    return transform.outputs * dimension.spacing if transform.points > 1 else 1


def _transforms(dimension: Dimension) -> Iterator[Transform]:
    yield Transform()
    if dimension.stride > 1 and dimension.spacing > 1:
        return
    taps = -(-dimension.phase_taps // dimension.stride)
    for group in range(2, min(taps, _MOST_TAPS) + 1):
        if -(-taps // group) < -(-taps // (group - 1)):  # else a shorter one takes as many groups
            most = min(_MOST_OUTPUTS, MOST_POINTS + 1 - group)
            yield from (Transform(outputs, group) for outputs in range(2, most + 1))


def _tile_axis(dimension: Dimension, transform: Transform) -> tuple[int, int]:
    """The positions that interleaved tiles cover, and how many tiles that is."""
    covered = tile_positions(dimension, transform)
    return covered, covered // transform.outputs


@lru_cache(maxsize=1024)
def _rows_per_pixel(axes: tuple[tuple[int, int], ...], *sides: int) -> float:
    """How often each weight is used or fetched, summed over square images of these sides."""
    return sum(
        (math.prod([-(-side // covered) * tiles for covered, tiles in axes]) + _UNCACHED_ROWS)
        / side ** len(axes)
        for side in sides
    )


@cache
def _error_growth(transform: Transform) -> float:
    """How many times the direct method's rounding error the worst output has, for random data."""
    if transform.points == 1:
        return 1
    points = np.array(finite_points(transform.points), np.float64)
    outputs, taps = (
        np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]]) ** 2
        for terms in transform
    )
    others = [np.delete(points, index) for index in range(len(points))]
    inputs = [np.poly(roots) / np.prod(point - roots) for point, roots in zip(points, others)]
    variances = taps.sum(1) * [np.sum(row**2) for row in (*inputs, np.poly(points))]
    return math.sqrt((variances[:, None] * outputs).sum(0).max() / transform.taps)


def _longest_run(depth: int, most: int, unit: int = 1) -> int:
    """A divisor of the depth and a multiple of the unit, or 0 if none is long enough."""
    sizes = range(min(depth, most) // unit * unit, _SHORTEST_RUN - 1, -unit)
    return next((size for size in sizes if depth % size == 0), 0)


def int16_product_cost(isa: Isa) -> float:
    """Over float32's. Without VNNI, two instructions multiply and add twice as many values."""
    if isa.vnni:
        return 0.55
    if isa.avx2:  # the additions have pipes of their own, unless they take 64 bytes
        return 1 if isa.avx512 else 0.62
    return 1 if isa.avx else 0.55  # AVX's integer vectors are half as wide; SSE has no FMA


def _direct_cost(layer: Layer, isa: Isa) -> int:
    """Of one tap at one position."""
    return layer.depth * -(-4 * layer.columns // isa.vector_bytes)


def _tile_cost(layer: Layer, method: ToomCook, dimensions: Sequence[Dimension], isa: Isa) -> float:
    """Of one tile in every phase."""
    lanes, points, groups = isa.vector_bytes // 4, method.points, method.tap_groups
    adjacent = method.input_phases if layer.depth < lanes else 1
    inputs, sums = -(-adjacent * layer.depth // lanes), -(-layer.columns // lanes)
    phases = math.prod([d.phases for d in dimensions])
    slabs = math.prod(map(_slabs, dimensions, method.transforms))
    if groups > 1 and (adjacent > 1 or len(dimensions) > 1):  # their zeros do not all come last
        slabs = phases * points * groups
    passes = sum(each.points > 1 for each in method.transforms)
    repeats = -(-layer.columns // WIDEST_SECTION) if phases > 1 else 1  # of the inputs' transform
    cost = points * _STORE_COST * sums
    passes_cost = passes * (_LINE_PASS_COST if isa.avx512 else _PASS_COST)
    cost += points * passes_cost * (repeats * groups // adjacent * inputs + sums)
    cost += math.prod([m for m, _ in method.transforms]) * _COPY_COST * (inputs + sums)
    if method.in_int16:
        per_run = _SCALING_COST * method.run_depth / lanes + _STEP_COST
        cost += points * repeats * groups * layer.depth // method.run_depth * round(per_run)
        product = int16_product_cost(isa) + _UNSCALING_COST / method.run_depth
        if method.run_depth > layer.depth:  # a run cannot leave out its tap groups of zeros
            slabs = phases * points * groups
        return phases * cost + slabs * layer.depth * product * sums
    runs = layer.depth // method.run_depth if method.run_depth else 0
    return phases * cost + slabs * (layer.depth + runs * _RUN_COST) * sums


@lru_cache(maxsize=1024)
def _slabs(dimension: Dimension, transform: Transform) -> int:
    """An axis's tap groups at all points of all phases. One that is short has none at infinity."""
    runs, input_phases = tap_groups(dimension, transform)
    room = runs * input_phases * transform.taps
    short = sum(min(room - len(taps), input_phases) for taps in dimension.taps_by_phase())
    return dimension.phases * transform.points * runs * input_phases - short
