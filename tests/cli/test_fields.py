import json

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.cli.test_commands import run
from tests.data.align.test_selection import CUT, FIELD

SEL = "--sel level=500 --sel lat=30:50 --sel lon=-60:30 --sel time=1990-07:"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FIELD.to_netcdf("z.nc")


def test_a_selection_from_fit_to_export():
    FIELD.isel(time=slice(12)).to_netcdf("a.nc")
    FIELD.isel(time=slice(12, None)).to_netcdf("b.nc")
    run(f"fit a.nc b.nc --model pca -k 3 --rotation varimax {SEL} -o model.zarr")
    expected = sfa.PCA(3, rotation="varimax").fit(CUT)
    for flags, first in (("", 0), (SEL, 6)):
        run(f"transform model.zarr z.nc {flags} -o scores.nc --overwrite")
        scores = xr.load_dataset("scores.nc").scores
        assert scores.shape == (24 - first, 3)
        assert_allclose(scores[-18:], expected.transform(CUT), atol=1e-8)
    run("export model.zarr -o all.nc")
    xr.testing.assert_allclose(xr.load_dataset("all.nc").components_z, expected.to_dataset().components_z)
    run("export model.zarr --kind correlation -o maps.zarr")
    xr.testing.assert_allclose(sfa.open_data("maps.zarr").z.compute(), expected.patterns("correlation").z)
    assert "--overwrite" in run("export model.zarr -o all.nc", 2).stderr
    assert "would replace" in run("export model.zarr -o model.zarr --overwrite", 2).stderr
    assert "would replace" in run("transform model.zarr a.nc b.nc -o b.nc --overwrite", 2).stderr
    text = run("info model.zarr").stdout
    assert "Loadings" not in text
    assert f"{expected.explained_variance_[1]:.6g} {expected.explained_variance_ratio_[1]:.2%}" in " ".join(
        text.split()
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("z.nc --sel level", "DIM=VALUE"),
        ("z.nc --sel level=500 --sel level=850", "level=500,850"),
        ("z.nc --sel level=700", "'500', '850'"),
        ("x.npy --sel level=700", "no labels"),
    ],
)
def test_bad_selections(flags, complaint):
    np.save("x.npy", np.eye(3))
    assert complaint in run(f"plan {flags} --model pca", 2).stderr


@pytest.mark.parametrize(
    ("flags", "detrend"),
    [("--detrend z.nc", True), ("z.nc --detrend", True), ("--detrend 2 z.nc", 2), ("z.nc --no-detrend", False)],
)
def test_anomalies(flags, detrend):
    run(f"fit --model pca -k 2 --climatology season -o model.zarr {flags}")
    expected = sfa.PCA(2, climatology="season", detrend=detrend).fit(FIELD)
    assert_allclose(sfa.load("model.zarr").explained_variance_, expected.explained_variance_)


def test_two_fields():
    other = FIELD.sel(level=850).isel(lon=slice(3)).assign(w=lambda data: data.z**2)
    other.isel(time=slice(12)).to_netcdf("a.nc")
    other.isel(time=slice(12, None)).to_netcdf("b.nc")
    run(f"fit z.nc --var z {SEL} --with a.nc b.nc --model cca -k 2 --n-pcs 3,4 -o model.zarr")
    expected = sfa.CCA(2, n_pcs=(3, 4)).fit(CUT, other.z[6:])
    assert f"{expected.correlations_[1]:.3f}" in run("info model.zarr").stdout
    assert_allclose(json.loads(run("info model.zarr --json").stdout)["correlations"], expected.correlations_)
    run("transform model.zarr z.nc --with b.nc --flip 1 --keep 1, -o scores.nc")
    scores = xr.load_dataset("scores.nc")
    assert_allclose(scores.scores_x[6:, 0], -expected.transform(CUT)[:, 1])
    assert_allclose(scores.scores_y[:, 0], -expected.transform(Y=other.z[12:])[:, 1])
    run("export model.zarr --kind heterogeneous -o maps.nc")
    assert_allclose(xr.load_dataset("maps.nc").z_y, expected.patterns("heterogeneous")[1])
    plan = run("plan z.nc --sel level=500 --with-sel level=850 --model mca -k 2 --json")
    assert json.loads(plan.stdout)["solver"]
    assert "needs a second field" in run("plan z.nc --model mca", 2).stderr
    assert "takes one field" in run("plan z.nc --model pca --with a.nc", 2).stderr
    assert "cannot score" in run("score model.zarr z.nc", 2).stderr


def test_regress_and_bootstrap():
    model = sfa.PCA(2).fit(FIELD.sel(level=500))
    model.save("model.zarr")
    run("regress model.zarr z.nc --with-sel level=850 --keep 1 -o maps.nc")
    expected = model.keep(1).regress(FIELD.sel(level=500), FIELD.sel(level=850))
    xr.testing.assert_allclose(xr.load_dataset("maps.nc"), expected)
    run("bootstrap model.zarr z.nc --n-resamples 40 --block 2 -o intervals.nc")
    expected = sfa.bootstrap(model, FIELD.sel(level=500), 40, 2)
    xr.testing.assert_allclose(xr.load_dataset("intervals.nc"), expected)
