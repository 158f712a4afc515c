"""A checkpoint, a fit's later passes and an update all notice another input, and none minds a copy."""

import os
import shutil
import zipfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.engine.blocks import Blocks
from tests.unattended.helpers import planted, stored, update

ROWS = planted(200, 6)
EDITED = ROWS.copy()
EDITED[50, 2] += 0.01  # in the third of ten chunks or files, which is neither the first, the middle nor the last
PIECES = [slice(start, start + 20) for start in range(0, 200, 20)]


def dated(values, rows=slice(None)):
    return xr.Dataset({"v": (("time", "x"), values)}, {"time": pd.date_range("2000", periods=200), "x": range(6)}).isel(
        time=rows
    )


def netcdf_files(values):
    for number, rows in enumerate(PIECES):
        dated(values, rows).to_netcdf(f"data/{number}.nc")
    return "data/*.nc"


def zarr_group(values):
    dated(values).to_zarr("data/x.zarr", mode="w", consolidated=False, encoding={"v": {"chunks": (20, 6)}})
    return "data/x.zarr"


def zipped(values):
    """The members have one fixed date, so that the same values give a copy of the archive at any time."""
    folder = Path(zarr_group(values))
    with zipfile.ZipFile("data/x.zip", "w") as archive:
        for path in sorted(folder.rglob("*")):
            os.utime(path, (10**9, 10**9))
            archive.write(path, path.relative_to(folder))
    return "data/x.zip"


def npy_files(values):
    for number, rows in enumerate(PIECES):
        np.save(f"data/{number}.npy", values[rows])
    return "data/*.npy"


def hdf5_virtual(values):
    h5py = pytest.importorskip("h5py")
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    for number, rows in enumerate(PIECES):
        with h5py.File(f"data/{number}.h5", "w") as file:
            file["v"] = values[rows]
        layout[rows] = h5py.VirtualSource(f"{number}.h5", "v", (20, 6))
    if not Path("data/all.h5").exists():
        with h5py.File("data/all.h5", "w") as file:
            file.create_virtual_dataset("v", layout)
    return "data/all.h5/v"


def tables(values, suffix):
    pytest.importorskip("pyarrow")
    for number, rows in enumerate(PIECES if suffix == "parquet" else [slice(None)]):
        frame = pd.DataFrame(values[rows], columns=list("abcdef"))
        (frame.to_csv if suffix == "csv" else frame.to_parquet)(f"data/{number}.{suffix}", index=False)
    return f"data/*.{suffix}"


def delayed_loads(values):
    npy_files(values)
    loads = [dask.delayed(np.load, pure=True)(f"data/{number}.npy") for number in range(10)]
    return da.concatenate([da.from_delayed(load, (20, 6), float) for load in loads])


def by_xarray(values):
    with xr.open_mfdataset(netcdf_files(values)) as dataset:
        return dataset


INPUTS = {
    "netcdf": netcdf_files,
    "netcdf selected": lambda values: sfa.open_data(netcdf_files(values), sel={"time": "2000-01-05:"}),
    "zarr": zarr_group,
    "zarr selected": lambda values: sfa.open_data(zarr_group(values), sel={"x": slice(1, 4)}),
    "zip": zipped,
    "npy": npy_files,
    "hdf5": hdf5_virtual,
    "csv": lambda values: tables(values, "csv"),
    "parquet": lambda values: tables(values, "parquet"),
}
COMPUTED = {
    "open_mfdataset": by_xarray,
    "open_zarr": lambda values: xr.open_zarr(zarr_group(values), consolidated=False),
    "arithmetic": lambda values: sfa.open_data(netcdf_files(values)) * 2,
    "from_array": lambda values: da.from_array(values, (20, 6)),
    "from_delayed": delayed_loads,
}


@pytest.fixture(autouse=True)
def data_folder(in_empty_folder):
    Path("data").mkdir()


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr("scalable_fa.data.identity.CHECKSUMMED_TO", 0)
    return request.param


@pytest.mark.parametrize("kind", INPUTS | COMPUTED)
@pytest.mark.slow
def test_a_finished_checkpoint_takes_a_copy_and_refuses_one_other_value(kind, size, monkeypatch):
    opened = (INPUTS | COMPUTED)[kind]
    first = sfa.PCA(2).fit(opened(ROWS), checkpoint="saved")
    shutil.copytree(".", "elsewhere", copy_function=shutil.copyfile)
    monkeypatch.chdir("elsewhere")
    again = sfa.PCA(2).fit(opened(ROWS), checkpoint="saved")
    np.testing.assert_array_equal(again.components_, first.components_)
    assert again.n_passes_ <= (size == "large" or kind in COMPUTED or kind == "zip")
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(2).fit(opened(EDITED), checkpoint="saved")


@pytest.mark.parametrize("kind", INPUTS)
def test_untouched_files_need_no_pass(kind, size):
    data = INPUTS[kind](ROWS)
    assert [sfa.PCA(2).fit(data, checkpoint="saved").n_passes_ for _ in range(2)] == [1, 0]


