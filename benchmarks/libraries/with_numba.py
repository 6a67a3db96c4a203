"""Numba's way to run each fused function: plain loops with `fastmath`, in the arrays' precision."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
from numba import prange

from jitgen.benchmarks.cases import Arrays, Case, Fused, numbered
from jitgen.benchmarks.formulas import EARTH_DIAMETER
from jitgen.benchmarks.libraries import Job

F32 = np.float32
_KEEPING_NAN = {"nsz", "arcp", "contract", "afn", "reassoc"}


def version() -> str:
    return str(numba.__version__)


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    if isinstance(case, Fused):
        loops = globals()[f"_{case.function.__name__}"]
        fastmath = _KEEPING_NAN if loops is _nan_zscore else True
        for parallel in {False, threads > 1}:
            function = numba.njit(loops, fastmath=fastmath, parallel=parallel, error_model="numpy")
            call = partial(function, *data.values())
            yield Job("parallel loops" if parallel else "loops", call, numbered)


def _tiny(x: Any, y: Any) -> Any:
    out = np.empty_like(x)
    for i in prange(len(x)):
        out[i] = F32(2) * x[i] + y[i] * y[i]
    return out


def _frame_db(x: Any) -> Any:
    out = np.empty(len(x), F32)
    for i in prange(len(x)):
        energy = F32(0)
        for j in range(x.shape[1]):
            energy += x[i, j] * x[i, j]
        out[i] = F32(10) * math.log10(energy / F32(x.shape[1]) + F32(1e-10))
    return out


def _nearest(x: Any, centres: Any) -> Any:
    out = np.empty(len(x), np.int64)
    for i in prange(len(x)):
        least, best = F32(3e38), 0
        for j in range(len(centres)):
            distance = F32(0)
            for k in range(x.shape[1]):
                distance += (x[i, k] - centres[j, k]) * (x[i, k] - centres[j, k])
            if distance < least:
                least, best = distance, j
        out[i] = best
    return out


def _cosine(x: Any, y: Any) -> Any:
    out = np.empty(len(x), F32)
    for i in prange(len(x)):
        xy = xx = yy = F32(0)
        for j in range(x.shape[1]):
            xy += x[i, j] * y[i, j]
            xx += x[i, j] * x[i, j]
            yy += y[i, j] * y[i, j]
        out[i] = xy / math.sqrt(xx * yy)
    return out


def _softmax(x: Any) -> Any:
    out = np.empty_like(x)
    for i in prange(len(x)):
        largest, total = x[i, 0], F32(0)
        for j in range(x.shape[1]):
            largest = max(largest, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - largest)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


def _layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    out, width = np.empty_like(x), x.shape[1]
    for i in prange(len(x)):
        total = squares = F32(0)
        for j in range(width):
            total += x[i, j]
        mean = total / F32(width)
        for j in range(width):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = F32(1) / math.sqrt(squares / F32(width) + F32(1e-5))
        for j in range(width):
            out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]
    return out


def _snake(x: Any, a: Any) -> Any:
    out = np.empty_like(x)
    for i in prange(len(x)):
        rate = a[i, 0]
        for j in range(x.shape[1]):
            sine = math.sin(rate * x[i, j])
            out[i, j] = x[i, j] + sine * sine / rate
    return out


def _adam(weight: Any, gradient: Any, m: Any, v: Any) -> Any:
    new_weight, new_m, new_v = np.empty_like(m), np.empty_like(m), np.empty_like(m)
    for i in prange(len(m)):
        first = F32(0.9) * m[i] + F32(0.1) * gradient[i]
        second = F32(0.999) * v[i] + F32(0.001) * gradient[i] * gradient[i]
        new_weight[i] = weight[i] - F32(1e-3) * first / (math.sqrt(second) + F32(1e-8))
        new_m[i], new_v[i] = first, second
    return new_weight, new_m, new_v


def _haversine(lat1: Any, lon1: Any, lat2: Any, lon2: Any) -> Any:
    out = np.empty_like(lat1)
    for i in prange(len(out)):
        up, along = math.sin((lat2[i] - lat1[i]) / 2), math.sin((lon2[i] - lon1[i]) / 2)
        across = math.cos(lat1[i]) * math.cos(lat2[i]) * along * along
        out[i] = EARTH_DIAMETER * math.asin(math.sqrt(up * up + across))
    return out


def _nan_zscore(x: Any) -> Any:
    (rows, columns), out = x.shape, np.empty_like(x)
    total, count, squares = np.zeros(columns), np.zeros(columns), np.zeros(columns)
    for i in range(rows):
        for j in range(columns):
            is_number = x[i, j] == x[i, j]
            total[j] += x[i, j] if is_number else 0.0
            count[j] += 1.0 if is_number else 0.0
    mean = total / count
    for i in range(rows):
        for j in range(columns):
            distance = x[i, j] - mean[j]
            squares[j] += distance * distance if x[i, j] == x[i, j] else 0.0
    scale = 1 / np.sqrt(squares / count)
    for i in prange(rows):
        for j in range(columns):
            out[i, j] = (x[i, j] - mean[j]) * scale[j]
    return out
