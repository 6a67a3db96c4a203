"""The checks that only convolution needs."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jitgen.dtypes import BF16, F16, F32, S8, S32, U8, DType
from jitgen.runtime.ops.checks import LARGEST, integer

MAX_CHANNELS = 2**24  # so that the pixels of one loop trip are within a 32-bit displacement

_KERNEL_TYPES = {dtype.numpy_name: dtype for dtype in (F32, BF16, F16, S32, S8, U8)}


def is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_plain(values: tuple[Any, ...]) -> bool:
    """Whether these are just ints and tuples, and so are safe as the key of a cached check."""
    pending = [*values]
    for value in pending:
        if type(value) is tuple:
            pending += value
        elif type(value) is not int:
            return False
    return True


def pair(name: str, value: Any, highest: int = LARGEST) -> tuple[int, int]:
    if not is_sequence(value):
        raise TypeError(f"{name} must be a pair of integers; got {value!r}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair of integers; got {value!r}")
    return integer(name, value[0], 0, highest), integer(name, value[1], 0, highest)


def shape(name: str, value: Any) -> tuple[int, ...]:
    if not is_sequence(value):
        raise TypeError(f"{name} must be a sequence of integers; got {value!r}")
    return tuple([integer(name, size, 0, 2**62) for size in value])


def choice(name: str, value: object, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}; got {value!r}")
    return value


def kernel_type(dtype: np.dtype[Any]) -> DType | None:
    return _KERNEL_TYPES.get(dtype.name)


def result_type(name: str, value: Any) -> DType:
    try:
        dtype = (
            BF16 if isinstance(value, str) and value == "bfloat16" else kernel_type(np.dtype(value))
        )
    except (TypeError, ValueError):
        dtype = None
    if dtype is None:
        raise TypeError(f"{name} must be one of {', '.join(_KERNEL_TYPES)}; got {value!r}")
    return dtype
