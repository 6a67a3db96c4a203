"""The parent's handle on a worker process, which is frozen whenever it has no request."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

# Without signals to stop a process, wait this long for its thread pools to stop spinning.
SETTLE_SECONDS = 0.25


class WorkerError(Exception):
    """A request raised in the worker, or the worker died."""


class Worker:
    """Runs `worker.Bench` for one library. A worker that has died is started again on demand."""

    def __init__(
        self, library: str, threads: int, isa: str | None, environment: Mapping[str, str]
    ) -> None:
        self._start_arguments = (library, threads, isa)
        # With -P below, the worker finds the modules that this process does, and no others.
        self._environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # Closed in `close`.
        self._launch()

    def version(self) -> str:
        """Wait for the library to load. Construction does not, so that all load at once."""
        return str(self._receive())

    def ask(self, method: str, *arguments: object) -> Any:
        if self._process.poll() is not None:
            self._stop()
            self._launch()
            self.version()
        self._send(method, arguments)
        return self._receive()

    def close(self) -> None:
        self._stop()
        self._log.close()

    def _launch(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "jitgen.benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
            # The system hangs up on a frozen process group if its parent is killed.
            process_group=None if sys.platform == "win32" else 0,
        )
        self._send("start", self._start_arguments)

    def _stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass  # Leaving the block closes the pipes and reaps the process.

    def _send(self, method: str, arguments: tuple[object, ...]) -> None:
        assert self._process.stdin is not None
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `_receive` reports the death.
            pickle.dump((method, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def _receive(self) -> Any:
        assert self._process.stdout is not None
        try:
            value, error = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise WorkerError(f"its process ended with status {status}. {last_words}") from None
        if sys.platform == "win32":
            time.sleep(SETTLE_SECONDS)
        else:
            self._process.send_signal(signal.SIGSTOP)
        if error is not None:
            raise WorkerError(error)
        return value
