"""Inputs with the spectra, masks and gaps of real data. A maker writes a store, and returns its reference answers."""

from pathlib import Path

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg
import xarray as xr
import zarr

from benchmarks.workloads import SPARSE_FILE

GRID = (180, 360)
DAYS_A_CHUNK = 128
CHOSEN_GENES = 2000  # those of the greatest variance over mean, to which a fit may be masked
DEPTH = 0.066  # counts in a cell, for each gene
JUDGED_EVERY = 16  # days, on which filled values are compared with the truth


def red_maps(count: int, seed: int) -> np.ndarray:
    """Independent maps of unit variance, whose power falls slowly with the wavenumber."""
    generator = np.random.default_rng(seed)
    north = 1.37 * GRID[0] * scipy.fft.fftfreq(GRID[0])
    east = GRID[1] * scipy.fft.rfftfreq(GRID[1])
    gain = ((north[:, None] ** 2 + east**2 + 9) ** -0.6).astype("f4")
    gain *= np.sqrt(GRID[0] * GRID[1] / (2 * (gain**2).sum()))
    maps = np.empty((count, *GRID), "f4")
    for start in range(0, count, DAYS_A_CHUNK):
        some = maps[start : start + DAYS_A_CHUNK]
        some[:] = scipy.fft.irfft2(gain * scipy.fft.rfft2(generator.standard_normal(some.shape, "f4")), GRID)
    return maps


def sea(days: int) -> xr.Dataset:
    """Daily sea temperatures, with 30% land."""
    relief = scipy.ndimage.gaussian_filter(red_maps(1, seed=5)[0], 6, mode="wrap")
    values = red_maps(days, seed=0)
    values += 288
    values[:, relief > np.quantile(relief, 0.7)] = np.nan
    coords = {"time": xr.date_range("2000", periods=days), "lat": np.arange(-89.5, 90), "lon": np.arange(0.5, 360)}
    return xr.Dataset({"sst": (tuple(coords), values, {"units": "K"})}, coords)


def _store(data: xr.Dataset, path: Path) -> None:
    data.to_zarr(path, encoding={"sst": {"chunks": (DAYS_A_CHUNK, *GRID)}}, consolidated=False)


def clouds(path: Path, count: int) -> dict:
    """The sea's first 1,024 days, 60% of them under patches of cloud."""
    data = sea(1024)
    values = data.sst.values
    truth = values[::JUDGED_EVERY].copy()
    noise = np.random.default_rng(2).standard_normal(values.shape, "f4")
    haze = scipy.ndimage.gaussian_filter(noise, (0, 3, 6), mode="wrap")
    values[haze > np.quantile(haze[::JUDGED_EVERY], 0.4)] = np.nan
    _store(data, path)
    return {"hidden": np.where(np.isnan(values[::JUDGED_EVERY]), truth, np.nan)}


def ocean(path: Path, count: int) -> dict:
    """The sea over 4,096 days."""
    data = sea(4096)
    _store(data, path)
    return _of_sea(data, count)


def archive(path: Path, count: int) -> dict:
    """The same days as a reanalysis ships them: eight compressed NetCDF-4 files of short integers, a chunk a day."""
    data = sea(4096)
    encoding = {
        "dtype": "i2",
        "scale_factor": np.float32(0.001),
        "add_offset": np.float32(288),
        "_FillValue": -32768,
        "zlib": True,
        "complevel": 1,
        "shuffle": True,
        "chunksizes": (1, *GRID),
    }
    path.mkdir()
    for first in range(0, 4096, 512):
        days = slice(first, first + 512)
        file = path / f"{first:04}.nc"
        data.isel(time=days).to_netcdf(file, encoding={"sst": encoding})
        data.sst[days] = xr.load_dataarray(file)
    return _of_sea(data, count)


