"""`jitgen bench` from its arguments to its output, and the processes behind it."""

import argparse
import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser, save

import jitgen
from jitgen.benchmarks import calls, command, oracles
from jitgen.benchmarks.cases import Reduction
from jitgen.benchmarks.libraries import find_onednn
from jitgen.benchmarks.libraries.settings import environment_for
from jitgen.benchmarks.models import model_case
from jitgen.benchmarks.processes import Worker, WorkerError

BRIEFLY = "--threads 1 --rounds 2 --seconds 0.001"


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        try:
            status = command.run(parser.parse_args(arguments.split()))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def model(tmp_path):
    """A transposed convolution with two dynamic sizes, and a second output that is random."""
    weight = np.random.default_rng(0).standard_normal((4, 64, 16)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("ConvTranspose", ["x", "w"], ["y"], strides=[2], name="up"),
            helper.make_node("RandomNormalLike", ["y"], ["noise"]),
        ],
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 4, "time"])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("y", "noise")],
        [numpy_helper.from_array(weight, "w")],
    )
    path = tmp_path / "up.onnx"
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), path)
    return path


def test_importing_the_command_is_cheap():
    code = "import sys, jitgen.benchmarks.command; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--threads 0", "--threads: must be a positive integer; got '0'"),
        ("--seconds nan", "--seconds: must be a positive number"),
        ("rnn --case gru", "--case must be among vad-frame, "),
        ("rnn --peers numpy", "--peers for rnn must be among torch, "),
        ("rnn --peers none torch", "or none alone"),
        ("conv --dtype int8", "--dtype int8 is for the rnn suite"),
        ("reduce --precision high", "--precision is for rnn, train and model in float32"),
        ("--isa neon", "--isa must be among"),
        ("--json nowhere/a.json", "--json must be a file in a folder that exists"),
        ("--chart a.txt", "--chart must end in .png"),
        ("--chart a.png --peers none", "needs a peer"),
        ("rnn up.onnx", "only model and report take a file"),
        ("rnn --dim time=3", "are for the model suite"),
        ("report", "one or more files"),
        ("report missing.json", "missing.json"),
        ("report up.onnx", "up.onnx is not a report"),
        ("report a.json --threads 2", "--threads is for a timed suite"),
        ("model", "one FILE.onnx"),
        ("model missing.onnx", "missing.onnx is not a file"),
        ("model odd.npz", "odd.npz is not a model"),
        ("model up.onnx --dim time", "must be NAME=SIZE"),
        ("model up.onnx --dim batch=2", "dynamic dimension (time, x:0); got 'batch'"),
        ("model up.onnx --inputs up.onnx", "written by numpy.savez"),
        ("model up.onnx --inputs odd.npz", "--inputs must hold only x; got 'z'"),
    ],
)
def test_bad_arguments_are_named(bench, model, arguments, complaint):
    np.savez("odd.npz", z=np.ones(3))
    status, output = bench(arguments)
    assert status == 2
    assert complaint in output


def test_an_isa_that_would_be_emulated_is_refused(bench, monkeypatch):
    monkeypatch.setattr(jitgen, "supported_isas", lambda: ["sse41", "avx"])
    status, output = bench("--isa avx avx512")
    assert status == 2
    assert "(sse41, avx), since a time under emulation means nothing; got 'avx512'" in output


