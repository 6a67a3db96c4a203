"""Has jitgen run the small modules of these tests, and fails a test that PyTorch runs unasked."""

from contextlib import nullcontext

import pytest
import torch

from jitgen.benchmarks.torch_costs import without_rule
from jitgen.interop.torch import fallback


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("error:PyTorch runs"), append=False)


@pytest.fixture(autouse=True)
def fresh_state(cost_rule):
    torch.manual_seed(0)
    fallback.report_backward.cache_clear()
    with nullcontext() if cost_rule else without_rule():
        yield


@pytest.fixture
def cost_rule():
    """Parametrize this with True to have PyTorch run the small calls, as it does for users."""
    return False
