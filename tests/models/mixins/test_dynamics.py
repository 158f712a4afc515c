"""Factors with memory, against one dense Gaussian over the whole series and against planted truth."""

import pickle
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from tests.planted import counted, hide, oscillating


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


KINDS = pytest.mark.parametrize("kind", [sfa.PPCA, sfa.FactorAnalysis])


def dated(X, freq="MS", start="1990"):
    dims = ("member", "time", "x")[-X.ndim :]
    return xr.DataArray(X, {"time": pd.date_range(start, periods=X.shape[-2], freq=freq)}, dims, "v", {"units": "K"})


class Dense:
    """The joint Gaussian of a model's scores and features over so many steps, from its public attributes alone."""

    def __init__(self, model, length):
        order, count, _ = model.transition_.shape
        size = order * count
        companion = np.vstack([np.hstack(model.transition_), np.eye(size - count, size)])
        # The noise is that under which the scores have their prior covariance.
        units = np.eye(count * count).reshape(-1, count, count)
        states = [scipy.linalg.solve_discrete_lyapunov(companion, np.pad(unit, (0, size - count))) for unit in units]
        shares = np.linalg.solve(
            np.array(states)[:, :count, :count].reshape(count**2, -1).T, model.prior_covariance_.ravel()
        )
        state = np.tensordot(shares, states, 1)
        lags = [(np.linalg.matrix_power(companion, lag) @ state)[:count, :count] for lag in range(length)]
        steps = range(length)
        self.scores = np.block([[lags[t - s] if t >= s else lags[s - t].T for s in steps] for t in steps])
        scale = np.broadcast_to(1 if model.scale_ is None else model.scale_, model.mean_.shape)
        self.loadings = np.kron(np.eye(length), model.components_.T * scale[:, None])
        noise = np.tile(model.noise_variance_ * scale**2, length)
        self.features = self.loadings @ self.scores @ self.loadings.T + np.diag(noise)
        self.mean = np.tile(model.mean_, length)

    def log_likelihood(self, X):
        seen = ~np.isnan(X.ravel())
        return scipy.stats.multivariate_normal(self.mean[seen], self.features[np.ix_(seen, seen)]).logpdf(
            X.ravel()[seen]
        )

    def _gain(self, cross, X):
        seen = ~np.isnan(X.ravel())
        gain = np.linalg.solve(self.features[np.ix_(seen, seen)], cross[:, seen].T).T
        return gain @ (X.ravel() - self.mean)[seen], np.einsum("ij,ij->i", gain, cross[:, seen])

    def smoothed(self, X):
        return self._gain(self.scores @ self.loadings.T, X)[0].reshape(len(X), -1)

    def filled(self, X):
        change, narrowing = self._gain(self.features, X)
        deviation = np.sqrt(np.abs(self.features.diagonal() - narrowing))
        return (self.mean + change).reshape(X.shape), deviation.reshape(X.shape)


def gappy(rows=70, width=5, seed=0):
    X = hide(oscillating(rows, width, seed=seed), 0.25, seed)
    X[[0, 9, 10, 11, rows - 1]] = np.nan
    return X


@KINDS
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("options", [{}, {"standardize": True, "rotation": "promax"}], ids=["plain", "rotated"])
def test_everything_equals_the_dense_gaussian(kind, order, options):
    X = gappy()
    model = kind(2, dynamics=order, bayesian=False, **options).fit(X)
    dense = Dense(model, len(X))
    rows = (~np.isnan(X)).any(axis=1).sum()
    assert model.transition_.shape == (order, 2, 2)
    assert model.score(X) * rows == pytest.approx(dense.log_likelihood(X), rel=1e-9)
    assert model.log_likelihood_ == pytest.approx(model.score(X), rel=1e-6)
    assert np.nansum(model.score_samples(X)) == pytest.approx(dense.log_likelihood(X), rel=1e-9)
    assert_allclose(model.transform(X), dense.smoothed(X), atol=1e-8)
    assert_allclose(model.impute(X), dense.filled(X)[0], atol=1e-8)
    assert_allclose(model.reconstruct(X), model.inverse_transform(model.transform(X)), atol=1e-8)
    assert model.reconstruction_error(X) == pytest.approx(np.nanmean((model.reconstruct(X) - X) ** 2))
    filtered = model.transform(X, method="filter")
    for step in (1, 10, 40):
        past = np.where(np.arange(len(X))[:, None] <= step, X, np.nan)
        assert_allclose(filtered[step], dense.smoothed(past)[step], atol=1e-8)
    past = np.where(np.arange(len(X))[:, None] < 60, X, np.nan)
    ahead, deviation = model.forecast(X[:60], 10, return_std=True)
    assert_allclose(ahead, dense.filled(past)[0][60:], atol=1e-8)
    calibration = deviation[0] / dense.filled(past)[1][60]  # a factor for each feature
    assert_allclose(calibration, 1, atol=0.4)
    assert_allclose(deviation, calibration * dense.filled(past)[1][60:], rtol=1e-7)
    assert_allclose(model.impute(X, return_std=True)[1], calibration * dense.filled(X)[1], atol=1e-6)


