"""ICA by Picard-O: L-BFGS over rotations of whitened data, preconditioned by a cheap Hessian.

References
----------
Ablin, P., Cardoso, J.-F. and Gramfort, A. (2018). Faster ICA under orthogonal constraint. IEEE International
    Conference on Acoustics, Speech and Signal Processing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.linalg
import scipy.optimize

from scalable_fa.algebra.ica.contrast import SIGNS, Contrast, sweep
from scalable_fa.algebra.lbfgs import Secant, lbfgs_direction
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.solvers.plan.costs import sweep_needs

MEMORY = 7
HALVINGS = 8
MOST_SWITCHES = 30  # a source close to Gaussian could change its prior for ever
GAUSSIAN_LOG_COSH = 0.374567  # the mean of log cosh s for a standard Gaussian s


@dataclass(frozen=True)
class Descent(Storable):
    """The state of a Picard-O search, from which it can resume.

    `contrast` is the objective at `rotation`, and `signs` gives each source's prior. `memory` holds recent pairs of a
    step and the change of gradient that it made. `switches` counts the steps that changed a prior. `stalled` says
    that no step could lower the loss.
    """

    rotation: Array
    contrast: Contrast
    signs: Array
    memory: tuple[tuple[Array, Array], ...] = ()
    iterations: int = 0
    switches: int = 0
    stalled: bool = False

    @property
    def gradient(self) -> Array:
        return self.contrast.gradient(self.signs)

    def within(self, tol: float) -> bool:
        """Whether the search has converged: no entry of the gradient reaches `tol`."""
        return bool(np.abs(self.gradient).max() < tol)


@dataclass(frozen=True)
class Picard:
    """A search for the rotation that makes the whitened rows in `blocks` independent.

    `prior` is "laplace", "uniform", or "auto" to choose for each source.
    """

    blocks: Blocks
    prior: str

    @classmethod
    def on_sample(cls, sample: Panel, prior: str) -> Picard:
        """A search on a sample in memory. It is not exactly white, but its best rotation is as good a start."""
        weights = None if sample.weights is None else Part(sample.weights, in_memory=True)
        matrix = Matrix((Part(sample.values, in_memory=True),), weights)
        return cls(Blocks.local(matrix, sweep_needs(sample.values.shape[1])), prior)

    def begin(self, rotation: Array, warm: Descent | None = None) -> Descent:
        """The state at `rotation`, with the memory of an earlier search `warm` if their priors agree."""
        contrast = self._contrast(rotation)
        signs = self._signs(contrast)
        return Descent(rotation, contrast, signs, warm.memory if warm and (warm.signs == signs).all() else ())

    def run(
        self, start: Callable[[], Descent], tol: float, max_iter: int, checkpoint: Checkpoint | None = None
    ) -> Descent:
        """Step from `start()` until the search converges, stalls or has taken `max_iter` steps."""
        return (checkpoint or Checkpoint()).iterate(
            "picard",
            start,
            self._step,
            lambda state: state.within(tol) or state.stalled or state.iterations >= max_iter,
        )

    def _contrast(self, rotation: Array) -> Contrast:
        """The objective at `rotation`, from one sweep over the rows."""
        return Contrast.of(self.blocks.reduce(partial(sweep, rotation), sweep_needs(len(rotation)), "unmixing"))

    def _signs(self, contrast: Contrast) -> Array:
        """Each source's prior: 1 for Laplace and -1 for uniform."""
        if self.prior == "auto":
            return np.where(contrast.peakedness < 0, -1.0, 1.0)
        return np.full(len(contrast.slope), SIGNS[self.prior])

    def _step(self, state: Descent) -> Descent:
        """The state after one step, which is halved until it pays. Failure, or a new prior, clears the memory."""
        gradient = state.gradient
        loss = state.contrast.loss(state.signs)
        # The rounding error of the loss, below which only the gradient tells.
        rounding = np.finfo(self.blocks.matrix.dtype).eps * len(gradient)
        curvature = state.contrast.curvature(state.signs)
        history = [Secant.of(*pair) for pair in state.memory]
        step = lbfgs_direction(gradient, history, lambda direction: direction / curvature)
        step /= max(1, np.abs(step).max())
        for _ in range(HALVINGS):
            rotation = scipy.linalg.expm(step) @ state.rotation
            contrast = self._contrast(rotation)
            rise = contrast.loss(state.signs) - loss
            after = contrast.gradient(state.signs)
            if rise < 0 or (rise < rounding and np.linalg.norm(after) < np.linalg.norm(gradient)):
                break
            step = step / 2
        else:
            return replace(state, memory=(), iterations=state.iterations + 1, stalled=not state.memory)
        signs = self._signs(contrast) if state.switches < MOST_SWITCHES else state.signs
        if (signs != state.signs).any():
            return Descent(rotation, contrast, signs, (), state.iterations + 1, state.switches + 1)
        memory = state.memory
        change = after - gradient
        if np.vdot(step, change) > 0:
            memory = (*memory, (step, change))
        return Descent(rotation, contrast, signs, memory[-MEMORY:], state.iterations + 1, state.switches)


def best_of_starts(
    picard: Picard, starts: int, tol: float, max_iter: int, generator: np.random.Generator
) -> tuple[Descent, Array]:
    """The run whose sources are least Gaussian, and each one's mean correlation with its match in the other runs."""
    count = picard.blocks.matrix.shape[1]
    rotations = [np.linalg.qr(generator.standard_normal((count, count)))[0] for _ in range(starts)]
    runs = [picard.run(partial(picard.begin, rotation), tol, max_iter) for rotation in rotations]
    best = min(runs, key=lambda run: run.contrast.loss(run.signs) - run.signs.sum() * GAUSSIAN_LOG_COSH)
    agreement = [_matched(np.abs(best.rotation @ run.rotation.T)) for run in runs if run is not best]
    return best, np.mean(agreement, axis=0) if agreement else np.ones(count)


def _matched(similarity: Array) -> Array:
    """The similarity of each row to its partner, under the best one-to-one matching of rows to columns."""
    return np.minimum(similarity[scipy.optimize.linear_sum_assignment(similarity, maximize=True)], 1)
