import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from scalable_fa.data.pairs import pair_samples
from scalable_fa.data.table import open_table
from scalable_fa.data.weights import with_sample_weight
from scalable_fa.engine.transpose import row_weights
from scalable_fa.models.core.rowwise import map_rows
from scalable_fa.solvers.plan.em_costs import map_needs

MONTHS = xr.date_range("2000", periods=24, freq="MS")
NUMBERS = np.arange(24.0)
VALUES = np.c_[NUMBERS, -NUMBERS]


def series(times=MONTHS, dim="time"):
    return xr.DataArray(VALUES, {dim: times}, (dim, "site"))


def first_column(table):
    return np.asarray(map_rows(table, lambda panel: panel.values[:, 0], (), map_needs(2, 1))).ravel()


def paired(first, second, dims=(None, None)):
    tables = pair_samples(open_table(first, dims[0]), open_table(second, dims[1]))
    assert_array_equal(first_column(tables[0]), first_column(tables[1]))
    return first_column(tables[0]), tables[0].doubts


SHUFFLE = np.random.default_rng(0).permutation(24)
FRAME = pd.DataFrame(VALUES, MONTHS)


@pytest.mark.parametrize(
    "second",
    [
        series()[SHUFFLE],
        series()[::-1].chunk(time=5),
        series(dim="valid_time")[SHUFFLE],
        series(xr.date_range("2000", periods=24, freq="MS", calendar="360_day"))[SHUFFLE],
        series().drop_vars("time").assign_coords(date=("time", MONTHS))[SHUFFLE],
        series()[SHUFFLE].to_dataset(name="rain"),
        FRAME.iloc[SHUFFLE],
        FRAME.tz_localize("UTC").iloc[SHUFFLE],
        pd.DataFrame(VALUES),
        VALUES,
    ],
)
def test_samples_come_in_the_order_of_the_first(second):
    rows, doubts = paired(series(), second)
    assert_array_equal(rows, NUMBERS)
    assert not doubts


def test_a_partial_overlap_is_counted_and_keeps_its_weights():
    first = with_sample_weight(open_table(FRAME[:20]), NUMBERS[:20] + 1)
    ours, theirs = pair_samples(first, open_table(series()[:4:-1]))
    assert_array_equal(first_column(theirs), NUMBERS[5:20])
    assert_array_equal(row_weights(ours.matrix), first_column(ours) + 1)
    assert "only 15 samples, of 20 in the first and 19 in the second" in ours.doubts[0]


def test_several_sample_dimensions_go_by_name():
    runs = xr.concat([series(), series() + 100], pd.Index(["a", "b"], name="member"))
    other = runs.isel(member=[1, 0], time=slice(2, None)).transpose("site", "time", "member")
    rows, _ = paired(runs, other, (["member", "time"], ["time", "member"]))
    assert_array_equal(rows, np.r_[NUMBERS[2:], NUMBERS[2:] + 100])


def test_frames_go_by_their_index():
    plain = pd.DataFrame(VALUES)
    assert_array_equal(paired(plain, plain.iloc[SHUFFLE[:9]])[0], np.sort(SHUFFLE[:9]))
    nested = plain.set_index(pd.MultiIndex.from_product([list("ab"), range(12)], names=["site", "visit"]))
    assert_array_equal(paired(nested, nested.swaplevel().iloc[SHUFFLE])[0], NUMBERS)
    repeated = plain.set_index(NUMBERS // 2)
    assert_array_equal(paired(repeated, repeated)[0], NUMBERS)
    years = 2000 + NUMBERS / 12
    assert_array_equal(paired(series(years), series(years.astype("f4"))[SHUFFLE])[0], NUMBERS)


def test_nothing_is_read():
    def refuse(block):
        raise AssertionError("read")

    lazy = series().copy(data=da.zeros((24, 2), chunks=5).map_blocks(refuse, meta=VALUES[:0]))
    assert pair_samples(open_table(lazy[:20]), open_table(lazy[SHUFFLE]))[1].matrix.shape == (20, 2)


@pytest.mark.parametrize(
    ("second", "dim", "complaint"),
    [
        (series(MONTHS + pd.Timedelta(days=14)), None, "no sample in common.*2000-01-01.*2000-01-15"),
        (series(NUMBERS), None, "no sample in common"),
        (series()[[0, 1, 1, 2]], None, "second input has 2000-02-01 00:00:00 more than once"),
        (VALUES[:20], None, "24 samples along 'time' and the second has 20"),
        (series().expand_dims(member=2), ["member", "time"], "same number of sample dimensions"),
    ],
)
def test_samples_that_cannot_be_matched(second, dim, complaint):
    with pytest.raises(ValueError, match=complaint):
        pair_samples(open_table(series()), open_table(second, dim))
