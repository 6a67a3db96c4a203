"""Run code in a fresh interpreter, for tests that could crash, hang or limit their process."""

import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run_python(source, **options):
    """Run `source`, insist that it exits cleanly, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    options = {"cwd": ROOT, "timeout": 120} | options
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stderr}"
    return result.stdout.strip()
