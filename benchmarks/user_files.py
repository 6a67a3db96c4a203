"""A user's function and its arguments, as `jitgen bench` and `jitgen dump` are given them."""

import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ARGUMENTS_HELP = "each a number, an .npy file, or random data such as 100x30 or float64:100x30"


def is_reference(text: str) -> bool:
    return re.fullmatch(r".+\.py:\w+", text) is not None


def load(reference: str) -> Any:
    """What `FILE.py:NAME` names. The file runs as a module, which may import those beside it."""
    path, _, name = reference.rpartition(":")
    sys.path.insert(0, str(Path(path).absolute().parent))
    found = runpy.run_path(path, run_name=Path(path).stem + "_file")
    if not callable(found.get(name)):
        raise ValueError(f"{path} has no function named {name!r}")
    return found[name]


def shape_of(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(x\d+)*", text):
        raise ValueError(f"a shape is sizes joined by x, such as 100x30; got {text!r}")
    return tuple(map(int, text.split("x")))


def arguments_of(texts: Sequence[str]) -> list[Any]:
    """Floats are uniform in [0.05, 0.95], where most formulas are defined; integers in [0, 100)."""
    import numpy as np

    rng = np.random.default_rng(0)

    def argument(text: str) -> Any:
        if text.endswith(".npy"):
            return np.load(text)
        name, has_dtype, sizes = text.rpartition(":")
        if not has_dtype and "x" not in sizes:
            return int(text) if re.fullmatch(r"-?\d+", text) else float(text)
        if name == "bfloat16":
            import ml_dtypes  # noqa: F401  (it gives NumPy the name)
        dtype, shape = np.dtype(name or "float32"), shape_of(sizes)
        if dtype.kind in "iub":
            return rng.integers(0, 2 if dtype.kind == "b" else 100, shape).astype(dtype)
        return rng.uniform(0.05, 0.95, shape).astype(dtype)

    arguments = []
    for text in texts:
        try:
            arguments.append(argument(text))
        except (TypeError, ValueError):
            raise ValueError(f"--args are {ARGUMENTS_HELP}; got {text!r}") from None
    return arguments
