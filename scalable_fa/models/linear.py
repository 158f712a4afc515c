"""What PCA, PPCA and FA share: they need only a `Summary`, and their components can be rotated."""

from __future__ import annotations

import copy
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from scalable_fa.algebra.dimension import loading_parameters
from scalable_fa.algebra.rotation import ROTATIONS, find_rotation
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary, refuse_gaps
from scalable_fa.data.table import Table, match_table, open_table
from scalable_fa.models.components import check_limit, integer_or_none
from scalable_fa.models.density import Density
from scalable_fa.models.latent import Alignable, over
from scalable_fa.models.parameters import check_choice
from scalable_fa.models.strategy import Route, spectral_route
from scalable_fa.models.training import TooFewRowsError, Training


class Linear(Density, Alignable):
    solver: str
    summary_: Summary | None
    prior_covariance_: Array
    rotation_matrix_: Array

    def _solve(self, training: Training) -> None:
        """Set the fitted attributes, once the first pass is made."""
        raise NotImplementedError

    def _fit(self, training: Training, table: Table) -> None:
        training.survey(training.route.form, integer_or_none(self.n_components))
        self._solve(training)
        self.summary_ = training.summary

    def _fit_summary(self, summary: Summary, growing: bool = False) -> Training:
        if self.solver in ("em", "krylov"):
            raise ValueError(
                f'solver="{self.solver}" makes passes over the data, and a Summary has no rows. Use solver="auto".'
            )
        shape = (summary.moments.size, summary.layout.width)
        check_limit(self.n_components, self._limit((shape[1] + 1, shape[1]) if growing else shape), shape)
        training = self._begin(summary.layout, Route(self._dense_solver(summary), "gram", (), 0), summary.epsilon)
        training.growing, self.summary_ = growing, summary
        if self.missing != "drop_features":
            refuse_gaps(
                summary.moments,
                summary.layout,
                "partial_fit" if growing else "A Summary",
                np.flatnonzero(training.weights),
            )
        try:
            training.adopt(summary.moments)
        except TooFewRowsError:
            if growing:
                return training
            raise
        self._solve(training)
        return training

    def _dense_solver(self, summary: Summary) -> str:
        raise NotImplementedError

    def partial_fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Add rows: the result is exactly the fit to all rows so far. Until they allow a fit, they are only kept."""
        self._check_parameters()
        earlier = getattr(self, "summary_", None)
        if self.solver in ("em", "krylov") or (earlier is None and self.__sklearn_is_fitted__()):
            raise ValueError(
                "partial_fit goes on from a covariance, which this model does not keep: it is fitted by EM "
                "or Krylov, or "
                'had gaps. Use fit on all the rows, or start again with solver="auto" and partial_fit.'
            )
        draft = self._blank()
        batch, notes = (X, []) if isinstance(X, Summary) else draft._summarize(X, sample_weight, earlier)
        passes = getattr(self, "n_passes_", 0) + getattr(draft, "n_passes_", 0)
        total = batch if earlier is None else earlier + batch
        if total.moments.size:
            training = draft._fit_summary(total, growing=True)
        else:
            training, draft.summary_ = (
                draft._begin(total.layout, Route("", None, (), 0), total.epsilon),
                total,
            )
        training.notes += [note for note in notes if str(note) not in map(str, training.notes)]
        if hasattr(self, "rotation_") and not hasattr(draft, "rotation_"):  # it was rotated after its fit
            draft._rotate(self.rotation_)
        draft.n_passes_ = passes
        return self._become(draft, training)

    def _summarize(self, X: Any, sample_weight: Any, earlier: Summary | None) -> tuple[Summary, list[Warning]]:
        table = (
            open_table(X, self.dim)
            if earlier is None
            else match_table(X, earlier.layout, type(self).__name__, self.dim)
        )
        route = spectral_route("", "root" if self.solver == "tsqr" else "gram", (2**62, table.layout.width), None)
        with self._training(table, sample_weight, None, route, earlier.layout if earlier else None) as (
            training,
            _,
        ):
            moments = training.first_pass(route.form)[0]
        return Summary(moments, training.layout, training.epsilon), training.notes

    # Rotation

    def loadings(self) -> pd.DataFrame:
        """Standardised loadings: a named row for each feature and a column for each component."""
        self._require_fit()
        standardised = self._standardised_loadings()
        return pd.DataFrame(
            standardised.T, self.layout_.feature_index(), pd.RangeIndex(self.n_components_, name="component")
        )

    def _standardised_loadings(self) -> Array:
        return over(self._unit_loadings()[0], self._deviation())

    def rotate(self, method: str) -> Self:
        """A copy with "varimax", "quartimax", "promax" or "oblimin" components, and the same fit to the data."""
        self._require_fit()
        check_choice("rotation", method, ROTATIONS)
        rotated = copy.deepcopy(self)
        if not rotated._rotate(method):
            warnings.warn(f"The {method} rotation did not converge.", ConvergenceWarning, stacklevel=2)
        return rotated

    def _rotate(self, method: str) -> bool:
        unrotated = self._unrotated()
        standardised = np.nan_to_num(over(unrotated, self._deviation()))
        turn, converged = find_rotation(standardised.T, method)
        turn = turn[:, np.argsort(-((turn.T @ standardised) ** 2).sum(axis=1), kind="stable")]
        turn = turn * canonical_signs(turn.T @ over(unrotated, self._sign_scale()))
        self.__dict__.pop("congruence_", None)
        self.rotation_matrix_, self.rotation_ = turn, method
        self._set_loadings(turn.T @ unrotated, np.linalg.inv(turn.T @ turn))
        return converged

    def _unrotated(self) -> Array:
        """The canonical loadings (L, D)."""
        raise NotImplementedError

    def _set_loadings(self, loadings: Array, covariance: Array) -> None:
        raise NotImplementedError

    def _deviation(self) -> Array:
        return np.sqrt(self.feature_variance_)

    def _sign_scale(self) -> Array:
        return np.ones(self.n_features_in_)

    def _correlations(self, loadings: Array, covariance: Array) -> tuple[Array, Array]:
        """`_unit_loadings`, for components with this covariance."""
        spread = np.sqrt(covariance.diagonal())[:, None]
        return loadings * spread, over(covariance @ loadings / spread, self._deviation())

    def _count_parameters(self, noises: int) -> int:
        width = int(self._modelled().sum())
        return width + loading_parameters(width, self._factors().loadings.shape[2]) + noises


def shares(loadings: Array, covariance: Array) -> Array:
    """Each component's part of the variance that they explain together; correlated ones split what they share."""
    known = np.nan_to_num(loadings)
    return (covariance * (known @ known.T)).sum(axis=1)
