import json
import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.planted import CountingStore, hide, linear

METHODS = {"pca": (2,), "ppca": (2,), "factor_analysis": (2,), "ica": (2,), "mixture": (2, 2)}


@pytest.fixture
def ds():
    """Two variables on different grids, with land, bounds, a grid mapping and a 360-day calendar."""
    values = linear(120, 26)
    sst = values[:, :20].reshape(120, 4, 5)
    sst[:, 0, :2] = np.nan
    time = xr.date_range("2000-01-01", periods=120, freq="MS", calendar="360_day", use_cftime=True)
    return xr.Dataset(
        {
            "sst": (
                ("time", "lat", "lon"),
                sst,
                {"units": "K", "grid_mapping": "crs", "scale": np.float32(2)},
            ),
            "air": (("station", "level", "time"), values[:, 20:].T[:, None], {"units": "K"}),
            "time_bnds": (("time", "two"), np.ones((120, 2))),
            "crs": 0,
            "depth": (("lat", "lon"), np.ones((4, 5))),
        },
        {
            "time": time,
            "lat": ("lat", np.float32([-30.1, 0, 60, 90]), {"units": "degrees_north"}),
            "lon": np.arange(5) * 10.0,
            "station": list("abcdef"),
            "latitude": ("station", np.arange(6) * 10.0),
            "season": ("time", np.arange(120) % 4),
        },
    )


def flat(ds):
    return np.c_[ds.sst.values.reshape(120, -1), ds.air.values[:, 0].T]


@pytest.mark.filterwarnings("ignore:Heywood", "ignore:Sources")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("chunks", [None, {"time": 50, "lat": 3, "station": 4}])
@pytest.mark.slow
def test_every_model_equals_its_fit_to_the_bare_matrix(ds, method, chunks, tmp_path, small_blocks):
    data = ds.chunk(chunks) if chunks else ds
    model = getattr(data.fa, method)(*METHODS[method])
    bare = type(model)(**model.get_params()).fit(flat(ds))
    assert_allclose(model.components_, bare.components_, atol=1e-6)
    assert model.n_passes_ == bare.n_passes_
    scores, restored = model.transform(data), model.reconstruct(data)
    assert scores.dims == ("time", "component")
    assert {"time", "season"} <= set(scores.coords)
    assert isinstance(scores.data, da.Array) == isinstance(restored.air.data, da.Array) == bool(chunks)
    assert (restored.air.dims, restored.sst.attrs) == (ds.air.dims, ds.sst.attrs)
    assert_allclose(flat(restored), bare.reconstruct(flat(ds)), atol=1e-5)
    model.save(tmp_path / "model.zarr")
    loaded = sfa.load(tmp_path / "model.zarr")
    for kind in ("component", "regression", "correlation"):
        xr.testing.assert_identical(loaded.patterns(kind), model.patterns(kind))
    assert loaded.patterns().sst.dims[-3:] == ("component", "lat", "lon")
    xr.testing.assert_identical(loaded.to_dataset(), model.to_dataset())
    model.to_dataset().to_netcdf(tmp_path / "model.nc")
    sfa.write(restored, tmp_path / "restored.zarr")
    xr.testing.assert_equal(sfa.open_data(tmp_path / "restored.zarr"), restored)
    xr.testing.assert_equal(loaded.transform(data), scores)


