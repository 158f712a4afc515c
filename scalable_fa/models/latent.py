"""Changing a model's components without changing what it says about the data."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np
import scipy.optimize

from scalable_fa.algebra.types import Array
from scalable_fa.data.matching import match
from scalable_fa.models.base import Model
from scalable_fa.models.describing import quantities

SIGNED = {
    "components_",
    "mixing_",
    "prior_mean_",
    "prior_covariance_",
    "posterior_covariance_",
    "rotation_matrix_",
}


class Alignable(Model):
    """A model with one list of components."""

    def align_to(self, reference: Model) -> Self:
        """A copy whose components are ordered and signed to match another model's.

        `congruence_` holds the cosine between each component and its partner, or NaN if it has none.
        """
        self._require_fit()
        if not isinstance(reference, Alignable):
            raise TypeError(
                f"The reference must be a fitted PCA, PPCA, FactorAnalysis or ICA, not {type(reference).__name__}."
            )
        reference._require_fit()
        order = match(reference.layout_, self.layout_, "The reference")
        cosines = _congruence(
            reference._unit_loadings()[0],
            self._unit_loadings()[0][:, slice(None) if order is None else order],
        )
        theirs, ours = scipy.optimize.linear_sum_assignment(np.abs(cosines), maximize=True)
        matched = np.r_[cosines[theirs, ours], np.full(self.n_components_ - len(ours), np.nan)]
        aligned = copy.deepcopy(self)
        aligned._rearrange(
            np.r_[ours, np.setdiff1d(np.arange(self.n_components_), ours)], np.where(matched < 0, -1.0, 1.0)
        )
        aligned.congruence_ = np.abs(matched)
        return aligned

    congruence_: Array

    def _rearrange(self, order: Array, signs: Array) -> None:
        """Permute the components in every attribute, and then flip them."""
        for name, (dims, values) in quantities(self).items():
            for axis in (axis for axis, dim in enumerate(dims) if dim in ("component", "other_component")):
                values = np.take(values, order, axis)
                if name in SIGNED:
                    values = values * np.expand_dims(signs, [other for other in range(len(dims)) if other != axis])
                setattr(self, name, values)


def _congruence(first: Array, second: Array) -> Any:
    shared = ~np.isnan(first[0] + second[0])
    first, second = (
        rows[:, shared] / np.maximum(np.linalg.norm(rows[:, shared], axis=1, keepdims=True), 1e-300)
        for rows in (first, second)
    )
    return np.clip(first @ second.T, -1, 1)


def over(values: Array, deviation: Array) -> Array:
    """`values / deviation`, where a constant feature gives 0."""
    return values / np.where(deviation == 0, np.inf, deviation)