@pytest.mark.parametrize("chunks", [slow((1, 5)), slow((7, 2)), (64, 5), slow((400, 3))])
@pytest.mark.parametrize("gaps", [False, True])
def test_no_chunking_changes_a_fit_or_a_result(chunks, gaps, small_blocks):
    X = gappy(130) if gaps else oscillating(130, 5)
    lazy = da.from_array(X, chunks)
    whole, model = (sfa.PPCA(2, dynamics=2, bayesian=False, n_init=1).fit(data) for data in (X, lazy))
    assert_allclose(model.transition_, whole.transition_, atol=1e-6)
    dense = Dense(model, len(X))
    assert np.nansum(model.score_samples(lazy)) == pytest.approx(dense.log_likelihood(X), rel=1e-9)
    assert model.score(lazy) == pytest.approx(model.score(X), rel=1e-10)
    assert_allclose(model.transform(lazy), dense.smoothed(X), atol=1e-8)
    assert_allclose(model.impute(lazy), dense.filled(X)[0], atol=1e-8)
    assert_allclose(model.forecast(lazy, 3), model.forecast(X, 3), atol=1e-9)


@pytest.mark.parametrize("noise", [0.1, 5])
def test_a_long_stretch_is_known_by_its_ends_only_where_it_forgets(noise, compiled):
    X = hide(oscillating(1500, 6, persistence=0.99, noise=noise), 0.2)
    X[495:620] = np.nan
    model = sfa.PPCA(2, dynamics=1, max_iter=4, n_init=1, tol=1).fit(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sfa.engine.budget.schedule, "BLOCK_BYTES", 1)
        assert_allclose(model.transform(da.from_array(X, (250, 6))), model.transform(X), atol=1e-9)


@pytest.mark.parametrize("dims", [("member", "time"), ("time", "member")])
@pytest.mark.parametrize("chunks", [None, slow({"time": 7}), {"member": 1, "time": 25}, slow({"member": 2})])
def test_members_are_separate_series(dims, chunks, small_blocks):
    X = hide(oscillating(40, 5, series=3), 0.2)
    data = dated(X).transpose(*dims, "x")
    data = data.chunk(chunks) if chunks else data
    model = sfa.PPCA(2, dynamics=1, bayesian=False, dim=list(dims)).fit(data)
    dense = Dense(model, 40)
    assert model.log_likelihood_ * model.n_samples_ == pytest.approx(sum(map(dense.log_likelihood, X)), rel=1e-6)
    assert_allclose(model.transform(data).transpose("member", ...), [dense.smoothed(one) for one in X], atol=1e-8)
    ahead = model.forecast(data, 2)
    assert ahead.dims == data.dims
    wanted = [Dense(model, 42).filled(np.vstack([one, np.full((2, 5), np.nan)]))[0][40:] for one in X]
    assert_allclose(ahead.transpose("member", ...), wanted, atol=1e-8)


@pytest.mark.parametrize("freq", ["MS", *map(slow, ["ME", "D", "6h", "YS"])])
def test_an_absent_step_is_a_row_of_gaps(freq, small_blocks):
    full = dated(gappy(130), freq)[1:-1]
    some = full.dropna("time", how="all")
    with_rows, without = (sfa.PPCA(2, dynamics=1, bayesian=False, n_init=1).fit(data) for data in (full, some))
    assert_allclose(without.transition_, with_rows.transition_, atol=1e-6)
    assert_allclose(without.transform(some.chunk(time=4)), without.transform(full).sel(time=some.time), atol=1e-9)
    assert_array_equal(without.forecast(some, 3).time, pd.date_range(full.time.values[-1], periods=4, freq=freq)[1:])


