"""The thread count, and the pool's life in a process."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import jitgen
from jitgen.asm.assembler import Assembler
from jitgen.runtime.machine import cache, threads
from tests.processes import run_python


class Task(NamedTuple):
    counter: int
    trips: int
    stack: int


def generate(_, isa):
    asm = Assembler("count", isa, Task)
    with asm.repeat(asm.args.trips):
        asm.INC(asm.args.counter.at().sized(8))
    asm.MOV(asm.args.stack.at(), asm.address_of(asm.local(8)))
    return asm.finish()


def count(tasks, trips=1000):
    """Run tasks that each count to `trips`, and return how many threads took part."""
    function = cache.load(generate, None)
    counters, stacks = np.zeros((2, tasks), np.int64)
    addresses = [(counters[n:].ctypes.data, stacks[n:].ctypes.data) for n in range(tasks)]
    threads.run(function, [function.pack(counter, trips, stack) for counter, stack in addresses])
    assert (counters == trips).all()
    return len(set(stacks.tolist()))


@pytest.fixture(autouse=True)
def restore_the_count(monkeypatch):
    monkeypatch.setattr(threads, "_requested", None)


@pytest.mark.parametrize("workers", [1, 2, 3, 9])
def test_each_task_runs_once(workers):
    jitgen.set_num_threads(workers)
    for tasks in [0, 1, 2, 3, 7, 64] * 20:
        assert count(tasks) <= workers


def test_workers_take_part():
    jitgen.set_num_threads(2)
    assert any(count(16, trips=10**6) == 2 for _ in range(100))


def test_python_threads_share_the_pool():
    jitgen.set_num_threads(3)
    with ThreadPoolExecutor(16) as pool:
        assert max(pool.map(count, [5] * 400)) <= 3


@pytest.mark.linux
def test_emulated_calls_stay_on_one_thread():
    jitgen.set_num_threads(4)
    with jitgen.use_isa("avx2", emulate=True):
        assert count(4, trips=10) == 1


@pytest.mark.parametrize(
    ("n", "error"), [(0, ValueError), (257, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_a_bad_count_is_refused(n, error):
    jitgen.set_num_threads(np.int64(3))
    with pytest.raises(error, match="^n must be"):
        jitgen.set_num_threads(n)
    assert jitgen.get_num_threads() == 3


@pytest.mark.linux
def test_fork_and_exit_during_another_threads_calls():
    source = """
        import os, threading
        import jitgen
        from tests.runtime.machine.test_threads import count

        def keep_calling():
            while True:
                count(4, trips=100_000)

        assert jitgen.get_num_threads() == 3
        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(10):
            count(8)
            if not (child := os.fork()):
                count(8)
                os._exit(0 if threading.active_count() == 3 else 1)  # it has workers of its own
            print(os.waitpid(child, 0)[1], end="")
    """
    assert run_python(source, env=os.environ | {"JITGEN_NUM_THREADS": "3"}) == "0" * 10


@pytest.mark.linux
def test_idle_workers_sleep():
    source = """
        import threading, time
        from pathlib import Path
        import jitgen
        from tests.runtime.machine.test_threads import count

        jitgen.set_num_threads(3)
        count(8)
        files = [Path(f"/proc/self/task/{t.native_id}/stat") for t in threading.enumerate()[1:]]
        while (states := [file.read_text().rpartition(")")[2][1] for file in files]) != ["S", "S"]:
            time.sleep(0.01)
        print(*states)
    """
    assert run_python(source) == "S S"
