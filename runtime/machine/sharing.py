"""Cutting a kernel's work into tasks for the threads, and into slices for Ctrl-C."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from jitgen.runtime.machine import threads, tuning
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.steps import Steps, Task
from jitgen.runtime.machine.symbols import larger, smaller


def share_out(
    steps: Steps,
    function: Function,
    items: int,
    task: Callable[[int, int], Task],
    cost: int,
    elements: int,
) -> None:
    """Run `task(first, stop)` over `range(items)`, which are independent and about equal.

    `cost` is that of them all at best, and `elements` how many they read.
    """
    workers = tuning.threads_worth(cost, threads.usable())
    if workers > 1:
        workers = int(smaller(workers, items))
    worst = elements * tuning.SLOW_ELEMENT_COST // workers
    if worst <= tuning.SLICE_COST:
        spans = [(0, items)]
    else:
        spans = list(slices(items, larger(workers, items // (worst // tuning.SLICE_COST + 1))))
        worst = tuning.SLICE_COST
    for first, stop in spans:
        count, tasks = stop - first, workers
        if workers > 1:
            spare = smaller(count, cost // tuning.THREAD_COST) // (
                workers * tuning.TASKS_PER_THREAD
            )
            tasks = int(
                smaller(count, workers * larger(1, smaller(spare, tuning.TASKS_PER_THREAD)))
            )
        edges = [first + count * part // tasks for part in range(tasks + 1)]
        steps.run(function, [task(*span) for span in pairwise(edges)], worst)


def slices(total: int, length: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of `range(total)`. Unlike `range`, it suits symbols."""
    start = 0
    while start < total:
        yield start, smaller(start + length, total)
        start += length
