"""`jitgen bench server` and `start` run, in miniature. Their times are not judged here."""

import re

from jitgen import __main__ as command
from jitgen.benchmarks import server, start


def test_each_section_reports_figures(monkeypatch, capsys):
    small = {"_PROCESSES": 2, "_IDLE_SECONDS": 0.01, "_SMALL_CALLS": 80, "_LAYERS": 8}
    small["SHARED_CALLS"] = {"LSTM 256, batch 1": server.SHARED_CALLS["LSTM 256, batch 1"]}
    small["_INTERRUPTED_CALLS"] = {"sum": server.LONG_CALLS["sum"]}
    for name, value in small.items():
        monkeypatch.setattr(server, name, value)
    assert command.main(["bench", "server", "--rounds", "1"]) == 0
    units = re.findall(r"^  \S.* -?[\d.]+ ?(\w*)$", capsys.readouterr().out, re.MULTILINE)
    assert units == ["", "ms", "KB", "KB", "ms"]


def test_start_reports_that_a_warm_cache_generates_nothing(monkeypatch, capsys):
    monkeypatch.setattr(start, "FIRST_CALLS", {"sum": start.FIRST_CALLS["sum"]})
    assert command.main(["bench", "start", "--rounds", "1"]) == 0
    assert re.search(r"^  sum +\d+ ms, 1 +\d+ ms, 0$", capsys.readouterr().out, re.MULTILINE)


def test_options_of_other_suites_are_refused(capsys):
    assert command.main(["bench", "server", "--threads", "4"]) == 2
    assert "--threads is for the other suites" in capsys.readouterr().err
