"""Options and fixtures for the whole suite."""

import functools
import gc
import os
import sys

import pytest

import jitgen
from jitgen.asm import linker
from jitgen.isa import LEVELS, isa_named
from tests.decoding import assert_decodes_as_asked
from tests.guard import SIDES, guard_allocations, guarded

ISA_NAMES = [level.name for level in LEVELS]


def pytest_addoption(parser):
    parser.addoption("--fuzz", action="store_true", help="run the long sweeps too")
    parser.addoption(
        "--emulate-above",
        choices=ISA_NAMES,
        metavar="ISA",
        help="act as a machine whose best level is ISA: the others run under emulation",
    )
    parser.addoption(
        "--best-isa-only",
        action="store_true",
        help="leave out the tests of other levels than this CPU's best, as where no emulator runs",
    )


def pytest_configure(config):
    if ceiling := config.getoption("--emulate-above"):
        os.environ["JITGEN_MAX_ISA"] = ceiling
    # A kernel found on disk would escape the check below, and the user's cache is not for tests.
    os.environ["JITGEN_CACHE_DIR"] = "off"
    linker.link = _checked(linker.link)


def _checked(link):
    """Have iced-x86 check every program that any test generates."""

    @functools.wraps(link)
    def link_and_check(*args, **kwargs):
        program = link(*args, **kwargs)
        assert_decodes_as_asked(program)
        return program

    return link_and_check


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        level = getattr(getattr(item, "callspec", None), "params", {}).get("isa")
        if level and config.getoption("--best-isa-only") and str(level) != jitgen.active_isa():
            return False
        if item.get_closest_marker("linux") and sys.platform != "linux":
            return False
        return config.getoption("--fuzz") or not item.get_closest_marker("fuzz")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of PyTorch and the tests' parameters


@pytest.fixture(scope="session")
def fuzz(pytestconfig):
    """Whether to sweep widely, as `make fuzz` does."""
    return pytestconfig.getoption("--fuzz")


@pytest.fixture(params=ISA_NAMES)
def isa(request):
    """Each ISA level in turn, active and by name. It is emulated where the CPU lacks it.

    To choose levels: `@pytest.mark.parametrize("isa", ["avx2", "avx512"], indirect=True)`.
    """
    name = request.param
    native = name in jitgen.supported_isas()
    if ceiling := request.config.getoption("--emulate-above"):
        native &= isa_named(name).features <= isa_named(ceiling).features
    with jitgen.use_isa(name, emulate=not native):
        yield name


@pytest.fixture
def where_int16_pays():
    """A level on which `precision="high"` multiplies all but the smallest layers in int16."""
    with jitgen.use_isa("avx2", emulate="avx2" not in jitgen.supported_isas()):
        yield


@pytest.fixture(params=SIDES)
def guard(request, monkeypatch):
    """A function that copies an array against a guard page: in front, then behind.

    The arrays that operators allocate are guarded on the same side.
    """
    guard_allocations(monkeypatch, request.param)
    return functools.partial(guarded, side=request.param)
