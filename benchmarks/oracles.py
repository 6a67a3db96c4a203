"""What each case should compute, in float64 NumPy, and how far a result is from it."""

import math
from collections.abc import Iterator

import numpy as np

from jitgen.benchmarks.cases import (
    PARAMETERS,
    Array,
    Arrays,
    Case,
    Convolution,
    Fused,
    Model,
    Network,
    PostGemm,
    RaggedSums,
    Recurrent,
    Reduction,
    Staging,
    Statistic,
    numbered,
)


def expected(case: Case) -> Arrays:
    data = case.inputs()
    if isinstance(case, Model):
        from jitgen.benchmarks.models import repeatable_outputs

        return repeatable_outputs(case)
    if isinstance(case, RaggedSums):
        return {"y": np.cumsum(data["x"], dtype=np.float64)[data["lengths"] - 1]}
    if isinstance(case, Reduction):
        options = {} if case.operation == "max" else {"dtype": np.float64}
        return {"y": np.asarray(getattr(np, case.operation)(data["x"], case.axes, **options))}
    data = {name: array.astype(np.float64) for name, array in data.items()}
    match case:
        case Fused():
            return numbered(case.function(*data.values()))
        case Statistic():
            return {"y": getattr(np, case.operation)(data["x"], case.axis)}
        case Recurrent():
            return recurrent(case, data)
        case Network():
            from jitgen.benchmarks.networks import network_step

            job = network_step("float64", case, data)
            return job.read(job.call())
        case Convolution(weight_gradient=True):
            return {"y": _weight_gradient(case, data["x"], data["dy"])}
        case Convolution():
            convolve = _conv_transpose if case.transposed else _conv
            return {"y": convolve(case, data["x"], data["weight"])}
        case PostGemm():
            return gate_gradients(**data)
        case Staging():
            return {"y": staged(case, data["d_out"])}
    raise TypeError(f"case must be of a kind that has an oracle; got {type(case).__name__}")


def relative_error(result: Arrays, reference: Arrays) -> float:
    """The worst error over all outputs, each relative to its reference's largest finite entry."""
    worst = 0.0
    for name, want in reference.items():
        if name not in result or np.shape(result[name]) != want.shape:
            return math.inf
        got = np.asarray(result[name], np.float64)
        finite = np.isfinite(want)
        if not finite.all():
            if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
                return math.inf
            got, want = got[finite], want[finite]
        scale = float(np.abs(want).max(initial=0)) or 1.0
        error = float(np.abs(got - want).max(initial=0)) / scale
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def gate_gradients(
    gates: Array, grid: Array, h_prev: Array, d_layer: Array, d_iter: Array
) -> Arrays:
    """The post-GEMM step of a linear-before-reset GRU, in the dtype of its arguments."""
    u, r, o = gates[:, 0], gates[:, 1], gates[:, 2]
    dh = d_layer + d_iter
    dz_u = dh * (h_prev - o) * u * (1 - u)
    dz_o = dh * (1 - u) * (1 - o * o)
    dz_r = dz_o * grid * r * (1 - r)
    return {
        "d_gates": np.stack([dz_u, dz_r, dz_o], axis=1),
        "d_cell": np.stack([dz_u, dz_r, r * dz_o], axis=1),
        "d_h_prev": dh * u,
    }


def staged(case: Staging, image: Array) -> Array:
    around = (case.padding, case.padding)
    padded = np.pad(image, (around, around, (0, -image.shape[2] % case.block)))
    return np.moveaxis(padded.reshape(*padded.shape[:2], -1, case.block), 2, 0)


def _conv(case: Convolution, x: Array, weight: Array) -> Array:
    weight = weight.reshape(case.groups, -1, *weight.shape[1:])
    taps = np.moveaxis(weight.reshape(*weight.shape[:3], -1), -1, 0).copy()
    y = sum(tap @ read for tap, read in zip(taps, _taps(case, x), strict=True))
    return np.reshape(y, (case.batch, case.out_channels, *case.out_size))


def _weight_gradient(case: Convolution, x: Array, dy: Array) -> Array:
    dy = dy.reshape(case.batch, case.groups, -1, math.prod(case.out_size))
    taps = [(dy @ read.swapaxes(2, 3)).sum(0) for read in _taps(case, x)]
    return np.stack(taps, -1).reshape(case.weight_shape)


def _taps(case: Convolution, x: Array) -> Iterator[Array]:
    """What each tap of a forward convolution reads, as `[image][group][channel][pixel]`."""
    x = np.pad(x, [(0, 0), (0, 0), *[(case.padding, case.padding)] * len(case.size)])
    for tap in np.ndindex(case.weight_shape[2:]):
        read = np.ascontiguousarray(x[:, :, *_strided(case, tap, case.out_size)])
        yield read.reshape(case.batch, case.groups, -1, math.prod(case.out_size))


def _strided(case: Convolution, tap: tuple[int, ...], size: tuple[int, ...]) -> list[slice]:
    """Where a tap meets the larger array, with its padding, for each pixel of the smaller."""
    starts = [k * case.dilation for k in tap]
    return [slice(k, k + (n - 1) * case.stride + 1, case.stride) for k, n in zip(starts, size)]


