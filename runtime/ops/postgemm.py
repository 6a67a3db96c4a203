"""`gru_lbr_bwd_postgemm`: the element-wise part of a GRU's backward step."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import BF16, F32
from jitgen.kernels.rnn.postgemm import GATES, MAX_HIDDEN, PostGemmConfig, generate
from jitgen.runtime.machine import cache
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.sharing import share_out
from jitgen.runtime.machine.steps import Held, Steps, View
from jitgen.runtime.ops.checks import real_array

_FLOAT32 = np.dtype(np.float32)
_BYTE = np.dtype(np.uint8)
_TAILS = ("auto", "masked", "scalar")
_UNIT_COST = 6
_NAMES = "gates", "grid", "h_prev", "d_layer", "d_iter", "attention"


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
    given = (gates, grid, h_prev, d_layer, d_iter, attention)[: 6 - (attention is None)]
    inputs = [a if type(a) is np.ndarray else real_array(name, a) for name, a in zip(_NAMES, given)]
    return GateGradients(*_LAUNCH.run(tail == "scalar", *inputs))


def _plan(steps: Steps, scalar_tail: bool, *inputs: View) -> tuple[Held | None, ...]:
    for name, view in zip(_NAMES, inputs):
        real_array(name, view.array and view.array.value)
    gates = inputs[0]
    if gates.dtype.kind in "iub":
        raise TypeError(f"gates must hold floating-point numbers; got dtype {gates.dtype}")
    if gates.ndim != 3 or gates.shape[1] != GATES:
        raise ValueError(f"gates must have shape (N, 3, H); got {gates.shape}")
    batch, hidden = gates.shape[0], int(gates.shape[2])
    if hidden > MAX_HIDDEN:
        raise ValueError(f"gates may have at most {MAX_HIDDEN} units; got {hidden}")
    stored = BF16 if gates.dtype.name == BF16.numpy_name else F32
    dtype, has_attention = NUMPY_TYPES[stored], len(inputs) == len(_NAMES)
    wide, narrow = (batch, GATES, hidden), (batch, hidden)
    wanted = [
        (wide, dtype),
        *[(narrow, dtype)] * 2,
        *[(narrow, _FLOAT32)] * 2,
        ((batch,), _FLOAT32),
    ]
    read = [_matching(steps, name, view, *form) for name, view, form in zip(_NAMES, inputs, wanted)]

    # One block: glibc hands several smaller ones back to the system, at a page fault per 4 KB.
    forms = [wanted[0], wanted[0], wanted[3], wanted[5]][: 3 + has_attention]
    row_bytes = [math.prod(shape[1:]) * kind.itemsize for shape, kind in forms]
    *offsets, end = accumulate([batch * nbytes for nbytes in row_bytes], initial=0)
    block = steps.aligned_empty((end,), _BYTE)
    results = [steps.before(np.ndarray, *form, block, at) for form, at in zip(forms, offsets)]
    written = [(block.address + at, nbytes) for at, nbytes in zip(offsets, row_bytes)]
    attention = [read[5], written[3]] if has_attention else [(0, 0)] * 2
    operands = read[0], *written[:2], *read[1:5], written[2], *attention

    def task(first: int, stop: int) -> list[int]:
        return [stop - first, *(start + first * nbytes for start, nbytes in operands)]

    config = PostGemmConfig(hidden, stored, has_attention, "scalar" if scalar_tail else "masked")
    units = batch * hidden
    share_out(
        steps, cache.load(generate, config), batch, task, units * _UNIT_COST, units * _UNIT_COST
    )
    return (*results, None)[:4]


_LAUNCH = Launch(_plan)


def _matching(
    steps: Steps, name: str, view: View, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[int, int]:
    """The address of the dense array, and the bytes of a row."""
    if view.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, to match gates; got {view.shape}")
    if view.dtype != dtype or not view.is_dense:
        view = steps.converted(view, dtype)
    return view.address, math.prod(shape[1:]) * dtype.itemsize