def test_kernels_are_timed_per_isa_saved_and_shown_again(bench, tmp_path):
    isas = jitgen.supported_isas()[:2]
    status, output = bench(f"--isa {' '.join(isas)} {BRIEFLY} --json out.json")
    assert status == 0, output
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["case"] for row in rows] == ["gru-lbr-bwd", "row-sum", "conv-bwd-trans"]
    labels = {f"jitgen {isa}" for isa in isas}
    for row in rows:
        assert row["timings"].keys() == labels | {"NumPy"}
        assert row["bandwidths"].keys() == labels
        assert all(t["right"] and len(t["rounds"]) == 2 for t in row["timings"].values())
    assert bench("report out.json --chart out.png") == (0, output)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_missing_peers_are_named_with_their_install_commands(bench, monkeypatch, tmp_path):
    for module in ("torch", "onnxruntime"):
        monkeypatch.setitem(sys.modules, module, None)
    for variable in ("JITGEN_ONEDNN", "CONDA_PREFIX"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    status, output = bench(f"train --case series-gru {BRIEFLY}")
    assert status == 0, output
    assert "PyTorch is not installed: pip install torch" in output
    assert "oneDNN is not installed: micromamba" in output
    assert "torch-step cases need PyTorch" in output
    assert "% FMA" in output
    assert bench("rnn --peers onnxruntime")[0] == 2


def test_onednn_is_found_by_prefix_or_by_file(monkeypatch, tmp_path):
    monkeypatch.setenv("JITGEN_ONEDNN", str(tmp_path))
    with pytest.raises(ValueError, match="JITGEN_ONEDNN must be"):
        find_onednn()
    (library := tmp_path / "lib" / "libdnnl.so.3").parent.mkdir()
    library.touch()
    assert find_onednn() == library
    monkeypatch.setenv("JITGEN_ONEDNN", str(library))
    assert find_onednn() == library


def test_a_cap_holds_numpy():
    code = "from numpy.lib.introspect import opt_func_info as info; print(info('^add$', 'float32'))"
    environment = environment_for("numpy", 1, "sse41")
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "'current': 'baseline" in output


def test_model_inputs_come_from_declared_shapes_or_a_file(model, tmp_path):
    assert model_case(model, None, {}).feeds["x"].shape == (1, 4, 1)
    assert model_case(model, None, {"time": 9, "x:0": 2}).feeds["x"].shape == (2, 4, 9)
    np.savez(inputs := tmp_path / "inputs.npz", x=np.full((1, 4, 5), 0.5))
    case = model_case(model, inputs, {})
    np.testing.assert_array_equal(case.feeds["x"], np.full((1, 4, 5), 0.5, "f4"), strict=True)
    assert oracles.expected(case).keys() == {"y"}


def test_a_model_is_timed_against_onnx_runtime(bench, model):
    status, output = bench(f"model up.onnx --dim time=50 {BRIEFLY}")
    assert status == 0, output
    assert "x 1x4x50" in output
    assert "took 1 of the model's nodes" in output
    assert "On jitgen: " in output
    assert "Left to ONNX Runtime: " in output
    assert "against ONNX Runtime" in output


def test_an_output_that_hangs_on_a_rounding_is_not_checked(bench):
    wrapping = """
        <ir_version: 8, opset_import: ["": 18]>
        wrapping (float[64] x) => (float[64] y) <float turns = {1e7}> {
            phase = Mul(x, turns)
            y = Sin(phase)
        }
    """
    save(parser.parse_model(wrapping), "wrapping.onnx")
    status, output = bench(f"model wrapping.onnx {BRIEFLY}")
    assert status == 0, output
    assert "wrapping was not checked" in output


def test_a_model_takes_the_precision(bench, model):
    status, output = bench(f"model up.onnx --dim time=50 --precision high {BRIEFLY}")
    assert status == 0, output
    assert 'precision="high" against float32' in output


def test_a_worker_flags_wrong_results_and_outlives_errors_and_its_own_death():
    case = Reduction("case", "sum", (4, 5), (1,))
    reference = oracles.expected(case)
    with contextlib.closing(Worker("numpy", 1, None, {})) as worker:
        assert worker.version() == np.__version__
        wrong = worker.ask("prepare", case, {"y": 2 * reference["y"]}, 1e-3)
        assert (wrong.right, wrong.error) == (False, pytest.approx(0.5))
        with pytest.raises(WorkerError, match="AxisError"):
            worker.ask("prepare", Reduction("case", "sum", (4,), (3,)), reference, 1e-3)
        worker._process.kill()
        worker._process.wait()
        assert worker.ask("prepare", case, reference, 1e-3).right


def test_the_calls_suite_times_each_row(capsys, monkeypatch):
    monkeypatch.setattr(calls, "_SECONDS", 0)
    assert calls.run(rounds=1) == 0
    rows = capsys.readouterr().out.splitlines()[1:]
    assert len(rows) == 6
    assert all(float(row[42:51]) > 0 for row in rows)


def test_high_precision_is_labelled_and_shown_beside_bfloat16(bench):
    status, output = bench("rnn --case denoise-frame --precision high --peers torch")
    assert status == 0
    assert 'precision="high" against float32' in output
    assert "PyTorch bf16 error" in output
    assert "against its own float32" in output
    assert "against PyTorch bf16" not in output
