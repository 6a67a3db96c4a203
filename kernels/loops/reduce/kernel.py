"""The reduction kernel's outline."""

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import Label
from jitgen.dtypes import F32, F64, DType
from jitgen.isa import Isa
from jitgen.kernels.loops.reduce.config import (
    ARENA_BYTES,
    OPERATIONS,
    Call,
    Config,
    Finish,
    Formula,
    Layout,
    Source,
)
from jitgen.kernels.loops.reduce.finish import Finisher
from jitgen.kernels.loops.reduce.layouts import LAYOUTS, MARGIN
from jitgen.kernels.loops.reduce.walk import Walk

_MXCSR_IEEE = 0x1F80  # subnormals kept, round to nearest, all exceptions masked, no flag set
_OVERFLOW, _UNDERFLOW = 0x08, 0x10


def generate(config: Config, isa: Isa) -> Kernel:
    formula = config.formula
    name = f"reduce_{formula.operation}_{config.source.dtype}_{config.layout.kind}"
    asm = Assembler(name, isa, Call)
    walk = Walk(asm, config)
    arena = asm.local(ARENA_BYTES + formula.words * MARGIN) + MARGIN
    accumulator = LAYOUTS[config.layout.kind](walk, config, arena)
    caller_mode, status, stop = asm.local(4), asm.local(8), Label("stop")

    asm.simd("STMXCSR", caller_mode)
    for tile in walk.tiles():
        asm.simd("LDMXCSR", asm.constant(_MXCSR_IEEE.to_bytes(4, "little"), "ieee"))
        accumulator.accumulate(tile)
        if formula.rounds and not formula.extended:
            # The CPU's flags tell a lost result from a true infinity, NaN or zero, at no cost.
            adds_only = formula.operation == "sum" and formula.power in (None, 1)
            flags = asm.integer()
            asm.simd("STMXCSR", status)
            asm.MOV(flags.low(4), status)
            with asm.when(
                flags & (_OVERFLOW if adds_only else _OVERFLOW | _UNDERFLOW) != 0, "in_range"
            ):
                asm.MOV(asm.args.alarm.at().sized(8), 1)
                asm.JMP(stop)
        Finisher(walk, config, arena, tile).finish()
    asm.place(stop)
    asm.simd("LDMXCSR", caller_mode)
    return asm.finish()


def typical_config(name: str, dtype: DType, *, columns: bool) -> Config:
    """For the rows or the columns of a large matrix of floats."""
    formula = Formula(OPERATIONS[name], F64 if dtype == F64 else F32)
    finish = Finish(divide=name == "mean", result=dtype, target=dtype)
    return Config(
        formula, Source(dtype), finish, Layout("columns", group=1) if columns else Layout()
    )
