"""An array-like reduces to the values that NumPy gives it, or is refused."""

import array

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import jitgen
from tests.runtime.ops.reduce.oracle import NAMES

pytestmark = pytest.mark.filterwarnings("ignore:.*not implemented by Dask:FutureWarning")

WHOLE = np.random.default_rng(0).uniform(0.5, 1.5, (300, 3)).astype(np.float32)
GAPPY = np.where(np.eye(300, 3) > 0, np.float32("nan"), WHOLE)
MASKED = np.ma.masked_array(WHOLE, np.isnan(GAPPY))


class Wrapper:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class SkipsByProtocol(Wrapper):
    def __array_function__(self, function, types, args, kwargs):
        return function(np.ma.masked_invalid(self.values), **kwargs)


class SkipsByMethod(Wrapper):
    """Its method lacks the arguments that NumPy passes."""

    def mean(self):
        return np.nanmean(self.values)


class Doubles(np.ndarray):
    def sum(self, *args, **kwargs):
        return 2 * np.asarray(self).sum(*args, **kwargs)


class SumsAccurately(Wrapper):
    def sum(self, axis=None, out=None):
        return self.values.sum(axis, np.float64)


ALL_BUT_NORM = set(NAMES) - {"vector_norm"}
# Each array-like, and the functions that must refuse it.
CASES = {
    "list": (GAPPY.tolist(), ()),
    "buffer": (array.array("i", [3, -1, 4]), ()),
    "__array__": (Wrapper(GAPPY), ()),
    "matrix": (GAPPY.view(np.matrix), ()),
    "Series": (pd.Series(WHOLE[:, 0]), ()),
    "Series with NaN": (pd.Series([4, np.nan, 8]), ALL_BUT_NORM),
    "Index with NaN": (pd.Index([4, np.nan, 8]), {"max", "min"}),
    "nullable": (pd.Series([4, 6, 8], dtype="Int64"), ()),
    "nullable with NA": (pd.Series([4, None, 8], dtype="Float64"), ALL_BUT_NORM),
    "ordered categories": (pd.Series(pd.Categorical([1, 2, 3], [2, 3, 1], True)), {"max", "min"}),
    "DataFrame": (pd.DataFrame(WHOLE), ()),
    "DataFrame with NaN": (pd.DataFrame(GAPPY), ALL_BUT_NORM),
    "DataArray": (xr.DataArray(WHOLE), ()),
    "DataArray with NaN": (xr.DataArray(GAPPY), ALL_BUT_NORM),
    "chunked DataArray": (xr.DataArray(WHOLE).chunk(100), ()),
    "Dask with NaN": (da.from_array(GAPPY, 100), ()),
    "Dask, nothing masked": (da.ma.masked_invalid(da.from_array(WHOLE, 100)), ()),
    "Dask, masked": (da.from_array(np.ma.masked_invalid(GAPPY), 100), ALL_BUT_NORM),
    "masked": (MASKED, NAMES),
    "protocol": (SkipsByProtocol(WHOLE), ()),
    "protocol with NaN": (SkipsByProtocol(GAPPY), ALL_BUT_NORM),
    "method": (SkipsByMethod(WHOLE), ()),
    "method with NaN": (SkipsByMethod(GAPPY), {"mean"}),
    "subclass": (WHOLE.view(Doubles), {"sum"}),
    "other rounding": (SumsAccurately(WHOLE), ()),
    "tensor": (torch.from_numpy(GAPPY), ()),
}


@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=[pytest.mark.linux] * (n == "tensor")) for n in CASES]
)
def test_an_array_like_gives_its_elements_result_unless_numpy_gives_another(case):
    a, refusing = CASES[case]
    for name in NAMES:
        function = getattr(jitgen, name)
        numpys = np.linalg.vector_norm if name == "vector_norm" else getattr(np, name)
        for options in {"axis": 0}, {"axis": 0, "out_dtype": np.float64}:
            if name in refusing:
                with pytest.raises(TypeError, match=r"np.asarray\(a\)|filled"):
                    function(a, **options)
                continue
            found = function(a, **options)
            np.testing.assert_array_equal(found, function(np.asarray(a), **options))
            try:
                expected = numpys(a, axis=0)
            except (TypeError, ValueError, NotImplementedError):
                continue
            np.testing.assert_allclose(np.ravel(found), np.ravel(np.asarray(expected)), 1e-4)


def test_a_dask_array_is_computed_once():
    computed = []
    a = da.ones(4, chunks=4).map_blocks(lambda x: computed.append(x) or x, meta=np.ones(0))
    assert jitgen.sum(a) == 4 and len(computed) == 1


def test_a_bad_argument_keeps_its_own_error():
    with pytest.raises(np.exceptions.AxisError):
        jitgen.sum(pd.Series([4, np.nan]), axis=1)
    with pytest.raises(TypeError, match="a's dtype must be"):
        jitgen.sum(pd.Series(["a", "b"]))
