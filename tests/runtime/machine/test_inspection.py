"""`JITGEN_VERBOSE`, `JITGEN_DUMP` and `JITGEN_PERF_MAP`."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import jitgen
from jitgen.runtime.machine import inspection, tracing
from tests.processes import run_python


@pytest.fixture
def switch_on(monkeypatch, empty_cache):
    def switch_on(**variables):
        for name in "VERBOSE", "DUMP", "PERF_MAP":
            monkeypatch.setenv(f"JITGEN_{name}", str(variables.get(name, "")))
        inspection.switches.cache_clear()

    monkeypatch.setattr(tracing, "observers", [])
    yield switch_on
    inspection.switches.cache_clear()


@jitgen.elementwise
def double(v, x):
    return x + x


def test_nothing_watches_by_default(switch_on, capfd):
    switch_on(VERBOSE=0)
    double(np.ones(3))
    assert not tracing.observers and capfd.readouterr() == ("", "")


def test_verbose_logs_each_generation_and_call(switch_on, capfd):
    switch_on(VERBOSE=1)
    with jitgen.use_isa("sse41"):
        for length in 3, 10**6:
            double(np.ones(length, np.float32))
    output, log = capfd.readouterr()
    generation = r"jitgen: generate double sse41 [\d.]+ ms \d+ bytes .*stored=f32.*\n"
    assert not output and re.fullmatch(
        generation + r"jitgen: call double sse41 [\d.]+ us float32\[\d+]\n" * 2, log
    )


def test_dump_writes_each_kernels_listing_and_code(switch_on, tmp_path):
    switch_on(DUMP=tmp_path / "new/folder")
    with jitgen.trace() as kernels:
        for dtype in np.float32, np.uint8:
            double(np.ones(3, dtype))
    listings = sorted(tmp_path.glob(f"new/folder/*-double-{jitgen.active_isa()}.asm"))
    for kernel, listing in zip(kernels, listings, strict=True):
        assert listing.read_text().endswith(kernel.asm)
        assert listing.with_suffix(".bin").read_bytes() == kernel.code


@pytest.mark.linux
def test_the_perf_map_names_code_in_a_process_and_its_children():
    source = """
        import os
        from jitgen.kernels.system import limits
        from jitgen.runtime.machine import cache

        function = cache.load(limits.generate_fma, None)
        if not (child := os.fork()):
            os._exit(0)
        os.wait()
        print(os.getpid(), child, f"{function.address:x} {len(function.program.code):x}")
    """
    variables = {"JITGEN_PERF_MAP": "1", "JITGEN_MAX_ISA": "sse41"}
    *processes, place = run_python(source, env=os.environ | variables).split(maxsplit=2)
    for process in processes:
        lines = (path := Path(f"/tmp/perf-{process}.map")).read_text().splitlines()
        path.unlink()
        assert lines[-1] == f"{place} jitgen:fma_peak:sse41"
