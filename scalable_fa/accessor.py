"""The `.fa` accessor on DataArray and Dataset."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from scalable_fa.models.registry import ICA, PCA, PPCA, FactorAnalysis, MixtureOfFactorAnalyzers


@xr.register_dataarray_accessor("fa")
@xr.register_dataset_accessor("fa")
class Accessor:
    """Each method takes an estimator's arguments together with those of `fit`, and returns it fitted."""

    def __init__(self, data: xr.DataArray | xr.Dataset) -> None:
        self._data = data

    def _fit(
        self, name: str, *arguments: Any, sample_weight: Any = None, checkpoint: Any = None, **parameters: Any
    ) -> Any:
        from scalable_fa.models.registry import MODELS

        return MODELS[name](*arguments, **parameters).fit(
            self._data, sample_weight=sample_weight, checkpoint=checkpoint
        )

    def pca(self, n_components: Any = None, **options: Any) -> PCA:
        """Fit `PCA`; for a field, its EOFs."""
        return self._fit("pca", n_components, **options)

    def ppca(self, n_components: Any = None, **options: Any) -> PPCA:
        """Fit `PPCA`."""
        return self._fit("ppca", n_components, **options)

    def factor_analysis(self, n_components: Any = None, **options: Any) -> FactorAnalysis:
        """Fit `FactorAnalysis`."""
        return self._fit("fa", n_components, **options)

    def mixture(self, n_clusters: int = 2, n_components: int = 1, **options: Any) -> MixtureOfFactorAnalyzers:
        """Fit `MixtureOfFactorAnalyzers`."""
        return self._fit("mfa", n_clusters, n_components, **options)

    def ica(self, n_components: Any = None, **options: Any) -> ICA:
        """Fit `ICA`."""
        return self._fit("ica", n_components, **options)
