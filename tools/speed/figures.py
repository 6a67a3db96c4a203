"""Write the saved run's tables into the README and the manual, and draw its chart.

python -m tools.speed.figures

A page asks for a block with `<!-- figures: NAME -->`, and ends it with `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from jitgen.benchmarks.results import Report, Row, summarise
from jitgen.benchmarks.table import BLANK, table_of
from tools.speed.runs import PRINTED, ROOT, RUNS, SAVED, saved_path

PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
CHART = ROOT / "docs/speed.svg"
_BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(?=<!-- end -->)", re.DOTALL)

# What the README and the chart show: a title, a run and a group.
HEADLINES = (
    ("Whole speech models", "models", "speech"),
    ("Whole image models", "models", "images"),
    ("Fused NumPy functions", "jit", "fused"),
    ("Reductions", "reduce", ""),
    ("Convolution", "conv", "forward-last"),
    ("Transposed convolution", "conv", "channels-last"),
    ("Recurrent inference", "rnn", ""),
    ("Recurrent training", "train", "gradients"),
)


def saved(run: str, group: str, threads: int = 1) -> Report:
    """That group's rows, as a report of their own."""
    report = Report.load(saved_path(run, threads))
    return replace(report, rows=[replace(row, group="") for row in report.groups()[group]])


def cases(run: str, group: str = "", **beside: str) -> str:
    """The group's times on one thread and its ratios on each count; then other groups' ratios."""
    report = saved(run, group)
    table = table_of(report, group, report.rows)
    kept = [at for at, heading in enumerate(table.headings) if heading != "ratio"]
    headings = [table.headings[at] for at in kept]
    lines = [[row[at].text for at in kept] for row in table.rows]
    lines.append(["**Geometric mean**", *[""] * (len(kept) - 1)])
    for title, other in (beside or {"ratio": group}).items():
        for threads in RUNS[run].threads:
            rated = saved(run, other, threads)
            headings.append(f"{title}, {threads}" if len(RUNS[run].threads) > 1 else title)
            ratios = [*(_mean(rated, [row]) for row in rated.rows), f"**{_mean(rated)}**"]
            for line, ratio in zip(lines, ratios, strict=True):
                line.append(ratio)
    return _markdown(headings, lines)


def narrow_types() -> str:
    reports = {name: saved(f"rnn-{name}", "") for name in ("bfloat16", "float16", "int8")}
    columns = [
        [f"{_mean(report, [row], 'float32')} / {_mean(report, [row])}" for row in report.rows]
        for report in reports.values()
    ]
    names = [row.case for row in reports["int8"].rows]
    return _markdown(["case", *reports], zip(names, *columns, strict=True))


def levels() -> str:
    report = saved("kernels", "")
    ours, peers = report.labels("jitgen"), report.labels("peer")
    lines = [
        [row.case, row.description, *(f"{row.ratio(label, peers):.2f}" for label in ours)]
        for row in report.rows
    ]
    return _markdown(["case", "shape", *(f"`{label.split()[1]}`" for label in ours)], lines)


def model_headlines() -> str:
    one, two = (Report.load(saved_path("models", threads)) for threads in (1, 2))
    lines = [[a.case, _mean(one, [a]), _mean(two, [b])] for a, b in zip(one.rows, two.rows)]
    return _markdown(["Model", "1 thread", "2 threads"], lines)


def suite_headlines() -> str:
    suites = (
        *(headline for headline in HEADLINES if headline[1] != "models"),
        ('Recurrent inference with `precision="high"`, against float32', "rnn-high", ""),
        ("A recurrent model's training step, against stock PyTorch", "train", "torch-step"),
        ("A convolutional model's training step, against stock PyTorch", "conv", "torch-step"),
    )
    lines = [[title, *(_mean(saved(*where, n)) for n in (1, 2))] for title, *where in suites]
    return _markdown(["Suite", "1 thread", "2 threads"], lines)


def machine() -> str:
    reports = [Report.load(saved_path(run, 1)) for run in RUNS]
    versions = dict(item for report in reports for item in report.versions.items())
    label, peak = max(saved("rnn", "").fma_peaks.items(), key=lambda item: item[1])
    return _markdown(
        ["CPU", "ISA level", "One core's FMA peak", "Libraries"],
        [
            [
                reports[0].cpu,
                f"`{label.split()[1]}`",
                f"{peak / 1e9:.0f} GFLOP/s",
                ", ".join(map(" ".join, versions.items())),
            ]
        ],
    )


def loading() -> str:
    medians = json.loads((SAVED / "loading.json").read_text(encoding="utf-8"))
    lines = [
        [
            model,
            *(f"{runs[name]['seconds']:.2f}" for name in ("onnxruntime", "warm", "empty")),
            *(f"{runs[name]['MiB']:.0f}" for name in ("onnxruntime", "warm")),
        ]
        for model, runs in medians.items()
    ]
    times = "ONNX Runtime, s", "jitgen, s", "with an empty kernel cache, s"
    return _markdown(["Model", *times, "ONNX Runtime, MiB", "jitgen, MiB"], lines)


def printed(run: str) -> str:
    return f"```text\n{(SAVED / f'{run}.txt').read_text(encoding='utf-8')}```\n"


def _mean(report: Report, rows: list[Row] | None = None, against: str = "peer") -> str:
    (ours,) = report.labels("jitgen")
    summary = summarise(rows or report.rows, ours, report.labels(against))
    return f"{summary.geometric_mean:.2f}" if summary else BLANK


def _markdown(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(line)} |\n" for line in (headings, *lines))
    return "".join([head, "|---" * len(headings), "|\n", *body])


BLOCKS: dict[str, Callable[[], str]] = {
    "machine": machine,
    "model-headlines": model_headlines,
    "suite-headlines": suite_headlines,
    "speech": partial(cases, "models", "speech"),
    "images": partial(cases, "models", "images"),
    "speech-high": partial(cases, "models-high", "speech"),
    "fused": partial(cases, "jit", "fused"),
    "statistics": partial(cases, "jit", "statistics"),
    "reductions": partial(cases, "reduce"),
    "forward": partial(
        cases,
        "conv",
        "forward-last",
        last="forward-last",
        first="forward-first",
        gradient="weight-gradient",
    ),
    "transposed": partial(
        cases, "conv", "channels-last", last="channels-last", first="channels-first"
    ),
    "conv-step": partial(cases, "conv", "torch-step"),
    "inference": partial(cases, "rnn"),
    "gradients": partial(cases, "train", "gradients"),
    "custom-cell": partial(cases, "train", "custom-cell"),
    "rnn-step": partial(cases, "train", "torch-step"),
    "inference-high": partial(cases, "rnn-high"),
    "inference-high-avx2": partial(cases, "rnn-high-avx2"),
    "gradients-high": partial(cases, "train-high", "gradients"),
    "narrow-types": narrow_types,
    "levels": levels,
    "loading": loading,
    **{run: partial(printed, run) for run in PRINTED},
}


def filled(page: str) -> str:
    return _BLOCK.sub(lambda block: block[1] + BLOCKS[block[2]](), page)


def draw_chart() -> None:
    import matplotlib

    from jitgen.benchmarks.chart import draw

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitgen"}):
        draw([replace(saved(*where), suite=title) for title, *where in HEADLINES], CHART)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart()
