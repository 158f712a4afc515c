import json
import resource
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import scalable_fa as sfa
from scalable_fa.engine import blocks, budget
from tests.planted import counted, hide, linear, stored

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MIB = 2**20


def allowing(megabytes, **settings):
    return dask.config.set({"scalable_fa.memory": budget.BASELINE + int(megabytes * MIB), **settings})


def scratch_files(folder):
    links = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder))] + list(folder.glob("*"))


@linux
@pytest.mark.parametrize("chunks", [(40_000, 2), (25_000, 3)])
def test_column_chunks_are_regrouped_once_through_scratch(chunks, tmp_path):
    X = linear(40_000, 40)
    array, reads = counted(X, chunks)
    expected = sfa.FactorAnalysis(3, solver="em").fit(X)
    with allowing(8, **{"temporary-directory": str(tmp_path)}):
        plan = sfa.plan(sfa.FactorAnalysis(3, solver="em"), array)
        assert (plan.passes, plan.scratch_bytes, reads()) == (1, X.nbytes, 0)
        model = sfa.FactorAnalysis(3, solver="em").fit(array)
        scores = model.transform(array)
        assert reads() == model.n_passes_ == 1
        assert_allclose(scores, expected.transform(X), atol=1e-6)
    assert reads() == 2
    assert not scratch_files(tmp_path)


def test_fields_with_clashing_chunks_are_regrouped():
    X = linear(30_000, 40)
    ds = xr.Dataset(
        {
            "a": (
                ("y", "time", "x"),
                da.from_array(X[:, :20].reshape(-1, 4, 5).transpose(1, 0, 2), (1, 7001, 2)),
            ),
            "b": (("time", "z"), da.from_array(X[:, 20:], (6007, 4))),
        }
    )
    with allowing(8):
        assert sfa.plan(sfa.PCA(3), ds).scratch_bytes
        assert_allclose(ds.fa.pca(3).transform(ds), sfa.PCA(3).fit_transform(X), atol=1e-9)


@linux
def test_icas_reduced_data_goes_to_scratch_and_a_full_disk_is_named(tmp_path):
    X = linear(700_000, 8, 6, noise=0.05)
    array, expected = counted(X, (10_000, 8))[0], sfa.ICA(6).fit(X)
    with allowing(44, **{"temporary-directory": str(tmp_path)}):
        assert sfa.plan(sfa.ICA(6), array).scratch_bytes == 700_000 * 6 * 8
        assert_allclose(sfa.ICA(6).fit(array).mixing_, expected.mixing_, atol=1e-6)
        assert not scratch_files(tmp_path)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, limits[1]))
        try:
            with pytest.raises(OSError, match=r"Cannot write scratch data in .*temporary-directory"):
                sfa.ICA(6).fit(array)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not scratch_files(tmp_path)


def test_refusals_come_before_any_read():
    never = da.empty((10**9, 50_000), chunks=(10**5, 50_000), dtype="f4")
    with dask.config.set({"scalable_fa.memory": "1GiB"}):
        with pytest.raises(MemoryError, match=r"budget is 1\.00 GiB.*one stored chunk is 18\.63 GiB.*smaller chunks"):
            sfa.PCA(3).fit(never)
        wide = zarr.create_array({}, shape=(10**5, 50_000), chunks=(50, 50_000), dtype="f4")
        assert [sfa.plan(kind(3), wide).solver for kind in (sfa.PCA, sfa.PPCA, sfa.FactorAnalysis)] == [
            "krylov",
            "krylov",
            "em",
        ]
        for model in (sfa.PCA(3, solver="covariance"), sfa.FactorAnalysis(3, solver="profile")):
            with pytest.raises(MemoryError, match="no D x D matrix"):
                model.fit(wide)
        with pytest.raises(ValueError, match="Ask for an integer"):
            sfa.PCA(0.9).fit(wide)
        with pytest.raises(MemoryError):
            sfa.summarize(wide)
        with pytest.raises(MemoryError, match="A covariance of"):
            sfa.PPCA(1).fit(linear(5, 20_000)).get_covariance()
    with dask.config.set({"scalable_fa.memory": "lots"}), pytest.raises(ValueError, match="not a size"):
        sfa.PCA(2).fit(linear())


def test_the_default_budget_follows_a_slurm_job(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    assert sfa.plan(sfa.PCA(2), linear()).budget_bytes == 1200 * MIB


def test_tasks_have_blas_threads_and_the_limit_is_lifted(small_blocks):
    seen = set()

    def watch(block):
        seen.update(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return block

    with threadpool_limits(2):
        sfa.PCA(2).fit(da.from_array(linear(200, 600), (100, 600)).map_blocks(watch, meta=np.empty((0, 0))))
        assert seen == {1}
        watch(None)
    assert seen == {1, 2}


def test_a_rerun_gives_the_same_bits_and_can_show_progress(small_blocks, capsys):
    data = da.from_array(linear(gaps=0.1), (37, 12))
    first = sfa.PPCA(3).fit(data)
    assert not capsys.readouterr().err
    with dask.config.set({"scalable_fa.progress": True}):
        assert (sfa.PPCA(3).fit(data).components_ == first.components_).all()
    assert "pass 1: moments" in capsys.readouterr().err


def test_the_log_shows_every_pass_and_quick_sweeps_once_a_second(monkeypatch, caplog):
    clock = iter(np.arange(1, 11) * 0.375)
    monkeypatch.setattr(blocks, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    tally = blocks.Tally(last_logged=0)
    with caplog.at_level("INFO", "scalable_fa"):
        for reads in [1, 1] + 8 * [0]:
            tally.record(tally.title("EM", reads), reads, 0)
    assert [line.split(":")[0] for line in caplog.messages] == ["pass 1", "pass 2", "sweep 5", "sweep 8"]


MEASURE = """
import json, re, sys, dask, scalable_fa as sfa
from scalable_fa.models.registry import BY_FLAG
with dask.config.set({"scalable_fa.memory": sys.argv[3]}):
    model = BY_FLAG[sys.argv[1]].load_class()(n_components=6)
    planned = sfa.plan(model, sys.argv[2]).peak_bytes
    model.fit(sys.argv[2])
    peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    fitted = peak()
    sfa.write(model.reconstruct(sys.argv[2]), sys.argv[2] + ".out")
print(json.dumps([planned, fitted, peak()]))
"""


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape", "chunks", "gaps"),
    [
        ("ica", (400_000, 128), (16_384, 128), 0),
        ("pca", (400_000, 128), (400_000, 4), 0),
        ("fa", (2500, 16_000), (50, 16_000), 0),
        ("pca", (2000, 12_000), (50, 12_000), 0),
        ("ppca", (40_000, 128), (8192, 128), 0.2),
        ("ppca", (400, 20_000), (50, 20_000), 0.2),
    ],
)
def test_measured_peaks_stay_under_the_plan_and_the_budget(model, shape, chunks, gaps, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.laplace(size=(shape[0], 6)).astype("f4") @ rng.standard_normal((6, shape[1]), "f4")
    X += rng.standard_normal(shape, "f4")
    stored(tmp_path / "x.zarr", hide(X, gaps) if gaps else X, chunks)
    command = [
        sys.executable,
        "-c",
        MEASURE,
        model,
        str(tmp_path / "x.zarr"),
        str(limit := budget.BASELINE + 160 * MIB),
    ]
    planned, fitted, written = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert fitted <= planned <= limit
    assert written <= limit
