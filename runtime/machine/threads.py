"""Running a kernel's tasks on several threads."""

import operator
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from numbers import Integral
from typing import NamedTuple

from jitgen import _setup_lock
from jitgen.asm.arguments import layout
from jitgen.kernels.system import workers
from jitgen.runtime.machine import dispatch, settings, tracing
from jitgen.runtime.machine.cores import available_cores
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.pool import MAX_THREADS, YIELD_FUNCTION, Pool

_UNCLAIMED = bytes(workers.CLAIM_BYTES)
_pack_job = layout(workers.Job).pack


class Hosts(NamedTuple):
    """Another library's threads. `run(job, threads)` has each call `join_kernel()`."""

    threads: int
    run: Callable[[bytearray, int], None] | None  # None: that many of jitgen's own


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


def run_in_rounds(function: Function, tasks: Sequence[bytes], together: int) -> None:
    """Run `together` tasks at a time, so that Python sees Ctrl-C between them."""
    for first in range(0, len(tasks), together):
        run(function, tasks[first : first + together])


def repeatable(function: Function, tasks: Sequence[bytes]) -> Callable[[], None]:
    """`run` with all its preparation done, for as long as `usable()` stays the same."""
    threads = min(len(tasks), usable())
    if threads <= 1:
        return partial(function.run, tasks[0]) if len(tasks) == 1 else partial(run, function, tasks)
    pool = _first_pool()
    job = _job(pool, function, tasks, threads)

    def again() -> None:
        if tracing.observers or hosts.get() or pool not in _pools or pool.lock.locked():
            run(function, tasks)
        else:
            with pool.lock:
                pool.run(bytearray(job), threads)

    return again


def _job(pool: Pool, function: Function, tasks: Sequence[bytes], threads: int) -> bytes:
    task_bytes = workers.CLAIM_BYTES + len(tasks[0])
    header = _pack_job(
        function.address, len(tasks), task_bytes, threads, pool.mailboxes, YIELD_FUNCTION, 0
    )
    return _UNCLAIMED.join((header, *tasks))


def _share(function: Function, tasks: Sequence[bytes], threads: int) -> None:
    pool = _pools[0] if _pools else _first_pool()
    job = bytearray(_job(pool, function, tasks, threads))
    if (borrowed := hosts.get()) and borrowed.run:
        borrowed.run(job, threads)
    elif pool.lock.locked():  # another caller has the workers, so the cores are busy anyway
        for task in tasks:
            function.run_unobserved(task)
    else:
        with pool.lock:
            pool.run(job, threads)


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
