"""The first pass over the data, which finds the means, the gaps and, where it fits, a scatter matrix."""
