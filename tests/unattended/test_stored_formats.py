"""What earlier versions left on disk must still be gone on from."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import scalable_fa as sfa
from tests.fixtures.unattended.make import ARCHIVE, CHUNKS, INTERRUPTIONS, chunked
from tests.unattended.helpers import assert_same_fit, update

VERSIONS = sorted((Path(__file__).resolve().parents[1] / "fixtures" / "unattended").glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def copied(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)


def test_a_stored_state_is_updated(copied):
    record = update("rows.zarr")["published"]
    assert (record["update"], record["first_row"], record["rows"]) == (2, 100, 160)
    assert_same_fit(sfa.load("state/latest.zarr"), sfa.PCA(2).fit("rows.zarr"))


def test_a_stored_checkpoint_is_resumed(copied, reads):
    assert {"em", "pass"} <= {path.stem for path in Path("checkpoint").iterdir()}
    resumed = sfa.PPCA(1).fit("gappy.npy", checkpoint="checkpoint")
    swept = reads.count
    calm = sfa.PPCA(1).fit("gappy.npy", checkpoint="calm")
    assert swept <= reads.count - swept - 3 * 16
    np.testing.assert_allclose(resumed.components_, calm.components_, atol=1e-3)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def fit(unpacked, name, reads):
    """Copy the checkpoint `name` to "stored". Gives a function that runs its fit, and counts the blocks swept."""
    case = INTERRUPTIONS[name]
    values = np.load(unpacked / f"{case.data}.npy")
    shutil.copytree(unpacked / name, "stored")

    def run(checkpoint, **changes):
        reads.count = 0
        model = clone(case.model).set_params(**changes)
        model.fit(chunked(values, lambda: None), checkpoint=checkpoint)
        return model, reads.count

    return run


def stages(folder):
    return {path.stem for path in Path(folder).glob("*.npz")}


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_an_interrupted_fit_resumes_to_the_calm_answer_with_fewer_reads(name, fit, monkeypatch):
    begun = stages("stored")
    resumed, reads = fit("stored")
    monkeypatch.setattr("scalable_fa.solvers.strategy._work", lambda route, _: route.form == "inner")  # as it was begun
    calm, calm_reads = fit("calm")
    assert reads < calm_reads or (reads == calm_reads and name == "krylov-sketch")  # its sketch had another width
    assert resumed.converged_
    assert begun - {"pass"} <= stages("calm")
    np.testing.assert_allclose(resumed.mean_, calm.mean_, atol=1e-6)
    np.testing.assert_allclose(resumed.components_, calm.components_, atol=1e-5)
    np.testing.assert_allclose(resumed.noise_variance_, calm.noise_variance_, atol=1e-5)


# After "gaps-start" comes a pass that samples rows for other starts, and it takes the place of the stored half.
# The other two go on with products of other vectors than the stored half has.
REPEATED = ("gaps-start", "krylov", "fa-em")


@pytest.mark.parametrize(
    "name", [name for name, case in INTERRUPTIONS.items() if case.mid_pass and name not in REPEATED]
)
def test_the_finished_half_of_a_pass_is_not_read_again(name, fit):
    shutil.copytree("stored", "without")
    Path("without/pass.npz").unlink()
    assert fit("stored")[1] == fit("without")[1] - CHUNKS // 2


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_the_last_stage_is_looked_for_under_its_stored_name(name, fit):
    """Reads alone cannot tell, since some stages make no pass, and earlier ones save reads too."""
    stage = INTERRUPTIONS[name].stage
    Path(f"stored/{stage}.npz").write_bytes(b"")
    with pytest.raises(ValueError, match=f"{stage}.npz is damaged"):
        fit("stored")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "iterations"), [("krylov", 2), ("power", 2), ("fa-em", 2), ("ica-picard", 2), ("mixture-em", 3)]
)
def test_stored_iterations_are_not_taken_again(name, iterations, fit):
    assert fit("stored", max_iter=1)[0].n_iter_ == iterations


@pytest.mark.parametrize("name", ["krylov", "fa-em", "ica-picard", "mixture-em"])
def test_every_stored_key_of_a_fits_identity_is_still_written(name, fit):
    """A renamed key would resume, but no longer refuse another fit."""
    fit("calm")
    stored, written = (json.loads(outline(f"{folder}/identity.npz")["value"]) for folder in ("stored", "calm"))
    assert stored.items() <= written.items()


def outline(path):
    with np.load(path) as arrays:
        return json.loads(str(arrays["outline"]))


def test_the_fixtures_end_on_every_stage_and_hold_every_class(unpacked):
    last_stages = set()
    classes = set()
    for name, case in INTERRUPTIONS.items():
        for stage in [case.stage, "pass"] if case.mid_pass else [case.stage]:
            last_stages.add(stage)
            classes.update(re.findall(r'"type": "(\w+)"', json.dumps(outline(unpacked / name / f"{stage}.npz"))))
    assert last_stages == {
        *("identity", "pass", "survey-gram", "survey-root", "survey-sketch", "survey-None", "krylov"),
        *("start", "em", "spare-start", "spare-em", "reduction", "sample", "warm-up", "picard"),
    }
    assert classes == {
        *("Several", "Sums", "Moments", "Gram", "Root", "Sketch", "Panel", "Scaling"),
        *("Search", "Factors", "Climb", "Expectations", "Whitener", "Descent", "Contrast"),
    }
