"""Python threads, fork, spawn, exit, and processes that are short of something."""

import os
import textwrap

import pytest

from tests.processes import run_python

PRELUDE = """
import os, sys, threading, time
import numpy as np
import jitgen
from jitgen.benchmarks.server import LONG_CALLS

def shared_calls():
    '''Calls that several threads work on, by each of the pool's ways of sharing.'''
    rng = np.random.default_rng(0)
    x, image = rng.random((9, 1, 192), np.float32), rng.random((4, 32, 4000), np.float32)
    lstm, conv = jitgen.LSTM(192, 192, rng=0), jitgen.ConvTranspose(rng.random((32, 16, 3)))
    return [lambda: lstm(x)[0], lambda: jitgen.sum(image, 2), lambda: conv(image)]

def agree(calls, expected):
    return all(np.array_equal(call(), result) for call, result in zip(calls, expected))

def in_a_child(work):
    '''Its exit status. A child that hangs ends itself.'''
    if not (child := os.fork()):
        import signal
        signal.alarm(100)
        os._exit(0 if work() else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def cap_memory(spare):
    import resource
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (most if spare is None else used + spare, most))
"""


def run(source, **variables):
    environment = os.environ | {"JITGEN_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"} | variables
    return run_python(PRELUDE + textwrap.dedent(source), env=environment, timeout=300)


