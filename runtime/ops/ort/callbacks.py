"""Native functions for ONNX Runtime to call. They last as long as the process does."""

import ctypes
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from jitgen import _setup_lock
from jitgen.asm.assembler import Kernel
from jitgen.isa import SSE41
from jitgen.kernels.system import callbacks
from jitgen.kernels.system.callbacks import CallbackClosure, GetterClosure
from jitgen.runtime.machine import disk_cache
from jitgen.runtime.machine.pages import ExecutablePages

Kept = TypeVar("Kept")


@cache
def returning(value: int, at_index_0: int | None = None) -> int:
    """A function that returns `value`, or else `at_index_0` if its second argument is 0."""
    closure = GetterClosure(value if at_index_0 is None else at_index_0, value)
    return _load(callbacks.generate_getter, closure)


def calling(
    function: Callable[..., int],
    on_error: Callable[[BaseException], int],
    last_resort: tuple[int, int, int],
) -> int:
    """A function that takes the GIL and calls `function` with its integer arguments.

    If that raises, it returns what `on_error` makes of the exception. If that does too, it returns
    the result of `last_resort`, which is a native function's address and then its arguments.
    """
    formats = string("K" * len(inspect.signature(function).parameters))
    api = {n: symbol(ctypes.pythonapi, n) for n in CallbackClosure._fields if n.startswith("Py")}
    own = id(immortal(function)), formats, id(immortal(on_error)), *last_resort
    return _load(callbacks.generate_callback, CallbackClosure(*own, **api))


@cache
def string(text: str) -> int:
    return ctypes.addressof(immortal(ctypes.create_string_buffer(text.encode())))


def symbol(library: Any, name: str) -> int:
    """The address of a function in a ctypes library, or 0."""
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def immortal(value: Kept) -> Kept:
    """ONNX Runtime keeps pointers to these, even while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _load(generate: disk_cache.Generator[None], closure: GetterClosure | CallbackClosure) -> int:
    return immortal(ExecutablePages(callbacks.bind(_kernel(generate), closure))).address


@cache
def _kernel(generate: disk_cache.Generator[None]) -> Kernel:
    with _setup_lock:
        return disk_cache.fetch(generate, None, SSE41)[0]
