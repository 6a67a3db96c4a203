"""The `jitgen` command."""

import os
import subprocess
import sys

import numpy as np
import pytest

import jitgen
from jitgen import __main__ as command
from jitgen.benchmarks import demo
from jitgen.isa import LEVELS
from jitgen.kernels.catalog import KERNELS
from tests.processes import ROOT


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    """A function from a command line to its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "_SECONDS", 1e-4)

    def run(line):
        try:
            status = command.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


def test_info(run, monkeypatch):
    monkeypatch.setattr("cpuinfo.get_cpu_info", lambda: {"brand_raw": "Some CPU"})
    facts = dict(line.split(": ", 1) for line in run("info")[1].splitlines())
    assert (facts["cpu"], facts["active isa"]) == ("Some CPU", jitgen.active_isa())
    assert facts["native isas"].split() == jitgen.supported_isas()
    monkeypatch.setattr(command, "encoder_name", lambda: "iced")
    assert "encoder: iced (this build has no PeachPy" in run("info")[1]


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_dumps_for_every_isa(run, name):
    for level in LEVELS:
        status, listing, _ = run(f"dump {name} --isa {level.name.upper()}")
        assert status == 0 and f"for {level.name}," in listing and " ret\n" in listing


def test_dump_formats_and_options(run, tmp_path):
    options = "dump gru-lbr-bwd --isa avx2 --hidden 19 --dtype bf16 --attention --tail scalar"
    chosen = {"hidden": 19, "dtype": "bf16", "attention": True, "tail": "scalar"}
    program = KERNELS["gru-lbr-bwd"].generate(LEVELS[2], **chosen).program
    assert run(options) == (0, program.asm, "") and "scalar_tail:" in program.asm
    assert run(f"{options} --format gas") == (0, program.gas, "")
    assert run(f"{options} --format bin -o code") == (0, "", "")
    assert (tmp_path / "code").read_bytes() == program.code
    assert ", rdi\n" in program.asm and ", rcx\n" in run(f"{options} --abi windows")[1]


def test_the_demo_takes_a_users_data(run):
    rng = np.random.default_rng(0)
    np.save("photo.npy", rng.integers(0, 256, (20, 30, 3), np.uint8))
    np.save("gaps.npy", [[1, np.nan, 2], [np.inf, 0, 1e300], [1, 2, 3]])
    np.save("one.npy", 0)
    np.save("centred.npy", (noise := rng.standard_normal(10**5)) - noise.mean())
    np.save("outlier.npy", np.append(1e20, noise))
    np.savez("model.npz", names=["a"], bias=np.ones(3), weight=rng.standard_normal((50, 70)).T)
    for name, shown in [
        ("photo.npy", "20 x 30 x 3 uint8"),
        ("gaps.npy", "3 x 3 float64"),
        ("one.npy", "1 int64"),
        ("centred.npy", "100000 float64"),
        ("outlier.npy", "100001 float64"),
        ("model.npz", "weight from model.npz"),
    ]:
        status, output, _ = run(f"demo {name}")
        assert status == 0 and shown in output and "All match" in output


def test_the_demo_fails_on_a_wrong_result(run, monkeypatch):
    monkeypatch.setattr(jitgen, "sum", lambda a, axis: np.sum(a, axis) * 1.001)
    status, output, _ = run("demo")
    assert status == 1 and "FAILED: row sums" in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("demo missing.npy", "cannot read missing.npy: No such file"),
        ("demo .", "cannot read ."),
        ("demo empty.npy", "not an intact"),
        ("demo text.npy", "not an intact"),
        ("demo cut.npy", "not an intact"),
        ("demo cut.npz", "not an intact"),
        ("demo header.npy", "not an intact"),
        ("demo objects.npy", "not an intact"),
        ("demo words.npy", "no array of real numbers"),
        ("dump", "KERNEL"),
        ("dump nothing", "gru-lbr-bwd"),
        ("dump gru-lbr-bwd --isa neon", "avx512_bf16"),
        ("dump gru-lbr-bwd --hidden 0", "--hidden: must be from 1 to"),
        ("dump gru-lbr-bwd -o missing/code", "missing/code"),
        ("bench report missing.json", "missing.json"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, line, message):
    (tmp_path / "empty.npy").touch()
    (tmp_path / "text.npy").write_text("1, 2, 3")
    (tmp_path / "header.npy").write_bytes(b"\x93NUMPY\x01\x00\x04\x00{'(\n")
    np.save("objects.npy", [None])
    np.save("words.npy", ["a"])
    for name, save in ("cut.npy", np.save), ("cut.npz", np.savez):
        save(name, np.ones(1000))
        os.truncate(name, 500)
    status, output, errors = run(line)
    assert (status, output, errors.count("\n")) == (2, "", 1) and message in errors


@pytest.mark.parametrize(
    ("variable", "value", "valid"),
    [
        ("JITGEN_MAX_ISA", "avx3", "sse41, avx, avx2"),
        ("JITGEN_NUM_THREADS", "0", "from 1 to 256"),
        ("JITGEN_CACHE_SIZE", "big", "from 1 to 1000000"),
        ("JITGEN_VERBOSE", "yes", "0 or 1"),
        ("JITGEN_PERF_MAP", "2", "0 or 1"),
        ("JITGEN_DUMP", __file__, "a folder"),
    ],
)
def test_a_bad_setting_gets_one_line(variable, value, valid):
    line, environment = [sys.executable, "-m", "jitgen", "info"], os.environ | {variable: value}
    result = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert variable in message and valid in message and value in message


def test_a_bare_memory_error_is_put_in_words(run, monkeypatch):
    monkeypatch.setattr(demo, "run", lambda _: bytearray(2**62))
    assert run("demo") == (2, "", "jitgen demo: out of memory\n")
