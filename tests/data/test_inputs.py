import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa.data.formats.zarr.arrays import ZarrSource
from tests.planted import CountingStore, dense_pca, linear, stored

X = linear(400, 12)


def saved(path, values):
    np.save(path, values)
    return path


def mapped(folder):
    return np.load(saved(folder / "x.npy", X), mmap_mode="r")


def pieces(folder):
    for number, rows in zip((1, 2, 10), np.split(X, [50, 300]), strict=True):
        np.save(folder / f"part{number}.npy", rows)
    return str(folder / "part*.npy")


def unknown(_):
    array = da.from_array(np.r_[np.full((90, 12), 99.0), X], (70, 5))
    return array[array[:, 0] < 99]


def in_store(**options):
    return lambda folder: stored(folder / "x.zarr", X, (64, 5), **options).store.root


def bare_group(folder):
    zarr.open_group(folder / "g.zarr").create_array("signal", data=X, chunks=(64, 12))
    return folder / "g.zarr"


def named_group(folder):
    xr.Dataset({"signal": (("row", "column"), X)}).chunk(row=64).to_zarr(folder / "g.zarr", zarr_format=2)
    return folder / "g.zarr"


INPUTS = {
    "list": (lambda _: X.tolist(), np.ndarray),
    "fortran": (lambda _: np.asfortranarray(X), np.ndarray),
    "big-endian": (lambda _: X.astype(">f8"), np.ndarray),
    "memmap": (mapped, np.ndarray),
    "memmap view": (
        lambda folder: np.load(saved(folder / "x.npy", np.r_[X[:3], X]), mmap_mode="r")[3:],
        np.ndarray,
    ),
    "frame": (lambda _: pd.DataFrame(X, columns=list("abcdefghijkl")), np.ndarray),
    "csr": (lambda _: scipy.sparse.csr_matrix(X), np.ndarray),
    "coo": (lambda _: scipy.sparse.coo_array(X), np.ndarray),
    "scipy blocks": (lambda _: da.from_array(X, (90, 5)).map_blocks(scipy.sparse.csr_matrix), da.Array),
    "sparse blocks": (lambda _: da.from_array(X, (90, 5)).map_blocks(sparse.COO), da.Array),
    "tiny chunks": (lambda _: da.from_array(X, (3, 2)), da.Array),
    "unknown sizes": (unknown, da.Array),
    "zarr array": (lambda folder: stored(folder / "x.zarr", X, (400, 1)), da.Array),
    "zarr 3": (in_store(), da.Array),
    "zarr 2": (in_store(zarr_format=2), da.Array),
    "shards": (in_store(shards=(128, 10)), da.Array),
    "npy": (lambda folder: saved(folder / "x.npy", np.asfortranarray(X)), da.Array),
    "npy glob": (pieces, da.Array),
    "bare group": (bare_group, xr.DataArray),
    "named group": (named_group, xr.DataArray),
}


@pytest.mark.parametrize("name", INPUTS)
def test_every_kind_of_input(name, tmp_path, small_blocks):
    make, result = INPUTS[name]
    data, (variances, vectors) = make(tmp_path), dense_pca(X, 3)
    pca = sfa.PCA(3).fit(data)
    assert_allclose(pca.explained_variance_, variances)
    scores = pca.transform(data)
    assert isinstance(scores, result)
    assert_allclose(scores, (X - X.mean(0)) @ vectors.T, atol=1e-9)
    sfa.write(scores, tmp_path / "scores.zarr")
    assert_allclose(sfa.PCA(3).fit(tmp_path / "scores.zarr").explained_variance_, variances)
    assert np.asarray(pca.score_samples(data)).mean() == pytest.approx(pca.score(data))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "longdouble"])
def test_every_real_dtype(dtype):
    values = (X.mean(0) < X if dtype == "bool" else X * 8 + 120).astype(dtype)
    values.flags.writeable = False
    pca = sfa.PCA(3).fit(values)
    assert_allclose(pca.explained_variance_, dense_pca(values, 3)[0])
    assert pca.transform(values).dtype == (np.float32 if dtype in ("float16", "float32") else np.float64)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.GzipCodec(level=1)},
        {"compressors": None},
        {"filters": zarr.codecs.TransposeCodec(order=(1, 0))},
        {"serializer": zarr.codecs.BytesCodec(endian="big")},
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F"},
        {"shards": (600, 600)},
    ],
)
def test_direct_reads_equal_zarrs_own(options, tmp_path):
    values = np.random.default_rng(0).random((700, 500), np.float32)
    values[:300, :300] = 7
    source = ZarrSource(stored(tmp_path, values, (300, 300), fill_value=7, **options))
    for box in np.s_[:, :], np.s_[300:600, 0:300], np.s_[10:650, 290:310], np.s_[::2, 3]:
        assert_array_equal(source[box], values[box])


@pytest.mark.parametrize("rows", [50, 2**15, 2**18])
@pytest.mark.parametrize("damage", ["truncated", "short"])
def test_a_corrupt_chunk_is_named(tmp_path, rows, damage):
    values = linear(3 * rows, 4)
    stored(tmp_path / "x", values, (rows, 4))
    stored(tmp_path / "other", values, (rows // 2, 4))
    chunk = tmp_path / "x/c/1/0"
    chunk.write_bytes(chunk.read_bytes()[:-9] if damage == "truncated" else (tmp_path / "other/c/0/0").read_bytes())
    with pytest.raises(ValueError, match="chunk c/1/0 of the input is corrupt"):
        sfa.PCA(2).fit(tmp_path / "x")


def test_dask_chunks_that_split_stored_ones_decode_them_once(small_blocks):
    store = CountingStore(zarr.storage.MemoryStore())
    array = stored(store, X, (200, 12))
    store.reads.clear()
    sfa.PCA(2).fit(da.from_array(array, (10, 3)))
    assert len(store.reads) == 2


def test_summaries_merge():
    frame, weights = pd.DataFrame(X + 1e8, columns=list("abcdefghijkl")), np.arange(400) % 3
    first, second = sfa.summarize(frame[:1], weights[1:2]), sfa.summarize(frame.iloc[1:, ::-1], weights[1:])
    total, weights[0] = sum([first, second]), 1
    assert total.count == weights.sum()
    assert_allclose(total.mean, np.average(frame, 0, weights), rtol=1e-14)
    assert_allclose(total.covariance, np.cov(X.T, fweights=weights), atol=1e-6)
    for kind in (sfa.PCA, sfa.PPCA, sfa.FactorAnalysis):
        model = kind(2).fit(total)
        assert model.n_passes_ == 0
        assert_allclose(model.transform(frame), kind(2).fit_transform(frame, sample_weight=weights), atol=1e-5)


def test_bad_summaries():
    for matrix, complaint in [
        (np.ones((2, 3)), "square"),
        ([[1, 0.5], [0, 1]], "symmetric"),
        ([[1, 2], [2, 1]], "semi-definite"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            sfa.Summary.from_covariance(matrix, 10)
    with pytest.raises(ValueError, match="needs complete rows"):
        sfa.PCA(2).partial_fit(linear(gaps=0.1))
    with pytest.raises(ValueError, match="has no rows"):
        sfa.PPCA(2, solver="em").fit(sfa.summarize(X))
    with pytest.raises(TypeError, match="not a Summary"):
        sfa.ICA(2).fit(sfa.summarize(X))
