"""Choosing what the lanes hold. The choice never depends on the image's size or the batch."""

import math
from collections.abc import Sequence

from jitgen.isa import Isa
from jitgen.kernels.conv.config import PLANAR_ROWS, Layer, Path, format_of
from jitgen.runtime.ops.conv.geometry import Dimension

_FEWEST_DEPTHWISE = 4
# A planar tile of one, two, or more channels waits this much for its unaligned loads.
_PLANAR_SLOWDOWN = (3.0, 1.8, 1.3)
_SPREAD_SLOWDOWN = 1.15  # its products go through the L2 cache
_TYPICAL_SPREAD_BLOCK_BYTES = 2**20
_PLANES_SLOWDOWN = 1.25  # rows also end in short tiles
_IN_L1_TRANSPOSING = 0.4  # the cost of one value
_FEWEST_PLANE_ROWS = 4  # a tile of fewer waits for its latency as long
_PLANE_PRODUCTS_COST = 6  # of storing a vector of them, and adding it to its outputs
_ONE_WIDE_VECTOR = 1.4  # a tile of one 64-byte vector waits for its broadcasts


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
    planar_products = taps * depth * columns * slowdown / lanes
    staging = inputs * depth / 2
    transposing = 0 if last else staging  # the planar path stages in either layout
    channels_cost = taps * (steps * step_cost + 1) + phases * (4 + vectors)
    planar, scattering = layer._replace(path=Path.PLANAR), phases * 2 * columns
    costs = {
        layer: transposing + channels_cost,
        planar: staging + inputs * planar_products + scattering,
    }
    # Spread blocks multiply the pixels that they share with their neighbours again.
    side = (_TYPICAL_SPREAD_BLOCK_BYTES / (4 * (taps * columns + depth))) ** (1 / len(dimensions))
    if vectors <= 2 and all(4 * d.reach <= side for d in dimensions):
        repeats = math.prod(1 + d.reach / side for d in dimensions)
        products = -(-taps * columns // lanes) * (steps + 2) * repeats * _SPREAD_SLOWDOWN
        gathering = taps * vectors + phases * (6 + vectors)
        spread = layer._replace(path=Path.SPREAD, taps=taps)
        costs[spread] = transposing + inputs * (4 + products) + gathering
        if as_is and columns <= PLANAR_ROWS:
            rows = max(taps * columns, _FEWEST_PLANE_ROWS)
            products = rows * (depth + _PLANE_PRODUCTS_COST) * repeats * _PLANES_SLOWDOWN / lanes
            spread = planar._replace(taps=taps, spreads_planes=True)
            costs[spread] = inputs * (products + last * depth * _IN_L1_TRANSPOSING) + scattering
    return min(costs, key=costs.__getitem__)
