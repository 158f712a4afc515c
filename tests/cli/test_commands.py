import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.cli.flags import Settings
from scalable_fa.models.registry import BY_FLAG
from tests.planted import hide, linear, oscillating, stored

X = linear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored("x.zarr", X, (200, 12))


def run(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("name", [name for name, entry in BY_FLAG.items() if entry.n_fields == 1])
def test_fit_transform_info_plan(name):
    run(f"fit x.zarr --model {name} -k 3 --standardize -o model.zarr")
    run("transform model.zarr x.zarr -o scores.zarr")
    expected = BY_FLAG[name].load_class()(n_components=3, standardize=True).fit(X)
    assert_allclose(xr.open_zarr("scores.zarr").scores, expected.transform(X), atol=1e-6)
    assert "600 samples" in run("info model.zarr").stdout
    assert json.loads(run("info model.zarr --json").stdout)["n_components"] == 3
    assert json.loads(run(f"plan x.zarr --model {name} -k 3 --json").stdout)["solver"] == expected.solver_


def test_every_parameter_has_a_flag():
    assert {name for entry in BY_FLAG.values() for name in entry.load_class()().get_params()} <= set(
        Settings.__dataclass_fields__
    )


def test_impute_score_predict_remove():
    np.save("gappy.npy", gappy := hide(X, 0.1))
    np.save("weights.npy", weights := np.arange(600) % 3)
    run("fit gappy.npy --model fa -k 3 --rotation promax --sample-weight weights.npy -o fa.zarr")
    model = sfa.load("fa.zarr")
    assert model.n_samples_ == weights.sum()
    assert all(title in run("info fa.zarr").stdout for title in ("uniqueness", "SS loadings", "Factor correlations"))
    run("impute fa.zarr gappy.npy -o filled.zarr")
    assert_allclose(sfa.open_data("filled.zarr"), model.impute(gappy))
    run("impute fa.zarr gappy.npy -o filled.zarr --std --overwrite")
    assert_allclose(xr.open_zarr("filled.zarr")["values_std"], model.impute(gappy, return_std=True)[1])
    assert float(run("score fa.zarr x.zarr").stdout) == pytest.approx(model.score(X))
    run("score fa.zarr x.zarr -o rows.zarr")
    assert_allclose(xr.open_zarr("rows.zarr").log_likelihood, model.score_samples(X))
    run("fit x.zarr --model mfa -k 2 --n-clusters 2 -o first.zarr")
    run("fit x.zarr --model mfa -k 2 --init first.zarr -o mfa.zarr")
    run("predict mfa.zarr x.zarr -o clusters.zarr")
    assert (xr.open_zarr("clusters.zarr").cluster == sfa.load("mfa.zarr").predict(X)).all()
    run("fit x.zarr --model ica -k 3 -o ica.zarr")
    run("remove ica.zarr x.zarr --exclude 0,2 -o clean.zarr")
    assert_allclose(sfa.open_data("clean.zarr"), sfa.load("ica.zarr").remove(X, [0, 2]))


def test_variables_and_dimensions():
    field = xr.DataArray(X.reshape(20, 30, 3, 4), {"lat": [0, 30, 60]}, ("year", "day", "lat", "lon"))
    xr.Dataset({"a": field, "b": field + 1}).to_netcdf("field.nc")
    run("fit field.nc --model pca -k 0.9 --var a --dim year --dim day --feature-weights coslat -o model.zarr")
    run("transform model.zarr field.nc -o scores.zarr")
    expected = field.fa.pca(0.9, dim=("year", "day"), feature_weights="coslat").transform(field)
    xr.testing.assert_allclose(xr.open_zarr("scores.zarr").scores.compute(), expected)


@pytest.mark.parametrize(
    ("line", "code", "complaint"),
    [
        ("fit absent.zarr --model pca -o out", 2, "absent.zarr"),
        ("fit x.zarr --model pca -k 13 -o out", 2, "the limit is 12"),
        ("fit x.zarr --model pca -k many -o out", 2, "'minka'"),
        ("fit x.zarr --model ica --rotation varimax -o out", 2, "--rotation does not apply"),
        ("fit x.zarr --model pca --memory 10MB -o out", 1, "--memory"),
        ("fit x.zarr --model pca -o model.zarr", 2, "--overwrite"),
        ("fit x.zarr --model pca -o x.zarr --overwrite", 2, "would replace"),
        ("fit x.zarr --model pca -o x.zarr/out", 2, "inside"),
        ("fit infinite.npy --model fa -k 1 -o out", 2, "infinity at row 0, column 1"),
        ("fit text.npy --model pca -o out", 2, "text"),
        ("fit cube.npy --model pca -o out", 2, "3 dimensions"),
        ("fit empty.npy --model pca -o out", 2, "empty"),
        ("transform model.zarr infinite.npy -o out", 2, "expecting 12 features"),
        ("transform x.zarr x.zarr -o out", 2, "not a scalable-fa model"),
        ("predict model.zarr x.zarr -o out", 2, "cannot predict"),
        ("info absent.zarr", 2, "absent.zarr"),
    ],
)
def test_errors_are_a_sentence_and_an_exit_code(line, code, complaint, tmp_path):
    sfa.PCA(2).fit(X).save("model.zarr")
    for name, values in {
        "infinite": [[0, np.inf], [1, 2]],
        "text": [["a"], ["b"]],
        "cube": np.ones((2, 2, 2)),
        "empty": np.ones((0, 2)),
    }.items():
        np.save(name, values)
    before = sorted(tmp_path.rglob("*"))
    (error,) = run(line, code).stderr.splitlines()
    assert complaint in error
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.filterwarnings("default")
def test_an_unconverged_fit_is_written_and_exits_3():
    assert "had not converged" in run("fit x.zarr --model fa -k 3 --solver em --max-iter 2 -o model.zarr", 3).stderr
    assert not sfa.load("model.zarr").converged_


def test_the_demo_and_the_commands_that_it_suggests(monkeypatch):
    lines = run("demo --rows 40000").stdout.splitlines()
    assert float(next(line for line in lines if line.startswith("ICA")).split()[6]) < 0.02
    (folder,) = (shlex.split(line)[1] for line in lines if line.startswith("  cd "))
    monkeypatch.chdir(folder)
    for line in lines[-3:]:
        run(line.removeprefix("  scalable-fa "))
    assert xr.open_zarr("scores.zarr").scores.shape == (1797, 6)
    shutil.rmtree(folder)


def test_help_needs_no_numerical_library():
    check = "import sys, scalable_fa.cli; print(sorted({'numpy', 'dask', 'xarray'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_overwrite_spares_everything_that_is_read(tmp_path):
    xr.Dataset({"v": (("time", "x"), X)}, {"x": np.arange(12)}).to_zarr("store", consolidated=False)
    sfa.write(np.ones(600), "rows.zarr")
    sfa.write(np.ones(12), "columns.zarr")
    np.save("x.npy", X)
    run("fit x.zarr --model mfa -k 1 --n-init 1 -o model.zarr")
    for line in (
        "transform model.zarr 'x*.zarr' -o x.zarr",
        f"fit file://{tmp_path}/x.zarr --model pca -o x.zarr",
        f"fit x.zarr --model pca -o file://{tmp_path}/x.zarr",
        "fit store --model pca -o store/v",
        "fit store/v --model pca -o store/x",
        "fit x.zarr --model pca --sample-weight rows.zarr -o rows.zarr",
        "fit x.zarr --model pca --feature-weights columns.zarr -o columns.zarr",
        "fit x.zarr --model mfa -k 1 --init model.zarr -o model.zarr",
        "report model.zarr -o model.zarr/zarr.json",
        "report model.zarr -o x.npy",
    ):
        assert "Choose another path" in run(f"{line} --overwrite", 2).stderr


def test_std_does_not_replace_a_variable():
    xr.Dataset({"v": (("time", "x"), X[:, :6]), "v_std": (("time", "x"), X[:, 6:])}).to_netcdf("both.nc")
    run("fit both.nc --model ppca -k 2 -o model.zarr")
    assert "'v_std'" in run("impute model.zarr both.nc --std -o out.zarr", 2).stderr


def test_help_is_whole():
    assert "..." not in run("--help").stdout.partition("Commands:")[2]
    assert "list[" not in run("fit --help").stdout + run("remove --help").stdout


def test_update_follows_a_variable_and_single_steps():
    data = xr.Dataset({"v": (("time", "x"), X[:20])}, {"time": np.arange(20)})
    data.to_zarr("group.zarr", consolidated=False)
    for step in range(20):
        data.isel(time=step).to_netcdf(f"step{step}.nc")
    for state, source in enumerate(("group.zarr/v", "'step*.nc'")):
        run(f"update {source} --model pca -k 2 --state {state}")
        assert_allclose(sfa.load(f"{state}/latest.zarr").mean_, X[:20].mean(0))


def test_select_compares_sizes_and_orders_and_forecast_carries_on():
    times = xr.date_range("2000", periods=150, freq="MS")
    record = xr.DataArray(hide(oscillating(150), 0.1), {"time": times}, ("time", "x"), "v")
    record.to_netcdf("record.nc")
    printed = run("select record.nc --model ppca -k 1-3 --dynamics 0,1 -o best.zarr").stdout
    assert "Best: n_components=2, dynamics=1" in printed
    run("forecast best.zarr record.nc --steps 3 --std --bounds -1: -o ahead.nc")
    ahead, deviation = sfa.load("best.zarr").forecast(record, 3, return_std=True)
    written = xr.load_dataset("ahead.nc")
    xr.testing.assert_allclose(written.v, ahead.clip(-1))
    xr.testing.assert_allclose(written.v_std, deviation)
    run("transform best.zarr record.nc --method filter -o scores.nc")
    assert_allclose(xr.load_dataset("scores.nc").scores, sfa.load("best.zarr").transform(record, "filter"), atol=1e-9)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("select x.zarr --model ppca", "Give the values"),
        ("select x.zarr --model ppca -k 5-2", "range that rises"),
        ("select x.zarr --model pca --dynamics 0,1", "does not apply"),
        ("fit x.zarr --model ppca --dynamics 0,1 -o other.zarr", "dynamics must be"),
        ("forecast model.zarr x.zarr --steps 2 -o out.nc", "--dynamics 1"),
        ("impute model.zarr x.zarr --bounds low -o out.nc", "LOW:HIGH"),
    ],
)
def test_select_and_forecast_say_what_is_amiss(line, says):
    run("fit x.zarr --model ppca -k 2 -o model.zarr")
    assert says in run(line, 2).stderr


def test_predict_gives_the_second_field_of_a_cca():
    stored("y.zarr", X[:, :5] + linear(width=5, seed=1), (200, 5))
    run("fit x.zarr --with y.zarr --model cca -k 2 -o model.zarr")
    run("predict model.zarr x.zarr -o second.zarr")
    assert_allclose(sfa.open_data("second.zarr"), sfa.load("model.zarr").predict(X), atol=1e-9)


def test_the_help_of_fit_groups_its_flags_by_purpose():
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", run("fit --help").stdout, re.MULTILINE))
    flags = {heading: re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE) for heading, text in sections.items()}
    assert flags["Options"] == ["--output", "--overwrite", "--keep-rows", "--help"]  # any other needs a heading
    assert "--memory" in flags["Running"]
    assert ".csv" not in sections["Options"]
