import pytest

import jitgen
from jitgen.runtime.machine import threads


def pytest_generate_tests(metafunc):
    if "native_isa" in metafunc.fixturenames and metafunc.config.getoption("--fuzz"):
        metafunc.parametrize("native_isa", jitgen.supported_isas(), indirect=True)


@pytest.fixture
def native_isa(request):
    """The active level, or under `make fuzz` each native one. Emulation has only one thread."""
    with jitgen.use_isa(getattr(request, "param", jitgen.active_isa())):
        yield


@pytest.fixture(autouse=True)
def restore_the_thread_count(monkeypatch):
    monkeypatch.setattr(threads, "_requested", None)
