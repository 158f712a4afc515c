"""What models with a likelihood can do: score rows, fill gaps and draw new ones."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.inference import Decoder, Inference
from scalable_fa.algebra.panel import Scaling
from scalable_fa.algebra.scatter import Gram, Root, as_gram
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary, refuse_gaps
from scalable_fa.models.base import Model
from scalable_fa.models.parameters import check_count, generator_of
from scalable_fa.models.training import Training


class Density(Model):
    """A model with a likelihood."""

    def _factors(self) -> Factors:
        """The distribution of u over the modelled features, with a standard normal prior."""
        raise NotImplementedError

    @property
    def n_parameters_(self) -> int:
        """The number of free parameters."""
        raise NotImplementedError

    def _inference(self) -> Inference:
        return Inference(self._scaling(), self._factors(), self.mean_)

    def score_samples(self, X: Any) -> Any:
        """The log-likelihood of each row's observed entries, in input units. Lazy if `X` is."""
        table = self._open(X)
        return table.per_row(self._map(table, self._inference().log_likelihood, ()), "log_likelihood")

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """The mean of `score_samples`, over the rows that have one. `X` may be a `Summary`."""
        total, count = self._likelihood(X, sample_weight)
        return total / count

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Akaike's information criterion; lower is better."""
        return -2 * self._likelihood(X, sample_weight)[0] + 2 * self.n_parameters_

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """The Bayesian information criterion; lower is better."""
        total, count = self._likelihood(X, sample_weight)
        return -2 * total + self.n_parameters_ * float(np.log(count))

    def _likelihood(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        if not isinstance(X, Summary):
            return self._total(self._open(X), self._inference().log_likelihood, sample_weight)
        self._require_fit()
        moments, scaling, factors = X.ordered_as(self.layout_), self._scaling(), self._factors()
        if len(factors.weights) > 1 or sample_weight is not None or not moments.count[scaling.columns].all():
            raise ValueError(
                "A Summary can be scored only by PCA, PPCA or FA, with no sample_weight, and if it has every feature."
            )
        refuse_gaps(moments, self.layout_, "Scoring a Summary", scaling.columns)
        assert isinstance(moments.scatter, Gram | Root)
        covariance = as_gram(moments.scatter.select(scaling.columns, scaling.gain)).matrix / moments.weight
        mean = factors.expected_log_likelihood(
            (moments.mean[scaling.columns] - scaling.mean) * scaling.gain, covariance
        )
        return float((mean + np.log(scaling.gain).sum()) * moments.weight), moments.weight


class Generative(Density):
    """A model fitted by maximum likelihood, with gaps marginalised."""

    def _record(self, training: Training, scaling: Scaling, history: Array) -> None:
        """Set the likelihoods, which were found for scaled rows, in input units."""
        self.history_ = history + training.features.coverage[scaling.columns] @ np.log(scaling.gain)
        self.log_likelihood_ = float(self.history_[-1])

    def impute(self, X: Any, return_std: bool = False) -> Any:
        """`X` with each gap filled by its predictive mean; observed entries and masked features are untouched.

        With `return_std`, also the predictive deviation, which is 0 where a value was observed.
        """
        table, width = self._open(X), self.n_features_in_
        if not return_std:
            return table.like_input(self._map(table, self._inference().impute, (width,)))
        both = self._map(table, self._inference().impute_with_deviation, (2, width))
        return table.like_input(both[..., 0, :]), table.like_input(both[..., 1, :])

    def sample(self, n_samples: int, random_state: Any = None) -> Any:
        """A lazy draw from the model, labelled like the training input. By default the model's seed is used."""
        self._require_fit()
        check_count("n_samples", n_samples)
        seed = int(generator_of(self.random_state if random_state is None else random_state).integers(2**63))
        factors, decoder, width = self._factors(), Decoder(self._scaling(), self.mean_), self.n_features_in_
        chunks = da.core.normalize_chunks((max(1, 2**21 // width), width), (n_samples, width))

        def draw(block_id: Any = None) -> Array:
            return decoder(factors.draw(chunks[0][block_id[0]], np.random.default_rng([seed, block_id[0]])))

        values = da.map_blocks(draw, chunks=chunks, meta=np.empty((0, 0)))
        if self.layout_.kind == "array":
            return values
        taken = {dim for field in self.layout_.fields for dim in field.dims}
        return self.layout_.label(values, ("draw" if "sample" in taken else "sample",))
