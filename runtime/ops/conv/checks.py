"""Turning a caller's values into arrays and integers, or into an error that names the argument."""

import math
import operator
from typing import Any

import numpy as np

from jitgen.dtypes import BF16, F16, F32, S8, S32, U8, DType
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array, is_masked

LARGEST = 2**31 - 1  # of a padding or a dilation
MAX_CHANNELS = 2**24  # so that the pixels of one loop trip are within a 32-bit displacement

_KERNEL_TYPES = {dtype.numpy_name: dtype for dtype in (F32, BF16, F16, S32, S8, U8)}
_USUAL_DTYPES = frozenset(map(np.dtype, ("float32", "float16", "int8", "uint8")))


def real_array(name: str, value: object) -> Array:
    if type(value) is np.ndarray and value.dtype in _USUAL_DTYPES:
        return value
    if is_masked(value):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(value)")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def integer(name: str, value: Any, lowest: int, highest: int = LARGEST) -> int:
    if type(value) is int and lowest <= value <= highest:
        return value
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {value!r}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}; got {number}")
    return number


def as_float(value: Any) -> float:
    """A real number as a float, which is infinite for an integer too large for one."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_plain(values: tuple[Any, ...]) -> bool:
    """Whether these are just ints and tuples, and so are safe as the key of a remembered check."""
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


def kernel_type(dtype: np.dtype[Any]) -> DType | None:
    return _KERNEL_TYPES.get(dtype.name)


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return NUMPY_TYPES[dtype]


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
