"""Alarms stay out of the model, so a fault that lasts is seen every night."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.operations.update.folders import assert_holds, day, latest, night, put, scored
from tests.unattended.helpers import planted


def faulty(number, start=0):
    frame = day(number)
    frame.loc[start:, "c"] += 20
    return put(f"{number}.parquet", frame)


@pytest.mark.parametrize("options", [{}, {"window": "30D"}, {"keep_rank": 6}], ids=str)
@pytest.mark.slow
def test_a_fault_is_listed_and_not_folded_until_it_is_accepted(options):
    frames = [put("0.parquet", day(0, rows=600))]
    night(**options)
    frames.append(faulty(1, start=30))
    night(frozen=True, **options)
    frames.append(faulty(2))
    record = night(score=True, **options).published
    assert (record["rows_added"], record["rows_excluded"], record["rows"]) == (30, 66, 630)
    frames.append(faulty(3))
    outcome = night(score=True, **options)
    assert outcome.scored["alarms"] == outcome.published["rows_excluded"] == 48
    assert night(score=True, **options).published is None
    assert (scored().p_value < 1e-6).tolist() == [False] * 30 + [True] * 114
    assert_holds([frames[0], frames[1][:30]])
    night(score=True, rebuild=True, **options)
    assert_holds([frames[0], frames[1][:30]])
    night(rebuild=True, **options)
    assert_holds(frames)
    night(rebuild=True, sel={"time": "2024-03-03:"}, **options)
    assert_holds(frames[2:])


def test_a_level_of_zero_folds_all():
    frames = [put("0.parquet", day(0, rows=600))]
    night()
    frames.append(faulty(1))
    assert night(score=True, exclude_below=0).published["rows_excluded"] == 0
    assert_holds(frames)


def test_one_site_s_alarm_leaves_the_others_of_its_time_in():
    values = planted(900, 12).reshape(3, 300, 12)
    values[1, 250:260, 4] += 40
    data = xr.Dataset({"v": (("site", "time", "x"), values)}, {"time": pd.date_range("2020", periods=300)})
    sfa.write(data, "in.zarr")
    model = sfa.PPCA(2, dim=["site", "time"])
    for holdback in (100, 0):
        record = sfa.update(model, "in.zarr", "state", holdback=holdback, score=True).published
    assert (record["rows_added"], record["rows_excluded"], record["n_samples"]) == (100, 10, 890)
    assert_allclose(latest().mean_, np.delete(values.reshape(900, 12), np.s_[550:560], axis=0).mean(axis=0))


@pytest.mark.parametrize("model", [sfa.PCA(9, standardize=True), sfa.FactorAnalysis(9)], ids=["pca", "fa"])
@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.slow
def test_fault_1_of_tennessee_eastman_alarms_on_its_last_night(model, shared):
    put("00.csv", pd.read_csv(shared / "process/tep_d00_train.csv.gz"))
    sfa.update(model, "in", "state")
    faults = pd.read_csv(shared / "process/tep_d01_test.csv.gz")
    shares = []
    for start in range(0, 960, 160):
        put(f"{start + 1}.csv", faults[start : start + 160])
        shares.append(sfa.update(model, "in", "state", score=True).scored["alarms"] / 160)
    assert shares[0] < 0.02
    assert min(shares[1:]) > 0.9
