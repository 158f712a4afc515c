"""Fits on two worker processes, against the same fits on threads."""

import logging
import os
import signal
import sys
import time
from contextlib import contextmanager

import dask
import dask.array as da
import joblib
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from distributed import Client, LocalCluster
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.data.output import stream as streaming
from scalable_fa.engine import blocks, graphs, reader
from scalable_fa.engine import run as running
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.cache import scratch
from tests.models.core.test_anomalies import archive
from tests.operations.cluster.support import assert_same, planted, stored, until

pytestmark = pytest.mark.slow

MODELS = {
    **{f"pca-{name}": sfa.PCA(3, solver=name) for name in ("covariance", "tsqr", "krylov", "em")},
    **{f"ppca-{name}": sfa.PPCA(3, solver=name) for name in ("closed_form", "em")},
    **{f"fa-{name}": sfa.FactorAnalysis(3, solver=name, tol=1e-2) for name in ("profile", "em")},
    "mixture": sfa.MixtureOfFactorAnalyzers(2, 3, n_init=1, tol=1e-2),
    "mixture-isotropic": sfa.MixtureOfFactorAnalyzers(2, 3, noise="isotropic", n_init=1, tol=1e-2),
    "ica": sfa.ICA(3),
    "ica-fa": sfa.ICA(3, reduction="fa"),
}


@pytest.fixture(scope="module")
def cluster(own_environment):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="2GiB",
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def on_workers(cluster):
    """A block that runs on the cluster, and fails if no task did."""

    @contextmanager
    def block():
        cluster.wait_for_workers(2, 60)
        scheduler = cluster.cluster.scheduler
        before = scheduler.n_tasks
        with cluster.as_current(), dask.config.set(scheduler="dask.distributed"):
            yield
        assert scheduler.n_tasks > before

    return block


def labelled(values):
    coords = {"time": np.arange(len(values)), "lat": [10.0, 20.0], "lon": np.arange(5.0)}
    grid, stations = values[:, :10].reshape(-1, 2, 5), values[:, 10:].T
    variables = {"grid": (("time", "lat", "lon"), grid), "stations": (("site", "time"), stations)}
    return xr.Dataset(variables, coords)


def as_input(kind, values, folder):
    if kind == "zarr":
        return stored(folder / "data.zarr", values)
    if kind == "xarray":
        return labelled(values).chunk(time=400)
    return values if kind == "numpy" else da.from_array(values, (400, 5)) + 0


# Solvers see blocks, never the kind of input. So each solver takes two kinds, and each model all four.
KINDS = ["numpy", "zarr", "dask", "xarray"]
PAIRS = [(name, kind) for number, name in enumerate(MODELS) for kind in KINDS[number % 2 :: 2]]


@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_every_solver_gives_the_threads_answer_in_as_many_passes(on_workers, tmp_path, name, kind):
    data = as_input(kind, planted(), tmp_path)
    expected = clone(MODELS[name]).fit(data)
    with on_workers():
        found = clone(MODELS[name]).fit(data)
    assert_same(found, expected)
    assert (found.solver_, found.n_passes_) == (expected.solver_, expected.n_passes_)


@pytest.mark.parametrize(
    ("name", "sparse", "gaps"), [("pca-krylov", True, 0), ("ica", False, 0), ("ppca-em", False, 0.2)]
)
def test_workers_run_the_compiled_kernels(on_workers, cluster, tmp_path, name, sparse, gaps):
    pytest.importorskip("numba")
    values = planted(gaps=gaps)
    data = scipy.sparse.csr_array(values * (values > 7)) if sparse else stored(tmp_path / "data.zarr", values)
    expected = clone(MODELS[name]).fit(data)
    with on_workers(), dask.config.set({"scalable_fa.compiled": True}):
        assert_same(clone(MODELS[name]).fit(data), expected)
    assert any(cluster.run(lambda: "scalable_fa.algebra.kernels.compiled.compiler" in sys.modules).values())


@pytest.mark.parametrize("name", ["ppca-em", "fa-em", "mixture", "ica"])
def test_gaps_and_sample_weights(on_workers, tmp_path, name):
    data, weights = as_input("dask", planted(gaps=0.03), tmp_path), np.arange(1200) % 3
    expected = clone(MODELS[name]).fit(data, sample_weight=weights)
    with on_workers():
        lazy = da.from_array(weights, 500) if name == "fa-em" else weights
        assert_same(clone(MODELS[name]).fit(data, sample_weight=lazy), expected)


