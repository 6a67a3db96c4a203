"""The generator's public names, for kernels of your own: see docs/writing-a-kernel.md."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from jitgen.asm.arguments import Pointer
from jitgen.asm.assembler import Assembler, Loop
from jitgen.asm.operands import Label, Masked, Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import BF16, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64, DType
from jitgen.isa import Isa
from jitgen.simd.accumulation import accumulate
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.maths import (
    activations,
    error_functions,
    exponentials,
    hyperbolic,
    powers,
    rounding,
    trigonometry,
)
from jitgen.simd.vectors import Lanewise, Mask, Vec, Vectors

__all__ = [
    "BF16", "F16", "F32", "F64", "S8", "S16", "S32", "S64", "U8", "U16", "U32", "U64",
    "Array", "Assembler", "DType", "Int", "Isa", "Label", "Loop", "Mask", "Masked", "Memory",
    "Pointer", "Span", "Vec", "Vectors", "accumulate", "arccos", "arccosh", "arcsin", "arcsinh",
    "arctan", "arctan2", "arctanh", "cbrt", "ceil", "copysign", "cos", "cosh", "erf", "erfc", "exp",
    "exp2", "expm1", "floor", "fmod", "gelu", "hypot", "log", "log1p", "log2", "log10", "power",
    "relu", "rint", "sigmoid", "sin", "sinh", "spans", "tan", "tanh", "trunc",
]  # fmt: skip

_Rest = ParamSpec("_Rest")


def _float_vector(name: str, x: object) -> Vec:
    if not isinstance(x, Vec) or x.v.dtype not in (F32, F64):
        found = f"{x.v.dtype} lanes" if isinstance(x, Vec) else repr(x)
        raise TypeError(f"{name} takes a vector of f32 or f64 lanes; got {found}")
    return x


def _unary(
    function: Callable[Concatenate[Vec, _Rest], Vec],
) -> Callable[Concatenate[Vec, _Rest], Vec]:
    @functools.wraps(function)
    def checked(x: Vec, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Vec:
        return function(_float_vector(function.__name__, x), *args, **kwargs)

    return checked


def _binary(function: Callable[[Vec, Vec], Vec]) -> Callable[[Lanewise, Lanewise], Vec]:
    """Either operand may be a number."""

    @functools.wraps(function)
    def checked(a: Lanewise, b: Lanewise, /) -> Vec:
        name = function.__name__
        v = _float_vector(name, a if isinstance(a, Vec) else b).v
        a, b = v.value(a), v.value(b)
        if b.v.dtype != v.dtype:
            raise TypeError(f"{name} takes lanes of one type; got {v.dtype} and {b.v.dtype}")
        return function(a, b)

    return checked


exp = _unary(exponentials.exp)
exp2 = _unary(exponentials.exp2)
expm1 = _unary(exponentials.expm1)
log = _unary(exponentials.log)
log2 = _unary(exponentials.log2)
log10 = _unary(exponentials.log10)
log1p = _unary(exponentials.log1p)

power = _binary(powers.power)
cbrt = _unary(powers.cbrt)
hypot = _binary(powers.hypot)

sin = _unary(trigonometry.sin)
cos = _unary(trigonometry.cos)
tan = _unary(trigonometry.tan)
arcsin = _unary(trigonometry.arcsin)
arccos = _unary(trigonometry.arccos)
arctan = _unary(trigonometry.arctan)
arctan2 = _binary(trigonometry.arctan2)

sinh = _unary(hyperbolic.sinh)
cosh = _unary(hyperbolic.cosh)
tanh = _unary(hyperbolic.tanh)
arcsinh = _unary(hyperbolic.arcsinh)
arccosh = _unary(hyperbolic.arccosh)
arctanh = _unary(hyperbolic.arctanh)

erf = _unary(error_functions.erf)
erfc = _unary(error_functions.erfc)

floor = _unary(rounding.floor)
ceil = _unary(rounding.ceil)
trunc = _unary(rounding.trunc)
rint = _unary(rounding.rint)
copysign = _binary(rounding.copysign)
fmod = _binary(rounding.fmod)

sigmoid = _unary(exponentials.sigmoid)
gelu = _unary(error_functions.gelu)
relu = _unary(activations.relu)
