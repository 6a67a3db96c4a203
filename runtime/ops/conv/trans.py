"""The trans kernel, called directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from jitgen.dtypes import dtype_named
from jitgen.kernels.conv.trans import TransArguments, TransConfig, generate
from jitgen.runtime.machine import cache
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.launch import Launch, run_once
from jitgen.runtime.machine.sharing import share_out
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.checks import integer, real_array
from jitgen.runtime.ops.conv import checks

_LARGEST_BYTES = 2**42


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
    if checks.is_plain(given):
        return _LAUNCH.run(image, *given)  # type: ignore[no-any-return]
    return run_once(lambda steps, view: _plan(steps, view, *given), image)  # type: ignore[no-any-return]


def _plan(steps: Steps, image: View, block: Any, pads: Any, columns: Any = None) -> View:
    shape, itemsize = image.shape, image.dtype.itemsize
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
    height, width, channels = *shape[:2], int(shape[2])
    start, stop = 0, left + width + right
    if columns is not None:
        start, stop = checks.pair("columns", columns, stop)
        if start > stop:
            raise ValueError(f"columns must be (start, stop) with start <= stop; got {columns!r}")

    blocks, rows = -(-channels // block), top + height + bottom
    staged_shape, row_bytes = (blocks, rows, stop - start, block), (stop - start) * block * itemsize
    total, pixel_bytes = blocks * rows * row_bytes, channels * itemsize
    if total > _LARGEST_BYTES:
        raise ValueError(
            f"pads and block give a result of shape {staged_shape}, which is too large"
        )
    staged = steps.aligned_empty(staged_shape, image.dtype)
    if not total:
        return staged
    source = image if image.is_dense else steps.converted(image, image.dtype)

    def task(first: int, last: int) -> TransArguments:
        return TransArguments(
            source.address + (larger(0, first - top) * width + max(0, start - left)) * pixel_bytes,
            staged.address + first * row_bytes,
            width * pixel_bytes,
            rows * row_bytes,
            *_split(first, last, top, height),
            *_split(start, stop, left, width),
        )

    config = TransConfig(dtype_named(f"u{8 * itemsize}"), channels, block)
    share_out(steps, cache.load(generate, config), rows, task, total // 2, total // itemsize)
    return staged


_LAUNCH = Launch(_plan)


def _split(start: int, stop: int, before: int, size: int) -> tuple[int, int, int]:
    """How much of a window lies before, inside and after `size` values that start at `before`."""
    leading = larger(0, smaller(stop, before) - start)
    trailing = larger(0, stop - larger(start, before + size))
    return leading, stop - start - leading - trailing, trailing
