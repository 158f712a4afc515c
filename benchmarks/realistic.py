"""Inputs with the spectra, masks and gaps of real data. A maker writes a store, and returns its reference answers."""

from pathlib import Path

import numpy as np
import scipy.fft
import scipy.ndimage
import xarray as xr

GRID = (180, 360)
DAYS_A_CHUNK = 128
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


def clouds(path: Path) -> dict:
    """The sea's first 1,024 days, 60% of them under patches of cloud."""
    data = sea(1024)
    values = data.sst.values
    truth = values[::JUDGED_EVERY].copy()
    noise = np.random.default_rng(2).standard_normal(values.shape, "f4")
    haze = scipy.ndimage.gaussian_filter(noise, (0, 3, 6), mode="wrap")
    values[haze > np.quantile(haze[::JUDGED_EVERY], 0.4)] = np.nan
    _store(data, path)
    return {"hidden": np.where(np.isnan(values[::JUDGED_EVERY]), truth, np.nan)}
