"""Stored work is gone on from only by the fit, and the stage, that it belongs to."""

import numpy as np
import pytest

import scalable_fa as sfa
from scalable_fa.engine.checkpoint import Checkpoint, Identity
from scalable_fa.solvers.spectrum.krylov import Krylov
from tests.unattended.helpers import planted, stored


@pytest.fixture
def before_standardize(monkeypatch):
    """Runs a job as a release would have whose PCA had no `standardize`."""

    def run(job):
        names = [name for name in sfa.PCA._get_param_names() if name != "standardize"]
        with monkeypatch.context() as patch:
            patch.setattr(sfa.PCA, "_get_param_names", classmethod(lambda _: names))
            job()

    return run


def test_a_checkpoint_that_lacks_a_parameter_was_made_at_its_default(before_standardize):
    rows = planted(100)
    before_standardize(lambda: sfa.PCA(2).fit(rows, checkpoint="saved"))
    with pytest.raises(ValueError, match="differs in standardize"):
        sfa.PCA(2, standardize=True).fit(rows, checkpoint="saved")
    assert sfa.PCA(2).fit(rows, checkpoint="saved").n_passes_ == 0


def test_a_state_that_lacks_a_parameter_was_built_at_its_default(before_standardize):
    array = stored("in.zarr", planted(100), (50, 6))
    before_standardize(lambda: sfa.update(sfa.PCA(2), "in.zarr", "state"))
    array.append(planted(50))
    with pytest.raises(ValueError, match="built with standardize=False, and this run has True"):
        sfa.update(sfa.PCA(2, standardize=True), "in.zarr", "state")
    assert sfa.update(sfa.PCA(2), "in.zarr", "state").rows == 150


def search(largest, checkpoint):
    diagonal = np.linspace(1, largest, 20)
    krylov = Krylov(lambda block, _: block * diagonal, 1, 1e-10)
    return krylov.run(lambda: np.random.default_rng(0).normal(size=(4, 20)), False, 50, checkpoint).values[0]


def test_two_searches_in_one_fit_keep_their_own_answers():
    for given in ((5, 9), (50, 90)):  # the second run finds both answers stored
        with Checkpoint.open("saved", Identity({}, {})) as checkpoint:
            assert search(given[0], checkpoint) == pytest.approx(5)
            assert search(given[1], checkpoint.scoped("second")) == pytest.approx(9)
            with pytest.raises(RuntimeError, match="scoped"):
                search(7, checkpoint)
