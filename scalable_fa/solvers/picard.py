"""ICA by Picard-O (Ablin, Cardoso and Gramfort, 2018): L-BFGS over rotations, preconditioned by a cheap Hessian."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.linalg
import scipy.optimize

from scalable_fa.algebra.contrast import SIGNS, Contrast, sweep
from scalable_fa.algebra.panel import Panel
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.solvers.costs import sweep_needs

MEMORY = 7
HALVINGS = 8
MOST_SWITCHES = 30  # a source close to Gaussian could change its prior for ever


@dataclass(frozen=True)
class Descent(Storable):
    """A rotation with its contrast, each source's prior as a sign, and recent (step, change of gradient) pairs."""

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
        return bool(np.abs(self.gradient).max() < tol)


@dataclass(frozen=True)
class Picard:
    """Descent on whitened rows, held as `blocks`."""

    blocks: Blocks
    prior: str

    @classmethod
    def on_sample(cls, sample: Panel, prior: str) -> Picard:
        """A sample is not exactly white, but its best rotation is as good a start."""
        weights = None if sample.weights is None else Part(sample.weights, in_memory=True)
        matrix = Matrix((Part(sample.values, in_memory=True),), weights)
        return cls(Blocks.local(matrix, sweep_needs(sample.values.shape[1])), prior)

    def begin(self, rotation: Array, warm: Descent | None = None) -> Descent:
        contrast = self._contrast(rotation)
        signs = self._signs(contrast)
        return Descent(rotation, contrast, signs, warm.memory if warm and (warm.signs == signs).all() else ())

    def run(
        self, start: Callable[[], Descent], tol: float, max_iter: int, checkpoint: Checkpoint | None = None
    ) -> Descent:
        return (checkpoint or Checkpoint()).iterate(
            "picard",
            start,
            self._step,
            lambda state: state.within(tol) or state.stalled or state.iterations >= max_iter,
        )

    def _contrast(self, rotation: Array) -> Contrast:
        return Contrast.of(self.blocks.reduce(partial(sweep, rotation), sweep_needs(len(rotation)), "unmixing"))

    def _signs(self, contrast: Contrast) -> Array:
        if self.prior == "auto":
            return np.where(contrast.peakedness < 0, -1.0, 1.0)
        return np.full(len(contrast.slope), SIGNS[self.prior])

    def _step(self, state: Descent) -> Descent:
        gradient, loss = state.gradient, state.contrast.loss(state.signs)
        blur = np.finfo(self.blocks.matrix.dtype).eps * len(
            gradient
        )  # of the loss, below which only the gradient tells
        step = _direction(gradient, state.contrast.curvature(state.signs), state.memory)
        step /= max(1, np.abs(step).max())
        for _ in range(HALVINGS):
            rotation = scipy.linalg.expm(step) @ state.rotation
            contrast = self._contrast(rotation)
            rise, after = contrast.loss(state.signs) - loss, contrast.gradient(state.signs)
            if rise < 0 or (rise < blur and np.linalg.norm(after) < np.linalg.norm(gradient)):
                break
            step = step / 2
        else:
            return replace(state, memory=(), iterations=state.iterations + 1, stalled=not state.memory)
        signs = self._signs(contrast) if state.switches < MOST_SWITCHES else state.signs
        if (signs != state.signs).any():
            return Descent(rotation, contrast, signs, (), state.iterations + 1, state.switches + 1)
        pair = ((step, after - gradient),) if np.vdot(step, after - gradient) > 0 else ()
        return Descent(
            rotation, contrast, signs, (*state.memory, *pair)[-MEMORY:], state.iterations + 1, state.switches
        )


def _direction(gradient: Array, curvature: Array, memory: tuple[tuple[Array, Array], ...]) -> Array:
    """L-BFGS's two loops."""
    direction, shares = -gradient, []
    for step, change in reversed(memory):
        shares.append(np.vdot(step, direction) / np.vdot(step, change))
        direction = direction - shares[-1] * change
    direction = direction / curvature
    for (step, change), share in zip(memory, reversed(shares), strict=True):
        direction = direction + (share - np.vdot(change, direction) / np.vdot(step, change)) * step
    return direction


def best_of_starts(
    picard: Picard, starts: int, tol: float, max_iter: int, generator: np.random.Generator
) -> tuple[Descent, Array]:
    """The run whose sources are least Gaussian, and each one's mean correlation with its match in the other runs."""
    count = picard.blocks.matrix.shape[1]
    rotations = [np.linalg.qr(generator.standard_normal((count, count)))[0] for _ in range(starts)]
    runs = [picard.run(partial(picard.begin, rotation), tol, max_iter) for rotation in rotations]
    best = min(
        runs, key=lambda run: run.contrast.loss(run.signs) - run.signs.sum() * 0.374567
    )  # E log cosh of a Gaussian
    agreement = [_matched(np.abs(best.rotation @ run.rotation.T)) for run in runs if run is not best]
    return best, np.mean(agreement, axis=0) if agreement else np.ones(count)


def _matched(similarity: Array) -> Array:
    return np.minimum(similarity[scipy.optimize.linear_sum_assignment(similarity, maximize=True)], 1)
