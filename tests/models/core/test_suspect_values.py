"""The first pass warns of values outside a valid range, and stops at fills that nothing declares."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import scalable_fa as sfa
from scalable_fa.algebra.rows.panel import is_out_of_range, out_of_range_gap

WAYS = {
    "fit": lambda x, missing: sfa.PPCA(2, missing=missing).fit(x),
    "krylov": lambda x, missing: sfa.PCA(2, solver="krylov", missing=missing).fit(x),
    "partial_fit": lambda x, missing: sfa.PCA(2, missing=missing).partial_fit(x),
    "summarize": lambda x, missing: sfa.summarize(x, missing=missing),
    "select": lambda x, missing: sfa.select(sfa.PPCA(missing=missing), x, "cv", n_components=[1, 2]),
}


def measurements(rows=400, dtype="f8"):
    rng = np.random.default_rng(0)
    return (280 + 3 * rng.normal(size=(rows, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(rows, 6))).astype(dtype)


def with_marks(dtype):
    """400 marked values in a whole feature, 5 more in a whole row, and 2 scattered; and some plain gaps."""
    x = measurements(dtype=dtype)
    x[:, 5] = x[3] = x[[10, 300], 0] = out_of_range_gap(dtype)
    x[20:25, :2] = np.nan
    return x


@pytest.mark.parametrize("missing", ["drop_rows", "drop_features"])
@pytest.mark.parametrize("way", WAYS)
def test_values_out_of_range_are_counted(way, missing):
    with pytest.warns(UserWarning, match=r"^407 value.*valid_range=False.*--no-valid-range"):
        WAYS[way](da.from_array(with_marks("f4"), chunks=(70, 6)), missing)


def test_values_out_of_range_are_not_counted_at_weight_zero_and_do_not_leak():
    x = with_marks("f8")
    with pytest.warns(UserWarning, match="^7 value"):
        model = sfa.PPCA(2, feature_weights=[1, 1, 1, 1, 1, 0]).fit(x)
    for use in (model.impute, model.transform, model.reconstruct, model.score_samples):
        assert not is_out_of_range(use(x)).any()


@pytest.mark.parametrize("missing", ["raise", "marginalize"])
def test_a_refusal_of_gaps_names_the_valid_range(missing):
    with pytest.raises(ValueError, match="valid_range=False"):
        sfa.PCA(1, missing=missing).partial_fit(with_marks("f4"))


def stop(call, *arguments):
    with pytest.raises(sfa.DoubtError) as raised:
        call(*arguments)
    assert raised.value.name == "fill_values"
    return str(raised.value)


def dated(x):
    return xr.DataArray(x, {"time": pd.date_range("2000", periods=len(x))}, ("time", "x"))


def answers(rows=600, width=8):
    rng = np.random.default_rng(0)
    return np.clip(np.round(3 + rng.normal(size=(rows, 1)) + 0.6 * rng.normal(size=(rows, width))), 1, 5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("fill", [9.96921e36, 1e20, -1e30, -9999, -999.9, 32767, -32768])
@pytest.mark.parametrize("rows", [slice(7, 8), slice(None, None, 3), slice(None)], ids=["one", "some", "all"])
def test_undeclared_fills_are_named(rows, fill, dtype):
    x = measurements(dtype=dtype)
    x[rows, 2] = fill
    text = stop(sfa.PCA(1).fit, pd.DataFrame(x, columns=list("abcdef")))
    assert "1 feature(s): 'c'." in text
    assert f"missing_value={fill:g})" in text


@pytest.mark.parametrize("chunk", [3, 600])
@pytest.mark.parametrize("codes", [[99], [-9], [9], [8, 9], [77, 88, 99], [-9, 999], [-99.9], [-127], [255], [-200]])
def test_codes_of_surveys_and_instruments(codes, chunk):
    x = answers(150)
    x[:120:10, 2] = np.resize(codes, 12)
    assert str(codes[-1]) in stop(sfa.FactorAnalysis(1).fit, da.from_array(x, chunks=(chunk, 8)))


MORE_WAYS = {
    "gram": lambda x, missing: sfa.PCA(2, solver="gram", missing=missing).fit(x),
    "tsqr": lambda x, missing: sfa.PCA(2, solver="tsqr", missing=missing).fit(x),
    "gaps": lambda x, missing: sfa.FactorAnalysis(2).fit(x),
    "mean": lambda x, missing: sfa.PCA(2, missing="mean").fit(x),
    "trend": lambda x, missing: sfa.PCA(2, detrend=True, missing=missing).fit(dated(x)),
    "weights": lambda x, missing: sfa.PCA(2, missing=missing).fit(x, sample_weight=np.linspace(1, 3, len(x))),
    "mixture": lambda x, missing: sfa.MixtureOfFactorAnalyzers(n_components=1, n_clusters=2).fit(x),
    "ica": lambda x, missing: sfa.ICA(2, missing=missing).fit(x),
    "two fields": lambda x, missing: sfa.MCA(1).fit(x[:, 3:], x[:, :3]),
}


@pytest.mark.parametrize("rows", [slice(100), slice(7, 8)], ids=["run", "one"])
@pytest.mark.parametrize("way", WAYS | MORE_WAYS)
def test_every_way_in_stops_at_fills(way, rows):
    x = measurements()
    x[rows, 2] = -99.9
    x[150, 0] = np.nan
    assert "-99.9 looks like a fill" in stop((WAYS | MORE_WAYS)[way], da.from_array(x, chunks=(50, 6)), "drop_rows")


@pytest.mark.parametrize("rows", [slice(7, 8), slice(1, None, 2), slice(-1, None)], ids=["one", "some", "last"])
def test_fills_in_long_data(rows):
    x = answers(100_003)
    x[rows, 2] = 99
    stop(sfa.PCA(1).fit, x)
    assert np.isnan(sfa.PCA(1, feature_weights=[1, 1, 0, 1, 1, 1, 1, 1]).fit(x).mean_[2])


def test_what_was_trusted_is_remembered_and_not_warned_of(tmp_path):
    frame = pd.DataFrame(measurements(), columns=list("abcdef"))
    frame.loc[50, "c"] = -9999
    with dask.config.set({"scalable_fa.trust": ["fill_values"]}):
        summary = sfa.summarize(frame.iloc[:, ::-1])
        sfa.PCA(2).fit(frame).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model").partial_fit(summary)
    assert "fill" not in " ".join(model.warnings_)
    assert model.mean_ == pytest.approx(frame.mean().to_numpy())
    assert np.isfinite(model.transform(frame)).all()
    clean = sfa.PCA(2).fit(frame[100:])
    assert "1 feature(s): 'c'" in stop(clean.partial_fit, summary)
    assert clean.n_samples_ == 300


@pytest.mark.parametrize("use", ["transform", "score", "impute", "monitor", "reconstruct", "contributions"])
@pytest.mark.parametrize("code", [99, -9, -9999, 1e20])
def test_new_rows_with_a_code_stop(code, use):
    x = answers()
    model = sfa.FactorAnalysis(1).fit(x)
    x[7, 3] = code
    for rows in (x, x[7:8], da.from_array(x, chunks=(200, 8)), scipy.sparse.csr_array(x)):
        assert "'x3'" in stop(lambda rows: dask.compute(getattr(model, use)(rows)), rows)


def test_rows_of_unknown_number_and_of_a_model_of_anomalies_are_checked():
    x = measurements()
    model = sfa.PCA(1, detrend=True).fit(dated(x))
    plain = sfa.PCA(1).fit(x)
    x[7, 3] = -999
    lazy = da.from_array(x, chunks=(200, 6))
    stop(model.transform, dated(x))
    stop(plain.transform(lazy[lazy[:, 0] > 0]).compute)


@pytest.mark.parametrize("wild", [1000, 1e6, -123.456, 0])
def test_monitor_is_shown_wild_values(wild):
    x = measurements()
    model = sfa.PPCA(2).fit(x)
    x[5:15, 3] = wild
    assert (model.monitor(x).p_value[5:15] < 1e-6).all()


@pytest.mark.parametrize(("least", "most"), [(94, 99), (94, 100), (6, 9), (994, 999)])
def test_a_short_scale_that_runs_into_the_nines_is_data(least, most):
    values = np.random.default_rng(0).integers(least, most + 1, (300, 3)).astype(float)
    assert sfa.inspect(values).doubts == []
    assert np.isfinite(sfa.PCA(2).fit(values).transform(values)).all()


@pytest.mark.parametrize(
    ("value", "repeats", "stops"), [(77, 1, False), (88, 1, False), (77, 20, True), (999, 1, True)]
)
def test_one_bright_pixel_in_a_dark_corner_is_data(value, repeats, stops):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (2000, 4)).astype(float)
    pixels[:, 0] = rng.geometric(0.8, 2000) * (rng.random(2000) < 0.02)
    model = sfa.PCA(2).fit(pixels)
    pixels[:repeats, 0] = value
    if stops:
        assert "'x0'" in stop(model.transform, pixels)
    else:
        assert model.transform(pixels) == pytest.approx((pixels - model.mean_) @ model.components_.T)
