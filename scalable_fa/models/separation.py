"""The two stages of ICA: reducing the data to white dimensions, and rotating those to independence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalable_fa.algebra.inference import Projection
from scalable_fa.algebra.panel import Panel, Scaling
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.budget import Needs
from scalable_fa.engine.costs import sweep_needs
from scalable_fa.models.components import Components, cut_to_rank
from scalable_fa.models.estimation import Stopping, fit_diagonal, leading_spectrum
from scalable_fa.models.training import Training
from scalable_fa.solvers.krylov import streamed_product
from scalable_fa.solvers.picard import Descent, Picard, best_of_starts
from scalable_fa.solvers.sampling import choose_rows, in_order, pick

WARM_ROWS = 2**15  # on which a rotation is found before all rows refine it


@dataclass(frozen=True)
class Whitener(Storable):
    """`whitening` (L, D) takes scaled rows to unit covariance, `colouring` (L, D) takes them back."""

    scaling: Scaling
    whitening: Array
    colouring: Array
    noise: Array
    converged: bool


def reduce_by_pca(training: Training, wanted: Components) -> Whitener:
    # When everything is kept the scale is free, and only on the correlation scale do tesla survive beside volts.
    everything = wanted is None or wanted == len(training.features.varying)
    scaling = training.features.correlation() if everything else training.features.isotropic(training.features.varying)
    found = leading_spectrum(training, scaling, wanted, Stopping())
    spectrum, width = found.spectrum, len(scaling.columns)
    axes, deviations = (
        spectrum.vectors * canonical_signs(spectrum.vectors)[:, None],
        np.sqrt(spectrum.values)[:, None],
    )
    noise = np.full(width, spectrum.rest / max(width - len(axes), 1))
    return Whitener(scaling, axes / deviations, axes * deviations, noise, found.converged)


def reduce_by_fa(training: Training, wanted: Components) -> Whitener:
    """Bartlett's scores, which are unbiased for the factors, whitened."""
    scaling, climb = training.features.correlation(), fit_diagonal(training, wanted, 1e-6, Stopping())
    model = climb.model.canonical(np.ones(len(scaling.columns)))
    loadings, noise = model.loadings[0].T, model.noise[0]
    information = (loadings**2 / noise).sum(axis=1)
    count = cut_to_rank(len(loadings), max(1, int((information > 1e-8).sum())), training)
    loadings = loadings[:count]
    bartlett = loadings / noise / information[:count, None]
    if training.route.form == "sketch":
        covariance = (
            streamed_product(training.stream, scaling, training.moments.weight, count)(bartlett, False) @ bartlett.T
        )
    else:
        scatter = training.covariance(scaling).matrix
        covariance = (
            bartlett @ scatter @ bartlett.T
            if training.route.form == "gram"
            else (bartlett @ scatter.T) @ (scatter @ bartlett.T)
        )
    root = np.linalg.cholesky(covariance)
    return Whitener(scaling, np.linalg.solve(root, bartlett), root.T @ loadings, noise, climb.converged)


def separate(
    training: Training, white: Whitener, prior: str, starts: int, max_samples: int | None, stopping: Stopping
) -> tuple[Descent, Array, bool]:
    """The rotation, each source's stability over the starts, and whether it converged. It reads the input once."""
    blocks, count, checkpoint = training.stream, len(white.whitening), training.checkpoint
    rows, single = blocks.matrix.shape[0], training.single(white.scaling) and _spread(white) < 100
    project = partial(_project, Projection(white.scaling, white.whitening, single=single))
    needs, tol = (
        Needs(16 * blocks.matrix.shape[1], panel=4 * 2**20),
        stopping.tolerance(1e-5 if single else 1e-7),
    )
    usable = training.moments.size / rows  # rows that are left out must not count against the sample
    chosen = choose_rows(rows, int(np.ceil((max_samples or WARM_ROWS) / usable)), training.seeded(2))
    if max_samples is not None and max_samples < training.moments.size:
        sample = checkpoint.once(
            "sample", lambda: blocks.reduce(partial(_pick_projected, project, chosen), needs, "sampling")
        )
        sample = _usable(sample).take(slice(max_samples))
        if len(sample.values) <= count:
            raise ValueError(
                f"max_samples={max_samples} is too few to separate {count} sources. Use some hundreds for each."
            )
        picard = Picard.on_sample(sample, prior)
    else:
        assert training.strategy is not None
        reduced = blocks.derive(
            project, count, needs, np.float32 if single else np.float64, training.strategy.held_on_disk
        )
        picard, sample = Picard(reduced, prior), None

    def warm_up() -> tuple[Descent, Array]:
        some = sample or _usable(picard.blocks.reduce(partial(pick, chosen), sweep_needs(count), "sampling"))
        return best_of_starts(
            Picard.on_sample(some, prior), starts, max(tol, 1e-4), stopping.max_iter, training.seeded(3)
        )

    warm, stability = checkpoint.once("warm-up", warm_up)
    descent = picard.run(lambda: picard.begin(warm.rotation, warm), tol, stopping.max_iter, checkpoint)
    converged = descent.within(tol) or (descent.stalled and descent.within(1e-5))
    return replace(descent, iterations=descent.iterations or warm.iterations), stability, converged


def _spread(white: Whitener) -> float:
    """How much whitening can magnify the rounding of float32 products."""
    lengths = np.linalg.norm(white.colouring, axis=1)
    return float(lengths.max() / lengths.min())


def _project(projection: Projection, panel: Panel) -> Array:
    """A row of weight zero is left out, whatever it holds."""
    if panel.weights is None:
        return projection(panel)
    scores = np.full((len(panel.values), len(projection.matrix)), np.nan)
    scores[panel.weights > 0] = projection(panel.weighted())
    return scores


def _pick_projected(project: Callable[[Panel], Array], chosen: Array, panel: Panel) -> Panel:
    some = pick(chosen, panel)
    return replace(some, values=project(some))


def _usable(sample: Panel) -> Panel:
    return in_order(sample.take(~np.isnan(sample.values[:, 0])))
