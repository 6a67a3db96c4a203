"""Kernels loaded into executable memory, and calls to them through cffi."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import _cffi_backend

from jitgen.asm.program import Kernel
from jitgen.runtime.machine import inspection, tracing
from jitgen.runtime.machine.pages import ExecutablePages

# The backend's own FFI parses simple types without importing a C parser.
ffi: Any = _cffi_backend.FFI()

NativeCall = tuple[int, ...]  # a function's address, and then its arguments


class Function:
    """A callable kernel. Its code stays mapped for as long as this object lives."""

    __slots__ = (
        "__weakref__",
        "_pages",
        "address",
        "argument_bytes",
        "emulated",
        "pack",
        "program",
        "run_unobserved",
    )

    def __init__(self, kernel: Kernel, *, emulate: bool = False) -> None:
        self.program, self.emulated = kernel.program, emulate
        self.pack, self.argument_bytes = kernel.arguments.pack, kernel.arguments.size
        self._pages = ExecutablePages(kernel.program.code)
        self.address = self._pages.address
        inspection.mapped(kernel.program, self._pages)
        # For a kernel that is part of the runtime, and so of no trace.
        self.run_unobserved: Callable[[Any], None] = (
            _on_emulator(self.address) if emulate else ffi.cast("void(*)(char*)", self.address)
        )

    def disarmed(self) -> "Function":
        """Make it do nothing when it is run. Like an emulated one, it stays off the workers."""
        self.emulated, self.run_unobserved = True, lambda _: None
        return self

    def __call__(self, arguments: tuple[float, ...]) -> None:
        """Run the kernel on an instance of its argument struct."""
        self.run(self.pack(*arguments))

    def run(self, packed: bytes) -> None:
        """Run the kernel on packed arguments, with the GIL released."""
        if tracing.observers:
            with tracing.observed(self.program):
                self.run_unobserved(packed)
        else:
            self.run_unobserved(packed)


def call_native(call: NativeCall) -> int:
    """Make the call with the GIL released."""
    result: int = ffi.cast(_signature(len(call) - 1), call[0])(*call[1:])
    return result


@cache
def python_function(name: str) -> int:
    """The address of a function of Python's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@cache
def _signature(arguments: int) -> object:
    return ffi.typeof(f"int64_t(*)({', '.join(['int64_t'] * arguments)})")


def _on_emulator(entry: int) -> Callable[[bytes], None]:
    from jitgen.runtime.machine import emulator

    return lambda packed: emulator.run(entry, int(ffi.cast("uintptr_t", ffi.from_buffer(packed))))
