"""The derivative of a GRU's last step, shared by the post-GEMM and the whole backward pass."""

from typing import NamedTuple

from jitgen.simd.maths.activations import sigmoid_slope, tanh_slope
from jitgen.simd.vectors import Vec


class BlendGradients(NamedTuple):
    z_u: Vec
    z_o: Vec
    h_prev: Vec  # the direct term only
    attention: Vec | None  # still to be summed over the units


def blend_gradients(
    dh: Vec, u: Vec, o: Vec, h_prev: Vec, attention: Vec | None = None, *, dien: bool = False
) -> BlendGradients:
    """Differentiate `h = keep * h_prev + (1 - keep) * o`, where `u = σ(z_u)` and `o = tanh(z_o)`.

    `keep` is `u`; with attention `a` it is `(1 - a) u`, or `1 - a u` in the DIEN convention.
    """
    d_keep = dh * (h_prev - o)
    if attention is None:
        keep, d_u, d_attention = u, d_keep, None
    elif dien:
        keep, d_u, d_attention = 1 - attention * u, -(d_keep * attention), -(d_keep * u)
    else:
        keep, d_u, d_attention = (1 - attention) * u, d_keep * (1 - attention), -(d_keep * u)
    d_o = dh * (1 - keep)
    return BlendGradients(d_u * sigmoid_slope(u), d_o * tanh_slope(o), dh * keep, d_attention)


def reset_gradients(d_product: Vec, r: Vec, operand: Vec) -> tuple[Vec, Vec]:
    """Differentiate `r * operand`, where `r = σ(z_r)`: the gradients of `z_r` and the operand."""
    return d_product * operand * sigmoid_slope(r), d_product * r
