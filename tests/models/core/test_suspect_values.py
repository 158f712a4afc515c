"""The first pass warns of values outside a valid range, and of fills that nothing declares."""

import re

import dask.array as da
import numpy as np
import pandas as pd
import pytest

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


def fill_warnings(x, **options):
    return [text for text in sfa.PCA(1, **options).fit(x).warnings_ if "fill value" in text]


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


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("fill", [9.96921e36, 1e20, -1e30, -9999, -999, 32767, -32768])
@pytest.mark.parametrize("rows", [slice(7, 8), slice(None, None, 3), slice(None)], ids=["one", "some", "all"])
def test_undeclared_fills_are_named(rows, fill, dtype):
    x = measurements(dtype=dtype)
    x[rows, 2] = fill
    (text,) = fill_warnings(pd.DataFrame(x, columns=list("abcdef")))
    assert "1 feature(s): 'c'." in text
    assert f"missing_value={fill:g})" in text


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_warns_of_fills(way):
    x = measurements()
    x[:100, 2] = -9999
    x[150, 0] = np.nan
    with pytest.warns(UserWarning, match="-9999 looks like a fill"):
        WAYS[way](da.from_array(x, chunks=(50, 6)), "drop_rows")


@pytest.mark.parametrize("rows", [slice(7, 8), slice(1, None, 2), slice(None)], ids=["one", "some", "all"])
def test_fills_in_long_data(rows):
    x = measurements(40_000)
    x[rows, 2] = -9999
    assert len(fill_warnings(x)) == 1
    assert not fill_warnings(x, feature_weights=[1, 1, 0, 1, 1, 1])


def test_what_was_found_survives_saving_and_reordering(tmp_path):
    frame = pd.DataFrame(with_marks("f8"), columns=list("abcdef"))
    frame.loc[50, "c"] = -9999
    sfa.PCA(2, missing="drop_rows").fit(frame).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model").partial_fit(sfa.summarize(frame.iloc[:, ::-1], missing="drop_rows"))
    assert re.search(r"814 value.*1 feature\(s\): 'c'", " ".join(model.warnings_))


@pytest.mark.parametrize("shape", [(20_000, 10), (500, 300), (12, 20_000)])
def test_no_false_alarms(shape):
    rng = np.random.default_rng(0)
    for x in (
        (500 * rng.normal(size=shape)).round(),
        (1e4 * rng.normal(size=shape)).round().clip(-32768, 32767),
        rng.normal(-999, 3, shape).round(),
        rng.lognormal(3, 2, shape).round(),
        rng.poisson(9999, shape),
        100 * rng.standard_cauchy(shape),
        1e20 * rng.lognormal(0, 5, shape),
    ):
        assert not fill_warnings(x)
