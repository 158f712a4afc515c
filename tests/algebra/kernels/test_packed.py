import numpy as np
import pytest
from numpy.testing import assert_allclose

from scalable_fa.algebra.kernels import masks, packed
from scalable_fa.algebra.rows.panel import Panel, Scaling

pytest.importorskip("numba")
pytestmark = pytest.mark.slow  # each loop takes a second or two to compile

TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def matrices(order, shape, decades=0):
    """Positive definite matrices (*shape, L, L), whose eigenvalues span so many decades."""
    turns = np.linalg.qr(np.random.default_rng(order).normal(size=(*shape, order, order)))[0]
    return turns * np.logspace(0, decades, order) @ turns.mT


def as_packed(full, dtype):
    return packed.pack(np.moveaxis(full, (-2, -1), (0, 1))).astype(dtype)


@TYPES
@pytest.mark.parametrize(("order", "shape"), [(1, (1, 1)), (2, (3, 43)), (7, (1, 64)), (21, (2, 65))])
@pytest.mark.parametrize("ill", [False, True])
def test_inverse_roots_equal_their_twin_and_the_dense_inverse(order, shape, ill, dtype):
    decades = np.finfo(dtype).precision - 2 if ill else 1
    full = matrices(order, shape, decades)
    within = 100 * np.finfo(dtype).eps * 10.0**decades
    plain, root = (packed.inverse_root_of_identity_plus(as_packed(full, dtype), compiled=way) for way in (False, True))
    assert root.dtype == dtype
    assert_allclose(root, plain, atol=within / 10)
    assert_allclose(packed.square(root), as_packed(np.linalg.inv(np.eye(order) + full), float), atol=within / 10)


@TYPES
def test_an_inverse_root_stays_finite_where_rounding_swamps_the_identity(dtype):
    vectors = 1e9 * np.random.default_rng(0).normal(size=(3, 1, 70)).astype(dtype)
    assert np.isfinite(packed.inverse_root_of_identity_plus(packed.outer(vectors, vectors), compiled=True)).all()


@TYPES
@pytest.mark.parametrize(("order", "shape"), [(1, (1, 1)), (2, (3, 43)), (7, (1, 64)), (21, (2, 65))])
@pytest.mark.parametrize("decades", [1, 6])
def test_solutions_equal_their_twin(order, shape, decades, dtype):
    own = as_packed(matrices(order, shape, decades), dtype)
    shared = as_packed(matrices(order, shape[:1]), float)
    target = np.random.default_rng(0).normal(size=(order, *shape))
    before = target.copy()
    found = packed.solve(own, shared, target, compiled=True)
    assert_allclose(found, packed.solve(own, shared, target), atol=1e-14 * 10**decades)
    assert (target == before).all()


def test_a_feature_that_no_row_observes_is_solved_by_the_ridge():
    ridge = packed.pack(1e-10 * np.eye(3))[:, None]
    assert_allclose(packed.solve(np.zeros((6, 1, 5)), ridge, np.full((3, 1, 5), 2e-10), compiled=True), 2)


@pytest.mark.parametrize(("rows", "width", "order"), [(1, 1, 1), (5, 96, 3), (7, 97, 6), (33, 500, 21)])
@pytest.mark.parametrize("run", [1, 20])
def test_sums_by_runs_equal_the_product_with_the_mask(rows, width, order, run):
    generator = np.random.default_rng(0)
    observed = (generator.random((rows + 2, width)) < 0.5).repeat(run, axis=1)[:, :width]
    observed[-2:] = [[True], [False]]
    vectors = generator.normal(size=(width, order)) * generator.lognormal(size=(width, 1))
    arguments = (vectors, generator.normal(size=width), observed)
    found = masks.sum_outer_products(*arguments, compiled=True)
    assert_allclose(found, masks.sum_outer_products(*arguments), atol=1e-10)
    assert not found[:, -1].any()


def test_runs_pay_only_if_they_are_long_and_there_are_many_terms():
    scattered = np.random.default_rng(0).random((40, 50)) < 0.5
    assert masks.runs_pay(scattered.repeat(20, axis=1), 66)
    assert not masks.runs_pay(scattered.repeat(20, axis=1), 6)
    assert not masks.runs_pay(scattered, 66)


@pytest.mark.parametrize(("stored", "dtype"), [("f4", "f4"), ("f4", "f8"), ("f8", "f8")])
@pytest.mark.parametrize("missing", ["marginalize", "mean", "fill", "drop_rows"])
def test_rows_with_gaps_are_scaled_the_same_either_way(stored, dtype, missing):
    rng = np.random.default_rng(0)
    values = rng.normal(280, 3, (9, 37)).astype(stored)
    values[2:][rng.random((7, 37)) < 0.4] = np.nan
    columns = np.arange(1, 37)
    scaling = Scaling(columns, columns, rng.normal(280, 1, 36), rng.uniform(0.5, 2, 36), missing)
    arguments = (values[:, 1:], scaling.mean.astype(dtype), scaling.gain.astype(dtype))
    np.testing.assert_equal(masks.scaled_entries(*arguments, compiled=True), masks.scaled_entries(*arguments))
    values[-1] = np.nan
    for size in (2, 8, 9):  # complete rows, then some with gaps, then an empty one
        panel = Panel(values[:size], np.arange(size), np.arange(size) + 1.0)
        found, expected = (scaling.rows(panel, dtype, compiled)[0] for compiled in (True, False))
        np.testing.assert_equal(vars(found), vars(expected))
    values[3, 5] = np.inf
    with pytest.raises(ValueError, match="infinity at row 3, column 5"):
        scaling.rows(Panel(values[:8], np.arange(8)), dtype, compiled=True)
