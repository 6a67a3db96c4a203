"""The trans kernel, called directly."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import dtype_named
from jitgen.kernels.conv import trans
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.conv import checks

_SHARED_BYTES = 2**19  # the least that is worth a thread
_TASK_BYTES = 2**27  # the most to write before returning to Python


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
    image = checks.real_array("d_out", d_out)
    if image.ndim != 3 or image.shape[2] > checks.MAX_CHANNELS:
        raise ValueError(
            f"d_out must have shape (H, W, C) with C <= {checks.MAX_CHANNELS}; got {image.shape}"
        )
    if image.itemsize > 8:
        raise TypeError(f"d_out must have elements of at most 8 bytes; got dtype {image.dtype}")
    block = checks.integer("block", block, 1, checks.MAX_CHANNELS)
    if not checks.is_sequence(pads) or len(pads) != 2:
        raise ValueError(f"pads must be ((top, bottom), (left, right)); got {pads!r}")
    top, bottom = checks.pair("pads[0]", pads[0])
    left, right = checks.pair("pads[1]", pads[1])
    height, width, channels = image.shape
    start, stop = 0, left + width + right
    if columns is not None:
        start, stop = checks.pair("columns", columns, stop)
        if start > stop:
            raise ValueError(f"columns must be (start, stop) with start <= stop; got {columns!r}")

    rows = top + height + bottom
    staged = arrays.aligned_empty((-(-channels // block), rows, stop - start, block), image.dtype)
    if not staged.size:
        return staged
    if image.strides[1:] != (channels * image.itemsize, image.itemsize):
        image = np.ascontiguousarray(image)
    function = _kernel(image.itemsize, channels, block, dispatch.target())
    window = _split(start, stop, left, width)
    source = arrays.address(image) + max(0, start - left) * channels * image.itemsize
    source_row_bytes, row_bytes = image.strides[0], staged.strides[1]

    def task(first: int, end: int) -> bytes:
        return function.pack(
            source + max(0, first - top) * source_row_bytes,
            arrays.address(staged) + first * row_bytes,
            source_row_bytes,
            rows * row_bytes,
            *_split(first, end, top, height),
            *window,
        )

    if staged.nbytes < 2 * _SHARED_BYTES:
        function.run(task(0, rows))
        return staged
    members = min(threads.usable(), staged.nbytes // _SHARED_BYTES)
    step = max(1, min(-(-rows // members), _TASK_BYTES * rows // staged.nbytes))
    tasks = [task(first, min(rows, first + step)) for first in range(0, rows, step)]
    for first in range(0, len(tasks), members):
        threads.run(function, tasks[first : first + members])
    return staged


def _split(start: int, stop: int, before: int, size: int) -> tuple[int, int, int]:
    """How much of a window lies before, inside and after `size` values that start at `before`."""
    leading, trailing = max(0, min(stop, before) - start), max(0, stop - max(start, before + size))
    return leading, stop - start - leading - trailing, trailing


@cache.planned
def _kernel(itemsize: int, channels: int, block: int, target: dispatch.Target) -> Function:
    config = trans.TransConfig(dtype_named(f"u{8 * itemsize}"), channels, block)
    return cache.load(trans.generate, config, target)
