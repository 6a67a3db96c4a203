"""The convolution modules, against torch.nn's in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn

import jitgen
from jitgen.interop import torch as jt
from tests.interop.torch.oracle import assert_close, assert_same_passes, pair

CASES = [
    ((9,), {"kernel_size": 4, "stride": 2, "padding": 1}),
    ((5, 4), {"kernel_size": (3, 2), "stride": (2, 3), "output_padding": 1, "groups": 2}),
    ((3, 2, 4), {"kernel_size": 2, "stride": 2, "dilation": (1, 2, 1), "bias": False}),
]


def modules(size, options, **more):
    return *pair(f"ConvTranspose{len(size)}d", 4, 6, **options, **more), torch.randn(2, 4, *size)


@pytest.mark.parametrize(("size", "options"), CASES)
def test_both_passes(size, options):
    module, exact, x = modules(size, options)
    assert isinstance(module, type(exact))
    assert_same_passes(module, exact, x)
    assert_same_passes(module, exact, x[0])
    assert_close(module(x[:0]), exact(x[:0].double()))


FORWARD_CASES = [
    ((300,), {"kernel_size": 7, "padding": "same", "dilation": 2}),
    ((30,), {"kernel_size": 4, "padding": "same", "groups": 2}),
    ((20, 18), {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}),
    ((9, 8), {"kernel_size": (3, 2), "stride": (2, 3), "padding": (2, 0), "bias": False}),
    ((4, 3, 5), {"kernel_size": 2, "padding": "valid", "dilation": (1, 2, 1)}),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("size", "options"), FORWARD_CASES)
def test_both_passes_of_a_forward_convolution(size, options):
    (module, exact), x = pair(f"Conv{len(size)}d", 32, 48, **options), torch.randn(2, 32, *size)
    with jitgen.trace() as kernels:
        assert_same_passes(module, exact, x, tolerance=2e-5)
    assert {"conv", "conv_transpose", "conv_backward_weights"} <= {k.name for k in kernels}
    assert_same_passes(module, exact, x[0], tolerance=2e-5)
    with torch.no_grad():
        assert_close(module(x), exact(x.double()), 2e-5)
    if len(size) == 2:
        last = x.contiguous(memory_format=torch.channels_last)
        assert module(last).stride() == exact(last.double()).stride()
        assert_same_passes(module, exact, last, tolerance=2e-5)


def test_outputs_that_no_input_reaches_have_no_gradient():
    module, exact, x = modules((7,), {"kernel_size": 2, "dilation": 4, "output_padding": 3})
    assert_same_passes(module, exact, x)


def test_batched_gradients():
    module, exact, x = modules(*CASES[0])
    jacobians = [
        torch.autograd.functional.jacobian(function, given, vectorize=True)
        for function, given in ((module, x), (exact, x.double()))
    ]
    assert_close(*jacobians)


def test_forward_convolutions_are_swapped_only_if_asked():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 3, 3))
    assert [*map(type, jt.accelerate(model))] == [nn.Conv2d, jt.ConvTranspose2d]
    assert [*map(type, jt.accelerate(model, convolutions=True))] == [jt.Conv2d, jt.ConvTranspose2d]
    assert [*map(type, jt.restore(model))] == [nn.Conv2d, nn.ConvTranspose2d]


def opinfo_samples(rank, transposed):
    from torch.testing._internal.common_methods_invocations import op_db

    name = f"nn.functional.conv{'_transpose' * transposed}{rank}d"
    (info,) = (info for info in op_db if info.name == name)
    return info.sample_inputs("cpu", torch.float32)


@pytest.mark.fuzz
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_opinfo_samples(rank, transposed):
    for sample in opinfo_samples(rank, transposed):
        weight, bias = (*sample.args, None)[:2]
        whole, grouped = weight.shape[0], weight.shape[1] * sample.kwargs.get("groups", 1)
        channels = (whole, grouped) if transposed else (grouped, whole)
        name, options = f"Conv{'Transpose' * transposed}{rank}d", {"bias": bias is not None}
        module, exact = pair(name, *channels, weight.shape[2:], **sample.kwargs, **options)
        assert_same_passes(module, exact, sample.input, tolerance=2e-5)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_high_precision_reaches_every_way_of_running(kind):
    torch.manual_seed(0)
    module, x = kind(256, 256, 1), torch.randn(2, 256, 64, requires_grad=True)
    exact, (weight, bias) = copy.deepcopy(module).double(), module.parameters()
    function = jitgen.conv if kind is nn.Conv1d else jitgen.conv_transpose
    expected = function(*(t.detach().numpy() for t in (x, weight, bias)), precision="high")
    jt.accelerate(module, convolutions=True, precision="high")
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    (exact_gradient,) = torch.autograd.grad(exact(x.double()).square().sum(), x)
    for each in module, pickle.loads(pickle.dumps(module)), compiled:
        with torch.no_grad():
            assert (each(x).numpy() == expected).all()
        y = each(x)
        assert (y.detach().numpy() == expected).all()
        (gradient,) = torch.autograd.grad(y.square().sum(), x)
        assert (gradient - exact_gradient).abs().max() < 3e-3 * exact_gradient.abs().max()
    assert "_precision" not in vars(jt.restore(module))


def test_output_size():
    module, exact, x = modules(*CASES[1])
    for size in ([11, 13], [2, 6, 12, 11]):
        assert_close(module(x, output_size=size), exact(x.double(), output_size=size))
    with pytest.raises(ValueError, match="valid sizes range"):
        module(x, output_size=[20, 20])


@pytest.mark.parametrize(
    ("case", "layout"), [(CASES[1], torch.channels_last), (CASES[2], torch.channels_last_3d)]
)
def test_channels_last_is_read_and_written_in_place(case, layout, monkeypatch):
    module, exact, x = modules(*case)
    last, seen = x.contiguous(memory_format=layout), []
    convolve = jitgen.conv_transpose

    def watched(x, *args, **kwargs):
        y = convolve(x, *args, **kwargs)
        seen.extend((array.ctypes.data, array.flags.c_contiguous) for array in (x, y))
        return y

    monkeypatch.setattr(jitgen, "conv_transpose", watched)
    y = module(last)
    assert seen == [(last.data_ptr(), True), (y.data_ptr(), True)]
    assert y.is_contiguous(memory_format=layout)
    assert_same_passes(module, exact, last)
    assert module.to(memory_format=layout)(x).is_contiguous(memory_format=layout)
    assert_close(module(x), exact(x.double()))


def test_gradient_penalties_work():
    module, exact, x = modules(*CASES[0])

    def penalty_gradient(module, x):
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), module.weight)

    x.requires_grad_()
    assert_close(penalty_gradient(module, x), penalty_gradient(exact, x.double()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_low_precision_and_autocast(dtype, tolerance):
    module, exact, x = modules(*CASES[0], dtype=dtype)
    assert module(x.to(dtype)).dtype == dtype
    assert_same_passes(module, exact, x.to(dtype), tolerance=tolerance)
    with torch.autocast("cpu", dtype):
        assert module.float()(x).dtype == dtype
        assert_same_passes(module, exact, x, tolerance=tolerance)


@torch.no_grad()
def test_weights_are_live_unless_kept():
    module, exact, x = modules(*CASES[0])

    def packs(module=module):
        with jitgen.trace() as kernels:
            assert_close(module(x), exact(x.double()))
        return any("pack" in kernel.name for kernel in kernels)

    for _ in range(2):
        assert packs()
        for changed in (module, exact):
            changed.weight.data.mul_(2)
    jt.keep_packed_weights(module)
    assert [packs(), packs()] == [True, False]
    for changed in (module, exact):
        nn.init.ones_(changed.bias)
    assert [packs(), packs()] == [True, False]
    assert packs(copy.deepcopy(module))
    assert packs(pickle.loads(pickle.dumps(module)))
    jt.keep_packed_weights(module, keep=False)
    assert [packs(), packs()] == [True, False]
    for changed in (module, exact):
        changed.weight.data.mul_(2)
    assert packs()


def test_bad_calls():
    module, _, x = modules(*CASES[0])
    with pytest.raises(TypeError, match="input has dtype torch.float64"):
        module(x.double())
    with pytest.raises(ValueError, match="4 channels and 1 spatial"):
        module(x[:, :3])


def test_the_numpy_functions_name_a_tensor_that_they_cannot_read():
    module, _, x = modules(*CASES[0])
    with pytest.raises(TypeError, match=r"weight cannot be read .*detach\(\)"):
        jitgen.conv_transpose(x, module.weight)