def _conv_transpose(case: Convolution, x: Array, weight: Array) -> Array:
    """Scatter each tap's product into the uncropped output."""
    x = x.reshape(case.batch, case.groups, -1, math.prod(case.size))
    weight = weight.reshape(case.groups, -1, *weight.shape[1:])
    full = np.zeros((case.batch, case.out_channels, *(n + 2 * case.padding for n in case.out_size)))
    for tap in np.ndindex(weight.shape[3:]):
        product = np.ascontiguousarray(weight[..., *tap].swapaxes(1, 2)) @ x
        lands = _strided(case, tap, case.size)
        full[:, :, *lands] += product.reshape(case.batch, case.out_channels, *case.size)
    crop = (slice(case.padding, case.padding + n) for n in case.out_size)
    return full[:, :, *crop]


def _sigmoid(z: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-z)))


def recurrent(case: Recurrent, data: Arrays) -> Arrays:
    """The output sequence and, for the training tasks, the gradients."""
    w_ih, w_hh, b_ih, b_hh = (data[name] for name in PARAMETERS)
    x = data["x"].reshape(-1, case.input_size)
    from_input = (x @ w_ih.T + b_ih).reshape(case.steps, case.batch, -1)
    attention = data.get("attention", np.zeros((case.steps, case.batch)))[..., None]
    lstm = case.cell == "LSTM"

    states, c = [data["h"][0]], data.get("c", data["h"])[0]
    tape: list[tuple[Array, ...]] = []
    for z, a in zip(from_input, attention, strict=True):
        h = states[-1]
        from_state = h @ w_hh.T + b_hh
        if lstm:
            i, f, g, o = np.split(z + from_state, 4, axis=1)
            i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
            c_prev, c = c, f * c + i * g
            states.append(o * np.tanh(c))
            tape.append((i, f, g, o, c_prev, np.tanh(c)))
        elif case.cell == "LiGRU":
            z_u, z_o = np.split(z + from_state, 2, axis=1)
            u, o = _sigmoid(z_u), np.maximum(z_o, 0)
            states.append(u * h + (1 - u) * o)
            tape.append((u, o))
        else:
            r, u, _ = np.split(_sigmoid(z + from_state), 3, axis=1)
            grid = from_state[:, 2 * case.units :]
            o = np.tanh(z[:, 2 * case.units :] + r * grid)
            states.append((1 - a) * u * h + (1 - (1 - a) * u) * o)
            tape.append((r, u, o, grid))
    y = np.stack(states[1:])
    if case.task == "inference":
        return {"y": y}

    dy = data["dy"] if case.task == "gradients" else 2 * (y - data["target"]) / y.size
    d_from_input, d_from_state = np.empty_like(from_input), np.empty_like(from_input)
    d_attention = np.empty((case.steps, case.batch))
    dh, dc = np.zeros_like(c), np.zeros_like(c)
    for t in reversed(range(case.steps)):
        dh = dh + dy[t]
        if lstm:
            i, f, g, o, c_prev, tanh_c = tape[t]
            dc = dc + dh * o * (1 - tanh_c**2)
            dz_i, dz_f = dc * g * i * (1 - i), dc * c_prev * f * (1 - f)
            dz_g, dz_o = dc * i * (1 - g**2), dh * tanh_c * o * (1 - o)
            d_from_input[t] = d_from_state[t] = np.hstack([dz_i, dz_f, dz_g, dz_o])
            dh, dc = d_from_state[t] @ w_hh, dc * f
        elif case.cell == "LiGRU":
            u, o = tape[t]
            dz_u, dz_o = dh * (states[t] - o) * u * (1 - u), dh * (1 - u) * (o > 0)
            d_from_input[t] = d_from_state[t] = np.hstack([dz_u, dz_o])
            dh = d_from_state[t] @ w_hh + dh * u
        else:
            (r, u, o, grid), a = tape[t], attention[t]
            d_keep = dh * (states[t] - o)
            d_attention[t] = -(d_keep * u).sum(axis=1)
            dz_u = d_keep * (1 - a) * u * (1 - u)
            dz_o = dh * (1 - (1 - a) * u) * (1 - o**2)
            dz_r = dz_o * grid * r * (1 - r)
            d_from_input[t] = np.hstack([dz_r, dz_u, dz_o])
            d_from_state[t] = np.hstack([dz_r, dz_u, dz_o * r])
            dh = d_from_state[t] @ w_hh + dh * (1 - a) * u

    d_ih, d_hh = d_from_input.reshape(len(x), -1), d_from_state.reshape(len(x), -1)
    gradients = (d_ih.T @ x, d_hh.T @ np.vstack(states[:-1]), d_ih.sum(axis=0), d_hh.sum(axis=0))
    result = {"y": y, **dict(zip(PARAMETERS, gradients, strict=True))}
    if case.task == "gradients":
        result["dx"] = (d_ih @ w_ih).reshape(data["x"].shape)
    if case.cell == "AUGRU":
        result["d_attention"] = d_attention
    return result
