"""EM for factors that have memory. It starts from the fit without any, and changes only the E-step."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from scalable_fa.algebra.latent import autoregression
from scalable_fa.algebra.latent.baseline import BaselineFit
from scalable_fa.algebra.latent.dynamics import Smoother
from scalable_fa.algebra.latent.em import Expectations
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.em.driver import FLOAT32_SIGNAL_TO
from scalable_fa.solvers.em.one_cluster import GaussianEM, counting_baseline
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.dynamic_costs import DYNAMIC_SWEEPS, smoothing_saving, with_smoothing
from scalable_fa.solvers.plan.em_costs import em_needs, em_saving, unsummed_rows
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Problem, Solution

GUESSING_ROWS = 32_768
GUESSING_SWEEPS = 4


def with_dynamic_sweeps(route: Route, problem: Problem, shape: Shape) -> Route:
    """A route, and then the sweeps that the problem's dynamics take, if it has any."""
    if not problem.em_settings.dynamics:
        return route
    own = _route(problem, shape, problem.count or 1, False, FLOAT)
    return route.followed_by(own.needs[1:], own.passes, route.held, own.saving)


def _route(problem: Problem, shape: Shape, count: int, gaps: bool, item: int) -> Route:
    settings = problem.em_settings
    unsummed = unsummed_rows(shape, count) if gaps else 0
    static = em_needs(shape[1], count, 1, gaps, item, bool(settings.bayesian) and gaps, unsummed=unsummed)
    needs = with_smoothing(static, shape, count, settings.dynamics, settings.timeline)
    saving = DYNAMIC_SWEEPS * (smoothing_saving(shape[0]) + gaps * em_saving(shape, count))
    return Route("em", Marginals(), (Marginals.needs(shape), needs), DYNAMIC_SWEEPS, count, saving=saving)


def with_dynamics(
    problem: Problem, static: Solution[Factors], passes: Passes | None, noise_model: str, floor: Array | float
) -> Solution[Factors]:
    """The solution with the dynamics that a problem asks for, if any, from the `static` one."""
    settings = problem.em_settings
    if not settings.dynamics:
        return static
    passes = require_passes(passes)
    first, scaling = static.first, static.scaling
    start = replace(static.parameters, noise=np.maximum(static.parameters.noise, floor))  # a closed form may go lower
    timeline = settings.timeline
    assert timeline is not None
    gaps = first.features.gaps
    float32 = use_float32(passes.matrix, scaling.gain) and start.signal_to_noise < FLOAT32_SIGNAL_TO
    dtype = np.dtype(np.float32 if float32 else np.float64)
    shape = (passes.shape[0], len(scaling.columns))
    route = _route(problem, shape, start.count, gaps, dtype.itemsize)
    passes.reroute(route)
    summed = not (gaps and unsummed_rows(shape, start.count))

    sweep = partial(passes.blocks.reduce, needs=route.needs[1])

    def smoother_of(model: Factors) -> Smoother:
        return Smoother(scaling, replace(model), timeline, dtype, passes.compiled)

    def expect(model: Factors) -> Expectations:
        smoother = smoother_of(model).after_first_sweep(partial(sweep, label="condensing"))
        return sweep(partial(smoother.expect, summed), label="smoothing")

    def first_guess() -> Factors:
        """The static model with no memory; or for a long record, with that which a few of its stretches show."""
        model = _without_memory(start, settings.dynamics)
        for _ in range(GUESSING_SWEEPS if shape[0] >= 4 * GUESSING_ROWS else 0):
            (lagged,) = sweep(
                partial(smoother_of(model).lagged_in_some, GUESSING_ROWS / shape[0]), label="guessing"
            ).terms
            if lagged[-1, -1] > GUESSING_ROWS / 8:
                model = replace(
                    model, dynamics=autoregression.estimate(lagged, np.eye(model.count), np.zeros(model.count))
                )
        return model

    fit = GaussianEM(first, passes, scaling, noise_model, floor, problem.stopping, settings)
    baseline: BaselineFit | None = static.baseline
    em = fit.driver(counting_baseline(expect, baseline, first.moments.weight), start.uncertainty is not None)
    em = replace(em, threads=passes.blocks.schedule.threads)
    # The rounding of the loadings shifts every row's likelihood alike, and no smaller gain can be told from that.
    rounding = 2 * float32 * float(np.finfo(np.float32).eps) * shape[1] * start.signal_to_noise
    tol = problem.stopping.tolerance(max(fit.sweep_tolerance(start, coarse=True), rounding))
    found = fit.climb(em, first_guess, tol, passes.checkpoint.scoped("dynamics"), static.notes)
    return replace(found, baseline=baseline)


def _without_memory(static: Factors, order: int) -> Factors:
    """A static model with zero dynamics, in the basis in which its factors tell least of each other's past."""
    basis = np.eye(static.count + 1)[None]
    basis[0, :-1, :-1] = np.linalg.eigh((static.loadings[0].T / static.noise[0]) @ static.loadings[0])[1]
    return replace(static.in_basis(basis), dynamics=np.zeros((order, static.count, static.count)))
