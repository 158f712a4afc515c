"""Fits of many sweeps read their source once, or as seldom as memory and scratch allow."""

import math
import resource
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.engine import budget
from scalable_fa.engine.budget import allotment
from scalable_fa.engine.budget.resources import Room
from scalable_fa.solvers.mixture import MixtureProblem
from tests.engine.budget.test_budget import scratch_files
from tests.planted import clustered, counted, hide, linear

SEA = linear(600, 80, 6) + 288
SEA[:, 10:30] = np.nan
FITS = {
    "krylov": (sfa.PCA(3, solver="krylov"), SEA),
    "power": (sfa.PCA(3, solver="em"), SEA),
    "fa": (sfa.FactorAnalysis(3, solver="em"), SEA),
    "gaps": (sfa.PPCA(3), hide(SEA, 0.1)),
    "mixture": (sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1), clustered(600, 8, 2, 1, spread=3)[0]),
}


@pytest.fixture(autouse=True)
def in_small_pieces(small_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(MixtureProblem, "sample_size", lambda *_: 200)
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        yield


def with_room(monkeypatch, memory, disk):
    """Give the copy so many bytes, and leave the rest of the plan alone."""
    monkeypatch.setattr(allotment, "Room", lambda _, __, disk_first: Room(memory, disk, disk_first))


@pytest.mark.parametrize("name", FITS)
@pytest.mark.slow
def test_the_place_of_the_copy_changes_the_reads_and_no_bit_of_the_answer(name, tmp_path, monkeypatch):
    model, values = FITS[name]
    results = []
    size = values[:, ~np.isnan(values).all(0)].nbytes
    for memory, disk in [(math.inf, 0), (0, math.inf), (size / 2, math.inf), (size / 3, size / 3), (0, 0)]:
        with_room(monkeypatch, memory, disk)
        array, reads = counted(values, (50, values.shape[1]))
        results.append(clone(model).fit(array))
        assert results[-1].n_passes_ == math.ceil(reads())
        assert_array_equal(results[-1].components_, results[0].components_)
    passes = [result.n_passes_ for result in results]
    assert passes[:3] == [1, 1, 1] and 1 < passes[3] < passes[4]
    assert sys.platform != "linux" or not scratch_files(tmp_path / "scratch")


@pytest.mark.parametrize("name", FITS)
def test_a_checkpointed_dask_array_is_computed_once(name, tmp_path):
    model, values = FITS[name]
    array, reads = counted(values, (50, values.shape[1]))
    assert clone(model).fit(da.from_zarr(array) + 1, checkpoint=tmp_path / "saved").n_passes_ == 1
    assert reads() == 1 + 3 / 12  # three chunks go into the fingerprint


@pytest.mark.parametrize("chunks", [(10, 1100), (100, 200)])
@pytest.mark.parametrize(
    ("model", "gaps"), [(sfa.FactorAnalysis(3), 0), (sfa.ICA(3), 0), (sfa.PPCA(2, n_init=1), 0.05)]
)
def test_sweeps_by_rows_go_on_from_what_was_read_by_columns(model, gaps, chunks):
    values = linear(100, 1100, gaps=gaps)
    array, reads = counted(values, chunks)
    assert sfa.plan(model, array).passes == clone(model).fit(array).n_passes_ == reads() == 1


def test_complete_tall_data_is_not_copied(monkeypatch):
    monkeypatch.setattr("scalable_fa.engine.cache.copy.Copy.keep", lambda *_: pytest.fail("A block was kept."))
    array, _ = counted(SEA, (50, 80))
    assert sfa.plan(sfa.PPCA(3), array).scratch_bytes == 0
    assert sfa.PPCA(3).fit(array).n_passes_ == 1


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_disk_that_fills_means_reading_again(monkeypatch, caplog):
    with_room(monkeypatch, 0, math.inf)
    array, reads = counted(SEA, (50, 80))
    model = FITS["krylov"][0]
    expected = clone(model).fit(array)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SEA.nbytes // 3, limits[1]))
    try:
        found = clone(model).fit(array)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 1 < found.n_passes_ == math.ceil(reads() - 1) <= found.n_iter_
    assert_array_equal(found.components_, expected.components_)
    assert "will be read again" in caplog.text


def planned(scratch, chunks=(128, 64_800), solver="auto"):
    never = zarr.create_array({}, shape=(4096, 64_800), chunks=chunks, dtype="f4")
    with dask.config.set({"scalable_fa.memory": "1GiB", "scalable_fa.scratch": scratch, "num_workers": 2}):
        return sfa.plan(sfa.PCA(20, solver=solver), never)


def test_the_plan_counts_passes_and_scratch():
    roomy, partial, none = map(planned, ("10GiB", "600MiB", 0))
    assert roomy.passes == 1 and 600 * budget.MIB < roomy.scratch_bytes < 1.1e9
    assert partial.scratch_bytes == 600 * budget.MIB and none.scratch_bytes == 0
    assert 1 < partial.passes < none.passes <= 6


def test_the_scratch_limit_is_checked_and_binds_regrouping():
    with pytest.raises(ValueError, match="scratch limit 'plenty' is not a size"):
        planned("plenty")
    with pytest.raises(MemoryError, match=r"Regrouping .* of scratch, and the limit is 0 B.*--scratch"):
        planned(0, (4096, 500), "krylov")
