"""
Genotypes
=========

Find population structure in a PLINK file, and place new people on it, even those with few calls.

The genotypes are simulated: three populations that have drifted apart (the model of Balding and Nichols, with an
F\\ :sub:`ST` of 0.03), and a fourth that is admixed from two of them.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from bed_reader import to_bed

import scalable_fa as sfa

rng = np.random.default_rng(0)
ancestral = rng.uniform(0.1, 0.9, 10_000)
frequencies = rng.beta(ancestral * 0.97 / 0.03, (1 - ancestral) * 0.97 / 0.03, (3, ancestral.size))


def simulate(path, size, no_calls):
    """Write so many people of each population to a .bed file, and return their populations."""
    share = rng.beta(3, 3, size)
    ancestry = np.r_[np.repeat(np.eye(3), size, axis=0), np.c_[share, 1 - share, np.zeros(size)]]
    dosages = rng.binomial(2, ancestry @ frequencies).astype("float32")
    dosages[rng.random(dosages.shape) < no_calls] = np.nan
    to_bed(path, dosages)
    return np.repeat(["A", "B", "C", "admixed"], size)


scratch = tempfile.TemporaryDirectory()
panel, newcomers = Path(scratch.name, "panel.bed"), Path(scratch.name, "newcomers.bed")
populations = simulate(panel, 150, no_calls=0.01)
new_populations = simulate(newcomers, 15, no_calls=0.6)

# %%
# The file is read a block at a time. As in EIGENSOFT and PLINK, each variant is divided by the root of 2p(1 - p), and
# in the fit a no-call counts as the variant's mean.

pca = sfa.PCA(10, standardize="binomial", missing="mean").fit(panel)
print("The leading variances:", pca.explained_variance_[:4].round(1))

# %%
# The newcomers, drawn as triangles, lack 60% of their calls, as ancient samples may. If no-calls count as the mean,
# they are pulled to the origin, and all look admixed. By default ``transform`` places each by least squares on the
# calls that they have. :doc:`../genotypes` has more.

reference = pca.transform(panel).compute()
placed = {
    "No-calls as the mean": pca.transform(newcomers, method="mean").compute(),
    "By the observed calls": pca.transform(newcomers).compute(),
}
scratch.cleanup()

figure, axes = plt.subplots(1, 2, figsize=(10, 4.4), sharex=True, sharey=True, layout="constrained")
colours = [f"C{code}" for code in np.unique(new_populations, return_inverse=True)[1]]
for ax, (title, scores) in zip(axes, placed.items(), strict=True):
    sfa.plot.scatter(reference, color=populations, ax=ax)
    ax.scatter(scores[:, 0], scores[:, 1], c=colours, marker="^", edgecolors="k", linewidths=0.6)
    ax.set_title(title)
    ax.label_outer()
axes[0].get_legend().remove()
plt.show()
