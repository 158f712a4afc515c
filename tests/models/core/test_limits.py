import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from tests.planted import hide, linear

COVER = hide(np.clip(50 + 30 * (linear() - linear().mean(axis=0)), 0, 100), 0.3)


@pytest.mark.parametrize("model", [sfa.PPCA(3), sfa.FactorAnalysis(3), sfa.MixtureOfFactorAnalyzers(2, 2, n_init=1)])
def test_bounds_hold_the_fills_and_leave_what_was_observed(model):
    free, deviation = model.fit(COVER).impute(COVER, return_std=True)
    assert free.min() < 0 < 100 < free.max()
    for bounds in ((10, 90), (None, 90), (10, None)):
        held, same = model.impute(COVER, return_std=True, bounds=bounds)
        assert_allclose(held, np.where(np.isnan(COVER), np.clip(free, *bounds), COVER))
        assert_array_equal(same, deviation)


@pytest.mark.parametrize(
    ("attrs", "encoding"),
    [
        ({"valid_range": [0.0, 100.0]}, {}),
        ({"valid_min": 0.0, "valid_max": 100.0}, {}),
        ({"valid_range": np.int16([0, 10_000])}, {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}),
    ],
)
@pytest.mark.parametrize(
    "opening", [str, sfa.open_data, xr.load_dataset, lambda path: xr.open_dataset(path, chunks={})]
)
def test_a_declared_valid_range_is_the_default(attrs, encoding, opening, tmp_path):
    cover = xr.Dataset({"ice": (("time", "x"), COVER, attrs), "free": (("time", "x"), COVER)})
    cover.to_netcdf(tmp_path / "ice.nc", encoding={"ice": encoding})
    data = opening(tmp_path / "ice.nc")
    model = sfa.PPCA(3, n_init=1).fit(data)
    filled = model.impute(data).compute()
    assert_allclose([filled.ice.min(), filled.ice.max()], [0, 100], atol=1e-5)
    assert filled.free.min() < 0
    assert model.impute(data, bounds=(None, None)).ice.min() < 0


@pytest.mark.parametrize("bounds", [5, (1, 0), (0, 1, 2), ("a", "b"), (np.nan, 1)])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="bounds must be"):
        sfa.PPCA(1).fit(linear()).impute(COVER, bounds=bounds)
