"""The generator's public names, for kernels of your own: see docs/writing-a-kernel.md."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from jitgen.asm.assembler import Assembler, Loop
from jitgen.asm.operands import Label, Masked, Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import BF16, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64, DType
from jitgen.isa import Isa
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.maths import activations, exponentials
from jitgen.simd.vectors import Mask, Vec, Vectors

__all__ = [
    "BF16", "F16", "F32", "F64", "S8", "S16", "S32", "S64", "U8", "U16", "U32", "U64",
    "Array", "Assembler", "DType", "Int", "Isa", "Label", "Loop", "Mask", "Masked", "Memory",
    "Span", "Vec", "Vectors", "exp", "gelu", "log", "relu", "sigmoid", "spans", "tanh",
]  # fmt: skip

_Rest = ParamSpec("_Rest")


def _float32_only(
    function: Callable[Concatenate[Vec, _Rest], Vec],
) -> Callable[Concatenate[Vec, _Rest], Vec]:
    @functools.wraps(function)
    def checked(x: Vec, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Vec:
        if not isinstance(x, Vec) or x.v.dtype != F32:
            found = f"{x.v.dtype} lanes" if isinstance(x, Vec) else repr(x)
            raise TypeError(f"{function.__name__} takes a vector of f32 lanes; got {found}")
        return function(x, *args, **kwargs)

    return checked


exp = _float32_only(exponentials.exp)
gelu = _float32_only(exponentials.gelu)
log = _float32_only(exponentials.log)
relu = _float32_only(activations.relu)
sigmoid = _float32_only(exponentials.sigmoid)
tanh = _float32_only(activations.tanh)
