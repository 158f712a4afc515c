"""One field of a fitted MCA or CCA, as an ordinary model of one input."""

from __future__ import annotations

import copy
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, ClassVar, NoReturn, cast

import numpy as np
import xarray as xr

from scalable_fa.algebra.latent.inference import Projection
from scalable_fa.algebra.types import Array
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.fit import Fitted
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.mixins.components import Divisible
from scalable_fa.models.mixins.regress import regress
from scalable_fa.models.results.quantities import QUANTITIES, described, label_components
from scalable_fa.solvers.components import Components

CORRELATION_KINDS = ("homogeneous", "heterogeneous")
SAME_MAP = 0.5  # the relative distance within which correlations are those of the fit's own other field
KINDS = ("component", "regression", "correlation", "mean", *CORRELATION_KINDS)


@dataclass(eq=False, repr=False)
class PairedField(Divisible):
    """The modes of one of two fields. `MCA` and `CCA` make two of these, and keep them in `fields_`.

    Parameters
    ----------
    n_components, n_pcs, preprocess, climatology, detrend, base_period, standardize, dim, feature_weights
        Those that the pair used for this field.
    missing, weighting
        Those that the pair used for this field.

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        The weights that make the scores.
    homogeneous_, heterogeneous_ : arrays of shape (n_components, n_features)
        Each feature's correlation with this field's scores, and with the other's.
    explained_variance_, explained_variance_ratio_ : arrays of shape (n_components,)
        The variance of this field that a regression on each of its scores explains, with ddof=1, and its share.
    n_pcs_ : int or None
        The principal components that were whitened; None for MCA.
    {shared attributes}
    """

    n_components: int | None = None
    _: KW_ONLY
    n_pcs: Components = None
    missing: str = "drop_rows"

    _component_noun: ClassVar[str] = "mode"
    _pair = cast(Any, None)  # the model of both fields, which sets it on each

    homogeneous_: Array = field(init=False)
    heterogeneous_: Array = field(init=False)
    n_pcs_: int | None = field(init=False)

    def _refuse_to_fit(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("One field of a pair cannot be fitted alone. Fit MCA or CCA to both.")

    _check_parameters = _problem = _attributes = _refuse_to_fit

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns of the scores after the analysis, as in `mca0`.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        array of str
        """
        self._require_fit()
        prefix = "mca" if self.n_pcs_ is None else "cca"
        return np.array([f"{prefix}{number}" for number in range(self.n_components_)], object)

    def _deviation(self) -> Array:
        """Each feature's deviation, with ddof=1, in the model's units."""
        return np.sqrt(self.feature_variance_ * self.n_samples_ / (self.n_samples_ - 1))

    def _derived(self) -> Fitted:
        explained = np.nansum(self._unit_loadings()[0] ** 2, axis=1)
        total = np.nansum(self._deviation() ** 2)
        return {"explained_variance_": explained, "explained_variance_ratio_": explained / total}

    def _score_deviations(self) -> Array:
        """The deviation of each mode's scores over the samples of the fit, with ddof=1."""
        return np.nansum(self.components_ * self._unit_loadings()[0], axis=1)

    def _unit_loadings(self) -> tuple[Array, Array]:
        return self.homogeneous_ * self._deviation(), self.homogeneous_

    def _share_terms(self) -> tuple[Array, Array]:
        slopes = self._unit_loadings()[0][:, self.modelled_features()] / self._score_deviations()[:, None]
        return slopes, np.ones(slopes.shape[1])

    def _component_patterns(self) -> Array:
        return self.components_ if self.n_pcs_ is None else self._unit_loadings()[0]

    def patterns(self, kind: str = "component") -> Any:
        """Give the modes on the field's grid.

        Parameters
        ----------
        kind : "component", "regression", "correlation", "mean", "homogeneous" or "heterogeneous"
            As for `MCA.patterns`.

        Returns
        -------
        DataArray, or Dataset if the field was one
        """
        check_choice("kind", kind, KINDS)
        if kind not in CORRELATION_KINDS:
            return super().patterns(kind)
        layout = described(self.layout_, self.scale_, QUANTITIES[f"{kind}_"])
        return label_components(layout, vars(self)[f"{kind}_"])

    def _least_p_values(self, X: Any, other: Any, correlations: Array) -> Array:
        """If `other` is the pair's other field, the scores were chosen to go with it, so the mode's test counts."""
        fields = () if self._pair is None else self._pair.fields_
        for ours, theirs, inputs in zip(fields, fields[::-1], ((X, other), (other, X)), strict=False):
            expected = theirs.heterogeneous_
            comparable = ours.components_ is self.components_ and expected.shape == correlations.shape
            if comparable and np.nansum((correlations - expected) ** 2) < SAME_MAP**2 * np.nansum(expected**2):
                # `other` is regressed as it is given, so it is tested so too.
                steps = tuple(list(one.layout_.preprocess) if one is ours else None for one in fields)
                return copy.copy(self._pair).set_params(preprocess=steps)._least_p_values(*inputs)
        return np.zeros(self.n_components_)

    def regress(self, X: Any, other: Any, *, anomalies: bool | None = None, lag: int = 0) -> xr.Dataset:
        """Map how any field varies with this field's scores.

        Parameters
        ----------
        X, other, anomalies, lag
            As for `MCA.regress`.

        Returns
        -------
        Dataset
            `slope`, `correlation` and `p_value`, along `component` and the grid of `other`.
        """
        table = self._match_input(X)
        least = partial(self._least_p_values, X, other)
        return regress(self, table, self._scores(None), self._scores_needs(), other, anomalies, least, lag)

    def _unit_powers(self) -> dict[str, int]:
        if self.n_pcs_ is None:
            return {"scores": 1, "components_": 0, "patterns": 0}
        return {"scores": 0, "components_": -1, "patterns": 1}

    def _generator(self) -> tuple[Array, Array | float]:
        return self._component_patterns()[:, self.modelled_features()], 0.0

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None,))
        return Projection(self._scaling(), self.components_[:, self.modelled_features()])
