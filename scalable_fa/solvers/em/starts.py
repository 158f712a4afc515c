"""Other starts for EM with gaps, tried on a sample of rows in memory.

Where groups of features are seldom seen together, each can settle on factors that disagree with the others', and EM
never leaves such an optimum. No one way to start avoids them all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.kernels.packed import packed_length
from scalable_fa.algebra.latent.em import NOISE_MODELS, Climb
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.features import is_patchy, unlinked_features
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.em.driver import EM
from scalable_fa.solvers.routes import surplus_factors

CHEAP_WORK = 1e9  # multiplications in one step of EM, summed over starts, that any fit may spend
PATCHY_WORK = 3e10  # where the pattern of gaps makes poor optima likely
FEWEST_STARTS = 4  # that are tried, if more than one is
MOST_STARTS = 16  # that are tried in search of a second that agrees with the best
TRIAL_STEPS = 100
GROWTH_STAGES = 10
SPARE_FACTORS = 2


@dataclass(frozen=True)
class Trial:
    """The end of EM on the sample, and the values that it predicts for the sample's gaps."""

    climb: Climb
    predictions: Array

    @property
    def log_likelihood(self) -> float:
        return float(self.climb.history[-1])


@dataclass(frozen=True)
class Restarts:
    """Starts for `count` factors, tried on a sample of `rows`, under the objective of the fit itself."""

    rows: Rows
    count: int
    noise_model: str
    floor: Array | float
    bayesian: bool
    generator: np.random.Generator
    compiled: bool = False

    def improve(self, first: Factors, n_init: int | None, max_iter: int) -> tuple[Factors | None, tuple[Note, ...]]:
        """A model that beats EM from `first`, if some start finds one; and a note if the starts disagree.

        With `n_init` None, the number of starts follows from their cost, and stops once two agree on the best.
        """
        most = n_init or self._affordable()
        if most < 2:
            return None, ()
        steps = min(TRIAL_STEPS, max_iter)
        trials = [self._trial(first, steps)]
        while len(trials) < most:
            method = START_METHODS[(len(trials) - 1) % len(START_METHODS)]
            trials.append(self._trial(method(self), steps))
            if n_init is None and len(trials) >= FEWEST_STARTS and self._enough_agree(trials):
                break
        best = max(trials, key=lambda trial: trial.log_likelihood)
        gained = best.log_likelihood - trials[0].log_likelihood > self._margin
        return best.climb.model if gained else None, self._disagreement(best, trials)

    def realigned(self, model: Factors) -> Factors:
        """A model after a short fit with spare factors: the cheapest way out of most poor optima."""
        return self._strongest(model.padded(self.count + SPARE_FACTORS, self.generator))

    def _strongest(self, model: Factors) -> Factors:
        """The `count` strongest factors of a short fit from a model that has more."""
        return self._run(model, self.rows, 1e-4, 25, bayesian=True).proposal.leading(self.count)

    def _affordable(self) -> int:
        rows, width = self.rows.values.shape
        work = rows * width * packed_length(self.count + 1) + 10 * (rows + width) * (self.count + 1) ** 3
        allowed = PATCHY_WORK if is_patchy(self._observed) else CHEAP_WORK / 10
        affordable = int(allowed / work)
        return min(affordable, MOST_STARTS) if affordable >= FEWEST_STARTS else 1

    @property
    def _observed(self) -> Array:
        observed = self.rows.observed
        return np.ones(self.rows.values.shape, bool) if observed is None else observed

    @property
    def _margin(self) -> float:
        """The difference in mean log-likelihood within which two trials may have ended on the same maximum."""
        return max(0.05 / len(self.rows), 1e-4 * self.rows.values.shape[1])

    def _run(self, model: Factors, rows: Rows, tol: float, steps: int, bayesian: bool) -> Climb:
        em = EM.on_sample(rows, self.noise_model, self.floor, bayesian, compiled=self.compiled)
        return em.run(model, tol * rows.values.shape[1], steps)

    def _trial(self, model: Factors, steps: int) -> Trial:
        climb = self._run(model, self.rows, 1e-6, steps, self.bayesian)
        found = replace(climb.model)  # a copy, which takes away what the posterior caches
        return Trial(replace(climb, recent=()), found.predict(found.posterior(self.rows))[~self._observed])

    def _agree(self, best: Trial, other: Trial) -> bool:
        """Whether two trials fill the gaps alike, to well within the noise or the spread of the values."""
        allowed = max(best.climb.model.noise.mean(), 0.01)
        return not len(best.predictions) or bool(((best.predictions - other.predictions) ** 2).mean() < allowed)

    def _enough_agree(self, trials: list[Trial]) -> bool:
        """Whether all trials reached the same maximum, or three the highest."""
        best = max(trials, key=lambda trial: trial.log_likelihood)
        return sum(best.log_likelihood - trial.log_likelihood < self._margin for trial in trials) >= min(len(trials), 3)

    def _disagreement(self, best: Trial, trials: list[Trial]) -> tuple[Note, ...]:
        others = [trial for trial in trials if trial is not best]
        rivals = [trial for trial in others if best.log_likelihood - trial.log_likelihood < self._margin]
        if not all(self._agree(best, trial) for trial in rivals):
            text = (
                "Starts that fit the observed entries equally well fill the gaps differently, so the data does not "
                "settle the model. Ask for fewer components, or add rows in which more features are seen together."
            )
            return (Note(text),)
        if not any(self._agree(best, trial) for trial in others):
            text = (
                f"The {len(trials)} starts disagree: no two reached the best fit, so a better one may exist, and "
                "filled values may be far off. Raise n_init, or ask for fewer components."
            )
            return (Note(text),)
        return ()

    def _random(self, count: int | None = None) -> Factors:
        """Random loadings, and a random share of each feature's variance as its noise."""
        count = count or self.count
        width = self.rows.values.shape[1]
        tied = NOISE_MODELS[self.noise_model].same_for_features
        noise = 0.5 if tied else self.generator.uniform(0.05, 0.95, width)
        loadings = self.generator.standard_normal((width, count)) * np.sqrt((1 - np.reshape(noise, (-1, 1))) / count)
        return Factors.one_cluster(loadings, noise)

    def _overfactored(self) -> Factors:
        """Fit too many factors, which lets groups of features that disagree realign, and keep the strongest."""
        return self._strongest(self._random(self.count + surplus_factors(self.count)))

    def _incremental(self) -> Factors:
        """A fit to rows with similar gaps, to which the other rows are added a few at a time.

        Each new feature then joins factors that are settled. Fresh factors at each stage catch what the new rows bring.
        """
        observed = self._observed
        distance = (observed != observed[self.generator.integers(len(observed))]).sum(axis=1)
        order = np.argsort(distance, kind="stable")
        model = self._random()
        for stage in range(1, GROWTH_STAGES + 1):
            some = self.rows.take(order[: max(2, stage * len(order) // GROWTH_STAGES)])
            wider = model.padded(self.count + SPARE_FACTORS, self.generator)
            model = self._run(wider, some, 1e-4, 4, bayesian=True).proposal.leading(self.count)
        return model


START_METHODS: list[Callable[[Restarts], Factors]] = [Restarts._incremental, Restarts._random, Restarts._overfactored]


def unlinked_note(rows: Rows, columns: Array, whole: bool) -> tuple[Note, ...]:
    """A note if the features fall into groups that no row links. Unless `whole`, the rows are only a sample."""
    apart = np.zeros(0, int) if rows.observed is None else unlinked_features(rows.observed)
    where = "" if whole else f" in a sample of {len(rows):,} rows"
    text = (
        f"{len(apart)} feature(s), such as {{features}}, are never seen together with the others{where}, so little or "
        "nothing tells how the two groups go together, and values filled from one into the other may be far off. Fit "
        "each group by itself."
    )
    return (Note.about(columns[apart], text),) if len(apart) else ()
