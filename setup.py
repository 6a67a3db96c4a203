"""Install the top-level folders as subpackages of `jitgen`, with a private copy of PeachPy."""

import runpy
import sys
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent
LAYERS = ("kernels", "runtime", "interop", "benchmarks")
FOLDERS = {"jitgen": "jitgen"} | {f"jitgen.{layer}": layer for layer in LAYERS}
# For installers that compile nothing: PeachPy would take two seconds to import.
BYTECODE = f"__pycache__/*.{sys.implementation.cache_tag}.pyc"


def packages() -> list[str]:
    found = {
        ".".join((package, *module.parent.relative_to(ROOT / folder).parts))
        for package, folder in FOLDERS.items()
        for module in (ROOT / folder).rglob("*.py")
    }
    return sorted(found)


# Build front ends do not put this folder on the import path.
runpy.run_path(str(ROOT / "bundle_peachpy.py"))["bundle"](ROOT / "jitgen" / "_peachpy")
setup(
    packages=packages(),
    package_dir=FOLDERS,
    package_data={"": ["py.typed", "LICENSE"]}
    | {name: [BYTECODE] for name in packages() if name.startswith("jitgen._peachpy")},
)
