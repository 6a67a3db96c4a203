"""`accelerate`, and accelerated models among threads and processes."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import jitgen
from jitgen.interop import torch as jt
from tests.interop.torch.oracle import assert_close, assert_same_passes
from tests.processes import run_python

INPUTS, UNITS = 5, 7


class Initialised(nn.GRU):
    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)


class OwnForward(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def runs_kernels(module, x):
    with jitgen.trace() as kernels:
        module(x)
    return bool(kernels)


def test_every_kind_is_swapped_in_place():
    names = [name for name in jt.__all__ if hasattr(nn, name)]
    model = nn.ModuleDict({name: getattr(nn, name)(4, 4, 1) for name in names}).eval()
    modules, parameters = list(model.modules()), list(model.parameters())
    keys = list(model.state_dict())
    with warnings.catch_warnings(action="error"):
        assert jt.accelerate(jt.accelerate(model), convolutions=True) is model
    assert len(names) == 12
    assert all(type(model[name]) is getattr(jt, name) for name in names)
    assert list(model.modules()) == modules
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert not any(module.training for module in modules)


def test_an_existing_optimiser_and_hooks_go_on_working():
    layer, x = nn.GRU(INPUTS, UNITS), torch.randn(4, 3, INPUTS)
    exact, calls = copy.deepcopy(layer).double(), []
    optimisers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (layer, exact)]
    layer.register_forward_hook(lambda *_: calls.append("forward"))
    layer.weight_hh_l0.register_hook(lambda _: calls.append("gradient"))
    jt.accelerate(layer)
    for _ in range(3):
        for module, optimiser, data in zip((layer, exact), optimisers, (x, x.double())):
            optimiser.zero_grad()
            module(data)[0].square().mean().backward()
            optimiser.step()
    assert calls == ["forward", "gradient"] * 3
    assert runs_kernels(layer, x)
    assert_close(list(layer.parameters()), list(exact.parameters()))


def pruned(module, name):
    return prune.l1_unstructured(module, name, 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.weight_norm, pruned])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: nn.GRU(INPUTS, UNITS), "weight_hh_l0"),
        (lambda: Initialised(INPUTS, UNITS), "weight_hh_l0"),
        (lambda: nn.ConvTranspose1d(3, 2, 4, 2), "weight"),
    ],
)
def test_computed_weights(make, name, wrap):
    module, exact = wrap(make(), name), wrap(make(), name).double()
    x = torch.randn(4, 3, INPUTS)
    assert runs_kernels(jt.accelerate(module), x)
    for _ in range(2):
        for parameter in module.parameters():
            parameter.data.add_(0.1)
        exact.load_state_dict(module.state_dict())
        assert_same_passes(module, exact, x)


def test_parametrizations_come_and_go():
    stock, x = parametrizations.weight_norm(nn.ConvTranspose1d(3, 2, 4, 2)), torch.randn(3, 5)
    module = jt.accelerate(copy.deepcopy(stock))
    assert not runs_kernels(stock, x)
    parametrize.remove_parametrizations(module, "weight")
    assert type(module) is jt.ConvTranspose1d
    assert_close(module(x), stock(x))
    assert runs_kernels(parametrizations.weight_norm(module), x)


def test_a_subclass_keeps_its_methods_and_pickles():
    layer, x = jt.accelerate(Initialised(INPUTS, UNITS)), torch.randn(4, 3, INPUTS)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(twin, Initialised)
        assert type(twin).reset_parameters is Initialised.reset_parameters
        assert runs_kernels(twin, x)
        assert torch.equal(twin(x)[0], layer(x)[0])


def test_restore_gives_back_the_stock_classes():
    names = [name for name in jt.__all__ if hasattr(nn, name)]
    model = nn.ModuleDict({name: getattr(nn, name)(4, 4, 1) for name in names})
    model["subclass"] = Initialised(INPUTS, UNITS)
    classes, parameters = list(map(type, model.modules())), list(model.parameters())
    attributes = [set(vars(module)) for module in model.modules()]
    jt.keep_packed_weights(jt.accelerate(model))
    assert jt.restore(jt.restore(model)) is model
    assert list(map(type, model.modules())) == classes
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert b"jitgen" not in pickle.dumps(model)


def test_restore_keeps_parametrizations_and_names_what_it_left():
    module, x = parametrizations.weight_norm(jt.ConvTranspose1d(3, 2, 4, 2)), torch.randn(3, 5)
    y, model = module(x), nn.ModuleDict({"up": module, "interest": jt.AUGRU(2, 2)})
    with pytest.warns(UserWarning, match=r"jitgen:\n  interest \(AUGRU\): it has no stock class$"):
        jt.restore(model)
    assert not runs_kernels(module, x)
    assert_close(module(x), y)
    assert type(parametrize.remove_parametrizations(module, "weight")) is nn.ConvTranspose1d


def test_it_says_what_it_left_and_why():
    patched = nn.RNN(2, 2)
    patched.forward = lambda x: x
    left = {
        "own": (OwnForward(2, 2), "(OwnForward): it has its own forward"),
        "patched": (patched, "(RNN): it has its own forward"),
        "wide": (nn.RNNCell(2**16 + 1, 1), "(RNNCell): its widths are (65537, 1)"),
        "exact": (nn.LSTM(2, 2).double(), "(LSTM): weight_ih_l0 has dtype torch.float64"),
        "absent": (nn.GRUCell(2, 2, device="meta"), "(GRUCell): weight_ih is on device meta"),
        "lazy": (nn.LazyConvTranspose1d(2, 2), "(LazyConvTranspose1d): it is lazy"),
    }
    model = nn.ModuleDict({name: module for name, (module, _) in left.items()})
    model.update({"taken": nn.GRU(2, 2), "other": nn.Linear(2, 2)})
    with pytest.warns(UserWarning, match="left these modules") as caught:
        jt.accelerate(model)
    (warning,) = caught
    for line, (name, (module, reason)) in zip(
        str(warning.message).splitlines()[1:], left.items(), strict=True
    ):
        assert line.strip().startswith(f"{name} {reason}")
        assert not type(module).__module__.startswith("jitgen")
    assert type(model["taken"]) is jt.GRU
    with pytest.raises(TypeError, match="model must be a torch.nn.Module"):
        jt.accelerate([model])


def test_threads_fork_and_distributed_training(tmp_path):
    """One interpreter does both, as importing PyTorch is most of the cost."""
    output = run_python(f"""
        import copy, multiprocessing, os, threading
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import numpy, torch
        from torch import distributed, nn
        from jitgen.interop.torch import accelerate
        from jitgen.interop.torch.workers import _parallel_entry

        def own_workers():
            return sum(thread.name.startswith("jitgen") for thread in threading.enumerate())

        def train(model, x):
            optimiser = torch.optim.SGD(model.parameters(), 0.5)
            for _ in range(3):
                optimiser.zero_grad()
                model(x)[0].square().mean().backward()
                optimiser.step()
            return nn.utils.parameters_to_vector(model.parameters()).detach()

        def infer():
            with torch.no_grad():
                return layer(long)[0].numpy()

        def child(rank):
            assert numpy.array_equal(infer(), alone) and own_workers() == 1
            torch.set_num_threads(1)  # PyTorch's own workers do not survive a fork
            store = {(tmp_path / "store").as_uri()!r}
            distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            shared = train(nn.parallel.DistributedDataParallel(layer), x.chunk(2, 1)[rank])
            torch.testing.assert_close(shared, whole, atol=1e-6, rtol=0)
            distributed.destroy_process_group()

        torch.manual_seed(0)
        torch.set_num_threads(1)
        layer, x, long = accelerate(nn.GRU(8, 64)), torch.randn(6, 4, 8), torch.randn(50, 32, 8)
        whole, alone = train(copy.deepcopy(layer), x), infer()
        assert (whole - nn.utils.parameters_to_vector(layer.parameters())).abs().max() > 1e-3
        assert own_workers() == 0
        torch.set_num_threads(2)
        assert numpy.array_equal(infer(), alone)
        assert own_workers() == (0 if _parallel_entry() else 1)

        context = multiprocessing.get_context("fork")
        children = [context.Process(target=child, args=(r,), daemon=True) for r in range(2)]
        for process in children:
            process.start()
        for process in children:
            process.join(50)
        print([process.exitcode for process in children])
    """)
    assert output.splitlines()[-1] == "[0, 0]"
