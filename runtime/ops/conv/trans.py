"""The trans kernel, called directly."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import dtype_named
from jitgen.kernels.conv.trans import TransArguments, TransConfig, generate
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.checks import integer, real_array
from jitgen.runtime.ops.conv import checks

_SHARED_BYTES = 2**19  # the least that is worth a thread
_LARGEST_BYTES = 2**42
_TASK_BYTES = 2**25  # the most to write before returning to Python
_ADDRESSES = struct.Struct("<2q")  # the first two arguments


class _TransPlan(NamedTuple):
    shape: tuple[int, ...]
    function: Function | None  # None where there is nothing to write
    rounds: list[list[tuple[int, int, bytes]]]  # of tasks: two offsets, and the other arguments


def conv_bwd_trans(
    d_out: ArrayLike,
    block: int,
    pads: Sequence[Sequence[int]] = ((0, 0), (0, 0)),
    columns: Sequence[int] | None = None,
) -> Array:
    """Stage an `(H, W, C)` gradient as `(ceil(C / block), padded H, padded W, block)`.

    `pads` is `((top, bottom), (left, right))`. All padding, that of the last block's channels too,
    holds zeros. `columns=(start, stop)` stages just that window of the padded width. The result
    has the dtype of `d_out`.
    """
    image = real_array("d_out", d_out)
    given = (block, pads) if columns is None else (block, pads, columns)
    thread_count = threads.usable() if image.nbytes >= 2 * _SHARED_BYTES else 1
    plan = (_cached_plan if checks.is_plain(given) else _plan)(
        image.shape, image.itemsize, dispatch.target(), thread_count, *given
    )
    image, staged = np.ascontiguousarray(image), arrays.aligned_empty(plan.shape, image.dtype)
    if function := plan.function:
        source, target = arrays.address(image), arrays.address(staged)
        for tasks in plan.rounds:
            if len(tasks) == 1:  # a small copy feels each microsecond
                read, written, rest = tasks[0]
                function.run(_ADDRESSES.pack(source + read, target + written) + rest)
            else:
                packed = [_ADDRESSES.pack(source + a, target + b) + rest for a, b, rest in tasks]
                threads.run(function, packed)
    return staged


def _plan(
    shape: tuple[int, ...],
    itemsize: int,
    target: dispatch.Target,
    thread_count: int,
    block: Any,
    pads: Any,
    columns: Any = None,
) -> _TransPlan:
    if len(shape) != 3 or shape[2] > checks.MAX_CHANNELS:
        raise ValueError(
            f"d_out must have shape (H, W, C) with C <= {checks.MAX_CHANNELS}; got {shape}"
        )
    if itemsize > 8:
        raise TypeError(f"d_out must have elements of at most 8 bytes; got {itemsize}")
    block = integer("block", block, 1, checks.MAX_CHANNELS)
    if not checks.is_sequence(pads) or len(pads) != 2:
        raise ValueError(f"pads must be ((top, bottom), (left, right)); got {pads!r}")
    top, bottom = checks.pair("pads[0]", pads[0])
    left, right = checks.pair("pads[1]", pads[1])
    height, width, channels = shape
    start, stop = 0, left + width + right
    if columns is not None:
        start, stop = checks.pair("columns", columns, stop)
        if start > stop:
            raise ValueError(f"columns must be (start, stop) with start <= stop; got {columns!r}")

    blocks, rows = -(-channels // block), top + height + bottom
    staged_shape, row_bytes = (blocks, rows, stop - start, block), (stop - start) * block * itemsize
    total, pixel_bytes = blocks * rows * row_bytes, channels * itemsize
    if not total:
        return _TransPlan(staged_shape, None, [])
    if total > _LARGEST_BYTES:
        raise ValueError(
            f"pads and block give a result of shape {staged_shape}, which is too large"
        )
    members = max(1, min(thread_count, total // _SHARED_BYTES))
    step = max(1, min(-(-rows // members), _TASK_BYTES * rows // total))
    tasks = [
        TransArguments(
            (max(0, first - top) * width + max(0, start - left)) * pixel_bytes,
            first * row_bytes,
            width * pixel_bytes,
            rows * row_bytes,
            *_split(first, min(rows, first + step), top, height),
            *_split(start, stop, left, width),
        )
        for first in range(0, rows, step)
    ]
    config = TransConfig(dtype_named(f"u{8 * itemsize}"), channels, block)
    function = cache.load(generate, config, target)
    packed = [(t.source, t.target, function.pack(*t)[_ADDRESSES.size :]) for t in tasks]
    rounds = [packed[first : first + members] for first in range(0, len(packed), members)]
    return _TransPlan(staged_shape, function, rounds)


_cached_plan = cache.planned(_plan)


def _split(start: int, stop: int, before: int, size: int) -> tuple[int, int, int]:
    """How much of a window lies before, inside and after `size` values that start at `before`."""
    leading, trailing = max(0, min(stop, before) - start), max(0, stop - max(start, before + size))
    return leading, stop - start - leading - trailing, trailing