def test_an_edit_that_keeps_size_and_time_is_refused():
    source = npy_files(ROWS)
    sfa.PCA(2).fit(source, checkpoint="saved")
    before = Path("data/2.npy").stat()
    np.save("data/2.npy", EDITED[PIECES[2]])
    os.utime("data/2.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(2).fit(source, checkpoint="saved")


@pytest.mark.parametrize(
    "model", [sfa.PCA(2), sfa.PCA(2, solver="tsqr"), sfa.PCA(2, solver="gram"), sfa.ICA(2)], ids=repr
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_copy_is_known_under_another_budget(model, dtype, size, monkeypatch, request):
    values = (ROWS + 1000).astype(dtype)
    first = clone(model).fit(npy_files(values), checkpoint="saved")
    request.getfixturevalue("small_blocks")
    assert_allclose(clone(model).fit(npy_files(values), checkpoint="saved").components_, first.components_, atol=1e-3)


def test_half_a_pass_over_other_large_files_is_not_gone_on_from(reads, monkeypatch, small_blocks):
    monkeypatch.setattr("scalable_fa.data.identity.CHECKSUMMED_TO", 0)
    reads.limit = 8
    with dask.config.set(scheduler="synchronous", num_workers=1):
        with pytest.raises(KeyboardInterrupt):
            sfa.PCA(2).fit(zarr_group(ROWS), checkpoint="saved")
        assert Path("saved/pass.npz").exists()
        reads.limit = None
        assert_allclose(sfa.PCA(2).fit(zarr_group(EDITED), checkpoint="saved").mean_, EDITED.mean(axis=0), 1e-12)
    assert sfa.PCA(2).fit("data/x.zarr", checkpoint="saved").n_passes_ == 0


def test_another_computation_on_the_same_files_is_refused():
    data = sfa.open_data(netcdf_files(np.where(EDITED == ROWS, ROWS, 100)))
    sfa.PCA(2).fit(data.clip(max=50), checkpoint="saved")
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(2).fit(data.clip(max=60), checkpoint="saved")


def test_files_outside_the_selection_may_change():
    chosen = {"time": "2000-04:"}
    sfa.PCA(2).fit(sfa.open_data(netcdf_files(ROWS), sel=chosen), checkpoint="saved")
    dated(EDITED, PIECES[2]).to_netcdf("data/2.nc")
    assert sfa.PCA(2).fit(sfa.open_data("data/*.nc", sel=chosen), checkpoint="saved").n_passes_ == 0


@pytest.mark.parametrize("attrs", [{"missing_value": EDITED[50, 2]}, {"valid_max": 1e3}, {"scale_factor": 2.0}])
@pytest.mark.slow
def test_other_decoding_attributes_are_refused_and_other_attributes_are_not(attrs, size):
    array = stored("in.zarr", EDITED, (20, 6))
    sfa.PCA(2, missing="drop_rows").fit("in.zarr", checkpoint="saved")
    update("in.zarr", "--holdback", 20)
    array.attrs["history"] = "checked"
    assert sfa.PCA(2, missing="drop_rows").fit("in.zarr", checkpoint="saved").n_passes_ == 0
    update("in.zarr", "--holdback", 10)
    array.attrs.update(attrs)
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(2, missing="drop_rows").fit("in.zarr", checkpoint="saved")
    assert "decoded in another way" in update("in.zarr", code=2)


def test_a_csv_file_is_known_as_it_was_when_it_was_parsed():
    opened = sfa.open_data(tables(ROWS, "csv"))
    source = tables(EDITED, "csv")
    assert_allclose(sfa.PCA(2).fit(opened, checkpoint="saved").mean_, ROWS.mean(axis=0), 1e-12)
    with pytest.raises(ValueError, match="differs in data"):
        sfa.PCA(2).fit(source, checkpoint="saved")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_start_is_part_of_a_fits_identity():
    gappy = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.1, np.nan, ROWS)
    one, other = sfa.PPCA(1).fit(ROWS), sfa.PPCA(1).fit(ROWS[:50])
    sfa.PPCA(2, max_iter=2).fit(gappy, start_from=one, checkpoint="saved")
    one.save("start.zarr")
    sfa.PPCA(2, max_iter=3).fit(gappy, start_from=sfa.load("start.zarr"), checkpoint="saved")
    for start in (other, None):
        with pytest.raises(ValueError, match="differs in start_from"):
            sfa.PPCA(2).fit(gappy, start_from=start, checkpoint="saved")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_selection_that_was_cut_short_goes_on_with_more_iterations():
    gappy = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.1, np.nan, ROWS)
    for most in (2, 200):
        model = sfa.PPCA(max_iter=most, n_init=1, tol=1e-4)
        found = sfa.select(model, gappy, "impute", n_components=[1, 2], folds=2, checkpoint="saved")
    assert found.best.converged_


@pytest.fixture
def during_the_first_pass(monkeypatch):
    """Gives a function that takes something to do, once, just as the first pass ends."""
    waiting, reduce = [], Blocks._check_unchanged

    def checked(blocks):
        if waiting:
            waiting.pop()()
        reduce(blocks)

    monkeypatch.setattr(Blocks, "_check_unchanged", checked)
    return waiting.append


@pytest.mark.parametrize("kind", sorted({*INPUTS, "open_zarr", "arithmetic"} - {"csv"}))
def test_an_input_that_is_written_during_a_fit_stops_it(kind, during_the_first_pass):
    opened = (INPUTS | COMPUTED)[kind]
    data = opened(ROWS)
    during_the_first_pass(lambda: opened(EDITED))
    with pytest.raises(sfa.TryLaterError, match="changed while it was being read"):
        sfa.PCA(2).fit(data, checkpoint="saved")
    assert {path.name for path in Path("saved").glob("*.npz")} == {"identity.npz"}


def test_rows_may_be_appended_during_a_fit_but_not_edited(during_the_first_pass):
    array = stored("in.zarr", ROWS[:150], (20, 6))
    during_the_first_pass(lambda: array.append(ROWS[150:170]))
    assert_allclose(sfa.PCA(2).fit("in.zarr").mean_, ROWS[:150].mean(axis=0))
    during_the_first_pass(lambda: zarr.open_array("in.zarr").__setitem__(165, 0))
    with pytest.raises(sfa.TryLaterError, match=r"in.zarr/c/8/0"):
        sfa.PCA(2).fit("in.zarr")
