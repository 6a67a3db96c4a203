"""Array addresses, and the allocation of everything that kernels write."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jitgen import _setup_lock
from jitgen.dtypes import BF16, DType
from jitgen.isa import CACHE_LINE
from jitgen.runtime.machine.native import ffi

Array = NDArray[Any]

_BYTE = np.dtype(np.uint8)
_KEPT_SCRATCH_BYTES = 2**26  # by each thread
_KEPT_BUFFERS = 6
_SMALL_SCRATCH_BYTES = 2**20

empty: Callable[..., Array] = np.empty


def understood_dtype(value: Any) -> np.dtype[Any]:
    """`np.dtype`, knowing "bfloat16" too. ml_dtypes is slow to import, so it waits till then."""
    if isinstance(value, str) and value == BF16.numpy_name:
        with _setup_lock:
            import ml_dtypes

        value = ml_dtypes.bfloat16
    dtype: np.dtype[Any] = np.dtype(value)
    return dtype


def is_masked(value: object) -> bool:
    """Whether this is a masked array. It asks without importing `numpy.ma`, which is slow."""
    return isinstance(value, np.ndarray) and hasattr(value, "mask") and np.ma.isMaskedArray(value)


class _NumpyTypes(dict[DType, np.dtype[Any]]):
    def __missing__(self, dtype: DType) -> np.dtype[Any]:
        return self.setdefault(dtype, understood_dtype(dtype.numpy_name))


NUMPY_TYPES = _NumpyTypes()


def _documented_address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _fastest_address() -> Callable[[Array], int]:
    """Reading the pointer that follows an array's object header is ten times as fast."""
    header = object.__basicsize__
    try:
        words = memoryview(ffi.buffer(ffi.cast("char*", header), 2**62)).cast("Q")
    except (OverflowError, TypeError, ValueError):
        return _documented_address

    def address(array: Array) -> int:
        return words[id(array) >> 3]

    probes = np.empty(3), np.empty((4, 5), np.uint8)[1:, ::-1]
    agrees = all(address(probe) == _documented_address(probe) for probe in probes)
    return address if agrees else _documented_address


# The address of an ndarray's first element. The caller keeps the array alive.
address = _fastest_address()


def aligned_empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """An uninitialised array that starts on a cache line."""
    if dtype is _BYTE and isinstance(shape, int):  # a third of the time, for calls that count it
        memory = np.empty(shape + CACHE_LINE, _BYTE)
        start = -address(memory) % CACHE_LINE
        return memory[start : start + shape]
    dtype = np.dtype(dtype)
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    memory = np.empty(count * dtype.itemsize + CACHE_LINE, _BYTE)
    return np.ndarray(shape, dtype, memory, -address(memory) % CACHE_LINE)


class _Spare(threading.local):
    def __init__(self) -> None:
        self.buffers: list[Array] = []


_spare = _Spare()


def take_scratch(nbytes: int) -> Array:
    """At least `nbytes` of aligned, uninitialised bytes. Returning them saves page faults."""
    # Out of reach meanwhile: a finalizer or a signal handler can start between any two lines.
    buffers, _spare.buffers = _spare.buffers, []
    found = None
    for index, buffer in enumerate(buffers):
        if nbytes <= buffer.size <= max(4 * nbytes, _SMALL_SCRATCH_BYTES):
            found = buffers.pop(index)
            break
    _spare.buffers = buffers
    return aligned_empty(nbytes, np.uint8) if found is None else found


def return_scratch(buffer: Array) -> None:
    buffers = _spare.buffers
    if buffer.size <= _KEPT_SCRATCH_BYTES:
        buffers.append(buffer)
    while len(buffers) > _KEPT_BUFFERS or sum(map(len, buffers)) > _KEPT_SCRATCH_BYTES:
        del buffers[:1]
