"""Statistics and reports, on made-up times."""

import io
import json
import math
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from jitgen.benchmarks.chart import draw
from jitgen.benchmarks.progress import progress_line
from jitgen.benchmarks.results import Contender, Report, Row, Summary, Timing, summarise
from jitgen.benchmarks.table import print_report
from jitgen.benchmarks.timing import lower_quartile, time_round

OURS, PEERS = "jitgen avx2", ["PyTorch", "oneDNN"]


def took(*microseconds, error=1e-7, rated=True):
    return Timing("variant", error, error < 1e-4, [t * 1e-6 for t in microseconds], rated)


@pytest.fixture
def report():
    contenders = [
        Contender(OURS, "jitgen", "jitgen", "avx2"),
        Contender("PyTorch", "torch", "peer"),
        Contender("oneDNN", "onednn", "peer"),
    ]
    short = {OURS: took(3, 2, 4), "PyTorch": took(16), "oneDNN": took(1, rated=False)}
    long = {OURS: took(2000), "PyTorch": took(3000), "oneDNN": took(1000, error=math.inf)}
    rows = [
        Row("short", "", "a shape", 1000, 40_000, short, bandwidths={OURS: 4e10}),
        Row("long", "", "a shape", 160_000_000, 1000, long, bandwidths={OURS: 4e10}),
        Row("alone", "", "a shape", 0, 0, {OURS: took(5)}, {"PyTorch": "MemoryError: no room"}),
    ]
    return Report("rnn", "float32", 2, "A CPU", contenders, {"PyTorch": "2"}, {OURS: 1e11}, rows)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("samples", "quartile"), [([7], 7), ([3, 1, 2], 1), (range(9, 0, -1), 3)])
def test_lower_quartile(samples, quartile):
    assert lower_quartile(samples) == quartile


@pytest.mark.parametrize(
    ("cost", "calls"), [(1e-6, range(7000, 11_000)), (0.009, [3]), (0.5, [1])], ids=str
)
def test_a_round_keeps_to_its_budget_and_ignores_hiccups(cost, calls):
    spent = []

    def call():
        spent.append((spent[-1] if spent else 0) + cost + 1e-3 * (len(spent) % 4000 == 3999))

    assert time_round(call, 0.01, lambda: spent[-1] if spent else 0) == pytest.approx(cost)
    assert len(spent) in calls


def test_ratios_use_the_best_round_and_the_fastest_rated_peer(report):
    assert [row.ratio(OURS, PEERS) for row in report.rows] == [8, 0.5, None]
    assert summarise(report.rows, OURS, PEERS) == Summary(pytest.approx(2), 0.5, "long", 2)


def test_a_wrong_answer_of_jitgen_earns_no_ratio(report):
    assert report.jitgen_is_right
    report.rows[0].timings[OURS] = took(1, error=0.5)
    assert report.rows[0].ratio(OURS, PEERS) is None
    assert not report.jitgen_is_right


def test_the_share_is_of_the_nearer_limit(report):
    shares = [report.share(row, OURS) for row in report.rows]
    assert shares == [(pytest.approx(0.5), "mem"), (pytest.approx(0.8), "FMA"), None]


def test_json_is_strict_and_round_trips(report, tmp_path):
    report.save(path := tmp_path / "report.json")
    saved = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert saved["rows"][0]["ratios"] == {OURS: 8}
    assert saved["summaries"][0]["worst_case"] == "long"
    assert Report.load(path) == report


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 0}', '{"format": 1}'])
def test_other_json_is_refused(text, tmp_path):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match="other.json is not a report"):
        Report.load(path)


def test_plain_table(report, capsys):
    print_report(report)
    text = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "short a shape 16.0 (1.00) 2.00 8.00x 50% mem" in lines
    assert "long a shape 3,000 !1,000 2,000 0.50x 80% FMA" in lines
    assert "alone a shape failed - 5.00 - -" in lines
    assert "fastest peer: geometric mean 2.00x, worst 0.50x on long (2 of 3 cases)" in text
    assert "oneDNN is wrong on long" in text
    assert "PyTorch failed on alone: MemoryError: no room" in text


def test_float32_is_shown_beside_but_is_no_peer(report, capsys):
    report.contenders.append(Contender("float32 avx2", "jitgen", "float32", "avx2"))
    report.rows[0].timings["float32 avx2"] = took(6)
    print_report(report)
    assert "2.00 8.00x 6.00 3.00x" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("has_rich", [True, False])
def test_a_narrow_terminal_loses_no_number(report, monkeypatch, has_rich):
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    print_report(report)
    assert ("─" in terminal.getvalue()) == has_rich
    assert all(text in terminal.getvalue() for text in ("3,000", "!1,000", "8.00x", "80% FMA"))


def test_progress_shows_only_on_a_terminal():
    terminal, pipe = Terminal(), io.StringIO()
    for stream in (terminal, pipe):
        with progress_line(stream) as show:
            show(0.5, "working")
    assert "50%  working" in terminal.getvalue()
    assert not pipe.getvalue()


def test_chart_has_a_panel_for_each_report_and_shows_losses(report, tmp_path):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw([report] * 3, path := tmp_path / "chart.svg")
    texts = list(ElementTree.parse(path).getroot().itertext())
    assert texts.count("RNN inference, 2 threads") == 3
    assert {"8.00×", "0.50×", "oneDNN (wrong result)", "geometric mean 2.00×"} <= set(texts)
