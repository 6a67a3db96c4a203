"""The environment variables that give a library its thread count and hold it to an ISA level."""

import os

import numpy as np

from jitgen.benchmarks.libraries import LIBRARIES, find_onednn

# For each of jitgen's levels, the nearest that oneDNN, PyTorch's own kernels and MKL know.
_CAP_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
_CAPPED = "numpy", "torch", "onednn"
_CAPS = {
    "sse41": ("SSE41", "default", "SSE4_2"),
    "avx": ("AVX", "default", "AVX"),
    "avx2": ("AVX2", "avx2", "AVX2"),
    "avx2_vnni": ("AVX2_VNNI", "avx2", "AVX2_E1"),
    "avx512": ("AVX512_CORE", "avx512", "AVX512"),
    "avx512_vnni": ("AVX512_CORE_VNNI", "avx512", "AVX512_E1"),
    "avx512_bf16": ("AVX512_CORE_BF16", "avx512", "AVX512_E3"),
}


def environment_for(library: str, threads: int, cap: str | None) -> dict[str, str]:
    counts = ("JITGEN_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
    environment = dict.fromkeys(counts, str(threads))
    # No case uses NumPy's BLAS, whose workers would only spin.
    environment["OPENBLAS_NUM_THREADS"] = "1"
    if library == "jax":
        environment["NPROC"] = str(threads)  # XLA sizes its thread pools by it
    if library in ("torch", "onednn", "numba") and threads > 1:
        # A core for each OpenMP thread, as both tuning guides advise.
        environment["OMP_PROC_BIND"] = os.environ.get("OMP_PROC_BIND", "close")
        environment["OMP_PLACES"] = os.environ.get("OMP_PLACES", "cores")
    if library == "onednn" and (path := find_onednn()):
        # Its C++ runtime must win over the older one that NumPy would load first.
        folders = [str(path.parent), os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    if cap is not None:
        environment.update(zip(_CAP_VARIABLES, _CAPS[cap], strict=True))
        environment["NPY_DISABLE_CPU_FEATURES"] = " ".join(_numpy_features_above(cap))
        if cap.startswith("avx2"):
            environment["FBGEMM_ENABLE_INSTRUCTIONS"] = "AVX2"
    return environment


def cap_notes(peers: list[str], cap: str) -> list[str]:
    """Say which peers the cap holds, and which it does not."""
    notes = []
    if capped := [LIBRARIES[name].title for name in peers if name in _CAPPED]:
        notes.append(f"Capped to {cap}: {', '.join(capped)}.")
    if "torch" in peers:
        notes.append("PyTorch's matrix products use MKL, which heeds the cap only on Intel CPUs.")
    if "onnxruntime" in peers:
        notes.append("Not capped: ONNX Runtime, which has no such setting.")
    if others := [LIBRARIES[name].title for name in peers if name not in (*_CAPPED, "onnxruntime")]:
        notes.append(f"Not capped: {', '.join(others)}.")
    return notes


def _numpy_features_above(cap: str) -> list[str]:
    above: tuple[str, ...] = ("AVX512_SPR",)
    if not cap.startswith("avx512"):
        above += ("AVX512", "X86_V4")
    if cap in ("sse41", "avx"):
        above += ("AVX2", "FMA3", "F16C", "X86_V3")
    if cap == "sse41":
        above += ("AVX",)
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return [feature for feature in found if feature.startswith(above)]
