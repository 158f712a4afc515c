"""Data with known truth, slow but obvious oracles, and a store that counts its reads."""

import numpy as np
import scipy.signal
import scipy.stats
import zarr


def linear(rows=600, width=12, count=3, seed=0, noise=0.5, gaps=0.0):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(width, count)) * 0.8 ** np.arange(count)
    X = rng.laplace(0, 0.5**0.5, (rows, count)) @ loadings.T + rng.uniform(-5, 5, width)
    X += noise * rng.uniform(0.7, 1.4, width) * rng.normal(size=X.shape)
    return hide(X, gaps, seed) if gaps else X


def hide(X, share, seed=0):
    return np.where(np.random.default_rng(seed + 99).random(X.shape) < share, np.nan, X)


def clustered(rows, width, clusters, count, seed=0, spread=0.25):
    """Rows sorted by cluster, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) * clusters // rows
    X = rng.normal(size=(rows, width)) * np.sqrt(rng.uniform(0.5, 1.5, width))
    for label in range(clusters):
        scores = rng.normal(size=((labels == label).sum(), count))
        X[labels == label] += scores @ rng.normal(0, 0.5, (count, width)) + rng.normal(0, spread, width)
    return X, labels


def dense_pca(X, count):
    singular, vectors = np.linalg.svd(X.astype(float) - X.astype(float).mean(0), full_matrices=False)[1:]
    vectors = vectors[:count]
    signs = np.sign(vectors[np.arange(count), np.abs(vectors).argmax(1)])
    return singular[:count] ** 2 / (len(X) - 1), vectors * signs[:, None]


def dense_log_density(X, mean, covariance):
    """Of each row's observed entries."""
    seen = ~np.isnan(X)
    return np.array(
        [
            scipy.stats.multivariate_normal(mean[s], covariance[np.ix_(s, s)]).logpdf(x[s])
            for x, s in zip(X, seen, strict=True)
        ]
    )


def dense_conditional(x, mean, covariance):
    """The mean and deviation of a row's gaps, given the rest."""
    gap, seen = np.isnan(x), ~np.isnan(x)
    gain = covariance[np.ix_(gap, seen)] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    variance = covariance[np.ix_(gap, gap)] - gain @ covariance[np.ix_(seen, gap)]
    return mean[gap] + gain @ (x[seen] - mean[seen]), np.sqrt(variance.diagonal())


def stored(path, X, chunks, **options):
    array = zarr.create_array(path, shape=X.shape, chunks=chunks, dtype=X.dtype, **options)
    array[:] = X
    return array


class CountingStore(zarr.storage.WrapperStore):
    def __init__(self, store):
        super().__init__(store)
        self.reads = []

    async def get(self, key, prototype, byte_range=None):
        if not key.endswith(("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")):
            self.reads.append(key)
        return await super().get(key, prototype, byte_range)


def counted(X, chunks):
    """A Zarr array, and a function that gives how many times over it has been read."""
    store = CountingStore(zarr.storage.MemoryStore())
    array = stored(store, X, chunks)
    store.reads.clear()
    return array, lambda: len(store.reads) / array.nchunks


def oscillating(rows=300, width=8, period=12.0, persistence=0.95, noise=0.5, seed=0, series=None):
    """Features driven by a pair of factors that turn and decay; (rows, width), or (series, rows, width)."""
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(2, width))
    shocks = rng.normal(size=(series or 1, rows + 200, 2)) @ [1, 1j] * np.sqrt(1 - persistence**2)
    state = scipy.signal.lfilter([1], [1, -persistence * np.exp(2j * np.pi / period)], shocks)[:, 200:]
    X = np.stack([state.real, state.imag], axis=-1) @ loadings + rng.uniform(-5, 5, width)
    X += noise * rng.normal(size=X.shape)
    return X if series else X[0]
