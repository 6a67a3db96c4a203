"""Reports as a chart: a panel for each table, and a bar for each case's ratio."""

import math
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from jitgen.benchmarks.results import Report, Row, summarise

INK, FAINT, GRID, LOSS = "#1f2933", "#6b7785", "#e6e9ed", "#d1495b"
LEVEL_COLOURS = ("#1d6fb8", "#2a9d8f", "#e9a23b", "#7b5ea7", "#5fa8d3", "#8ab17d", "#8d99ae")
# In inches.
PANEL_WIDTH, BAR_HEIGHT, PANEL_MARGIN = 6.0, 0.27, 1.1


@dataclass(frozen=True)
class _Panel:
    report: Report
    group: str
    rows: list[Row]

    @property
    def ratios(self) -> dict[tuple[int, str], float]:
        """By row number and jitgen's label."""
        return {
            (index, label): ratio
            for index, row in enumerate(self.rows)
            for label in self.report.labels("jitgen")
            if (ratio := row.ratio(label, self.report.labels("peer"))) is not None
        }

    @property
    def height(self) -> float:
        return PANEL_MARGIN + BAR_HEIGHT * len(self.rows) * len(self.report.labels("jitgen"))


def draw(reports: list[Report], path: Path) -> None:
    panels = [
        panel
        for report in reports
        for group, rows in report.groups().items()
        if (panel := _Panel(report, group, rows)).ratios
    ]
    if not panels:
        raise ValueError("--chart draws ratios, but no case has both jitgen's time and a peer's")
    labels = dict.fromkeys(label for panel in panels for label in panel.report.labels("jitgen"))
    colours = dict(zip(labels, LEVEL_COLOURS, strict=False))

    columns = min(2, len(panels))
    lines = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(panel.height for panel in line) for line in lines]
    size = (max(PANEL_WIDTH * columns, 7.5), sum(heights) + PANEL_MARGIN)
    figure = Figure(
        figsize=size, layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.15), facecolor="white"
    )
    grid = figure.add_gridspec(len(lines), columns, height_ratios=heights)
    for index, panel in enumerate(panels):
        _draw_panel(figure.add_subplot(grid[divmod(index, columns)]), panel, colours)

    figure.suptitle(
        "jitgen's speed-up over the fastest peer on each case", color=INK, size=14, weight="bold"
    )
    cpus = dict.fromkeys(report.cpu for report in reports)
    versions = dict.fromkeys(" ".join(item) for r in reports for item in r.versions.items())
    legend = figure.legend(
        handles=[Patch(color=colour, label=label) for label, colour in colours.items()],
        title=f"{', '.join(cpus)}  ·  {', '.join(versions)}",
        loc="outside lower center",
        ncols=min(len(colours), 4),
        frameon=False,
        fontsize=8.5,
        title_fontsize=8,
        labelcolor=INK,
    )
    legend.get_title().set_color(FAINT)
    figure.savefig(path, dpi=160)


def _draw_panel(axes: Axes, panel: _Panel, colours: dict[str, str]) -> None:
    """Bars grow from parity on a log scale, so that a loss is as plain as a gain."""
    ours, peers = panel.report.labels("jitgen"), panel.report.labels("peer")
    ratios = panel.ratios
    pitch = 0.8 / len(ours)
    for (index, label), ratio in ratios.items():
        y = index + (ours.index(label) - (len(ours) - 1) / 2) * pitch
        lost = ratio < 1
        colour = LOSS if lost and len(ours) == 1 else colours[label]
        axes.barh(y, math.log2(ratio), 0.85 * pitch, color=colour, zorder=2)
        value = axes.annotate(
            f"{ratio:.{1 if ratio >= 10 else 2}f}×",
            (max(math.log2(ratio), 0), y),
            (4, 0),
            textcoords="offset points",
            va="center",
            size=9,
            weight="bold",
            color=LOSS if lost else INK,
        )
        row = panel.rows[index]
        peer = str(row.fastest(peers))
        axes.annotate(
            peer if row.timings[peer].right else f"{peer} (wrong result)",
            (1, 0.5),
            (4, 0),
            xycoords=value,
            textcoords="offset points",
            va="center",
            size=8,
            color=FAINT,
        )

    low = min(math.log2(min(ratios.values())), 0)
    high = max(math.log2(max(ratios.values())), 1)
    ticks = range(math.ceil(low), math.floor(high) + 1)
    axes.set_xticks(ticks, [f"{2.0**tick:g}×" for tick in ticks])
    axes.set_xlim(low - 0.02 * high, high + 0.42 * (high - low))
    axes.set_yticks(range(len(panel.rows)), [row.case for row in panel.rows])
    axes.set_ylim(len(panel.rows) - 0.4, -0.6)
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.grid(axis="x", color=GRID, zorder=0)
    axes.axvline(0, color=INK, linewidth=1, zorder=3)
    axes.spines[:].set_visible(False)

    means = [summary for label in ours if (summary := summarise(panel.rows, label, peers))]
    subtitle = ", ".join(f"{mean.geometric_mean:.2f}×" for mean in means)
    title = panel.report.title(panel.group)
    axes.set_title(title, loc="left", pad=18, size=11, weight="bold", color=INK)
    axes.annotate(
        f"geometric mean {subtitle}",
        (0, 1),
        (0, 5),
        xycoords="axes fraction",
        textcoords="offset points",
        size=9,
        color=FAINT,
    )
