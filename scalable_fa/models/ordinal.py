"""`Ordinal`: what changes in a factor model whose features are ordered answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from scalable_fa.algebra.latent.inference import Affine, Inference
from scalable_fa.algebra.latent.monitor import Monitor
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.spectrum import symmetric_power
from scalable_fa.algebra.statistics.dimension import Likelihood, factor_dof
from scalable_fa.algebra.statistics.polychoric import thresholds_of
from scalable_fa.algebra.statistics.probit import Probit
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.fit import Fitted, is_polychoric
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.factor_model import FactorModel
from scalable_fa.models.mixins.calibration import Learnt
from scalable_fa.solvers.first_pass.forms import PairTables, WholeScatter
from scalable_fa.solvers.polychoric import PolychoricProblem, PolychoricSolution
from scalable_fa.solvers.problem import EMSettings, Problem


class Ordinal(FactorModel):
    """A factor model that may be of the normal responses behind ordered answers.

    Its scores are then those of the answers, and what rests on a normal density of the rows is refused.
    """

    correlation: str
    polychoric_: Array
    categories_: Array
    thresholds_: Array

    @property
    def _summary_form(self) -> type[WholeScatter] | None:
        form = super()._summary_form
        return PairTables if form and (self.correlation == "polychoric" or is_polychoric(self)) else form

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.correlation == "polychoric":
            self._check_for_answers()

    def _check_for_answers(self) -> None:
        """Refuse the parameters that take the answers for measurements."""
        clashes = {
            "climatology": self.climatology is not None,
            "detrend": self.detrend,
            "dynamics": self.dynamics,
            "bayesian": EMSettings(self.bayesian).insists_on_bayes,
            "solver": self.solver == "em",
            "missing": self.missing == "mean",
        }
        for name in (name for name, clash in clashes.items() if clash):
            raise ValueError(
                f"{name}={getattr(self, name)!r} takes the features as measurements, and polychoric correlations come "
                f'from tables of answers. Leave {name} out, or use correlation="pearson".'
            )

    def _solve_summary(self, problem: Problem, summary: Summary, growing: bool) -> tuple[Fitted, list[Note]]:
        if summary.is_polychoric:
            self._check_for_answers()
            problem = PolychoricProblem(**{field.name: getattr(problem, field.name) for field in fields(problem)})
        return super()._solve_summary(problem, summary, growing)

    def _ordinal_attributes(self, solution: PolychoricSolution) -> Fitted:
        """The attributes of a fit to ordered answers, with NaN for those that only normal rows have."""
        features = solution.first.features
        tables = solution.first.moments.tables
        assert tables is not None
        columns = solution.scaling.columns
        matrix = np.full((tables.width, tables.width), np.nan)
        matrix[np.ix_(columns, columns)] = solution.polychoric.matrix
        codes = features.widen(tables.by_item(tables.codes)[features.present].T, features.present)
        thresholds = features.widen(thresholds_of(tables)[features.present].T, features.present)
        return {
            "polychoric_": matrix,
            "polychoric_rows_": solution.polychoric.rows,
            "levelled_eigenvalues_": np.linalg.eigvalsh(solution.polychoric.levelled)[::-1],
            "mended_by_": solution.polychoric.change,
            "categories_": codes.T,
            "thresholds_": thresholds.T,
            "feature_range_": np.stack([codes[0], np.fmax.reduce(codes)]),
            "dof_": factor_dof(len(columns), solution.parameters.count),
            "non_normal_": False,
            "history_": np.array([np.nan]),
            **dict.fromkeys(("log_likelihood_", "chi_square_", "p_value_"), np.nan),
        }

    def _key_facts(self) -> dict[str, str]:
        lines = super()._key_facts()
        if is_polychoric(self):
            del lines["log-likelihood"]
            lines["correlations"] = "polychoric"
            if change := vars(self)["mended_by_"]:
                lines["correlations"] += f", mended by up to {change:.2g} to be positive definite"
        return lines

    # Scores

    def _probit(self) -> Probit:
        scaling = self._scaling()
        columns = scaling.columns
        factors = self._factors().rescaled(self.feature_variance_[columns] ** -0.5)
        codes = self.categories_[columns]
        return Probit(scaling, factors.loadings[0], factors.noise[0], codes, self.thresholds_[columns])

    def _standard_posterior(self) -> Array:
        return self._probit().mean_covariance() if is_polychoric(self) else super()._standard_posterior()

    def _scores(self, method: str | None) -> RowFunction:
        if not is_polychoric(self):
            return super()._scores(method)
        if method == "bartlett":
            raise ValueError(
                "Ordered answers have no unbiased scores: those of a row with only the highest answers would be "
                'infinite. Use the default, or method="ten_berge".'
            )
        check_choice("method", method, (None, "regression", "ten_berge"))
        matrix = symmetric_power(self.prior_covariance_, 0.5)
        return Affine(self._probit(), self._whitening() @ matrix if method == "ten_berge" else matrix, self.prior_mean_)

    def _scores_needs(self) -> Needs:
        return self._needs() if is_polychoric(self) else super()._scores_needs()

    # What rests on a normal density

    def _require_density(self, what: str, instead: str = "") -> None:
        self._require_fit()
        if is_polychoric(self):
            raise ValueError(
                f"A model of polychoric correlations cannot {what}: that takes the rows to be normal, and these are "
                f'ordered answers. {instead}Fit with correlation="pearson" to take them as measurements.'
            )

    def _require_likelihood(self) -> None:
        self._require_density("give a likelihood, AIC or BIC", 'n_components="parallel" chooses its size. ')

    def _inference(self) -> Inference:
        self._require_likelihood()
        return super()._inference()

    def _summary_total(self, summary: Summary, sample_weight: Any) -> tuple[float, float]:
        self._require_likelihood()
        return super()._summary_total(summary, sample_weight)

    def _training_likelihood(self) -> Likelihood:
        self._require_likelihood()
        return super()._training_likelihood()

    def _filling_needs(self) -> Needs:
        self._require_density("fill gaps", "Its fit and its scores need no filling. ")
        return super()._filling_needs()

    def _monitor(self, reference: Any = None) -> Monitor:
        self._require_density("monitor rows")
        return super()._monitor(reference)

    def _drawing(self, n_samples: int, seed: int) -> Callable[[slice, np.random.Generator], Array]:
        self._require_density("draw rows")
        return super()._drawing(n_samples, seed)

    def _learn(self, sample: Panel) -> Learnt:
        return Learnt() if is_polychoric(self) else super()._learn(sample)