def test_sixteen_threads_share_layers_while_the_cache_evicts(fuzz):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor

        rnn, x = jitgen.RNN(5, 5, rng=0), np.linspace(0, 1, 60).reshape(4, 3, 5)
        calls = shared_calls() + [
            lambda: rnn(x, lengths=[4, 0, 2])[0],
            lambda: rnn.vjp(x)[1](x).input,
            lambda: rnn.stream(3)(x[0]),
            lambda: jitgen.max(x, 0),
            lambda: jitgen.conv_bwd_trans(x, 4),
        ]

        def work(first):
            order = [(first + turn) % len(calls) for turn in range({100 if fuzz else 4})]
            return [(index, calls[index]()) for index in order]

        sys.setswitchinterval(1e-4)
        with ThreadPoolExecutor(16) as pool:
            results = [pair for pairs in pool.map(work, range(16)) for pair in pairs]
        print(threading.active_count() <= 3, jitgen.cache_info().generated > 2 * len(calls))
        expected = [call() for call in calls]
        print(all(np.array_equal(result, expected[index]) for index, result in results))
    """
    assert run(source, JITGEN_CACHE_SIZE="2") == "True True\nTrue"


def test_threads_that_share_a_stream_take_turns():
    source = """
        import copy

        layer, frame = jitgen.LSTM(256, 256, rng=0), np.ones((1, 256), np.float32)
        step, outputs = layer.stream(), []

        def work():
            for _ in range(100):
                outputs.append(step(frame).tobytes())
                copy.copy(step)

        sys.setswitchinterval(1e-5)
        callers = [threading.Thread(target=work) for _ in range(3)]
        for caller in callers:
            caller.start()
        print(in_a_child(lambda: step(frame).shape == (1, 256)))
        for caller in callers:
            caller.join()
        y, states = layer(np.ones((300, 1, 256), np.float32))
        print(sorted(outputs) == sorted(row.tobytes() for row in y))
        print(np.array_equal(step.state, states))
    """
    assert run(source) == "0\nTrue\nTrue"


def test_fork_spawn_and_exit_during_another_threads_calls():
    source = """
        import multiprocessing

        calls = shared_calls()
        expected = [call() for call in calls]

        def keep_calling():
            while True:
                assert agree(calls, expected)

        threading.Thread(target=keep_calling, daemon=True).start()
        print({in_a_child(lambda: agree(calls, expected)) for _ in range(20)})
        layer, x = jitgen.RNN(3, 3), np.ones((2, 3))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(np.array_equal(pool.apply(layer, (x,))[0], layer(x)[0]))
        for name in "sum", "LSTM 512, batch 1":
            threading.Thread(target=LONG_CALLS[name](), daemon=True).start()
        time.sleep(0.3)
    """
    assert run(source) == "{0}\nTrue"


def test_fork_during_another_threads_first_call():
    source = """
        def total():
            return jitgen.sum(np.ones(2**20)) == 2**20

        class Watcher:
            def find_spec(self, name, *_):
                if name == "jitgen.runtime.machine.pool" and not importing.is_set():
                    importing.set()

        importing = threading.Event()
        sys.meta_path.insert(0, Watcher())
        sys.setswitchinterval(1e-5)
        threading.Thread(target=total).start()
        importing.wait()
        print(in_a_child(total))
    """
    assert run(source) == "0"


def test_a_fork_waits_for_every_import_that_a_call_makes():
    source = """
        class Watcher:
            def find_spec(self, name, *_):
                if not jitgen._setup_lock._is_owned():
                    print(name)

        sys.meta_path.insert(0, Watcher())
        x = [[[1.0, 2.0]] * 3] * 3
        jitgen.sum(x, post_ops=[jitgen.Binary("add", 1)], out_dtype="bfloat16")
        jitgen.RNN(2, 2).vjp(x, lengths=[1, 2, 3])[1](x)
        jitgen.RNN(2, 2).quantize(x)
        jitgen.conv_transpose(x, x), jitgen.conv_bwd_trans(x, 2)
        jitgen.gru_lbr_bwd_postgemm(x, *x, x[0])
        jitgen.elementwise(lambda v, a: a + a)(x, out=np.ones((3, 3, 2), np.float32))
        jitgen.sum(np.ones(2**20))
    """
    assert run(source) == ""


def test_a_memory_cap_raises_memory_error_and_passes():
    source = """
        jitgen.set_num_threads(1)
        small = shared_calls()
        expected = [call() for call in small]
        modest = "sum", "vector_norm", "conv_transpose, long kernel"
        large = [make() for name, make in LONG_CALLS.items() if name not in modest]
        large.append(lambda: jitgen.sum(np.broadcast_to(1.0, (2**30, 2)), 1))
        large.append(lambda: jitgen.RNN(64, 1).vjp(np.broadcast_to(np.ones(64, "f4"), (2**22, 64))))
        large.append(lambda: jitgen.LSTM(2**13, 2**13))
        cap_memory(2**27)
        for call in large:
            try:
                call()
                print("no error from", call)
            except MemoryError:
                pass
        print(agree(small, expected))
    """
    assert run(source) == "True"


def test_calls_go_on_when_workers_cannot_start(fuzz):
    """A thread can fail before it has a stack, or just after."""
    source = f"""
        jitgen.set_num_threads(4)
        x = np.ones(2**20)
        threading.stack_size(2**20)

        def work(spare):
            cap_memory(spare)
            try:
                right = jitgen.sum(x) == x.size
            except MemoryError:
                right = spare < 2**19
            cap_memory(None)
            return right and jitgen.sum(x) == x.size and threading.active_count() == 4

        jitgen.set_num_threads(1)
        jitgen.sum(x), jitgen.sum(x)  # the second loads the launcher
        jitgen.runtime.machine.pool.Pool()
        jitgen.set_num_threads(4)
        spares = [0, 2**19, *range(2**20, 2**20 + {2**21 if fuzz else 2**16}, 2**12)]
        print([spare for spare in spares if in_a_child(lambda: work(spare))])
    """
    assert run(source) == "[]"


def test_every_operator_says_that_executable_memory_is_denied():
    source = """
        import ctypes
        from tests.safety.calls import OPERATORS

        set_mdwe, refuse_exec_gain = 65, 1
        if ctypes.CDLL(None).prctl(set_mdwe, *map(ctypes.c_ulong, (refuse_exec_gain, 0, 0, 0))):
            from jitgen.runtime.machine import pages  # a kernel before Linux 6.3

            pages._system.mprotect = lambda *_: (ctypes.set_errno(13), -1)[1]
        for operator in OPERATORS:
            try:
                for seed in range(5):
                    operator(np.random.default_rng(seed))()
                print("no error from", operator)
            except PermissionError as error:
                assert "denied executable memory" in str(error)
    """
    assert run(source) == ""


@pytest.mark.parametrize(
    ("variable", "bad", "good"),
    [
        ("JITGEN_MAX_ISA", "avx3", "SSE41"),
        ("JITGEN_NUM_THREADS", "-1", " 2 "),
        ("JITGEN_CACHE_SIZE", "0", "1"),
    ],
)
def test_a_bad_setting_fails_a_call_until_it_is_put_right(variable, bad, good):
    source = f"""
        try:
            jitgen.sum(np.ones(2**20))
        except ValueError as error:
            print(error)
        os.environ[{variable!r}] = {good!r}
        print(jitgen.sum(np.ones(2**20)))
    """
    message, total = run(source, **{variable: bad}).splitlines()
    assert variable in message and bad in message and float(total) == 2**20


def test_dropped_layers_and_small_calls_leave_nothing_behind():
    source = """
        import gc, tracemalloc

        x = np.ones((2, 3, 8), np.float32)

        def work(count):
            for _ in range(count):
                layer = jitgen.RNN(8, 8)
                layer(x), layer.vjp(x)[1](x), layer.stream(3)(x[0])
                jitgen.ConvTranspose(x.reshape(3, 2, 8))(x)
                jitgen.sum(x), jitgen.max(x, 1, initial=0)
            gc.collect()
            return tracemalloc.get_traced_memory()[0], jitgen.cache_info()

        work(1)
        tracemalloc.start()
        (before, code_before), (after, code_after) = work(100), work(200)
        print(after - before < 200 * 64, code_after == code_before)
    """
    assert run(source) == "True True"
