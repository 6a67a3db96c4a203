"""The thread pool's native side: sharing out a job's tasks, and waiting for the next job.

A job is a `Job` followed by its tasks, each an 8-byte claim flag and then a kernel's arguments.
Whoever claims a task runs it, so a job never waits for a thread that has not started.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jitgen.asm.arguments import layout, offset_of
from jitgen.asm.assembler import Assembler, Kernel, Loop
from jitgen.asm.scalars import Int, Source
from jitgen.isa import Isa

CLAIM_BYTES = 8
MAILBOX_BYTES = 128  # two cache lines, which CPUs fetch in pairs
_POSTED, _FINISHED = 0, 8  # a mailbox's fields
_PAUSES_PER_YIELD = 128
_IDLE_PAUSES = 4096  # about 0.1 ms


class Job(NamedTuple):
    function: int
    tasks: int
    task_bytes: int  # with the claim flag
    threads: int
    mailboxes: int
    yield_function: int
    arrivals: int = 0


class Worker(NamedTuple):
    mailbox: int
    member: int  # the caller is member 0
    yield_function: int


@contextmanager
def spin(asm: Assembler, yield_function: Source, name: str) -> Iterator[tuple[Loop, Int]]:
    """A waiting loop and its trip count. It yields now and then, in case cores are scarce."""
    trips = asm.integer(0)
    with asm.loop(name) as loop:
        yield loop, trips
        asm.PAUSE()
        trips += 1
        with asm.when(trips % _PAUSES_PER_YIELD == 0, "keep_core"):
            asm.call(yield_function)


def generate_lead(_: None, isa: Isa) -> Kernel:
    """The caller's part: post the job, work on it, and wait for the workers that joined."""
    asm = Assembler("lead_job", isa, Job)
    job, first = asm.argument_address, asm.args.mailboxes
    end = first + (asm.args.threads - 1) * MAILBOX_BYTES
    for mailbox in asm.range(first, end, MAILBOX_BYTES, "post"):
        asm.MOV(mailbox.at(_FINISHED).sized(8), 0)
        asm.MOV(mailbox.at(_POSTED), job)
    _claim_tasks(asm, job, asm.integer(0))
    for mailbox in asm.range(first, end, MAILBOX_BYTES, "collect"):
        unopened = asm.integer(0)
        asm.XCHG(mailbox.at(_POSTED), unopened)
        with asm.when(unopened == 0), spin(asm, asm.args["yield_function"], "wait") as (wait, _n):
            wait.exit_if(asm.integer(mailbox.at(_FINISHED)) != 0)
    return asm.finish()


def generate_serve(_: None, isa: Isa) -> Kernel:
    """A worker's part: run jobs as they are posted, and return once none comes for a while."""
    asm = Assembler("serve_jobs", isa, Worker)
    mailbox = asm.args.mailbox
    with spin(asm, asm.args["yield_function"], "idle") as (idle, trips):
        idle.exit_if(trips > _IDLE_PAUSES)
        with asm.when(asm.integer(mailbox.at(_POSTED)) != 0, "no_mail"):
            job = asm.integer(0)
            asm.XCHG(mailbox.at(_POSTED), job)
            with asm.when(job != 0, "withdrawn"):
                _claim_tasks(asm, job, asm.args.member)
                asm.MOV(mailbox.at(_FINISHED).sized(8), 1)
            trips.set(0)
    return asm.finish()


def generate_join(_: None, isa: Isa) -> Kernel:
    """The part of a thread from another pool, which takes its number as it arrives."""
    asm = Assembler("join_job", isa, Job)
    member = asm.integer(1)
    asm.LOCK_XADD(asm.args["arrivals"], member)
    _claim_tasks(asm, asm.argument_address, member)
    return asm.finish()


def _claim_tasks(asm: Assembler, job: Int, member: Int) -> None:
    def field(name: str) -> Int:
        return asm.integer(job.at(offset_of(Job, name)))

    asm.comment("each member starts on its own share, whose data it may still have in cache")
    tasks = field("tasks")
    start = member * tasks // field("threads")
    for turn in asm.range(start, start + tasks, name="tasks"):
        task = job + turn % tasks * field("task_bytes") + layout(Job).size
        claimed = asm.integer(task.at())
        with asm.when(claimed == 0, "taken"):
            claimed.set(1)
            asm.XCHG(task.at(), claimed)
            with asm.when(claimed == 0, "lost"):
                asm.call(field("function"), task + CLAIM_BYTES)
