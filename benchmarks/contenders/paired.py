"""MCA of the western and the eastern half of a field on a globe, by scalable-fa and by xeofs."""

from typing import Any

from benchmarks.trial import Trial


def _halves(trial: Trial) -> tuple[Any, Any]:
    import xarray as xr

    field = xr.open_zarr(trial.path, consolidated=False).sst
    middle = field.sizes["lon"] // 2
    return field.isel(lon=slice(middle)), field.isel(lon=slice(middle, None))


def mca(trial: Trial) -> None:
    """Through the public interface and with default settings."""
    import dask

    import scalable_fa as sfa

    model = sfa.MCA(trial.n_components, **trial.options)
    with dask.config.set({"scalable_fa.memory": trial.budget} if trial.budget else {}):
        trial.time(lambda: model.fit(*_halves(trial)))


def xeofs_mca(trial: Trial) -> None:
    """With its default settings, which first cut each field down to its leading principal components.

    The halves are loaded on the clock: its default count of components is a share of the variance, which it refuses to
    find of Dask arrays.
    """
    from xeofs.cross import MCA

    model = MCA(trial.n_components, use_coslat=True, random_state=0)
    trial.time(lambda: model.fit(*(half.load() for half in _halves(trial)), dim="time"))
