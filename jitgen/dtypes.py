"""Element types, as the generator sees them."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

# Each float type's bits of precision, and the exponent of the first power of two that overflows.
_FLOATS = {"f16": (11, 16), "bf16": (8, 128), "f32": (24, 128)}


class DType(NamedTuple):
    name: str
    kind: str  # "f" float, "i" signed, "u" unsigned, "b" truth value
    size: int
    numpy_name: str

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_half(self) -> bool:
        """Whether this is a float that x86 stores but does not compute in."""
        return self.kind == "f" and self.size == 2

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer type."""
        bits = 8 * self.size
        return (0, 2**bits - 1) if self.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def nearest(self, value: float) -> float:
        """A number rounded to a float type, ties to even. It may overflow to infinity."""
        if self.name not in _FLOATS or not math.isfinite(value):
            return value
        precision, highest = _FLOATS[self.name]
        last_place = 2.0 ** (max(math.frexp(value)[1], 3 - highest) - precision)
        magnitude = round(abs(value) / last_place) * last_place
        return math.copysign(magnitude if magnitude < 2.0**highest else math.inf, value)

    def encode(self, value: float) -> bytes:
        """The bytes of one element. Integers wrap."""
        if self.name == "bf16":
            return struct.pack("<f", self.nearest(value))[2:]
        if self.is_float:
            return struct.pack({"f16": "<e", "f32": "<f", "f64": "<d"}[self.name], value)
        return (int(value) % (1 << 8 * self.size)).to_bytes(self.size, "little")


F64 = DType("f64", "f", 8, "float64")
F32 = DType("f32", "f", 4, "float32")
F16 = DType("f16", "f", 2, "float16")
BF16 = DType("bf16", "f", 2, "bfloat16")
S64 = DType("s64", "i", 8, "int64")
S32 = DType("s32", "i", 4, "int32")
S16 = DType("s16", "i", 2, "int16")
S8 = DType("s8", "i", 1, "int8")
U64 = DType("u64", "u", 8, "uint64")
U32 = DType("u32", "u", 4, "uint32")
U16 = DType("u16", "u", 2, "uint16")
U8 = DType("u8", "u", 1, "uint8")
BOOL = DType("bool", "b", 1, "bool")  # of a comparison; its lanes are masks

DTYPES = (F64, F32, F16, BF16, S64, S32, S16, S8, U64, U32, U16, U8)


def dtype_named(name: str) -> DType:
    """Look a type up by its short name ("bf16") or NumPy's ("bfloat16")."""
    for dtype in DTYPES:
        if name in (dtype.name, dtype.numpy_name):
            return dtype
    raise ValueError(f"dtype must be one of {', '.join(d.name for d in DTYPES)}; got {name!r}")
