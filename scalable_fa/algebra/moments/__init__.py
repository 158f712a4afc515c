"""The statistics of one pass over the data: counts, means, scatter matrices, regressions and gaps."""
