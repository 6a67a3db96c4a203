"""`gru_lbr_bwd_postgemm`: the element-wise part of a GRU's backward step."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import BF16, F32
from jitgen.kernels.rnn.postgemm import GATES, MAX_HIDDEN, PostGemmConfig, generate
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.checks import real_array

_FLOAT32 = np.dtype(np.float32)
_BYTE = np.dtype(np.uint8)
_TAILS = ("auto", "masked", "scalar")
_UNITS_PER_THREAD = 2**15  # fewer are done before another thread has started
_UNITS_PER_CALL = 2**21  # so that Python sees Ctrl-C


class GateGradients(NamedTuple):
    d_gates: Array  # (N, 3, H): dz_u, dz_r, dz_o
    d_cell: Array  # (N, 3, H): dz_u, dz_r, r * dz_o
    d_h_prev: Array  # (N, H): the direct term only
    d_attention: Array | None  # (N,)


class _Plan(NamedTuple):
    function: Function
    ends: tuple[int, ...]  # of each result, in their one block of memory
    pitches: tuple[int, ...]  # the bytes of a row, for each address in the kernel's arguments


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
    batch, _, hidden = wide = gates.shape
    dtype, shape = gates.dtype, (batch, hidden)
    grid = _matching("grid", grid, shape, dtype)
    h_prev = _matching("h_prev", h_prev, shape, dtype)
    d_layer = _matching("d_layer", d_layer, shape, _FLOAT32)
    d_iter = _matching("d_iter", d_iter, shape, _FLOAT32)
    if attention is not None:
        attention = _matching("attention", attention, (batch,), _FLOAT32)
    plan = _plan(batch, hidden, dtype.itemsize, attention is not None, tail, dispatch.target())
    gates_end, cell_end, state_end, end = plan.ends

    # One block: glibc hands several smaller ones back to the system, at a page fault per 4 KB.
    block = arrays.aligned_empty(end, _BYTE)
    start = address(block)
    starts = (
        address(gates),
        start,
        start + gates_end,
        address(grid),
        address(h_prev),
        address(d_layer),
        address(d_iter),
        start + cell_end,
        0 if attention is None else address(attention),
        start + state_end,
    )
    units = batch * hidden
    if units < 2 * _UNITS_PER_THREAD or (units <= _UNITS_PER_CALL and threads.usable() == 1):
        plan.function.run(plan.function.pack(batch, *starts))
    else:
        _run_in_parts(plan, starts, batch, hidden)
    return GateGradients(
        np.ndarray(wide, dtype, block),
        np.ndarray(wide, dtype, block, gates_end),
        np.ndarray(shape, _FLOAT32, block, cell_end),
        None if attention is None else np.ndarray(batch, _FLOAT32, block, state_end),
    )


def _checked_gates(gates: Any) -> Array:
    dtype = _FLOAT32
    if type(gates) is not np.ndarray or gates.dtype is not dtype:
        gates = real_array("gates", gates)
        if gates.dtype.kind in "iub":
            raise TypeError(f"gates must hold floating-point numbers; got dtype {gates.dtype}")
        dtype = gates.dtype if gates.dtype.name == BF16.numpy_name else _FLOAT32
    shape = gates.shape
    if len(shape) != 3 or shape[1] != GATES:
        raise ValueError(f"gates must have shape (N, 3, H); got {shape}")
    if shape[2] > MAX_HIDDEN:
        raise ValueError(f"gates may have at most {MAX_HIDDEN} units; got {shape[2]}")
    return np.ascontiguousarray(gates, dtype)


def _matching(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if type(value) is not np.ndarray or value.dtype is not dtype:
        value = real_array(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, to match gates; got {value.shape}")
    return np.ascontiguousarray(value, dtype)


@cache.planned
def _plan(batch: int, hidden: int, size: int, attention: bool, tail: str, target: Target) -> _Plan:
    dtype = BF16 if size == BF16.size else F32
    config = PostGemmConfig(hidden, dtype, attention, "masked" if tail == "auto" else tail)
    gates, state, gradient = GATES * hidden * size, hidden * size, hidden * F32.size
    ends = accumulate(batch * row for row in (gates, gates, gradient, F32.size * attention))
    pitches = [gates] * 3 + [state] * 2 + [gradient] * 3 + [F32.size] * 2
    return _Plan(cache.load(generate, config, target), tuple(ends), tuple(pitches))


def _run_in_parts(plan: _Plan, starts: tuple[int, ...], batch: int, hidden: int) -> None:
    function, _, pitches = plan
    parts = min(threads.usable(), batch * hidden // _UNITS_PER_THREAD)
    rows = max(1, min(-(-batch // parts), _UNITS_PER_CALL // hidden))
    tasks = [
        function.pack(
            min(rows, batch - row), *[start + row * pitch for start, pitch in zip(starts, pitches)]
        )
        for row in range(0, batch, rows)
    ]
    threads.run_in_rounds(function, tasks, parts)
