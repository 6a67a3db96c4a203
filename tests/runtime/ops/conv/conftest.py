import math

import pytest

from jitgen.kernels.conv.config import Path
from jitgen.kernels.conv.transforms import Transform
from jitgen.runtime.machine.cache import forget_plans
from jitgen.runtime.ops.conv import algorithms, blocking, core, weight_gradient


@pytest.fixture(params=[path.name.lower() for path in Path])
def path(request, monkeypatch):
    """Each path in turn, by name, taken whether or not it is the fastest.

    A test may also ask for "spread_planes", the planar path when it spreads.
    """
    chosen = Path.__members__.get(request.param.upper(), Path.PLANAR)

    def with_this_path(layer, dimensions, _isa, as_is, _last):
        spreads_planes = as_is and request.param == "spread_planes"
        layer = layer._replace(path=chosen, spreads_planes=spreads_planes)
        taps = math.prod(dimension.taps for dimension in dimensions)
        return layer._replace(taps=taps) if layer.spreads else layer

    monkeypatch.setattr(core, "with_best_path", with_this_path)
    monkeypatch.setattr(core, "with_best_algorithm", lambda layer, *_: layer)
    forget_plans()
    yield request.param
    forget_plans()


@pytest.fixture
def block_bytes(monkeypatch):
    """A function that sets the size of blocks, so that small images are cut up too."""

    def limit(size):
        monkeypatch.setattr(blocking, "cache_bytes", lambda: size)
        monkeypatch.setattr(blocking, "_LARGEST_BLOCK_BYTES", size)
        forget_plans()

    yield limit
    forget_plans()


@pytest.fixture
def use_transforms(monkeypatch):
    """A function that makes every call use these transforms, on the axes that can."""

    def use(*transforms, int16_run=0):
        def with_these(layer, dimensions, isa, *_):
            chosen = tuple(
                Transform() if d.stride > 1 and d.spacing > 1 else transform
                for d, transform in zip(dimensions, transforms, strict=True)
            )
            method = algorithms.method_of(dimensions, chosen)
            if int16_run and (isa.avx2 or not isa.avx):  # AVX has no integer vectors of its width
                method = method._replace(run_depth=int16_run, in_int16=True)
                return layer._replace(toom_cook=method)
            if layer.depth % 16 == 0:
                method = method._replace(run_depth=4)
            return layer._replace(toom_cook=method if method.points > 1 else None)

        for module in core, weight_gradient:
            monkeypatch.setattr(module, "with_best_path", lambda layer, *_: layer)
            monkeypatch.setattr(module, "with_best_algorithm", with_these)
        monkeypatch.setattr(algorithms, "suits_image", lambda layer, *_: bool(layer.toom_cook))
        forget_plans()

    yield use
    forget_plans()
