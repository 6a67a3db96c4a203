"""Benchmarks of a user's own function, and of a shape from the command line."""

import json

import numpy as np
import pytest

import jitgen
from jitgen import __main__ as command
from jitgen.benchmarks.shapes import cases_for
from jitgen.benchmarks.suites import cases_of

QUICK = {"rounds": 1, "seconds": 1e-4}


def test_each_level_is_timed_and_compared():
    x = np.random.default_rng(0).random((30, 40), np.float32)
    result = jitgen.benchmark(jitgen.sum, x, 1, against=np.sum, **QUICK)
    assert list(result.seconds) == ["sum", *jitgen.supported_isas()]
    assert result.agree and max(result.errors.values()) < 1e-6
    assert result.ratios["sse41"] == result.seconds["sum"] / result.seconds["sse41"]
    assert "30x40" in repr(result) and "sse41" in str(result)


def test_a_level_that_disagrees_gets_no_ratio_and_the_callers_arrays_stay():
    def careless(x):
        x += 1 + (jitgen.active_isa() == "sse41")

    x = np.zeros(3)
    result = jitgen.benchmark(careless, x, against={"right": lambda x: x.fill(1)}, **QUICK)
    assert not result.agree and "sse41" not in result.ratios and "!" in repr(result)
    assert result.errors["sse41"] == 1
    assert not x.any()


@pytest.mark.parametrize(
    ("options", "error"),
    [({"isas": ["neon"]}, ValueError), ({"against": 3}, TypeError), ({"rounds": 0}, ValueError)],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=f"^{min(options)} "):
        jitgen.benchmark(jitgen.sum, 1.0, **options)


def test_the_command_takes_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    source = "import jitgen, numpy\nours, theirs = jitgen.mean, numpy.mean"
    (tmp_path / "mine.py").write_text(source)
    line = "bench mine.py:ours --args float64:20x9 0 --against mine.py:theirs --isa sse41"
    assert command.main([*line.split(), "--seconds=1e-4", "--json=out.json"]) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (row["description"], list(row["timings"])) == ("20x9", ["theirs", "jitgen sse41"])
    assert "theirs" in capsys.readouterr().out


@pytest.mark.parametrize("suite", ["reduce", "rnn", "train", "conv"])
def test_what_a_list_shows_can_be_given_as_a_shape(suite, capsys):
    assert command.main(["bench", suite, "--list"]) == 0
    lines, cases = capsys.readouterr().out.splitlines(), cases_of(suite)
    assert len(lines) == len(cases)
    standard = [(line, case) for line, case in zip(lines, cases) if case.flops or case.nbytes]
    for line, case in standard:
        shape = line.split(maxsplit=1)[1]
        if "LiGRU" not in shape and "step" not in case.group:
            made = cases_for(suite, shape, case.name, "float32")
            assert (case.describe(), case.flops) in [(each.describe(), each.flops) for each in made]


@pytest.mark.parametrize(
    ("suite", "shape", "message"),
    [
        ("reduce", "sum 3x4 over 2", "no axis 2"),
        ("rnn", "LSTM 0>3, T=1, N=1", "must be like"),
        ("conv", "3>4 g2, 9, k3, N=1", "groups that divide"),
        ("kernels", "3", "is for the suites"),
    ],
)
def test_a_bad_shape_is_refused(suite, shape, message, capsys):
    assert command.main(["bench", suite, "--shape", shape]) == 2
    assert message in capsys.readouterr().err


def test_a_shape_is_timed(capsys):
    line = ["bench", "reduce", "--shape", "max 5x7 over 0", "--peers=numpy", "--seconds=1e-4"]
    assert command.main([*line, "--rounds=1"]) == 0
    assert "max 5x7 over 0" in capsys.readouterr().out
