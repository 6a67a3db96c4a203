"""The cheapest activations, for the float32 gates of recurrent cells. NaN stays NaN."""

from jitgen.simd.vectors import Vec

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit of the relative error on [0, 9].
_TANH_P = (1.0, 0.133839803, 0.00349899616, 2.06612641e-05, 1.34198244e-08)
_TANH_Q = (1.0, 0.467173018, 0.0258902067, 0.000329103852, 7.80473031e-07)
# Here the quotient is exactly 1, with and without FMA, and it is never larger before.
_TANH_LIMIT = 8.116828918457031


def tanh(x: Vec) -> Vec:
    """Faster than `hyperbolic.tanh`, with twice its error."""
    return _scaled_tanh(x, 1.0)


def gate_sigmoid(x: Vec) -> Vec:
    """The logistic function to a small absolute error, which is all that a gate needs."""
    return _scaled_tanh(x, 0.5) + 0.5


def relu(x: Vec, slope: float = 0.0) -> Vec:
    return x.v.where(x < 0, x * slope, x) if slope else x.v.maximum(0, x)


def _scaled_tanh(x: Vec, scale: float) -> Vec:
    """`scale * tanh(scale * x)`. A power of two folds into the coefficients exactly."""
    v = x.v
    x = v.clamp(x, -_TANH_LIMIT / scale, _TANH_LIMIT / scale)
    square = x * x
    numerator = v.polynomial(square, [c * scale ** (2 * n + 2) for n, c in enumerate(_TANH_P)])
    denominator = v.polynomial(square, [c * scale ** (2 * n) for n, c in enumerate(_TANH_Q)])
    return numerator * x / denominator
