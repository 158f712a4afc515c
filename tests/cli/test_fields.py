import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.cli.test_commands import run
from tests.data.test_selecting import CUT, FIELD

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
    assert f"{expected.explained_variance_[1]:.6g} {expected.explained_variance_ratio_[1]:.1%}" in " ".join(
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
