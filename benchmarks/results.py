"""What a run found, the statistics drawn from it, and its JSON form."""

from __future__ import annotations

import contextlib
import json
import math
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Literal

FORMAT = 1
TITLES = {
    "kernels": "Kernels",
    "jit": "NumPy functions",
    "reduce": "Reductions",
    "rnn": "RNN inference",
    "train": "RNN training",
    "conv": "Convolution",
    "function": "Your function",
    "model": "ONNX model",
}


@dataclass(frozen=True)
class Contender:
    """A column: jitgen at one ISA, a peer, or jitgen's float32 beside a narrower type.

    A peer's bfloat16 stands beside `precision="high"`, and is in no ratio.
    """

    label: str
    library: str
    role: Literal["jitgen", "peer", "float32", "bfloat16"]
    isa: str | None = None


@dataclass
class Timing:
    variant: str
    error: float
    right: bool
    rounds: list[float] = field(default_factory=list)
    # False for a time that is shown but left out of the ratio.
    rated: bool = True

    @property
    def seconds(self) -> float:
        return min(self.rounds)


@dataclass
class Row:
    """One case. Its dictionaries are keyed by contender label."""

    case: str
    group: str
    description: str
    flops: int
    nbytes: int
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    bandwidths: dict[str, float] = field(default_factory=dict)
    checked: bool = True  # False for a model that has no repeatable output

    def fastest(self, labels: list[str]) -> str | None:
        rated = [label for label in labels if label in self.timings and self.timings[label].rated]
        return min(rated, key=lambda label: self.timings[label].seconds, default=None)

    def ratio(self, ours: str, others: list[str]) -> float | None:
        """The fastest other time over ours. A wrong answer of ours earns no ratio."""
        best, timing = self.fastest(others), self.timings.get(ours)
        if best is None or timing is None or not timing.right:
            return None
        return self.timings[best].seconds / timing.seconds


@dataclass(frozen=True)
class Summary:
    geometric_mean: float
    worst: float
    worst_case: str
    cases: int


def summarise(rows: list[Row], ours: str, others: list[str]) -> Summary | None:
    ratios = {row.case: ratio for row in rows if (ratio := row.ratio(ours, others)) is not None}
    if not ratios:
        return None
    worst = min(ratios, key=ratios.__getitem__)
    return Summary(geometric_mean(ratios.values()), ratios[worst], worst, len(ratios))


@dataclass
class Report:
    suite: str
    dtype: str
    threads: int
    cpu: str
    contenders: list[Contender]
    versions: dict[str, str] = field(default_factory=dict)
    fma_peaks: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    precision: str = "highest"

    def labels(self, role: str) -> list[str]:
        return [contender.label for contender in self.contenders if contender.role == role]

    def groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.group, []).append(row)
        return groups

    def title(self, group: str) -> str:
        dtype = "" if self.dtype == "float32" else self.dtype
        if self.precision != "highest":
            dtype = f'precision="{self.precision}" against float32'
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return ", ".join(filter(None, [TITLES.get(self.suite, self.suite), group, dtype, threads]))

    def share(self, row: Row, ours: str) -> tuple[float, str] | None:
        """The share reached of the nearer limit, and that limit's name."""
        if ours not in row.timings:
            return None
        limits = [
            (row.flops, self.fma_peaks.get(ours), "FMA"),
            (row.nbytes, row.bandwidths.get(ours), "mem"),
        ]
        seconds = row.timings[ours].seconds
        shares = [(work / seconds / rate, name) for work, rate, name in limits if work and rate]
        return max(shares, default=None)

    @property
    def jitgen_is_right(self) -> bool:
        ours = self.labels("jitgen") + self.labels("float32")
        return all(
            label in row.timings and row.timings[label].right for row in self.rows for label in ours
        )

    def save(self, path: Path) -> None:
        """Write JSON. Times, ratios and summaries are for other readers; `load` redoes them."""
        ours, peers = self.labels("jitgen"), self.labels("peer")
        saved: dict[str, Any] = {"format": FORMAT, **asdict(self)}
        for row, saved_row in zip(self.rows, saved["rows"], strict=True):
            saved_row["ratios"] = {label: row.ratio(label, peers) for label in ours}
            for timing in saved_row["timings"].values():
                timing["seconds"] = min(timing["rounds"])
                if math.isinf(timing["error"]):  # JSON has no infinity.
                    timing["error"] = None
        saved["summaries"] = [
            {"group": group, "label": label, **asdict(summary)}
            for group, rows in self.groups().items()
            for label in ours
            if (summary := summarise(rows, label, peers))
        ]
        path.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            if saved.pop("format") != FORMAT:
                raise ValueError("another version's format")
            del saved["summaries"]
            saved["contenders"] = [Contender(**fields) for fields in saved["contenders"]]
            saved["rows"] = [_load_row(fields) for fields in saved["rows"]]
            return cls(**saved)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a report written by --json ({error!r})") from error


def _load_row(fields: dict[str, Any]) -> Row:
    del fields["ratios"]
    for label, timing in fields["timings"].items():
        del timing["seconds"]
        if timing["error"] is None:
            timing["error"] = math.inf
        fields["timings"][label] = Timing(**timing)
    return Row(**fields)


def cpu_name() -> str:
    # py-cpuinfo takes a second, which is as long as a whole short run, so it comes second.
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    import cpuinfo

    return str(cpuinfo.get_cpu_info().get("brand_raw", platform.machine()))
