"""Real processes, stopped and killed. `make kill-test` raises the number of trials, and takes every format."""

import os
import random
import shutil
import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import scalable_fa as sfa
from scalable_fa.operations.update.records import history
from tests.unattended.helpers import cli, planted, stored, update
from tests.unattended.processes import exit_code, started, wait_for

pytestmark = pytest.mark.slow

TRIALS = int(os.environ.get("KILL_TRIALS", 1))  # for each command
ROWS = planted(6400, 12, 3)
FIT = ("fit", "in.zarr", "--model", "fa", "-k", 3, "--solver", "em", "--tol", 1e-4, "--overwrite")
FIT += ("-o", "out/model.zarr", "--checkpoint", "out/saved")
TRANSFORM = ("transform", "model.zarr", "in.zarr", "-o", "out/scores.zarr", "--overwrite")
REPORT = ("report", "model.zarr", "-o", "out/page.html", "--overwrite")
FILES = [".nc", ".csv", ".parquet"]
TRUNCATED = ("--keep-rank", 4, "--half-life", 2000)
UPDATE = ("update", "in.zarr", "--model", "pca", "-k", 2, "--state", "out", "--score")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_stops_cleanly_and_keeps_the_checkpoint(number, reads):
    stored("in.zarr", ROWS, (1600, 12))
    calm = sfa.FactorAnalysis(3, solver="em", tol=1e-4).fit("in.zarr", checkpoint="calm")
    calm_blocks = reads.count
    with started(*FIT, pause_at=10) as process:
        wait_for("paused")
        os.kill(process.pid, number)
        wait_for("log", f"stopped by {number.name}")
        Path("go").touch()
        assert exit_code(process) == 128 + number
    assert "Traceback" not in Path("log").read_text()
    assert not Path("out/model.zarr").exists()
    cli(*FIT)
    assert 0 < reads.count - calm_blocks < calm_blocks
    np.testing.assert_array_equal(sfa.load("out/model.zarr").components_, calm.components_)


def test_of_two_updates_at_once_one_waits():
    stored("in.zarr", ROWS, (1600, 12))
    with started(*UPDATE, pause_at=0) as process:
        wait_for("paused")
        assert "Another run" in update("in.zarr", "--state", "out", code=75)
        Path("go").touch()
        assert exit_code(process) == 0
    assert sfa.load("out/latest.zarr").n_samples_ == len(ROWS)


def earlier_model():
    sfa.PCA(3).fit(ROWS).save("out/model.zarr")


def earlier_scores():
    sfa.PCA(3).fit(ROWS).save("model.zarr")
    sfa.write(xr.DataArray(np.ones((len(ROWS), 3)), name="scores"), "out/scores.zarr")


def file_case(suffix):
    """The command, the earlier result and the reader for scores in a single file."""
    path = f"out/scores{suffix}"

    def earlier():
        if suffix != ".nc":
            pytest.importorskip("pyarrow")
        sfa.PCA(3).fit(ROWS).save("model.zarr")
        sfa.write(np.ones((len(ROWS), 3)), path)

    def result():
        return xr.load_dataarray(path).values if suffix == ".nc" else sfa.open_data(path).values

    return ("transform", "model.zarr", "in.zarr", "-o", path, "--overwrite"), earlier, result


def earlier_page():
    sfa.PCA(2).fit(ROWS).save("model.zarr")
    Path("out").mkdir()
    Path("out/page.html").write_text("<html>earlier")


def earlier_state(*options):
    cli(*UPDATE, *options, "--holdback", 3000)


def updated():
    for path in Path("out/scores").glob("0*"):
        assert np.isfinite(xr.open_zarr(path).log_likelihood).all()
    model = sfa.load("out/latest.zarr")
    assert model.summary_.moments.size == model.update_["record"]["rows"]
    return model.components_


# Each command, what makes the result that it replaces, and what reads that result.
COMMANDS = {
    "fit": (FIT, earlier_model, lambda: sfa.load("out/model.zarr").components_),
    "transform": (TRANSFORM, earlier_scores, lambda: xr.open_zarr("out/scores.zarr").scores.values),
    "update": (UPDATE, earlier_state, updated),
}
if "KILL_TRIALS" in os.environ:
    COMMANDS |= {f"transform to {suffix}": file_case(suffix) for suffix in FILES}
    COMMANDS["update, truncated"] = ((*UPDATE, *TRUNCATED), partial(earlier_state, *TRUNCATED), updated)
    COMMANDS["report"] = (REPORT, earlier_page, lambda: Path("out/page.html").read_text())


def run_for(seconds, command):
    """From the earlier result. Gives whether the kill found it running, and how long it ran."""
    shutil.rmtree("out")
    shutil.copytree("earlier", "out")
    with started(*command) as process:
        began = time.monotonic()
        process.join(seconds)
        took = time.monotonic() - began
    assert process.exitcode in (0, -signal.SIGKILL), Path("log").read_text()
    return process.exitcode != 0, took


@pytest.mark.parametrize("name", COMMANDS)
def test_sigkill_at_random_moments(name):
    command, prepare, result = COMMANDS[name]
    stored("in.zarr", ROWS, (800, 12))
    prepare()
    shutil.copytree("out", "earlier")
    earlier, duration, calm = result(), run_for(120, command)[1], result()
    moments, found = random.Random(name), Counter()
    while found.total() < TRIALS:
        # Results are written at the end, so that is where most of the kills go.
        killed, took = run_for(duration * moments.random() ** 0.4, command)
        if not killed:
            duration = took
            continue
        replaced = np.array_equal(result(), calm)
        assert replaced or np.array_equal(result(), earlier)
        writing = any(Path("out").rglob("*.partial"))
        found["while writing" if writing else "after" if replaced else "before"] += 1
        cli(*command)
        np.testing.assert_array_equal(result(), calm)
        if name.startswith("update"):
            assert [record["rows_added"] for record in history(Path("out"))] == [3400, 3000]
            assert sfa.open_data("out/scores/*.zarr").sizes["sample"] == 3000
    print(f"\n{name}: {found.total()} kills, {dict(found)}")
