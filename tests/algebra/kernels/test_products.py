import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra.kernels.products import add_transposed_times, aligned_zeros, times
from scalable_fa.algebra.kernels.sparse import DROPPED, SPARSE, sort_columns, sparse_column_sums, sparse_gram
from scalable_fa.algebra.rows.compact import sparse_rows

pytest.importorskip("numba")

both_ways = pytest.mark.parametrize("compiled", [False, True])


def counts(rows, width, dtype="f4"):
    """Rows of very unequal length, some of them empty."""
    rng = np.random.default_rng(rows)
    values = rng.integers(1, 9, (rows, width)) * (rng.random((rows, width)) < rng.choice([0, 0.02, 0.6], (rows, 1)))
    return values.astype(dtype)


@both_ways
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("rows", "width", "vectors"), [(1, 1, 1), (13, 4101, 16), (12, 9, 8), (5, 40, 37), (4, 0, 3)])
def test_products(compiled, sparse, dtype, rows, width, vectors):
    rng = np.random.default_rng(0)
    values = counts(rows, width, dtype)
    table = scipy.sparse.csr_array(values) if sparse else values
    thin = rng.integers(-4, 5, (width, vectors)).astype(dtype)  # whole numbers, so that no sum is rounded
    scores = times(table, thin, compiled=compiled)
    assert_array_equal(scores, values @ thin)
    for total in (aligned_zeros(thin.shape, dtype), np.zeros(thin.shape, dtype, order="F")):
        total += thin
        add_transposed_times(table, scores, total, compiled=compiled)
        assert_array_equal(total, thin + values.T @ scores)


@both_ways
@pytest.mark.parametrize(("rows", "width", "dtype"), [(1, 1, "f4"), (70, 45, "f4"), (9000, 101, "f4"), (30, 5, "i2")])
def test_sparse_sums(compiled, rows, width, dtype):
    values = counts(rows + 3, width, dtype)
    table = sparse_rows(scipy.sparse.csr_array(values), slice(2, -1))
    values = values[2:-1].astype(float)
    weights = np.random.default_rng(0).random(rows)
    expected = [weights @ (values != 0), weights @ values, weights @ values**2]
    assert_allclose(sparse_column_sums(table, weights, compiled=compiled), expected, rtol=1e-12)
    assert_allclose(sparse_gram(table, weights, compiled=compiled), values.T * weights @ values, rtol=1e-12)


@both_ways
@pytest.mark.parametrize("kinds", [[0, SPARSE, DROPPED], [0], [SPARSE], [DROPPED]])
def test_columns_are_sorted_out(compiled, kinds):
    values = counts(40, 31)
    kind = np.resize(kinds, 31)
    places = np.where(kind == 0, (kind == 0).cumsum() - 1, kind)
    dense, rest = sort_columns(scipy.sparse.csr_array(values), places, compiled=compiled)
    rest.check_format(full_check=True)
    assert_array_equal(dense, values[:, kind == 0])
    assert_array_equal(rest.toarray(), values * (kind == SPARSE))
