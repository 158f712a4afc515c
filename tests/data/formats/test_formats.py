"""An array means the same in every container, and by every route."""

import pickle
import shutil
import warnings

import dask
import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa.data.formats.objects import as_part
from tests.planted import dense_pca, linear
from tests.unattended.helpers import cli

X = linear(90, 6)
NAMES = list("abcdef")


def write_netcdf(path, stored, attrs, form="NETCDF4"):
    attrs = dict(attrs)
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("time", None)
        file.createDimension("x", stored.shape[1])
        variable = file.createVariable("v", stored.dtype, ("time", "x"), fill_value=attrs.pop("_FillValue", None))
        variable.setncatts(attrs)
        variable.set_auto_maskandscale(False)
        variable[:] = stored
    return path


def netcdf_routes(stored, attrs):
    for form in ("NETCDF4", "NETCDF3_64BIT_DATA"):
        path = write_netcdf(f"{form}.nc", stored, attrs, form)
        yield from (path, [path], f"{path}/v", sfa.open_data(path).isel(time=slice(None, None, -1)))
        with netCDF4.Dataset(path) as file:
            yield file["v"]
        for options in ({}, {"chunks": {"time": 40}}, {"decode_cf": False}):
            with xr.open_dataset(path, **options) as dataset:
                yield dataset
        yield xr.load_dataset(path).v


def zarr_routes(stored, attrs):
    attrs = {key: np.asarray(value).tolist() for key, value in attrs.items()}
    for version in (2, 3):
        options = {"data": stored, "chunks": (40, 4), "overwrite": True, "config": {"write_empty_chunks": True}}
        lone = zarr.create_array(f"lone{version}.zarr", zarr_format=version, attributes=attrs, **options)
        yield from (lone, f"lone{version}.zarr")
        path = f"group{version}.zarr"
        dataset = xr.Dataset({"v": (("time", "x"), stored, attrs)})
        dataset.chunk(time=40).to_zarr(path, mode="w", zarr_format=version, consolidated=False)
        yield from (path, f"{path}/v", zarr.open_group(path)["v"], xr.open_zarr(path, consolidated=False))
        yield shutil.copytree(f"{path}/v", f"apart{version}", dirs_exist_ok=True)
        yield shutil.make_archive(path, "zip", path if version == 2 else ".", "." if version == 2 else path)


def hdf5_routes(stored, attrs):
    h5py = pytest.importorskip("h5py")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("g/v", data=stored, chunks=(40, 4), compression="gzip").attrs.update(attrs)
    yield "a.h5/g/v"
    with h5py.File("a.h5") as file:
        yield file["g/v"]


def encoded(values, gaps, dtype, packed, convention):
    """Stored values and attributes, and the measurements that they stand for."""
    attrs = {"scale_factor": np.float64(-0.125), "add_offset": np.float64(3)} if packed else {}
    stored = np.round(values * 4).astype(dtype)
    truth = stored * -0.125 + 3 if packed else stored.astype(float)
    stored[gaps] = netCDF4.default_fillvals[dtype] if convention == "default" else -120
    code = stored.dtype.type
    attrs |= {
        "default": {},
        "fill": {"_FillValue": code(-120)},
        "missing": {"missing_value": code(-120)},
        "minimum": {"valid_min": code(stored[~gaps].min())},
        "range": {"valid_range": np.array([stored[~gaps].min(), stored[~gaps].max()])},
    }[convention]
    return stored, attrs, np.where(gaps, np.nan, truth)


def rows_of(data):
    """What a fit reads, to the last entry: with every component kept, only rows with gaps are lost."""
    model = sfa.PCA(missing="drop_rows").fit(data)
    return model.n_samples_, model.mean_, model.explained_variance_


@pytest.mark.filterwarnings("ignore:.*valid")
@pytest.mark.parametrize("routes", [netcdf_routes, zarr_routes, hdf5_routes])
@settings(max_examples=8)
@given(
    seed=st.integers(0, 99),
    dtype=st.sampled_from(["i1", "i2", "i4", "f4", "f8"]),
    packed=st.booleans(),
    convention=st.sampled_from(["default", "fill", "missing", "minimum", "range"]),
)
@pytest.mark.slow
def test_one_answer_in_every_container(routes, seed, dtype, packed, convention):
    if convention == "default" and (routes is not netcdf_routes or dtype == "i1"):
        convention = "fill"
    gaps = np.random.default_rng(seed).random(X.shape) < 0.04
    stored, attrs, truth = encoded(linear(90, 6, seed=seed).clip(-20, 20), gaps, dtype, packed, convention)
    whole = truth[~gaps.any(axis=1)]
    for data in routes(stored, attrs):
        count, mean, variances = rows_of(data)
        assert count == len(whole), data
        assert_allclose(mean, whole.mean(axis=0), atol=1e-9)
        assert_allclose(variances, dense_pca(whole, 6)[0], rtol=1e-7)


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "u1"])
def test_the_default_fill_of_every_type_but_bytes_is_a_gap(dtype):
    stored = np.array([[1, 2], [netCDF4.default_fillvals[dtype], 4]], dtype)
    found = sfa.open_data(write_netcdf("a.nc", stored, {})).v.values
    assert_array_equal(found, [[1, 2], [255 if dtype == "u1" else np.nan, 4]])


