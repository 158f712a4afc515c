import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.scatter import Gram, Sketch
from scalable_fa.algebra.rows.compact import Compact
from scalable_fa.algebra.rows.operator import Thin
from scalable_fa.algebra.rows.panel import Panel, Scaling, out_of_range_gap

ROWS, WIDTH = 90, 40


def awkward(kind, seed):
    """A table with large means, a constant and, by kind, empty columns, gaps or mostly zeros."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(ROWS, WIDTH)) + rng.choice([0, 3, -288, 1e4], WIDTH)
    values[:, 5] = 0.1
    if kind == "integers":
        return values.astype("i2")
    if kind == "sparse":
        values[:, 8:] = rng.exponential(size=(ROWS, WIDTH - 8))
        values[:, 8:] *= rng.random((ROWS, WIDTH - 8)) < np.linspace(0, 0.3, WIDTH - 8)
        return scipy.sparse.csr_array(values.astype("f4"))
    if kind in ("land", "gaps"):
        values[:, 10:17] = np.nan
    if kind == "gaps":
        values[rng.random(values.shape) < 0.1] = np.nan
    return values.astype("f4" if seed % 2 else "f8")


def both_forms(kind, seed, compiled=False):
    table = awkward(kind, seed)
    weights = np.random.default_rng(seed).integers(0, 4, ROWS).astype(float) if seed > 1 else None
    dtype = np.dtype("f4" if table.dtype == "f4" else "f8")
    values = (table.toarray() if kind == "sparse" else table).astype(dtype)
    compact = Compact.of(table, dtype, np.arange(ROWS), weights, compiled=compiled)
    return compact, Panel(values, np.arange(ROWS), weights)


every_kind = pytest.mark.parametrize("kind", ["plain", "land", "gaps", "integers", "sparse"])
seeded = pytest.mark.parametrize("seed", range(4))


@every_kind
@seeded
def test_nothing_is_lost(kind, seed, compiled):
    compact, panel = both_forms(kind, seed, compiled)
    assert_array_equal(compact.whole().values, panel.values)
    assert_array_equal(compact.take(slice(7, 30)).whole().values, panel.values[7:30])
    assert compact.finite == (kind != "gaps")
    assert compact.entries < panel.values.size or kind in ("plain", "integers")


def test_the_source_is_left_alone_and_values_out_of_range_stay():
    table = awkward("plain", 1)
    before = table.copy()
    assert Compact.of(table, table.dtype, np.arange(ROWS), None).shift.any()
    assert_array_equal(table, before)
    table[:, 3] = out_of_range_gap("f4")
    assert Survey(None)(Compact.of(table, table.dtype, np.arange(ROWS), None)).out_of_range == ROWS


@every_kind
@seeded
@pytest.mark.parametrize("form", [None, Gram, Sketch])
def test_a_survey_finds_the_same(kind, seed, form, compiled):
    probe = np.random.default_rng(9).normal(size=(3, WIDTH)) if form is Sketch else None
    masked = np.arange(WIDTH) % 7 == 2 if seed % 3 else None
    found, expected = map(Survey(form, masked=masked, probe=probe), both_forms(kind, seed, compiled))
    for name in ("size", "weight", "seen", "holes", "count", "mean", "squares"):
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-10, err_msg=name)
    assert found.squares[5] == 0
    if form:
        assert_allclose(found.scatter.matrix, expected.scatter.matrix, atol=1e-8)


@every_kind
@seeded
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-11), ("f4", 3e-6)])
def test_products_equal_those_of_the_centred_rows(kind, seed, dtype, tolerance, compiled):
    compact, panel = both_forms(kind, seed, compiled)
    moments = Survey(None)(panel)
    present = np.flatnonzero(moments.seen)
    columns = present[moments.squares[present] > 0] if seed % 2 else present
    scaling = Scaling(present, columns, moments.mean[columns], np.ones(len(columns)), "marginalize")
    matrix = np.random.default_rng(3).normal(size=(len(columns), 4)).astype(dtype)
    centred = np.nan_to_num(panel.values[:, columns] - scaling.mean)
    weights = np.ones(ROWS) if panel.weights is None else panel.weights
    expected = (centred.T * weights @ centred @ matrix).T
    thin = Thin(scaling, matrix, np.sqrt(moments.squares[columns] / moments.count[columns]))
    if dtype == "f4" and (kind == "gaps" or panel.values.dtype != "f4"):
        tolerance = 1e-3  # a mean of 10,000 is rounded to float32 first
    for rows in (compact, panel):
        assert_allclose(thin.scatter_product(rows), expected, atol=tolerance * np.abs(expected).max())


def test_a_large_mean_that_an_outlier_hides_cancels_no_digits():
    values = (np.random.default_rng(0).normal(size=(ROWS, 4)) + 1e5).astype("f4")
    values[0] = 0
    weights = np.r_[0.0, np.ones(ROWS - 1)]
    centred = values[1:] - values[1:].mean(0, dtype=float)
    scaling = Scaling(np.arange(4), np.arange(4), values[1:].mean(0, dtype=float), np.ones(4), "none")
    found = Thin(scaling, np.eye(4, dtype="f4"), np.ones(4)).scatter_product(
        Compact.of(values, values.dtype, np.arange(ROWS), weights)
    )
    assert_allclose(found, centred.T @ centred, atol=1e-4)
