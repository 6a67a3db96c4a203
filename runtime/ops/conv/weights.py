"""Packing weights into the order in which the tiles read them."""

import math
from itertools import pairwise

import numpy as np

from jitgen.kernels.conv import packing
from jitgen.kernels.conv.config import Path, Shape
from jitgen.runtime.machine import arrays, cache, threads
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array

_SHARED_WEIGHTS = 2**16  # the least that are worth a thread


def packed_bytes(weight: Array, shape: Shape) -> int:
    tiling = shape.packing
    return tiling.groups * tiling.sections * _taps(weight, shape) * tiling.tap_bytes


def pack(weight: Array, shape: Shape, packed: Array) -> None:
    layer, tiling = shape.config.layer, shape.packing
    function = cache.load(packing.generate, packing.PackConfig(tiling, _taps(weight, shape)))
    if layer.path is Path.SPREAD:
        weight = weight.reshape(*weight.shape[:2], -1).swapaxes(1, 2)
    if tiling.path is Path.CHANNELS:
        weight = np.ascontiguousarray(weight, NUMPY_TYPES[layer.weights])
    elif tiling.packed.is_float:
        weight = np.ascontiguousarray(weight, np.float32)
    else:  # 16 bits, with zeros above them
        weight = np.ascontiguousarray(weight, np.int32) & 0xFFFF
    sections = tiling.groups * tiling.sections
    parts = max(1, min(threads.usable(), sections, weight.size // _SHARED_WEIGHTS))
    bounds = pairwise(sections * part // parts for part in range(parts + 1))
    addresses = arrays.address(weight), arrays.address(packed)
    threads.run(function, [function.pack(*addresses, first, stop) for first, stop in bounds])


def _taps(weight: Array, shape: Shape) -> int:
    """The taps of the packed weights. The spread path counts its own among the columns."""
    return math.prod(weight.shape[2:]) // shape.config.layer.taps
