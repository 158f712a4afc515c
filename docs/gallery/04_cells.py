"""
Cells
=====

Go from a file of sparse counts to principal components that scanpy can use, without a normalised copy of the counts.

The cells are real: 700 blood cells at 765 variable genes, of the 68,000 that 10x Genomics sequenced (Zheng and others
2017), with the cell types of that study. scanpy ships them as logarithms, so we first turn them back into counts.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc

import scalable_fa as sfa

pbmc = sc.datasets.pbmc68k_reduced()
counts = np.rint(pbmc.raw.X.expm1().multiply(pbmc.obs[["n_counts"]].to_numpy() / 10_000)).tocsr()
adata = sc.AnnData(counts, obs=pbmc.obs[["bulk_labels"]], var=pbmc.var[[]])

# %%
# Each block of cells is scaled to 10,000 counts a cell and taken to logarithms as it is read, and stays sparse. The
# file could be larger than memory. A cell's total is here that of the 765 genes. ``annotate`` stores the result in the
# file, where scanpy's own PCA would put it.

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "cells.h5ad")
    adata.write_h5ad(path)
    pca = sfa.PCA(20, preprocess=["total", "log1p"]).fit(path)
    pca.annotate(path)
    adata = sc.read_h5ad(path)
print(adata)

# %%
# scanpy takes the same steps in memory, and finds the same variances.

theirs = adata.copy()
sc.pp.normalize_total(theirs, target_sum=10_000)
sc.pp.log1p(theirs)
sc.pp.pca(theirs, 20)
print("scalable-fa:", pca.explained_variance_[:5].round(3))
print("scanpy:     ", theirs.uns["pca"]["variance"][:5].round(3))

# %%
# The first component sets monocytes and dendritic cells apart from lymphocytes. The second sets apart the B cells and
# dendritic cells, which are rich in MHC class II. Beside them are the genes that weigh most at either end of each.
# :doc:`../cells` has more.

figure, axes = plt.subplots(1, 3, figsize=(11, 4.4), width_ratios=(4, 1, 1), layout="constrained")
kinds = adata.obs["bulk_labels"].str.replace(r"/\S+", "", regex=True)  # without the lesser markers
sfa.plot.scatter(pca, adata, color=kinds.rename("cell type"), ax=axes[0])
for number, ax in enumerate(axes[1:]):
    weights = adata.varm["PCs"][:, number]
    ends = np.argsort(weights)[np.r_[:7, -7:0]]
    ax.barh(adata.var_names[ends], weights[ends], color=np.where(weights[ends] > 0, "#b2182b", "#2166ac"))
    ax.set(title=f"component {number}", xlabel="weight")
    ax.tick_params("y", labelsize="small")
plt.show()
