"""The leading eigenpairs of a covariance: from a matrix in memory, or by Krylov iteration over the data."""
