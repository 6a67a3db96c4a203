"""The code in the README and the manual runs as printed."""

import os
import pydoc
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jitgen
from jitgen import __main__ as command
from tests.processes import ROOT
from tools.speed import figures

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
}


def code_lines(page, *languages):
    """The page's lines, with all but its code in these languages blank."""
    language, indent = None, 0
    for line in page.read_text().splitlines():
        if fence := re.fullmatch(r"(\s*)```(\w*)\s*", line):
            language, indent = fence[2] if language is None else None, len(fence[1])
        yield line[indent:] if language in languages and not fence else ""


def commands(page):
    script = "\n".join(code_lines(page, "sh", "bash", "shell")).replace("\\\n", "")
    return re.findall(r"^(?:JITGEN_\w+=\S+ )*jitgen .*", script, re.MULTILINE)


def save_named_files(page, folder):
    for name, source in re.findall(
        r"as `(\w+\.py)`:\n\n```python\n(.*?)```", page.read_text(), re.S
    ):
        (folder / name).write_text(source)


def succeed(line, folder):
    result = subprocess.run(
        line, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, timeout=300
    )
    assert result.returncode == 0, f"{line}\n{result.stderr.decode(errors='replace')}"
    return result.stdout.decode(errors="replace")


def pages_with(find):
    pages = [page for page in PAGES if any(find(page))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with(lambda page: code_lines(page, "python", "py"))
def test_python_blocks(page, tmp_path):
    """A page is one script, whose line numbers are the page's."""
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text("\n".join(code_lines(page, "python", "py")))
    succeed([sys.executable, script], tmp_path)


@pages_with(commands)
def test_commands(page, tmp_path):
    """Benchmarks take minutes, so only their arguments are checked."""
    for line in commands(page):
        if "formula.py" in line:  # the next test runs these
            continue
        words = shlex.split(line, comments=True)
        if (arguments := words[words.index("jitgen") + 1 :])[0] == "bench":
            command._parser().parse_args(arguments)
            continue
        for name in filter(lambda word: word.endswith((".npy", ".npz")), arguments):
            (np.save if name.endswith("y") else np.savez)(tmp_path / name, np.eye(50))
        succeed(["bash", "-o", "pipefail", "-c", line], tmp_path)


@pytest.mark.skipif(not shutil.which("llvm-mca"), reason="needs LLVM")
def test_a_newcomer_can_time_a_formula_and_read_its_loops(tmp_path):
    save_named_files(page := ROOT / "docs/inspection.md", tmp_path)
    lines = [line for line in commands(page) if "formula.py" in line]
    table, _, analysis = (
        succeed(["bash", "-o", "pipefail", "-c", each], tmp_path) for each in lines
    )
    assert all(word in table for word in ("NumPy", "2000x400", *jitgen.supported_isas()))
    assert "Block RThroughput" in analysis and "vaddps" in analysis
    html = (tmp_path / "decibels.html").read_text(encoding="utf-8")
    assert html.count("<section>") == 3 and html.count("np.log10(power + 1e-10)") >= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_the_figures_are_the_saved_runs(page):
    text = page.read_text(encoding="utf-8")
    emptied = re.sub(r"(?m)^\|.*\n(?=(\|.*\n)*<!-- end -->)", "", text)
    assert emptied != text == figures.filled(emptied)


@pytest.mark.parametrize("name", jitgen.__all__)
def test_a_public_name_is_listed_and_has_readable_help(name):
    assert re.search(rf"`{name}\b", (ROOT / "docs/api.md").read_text())
    assert getattr(jitgen, name).__doc__
    assert "numpy._typing" not in pydoc.render_doc(getattr(jitgen, name))
