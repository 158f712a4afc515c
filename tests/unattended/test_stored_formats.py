"""What earlier versions left on disk must still be gone on from."""

import ast
import dataclasses
import inspect
import json
import re
import shutil
import tarfile
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.base import clone

import scalable_fa as sfa
from tests.fixtures.unattended import make_0_2_0 as release
from tests.fixtures.unattended import make_0_3_0
from tests.fixtures.unattended.make import ARCHIVE, CHUNKS, INTERRUPTIONS, chunked
from tests.operations.update.folders import SENSORS, day, night, put
from tests.unattended.helpers import assert_same_fit, update

VERSIONS = sorted((Path(__file__).resolve().parents[1] / "fixtures" / "unattended").glob("v*"))


@pytest.fixture(autouse=True)
def fills_as_data(request):
    """One stored fit has a fill among its data, which its release only warned of."""
    with dask.config.set({"scalable_fa.trust": ["fill_values"]} if "fill-values" in request.node.name else {}):
        yield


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


def unpack(path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack(ARCHIVE, tmp_path_factory)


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
@pytest.mark.slow
def test_an_interrupted_fit_resumes_to_the_calm_answer_with_fewer_reads(name, fit, monkeypatch):
    begun = stages("stored")
    resumed, reads = fit("stored")
    monkeypatch.setattr("scalable_fa.solvers.plan.choice._sweep_cost", lambda _: 0)  # by sweeps, as it was begun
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


# Release 0.2.0


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return unpack(release.CHECKPOINTS, tmp_path_factory)


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return unpack(release.STATES, tmp_path_factory)


def copy_here(folder, form):
    """Copy a fixture with its input, whose files get another path and other times than they had."""
    for library in getattr(form, "needs", ()):
        pytest.importorskip(library)
    shutil.copytree(folder, ".", dirs_exist_ok=True, copy_function=shutil.copyfile)


def saved_stages(folder):
    """The names of the stages under a folder, without the number of iterations that some end in."""
    return {re.sub(r"-\d+$", "", path.stem) for path in Path(folder).rglob("*.npz")}


def assert_same_model(model, expected):
    for ours, theirs in zip(getattr(model, "fields_", [model]), getattr(expected, "fields_", [expected]), strict=True):
        assert ours.n_samples_ == pytest.approx(theirs.n_samples_)
        for name in ("mean_", "components_", "noise_variance_", "explained_variance_", "singular_values_"):
            if hasattr(theirs, name):
                np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-4, 1e-4, err_msg=name)


