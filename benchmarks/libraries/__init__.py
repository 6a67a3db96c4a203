"""The libraries that are timed. Each has an adapter module, which only its own worker imports."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from jitgen.benchmarks.cases import Arrays, Case


@dataclass(frozen=True)
class Job:
    """One way for a library to run a case, with all that can be done in advance done."""

    variant: str
    # What is timed.
    call: Callable[[], Any]
    # Turns what `call` returned into the oracle's names and layouts.
    read: Callable[[Any], Arrays] = lambda y: {"y": y}


class Adapter(Protocol):
    def version(self) -> str: ...

    def jobs(self, case: Case, data: Arrays, threads: int) -> Iterator[Job]:
        """Every ordinary way to run the case; none if the library lacks the operator."""


@dataclass(frozen=True)
class Library:
    title: str
    install: str
    installed: Callable[[], bool]
    # Whether its users call it from C, and so pay for no Python call.
    native: bool = False

    @property
    def how_to_install(self) -> str:
        return f"{self.title} is not installed: {self.install}"


def find_onednn() -> Path | None:
    """oneDNN 3's shared library, under `JITGEN_ONEDNN` or else a conda or Python prefix."""
    names = ("libdnnl.so.3", "libdnnl.3.dylib", "dnnl.dll")
    chosen = os.environ.get("JITGEN_ONEDNN")
    if chosen and Path(chosen).is_file():
        return Path(chosen).resolve()
    prefixes = [chosen] if chosen else [os.environ.get("CONDA_PREFIX"), sys.prefix]
    for prefix in filter(None, prefixes):
        for folder in ("lib", "lib64", "Library/bin", "."):
            for name in names:
                if (path := Path(prefix, folder, name)).is_file():
                    return path.resolve()
    if chosen:
        raise ValueError(
            f"JITGEN_ONEDNN must be oneDNN 3's shared library or the prefix that holds it; "
            f"got {chosen!r}"
        )
    return None


def _importable(*modules: str) -> Callable[[], bool]:
    return lambda: all(importlib.util.find_spec(module) for module in modules)


LIBRARIES = {
    "jitgen": Library("jitgen", "pip install jitgen", _importable("jitgen")),
    "numpy": Library("NumPy", "pip install numpy", _importable("numpy")),
    "torch": Library("PyTorch", "pip install torch", _importable("torch")),
    "jax": Library("JAX", "pip install jax", _importable("jax")),
    "numba": Library("Numba", "pip install numba", _importable("numba")),
    "numexpr": Library("numexpr", "pip install numexpr", _importable("numexpr")),
    "bottleneck": Library("Bottleneck", "pip install bottleneck", _importable("bottleneck")),
    "onnxruntime": Library(
        "ONNX Runtime", "pip install onnx onnxruntime", _importable("onnx", "onnxruntime")
    ),
    "onednn": Library(
        "oneDNN",
        "micromamba create -y -p ~/onednn -c conda-forge onednn && export JITGEN_ONEDNN=~/onednn",
        lambda: find_onednn() is not None,
        native=True,
    ),
}


def load_adapter(library: str) -> Adapter:
    return cast(Adapter, importlib.import_module(f"{__name__}.with_{library}"))
