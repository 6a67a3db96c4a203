"""A kernel of your own: one vector body serves every ISA, length, stride and input type."""

import numpy as np

import jitgen


@jitgen.elementwise
def wrap(v, x, period):
    """Bring x into the range from -period / 2 to period / 2."""
    turns = x / period + 0.5
    # The vector layer has no floor, so name the instruction, as in PeachPy.
    v.asm.simd("RNDSCALEPS" if v.isa.avx512 else "ROUNDPS", turns, turns, 0b1001)
    return x - turns * period


degrees = np.random.default_rng(0).integers(-9999, 9999, (300, 1001), np.int16)
for isa in jitgen.supported_isas():
    with jitgen.use_isa(isa):
        np.testing.assert_array_equal(wrap(degrees, 360), (degrees + 180) % 360 - 180)
    print(f"{isa}: matches NumPy")

print(wrap.listing("avx512"))  # on any host
