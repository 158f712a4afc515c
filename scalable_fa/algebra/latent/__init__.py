"""The linear Gaussian model behind PCA, PPCA, factor analysis and their mixtures: inference and the steps of EM."""
