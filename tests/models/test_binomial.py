"""Binomial scaling of allele dosages."""

from unittest.mock import Mock

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.solvers.first_pass import by_columns


def dosages(gaps=0.0):
    rng = np.random.default_rng(0)
    values = rng.binomial(2, rng.beta(1, 2, (4, 50))[np.arange(60) % 4]).astype(float)
    values[:, :3] = [0, 1, 2]
    return np.where(rng.random(values.shape) < gaps, np.nan, values)


def scaled(values):
    p = np.nanmean(values, axis=0) / 2
    return np.nan_to_num(values - 2 * p) / np.sqrt(np.maximum(2 * p * (1 - p), 1e-300))


@pytest.mark.parametrize("gaps", [0, 0.05])
@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "krylov"])
def test_every_route_gives_the_dense_answer_in_no_more_passes(solver, gaps):
    values = dosages(gaps)
    lazy = da.from_array(values, (17, 23))
    model = sfa.PCA(3, standardize="binomial", missing="mean", solver=solver, random_state=0).fit(lazy)
    assert_allclose(model.singular_values_, np.linalg.svdvals(scaled(values))[:3], rtol=1e-6)
    assert model.n_passes_ == sfa.PCA(3, missing="mean", solver=solver, random_state=0).fit(lazy).n_passes_


def test_the_gram_route_sums_its_products_once(monkeypatch):
    sweeps = Mock(wraps=by_columns.over_columns)
    monkeypatch.setattr(by_columns, "over_columns", sweeps)
    sfa.PCA(3, standardize="binomial", missing="mean", solver="gram").fit(dosages(0.05))
    assert [call.args[3] for call in sweeps.call_args_list] == [by_columns.LABEL, "axes"]


def test_weights_and_sparse_rows():
    values = dosages()
    weights = 1 + np.arange(len(values)) % 3
    model = sfa.PCA(3, standardize="binomial").fit(scipy.sparse.csr_array(values), sample_weight=weights)
    assert_allclose(model.singular_values_, np.linalg.svdvals(scaled(values.repeat(weights, axis=0)))[:3])


@pytest.mark.parametrize("order", [1, -1])
def test_one_of_two_fields(order):
    values = dosages()
    other = values[:, 3:9] * 50 + np.random.default_rng(1).normal(size=(len(values), 6))
    model = sfa.MCA(2, standardize=("binomial", True)[::order]).fit(*(values, other)[::order])
    expected = sfa.MCA(2, standardize=(False, True)).fit(scaled(values), other)
    assert_allclose(model.singular_values_, expected.singular_values_)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.parametrize("value", [-1, 3, -9])
def test_values_that_are_no_dosages_are_refused(solver, value):
    values = dosages()
    model = sfa.PCA(2, standardize="binomial", solver=solver).fit(values)
    model.transform(model.reconstruct(values))
    values[5, 7] = value
    with pytest.raises(ValueError, match=r"row 5, column 7.*from 0 to 2"):
        model.transform(values)
    with pytest.raises(ValueError, match=rf"{value} in column 7.*from 0 to 2"):
        model.fit(values)
    model.set_params(feature_weights=np.arange(50) != 7).fit(values).transform(values)
