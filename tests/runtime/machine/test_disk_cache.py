"""The disk cache: what is found again, what never is, and what a bad folder costs."""

import errno
import gc
import os
import shutil
import stat
import struct
import subprocess
import sys
import textwrap

import pytest

from jitgen import __main__ as command
from jitgen.asm.abi import ABIS, use_abi
from jitgen.deferred import DeferredModule
from jitgen.expr import ops
from jitgen.expr.graph import variable
from jitgen.isa import AVX2, SSE41
from jitgen.kernels.system import cpuid
from jitgen.runtime.machine import cache_folder, disk_cache, fingerprint
from tests.processes import ROOT, run_python

pytestmark = pytest.mark.linux


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where this process's cache is, for one test. It does not exist yet."""
    monkeypatch.setattr(cache_folder, "path", lambda: str(tmp_path / "kernels"))
    monkeypatch.setattr(fingerprint, "is_current", lambda: True)
    monkeypatch.setattr(fingerprint, "imports_are_current", lambda: True)
    monkeypatch.setattr(fingerprint, "digest", lambda: "the source")
    return tmp_path / "kernels"


def is_generated(config="CPUID", isa=SSE41):
    """Fetch a kernel, and check that it is the right one wherever it came from."""
    kernel, is_new = disk_cache.fetch(cpuid.generate, config, isa)
    expected = cpuid.generate(config, isa)
    assert (kernel.program.code, kernel.program.asm) == (
        expected.program.code,
        expected.program.asm,
    )
    assert kernel.arguments.format == expected.arguments.format
    return is_new


def in_a_process(source, cache, **variables):
    return run_python(source, env=os.environ | {"JITGEN_CACHE_DIR": str(cache)} | variables)


def test_a_second_process_generates_nothing_and_can_still_list_and_dump(tmp_path):
    source = """
        import hashlib, sys
        import numpy as np
        import jitgen

        x = np.linspace(-1, 1, 2**20, dtype=np.float32).reshape(-1, 4, 8)
        with jitgen.trace() as kernels:
            results = [
                jitgen.sum(x),
                jitgen.max(x[:9], 1, post_ops=[jitgen.Eltwise("tanh")]),
                jitgen.LSTM(8, 8, rng=0).stream(4)(x[0]),
                jitgen.RNN(8, 8, rng=0).vjp(x[:3])[1](x[:3]).input,
                jitgen.conv_transpose(x[:2], x[:4]),
                jitgen.conv_bwd_trans(x[:2], 4),
            ]
        encoders = any("iced" in name or "peach" in name for name in sys.modules)
        print(jitgen.cache_info().generated > 0, encoders)
        for parts in [r.tobytes() for r in results], [(k.asm + k.gas).encode() for k in kernels]:
            print(hashlib.sha256(b"".join(parts)).hexdigest())
    """
    cold, warm = (
        in_a_process(source, tmp_path / "cache", PYTHONHASHSEED=seed).splitlines() for seed in "12"
    )
    assert (cold[0], warm[0]) == ("True True", "False False")
    assert cold[1:] == warm[1:]

    source = """
        import sys, jitgen, numpy
        sys.stderr = sys.stdout
        with jitgen.trace() as kernels:
            jitgen.conv_bwd_trans(numpy.ones((2, 4, 8), "f4"), 4)
        print(kernels[0].code.hex())
    """
    switches = {"JITGEN_DUMP": str(tmp_path / "dump"), "JITGEN_VERBOSE": "1"}
    log = in_a_process(source, tmp_path / "cache", **switches).splitlines()
    assert log[0].startswith("jitgen: load conv_bwd_trans")
    listing, code = sorted((tmp_path / "dump").iterdir())
    assert code.read_bytes().hex() == log[-1] and " ret\n" in listing.read_text()


def test_the_default_folder_is_private_and_off_writes_nothing(tmp_path):
    source = "import jitgen; jitgen.supported_isas()"
    in_a_process(source, "OFF", XDG_CACHE_HOME=str(tmp_path))
    assert not any(tmp_path.iterdir())
    in_a_process(f"import os; os.umask(0); {source}", "", XDG_CACHE_HOME=str(tmp_path))
    assert stat.S_IMODE((tmp_path / "jitgen").stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("jitgen/*")} == {0o600}


