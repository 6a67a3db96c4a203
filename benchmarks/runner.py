"""Runs cases against every contender by turns, and collects the report."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from jitgen.benchmarks import oracles
from jitgen.benchmarks.cases import Case, Model, Recurrent
from jitgen.benchmarks.libraries import LIBRARIES
from jitgen.benchmarks.libraries.settings import environment_for
from jitgen.benchmarks.processes import Worker, WorkerError
from jitgen.benchmarks.results import Contender, Report, Row, Timing, cpu_name

# Told the share of the run that is done, and what is running.
Progress = Callable[[float, str], None]
Workers = Mapping[Contender, Worker]

_WITH_BFLOAT16 = "torch", "onednn"


@dataclass(frozen=True)
class Plan:
    suite: str
    cases: list[Case]
    isas: list[str]
    peers: list[str]
    threads: int
    rounds: int
    seconds: float
    dtype: str = "float32"
    # The ISA level that peers are held to, if any.
    cap: str | None = None
    precision: str = "highest"

    def contenders(self) -> list[Contender]:
        is_high = self.precision == "high"
        beside = self.isas if self.dtype != "float32" or is_high else []
        halved = [name for name in self.peers if is_high and name in _WITH_BFLOAT16]
        return [
            *(Contender(f"jitgen {isa}", "jitgen", "jitgen", isa) for isa in self.isas),
            *(Contender(f"float32 {isa}", "jitgen", "float32", isa) for isa in beside),
            *(Contender(LIBRARIES[name].title, name, "peer") for name in self.peers),
            *(Contender(f"{LIBRARIES[name].title} bf16", name, "bfloat16") for name in halved),
        ]


def run_plan(plan: Plan, progress: Progress) -> Report:
    report = Report(plan.suite, plan.dtype, plan.threads, cpu_name(), plan.contenders())
    report.precision = plan.precision
    with contextlib.ExitStack() as stack:
        progress(0, "loading the libraries")
        workers = _start_workers(plan, report, stack)
        _measure_fma_peaks(plan, workers, report)
        for done, case in enumerate(plan.cases):
            row = Row(case.name, case.group, case.describe(), case.flops, case.nbytes)
            for share, activity in _measure_case(plan, case, workers, row):
                progress((done + share) / len(plan.cases), f"{case.name}: {activity}")
            report.rows.append(row)
        _measure_fma_peaks(plan, workers, report)
    return report


def _start_workers(plan: Plan, report: Report, stack: contextlib.ExitStack) -> Workers:
    workers = {}
    for contender in report.contenders:
        environment = environment_for(contender.library, plan.threads, plan.cap)
        worker = Worker(contender.library, plan.threads, contender.isa, environment)
        workers[contender] = stack.enter_context(contextlib.closing(worker))
    for contender, worker in list(workers.items()):
        try:
            report.versions[LIBRARIES[contender.library].title] = worker.version()
        except WorkerError as error:
            report.notes.append(f"{contender.label} did not load: {error}")
            del workers[contender]
    return workers


def _measure_fma_peaks(plan: Plan, workers: Workers, report: Report) -> None:
    """Raise each ISA's peak to what is measured now."""
    if not any(case.flops for case in plan.cases):
        return
    for contender, worker in workers.items():
        if contender.role == "jitgen":
            try:
                earlier = report.fma_peaks.get(contender.label, 0.0)
                report.fma_peaks[contender.label] = max(earlier, worker.ask("fma_peak"))
            except WorkerError as error:
                if (note := f"The FMA peak was not measured: {error}") not in report.notes:
                    report.notes.append(note)


def _measure_case(
    plan: Plan, case: Case, workers: Workers, row: Row
) -> Iterator[tuple[float, str]]:
    """Fill `row`, yielding the share done and the next activity as it goes."""
    phases = plan.rounds + 1
    yield 0, "reference result"
    reference = oracles.expected(case)
    row.checked = bool(reference)
    for contender, worker in workers.items():
        yield 0, f"checking {contender.label}"
        if (own_case := _case_for(contender, case)) is None:
            continue
        with _recording_failure(row, contender):
            if timing := worker.ask("prepare", own_case, reference, plan.seconds):
                timing.rated = not (case.call_bound and LIBRARIES[contender.library].native)
                row.timings[contender.label] = timing

    for phase in range(1, phases):
        for contender, worker in workers.items():
            timing = row.timings.get(contender.label)
            if timing and not (contender.library != "jitgen" and _far_behind(timing, row)):
                yield phase / phases, f"round {phase}, {contender.label}"
                with _recording_failure(row, contender):
                    timing.rounds.append(worker.ask("time", plan.seconds))

    for contender, worker in workers.items():
        if contender.role == "jitgen" and contender.label in row.timings and case.nbytes:
            try:
                row.bandwidths[contender.label] = worker.ask("bandwidth", case.nbytes)
            except WorkerError as error:
                row.failures["The bandwidth probe"] = str(error)


def _case_for(contender: Contender, case: Case) -> Case | None:
    if contender.role != "jitgen" and isinstance(case, Model):
        return replace(case, precision="highest")
    if contender.role == "jitgen" or not isinstance(case, Recurrent):
        return case
    if contender.role == "bfloat16" and (case.task == "step" or case.cell == "LiGRU"):
        return None
    dtype = case.dtype if contender.role == "peer" else contender.role
    return replace(case, dtype=dtype, precision="highest")


def _far_behind(timing: Timing, row: Row) -> bool:
    """Whether more rounds would cost seconds, for a time that no noise could explain."""
    if not timing.rounds:
        return False
    best = min(other.seconds for other in row.timings.values() if other.rounds)
    return timing.seconds > max(1.0, 5 * best)


@contextlib.contextmanager
def _recording_failure(row: Row, contender: Contender) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        row.timings.pop(contender.label, None)
        row.failures[contender.label] = str(error)
