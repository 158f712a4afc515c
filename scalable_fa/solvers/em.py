"""The one EM driver: SQUAREM extrapolation with a guard that keeps the likelihood from falling.

SQUAREM is from Varadhan and Roland (2008).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from scalable_fa.algebra import em
from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.panel import Panel, Rows, Scaling
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.costs import em_needs


@dataclass(frozen=True)
class Climb(Storable):
    """The best `model` so far, whose mean log-likelihood ends `history`, and the M-step's `proposal` from it.

    `before` is the model of which `model` was the plain EM step, if it was; the three then give a direction.
    """

    model: Factors
    proposal: Factors
    history: Array
    before: Factors | None = None
    stride: float = 4.0
    converged: bool = False


@dataclass(frozen=True)
class EM:
    """A likelihood to climb: an E-step over all rows, their total weight, and the constraints on the noise."""

    expect: Callable[[Factors], em.Expectations]
    weight: float
    noise_model: str
    floor: float

    def run(
        self, start: Callable[[], Factors], tol: float, max_iter: int, checkpoint: Checkpoint | None = None
    ) -> Climb:
        checkpoint = checkpoint or Checkpoint()

        def first() -> Climb:
            model = checkpoint.once("start", start)
            likelihood, proposal = self._evaluate(model)
            return Climb(model, proposal, np.array([likelihood]))

        return checkpoint.iterate(
            "em",
            first,
            partial(self._step, tol),
            lambda climb: climb.converged or len(climb.history) >= max_iter,
        )

    def _evaluate(self, model: Factors) -> tuple[float, Factors]:
        found = self.expect(model)
        return found.log_likelihood / self.weight, em.maximize(found, model, self.noise_model, self.floor)

    def _step(self, tol: float, climb: Climb) -> Climb:
        """One pass, at the proposal or at a leap beyond it."""
        leap, stride = self._extrapolate(climb)
        model = leap or climb.proposal
        likelihood, proposal = self._evaluate(model)
        gain = likelihood - climb.history[-1]
        if not gain >= 0:  # a leap too far; after a plain step it can only be rounding, at the top
            history = np.append(climb.history, climb.history[-1])
            converged = leap is None and bool(np.isfinite(gain))
            return replace(
                climb, history=history, before=None, stride=max(2.0, climb.stride / 4), converged=converged
            )
        before = None if leap else climb.model
        return Climb(
            model,
            proposal,
            np.append(climb.history, likelihood),
            before,
            stride,
            leap is None and bool(gain < tol),
        )

    def _extrapolate(self, climb: Climb) -> tuple[Factors | None, float]:
        if climb.before is None:
            return None, climb.stride
        origin, middle = em.flatten(climb.before), em.flatten(climb.model)
        step = middle - origin
        bend = em.flatten(climb.proposal) - middle - step
        length = min(float(np.linalg.norm(step) / max(float(np.linalg.norm(bend)), 1e-300)), climb.stride)
        if length < 1.2:  # plain EM is fast here, and its gain is the one that tells when to stop
            return None, climb.stride
        leap = em.unflatten(origin + 2 * length * step + length**2 * bend, climb.model, self.floor)
        return leap, climb.stride * (4 if length == climb.stride else 1)


def _kernel(scaling: Scaling, model: Factors, panel: Panel) -> em.Expectations:
    return em.expect(model, scaling.rows(panel.weighted())[0])


def streamed(blocks: Blocks, scaling: Scaling, gaps: bool) -> Callable[[Factors], em.Expectations]:
    """An E-step that is one pass."""

    def expect(model: Factors) -> em.Expectations:
        clusters, width, count = model.loadings.shape
        # The copy keeps what the kernel caches out of the models that the driver holds on to.
        return blocks.reduce(
            partial(_kernel, scaling, replace(model)), em_needs(width, count, clusters, gaps), "EM"
        )

    return expect


def in_memory(rows: Rows) -> Callable[[Factors], em.Expectations]:
    """An E-step over rows already at hand."""

    def expect(model: Factors) -> em.Expectations:
        clusters, width, count = model.loadings.shape
        step, copy = em_needs(width, count, clusters, rows.observed is not None).panel_rows, replace(model)
        parts = (
            em.expect(copy, rows.take(slice(start, start + step))) for start in range(0, len(rows), step)
        )
        return reduce(em.Expectations.merge, parts)

    return expect
