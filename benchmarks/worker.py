"""The process in which one library runs. It answers pickled calls of `Bench`'s methods."""

import contextlib
import os
import pickle
import sys

import jitgen
from jitgen.benchmarks.cases import Arrays, Case
from jitgen.benchmarks.libraries import Adapter, Job, load_adapter
from jitgen.benchmarks.oracles import relative_error
from jitgen.benchmarks.results import Timing
from jitgen.benchmarks.timing import time_round


class Bench:
    """One library, with at most one case prepared."""

    _adapter: Adapter
    _job: Job

    def __init__(self) -> None:
        self._context = contextlib.ExitStack()

    def start(self, library: str, threads: int, isa: str | None) -> str:
        self._library, self._threads = library, threads
        self._adapter = load_adapter(library)
        if isa is not None:
            self._context.enter_context(jitgen.use_isa(isa))
        return self._adapter.version()

    def prepare(self, case: Case, reference: Arrays, seconds: float) -> Timing | None:
        """Check each way to run the case, and keep the fastest, a right one if there is any."""
        with contextlib.suppress(AttributeError):
            del self._job
        checked = []
        for job in self._adapter.jobs(case, case.inputs(), self._threads):
            error = relative_error(job.read(job.call()), reference)
            checked.append((job, Timing(job.variant, error, error <= case.tolerance)))
        finalists = [(job, timing) for job, timing in checked if timing.right] or checked
        if not finalists:
            return None
        if len(finalists) > 1:
            finalists.sort(key=lambda finalist: time_round(finalist[0].call, seconds / 2))
        self._job, timing = finalists[0]
        if self._library == "jitgen":
            self._job.call()  # its second call traces the launch, once
        return timing

    def time(self, seconds: float) -> float:
        return time_round(self._job.call, seconds)

    def fma_peak(self) -> float:
        return jitgen.measure_fma_peak()

    def bandwidth(self, nbytes: int) -> float:
        return jitgen.measure_bandwidth(nbytes)


def serve() -> None:
    # Libraries print as they like, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    bench = Bench()
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: tuple[object, str | None]
        try:
            reply = (getattr(bench, method)(*arguments), None)
        except Exception as error:  # One library's failure is a finding, not the end of the run.
            reply = (None, f"{type(error).__name__}: {' '.join(str(error).split())}")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
