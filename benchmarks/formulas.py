"""The NumPy functions of the `jit` suite. Other array libraries run the same source."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

EARTH_DIAMETER = 12742.0


def in_library(function: Callable[..., Any], namespace: Any) -> Callable[..., Any]:
    """The function, with another library's namespace in place of NumPy's."""
    return FunctionType(function.__code__, globals() | {"np": namespace})


def tiny(x: Any, y: Any) -> Any:
    return 2 * x + y * y


def frame_db(x: Any) -> Any:
    return 10 * np.log10(np.mean(x * x, axis=1) + 1e-10)


def nearest(x: Any, centres: Any) -> Any:
    return np.argmin(np.sum((x[:, None, :] - centres) ** 2, axis=2), axis=1)


def cosine(x: Any, y: Any) -> Any:
    return np.sum(x * y, axis=1) / np.sqrt(np.sum(x * x, axis=1) * np.sum(y * y, axis=1))


def softmax(x: Any) -> Any:
    powers = np.exp(x - np.amax(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    variance = np.var(x, axis=-1, keepdims=True, correction=0)
    return (x - np.mean(x, axis=-1, keepdims=True)) / np.sqrt(variance + 1e-5) * gain + bias


def snake(x: Any, a: Any) -> Any:
    return x + np.sin(a * x) ** 2 / a


def adam(weight: Any, gradient: Any, m: Any, v: Any) -> Any:
    m = 0.9 * m + 0.1 * gradient
    v = 0.999 * v + 0.001 * gradient * gradient
    return weight - 1e-3 * m / (np.sqrt(v) + 1e-8), m, v


def haversine(lat1: Any, lon1: Any, lat2: Any, lon2: Any) -> Any:
    across = np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return EARTH_DIAMETER * np.arcsin(np.sqrt(np.sin((lat2 - lat1) / 2) ** 2 + across))


def nan_zscore(x: Any) -> Any:
    return (x - np.nanmean(x, axis=0)) / np.nanstd(x, axis=0)
