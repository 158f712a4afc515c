"""Models that are fitted by EM: a mixture against plain NumPy, and a choice of size against one fit."""

from collections.abc import Callable

import numpy as np
import zarr

from benchmarks import errors, workloads
from benchmarks.contenders import IN_MEMORY_SECONDS
from benchmarks.trial import Trial

CLUSTERS = 20
PLAIN_STEPS = 40
SIZES = range(1, 9)  # that a selection tries


def our_mixture(trial: Trial) -> None:
    import scalable_fa as sfa
    from benchmarks.contenders.ours import _fit

    model = _fit(trial, sfa.MixtureOfFactorAnalyzers(CLUSTERS, trial.n_components, n_init=1))
    trial.judge(_held_out_likelihood, model.score)


def plain_em(trial: Trial) -> None:
    """Load everything, start from k-means and each cluster's PCA, and take EM steps with one noise for all clusters."""
    from scipy.special import logsumexp
    from sklearn.cluster import KMeans
    from sklearn.utils.extmath import randomized_svd

    floor = workloads.load_reference(trial.store)["floor"]
    count = trial.n_components

    def fit() -> tuple:
        values = zarr.open_array(trial.path, mode="r")[:].astype(float)
        labels = KMeans(CLUSTERS, n_init=1, random_state=0).fit_predict(values)
        coefficients = np.empty((CLUSTERS, count + 1, values.shape[1]))
        residual = np.zeros(values.shape[1])
        for cluster, own in enumerate(coefficients):
            members = values[labels == cluster]
            own[-1] = members.mean(axis=0)
            members -= own[-1]
            _, singular, axes = randomized_svd(members, count, n_iter=2, random_state=0)
            own[:-1] = axes * singular[:, None] / np.sqrt(len(members))
            residual += (members**2).sum(axis=0) - singular**2 @ axes**2
        model = (np.bincount(labels) / len(labels), coefficients, np.maximum(residual / len(values), floor))
        squares = np.einsum("nd,nd->d", values, values)
        for _ in range(PLAIN_STEPS):
            model = _em_step(model, values, squares, floor)
        return model

    model = trial.time(fit)

    def score(values: np.ndarray) -> float:
        return logsumexp(_posterior(model, values)[0], axis=0).mean() - (values**2 @ (1 / model[2])).mean() / 2

    trial.judge(_held_out_likelihood, score)


def _posterior(model: tuple, values: np.ndarray) -> tuple:
    """The log joint (K, n) but for the term that all clusters share, and the factors' means and covariances.

    A model is its weights (K), each cluster's loadings and then its mean (K, L + 1, D), and the noise (D).
    """
    weights, coefficients, noise = model
    clusters, order, width = coefficients.shape
    weighted = coefficients / noise
    second = weighted @ coefficients.mT
    linear = (weighted.reshape(-1, width) @ values.T).reshape(clusters, order, -1)
    covariance = np.linalg.inv(np.eye(order - 1) + second[:, :-1, :-1])
    projected = linear[:, :-1] - second[:, :-1, -1:]
    means = covariance @ projected
    constant = np.linalg.slogdet(covariance)[1] - second[:, -1, -1] - np.log(2 * np.pi * noise).sum()
    joint = (np.log(weights) + constant / 2)[:, None] + linear[:, -1] + np.einsum("kln,kln->kn", means, projected) / 2
    return joint, means, covariance


def _em_step(model: tuple, values: np.ndarray, squares: np.ndarray, floor: np.ndarray) -> tuple:
    """One step of Ghahramani and Hinton's EM, in two large products."""
    joint, means, covariance = _posterior(model, values)
    shares = np.exp(np.maximum(joint - joint.max(axis=0), -200))  # subnormal numbers would slow the product
    shares /= shares.sum(axis=0)
    sizes = shares.sum(axis=1)
    augmented = np.concatenate([means, np.ones_like(shares)[:, None]], axis=1)
    weighted = augmented * shares[:, None]
    cross = (weighted.reshape(-1, len(values)) @ values).reshape(model[1].shape)
    second = weighted @ augmented.mT
    second[:, :-1, :-1] += sizes[:, None, None] * covariance
    coefficients = np.linalg.solve(second, cross)
    noise = (squares - np.einsum("kld,kld->d", coefficients, cross)) / len(values)
    return sizes / len(values), coefficients, np.maximum(noise, floor)


def _held_out_likelihood(score: Callable, reference: dict) -> errors.Error:
    return "held-out log-likelihood", float(score(reference["held_out"].astype(float)))


def our_selection(trial: Trial) -> None:
    import scalable_fa as sfa

    _time_on_record(trial, lambda data: sfa.select(sfa.PPCA(), data, "impute", n_components=SIZES).best)


def our_fit(trial: Trial) -> None:
    import scalable_fa as sfa

    _time_on_record(trial, lambda data: sfa.PPCA(trial.n_components).fit(data))


def _time_on_record(trial: Trial, fit: Callable) -> None:
    data = zarr.open_array(trial.path, mode="r")[:]
    fit(data)  # the first call's imports would be most of the time
    trial.judge(errors.filled_values, trial.time(lambda: fit(data), IN_MEMORY_SECONDS).impute(data))