@pytest.mark.parametrize("solver", ["covariance", "krylov", "gram"])
def test_anomalies_and_their_significance(on_workers, solver):
    data = archive().chunk(time=40)
    model = sfa.PCA(3, solver=solver, climatology="month", detrend=True)

    def analysed():
        fitted = clone(model).fit(data)
        return fitted.transform(data).compute(), fitted.regress(data, data**2), sfa.bootstrap(fitted, data, 40)

    expected = analysed()
    with on_workers():
        for found, wanted in zip(analysed(), expected, strict=True):
            xr.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("kind", ["zarr", "dask", "xarray"])
def test_results_stay_lazy_and_workers_write_them(on_workers, cluster, tmp_path, kind):
    data = as_input(kind, planted(gaps=0.03), tmp_path)
    model = sfa.PPCA(3).fit(data)
    expected, score = np.asarray(model.transform(data)), model.score(data)
    with on_workers():
        before = cluster.cluster.scheduler.n_tasks
        scores = model.transform(data)
        assert dask.is_dask_collection(scores) and cluster.cluster.scheduler.n_tasks == before
        sfa.write(scores, tmp_path / "scores.zarr")
        assert model.score(data) == pytest.approx(score)
    written = sfa.open_data(tmp_path / "scores.zarr")
    np.testing.assert_allclose(written["scores"] if kind == "xarray" else written, expected, atol=1e-10)


def counted(values, chunks, log):
    """A Dask array that notes each read of a chunk in a file, from whichever process."""

    def read(block):
        with log.open("a") as stream:
            stream.write(".")
        return block

    array = da.from_array(values, chunks)
    return array.map_blocks(read, meta=array._meta)


@pytest.mark.parametrize("name", ["pca-covariance", "pca-krylov", "fa-em", "ica"])
def test_the_pass_counter_counts_real_reads(on_workers, tmp_path, name):
    data = counted(planted(), (300, 6), tmp_path / "reads")
    with on_workers():
        model = clone(MODELS[name]).fit(data)
    assert len((tmp_path / "reads").read_text()) == model.n_passes_ * data.npartitions


def test_chunks_that_fit_the_budget_are_read_once(on_workers, tmp_path):
    data = counted(planted(width=80), (300, -1), tmp_path / "reads")
    with on_workers(), dask.config.set({"scalable_fa.memory": BASELINE + 60 * MIB}):
        model = sfa.PCA(3, solver="krylov").fit(data)
    assert model.n_passes_ == 1 and len((tmp_path / "reads").read_text()) == data.npartitions
    assert_same(model, sfa.PCA(3).fit(planted(width=80)))


@pytest.mark.parametrize("model", [sfa.PCA(3, solver="gram"), sfa.ICA(3), sfa.FactorAnalysis(3, tol=1)], ids=repr)
def test_wide_data_is_read_once_by_columns(on_workers, tmp_path, model):
    values = planted(100, 1100)
    data = counted(values, (25, 550), tmp_path / "reads")
    with on_workers():
        found = clone(model).fit(data)
    assert found.n_passes_ == 1 and len((tmp_path / "reads").read_text()) == data.npartitions
    assert_same(found, clone(model).fit(values))


def test_sparse_rows_are_kept_on_the_workers(on_workers):
    values = np.maximum(planted(width=80) - 6, 0)
    with on_workers():
        found = sfa.PCA(3, solver="krylov").fit(scipy.sparse.csr_array(values))
    assert_same(found, sfa.PCA(3, solver="krylov").fit(values))


def test_columns_too_long_for_the_budget_are_regrouped(on_workers, tmp_path, monkeypatch):
    values, regrouped = planted(60_000, 32), []
    data = stored(tmp_path / "columns.zarr", values, (-1, 4))
    real = scratch.regrouped
    for module in (scratch, blocks):
        monkeypatch.setattr(module, "regrouped", lambda *args: regrouped.append(1) or real(*args))
    expected = sfa.PPCA(3, solver="em").fit(values)
    with on_workers(), dask.config.set({"scalable_fa.memory": BASELINE + 35 * MIB}):
        model = sfa.PPCA(3, solver="em").fit(data)
        sfa.write(model.transform(data), tmp_path / "scores.zarr")
    assert len(regrouped) == 2 and model.n_passes_ == 1
    assert_same(model, expected)
    np.testing.assert_allclose(sfa.open_data(tmp_path / "scores.zarr"), expected.transform(values), atol=1e-6)


