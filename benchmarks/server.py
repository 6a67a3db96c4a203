"""`jitgen bench server`: crowded cores, idle CPU, Ctrl-C and memory growth."""

import gc
import mmap
import multiprocessing
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jitgen

Call = Callable[[], object]

_PROCESSES = 8
_TURN_SECONDS = 0.04  # of work for each process
_IDLE_SECONDS = 1.0
_INTERRUPT_AFTER = 0.25
_SMALL_CALLS, _LAYERS = 1_000_000, 2000

_barrier: threading.Barrier  # in a crowd's processes


def _ones(*shape: int) -> Any:
    return np.ones(shape, np.float32)


def _untouched(*shape: int) -> Any:
    """Zeros that take no memory."""
    return np.zeros(shape, np.float32)


def _repeated(*shape: int) -> Any:
    return np.broadcast_to(_ones(shape[-1]), shape)


def _training(layer: Any, x: Any) -> Call:
    return lambda: layer.vjp(x)[1](x)


def _pullback(layer: Any, x: Any) -> Call:
    (y, _), pullback = layer.vjp(x)
    return partial(pullback, y)


def _postgemm(make: Callable[..., Any], rows: int, units: int) -> Call:
    return partial(jitgen.gru_lbr_bwd_postgemm, make(rows, 3, units), *[make(rows, units)] * 4)


# Each makes a call that two threads share.
SHARED_CALLS: dict[str, Callable[[], Call]] = {
    "LSTM 256, batch 1": lambda: partial(jitgen.LSTM(256, 256), _ones(100, 1, 256)),
    "LSTM 512, one frame": lambda: partial(jitgen.LSTM(512, 512).stream(), _ones(1, 512)),
    "GRU 128, batch 64": lambda: partial(jitgen.GRU(128, 128), _ones(20, 64, 128)),
    "GRU 256, gradients": lambda: _training(jitgen.GRU(256, 256), _ones(20, 8, 256)),
    "sum of 1 MB": lambda: partial(jitgen.sum, _ones(512, 512), 0),
    "sum of 16 MB": lambda: partial(jitgen.sum, _ones(2048, 2048), 1),
    "ConvTranspose": lambda: partial(
        jitgen.ConvTranspose(_ones(64, 32, 4, 4), stride=2), _ones(1, 64, 32, 32)
    ),
}

# Each makes a call that runs for seconds at least, and touches little memory at first.
LONG_CALLS: dict[str, Callable[[], Call]] = {
    "sum": lambda: partial(jitgen.sum, _repeated(2**26, 2**12)),
    "vector_norm": lambda: partial(jitgen.vector_norm, _repeated(2**24, 2**12), axis=0, ord=2.5),
    "RNN 1": lambda: partial(jitgen.RNN(1, 1), _repeated(2**28, 1)),
    "LSTM 512, batch 1": lambda: partial(jitgen.LSTM(512, 512), _repeated(2**19, 512)),
    "LSTM 512, batch 256": lambda: partial(jitgen.LSTM(512, 512), _repeated(2**11, 256, 512)),
    "conv_transpose": lambda: partial(
        jitgen.conv_transpose, _untouched(1, 256, 2**20), _ones(256, 64, 127)
    ),
    "conv_transpose, long kernel": lambda: partial(
        jitgen.conv_transpose, _ones(1, 2**17), _ones(1, 1, 2**18)
    ),
    "conv_bwd_trans": lambda: partial(jitgen.conv_bwd_trans, _untouched(2**12, 2**12, 1), 64),
    "gru_lbr_bwd_postgemm": lambda: _postgemm(_untouched, 2**17, 2**10),
    "elementwise": lambda: partial(
        jitgen.elementwise(_product), _untouched(2**15, 1), _untouched(2**15)
    ),
}
_INTERRUPTED_CALLS = LONG_CALLS | {
    "LSTM 1024, pullback": lambda: _pullback(jitgen.LSTM(1024, 1024), _ones(128, 64, 1024))
}


def _product(_: object, a: Any, b: Any) -> Any:
    return a * b


