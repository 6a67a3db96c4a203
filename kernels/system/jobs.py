"""The structs through which a caller hands a job to the pool's workers.

A job is a `Job` followed by its tasks, each an 8-byte claim flag and then a kernel's arguments.
"""

from typing import NamedTuple

CLAIM_BYTES = 8
MAILBOX_BYTES = 128  # two cache lines, which CPUs fetch in pairs
BOARD_BYTES_PER_MEMBER = 256  # of the counters through which a `Team` shares each step


class Job(NamedTuple):
    function: int
    tasks: int
    task_bytes: int  # with the claim flag
    threads: int
    arrivals: int = 0


class PoolState(NamedTuple):
    """It takes the place of a mailbox, and the workers' follow it."""

    yield_function: int
    release_lock: int
    busy: int = 0


class Mailbox(NamedTuple):
    member: int  # the caller is member 0
    yield_function: int
    acquire_lock: int
    alarm: int  # a lock, which the worker sleeps on
    asleep: int = 0  # whoever clears this for a sleeping worker releases the alarm
    posted: int = 0
    finished: int = 0
