"""Comparing jitgen's modules with torch.nn's in float64."""

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from jitgen.interop import torch as jt


def pair(name, *args, **options):
    """jitgen's module, and PyTorch's in float64 with the same weights."""
    module = getattr(jt, name)(*args, **options)
    exact = getattr(nn, name)(*args, **options | {"dtype": torch.float64})
    exact.load_state_dict(module.state_dict())
    return module, exact


def flat(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in flat(part)]
    return [] if value is None else [value]


def assert_close(found, expected, tolerance=1e-5):
    """Relative to each tensor's largest entry."""
    for one, other in zip(flat(found), flat(expected), strict=True):
        assert one.shape == other.shape
        if other.numel():
            assert (one.double() - other).abs().max() <= tolerance * other.abs().max()


def _leaves(value, dtype):
    if isinstance(value, PackedSequence):
        return value._replace(data=_leaves(value.data, dtype))
    if isinstance(value, tuple):
        return tuple(_leaves(part, dtype) for part in value)
    return None if value is None else value.detach().to(dtype or value.dtype).requires_grad_()


def _passes(module, arguments, dtype):
    arguments = _leaves(arguments, dtype)
    torch.manual_seed(1)
    with torch.no_grad():
        inferred = module(*arguments)
    outputs = flat(module(*arguments))
    loss = sum((output.double() * torch.randn(output.shape)).sum() for output in outputs)
    return inferred, outputs, torch.autograd.grad(loss, [*flat(arguments), *module.parameters()])


def assert_same_passes(module, exact, *arguments, tolerance=1e-5):
    """The results with and without autograd, and the gradient of every argument and parameter."""
    expected = _passes(exact, arguments, torch.float64)
    assert_close(_passes(module, arguments, None), expected, tolerance)
