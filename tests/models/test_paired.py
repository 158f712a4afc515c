import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import scalable_fa as sfa
from scalable_fa.engine.blocks import Blocks
from scalable_fa.solvers.two_fields import modes, strips

SOLVERS = ["covariance", "gram", "krylov"]


def two_fields(rows=60, widths=(24, 15), seed=0):
    generator = np.random.default_rng(seed)
    shared = generator.normal(size=(rows, 4)) * [3, 2, 1.5, 1]
    X, Y = (shared @ generator.normal(size=(4, size)) + generator.normal(size=(rows, size)) for size in widths)
    return X + 280, Y * generator.uniform(1, 3, widths[1]) * 1e-5


X, Y = two_fields()
TIMES = xr.date_range("2000", periods=60, freq="MS")
SEA = xr.DataArray(X.reshape(60, 4, 6), {"time": TIMES, "lat": [0, 20, 40, 60.0], "lon": np.arange(6.0)}, name="sst")
AIR = xr.DataArray(Y.reshape(60, 3, 5), {"time": TIMES, "lat": [10, 50, 70.0], "lon": np.arange(5.0)}, name="rain")


def oracle(X, Y, count=3, n_pcs=None):
    """Singular values, their shares, and both fields' scores, by dense SVDs."""
    fields = [field - field.mean(axis=0) for field in (X, Y)]
    if n_pcs:
        bases = (np.linalg.svd(field, full_matrices=False)[0] for field in fields)
        fields = [basis[:, :size] * np.sqrt(len(X) - 1) for basis, size in zip(bases, n_pcs, strict=True)]
    left, values, right = np.linalg.svd(fields[0].T @ fields[1] / (len(X) - 1))
    shares = values**2 / (values**2).sum()
    return values[:count], shares[:count], fields[0] @ left[:, :count], fields[1] @ right[:count].T


def correlations(scores, field):
    return np.corrcoef(scores.T, field.T)[: scores.shape[1], scores.shape[1] :]


def assert_matches(model, scores, X, Y, n_pcs=None):
    values, shares, *expected = oracle(X, Y, model.n_components_, n_pcs)
    signs = np.sign((np.asarray(scores[0]) * expected[0]).sum(axis=0))
    assert_allclose(model.singular_values_, values, rtol=1e-8)
    assert_allclose(model.squared_covariance_fraction_, shares, rtol=1e-8)
    assert_allclose(model.correlations_, correlations(*expected).diagonal(), rtol=1e-7)
    for found, wanted in zip(scores, expected, strict=True):
        assert_allclose(found, wanted * signs, atol=1e-6 * np.abs(wanted).max())


@pytest.fixture
def searching(monkeypatch):
    """Small data takes the searches that large data does."""
    monkeypatch.setattr(strips, "LARGEST_STRIP", 2500)
    monkeypatch.setattr(modes, "DENSE_SVD_TO", 0)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("model", "n_pcs"), [(sfa.MCA(3), None), (sfa.CCA(3), (24, 15)), (sfa.CCA(3, n_pcs=(6, 5)), (6, 5))], ids=repr
)
def test_every_solver_equals_a_dense_svd(model, n_pcs, solver):
    model = clone(model).set_params(solver=solver).fit(X, Y)
    scores = model.transform(X, Y)
    assert_matches(model, scores, X, Y, n_pcs)
    assert model.solver_ == solver and not model.warnings_
    for at, field in enumerate((X, Y)):
        assert_allclose(model.patterns("homogeneous")[at], correlations(scores[at], field), atol=1e-7)
        assert_allclose(model.patterns("heterogeneous")[at], correlations(scores[1 - at], field), atol=1e-7)
        slopes = correlations(scores[at], field) * field.std(axis=0, ddof=1)
        assert_allclose(model.patterns("regression")[at], slopes, atol=1e-6 * np.abs(slopes).max())
        assert_allclose(model.explained_variance_ratio_[at], (slopes**2).sum(axis=1) / field.var(axis=0, ddof=1).sum())
        back = model.inverse_transform(*scores)[at]
        assert_allclose(model.fields_[at].transform(back), scores[at], atol=1e-6 * np.abs(scores[at]).max())


@pytest.mark.parametrize(("solver", "rows"), [("gram", 40), ("krylov", 40), ("krylov", 25)])
def test_searches_on_wide_chunked_fields(solver, rows, searching):
    X, Y = two_fields(rows, (90, 50))  # of which 25 rows are summed in strips of samples
    counts = np.arange(rows) % 3
    model = sfa.MCA(3, solver=solver).fit(da.from_array(X, (15, 60)), Y, counts)
    X, Y = (np.repeat(field, counts, axis=0) for field in (X, Y))
    assert model.n_iter_ > 1
    assert_matches(model, model.transform(X, Y), X, Y)


