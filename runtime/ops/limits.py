"""The machine's limits at the active ISA and thread count, for benchmarks to compare with."""

import time

import numpy as np

from jitgen.kernels.system import limits
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.checks import integer

_ROUNDS = 7
_FMA_TRIPS = 2_000_000
_READ_BYTES = 2**27  # per timing, so that starting the threads does not count


def measure_fma_peak() -> float:
    """The most float32 operations a second that multiply-adds reach."""
    count, function = _native_threads(), cache.load(limits.generate_fma, None)
    tasks = [function.pack(*limits.LimitArguments(_FMA_TRIPS))] * count
    lanes = dispatch.target().isa.vector_bytes // 4
    return 2 * lanes * limits.FMA_CHAINS * _FMA_TRIPS * count / _best_time(function, tasks)


def measure_bandwidth(nbytes: int) -> float:
    """The most bytes a second that reading a buffer of this size again and again reaches."""
    nbytes = integer("nbytes", nbytes, 1, 2**62)
    count, unit = _native_threads(), limits.READ_STREAMS * limits.READ_STEP
    share = max(unit, nbytes // count // unit * unit)
    buffer = arrays.aligned_empty((count, share), np.uint8)
    buffer.fill(1)
    repeats = max(1, _READ_BYTES // buffer.size)
    times = []
    for streams in 1, limits.READ_STREAMS:
        function = cache.load(limits.generate_read, streams)
        tasks = [function.pack(repeats, arrays.address(part), share // streams) for part in buffer]
        times.append(_best_time(function, tasks))
    return repeats * buffer.size / min(times)


def _native_threads() -> int:
    if dispatch.target().emulate:
        raise ValueError("speed cannot be measured under emulation")
    return threads.usable()


def _best_time(function: Function, tasks: list[bytes]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        threads.run(function, tasks)
        times.append(time.perf_counter() - start)
    return min(times)
