"""How one round of calls becomes one time."""

import time
import timeit
from collections.abc import Callable, Sequence

# Short calls are timed in batches of at least this long, far above the clock's own cost.
SAMPLE_SECONDS = 2e-4
MIN_SAMPLES = 3
# A round may overrun its budget by this factor to get its minimum of samples.
OVERRUN = 4


def lower_quartile(samples: Sequence[float]) -> float:
    """A time that was really measured: noise only ever adds, but the minimum is luck."""
    return sorted(samples)[(len(samples) - 1) // 4]


def time_round(
    call: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Call for about `seconds`, and return the lower quartile of the time per call."""
    timer = timeit.Timer(call, timer=clock)
    start = clock()
    calls = 1
    samples: list[float] = []
    while True:
        elapsed = timer.timeit(calls)
        if elapsed < SAMPLE_SECONDS:
            calls *= 2
            samples.clear()
            continue
        samples.append(elapsed / calls)
        budget = seconds if len(samples) >= MIN_SAMPLES else OVERRUN * seconds
        if clock() - start >= budget:
            return lower_quartile(samples)
