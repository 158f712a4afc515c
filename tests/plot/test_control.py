import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.unattended.helpers import planted

ROWS = planted(600)
ROWS[450, 2] += 30


def drawn(found, **options):
    axes = sfa.plot.control_chart(found, ax=Figure(), **options)
    return {line.get_label(): line for line in axes[1].lines}


def test_a_chart_has_the_distances_the_limit_and_the_alarms():
    found = sfa.PPCA(2).fit(ROWS[:400]).monitor(ROWS[400:], level=1e-6)
    distances, limit, alarms = drawn(found).values()
    assert_allclose(distances.get_ydata(), found.spe)
    assert_allclose(limit.get_ydata(), found.spe_limit)
    assert list(alarms.get_xdata()) == [50]
    assert alarms.get_label() == "1 alarm(s) in 200 rows"


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_each_site_has_its_line(calendar):
    coords = {"time": xr.date_range("2020", periods=300, calendar=calendar), "site": ["A", "$B$"]}
    data = xr.DataArray(ROWS.reshape(300, 2, 6), coords, ("time", "site", "x"))
    found = sfa.PPCA(2, dim=["time", "site"]).fit(data[:200]).monitor(data[200:])
    assert_allclose(drawn(found)[r"site \$B\$"].get_ydata(), found.spe[:, 1])
    with pytest.raises(ValueError, match="no label 'unit'"):
        drawn(found, by="unit")


def test_a_frame_s_rows_go_by_their_dates():
    frame = pd.DataFrame(ROWS, pd.date_range("2020", periods=600))
    *_, alarms = drawn(sfa.PPCA(2).fit(frame[:400]).monitor(frame[400:], level=1e-6)).values()
    assert list(alarms.get_xdata()) == [np.datetime64(frame.index[450])]


def test_an_alarm_is_marked_on_the_distance_that_raised_it():
    found = sfa.PPCA(2).fit(ROWS[:400]).monitor(ROWS[400:410], level=1e-6)
    found["alarm"][[3, 7]] = True
    found["t2"][3] = found["spe"][7] = 1e6
    axes = sfa.plot.control_chart(found, ax=Figure())
    assert [list(ax.lines[-1].get_xdata()) for ax in axes] == [[3], [7]]
