"""Turning a caller's values into arrays and integers, or into an error that names the argument."""

import operator
from typing import Any

import numpy as np

from jitgen.runtime.machine.arrays import Array

LARGEST = 2**31 - 1  # of a stride, a padding, a dilation or a block


def real_array(name: str, value: object) -> Array:
    if type(value) is not np.ndarray and np.ma.isMaskedArray(value):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(value)")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def integer(name: str, value: Any, lowest: int, highest: int = LARGEST) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {value!r}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}; got {number}")
    return number


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def pair(name: str, value: Any, highest: int = LARGEST) -> tuple[int, int]:
    if not is_sequence(value):
        raise TypeError(f"{name} must be a pair of integers; got {value!r}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair of integers; got {value!r}")
    return integer(name, value[0], 0, highest), integer(name, value[1], 0, highest)
