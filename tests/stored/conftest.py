"""The last release, run from this repository's history."""

import os
import subprocess

import pytest

from tests.processes import ROOT, run_python

RELEASE = "f7f9a883971f6ba1870e736d6af3b3eefb7abb0a"

_WRITER = """
    import sys
    from pathlib import Path

    # An editable install would lend this checkout's PeachPy. Without it, iced-x86 encodes.
    sys.meta_path = [each for each in sys.meta_path if "__editable__" not in each.__module__]
    from tests.stored import public_api, samples

    release = Path.cwd()
    samples.write(release / "stored")
    public_api.write(release / "stored" / "api.json")
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "jitgen":
            assert Path(module.__file__).is_relative_to(release), module
"""


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A folder of what the release stored, with the outputs that it gave."""
    release = tmp_path_factory.mktemp("release")
    command = ["git", "archive", RELEASE, "jitgen", "kernels", "runtime", "interop"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    path = f"{release}{os.pathsep}{ROOT}"  # so that only `tests` is found in this checkout
    run_python(_WRITER, cwd=release, env=os.environ | {"PYTHONPATH": path})
    return release / "stored"
