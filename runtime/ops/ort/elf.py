"""A Linux library whose one symbol is the address of a function already in this process.

ONNX Runtime takes custom operators only from a library that exports `RegisterCustomOps`. An
absolute symbol needs no code, so the file is five ELF records and no compiler is involved.
"""

import ctypes
import os
import struct

from jitgen.runtime.ops.ort.callbacks import symbol

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC = struct.Struct("<12Q")

_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
_ET_DYN, _EM_X86_64 = 3, 62
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_READ_WRITE, _GLOBAL_FUNCTION, _SHN_ABS = 6, 0x12, 0xFFF1
_SYS_MEMFD_CREATE, _MFD_CLOEXEC = 319, 1


def exporting(name: str, address: int) -> str:
    """The path of such a library, which lives in memory for as long as the process does."""
    descriptor = _memory_file()
    os.write(descriptor, _image(name, address))
    path = f"/proc/self/fd/{descriptor}"
    if symbol(ctypes.CDLL(path), name) != address:
        raise OSError("this needs a loader that resolves absolute symbols, as glibc 2.28 does")
    return path


def _memory_file() -> int:
    """Through the C library, since a Python built against an old one has no `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.syscall(_SYS_MEMFD_CREATE, b"jitgen-onnx", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _image(name: str, address: int) -> bytes:
    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
    hashes = struct.pack("<5I", 1, 2, 1, 0, 0)  # one bucket, whose chain is the one symbol
    strings = f"\0{name}\0".encode()

    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = dynamic_at + _DYNAMIC.size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    size = strings_at + len(strings)

    header = _HEADER.pack(
        _IDENTITY, _ET_DYN, _EM_X86_64, 1, 0, _HEADER.size, 0, 0,
        _HEADER.size, _SEGMENT.size, 3, 0, 0, 0,
    )  # fmt: skip
    segments = [
        _SEGMENT.pack(kind, _READ_WRITE, start, start, start, length, length, alignment)
        for kind, start, length, alignment in (
            (_PT_LOAD, 0, size, 4096),
            (_PT_DYNAMIC, dynamic_at, _DYNAMIC.size, 8),
            (_PT_GNU_STACK, 0, 0, 16),  # without it, the loader makes every stack executable
        )
    ]
    dynamic = _DYNAMIC.pack(
        _DT_HASH, hashes_at, _DT_STRTAB, strings_at, _DT_SYMTAB, symbols_at,
        _DT_STRSZ, len(strings), _DT_SYMENT, _SYMBOL.size, _DT_NULL, 0,
    )  # fmt: skip
    return b"".join([header, *segments, dynamic, symbols, hashes, strings])
