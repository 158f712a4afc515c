"""A half-life and a window go by time, in whatever order the files come."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.operations.update.folders import assert_holds, day, latest, night, put
from tests.unattended.helpers import assert_same_fit, planted, update

ARRIVALS = [[(0, "B"), (1, "A")], [(4, "A"), (4, "B")], [(0, "A"), (3, "B")], [(5, "B"), (2, "A")]]


def deliver(arrivals, **options):
    frames = []
    for files in arrivals:
        frames += [put(f"{site}/{number}.parquet", day(number, site)) for number, site in files]
        night(**options)
    rows = pd.concat(frames)
    return rows, ((rows.time.max() - rows.time) / pd.Timedelta("1D")).to_numpy()


@pytest.mark.parametrize(("half_life", "window"), [("2D", None), (None, "60h"), ("2D", "60h"), (None, "3D")])
@pytest.mark.slow
def test_ages_go_by_time(half_life, window):
    rows, days = deliver(ARRIVALS, half_life=half_life, window=window)
    inside = days < pd.Timedelta(window or "99D") / pd.Timedelta("1D")
    assert_holds([rows[inside]], half_life and 0.5 ** (days[inside] / 2))
    assert latest().update_["record"]["rows"] == inside.sum()
    night(half_life=half_life, window=window, rebuild=True)
    assert_holds([rows[inside]], half_life and 0.5 ** (days[inside] / 2))


def test_a_half_life_in_rows_counts_the_newer_rows_of_all_sites():
    rows, days = deliver([[(number, "A"), (number, "B")] for number in range(3)], half_life=96)
    assert_holds([rows], 0.5**days)


def test_a_window_needs_none_of_its_old_files():
    frames = []
    for number in range(5):
        frames.append(put(f"{number}.csv", day(number)))
        record = night(window="3D").published
        Path(f"in/{number}.csv").unlink()
    assert_holds(frames[2:])
    assert not record["approximate"]
    put("5.csv", day(5)[:10])
    assert night(window="3D").published["approximate"]  # as part of a deleted file has left it


@pytest.mark.parametrize("options", [{}, {"keep_rank": 4}], ids=["exact", "truncated"])
@pytest.mark.slow
def test_a_window_of_a_store_with_a_climatology(options):
    data = xr.Dataset({"v": (("time", "x"), planted(200))}, {"time": pd.date_range("2020", periods=200)})
    sfa.write(data.chunk(time=32), "in.zarr")
    model = sfa.PCA(2, climatology="month", detrend=True)
    for holdback in (120, 100, 99, 40, 0):
        sfa.update(model, "in.zarr", "state", holdback=holdback, window="70D", **options)
    expected = model.fit(data.isel(time=slice(-70, None)))
    assert_same_fit(latest(), expected)
    assert_allclose(latest().climatology_, expected.climatology_)


def test_without_dates_a_window_is_a_number_of_rows():
    rows = planted(200)
    np.save("in.npy", rows)
    assert "needs the date of each row" in update("in.npy", "--window", "9D", code=2)
    for holdback in (90, 60, 0):
        update("in.npy", "--window", 50, "--holdback", holdback)
    assert_same_fit(latest(), sfa.PCA(2).fit(rows[-50:]))
    assert "window=50.0" in update("in.npy", "--window", 60, code=2)


@pytest.mark.parametrize("window", ["soon", "-3D", 0, True, 90])
def test_a_bad_window_is_refused(window):
    put("0.csv", day(0))
    with pytest.raises(ValueError, match="window must be"):
        night(window=window)


def test_a_window_needs_no_file_that_held_only_alarms():
    options = {"score": True, "window": "9D"}
    frames = [put("0.csv", day(0, rows=200))]
    night(**options)
    put("1.csv", day(1).eval("a = a + 30"))
    night(**options)
    Path("in/1.csv").unlink()
    frames.append(put("2.csv", day(2)))
    night(**options)
    assert_holds(frames)


@pytest.mark.parametrize("name", ["{}.csv", "log.csv", "{}.parquet"])
@pytest.mark.slow
def test_a_night_whose_times_are_all_missing_is_as_new_as_the_last(name):
    frames = [day(0), day(1, rows=2), day(2)]
    frames[1]["time"] = frames[1].time.shift(2)
    labels = []
    for number, frame in enumerate(frames):
        put(name.format(number), frame, append=True)
        labels.append(night(score=True, window="9D").published["last_label"])
    assert_holds(frames)
    assert pd.Timestamp(labels[1]) == pd.Timestamp(labels[0])
    assert sfa.open_data("state/scores/*.zarr").time.isnull().sum() == 2
    night(rebuild=True, window="9D")
    assert_holds(frames)
