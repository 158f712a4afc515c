"""Data drawn from known models, with the answers that a fit should give."""

import numpy as np
from scipy import linalg, signal, special
from sklearn.decomposition import FactorAnalysis

Reference = dict[str, np.ndarray]

_SLAB = 8192
JUDGED_ROWS = 4096


def linear(shape: tuple[int, int], n_components: int, decimals: int | None = None) -> tuple[np.ndarray, Reference]:
    """Draw x = Wz + mu + noise, with unit-variance Laplace sources, and round it to any `decimals`."""
    rng = np.random.default_rng(0)
    n_samples, n_features = shape
    mixing = rng.normal(size=(n_features, n_components)) * 0.85 ** np.arange(n_components)
    noise = rng.uniform(0.2, 2, n_features)
    sources = rng.laplace(scale=0.5**0.5, size=(n_samples, n_components))

    data = rng.standard_normal(shape, dtype=np.float32)
    data *= np.sqrt(noise).astype(np.float32)
    data += sources.astype(np.float32) @ mixing.T.astype(np.float32)
    data += rng.uniform(-5, 5, n_features).astype(np.float32)
    if decimals is not None:
        data = data.round(decimals)

    solve = _tall_answers if n_samples > n_features else _wide_answers
    return data, {"mixing": mixing, "planted_noise": noise, **solve(data, n_components)}


def gappy(shape: tuple[int, int], n_components: int) -> tuple[np.ndarray, Reference]:
    """Draw linear data and hide a fifth of it. The answers are those of the complete data."""
    data, reference = linear(shape, n_components)
    data[np.random.default_rng(1).random(shape) < 0.2] = np.nan
    return data, reference


def mixture(shape: tuple[int, int], n_components: int, n_clusters: int) -> tuple[np.ndarray, Reference]:
    """Draw from equally likely factor analysers that share their noise."""
    rng = np.random.default_rng(0)
    n_samples, n_features = shape
    loadings = rng.normal(scale=0.5, size=(n_clusters, n_components, n_features))
    means = rng.normal(scale=0.25, size=(n_clusters, n_features))
    noise = rng.uniform(0.5, 1.5, n_features)
    labels = rng.integers(n_clusters, size=n_samples)

    data = (rng.normal(size=shape) * np.sqrt(noise)).astype(np.float32)
    for cluster in range(n_clusters):
        rows = labels == cluster
        data[rows] += rng.normal(size=(rows.sum(), n_components)) @ loadings[cluster] + means[cluster]

    densities = [_log_density(data, mean, w.T @ w + np.diag(noise)) for mean, w in zip(means, loadings, strict=True)]
    return data, {"log_likelihood": special.logsumexp(densities, axis=0, b=1 / n_clusters).mean()}


def _log_density(data: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    root = linalg.cholesky(covariance, lower=True)
    white = linalg.solve_triangular(root, (data - mean).T, lower=True, overwrite_b=True)
    distance = np.einsum("ij,ij->j", white, white)
    return -0.5 * (distance + len(mean) * np.log(2 * np.pi)) - np.log(root.diagonal()).sum()


def _tall_answers(data: np.ndarray, n_components: int) -> Reference:
    mean = data.mean(axis=0, dtype=np.float64)
    slabs = (data[start : start + _SLAB] - mean for start in range(0, len(data), _SLAB))
    scatter = sum(slab.T @ slab for slab in slabs)
    values, vectors = linalg.eigh(scatter)
    return {
        "singular_values": np.sqrt(values[::-1][:n_components]),
        "axes": vectors.T[::-1][:n_components],
        "fitted_noise": _converged_noise(scatter / len(data), n_components),
    }


def _wide_answers(data: np.ndarray, n_components: int) -> Reference:
    gram = np.zeros((len(data), len(data)))
    for start in range(0, data.shape[1], _SLAB):
        slab = data[:, start : start + _SLAB].astype(np.float64)
        slab -= slab.mean(axis=0)
        gram += slab @ slab.T
    return {"singular_values": np.sqrt(linalg.eigvalsh(gram)[::-1][:n_components])}


def _converged_noise(covariance: np.ndarray, n_components: int) -> np.ndarray:
    # The fit depends on the covariance alone, so 2D rows that share it stand in for all the data.
    half = linalg.cholesky(covariance) * np.sqrt(len(covariance))
    model = FactorAnalysis(n_components, svd_method="lapack", tol=1e-7, max_iter=10_000)
    return model.fit(np.vstack([half, -half])).noise_variance_


def series(shape: tuple[int, int], n_components: int) -> tuple[np.ndarray, Reference]:
    """Draw from factors that each remember their last value, and hide 30% of the entries and 5% of the rows."""
    rng = np.random.default_rng(0)
    persistence = np.linspace(0.95, 0.6, n_components)
    shocks = rng.normal(size=(n_components, shape[0])) * np.sqrt(1 - persistence**2)[:, None]
    factors = np.array([signal.lfilter([1], [1, -each], own) for each, own in zip(persistence, shocks, strict=True)])
    data = rng.standard_normal(shape, dtype=np.float32) * np.sqrt(rng.uniform(0.5, 2, shape[1])).astype(np.float32)
    data += factors.T.astype(np.float32) @ rng.normal(size=(n_components, shape[1])).astype(np.float32)
    hidden = (rng.random(shape, dtype=np.float32) < 0.3) | (rng.random((shape[0], 1)) < 0.05)
    reference = {"hidden": np.where(hidden[:JUDGED_ROWS], data[:JUDGED_ROWS], np.nan)}
    data[hidden] = np.nan
    return data, reference
