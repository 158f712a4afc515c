"""`inspect` tells how an input will be read, and raises no doubt."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from tests.planted import linear


def test_it_gives_the_gaps_moments_and_labels_of_a_table():
    table = pd.DataFrame(linear(50, 3, 1), columns=["a", "b", "<c>"]).assign(site="x", unused=np.nan)
    table.loc[:4, "b"] = -200
    found = sfa.inspect(table, index="site", missing_value=-200)
    clean = table.iloc[:, :3].replace(-200, np.nan)
    assert (found.n_samples, found.n_features, found.doubts) == (50, 4, [])
    assert_allclose(found.features[:3], np.c_[clean.isna().mean(), clean.mean(), clean.std(ddof=0)])
    assert "unused" in found.left_out["Always missing"]
    assert "'site'" in str(found)
    assert "&lt;c&gt;" in found._repr_html_()


def test_it_says_why_variables_are_left_out():
    values = linear(30, 4, 1)
    data = xr.Dataset(
        {"t": (("time", "x"), values, {"units": "K"}), "t_qc": (("time", "x"), values > 0), "height": ("x", values[0])}
    )
    found = sfa.inspect(data)
    assert list(found.features["units"]) == ["K"]
    assert "t_qc" in found.left_out["Flags, ancillary"]
    assert "height" in found.left_out["Not along samples"]


def test_the_command_shows_a_wide_input_briefly(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(5, 100_000)))
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "x.npy"), "--memory", "512MiB"])
    assert result.exit_code == 0
    assert "100,000" in result.stdout
    assert len(result.stdout.splitlines()) < 60


def test_an_input_that_cannot_be_fitted_is_still_described():
    assert "constant" in sfa.inspect(np.ones((9, 3))).error
    with pytest.raises(FileNotFoundError):
        sfa.inspect("nowhere.nc")


def test_it_lists_every_doubt_that_would_stop_a_fit():
    table = pd.DataFrame(linear(200, 3, 1), columns=["a", "b", "c"]).assign(subject_id=np.arange(200))
    table.loc[::20, "b"] = -9999
    found = sfa.inspect(table)
    assert {doubt.name for doubt in found.doubts} == {"fill_values", "id_columns"}
    assert "--trust fill_values" in str(found)
    assert sfa.inspect(table, index="subject_id", missing_value=-9999).doubts == []


@pytest.mark.parametrize("stored", [False, True])
def test_a_table_with_text_is_described_with_the_fix(tmp_path, stored):
    table = pd.DataFrame(linear(50, 3, 1), columns=["a", "b", "c"]).assign(site="x", kind="y")
    if stored:
        pytest.importorskip("pyarrow")
        table.to_csv(tmp_path / "x.csv", index=False)
        table = tmp_path / "x.csv"
    found = sfa.inspect(table)
    assert list(found.features.index) == ["a", "b", "c"]
    assert "index=['site', 'kind']" in found.error
    assert sfa.inspect(table, index=["site", "kind"]).error is None
