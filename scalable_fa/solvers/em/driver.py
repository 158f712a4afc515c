"""The one EM driver: Anderson acceleration, with a guard that keeps the likelihood from falling.

Dempster, Laird and Rubin (1977), Maximum likelihood from incomplete data via the EM algorithm,
J. R. Statist. Soc. B 39.
Walker and Ni (2011), Anderson acceleration for fixed-point iterations, SIAM J. Numer. Anal. 49.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import pairwise

import numpy as np

from scalable_fa.algebra.latent import bayes, em
from scalable_fa.algebra.latent.em import Climb
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import scaled_rows
from scalable_fa.algebra.rows.panel import Rows, Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.run import on_threads
from scalable_fa.solvers.plan.em_costs import em_memory, em_needs, unsummed_rows

# Extrapolation heads for the nearest fixed point, good or not, so plain EM first chooses the local maximum:
# until a step gains less than this for each row and feature.
SETTLED = 1e-4
WINDOW = 4  # steps; one extrapolation may gain next to nothing far from the maximum
FLOAT32_SIGNAL_TO = 300  # times the noise; float32 products then leave the noise variances about five digits


@dataclass(frozen=True)
class EM:
    """A likelihood to maximise: an E-step over all rows, their total weight, and the constraints on the noise.

    If it is `bayesian`, the variational bound is maximised instead. Unless it is `accelerated`, no past steps are kept.
    The M-step may be `compiled`, and shares the sums that the E-step left to it among `threads`. Whatever the
    tolerance, EM ends once the last `WINDOW` steps together gain less than `negligible`.
    """

    expect: Callable[[Factors], em.Expectations]
    weight: float
    noise_model: str
    floor: Array | float
    bayesian: bool = False
    accelerated: bool = True
    compiled: bool = False
    negligible: float = 0
    threads: int = 1

    @classmethod
    def on_sample(
        cls,
        rows: Rows,
        noise_model: str,
        floor: Array | float,
        bayesian: bool,
        float32_to: float = 0,
        compiled: bool = False,
    ) -> EM:
        """EM on rows that are in memory."""
        expect = in_memory(rows, float32_to, compiled)
        return cls(expect, float(rows.weights.sum()), noise_model, floor, bayesian, compiled=compiled)

    def run(
        self,
        start: Factors | Callable[[], Factors],
        tol: float,
        max_iter: int,
        checkpoint: Checkpoint | None = None,
    ) -> Climb:
        """Iterate until a step gains less than `tol` a row. A callable `start` is saved as a stage of its own."""
        checkpoint = checkpoint or Checkpoint()

        def first() -> Climb:
            model = start if isinstance(start, Factors) else checkpoint.once("start", start)
            if self.bayesian and model.uncertainty is None:  # a point estimate has no bound
                model = self.maximize(self.expect(model), model)
            likelihood, proposal = self._evaluate(model)
            return Climb(model, proposal, np.array([likelihood]))

        return checkpoint.iterate(
            "em",
            first,
            partial(self._step, tol),
            lambda climb: climb.converged or len(climb.history) >= max_iter,
        )

    def maximize(self, expectations: em.Expectations, model: Factors) -> Factors:
        """The M-step."""
        maximize = bayes.maximize if self.bayesian else em.maximize
        step = partial(maximize, expectations, model, self.noise_model, self.floor, self.compiled)
        if expectations.unsummed is None or self.threads == 1:
            return step()
        return step(partial(on_threads, self.threads))

    def _evaluate(self, model: Factors) -> tuple[float, Factors]:
        expectations = self.expect(model)
        penalty = bayes.penalty(model, self.noise_model) if self.bayesian else 0
        return (expectations.log_likelihood - penalty) / self.weight, self.maximize(expectations, model)

    def _remembered(self, climb: Climb) -> tuple[tuple[Array, Array], ...]:
        """The recent steps, with that to the proposal."""
        if not self.accelerated:
            return ()
        proposed = em.flatten(climb.proposal)
        return (*climb.recent, (proposed, proposed - em.flatten(climb.model)))[-em_memory(proposed.nbytes) :]

    def _step(self, tol: float, climb: Climb) -> Climb:
        """One pass, at the proposal or at an extrapolation beyond it."""
        recent = self._remembered(climb)
        last_gain = np.diff(climb.history[-2:]).sum()  # zero at first, and after a failed extrapolation
        extrapolating = 0 < last_gain < SETTLED * climb.model.noise.shape[1] and len(recent) > 1
        model = climb.proposal
        if extrapolating:
            model = em.unflatten(recent[-1][0] + climb.trust * _anderson(recent), model, self.floor)
        likelihood, proposal = -np.inf, model
        with suppress(np.linalg.LinAlgError) if extrapolating else nullcontext():  # the noise may have all but vanished
            likelihood, proposal = self._evaluate(model)
        gain = likelihood - climb.history[-1]
        if not gain >= 0:  # extrapolated too far; after a plain step it can only be rounding, at the maximum
            history = np.append(climb.history, climb.history[-1])
            at_maximum = not extrapolating and gain > -np.inf
            return replace(climb, history=history, trust=climb.trust / 4, converged=bool(at_maximum))
        # A damped step gains little even far from the maximum.
        converged = gain < (tol if climb.trust == 1 else tol / 10)
        converged |= len(climb.history) >= WINDOW and likelihood - climb.history[-WINDOW] < self.negligible
        trust = min(1.0, climb.trust * (2 if extrapolating else 1))
        return Climb(model, proposal, np.append(climb.history, likelihood), recent, trust, bool(converged))


def _anderson(recent: tuple[tuple[Array, Array], ...]) -> Array:
    """From the last proposal to the mix of recent ones whose EM step would be least, were EM linear."""
    proposals, steps = zip(*recent, strict=True)
    changes = np.diff(steps, axis=0)
    lengths = np.maximum(np.linalg.norm(changes, axis=1), 1e-300)
    changes /= lengths[:, None]
    mix = np.linalg.solve(changes @ changes.T + 1e-10 * np.eye(len(changes)), changes @ steps[-1]) / lengths
    extrapolation = sum(share * (old - new) for share, (old, new) in zip(mix, pairwise(proposals), strict=True))
    # An extrapolation against EM's own step aims at a saddle that EM is leaving: leave it faster instead.
    return np.asarray(extrapolation if (extrapolation + steps[-1]) @ steps[-1] > 0 else -extrapolation)


def float32_limit(tol: float, width: int) -> float:
    """The signal-to-noise ratio up to which float32 products give the mean log-likelihood to within `tol`."""
    return min(FLOAT32_SIGNAL_TO, tol / (float(np.finfo(np.float32).eps) * width**0.5))


def _product_type(model: Factors, float32_to: float) -> np.dtype:
    return np.dtype(np.float32 if float32_to and model.signal_to_noise < float32_to else np.float64)


def _kernel(
    expect: Callable[[Rows], em.Expectations], scaling: Scaling, dtype: np.dtype, panel: AnyPanel
) -> em.Expectations:
    return expect(scaled_rows(scaling, panel, dtype))


def streamed(
    blocks: Blocks,
    scaling: Scaling,
    gaps: bool,
    float32_to: float = 0,
    compiled: bool = False,
    accelerated: bool = True,
) -> Callable[[Factors], em.Expectations]:
    """An E-step that is one pass. It multiplies in float32 while the signal-to-noise ratio is under `float32_to`."""

    def expect(model: Factors) -> em.Expectations:
        clusters, width, count = model.loadings.shape
        model = replace(model)  # which keeps what the kernel caches out of the models that the driver holds on to
        dtype = _product_type(model, float32_to)
        unsummed = unsummed_rows((blocks.matrix.shape[0], width), count) if gaps and clusters == 1 else 0
        needs = em_needs(width, count, clusters, gaps, dtype.itemsize, accelerated=accelerated, unsummed=unsummed)
        of_rows = partial(em.expect, model, summed=not unsummed, compiled=compiled)
        return blocks.reduce(partial(_kernel, of_rows, scaling, dtype), needs, "EM")

    return expect


def in_memory(rows: Rows, float32_to: float = 0, compiled: bool = False) -> Callable[[Factors], em.Expectations]:
    """An E-step over rows already at hand."""

    @cache
    def values_as(dtype: np.dtype) -> Rows:
        return replace(rows, values=rows.values.astype(dtype, copy=False))

    def expect(model: Factors) -> em.Expectations:
        clusters, width, count = model.loadings.shape
        model = replace(model)
        dtype = _product_type(model, float32_to)
        step = em_needs(width, count, clusters, rows.observed is not None, dtype.itemsize).panel_rows
        panels = (values_as(dtype).take(slice(start, start + step)) for start in range(0, len(rows), step))
        return reduce(em.Expectations.merge, (em.expect(model, panel, compiled=compiled) for panel in panels))

    return expect