@pytest.mark.filterwarnings("ignore::UserWarning", "error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", release.INTERRUPTIONS)
@pytest.mark.slow
def test_a_checkpoint_of_0_2_0_resumes_to_the_calm_answer_with_fewer_reads(name, checkpoints, reads):
    case = release.INTERRUPTIONS[name]
    copy_here(checkpoints / name, case.form)
    begun = saved_stages("checkpoint")
    resumed = case.fit("checkpoint")
    resumed_reads = reads.count
    reads.count = 0
    calm = case.fit("calm")
    # 0.2.0 kept no evidence of these files, so their one saved pass is made again to see that they are the same.
    assert resumed_reads == reads.count if case.form in (release.NETCDF, release.HDF5) else resumed_reads < reads.count
    assert_same_model(resumed, calm)
    assert begun - {"pass"} <= saved_stages("calm"), "a stage is no longer saved under its stored name"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name", [name for name, case in release.INTERRUPTIONS.items() if isinstance(case.form, release.Files)]
)
def test_a_checkpoint_of_0_2_0_is_refused_once_its_files_hold_another_row(name, checkpoints):
    case = release.INTERRUPTIONS[name]
    copy_here(checkpoints / name, case.form)
    values = np.load("values.npy")
    values[len(values) // 4] += 1  # which is in neither the first chunk, the middle one nor the last
    case.form.write(values)
    with pytest.raises(ValueError, match="checkpoint"):
        case.fit("checkpoint")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", release.UPDATED)
def test_a_state_of_0_2_0_is_updated_to_the_fit_of_all_rows(name, states):
    case = release.UPDATED[name]
    copy_here(states / name, case.files)
    record = case.update("state").published
    assert (record["update"], record["first_row"], record["rows"]) == (3, 64, 96)
    assert record["approximate"] == ("keep_rank" in case.settings)
    half_life = case.settings.get("half_life")
    weights = half_life and 0.5 ** (np.arange(96)[::-1] / half_life)
    expected = clone(case.model).fit(**case.files(None), sample_weight=weights)
    model = sfa.load("state/latest.zarr").align_to(expected)
    tolerance = 1e-2 if record["approximate"] else 1e-5
    assert model.n_samples_ == pytest.approx(expected.n_samples_)
    np.testing.assert_allclose(model.mean_, expected.mean_, atol=1e-6)
    np.testing.assert_allclose(model.components_, expected.components_, atol=tolerance)
    np.testing.assert_allclose(model.noise_variance_, expected.noise_variance_, rtol=tolerance)


def test_the_scores_of_0_2_0_are_gone_on_from_and_open_with_the_new_ones(states):
    case = release.UPDATED["scores"]
    copy_here(states / "scores", case.files)
    rows = xr.open_zarr(case.files.path, consolidated=False)
    expected = sfa.load("state/latest.zarr").transform(rows.isel(time=slice(64, None)))
    assert case.update("state").scored["first_row"] == 64
    written = [xr.open_zarr(path, consolidated=False) for path in sorted(Path("state/scores").glob("*.zarr"))]
    together = xr.concat(written, "time", data_vars="all")
    np.testing.assert_array_equal(together.time, rows.time[32:])
    np.testing.assert_allclose(together.scores[32:], expected, atol=1e-6)
    assert together[list(written[0])].notnull().all().to_array().all()


@pytest.mark.parametrize("name", make_0_3_0.UPDATES)
def test_a_state_with_a_ledger_is_gone_on_from(name, tmp_path_factory):
    shutil.copytree(unpack(make_0_3_0.STATES, tmp_path_factory) / name, ".", dirs_exist_ok=True)
    options = make_0_3_0.UPDATES[name]
    rows = pd.concat([day(0, rows=200), day(1, "B")[10:], put("log.csv", day(2), append=True)])
    outcome = night(score=True, **options)
    assert (outcome.scored["first_row"], outcome.published["rows_excluded"]) == (248, 10)
    days = ((rows.time.max() - rows.time) / pd.Timedelta("1D")).to_numpy()
    weights = 0.5 ** (days / 30) if "half_life" in options else 1.0 * (days < (2.5 if "window" in options else 9))
    np.testing.assert_allclose(sfa.load("state/latest.zarr").mean_, np.average(rows[SENSORS], 0, weights))


# The fixtures of all releases, against the code


def stored_values(outlined):
    """The class and the field names of each dataclass within an outline."""
    if isinstance(outlined, list):
        for item in outlined:
            yield from stored_values(item)
    elif isinstance(outlined, dict) and "type" in outlined:
        yield outlined["type"], frozenset(outlined["fields"])
        yield from stored_values(list(outlined["fields"].values()))


@pytest.fixture(scope="module")
def stored_classes(unpacked, checkpoints, second_attempts, answers):
    paths = [path for folder in (unpacked, checkpoints, second_attempts, answers) for path in folder.rglob("*.npz")]
    return {found for path in paths for found in stored_values(outline(path)["value"])}


@pytest.fixture(scope="module")
def registry():
    """The classes of the package that a checkpoint may hold, by name."""
    classes = release.module_with("Storable").Storable.registry
    return {name: kind for name, kind in classes.items() if kind.__module__.startswith("scalable_fa.")}


def test_the_fixtures_hold_exactly_the_storable_classes(stored_classes, registry):
    """A new class needs a fixture. A stored one must keep its name."""
    only_by_inheritance = {"Truncated"}  # a `Root` that only an update makes, and an update takes no checkpoint
    assert {name for name, _ in stored_classes} == set(registry) - only_by_inheritance


def test_every_stored_class_can_be_built_from_its_stored_fields(stored_classes, registry):
    """A stored field must keep its name, and a new one needs a default."""
    for name, fields in stored_classes:
        assert dataclasses.is_dataclass(registry[name])
        inspect.signature(registry[name]).bind(**dict.fromkeys(fields))


@pytest.fixture(scope="module")
def second_attempts(tmp_path_factory):
    return unpack(make_0_3_0.CHECKPOINTS, tmp_path_factory)


@pytest.mark.parametrize("scope", make_0_3_0.FITS)
def test_a_second_attempt_of_0_3_0_resumes_to_the_calm_answer(scope, second_attempts):
    copy_here(second_attempts / scope, None)
    begun = saved_stages("checkpoint")
    resumed, calm = (make_0_3_0.FITS[scope](np.load("values.npy"), folder) for folder in ("checkpoint", "calm"))
    assert any(stage.startswith(scope) for stage in begun)
    assert begun - {"pass"} <= saved_stages("calm")
    assert resumed.n_passes_ < calm.n_passes_
    assert_same_model(resumed, calm)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return unpack(make_0_3_0.ANSWERS, tmp_path_factory)


def test_stored_tables_of_answers_resume_to_the_calm_answer(answers):
    copy_here(answers / "polychoric", None)
    resumed, calm = (make_0_3_0.fit_answers(np.load("values.npy"), folder) for folder in ("checkpoint", "calm"))
    assert resumed.n_passes_ < calm.n_passes_
    np.testing.assert_allclose(resumed.polychoric_, calm.polychoric_)


def spelt_out(node):
    """The strings that an argument can be, as far as they are written in the call."""
    if isinstance(node, ast.IfExp):
        return spelt_out(node.body) | spelt_out(node.orelse)
    if isinstance(node, ast.JoinedStr):
        return {text.strip("-") for part in node.values for text in spelt_out(part)}
    return {node.value} if isinstance(node, ast.Constant) and isinstance(node.value, str) else set()


def test_every_stage_and_scope_that_the_source_names_has_a_fixture(unpacked, checkpoints, second_attempts):
    """That stored stages keep their names is checked as each fixture resumes."""
    named = set()
    for module in release.modules():
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("once", "iterate", "scoped"):
                named |= spelt_out(node.args[0])
    stored = saved_stages(unpacked) | saved_stages(checkpoints) | saved_stages(second_attempts)
    absent = {name for name in named if not any(f"-{name}-" in f"-{stage}-" for stage in stored)}
    never_saved = {"pairs", "saturated"}  # no caller of the saturated model takes a checkpoint
    assert "em" in named
    assert absent <= never_saved
