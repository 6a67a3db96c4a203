"""Memory for generated code, which is never writable and executable at once."""

import ctypes
import errno
import mmap
import sys
import weakref


class ExecutablePages:
    """A read-only, executable copy of `code` at `address`, mapped while this object lives."""

    __slots__ = ("__weakref__", "address", "size")

    def __init__(self, code: bytes) -> None:
        if not code:
            raise ValueError("code is empty; it needs at least one instruction")
        self.size: int = len(code)
        self.address: int = _map_writable(self.size)
        release = weakref.finalize(self, _unmap, self.address, self.size)
        release.atexit = False  # a daemon thread may still be running the code
        try:
            ctypes.memmove(self.address, code, self.size)
            _make_executable(self.address, self.size)
        except BaseException:
            release()
            raise


def _failure(error: OSError, size: int) -> Exception:
    if error.errno in (errno.ENOMEM, errno.EAGAIN):
        return MemoryError(f"cannot map {size} bytes for generated code: {error.strerror}")
    return PermissionError(
        f"this process is denied executable memory ({error.strerror}), which jitgen needs to run "
        "the code that it generates. Look for a policy such as systemd's MemoryDenyWriteExecute, "
        "SELinux's execmem, a seccomp filter or Windows' Arbitrary Code Guard."
    )


_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
    _READ_WRITE, _EXECUTE_READ = 0x04, 0x20

    _system = ctypes.WinDLL("kernel32", use_last_error=True)
    _system.VirtualAlloc.argtypes = (_POINTER, _SIZE, _INT, _INT)
    _system.VirtualAlloc.restype = _POINTER
    _system.VirtualProtect.argtypes = (_POINTER, _SIZE, _INT, _POINTER)
    _system.VirtualFree.argtypes = (_POINTER, _SIZE, _INT)

    def _map_writable(size: int) -> int:
        address: int | None = _system.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)
        if not address:
            raise _failure(OSError(errno.ENOMEM, ctypes.FormatError(ctypes.get_last_error())), size)
        return address

    def _make_executable(address: int, size: int) -> None:
        if not _system.VirtualProtect(address, size, _EXECUTE_READ, ctypes.byref(_INT())):
            raise _failure(ctypes.WinError(ctypes.get_last_error()), size)

    def _unmap(address: int, size: int) -> None:
        _system.VirtualFree(address, 0, _RELEASE)

else:
    import os

    _MAP_FAILED = _POINTER(-1).value

    _system = ctypes.CDLL(None, use_errno=True)
    _system.mmap.argtypes = (_POINTER, _SIZE, _INT, _INT, _INT, ctypes.c_long)
    _system.mmap.restype = _POINTER
    _system.mprotect.argtypes = (_POINTER, _SIZE, _INT)
    _system.munmap.argtypes = (_POINTER, _SIZE)

    def _last_error() -> OSError:
        number = ctypes.get_errno()
        return OSError(number, os.strerror(number))

    def _map_writable(size: int) -> int:
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON
        address: int = _system.mmap(None, size, protection, flags, -1, 0)
        if address == _MAP_FAILED:
            raise _failure(_last_error(), size)
        return address

    def _make_executable(address: int, size: int) -> None:
        if _system.mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise _failure(_last_error(), size)

    def _unmap(address: int, size: int) -> None:
        _system.munmap(address, size)