def test_the_route_follows_the_shape_and_the_plan():
    for rows, widths, solver, passes in [(400, (9, 5), "covariance", 1), (30, (900, 700), "gram", 1)]:
        X, Y = (da.from_array(field, (rows // 2, -1)) for field in two_fields(rows, widths))
        plan = sfa.plan(sfa.MCA(2), X, Y)
        model = sfa.MCA(2).fit(X, Y)
        assert (plan.solver, plan.passes) == (model.solver_, model.n_passes_) == (solver, passes)
    huge = da.zeros((200_000, 100_000), chunks=(100, -1), dtype="f4")
    with dask.config.set({"scalable_fa.memory": "4GiB"}):
        plan = sfa.plan(sfa.MCA(5), huge, huge)
        assert plan.solver == "krylov"
        with pytest.raises(MemoryError, match="integer n_pcs"):
            sfa.plan(sfa.CCA(5), huge, huge)


@pytest.mark.parametrize("solver", SOLVERS)
def test_grids_with_land_weights_and_other_samples(solver):
    sea = SEA.where(SEA.lon > 0)[:55].chunk(time=20)
    air = AIR[:2:-1].rename(time="valid").to_dataset()
    counts = np.arange(55) % 3
    model = sfa.MCA(
        3, solver=solver, feature_weights=("coslat", None), standardize=(False, True), dim=("time", "valid")
    )
    with pytest.warns(UserWarning, match="share only 52 samples"):
        model.fit(sea, air, sample_weight=counts)
    rows = np.repeat(np.arange(3, 55), counts[3:])
    weighted = (SEA * np.sqrt(np.cos(np.deg2rad(SEA.lat))))[rows, :, 1:].values.reshape(len(rows), -1)
    assert_matches(model, model.transform(SEA[rows], AIR[rows]), weighted, Y[rows] / Y[rows].std(axis=0, ddof=1))
    of_sea, of_air = model.patterns("heterogeneous")
    assert of_sea.dims == of_air.rain.dims == ("component", "lat", "lon")
    assert_array_equal(of_sea.isnull().all(["component", "lat"]), SEA.lon == 0)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("missing", ["drop_rows", "mean", "drop_features"])
def test_gaps_and_rows_that_one_field_lacks(missing, solver):
    gappy_x, gappy_y = X.copy(), Y.copy()
    gappy_x[3] = gappy_y[7] = gappy_x[10, 2] = np.nan
    with pytest.warns(UserWarning, match=f"{3 if missing == 'drop_rows' else 2} sample.* left out of both"):
        model = sfa.MCA(3, solver=solver, missing=missing).fit(gappy_x, gappy_y)
    rows = np.setdiff1d(range(60), [3, 7, 10] if missing == "drop_rows" else [3, 7])
    kept = gappy_x[rows]
    filled = (
        np.delete(kept, 2, axis=1) if missing == "drop_features" else np.where(kept == kept, kept, np.nanmean(kept, 0))
    )
    assert_matches(model, model.transform(kept, Y[rows]), filled, Y[rows])
    assert np.isnan(model.transform(gappy_x)[3]).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_sparse_rows_and_a_field_of_low_rank(solver):
    counts = np.random.default_rng(0).poisson(0.3, X.shape) * (X > 280)
    few = Y[:, :2] @ np.random.default_rng(1).normal(size=(2, 6))
    for model, n_pcs in [(sfa.MCA(3, solver=solver), None), (sfa.CCA(3, (5, None), solver=solver), (5, 2))]:
        with pytest.warns(UserWarning, match="only 2 are kept"):
            model.fit(scipy.sparse.csr_array(counts), few)
        assert_matches(model, model.transform(counts, few), counts, few, n_pcs)


def test_cca_of_too_many_features():
    X, Y = two_fields(30, (50, 20))
    with pytest.raises(ValueError, match=r"X has 50 features and only 30 samples.*n_pcs=5"):
        sfa.CCA(2).fit(X, Y)
    with pytest.raises(ValueError, match=r"first 11 canonical correlation.*n_pcs=5"):
        sfa.CCA(11).fit(X[:, :20], Y)
    assert sfa.CCA(1, 5).fit(X[:, :20], Y).correlations_[0] < 0.9999
    assert sfa.CCA(2, 0.9).fit(X, Y).n_pcs_ == tuple(sfa.PCA(0.9).fit(field).n_components_ for field in (X, Y))


@pytest.mark.parametrize("kind", ["mca", "cca"])
def test_saving_and_datasets(kind, tmp_path):
    options = {"n_pcs": (6, 0.9)} if kind == "cca" else {}
    model = getattr(SEA.fa, kind)(AIR, 3, feature_weights=("coslat", AIR.lat), standardize=(True, False), **options)
    model.save(tmp_path / "model.zarr")
    loaded = sfa.load(tmp_path / "model.zarr")
    dataset = model.to_dataset()
    assert type(loaded) is type(model) and loaded._fitted_attributes().keys() == model._fitted_attributes().keys()
    xr.testing.assert_identical(loaded.to_dataset(), dataset)
    xr.testing.assert_identical(pickle.loads(pickle.dumps(loaded)).transform(Y=AIR), model.transform(SEA, AIR)[1])
    assert_allclose(clone(loaded).fit(SEA, AIR).singular_values_, dataset.singular_values)
    assert dataset.heterogeneous_y.dims == ("component", "lat_y", "lon_y") and dataset.attrs["model"] == kind.upper()
    (tmp_path / "model.zarr/y/components/c/0/0").unlink()
    with pytest.raises(ValueError, match="damaged"):
        sfa.load(tmp_path / "model.zarr")


@pytest.mark.parametrize(
    "model", [sfa.MCA(2, solver="gram"), sfa.MCA(2, solver="krylov"), sfa.CCA(2, 4, solver="krylov")]
)
def test_a_checkpoint_resumes(model, tmp_path, monkeypatch, searching):
    expected = clone(model).fit(X, Y)
    reduce = Blocks.reduce
    allowed = iter(range(3))

    def failing(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return reduce(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Blocks, "reduce", failing)
        model.fit(X, Y, checkpoint=tmp_path)
    assert not model.is_fitted
    assert_allclose(model.fit(X, Y, checkpoint=tmp_path).components_[1], expected.components_[1], atol=1e-9)
    assert model.n_passes_ < expected.n_passes_
    with pytest.raises(ValueError, match="another fit"):
        model.fit(X, Y + 1, checkpoint=tmp_path)


def test_bad_input():
    infinite = pd.DataFrame(Y.copy(), columns=list("abcdefghijklmno"))
    infinite.loc[5, "c"] = np.inf
    for model, other, complaint in [
        (sfa.MCA(16), Y, "the limit is 15"),
        (sfa.MCA(0.5), Y, "positive integer"),
        (sfa.MCA(2), Y[:50], "no labels to match"),
        (sfa.MCA(2), Y * 0, "Y has nothing to fit"),
        (sfa.MCA(2), infinite, "infinity at row 5.*c of Y"),
        (sfa.MCA(2, missing="marginalize"), Y, "'drop_rows'"),
        (sfa.MCA(solver="krylov"), Y, "integer n_components"),
        (sfa.CCA(3, n_pcs=2), Y, "n_pcs=2 allows 2"),
        (sfa.CCA(3, n_pcs="all"), Y, "n_pcs must be"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            model.fit(X, other)
    with pytest.raises(NotFittedError):
        sfa.MCA().transform(X)
    with pytest.raises(TypeError, match="two fields"):
        sfa.plan(sfa.MCA(2), X)


def by_least_squares(field, fitted_rows):
    """The anomalies of all 60 months from monthly means and a line that are fitted to some of them."""
    design = np.column_stack([np.eye(12)[TIMES.month - 1], (TIMES - TIMES[0]).days])
    return field - design @ np.linalg.lstsq(design[fitted_rows], field[fitted_rows])[0]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("model", "n_pcs"), [(sfa.MCA(3), None), (sfa.CCA(3, n_pcs=(6, 5)), (6, 5))], ids=repr)
def test_anomalies_equal_least_squares_by_hand(model, n_pcs, solver):
    cycle = 30 * np.cos(SEA.time.dt.month) + np.arange(60)
    sea = (SEA + cycle).where(SEA.lon > 0)
    air = AIR - 1e-5 * cycle
    model = clone(model).set_params(solver=solver, climatology="month", detrend=True)
    with pytest.warns(UserWarning, match="share only 48 samples"):
        model.fit(sea[:50].chunk(time=20, lat=2), air[2:])
    rows = slice(2, 50)
    by_hand = [by_least_squares(field.values.reshape(60, -1), rows) for field in (sea[:, :, 1:], air)]
    scores = model.transform(sea, air)
    assert_matches(model, [item[rows] for item in scores], *(item[rows] for item in by_hand), n_pcs)
    for found, field, weights in zip(scores, by_hand, model.components_, strict=True):
        expected = field @ weights[:, ~np.isnan(weights[0])].T
        assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())
    assert model.period_ == ["2000-03-01", "2004-02-01"]


def test_anomalies_need_the_times_of_both_fields():
    other = AIR.convert_calendar("noleap")
    expected = sfa.MCA(2, climatology="month").fit(SEA, AIR).singular_values_
    assert_allclose(sfa.MCA(2, climatology="month").fit(SEA, other).singular_values_, expected)
    with pytest.raises(ValueError, match="In Y: detrend needs the time"):
        sfa.MCA(2, detrend=True).fit(SEA, Y)


def test_sea_and_heights_equal_xeofs(shared):
    sea = sfa.open_data(shared / "climate/sst_ndjfm_anom.nc").sst
    heights = sfa.open_data(shared / "climate/hgt_djf.nc").z[15:]
    model = sea.fa.mca(heights, 3, feature_weights="coslat")  # the winters are stamped half a day apart
    # From xeofs 3.0 with use_pca=False. Its correlations are N / (N - 1) times Pearson's.
    assert_allclose(model.squared_covariance_fraction_, [0.55588821, 0.29846551, 0.05802089], rtol=1e-6)
    assert_allclose(model.correlations_ * 50 / 49, [0.39896497, 0.5953727, 0.52690636], rtol=1e-6)


def test_keep_flip_and_regress():
    model = sfa.MCA(3).fit(SEA, AIR)
    changed = model.flip(2).keep([2, 0])
    assert changed.n_components == changed.n_components_ == 2
    assert_allclose(changed.singular_values_, model.singular_values_[[2, 0]])
    for found, scores in zip(changed.transform(X, Y), model.transform(X, Y), strict=True):
        assert_allclose(found, scores[:, [2, 0]] * [-1, 1])
    assert_allclose(changed.regress(SEA, AIR).correlation, changed.patterns("heterogeneous")[1])


def survey_fields():
    """Two tables with a shared factor, and a weight for each row."""
    rng = np.random.default_rng(5)
    shared = rng.normal(size=(80, 2))
    first = pd.DataFrame(shared @ rng.normal(size=(2, 5)) + rng.normal(size=(80, 5)), columns=list("abcde"))
    second = pd.DataFrame(shared @ rng.normal(size=(2, 4)) + rng.normal(size=(80, 4)), columns=list("pqrs"))
    return first, second, rng.uniform(100, 900, 80)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_sampling_weights_of_two_fields_have_no_scale(solver, tmp_path):
    first, second, weights = survey_fields()
    model = sfa.MCA(2, solver=solver, weighting="sampling").fit(first, second, weights)
    cross = np.cov(first.T, second.T, aweights=weights)[:5, 5:]
    assert_allclose(model.singular_values_, np.linalg.svd(cross)[1][:2], rtol=1e-6)
    assert model.n_samples_ == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    sfa.CCA(2, solver=solver, weighting="sampling").fit(first, second, weights / 1e6).save(tmp_path / "model")
    loaded = sfa.load(tmp_path / "model")
    assert loaded.weighting == "sampling"
    assert loaded.n_samples_ == pytest.approx(model.n_samples_)
    assert_allclose(loaded.correlations_, sfa.CCA(2).fit(first, second, weights).correlations_, rtol=1e-6)


@pytest.mark.parametrize("stored", [False, True])
def test_weights_of_two_fields_may_be_a_column(stored, tmp_path):
    first, second, weights = survey_fields()
    expected = sfa.MCA(2).fit(first, second, weights)
    table = first.assign(weight=weights)
    if stored:
        pytest.importorskip("pyarrow")
        table.to_csv(tmp_path / "first.csv", index=False)
        table = tmp_path / "first.csv"
    model = sfa.MCA(2)
    scores = model.fit_transform(table, second, sample_weight="weight")[0]
    assert_allclose(scores, expected.transform(first), atol=1e-8)
    assert_allclose(model.fit(table, second, "weight").transform(table), scores, atol=1e-8)
    assert_allclose(model.singular_values_, expected.singular_values_)


def test_set_output_gives_a_table_for_each_field():
    first, second, _ = survey_fields()
    second.index += 100
    plain = sfa.CCA(2).fit(first.values, second.values)
    model = clone(sfa.CCA(2).set_output(transform="pandas")).fit(first.values, second.values)
    for scores, field, values in zip(
        model.transform(first, second), (first, second), plain.transform(first, second), strict=True
    ):
        pd.testing.assert_frame_equal(scores, pd.DataFrame(values, field.index, model.get_feature_names_out()))
    alone = model.keep(1).transform(Y=second)
    assert list(alone.columns) == ["cca0"]
    assert_allclose(model.inverse_transform(Y=alone), plain.keep(1).inverse_transform(Y=alone.values))
    assert isinstance(model.set_output(transform="default").transform(first), np.ndarray)
