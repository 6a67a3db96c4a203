"""The reduction kernel's outline."""

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import Label
from jitgen.isa import Isa
from jitgen.kernels.loops.reduce.config import ReduceArguments, ReduceConfig
from jitgen.kernels.loops.reduce.finish import Finisher
from jitgen.kernels.loops.reduce.layouts import LAYOUTS, MARGIN
from jitgen.kernels.loops.reduce.walk import Walk

_MXCSR_IEEE = 0x1F80  # subnormals kept, round to nearest, all exceptions masked, no flag set


def generate(config: ReduceConfig, isa: Isa) -> Kernel:
    reducer = config.reducer
    name = f"reduce_{reducer.name}_{config.elements.dtype}_{config.layout.kind}"
    asm = Assembler(name, isa, ReduceArguments)
    walk = Walk(asm, config)
    arena = asm.local(reducer.words * (config.word_bytes + MARGIN)) + MARGIN
    accumulator = LAYOUTS[config.layout.kind](walk, config, arena)
    caller_mode, status, stop = asm.local(4), asm.local(8), Label("stop")

    asm.simd("STMXCSR", caller_mode)
    for tile in walk.tiles():
        asm.simd("LDMXCSR", asm.constant(_MXCSR_IEEE.to_bytes(4, "little"), "ieee"))
        accumulator.accumulate(tile)
        if reducer.range_errors:
            # The CPU's flags tell a lost result from a true infinity, NaN or zero, at no cost.
            flags = asm.integer()
            asm.simd("STMXCSR", status)
            asm.MOV(flags.low(4), status)
            with asm.when(flags & int(reducer.range_errors) != 0, "in_range"):
                asm.MOV(asm.args.range_error.at().sized(8), 1)
                asm.JMP(stop)
        Finisher(walk, config, arena, tile).finish()
    asm.place(stop)
    asm.simd("LDMXCSR", caller_mode)
    return asm.finish()
