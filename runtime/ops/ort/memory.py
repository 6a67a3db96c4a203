"""Giving memory back to the system. All of it is advice, which only Linux is given."""

import ctypes
import mmap
import sys
import tempfile
from contextlib import suppress
from mmap import PAGESIZE

import numpy as np

from jitgen.runtime.machine.arrays import Array, address, aligned_empty

if sys.platform == "linux":
    _MADV_PAGEOUT, _MAP_FIXED = 21, 0x10
    _POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    _libc = ctypes.CDLL(None)
    _libc.madvise.argtypes = (_POINTER, _SIZE, _INT)
    _libc.mmap.argtypes = (_POINTER, _SIZE, _INT, _INT, _INT, ctypes.c_long)
    _libc.mmap.restype = _POINTER

    def page_out(array: Array) -> None:
        """Let a contiguous array leave memory if it maps a file. Its values can still be read."""
        pages = _whole_pages(array)
        _libc.madvise(address(pages), pages.size, _MADV_PAGEOUT)

    def movable_bytes(size: int) -> Array:
        """A buffer of its own pages, any part of which may be given to `move_to_file`."""
        try:
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size} bytes") from error
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # as NumPy does
        return np.frombuffer(pages, np.uint8)

    def move_to_file(part: Array) -> None:
        """Make it a read-only map of an unlinked file, which takes memory only when it is read."""
        pages = _whole_pages(part)
        with suppress(OSError), tempfile.TemporaryFile() as file:  # there may be nowhere to write
            file.write(pages.data)
            file.flush()
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            start = _libc.mmap(address(pages), pages.size, mmap.PROT_READ, flags, file.fileno(), 0)
            if start != address(pages) and pages.size:  # and the old pages may be gone
                raise MemoryError(f"cannot map {pages.size} bytes")

    def trim_heap() -> None:
        """Return the free pages in the midst of the C library's heap."""
        _libc.malloc_trim(0)

    def _whole_pages(array: Array) -> Array:
        inside = array.reshape(-1).view(np.uint8)[-address(array) % PAGESIZE :]
        return inside[: inside.size // PAGESIZE * PAGESIZE]

else:

    def page_out(array: Array) -> None: ...

    def movable_bytes(size: int) -> Array:
        return aligned_empty(size, np.uint8)

    def move_to_file(part: Array) -> None: ...

    def trim_heap() -> None: ...