def test_the_progress_bar_reaches_its_end(on_workers, tmp_path, capsys):
    data = stored(tmp_path / "data.zarr", planted())
    with on_workers(), dask.config.set({"scalable_fa.progress": True}):
        sfa.write(sfa.PCA(3).fit_transform(data), tmp_path / "scores.zarr")
    bars = capsys.readouterr().err.splitlines()
    assert "pass 1" in bars[0] and "writing" in bars[-1] and all("100%" in bar for bar in bars)


def test_an_error_on_a_worker_keeps_its_message_and_leaves_no_tasks(on_workers, cluster, tmp_path):
    values = planted()
    values[700, 4] = np.inf
    with on_workers(), pytest.raises(ValueError, match=r"700.*4") as kept:
        sfa.PCA(3).fit(stored(tmp_path / "data.zarr", values))
    until(lambda: not any("fold" in str(key) for key in list(cluster.cluster.scheduler.tasks)), 5)
    assert kept.traceback


def test_a_checkpoint_begun_on_threads_is_finished_on_workers(on_workers, tmp_path, caplog):
    data, model = stored(tmp_path / "data.zarr", planted(gaps=0.1)), sfa.FactorAnalysis(3, tol=1e-3, n_init=1)
    with pytest.warns(UserWarning, match="not converged"):
        clone(model).set_params(max_iter=3).fit(data, checkpoint=tmp_path / "checkpoint")
    expected = clone(model).fit(data)
    with on_workers(), caplog.at_level(logging.DEBUG, "scalable_fa"):
        caplog.clear()
        model.fit(data, checkpoint=tmp_path / "checkpoint")
    assert_same(model, expected)
    assert caplog.text.count("EM took") == expected.n_iter_ - 3


