"""Choosing what the lanes hold. The choice never depends on the image's size or the batch."""

import math
from collections.abc import Sequence

from jitgen.isa import Isa
from jitgen.kernels.conv.config import PLANAR_ROWS, Layer, Path, Window, format_of
from jitgen.runtime.ops.conv.geometry import Dimension

_FEWEST_DEPTHWISE = 4
_LONGEST_WINDOW = 32  # its taps are unrolled
# A planar tile of one, two, or more channels waits this much for its unaligned loads.
_PLANAR_SLOWDOWN = (3.7, 2.2, 1.6)
_SPREAD_SLOWDOWN, _SPREAD_STORE_COST = 1.2, 6  # its products go through the L2 cache
_TYPICAL_BLOCK_BYTES = 2**20
_PLANES_SLOWDOWN = 1.25  # rows also end in short tiles
_IN_L1_TRANSPOSING = 0.5  # the cost of one value
_FEWEST_PLANE_ROWS = 4  # a tile of fewer waits for its latency as long
_PLANE_PRODUCTS_COST = 6  # of storing a vector of them, and adding it to its outputs
_ONE_WIDE_VECTOR = 1.2  # a tile of one 64-byte vector waits for its broadcasts
_WIDE_SLOWDOWN = 1.3  # of the paths that wait for the cache, when each vector is a whole line
_GROUP_PIXEL_COST = 7  # of transposing one group's part of a pixel, however few its channels


def with_best_path(
    layer: Layer, dimensions: Sequence[Dimension], isa: Isa, as_is: bool = False, last: bool = True
) -> Layer:
    """Compare the paths by the vector instructions that they spend on one position.

    `as_is` says that the input is float32 and needs no pre-ops, and `last` where its channels are.
    """
    groups, depth, columns = layer[:3]
    if depth == columns == 1 and groups >= _FEWEST_DEPTHWISE:
        return layer._replace(path=Path.DEPTHWISE)
    format = format_of(layer, isa)
    lanes, steps = format.lanes, -(-depth // format.group) * format.left_bytes // 4
    taps, phases = math.prod(d.taps for d in dimensions), math.prod(d.phases for d in dimensions)
    inputs = math.prod(d.stride for d in dimensions)  # the other paths multiply every one
    vectors, slowdown = -(-columns // lanes), _PLANAR_SLOWDOWN[min(columns, 3) - 1]
    step_cost = max(vectors + 0.15, _ONE_WIDE_VECTOR * isa.avx512)
    wide = _WIDE_SLOWDOWN if isa.avx512 else 1
    planar_products = taps * depth * columns * slowdown * wide / lanes
    side = (_TYPICAL_BLOCK_BYTES / (4 * (taps * columns + depth))) ** (1 / len(dimensions))
    # A block stages, or spreads, the pixels that it shares with its neighbours again.
    repeats: float = math.prod(min(1 + d.reach / side, d.taps) for d in dimensions)
    staging = inputs * depth / 2 * repeats
    regrouping = (groups > 1) * (inputs + phases) * _GROUP_PIXEL_COST
    transposing = 0 if last else staging + regrouping
    channels_cost = taps * (steps * step_cost + 1) + phases * (4 + vectors)
    planar, scattering = layer._replace(path=Path.PLANAR), phases * 2 * columns + last * regrouping
    costs = {
        layer: transposing + channels_cost,
        planar: staging * (3 if last else 1) + inputs * planar_products + scattering,
    }
    if vectors <= 2 and all(4 * d.reach <= side for d in dimensions):
        products = -(-taps * columns // lanes) * (steps + _SPREAD_STORE_COST) * repeats
        products *= _SPREAD_SLOWDOWN * wide
        gathering = taps * vectors + phases * (6 + vectors) + last * regrouping
        spread = layer._replace(path=Path.SPREAD, taps=taps)
        costs[spread] = transposing + inputs * (4 + products) + gathering
        if as_is and columns <= PLANAR_ROWS:
            rows = max(taps * columns, _FEWEST_PLANE_ROWS)
            products = rows * (depth + _PLANE_PRODUCTS_COST) * repeats / lanes
            products *= _PLANES_SLOWDOWN * wide
            spread = planar._replace(taps=taps, spreads_planes=True)
            costs[spread] = inputs * (products + last * depth * _IN_L1_TRANSPOSING) + scattering
    return min(costs, key=costs.__getitem__)


def sliding_window(layer: Layer, last: Dimension) -> Window | None:
    """For a depthwise layer in which neighbouring outputs share inputs."""
    window = Window(last.phase_taps, last.stride, last.tap_period)
    overlaps = last.spacing == 1 and window.stride < window.taps <= _LONGEST_WINDOW
    return window if overlaps and layer.path is Path.DEPTHWISE else None
