"""Each way of installing jitgen gives a working copy outside the checkout, with no compiler."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.processes import ROOT
from tests.test_docs import code_lines

NOT_SOURCE = shutil.ignore_patterns(
    ".git", ".venv*", ".*_cache", "__pycache__", "*.egg-info", "build", "dist", "_peachpy"
)
NO_PEACHPY = {"JITGEN_PEACHPY": "/no/such/package.deb"}
SMOKE_TEST = """
import sys, numpy as np, jitgen
assert jitgen.sum(np.ones(5, "f4")) == 5
for name, module in list(sys.modules.items()):
    assert not name.startswith("jitgen") or module.__file__.startswith(sys.prefix), module
"""

needs_peachpy = pytest.mark.skipif(
    not (shutil.which("apt-get") or os.environ.get("JITGEN_PEACHPY")),
    reason="PeachPy comes from apt-get or JITGEN_PEACHPY",
)


def run(*command, cwd, **variables):
    environment = os.environ | {"CC": "false", "CXX": "false", "PYTHONPATH": ""} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    return output


def copy_of_source(folder):
    return shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)


def install_and_ask_for_encoder(folder, *pip_arguments, **variables):
    """Install into a new environment, which borrows only its dependencies from this one."""
    prefix = folder / "environment"
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = prefix / "bin" / "python"
    install = ("install", "--no-deps", "--ignore-installed", "--no-compile", "--no-cache-dir")
    run(python, "-m", "pip", *install, *pip_arguments, cwd=prefix, **variables)

    examples = "\n".join(code_lines(ROOT / "README.md", "python"))
    run(python, "-c", examples + SMOKE_TEST, cwd=prefix)
    info = run(prefix / "bin" / "jitgen", "info", cwd=prefix)
    (line,) = (line for line in info.splitlines() if line.startswith("encoder:"))
    return line.split()[1]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    source = copy_of_source(tmp_path_factory.mktemp("built"))
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--wheel", cwd=source)
    return source / "dist"


@needs_peachpy
def test_wheel(dist, tmp_path):
    (wheel,) = dist.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"jitgen"}
    assert names >= {
        "jitgen/py.typed",
        "jitgen/_peachpy/LICENSE",
        f"jitgen/_peachpy/x86_64/__pycache__/avx.{sys.implementation.cache_tag}.pyc",
    }
    for layer in ("kernels", "runtime", "interop", "benchmarks"):
        assert names >= {f"jitgen/{m.relative_to(ROOT)}" for m in (ROOT / layer).rglob("*.py")}
    assert install_and_ask_for_encoder(tmp_path, wheel) == "peachpy"


@needs_peachpy
def test_sdist_carries_peachpy(dist, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    encoder = install_and_ask_for_encoder(tmp_path, "--no-build-isolation", sdist, **NO_PEACHPY)
    assert encoder == "peachpy"


@needs_peachpy
def test_git_url(tmp_path):
    source = copy_of_source(tmp_path)
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *command, cwd=source)
    assert install_and_ask_for_encoder(tmp_path, f"git+{source.as_uri()}") == "peachpy"


def test_without_peachpy_the_build_warns_and_iced_encodes(tmp_path):
    source = copy_of_source(tmp_path)
    log = run(sys.executable, "-m", "build", "--no-isolation", "--wheel", cwd=source, **NO_PEACHPY)
    assert "warning: building jitgen without PeachPy" in log
    (wheel,) = source.glob("dist/*.whl")
    assert install_and_ask_for_encoder(tmp_path, wheel).startswith("iced")


@pytest.mark.parametrize(
    ("given", "reason"),
    [("", "its files hash to"), ("peachpy/__init__.py", "is not a Debian package")],
)
def test_other_code_is_not_bundled(given, reason, tmp_path, monkeypatch, capsys):
    (tmp_path / "peachpy").mkdir()
    (tmp_path / "peachpy" / "__init__.py").write_text("altered = True\n")
    monkeypatch.setenv("JITGEN_PEACHPY", str(tmp_path / given))
    runpy.run_path(str(ROOT / "bundle_peachpy.py"))["bundle"](tmp_path / "bundled")
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "bundled").exists()
