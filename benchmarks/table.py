"""A report as tables: drawn by rich on a terminal that has it, and as plain text otherwise."""

import importlib.util
import sys
from dataclasses import dataclass

from jitgen.benchmarks.results import Report, Row, summarise

TEXT_COLUMNS = ("case", "shape", "ISA")  # These are aligned left, and numbers right.
BLANK = "-"


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[Cell]]
    summaries: list[str]


def print_report(report: Report) -> None:
    if not (sys.stdout.isatty() and importlib.util.find_spec("rich")):
        print(report_text(report))
        return
    for group, rows in report.groups().items():
        _print_styled(table := table_of(report, group, rows))
        print(*table.summaries, "", sep="\n")
    print(*_footnotes(report), sep="\n")


def report_text(report: Report) -> str:
    tables = [table_of(report, group, rows) for group, rows in report.groups().items()]
    lines = [line for table in tables for line in (_plain(table), *table.summaries, "")]
    return "\n".join([*lines, *_footnotes(report)])


def microseconds(seconds: float) -> str:
    value = seconds * 1e6
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def table_of(report: Report, group: str, rows: list[Row]) -> Table:
    """A line for each case and ISA level, and a column for each library that has a time."""
    peers = report.labels("peer")
    levels = [contender for contender in report.contenders if contender.role == "jitgen"]
    beside = {c.isa: c.label for c in report.contenders if c.role == "float32"}
    lines = []
    for row in rows:
        for level in levels:
            line = {"case": Cell(row.case, "bold"), "shape": Cell(row.description, "dim")}
            line |= {peer: _time(row, peer, row.fastest(peers) == peer) for peer in peers}
            if level is not levels[0]:
                line = dict.fromkeys(line, Cell(""))
            if len(levels) > 1:
                line["ISA"] = Cell(str(level.isa))
            line["jitgen"] = _time(row, level.label, True)
            line["ratio"] = _ratio(row.ratio(level.label, peers))
            if float32 := beside.get(level.isa):
                line["float32"] = _time(row, float32, False)
                line["vs float32"] = _ratio(row.ratio(level.label, [float32]))
            if report.precision != "highest":
                line["error"] = _error(row, level.label)
            for label in report.labels("bfloat16"):
                line[label] = _time(row, label, False)
                line[f"{label} error"] = _error(row, label)
            share = report.share(row, level.label)
            line["of limit"] = Cell(f"{share[0]:.0%} {share[1]}" if share else BLANK)
            lines.append(line)
    headings = [name for name in lines[0] if any(n[name].text not in (BLANK, "") for n in lines)]

    summaries = []
    for level in levels:
        rivals = {"the fastest peer": peers}
        timed = [peer for peer in peers if peer in headings]
        if len(timed) == 1:
            rivals = {timed[0]: timed}
        elif len(levels) == 1:
            rivals |= {peer: [peer] for peer in timed}
        if level.isa in beside:
            rivals["its own float32"] = [beside[level.isa]]
        for name, labels in rivals.items():
            if summary := summarise(rows, level.label, labels):
                part = f" ({summary.cases} of {len(rows)} cases)" * (summary.cases < len(rows))
                summaries.append(
                    f"{level.label} against {name}: geometric mean {summary.geometric_mean:.2f}x, "
                    f"worst {summary.worst:.2f}x on {summary.worst_case}{part}"
                )
    cells = [[line[name] for name in headings] for line in lines]
    return Table(f"{report.title(group)} (microseconds a call)", headings, cells, summaries)


def _time(row: Row, label: str, stands_out: bool) -> Cell:
    if label in row.failures:
        return Cell("failed", "red")
    if label not in row.timings:
        return Cell(BLANK, "dim")
    timing = row.timings[label]
    text = microseconds(timing.seconds) if timing.rated else f"({microseconds(timing.seconds)})"
    return Cell(text, "bold" * stands_out) if timing.right else Cell(f"!{text}", "red")


def _error(row: Row, label: str) -> Cell:
    if row.checked and label in row.timings:
        return Cell(f"{row.timings[label].error:.0e}")
    return Cell(BLANK, "dim")


def _ratio(ratio: float | None) -> Cell:
    if ratio is None:
        return Cell(BLANK, "dim")
    return Cell(f"{ratio:.2f}x", "bold green" if ratio >= 1 else "bold red")


def _footnotes(report: Report) -> list[str]:
    versions = ", ".join(f"{library} {version}" for library, version in report.versions.items())
    notes = [f"{report.cpu}; {versions}"]
    notes += [
        f"FMA peak, {label}: {peak / 1e9:.0f} GFLOP/s" for label, peak in report.fma_peaks.items()
    ]
    if report.precision != "highest":
        notes.append(
            "jitgen runs at a lower precision than the peers' float32. An error is the largest, "
            "relative to the largest float64 result. The peers' bfloat16 is in no ratio."
        )
    if any(not timing.rated for row in report.rows for timing in row.timings.values()):
        notes.append("( ) is left out of the ratio: a C library's users pay for no Python call.")
    failures: dict[tuple[str, str], dict[str, None]] = {}
    for row in report.rows:
        if not row.checked:
            notes.append(
                f"{row.case} was not checked: ONNX Runtime's own outputs are random, or change "
                "with the inputs' last bit."
            )
        for label, timing in row.timings.items():
            if not timing.right:
                notes.append(f"! {label} is wrong on {row.case}: relative error {timing.error:.1e}")
            if report.suite == "model" and label not in report.labels("peer"):
                notes.append(f"{label}: {timing.variant}")
        for failure in row.failures.items():
            failures.setdefault(failure, {})[row.case] = None
    notes += [
        f"{label} failed on {', '.join(cases)}: {reason}"
        for (label, reason), cases in failures.items()
    ]
    return notes + report.notes


def _plain(table: Table) -> str:
    lines = [table.headings, *([cell.text for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    formats = [
        f"{'<' if heading in TEXT_COLUMNS else '>'}{width}"
        for heading, width in zip(table.headings, widths, strict=True)
    ]
    return "\n".join([table.title, *("  ".join(map(format, line, formats)) for line in lines)])


def _print_styled(table: Table) -> None:
    import rich.box
    import rich.console
    import rich.table
    import rich.text

    styled = rich.table.Table(
        title=table.title,
        title_justify="left",
        title_style="bold",
        box=rich.box.SIMPLE_HEAD,
        collapse_padding=True,
        show_edge=False,
        pad_edge=False,
    )
    for heading in table.headings:
        styled.add_column(heading, justify="left" if heading in TEXT_COLUMNS else "right")
    for row in table.rows:
        styled.add_row(*(rich.text.Text(cell.text, cell.style) for cell in row))
    # At a narrow terminal's own width, rich would cut numbers short.
    width = max(map(len, _plain(table).splitlines()))
    rich.console.Console(width=width).print(styled)
