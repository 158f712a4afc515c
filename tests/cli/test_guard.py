"""No command replaces what it reads, however either is named."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from tests.unattended.helpers import cli, planted, snapshot

ROWS = planted(60, 4)
FIELD = xr.Dataset({"v": (("time", "x"), ROWS)}, {"time": pd.date_range("2000", periods=60), "x": range(4)})
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))


def netcdf_files():
    FIELD.isel(time=slice(30)).to_netcdf("data/day1.nc")
    FIELD.isel(time=slice(30, 60)).to_netcdf("data/day2.nc")
    return ["data/day*.nc", "data/day?.nc/v", "data/day2.nc", "data/day2.nc/v"], ["data/day2.nc"]


def zarr_group():
    sfa.write(FIELD, "data/x.zarr")
    return ["data/x.zarr", "data/x.zarr/v", "data/*.zarr", "data/x.zarr/"], [
        f"data/x.zarr{inner}" for inner in ("", "/v", "/time", "/v/c", "/time/c")
    ]


def nested_group():
    sfa.write(FIELD, "data/outer.zarr")
    sfa.write(FIELD, "data/outer.zarr/inner")
    return ["data/outer.zarr/inner", "data/outer.zarr/inner/v"], ["data/outer.zarr", "data/outer.zarr/inner"]


def parquet_folder():
    pytest.importorskip("pyarrow")
    Path("data/table/year=1").mkdir(parents=True)
    FRAME.to_parquet("data/table/year=1/0.parquet")
    return ["data/table", "data/table/", "data/t*", "data/table/*/*.parquet"], ["data/table/year=1/0.parquet"]


def csv_file():
    pytest.importorskip("pyarrow")
    FRAME.to_csv("data/x.csv", index=False)
    return ["data/x.csv", "data/*.csv"], ["data/x.csv"]


def linked_hdf5():
    h5py = pytest.importorskip("h5py")
    FIELD.to_netcdf("data/held.nc")
    layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
    layout[:] = h5py.VirtualSource("held.nc", "v", ROWS.shape)
    with h5py.File("data/x.nwb", "w") as file:
        file["v"] = h5py.ExternalLink("held.nc", "v")
        file.create_virtual_dataset("mapped", layout)
    return ["data/x.nwb/v", "data/x.nwb/mapped"], ["data/held.nc"]


SPELLINGS = [
    str,
    "./{}".format,
    "data/../{}".format,
    lambda name: f"{Path.cwd()}/{name}",
    lambda name: f"file://{Path.cwd()}/{name}",
    "~/{}".format,
    lambda name: name.replace("data", "link", 1),
]
COMMANDS = {
    "fit": "fit {input} --model pca -k 1",
    "fit --with": "fit other.npy --with {input} --model mca -k 1",
    "select": "select {input} --model ppca -k 1,2",
    "forecast": "forecast ppca.zarr {input} --steps 1",
    "transform": "transform pca.zarr {input}",
    "impute": "impute ppca.zarr {input}",
    "score": "score ppca.zarr {input}",
    "monitor": "monitor pca.zarr {input}",
    "monitor --reference": "monitor pca.zarr other.npy --reference {input}",
    "contributions": "contributions pca.zarr {input}",
    "predict": "predict mfa.zarr {input}",
    "remove": "remove ica.zarr {input} --exclude 0",
    "regress": "regress pca.zarr other.npy --with {input}",
    "bootstrap": "bootstrap pca.zarr {input} --n-resamples 20",
    "report": "report pca.zarr {input}",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    mixture = sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1, tol=1e-2)
    for name, model in {"pca": sfa.PCA(2), "ppca": sfa.PPCA(2), "ica": sfa.ICA(2), "mfa": mixture}.items():
        model.fit(ROWS).save(folder / f"{name}.zarr")
    np.save(folder / "other.npy", ROWS)
    return folder


@pytest.fixture(autouse=True)
def home(models, tmp_path, monkeypatch):
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("data").mkdir()
    Path("link").symlink_to("data")


def test_every_command_that_takes_an_output_is_tried():
    writing = {
        item.callback.__name__ for item in app.registered_commands if "output" in item.callback.__signature__.parameters
    }
    assert writing == {name.split()[0] for name in COMMANDS} | {"export"}  # which reads only a model


@pytest.mark.parametrize("made", [netcdf_files, zarr_group, nested_group, parquet_folder, csv_file, linked_hdf5])
@pytest.mark.slow
def test_no_command_replaces_its_input_under_any_name(made):
    names, targets = made()
    before = snapshot(Path("data"))
    draw = random.Random(made.__name__)
    pairs = itertools.cycle(draw.sample(list(itertools.product(names, targets)), len(names) * len(targets)))
    for command in [*COMMANDS.values()] * 2:
        name, target = (draw.choice(SPELLINGS)(item) for item in next(pairs))
        words = [*command.format(input=name).split(), "-o", target, "--overwrite"]
        result = CliRunner().invoke(app, words)
        assert snapshot(Path("data")) == before, words
        assert result.exit_code == 2, (words, result.output)


@pytest.mark.parametrize("command", ["transform pca.zarr other.npy", "export pca.zarr", "report pca.zarr"])
def test_a_model_is_an_input_too(command):
    for output in ("pca.zarr", "./pca.zarr/mean"):
        assert "would replace" in cli(*command.split(), "-o", output, "--overwrite", code=2).stderr


def test_an_output_beside_the_input_is_allowed():
    netcdf_files()
    zarr_group()
    cli("transform", "pca.zarr", "data/day*.nc/v", "-o", "data/scores.nc")
    cli("transform", "pca.zarr", "data/x.zarr/v", "-o", "data/x.zarr2")
    for _ in range(2):
        cli("transform", "pca.zarr", "data/x.zarr/v", "-o", "data/x.zarr/scores", "--overwrite")


@pytest.mark.parametrize("opened", [sfa.open_data, xr.open_dataset, lambda path: xr.open_dataset(path, chunks={})])
@pytest.mark.parametrize("path", ["data/day1.nc", "data/x.zarr"])
@pytest.mark.filterwarnings("ignore:Failed to open Zarr store with consolidated")
def test_write_spares_what_a_lazy_result_reads(opened, path):
    netcdf_files()
    zarr_group()
    before = snapshot(Path("data"))
    data = opened(path)
    with pytest.raises(ValueError, match="would replace"):
        sfa.write(sfa.load("pca.zarr").transform(data) if data.chunks else data, path, overwrite=True)
    assert snapshot(Path("data")) == before
    sfa.write(data.compute(), path, overwrite=True)


def test_a_checkpoint_stays_out_of_its_input():
    zarr_group()
    FIELD.to_netcdf("data/draft")
    before = snapshot(Path("data"))
    for source, folder in [("data/x.zarr", "data/x.zarr/v"), ("data/draft", "link")]:
        with pytest.raises(ValueError, match="would replace"):
            sfa.PCA(1).fit(source, checkpoint=folder)
    assert snapshot(Path("data")) == before


@pytest.mark.parametrize("held", ["input", "other data", "a model", "a file"])
def test_a_rebuild_replaces_only_a_state(held):
    cli("update", "other.npy", "--model", "pca", "-k", 1, "--state", "data")  # whose records stay
    shutil.rmtree("data/latest.zarr")
    if held == "a model":
        shutil.copytree("pca.zarr", "data/latest.zarr")
    elif held == "a file":
        Path("data/latest.zarr").write_text("notes")
    else:
        sfa.write(FIELD, "data/latest.zarr")
    before = snapshot(Path("data"))
    source = "link/latest.zarr/v" if held == "input" else "other.npy"
    cli("update", source, "--model", "pca", "-k", 1, "--state", "data", "--rebuild", code=2)
    assert snapshot(Path("data")) == before


def test_a_state_that_lost_its_description_is_rebuilt():
    words = ("update", "other.npy", "--model", "pca", "-k", 1, "--state", "data")
    cli(*words)
    Path("data/latest.zarr/zarr.json").write_text("{")
    assert "--rebuild" in cli(*words, code=2).stderr
    cli(*words, "--rebuild")
    assert sfa.load("data/latest.zarr").update_["record"]["update"] == 2
