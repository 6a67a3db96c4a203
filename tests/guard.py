"""Arrays that touch an inaccessible page, so that reading or writing past their edge faults."""

import ctypes
import math
import mmap
import sys

import numpy as np

SIDES = ("front", "back")
PAGE = mmap.PAGESIZE

if sys.platform == "win32":
    NO_ACCESS, _PRIVATE = 1, {}

    def protect(address, size, protection):
        where, before = (ctypes.c_void_p(address), ctypes.c_size_t(size)), ctypes.c_uint32()
        if not ctypes.windll.kernel32.VirtualProtect(*where, protection, ctypes.byref(before)):
            raise ctypes.WinError()

else:
    NO_ACCESS, _PRIVATE = 0, {"flags": mmap.MAP_PRIVATE}
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def protect(address, size, protection):
        if _libc.mprotect(address, size, protection):
            raise OSError(ctypes.get_errno(), "mprotect failed")


def guarded_empty(shape, dtype, side, alignment=1):
    """A C-ordered array whose first ("front") or last ("back") byte touches a guard page.

    With an `alignment`, the back is as near as that allows. Every byte starts as 0xFF, which is
    NaN in each float type, so that a value that was never written shows.
    """
    if side not in SIDES:
        raise ValueError(f"side is {side!r}; use one of {SIDES}")
    dtype = np.dtype(dtype)
    size = int(math.prod(shape) if np.iterable(shape) else shape) * dtype.itemsize
    span = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * PAGE, **_PRIVATE), np.uint8)
    memory[PAGE : PAGE + span] = 0xFF
    for offset in (0, PAGE + span):
        protect(memory.ctypes.data + offset, PAGE, NO_ACCESS)
    start = PAGE if side == "front" else (PAGE + span - size) // alignment * alignment
    # The base covers only the array, so that printing it in a failure report is safe.
    return np.ndarray(shape, dtype, np.frombuffer(memory.data[start : start + size], np.uint8))


def guarded(array, side):
    """A C-ordered copy of `array` whose first ("front") or last ("back") byte touches a guard."""
    array = np.asarray(array)
    copy = guarded_empty(array.shape, array.dtype, side)
    copy[...] = array
    return copy


def guard_allocations(monkeypatch, side):
    """Guard the outputs, packed weights and scratch that operators allocate for themselves."""
    from jitgen.runtime.machine import arrays, cache, launch

    # Generated code would allocate by itself.
    monkeypatch.setattr(launch.Misses, "worth_tracing", lambda *_: False)
    cache.forget_plans()

    def empty(shape, dtype, order="C"):
        if order == "F":
            return guarded_empty(shape[::-1], dtype, side).T
        return guarded_empty(shape, dtype, side)

    monkeypatch.setattr(arrays, "empty", empty)
    monkeypatch.setattr(
        arrays, "aligned_empty", lambda shape, dtype: guarded_empty(shape, dtype, side, 64)
    )
    monkeypatch.setattr(arrays, "take_scratch", lambda size: arrays.aligned_empty(size, np.uint8))
    monkeypatch.setattr(arrays, "return_scratch", lambda buffer: None)
