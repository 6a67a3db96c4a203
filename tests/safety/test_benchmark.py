"""`jitgen bench server` runs, in miniature. Its figures are not judged here."""

import re

from jitgen import __main__ as command
from jitgen.benchmarks import server


def test_each_section_reports_figures(monkeypatch, capsys):
    small = {"_PROCESSES": 2, "_IDLE_SECONDS": 0.01, "_SMALL_CALLS": 80, "_LAYERS": 8}
    small["SHARED_CALLS"] = {"LSTM 256, batch 1": server.SHARED_CALLS["LSTM 256, batch 1"]}
    small["_INTERRUPTED_CALLS"] = {"sum": server.LONG_CALLS["sum"]}
    for name, value in small.items():
        monkeypatch.setattr(server, name, value)
    assert command.main(["bench", "server", "--rounds", "1"]) == 0
    units = re.findall(r"^  \S.* -?[\d.]+ ?(\w*)$", capsys.readouterr().out, re.MULTILINE)
    assert units == ["", "ms", "KB", "KB", "ms"]


def test_options_of_other_suites_are_refused(capsys):
    assert command.main(["bench", "server", "--threads", "4"]) == 2
    assert "--threads is for the other suites" in capsys.readouterr().err
