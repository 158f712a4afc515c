import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.engine import checkpoint
from scalable_fa.solvers.mixture import MixtureProblem
from scalable_fa.solvers.picard import Picard
from tests.unattended.helpers import ocean, planted, stored, touch_all

ROWS = planted(800, 40, 3)
GAPPY = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.1, np.nan, ROWS)
TALL = planted(3200)
CLUSTERED = planted(3200, 8, 1) + 3 * (np.arange(3200) % 2)[:, None] * ([1, -1] * 4)
FITS = {
    "one pass": (sfa.PCA(3), TALL),
    "tsqr": (sfa.PCA(3, solver="tsqr"), TALL),
    "krylov": (sfa.PCA(3, solver="krylov"), ROWS),
    "gram": (sfa.PCA(3, solver="gram"), ROWS.T.copy()),
    "pca em": (sfa.PCA(3, solver="em"), ROWS),
    "ppca em": (sfa.PPCA(3, solver="em"), ROWS),
    "ppca gaps": (sfa.PPCA(3), GAPPY),
    "fa em": (sfa.FactorAnalysis(3, solver="em"), ROWS),
    "fa gaps": (sfa.FactorAnalysis(3), GAPPY),
    "mixture": (sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1), CLUSTERED),
    "ica": (sfa.ICA(3), ROWS),
    "ica on fa": (sfa.ICA(3, reduction="fa", max_samples=500), ROWS),
}


@pytest.fixture(autouse=True)
def one_thread():
    """So that an interruption comes at the same read every time."""
    with dask.config.set(scheduler="synchronous", num_workers=1):
        yield


def saved(values):
    np.save("in.npy", values)
    return "in.npy"