def test_unsigned_bytes_and_a_range_in_the_units_of_the_measurements():
    unsigned = {"_Unsigned": "true", "_FillValue": np.int8(-1), "valid_range": np.int8([1, -6])}
    found = sfa.open_data(write_netcdf("a.nc", np.int8([[-1, -56, 0, -5, 7]]), unsigned, "NETCDF3_CLASSIC"))
    assert_array_equal(found.v, [[np.nan, 200, np.nan, np.nan, 7]])
    packed = {"scale_factor": np.float32(0.01), "add_offset": np.float32(500), "valid_range": np.float32([150, 400])}
    found = sfa.open_data(write_netcdf("b.nc", np.int16([[-10_000, -9999, -20_000]]), packed))
    assert_allclose(found.v, [[400, np.nan, 300]])


def test_the_user_has_the_last_word_on_gaps():
    stored = np.float32([[1, -9999], [50, 2]])
    write_netcdf("a.nc", stored, {"valid_max": np.float32(10)})
    assert_array_equal(sfa.open_data("a.nc", missing_value=-9999).v, [[1, np.nan], [np.nan, 2]])
    with dask.config.set({"scalable_fa.trust": ["fill_values"]}):
        assert_array_equal(sfa.PCA(1).fit(sfa.open_data("a.nc", valid_range=False)).mean_, stored.mean(axis=0))
    with pytest.raises(ValueError, match="must be a number"):
        sfa.open_data("a.nc", missing_value=[None])
    calls = np.random.default_rng(0).integers(-1, 3, (200, 4), "i1")
    np.save("calls.npy", calls)
    cli("fit", "calls.npy", "--model", "pca", "-k", 1, "--missing", "drop_rows", "--missing-value=-1", "-o", "m")
    assert sfa.load("m").n_samples_ == (calls >= 0).all(axis=1).sum()


def test_stored_work_belongs_to_one_way_of_reading():
    np.save("a.npy", X)
    sfa.PCA(2).fit("a.npy", checkpoint="saved")
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(2).fit(sfa.open_data("a.npy", missing_value=-1), checkpoint="saved")
    sfa.update(sfa.PCA(2), ["a.npy"], "state")
    with pytest.raises(ValueError, match="built with missing_value=None"):
        sfa.update(sfa.PCA(2), ["a.npy"], "state", missing_value=-1)


def test_the_range_of_a_temperature_is_not_that_of_its_anomaly():
    write_netcdf("a.nc", 290 + X, {"valid_min": 250.0})
    with xr.set_options(keep_attrs=True):
        for field in (xr.load_dataset("a.nc").v, sfa.open_data("a.nc").v):
            assert_allclose(sfa.PCA(2).fit(field - 290).mean_, X.mean(axis=0))
            assert "valid_min" not in sfa.PCA(2).fit(field).reconstruct(field).attrs


def test_zeros_of_a_packed_zarr_2_array_are_in_doubt():
    stored = np.round(X * 100).astype("i2")
    stored[::9] = 0
    zarr.create_array("a.zarr", data=stored, zarr_format=2, fill_value=0, attributes={"scale_factor": 0.01})
    with pytest.raises(sfa.DoubtError, match="missing_value=0"):
        sfa.PCA(2).fit("a.zarr")
    model = sfa.PPCA(2).fit(sfa.open_data("a.zarr", missing_value=0))
    assert (model.n_samples_, model.warnings_) == (80, [])


class Recorder:
    """The least that an array can be: integers by its own account, with a mask."""

    shape = X.shape
    dtype = np.dtype("i2")

    def __init__(self):
        self.reads = []

    def __getitem__(self, box):
        self.reads.append(box[0].stop - box[0].start)
        return np.ma.array(X, mask=np.indices(X.shape)[0] < 10)[box]


def test_anything_that_can_be_sliced_is_streamed_with_its_mask(small_blocks):
    array = Recorder()
    sfa.plan(sfa.PCA(2), array)
    assert not array.reads
    model = sfa.PCA(2).fit(array)
    assert max(array.reads) < sum(array.reads) == len(X)
    assert_allclose(model.mean_, X[10:].mean(axis=0))
    assert isinstance(model.transform(array), np.ndarray)