def test_edited_source_finds_nothing_and_a_process_that_it_outdates_stores_nothing(tmp_path):
    copy, cache = tmp_path / "source", tmp_path / "cache"
    for layer in "jitgen", "kernels", "runtime":
        shutil.copytree(ROOT / layer, copy / layer, ignore=shutil.ignore_patterns("_peachpy"))
    edit = f"open({str(copy / 'kernels/system/cpuid.py')!r}, 'a').write('# edited\\n')"

    def entries_after(before_call=""):
        source = f"import jitgen; ask = jitgen.supported_isas; {before_call or 'pass'}; ask()"
        settings = {"JITGEN_CACHE_DIR": str(cache), "PYTHONPATH": str(copy)}
        run_python(source, cwd=copy, env=os.environ | settings)
        return len(list(cache.iterdir()))

    first = entries_after()
    assert first and [entries_after(edit), entries_after()] == [first, 2 * first]


def test_a_second_process_imports_no_generator_and_reads_no_source(tmp_path):
    source = """
        import sys
        import numpy as np
        import jitgen

        opened = []
        sys.addaudithook(lambda event, given: event == "open" and opened.append(str(given[0])))
        x = np.ones((3, 2, 5), np.float32)
        jitgen.sum(x), jitgen.LSTM(5, 7)(x)
        slow = "jitgen.asm.assembler", "jitgen.simd", "fractions", "numpy.random"
        was_read = any(path.endswith("simd/vectors.py") for path in opened)
        print(was_read, sum(name in sys.modules for name in slow))
    """
    first, second = (in_a_process(source, tmp_path / "cache") for _ in range(2))
    assert first.startswith("True") and second == "False 0"


def test_a_deferred_generator_has_the_real_ones_key():
    deferred = DeferredModule(cpuid.__name__).generate
    key = disk_cache._key(cpuid.generate, 1, SSE41)
    assert key and disk_cache._key(deferred, 1, SSE41) == key
    assert disk_cache._key(DeferredModule(__name__).is_generated, 1, SSE41) is None


def test_the_key_covers_config_isa_abi_and_encoder(folder, monkeypatch):
    assert [is_generated(), is_generated(), is_generated("XGETBV")] == [True, False, True]
    assert [is_generated(isa=AVX2), is_generated(isa=AVX2)] == [True, False]
    with use_abi(ABIS["windows"]):
        assert [is_generated(), is_generated()] == [True, False]
    monkeypatch.setattr(disk_cache, "encoder_name", lambda: "another")
    assert is_generated()


def test_configs_that_are_equal_but_not_the_same_have_their_own_keys():
    x, negative_nan = variable("x"), struct.unpack("d", struct.pack("Q", 0xFFF8 << 48))[0]
    configs = 0, 0.0, -0.0, False, "0", (0,), float("nan"), negative_nan, x + 0.0, x + -0.0
    keys = {disk_cache._key(cpuid.generate, config, SSE41) for config in configs}
    assert len(keys - {None}) == len(configs)


def test_what_a_user_wrote_has_no_key():
    def body(v, x):
        return [x]

    (opaque,) = ops.opaque(body, [variable("x")], 1)
    for config in body, (1, (body,)), is_generated, object(), opaque + 1:
        assert disk_cache._key(cpuid.generate, config, SSE41) is None
    assert disk_cache._key(is_generated, 1, SSE41) is None


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_collector_pauses_while_a_kernel_is_generated_even_if_that_fails(switch, request):
    def generate(config, isa):
        raise ValueError(f"collecting: {gc.isenabled()}")

    request.addfinalizer(gc.enable)
    switch()
    with pytest.raises(ValueError, match="collecting: False"):
        disk_cache.fetch(generate, None, SSE41)
    assert gc.isenabled() == (switch is gc.enable)


def test_a_damaged_entry_is_replaced(folder):
    is_generated("XGETBV")
    (other,) = folder.iterdir()
    is_generated()
    (entry,) = set(folder.iterdir()) - {other}
    good = entry.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, 9, len(good) - 1)]
    for content in b"", good[:5], good[:-1], good + b"\0", other.read_bytes(), *flipped:
        entry.write_bytes(content)
        assert is_generated() and entry.read_bytes() == good


