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
        (series(MONTHS + pd.DateOffset(years=2)), None, "no sample in common.*2000-01-01.*2002-01-01"),
        (series(xr.date_range("2000-01-01T03", periods=24, freq="6h")), None, "no sample in common"),
        (series(NUMBERS), None, "no sample in common"),
        (series()[[0, 1, 1, 2]], None, "second input has 2000-02-01 00:00:00 more than once"),
        (VALUES[:20], None, "24 samples along 'time' and the second has 20"),
        (series().expand_dims(member=2), ["member", "time"], "same number of sample dimensions"),
    ],
)
def test_samples_that_cannot_be_matched(second, dim, complaint):
    with pytest.raises(ValueError, match=complaint):
        pair_samples(open_table(series()), open_table(second, dim))


def lagged(first, second, lag):
    """The row numbers that are paired, and the warnings."""
    tables = pair_samples(open_table(first), open_table(second), lag=lag)
    return first_column(tables[0]), first_column(tables[1]), tables[0].doubts


def dates(freq, start="2000", **options):
    return xr.date_range(start, periods=24, freq=freq, **options)


def with_bounds(edges, at):
    bounds = (("time", "nb"), np.c_[edges[:-1], edges[1:]])
    data = series(edges[at : 24 + at]).to_dataset(name="v").assign(time_bnds=bounds)
    data.time.attrs["bounds"] = "time_bnds"
    return data


EDGES = xr.date_range("2000", periods=25, freq="MS")
SITES = pd.concat({"a": FRAME}, names=["site", "date"])
SAME_STEPS = [
    (series(), series(dates("ME"))),
    (series(MONTHS + pd.to_timedelta(SHUFFLE, "D")), series(dates("ME", calendar="360_day"))),
    (series(dates("ME", calendar="noleap")), FRAME.to_period()),
    (with_bounds(EDGES, 1), series(dates("ME"))),
    (series(), with_bounds(EDGES, 1)),
    (with_bounds(EDGES, 1), series(EDGES[1:])),
    (with_bounds(EDGES, 1), with_bounds(EDGES + pd.Timedelta("12h"), 0)),
    (series(dates("YS")), series(dates("YE", calendar="noleap"))),
    (series(dates("QS-DEC")), series(dates("QS-DEC") + pd.Timedelta("15D"))),
    (series(dates("D", "2001-02-20")), series(dates("D", "2001-02-20T12", calendar="noleap"))),
    (FRAME.set_index(dates("D", "2020-03-20", tz="Europe/Berlin")), series(dates("D", "2020-03-20T12"))),
    (FRAME.tz_localize("Europe/Berlin"), FRAME.tz_localize("Europe/Berlin").tz_convert("UTC")),
    (series(dates("7D")), series(dates("7D"))),
    (series(dates("35D")), series(dates("35D"))),
    (series(dates("30h")), series(dates("30h"))),
    (series(dates("6h", calendar="noleap")), series(dates("6h"))),
    (series(pd.to_timedelta(NUMBERS, "h")), series(pd.to_timedelta(NUMBERS, "h"))),
    (series(2000 + NUMBERS / 12), series((2000 + NUMBERS / 12).astype("f4"))),
    (series(NUMBERS / 10), series(NUMBERS / 10)),
    (series(1900 + 5 * np.arange(24)), series(1900 + 5 * np.arange(24))),
    (SITES, SITES.swaplevel()),
    (series(), VALUES),
]


@pytest.mark.parametrize("lag", [0, 1, -5])
@pytest.mark.parametrize(("first", "second"), [*SAME_STEPS, (VALUES, VALUES), (pd.DataFrame(VALUES), VALUES)])
def test_periods_pair_at_any_lag_whatever_their_stamps(first, second, lag):
    ours, theirs, doubts = lagged(first, second, lag)
    assert_array_equal(theirs, ours + lag)
    assert len(ours) == 24 - abs(lag)
    assert not doubts


@pytest.mark.parametrize(("first", "second"), SAME_STEPS)
def test_absent_steps_do_not_shift_the_pairs(first, second):
    kept = np.delete(np.arange(24), [3, 4, 11, 20])
    first, second = (item.isel(time=kept) if hasattr(item, "isel") else item.take(kept, 0) for item in (first, second))
    ours, theirs, doubts = lagged(first, second, 2)
    assert_array_equal(ours, kept[np.isin(kept + 2, kept)])
    assert_array_equal(theirs, ours + 2)
    assert "at lag=2" in doubts[0]


def test_one_month_of_each_year_counts_in_the_other_inputs_months():
    ours, theirs, _ = lagged(series()[2::12], series(dates("ME")), 3)
    assert (list(ours), list(theirs)) == ([2, 14], [5, 17])


def test_members_are_lagged_along_time_only():
    runs = xr.concat([series(), series() + 100], "member").transpose("time", "member", "site")
    ours, theirs = pair_samples(*(open_table(runs, ["time", "member"]) for _ in range(2)), lag=2)
    assert_array_equal(first_column(theirs), first_column(ours) + 2)


def test_seasons_of_different_months_are_paired_by_year_with_a_warning():
    assert "month 12 and the second in month 1" in lagged(series(dates("YS-DEC")), series(dates("YS")), 1)[2][0]


@pytest.mark.parametrize(
    ("field", "lag", "complaint"),
    [
        (series(), 1.5, "whole number of steps"),
        (series(), 24, "no sample in common at lag=24, which is 24 months"),
        (VALUES, -24, "leaves no pairs"),
        (series(np.cumsum(MONTHS.days_in_month)), 1, "not a whole number of steps apart"),
        (FRAME.set_index([NUMBERS // 2, NUMBERS % 2]), 1, "Label them by their times"),
    ],
)
def test_lags_that_cannot_be_counted(field, lag, complaint):
    with pytest.raises(ValueError, match=complaint):
        lagged(field, field, lag)
