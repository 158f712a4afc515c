"""What an update's state remembers: only the leading directions, mostly the recent rows, or another model's rows."""

import json
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from tests.unattended.helpers import cli


def grid(steps=240, shape=(10, 30)):
    """A slowly falling spectrum, with a seasonal cycle and some land."""
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(steps, 80)) / np.arange(1, 81)) @ rng.normal(size=(80, np.prod(shape)))
    time = xr.date_range("2000", periods=steps, freq="MS")
    values += 0.05 * rng.normal(size=values.shape) + np.outer(np.cos(time.month), rng.normal(size=values.shape[1]))
    values[:, :17] = np.nan
    coords = {"time": time, "lat": np.linspace(-60, 60, shape[0])}
    return xr.Dataset({"sst": (("time", "lat", "lon"), values.reshape(-1, *shape))}, coords)


def follow(estimator, held_back, **options):
    records = [sfa.update(estimator, "in.zarr", "state", holdback=rows, **options).published for rows in held_back]
    return sfa.load("state/latest.zarr"), records


@pytest.mark.parametrize(
    "estimator",
    [
        sfa.PCA(3, feature_weights="coslat"),
        sfa.PPCA(3, standardize=True),
        sfa.PCA(3, climatology="season", detrend=True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_truncated_state_stays_close_to_a_refit_and_says_that_it_is_approximate(estimator):
    sfa.write(grid(), "in.zarr")
    model, records = follow(estimator, [90, 30, 0], keep_rank=24)
    exact = clone(estimator).fit(grid())
    assert [record["approximate"] for record in records] == [False, True, True]
    assert "approximate" in model.summary()
    assert len(model.summary_.moments.scatter.matrix) <= 24 + 5
    assert_allclose(model.explained_variance_ratio_, exact.explained_variance_ratio_, rtol=2e-3)
    assert_allclose(model.align_to(exact).congruence_, 1, atol=1e-4)
    assert_allclose(model.feature_variance_, exact.feature_variance_, rtol=1e-9)
    assert_allclose(model.noise_variance_, exact.noise_variance_, rtol=2e-3)
    with pytest.raises(ValueError, match="partial_fit is exact"):
        model.partial_fit(grid())
    rebuilt, (record,) = follow(estimator, [0], keep_rank=24, rebuild=True)
    assert not record["approximate"]
    assert_allclose(rebuilt.explained_variance_ratio_, exact.explained_variance_ratio_, rtol=1e-9)


def test_a_grid_too_wide_for_its_covariance_is_truncated_unasked(reads):
    sfa.write(grid(40, (60, 100)).chunk(time=10), "in.zarr")
    with dask.config.set({"scalable_fa.memory": "600MiB"}):
        with pytest.raises(MemoryError, match="update"):
            sfa.PCA(2).partial_fit("in.zarr")
        with pytest.raises(ValueError, match="integer"):
            follow(sfa.PCA(0.9), [10])
        follow(sfa.PCA(2), [10])
    before = reads.count
    assert "approximate" in cli("update", "in.zarr", "--model", "pca", "-k", 2, "--state", "state").stdout
    assert reads.count - before == 2  # the new block, for its marks and for its moments
    assert len(sfa.load("state/latest.zarr").summary_.moments.scatter.matrix) == 16


@pytest.mark.parametrize("options", [{}, {"keep_rank": 200}], ids=["exact", "truncated"])
def test_a_row_s_weight_halves_with_every_half_life(options):
    data = grid(120, (4, 10))
    sfa.write(data, "in.zarr")
    estimator = sfa.PCA(2, detrend=True)
    model, _ = follow(estimator, [50, 7, 0], half_life=30, **options)
    exact = clone(estimator).fit(data, sample_weight=0.5 ** (np.arange(120)[::-1] / 30))
    assert_allclose(model.explained_variance_, exact.explained_variance_, rtol=1e-8)
    assert_allclose(model.trend_, exact.trend_, atol=1e-8)
    with pytest.raises(ValueError, match="half_life=30"):
        follow(estimator, [0], **options)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("first", [0, 80], ids=["with its rows", "only new rows"])
@pytest.mark.slow
def test_going_on_from_a_saved_model_counts_no_row_twice(first, labelled):
    data = grid(120, (4, 10)).sst
    data = data if labelled else data.values.reshape(120, -1)
    sfa.PCA(2).fit(data[:80]).save("start.zarr")
    sfa.write(data[first:], "in.zarr")
    run = ("update", "in.zarr", "--model", "pca", "-k", 2, "--state", "state", "--start-from", "start.zarr", "--json")
    scored = json.loads(cli(*run, "--frozen", "-q").stdout)["scored"]
    found, start = xr.open_zarr(scored["path"]), sfa.load("start.zarr")
    assert_allclose(found.p_value, start.monitor(data[80:]).p_value)
    assert_allclose(found.contributions, start.contributions(data[80:]), atol=1e-5)
    if first and not labelled:  # nothing tells that these rows are new
        assert "count twice" in cli(*run, code=2).stderr
        run += ("--trust", "seen_rows")
    assert json.loads(cli(*run, "-q").stdout)["published"]["rows_added"] == 40
    assert_allclose(sfa.load("state/latest.zarr").explained_variance_, sfa.PCA(2).fit(data).explained_variance_)


def test_a_start_without_a_covariance_scores_and_goes_on_only_if_its_rows_are_there():
    data = grid(120, (4, 10))
    start = sfa.PCA(2, solver="krylov").fit(data.isel(time=slice(80)))
    sfa.write(data, "in.zarr")
    model, _ = follow(sfa.PCA(2), [0], start_from=start, score=True)
    assert_allclose(model.explained_variance_, sfa.PCA(2).fit(data).explained_variance_)
    sfa.write(data.isel(time=slice(40, None)), "new.zarr")
    with pytest.raises(ValueError, match="keeps no covariance"):
        sfa.update(sfa.PCA(2), "new.zarr", "other", start_from=start)
    assert sfa.update(sfa.PCA(2), "new.zarr", "other").rows == 80
    with pytest.raises(sfa.TryLaterError, match="within the rows"):
        sfa.update(sfa.PCA(2), "new.zarr", "third", start_from=start, sel={"time": ":2005"})


def test_another_state_s_model_knows_its_rows_though_they_have_faded():
    sfa.write(grid(120, (4, 10)).sst.values.reshape(120, -1), "in.zarr")
    follow(sfa.PCA(2), [30], half_life=20)
    outcome = sfa.update(sfa.PCA(2), "in.zarr", "other", half_life=20, start_from="state/latest.zarr")
    assert outcome.published["first_row"] == 90


def test_scores_from_before_monitoring_open_together_with_later_ones():
    sfa.write(grid(60, (4, 10)), "in.zarr")
    follow(sfa.PCA(2), [20, 10, 0], score=True)
    older = min(Path("state/scores").glob("0*"))
    sfa.write(xr.load_dataset(older, engine="zarr")[["scores", "log_likelihood"]], older, overwrite=True)
    with pytest.warns(UserWarning, match="'p_value'.* left out"):
        assert sfa.open_data("state/scores/*.zarr").scores.shape == (20, 2)


@pytest.mark.parametrize(
    ("estimator", "options", "cause"),
    [
        (sfa.FactorAnalysis(2), {"keep_rank": 9}, "pca and ppca"),
        (sfa.PCA(3), {"keep_rank": 2}, "below n_components"),
        (sfa.PCA(3), {"half_life": 0}, "half_life"),
        (sfa.PCA(3), {"start_from": sfa.PPCA(3)}, "fitted PCA"),
    ],
)
def test_bad_arguments(estimator, options, cause):
    sfa.write(grid(20, (4, 10)), "in.zarr")
    with pytest.raises(ValueError, match=cause):
        follow(estimator, [0], **options)