@pytest.mark.parametrize("data", [{"a": [1, 2]}, iter(X), object(), None, {1, 2}], ids=lambda data: type(data).__name__)
def test_any_other_type_is_named(data):
    with pytest.raises(TypeError, match=f"Cannot read a {type(data).__name__} "):
        sfa.PCA(1).fit(data)


@pytest.mark.parametrize(
    ("library", "maker"), [("polars", "DataFrame"), ("pyarrow", "table"), ("pyarrow", "record_batch")]
)
def test_tables_of_other_libraries(library, maker):
    make = getattr(pytest.importorskip(library), maker)
    columns = {
        "a": [None, *[0, 3, 1, 7] * 22, 2],
        "b": [True, None, False] * 30,
        "c": X[:, 0],
        "d": X[:, 1],
    }
    frame = pd.DataFrame(columns).astype(float)
    model = sfa.PPCA(1).fit(make(columns))
    assert list(model.feature_names_in_) == list(columns)
    assert_allclose(model.transform(make(dict(reversed(columns.items())))), sfa.PPCA(1).fit_transform(frame))
    with pytest.raises(TypeError, match="column 'who' are text"):
        sfa.PCA(1).fit(make(columns | {"who": [None, "1"] * 45}))


def test_an_nwb_movie(h5py):
    with h5py.File("session.nwb", "w") as file:
        file.create_dataset("acquisition/movie/data", data=X.reshape(90, 2, 3), chunks=(7, 2, 3))
        file["acquisition/movie/timestamps"] = np.arange(90.0)
    with pytest.raises(ValueError, match="largest are: 'acquisition/movie/data'"):
        sfa.PCA(2).fit("session.nwb")
    with h5py.File("session.nwb") as file:
        movie = file["acquisition/movie/data"]
        for data in (movie, "session.nwb/acquisition/movie/data", "session.nwb/acquisition/movie"):
            model = sfa.PCA(2).fit(data)
            assert_allclose(model.explained_variance_, dense_pca(X, 2)[0])
            patterns = model.patterns()  # a path opens as a Dataset
            assert (patterns["values"] if isinstance(patterns, xr.Dataset) else patterns).shape == (2, 2, 3)
        sent = pickle.dumps(as_part(movie).source)
    assert_array_equal(pickle.loads(sent)[3:5, :, :], X.reshape(90, 2, 3)[3:5])


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_anndata(kind, small_blocks):
    anndata = pytest.importorskip("anndata")
    counts = np.where(X > 0, X, 0)
    cells = anndata.AnnData(kind(counts), var=pd.DataFrame(index=NAMES), layers={"twice": kind(2 * counts)})
    with warnings.catch_warnings(action="ignore"), anndata.settings.override(allow_write_nullable_strings=True):
        cells.write_h5ad("a.h5ad", compression="gzip")
        cells.write_zarr("a.zarr")
    expected = sfa.PCA(2).fit_transform(counts)
    for data in (cells, "a.h5ad", "a.zarr", anndata.read_h5ad("a.h5ad", backed="r")):
        model = sfa.PCA(2).fit(data)
        assert list(model.feature_names_in_) == NAMES
        assert_allclose(model.transform(data), expected, atol=1e-9)
        assert_allclose(model.transform(cells[:, ::-1]), expected, atol=1e-9)
    for path in ("a.h5ad", "a.zarr"):
        assert_allclose(sfa.open_data(path, "twice").twice[5:50:3, 1:], 2 * counts[5:50:3, 1:])
        with pytest.raises(ValueError, match="'X', 'twice'"):
            sfa.open_data(path, "thrice")


def test_a_list_of_bare_arrays_is_joined_in_its_own_order():
    np.save("1.npy", X[30:])
    np.save("2.npy", X[:30])
    assert_array_equal(sfa.open_data(["2.npy", "1.npy"]), X)
    with pytest.raises(ValueError, match="more than once"):
        sfa.open_data(["2.npy", "*.npy"])


def test_a_group_of_a_netcdf_file():
    xr.Dataset({"v": (("time", "x"), X)}).to_netcdf("a.nc", group="ocean")
    assert_array_equal(sfa.open_data("a.nc/ocean").v, X)
    with pytest.raises(ValueError, match="no group or variable 'land'"):
        sfa.open_data("a.nc/land")


def test_a_custom_getitem_is_honoured():
    array = zarr.create_array("a.zarr", data=X, chunks=(40, 6))
    doubled = da.from_array(array, array.chunks, getitem=lambda array, box: 2 * array[box])
    assert_allclose(sfa.PCA(2).fit(doubled).mean_, 2 * X.mean(axis=0))
