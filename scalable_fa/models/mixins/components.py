"""Models with one list of components, which can be reordered or mixed without changing what they say of the data."""

from __future__ import annotations

import copy
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.optimize
import xarray as xr

from scalable_fa.algebra.latent.inference import Decoder
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.match import match
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.budget.sizes import listed
from scalable_fa.models.core import rowwise
from scalable_fa.models.core.fit import Fitted
from scalable_fa.models.core.model import Model, RowFunction
from scalable_fa.models.core.projection import Anomalies
from scalable_fa.models.mixins import regress
from scalable_fa.models.results import tables
from scalable_fa.models.results.quantities import QUANTITIES, listed_by_component, rearranged
from scalable_fa.models.results.text_table import TextTable
from scalable_fa.solvers.components import is_integer


class Decomposition(Model):
    """A model with one list of components: any but the mixture."""

    explained_variance_ratio_: Array

    def inverse_transform(self, Z: Any) -> Any:
        """Map scores back to features.

        Parameters
        ----------
        Z : array, DataArray or path, of shape (n_samples, n_components)
            Scores, as `transform` gives them. If they are labelled with only some components, as
            `scores.sel(component=[0, 2])` is, the result is the mean plus the part of those.

        Returns
        -------
        array, DataArray or Dataset
            In the input's units; on the training input's grid if `Z` is labelled. Lazy if `Z` is. A model with a
            climatology or a trend gives anomalies.
        """
        self._require_fit()
        scores = rowwise.open_scores(Z)
        names = self.get_feature_names_out()
        given = rowwise.labelled_components(scores, names)
        matrix, offset = self._generator()
        offset = offset + np.delete(self._mean_scores(), given) @ np.delete(matrix, given, axis=0)
        decoder = Decoder(self._scaling(), self.mean_)
        layout = self._decoded_layout(whole=len(given) == len(names))
        decode = self._undoing(lambda panel: decoder(panel.values @ matrix[given] + offset))
        return rowwise.decode_scores(scores, layout, names, given, decode)

    def _reconstruction(self) -> RowFunction:
        scores = self._scores(None)
        matrix, offset = self._generator()
        decoder = Decoder(self._scaling(), self.mean_)
        return lambda panel: decoder(scores(panel) @ matrix + offset)

    @abstractmethod
    def _generator(self) -> tuple[Array, Array | float]:
        """The matrix (L, D) and offset (D) that map scores to the modelled features, in the model's units."""

    def _effective_sizes(self) -> Array:
        """The independent rows behind each component's variance: by the memory of its own scores, if that is known."""
        common = np.full(self.n_components_, float(self.n_effective_))
        return np.maximum(vars(self).get("component_n_effective_", common), 1.0)

    def _mean_scores(self) -> Array:
        """The scores of the mean row."""
        return np.zeros(self.n_components_)

    def align_to(self, reference: Model) -> Self:
        """Order and sign the components to match another model's.

        Parameters
        ----------
        reference : fitted PCA, PPCA, FactorAnalysis or ICA
            A model of the same features.

        Returns
        -------
        model
            A copy. Its `congruence_` holds the cosine between each component and its partner, or NaN if it has none.
        """
        self._require_fit()
        if not isinstance(reference, Decomposition):
            raise TypeError(
                f"The reference must be a fitted PCA, PPCA, FactorAnalysis or ICA, not {type(reference).__name__}."
            )
        reference._require_fit()
        columns = match(reference.layout_, self.layout_, "The reference")
        loadings = self._unit_loadings()[0][:, slice(None) if columns is None else columns]
        cosines = _congruence(reference._unit_loadings()[0], loadings)
        theirs, ours = scipy.optimize.linear_sum_assignment(np.abs(cosines), maximize=True)
        unmatched = np.setdiff1d(np.arange(self.n_components_), ours)
        matched = np.r_[cosines[theirs, ours], np.full(len(unmatched), np.nan)]
        fitted = rearranged(self._fitted_attributes(), np.r_[ours, unmatched], np.where(matched < 0, -1.0, 1.0))
        return self._holding(fitted | {"congruence_": np.abs(matched)})._detached()

    def regress(self, X: Any, other: Any, *, anomalies: bool | None = None, lag: int = 0) -> xr.Dataset:
        """Map how another field varies with each component, in one pass over it.

        Each feature is regressed on each component alone, over the samples where both are known.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features, which give the scores.
        other : array, DataFrame, xarray object or path
            Any features, on any grid. Its samples are matched to those of `X` by label, or else by position.
        anomalies : bool, optional
            Whether to take from `other` its own climatology and trend, of the kinds that the model removed, which takes
            one more pass. By default it is done if the model removed any. False uses `other` as it is.
        lag : int, default 0
            `other` is taken so many steps later than `X`.

        Returns
        -------
        Dataset
            `slope`, in the units of `other` for one deviation of the score; `correlation`; and `p_value`, two-sided,
            which allows for the memory of both along time, at all lags. They lie along `component` and the grid of
            `other`. If that has several variables, each has its own, such as `slope_rain`.
        """
        table = self._match_input(X)
        return regress.regress(self, table, self._scores(None), self._scores_needs(), other, anomalies, lag=lag)

    def explained_variance_of(self, X: Any, anomalies: Anomalies = False) -> Any:
        """Give the share of some data's variance that each component accounts for, in one pass.

        That is the variance of the component's part of `reconstruct(X)` over the variance of `X`, both about their own
        means, and with the model's weights and scales. For PCA of the training rows it is `explained_variance_ratio_`.
        The scores of PPCA and FA are shrunk towards zero, so their shares are a little smaller than that.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        anomalies : False, True or "own"
            What `X` holds, as for `transform`.

        Returns
        -------
        array or DataArray of shape (n_components,)
            Labelled if `X` is. The shares of components whose scores are correlated in `X` may overlap.
        """
        table = self._match_input(X, anomalies).with_sizes()
        kernel = partial(_power_sums, self._scores(None), self._scaling())
        counts, sums, squares = rowwise.reduce_rows(table, kernel, self._needs(), "variances").terms
        counts = np.maximum(counts, 1)
        variances = np.maximum(squares / counts - (sums / counts) ** 2, 0)
        of_scores, of_features = np.split(variances, [self.n_components_])
        if not of_features.sum() > 0:
            raise ValueError("The data has no variance to explain: it needs at least 2 samples that differ.")
        patterns, weights = self._share_terms()
        shares = of_scores * (patterns**2 @ weights) / (of_features @ weights)
        if table.labels is None:
            return shares
        attrs = {"long_name": "share of the variance", "units": "1"}
        return xr.DataArray(shares, {"component": np.arange(len(shares))}, name="explained_variance_ratio", attrs=attrs)

    def _share_terms(self) -> tuple[Array, Array]:
        """Each modelled feature's change for one unit of each score (L, D), and the weight of its variance (D)."""
        patterns = self._generator()[0]
        return patterns, np.ones(patterns.shape[1])

    def flip(self, components: Any) -> Self:
        """Reverse the signs of some components, and so of their scores.

        Parameters
        ----------
        components : int or list of int
            Their numbers, from 0.

        Returns
        -------
        model
            A copy.
        """
        self._require_fit()
        signs = np.ones(self.n_components_)
        signs[self._numbers(components, "components")] = -1
        return copy.deepcopy(self._holding(rearranged(self._fitted_attributes(), np.arange(len(signs)), signs)))

    def _detached(self) -> Self:
        """A deep copy, but for any summary, which never changes and may be large."""
        summary = vars(self).get("summary_")
        return copy.deepcopy(self, {id(summary): summary})

    def _numbers(self, given: Any, name: str) -> Array:
        """One component's number, or several, checked."""
        numbers = np.ravel(np.array(listed(given, name) if np.iterable(given) else [given], object))
        if not all(is_integer(number) and 0 <= number < self.n_components_ for number in numbers):
            raise ValueError(
                f"{name} must list {self._component_noun} numbers from 0 to {self.n_components_ - 1}, not "
                f"{listing(numbers)}."
            )
        return numbers.astype(int)

    def _key_facts(self) -> dict[str, str]:
        return super()._key_facts() | {"variance explained": f"{self.explained_variance_ratio_.sum():.1%}"}

    def _component_columns(self) -> dict[str, Array]:
        """The values that tables list for each component, beside its share of the variance."""
        return listed_by_component(self._fitted_attributes())

    def _tables(self) -> list[TextTable]:
        return [tables.components_table(self)]

    def _component_label(self, component: int) -> str:
        return f"{super()._component_label(component)} ({self.explained_variance_ratio_[component]:.1%})"

    def _strengths(self) -> tuple[Array, str]:
        """What a scree plot shows of each component, and its name."""
        return 100 * self.explained_variance_ratio_, "variance explained [%]"

    def _scores_needs(self) -> Needs:
        """The scores of complete rows are a product with a thin matrix, for which sparse rows can stay so."""
        return replace(self._needs(), compact=True, thin=4 * self.n_components_)

    def _with_components(self, changes: Fitted) -> Self:
        """The model with other mixtures of its components, as `changes` describes them.

        Any other array over the components is out of date: it is derived again, or else dropped.
        """
        fitted = {
            name: value
            for name, value in self._fitted_attributes().items()
            if name not in QUANTITIES or "component" not in QUANTITIES[name].dims
        }
        fitted |= changes
        return self._holding(fitted | self._holding(fitted)._derived())


