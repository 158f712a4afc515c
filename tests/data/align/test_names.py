"""Features are found by name in the same way in every kind of input."""

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa.data.align.names import match_names
from scalable_fa.engine.columns import GAP, UNUSED, take_columns

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(50, 2)) @ RNG.normal(size=(2, 16)) + RNG.normal(size=(50, 16))).add_prefix("g")
KNOWN = FRAME.iloc[:, :14]  # of which the first two are masked
MASK = np.arange(14) > 1


def labelled(frame):
    return xr.DataArray(frame.to_numpy(), {"gene": list(frame.columns)}, ("cell", "gene"))


def as_anndata(frame):
    anndata = pytest.importorskip("anndata")
    return anndata.AnnData(scipy.sparse.csr_matrix(frame.to_numpy()), var=pd.DataFrame(index=frame.columns))


def as_file(frame):
    pytest.importorskip("pyarrow")
    frame.assign(note="text").to_parquet("new.parquet")
    return "new.parquet"


def as_partitions(frame):
    pytest.importorskip("pyarrow")
    return pytest.importorskip("dask.dataframe").from_pandas(frame, 2)


FORMS = [
    pd.DataFrame,
    labelled,
    as_anndata,
    as_file,
    pytest.param(lambda frame: labelled(frame).chunk(cell=20, gene=5), marks=pytest.mark.slow),
    pytest.param(as_partitions, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("fitted_as", [labelled, pytest.param(pd.DataFrame, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS)
def test_extra_masked_and_absent_features(form, fitted_as, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = sfa.PPCA(2, feature_weights=MASK).fit(fitted_as(KNOWN))
    assert_allclose(model.transform(form(FRAME.iloc[:, :1:-1])), model.transform(KNOWN.to_numpy()), atol=1e-9)
    fewer = form(FRAME.iloc[:, :2:-1])
    gappy = KNOWN.assign(g2=np.nan).to_numpy()
    with pytest.warns(UserWarning, match="lacks 1: 'g2'"):
        scores, rebuilt = model.transform(fewer), model.reconstruct(fewer)
    assert_allclose(scores, model.transform(gappy), atol=1e-9)
    wanted = pd.DataFrame(model.reconstruct(gappy), columns=KNOWN.columns).iloc[:, :2:-1]
    if isinstance(rebuilt, xr.DataArray):
        wanted = wanted[rebuilt[rebuilt.dims[1]].values]
    assert_allclose(rebuilt, wanted, atol=1e-9)
    assert rebuilt.shape[1] == 11
    with pytest.raises(sfa.DoubtError, match="lacks 4: 'g2', 'g3'"):
        model.transform(form(FRAME.iloc[:, 6:]))
    with dask.config.set({"scalable_fa.trust": ["absent_features"]}), pytest.warns(UserWarning, match="lacks 4"):
        assert np.isfinite(np.asarray(model.transform(form(FRAME.iloc[:, 6:])))).all()


def test_absent_features_are_refused_where_they_cannot_be_gaps():
    with pytest.raises(ValueError, match=r"'g0'.*drop_rows"):
        sfa.PCA(2, missing="drop_rows").fit(FRAME).transform(FRAME.iloc[:, 1:])
    with pytest.raises(ValueError, match="none of them"):
        sfa.PCA(2).fit(FRAME).transform(FRAME.add_prefix("ENS"))


def test_repeated_names_pair_only_where_that_is_certain():
    def places(wanted, given):
        return match_names(pd.Index(wanted.split()), pd.Index(given.split()), np.ones(len(wanted.split()), bool), "PCA")

    assert_array_equal(places("a b", "x b x a"), [3, 1])
    assert_array_equal(places("a b a", "a x b a"), [0, 2, 3])
    assert_array_equal(places("a b a-1", "a x b a"), [0, 2, 3])
    for wanted, given in [("a b", "a b a"), ("a b a", "a b"), ("a a b", "b a a")]:
        with pytest.raises(ValueError, match="repeated"):
            places(wanted, given)


def test_sparse_rows_store_only_the_gaps_that_count():
    taken = take_columns(scipy.sparse.csr_array([[1, 0, 2], [0, 3, 0]]), np.array([2, GAP, UNUSED, 0]))
    assert_array_equal(taken.toarray(), [[2, np.nan, 0, 1], [0, np.nan, 0, 0]])
    assert taken.nnz == 4


def test_files_with_stations_in_another_order_join(tmp_path):
    data = labelled(FRAME).rename(cell="time").assign_coords(time=pd.date_range("2000", periods=50)).rename("v")
    data[:20].to_netcdf(tmp_path / "a.nc")
    data[20:, ::-1].to_netcdf(tmp_path / "b.nc")
    assert_array_equal(sfa.open_data(tmp_path / "*.nc").v, FRAME)