def test_new_data_is_matched_by_label(ds):
    model = ds.fa.ppca(2, feature_weights="coslat")
    scores = model.transform(ds)
    shuffled = ds[["air", "sst"]].isel(lat=slice(None, None, -1), station=[2, 0, 1, 5, 4, 3]).transpose("lon", ...)
    shuffled = shuffled.assign_coords(lat=[90, 60, 0, -30.1]).chunk(lat=1)
    xr.testing.assert_allclose(model.transform(shuffled), scores)
    assert_allclose(model.reconstruct(shuffled).sst, model.reconstruct(ds).sst[:, ::-1].transpose("lon", ...))
    ensemble = xr.concat([ds[["sst", "air"]]] * 2, pd.Index([7, 8], name="member")).rename(time="lead")
    assert_allclose(model.transform(ensemble).sel(member=8), scores)
    assert model.transform(ensemble).dims == ("member", "lead", "component")
    xr.testing.assert_allclose(model.transform(ds.isel(time=3)), scores[3])
    xr.testing.assert_allclose(model.inverse_transform(scores[3]).sst, model.reconstruct(ds.isel(time=3)).sst)
    xr.testing.assert_allclose(model.inverse_transform(scores.chunk(time=50).T[::-1]).sst, model.reconstruct(ds).sst)
    assert model.sample(7).sst.dims == ("sample", "lat", "lon")
    for other, complaint in [
        (ds.assign_coords(lon=ds.lon + 1), "grid of 'sst'.*'lon'"),
        (ds.isel(lat=[0, 1]), "grid of 'sst'"),
        (ds.assign_coords(latitude=ds.latitude + 1), "'latitude' differs"),
        (ds.assign(sst=ds.sst.assign_attrs(units="degC")), "units 'K'.*'degC'"),
        (ds.drop_vars("air"), "needs the variables 'air'"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            model.transform(other)


def test_several_sample_dimensions_and_no_coordinates(small_blocks):
    X, weights = linear(600, 12), np.arange(1.0, 21)
    epochs = xr.DataArray(X.reshape(20, 30, 12), dims=("epoch", "tick", "channel")).transpose(
        "tick", "channel", "epoch"
    )
    model = epochs.chunk(epoch=7, tick=8).fa.pca(
        3, dim=["epoch", "tick"], sample_weight=xr.DataArray(weights, dims="epoch")
    )
    expected = sfa.PCA(3).fit_transform(X, sample_weight=weights.repeat(30))
    assert_allclose(model.transform(epochs).transpose("epoch", "tick", ...).values.reshape(600, 3), expected, atol=1e-9)
    assert model.reconstruct(epochs).dims == epochs.dims
    with pytest.raises(ValueError, match=r"no time dimension.*'tick', 'channel', 'epoch'"):
        epochs.fa.pca(2)
    with pytest.raises(ValueError, match=r"no dimension 'trial'.*'tick'"):
        epochs.fa.pca(2, dim="trial")
    with pytest.raises(ValueError, match="no latitude"):
        epochs.fa.pca(2, dim="epoch", feature_weights="coslat")


def test_weights_and_scales(ds):
    cosine = np.sqrt(np.cos(np.deg2rad(ds.lat.astype(float))).where(ds.lat < 90, 0))
    model = ds.sst.fa.pca(2, feature_weights="coslat")
    assert model.patterns().sel(lat=90).isnull().all()
    assert_allclose(ds.sst.fa.pca(2, feature_weights=cosine[::-1]).components_, model.components_)
    curved = ds.sst.rename(lat="y", lon="x").drop_vars(["y", "x"])
    curved = curved.assign_coords(nav_lat=(("x", "y"), np.tile(ds.lat, (5, 1))))
    assert_allclose(curved.fa.pca(2, feature_weights="coslat").components_, model.components_)
    mixed = ds.assign(air=(ds.air * 100).assign_attrs(units="Pa"))
    with pytest.raises(sfa.DoubtError, match=r"different units \(K, Pa\)"):
        mixed.fa.pca(2)
    scale = mixed.fa.pca(2, standardize="variable").to_dataset()
    assert_allclose(scale.scale_air, mixed.air.var("time", ddof=1).mean() ** 0.5)
    scale = ds.sst[:, 1:].fa.pca(2, standardize="lat").to_dataset().scale
    assert_allclose(scale[:, 0], ds.sst[:, 1:].var("time", ddof=1).mean("lon") ** 0.5)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_packed_store_is_decoded_and_read_once(ds, tmp_path, zarr_format, small_blocks):
    import zarr

    packing = {
        "dtype": "int16",
        "scale_factor": 0.01,
        "add_offset": 1.0,
        "_FillValue": -999,
        "chunks": (40, 2, 5),
    }
    ds[["sst"]].to_zarr(tmp_path, encoding={"sst": packing}, zarr_format=zarr_format, consolidated=False)
    store = CountingStore(zarr.storage.LocalStore(tmp_path, read_only=True))
    opened = xr.open_zarr(store, consolidated=False)
    model = opened.fa.pca(2)
    assert sum(key.startswith("sst/") for key in store.reads) == 6
    assert_allclose(model.components_, opened.compute().fa.pca(2).components_)
    assert_allclose(sfa.PCA(2).fit(tmp_path).components_, model.components_)
    assert_allclose(sfa.PCA(2).fit(opened * 2).explained_variance_, 4 * model.explained_variance_)
    flipped = xr.open_zarr(store, consolidated=False, chunks=None).isel(lat=slice(None, None, -1))
    assert_allclose(model.transform(flipped), model.transform(opened))


def test_globs_of_netcdf_files(ds, tmp_path):
    for name, rows in (("b", slice(0, 50)), ("a", slice(50, None))):
        ds.isel(time=rows).to_netcdf(tmp_path / f"{name}.nc")
    pattern = str(tmp_path / "*.nc")
    assert "time_bnds" not in sfa.open_data(pattern)
    xr.testing.assert_allclose(sfa.PCA(2).fit_transform(pattern), ds.fa.pca(2).transform(ds))
    with pytest.raises(ValueError, match=r"no variable 'tos'.*'sst', 'air'"):
        sfa.open_data(pattern, "tos")
    late = ds.isel(time=slice(50, None))
    for other in (
        late.assign_coords(lon=ds.lon + 1),
        late.assign(sst=late.sst.assign_attrs(units="degC")),
        late.drop_vars("air"),
        ds.isel(time=slice(49, None)),
        ds.isel(time=slice(0, 50)).assign(sst=lambda same: (same.sst + 1).assign_attrs(units="K")),
    ):
        other.to_netcdf(tmp_path / "draft")
        (tmp_path / "draft").replace(tmp_path / "a.nc")
        with pytest.raises(ValueError, match="files disagree"):
            sfa.open_data(pattern)
    (tmp_path / "notes.md").write_text("not data")
    with pytest.raises(ValueError, match=r"notes\.md as a NetCDF file"):
        sfa.open_data(tmp_path / "notes.md")


@pytest.mark.parametrize("weighting", ["unweighted", "sqrt_coslat"])
def test_five_real_files_against_eofs(shared, weighting):
    patterns = np.load(shared / "climate/eof_reference_patterns.npz")
    for case in json.loads((shared / "climate/eof_reference.json").read_text())["cases"].values():
        name, expected = case["variable"], case[weighting]
        data = sfa.open_data(shared / "climate" / case["file"], name)
        model = data.fa.pca(8, feature_weights="coslat" if weighting == "sqrt_coslat" else None)
        assert_allclose(model.explained_variance_ratio_, expected["variance_fraction"], atol=1e-5)
        assert_allclose(model.eigenvalue_errors(model.n_samples_), expected["north_error"], rtol=1e-5)
        if (key := f"{name}.{weighting}.eofs") in patterns:
            assert_allclose(
                np.abs(model.patterns()[name][:5].fillna(0)), np.abs(np.nan_to_num(patterns[key])), atol=1e-5
            )


@pytest.mark.parametrize("weighting", ["equal", "latitude", "area"])
def test_eofs_published_solutions(shared, weighting):
    published = np.load(shared / "climate/eofs_test_reference.npz")
    sst = xr.DataArray(published["sst"], {name: published[name] for name in ("time", "latitude", "longitude")})
    weights = {"equal": None, "latitude": "coslat", "area": published["weights.area"]}[weighting]
    model = sst.fa.pca(feature_weights=weights)
    signs = np.sign((model.transform(sst).values * published[f"pcs.{weighting}"]).sum(0))[:, None, None]
    assert_allclose(model.explained_variance_, published[f"eigenvalues.{weighting}"], rtol=1e-4)
    assert_allclose(model.eigenvalue_errors(), published[f"errors.{weighting}"], rtol=1e-4)
    for kind, key in (("component", "eofs"), ("correlation", "eofscor"), ("regression", "eofscov")):
        assert_allclose(
            model.patterns(kind).fillna(0) * signs, np.nan_to_num(published[f"{key}.{weighting}"]), atol=1e-4
        )


def test_an_ocean_file_whole(shared):
    path = shared / "climate/tos_O1_2001-2002.nc"
    model = sfa.PCA(5, feature_weights="coslat").fit(path)
    assert int(model.patterns().tos[0].isnull().sum()) == 9510
    with xr.open_dataset(path, chunks={"lat": 40}) as chunked:
        assert_allclose(chunked.fa.pca(5, feature_weights="coslat").components_, model.components_, atol=1e-9)
    assert model.transform(path).time.dt.calendar == "360_day"


def test_ppca_fills_a_real_field(shared):
    sst = sfa.open_data(shared / "climate/sst_ndjfm_anom.nc").sst.compute()
    gappy = sst.copy(data=hide(sst.values, 0.2))
    filled, error = (
        gappy.fa.ppca(10).impute(gappy),
        lambda guess: ((guess - sst) ** 2).where(gappy.isnull()).mean(),
    )
    assert error(filled) < 0.3 * error(gappy.mean("time"))
    assert (filled.isnull() == sst.isnull()).all()


def test_a_truncated_classic_file_is_refused(ds, tmp_path):
    path = tmp_path / "half.nc"
    ds[["sst"]].to_netcdf(path, format="NETCDF3_64BIT")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match="shorter than its header says"):
        sfa.open_data(path)


def test_a_name_alone_does_not_make_bounds(ds):
    assert ds[["sst"]].rename(sst="out_of_bounds").fa.pca(2).n_features_in_ == 20


@pytest.mark.parametrize("modules", ["xarray, scalable_fa", "scalable_fa, xarray", "scalable_fa.accessor, xarray"])
@pytest.mark.slow
def test_the_accessor_is_there_in_any_order_of_imports(modules):
    check = f"import {modules}; print(type(xarray.Dataset().fa).__name__, type(xarray.DataArray().fa).__name__)"
    done = subprocess.run([sys.executable, "-W", "error", "-c", check], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("Accessor Accessor\n", "")
