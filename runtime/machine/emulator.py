"""Run generated code on an emulated CPU, directly on this process's memory.

The guest sees host memory at the same addresses. Each call starts with none of it mapped, and a
page is mapped when the code first touches it, if the host allows that access at that moment.
"""

import ctypes
import mmap
import os
import threading

from jitgen.runtime.machine.bochs import PAGE_FAULT, Core, Trap

_PAGE = 4096
_READ_ONLY, _WRITABLE = 0b101, 0b111  # page table bits: user, writable, present
_WRITE_ACCESS = 0b10  # in a page fault's error code

# In the upper half of the address space, where the host has nothing.
_STACK_TOP, _STACK_SIZE = 0xFFFF_9000_0000_0000, 1 << 20
_RETURN_ADDRESS = 0xFFFF_A000_0000_0000  # never mapped, so that returning stops the core

# Bochs caches decoded code by physical frame, and emptying that cache takes milliseconds. Every
# call takes new frames, so nothing stale can run, and they are reused only after this many.
_FRAMES_BEFORE_REUSE = 1 << 15

_EXCEPTIONS = {
    0: "divided by zero or overflowed a division (#DE)",
    6: "ran an invalid instruction (#UD)",
    12: "used a non-canonical stack address (#SS)",
    13: "used a misaligned or non-canonical address, or a forbidden instruction (#GP)",
    19: "raised an unmasked floating-point exception (#XM)",
}


class EmulationError(RuntimeError):
    """Emulated code did something that would have crashed the process on a real CPU."""


def run(entry: int, argument: int) -> None:
    """Call the System V function at address `entry` with one pointer-sized argument."""
    global _running
    with _lock:
        if _running:
            raise RuntimeError(
                "a signal handler or callback cannot emulate during an emulated call"
            )
        try:
            _running = True
            _machine().call(entry, argument)
        finally:
            _running = False


def require() -> None:
    """Start the emulator, or raise an error that says why it cannot run here."""
    with _lock:
        _machine()


class _HostAccess:
    """Asks the operating system whether a byte can be accessed: copying it fails if not."""

    def __init__(self) -> None:
        self._libc = libc = ctypes.PyDLL(None, use_errno=True)
        copy = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long)
        libc.pread.argtypes = libc.pwrite.argtypes = copy
        self._file: int = libc.memfd_create(b"jitgen-emulator", 1)  # closed on exec
        if self._file < 0:
            raise OSError(ctypes.get_errno(), "the emulator cannot create its scratch file")

    def allows(self, address: int, write: bool) -> bool:
        if self._libc.pwrite(self._file, address, 1, 0) != 1:
            return False
        # Writing the byte back races with nobody: the guest is about to write it.
        return not write or bool(self._libc.pread(self._file, address, 1, 0) == 1)

    def close(self) -> None:
        os.close(self._file)


class _AddressSpace:
    """The guest's page tables and stack, and the physical frames handed out so far."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.frames_used = 0
        self._tables: dict[int, memoryview] = {}
        self._borrowed: list[tuple[memoryview, int]] = []
        self.root = self._new_table()
        self.stack = mmap.mmap(-1, _STACK_SIZE, mmap.MAP_PRIVATE)
        for offset in range(0, _STACK_SIZE, _PAGE):
            table, index = self._entry(_STACK_TOP - _STACK_SIZE + offset)
            table[index] = self._new_frame(_address_of(self.stack) + offset) | _WRITABLE

    def borrow(self, address: int, write: bool) -> None:
        """Map the host's page at `address` until the next `give_back`."""
        table, index = self._entry(address)
        self._borrowed.append((table, index))
        frame = table[index] & -_PAGE or self._new_frame(address & -_PAGE)
        table[index] = frame | (_WRITABLE if write else _READ_ONLY)

    def give_back(self) -> None:
        for table, index in self._borrowed:
            table[index] = 0
        self._borrowed.clear()

    def _entry(self, address: int) -> tuple[memoryview, int]:
        table = self._tables[self.root]
        for shift in (39, 30, 21):
            index = address >> shift & 511
            if not table[index]:
                table[index] = self._new_table() | _WRITABLE
            table = self._tables[table[index] & -_PAGE]
        return table, address >> 12 & 511

    def _new_table(self) -> int:
        page = mmap.mmap(-1, _PAGE, mmap.MAP_PRIVATE)
        frame = self._new_frame(_address_of(page))
        self._tables[frame] = memoryview(page).cast("Q")
        return frame

    def _new_frame(self, host_page: int) -> int:
        self.frames_used += 1
        frame = (1 << 32) + self.frames_used * _PAGE  # above the addresses that devices have
        self._core.insert_frame(frame, host_page)
        return frame


class _Machine:
    def __init__(self) -> None:
        self._core = Core()
        self._space = _AddressSpace(self._core)
        self._host = _HostAccess()

    def call(self, entry: int, argument: int) -> None:
        core, space = self._core, self._clean_space()
        space.stack[-8:] = _RETURN_ADDRESS.to_bytes(8, "little")
        core.start(space.root, _STACK_TOP - 8, argument)
        trap = core.run_from(entry)
        while trap.instruction != _RETURN_ADDRESS:
            write = bool(trap.error_code & _WRITE_ACCESS)
            if trap.vector != PAGE_FAULT or not self._host.allows(trap.address, write):
                raise EmulationError(_describe(trap, entry))
            space.borrow(trap.address, write)
            trap = core.retry(trap)

    def leave_parent(self) -> None:
        """Stop sharing the scratch file with the process that forked this one."""
        self._host.close()
        self._host = _HostAccess()

    def _clean_space(self) -> _AddressSpace:
        # Cleaning before a call also covers one that an error, Ctrl-C or a fork cut short.
        if self._space.frames_used > _FRAMES_BEFORE_REUSE:
            self._core.forget_decoded_code()
            self._space = _AddressSpace(self._core)
        self._space.give_back()
        return self._space


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _describe(trap: Trap, entry: int) -> str:
    if trap.vector != PAGE_FAULT:
        what = _EXCEPTIONS.get(trap.vector, f"raised CPU exception {trap.vector}")
    elif trap.error_code & _WRITE_ACCESS:
        what = f"wrote to {trap.address:#x}, which is not writable"
    else:
        what = f"read {trap.address:#x}, which is not readable"
    return f"at offset {trap.instruction - entry:#x}, emulated code {what}"


_lock, _running = threading.RLock(), False
_started: _Machine | None = None


def _machine() -> _Machine:
    global _started
    if _started is None:
        _started = _Machine()
    return _started


def _after_fork() -> None:
    global _lock, _running
    _lock, _running = threading.RLock(), False  # its holder may not exist in the child
    if _started is not None:
        _started.leave_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