@pytest.mark.parametrize("kind", ["link", "pipe", "folder", "writable by others"])
def test_only_a_private_regular_file_is_an_entry(folder, tmp_path, kind):
    is_generated()
    (entry,) = folder.iterdir()
    moved = entry.rename(tmp_path / "moved")
    if kind == "link":
        entry.symlink_to(moved)
    elif kind == "pipe":
        os.mkfifo(entry, 0o600)
    elif kind == "folder":
        entry.mkdir()
    else:
        moved.rename(entry).chmod(0o606)
    assert is_generated()
    assert list(folder.iterdir()) == [entry]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777, None])
def test_a_folder_that_others_can_write_or_own_is_not_used(folder, monkeypatch, mode):
    is_generated()
    if mode:
        folder.chmod(mode)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert is_generated() and is_generated("XGETBV")
    assert len(list(folder.iterdir())) == 1
    assert ("other users can write" if mode else "another user") in cache_folder.summary()


@pytest.mark.parametrize("failing", ["makedirs", "replace", "listdir", "utime"])
def test_a_full_or_read_only_disk_costs_only_time(folder, monkeypatch, failing):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    is_generated()
    with monkeypatch.context() as patched:
        patched.setattr(os, failing, refuse)
        assert not is_generated() and is_generated("XGETBV")
    assert all(file.suffix == ".kernel" for file in folder.iterdir())


def test_a_file_in_the_folders_place_costs_only_time(folder):
    folder.write_text("mine")
    assert is_generated() and is_generated() and folder.read_text() == "mine"
    assert "not used: Not a directory" in cache_folder.summary()


@pytest.mark.parametrize(("bound", "limit"), [("MAX_ENTRIES", 64), ("MAX_BYTES", 64 * 108)])
def test_the_least_recently_used_entries_go(folder, monkeypatch, bound, limit):
    monkeypatch.setattr(cache_folder, bound, limit)
    cache_folder.write(b"used", bytes(100))
    (folder / "notes.txt").write_text("not an entry")
    for index in range(300):
        for file in folder.glob("*.kernel") if index % 2 else ():  # file times are coarse
            os.utime(file, (file.stat().st_mtime - 1,) * 2)
        assert cache_folder.read(b"used") == bytes(100)
        cache_folder.write(b"%d" % index, bytes(100))
    assert 48 <= len(list(folder.glob("*.kernel"))) <= 64
    assert (folder / "notes.txt").exists()


def test_processes_write_read_evict_and_clear_at_once(tmp_path):
    source = """
        import random, sys
        from jitgen.runtime.machine import cache_folder

        cache_folder.MAX_ENTRIES, hits, draw = 16, 0, random.Random(sys.argv[1])
        print(flush=True), input()
        for turn in range(1000):
            key = b"%d" % draw.randrange(24)
            found = cache_folder.read(key)
            assert found in (None, key * 5000)
            hits += found is not None
            cache_folder.write(key, key * 5000) if turn % 100 else cache_folder.clear()
        print(hits > 0)
    """
    environment = os.environ | {"JITGEN_CACHE_DIR": str(tmp_path / "cache")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    line = [sys.executable, "-c", textwrap.dedent(source)]
    processes = [subprocess.Popen([*line, seed], env=environment, **pipes) for seed in "123"]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate(timeout=100)[0] for process in processes] == ["True\n"] * 3
    assert all(file.suffix == ".kernel" for file in (tmp_path / "cache").iterdir())


def test_info_shows_the_cache_and_clear_empties_it(folder, monkeypatch, capsys):
    def run(*words):
        assert command.main(words) == 0
        return capsys.readouterr().out.splitlines()[-1]

    monkeypatch.setattr("cpuinfo.get_cpu_info", dict)
    assert run("cache", "clear") == f"Removed 0 entries from {folder}"
    is_generated(), is_generated("XGETBV")
    (folder / "notes.txt").write_text("not an entry")
    assert run("info") == f"disk cache: {folder} (2 entries, 0.0 of 64 MB)"
    assert run("cache", "clear") == f"Removed 2 entries from {folder}"
    assert [file.name for file in folder.iterdir()] == ["notes.txt"] and is_generated()
    monkeypatch.setattr(cache_folder, "path", lambda: None)
    assert run("info") == "disk cache: off" and "is off" in run("cache", "clear")