@KINDS
def test_no_dynamics_changes_nothing(kind):
    X = gappy()
    plain, zero = kind(2).fit(X), kind(2, dynamics=0).fit(X)
    assert_array_equal(zero.impute(X), plain.impute(X))
    assert not hasattr(zero, "transition_")
    for refused in (lambda: zero.forecast(X, 1), zero.oscillations, lambda: zero.transform(X, method="filter")):
        with pytest.raises(ValueError, match="dynamics=1"):
            refused()


@KINDS
@pytest.mark.parametrize("period", [slow(5.3), slow(12), 43])
def test_a_planted_oscillation_is_found(kind, period, compiled):
    places = np.arange(12)
    rng = np.random.default_rng(0)
    shocks = rng.normal(size=(1500, 2)) @ [1, 1j] * np.sqrt((1 - 0.995**2) / 2)
    state = scipy.signal.lfilter([1], [1, -0.995 * np.exp(2j * np.pi / period)], shocks)
    wave = (state[:, None] * (3 - places / 6) * np.exp(-0.25j * places)).real  # it travels towards later places
    data = dated(hide(wave + 0.3 * rng.normal(size=wave.shape), 0.3), "D")
    mode = kind(2, dynamics=1).fit(data).oscillations().isel(mode=0)
    assert mode.period.item() == pytest.approx(period, rel=0.02)
    assert 80 < mode.decay.item() < 500
    assert_allclose(mode.phase, np.degrees(0.25 * places), atol=6)
    assert_allclose(mode.amplitude, (3 - places / 6) * np.sqrt(np.mean(np.abs(state) ** 2)), rtol=0.08)
    assert (mode.attrs["step"], mode.amplitude.units) == ("1 day", "K")


@KINDS
@pytest.mark.parametrize("noise", [1e-4, 0])
def test_data_without_noise_has_its_dynamics_too(kind, noise):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of Heywood cases
        model = kind(2, dynamics=1).fit(oscillating(240, 12, noise=noise))
    assert model.oscillations().period.item() == pytest.approx(12, rel=0.05)


def test_forecast_bands_cover_at_every_lead():
    X = dated(oscillating(60, 8, series=240))
    model = sfa.FactorAnalysis(2, dynamics=1, dim=["member", "time"]).fit(X[:20])
    ahead, deviation = model.forecast(X[20:, :48], 12, return_std=True)
    covered = (abs(ahead - X[20:, 48:]) < 1.96 * deviation).mean(["member", "x"])
    assert covered.size == 12
    assert 0.91 < covered.min() < covered.max() < 0.985
    assert (deviation[:, -1] > deviation[:, 0]).all()


def test_a_forecast_carries_on_the_seasons_and_the_trend():
    steps = np.arange(264)[:, None]
    known = 10 * np.cos(2 * np.pi * steps / 12 + np.arange(8)) + 0.05 * steps
    data = dated(hide(oscillating(264, 8, period=29, persistence=0.99, noise=0.1) + known, 0.2))
    model = sfa.PPCA(2, dynamics=1, climatology="month", detrend=True).fit(data[:240])
    ahead, deviation = model.forecast(data[:240], 24, return_std=True)
    assert (ahead.name, ahead.units) == ("v", "K")
    assert_array_equal(ahead.time, data.time[240:])
    assert float((ahead - data)[:3].std()) < 0.6
    assert float((abs(ahead - data) > 1.96 * deviation).mean()) < 0.1


def test_a_table_is_forecast_as_a_table():
    frame = pd.DataFrame(
        gappy(), pd.date_range("2020", periods=70, freq="h", tz="Europe/Oslo", name="t"), list("abcde")
    )
    ahead = sfa.PPCA(2, dynamics=1).fit(frame).forecast(frame, 2)
    assert list(ahead.index) == [frame.index[-1] + pd.Timedelta(hours=hours) for hours in (1, 2)]
    assert list(ahead.columns) == list("abcde")


@pytest.mark.parametrize(
    ("freq", "form", "kind"),
    [("MS", "%Y%m", int), ("D", "%Y%m%d", int), ("6h", "%Y%m%d%H", int), ("MS", "%Y-%m", str), ("D", "%Y-%m-%d", str)],
)
def test_dates_may_be_spelled_as_numbers_or_text(freq, form, kind):
    times = pd.date_range("1999-12-20", periods=72, freq=freq, name="date")
    frame = pd.DataFrame(gappy(), times[:70]).drop(times[30:34])
    spelled = frame.set_axis(frame.index.strftime(form).astype(kind))
    expected, found = (sfa.PPCA(2, dynamics=1, n_init=1).fit(data) for data in (frame, spelled))
    assert_allclose(found.transition_, expected.transition_)
    assert list(found.forecast(spelled, 2).index) == list(times[70:])
    with pytest.raises(ValueError, match="only spell dates"):
        sfa.MCA(1, lag=1).fit(spelled, spelled)
    with pytest.raises(ValueError, match="only spell dates" if kind is int else "needs the time"):
        sfa.PCA(1, detrend=True).fit(spelled)


