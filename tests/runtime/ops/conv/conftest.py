import math

import pytest

from jitgen.kernels.conv.config import Path
from jitgen.runtime.ops.conv import core


@pytest.fixture(params=[path.name.lower() for path in Path])
def path(request, monkeypatch):
    """Each path in turn, by name, taken whether or not it is the fastest."""
    chosen = Path[request.param.upper()]

    def with_this_path(layer, dimensions, isa):
        taps = math.prod(dimension.taps for dimension in dimensions)
        return layer._replace(path=chosen, taps=taps if chosen is Path.SPREAD else 1)

    monkeypatch.setattr(core, "with_best_path", with_this_path)
    core._prepare.cache_clear()
    yield request.param
    core._prepare.cache_clear()
