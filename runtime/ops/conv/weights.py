"""Packing weights into the order in which the tiles read them."""

import math
from itertools import pairwise

import numpy as np

from jitgen.kernels.conv import packing
from jitgen.kernels.conv.config import Layer, Path, Tiling
from jitgen.runtime.machine import arrays, cache, threads
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.conv import checks

_SHARED_WEIGHTS = 2**16  # the least that are worth a thread


def packed_bytes(weight: Array, tiling: Tiling) -> int:
    return tiling.groups * tiling.sections * math.prod(weight.shape[2:]) * tiling.tap_bytes


def pack(weight: Array, layer: Layer, tiling: Tiling, packed: Array) -> None:
    if tiling.path is Path.CHANNELS:
        weight = np.ascontiguousarray(weight, checks.numpy_dtype(layer.weights))
    elif tiling.packed.is_float:
        weight = np.ascontiguousarray(weight, np.float32)
    else:  # 16 bits, with zeros above them
        weight = np.ascontiguousarray(weight, np.int32) & 0xFFFF
    function = cache.load(packing.generate, packing.PackConfig(tiling, math.prod(weight.shape[2:])))
    sections = tiling.groups * tiling.sections
    parts = max(1, min(threads.usable(), sections, weight.size // _SHARED_WEIGHTS))
    bounds = pairwise(sections * part // parts for part in range(parts + 1))
    addresses = arrays.address(weight), arrays.address(packed)
    threads.run(function, [function.pack(*addresses, first, stop) for first, stop in bounds])
