"""The worker threads. They spin briefly in generated code after a job, then sleep."""

import ctypes
import mmap
import sys
import threading
from typing import TYPE_CHECKING

import numpy as np

from jitgen import _setup_lock
from jitgen.deferred import DeferredModule
from jitgen.kernels.system.jobs import MAILBOX_BYTES, Mailbox, PoolState
from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.native import NativeCall, call_native, python_function

if TYPE_CHECKING:
    from jitgen.kernels.system import workers
else:
    workers = DeferredModule("jitgen.kernels.system.workers")

MAX_THREADS = 256
_ROOM_FOR_A_THREAD = 2**26  # bytes: its stack, with plenty to spare


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


YIELD_FUNCTION = _yield_function()


class Pool:
    """Serves one caller at a time. Any other meanwhile does its own job alone."""

    def __init__(self) -> None:
        self._lead = system_function(workers.generate_lead)
        self._serve = system_function(workers.generate_serve)
        self._workers, self.is_short_handed = 0, False
        self._boxes = np.zeros((MAX_THREADS + 1) * MAILBOX_BYTES, np.uint8)
        self._start = -arrays.address(self._boxes) % MAILBOX_BYTES
        state = PoolState(YIELD_FUNCTION, python_function("PyThread_release_lock"))
        self._state = self._write(0, state)
        # Never freed, as its threads go on running while the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def share(self, job: int, threads: int) -> NativeCall:
        """The call that runs a job on this many threads, or on as many as could be started."""
        if self._workers < threads - 1:
            with _setup_lock:
                while self._workers < threads - 1 and self._hire():
                    pass
        self.is_short_handed = self._workers < threads - 1
        return self._lead.address, self._state, job

    def _hire(self) -> bool:
        member, acquire = self._workers + 1, python_function("PyThread_acquire_lock")
        try:
            # `start` waits for ever for a thread that gets its stack and then runs out of memory.
            mmap.mmap(-1, _ROOM_FOR_A_THREAD, access=mmap.ACCESS_COPY).close()
            # Counted first: an interrupt must never leave two workers on one mailbox.
            self._workers = member
            alarm = call_native((python_function("PyThread_allocate_lock"), 0))
            call_native((acquire, alarm, 1))
            mailbox = self._write(member, Mailbox(member, YIELD_FUNCTION, acquire, alarm))
            life = [(self._serve.address, mailbox)]
            threading.Thread(None, call_native, f"jitgen-{member}", life, daemon=True).start()
        except (OSError, RuntimeError):  # out of memory or threads; the others take its share
            self._workers = member - 1
            return False
        return True

    def _write(self, member: int, record: PoolState | Mailbox) -> int:
        offset = self._start + member * MAILBOX_BYTES
        # Not the fields with defaults: a caller may have posted to this mailbox already.
        fixed = record[: -len(record._field_defaults)]
        self._boxes[offset:].view(np.int64)[: len(fixed)] = fixed
        return arrays.address(self._boxes) + offset
