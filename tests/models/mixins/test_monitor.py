"""`monitor` and `contributions`: against dense oracles, and uniform in healthy rows that no model describes exactly."""

import pickle
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from sklearn.base import clone
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.operations.update import LATEST

MODELS = [sfa.PCA(3), sfa.PPCA(3, standardize=True), sfa.FactorAnalysis(3, rotation="oblimin")]


def sensors(rows, seed, missing=0.0, width=20, weak=0):
    """Three strong sources, some `weak` ones that a model leaves out, and noise that differs between sensors."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    mixing = fixed.normal(size=(3 + weak, width)) * np.r_[3, 2, 2, [0.4] * weak][:, None]
    values = rng.normal(size=(rows, 3 + weak)) @ mixing + rng.normal(size=(rows, width)) * fixed.uniform(
        0.5, 1.5, width
    )
    return np.where(rng.random(values.shape) < missing, np.nan, values + 50)


def distance_from_uniform(found):
    return scipy.stats.kstest(found.p_value, "uniform").statistic


@pytest.mark.parametrize("missing", [0, 0.4])
@pytest.mark.parametrize("weak", [0, 4])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_healthy_rows_have_uniform_p_values_and_standard_residuals(model, weak, missing):
    model = clone(model).fit(sensors(4000, 1, weak=weak))
    new = sensors(4000, 2, missing, weak=weak)
    assert distance_from_uniform(model.monitor(new)) < 0.04
    assert_allclose(np.nanstd(model.contributions(new), axis=0), 1, atol=0.25 if missing else 0.05)


@pytest.mark.parametrize("solver", ["tsqr", "krylov", "gram"])
def test_wide_data_is_calibrated_by_its_own_rows_or_by_healthy_ones(solver):
    training, healthy, new = (sensors(400, seed, width=1100, weak=10) for seed in (1, 2, 3))
    model = sfa.PCA(3, solver=solver).fit(training)
    assert distance_from_uniform(model.monitor(new)) < 0.08
    assert distance_from_uniform(model.monitor(new, reference=healthy)) < 0.1


def test_the_distances_are_the_textbook_s():
    training, new = sensors(500, 1), sensors(9, 2)
    pca = sfa.PCA(3).fit(training)
    found = pca.monitor(new)
    assert_allclose(found.t2, (pca.transform(new) ** 2 / pca.explained_variance_).sum(axis=1))
    assert_allclose(found.spe, ((new - pca.reconstruct(new)) ** 2).sum(axis=1))
    model = sfa.FactorAnalysis(3, tol=1e-13).fit(training)
    new[np.arange(20) < 2 * np.arange(9)[:, None]] = np.nan
    uncalibrated = model.contributions(new) * np.sqrt(model._monitor().inflation)
    for row, t2, blame in zip(new, model.monitor(new).t2, uncalibrated, strict=True):
        seen = ~np.isnan(row)
        precision = np.linalg.inv(model.get_covariance()[np.ix_(seen, seen)])
        slopes, loadings = precision @ (row - model.mean_)[seen], model.components_[:, seen]
        assert_allclose(blame[seen], slopes / np.sqrt(precision.diagonal()), rtol=1e-4)
        assert_allclose(t2, slopes @ loadings.T @ np.linalg.solve(loadings @ precision @ loadings.T, loadings @ slopes))


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_a_fault_is_found_and_blamed_and_a_lost_sensor_is_none(model):
    training, new = sensors(2000, 1), sensors(6, 2)
    training[:, 0] = new[:, 0] = 7.1
    model = clone(model).fit(training.astype("f4"))
    new[0, 0] = 7.2
    new[1, 5] += 15
    new[2, 1:] = new[3, :10] = new[4] = np.nan
    p_value, blame = model.monitor(new).p_value.values, model.contributions(new)
    assert p_value[0] == 0
    assert blame[0, 0] == np.inf
    assert p_value[1] < 1e-6
    assert np.abs(blame[1]).argmax() == 5
    assert (p_value[[2, 3, 5]] > 0.01).all()
    assert np.isnan(p_value[4])
    assert np.array_equal(np.isnan(blame), np.isnan(new))


def test_by_command_on_anomalies_of_a_grid(tmp_path):
    time = xr.date_range("2000", periods=240, freq="MS")
    values = sensors(240, 1) + 30 * np.cos(time.month.values)[:, None]
    values[:, 3] = np.nan
    values[:, 4] = 0.1 * time.month
    data = xr.Dataset({"sst": (("time", "y", "x"), values.reshape(-1, 4, 5), {"units": "K"})}, {"time": time})
    sfa.PCA(3, climatology="month").fit(data).save(tmp_path / "model")
    data.sst[100, 2, 2] += 20
    sfa.write(data, tmp_path / "data.nc")
    for name in ("monitor", "contributions"):
        arguments = [name, *(str(tmp_path / item) for item in ("model", "data.nc")), "-o", str(tmp_path / name)]
        assert CliRunner().invoke(app, arguments).exit_code == 0
    p_value, blame = xr.open_zarr(tmp_path / "monitor").p_value.load(), xr.open_zarr(tmp_path / "contributions").sst
    assert list(p_value.time[p_value < 1e-6]) == [time[100]]
    assert blame.units == "1"
    assert abs(blame[100]).fillna(0).values.argmax() == 12


def test_a_fit_with_gaps_learns_each_feature_s_noise():
    scales = np.logspace(-1, 1, 20)
    model = sfa.PPCA(3).fit(sensors(2000, 1, 0.01) * scales)
    healthy, new = (sensors(3000, seed) * scales for seed in (2, 3))
    for reference in (None, healthy):
        assert model.monitor(new, reference).alarm.mean() < 0.025
        assert_allclose(model.contributions(new, reference).std(axis=0), 1, atol=0.1)
    with pytest.raises(ValueError, match="at least 20 rows"):
        model.monitor(new, healthy[:3])


def heavy(rows, seed):
    return sensors(rows, seed) + np.random.default_rng(seed + 9).standard_t(4, (rows, 20))


@pytest.mark.parametrize("missing", [0, 0.3])
def test_each_limit_is_passed_at_the_level(missing):
    found = sfa.FactorAnalysis(3).fit(sensors(2000, 1)).monitor(sensors(6000, 2, missing), level=0.05)
    for passed in (found.alarm, found.t2 > found.t2_limit, found.spe > found.spe_limit):
        assert 0.035 < passed.mean() < 0.07
    with pytest.raises(ValueError, match="between 0 and 1"):
        sfa.PCA(3).fit(sensors(50, 1)).monitor(sensors(5, 2), level=5)


def test_the_calibration_depends_on_neither_chunks_nor_batches_nor_saving(tmp_path):
    training, new = heavy(5000, 1), heavy(200, 2)
    model = sfa.PPCA(3).fit(training)
    model.save(tmp_path / "model")
    grown = sfa.PPCA(3)
    for batch in np.array_split(training, 7):
        grown.partial_fit(batch)
    others = [
        sfa.PPCA(3).fit(da.from_array(training, (333, 20))),
        sfa.PPCA(6).fit(training).keep(3),
        model.rotate("oblimin"),
        grown,
        sfa.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
    ]
    for other in others:
        assert_allclose(other.monitor(new).to_array(), model.monitor(new).to_array(), rtol=1e-5)
    assert len(pickle.dumps(model)) < training[:200].nbytes


def test_heavy_tails_stay_usual_as_a_saved_model_goes_on(tmp_path):
    sfa.PCA(5).fit(heavy(2000, 1)).save(tmp_path / "model")
    new = heavy(10000, 3)
    for model in (sfa.load(tmp_path / "model").partial_fit(heavy(100, 2)), sfa.load(tmp_path / "model").keep(3)):
        p_value = model.monitor(new).p_value
        assert 0.003 < (p_value < 0.01).mean() < 0.02
        assert (p_value < 1e-6).mean() < 5e-4


def test_one_wild_training_row_does_not_blind_the_monitor():
    training, new = sensors(2000, 1), sensors(1000, 2)
    training[700, 3] += 300
    new[:100, 5] += 15
    alarm = sfa.PCA(4).fit(training).monitor(new).alarm
    assert alarm[:100].mean() > 0.95
    assert alarm[100:].mean() < 0.03


def test_a_trend_is_less_sure_beyond_its_period():
    time = xr.date_range("2000", periods=300, freq="MS")
    data = xr.DataArray(sensors(300, 1, width=300), {"time": time}, ("time", "x"))
    assert sfa.PCA(3, detrend=True).fit(data[:100]).monitor(data[100:]).alarm.mean() < 0.04


def test_a_plant_alarms_seldom_when_healthy_and_always_when_not(shared):
    training, healthy, *faults = (
        pd.read_csv(shared / f"process/tep_{name}.csv.gz") for name in ("d00_train", "d00_test", "d01_test", "d04_test")
    )
    model = sfa.PCA(11, standardize=True).fit(training)
    assert model.monitor(healthy).alarm.mean() < 0.04
    assert all(model.monitor(fault[160:]).alarm.mean() > 0.9 for fault in faults)


def test_a_model_of_a_summary_asks_for_a_reference():
    model = sfa.PPCA(3).fit(sensors(500, 1)).fit(sfa.summarize(sensors(500, 1)))
    new, healthy = sensors(1000, 2, 0.1), sensors(1000, 3)
    for method in (model.monitor, model.contributions, partial(model.impute, return_std=True)):
        with pytest.raises(sfa.DoubtError, match="reference="):
            method(new)
        method(new, reference=healthy)
    assert distance_from_uniform(model.monitor(new, healthy)) < 0.08


def test_the_best_of_a_selection_and_an_update_s_model_are_calibrated(tmp_path):
    training, new = heavy(1000, 1), heavy(200, 2)
    expected = sfa.PPCA(3).fit(training).monitor(new).p_value
    assert_allclose(sfa.select(sfa.PPCA(), training, "bic", n_components=[1, 3]).best.monitor(new).p_value, expected)
    store = zarr.create_array(tmp_path / "rows.zarr", data=training)
    for _ in range(2):
        sfa.update(sfa.PPCA(3), tmp_path / "rows.zarr", tmp_path / "state", score=True)
        store.append(new[:5])
    assert_allclose(sfa.load(tmp_path / "state" / LATEST).monitor(new).p_value, expected, atol=0.05)
