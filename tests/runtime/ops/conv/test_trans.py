"""The trans kernel, against NumPy's padding."""

import ml_dtypes
import numpy as np
import pytest

import jitgen
from jitgen.isa import isa_named

DTYPES = [np.float32, np.int32, ml_dtypes.bfloat16, np.float16, np.int8, np.uint8]


def staged_by_numpy(image, block, pads, columns=None):
    padded = np.pad(image, (*pads, (0, -image.shape[2] % block)))
    padded = padded[:, slice(*columns or (None,))]
    return padded.reshape(*padded.shape[:2], padded.shape[2] // block, block).transpose(2, 0, 1, 3)


def random_bits(rng, shape, dtype):
    return rng.integers(1, 256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), "u1").view(
        dtype
    )


def assert_stages(image, block, pads=((0, 0), (0, 0)), columns=None):
    staged = jitgen.conv_bwd_trans(image, block, pads, columns)
    expected = staged_by_numpy(image, block, pads, columns)
    assert (staged.shape, staged.dtype) == (expected.shape, expected.dtype)
    assert staged.tobytes() == expected.tobytes()


def test_every_dtype_with_both_tails(isa, guard):
    rng = np.random.default_rng(0)
    for dtype in DTYPES:
        for channels, block in (37, 24), (3, 70), (300, 130), (11, 1):
            assert_stages(guard(random_bits(rng, (2, 6, channels), dtype)), block, ((1, 2), (2, 1)))


def test_every_tail_length(isa, guard, fuzz):
    rng = np.random.default_rng(1)
    for dtype in DTYPES if fuzz else [np.float32]:
        for channels in range(1, 71) if fuzz else range(1, 1 + isa_named(isa).vector_bytes // 4):
            for block in (16, channels, 71 - channels) if fuzz else (16,):
                image = guard(random_bits(rng, (2, 5, channels), dtype))
                assert_stages(image, block, ((0, 1), (1, 0)))


def test_every_window_runs_one_kernel(isa, guard):
    image = guard(random_bits(np.random.default_rng(2), (3, 5, 11), np.float32))
    assert_stages(image, 8)
    generated = jitgen.cache_info().generated
    for start in range(11):
        for stop in range(start, 11):
            assert_stages(image, 8, ((1, 1), (3, 2)), (start, stop))
    assert jitgen.cache_info().generated == generated


@pytest.mark.parametrize("shape", [(0, 4, 3), (4, 0, 3), (4, 4, 0)])
def test_empty_images_stage_as_padding(shape):
    assert_stages(np.ones(shape, np.float32), 2, ((1, 1), (1, 1)))


def test_any_strides_and_dtypes():
    image = np.arange(6 * 7 * 10).reshape(6, 7, 10)
    for view in image, image[::-2], image[:, 2:5], image[:, ::2, ::3], image.T, image * 0.5:
        assert_stages(view, 4, ((1, 0), (0, 1)))
    assert_stages(np.broadcast_to(image[0], image.shape), 4)


def test_rows_are_shared_between_threads(monkeypatch):
    monkeypatch.setattr("jitgen.runtime.machine.threads._requested", 3)
    image = random_bits(np.random.default_rng(3), (50, 120, 70), np.float32)
    assert_stages(image, 16, ((40, 45), (1, 2)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"d_out": np.ones((2, 2))}, ValueError, "d_out must have shape"),
        ({"d_out": np.ones((2, 2, 2), complex)}, TypeError, "d_out must hold real"),
        ({"block": 0}, ValueError, "block must be from 1"),
        ({"block": 2.0}, TypeError, "block must be an integer"),
        ({"pads": 1}, ValueError, "pads must be"),
        ({"pads": ((0, 0), (-1, 0))}, ValueError, r"pads\[1\] must be from 0"),
        ({"columns": (0, 3)}, ValueError, "columns must be from 0 to 2"),
        ({"columns": (2, 1)}, ValueError, "start <= stop"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with jitgen.trace() as kernels, pytest.raises(error, match=message):
        jitgen.conv_bwd_trans(**{"d_out": np.ones((2, 2, 2)), "block": 4, **changes})
    assert not kernels
