import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra.kernels.intake import centred_gram, column_ranges, column_sums, shifted_columns, standardized
from scalable_fa.algebra.moments.by_rows import Survey, column_moments
from scalable_fa.algebra.moments.scatter import Gram
from scalable_fa.algebra.rows.panel import Panel

pytest.importorskip("numba")
pytestmark = pytest.mark.slow  # each loop takes a second or two to compile

SHAPES = [(1, 1), (3, 4101), (131, 7)]


def table(shape, dtype, order="C"):
    values = np.random.default_rng(0).normal(size=shape) * 20 + np.arange(shape[1]) % 5
    if order == "F":  # with space between the columns, as in some rows of a longer table
        return np.asfortranarray(np.r_[values, values + 100], dtype)[: shape[0]]
    return values.astype(dtype)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ranges_and_shifted_columns(shape, dtype):
    values = table(shape, dtype)
    values[-1, 1::7] = np.nan
    values[0, 2::7] = np.nan
    values[:, 3::7] = np.nan
    values[-1, 4::7] = -np.inf
    for found, expected in zip(column_ranges(values, compiled=True), column_ranges(values), strict=True):
        assert_array_equal(found, expected)
    columns = np.arange(0, shape[1], 2)
    shift = np.arange(len(columns), dtype=dtype)
    for compiled in (False, True):
        assert_array_equal(shifted_columns(values, columns, shift, compiled=compiled), values[:, columns] - shift)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f2", "C"), ("f4", "F"), ("i1", "F")])
def test_sums_and_standardized_values(shape, dtype, order):
    values = table(shape, dtype, order)
    weights = np.arange(shape[0]) % 3 + 0.5
    exact = values.astype(float) - values[0]
    expected = [weights @ exact, weights @ exact**2, values.min(axis=0), values.max(axis=0)]
    mean, gain = values.mean(axis=0, dtype=float), np.arange(shape[1]) % 4 + 0.5
    for compiled in (False, True):
        assert_allclose(column_sums(values, values[0], weights, compiled=compiled), expected, rtol=1e-12, atol=1e-10)
        found = standardized(values, mean, gain, np.dtype("f4"), compiled=compiled)
        assert found.dtype == "f4"
        assert_allclose(found, (values - mean) * gain, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
def test_moments_keep_their_digits_where_the_pivot_is_wild(compiled):
    values = table((50, 3), "f4")
    values[[0, 25, -1]] = 1e9
    weights = np.ones(50)
    weights[[0, 25, -1]] = 1e-30
    mean, squares, _ = column_moments(values, weights, compiled)
    assert_allclose(mean, np.average(values, axis=0, weights=weights), rtol=1e-12)
    assert_allclose(squares, weights @ (values - mean) ** 2, rtol=1e-12)


@pytest.mark.parametrize("shape", [(1, 1), (1031, 7), (512, 12)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_survey_of_a_narrow_table_is_the_same_either_way(shape, order):
    values = table(shape, "f8", order)
    values += 1e6
    values[:, 0] = 0.1
    mean = values.mean(axis=0)
    assert_allclose(centred_gram(values, mean, compiled=True), centred_gram(values, mean), atol=1e-8)
    for odd in (-9999, np.nan):
        values[-1, -1] = odd
        found, expected = (Survey(Gram, compiled=way)(Panel(values, np.arange(shape[0]))) for way in (True, False))
        assert_array_equal(found.extremes, expected.extremes)
        assert_allclose(found.mean, expected.mean, rtol=1e-14)
        assert found.squares[0] == 0
        assert not found.size or found.agree(expected, 1e-12)
