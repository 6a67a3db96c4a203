"""The gate gradients of one backward step of a linear-before-reset GRU, for a batch of rows."""

import operator
from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.dtypes import F32, DType
from jitgen.isa import Isa
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.vectors import Vec, Vectors

GATES = 3
MAX_HIDDEN = 2**26  # the gates of a row are a 32-bit displacement apart


class PostGemmConfig(NamedTuple):
    hidden: int
    dtype: DType  # of the gates, grid, previous state and gate gradients; the rest is float32
    attention: bool
    tail: str  # "masked" or "scalar"


class PostGemmArguments(NamedTuple):
    rows: int
    gates: int
    d_gates: int
    d_cell: int
    grid: int
    h_prev: int
    d_layer: int
    d_iter: int
    d_h_prev: int
    attention: int
    d_attention: int


class _Row(NamedTuple):
    gates: Array
    d_gates: Array
    d_cell: Array
    grid: Array
    h_prev: Array
    d_layer: Array
    d_iter: Array
    d_h_prev: Array


def generate(config: PostGemmConfig, isa: Isa) -> Kernel:
    asm = Assembler("gru_lbr_bwd_postgemm", isa, PostGemmArguments, flush_subnormals=True)
    v, hidden = Vectors(asm), config.hidden
    dtypes = [config.dtype] * 5 + [F32] * 3
    row = _Row(
        *(Array(getattr(asm.args, name), dtype) for name, dtype in zip(_Row._fields, dtypes))
    )
    for index in asm.range(0, asm.args.rows, name="rows"):
        if config.attention:
            attention = v.broadcast(asm.args.attention.at(index, F32.size))
            # A narrow tail has its own sum, since writing part of a register clears the rest.
            sums = {v.width: v.zeros(), 16: v.fitting(4).zeros()}
            for span in spans(v, hidden, tail=config.tail):
                term = _differentiate(span, row, hidden, span.v.value(attention))
                assert term is not None
                if span.v.width not in sums:
                    term = operator.add(*span.v.halves(term))
                sums[term.v.width] += term
            total, *others = (each.v.fold(each, operator.add) for each in sums.values())
            total.v.store(asm.args.d_attention.at(index, F32.size), sum(others, total))
        else:
            for span in spans(v, hidden, tail=config.tail):
                _differentiate(span, row, hidden, None)
        asm.comment("next row")
        for position, (address, dtype, _) in enumerate(row):
            address += (GATES if position < 3 else 1) * hidden * dtype.size
    return asm.finish()


def _differentiate(span: Span, row: _Row, hidden: int, attention: Vec | None) -> Vec | None:
    """Store the gradients of a span's units, and return their terms of the attention's."""
    asm = span.v.asm
    u, r, o = (span.load(row.gates.skip(gate * hidden)) for gate in range(GATES))
    dh = span.load(row.d_layer) + span.load(row.d_iter)
    asm.comment("through h = keep h_prev + (1 - keep) o, where keep = (1 - attention) u")
    d_keep = dh * (span.load(row.h_prev) - o)
    keep, d_u = (u, d_keep) if attention is None else (x * (1 - attention) for x in (u, d_keep))
    dz_u = d_u * (u * (1 - u))
    dz_o = dh * (1 - keep) * o.v.fma(o, o, 1, negate=True)
    asm.comment("through r * grid")
    dz_r, d_grid = dz_o * span.load(row.grid) * (r * (1 - r)), dz_o * r
    asm.comment("store d_h_prev, then each gate of d_gates and d_cell")
    span.store(row.d_h_prev, dh * keep)
    for gate, pair in enumerate([(dz_u, dz_u), (dz_r, dz_r), (dz_o, d_grid)]):
        span.store(row.d_gates.skip(gate * hidden), pair[0])
        span.store(row.d_cell.skip(gate * hidden), pair[1])
    return None if attention is None else -(d_keep * u)
