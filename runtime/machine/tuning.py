"""What the planners know of the machine: its caches, what is worth a thread, and a slice's length.

A *cost* is an estimate of one core's time, in multiply-adds at the peak: some 50 to a nanosecond.
Reading a cached byte costs about one too.
"""

from jitgen.runtime.machine.cpu import cache_sizes as cache_sizes
from jitgen.runtime.machine.symbols import larger, smaller

UNCACHED_BYTES = 2**23  # an array this large is taken to come from main memory

THREAD_COST = 200_000  # less is done before another thread has started
TEAM_STEP_COST = 60_000  # the least of each step that pays for a team member's waiting
TASKS_PER_THREAD = 4  # so that a thread that starts late, or runs slowly, holds up no other

# A long call runs in slices, between which Python handles Ctrl-C. This suits SSE4.1 too.
SLICE_COST = 2**31
# Of an element that is strided, uncached or put through a long formula.
SLOW_ELEMENT_COST = 2**7


def threads_worth(cost: int, threads: int) -> int:
    """How many of these threads work of this cost pays for."""
    if threads == 1 or cost < 2 * THREAD_COST:
        return 1
    return int(larger(1, smaller(threads, cost // THREAD_COST)))
