"""Runs PyTorch's own samples of the swapped modules, and prints how many of each it ran.

It needs a process of its own, because importing PyTorch's test library freezes `torch.backends`.
"""

import copy
import json
import random
import sys
import warnings
from collections import Counter

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import jitgen
from jitgen.benchmarks.torch_costs import without_rule
from jitgen.interop import torch as jt
from tests.interop.torch.oracle import assert_close, flat

OPTIONS = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
SWAPPED = {getattr(torch.nn, name) for name in jt.__all__ if hasattr(torch.nn, name)}


def samples(info):
    """Each sample's stock module, in float32, and its positional and keyword arguments."""
    for sample in info.module_inputs_func(info, **OPTIONS, with_packed_sequence=True):
        made, call = sample.constructor_input, sample.forward_input
        yield info.module_cls(*made.args, **made.kwargs), (call.args, call.kwargs)


def tensors_of(call):
    return [t for t in tree_leaves(call) if torch.is_tensor(t) and t.is_floating_point()]


def with_tensors(call, tensors):
    given = iter(tensors)
    return tree_map_only(torch.Tensor, lambda t: next(given) if t.is_floating_point() else t, call)


def as_function(module, call, where):
    """The module as a function of its inputs and parameters, and those."""
    inputs, names = tensors_of(call), [name for name, _ in module.named_parameters()]

    def function(*tensors):
        weights = dict(zip(names, tensors[len(inputs) :], strict=True))
        arguments = with_tensors(call, tensors[: len(inputs)])
        return tuple(flat(torch.func.functional_call(module, weights, *arguments)))

    return function, [
        t.detach().to(where).requires_grad_() for t in (*inputs, *module.parameters())
    ]


def derivatives(function, leaves):
    """The results, their gradients, and the gradients of those."""
    torch.manual_seed(1)

    def gradients(tensors, **options):
        loss = sum((t.sin() * torch.randn(t.shape)).sum() for t in tensors)
        return torch.autograd.grad(loss, leaves, **options)

    with torch.no_grad():
        inferred = function(*leaves)
    first = gradients(function(*leaves))
    return inferred, first, gradients(gradients(function(*leaves), create_graph=True))


def check(stock, call):
    module = jt.accelerate(copy.deepcopy(stock), convolutions=True)
    assert type(module) is getattr(jt, type(stock).__name__)
    expected = derivatives(*as_function(stock, call, torch.float64))
    with jitgen.trace() as kernels:
        assert_close(derivatives(*as_function(module, call, torch.float32)), expected, 1e-4)
    assert kernels

    function, leaves = as_function(module.double(), call, torch.float64)
    assert_close(derivatives(function, leaves), expected, 0)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)

    function, leaves = as_function(module.to("meta", torch.float32), call, "meta")
    if not isinstance(call[0][0], PackedSequence):  # PyTorch's layers cannot run those there
        found = [(y.shape, y.is_meta) for y in function(*leaves)]
        assert found == [(y.shape, True) for y in expected[0]]


def check_errors(info):
    for sample in info.module_error_inputs_func(info, **OPTIONS):
        if sample.error_on == ModuleErrorEnum.FORWARD_ERROR:
            given = sample.module_error_input
            made, call = given.constructor_input, given.forward_input
            module = jt.accelerate(info.module_cls(*made.args, **made.kwargs), convolutions=True)
            with pytest.raises(sample.error_type, match=sample.error_regex):
                module(*call.args, **call.kwargs)


def main(most=None):
    """`most` limits each module's samples."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    counts = Counter()
    for info in module_db:
        if info.module_cls in SWAPPED:
            shuffled = list(samples(info))
            random.Random(0).shuffle(shuffled)
            for stock, call in shuffled[:most]:
                print(stock, file=sys.stderr)
                with without_rule():
                    check(stock, call)
                counts[info.module_cls.__name__] += 1
            if info.module_error_inputs_func:
                check_errors(info)
    print(json.dumps(counts))