class Divisible(Decomposition):
    """A decomposition of which some components are a model too."""

    def keep(self, components: Any) -> Self:
        """Keep only some components, with no pass over the data.

        For PCA and PPCA of complete data, the leading k are the fit with `n_components=k`.

        Parameters
        ----------
        components : int or list of int
            How many of the leading ones; or their numbers, from 0, in the order that is wanted.

        Returns
        -------
        model
            A copy, whose components are numbered from 0 again. `kept_` lists their numbers in the fit.
        """
        self._require_fit()
        if is_integer(components) and not 1 <= components <= self.n_components_:
            raise ValueError(f"keep takes a count from 1 to {self.n_components_}, or a list, not {components}.")
        chosen = self._numbers(range(components) if is_integer(components) else components, "components")
        if not len(chosen) or len(set(chosen)) < len(chosen):
            raise ValueError(f"keep needs at least one component, and none twice, not {listing(chosen)}.")
        before = self._fitted_attributes()
        fitted = rearranged(before, chosen, np.ones(len(chosen)))
        fitted["n_components_"] = len(chosen)
        fitted["kept_"] = np.array(before.get("kept_", range(self.n_components_)))[chosen].tolist()
        if len(chosen) < self.n_components_:
            fitted = self._without_the_others(fitted, chosen)
        model = self._holding(fitted | self._holding(fitted)._derived())
        return copy.deepcopy(model).set_params(n_components=len(chosen))

    def _without_the_others(self, fitted: Fitted, chosen: Array) -> Fitted:
        """The attributes of the `chosen` components, with any change that leaving out the others makes to them."""
        return fitted


def _power_sums(scores_of: RowFunction, scaling: Scaling, panel: Panel) -> Sums:
    """The count, sum and sum of squares of each score and then of each scaled feature, in the rows that have scores."""
    scores = scores_of(panel)
    scaled = (panel.values[:, scaling.columns] - scaling.mean) * scaling.gain
    values = np.hstack([scores, scaled], dtype=float)[~np.isnan(scores).any(axis=1)]
    known = ~np.isnan(values)
    values[~known] = 0
    return Sums((known.sum(axis=0), values.sum(axis=0), np.einsum("nd,nd->d", values, values)))


def _congruence(first: Array, second: Array) -> Any:
    """The cosine between each row of `first` and each of `second`, over the features that both have."""
    shared = ~np.isnan(first[0] + second[0])
    first, second = (
        rows[:, shared] / np.maximum(np.linalg.norm(rows[:, shared], axis=1, keepdims=True), 1e-300)
        for rows in (first, second)
    )
    return np.clip(first @ second.T, -1, 1)
