"""`jitgen demo`: a recurrent layer and three kernels, each checked against NumPy and timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import jitgen
from jitgen.benchmarks.oracles import gate_gradients
from jitgen.benchmarks.timing import time_round

Array = NDArray[Any]

_TOLERANCE = 1e-5  # of the largest exact value
_SECONDS = 0.05
_MOST_VALUES = 2**24
_ROW = "{:<22}{:<24}{:>9}{:>11}{:>11}{:>10}"


class _Act(NamedTuple):
    """One piece of work. `numpy` computes in the type of the `inputs` that it is given."""

    name: str
    shape: str
    inputs: Sequence[Array]
    jitgen: Callable[..., Any]
    numpy: Callable[..., Any]
    scale: float = 1e-30  # errors are relative to this, if every exact value is smaller


def run(path: Path | None = None) -> int:
    """Return 0, or 1 if a result is wrong."""
    data, origin = _read(path) if path else (None, "random data")
    count = jitgen.get_num_threads()
    print(f"jitgen {jitgen.__version__} on {jitgen.active_isa()}, {count} thread(s), {origin}\n")
    print(_ROW.format("", "shape", "error", "NumPy us", "jitgen us", "speed-up"))
    wrong = []
    with np.errstate(all="ignore"):
        for act in _acts(data):
            exact = act.numpy(*(array.astype(np.float64) for array in act.inputs))
            error = _error(act.jitgen(*act.inputs), exact, act.scale)
            ours, theirs = (
                1e6 * time_round(partial(call, *act.inputs), _SECONDS)
                for call in (act.jitgen, act.numpy)
            )
            figures = f"{error:.0e}", f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}x"
            print(_ROW.format(act.name, act.shape, *figures), flush=True)
            if not error <= _TOLERANCE:
                wrong.append(act.name)
    if wrong:
        print(f"\nFAILED: {', '.join(wrong)} differed from NumPy's float64 by over {_TOLERANCE}.")
        return 1
    code_bytes = jitgen.cache_info().code_bytes
    print(f"\nAll match NumPy's float64, with {code_bytes} bytes of generated code.")
    print("Next: `jitgen dump gru-lbr-bwd` shows one, and `jitgen bench` times them with care.")
    return 0


def _acts(data: Array | None) -> Iterator[_Act]:
    rng = np.random.default_rng(0)
    if data is None:
        matrix = rng.random((1000, 1000), np.float32)
    else:
        matrix = data.reshape(-1, data.shape[-1])
    finite = np.nan_to_num(matrix.ravel(), posinf=0, neginf=0)
    bounded = finite / (abs(finite).max() or 1)  # as a layer's inputs and gates are

    layer = jitgen.GRU(64, 128, rng=rng)
    numpy_layer = partial(_numpy_gru, layer.state_dict())
    x = np.resize(bounded, (100, 1, 64))
    yield _Act("GRU layer", "100 steps, 64 to 128", [x], lambda x: layer(x)[0], numpy_layer)

    planes = np.resize(bounded, (7, 64, 256))
    yield _Act(
        "GRU gate gradients",
        "batch 64, 256 units",
        [abs(planes[:3]).reshape(64, 3, 256), *planes[3:]],
        lambda *inputs: jitgen.gru_lbr_bwd_postgemm(*inputs)[:3],
        lambda *inputs: tuple(gate_gradients(*inputs).values()),
    )

    image = np.resize(matrix, (28, 28, 60))
    if data is not None and data.ndim == 3:
        image = data[:256, :256].copy()
    stage = partial(jitgen.conv_bwd_trans, block=16, pads=((1, 1), (1, 1)))
    yield _Act("convolution staging", _by(image.shape), [image], stage, _numpy_staging)

    row_sums = partial(jitgen.sum, axis=1), partial(np.sum, axis=1)
    uncancelled = abs(finite).reshape(matrix.shape).sum(axis=1, dtype=np.float64).max()
    yield _Act("row sums", _by(matrix.shape), [matrix], *row_sums, scale=uncancelled or 1)


def _numpy_gru(parameters: dict[str, Array], x: Array) -> Array:
    w, u, b_x, b_h = (
        parameters[f"{name}_l0"].astype(x.dtype, copy=False)
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    (steps, batch, width), units = x.shape, u.shape[1]
    from_inputs = (x.reshape(-1, width) @ w.T + b_x).reshape(steps, batch, -1)
    h, y = np.zeros((batch, units), x.dtype), np.empty((steps, batch, units), x.dtype)
    for step, from_input in enumerate(from_inputs):
        from_state = h @ u.T + b_h
        gates = 1 / (1 + np.exp(-(from_input[:, :-units] + from_state[:, :-units])))
        candidate = np.tanh(from_input[:, -units:] + gates[:, :units] * from_state[:, -units:])
        y[step] = h = candidate + gates[:, units:] * (h - candidate)
    return y


def _numpy_staging(image: Array) -> Array:
    padded = np.pad(image, ((1, 1), (1, 1), (0, -image.shape[2] % 16)))
    return np.moveaxis(padded.reshape(*padded.shape[:2], -1, 16), 2, 0).copy()


def _error(result: Any, exact: Any, scale: float) -> float:
    """The largest difference over the largest value. What is not finite must be the same."""
    if isinstance(exact, tuple):
        return max(_error(ours, theirs, scale) for ours, theirs in zip(result, exact))
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    if not np.array_equal(result[~finite], rounded[~finite], equal_nan=True):
        return np.inf
    difference = abs(result[finite] - exact[finite]).max(initial=0)
    return float(np.nan_to_num(difference, nan=np.inf) / abs(exact[finite]).max(initial=scale))


def _read(path: Path) -> tuple[Array, str]:
    """The file's largest array of real numbers, as float32, and a description of it."""
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            named = {path.name: content}
        else:
            with content:
                named = {f"{name} from {path.name}": content[name] for name in content}
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception:  # a damaged file fails in NumPy, zipfile, zlib or Python's own parser
        raise ValueError(f"{path} is not an intact .npy or .npz file of numbers") from None
    usable = {
        name: array
        for name, array in named.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiub" and array.size
    }
    if not usable:
        raise ValueError(f"{path} holds no array of real numbers")
    name = max(usable, key=lambda name: usable[name].size)
    array = np.atleast_1d(usable[name])
    name += f" ({_by(array.shape)} {array.dtype})"
    if array.size > _MOST_VALUES:
        width = min(array.shape[-1], _MOST_VALUES)
        array = array.flat[: _MOST_VALUES // width * width].reshape(-1, width)
        name = f"the first {array.size} values of {name}"
    with np.errstate(over="ignore"):
        return np.array(array, np.float32, order="C"), name


def _by(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
