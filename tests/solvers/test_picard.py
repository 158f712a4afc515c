from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra.ica.contrast import Contrast, Priors, fixed_point_sweep, sweep
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.picard import MOST_FIXED_POINT_STEPS, Picard, best_of_starts


def mixed(peaked, flat, gaussian=0, rows=3000):
    """White rows, and the rotation that takes them back to their sources: first the peaked, then the flat."""
    generator = np.random.default_rng(0)
    sources = np.c_[
        generator.laplace(size=(rows, peaked)),
        generator.uniform(-1, 1, (rows, flat)),
        generator.normal(size=(rows, gaussian)),
    ]
    left, _, right = np.linalg.svd((sources - sources.mean(axis=0)) / sources.std(axis=0), full_matrices=False)
    rotation = np.linalg.qr(generator.normal(size=right.shape))[0]
    return np.sqrt(rows) * left @ right @ rotation, rotation


def picard_on(values, prior="auto", weights=None):
    return Picard.on_sample(Panel(values, np.arange(len(values)), weights), prior)


def descend(picard, count, tol=1e-8, max_iter=100, checkpoint=None):
    return picard.run(partial(picard.begin, np.eye(count)), tol, max_iter, checkpoint)


@pytest.mark.parametrize(("prior", "peaked", "flat"), [("laplace", 4, 0), ("uniform", 0, 4), ("auto", 2, 2)])
def test_planted_sources_and_their_priors_are_found_in_few_steps(prior, peaked, flat):
    values, truth = mixed(peaked, flat)
    descent = descend(picard_on(values, prior), 4)
    match = np.abs(descent.rotation @ truth.T)
    assert descent.within(1e-8)
    assert descent.iterations <= 25
    assert_allclose(descent.rotation @ descent.rotation.T, np.eye(4), atol=1e-12)
    assert match.max(axis=0).min() > 0.995
    assert_array_equal(descent.signs[match.argmax(axis=0)], [1] * peaked + [-1] * flat)


def test_two_sources_reach_the_least_loss_over_all_angles():
    values, _ = mixed(2, 0, rows=300)

    def loss(angle):
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        return np.log(np.cosh(values @ turn)).mean(axis=0).sum()

    rough = min(np.linspace(0, np.pi / 2, 50), key=loss)
    least = scipy.optimize.minimize_scalar(loss, (rough - 0.05, rough, rough + 0.05)).fun
    descent = descend(picard_on(values, "laplace"), 2)
    assert descent.contrast.log_cosh.sum() == pytest.approx(least, abs=1e-12)


def test_the_gradient_is_the_slope_of_the_loss_under_every_prior():
    rng = np.random.default_rng(0)
    panel = Panel(rng.exponential(size=(200, 4)) - 0.9, np.arange(200), rng.random(200))
    priors = Priors(np.array([1.0, -1, 1, -1]), np.array([False, False, True, True]))
    step = 1e-6 * rng.normal(size=(4, 4))
    step -= step.T
    back, here, on = (Contrast.of(sweep(scipy.linalg.expm(size * step), priors.skewed, panel)) for size in (-1, 0, 1))
    change = (on.losses(priors) - back.losses(priors)).sum() / 2
    assert_allclose(np.vdot(here.gradient(priors), step), change, rtol=1e-6)


def test_the_loss_never_rises_and_memory_saves_steps_where_sources_are_nearly_gaussian():
    picard = picard_on(mixed(2, 0, gaussian=4, rows=200)[0], "laplace")
    states = [picard.begin(np.eye(6))]
    while not states[-1].within(1e-7) and len(states) < 60:
        states.append(picard.run(lambda: states[-1], 0, len(states)))
    assert states[-1].within(1e-7)
    assert np.diff([state.loss for state in states]).max() < 1e-14
    forgetful = states[0]
    for steps in range(1, len(states)):
        forgetful = picard.run(partial(replace, forgetful, memory=()), 0, steps)
    assert not forgetful.within(1e-7)


def test_weights_are_repeated_rows_and_rows_of_nan_are_left_out():
    values, _ = mixed(2, 1, rows=600)
    repeats = np.arange(600) % 3
    padded = np.r_[values, np.full((5, 3), np.nan)]
    weighted = descend(picard_on(padded, weights=np.r_[repeats, np.ones(5)]), 3)
    assert_allclose(weighted.rotation, descend(picard_on(values.repeat(repeats, axis=0)), 3).rotation, atol=1e-6)


