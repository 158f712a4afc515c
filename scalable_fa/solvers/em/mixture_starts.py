"""Starting points for a mixture, found on a sample in memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import dask.threaded
import numpy as np
from dask.task_spec import Task
from sklearn.cluster import KMeans, kmeans_plusplus

from scalable_fa.algebra.latent.em import NOISE_MODELS, Climb, pooled_noise
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.algebra.types import Array
from scalable_fa.engine.system.blas import blas_threads
from scalable_fa.engine.system.quiet import ignoring
from scalable_fa.solvers.em.driver import EM

SHORT_RUN = (1e-3, 12)  # a tolerance and steps: enough to tell a promising start from a poor one
FINALISTS = 3


@dataclass(frozen=True)
class Trial:
    """EM on the sample, from `start`. The best trial has the highest `score`: (not degenerate, log-likelihood)."""

    start: Factors
    climb: Climb
    score: tuple[bool, float]


@dataclass(frozen=True)
class MixtureStarts:
    """Starting points for a mixture, tried on a sample of `rows`. `whole` says that the sample is all the data.

    A gain in the mean log-likelihood below `least_gain` is not worth another step. `float32_to` and `compiled`
    are those of the trials' E-steps.
    """

    rows: Rows
    whole: bool
    clusters: int
    count: int
    noise_model: str
    floor: Array | float
    threads: int
    bayesian: bool = False
    least_gain: float = 0
    float32_to: float = 0
    compiled: bool = False

    def untried(self, generator: np.random.Generator) -> Factors:
        """The start from one partition by k-means, where there is no room to run EM beside the sample."""
        return self.from_labels(_kmeans(self, int(generator.integers(2**31))))

    def best(self, number: int, generator: np.random.Generator) -> Factors:
        """Try every start briefly and finish the most promising; then try to merge one cluster and split another."""
        seeds = generator.integers(2**31, size=number if self.clusters > 1 else 1).tolist()
        partitions = [PARTITIONS[index % len(PARTITIONS)](self, seed) for index, seed in enumerate(seeds)]
        trials = self._run_trials([self.from_labels(labels) for labels in partitions], *SHORT_RUN)
        best = self._finish([trial.climb.proposal for trial in trials[:FINALISTS]])
        for _ in range(self.clusters if self.clusters > 1 else 0):
            moves = self._split_merge_moves(best.climb.model, generator)
            trial = self._run_trials([self.from_labels(labels) for labels in moves], *SHORT_RUN)[0]
            if trial.score <= (best.score[0], best.score[1] + max(1e-3 if self.whole else 1e-2, self.least_gain)):
                break
            best = max(trial, self._finish([trial.climb.proposal]), key=attrgetter("score"))
        return self._start_of_full_fit(best)

    def given(self, labels: Array, number: int, generator: np.random.Generator) -> Factors:
        """From a partition. Each cluster's own fit has local optima, so other noises and loadings are tried too."""
        model = self.from_labels(labels)
        if NOISE_MODELS[self.noise_model].same_for_features:  # PPCA has none
            return model
        level = np.broadcast_to(model.noise.mean(axis=1, keepdims=True), model.noise.shape).copy()
        wider = replace(self, count=min(self.count + 2, model.noise.shape[1])).from_labels(labels).loadings
        rotations = np.linalg.qr(generator.standard_normal((number, self.clusters, wider.shape[2], self.count)))[0]
        others = [replace(model, loadings=wider @ rotation, noise=level) for rotation in rotations]
        return self._start_of_full_fit(self._finish([model, replace(model, noise=level), *others][:number]))

    def _start_of_full_fit(self, trial: Trial) -> Factors:
        """If the sample is all the data, the full fit repeats the trial, with the user's limits and a history."""
        return trial.start if self.whole else replace(trial.climb.model, uncertainty=None)

    def _finish(self, models: list[Factors]) -> Trial:
        return self._run_trials(models, *((1e-5, 200) if self.whole else (1e-3, 40)))[0]

    def _run_trials(self, models: list[Factors], tol: float, steps: int) -> list[Trial]:
        """Run EM from each model, and sort the best first."""
        em = EM.on_sample(self.rows, self.noise_model, self.floor, self.bayesian, self.float32_to, self.compiled)
        tol = max(tol, self.least_gain)
        keys = [f"start-{index}" for index in range(len(models))]
        graph = {
            key: Task(key, _climb, em, partial(replace, model), tol, steps)
            for key, model in zip(keys, models, strict=True)
        }
        large = self.rows.values.size > 2**17  # on small arrays, threads only queue for the interpreter
        with blas_threads():
            climbs = dask.threaded.get(graph, keys, num_workers=self.threads) if large else dask.get(graph, keys)
        trials = [
            Trial(model, climb, (self._is_nondegenerate(climb.proposal), float(climb.history[-1])))
            for model, climb in zip(models, climbs, strict=True)
        ]
        return sorted(trials, key=attrgetter("score"), reverse=True)

    def _is_nondegenerate(self, model: Factors) -> bool:
        """Whether every cluster has enough rows. One that collapses onto a few can have any likelihood."""
        enough = min(5 * (self.count + 1), len(self.rows) / (4 * self.clusters))
        return bool(model.weights.min() * len(self.rows) >= enough)

    def from_labels(self, labels: Array) -> Factors:
        """Roughly PPCA on each cluster's rows. A cluster with none borrows them all."""
        members = [labels == label for label in range(self.clusters)]
        means = np.empty((self.clusters, self.rows.values.shape[1]))
        residual = np.empty_like(means)
        loadings = np.empty((*means.shape, min(self.count, means.shape[1])))
        for label, some in enumerate(members):
            own = self.rows.take(some) if some.any() else self.rows
            means[label], loadings[label], residual[label] = _approximate_ppca(own, self.count)
        weights = self.rows.weights
        sizes = np.array([max(weights[some].sum(), 1e-3 * weights.mean()) for some in members])
        counts = np.broadcast_to(sizes[:, None], residual.shape)
        residual = np.maximum(residual, 0.1 * sizes @ residual / sizes.sum())
        noise = pooled_noise(counts * residual, counts, self.noise_model, np.maximum(self.floor, 1e-8))
        return Factors(sizes / sizes.sum(), means, loadings, noise)

    def _split_merge_moves(self, model: Factors, generator: np.random.Generator) -> list[Array]:
        """Partitions that merge away the cluster that adds least, and split the worst fitting or the largest."""
        step = max(1, 2**18 // (model.loadings.shape[0] * (self.count + 1) ** 2 + self.rows.values.shape[1]))
        copy = replace(model)
        panels = (self.rows.take(slice(start, start + step)) for start in range(0, len(self.rows), step))
        joint = np.hstack([copy.posterior(panel).log_joint for panel in panels])
        runner_up, labels = np.argsort(joint, axis=0)[-2:]
        each = np.arange(len(labels))
        weights = self.rows.weights
        sizes = np.bincount(labels, weights, self.clusters)
        missed = np.bincount(labels, weights * (joint[labels, each] - joint[runner_up, each]), self.clusters)
        spare = np.argmin(missed if self._is_nondegenerate(model) else sizes)
        misfit = np.bincount(labels, weights * (joint.max(axis=0).mean() - joint[labels, each]), self.clusters)
        remaining = np.where(labels == spare, runner_up, labels)
        moves = []
        for rank in (misfit, sizes):
            crowded = np.argmax(np.where(np.arange(self.clusters) == spare, -np.inf, rank))
            direction = model.loadings[crowded] @ generator.standard_normal(self.count)
            side = (self.rows.values - model.means[crowded]) @ direction
            moves.append(np.where((remaining == crowded) & (side > 0), spare, remaining))
        return moves


def _climb(em: EM, start: Callable[[], Factors], tol: float, steps: int) -> Climb:
    """The end of a run, without the past steps, which are several times the model's size."""
    return replace(em.run(start, tol, steps), recent=())


def _approximate_ppca(rows: Rows, count: int) -> tuple[Array, Array, Array]:
    """The mean, loadings and residual variances of some rows, by a few steps of subspace iteration."""
    share = rows.weights / rows.weights.sum()
    coverage = 1.0 if rows.observed is None else np.maximum(share @ rows.observed, 1e-3)
    mean = share @ rows.values / coverage
    centred = (rows.values - mean) * np.sqrt(share)[:, None]
    if rows.observed is not None:
        centred *= rows.observed / np.sqrt(coverage)
    variance = (centred**2).sum(axis=0)
    width = len(mean)
    basis = np.random.default_rng(0).standard_normal((width, min(count + 4, width)))
    for _ in range(3):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    values, rotation = np.linalg.eigh((projected := centred @ basis).T @ projected)
    values = values[::-1][:count]
    vectors = (basis @ rotation)[:, ::-1][:, :count]
    noise = max(variance.sum() - values.sum(), 0) / max(width - count, 1)
    loadings = vectors * np.sqrt(np.maximum(values - noise, 1e-3 * variance.mean() + 1e-12))
    return mean, loadings, np.maximum(variance - (loadings**2).sum(axis=1), 0.01 * variance)


def _kmeans(starts: MixtureStarts, seed: int, values: Array | None = None) -> Array:
    with ignoring("Number of distinct clusters"):
        means = KMeans(starts.clusters, n_init=1, max_iter=20, random_state=seed)
        return means.fit_predict(starts.rows.values if values is None else values, sample_weight=starts.rows.weights)


def _directions(starts: MixtureStarts, seed: int) -> Array:
    """k-means on the rows' directions from the centre, which a far outlier cannot capture."""
    centred = starts.rows.values - np.median(starts.rows.values[:1001], axis=0)
    return _kmeans(starts, seed, centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-300))


def _random(starts: MixtureStarts, seed: int) -> Array:
    """No geometry at all, for clusters that share a centre and differ in their planes."""
    return np.random.default_rng(seed).permutation(len(starts.rows)) % starts.clusters


def _neighbourhoods(starts: MixtureStarts, seed: int) -> Array:
    """The cells around spread-out rows."""
    values = starts.rows.values
    centres = kmeans_plusplus(values, starts.clusters, sample_weight=starts.rows.weights, random_state=seed)[0]
    return np.argmax(values @ centres.T - (centres**2).sum(axis=1) / 2, axis=1)


PARTITIONS: list[Callable[[MixtureStarts, int], Array]] = [_kmeans, _random, _directions, _neighbourhoods]
