"""The worker threads. They spin briefly in generated code after a job, then sleep."""

import ctypes
import mmap
import sys
import threading

import numpy as np

from jitgen.kernels.system import workers
from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.native import ffi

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
    """Serves one caller at a time: hold `lock` around `run`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._lead = system_function(workers.generate_lead)
        self._serve = system_function(workers.generate_serve)
        self._alarms: list[threading.Lock] = []
        # Never freed, as a daemon thread may poll its mailbox while the interpreter exits.
        boxes = np.zeros((MAX_THREADS + 1, workers.MAILBOX_BYTES), np.uint8)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(boxes))
        self.mailboxes = arrays.address(boxes) + -arrays.address(boxes) % workers.MAILBOX_BYTES

    def run(self, job: bytearray, threads: int) -> None:
        while len(self._alarms) < threads - 1 and self._hire():
            pass
        for alarm in self._alarms[: threads - 1]:
            if alarm.locked():
                alarm.release()
        self._lead.run_unobserved(ffi.from_buffer(job))

    def _hire(self) -> bool:
        index, alarm = len(self._alarms), threading.Lock()
        mailbox = self.mailboxes + index * workers.MAILBOX_BYTES
        arguments = self._serve.pack(*workers.Worker(mailbox, index + 1, YIELD_FUNCTION))

        def work() -> None:
            while alarm.acquire():
                self._serve.run_unobserved(arguments)

        try:
            # `start` waits for ever for a thread that gets its stack and then runs out of memory.
            mmap.mmap(-1, _ROOM_FOR_A_THREAD, access=mmap.ACCESS_COPY).close()
            # Listed first: an interrupt must never leave two workers on one mailbox.
            self._alarms.append(alarm)
            threading.Thread(target=work, name=f"jitgen-{index + 1}", daemon=True).start()
        except (OSError, RuntimeError):  # out of memory or threads; the others take its share
            del self._alarms[index:]
            return False
        return True
