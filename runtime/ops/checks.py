"""Turning a caller's values into arrays and numbers, or into an error that names the argument."""

import math
import operator
from typing import Any

import numpy as np

from jitgen.runtime.machine.arrays import Array, is_masked

LARGEST = 2**31 - 1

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
    except (TypeError, RuntimeError) as error:  # a tensor that needs gradients, or is on a GPU
        raise TypeError(f"{name} cannot be read as a NumPy array: {error}") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def writable(out: object) -> Array:
    if not isinstance(out, np.ndarray) or is_masked(out):
        raise TypeError(f"out must be a NumPy array; got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    return out


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (int, np.integer, np.bool)):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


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
