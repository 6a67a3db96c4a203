"""Each layer imports only those below it."""

import ast

import pytest

import jitgen
from tests.processes import ROOT, run_python

# What each folder may import from jitgen, besides itself. "public" is `jitgen.__all__`.
ALLOWED = {
    "jitgen": set(),
    "kernels": {"jitgen"},
    "runtime/machine": {"jitgen", "kernels"},
    "runtime/ops": {"jitgen", "kernels", "runtime/machine"},
    "interop": {"public", "runtime/ops"},
    "benchmarks": {"public", "interop"},
}
FRONT_DOOR = {ROOT / f"jitgen/{name}.py" for name in ("__init__", "__main__", "_dump_command")}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(name):
    inside = name.removeprefix("jitgen").removeprefix(".")
    if not inside or inside in jitgen.__all__:
        return "public"
    path = inside.replace(".", "/") + "/"
    return next((layer for layer in ALLOWED if path.startswith(f"{layer}/")), "jitgen")


def imports_of(layer):
    paths = {path for path in (ROOT / layer).rglob("*.py") if "_peachpy" not in path.parts}
    assert paths
    for path in sorted(paths - FRONT_DOOR):
        yield from ((str(path.relative_to(ROOT)), name) for name in imported_names(path))


@pytest.mark.parametrize("layer", ALLOWED)
def test_imports_point_downward(layer):
    ours = [(path, name) for path, name in imports_of(layer) if name.split(".")[0] == "jitgen"]
    assert [pair for pair in ours if layer_of(pair[1]) not in {layer, *ALLOWED[layer]}] == []


@pytest.mark.parametrize("layer", ["jitgen", "kernels"])
def test_generators_know_no_arrays_and_run_nothing(layer):
    banned = {"numpy", "ml_dtypes", "cffi", "_cffi_backend", "ctypes", "cpuinfo"}
    assert [pair for pair in imports_of(layer) if pair[1].split(".")[0] in banned] == []


def test_float32_calls_do_not_wait_for_ml_dtypes():
    source = """
        import sys
        import numpy as np
        import jitgen

        x = np.ones((3, 3, 3), np.float32)
        jitgen.sum(x), jitgen.conv_transpose(x, x), jitgen.GRU(3, 3)(x)
        print("ml_dtypes" in sys.modules, jitgen.sum(x, out_dtype="bfloat16").dtype)
    """
    assert run_python(source) == "False bfloat16"


def test_a_layers_first_call_does_not_wait_for_the_reductions():
    source = """
        import sys
        import jitgen

        jitgen.RNN(1, 1)([[0.0]])
        print([name for name in sys.modules if ".reduce" in name])
    """
    assert run_python(source) == "[]"


def test_importing_is_lazy_and_no_public_name_needs_an_extra():
    source = """
        import sys
        import jitgen

        print(*[name for name in sys.modules if name.startswith(("jitgen", "numpy"))])
        from jitgen import *

        extras = {"torch", "onnx", "onnxruntime", "dask", "bochscpu", "matplotlib", "rich"}
        print(*extras & sys.modules.keys())
    """
    assert run_python(source) == "jitgen"
