"""Random convolutions, and what PyTorch makes of them in float64."""

import numpy as np
import torch

# (groups, inputs of a group, outputs of a group) for each path, with whole and partial vectors.
CHANNELS = {
    "channels": [(1, 5, 16), (1, 19, 70), (2, 3, 29), (1, 8, 128), (3, 2, 3), (6, 4, 8)],
    "depthwise": [(37, 1, 1), (4, 1, 1), (150, 1, 1), (64, 1, 1)],
    "planar": [(1, 21, 3), (1, 1, 1), (2, 9, 2), (3, 1, 2), (1, 40, 5), (1, 6, 4)],
    "spread": [(1, 21, 3), (2, 8, 1), (1, 3, 7), (3, 16, 4)],
}


def as_float64(array):
    return None if array is None else torch.from_numpy(np.array(array, np.float64))


def transposed(x, weight, bias=None, *, stride=1, padding=None, output_padding=0, **options):
    """Channels-first. `padding` has a pair for each axis, and is cut off afterwards."""
    rank = np.ndim(weight) - 2
    function = getattr(torch.nn.functional, f"conv_transpose{rank}d")
    y = function(*map(as_float64, (x, weight, bias)), stride, 0, output_padding, **options).numpy()
    kept = [slice(before, -after or None) for before, after in padding or [(0, 0)] * rank]
    return y[(..., *kept)]


def forward(x, weight, bias=None, *, padding=None, padding_mode="zeros", **options):
    """Channels-first. `padding` has a pair for each axis, and is added by NumPy."""
    rank = np.ndim(weight) - 2
    x = padded(x, padding or [(0, 0)] * rank, padding_mode)
    function = getattr(torch.nn.functional, f"conv{rank}d")
    return function(*map(as_float64, (x, weight, bias)), **options).numpy()


def padded(x, padding, padding_mode):
    modes = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    return np.pad(np.asarray(x, np.float64), [(0, 0), (0, 0), *padding], modes[padding_mode])


def random_forward_problem(rng, channels, rank, padding_mode="zeros"):
    """The shapes of x and weight, and options that leave some output."""
    groups, depth, columns = channels
    kernel, stride = rng.integers(1, (8, 5, 4)[rank - 1], rank), rng.choice([1, 1, 2, 3], rank)
    dilation = rng.choice([1, 1, 1, 2, 3, 7 if rank < 3 else 1], rank)
    padding = rng.integers(0, 5, (rank, 2))
    smallest = (kernel - 1) * dilation + 1 - padding.sum(1)
    smallest = np.maximum(smallest, 1 + padding.max(1) * (padding_mode in ("reflect", "circular")))
    size = smallest + rng.integers(0, (40, 9, 3)[rank - 1], rank)
    options = {
        "stride": stride.tolist(),
        "padding": padding.tolist(),
        "dilation": dilation.tolist(),
        "groups": groups,
        "padding_mode": padding_mode,
    }
    return (rng.integers(1, 3), groups * depth, *size), (groups * columns, depth, *kernel), options


def random_problem(rng, channels, rank):
    """The shapes of x and weight, and options that leave some output."""
    groups, depth, columns = channels
    size = rng.integers(1, 1 + (40, 9, 4)[rank - 1], rank)
    kernel, stride = rng.integers(1, (8, 5, 4)[rank - 1], (2, rank))
    dilation = rng.choice([1, 1, 1, 2, 3, 7 if rank < 3 else 1], rank)
    extra = rng.integers(0, np.maximum(stride, dilation))
    spare = (size - 1) * stride + (kernel - 1) * dilation + extra
    before = rng.integers(0, np.minimum(spare, 4) + 1)
    after = rng.integers(0, np.minimum(spare - before, 4) + 1)
    options = {
        "stride": stride.tolist(),
        "padding": np.stack([before, after], 1).tolist(),
        "output_padding": extra.tolist(),
        "dilation": dilation.tolist(),
        "groups": groups,
    }
    x_shape = (rng.integers(1, 3), groups * depth, *size)
    return x_shape, (groups * depth, columns, *kernel), options


def laid_out(array, channels_last):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if channels_last else array


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(result, expected, tolerance=1e-5):
    assert result.shape == expected.shape
    error = np.abs(result.astype(np.float64) - expected).max(initial=0)
    assert error <= tolerance * np.abs(expected).max(initial=0)