def test_a_descent_cut_short_goes_on_from_its_checkpoint(tmp_path):
    picard = picard_on(mixed(2, 2)[0])
    short = descend(picard, 4, max_iter=2, checkpoint=Checkpoint(tmp_path))
    assert (short.iterations, short.within(1e-8)) == (2, False)
    resumed = picard.run(lambda: pytest.fail("It started again."), 1e-8, 100, Checkpoint(tmp_path))
    assert_allclose(resumed.rotation, descend(picard, 4).rotation, atol=1e-10)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_fixed_point_sweep_gives_the_derivatives_of_a_whole_one(weighted):
    rng = np.random.default_rng(0)
    values = rng.exponential(size=(200, 4))
    weights = rng.random(200) if weighted else None
    values -= np.average(values[1:], axis=0, weights=weights[1:] if weighted else None)
    values[0] = np.nan
    panel = Panel(values, np.arange(200), weights)
    priors = Priors(np.array([1.0, -1, 1, -1]), np.array([False, False, True, True]))
    rotation = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    whole = Contrast.of(sweep(rotation, priors.skewed, panel))
    quick = Contrast.of_fixed_point(fixed_point_sweep(rotation, priors.skewed, panel), rotation)
    assert_allclose(quick.gradient(priors), whole.gradient(priors), atol=1e-12)
    assert_allclose([quick.peakedness, quick.asymmetry], [whole.peakedness, whole.asymmetry], atol=1e-12)


def test_a_fixed_point_step_is_fasticas():
    values, _ = mixed(2, 2)
    picard = picard_on(values)
    found = picard.run(partial(picard.begin_fixed_point, np.eye(4), 1e-8), 1e-8, 1)
    score = np.tanh(values)
    expected = scipy.linalg.polar(score.T @ values / len(values) - np.diag((1 - score**2).mean(axis=0)))[0]
    assert_allclose(np.abs(found.rotation @ expected.T), np.eye(4), atol=1e-10)
    assert_allclose(found.contrast.kurtosis, ((values @ found.rotation.T) ** 4).mean(axis=0) - 3)


def test_picard_finishes_where_fixed_point_steps_cycle():
    picard = picard_on(mixed(2, 0, gaussian=10, rows=300)[0])
    descent = picard.run(partial(picard.begin_fixed_point, np.eye(12), 1e-7), 1e-7, 300)
    assert descent.iterations > MOST_FIXED_POINT_STEPS
    assert descent.within(1e-7)


def test_fixed_point_steps_do_not_settle_where_a_given_prior_fits_worst():
    values, truth = mixed(0, 2)
    picard = picard_on(values, "laplace")
    descent = picard.run(partial(picard.begin_fixed_point, np.eye(2), 1e-7), 1e-7, 100)
    assert_allclose(np.abs(descent.rotation @ truth.T), 0.5**0.5, atol=0.05)


def test_fixed_point_steps_go_on_from_their_checkpoint(tmp_path):
    picard = picard_on(mixed(2, 2)[0])
    start = partial(picard.begin_fixed_point, np.eye(4), 1e-8)
    assert not picard.run(start, 1e-8, 2, Checkpoint(tmp_path)).within(1e-8)
    resumed = picard.run(lambda: pytest.fail("It started again."), 1e-8, 100, Checkpoint(tmp_path))
    assert_array_equal(resumed.rotation, picard.run(start, 1e-8, 100).rotation)


def test_starts_agree_on_real_sources_and_not_on_gaussian_ones():
    values, truth = mixed(1, 1, gaussian=6, rows=2000)
    best, stability = best_of_starts(Panel(values, np.arange(2000)), "auto", 4, 1e-5, 100, np.random.default_rng(0))
    real = np.abs(best.rotation @ truth[:2].T).argmax(axis=0)
    assert stability[real].min() > 0.99
    assert np.delete(stability, real).min() < 0.95


def test_the_best_start_is_the_least_gaussian():
    values, _ = mixed(3, 0)

    def loss(starts):
        best, _ = best_of_starts(Panel(values, np.arange(3000)), "laplace", starts, 1e-5, 0, np.random.default_rng(0))
        return np.log(np.cosh(values @ best.rotation.T)).mean()

    losses = [loss(starts) for starts in (1, 4, 16)]  # with no steps, each is the best of its random rotations
    assert losses[0] >= losses[1] >= losses[2]
    assert losses[0] > losses[2]
