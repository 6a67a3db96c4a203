"""The thread pool's native side: sharing out a job's tasks, and waiting for the next job.

Whoever claims a task runs it, so a job never waits for a thread that has not started.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from jitgen.asm.arguments import layout
from jitgen.asm.assembler import Arguments, Assembler, Kernel, Loop
from jitgen.asm.operands import Label, Memory
from jitgen.asm.scalars import Int, Source
from jitgen.isa import Isa
from jitgen.kernels.system.jobs import CLAIM_BYTES, MAILBOX_BYTES, Job, Mailbox, PoolState

_PAUSES_PER_YIELD = 128
_IDLE_PAUSES = 4096  # about 0.1 ms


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
    """`lead(pool, job)`: post the job, work on it, and wait for the workers that joined."""
    asm = Assembler("lead_job", isa, PoolState, more_arguments=1)
    job, first = asm.integer(asm.more_arguments[0]), asm.argument_address + MAILBOX_BYTES
    end = first + (Arguments(Job, job).threads - 1) * MAILBOX_BYTES
    was_busy = _exchange(asm, asm.args["busy"], 1)
    end.set_if(was_busy != 0, first)  # another caller has the workers, so the cores are busy anyway
    for address in asm.range(first, end, MAILBOX_BYTES, "post"):
        mailbox = Arguments(Mailbox, address)
        asm.MOV(mailbox["finished"].sized(8), 0)
        _exchange(asm, mailbox["posted"], job)
        with asm.when(mailbox.asleep != 0), asm.when(_exchange(asm, mailbox["asleep"], 0) != 0):
            asm.call(asm.args["release_lock"], mailbox["alarm"])
    _claim_tasks(asm, job, asm.integer(0))
    for address in asm.range(first, end, MAILBOX_BYTES, "collect"):
        mailbox = Arguments(Mailbox, address)
        opened = _exchange(asm, mailbox["posted"], 0) == 0
        with asm.when(opened), spin(asm, asm.args["yield_function"], "wait") as (wait, _trips):
            wait.exit_if(mailbox.finished != 0)
    with asm.when(was_busy == 0):
        asm.MOV(asm.args["busy"].sized(8), 0)
    return asm.finish()


def generate_serve(_: None, isa: Isa) -> Kernel:
    """A worker's life: run jobs as they are posted, and sleep once none comes for a while."""
    asm = Assembler("serve_jobs", isa, Mailbox)
    mailbox, awake = asm.args, Label("awake")
    asm.place(awake)
    with spin(asm, mailbox["yield_function"], "idle") as (idle, trips):
        idle.exit_if(trips > _IDLE_PAUSES)
        with asm.when(mailbox.posted != 0, "no_mail"):
            job = _exchange(asm, mailbox["posted"], 0)
            with asm.when(job != 0, "withdrawn"):
                _claim_tasks(asm, job, mailbox.member)
                asm.MOV(mailbox["finished"].sized(8), 1)
            trips.set(0)
    sleeps = asm.integer(1)
    _exchange(asm, mailbox["asleep"], 1)
    with asm.when(mailbox.posted != 0, "still_no_mail"):
        sleeps -= _exchange(asm, mailbox["asleep"], 0)
    with asm.when(sleeps != 0):
        asm.call(mailbox["acquire_lock"], mailbox["alarm"], 1)
    asm.JMP(awake)
    return asm.finish()


def generate_join(_: None, isa: Isa) -> Kernel:
    """The part of a thread from another pool, which takes its number as it arrives."""
    asm = Assembler("join_job", isa, Job)
    member = asm.integer(1)
    asm.LOCK_XADD(asm.args["arrivals"], member)
    _claim_tasks(asm, asm.argument_address, member)
    return asm.finish()


def _claim_tasks(asm: Assembler, job: Int, member: Int) -> None:
    fields = Arguments(Job, job)
    asm.comment("each member starts on its own share, whose data it may still have in cache")
    tasks = fields.tasks
    start = member * tasks // fields.threads
    for turn in asm.range(start, start + tasks, name="tasks"):
        task = job + turn % tasks * fields.task_bytes + layout(Job).size
        unclaimed = asm.integer(task.at()) == 0
        with asm.when(unclaimed, "taken"), asm.when(_exchange(asm, task.at(), 1) == 0, "lost"):
            asm.call(fields["function"], task + CLAIM_BYTES)


def _exchange(asm: Assembler, place: Memory, value: Source) -> Int:
    """Store atomically, with a full fence, and give what was there."""
    held = asm.integer(value)
    asm.XCHG(place, held)
    return held
