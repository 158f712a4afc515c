"""Default fits on features that take few values, and the scores of rows with gaps."""

from functools import partial

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import scalable_fa as sfa
from benchmarks.calibration import Rate, with_gaps


def digits(rng: np.random.Generator) -> float:
    """The agreement of ten clusters with the digits' labels."""
    X, labels = load_digits(return_X_y=True)
    model = sfa.MixtureOfFactorAnalyzers(10, 4, random_state=int(rng.integers(2**31))).fit(X)
    return adjusted_rand_score(labels, model.predict(X))


def flags(rng: np.random.Generator) -> float:
    """The agreement with three planted clusters, beside rare flags that have nothing to do with them."""
    labels = rng.integers(3, size=450)
    X = np.c_[1.5 * rng.normal(size=(3, 12))[labels] + rng.normal(size=(450, 12)), rng.random((450, 4)) < 0.05]
    return adjusted_rand_score(labels, sfa.MixtureOfFactorAnalyzers(3).fit(X).predict(X))


def silent_neurons(rng: np.random.Generator) -> float:
    """The held-out log-likelihood that the other neurons lose to two that shared their only training spike."""
    active = rng.poisson(np.exp(0.3 * rng.normal(size=(1000, 3)) @ rng.normal(size=(3, 50)))).astype(float)
    silent = np.zeros((1000, 2))
    silent[5] = 1
    silent[600, 0] = 1
    X = np.c_[active, silent]
    apart = sfa.FactorAnalysis(3).fit(active[:500]).score(active[500:])
    apart += sfa.PPCA(1).fit(silent).score(silent[500:])
    return apart - sfa.FactorAnalysis(4).fit(X[:500]).score(X[500:])


def placed(gaps: float, rng: np.random.Generator) -> float:
    """The slope of the scores of genotypes with gaps on their scores without."""
    frequencies = rng.uniform(0.1, 0.9, (3, 1000))
    genotypes = rng.binomial(2, frequencies[rng.integers(3, size=200)]).astype(float)
    model = sfa.PCA(2, missing="mean").fit(genotypes[:100])
    whole = model.transform(genotypes[100:])
    scores = model.transform(with_gaps(rng, genotypes[100:], gaps))
    return float((scores * whole).sum() / (whole**2).sum())


AGREEMENT = "A mixture's agreement with the labels (ARI)"
PLACE = "A row's PCA scores, over those without gaps"
RATES = [
    Rate(AGREEMENT, "Digits", digits, 0.58, 1, 6, 1, ".2f"),
    Rate(AGREEMENT, "Three clusters, and four rare flags", flags, 0.9, 1, 20, 3, ".2f"),
    Rate(
        "FA's loss of held-out log-likelihood a row", "Two nearly silent neurons", silent_neurons, -1, 1, 20, 2, ".2f"
    ),
    Rate(PLACE, "Genotypes, 1% gaps", partial(placed, 0.01), 0.97, 1.03, 20, 2, ".2f"),
    Rate(PLACE, "Genotypes, 90% gaps", partial(placed, 0.9), 0.95, 1.05, 20, 2, ".2f"),
]
