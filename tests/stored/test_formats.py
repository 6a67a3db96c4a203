"""What the release stored still loads, and gives the outputs that it gave."""

import pickle
import pickletools

import numpy as np
import pytest

from tests.stored.samples import SAMPLES, outputs_of, unpickle


def assert_same_outputs(name, outputs, expected):
    """Kernels may change their last bits, which can move a rounding to 8 bits by one step."""
    tolerance = 2**-7 if name.endswith(("int8", "bfloat16")) else 1e-5
    for got, wanted in zip(outputs, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "Uiu":
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), tolerance, tolerance)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning", "ignore:PyTorch runs")
@pytest.mark.parametrize("name", SAMPLES)
def test_what_the_release_stored_loads(stored, name):
    sample = SAMPLES[name]
    outputs = outputs_of(sample, sample.load(stored / (name + sample.suffix)))
    assert_same_outputs(name, outputs, unpickle(stored / f"{name}.outputs"))


@pytest.mark.parametrize("name", [n for n in SAMPLES if n.startswith(("layer", "stream", "conv"))])
def test_it_pickles_again_without_private_names(stored, name):
    data = pickle.dumps(unpickle(stored / f"{name}.pickle"))
    words = [word for _, word, _ in pickletools.genops(data) if isinstance(word, str)]
    private = [word for word in words if word.startswith(("jitgen.", "_"))]
    assert set(private) <= {"_reconstruct", "_frombuffer"}  # NumPy's
    outputs = outputs_of(SAMPLES[name], pickle.loads(data))
    assert_same_outputs(name, outputs, unpickle(stored / f"{name}.outputs"))


def test_a_stream_from_a_later_version_is_refused():
    step = SAMPLES["stream_lstm"].make()
    with pytest.raises(ValueError, match="pickle version 2; upgrade jitgen"):
        step.__setstate__(step.__getstate__() | {"version": 2})
