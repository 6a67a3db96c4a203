"""PyTorch's `ModuleInfo` samples, after `accelerate`."""

import json

from tests.processes import run_python


def test_pytorchs_own_samples(fuzz):
    """In float32 and float64, on the meta device, and to the second derivative."""
    source = f"from tests.interop.torch.module_samples import main; main({None if fuzz else 4})"
    output = run_python(source, timeout=600)
    counts = json.loads(output.splitlines()[-1])
    assert len(counts) == 12
    assert min(counts.values()) >= 2