def test_a_forecast_keeps_the_place_of_its_stamps():
    starts = pd.date_range("1990", periods=83, freq="MS")
    middles = starts[:-1] + (starts[1:] - starts[:-1]) / 2
    midnights = pd.date_range("2020-01-15", periods=82, freq="D", tz="Europe/Berlin")  # into summer time
    for times in (middles, midnights):
        frame = pd.DataFrame(gappy(), times[:70])
        assert list(sfa.PPCA(2, dynamics=1, n_init=1).fit(frame).forecast(frame, 12).index) == list(times[70:])


def test_white_rows_lose_nothing_and_red_rows_gain():
    for persistence, most in ((0.0, 1.02), (0.97, 0.8)):
        X = oscillating(400, 10, persistence=persistence, noise=0.3)
        holed = hide(X, 0.75)
        plain, dynamic = (sfa.PPCA(2, dynamics=order, n_init=1).fit(holed).impute(holed) for order in (0, 1))
        assert np.std(dynamic - X) < most * np.std(plain - X)


def test_a_saved_model_is_the_same_model(tmp_path):
    data = dated(gappy(120))
    model = sfa.FactorAnalysis(2, dynamics=2, climatology="month", detrend=True).fit(data)
    model.save(tmp_path / "model.zarr")
    for other in (sfa.load(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(model))):
        assert other.dynamics == 2
        assert_array_equal(other.transition_, model.transition_)
        for found, wanted in zip(other.forecast(data, 3, True), model.forecast(data, 3, True), strict=True):
            xr.testing.assert_allclose(found, wanted)
    rotated = model.rotate("varimax")
    xr.testing.assert_allclose(rotated.forecast(data, 3), model.forecast(data, 3))
    assert rotated.score(data) == pytest.approx(model.score(data))


def test_samples_have_the_models_memory():
    model = sfa.PPCA(2, dynamics=1).fit(oscillating(400, 6))
    again = sfa.PPCA(2, dynamics=1).fit(np.asarray(model.sample(3000, 0)))
    assert again.oscillations().period[0].item() == pytest.approx(model.oscillations().period[0].item(), rel=0.04)


def test_a_sea_under_cloud_is_filled_to_a_third_of_a_kelvin(shared):
    sea = xr.load_dataset(shared / "climate/HadISST_sst_5x5.nc").sst[-180:].sel(lon=slice(120, 290))
    rng = np.random.default_rng(5)
    haze = scipy.ndimage.gaussian_filter(rng.normal(size=sea.shape), (0, 2, 3))
    cloudy = sea.where(haze > np.quantile(haze, 0.6))
    cloudy[6::13] = np.nan
    filled, deviation = cloudy.fa.ppca(20, dynamics=1).impute(cloudy, return_std=True)
    errors = (filled - sea).where(cloudy.isnull())
    assert max(errors.std(), errors[6::13].std()) < 0.36
    assert 0.91 < (abs(errors) < 1.96 * deviation).sum() / errors.count() < 0.985


def test_a_forecast_reads_the_data_once():
    X = oscillating(300, 6)
    array, reads = counted(X, (50, 6))
    sfa.PPCA(2, dynamics=1).fit(X).forecast(array, 2)
    assert reads() == 1


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda data: data[::-1], "order of time"),
        (lambda data: xr.concat([data, data], "time"), "each time once"),
        (
            lambda data: data.assign_coords(
                time=np.datetime64("2000") + np.cumsum(10 + 6 * (np.arange(70) % 3)).astype("m8[D]")
            ),
            "Resample",
        ),
        (lambda data: data[1:2], "longer series|at least"),
    ],
)
def test_rows_that_are_no_series_are_refused(change, says):
    with pytest.raises(ValueError, match=says):
        sfa.PPCA(2, dynamics=1).fit(change(dated(gappy())))


@pytest.mark.parametrize("order", [-1, 1.5, "1", True, 1000])
def test_a_bad_order_is_refused(order):
    with pytest.raises(ValueError, match="dynamics must be"):
        sfa.PPCA(2, dynamics=order).fit(gappy())