def run(rounds: int) -> int:
    if sys.platform != "linux":
        raise ValueError(f"the server suite runs on Linux only, and this is {sys.platform}")
    jitgen.set_num_threads(2)
    crowd = f"{_PROCESSES} processes on two cores: time with two threads each / with one"
    sections = {
        crowd: _crowding(rounds),
        "CPU used by an idle process with workers": _idling(),
        "Growth of resident memory": _growth(),
        "From Ctrl-C to KeyboardInterrupt, at worst": _interrupts(rounds),
    }
    for title, rows in sections.items():
        print(title)
        for name, figure in rows:
            print(f"  {name:<30}{figure:>12}", flush=True)
    return 0


def _crowding(rounds: int) -> Iterator[tuple[str, str]]:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(_PROCESSES)
    with ProcessPoolExecutor(_PROCESSES, context, _join_crowd, (barrier,)) as crowd:
        for name, make in SHARED_CALLS.items():
            turns = partial(_take_turns, name, _calls_in_a_turn(make()))
            spans = np.array(list(crowd.map(turns, [rounds] * _PROCESSES)))
            seconds = spans[..., 1].max(axis=0) - spans[..., 0].min(axis=0)
            yield name, f"{statistics.median(seconds[1::2] / seconds[::2]):.2f}"


def _calls_in_a_turn(call: Call) -> int:
    call()
    count, end = 0, time.monotonic() + _TURN_SECONDS
    while time.monotonic() < end:
        call()
        count += 1
    return count


def _join_crowd(barrier: threading.Barrier) -> None:
    global _barrier
    _barrier = barrier
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def _take_turns(name: str, count: int, rounds: int) -> list[tuple[float, float]]:
    """When each turn began and ended, at one thread and at two by turns."""
    call, spans = SHARED_CALLS[name](), []
    for threads in (1, 2) * rounds:
        jitgen.set_num_threads(threads)
        call()
        _barrier.wait()
        start = time.monotonic()
        for _ in range(count):
            call()
        spans.append((start, time.monotonic()))
        _barrier.wait()
    return spans


def _idling() -> Iterator[tuple[str, str]]:
    SHARED_CALLS["LSTM 256, batch 1"]()()
    start = time.process_time()
    time.sleep(_IDLE_SECONDS)
    yield "in the second after a call", f"{1e3 * (time.process_time() - start):.2f} ms"


def _growth() -> Iterator[tuple[str, str]]:
    x, lstm = _ones(2, 3, 8), jitgen.LSTM(8, 8)
    calls = [
        partial(jitgen.sum, x),
        partial(jitgen.max, x, 1, initial=0),
        partial(lstm, x),
        partial(lstm.stream(3), x[0]),
        partial(jitgen.ConvTranspose(_ones(3, 4, 3)), x),
        partial(jitgen.conv_bwd_trans, x, 4),
        partial(jitgen.elementwise(_product), x, x),
        _postgemm(_ones, 2, 8),
    ]
    yield f"{_SMALL_CALLS:,} small calls", _growth_over(calls, _SMALL_CALLS)
    makers = [
        lambda: jitgen.LSTM(64, 64)(_ones(2, 3, 64)),
        lambda: jitgen.GRU(64, 64).stream()(_ones(64)),
        lambda: _training(jitgen.GRU(64, 64), _ones(2, 3, 64))(),
        lambda: jitgen.ConvTranspose(_ones(64, 64, 3))(_ones(64, 9)),
    ]
    yield f"{_LAYERS:,} layers used and dropped", _growth_over(makers, _LAYERS)


def _growth_over(calls: list[Any], count: int) -> str:
    sizes = []
    for repeats in 20, count // len(calls):  # the first few generate code
        for _ in range(repeats):
            for call in calls:
                call()
        gc.collect()
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    return f"{(sizes[1] - sizes[0]) / 1024:.0f} KB"


def _interrupts(rounds: int) -> Iterator[tuple[str, str]]:
    for name, make in _INTERRUPTED_CALLS.items():
        call = make()
        yield name, f"{1e3 * max(_interrupt_delay(call) for _ in range(rounds)):.0f} ms"


def _interrupt_delay(call: Call) -> float:
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        due = time.monotonic() + _INTERRUPT_AFTER
        signal.setitimer(signal.ITIMER_REAL, _INTERRUPT_AFTER)
        while True:
            call()
    except KeyboardInterrupt:
        if signal.setitimer(signal.ITIMER_REAL, 0)[0]:  # too early, so the user's own
            raise
        return time.monotonic() - due
    finally:
        signal.signal(signal.SIGALRM, previous)
