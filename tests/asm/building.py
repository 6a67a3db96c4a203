"""Small kernels built around a test's body, for the active ISA."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from jitgen.asm.assembler import Assembler
from jitgen.runtime.machine import dispatch
from jitgen.runtime.machine.native import Function
from jitgen.simd.vectors import Vectors


class Slots(NamedTuple):
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0


def assembler(**options):
    return Assembler("test", dispatch.target().isa, Slots, **options)


def finish(asm):
    """The kernel as a function of up to four arrays and integers."""
    function = Function(asm.finish(), emulate=dispatch.target().emulate)

    def call(*values):
        function(Slots(*(x.ctypes.data if isinstance(x, np.ndarray) else int(x) for x in values)))

    call.function = function
    return call


def every_width(dtype, **options):
    """Vectors of each width that the ISA has, each in a kernel of its own."""
    for width in (16, 32, 64):
        if width <= dispatch.target().isa.vector_bytes:
            yield Vectors(assembler(**options), dtype, width)


def numpy_type(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype.name == "bf16" else dtype.numpy_name)


def assert_same_values(actual, expected, label=""):
    """Equal bit for bit, except that one NaN is as good as another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(bits) != expected.view(bits)) & ~(
            np.isnan(actual) & np.isnan(expected)
        )
    assert not wrong.any(), (
        f"{label} at {np.argwhere(wrong)[:4].tolist()}: "
        f"got {actual[wrong][:4]}, expected {expected[wrong][:4]}"
    )
