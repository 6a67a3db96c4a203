"""Kernels that do nothing but multiply-add or read, to measure what the machine allows."""

from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.isa import Isa
from jitgen.simd.vectors import Vectors

FMA_CHAINS = 12
READ_STREAMS = 4
READ_STEP = 256  # bytes of each stream per trip


class LimitArguments(NamedTuple):
    repeats: int
    source: int = 0
    stream_bytes: int = 0  # a multiple of READ_STEP


def generate_fma(_: None, isa: Isa) -> Kernel:
    asm = Assembler("fma_peak", isa, LimitArguments)
    v = Vectors(asm)
    factor = v.constant(2.0**-20).copy()
    chains = [v.constant(1).copy() for _ in range(FMA_CHAINS)]
    with asm.repeat(asm.args.repeats, align=True):
        for chain in chains:
            chain.add_product(factor, factor)
    return asm.finish()


def generate_read(streams: int, isa: Isa) -> Kernel:
    asm = Assembler("read_bandwidth", isa, LimitArguments)
    v = Vectors(asm)
    length = asm.args.stream_bytes
    with asm.repeat(asm.args.repeats):
        starts = [asm.args.source + length * stream for stream in range(streams)]
        for offset in asm.range(0, length, READ_STEP):
            for start in starts:
                for ahead in range(0, READ_STEP, v.width):
                    v.load(start.at(offset) + ahead)
    return asm.finish()
