"""Running a kernel's tasks on several threads."""

import operator
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

from jitgen import _setup_lock
from jitgen.asm.arguments import layout
from jitgen.deferred import DeferredModule
from jitgen.kernels.system import jobs
from jitgen.runtime.machine import dispatch, settings, tracing
from jitgen.runtime.machine.cores import available_cores
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.native import Function, NativeCall, call_native, ffi
from jitgen.runtime.machine.pool import MAX_THREADS, Pool

if TYPE_CHECKING:
    from jitgen.kernels.system import workers
else:
    workers = DeferredModule("jitgen.kernels.system.workers")

_UNCLAIMED = bytes(jobs.CLAIM_BYTES)
_pack_job = layout(jobs.Job).pack


class Hosts(NamedTuple):
    """Another library's threads."""

    threads: int
    # From `context`, a job's address and its threads, the call that has each run `join_kernel()`.
    # None stands for jitgen's own pool.
    share: Callable[[int, int, int], NativeCall] | None = None
    context: int = 0


# Set by an adapter whose library has spinning workers of its own, so that the two do not fight.
hosts: ContextVar[Hosts | None] = ContextVar("jitgen_hosts", default=None)

_requested: int | None = None
_pools: list[Pool] = []  # one, once it is needed


def set_num_threads(n: int) -> None:
    """Set how many threads a call may use, the caller's included. Results do not depend on it."""
    global _requested
    if isinstance(n, bool) or not isinstance(n, Integral):
        raise TypeError(f"n must be an integer; got {n!r}")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"n must be from 1 to {MAX_THREADS}; got {n}")
    _requested = operator.index(n)


def get_num_threads() -> int:
    """How many threads a call may use."""
    return _requested or _default_threads()


def usable() -> int:
    """How many threads a call made now should split its work for."""
    return 1 if dispatch.target().emulate else chosen()


def chosen() -> int:
    """How many threads this context asks for, whether or not it is emulated."""
    borrowed = hosts.get()
    return borrowed.threads if borrowed else _requested or _default_threads()


def run(function: Function, tasks: Sequence[bytes]) -> None:
    """Run the kernel once for each of the packed `tasks`, in any order or at once.

    Thread `i` of `n` starts at task `i * len(tasks) // n`. No task may wait for another to start.
    """
    threads = min(len(tasks), usable())
    if threads <= 1 or function.emulated:
        for task in tasks:
            function.run(task)
    elif tracing.observers:
        with tracing.observed(function.program):
            _share(function, tasks, threads)
    else:
        _share(function, tasks, threads)


def _job(function: Function, tasks: Sequence[bytes], threads: int) -> bytes:
    header = _pack_job(function.address, len(tasks), len(_UNCLAIMED + tasks[0]), threads, 0)
    return _UNCLAIMED.join((header, *tasks))


def sharing(job: int, threads: int, borrowed: Hosts | None) -> NativeCall:
    """The call that runs the job at this address."""
    if borrowed and borrowed.share:
        return borrowed.share(borrowed.context, job, threads)
    return (_pools[0] if _pools else _first_pool()).share(job, threads)


def is_short_handed() -> bool:
    """Whether the last job found that the system would start no more workers."""
    return any(pool.is_short_handed for pool in _pools)


def _share(function: Function, tasks: Sequence[bytes], threads: int) -> None:
    job = ffi.from_buffer(bytearray(_job(function, tasks, threads)))
    call_native(sharing(int(ffi.cast("size_t", job)), threads, hosts.get()))


@cache
def join_kernel() -> Function:
    """What each of another library's threads calls with a job, to work on it."""
    return system_function(workers.generate_join)


@cache
def _default_threads() -> int:
    count = settings.whole_number("JITGEN_NUM_THREADS", 1, MAX_THREADS)
    return count or min(available_cores(), MAX_THREADS)


def _first_pool() -> Pool:
    with _setup_lock:
        if not _pools:
            _pools.append(Pool())
        return _pools[0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # the workers are not inherited
