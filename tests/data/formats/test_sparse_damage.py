"""A sparse matrix that points outside itself is an error. Unchecked, each of these can crash Python."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr

import scalable_fa as sfa

FAULTS = [("indptr", 3, 10**8), ("indptr", -1, 0), ("indices", 3, 10**8), ("indices", 0, -4)]


def sound(layout):
    return scipy.sparse.random_array((30, 10), density=0.3, format=layout, rng=0)


def one_chunk(matrix, meta):
    return da.from_delayed(dask.delayed(lambda: matrix)(), matrix.shape, float, meta=meta)


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr"])
@pytest.mark.parametrize(("name", "place", "value"), FAULTS)
def test_in_memory_and_in_dask_chunks(layout, name, place, value):
    matrix = sound(layout)
    getattr(matrix, name)[place] = value
    for data in (matrix, one_chunk(matrix, None), one_chunk(matrix, scipy.sparse.csr_array((0, 0)))):
        with pytest.raises(ValueError, match=f"damaged.*{name}"):
            sfa.PCA(2).fit(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(("name", "place", "value"), FAULTS[1:3])
def test_in_anndata_files(tmp_path, layout, name, place, value):
    anndata = pytest.importorskip("anndata")
    h5py = pytest.importorskip("h5py")
    with anndata.settings.override(allow_write_nullable_strings=True):
        cells = anndata.AnnData(sound(layout))
        cells.write_h5ad(tmp_path / "a.h5ad")
        cells.write_zarr(tmp_path / "a.zarr")
    with h5py.File(tmp_path / "a.h5ad", "r+") as file:
        file["X"][name][place] = value
    zarr.open_array(tmp_path / "a.zarr/X" / name)[place] = value
    for data in (tmp_path / "a.h5ad", tmp_path / "a.zarr", anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")):
        with pytest.raises(ValueError, match=rf"a\.(h5ad|zarr) is damaged.*{name}"):
            sfa.PCA(2).fit(data)


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_backed_anndata_gives_the_fit_in_memory(tmp_path, layout):
    anndata = pytest.importorskip("anndata")
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(sound(layout)).write_h5ad(tmp_path / "a.h5ad")
    found = sfa.PCA(2).fit(anndata.read_h5ad(tmp_path / "a.h5ad", backed="r"))
    np.testing.assert_allclose(found.components_, sfa.PCA(2).fit(sound(layout).toarray()).components_, atol=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("name", ["data", "indices"])
def test_a_lost_chunk_stops_a_fit_and_a_transform(tmp_path, layout, name):
    anndata = pytest.importorskip("anndata")
    counts = (3 * sound(layout)).ceil()
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(counts).write_zarr(store := tmp_path / "a.zarr")
    group = zarr.open_group(store, use_consolidated=False)
    array = group["X"].create_array(name, data=getattr(counts, name), chunks=(10,), overwrite=True)
    zarr.consolidate_metadata(store)
    model = sfa.PCA(2).fit(store)
    (store / "X" / name / array.metadata.encode_chunk_key((2,))).unlink()
    for use in (sfa.PCA(2).fit, model.transform):
        with pytest.raises(sfa.DoubtError, match="sparse matrix is incomplete"):
            use(store)
    with dask.config.set({"scalable_fa.trust": "absent_chunks"}):
        assert sfa.PCA(2).fit(store).n_components_ == 2