def test_a_relative_path_means_the_same_to_workers_in_another_folder(on_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored("data.zarr", planted())
    with on_workers():
        for data in ("data.zarr", zarr.open_array("data.zarr"), da.from_zarr("data.zarr")):
            assert_same(sfa.PCA(3).fit(data), sfa.PCA(3).fit(planted()))


def test_a_store_that_workers_cannot_see_is_not_read_as_zeros(on_workers, tmp_path):
    data = stored(tmp_path / "data.zarr", planted())
    scores = sfa.PCA(3).fit_transform(data)
    (tmp_path / "data.zarr").rename(tmp_path / "elsewhere.zarr")
    with on_workers(), pytest.raises(FileNotFoundError, match="every worker"):
        scores.compute()


def test_chunks_written_to_a_disk_of_the_workers_own_are_missed(on_workers, tmp_path, monkeypatch):
    real = streaming.store

    def elsewhere(arrays, targets, resources):
        twins = [zarr.empty_like(target, store=str(tmp_path / "other-disk")) for target in targets]
        return real(arrays, twins, resources)

    monkeypatch.setattr(streaming, "store", elsewhere)
    with on_workers(), pytest.raises(OSError, match="every worker"):
        sfa.write(da.ones((100, 3), chunks=50), tmp_path / "result.zarr")
    assert not (tmp_path / "result.zarr").exists()


def test_the_command_reaches_a_scheduler_by_address_and_leaves_it_running(cluster, tmp_path):
    data, before = stored(tmp_path / "data.zarr", planted()), cluster.cluster.scheduler.n_tasks
    flags = ["--model", "fa", "-k", "3", "-o", str(tmp_path / "model.zarr")]
    result = CliRunner().invoke(app, ["fit", data, *flags, "--cluster", cluster.scheduler.address])
    assert result.exit_code == 0, result.output
    assert cluster.cluster.scheduler.n_tasks > before + 1 and len(cluster.nthreads()) == 2
    assert_same(sfa.load(tmp_path / "model.zarr"), sfa.FactorAnalysis(3).fit(data))


def test_netcdf_is_written_here_in_batches_that_share_their_common_work(on_workers, tmp_path):
    def noted(sums, axis, keepdims):
        with (tmp_path / "means").open("a") as log:
            log.write("x" if sums.size > 1 else "")  # Dask also tries it on an empty array
        return sums.sum(axis, keepdims=keepdims) / 1200

    values = planted()
    model = sfa.PCA(3).fit(values)
    lazy = da.from_array(values, chunks=(100, -1))
    mean = da.reduction(lazy, np.sum, noted, axis=0, dtype=float, split_every=16, meta=np.empty(0))
    anomalies = lazy - mean
    with on_workers():
        rebuilt = model.reconstruct(lazy)
        result = xr.Dataset({name: (("t", "x"), item) for name, item in {"a": anomalies, "b": anomalies}.items()})
        with dask.config.set({"scalable_fa.memory": BASELINE + 200_000}):  # room for three chunks
            sfa.write(result.assign(rebuilt=(("t", "x"), rebuilt)), tmp_path / "out.nc")
    found = xr.load_dataset(tmp_path / "out.nc")
    np.testing.assert_allclose(found.a, values - values.mean(0), atol=1e-12)
    np.testing.assert_array_equal(found.b, found.a)
    np.testing.assert_allclose(found.rebuilt, model.reconstruct(values))
    assert (tmp_path / "means").read_text() == "x"


def stalling(marker):
    """`fold_task`, except that the first call anywhere gives its process's id and waits to be killed."""

    def fold_task(*arguments):
        try:
            with marker.open("x") as stream:
                stream.write(str(os.getpid()))
        except FileExistsError:
            return reader.fold_task(*arguments)
        time.sleep(60)
        raise AssertionError("this worker should have been killed")

    return fold_task


# This comes last, as a cluster whose workers were all killed at once may not get them all back.
@pytest.mark.parametrize(("name", "gaps", "everyone"), [("fa-em", 0.1, False), ("ica", 0, True)])
def test_workers_killed_in_the_middle_of_a_pass(on_workers, cluster, tmp_path, monkeypatch, name, gaps, everyone):
    """ICA's workers hold the projected rows, so these must be made again."""
    data, marker = stored(tmp_path / "data.zarr", planted(gaps=gaps)), tmp_path / "pid"
    with on_workers():
        calm = clone(MODELS[name]).fit(data)
    ours, passes, real = set(cluster.run(os.getpid).values()), [], running.gather

    def gather(client, futures, meanwhile):
        passes.append(1)
        if len(passes) == 2:  # the graph of this pass is made already, so the next one stalls
            monkeypatch.setattr(graphs, "fold_task", stalling(marker))
        if len(passes) == 3:
            until(lambda: marker.exists() and marker.read_text())
            for pid in ours if everyone else ours & {int(marker.read_text())}:
                os.kill(pid, signal.SIGKILL)
        return real(client, futures, meanwhile)

    monkeypatch.setattr(running, "gather", gather)
    with on_workers():
        found = clone(MODELS[name]).fit(data)
    assert int(marker.read_text()) not in cluster.run(os.getpid).values()
    assert_same(found, calm, tolerance=0)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_tables_in_and_out(name, on_workers, tmp_path):
    pytest.importorskip("pyarrow")
    values = planted(gaps=0.01)
    sfa.write(values, tmp_path / name)
    with on_workers():
        model = sfa.PPCA(3, tol=1e-3).fit(tmp_path / name)
        sfa.write(model.transform(tmp_path / name), tmp_path / f"scores-{name}")
    assert_same(model, sfa.PPCA(3, tol=1e-3).fit(values))
    np.testing.assert_allclose(sfa.open_data(tmp_path / f"scores-{name}"), model.transform(values))


def fitted_in_a_task(data):
    model = sfa.PPCA(3).fit(data)
    return model, np.asarray(model.transform(data))


@pytest.mark.parametrize("kind", ["array", "store"])
def test_fits_inside_tasks_that_hold_every_thread(kind, cluster, tmp_path):
    data = planted() if kind == "array" else stored(tmp_path / "data.zarr", planted())
    expected, scores = fitted_in_a_task(planted())
    for future in cluster.map(fitted_in_a_task, [data] * 3, pure=False):
        model, found = future.result(60)
        assert_same(model, expected)
        np.testing.assert_allclose(found, scores, atol=1e-8)


def test_a_grid_search_on_joblib_s_dask_backend(cluster):
    search = GridSearchCV(sfa.PPCA(), {"n_components": [1, 3, 9]}, cv=2, error_score="raise")
    with joblib.parallel_config(backend="dask", client=cluster):
        found = clone(search).fit(planted()).cv_results_["mean_test_score"]
    np.testing.assert_allclose(found, search.fit(planted()).cv_results_["mean_test_score"])


def test_dynamics_and_a_baseline_through_gaps(on_workers):
    data = archive(gaps=0.2).chunk(time=40)
    model = sfa.PPCA(3, dynamics=1, climatology="month", detrend=True, n_init=1)
    expected = clone(model).fit(data)
    with on_workers():
        model.fit(data)
        filled, deviation = dask.compute(*model.impute(data, return_std=True))
        ahead = model.forecast(data, 3)
    np.testing.assert_allclose(model.transition_, expected.transition_, atol=1e-5)
    for found, wanted in zip((filled, deviation), expected.impute(data, return_std=True), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    np.testing.assert_allclose(ahead, expected.forecast(data, 3), atol=1e-4)
