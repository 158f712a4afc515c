"""Base periods, data that holds anomalies or has a climatology of its own, and the doubts about those."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from sklearn.base import clone
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from tests.models.core.test_anomalies import archive, by_hand

BASE = ("1992", "1997-06")
BASE_ROWS = slice(24, 90)


def monthly_anomalies(data, rows=slice(None)):
    return (data.groupby("time.month") - data[rows].groupby("time.month").mean()).drop_vars("month")


def on_base(data, climatology, degree):
    """The anomalies about the whole record's trend and the base period's climatology."""
    return by_hand(by_hand(data, climatology, degree), climatology, 0, fitted=BASE_ROWS)


def assert_same_scores(found, expected, atol=1e-5):
    assert_allclose(np.abs(found), np.abs(expected), atol=atol)


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "krylov"])
@pytest.mark.parametrize(("climatology", "degree", "calendar"), [("month", 0, "standard"), ("harmonic", 2, "360_day")])
def test_a_base_period_gives_the_climatology(solver, climatology, degree, calendar):
    data = archive(calendar=calendar)
    model = sfa.PCA(3, climatology=climatology, detrend=degree, base_period=BASE, solver=solver)
    model.fit(data.chunk(time=20))
    anomalies = on_base(data, climatology, degree)
    expected = sfa.PCA(3).fit(anomalies)
    assert_allclose(model.mean_, expected.mean_, atol=1e-7)
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-6)
    assert_same_scores(model.transform(data), expected.transform(anomalies), 1e-4)
    assert_allclose(model.transform(data, anomalies="own"), model.transform(data), atol=1e-7)


@pytest.mark.filterwarnings("ignore:.*no value within base_period")
def test_a_base_period_in_batches_that_are_saved_between(tmp_path):
    data = archive()
    whole = sfa.PCA(3, climatology="month", detrend=True, base_period=BASE).fit(data)
    model = clone(whole).partial_fit(data[:5]).partial_fit(data[5:60])
    model.save(tmp_path / "model", keep_rows=True)
    model = sfa.load(tmp_path / "model").partial_fit(data[60:])
    assert model.base_period == BASE
    assert_allclose(model.transform(data), whole.transform(data), atol=1e-7)
    with pytest.raises(ValueError, match="another base_period"):
        model.set_params(base_period=None).partial_fit(data)


def test_a_base_period_in_updates(tmp_path):
    data = archive()
    model = sfa.PCA(3, climatology="month", base_period=BASE)
    for number, rows in enumerate((slice(70), slice(70, None))):
        data[rows].to_netcdf(tmp_path / f"sst_{number}.nc")
        sfa.update(model, str(tmp_path / "sst_*.nc"), tmp_path / "state")
    assert_allclose(sfa.load(tmp_path / "state/latest.zarr").climatology_, clone(model).fit(data).climatology_)
    with pytest.raises(ValueError, match="base_period"):
        sfa.update(model.set_params(base_period=None), str(tmp_path / "sst_*.nc"), tmp_path / "state")


def test_an_update_scores_a_plant_that_has_stopped(tmp_path):
    data = archive()
    for number, rows in enumerate((data[:120], (data - data.mean("time"))[120:])):
        rows.to_netcdf(tmp_path / f"sst_{number}.nc")
        sfa.update(sfa.PPCA(3), str(tmp_path / "sst_*.nc"), tmp_path / "state", score=True)
    (scores,) = (tmp_path / "state/scores").glob("*.zarr")
    assert (xr.open_zarr(scores, consolidated=False).p_value < 1e-6).all()


def test_a_base_period_counts_in_a_checkpoint_however_it_is_spelt(tmp_path):
    for spelt in (("1992", "1997"), [1992, 1997]):
        sfa.PCA(2, climatology="month", base_period=spelt).fit(archive(), checkpoint=tmp_path)
    with pytest.raises(ValueError, match="base_period"):
        sfa.PCA(2, climatology="month", base_period=BASE).fit(archive(), checkpoint=tmp_path)


@pytest.mark.parametrize("kind", [sfa.MCA, sfa.CCA])
def test_two_fields_with_a_base_period(kind, tmp_path):
    data = archive()
    fields = (data[:, :2], data[:, 2:])
    options = {"n_pcs": 3} if kind is sfa.CCA else {}
    kind(2, climatology="month", base_period=BASE, **options).fit(*fields).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    anomalies = [monthly_anomalies(field, BASE_ROWS) for field in fields]
    expected = kind(2, **options).fit(*anomalies).transform(*anomalies)
    assert_allclose(model.transform(*fields), expected, atol=1e-7)
    assert_allclose(model.transform(*anomalies, anomalies=True), expected, atol=1e-7)
    assert_allclose(model.transform(fields[0] + 5, anomalies="own"), expected[0], atol=1e-7)
    assert 0 < model.explained_variance_of(Y=fields[1])[0] < 1


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_feature_that_began_after_the_base_period(solver):
    data = archive()
    data[:100, 1, 1] = np.nan
    with pytest.warns(UserWarning, match="1 feature.*no value within base_period"):
        model = sfa.PCA(2, climatology="month", base_period=BASE, missing="mean", solver=solver).fit(data)
    assert_allclose(model.climatology_[:, 6], data[:, 1, 1].groupby("time.month").mean())
    assert_allclose(model.climatology_[:, 7], data[BASE_ROWS, 1, 2].groupby("time.month").mean())


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"base_period": ("1950", "1960")}, "No sample lies within"),
        ({"base_period": ("1992-01", "1992-10")}, "has the month 11"),
        ({"base_period": "1992"}, "a first and a last"),
        ({"base_period": ("1992-13", None)}, "a first and a last"),
        ({"base_period": BASE, "climatology": None}, "Name one"),
    ],
)
def test_base_periods_that_are_refused(options, text):
    with pytest.raises(ValueError, match=text):
        sfa.PCA(2, **{"climatology": "month"} | options).fit(archive())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis, sfa.ICA])
@pytest.mark.parametrize("climatology", [None, "month"])
def test_anomalies_are_a_doubt_until_they_are_declared(kind, climatology):
    data = archive()
    model = kind(2, climatology=climatology).fit(data)
    anomalies = monthly_anomalies(data) if climatology else data - data.mean("time")
    for given in (anomalies, anomalies[:1], anomalies.chunk(time=7)):
        with pytest.raises(sfa.DoubtError, match="looks like anomalies"):
            model.transform(given).compute()
    with pytest.raises(sfa.DoubtError, match="looks like raw values"):
        model.transform(data, anomalies=True)
    with dask.config.set({"scalable_fa.trust": ["anomalies"]}):
        model.transform(anomalies)
    right = model.transform(data)
    assert_allclose(model.transform(anomalies.drop_vars("time").chunk(time=40), anomalies=True), right, atol=1e-7)
    assert_allclose(model.transform(data - 273, anomalies="own"), right, atol=1e-7)
    assert_allclose(model.reconstruct(anomalies, anomalies=True) - anomalies, model.reconstruct(data) - data, atol=1e-7)


def test_rows_of_unknown_number():
    values = archive().values.reshape(150, -1)
    model = sfa.PCA(2).fit(values)
    lazy = da.from_array(values - values.mean(axis=0), (40, -1))
    lazy = lazy[lazy[:, 0] < 1e9]
    with pytest.raises(sfa.DoubtError, match="looks like anomalies"):
        model.transform(lazy).compute()
    assert_allclose(model.transform(lazy, anomalies=True), model.transform(values), atol=1e-9)


def test_faults_and_other_climates_are_no_doubt():
    data = archive()
    model = sfa.PPCA(2, climatology="month", detrend=True).fit(data)
    warmer = (data + 6).assign_coords(time=xr.date_range("2030", periods=150, freq="MS"))
    for given in (warmer, data[:1], 0 * data, data.where(data.lon > 1, 0.1), data.where(data.time < data.time[99], 0)):
        model.transform(given)
        model.score(given)
    assert model.monitor(monthly_anomalies(data)).alarm.all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"climatology": "month"}, {"detrend": 2}])
def test_short_red_records_about_zero_raise_no_doubt_next_year(options):
    generator = np.random.default_rng(0)
    time = xr.date_range("2000", periods=38, freq="MS")
    for _ in range(40):
        modes = lfilter([1], [1, -0.98], generator.normal(size=(238, 1)), axis=0)[200:]
        values = modes * generator.normal(size=8) + 0.1 * generator.normal(size=(38, 8))
        data = xr.DataArray(values, {"time": time}, ("time", "x"))
        model = sfa.PCA(1, **options).fit(data[:15])
        for rows in (slice(15, None), slice(26, 27), slice(37, None)):
            model.transform(data[rows])


@pytest.mark.parametrize("kind", [sfa.PCA, sfa.ICA])
def test_a_distant_trend_is_a_doubt_and_its_own_trend_the_cure(kind, tmp_path):
    data = archive()
    kind(2, climatology="month", detrend=True).fit(data).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    control = archive(start="0200-01-01", calendar="noleap")
    with pytest.raises(sfa.DoubtError, match=r"1990 to 2002.* to 200,.*distant_trend"):
        model.transform(control.chunk(time=50))
    expected = model.transform(by_hand(control, "month", 1), anomalies=True)
    assert_allclose(model.transform(control.chunk(time=50), anomalies="own"), expected, atol=1e-7)
    with pytest.raises(ValueError, match="leaves nothing"):
        model.transform(control[:6], anomalies="own")


@pytest.mark.parametrize("options", [{}, {"whiten": True, "standardize": True}, {"rotation": "varimax"}])
def test_the_shares_of_the_training_rows_are_the_models(options):
    model = sfa.PCA(3, climatology="month", feature_weights="coslat", **options).fit(archive())
    assert_allclose(model.explained_variance_of(archive().chunk(time=40)), model.explained_variance_ratio_)


def test_the_shares_of_two_fields_and_of_factors_are_counted_as_in_their_fits():
    data = archive()
    fields = (data[:, :2], data[:, 2:])
    pair = sfa.MCA(2, climatology="month").fit(*fields)
    assert_allclose(pair.explained_variance_of(*fields), pair.explained_variance_ratio_)
    scaled = data * 10.0**data.lon
    factors = sfa.FactorAnalysis(3, climatology="month", detrend=True).fit(scaled)
    assert_allclose(factors.explained_variance_of(scaled), factors.explained_variance_ratio_, rtol=0.05)


def test_the_shares_of_other_rows():
    model = sfa.PCA(3, climatology="month").fit(archive())
    other = archive(90, cycle=2) ** 1.1
    anomalies = np.nan_to_num(monthly_anomalies(other).values.reshape(90, -1))
    expected = (anomalies @ np.nan_to_num(model.components_).T).var(axis=0) / anomalies.var(axis=0).sum()
    assert_allclose(model.explained_variance_of(other, anomalies="own"), expected)


def test_regress_follows_the_model():
    data = archive()
    model = sfa.PCA(2, climatology="month", base_period=BASE).fit(data)
    other = archive(cycle=20)
    expected = model.regress(data, monthly_anomalies(other, BASE_ROWS), anomalies=False)
    assert_allclose(model.regress(data, other).slope, expected.slope, atol=1e-9)


def test_the_flags(tmp_path):
    data = archive()
    data.to_netcdf(tmp_path / "sst.nc")
    monthly_anomalies(data, BASE_ROWS).rename("sst").to_netcdf(tmp_path / "ssta.nc")

    def run(line):
        return CliRunner().invoke(app, line.replace("@", f"{tmp_path}/").split())

    assert run("fit @sst.nc --model pca -k 2 --climatology month --base-period 1992:1997-06 -o @model").exit_code == 0
    assert "--anomalies given" in run("transform @model @ssta.nc -o @refused.nc").output
    expected = sfa.PCA(2, climatology="month", base_period=BASE).fit(data).transform(data)
    for source, flag in (("ssta", "given"), ("sst", "own")):
        assert run(f"transform @model @{source}.nc --anomalies {flag} -o @{flag}.nc").exit_code == 0
        assert_allclose(xr.load_dataset(tmp_path / f"{flag}.nc").scores, expected, atol=1e-7)
