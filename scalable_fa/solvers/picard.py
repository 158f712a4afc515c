"""ICA's search over rotations of whitened data: fixed-point (FastICA) steps, and then Picard-O.

Fixed-point steps are cheap and leave a random start quickly, but they can cycle, and they crawl where the sources are
not independent. Picard-O is L-BFGS, preconditioned by a cheap Hessian, and its loss never rises.

References
----------
Ablin, P., Cardoso, J.-F. and Gramfort, A. (2018). Faster ICA under orthogonal constraint. IEEE International
    Conference on Acoustics, Speech and Signal Processing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.linalg
import scipy.optimize

from scalable_fa.algebra.ica.contrast import PRIORS, Contrast, Priors, fixed_point_sweep, sweep
from scalable_fa.algebra.lbfgs import Secant, lbfgs_direction
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.budget.schedule import Needs, fuse
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.engine.system.blas import blas_threads
from scalable_fa.solvers.plan.ica_costs import sweep_needs

MOST_FIXED_POINT_STEPS = 30
SETTLED = 3e-3  # one less the cosine of a turn so small that Picard-O's steps are the better ones
ROUGH_ROWS = 240  # for each source, on which the first steps are taken if a sample has several times as many
LEAST_VARIANCE = 0.01  # that whitening a sample makes up for. A rare source may be all but absent from it
SHARED_ENTRIES = 2**18  # of a sample, that are worth a thread
MOST_SHARES = 4  # of a sample that has fewer blocks; each thread takes memory
MEMORY = 7
HALVINGS = 8
MOST_SWITCHES = 30  # a source close to Gaussian could change its prior for ever
TRIAL_STEPS = 30  # of a search among the sources that are left mixed
MOST_RETRIES = 4
LEAST_GAIN = 0.1  # in the loss, times sqrt(N), that is worth a new search. Chance gives a source about 0.08


@dataclass(frozen=True)
class Descent(Storable):
    """The state of a Picard-O search, from which it can resume.

    `contrast` is the objective at `rotation`, and `signs` and `skewed` give the `Priors`. `memory` holds recent pairs
    of a step and the change of gradient that it made. `switches` counts the steps that changed a prior. `stalled` says
    that no step could lower the loss.

    While fixed-point steps are being taken, `contrast` holds only derivatives, and `handover` is the gradient from
    which the last of them is taken. After them it is None.
    """

    rotation: Array
    contrast: Contrast
    signs: Array
    memory: tuple[tuple[Array, Array], ...] = ()
    iterations: int = 0
    switches: int = 0
    stalled: bool = False
    skewed: Array | bool = False
    handover: float | None = None

    @property
    def priors(self) -> Priors:
        return Priors(self.signs, np.broadcast_to(self.skewed, self.signs.shape))

    @property
    def loss(self) -> float:
        return float(self.contrast.losses(self.priors).sum())

    @property
    def gradient(self) -> Array:
        return self.contrast.gradient(self.priors)

    @property
    def steepest(self) -> float:
        return float(np.abs(self.gradient).max())

    def within(self, tol: float) -> bool:
        """Whether the search has converged: no entry of the gradient reaches `tol`."""
        return self.handover is None and self.steepest < tol


@dataclass(frozen=True)
class Picard:
    """A search for the rotation that makes the whitened rows in `blocks` independent.

    `prior` is one of `PRIORS`, or "auto" to choose for each source. `compiled` says which kernels sweep.
    """

    blocks: Blocks
    prior: str
    compiled: bool = False

    @classmethod
    def on_sample(cls, sample: Panel, prior: str, compiled: bool = False) -> Picard:
        """A search on a sample in memory, of which each thread takes an equal part."""
        rows, count = sample.values.shape
        weights = None if sample.weights is None else Part(sample.weights, in_memory=True)
        blocks = Blocks.local(Matrix((Part(sample.values, in_memory=True),), weights), sweep_needs(count))
        worth = min(rows * count // SHARED_ENTRIES, MOST_SHARES)
        parts = min(blocks.schedule.threads, max(blocks.schedule.n_blocks, worth))
        chunks = (fuse(None, rows, math.ceil(rows / parts)),)
        return cls(replace(blocks, schedule=replace(blocks.schedule, chunks=chunks)), prior, compiled)

    @property
    def needs(self) -> Needs:
        return sweep_needs(self.blocks.matrix.shape[1], self.blocks.matrix.dtype.itemsize)

    def begin_fixed_point(self, rotation: Array, tol: float, warm: Descent | None = None) -> Descent:
        """The state at `rotation`, with the priors of an earlier search `warm`, for fixed-point steps down to `tol`.

        The rows must be white and centred.
        """
        skewed = warm.priors.skewed if warm else np.full(len(rotation), self.prior == "skewed")
        return self._at_fixed_point(rotation, skewed, tol)

    def begin(self, rotation: Array, warm: Descent | None = None) -> Descent:
        """The state at `rotation`, with the memory of an earlier search `warm` if their priors agree."""
        skewed = warm.priors.skewed if warm else np.ones(len(rotation), bool)
        state = self._with_priors_chosen(rotation, self._contrast(rotation, skewed), skewed)
        return replace(state, memory=warm.memory) if warm and warm.priors.same_as(state.priors) else state

    def run(
        self, start: Callable[[], Descent], tol: float, max_iter: int, checkpoint: Checkpoint | None = None
    ) -> Descent:
        """Step from `start()` until the search converges, stalls or has taken `max_iter` steps."""
        state = (checkpoint or Checkpoint()).iterate(
            "picard",
            start,
            self._step,
            lambda state: state.within(tol) or state.stalled or state.iterations >= max_iter,
        )
        return state if state.handover is None else self._handed_over(state)

    def _contrast(self, rotation: Array, skewed: Array) -> Contrast:
        """The objective at `rotation`, from one sweep over the rows."""
        kernel = partial(sweep, rotation.astype(self.blocks.matrix.dtype), skewed, compiled=self.compiled)
        return Contrast.of(self.blocks.reduce(kernel, self.needs, "unmixing"))

    def _at_fixed_point(self, rotation: Array, skewed: Array, handover: float) -> Descent:
        """A state for a fixed-point step, from one sweep over the rows."""
        kernel = partial(fixed_point_sweep, rotation.astype(self.blocks.matrix.dtype), skewed)
        sums = self.blocks.reduce(kernel, self.needs, "fixed-point step")
        with blas_threads():
            contrast = Contrast.of_fixed_point(sums, rotation)
        return Descent(rotation, contrast, contrast.priors(self.prior, skewed).signs, skewed=skewed, handover=handover)

    def _handed_over(self, state: Descent) -> Descent:
        """The state from which Picard-O goes on where fixed-point steps have got to."""
        return replace(self.begin(state.rotation, state), iterations=state.iterations)

    def _with_priors_chosen(self, rotation: Array, contrast: Contrast, skewed: Array) -> Descent:
        """A new state from a `contrast` that was summed for `skewed`. Any other skewed source costs a sweep."""
        priors = contrast.priors(self.prior)
        if (priors.skewed & ~skewed).any():
            contrast = self._contrast(rotation, priors.skewed)
        return Descent(rotation, contrast, priors.signs, skewed=priors.skewed)

    def _step(self, state: Descent) -> Descent:
        return self._picard_step(state) if state.handover is None else self._fixed_point_step(state, state.handover)

    def _fixed_point_step(self, state: Descent, handover: float) -> Descent:
        """The state after one FastICA step. Picard-O takes over once those have arrived, slowed down or run out."""
        with blas_threads():
            turn = state.contrast.fixed_point_turn(state.priors)
            rotation = turn @ state.rotation
        iterations = state.iterations + 1
        settled = turn.diagonal().min() > 1 - SETTLED  # the gradient is also small among mixtures, far from an answer
        if (settled and state.steepest < handover) or iterations >= MOST_FIXED_POINT_STEPS:
            return self._handed_over(replace(state, rotation=rotation, iterations=iterations))
        # A prior that chance chose for a mixture would keep it mixed.
        evident = state.contrast.clearly_skewed(self.blocks.matrix.shape[0]) | state.priors.skewed
        after = self._at_fixed_point(rotation, state.contrast.priors(self.prior).skewed & evident, handover)
        slow = settled and after.steepest > state.steepest / 2
        return replace(after, iterations=iterations, handover=np.inf if slow else handover)

    def _picard_step(self, state: Descent) -> Descent:
        """The state after one step, which is halved until it pays. Failure, or a new prior, clears the memory."""
        gradient = state.gradient
        priors = state.priors
        # The rounding error of the loss, below which only the gradient tells.
        rounding = np.finfo(self.blocks.matrix.dtype).eps * len(gradient)
        curvature = state.contrast.curvature(priors)
        history = [Secant.of(*pair) for pair in state.memory]
        step = lbfgs_direction(gradient, history, lambda direction: direction / curvature)
        step /= max(1, np.abs(step).max())
        for _ in range(HALVINGS):
            with blas_threads():
                rotation = scipy.linalg.expm(step) @ state.rotation
            contrast = self._contrast(rotation, priors.skewed)
            rise = contrast.losses(priors).sum() - state.loss
            after = contrast.gradient(priors)
            if rise < 0 or (rise < rounding and np.linalg.norm(after) < np.linalg.norm(gradient)):
                break
            step = step / 2
        else:
            return replace(state, memory=(), iterations=state.iterations + 1, stalled=not state.memory)
        if state.switches < MOST_SWITCHES and not contrast.priors(self.prior).same_as(priors):
            switched = self._with_priors_chosen(rotation, contrast, priors.skewed)
            return replace(switched, iterations=state.iterations + 1, switches=state.switches + 1)
        memory = state.memory
        change = after - gradient
        if np.vdot(step, change) > 0:
            memory = (*memory, (step, change))
        return replace(
            state, rotation=rotation, contrast=contrast, memory=memory[-MEMORY:], iterations=state.iterations + 1
        )


def search(
    sample: Panel, rough: Panel | None, prior: str, rotation: Array, tol: float, max_iter: int, compiled: bool
) -> Descent:
    """The descent from `rotation` on a white sample in memory, after fixed-point steps on any `rough`, smaller one.

    A mixture of sources is nearly Gaussian, so "auto" gives it a prior by chance, and a wrong prior keeps it mixed.
    So each prior is then tried on the sources that look Gaussian, for as long as that brings out new ones.
    """
    warm = None
    if rough is not None:
        picard = Picard.on_sample(rough, prior, compiled)
        warm = picard.run(partial(picard.begin_fixed_point, rotation, np.inf), np.inf, max_iter)
        rotation = warm.rotation
    picard = Picard.on_sample(sample, prior, compiled)
    state = picard.run(partial(picard.begin_fixed_point, rotation, tol, warm), tol, max_iter)
    for _ in range(MOST_RETRIES if prior == "auto" else 0):
        turned = _turn_of_gaussian_sources(sample, state, tol, min(max_iter, TRIAL_STEPS), compiled)
        if turned is None:
            break
        again = picard.run(partial(picard.begin, turned), tol, max_iter)
        if again.loss >= state.loss:
            break
        state = again
    return state


def _turn_of_gaussian_sources(sample: Panel, state: Descent, tol: float, steps: int, compiled: bool) -> Array | None:
    """A better rotation, found by giving one prior to all the sources that look Gaussian; or None."""
    size = len(sample.values)
    doubtful = state.contrast.gaussian(size / 2)  # a wider margin, to take in those that are partly separated
    if doubtful.sum() < 2:
        return None
    axes = state.rotation[doubtful]
    among = replace(sample, values=sample.values @ axes.T.astype(sample.values.dtype))
    trials = []
    for prior in PRIORS:
        picard = Picard.on_sample(among, prior, compiled)
        trials.append(picard.run(partial(picard.begin, np.eye(len(axes))), 10 * tol, steps))
    best = min(trials, key=lambda trial: _least_losses(trial.contrast).sum())
    gain = _least_losses(state.contrast)[doubtful].sum() - _least_losses(best.contrast).sum()
    if gain < LEAST_GAIN / np.sqrt(size) or best.contrast.gaussian(size).all():
        return None
    rotation = state.rotation.copy()
    rotation[doubtful] = best.rotation @ axes
    return rotation


def _least_losses(contrast: Contrast) -> Array:
    return contrast.losses(contrast.priors("auto"))


def best_of_starts(
    sample: Panel,
    prior: str,
    starts: int,
    tol: float,
    max_iter: int,
    generator: np.random.Generator,
    compiled: bool = False,
) -> tuple[Descent, Array]:
    """The run whose sources are least Gaussian, and each one's mean correlation with its match in the other runs."""
    rows, count = sample.values.shape
    rotations = [np.linalg.qr(generator.standard_normal((count, count)))[0] for _ in range(starts)]
    white = _whitened_again(sample)
    few = ROUGH_ROWS * count
    rough = _whitened_again(sample.take(generator.permutation(rows)[:few])) if rows >= 3 * few else None
    runs = [search(white, rough, prior, rotation, tol, max_iter, compiled) for rotation in rotations]
    best = min(runs, key=lambda run: run.loss)
    agreement = [_matched(np.abs(best.rotation @ run.rotation.T)) for run in runs if run is not best]
    return best, np.mean(agreement, axis=0) if agreement else np.ones(count)


def _whitened_again(sample: Panel) -> Panel:
    """A sample of white rows, made exactly white by the map that moves them least."""
    values = sample.values
    shares = np.ones(len(values)) if sample.weights is None else sample.weights
    shares = (shares / shares.sum()).astype(values.dtype)
    with blas_threads():
        values = values - shares @ values
        variances, axes = np.linalg.eigh(((values.T * shares) @ values).astype(np.float64))
        whitening = axes / np.sqrt(np.maximum(variances, LEAST_VARIANCE)) @ axes.T
        return replace(sample, values=values @ whitening.astype(values.dtype))


def _matched(similarity: Array) -> Array:
    """The similarity of each row to its partner, under the best one-to-one matching of rows to columns."""
    return np.minimum(similarity[scipy.optimize.linear_sum_assignment(similarity, maximize=True)], 1)
