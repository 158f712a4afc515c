"""Results say what they are: a `long_name`, the right `units`, and nothing that was true only of the input."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa

ATTRS = {"units": "K", "long_name": "air {temperature}", "standard_name": "air_temperature", "actual_range": [1, 2]}
POWERS = {"1": 0, "K": 1, "K^2": 2, "K^-1": -1}


@pytest.fixture(scope="module")
def air():
    generator = np.random.default_rng(0)
    values = generator.laplace(size=(120, 2)) @ generator.normal(size=(2, 8)) + 0.5 * generator.normal(size=(120, 8))
    values[:40] += 20 * generator.normal(size=8)
    time = xr.date_range("2000", periods=120, freq="MS")
    return xr.DataArray(values.reshape(-1, 2, 4), {"time": time}, ("time", "y", "x"), "air", ATTRS)


def results(model, X):
    model = model.fit(X, X.isel(y=0) + X.isel(y=1)).fields_[0] if isinstance(model, sfa.MCA | sfa.CCA) else model.fit(X)
    kinds = {f"{kind} pattern": model.patterns(kind) for kind in ("component", "regression", "correlation", "mean")}
    return {**model.to_dataset(), **kinds, "scores": model.transform(X)}


@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.parametrize(
    "model",
    [
        sfa.PCA(2),
        sfa.PCA(2, whiten=True),
        sfa.PCA(2, rotation="promax"),
        sfa.PCA(2, standardize=True),
        sfa.PPCA(2),
        sfa.FactorAnalysis(2),
        sfa.ICA(2),
        sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1, tol=0, max_iter=3),
        sfa.MCA(2),
        sfa.CCA(2, n_pcs=3),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_each_result_scales_with_the_data_as_its_units_say(model, air):
    found = results(model, air)
    larger = results(model, (4 * air).assign_attrs(ATTRS))
    for name, result in found.items():
        assert result.attrs["long_name"], name
        assert set(result.attrs) <= {"long_name", "units"}, name
        if "units" in result.attrs:
            expected = 4.0 ** POWERS[result.units] * result
            assert_allclose(larger[name], expected, rtol=0.02, atol=0.02 * float(abs(expected).max()), err_msg=name)
    assert all("units" in found[name].attrs for name in ("scores", "components", "component pattern", "mean"))


def test_scores_of_mixed_variables_have_no_units_and_their_patterns_their_own(air):
    both = xr.Dataset({"air": air, "wind": (air[:, 0] ** 2 / 20).assign_attrs(units="m s-1")})
    model = both.fa.pca(2, standardize=False)
    assert "units" not in model.transform(both).attrs
    assert model.to_dataset().feature_variance_wind.units == "(m s-1)^2"
    assert model.patterns("regression").air.long_name == "change in air {temperature} for one deviation of the score"


def test_only_the_input_s_own_quantity_keeps_its_standard_name(air):
    model = sfa.PPCA(2).fit(air)
    scores = model.transform(air)
    filled, deviation = model.impute(air, return_std=True)
    for same in (filled, model.reconstruct(air), model.inverse_transform(scores)):
        assert same.standard_name == "air_temperature"
    anomalies = sfa.PCA(2, climatology="month").fit(air).inverse_transform(scores)
    for other in (deviation, anomalies, model.inverse_transform(scores.sel(component=[1]))):
        assert set(other.attrs) == {"long_name", "units"}
    assert anomalies.attrs == {"long_name": "anomaly of air {temperature}", "units": "K"}


def test_the_mean_pattern_is_that_of_each_cluster(air):
    means = sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1, tol=1e-2).fit(air).patterns("mean")
    assert means.dims == ("cluster", "y", "x")
    assert_allclose(means.sortby("cluster"), [air[40:].mean("time"), air[:40].mean("time")], atol=1e-6)
    assert_allclose(air.fa.pca(1).patterns("mean"), air.mean("time"))