def sea_table(maps: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Maps as a table of the sea's cells, each times the root of the cosine of its latitude."""
    weights = np.repeat(np.sqrt(np.cos(np.deg2rad(latitude))), maps.shape[2])
    is_sea = ~np.isnan(maps[0].ravel())
    table = maps.reshape(len(maps), -1).compress(is_sea, axis=1)
    table *= weights[is_sea].astype(table.dtype)
    return table


def _of_sea(data: xr.Dataset, count: int) -> dict:
    return _reference(sea_table(data.sst.values.astype(float), data.lat.values), count)


def genotypes(path: Path, count: int, people: int = 2500, variants: int = 200_000) -> dict:
    """Allele counts of people from eight populations that have drifted apart and mixed, stored variants first."""
    generator = np.random.default_rng(0)
    ancestry = generator.dirichlet([0.08] * 8, people).astype("f4")
    concentration = 10 * np.arange(1, 9) ** 1.7 - 1
    calls = np.empty((variants, people), "i1")
    for some in np.split(calls, variants // 5000):
        ancestral = generator.uniform(0.05, 0.5, (len(some), 1))
        frequencies = generator.beta(ancestral * concentration, (1 - ancestral) * concentration)
        chance = frequencies.astype("f4") @ ancestry.T
        some[:] = generator.random(some.shape, "f4") < chance
        some += generator.random(some.shape, "f4") < chance
    data = xr.Dataset({"dosage": (("variants", "samples"), calls)})
    data.to_zarr(path, encoding={"dosage": {"chunks": (10_000, people // 2)}}, consolidated=False)
    return _reference(calls.T, count)


def _drawn_counts(cells: int, genes: int) -> scipy.sparse.csr_array:
    """Single-cell counts, 5% filled: 25 types of cell over 80 programmes of genes."""
    generator = np.random.default_rng(0)
    abundance = generator.normal(0, 1.5, genes).astype("f4")
    types = generator.standard_normal((25, 80))
    programmes = generator.standard_normal((80, genes)) * (generator.random((80, genes)) < 0.1)
    programmes = (1.1 * programmes / np.arange(1, 81)[:, None] ** 0.4).astype("f4")
    depth = DEPTH * genes
    blocks = []
    for _ in range(cells // 500):
        activity = 0.8 * types[generator.integers(25, size=500)] + generator.normal(0, 0.6, (500, 80))
        rates = np.exp(activity.astype("f4") @ programmes + abundance)
        rates *= depth * generator.lognormal(0, 0.35, (500, 1)) / rates.sum(axis=1, keepdims=True)
        blocks.append(scipy.sparse.csr_array(generator.poisson(rates).astype("f4")))
    return scipy.sparse.vstack(blocks, format="csr", dtype="f4")


def _logarithms(raw: scipy.sparse.csr_array, total: float) -> scipy.sparse.csr_array:
    return (scipy.sparse.diags_array(total / raw.sum(axis=1), dtype=raw.dtype) @ raw).log1p()


def _most_variable(matrix: scipy.sparse.csr_array) -> np.ndarray:
    mean = matrix.mean(axis=0)
    dispersion = matrix.power(2).mean(axis=0) / np.maximum(mean, 1e-9) - mean
    return np.isin(np.arange(len(mean)), np.argsort(-dispersion)[:CHOSEN_GENES])


def raw_counts(path: Path, count: int, cells: int = 10_000, repeats: int = 20, genes: int = 20_000) -> dict:
    """Raw counts as anndata writes them, with the chosen genes marked. To save time, the cells are repeated."""
    import anndata

    raw = _drawn_counts(cells, genes)
    logarithms = _logarithms(raw.astype(float), 1e4)
    chosen = _most_variable(logarithms)
    data = anndata.AnnData(scipy.sparse.csr_matrix(scipy.sparse.vstack([raw] * repeats)))
    data.var["highly_variable"] = chosen
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad(path)
    values = _reference(logarithms[:, chosen].toarray(), count)["singular_values"]
    return {"chosen": chosen, "chosen_singular_values": values * np.sqrt(repeats)}


def counts(path: Path, count: int, cells: int, genes: int) -> dict:
    """Logarithms of normalised counts."""
    matrix = _logarithms(_drawn_counts(cells, genes), DEPTH * genes)
    matrix.sort_indices()
    path.mkdir()
    scipy.sparse.save_npz(path / SPARSE_FILE, matrix, compressed=False)
    matrix = matrix.astype(float)
    chosen = _most_variable(matrix)
    return {
        "singular_values": _sparse_singular_values(matrix, count),
        "chosen": chosen,
        "chosen_singular_values": _sparse_singular_values(matrix[:, chosen], count),
    }


def _sparse_singular_values(matrix: scipy.sparse.csr_array, count: int) -> np.ndarray:
    as_operator = scipy.sparse.linalg.aslinearoperator
    centred = as_operator(matrix) - as_operator(np.ones((matrix.shape[0], 1))) @ as_operator(matrix.mean(axis=0)[None])
    return np.sort(scipy.sparse.linalg.svds(centred, count, tol=1e-6, return_singular_vectors=False, rng=0))[::-1]


def embeddings(path: Path, count: int, rows: int = 300_000, width: int = 768) -> dict:
    """Unit vectors in float16, off centre, whose variances fall as one over their rank."""
    generator = np.random.default_rng(0)
    ranks = generator.permutation(width) + 1.0
    centre = generator.normal(0, 2 / np.sqrt(width), width)
    vectors = np.empty((rows, width), "f2")
    for some in np.split(vectors, rows // 10_000):
        drawn = centre + scipy.fft.dct(generator.standard_normal(some.shape) / np.sqrt(ranks), norm="ortho")
        some[:] = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
    zarr.create_array(path, data=vectors, chunks=(10_000, width))
    return _reference(vectors, count)


def _reference(table: np.ndarray, count: int) -> dict:
    """The leading singular values of a centred table, from its smaller Gram matrix in float64."""
    mean = table.mean(axis=0, dtype=np.float64)
    if len(table) > table.shape[1]:
        slabs = (table[start : start + 8192] - mean for start in range(0, len(table), 8192))
    else:
        slabs = ((table[:, start : start + 8192] - mean[start : start + 8192]).T for start in range(0, len(mean), 8192))
    values = np.linalg.eigvalsh(sum(slab.T @ slab for slab in slabs))
    return {"singular_values": np.sqrt(values[::-1][:count])}
