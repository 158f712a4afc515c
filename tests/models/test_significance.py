import pickle

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.algebra.statistics.mode_tests import mode_p_values
from scalable_fa.solvers.two_fields import significance
from tests import planted
from tests.models.test_paired import SOLVERS


def fields(rows=90, shared=2, widths=(24, 15), seed=0):
    generator = np.random.default_rng(seed)
    series = generator.normal(size=(rows, shared)) * [4, 0.7][:shared]
    return [series @ generator.normal(size=(shared, size)) + generator.normal(size=(rows, size)) for size in widths]


X, Y = fields()


def test_the_first_mode_against_a_fit_to_every_shift():
    first, second = fields(30, 0, (6, 4))
    values = [np.linalg.norm((first - first.mean(0)).T @ np.roll(second, shift, 0), 2) ** 2 for shift in range(30)]
    expected = np.mean(np.array(values) * (1 + 1 / 30) >= values[0])
    assert sfa.MCA(1).fit(first, second).significance(first, second, 29)[0] == pytest.approx(expected)


def test_a_strong_mode_does_not_hide_a_weak_one():
    resamples = [np.diag([50.0, 1, 0.1]), np.diag([50.0, 1, 0.6]), np.diag([1.0, 3, 0.1])]
    assert_array_equal(mode_p_values(np.diag([100.0, 2, 0.5]), resamples), [0.25, 0.5, 0.75])


@pytest.mark.parametrize("model", [sfa.MCA(4, standardize=True), sfa.CCA(4, (6, 0.97))], ids=repr)
def test_every_solver_and_chunking_finds_the_planted_modes(model, small_blocks):
    weights = np.arange(90) % 4
    found = []
    for solver in SOLVERS if isinstance(model, sfa.MCA) else SOLVERS[:2]:
        fitted = clone(model).set_params(solver=solver).fit(X, Y, weights)
        found.append(fitted.significance(da.from_array(X, (17, 5)), Y, 99, sample_weight=weights))
    assert_array_equal(found[0] <= 0.05, [True, True, False, False])
    assert_array_equal(found[1:], found[:-1])


def test_kept_modes_keep_their_p_values_and_other_data_is_refused():
    model = sfa.MCA(4).fit(X, Y)
    assert_array_equal(model.keep([2, 0]).significance(X, Y, 50), model.significance(X, Y, 50)[[2, 0]])
    for others in [(X[:80], Y[:80]), fields(seed=1), (X, Y[:, :9])]:
        with pytest.raises(ValueError, match="sample_weight of the fit"):
            model.significance(*others)


def test_a_long_record_is_summed_in_runs_and_read_twice(monkeypatch):
    monkeypatch.setattr(significance, "MOST_SCORES", 0)
    first, second = fields(2000)
    counted, reads = planted.counted(first, (300, 24))
    found = sfa.MCA(4).fit(first, second).significance(counted, second)
    assert_array_equal(found <= 0.05, [True, True, False, False])
    assert reads() <= 2


def test_maps_on_the_own_fields_are_no_surer_than_their_mode():
    first, second = fields(shared=1)
    model = pickle.loads(pickle.dumps(sfa.MCA(2).fit(first, second)))
    of_modes = model.significance(first, second)
    for maps in (model.regress(first, second), model.fields_[1].regress(second, first)):
        assert maps.p_value[0].min() < 1e-9 and maps.p_value[1].min() == of_modes[1] > 0.05
    third = np.random.default_rng(1).normal(size=second.shape) + 0.4 * model.transform(first)[:, 1:]
    assert model.regress(first, third).p_value[1].median() < 0.01


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("share", [0.01, 0.09])
def test_by_default_scattered_gaps_count_as_means(share, solver, tmp_path):
    first, second = fields(40, widths=(120, 15))
    gappy = planted.hide(first, share)
    sfa.MCA(2, solver=solver).fit(gappy, second).save(tmp_path / "model.zarr")
    model = sfa.load(tmp_path / "model.zarr")
    expected = sfa.MCA(2, missing="mean").fit(gappy, second)
    assert model.n_samples_ == model.n_effective_ == 40 and model.trusted_ == []
    assert_allclose(model.transform(gappy), expected.transform(gappy), atol=1e-6)
    xr.testing.assert_equal(model.significance(gappy, second, 20), expected.significance(gappy, second, 20))


def test_by_default_many_gaps_are_not_filled():
    late = X.copy()
    late[:30, :12] = np.nan
    with pytest.warns(UserWarning, match="30 sample"):
        assert sfa.MCA(2).fit(late, Y).n_samples_ == 60
    with pytest.raises(ValueError, match="Fill them first"):
        sfa.MCA(2).fit(planted.hide(X, 0.3), Y)


def test_the_default_resumes_a_checkpoint_of_the_earlier_default(tmp_path):
    earlier = sfa.MCA(2, missing="drop_rows", solver="krylov").fit(X, Y, checkpoint=tmp_path)
    resumed = sfa.MCA(2, solver="krylov").fit(X, Y, checkpoint=tmp_path)
    assert_array_equal(resumed.singular_values_, earlier.singular_values_)
