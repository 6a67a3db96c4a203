"""`gru_lbr_bwd_postgemm`: the element-wise part of a GRU's backward step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import BF16, F32
from jitgen.kernels.rnn.postgemm import GATES, MAX_HIDDEN, PostGemmConfig, generate
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.conv.checks import real_array

_FLOAT32 = np.dtype(np.float32)
_TAILS = ("auto", "masked", "scalar")
_UNITS_PER_THREAD = 2**13  # fewer are done before another thread has started
_UNITS_PER_CALL = 2**23  # so that Python sees Ctrl-C


class GateGradients(NamedTuple):
    d_gates: Array  # (N, 3, H): dz_u, dz_r, dz_o
    d_cell: Array  # (N, 3, H): dz_u, dz_r, r * dz_o
    d_h_prev: Array  # (N, H): the direct term only
    d_attention: Array | None  # (N,)


def gru_lbr_bwd_postgemm(
    gates: ArrayLike,
    grid: ArrayLike,
    h_prev: ArrayLike,
    d_layer: ArrayLike,
    d_iter: ArrayLike,
    attention: ArrayLike | None = None,
    *,
    tail: str = "auto",
) -> GateGradients:
    """The gate gradients of one step of a linear-before-reset GRU, or AUGRU with `attention`.

    `gates` is (N, 3, H): u, r and o after activation, and u before attention. `grid` is
    `U_o h_prev + b_4`, and `d_layer + d_iter` is the new state's gradient; these and `h_prev` are
    (N, H). `attention` is (N,). Multiply `d_gates` by the input weights and `d_cell` by the
    recurrent ones to finish the step.

    Arithmetic is in float32. With bfloat16 `gates`, `grid` and `h_prev` are read as bfloat16, and
    `d_gates` and `d_cell` have that type; all else is float32. `tail` is "masked" or "scalar".
    """
    if not isinstance(tail, str) or tail not in _TAILS:
        raise ValueError(f"tail must be one of {', '.join(map(repr, _TAILS))}; got {tail!r}")
    gates = _checked_gates(gates)
    batch, _, hidden = gates.shape
    dtype, shape = gates.dtype, (batch, hidden)
    inputs = [
        gates,
        _matching("grid", grid, shape, dtype),
        _matching("h_prev", h_prev, shape, dtype),
        _matching("d_layer", d_layer, shape, _FLOAT32),
        _matching("d_iter", d_iter, shape, _FLOAT32),
    ]
    if attention is not None:
        attention = _matching("attention", attention, (batch,), _FLOAT32)
    function = _kernel(hidden, dtype.itemsize, attention is not None, tail, dispatch.target())

    # One block for both: glibc gives smaller ones back to the system, at a page fault each 4 KB.
    both = arrays.aligned_empty((2, batch, GATES, hidden), dtype)
    results = both[0], both[1], arrays.aligned_empty(shape, _FLOAT32)
    operands, d_attention = [*inputs, *results], None
    if attention is not None:
        operands += [attention, d_attention := arrays.empty(batch, _FLOAT32)]
    _run(function, operands, batch, hidden)
    return GateGradients(*results, d_attention)


def _checked_gates(value: ArrayLike) -> Array:
    gates = real_array("gates", value)
    if gates.dtype.kind in "iub":
        raise TypeError(f"gates must hold floating-point numbers; got dtype {gates.dtype}")
    if gates.ndim != 3 or gates.shape[1] != GATES:
        raise ValueError(f"gates must have shape (N, 3, H); got {gates.shape}")
    if gates.shape[2] > MAX_HIDDEN:
        raise ValueError(f"gates may have at most {MAX_HIDDEN} units; got {gates.shape[2]}")
    is_bfloat16 = gates.dtype is not _FLOAT32 and gates.dtype.name == BF16.numpy_name
    return np.ascontiguousarray(gates, gates.dtype if is_bfloat16 else _FLOAT32)


def _matching(name: str, value: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    array = real_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, to match gates; got {array.shape}")
    return np.ascontiguousarray(array, dtype)


@cache.planned
def _kernel(hidden: int, itemsize: int, attention: bool, tail: str, target: Target) -> Function:
    dtype = BF16 if itemsize == BF16.size else F32
    config = PostGemmConfig(hidden, dtype, attention, "masked" if tail == "auto" else tail)
    return cache.load(generate, config, target)


def _run(function: Function, operands: list[Array], batch: int, hidden: int) -> None:
    starts = [*map(address, operands), 0, 0][:10]
    if batch * hidden < 2 * _UNITS_PER_THREAD:
        function.run(function.pack(batch, *starts))
        return
    pitches = [*(operand.strides[0] for operand in operands), 0, 0]
    parts = min(threads.usable(), batch * hidden // _UNITS_PER_THREAD)
    rows = max(1, min(-(-batch // parts), _UNITS_PER_CALL // hidden))
    tasks = [
        function.pack(
            min(rows, batch - row), *[start + row * pitch for start, pitch in zip(starts, pitches)]
        )
        for row in range(0, batch, rows)
    ]
    for first in range(0, len(tasks), parts):
        threads.run(function, tasks[first : first + parts])
