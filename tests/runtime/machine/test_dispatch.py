"""Which ISA level is chosen, on real and imagined CPUs."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cpuinfo
import numpy as np
import pytest

import jitgen
from jitgen.__main__ import main
from jitgen.runtime.machine import cpu, dispatch
from tests.processes import ROOT

# Leaf 1's ECX, leaf 7's EBX and ECX, and leaf 7.1's EAX, as these CPUs report them.
CORE_2 = (0x0000E3BD, 0, 0, 0)
NEHALEM = (0x009CE3BD, 0, 0, 0)
SANDY_BRIDGE = (0x1FBEE3FF, 0, 0, 0)
HASWELL = (0x7FFAFBFF, 0x000027AB, 0, 0)
KNIGHTS_LANDING = (0x7FF8F3BF, 0x1C0D23AB, 1, 0)
SKYLAKE_X = (0x7FFEFBFF, 0xD39FFFFB, 0x8, 0)
ICE_LAKE = (0x7FFAFBBF, 0xF2BF27EF, 0x40405F4E, 0)
ALDER_LAKE = (0x7FFAFBFF, 0x239CA7EB, 0x98C027AC, 0x00400810)
ZEN_4 = (0x7EF8320B, 0xF1BF97A9, 0x00405FCE, 0x20)
SAPPHIRE_RAPIDS = (0x7FFEFBFF, 0xF3BFBFFB, 0xFB417FEE, 0x1C30)
OSXSAVE = 1 << 27


@pytest.fixture
def undecided(monkeypatch):
    """Have dispatch decide afresh, in the test and after it."""
    monkeypatch.delenv("JITGEN_MAX_ISA", raising=False)
    dispatch._default_target.cache_clear()
    yield
    dispatch._default_target.cache_clear()


@pytest.fixture
def pretend(monkeypatch, undecided):
    def pretend(model, xcr0=0xE7, last_leaf=13):
        basic, extended_b, extended_c, more = model
        leaves = {
            (0, 0): (last_leaf, 0, 0, 0),
            (1, 0): (0, 0, basic, 0xBFEBFBFF),
            (7, 0): (int(more != 0), extended_b, extended_c, 0),
            (7, 1): (more or 2**32 - 1, 0, 0, 0),  # a leaf that is not there holds rubbish
            (0x80000001, 0): (0, 0, 0, 0),
        }

        def control_register(*_):
            assert basic & OSXSAVE, "XGETBV would be an illegal instruction"
            return xcr0, 0, 0, 0

        features = cpu.usable_features(lambda *leaf: leaves[leaf], control_register)
        monkeypatch.setattr(cpu, "features", lambda: features)

    return pretend


@pytest.mark.parametrize(
    ("model", "options", "levels"),
    [
        (NEHALEM, {}, "sse41"),
        (SANDY_BRIDGE, {}, "sse41 avx"),
        (HASWELL, {}, "sse41 avx avx2"),
        (KNIGHTS_LANDING, {}, "sse41 avx avx2"),
        (ALDER_LAKE, {"xcr0": 7}, "sse41 avx avx2 avx2_vnni"),
        (SKYLAKE_X, {}, "sse41 avx avx2 avx512"),
        (ICE_LAKE, {}, "sse41 avx avx2 avx512 avx512_vnni"),
        (ZEN_4, {}, "sse41 avx avx2 avx512 avx512_vnni avx512_bf16"),
        (SAPPHIRE_RAPIDS, {}, "sse41 avx avx2 avx2_vnni avx512 avx512_vnni avx512_bf16"),
        (ZEN_4, {"xcr0": 7}, "sse41 avx avx2"),
        (ZEN_4, {"xcr0": 0x67}, "sse41 avx avx2"),
        (ZEN_4, {"xcr0": 3}, "sse41"),
        (ZEN_4, {"last_leaf": 2}, "sse41 avx"),
        ((HASWELL[0] & ~OSXSAVE, *HASWELL[1:]), {}, "sse41"),
        ((HASWELL[0] & ~(1 << 12), *HASWELL[1:]), {}, "sse41 avx"),  # a hypervisor hides FMA
    ],
)
def test_levels_need_the_cpu_and_the_operating_system(pretend, model, options, levels):
    pretend(model, **options)
    assert jitgen.supported_isas() == levels.split()
    assert jitgen.active_isa() == levels.split()[-1]


def test_the_stub_agrees_with_py_cpuinfo():
    flags = {flag.replace("_", "") for flag in cpuinfo.get_cpu_info()["flags"]}
    flags |= {name for name, alias in (("sse3", "pni"), ("lzcnt", "abm")) if alias in flags}
    # py-cpuinfo reads no subleaf but 0, so it learns of the others' features only from /proc.
    has_proc = sys.platform == "linux"
    known = {name for name, (_, subleaf, *_) in cpu._FEATURES.items() if has_proc or not subleaf}
    assert cpu.features() & known == {name for name in known if name.replace("_", "") in flags}


@pytest.mark.parametrize(
    ("model", "value", "level"),
    [
        (ZEN_4, " AVX2 ", "avx2"),
        (ZEN_4, "avx2_vnni", "avx2"),
        (ZEN_4, "", "avx512_bf16"),
        (HASWELL, "avx512", "avx2"),
    ],
)
def test_max_isa_is_a_ceiling(pretend, monkeypatch, model, value, level):
    pretend(model)
    monkeypatch.setenv("JITGEN_MAX_ISA", value)
    assert jitgen.active_isa() == level


def test_bad_names_list_the_good_ones(undecided, monkeypatch):
    monkeypatch.setenv("JITGEN_MAX_ISA", "avx3")
    with pytest.raises(ValueError, match="JITGEN_MAX_ISA must be one of sse41, .*'avx3'"):
        jitgen.active_isa()
    with pytest.raises(ValueError, match="isa must be one of sse41, .*None"):
        jitgen.use_isa(None)


@pytest.mark.linux
def test_a_level_that_the_cpu_lacks_needs_emulation(pretend):
    pretend(ICE_LAKE)
    with pytest.raises(ValueError, match="needs avx_vnni.*emulate=True"):
        jitgen.use_isa("avx2_vnni")


def test_a_cpu_without_sse41_gets_an_explanation(pretend):
    pretend(CORE_2)
    with pytest.raises(RuntimeError, match="SSE4.1 or later"):
        jitgen.active_isa()


def test_another_architecture_dumps_but_does_not_run(undecided, monkeypatch, capfd):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(cpu, "features", cpu.features.__wrapped__)
    monkeypatch.setattr(cpu, "_stub", None)
    assert jitgen.supported_isas() == []
    with pytest.raises(RuntimeError, match="aarch64"):
        jitgen.conv_bwd_trans(np.ones((1, 1, 1), np.float32), 4)
    assert main(["dump", "gru-lbr-bwd", "--isa", "avx512"]) == 0
    assert "zmm" in capfd.readouterr().out
    assert main(["dump", "gru-lbr-bwd"]) == main(["demo"]) == 2
    assert len(capfd.readouterr().err.splitlines()) == 2


@pytest.mark.linux
def test_use_isa_nests_and_is_local_to_its_thread():
    default = dispatch.target()
    with pytest.raises(KeyError), jitgen.use_isa("SSE41"):
        with jitgen.use_isa("avx512", emulate=True):
            assert jitgen.active_isa() == "avx512"
        assert jitgen.active_isa() == "sse41"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(dispatch.target).result() == default
        raise KeyError
    assert dispatch.target() == default


@pytest.mark.linux
def test_use_isa_is_local_to_its_task():
    async def seen(isa):
        with jitgen.use_isa(isa, emulate=True):
            await asyncio.sleep(0)
            return jitgen.active_isa()

    async def both():
        return await asyncio.gather(seen("avx"), seen("avx512"))

    assert asyncio.run(both()) == ["avx", "avx512"]


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs Debian's qemu-user")
@pytest.mark.parametrize(
    ("model", "level"), [("Nehalem", "sse41"), ("SandyBridge", "avx"), ("Haswell", "avx2")]
)
@pytest.mark.linux
@pytest.mark.usefixtures("undecided")
class TestOlderCpus:
    @staticmethod
    def printed_on(model, *arguments):
        command = ["qemu-x86_64", "-cpu", model, sys.executable, *arguments]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def test_the_level_is_found(self, model, level):
        source = "import jitgen; print(jitgen.active_isa())"
        assert self.printed_on(model, "-c", source).strip() == level

    def test_the_demo_passes(self, model, level):
        if (pinned := os.environ.get("OPENBLAS_CORETYPE", model)) != model:
            pytest.skip(f"OPENBLAS_CORETYPE makes NumPy run {pinned} code, even on a {model}")
        printed = self.printed_on(model, "-m", "jitgen", "demo")
        assert f" on {level}," in printed and "All match" in printed
