"""Has jitgen run the small modules of these tests, and fails a test that PyTorch runs unasked."""

import pytest
import torch

from jitgen.interop.torch import costs, fallback


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("error:PyTorch runs"), append=False)


@pytest.fixture(autouse=True)
def fresh_state(request, monkeypatch):
    torch.manual_seed(0)
    fallback.report_backward.cache_clear()
    if "cost_rule" not in request.fixturenames:
        for rule in ("recurrence_is_slower", "convolution_is_slower"):
            monkeypatch.setattr(costs, rule, lambda *_, **__: False)


@pytest.fixture
def cost_rule():
    """Leaves the calls that are too small for jitgen to PyTorch, as users have it."""
