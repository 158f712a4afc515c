import json
import shutil
import time
from dataclasses import asdict

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_equal
from sklearn.base import clone

import scalable_fa as sfa
from tests.fixtures import make_kinds, make_models
from tests.planted import linear

X = pd.DataFrame(linear(), columns=[f"item <{index}>" for index in range(12)])
MODELS = [
    sfa.PCA(3, whiten=True, feature_weights=pd.Series(np.arange(12.0), X.columns)),
    sfa.PCA(3, solver="tsqr"),
    sfa.PPCA(3, solver="em", feature_weights=np.arange(1.0, 13)),
    sfa.FactorAnalysis(3, rotation="promax", standardize=True),
    sfa.ICA(3, n_init=2),
    sfa.MixtureOfFactorAnalyzers(2, 2, n_init=1),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_model_comes_back_whole(model, tmp_path):
    model = clone(model).fit(X)
    model.save(tmp_path / "model.zarr")
    loaded = sfa.load(tmp_path / "model.zarr")
    assert vars(loaded).keys() == vars(model).keys()
    for name in vars(model).keys() - {"layout_", "summary_", "_held_out"}:
        assert_equal(np.asarray(getattr(loaded, name)), np.asarray(getattr(model, name)), name)
    if hasattr(model, "_held_out"):
        assert_equal(asdict(loaded._held_out), asdict(model._learnt()))
    assert_equal(loaded.transform(X[X.columns[::-1]]), model.transform(X))
    assert_equal(xr.open_zarr(tmp_path / "model.zarr").components.values, model.components_)
    assert "600 samples" in loaded._repr_html_()
    assert [path.name for path in tmp_path.iterdir()] == ["model.zarr"]


@pytest.mark.slow
def test_any_damage_is_noticed(tmp_path):
    sfa.FactorAnalysis(2).fit(X).save(tmp_path / "good")
    files = sorted(path for path in (tmp_path / "good").rglob("*") if path.is_file())
    for number, file in enumerate(files[::3] + files[-1:]):
        whole = file.read_bytes()
        file.unlink() if number % 2 else file.write_bytes(whole[:-5])
        with pytest.raises(ValueError, match="damaged"):
            sfa.load(tmp_path / "good")
        file.write_bytes(whole)
    assert sfa.load(tmp_path / "good").n_components_ == 2


def test_newer_and_foreign_stores_are_refused(tmp_path):
    sfa.PCA(2).fit(X).save(tmp_path / "model")
    metadata = json.loads((tmp_path / "model/zarr.json").read_text())
    metadata["attributes"]["format_version"] = 99
    (tmp_path / "model/zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="newer"):
        sfa.load(tmp_path / "model")
    sfa.write(X.to_numpy(), tmp_path / "data")
    with pytest.raises(ValueError, match="not a scalable-fa model"):
        sfa.load(tmp_path / "data")
    with pytest.raises(FileNotFoundError):
        sfa.load(tmp_path / "absent")


def test_nothing_is_overwritten_unasked(tmp_path):
    sfa.PCA(2).fit(X).save(tmp_path / "model")
    with pytest.raises(FileExistsError, match="overwrite"):
        sfa.PCA(3).fit(X).save(tmp_path / "model")
    assert sfa.load(tmp_path / "model").n_components_ == 2
    sfa.PCA(3).fit(X).save(tmp_path / "model", overwrite=True)
    assert sfa.load(tmp_path / "model").n_components_ == 3
    with pytest.raises(FileExistsError, match="never overwritten"):
        sfa.write(np.ones(3), tmp_path, overwrite=True)


def test_a_failed_write_leaves_what_was_there(tmp_path):
    def failing(block, block_id=None):
        if block_id[0] == 3:
            time.sleep(0.05)
            raise RuntimeError("lost")
        if block_id[0] in (2, 4):  # still at work when the other fails
            time.sleep(0.1)
        return block

    broken = da.zeros((10, 2), chunks=2).map_blocks(failing, dtype=float)
    with pytest.raises(RuntimeError, match="lost"):
        sfa.write(broken, tmp_path / "out")
    time.sleep(0.2)
    assert not list(tmp_path.iterdir())
    sfa.write(da.ones((10, 2), chunks=((3, 1, 6), 2)), tmp_path / "out")
    with pytest.raises(RuntimeError, match="lost"):
        sfa.write(broken, tmp_path / "out", overwrite=True)
    assert (sfa.open_data(tmp_path / "out") == 1).all()


@pytest.mark.parametrize("name", make_models.MODELS)
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_every_format_keeps_opening(version, name, tmp_path):
    shutil.unpack_archive(make_models.archive(version), tmp_path)
    model, data = sfa.load(tmp_path / f"{name}.zarr"), xr.load_dataarray(tmp_path / "data.nc")
    assert_allclose(model.transform(data[:, ::-1]), np.load(tmp_path / f"{name}.npy"), atol=1e-9)
    assert model.patterns().lat.attrs["units"] == "degrees_north"
    if hasattr(model, "impute"):
        deviation = model.impute(data.where(data.lat > 0), return_std=True, reference=data)[1]
        assert (deviation.isel(lat=0) > 0).all()
    if hasattr(model, "partial_fit"):
        assert model.partial_fit(data).n_samples_ == 400


@pytest.mark.parametrize("name", make_kinds.MODELS)
def test_stored_series_counts_genotypes_and_answers_keep_their_results(name, tmp_path):
    shutil.unpack_archive(make_kinds.archive(4), tmp_path)
    found = make_kinds.results(name, sfa.load(tmp_path / f"{name}.zarr"), xr.load_dataarray(tmp_path / f"{name}.nc"))
    assert_allclose(found, np.load(tmp_path / f"{name}.npy"), rtol=1e-6, atol=1e-9)


def test_a_stored_reading_and_calibration_keep_their_p_values(tmp_path):
    shutil.unpack_archive(make_models.archive(4), tmp_path)
    assert (xr.load_dataarray(tmp_path / "coded.nc") == -999).any()
    found = sfa.load(tmp_path / "coded.zarr").monitor(tmp_path / "coded.nc")
    assert_allclose(found.p_value, np.load(tmp_path / "coded.npy"), rtol=1e-6)


@pytest.mark.parametrize("version", [3, 4])
def test_stored_anomalies_and_pairs_keep_their_scores(version, tmp_path):
    shutil.unpack_archive(make_models.archive(version), tmp_path)
    data = xr.load_dataarray(tmp_path / "dated.nc")
    for name in ("mca", "cca"):
        scores = sfa.load(tmp_path / f"{name}.zarr").transform(data[:, :1], data[:, 1:])
        assert_allclose(scores, np.load(tmp_path / f"{name}.npy"), atol=1e-9)
    model = sfa.load(tmp_path / "anomalies.zarr")
    assert_allclose(model.transform(data), np.load(tmp_path / "anomalies.npy"), atol=1e-9)
    whole = clone(model).fit(data)
    assert_allclose(model.partial_fit(data[150:]).explained_variance_, whole.explained_variance_)


def test_a_stored_posterior_keeps_its_deviations(tmp_path):
    shutil.unpack_archive(make_models.archive(2), tmp_path)
    model = sfa.load(tmp_path / "bayesian.zarr")
    found = model.impute(xr.load_dataarray(tmp_path / "cloudy.nc"), return_std=True)
    assert_allclose(found, np.load(tmp_path / "bayesian.npy"), atol=1e-9)
    assert [row["n_components"] for row in model.validation_] == [1, 2]