@pytest.mark.parametrize("name", FITS)
def test_an_interrupted_fit_resumes_to_the_calm_answer(name, reads, monkeypatch):
    monkeypatch.setattr(MixtureProblem, "sample_size", lambda *_: 500)
    model, values = FITS[name]
    calm, total = clone(model).fit(saved(values), checkpoint="calm"), reads.count
    np.testing.assert_allclose(calm.components_, clone(model).fit(values).components_, atol=2e-3)
    for done in (total * 2 // 5, total - 1):
        reads.count, reads.limit = 0, done
        with pytest.raises(KeyboardInterrupt):
            clone(model).fit("in.npy", checkpoint=f"at{done}")
        reads.count, reads.limit = 0, None
        resumed = clone(model).fit("in.npy", checkpoint=f"at{done}")
        assert reads.count < total
        np.testing.assert_array_equal(resumed.components_, calm.components_)
        assert resumed.n_iter_ == calm.n_iter_


def test_a_pass_is_saved_as_it_goes_without_any_clean_up(reads, monkeypatch):
    """A copy of the folder taken in the middle of a pass is what SIGKILL would leave."""
    monkeypatch.setattr(checkpoint, "SAVE_EVERY", 0)
    save = checkpoint.Checkpoint._save

    def copied(self, *arguments):
        save(self, *arguments)
        if reads.count == 10 and not Path("left").exists():
            shutil.copytree("calm", "left")

    monkeypatch.setattr(checkpoint.Checkpoint, "_save", copied)
    calm, total = sfa.PCA(3).fit(saved(TALL), checkpoint="calm"), reads.count
    np.testing.assert_array_equal(sfa.PCA(3).fit("in.npy", checkpoint="left").components_, calm.components_)
    assert reads.count - total == total - 10


@pytest.mark.parametrize("model", [sfa.ICA(3), sfa.MCA(3)])
def test_a_fit_that_begins_again_with_gaps_takes_nothing_from_its_first_pass(model, reads, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_EVERY", 0)
    values = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.02, np.nan, ROWS)
    fields = [saved(values), ROWS[:, :5]] if isinstance(model, sfa.MCA) else [saved(values)]
    for _ in range(2):
        assert clone(model).fit(*fields, checkpoint="saved").n_samples_ == len(ROWS)


def test_ica_resumes_within_its_descent(monkeypatch):
    monkeypatch.setattr("scalable_fa.solvers.ica.WARM_ROWS", 200)
    steps, step = [], Picard._step

    def counted(self, state):
        if self.blocks.matrix.shape[0] == len(ROWS):
            steps.append(state.iterations)
            if len(steps) == 3:
                raise KeyboardInterrupt
        return step(self, state)

    calm = sfa.ICA(3).fit(saved(ROWS), checkpoint="calm")
    monkeypatch.setattr(Picard, "_step", counted)
    with pytest.raises(KeyboardInterrupt):
        sfa.ICA(3).fit("in.npy", checkpoint="saved")
    np.testing.assert_array_equal(sfa.ICA(3).fit("in.npy", checkpoint="saved").components_, calm.components_)
    assert steps[:4] == [0, 1, 2, 2]


@pytest.mark.parametrize("name", ["krylov", "pca em", "fa gaps", "mixture", "ica"])
def test_a_larger_max_iter_goes_on(name, monkeypatch, reads):
    monkeypatch.setattr(MixtureProblem, "sample_size", lambda *_: 500)
    model, values = FITS[name]
    with pytest.warns(sfa.ConvergenceWarning):
        clone(model).set_params(max_iter=1).fit(saved(values), checkpoint="saved")
    reads.count = 0
    longer = clone(model).fit("in.npy", checkpoint="saved")
    swept = reads.count
    calm = clone(model).fit("in.npy", checkpoint="calm")
    # A mixture's start is cut short too, so it may have further to go than a calm run.
    assert longer.converged_
    assert swept < (16 * longer.n_iter_ if name == "mixture" else reads.count - swept)
    np.testing.assert_allclose(longer.components_, calm.components_, atol=0.02)


def test_a_finished_checkpoint_needs_no_pass():
    first, second = (sfa.FactorAnalysis(3, solver="em").fit(saved(ROWS), checkpoint="saved") for _ in range(2))
    assert first.n_passes_ > second.n_passes_ == 0


def test_another_budget_resumes(reads):
    reads.limit = 25
    with pytest.raises(KeyboardInterrupt):
        sfa.PPCA(3).fit(saved(GAPPY), checkpoint="saved")
    reads.limit = None
    with dask.config.set({"num_workers": 3, "scalable_fa.memory": "1GiB"}):
        resumed = sfa.PPCA(3).fit("in.npy", checkpoint="saved")
    np.testing.assert_allclose(resumed.components_, sfa.PPCA(3).fit(GAPPY).components_, atol=1e-8)


@pytest.mark.parametrize(
    ("other", "options", "words"),
    [
        (sfa.PCA(2), {}, "n_components"),
        (sfa.PPCA(3), {}, "model"),
        (sfa.PCA(3, standardize=True), {}, "standardize"),
        (sfa.PCA(3, feature_weights=np.arange(1.0, 41)), {}, "feature_weights"),
        (sfa.PCA(3), {"sample_weight": np.arange(800)}, "data"),
    ],
)
def test_other_settings_are_refused(other, options, words):
    sfa.PCA(3).fit(ROWS, checkpoint="saved")
    with pytest.raises(ValueError, match=f"belongs to another fit: it differs in {words}"):
        other.fit(ROWS, checkpoint="saved", **options)


@pytest.mark.parametrize("kind", ["memory", "zarr", "npy", "glob", "netcdf"])
def test_one_changed_value_is_refused_and_a_touched_input_is_not(kind, tmp_path):
    def source(values):
        if kind == "netcdf":
            ocean(800).assign(more=(("time", "x"), values)).to_netcdf("in.nc")
            return "in.nc"
        if kind in ("memory", "npy"):
            return values if kind == "memory" else saved(values)
        for number, piece in enumerate(np.split(values, 1 + (kind == "glob"))):
            stored(f"in{number}.zarr", piece, (50, 40), compressors=None, overwrite=True)
        return "in*.zarr"

    sfa.PCA(3).fit(first := source(ROWS), checkpoint="saved")
    touch_all(tmp_path)
    sfa.PCA(3).fit(first, checkpoint="saved")
    changed = ROWS.copy()
    changed[120, 7] += 1
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(3).fit(source(changed), checkpoint="saved")


@pytest.mark.parametrize("compressors", ["auto", None])
def test_a_rewritten_chunk_of_a_large_store_is_refused(compressors, monkeypatch):
    monkeypatch.setattr("scalable_fa.data.identity.CHECKSUMMED_TO", 0)
    array = stored("in.zarr", ROWS, (50, 40), compressors=compressors)
    os.utime("in.zarr/c/2/0", (1e9, 1e9))
    sfa.PCA(3).fit(array, checkpoint="saved")
    array[100:150] = ROWS[:50].round()
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(3).fit(zarr.open_array("in.zarr"), checkpoint="saved")


def test_damaged_foreign_and_locked_folders_are_refused():
    sfa.PCA(3).fit(ROWS, checkpoint="saved")
    with checkpoint.exclusive(Path("saved"), "it"), pytest.raises(sfa.TryLaterError):
        sfa.PCA(3).fit(ROWS, checkpoint="saved")
    stage = Path("saved/survey-gram.npz")
    stage.write_bytes(stage.read_bytes()[:500])
    with pytest.raises(ValueError, match="is damaged"):
        sfa.PCA(3).fit(ROWS, checkpoint="saved")
    Path("saved/identity.npz").unlink()
    with pytest.raises(ValueError, match="folder of its own"):
        sfa.PCA(3).fit(ROWS, checkpoint="saved")


def test_a_group_of_many_variables_is_the_same_data_at_every_opening():
    names = [f"v{number}" for number in range(8)]
    xr.Dataset({name: ("time", column) for name, column in zip(names, ROWS.T, strict=False)}).to_zarr(
        "in.zarr", consolidated=False
    )
    for _ in range(2):
        assert list(sfa.PCA(2).fit("in.zarr", checkpoint="saved").feature_names_in_) == names
