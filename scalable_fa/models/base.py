"""What every fitted model does: map rows, and hand out its results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError

from scalable_fa.algebra.inference import Decoder, weighted_total
from scalable_fa.algebra.panel import Panel, Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.data.publishing import PathLike
from scalable_fa.data.table import Table, match_table
from scalable_fa.data.weights import with_sample_weight
from scalable_fa.engine.budget import Needs
from scalable_fa.engine.costs import map_needs
from scalable_fa.models import applying, describing, storage
from scalable_fa.models.estimator import Estimator
from scalable_fa.models.parameters import check_choice

RowFunction = Callable[[Panel], Array]


class Model(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """The base of the five estimators. The public fitted attributes are the whole of a model's state."""

    # What a model fills in

    def _scores(self, method: str | None) -> RowFunction:
        raise NotImplementedError

    def _generator(self) -> tuple[Array, Array | float]:
        """(L, D) and (D), which map scores to the model's units."""
        raise NotImplementedError

    def _unit_loadings(self) -> tuple[Array, Array]:
        """The loadings (L, D) of unit-variance components, and the features' correlations with them."""
        raise NotImplementedError

    # Using a fit

    def fit_transform(
        self, X: Any, y: None = None, sample_weight: Any = None, *, checkpoint: PathLike | None = None
    ) -> Any:
        """`fit`, then `transform`."""
        return self.fit(X, sample_weight=sample_weight, checkpoint=checkpoint).transform(X)

    def transform(self, X: Any, method: str | None = None) -> Any:
        """The scores of each row, lazy if `X` is. `method` is "bartlett" for FA or "map" for ICA."""
        table = self._open(X)
        return table.per_row(self._map(table, self._scores(method), (self.n_components_,)), "scores", "component")

    def inverse_transform(self, Z: Any) -> Any:
        """Scores back to the input's units, and to its labels if `Z` is a DataArray."""
        self._require_fit()
        matrix, offset = self._generator()
        decoder = Decoder(self._scaling(), self.mean_)
        return applying.decode_scores(
            Z, self.layout_, self.n_components_, lambda panel: decoder(panel.values @ matrix + offset)
        )

    def reconstruct(self, X: Any) -> Any:
        """The part of `X` that the model explains, labelled like `X` and lazy if it is."""
        table = self._open(X)
        return table.like_input(self._map(table, self._reconstruction(), (self.n_features_in_,)))

    def reconstruction_error(self, X: Any, per_row: bool = False) -> Any:
        """The mean squared difference between the observed entries and `reconstruct(X)`; or each row's, lazily."""
        table = self._open(X)
        squared = partial(applying.squared_error, self._reconstruction())
        if per_row:
            return table.per_row(self._map(table, partial(applying.row_means, squared), ()), "reconstruction_error")
        total, count = self._total(table, squared)
        return total / count

    def _reconstruction(self) -> RowFunction:
        scores, (matrix, offset), decoder = (
            self._scores(None),
            self._generator(),
            Decoder(self._scaling(), self.mean_),
        )
        return lambda panel: decoder(scores(panel) @ matrix + offset)

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first, or load a saved model."
            )

    def _open(self, X: Any) -> Table:
        self._require_fit()
        return match_table(X, self.layout_, type(self).__name__, self.dim)

    @property
    def _needs(self) -> Needs:
        return map_needs(self.n_features_in_, self.n_components_, len(getattr(self, "weights_", [1])))

    def _map(self, table: Table, function: RowFunction, tail: tuple[int, ...], dtype: Any = None) -> Any:
        return applying.map_rows(table, function, tail, self._needs, dtype)

    def _total(self, table: Table, function: RowFunction, sample_weight: Any = None) -> tuple[float, float]:
        """One pass to the sum of a function's values, and their number."""
        table = with_sample_weight(table.with_sizes(), sample_weight)
        total, count = applying.reduce_rows(table, partial(weighted_total, function), self._needs, "scoring").terms
        if not count:
            raise ValueError(
                "There is nothing to score: every row is missing, left out for its gaps, or has weight zero."
            )
        return float(total), float(count)

    def _modelled(self) -> Array:
        """Which features the model describes."""
        return ~np.isnan(self.mean_)

    def _scaling(self) -> Scaling:
        columns = np.flatnonzero(self._modelled())
        gain = self.feature_weights_[columns] / self.scale_[columns]
        return Scaling(np.flatnonzero(~np.isnan(self.mean_)), columns, self.mean_[columns], gain, self.missing)

    # Results

    def patterns(self, kind: str = "component") -> xr.DataArray | xr.Dataset:
        """The components, labelled like the training input.

        "component" gives them as fitted. "regression" gives the change in each feature, in its own units, for one
        deviation of the component, and "correlation" the correlation between the two.
        """
        self._require_fit()
        check_choice("kind", kind, ("component", "regression", "correlation"))
        if kind == "component":
            values = self.mixing_.T if hasattr(self, "mixing_") else self.components_
        else:
            loadings, correlations = self._unit_loadings()
            values = (
                correlations
                if kind == "correlation"
                else loadings * self.scale_ / np.where(self.feature_weights_, self.feature_weights_, np.nan)
            )
        return describing.label_components(self.layout_, values, keep_attrs=kind == "regression")

    def to_dataset(self) -> xr.Dataset:
        """Every fitted quantity, with the training input's coordinates."""
        self._require_fit()
        return describing.to_dataset(self)

    def save(self, path: PathLike, overwrite: bool = False, storage_options: dict[str, Any] | None = None) -> None:
        """Write the model to a Zarr folder, which `sfa.load` and `xarray.open_zarr` open."""
        self._require_fit()
        storage.save(self, path, overwrite, storage_options)

    # scikit-learn's protocol

    @property
    def feature_names_in_(self) -> Array:
        labels = self.layout_.column_labels()
        if labels is None or not all(isinstance(label, str) for label in labels):
            raise AttributeError(
                "feature_names_in_ is defined only where the features have names that are all strings."
            )
        return np.asarray(labels, object)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return "components_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = self.missing != "raise", True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _repr_html_inner(self) -> str:
        return describing.as_html(self) if self.__sklearn_is_fitted__() else super()._repr_html_inner()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}
