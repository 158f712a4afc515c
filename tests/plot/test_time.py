"""Plots of lags, forecasts and oscillations, and of a fit under the prior."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa import plot
from tests.models.test_lagged_pairs import X, Y
from tests.plot.test_plot import drawn, field, noise, ticks

GRID = {"lat": [-10.0, 0, 10], "lon": [100.0, 110, 120, 130]}


def record(calendar="standard"):
    """The history, a forecast of six months, and its deviation. The first row of cells is land."""
    time = xr.date_range("2000", periods=106, freq="MS", calendar=calendar)
    whole = xr.DataArray(noise(106, 3, 4), {"time": time, **GRID}, name="sst", attrs={"units": "K"})
    whole = whole.where(whole.lat > -5)
    return whole[:100], whole[100:], abs(whole[100:])


def assert_shows(ax, history, forecast, deviation):
    assert_allclose(ax.lines[0].get_ydata(), history[-36:])
    assert_allclose(ax.lines[1].get_ydata(), forecast)
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(
        np.unique(heights), np.unique([forecast - 1.96 * deviation, forecast + 1.96 * deviation]), atol=1e-3
    )


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_forecast_passes_over_land_and_finds_its_history_by_label(calendar):
    history, forecast, deviation = record(calendar)
    axes = drawn(plot.forecast, forecast, deviation, history[:, ::-1].transpose("lon", ...).chunk(time=10))
    assert len(axes) == 4
    assert_shows(axes[1], history[:, 1, 1], forecast[:, 1, 1], deviation[:, 1, 1])
    assert axes[1].get_title("left") == "sst, lat = 0, lon = 110"
    assert any("2007" in text for text in ticks(axes[-1].xaxis))


def test_a_selection_among_variables():
    history, forecast, deviation = (
        xr.Dataset({"sst": item, "index": item[:, 1, 0].drop_vars(["lat", "lon"])}) for item in record()
    )
    assert drawn(plot.forecast, forecast)[1].get_title("left") == "index"
    (ax,) = drawn(plot.forecast, forecast, deviation, history, select={"variable": "sst", "lat": 10, "lon": 130})
    assert_shows(ax, *(item.sst[:, 2, 3] for item in (history, forecast, deviation)))
    for select, complaint in [
        ({"lat": -10, "variable": "sst"}, "masked"),
        ({"lat": 3}, "no 3"),
        ({"z": 1}, "no feature"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            plot.forecast(forecast, select=select)


def test_forecasts_of_arrays_and_tables():
    history, forecast, deviation = (item[:, 1].values for item in record())
    table = pd.DataFrame(history, pd.date_range("2000", periods=100), list("abcd"))
    for past, select in [(da.from_array(history, 10), [3, 1]), (table, ["d", "b"])]:
        axes = drawn(plot.forecast, forecast, deviation, past, select=select)
        assert_shows(axes[0], history[:, 3], forecast[:, 3], deviation[:, 3])
        assert_array_equal(axes[0].lines[1].get_xdata(), np.arange(100, 106))
    ahead = pd.DataFrame(forecast, pd.date_range("2000-04-10", periods=6), table.columns)
    (ax,) = drawn(plot.forecast, ahead, deviation, table, select="c")
    assert_shows(ax, history[:, 2], forecast[:, 2], deviation[:, 2])
    assert_array_equal(ax.lines[1].get_xdata(), ahead.index)
    with pytest.raises(ValueError, match="deviation has the sizes"):
        plot.forecast(forecast, deviation[:2])


def modes(**attrs):
    waves = xr.DataArray(noise(2, 3, 4) + 1j * noise(3, 3, 4)[1:], {"mode": [0, 1], **GRID})
    variables = {"amplitude": abs(waves).assign_attrs(units="K"), "phase": waves.copy(data=np.angle(waves, deg=True))}
    return xr.Dataset({"period": ("mode", [14.4, np.inf]), "decay": ("mode", [8.0, 2.0]), **variables}, attrs=attrs)


def test_an_oscillation_has_cyclic_colours():
    ((left, right),) = drawn(plot.oscillation, modes(step="3 months"))
    assert_allclose(left.collections[0].get_array(), modes().amplitude[0])
    phase = right.collections[0]
    assert_allclose(phase.get_array(), modes().phase[0])
    assert_allclose(phase.to_rgba(-180), phase.to_rgba(180), atol=0.01)
    assert "period 43.2 months" in left.get_title() and "24 months" in right.get_title()
    assert "no oscillation" in drawn(plot.oscillation, modes().sel(mode=[1]), 1)[0, 0].get_title()
    with pytest.raises(ValueError, match="mode must be one of 0, 1"):
        plot.oscillation(modes(), 2)


def test_an_oscillation_of_several_variables():
    found = modes()
    line = found[["amplitude", "phase"]].isel(lat=0, drop=True).rename(amplitude="amplitude_u_10", phase="phase_u_10")
    axes = drawn(plot.oscillation, found.rename(amplitude="amplitude_sst", phase="phase_sst").merge(line))
    assert axes.shape == (2, 2)
    assert "u_10" in axes[1, 1].get_title() and "14.4 steps" in axes[0, 0].get_title()
    assert_allclose(axes[1, 1].lines[0].get_ydata(), found.phase[0, 0])


@pytest.mark.parametrize(("lags", "count"), [([0, 1, 2, 4, 5, 7], 6), (slice(1, 7), 7)])
def test_every_selected_lag_is_drawn(lags, count):
    model = field({"lag": np.arange(8), **GRID}, level=3, lat=3, lon=4, lag=8).fa.pca(1)
    axes = drawn(plot.patterns, model, select={"lag": lags}, colorbar=False)
    assert axes.size == count
    for ax, pattern in zip(axes.flat, model.patterns()[0, 0].sel(lag=lags).transpose("lag", ...), strict=True):
        assert_allclose(ax.collections[0].get_array(), pattern)


def test_paired_scores_follow_the_lag():
    model = sfa.CCA(1, n_pcs=2, lag=3, climatology="month", detrend=True).fit(X, Y)
    (ax,) = drawn(plot.paired_scores, model, X, Y)
    assert_allclose(np.corrcoef([line.get_ydata() for line in ax.lines[1:]])[0, 1], model.correlations_[0])
    assert_array_equal(ax.lines[2].get_xdata(), X.time[:-3])


def test_the_report_and_its_curve_state_the_same_figures_under_the_prior(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 8)) + 0.3 * rng.normal(size=(40, 8))
    values[rng.random(values.shape) < 0.3] = np.nan
    model = sfa.PPCA(2, bayesian=True).fit(values)
    page = sfa.report(model, tmp_path / "page.html").read_text()
    bound, likelihood = drawn(plot.convergence, model).lines
    assert_allclose(likelihood.get_ydata(), model.score(values))
    assert bound.get_ydata()[-1] < likelihood.get_ydata()[0]
    for line in (bound, likelihood):
        figure = f"{line.get_ydata()[-1]:.6g}"
        assert figure in page and figure in line.get_label()
