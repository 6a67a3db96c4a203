"""The one calling convention: a kernel takes a pointer to a struct of 8-byte fields.

The struct is declared once, as a NamedTuple of `int` (addresses too) and `float` (float32) fields.
The assembler reads its offsets and the runtime packs it.
"""

import struct
from functools import lru_cache
from typing import Any, get_type_hints

from jitgen.dtypes import DType

FIELD_BYTES = 8

ArgumentType = type[Any]


class Pointer:
    """`Annotated[int, Pointer(F32)]` declares a field that takes an array of that type."""

    def __init__(self, dtype: DType, *, written: bool = False) -> None:
        if not isinstance(dtype, DType):
            raise TypeError(f"dtype must be one of the generator's, such as F32; got {dtype!r}")
        self.dtype, self.written = dtype, written


@lru_cache(maxsize=256)
def layout(arguments: ArgumentType) -> struct.Struct:
    codes = {int: "q", float: "f4x"}
    return struct.Struct("<" + "".join(codes[kind] for kind in get_type_hints(arguments).values()))


def offset_of(arguments: ArgumentType, field: str) -> int:
    fields: tuple[str, ...] = arguments._fields
    if field not in fields:
        raise AttributeError(f"{arguments.__name__} has no field {field!r}; it has {fields}")
    return FIELD_BYTES * fields.index(field)
