"""Run the benchmarks behind the manual's figures, and save them in docs/measured.

python -m tools.speed.measure [RUN...]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from jitgen.benchmarks.results import Report
from tools.speed.loading import measure_loading
from tools.speed.models import MODELS, Model
from tools.speed.runs import LOADED_MODELS, PRINTED, ROUNDS, RUNS, SAVED, Run, saved_path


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


def _save_loading(scratch: Path) -> None:
    models = (model for model in MODELS["speech"](scratch) if model.name in LOADED_MODELS)
    medians = {model.name: measure_loading(model, scratch) for model in models}
    (SAVED / "loading.json").write_text(json.dumps(medians, indent=1) + "\n", encoding="utf-8")


def main(names: list[str]) -> None:
    known = [*RUNS, *PRINTED, "loading"]
    if unknown := set(names).difference(known):
        raise SystemExit(f"RUN must be among {', '.join(known)}; got {min(unknown)}")
    SAVED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or known:
            if name in RUNS:
                measure(name, RUNS[name], Path(scratch))
            elif name in PRINTED:
                (SAVED / f"{name}.txt").write_text(bench(name), encoding="utf-8")
            else:
                _save_loading(Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
