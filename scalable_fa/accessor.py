"""The `.fa` accessor on DataArray and Dataset. Each method imports its own model, to keep start-up short."""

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
        self, estimator: Any, *arguments: Any, sample_weight: Any = None, checkpoint: Any = None, **parameters: Any
    ) -> Any:
        return estimator(*arguments, **parameters).fit(self._data, sample_weight=sample_weight, checkpoint=checkpoint)

    def pca(self, n_components: Any = None, **options: Any) -> PCA:
        """Fit `PCA`; for a field, its EOFs."""
        from scalable_fa.models.pca import PCA

        return self._fit(PCA, n_components, **options)

    def ppca(self, n_components: Any = None, **options: Any) -> PPCA:
        """Fit `PPCA`."""
        from scalable_fa.models.ppca import PPCA

        return self._fit(PPCA, n_components, **options)

    def factor_analysis(self, n_components: Any = None, **options: Any) -> FactorAnalysis:
        """Fit `FactorAnalysis`."""
        from scalable_fa.models.factor_analysis import FactorAnalysis

        return self._fit(FactorAnalysis, n_components, **options)

    def mixture(self, n_clusters: int = 2, n_components: int = 1, **options: Any) -> MixtureOfFactorAnalyzers:
        """Fit `MixtureOfFactorAnalyzers`."""
        from scalable_fa.models.mixture import MixtureOfFactorAnalyzers

        return self._fit(MixtureOfFactorAnalyzers, n_clusters, n_components, **options)

    def ica(self, n_components: Any = None, **options: Any) -> ICA:
        """Fit `ICA`."""
        from scalable_fa.models.ica import ICA

        return self._fit(ICA, n_components, **options)
