"""The mathematics of independent component analysis: its contrast, and the posterior mode of noisy sources."""
