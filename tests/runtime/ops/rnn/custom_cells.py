"""Cells that are not built in. The oracle runs these same functions on float64 tensors."""

import numpy as np

import jitgen


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


@jitgen.cell(gates=2)
def light_gru(wx, uh, h):
    z = sigmoid(wx[0] + uh[0])
    return z * h + (1 - z) * np.maximum(wx[1] + uh[1], 0)


@jitgen.cell(gates=2, states=1)
def minimal_gru(wx, uh, h):
    f = 1 / (1 + np.exp(-(wx[0] + uh[0])))
    return (1 - f) * h + f * np.tanh(wx[1] + f * uh[1])


@jitgen.cell(gates=4, states=4)
def slstm(wx, uh, h, c, n, m):
    i, f, z, o = wx + uh
    log_f = np.log(sigmoid(f))
    stabiliser = np.maximum(log_f + m, i)
    i, f = np.exp(i - stabiliser), np.exp(log_f + m - stabiliser)
    c, n = f * c + i * np.tanh(z), f * n + i
    return sigmoid(o) * c / n, c, n, stabiliser


@jitgen.cell(gates=1, diagonals=1)
def indrnn(wx, uh, h, u):
    return np.maximum(wx[0] + u[0] * h, 0)


@jitgen.cell(gates=4, states=2)
def lstm(wx, uh, h, c):
    i, f, g, o = wx + uh
    c = sigmoid(i) * np.tanh(g) + sigmoid(f) * c
    return sigmoid(o) * np.tanh(c), c


@jitgen.cell(gates=3)
def gru(wx, uh, h):
    r, u = sigmoid(wx[:2] + uh[:2])
    return u * h + (1 - u) * np.tanh(wx[2] + r * uh[2])


@jitgen.cell(gates=5, states=2, diagonals=2)
def gapped(wx, uh, h, c, d):
    """Each product skips gates in its middle, one gate is idle, and one only makes a choice."""
    keep = np.clip(0.2 * (wx[0] + uh[0]) + 0.5, 0, 1)
    c = keep * c + np.where(wx[4] > 0, np.sin(wx[1]), d[0] ** 2)
    return np.tanh(uh[3] + d[1] * c) * (1 - keep), c


@jitgen.cell(gates=1, states=3)
def delay_line(wx, uh, h, a, b):
    """States that only move, so each must be read before any is written."""
    return b, np.tanh(wx[0] + uh[0]) + h, a


@jitgen.cell(gates=2, states=2)
def memoryless(wx, uh, h, c):
    """Nothing reads a state."""
    return wx[0] * sigmoid(wx[1]), wx[0]


def random_cell(rng):
    """Smooth functions of random earlier values, so that rounding cannot flip a gradient."""
    gates, states, diagonals = (int(rng.integers(low, 5)) for low in (1, 1, 0))
    program = rng.integers(1000, size=(rng.integers(1, 14), 3)).tolist()
    chosen = rng.integers(1000, size=states + 1).tolist()

    def function(wx, uh, *others):
        values = [*wx, *uh, *others[:states], *(others[-1] if diagonals else ()), 0.25 + 0 * wx[0]]
        for operation, first, second in program:
            a, b = values[first % len(values)], values[second % len(values)]
            choices = [(a + b) / 2, a - b, a * np.tanh(b), sigmoid(a), np.sin(a), a / (2 + b * b)]
            values.append([*choices, np.where(b > 0, a * b, 0) * b / (1 + b * b)][operation % 7])
        h, *rest = (values[-1 - index % len(values) // 2] for index in chosen[1:])
        return np.tanh(h + wx[chosen[0] % gates]), *rest

    return jitgen.cell(gates, states, diagonals=diagonals)(function)
