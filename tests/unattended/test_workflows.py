import configparser
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import scalable_fa as sfa
from tests.operations.update.folders import day, put
from tests.planted import oscillating
from tests.unattended.helpers import ocean, planted, stored

WORKFLOWS = Path(__file__).resolve().parents[2] / "workflows"


def run(script, *arguments):
    """The script's exit code."""
    with mock.patch.object(sys, "argv", [script, *map(str, arguments)]), mock.patch("logging.basicConfig"):
        try:
            runpy.run_path(str(WORKFLOWS / script), run_name="__main__")
        except SystemExit as stop:
            return stop.code
    return 0


def test_the_nightly_update_finds_a_planted_anomaly():
    rows, nightly = planted(1200, 20), ("nightly_update.py", "in.zarr", "state", "-k", 2)
    rows[1111, 4] += 15
    rows[[1050, 1111], 7] = np.nan
    array = stored("in.zarr", rows[:1000], (300, 20))
    assert run(*nightly) == 0
    array.resize(rows.shape)
    assert run(*nightly) == 75
    array[1000:] = rows[1000:]
    assert run(*nightly) == run(*nightly) == 0
    (listed,) = Path("state/scores").glob("*.csv")
    (anomaly,) = pd.read_csv(listed).itertuples()
    assert anomaly.sample == 1111
    assert anomaly.p_value < 1e-9
    assert anomaly.features.startswith("[feature=4] (+")


def test_the_nightly_update_of_tables_names_the_site_and_time_and_draws_a_chart():
    nightly = ("nightly_update.py", "in", "state", "-k", 2)
    put("unit=north/0.csv", day(0, rows=400))
    assert run(*nightly) == 2
    assert run(*nightly, "--index", "time,site") == 0
    frame = day(1, "B")
    frame.loc[7, "c"] += 20
    put("unit=south/1.csv", frame)
    assert run(*nightly, "--index", "time,site") == 0
    (listed,) = Path("state/scores").glob("*.csv")
    (alarm,) = pd.read_csv(listed).itertuples()
    assert (alarm.unit, alarm.site, alarm.time) == ("south", "B", str(frame.time[7]))
    assert alarm.features.startswith("c (+")
    assert listed.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert sfa.load("state/latest.zarr").n_samples_ == 447


def test_the_nightly_list_holds_labels_as_text():
    rows, nightly = planted(300, 20), ("nightly_update.py", "in.zarr", "state", "-k", 2)
    rows[299, 4] += 30
    names = np.array([*(f"s{number}" for number in range(299)), "=1+1"], object)
    data = xr.Dataset({"v": (("sample", "x"), rows)}, {"sample": names})
    data.isel(sample=slice(200)).to_zarr("in.zarr", consolidated=False)
    assert run(*nightly) == 0
    data.isel(sample=slice(200, None)).to_zarr("in.zarr", append_dim="sample", consolidated=False)
    assert run(*nightly) == 0
    assert pd.read_csv(next(Path("state/scores").glob("*.csv")))["sample"].tolist() == ["'=1+1"]


def test_cron_and_systemd_run_the_same_command():
    unit = configparser.ConfigParser()
    unit.read(WORKFLOWS / "nightly_update.service")
    line = (WORKFLOWS / "nightly_update.cron").read_text().splitlines()[-1]
    assert line.split(maxsplit=5)[5].startswith(unit["Service"]["ExecStart"])


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units():
    units = [Path("nightly_update.service"), Path("nightly_update.timer")]
    for unit in units:
        unit.write_text((WORKFLOWS / unit).read_text().replace("/opt/fa/venv/bin/python", sys.executable))
    checked = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert checked.returncode == 0 and "nightly_update" not in checked.stderr, checked.stderr


def test_gap_filling_recovers_hidden_values():
    truth = ocean(300).sst
    clouds = np.random.default_rng(1).random(truth.shape) < 0.2
    for number, days in enumerate((slice(150), slice(150, None))):
        truth.where(~clouds).isel(time=days).to_netcdf(f"sst-{number}.nc")
    assert run("fill_gaps.py", "sst-*.nc", "sst", "filled.zarr", "-k", 2) == 0
    filled = xr.open_zarr("filled.zarr").load()
    assert filled.sst.isnull().equals(truth.isnull())
    assert filled.sst.where(~clouds).equals(truth.where(~clouds))
    assert 0.85 < ((filled.sst - truth).where(clouds) / filled.sst_std).std() < 1.15
    assert (filled.sst - truth).where(clouds).std() < 0.6 * truth.std()


@pytest.mark.parametrize("even", [True, False])
def test_gap_filling_borrows_from_the_next_images_if_they_come_in_even_steps(even):
    days = np.arange(120) if even else np.cumsum(10 + 6 * (np.arange(120) % 3))
    truth = xr.DataArray(
        oscillating(120, 12, 30, 0.99, 0.1), {"time": np.datetime64("2020-01-01") + days}, ("time", "x")
    )
    record = truth.where(np.random.default_rng(0).random(truth.shape) < 0.7)
    record[5::10] = np.nan
    record.to_dataset(name="sst").to_netcdf("sst.nc")
    assert run("fill_gaps.py", "sst.nc", "sst", "filled.zarr", "-k", 2) == 0
    assert (float((xr.open_zarr("filled.zarr").sst - truth)[5::10].std()) < 0.3) == even


def test_artefact_removal_takes_out_the_blinks():
    generator = np.random.default_rng(0)
    blinks, mixing = 20.0 * (generator.random(5000) < 0.02), generator.normal(size=(4, 4))
    brain = generator.laplace(size=(5000, 3)) @ mixing[:3]
    recorded = {
        "eeg": (("time", "channel"), brain + np.outer(blinks, mixing[3])),
        "eog": ("time", blinks + generator.normal(size=5000)),
    }
    xr.Dataset(recorded).to_zarr("in.zarr", consolidated=False)
    assert run("remove_artefacts.py", "in.zarr", "eeg", "eog", "cleaned.zarr") == 0
    assert (xr.open_zarr("cleaned.zarr").eeg.values - brain).std(axis=0).max() < 0.1 * brain.std()


@pytest.mark.parametrize("script", sorted(WORKFLOWS.glob("*.py")), ids=lambda path: path.name)
def test_workflows_use_only_documented_names(script):
    text = script.read_text()
    assert re.findall(r".*\bscalable_fa\b.*", text) == ["import scalable_fa as sfa"]
    reference = (WORKFLOWS.parent / "docs" / "reference.md").read_text()
    for name in re.findall(r"\bsfa\.(\w+)", text):
        assert name in [*sfa.__all__, "plot"]
        assert re.search(rf"^   {name}\b", reference, re.MULTILINE)
