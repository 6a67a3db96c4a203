"""Run the benchmarks behind the manual's figures, and save them in docs/measured.

python -m tools.speed.measure [RUN...]
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from jitgen.benchmarks.results import Report
from tools.speed.models import MODELS, Model
from tools.speed.runs import PRINTED, ROUNDS, RUNS, SAVED, Run, saved_path


def bench(*arguments: object) -> str:
    command = [sys.executable, "-m", "jitgen", "bench", *map(str, (*arguments, "--rounds", ROUNDS))]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed, flush=True)
    return printed


def measure(name: str, run: Run, scratch: Path) -> None:
    suite, *options = run.arguments.split()
    models = [model for group in run.models for model in MODELS[group](scratch)]
    for threads in run.threads:
        settings = *options, "--threads", threads
        if models:
            report = _of_models(models, settings, scratch)
        else:
            bench(suite, *settings, "--json", scratch / "report.json")
            report = Report.load(scratch / "report.json")
        report.save(saved_path(name, threads))


def _of_models(models: Iterable[Model], settings: Iterable[object], scratch: Path) -> Report:
    """One report, with a row for each model."""
    inputs, saved, rows = scratch / "inputs.npz", scratch / "report.json", []
    for model in models:
        np.savez(inputs, **model.feeds)
        bench("model", model.path, "--inputs", inputs, *settings, "--json", saved)
        (row,) = (report := Report.load(saved)).rows
        rows.append(replace(row, case=model.name, group=model.group, description=model.shape))
    return replace(report, rows=rows, notes=[])


def main(names: list[str]) -> None:
    if unknown := set(names) - {*RUNS, *PRINTED}:
        raise SystemExit(f"RUN must be among {', '.join([*RUNS, *PRINTED])}; got {min(unknown)}")
    SAVED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or [*RUNS, *PRINTED]:
            if name in PRINTED:
                (SAVED / f"{name}.txt").write_text(bench(name), encoding="utf-8")
            else:
                measure(name, RUNS[name], Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
