import weakref
from collections import OrderedDict

import pytest

from jitgen.runtime.machine import cache


@pytest.fixture
def empty_cache(monkeypatch):
    """A function that starts the kernel cache afresh. What the test adds is gone after it."""

    def empty():
        monkeypatch.setattr(cache, "_recent", OrderedDict())
        monkeypatch.setattr(cache, "_alive", weakref.WeakValueDictionary())
        cache.forget_plans()

    empty()
    yield empty
    empty()
