import numpy as np
import pandas as pd
import xarray as xr

import scalable_fa as sfa
from scalable_fa.operations.update import list_alarms
from tests.unattended.helpers import planted


def test_an_alarm_has_its_time_site_and_feature(tmp_path):
    values = planted(900, 12).reshape(300, 3, 12)
    values[250, 1, 4] += 40
    times = pd.date_range("2020", periods=300)
    data = xr.Dataset({"v": (("time", "site", "x"), values)}, {"time": times, "site": [10, 20, 30], "x": np.arange(12)})
    data.to_zarr(tmp_path / "in.zarr", consolidated=False)
    model = sfa.FactorAnalysis(2, dim=["time", "site"])
    for holdback in (100, 30, 0):
        sfa.update(model, tmp_path / "in.zarr", tmp_path / "state", holdback=holdback, score=True)
    scores = sfa.open_data(f"{tmp_path}/state/scores/*.zarr")
    (alarm,) = list_alarms(scores, csv=tmp_path / "alarms.csv").itertuples()
    assert (alarm.time, alarm.site) == (times[250], 20)
    assert alarm.features.startswith("4 (+")
    assert pd.read_csv(tmp_path / "alarms.csv")["features"].tolist() == [alarm.features]
    assert list_alarms(scores.isel(time=slice(40))).empty
